"""Finds the column or columns that hold a table's time, and reads them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ainode import notes
from ainode.errors import InvalidInput, quoted
from ainode.tables.columns import holds_dates, is_number, is_text, is_time_name, listed, read_times, row_namer
from ainode.tables.layout import Layout, names
from ainode.tables.roles.date_parts import Parts, counted_parts, finer_parts, is_named, is_unnamed, joined, part_values
from ainode.tables.times.dates import from_numbers

SEARCHED_COLUMNS = 100
"""Beyond this many columns, only those named like a time are looked at."""
VAGUE_TIME_NAME = re.compile(r"(.*[ _.-])?(time|day|period|zeit)|t|ts|dt")
"""Names that fit dates as well as counts. `step`, `seconds` and `time_s` say that their numbers are counts."""


def named_time_columns(present: Collection[str], layout: Layout) -> tuple[str, ...]:
    """A name with commas means several columns, unless one is called just that."""
    if isinstance(layout.time, str) and layout.time not in present and "," in layout.time:
        return tuple(name.strip() for name in layout.time.split(","))
    return names(layout.time)


def free_columns(frame: pd.DataFrame, layout: Layout) -> list[str]:
    """The columns without a role that could be part of the time."""
    named = set(layout.columns)
    free = [name for name in frame.columns if name not in named]
    return [name for at, name in enumerate(free) if at < SEARCHED_COLUMNS or is_time_name(name)]


def find_time(frame: pd.DataFrame, layout: Layout) -> str | None:
    """The time column, or the coarsest of them."""
    if layout.time is not None:
        return next(iter(named_time_columns(frame.columns, layout)), None)
    free = free_columns(frame, layout)
    for name in sorted(free, key=lambda name: not is_time_name(name)):
        if holds_dates(frame[name]) and (is_time_name(name) or len(frame) < 3 or frame[name].nunique() > 1):
            return name
    named = [name for name in free if is_time_name(name)]
    hinted = [name for name in free if re.search(r"(^|[ _(])(date|time|timestamp|epoch)($|[ _)])", str(name).lower())]
    guesses = (
        (name for name in named if _spells_dates(frame[name], layout)),
        (name for name in free if _is_year(frame[name], is_first=name == free[0])),
        named,
        (name for name in hinted if not is_number(frame[name]) or frame[name].min() > 1e5),
        # Taking dates that cannot be read as the time gives an error. Ignoring them would silently use the row order.
        (name for name in free if _mentions_years(frame[name].head(20))),
    )
    return next((name for guess in guesses for name in guess), None)


def find_parts(frame: pd.DataFrame, layout: Layout) -> Parts:
    """The time's columns by unit. A lone column that is no year is filed under `date`, whatever it holds."""
    first = find_time(frame, layout)
    if first is None:
        return {}
    rest = named_time_columns(frame.columns, layout)[1:]
    parts = {"year" if _is_year(frame[first], is_first=True, has_month=bool(rest)) else "date": first}
    if layout.time is not None:
        parts = counted_parts(frame, parts, rest, every=True)
        for name in rest[len(parts) - 1 :]:
            problem = f"The column {quoted(name)} cannot be read as a part of the time that follows {quoted(first)}."
            raise InvalidInput(f"{problem} Name a year or a date first, and then ever finer parts.", "time")
        return parts
    free = [name for name in free_columns(frame, layout) if name != first]
    following = list(frame.columns[list(frame.columns).index(first) + 1 :][:6])
    if is_unnamed(first):
        parts = counted_parts(frame, parts, [name for name in following[:-1] if name in free], every=False)
    return finer_parts(frame, parts, free)


def with_times(frame: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, str | None]:
    """The frame with its time read into one column, and that column's name."""
    parts = find_parts(frame, layout)
    if not parts or (len(frame.columns) == 1 and is_number(frame.iloc[:, 0]) and layout.time is None):
        return frame, None
    time = next(iter(parts.values()))
    if "date" in parts or len(parts) == 1:
        times = read_times(frame[time], layout)
        if _may_be_day_numbers(times, time):
            advice = "If they are a spreadsheet's day numbers, call the column 'date'."
            notes.note(f"The numbers in {quoted(time)} are read as steps. {advice}")
        if len(parts) == 1 or not _can_be_refined(times, frame[parts["hour"]], layout):
            # Setting a column copies it, which a column that already holds these times does not need.
            if frame[time].dtype != times.dtype or not times.equals(pd.Index(frame[time], copy=False)):
                frame[time] = times
            return frame, time
    times = read_parts(frame, parts, layout)
    say = notes.note if is_unnamed(time) else notes.summarise
    say(
        "The time is made of " + ", ".join(f"{quoted(name)} ({unit.replace('_', ' ')})" for unit, name in parts.items())
    )
    for name in [*parts.values(), *_restating(frame, parts, layout)]:
        del frame[name]
    time = time if "date" in parts else free_name(frame.columns, "date")
    frame[time] = times
    return frame, time


