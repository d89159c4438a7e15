"""JSON bodies into typed structs and arrays, in pieces.

A parser holds the interpreter's lock from start to end, and an untyped one makes 30 times a body's size in objects. So
the first pass only finds where each field and array lies, and those are converted one by one, within their limits.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Raw, Struct

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.series import Floats

S = TypeVar("S", bound=Struct)

MAX_FIELD_BYTES = 64 * 1024
"""For every field but `series`."""
PIECE_BYTES = MIB // 4

_POINTS = {"type": "array", "items": {"type": ["number", "boolean", "null"]}}
_ROWS = {"type": "array", "items": _POINTS}
Points = Annotated[Raw, Meta(extra_json_schema=_POINTS)]
PointsOrRows = Annotated[Raw, Meta(extra_json_schema={"anyOf": [_POINTS, _ROWS]})]

_decode_points = msgspec.json.Decoder(list[float | bool | None]).decode
_decode_points_or_rows = msgspec.json.Decoder(list[float | bool | list[float | bool | None] | None]).decode


def decode(body: bytes | bytearray, kind: type[S], settings: Settings) -> S:
    """Arrays of numbers stay as they were written, for `to_array`."""
    if len(body) > MAX_FIELD_BYTES:
        _count_values(body, settings)
    with _explained(kind):
        outline = msgspec.structs.asdict(_outline_decoder(kind).decode(body))
    fields = {name: value for name, value in outline.items() if value is not UNSET}
    for name, text in fields.items():
        if name != "series":
            if len(text) > MAX_FIELD_BYTES:
                raise LimitExceeded(f"{name} may take {MAX_FIELD_BYTES // 1024} KiB.", name)
            with _explained(kind, name):
                fields[name] = msgspec.json.decode(text)
    return convert(fields, kind)


def convert(fields: Mapping[str, Any], kind: type[S], from_text: bool = False) -> S:
    with _explained(kind):
        return msgspec.convert(fields, kind, strict=not from_text)


def to_array(raw: Raw, field: str, settings: Settings) -> Floats:
    """[points] or [rows, points], with NaN for null."""
    try:
        if len(raw) <= PIECE_BYTES:
            return np.array(_decode_points_or_rows(raw), dtype=np.float64)
        text = bytes(raw)
        if text.find(b"[", 1) < 0:
            return _long_row(text)
        return np.stack([_long_row(row) for row in _split_rows(text, field, settings)])
    except LimitExceeded:
        raise
    except ValueError as error:
        found = re.match(r"Expected .*, got `(\w+)`", str(error))
        detail = f", but holds a value of the type {found[1]}" if found else ""
        raise InvalidInput(f"{field} must be finite numbers or null, in rows of equal length{detail}.", field) from None


def _long_row(text: bytes) -> Floats:
    if not text.startswith(b"["):
        raise ValueError("not an array")
    pieces, start = [], 1
    while start < len(text):
        end = text.find(b",", start + PIECE_BYTES) % len(text)
        pieces.append(np.array(_decode_points(b"[%b]" % text[start:end]), dtype=np.float64))
        start = end + 1
    return np.concatenate(pieces)


def _split_rows(text: bytes, field: str, settings: Settings) -> Iterator[bytes]:
    *rows, rest = text[1:-1].split(b"]", settings.max_variates)
    if b"]" in rest:
        raise LimitExceeded(f"{field} may have {settings.max_variates} rows (ain_max_variates).", field)
    if rest.strip() or not text.startswith(b"["):
        raise ValueError("not an array of arrays")
    for row in rows:
        yield row.lstrip(b", \t\r\n") + b"]"


def _count_values(body: bytes | bytearray, settings: Settings) -> None:
    """Punctuation bounds what parsing can allocate. The node checks the exact counts afterwards."""
    commas = objects = quotes = 0
    for start in range(0, len(body), MIB):
        commas += body.count(b",", start, start + MIB)
        objects += body.count(b"{", start, start + MIB)
        quotes += body.count(b'"', start, start + MIB)
        if commas - quotes > settings.max_points + MAX_FIELD_BYTES:
            raise LimitExceeded(f"A request may hold {settings.max_points} points (ain_max_points).", "series")
        if max(objects / 4, quotes / 64) > settings.max_series + 4096:
            problem = f"The body has too many objects or names for {settings.max_series} series (ain_max_series)."
            raise LimitExceeded(problem, "series")


@cache
def _outline_decoder(kind: type[Struct]) -> msgspec.json.Decoder[Any]:
    fields = [(each.name, each.type if each.name == "series" else Raw, UNSET) for each in msgspec.structs.fields(kind)]
    return msgspec.json.Decoder(msgspec.defstruct(kind.__name__, fields, forbid_unknown_fields=True))


@contextmanager
def _explained(kind: type[Struct], field: str | None = None) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitExceeded("The JSON is nested too deeply.", field) from None
    except msgspec.ValidationError as error:
        raise _invalid(str(error), kind, field) from None
    except ValueError as error:
        hint = "A missing value is written null, and an Arrow body needs its Content-Type."
        raise InvalidInput(f"The body is not valid JSON ({str(error)[:200]}). {hint}", field) from None


def _invalid(message: str, kind: type[Struct], field: str | None) -> InvalidInput:
    """msgspec gives the place of a fault only within its message."""
    found = re.search(r" - at (?:`key` in )?`\$\.?([\w.\[\]]*)`$", message)
    problem, path = (message[: found.start()], found[1].replace("[...]", "")) if found else (message, field or "")
    if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        name = f"{path}.{named[2][:80]}".lstrip(".")
        if named[1] == "missing required":
            return InvalidInput(f"{name} is required.", name)
        known = "" if path else f" The fields are: {', '.join(kind.__struct_fields__)}."
        return InvalidInput(f"There is no field {quoted(name)}.{known}", name)
    return InvalidInput(f"{path or 'The body'} is not valid: {problem[:200].replace('`', '')}.", path or None)
