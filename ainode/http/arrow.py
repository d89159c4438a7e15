"""Arrow IPC streams for bulk: one row for each series, with the columns that JSON has as fields."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.series import Floats

COLUMNS = {
    "id": "text or integers",
    "values": "lists of numbers, or lists of such lists",
    "past_covariates": "a struct of lists of numbers",
    "future_covariates": "a struct of lists of numbers",
    "cache_salt": "text or integers",
}


def read_table(body: bytes | bytearray, settings: Settings) -> pa.Table:
    try:
        _check_expansion(body, settings)
        reader = pa.ipc.open_stream(body)
        _check_columns(reader.schema)
        table = reader.read_all()
        if table.num_rows > settings.max_series:
            raise LimitExceeded(f"A request may hold {settings.max_series} series (ain_max_series).", "series")
        table.validate()
        chunks = [chunk for column in table.columns for chunk in column.chunks]
        if sum(_count_points(chunk, settings) for chunk in chunks) > settings.max_points:
            raise LimitExceeded(f"A request may hold {settings.max_points} points (ain_max_points).", "series")
        table.validate(full=True)
    except (pa.ArrowException, OSError, struct.error, UnicodeError) as error:
        raise InvalidInput(f"The body is not a valid Arrow IPC stream: {quoted(str(error), 200)}.") from None
    return table


def read_series(table: pa.Table) -> Iterator[dict[str, Any]]:
    """The arguments of each row's `Series`."""
    for batch in table.to_batches():
        for row in zip(*map(_cells, batch.columns), strict=True):
            yield {name: cell for name, cell in zip(table.column_names, row, strict=True) if cell is not None}


def write_rows(rows: Sequence[Mapping[str, Any]], metadata: Mapping[str, bytes]) -> memoryview:
    """Cells are scalars, arrays, or mappings of arrays."""
    table = pa.table(_columns(rows), metadata=metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def _columns(rows: Sequence[Mapping[Any, Any]]) -> dict[str, pa.Array]:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [row.get(key) for row in rows] for key in keys}
    # Parquet and DuckDB have no struct without fields.
    return {str(key): _column(cells) for key, cells in columns.items() if any(map(_has_content, cells))}


def _has_content(cell: Any) -> bool:
    return not isinstance(cell, Mapping) or bool(cell)


def _column(cells: Sequence[Any]) -> pa.Array:
    sample = next((cell for cell in cells if cell is not None), "")
    if isinstance(sample, Mapping):
        children = _columns(cells)
        return pa.StructArray.from_arrays(children.values(), list(children))
    if not isinstance(sample, np.ndarray):
        return pa.array(cells, pa.scalar(sample).type, from_pandas=True)
    given = [cell for cell in cells if cell is not None]
    # A column has one type, so beside series of several targets, a lone target becomes a list of one.
    depth = max(cell.ndim for cell in given)
    shapes = [cell.shape if cell.ndim == depth else (*cell.shape[:-1], 1, cell.shape[-1]) for cell in given]
    column = pa.array(np.concatenate(given, axis=None), from_pandas=True)
    for axis in reversed(range(depth)):
        lengths = np.repeat([shape[axis] for shape in shapes], [math.prod(shape[:axis]) for shape in shapes])
        column = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), column)
    if len(given) == len(cells):
        return column
    absent = np.array([cell is None for cell in cells])
    return column.take(pa.array(np.cumsum(~absent) - 1, mask=absent))


def _cells(array: pa.Array) -> Iterator[Any]:
    for cell in array:
        if not cell.is_valid:
            yield None
        elif pa.types.is_struct(array.type):
            yield {name: _numbers(each.values) for name, each in cell.items() if each.is_valid}
        else:
            yield _numbers(cell.values) if _is_list(array.type) else str(cell.as_py())


def _numbers(array: pa.Array) -> Floats | list[Any]:
    if _is_list(array.type):
        return list(_cells(array))
    return np.asarray(array.to_numpy(zero_copy_only=False), dtype=np.float64)