def _may_be_day_numbers(times: pd.Index, name: str) -> bool:
    """Whether a spreadsheet would show these numbers as dates from 1970 to 2050, and their name leaves that open."""
    if not (is_unnamed(name) or VAGUE_TIME_NAME.fullmatch(str(name).lower())):
        return False
    return times.dtype.kind in "iuf" and len(times) > 0 and bool(25_569 <= times.min() <= times.max() < 55_154)


def read_parts(frame: pd.DataFrame, parts: Parts, layout: Layout) -> pd.DatetimeIndex:
    times = times_of(frame, parts, layout)
    if times.hasnans:
        row = int(times.isna().argmax())
        cells = listed(str(frame[name].iloc[row]).removesuffix(".0") for name in parts.values())
        problem = f"{cells} in the columns {listed(parts.values())} is not a date"
        raise row_namer(frame.index)(row).error(f"{problem}.", "time")
    return times


def times_of(frame: pd.DataFrame, parts: Parts, layout: Layout) -> pd.DatetimeIndex:
    """With NaT where the parts make no time."""
    dates = pd.DatetimeIndex(read_times(frame[parts["date"]], layout)) if "date" in parts else None
    return joined({unit: part_values(frame[name], unit) for unit, name in parts.items() if unit != "date"}, dates)


def free_name(taken: Sequence[str] | pd.Index, name: str) -> str:
    while name in taken:
        name += "_"
    return name


def _can_be_refined(times: pd.Index, hours: pd.Series, layout: Layout) -> bool:
    """Whether the dates lack a time of day. Beside one row a day, an hour that varies is a measurement."""
    is_daily = isinstance(times, pd.DatetimeIndex) and times.is_normalized
    if layout.time is not None and not is_daily:
        raise InvalidInput(f"{quoted(hours.name)} can only refine a column of dates without a time of day.", "time")
    if layout.time is not None or not is_daily:
        return is_daily
    return (times.has_duplicates or hours.nunique() == 1) and not np.isnan(part_values(hours, "hour")).any()


def _restating(frame: pd.DataFrame, parts: Parts, layout: Layout) -> list[str]:
    """Columns that say the same again, such as the quarter beside a month, or the decimal year 1958.2."""
    if "year" not in parts:
        return []
    head = frame.head(200)
    years = part_values(head[parts["year"]], "year")
    return [
        name
        for name in free_columns(frame, replace(layout, time=None))
        if name not in parts.values()
        and (
            str(name).lower() in ("quarter", "month", "week")
            or (is_number(head[name]) and (np.floor(head[name].to_numpy(float, na_value=np.nan)) == years).all())
        )
    ]


def _is_year(column: pd.Series, is_first: bool, has_month: bool = False) -> bool:
    """By its name; or, for a table's first column, because it counts through the years."""
    has_name = is_named(column.name, "year")
    if not (has_name or is_first) or column.dtype.kind in "Mm":
        return False
    cells = pd.to_numeric(column.head(2000).astype(str), errors="coerce").dropna()
    seen = np.unique(cells.to_numpy(float))
    if 2 * len(cells) <= len(column.head(2000)) or (np.floor(seen) != seen).any():
        return False
    if has_name or has_month:
        is_short = seen[0] >= 0 and seen[-1] < 100 and (has_month or len(str(column.name).strip("#")) <= 4)
        return bool(is_short or 1000 <= seen[0] <= seen[-1] <= 2999)
    is_run = len(seen) > 1 or is_unnamed(column.name)
    return bool(is_run and 1700 <= seen[0] <= seen[-1] <= 2100 and (np.diff(seen) == 1).all())


def _spells_dates(column: pd.Series, layout: Layout) -> bool:
    """Whether it holds numbers such as 20240131, or Unix times."""
    sample = column.head(20).dropna()
    if not is_number(sample) or sample.empty:
        return False
    return isinstance(from_numbers(pd.Index(sample.to_numpy(float)), str(column.name), layout), pd.DatetimeIndex)


def _mentions_years(sample: pd.Series) -> bool:
    return (
        is_text(sample) and all(re.search(r"\b(19|20)\d\d\b", str(value)) for value in sample) and sample.nunique() > 1
    )
