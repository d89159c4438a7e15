"""Polars and Arrow tables on their way to pandas, and results on their way back to Polars.

Polars is no dependency: it is imported only once a caller has passed one of its frames.
"""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any


def is_polars(data: object) -> bool:
    kind = type(data)
    return kind.__name__ in ("DataFrame", "LazyFrame") and kind.__module__.startswith("polars.")


def is_table(data: object) -> bool:
    """Asking a lazy frame for its columns would make it plan its query."""
    return is_polars(data) or hasattr(data, "columns")


def as_pandas(table: Any) -> Any:
    """A lazy frame is computed. What is no Polars or Arrow table is returned as it is."""
    import pyarrow as pa

    if is_polars(table):
        return _without_views(table.lazy().collect().to_arrow()).to_pandas(date_as_object=False, split_blocks=True)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _without_views(pa.table(table)).to_pandas()
    return table.to_pandas() if hasattr(type(table), "to_pandas") else table


def as_polars(result: Any, given: Any) -> Any:
    """A result's frames in Polars, with the types that the `given` frame has for its ids and times."""
    import pandas as pd
    import polars as pl

    if is_dataclass(result) and not isinstance(result, type):
        return replace(result, **{each.name: as_polars(getattr(result, each.name), given) for each in fields(result)})
    if not isinstance(result, pd.DataFrame):
        return result
    frame, types = pl.from_pandas(result), given.collect_schema()
    own = {name: types.get(name.removeprefix("input_")) for name in frame.columns}
    is_time = {name: isinstance(frame.schema[name], pl.Datetime) for name in frame.columns}
    # Times under other names, such as a backtest's `cutoff`, follow the time column.
    times = [kind for kind in (*(own[name] for name in own if is_time[name]), *types.values()) if _is_time(kind)]
    for name in frame.columns:
        if is_time[name]:
            kind = times[0] if times else None
        else:
            # Ids that are whole numbers come back as floats only if some are empty.
            is_value = frame[name].dtype.is_float() and not (frame[name].has_nulls() and _is_whole(own[name]))
            kind = None if is_value or f"input_{name}" in own else own[name]
        if kind is not None:
            frame = frame.with_columns(_cast_if_exact(frame[name], kind))
    return frame


def _is_whole(kind: Any) -> bool:
    return kind is not None and kind.is_integer()


def _is_time(kind: Any) -> bool:
    import polars as pl

    return isinstance(kind, pl.Datetime | pl.Date)


def _cast_if_exact(column: Any, kind: Any) -> Any:
    """Hours do not fit in a `Date`, for example. A time keeps the zone that it has."""
    import polars as pl

    if isinstance(kind, pl.Datetime):
        kind = pl.Datetime(kind.time_unit, getattr(column.dtype, "time_zone", None))
    if column.dtype == pl.Categorical:
        column = column.cast(pl.String)
    cast = column.cast(kind, strict=False)
    return cast if cast.cast(column.dtype, strict=False).equals(column) else column


def _without_views(table: Any) -> Any:
    """pandas cannot take Arrow's `string_view`, least of all inside a dictionary."""
    import pyarrow as pa

    for at, field in enumerate(table.schema):
        if pa.types.is_string_view(field.type):
            table = table.set_column(at, field.name, table[at].cast(pa.large_string()))
        elif pa.types.is_dictionary(field.type):
            # Polars gives its categories unsigned codes, which pandas cannot convert, so they become int32.
            values = field.type.value_type
            plain = pa.large_string() if pa.types.is_string_view(values) else values
            table = table.set_column(
                at, field.name, table[at].cast(pa.dictionary(pa.int32(), plain, field.type.ordered))
            )
    return table
