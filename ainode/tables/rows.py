"""A table's rows, sorted into groups by their ids and placed on the steps of a calendar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ainode import notes
from ainode.blocks import Bools, Index, Ints, offsets_of
from ainode.errors import InvalidInput, quoted
from ainode.series import Floats
from ainode.tables.categorical import Categories
from ainode.tables.columns import is_number, narrowed, row_namer
from ainode.tables.layout import Layout, names
from ainode.tables.times.axis import Axis
from ainode.tables.times.calendar import Calendar, TimesRefused
from ainode.tables.times.unfinished import finished_steps

MAX_REFUSED = 20
"""If the times of more series are refused, the cause is in the table or its layout, and leaving them out is no cure."""


class GroupedRows:
    """A group is the rows of one id. Rows are numbered in order of id and then of time, but the table is not copied.

    `keys` has the ids of each group, `bounds` where each group's rows begin, and `steps` each row's step in its group.

    With `keep_going`, infinite values are left for the forecast to refuse. A group whose times are refused keeps only
    its first row, and has its error in `refused`.
    """

    def __init__(self, frame: pd.DataFrame, layout: Layout, columns: Sequence[str], keep_going: bool = False) -> None:
        self._keep_going = keep_going
        self.refused: dict[int, InvalidInput] = {}
        self.categories = Categories(frame, layout)
        self._values = {name: self.read(frame[name]) for name in columns}
        ids = list(names(layout.id))
        groups = group_numbers(frame, ids)
        self.bounds = offsets_of(np.bincount(groups))
        times = pd.Index(frame[layout.time], copy=False)
        axis = Axis(times, layout)
        instants = axis.encode(times, groups)
        self._order, instants = _in_order(groups, instants, self.bounds)
        del groups
        self.keys = frame.iloc[self._in_table(self.bounds[:-1])][ids].reset_index(drop=True)
        self._key_columns = [self.keys[name].array for name in ids]
        self.calendar, instants = self._find_calendar(axis, instants, layout)
        self.steps = self.calendar.positions
        self.finished: tuple[Ints, Ints] | None = None
        """Each group's first and last step whose sum is complete, if some are not."""
        if layout.aggregate == "sum" and self.calendar.is_snapped:
            valued = np.logical_or.reduce([~np.isnan(self.values(name)) for name in names(layout.targets)])
            self.finished = finished_steps(self.calendar, instants, self.bounds, valued, layout.fills_zeros)
        if self.calendar.opening_hours is not None:
            self._keep(~self.calendar.opening_hours.is_stray)
        if layout.aggregate:
            self._aggregate(layout.aggregate)

    def read(self, column: pd.Series) -> Floats:
        """A column's numbers, or its codes if it is categorical."""
        if column.name in self.categories.labels:
            return self.categories.codes(column)
        return column.to_numpy() if self._keep_going and column.dtype == np.float64 else numbers(column)

    def combine(self, column: object, steps: Any, aggregate: str) -> Any:
        """Categories cannot be added up or averaged, so a step gets its first."""
        return aggregated(steps, "first" if column in self.categories.labels else aggregate)

    def values(self, column: str, rows: Index = slice(None)) -> Floats:
        """A slice of a table that is already in order is not copied."""
        return self._values[column][self._in_table(rows)]

    def filled(self, column: str) -> Ints:
        """The rows that have a value in the column."""
        return np.flatnonzero(~np.isnan(self._values[column])[self._in_table(slice(None))])

    def first_from(self, groups: Ints, steps: Ints) -> Ints:
        """Each group's first row at or after the step beside it, or the end of its rows. A binary search of all."""
        low, high = self.bounds[groups], self.bounds[groups + 1]
        while (searching := low < high).any():
            middle = (low + high) // 2
            before = searching & (self.steps.take(middle, mode="clip") < steps)
            low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
        return low

    def label(self, group: int) -> str:
        return "/".join("" if pd.isna(column[group]) else str(column[group]) for column in self._key_columns)

    def subject(self, group: int) -> str:
        """How a message names the group."""
        return f"Series {quoted(self.label(group))}" if self._key_columns else "The series"

    def release(self) -> None:
        """Free all that is as long as the table. The groups' labels and the calendar's times still work."""
        del self._values, self._order, self.steps, self.calendar.positions

    def _in_table(self, rows: Index) -> Index:
        return rows if self._order is None else self._order[rows]

    def _find_calendar(self, axis: Axis, instants: Ints, layout: Layout) -> tuple[Calendar, Ints]:
        while True:
            try:
                return Calendar(axis, instants, self.bounds[:-1], layout, self.subject), instants
            except TimesRefused as error:
                others_left = len(self.refused) + 1 < len(self.keys)
                if not (self._keep_going and others_left) or len(self.refused) == MAX_REFUSED:
                    raise
                if error.series in self.refused:
                    raise self.refused[error.series] from None
                self.refused[error.series] = error.with_traceback(None)
                first, stop = self.bounds[error.series : error.series + 2]
                rows = np.delete(np.arange(len(instants)), slice(first + 1, stop))
                self._order, instants = rows if self._order is None else self._order[rows], instants[rows]
                self.bounds = np.searchsorted(rows, self.bounds)

    def _keep(self, kept: Bools) -> None:
        if not kept.all():
            rows = np.flatnonzero(kept)
            self._order = rows if self._order is None else self._order[rows]
            self.steps, self.bounds = self.steps[rows], np.searchsorted(rows, self.bounds)

    def _aggregate(self, aggregate: str) -> None:
        """Make the rows that fall on the same step one."""
        opens_step = np.diff(self.steps, prepend=-1) != 0
        opens_step[self.bounds[:-1]] = True
        merged = np.cumsum(opens_step) - 1
        for name in self._values:
            by_step = pd.Series(self.values(name)).groupby(merged, sort=False)
            self._values[name] = self.combine(name, by_step, aggregate).to_numpy()
        self._order, self.steps = None, self.steps[opens_step]
        self.bounds = np.append(merged[self.bounds[:-1]], len(self.steps))


