"""JSON bodies into typed structs and arrays, with bounded memory and without blocking the event loop.

msgspec holds the interpreter's lock while it runs, and the Python objects that it makes can take 30 times the size of
their text. So the first pass only finds where each field and array lies. Those are then converted one by one.

Two things are done on the raw text, because msgspec can neither stop at a size nor decode an array bit by bit. Counting
punctuation refuses a body that would make too many objects. Cutting a long array at commas gives pieces that msgspec
decodes, and validates, one at a time. pyarrow's JSON reader could take such an array whole, but needs three times the
processor time and a copy of the text.
"""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Raw, Struct

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded
from ainode.http.json_errors import MAX_FIELD_BYTES, check_size, explain
from ainode.series import Floats

S = TypeVar("S", bound=Struct)

LONG_ARRAY_BYTES = MIB
"""A longer array is read in pieces, so that few Python objects exist at once and other threads get their turns."""
PIECE_BYTES = 64 * 1024

_POINTS = {"type": "array", "items": {"type": ["number", "boolean", "null"]}}
_ROWS = {"type": "array", "items": _POINTS}
Points = Annotated[Raw, Meta(extra_json_schema=_POINTS)]
_LABELS = {"type": "array", "items": {"type": ["string", "null"]}}
CovariatePoints = Annotated[Raw, Meta(extra_json_schema={"anyOf": [_POINTS, _LABELS]})]
PointsOrRows = Annotated[Raw, Meta(extra_json_schema={"anyOf": [_POINTS, _ROWS]})]

_OPENS_WITH_LABEL = re.compile(rb'\[\s*(?:null\s*,\s*)*+["tf]')
_OPENS_WITH_ROW = re.compile(rb"\[\s*\[")
_COMMA = re.compile(b",")  # A memoryview has no `find`, and a pattern searches one without copying it.
_decode_flat_array = msgspec.json.Decoder(list[float | bool | None]).decode
_decode_array = msgspec.json.Decoder(list[float | bool | list[float | bool | None] | None]).decode


