"""The values of covariates over the horizon, from a table of their own or from the rows that follow a series."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from ainode import notes
from ainode.analysis.failures import Failures
from ainode.analysis.slices import slices
from ainode.blocks import Bools, Ints
from ainode.errors import InvalidInput
from ainode.series import Floats
from ainode.tables.columns import as_texts, holds_dates, is_number, is_text, listed, read_times
from ainode.tables.layout import Layout, names
from ainode.tables.other_frames import as_pandas
from ainode.tables.roles import complete, flattened, with_numbers
from ainode.tables.roles.codes import without_codes
from ainode.tables.roles.time_columns import with_times
from ainode.tables.rows import GroupedRows


def with_future_columns(frame: pd.DataFrame, future: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, Layout]:
    """Unless the future covariates are named, they are the columns that the future has values in."""
    future = as_pandas(future)
    if not isinstance(future, pd.DataFrame) or future.empty:
        raise InvalidInput("The future must be a DataFrame with a row for each step of the horizon.", "future")
    future = flattened(future, layout)
    if layout.future_covariates:
        return future, layout
    with notes.collected():  # Drop the notes: the caller completes the table again, and would repeat them.
        _, found = complete(frame, layout)
    taken = (*layout.columns, found.time, *names(found.id))
    shared = [name for name in future.columns if name in frame and name not in taken and future[name].notna().any()]
    if not (shared := [name for name in shared if _is_covariate(future[name])]):
        raise InvalidInput("The future has no column of numbers or categories that the history has too.", "future")
    return future, replace(layout, id=found.id, future_covariates=shared)


def _is_covariate(column: pd.Series) -> bool:
    is_category = isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column)
    return is_number(column) or is_category or (is_text(column) and not holds_dates(column))


class Future:
    """Without a table, the values come from the rows of the history's own table."""

    def __init__(self, rows: GroupedRows, layout: Layout, table: pd.DataFrame | None) -> None:
        self._rows, self._layout, self._names = rows, layout, names(layout.future_covariates)
        self._table = None if table is None else self._indexed(table)

    def values(self, groups: Ints, starts: Ints, horizon: int, failures: Failures) -> Floats:
        """[covariates, groups, horizon], from the step in `starts` on. A series fails if a step has no row."""
        values = np.empty((len(self._names), len(groups), horizon))
        for part in slices(np.full(len(groups), horizon)):
            steps = (starts[part, None] + np.arange(horizon)).ravel()
            found, lacking = self._at(groups[part].repeat(horizon), steps)
            values[:, part], lacking = found.reshape(len(self._names), -1, horizon), lacking.reshape(-1, horizon)
            for place in np.flatnonzero(lacking.any(axis=1)).tolist():
                series = part.start + place
                failures.skip({series: self._no_row(groups[series], starts[series] + lacking[place].argmax())})
        return values

    def _no_row(self, group: int, step: int) -> InvalidInput:
        calendar = self._rows.calendar
        time = calendar.axis.show(calendar.instants(np.array([group]), np.array([step]))[0])
        return InvalidInput(
            f"{self._rows.subject(group)} has no row at {time} for the future covariates {listed(self._names)}. "
            "Give a row for each step of the horizon: at the end, with the targets empty, "
            f"or in a table of their own ({self._layout.spell(future='...')}).",
            "future",
        )

    def _at(self, groups: Ints, steps: Ints) -> tuple[Floats, Bools]:
        """The values, and which of the steps have no row."""
        rows, calendar = self._rows, self._rows.calendar
        instants = calendar.instants(groups, steps)
        if self._table is None:
            found = np.minimum(rows.first_from(groups, steps), rows.bounds[groups + 1] - 1)
            lacking = rows.steps[found] != steps
        else:
            found = self._table.index.get_indexer(pd.MultiIndex.from_arrays([groups, instants]))
            lacking = found < 0
        if self._table is None:
            return np.array([rows.values(name, found) for name in self._names]), lacking
        values = np.full((len(self._names), len(found)), np.nan)
        values[:, ~lacking] = self._table.iloc[found[~lacking]].to_numpy().T
        return values, lacking

    def _indexed(self, table: pd.DataFrame) -> pd.DataFrame:
        """The covariates, indexed by group and time. Rows of ids that have no history are left out."""
        layout, calendar, ids = self._layout, self._rows.calendar, names(self._layout.id)
        if layout.time not in table:
            # The history's time may have been made of several columns, and then so is the future's.
            table, _ = with_times(table.copy(deep=False), replace(layout, time=None))
        table, remarks = with_numbers(
            table.copy(deep=False), replace(layout, targets=(), categorical=tuple(self._rows.categories.labels))
        )
        remarks.tell(self._names)
        if lacking := [name for name in (*ids, layout.time, *self._names) if name not in table]:
            raise InvalidInput(f"The future has no column {listed(lacking)}.", "future")
        table = without_codes(table, self._names, layout)
        groups = np.zeros(len(table), np.int64)
        if ids:
            known, asked = (
                pd.MultiIndex.from_arrays([as_texts(each[name]) for name in ids]) for each in (self._rows.keys, table)
            )
            groups = known.get_indexer(asked)
        instants = calendar.axis.encode(read_times(table[layout.time], layout), groups)
        index = pd.MultiIndex.from_arrays([groups, calendar.snap(instants)])
        values = pd.DataFrame({name: self._rows.read(table[name]) for name in self._names}, index)[groups >= 0]
        if layout.aggregate:
            by_step = values.groupby(level=[0, 1])
            return pd.DataFrame(
                {name: self._rows.combine(name, by_step[name], layout.aggregate) for name in self._names}
            )
        if values.index.has_duplicates:
            group, instant = values.index[values.index.duplicated()][0]
            problem = f"has the repeated timestamp {calendar.axis.show(instant)} in its future"
            fix = f"If the clocks went back then, give {layout.spell(timezone='ZONE')}; if not, remove one of the rows"
            raise InvalidInput(f"{self._rows.subject(group)} {problem}. {fix}.", "future")
        return values