def _in_order(groups: NDArray[Any], instants: Ints, bounds: Ints) -> tuple[NDArray[Any] | None, Ints]:
    """The rows in order of group and time, or None if they already are; and their times in that order."""
    # Most tables have each group's rows in order of time, and sorting by group alone is several times faster.
    order = None if (groups[1:] >= groups[:-1]).all() else narrowed(np.argsort(groups, kind="stable"))
    ordered = instants if order is None else instants[order]
    goes_back = ordered[1:] < ordered[:-1]
    goes_back[bounds[1:-1] - 1] = False
    if not goes_back.any():
        return order, ordered
    del order, ordered
    order = narrowed(np.lexsort((instants, groups)))
    return order, instants[order]


def group_numbers(frame: pd.DataFrame, ids: Sequence[str]) -> NDArray[Any]:
    """The number of each row's group, in order of id."""
    codes, with_blanks = np.zeros(len(frame), np.int64), []
    for position, name in enumerate(ids):
        level, distinct = pd.factorize(frame[name], sort=True)
        if level.min() < 0:
            level += 1
            with_blanks.append(name)
        is_dense = not position and (not with_blanks or len(distinct) > 0)
        codes = level if is_dense else pd.factorize(codes * (len(distinct) + 1) + level, sort=True)[0]
    for name in with_blanks:
        _check_blank_ids(frame[name], codes)
    return narrowed(codes)


def _check_blank_ids(ids: pd.Series, groups: Ints) -> None:
    """An empty id names a series if it has about as many rows as other series. Otherwise it is refused."""
    blank, sizes = ids.isna().to_numpy(), np.bincount(groups)
    others = np.delete(sizes, np.unique(groups[blank]))
    if len(others):
        own = sizes[groups[blank]]
        wrong = (
            (own < min(np.median(others) / 2, others.min())) | (own > 2 * others.max()) | (own < min(2, others.max()))
        )
        if wrong.any():
            row = row_namer(ids.index)(int(np.flatnonzero(blank)[wrong.argmax()]))
            raise row.error(f"the id in {quoted(ids.name)} is missing.", "id")
    notes.note(f"An empty cell in {quoted(ids.name)} counts as an id of its own.")


def numbers(column: pd.Series) -> Floats:
    values = column
    if not is_number(column) and not pd.api.types.is_bool_dtype(column):
        values = pd.to_numeric(column.astype(object), errors="coerce")
    floats = values.to_numpy(np.float64, na_value=np.nan) if values.dtype != np.float64 else values.to_numpy()
    wrong = np.isinf(floats) if values is column else ~np.isfinite(floats) & column.notna().to_numpy()
    if wrong.any():
        row = int(wrong.argmax())
        value = f"{quoted(str(column.iloc[row]))} in column {quoted(column.name)}"
        raise row_namer(column.index)(row).error(f"{value} is not a finite number.", "values")
    return floats


def aggregated(groups: Any, aggregate: str) -> Any:
    """A step whose rows are all empty stays missing, also in a sum."""
    return groups.sum(min_count=1) if aggregate == "sum" else groups.agg(aggregate)
