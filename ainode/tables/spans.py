"""Where each series starts and ends, and what its steps without a row hold."""

from __future__ import annotations

import numpy as np

from ainode import notes
from ainode.analysis.failures import Failures
from ainode.blocks import Ints
from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.forecasts import MAX_RESULT_POINTS
from ainode.tables.layout import Layout, names
from ainode.tables.rows import GroupedRows

LONG_SERIES = 20_000_000
MOST_STEPS_PER_ROW = 100
"""A series may not be both longer than `LONG_SERIES` and emptier than this."""


class SeriesSpans:
    """`firsts` and `lengths` have an entry for each series, in steps of its group.

    A series starts at its first value, or `from_first_row` at its group's first row, even an empty one.
    It ends at its group's last row, even an empty one, except that a target whose values stop before the other targets'
    do ends at its own last value. With `has_future_rows`, empty rows at the end are the future. If steps without rows
    are zeros, a series goes on to the table's end.
    """

    def __init__(
        self, rows: GroupedRows, layout: Layout, has_future_rows: bool, failures: Failures, from_first_row: bool = False
    ) -> None:
        self._rows, self._layout = rows, layout
        self.fill_value = 0.0 if layout.fills_zeros else np.nan
        firsts, last_values = self._first_and_last_values(failures)
        if from_first_row:
            firsts[:] = rows.steps[rows.bounds[:-1], None]
        latest = last_values.max(axis=1, keepdims=True)
        if layout.joint:
            firsts, last_values = firsts.min(axis=1, keepdims=True), latest
        last_rows = latest if has_future_rows else rows.steps[rows.bounds[1:, None] - 1]
        goes_on = (last_values == latest) | (bool(layout.future_covariates) and not has_future_rows)
        lasts = np.where(goes_on, self._table_end(last_rows) if layout.fills_zeros else last_rows, last_values)
        if rows.finished is not None:
            firsts, lasts = self._clipped(firsts, lasts, *(each[:, None] for each in rows.finished))
        self.firsts, self.lengths = firsts.ravel(), (lasts - firsts + 1).ravel()
        self._groups = np.arange(len(self.firsts)) // firsts.shape[1]
        ends_empty = (last_values < last_rows) & (last_values < lasts)
        self._late = np.flatnonzero(ends_empty.ravel() & failures.kept(len(self.firsts)))
        self._num_steps, self._num_gaps = self._count_gaps(firsts.min(axis=1), lasts.max(axis=1))
        self._tell_of_gaps()

    def describe_gaps(self) -> str:
        if not self._num_gaps:
            return ""
        filled = "zero" if self._layout.fills_zeros else "missing"
        return f"; {self._num_gaps:,} of {self._num_steps:,} steps have no row and are {filled}"

    def warn_of_late_start(self) -> None:
        if not len(self._late):
            return
        series, calendar = self._late[:1], self._rows.calendar
        start = calendar.axis.show(calendar.instants(self._groups[series], (self.firsts + self.lengths)[series])[0])
        others = f" ({len(self._late):,} series end like this)" if len(self._late) > 1 else ""
        problem = f"ends in rows without a value, so its forecast starts after them, at {start}{others}"
        flag = self._layout.spell(future_covariates="COLUMN")
        fix = f"Remove those rows, or name what they know of the future with {flag}"
        notes.warn(f"{self._rows.subject(int(self._groups[series[0]]))} {problem}. {fix}.")

    def check_size(self, lengths: Ints) -> None:
        """Refuse to lay out this many steps of each series if they are nearly all gaps, and would fill the memory."""
        if not self._num_gaps:
            return
        num_rows = np.diff(self._rows.bounds)[self._groups]
        empty = (lengths > LONG_SERIES) & (lengths > MOST_STEPS_PER_ROW * num_rows)
        added = int(np.maximum(lengths - num_rows, 0).sum())
        if empty.any():
            at = int(empty.argmax())
            problem = f"{self._rows.subject(int(self._groups[at]))} has {num_rows[at]:,} rows in {lengths[at]:,} steps"
        elif added > MAX_RESULT_POINTS:
            problem = f"The series have {added:,} steps without a row, and the limit is {MAX_RESULT_POINTS:,}, in steps"
        else:
            return
        raise LimitExceeded(f"{problem} of {self._rows.calendar.name}. Choose a coarser frequency.", "freq")

    def _first_and_last_values(self, failures: Failures) -> tuple[Ints, Ints]:
        """Their steps, as [groups, targets]."""
        rows, targets = self._rows, names(self._layout.targets)
        firsts, lasts = np.empty((2, len(rows.keys), len(targets)), np.int64)
        for column, name in enumerate(targets):
            filled = rows.filled(name)
            first, beyond = np.searchsorted(filled, rows.bounds[:-1]), np.searchsorted(filled, rows.bounds[1:])
            some = first < beyond
            for group in np.flatnonzero(~some).tolist():
                problem = f"{rows.subject(group)} has no value in column {quoted(name)}: all are missing."
                series = group if self._layout.joint else group * len(targets) + column
                failures.skip({series: InvalidInput(problem, "targets")})
                firsts[group, column] = lasts[group, column] = rows.steps[rows.bounds[group]]
            firsts[some, column] = rows.steps[filled[first[some]]]
            lasts[some, column] = rows.steps[filled[beyond[some] - 1]]
        return firsts, lasts

    def _table_end(self, lasts: Ints) -> Ints:
        """Each group's step at the latest of all their `lasts`, or the step before its rows of the future."""
        rows, groups, own = self._rows, np.arange(len(lasts)), lasts[:, 0].astype(np.int64)
        ends = np.maximum(own, rows.calendar.steps_at(int(rows.calendar.instants(groups, own).max())))
        following = rows.first_from(groups, own + 1)
        before_future = np.minimum(ends, rows.steps.take(following, mode="clip") - 1)
        return np.where(following < rows.bounds[1:], before_future, ends)[:, None]

    def _clipped(self, firsts: Ints, lasts: Ints, earliest: Ints, latest: Ints) -> tuple[Ints, Ints]:
        """Each series' first and last step, without its unfinished periods.

        A series that has only unfinished periods keeps them, unless empty steps are zeros: then it is a single zero.
        """
        starts, ends = np.maximum(firsts, earliest), np.minimum(lasts, latest)
        if self._layout.fills_zeros:
            return np.minimum(starts, ends), ends
        return np.where(starts > ends, firsts, starts), np.where(starts > ends, lasts, ends)

    def _count_gaps(self, firsts: Ints, lasts: Ints) -> tuple[int, int]:
        """The steps of all groups, and how many of them have no row."""
        rows, num_steps = self._rows, int((lasts - firsts + 1).sum())
        ends = rows.steps[rows.bounds[1:] - 1]
        if (ends - rows.steps[rows.bounds[:-1]] + 1 == np.diff(rows.bounds)).all() and (lasts <= ends).all():
            return num_steps, int((firsts < 0).sum())
        groups = np.arange(len(firsts))
        return num_steps, num_steps - int((rows.first_from(groups, lasts + 1) - rows.first_from(groups, firsts)).sum())

    def _tell_of_gaps(self) -> None:
        layout, counted = self._layout, f"{self._num_gaps:,} of {self._num_steps:,} periods have no row"
        if layout.fill is None and layout.fills_zeros and self._num_gaps:
            notes.note(f"{counted}, and sum to 0. If they are unknown, give {layout.spell(fill='missing')}.")
        elif layout.fill is None and 4 * self._num_gaps > self._num_steps:
            notes.note(f"{counted}, and count as missing. If they mean 0, give {layout.spell(fill='zero')}.")
        if (hours := self._rows.calendar.opening_hours) is not None:
            left_out = f" {hours.is_stray.sum():,} rows outside them are left out." if hours.is_stray.any() else ""
            fix = f"To forecast around the clock, give {layout.spell(fill='zero')} or {layout.spell(fill='missing')}."
            notes.note(f"The rows keep opening hours ({hours.describe()}), and so does the result.{left_out} {fix}")
