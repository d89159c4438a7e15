"""Turns a table with times across its header into one with a row for each time.

The header may have the whole time (`2019`, `d_1`), or a part of it that the rows complete (`Jan` beside a column of
years, `00:30` beside one of dates).
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ainode import notes
from ainode.errors import InvalidInput, quoted
from ainode.tables.columns import (
    TARGET_NAMES,
    holds_dates,
    is_id_name,
    is_number,
    is_text,
    is_time_name,
    is_whole,
    row_namer,
)
from ainode.tables.errors import RowName
from ainode.tables.layout import Layout, names
from ainode.tables.roles.codes import without_codes
from ainode.tables.roles.date_parts import FINER, Parts, finer_parts, is_named
from ainode.tables.roles.header_times import HeaderTimes, header_times
from ainode.tables.roles.time_columns import find_parts, free_columns, free_name, read_parts, times_of
from ainode.tables.times.dates import parse_times

COUNTS = {
    "quarter": (4,),
    "month": (12,),
    "week": (52, 53),
    "day_of_year": (365, 366),
    "day": (31,),
    "hour": (24, 48, 96),
}
"""How many numbered columns make up a whole of the next coarser unit."""
STEP_WORDS = ("t", "time", "step", "p", "period", "m")
VALUE = "value"


def one_row_per_time(frame: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, str] | None:
    """The long table and the name of its time column, or None if the header has no times."""
    header = numbered_columns(frame, layout) if layout.time is None or layout.across else None
    if header is None and layout.across:
        header = _all_numbers(frame, layout)
    if header is None:
        return None
    if header.word == "column" or isinstance(header.columns[0], int):
        header = _without_names(header, frame)
    labels = frame.drop(columns=header.columns)
    if not layout.across and not header.is_dated and any(str(name).lower() in TARGET_NAMES for name in labels):
        return None
    parts = {} if header.unit == "date" else find_parts(labels, layout)
    unit = _unit(header, labels, parts, layout)
    if unit is None:
        return None

    values = without_codes(frame[header.columns].copy(deep=False), header.columns, layout).to_numpy(
        float, na_value=np.nan
    )
    labels, values = _without_footer(labels.dropna(axis=1, how="all"), values)
    if unit == "year" and (finer := finer_parts(labels, {"year": ""}, free_columns(labels, layout))) != {"year": ""}:
        long, time = _completed(labels, values, header, finer, "year", layout)
    elif unit in ("date", "year", "step"):
        long, time = _whole(labels, values, header, unit, layout)
    else:
        long, time = _completed(labels, values, header, parts | {unit: ""}, unit, layout)
    span = f"The columns {quoted(header.columns[0])} to {quoted(header.columns[-1])} are read as times"
    if header.unit == "number" and not layout.across:
        notes.note(f"{span}. If each is a series, give {layout.spell(time=','.join(map(str, parts.values())))}.")
    else:
        notes.summarise(span)
    return long, time


def numbered_columns(frame: pd.DataFrame, layout: Layout) -> HeaderTimes | None:
    """The columns of numbers whose names could be times."""
    named = set(layout.columns)
    kinds: Any = frame.dtypes
    free = [name for name, dtype in kinds.items() if name not in named and _has_values(frame, name, dtype)]
    header = header_times(free, 2 if layout.across else 3)
    names_one = any(header_times([name], 1) for name in names(layout.targets))
    return None if names_one else header


def suggests_time(header: HeaderTimes) -> bool:
    """Whether the names say that they count time, as `d_1` and `Week 1` do and `sensor_1` does not."""
    return header.unit != "number" or header.word in STEP_WORDS or any(is_named(header.word, unit) for unit in COUNTS)


def _has_values(frame: pd.DataFrame, name: str, dtype: np.dtype) -> bool:
    return dtype.kind in "iuf" or (dtype.kind == "O" and (is_number(frame[name]) or bool(frame[name].isna().all())))


def _all_numbers(frame: pd.DataFrame, layout: Layout) -> HeaderTimes:
    named = set(layout.columns)
    columns = [name for name in frame.columns if name not in named and is_number(frame[name]) and not is_id_name(name)]
    if len(columns) < 2:
        raise InvalidInput("Times across the header need at least two columns of numbers.", "across")
    return HeaderTimes("number", "step", columns, [str(at + 1) for at in range(len(columns))])


def _without_names(header: HeaderTimes, frame: pd.DataFrame) -> HeaderTimes:
    """In a table without a header, 13 columns of numbers may be a year and its months."""
    if header.unit != "number":
        return header
    has_year = len(header.columns) == len(frame.columns) == 13 and list(find_parts(frame, Layout())) == ["year"]
    columns = header.columns[has_year:]
    return replace(header, columns=columns, labels=[str(at + 1) for at in range(len(columns))])


def _unit(header: HeaderTimes, labels: pd.DataFrame, parts: Parts, layout: Layout) -> str | None:
    """What the header counts, given the parts of the time that the rows have. None if it names series."""
    if header.is_dated:
        has_own_time = "date" in parts and is_time_name(parts["date"]) and holds_dates(labels[parts["date"]])
        return None if has_own_time and not layout.across else header.unit
    if not parts:
        return "step" if layout.across or _names_each_row(labels, header) else None
    last = list(parts)[-1]
    if last == "date" and is_number(labels[parts["date"]]) and labels[parts["date"]].min() < 1e5:
        return "step" if layout.across else None
    for unit in FINER.get(last, ()):
        if header.unit == unit or (header.unit == "number" and _counts(header, unit, layout)):
            return unit
    return "step" if layout.across else None


def _counts(header: HeaderTimes, unit: str, layout: Layout) -> bool:
    is_complete = len(header.labels) in COUNTS.get(unit, ()) and int(header.labels[0]) <= 1
    # 24 bare numbers beside a date are as likely to be sensors as hours.
    is_bare = header.word in ("", "column", "m", VALUE) and unit != "hour"
    if unit == "day_of_year":
        return is_complete and (is_bare or layout.across or is_named(header.word, "day"))
    is_partial = unit == "hour" and len(header.word) > 1 and int(header.labels[-1]) <= 24
    return (is_complete and (is_bare or layout.across)) or ((is_complete or is_partial) and is_named(header.word, unit))


def _names_each_row(labels: pd.DataFrame, header: HeaderTimes) -> bool:
    """Whether the other columns give each row a name of its own, as those of a row for each series do."""
    is_time = suggests_time(header)
    texts = [name for name in labels if is_text(labels[name]) or is_id_name(name)]
    naming = [name for name in labels if name in texts or (is_time and is_whole(labels[name]))]
    if not naming or labels[naming].duplicated().any():
        return False
    return is_time or len(labels) <= 2 * len(header.columns) or (len(header.columns) >= 8 and bool(texts))


def _without_footer(labels: pd.DataFrame, values: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Lines such as "Source: ..." below the table would otherwise be series without values."""
    end = len(labels)
    while end > 1 and len(labels.columns) and np.isnan(values[end - 1]).all():
        first, *others = labels.iloc[end - 1]
        is_remark = ": " in str(first) or not any(map(str.isalnum, str(first)))
        if not is_remark and not (others and pd.isna(others).all()):
            break
        end -= 1
    if end < len(labels):
        notes.warn(f"Ignoring the rows from {str(row_namer(labels.index)(end)).lower()} on, which have no values.")
    return labels.iloc[:end].dropna(axis=1, how="all"), values[:end]


