"""Opens an Arrow IPC stream from a client, and refuses one that would take too much memory to read."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from flatbuffers import Table, number_types

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.http.series_input import check_count

COLUMNS = {
    "id": "text or integers",
    "values": "lists of numbers, or lists of such lists",
    "past_covariates": "a struct of lists of numbers or text, with distinct names",
    "future_covariates": "a struct of lists of numbers or text, with distinct names",
    "cache_salt": "text or integers",
}

# Where FlatBuffers looks up Message.header, RecordBatch.buffers and RecordBatch.compression: 4 + 2 * the field's id in
# Arrow's Message.fbs. The ids are part of the format, and never change.
_MESSAGE_HEADER, _BATCH_BUFFERS, _BATCH_COMPRESSION = 8, 8, 10


def read_table(body: bytes | memoryview, settings: Settings) -> pa.Table:
    return read_checked(body, settings, _check_columns, _count_points)


def read_checked(
    body: bytes | memoryview,
    settings: Settings,
    check_columns: Callable[[pa.Schema], None],
    count_points: Callable[[pa.Array, Settings], int],
) -> pa.Table:
    try:
        _check_expansion(body, settings)
        reader = pa.ipc.open_stream(body)
        check_columns(reader.schema)
        table = reader.read_all()
        check_count(table.num_rows, settings)
        table.validate()
        chunks = [chunk for column in table.columns for chunk in column.chunks]
        if sum(count_points(chunk, settings) for chunk in chunks) > settings.max_points:
            raise LimitExceeded(f"A request may hold {settings.max_points} points (ain_max_points).", "series")
        table.validate(full=True)
    except (pa.ArrowException, OSError, struct.error, UnicodeError) as error:
        raise InvalidInput(f"The body is not a valid Arrow IPC stream: {quoted(str(error), 200)}.") from None
    return table


def _count_points(array: pa.Array, settings: Settings) -> int:
    if pa.types.is_struct(array.type):
        if array.type.num_fields > settings.max_variates:
            raise LimitExceeded(f"A series may have {settings.max_variates} covariates (ain_max_variates).", "series")
        return sum(_count_points(array.field(number), settings) for number in range(array.type.num_fields))
    if not is_list(array.type):
        return 0
    if not is_list(array.type.value_type):
        # Lists of fixed size 0 take no bytes, so a tiny body could hold billions. Each list counts as at least a point.
        return int(max(len(array.values), len(array) - array.null_count))
    if (pc.max(pc.list_value_length(array)).as_py() or 0) > settings.max_variates:
        raise LimitExceeded(f"values may have {settings.max_variates} rows (ain_max_variates).", "values")
    return int(_count_points(array.values, settings) + array.values.null_count)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_labels(kind: pa.DataType) -> bool:
    """Whether a covariate of this type is categorical."""
    return is_list(kind) and kind.value_type in (pa.string(), pa.large_string(), pa.bool_())


def _is_points(kind: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return is_list(kind) and any(test(kind.value_type) for test in tests)


def _check_columns(schema: pa.Schema) -> None:
    """Dictionary, run-end and view types are refused, since a few of their bytes can stand for very many values."""
    for column in schema:
        name, kind = column.name, column.type
        if name not in COLUMNS or schema.names.count(name) > 1:
            raise InvalidInput(f"Unexpected column {quoted(name)}. The columns are: {', '.join(COLUMNS)}.", name[:80])
        if name == "values":
            fits = _is_points(kind) or (is_list(kind) and _is_points(kind.value_type))
        elif name.endswith("covariates"):
            fits = pa.types.is_struct(kind) and all(_is_points(child.type) or is_labels(child.type) for child in kind)
            fits = fits and len({child.name for child in kind}) == kind.num_fields
        else:
            fits = kind in (pa.string(), pa.large_string(), pa.null()) or pa.types.is_integer(kind)
        if not fits:
            raise InvalidInput(f"The column {name} must hold {COLUMNS[name]}, not {quoted(str(kind))}.", name)
    if "values" not in schema.names:
        raise InvalidInput("The column values is required.", "values")


def _check_expansion(body: bytes | memoryview, settings: Settings) -> None:
    """Refuse a stream whose buffers would be too large once they are decompressed, before any of them is.

    pyarrow allocates whatever size a compressed buffer claims. Its Python API has neither a limit on that nor a way to
    ask for the sizes first, so `_claimed_sizes` reads them from the metadata with the FlatBuffers runtime.
    """
    num_bytes = 0
    for number, message in enumerate(pa.ipc.MessageReader.open_stream(pa.BufferReader(body))):
        if message.metadata.size > MIB or number > settings.max_series:
            raise LimitExceeded("The Arrow stream has too many columns or batches.", "series")
        if message.metadata_version < pa.ipc.MetadataVersion.V5:
            raise InvalidInput("The Arrow stream must have metadata of version 5, the default since Arrow 1.0.")
        if message.type == "record batch":
            num_bytes += sum(_claimed_sizes(message))
        if num_bytes > settings.max_message_mib * MIB:
            raise LimitExceeded(f"The Arrow stream expands past {settings.max_message_mib} MiB (ain_max_message_mib).")


def _claimed_sizes(message: pa.ipc.Message) -> Iterator[int]:
    """The size of each buffer of a record batch once it is read. pyarrow has verified the metadata's structure."""
    metadata, body = message.metadata.to_pybytes(), message.body
    root = Table(metadata, Table(metadata, 0).Indirect(0))
    if not (header := root.Offset(_MESSAGE_HEADER)):
        return
    batch = Table(metadata, root.Indirect(root.Pos + header))
    if not (buffers := batch.Offset(_BATCH_BUFFERS)):
        return
    is_compressed, first = batch.Offset(_BATCH_COMPRESSION), batch.Vector(buffers)
    # Each buffer is described by two numbers of 8 bytes: its offset in the body, and its length.
    for place in range(first, first + 16 * batch.VectorLen(buffers), 16):
        start, length = (batch.Get(number_types.Uint64Flags, field) for field in (place, place + 8))
        # A compressed buffer begins with the size that it expands to.
        expanded = struct.unpack_from("<q", body, min(start, body.size))[0] if is_compressed and length else 0
        yield max(length, expanded)
