"""An Arrow body of input embeddings: a row for each series, with the columns that JSON has as fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ainode.config import Settings
from ainode.errors import InvalidInput, quoted
from ainode.http.arrow_stream import is_list, read_checked

DEPTHS = {"vectors": (2, 3), "centre": (0, 1), "spread": (0, 1), "missing": (0, 1, 2), "seed": (0, 1)}
"""How deeply each column of numbers may be nested in lists."""
TEXTS = ("id", "cache_salt")


def read_rows(body: bytes | memoryview, settings: Settings) -> Iterator[dict[str, Any]]:
    """The arguments of each row's `InputEmbeddings`."""
    table = read_checked(body, settings, _check_columns, _count_items)
    for position in range(table.num_rows):
        cells = {name: table[name][position] for name in table.column_names}
        yield {"vectors": ()} | {name: _value(name, cell) for name, cell in cells.items() if cell.is_valid}


def _check_columns(schema: pa.Schema) -> None:
    for column in schema:
        name, kind, depth = column.name, column.type, 0
        while is_list(kind):
            kind, depth = kind.value_type, depth + 1
        if name in TEXTS:
            fits = not depth and (kind in (pa.string(), pa.large_string(), pa.null()) or pa.types.is_integer(kind))
        else:
            is_number = pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
            fits = is_number and depth in DEPTHS.get(name, ())
        if not fits or schema.names.count(name) > 1:
            problem = f"Unexpected column {quoted(name)} of the type {quoted(str(column.type))}."
            raise InvalidInput(f"{problem} The columns are: {', '.join([*DEPTHS, *TEXTS])}.", name[:80])


def _count_items(array: pa.Array, settings: Settings) -> int:
    """Lists count as points too: those of fixed size 0 take no bytes, so a tiny body could hold billions."""
    return max(len(array), _count_items(array.values, settings)) if is_list(array.type) else len(array)


def _value(name: str, cell: pa.Scalar) -> Any:
    if not is_list(cell.type):
        return cell.as_py()
    items, shape = cell.values, [len(cell.values)]
    while is_list(items.type):
        lengths = items.value_lengths().unique()
        if items.null_count or len(lengths) != 1:
            raise InvalidInput(f"{name} must be numbers, in rows of equal length.", name)
        items, shape = items.flatten(), [*shape, lengths[0].as_py()]
    return items.to_numpy(zero_copy_only=False).reshape(shape)