def _whole(
    labels: pd.DataFrame, values: np.ndarray, header: HeaderTimes, unit: str, layout: Layout
) -> tuple[pd.DataFrame, str]:
    """The header has the whole time, and each row is a series."""
    filled = ~np.isnan(values)
    if unit == "step":
        first = 1 if ":" in header.labels[0] else int(header.labels[0])  # Times of day without a date count from 1.
        times: pd.Index = pd.Index(first + np.arange(len(header.labels)))
        # Series of different lengths are padded with empty cells.
        kept = np.logical_or.accumulate(filled[:, ::-1], axis=1)[:, ::-1] | ~filled.any(axis=1, keepdims=True)
    else:
        times = parse_times(pa.chunked_array([header.labels]), "time", layout, lambda _: RowName("The header"))
        # Downloads often end in a year for which nobody has figures yet.
        in_use = times <= times[filled.any(axis=0)].max() if filled.any() else np.ones(len(times), bool)
        kept = np.broadcast_to(in_use, values.shape)
    if labels.columns.empty and len(labels) > 1:
        labels = labels.assign(
            series=pd.Categorical.from_codes(np.arange(len(labels)), pd.RangeIndex(1, len(labels) + 1).astype(str))
        )
    long, columns = _long(labels, values, kept)
    time = free_name(long.columns, "step" if unit == "step" else "time")
    long[time] = times.take(columns)
    return long, time


def _completed(
    labels: pd.DataFrame, values: np.ndarray, header: HeaderTimes, parts: Parts, unit: str, layout: Layout
) -> tuple[pd.DataFrame, str]:
    """The header has one part of the time. Its empty cells are times still to come, or days such as February 30."""
    if np.isnan(values).all():
        raise InvalidInput(f"There is no value in the columns from {quoted(header.columns[0])} on.", "targets")
    long, columns = _long(labels, values, ~np.isnan(values))
    parts = parts | {unit: free_name(long.columns, unit)}
    long[parts[unit]] = pd.Index(header.labels).take(columns)
    if unit == "month" and header.labels[0] != "1" and "1" in header.labels:
        notes.note(f"The year of a row is taken to be that of its {quoted(header.columns[0])}.")
        long[parts["year"]] = pd.to_numeric(long[parts["year"]].astype(str)) + (columns >= header.labels.index("1"))
    if unit == "hour" and len(header.labels) > 24 and header.unit == "number":
        minutes = columns * (1440 // len(header.labels))
        long[parts[unit]] = minutes // 60 * 100 + minutes % 60
    if unit in ("day", "day_of_year"):
        long = long[~(times_of(long, parts, layout).isna() & (columns >= 28))]
    times = read_parts(long, parts, layout)
    long = long.drop(columns=list(parts.values()))
    time = parts.get("date") or free_name(long.columns, "date")
    long[time] = times
    return long, time


def _long(labels: pd.DataFrame, values: np.ndarray, kept: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """A row for each cell that is kept, and the position in the header of each."""
    labels = labels.astype({name: "category" for name in labels if is_text(labels[name])})
    labels = labels.rename(columns={name: f"input_{name}" for name in labels if str(name).lower() in TARGET_NAMES})
    long = labels.iloc[np.repeat(np.arange(len(labels)), kept.sum(axis=1))].copy(deep=False)
    long[VALUE] = values[kept]
    return long, np.broadcast_to(np.arange(values.shape[1], dtype=np.int32), values.shape)[kept]