def decode(body: bytes | memoryview, kind: type[S], settings: Settings, strict: bool = True) -> S:
    """Arrays of numbers stay as text, for `to_array`. Unless `strict`, other numbers may be given as strings."""
    try:
        try:
            if len(body) <= MAX_FIELD_BYTES:
                return msgspec.json.decode(body, type=kind, strict=strict)
            _check_punctuation(body, settings)
            return _decode_by_field(body, kind, strict)
        except msgspec.ValidationError as error:
            raise explain(body, kind, strict, error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        hint = "A missing value is written null, and an Arrow body needs its Content-Type."
        raise InvalidInput(f"The body is not valid JSON ({str(error)[:200]}). {hint}") from None
    except RecursionError:
        raise LimitExceeded("The JSON is nested too deeply.") from None


def to_array(raw: Raw, field: str, settings: Settings) -> Floats:
    """[points] or [rows, points], with NaN for null."""
    is_long = len(raw) > LONG_ARRAY_BYTES
    # Each row becomes a Python list, so a large array's rows are counted first. The node checks the others later.
    if len(raw) > MIB // 4 and _count(raw, "[") > 1 + settings.max_variates:
        raise LimitExceeded(f"{field} may have {settings.max_variates} rows (ain_max_variates).", field)
    try:
        return _read_long_array(raw, field, settings) if is_long else _as_floats(_decode_array(raw))
    except ValueError:
        stray = None if is_long else _stray_type(raw)
        detail = f", but holds a value of the type {stray}" if stray else ""
        raise InvalidInput(f"{field} must be finite numbers or null, in rows of equal length{detail}.", field) from None


def to_rows(raw: Raw, field: str, settings: Settings) -> list[Raw]:
    """The text of each item of an array, for rows that differ in type."""
    if memoryview(raw)[0] != ord("["):
        raise InvalidInput(f"{field} must be a list of rows.", field)
    try:
        rows = msgspec.structs.astuple(_rows_decoder(settings.max_variates).decode(raw))
    except msgspec.ValidationError:
        raise LimitExceeded(f"{field} may have {settings.max_variates} rows (ain_max_variates).", field) from None
    return [row for row in rows if row is not UNSET]


def to_covariate(raw: Raw, field: str, settings: Settings) -> Floats | list[str | bool | None]:
    """Numbers as an array. Text and booleans stay as they are, for `Series` to encode as categories."""
    if _OPENS_WITH_LABEL.match(memoryview(raw)):
        with suppress(msgspec.ValidationError):
            return msgspec.json.decode(raw, type=list[str | bool | None])
    return to_array(raw, field, settings)


def _decode_by_field(body: bytes | memoryview, kind: type[S], strict: bool) -> S:
    """Each field's size is checked before it is converted."""
    outline = msgspec.structs.asdict(_outline_decoder(kind).decode(body))
    fields = {name: value for name, value in outline.items() if value is not UNSET}
    for name, text in fields.items():
        if name != "series":
            check_size(name, text)
            fields[name] = msgspec.json.decode(text)
    return msgspec.convert(fields, kind, strict=strict)


@cache
def _outline_decoder(kind: type[Struct]) -> msgspec.json.Decoder[Any]:
    fields = [(each.name, each.type if each.name == "series" else Raw, UNSET) for each in msgspec.structs.fields(kind)]
    return msgspec.json.Decoder(msgspec.defstruct(kind.__name__, fields, forbid_unknown_fields=True))


@cache
def _rows_decoder(max_rows: int) -> msgspec.json.Decoder[Any]:
    """Unlike a list, a struct fails as soon as the array has too many items."""
    fields = [(f"row{number}", Raw, UNSET) for number in range(max_rows)]
    return msgspec.json.Decoder(msgspec.defstruct("Rows", fields, array_like=True, forbid_unknown_fields=True))


def _as_floats(points: list[Any]) -> Floats:
    try:
        # This is three times as fast as np.array, but takes neither nulls nor rows.
        return np.frombuffer(struct.Struct(f"{len(points)}d").pack(*points))
    except struct.error:
        return np.array(points, dtype=np.float64)


def _read_long_array(raw: Raw, field: str, settings: Settings) -> Floats:
    if _OPENS_WITH_ROW.match(memoryview(raw)):
        return np.stack([_read_in_pieces(memoryview(row)) for row in to_rows(raw, field, settings)])
    return _read_in_pieces(memoryview(raw))


def _read_in_pieces(text: memoryview) -> Floats:
    """A flat array of numbers, cut at commas. A cut inside a string or a row does no harm: msgspec refuses either."""
    if text[0] != ord("["):
        raise ValueError("not an array")
    pieces, start = [], 1
    while start < len(text):
        comma = _COMMA.search(text, start + PIECE_BYTES)
        end = comma.start() if comma else len(text) - 1
        pieces.append(_as_floats(_decode_flat_array(b"".join((b"[", text[start:end], b"]")))))
        start = end + 1
    return np.concatenate(pieces)


def _stray_type(raw: Raw) -> str | None:
    """The type of the first value in an array, or in its rows, that is neither a number nor null."""
    with suppress(ValueError, RecursionError):
        given = msgspec.json.decode(raw)
        rows = (row if isinstance(row, list) else [row] for row in given) if isinstance(given, list) else [[given]]
        names: dict[type, str] = {str: "str", dict: "object", list: "array"}
        return next((names[type(value)] for row in rows for value in row if type(value) in names), None)
    return None


def _check_punctuation(body: bytes | memoryview, settings: Settings) -> None:
    """Commas, braces and quotes bound what parsing can allocate. The node checks the exact counts afterwards."""
    commas, objects, quotes = (_count(body, character) for character in ',{"')
    # The comma before a name adds no point, and every name has quotes.
    if commas - quotes > settings.max_points + MAX_FIELD_BYTES:
        raise LimitExceeded(f"A request may hold {settings.max_points} points (ain_max_points).", "series")
    # A series is up to three objects. Its names and texts are allowed 64 quotes, on average.
    if max(objects / 4, quotes / 64) > settings.max_series + 4096:
        problem = f"The body has too many objects or names for {settings.max_series} series (ain_max_series)."
        raise LimitExceeded(problem, "series")


def _count(text: bytes | memoryview | Raw, character: str) -> int:
    """Several times as fast as `bytes.count`. It works in steps, so that the temporary array stays small."""
    codes, step = np.frombuffer(text, np.uint8), MIB // 8
    return sum(int(np.count_nonzero(codes[at : at + step] == ord(character))) for at in range(0, len(codes), step))
