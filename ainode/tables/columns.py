"""What a column's name and values say about it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from ainode.blocks import Ints
from ainode.errors import quoted
from ainode.tables.errors import RowName, Where
from ainode.tables.layout import Layout
from ainode.tables.times.dates import from_numbers, looks_like_date, parse_times

TIME_NAME = re.compile(
    r"ds|t|ts|dt|date|_?time|date.?time|time.?stamp|datum|zeit|(time.)?period|step|(nth )?(year|quarter|month|week|day)"
)
ID_NAME = re.compile(r"(?i:id|series|item|sku|_field|.*[ _.-]id|id[ _.-].*)|.*[a-z]I[dD]")
TARGET_NAMES = ("y", "target", "value", "_value", "obs_value")
ROW_NUMBER_NAME = re.compile(r"unnamed: \d+|column \d+|index|row|row.?id|no\.?|nr\.?|#|id")
STEP = "step"
"""The time column that a table without one is given."""


def is_time_name(name: object) -> bool:
    return TIME_NAME.fullmatch(str(name).lower()) is not None


def is_id_name(name: object) -> bool:
    return ID_NAME.fullmatch(str(name)) is not None


def is_number(column: pd.Series) -> bool:
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal")
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def is_text(column: pd.Series) -> bool:
    nested = column.dtype == object and any(map(pd.api.types.is_list_like, column.dropna().head(20)))
    return column.dtype.kind in "OU" and not is_number(column) and not nested


def is_whole(column: pd.Series) -> bool:
    """Whether it holds whole numbers, none of them missing."""
    return is_number(column) and not column.hasnans and bool((column.astype(float) % 1 == 0).all())


def holds_dates(column: pd.Series) -> bool:
    if pd.api.types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if pd.api.types.is_numeric_dtype(column):
        return False
    sample = column.head(20).dropna()
    return not is_number(sample) and 2 * sum(looks_like_date(str(value)) for value in sample) > len(sample)


def numbers_the_rows(column: pd.Series) -> bool:
    if not ROW_NUMBER_NAME.fullmatch(str(column.name).lower()) or len(column) < 3:
        return False
    numbers = pd.to_numeric(column.head(1000).astype(object), errors="coerce").to_numpy(float)
    return bool((np.diff(numbers) == 1).all()) and column.is_unique


def narrowed(counts: Ints) -> NDArray[Any]:
    """Numbers that are not negative in 32 bits if they fit, which halves an array as long as the table."""
    return counts.astype(np.int32) if counts.max(initial=0) < 2**31 else counts


def listed(items: Iterable[object], limit: int = 12) -> str:
    shown = [quoted(item, 40) for item in items]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def row_namer(index: pd.Index) -> Where:
    """A frame read from a file has its line numbers as the index, called `line`."""
    return lambda position: RowName("Line" if index.name == "line" else "Row", index[position])


def read_times(column: pd.Series, layout: Layout) -> pd.Index:
    name, where = str(column.name), row_namer(column.index)
    if column.hasnans:
        raise where(int(column.isna().argmax())).error(f"the time in {quoted(name)} is missing.", "time")
    if isinstance(column.dtype, pd.ArrowDtype):
        column = pa.array(column).to_pandas(date_as_object=False)
    if pd.api.types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        times: pd.Index = pd.Index(column)
        return times
    if is_number(column):
        fits_int64 = pd.api.types.is_integer_dtype(column) and not (column > 2**63 - 1).any()
        numbers = column.to_numpy(np.int64 if fits_int64 else np.float64)
        if not np.isfinite(numbers).all():
            raise where(int(np.isinf(numbers).argmax())).error("the time is infinite.", "time")
        return from_numbers(pd.Index(numbers), name, layout)
    codes, distinct = pd.factorize(column)
    texts = pa.chunked_array([pa.array([str(value) for value in distinct], pa.string())])
    return parse_times(texts, name, layout, lambda code: where(int((codes == code).argmax()))).take(codes)


def as_texts(column: pd.Series) -> pd.Index:
    """Ids or labels as text, so that 7, 7.0 and "7" are the same, whichever type each table gave its column."""
    codes, found = pd.factorize(column, use_na_sentinel=False)
    distinct = pd.Index(np.asarray(found))
    if distinct.inferred_type not in ("string", "integer"):
        distinct = pd.Index(
            [str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in found]
        )
    texts: pd.Index = distinct.astype(str).take(codes)
    return texts