def _count_points(array: pa.Array, settings: Settings) -> int:
    if pa.types.is_struct(array.type):
        if array.type.num_fields > settings.max_variates:
            raise LimitExceeded(f"A series may have {settings.max_variates} covariates (ain_max_variates).", "series")
        return sum(_count_points(array.field(number), settings) for number in range(array.type.num_fields))
    if not _is_list(array.type):
        return 0
    if not _is_list(array.type.value_type):
        return len(array.values)
    if (pc.max(pc.list_value_length(array)).as_py() or 0) > settings.max_variates:
        raise LimitExceeded(f"values may have {settings.max_variates} rows (ain_max_variates).", "values")
    # Empty rows count too: a list of fixed size 0 holds any number of them in no bytes.
    return max(len(array.values), len(array.values.values))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_points(kind: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return _is_list(kind) and any(test(kind.value_type) for test in tests)


def _check_columns(schema: pa.Schema) -> None:
    """Only types in which every value takes room of its own: dictionaries, runs and views can expand without bound."""
    for column in schema:
        name, kind = column.name, column.type
        if name not in COLUMNS or schema.names.count(name) > 1:
            raise InvalidInput(f"Unexpected column {quoted(name)}. The columns are: {', '.join(COLUMNS)}.", name[:80])
        if name == "values":
            fits = _is_points(kind) or (_is_list(kind) and _is_points(kind.value_type))
        elif name.endswith("covariates"):
            fits = pa.types.is_struct(kind) and all(_is_points(child.type) for child in kind)
        else:
            fits = kind in (pa.string(), pa.large_string(), pa.null()) or pa.types.is_integer(kind)
        if not fits:
            raise InvalidInput(f"The column {name} must hold {COLUMNS[name]}, not {quoted(str(kind))}.", name)
    if "values" not in schema.names:
        raise InvalidInput("The column values is required.", "values")


def _check_expansion(body: bytes | bytearray, settings: Settings) -> None:
    """pyarrow allocates whatever a compressed buffer claims to hold, and offers no way to ask first."""
    num_bytes = 0
    for number, message in enumerate(pa.ipc.MessageReader.open_stream(pa.BufferReader(body))):
        if message.metadata.size > MIB or number > settings.max_series:
            raise LimitExceeded("The Arrow stream has too many columns or batches.", "series")
        if message.metadata_version < pa.ipc.MetadataVersion.V5:
            raise InvalidInput("The Arrow stream must have metadata of version 5, the default since Arrow 1.0.")
        if message.type == "record batch":
            num_bytes += sum(_claimed_sizes(message.metadata.to_pybytes(), message.body))
        if num_bytes > settings.max_message_mib * MIB:
            raise LimitExceeded(f"The Arrow stream expands past {settings.max_message_mib} MiB (ain_max_message_mib).")


def _claimed_sizes(metadata: bytes, body: pa.Buffer) -> Iterator[int]:
    """The size of each buffer of a record batch once it is read. The slots are those of Arrow's Message.fbs."""

    def follow(table: int, slot: int) -> int | None:
        vtable = table - struct.unpack_from("<i", metadata, table)[0]
        entry = 4 + 2 * slot
        if entry >= struct.unpack_from("<H", metadata, vtable)[0]:
            return None
        offset = struct.unpack_from("<H", metadata, vtable + entry)[0]
        return table + offset + struct.unpack_from("<I", metadata, table + offset)[0] if offset else None

    batch = follow(struct.unpack_from("<I", metadata)[0], slot=2)
    if batch is None or (buffers := follow(batch, slot=2)) is None:
        return
    compressed = follow(batch, slot=3) is not None
    for number in range(struct.unpack_from("<I", metadata, buffers)[0]):
        start, length = struct.unpack_from("<QQ", metadata, buffers + 4 + 16 * number)
        yield max(length, struct.unpack_from("<q", body, min(start, body.size))[0]) if compressed and length else length
