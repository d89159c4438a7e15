"""A data frame as a block of series on one calendar, and the way back from arrays to a frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ainode import notes
from ainode.analysis.failures import Failures
from ainode.analysis.slices import slices
from ainode.blocks import Block, Ids, Ints, Lines, Texts, offsets_of, ranges
from ainode.errors import quoted
from ainode.tables.columns import listed
from ainode.tables.future import Future, with_future_columns
from ainode.tables.layout import Layout, names
from ainode.tables.roles import complete
from ainode.tables.roles.review import review
from ainode.tables.rows import GroupedRows
from ainode.tables.spans import SeriesSpans


class Panel:
    """A group is the rows of one id, and a line is one target of one group.

    Each line is a series, or with `layout.joint` a group's lines are one series together. Both are in order of id and
    then of target, whatever the order of the rows. `lengths` has the number of steps in each series.

    `failures` is told of a series with no values, wrong times, or no rows for its future. By default, that is an error.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        layout: Layout,
        future: pd.DataFrame | None = None,
        failures: Failures | None = None,
        from_first_row: bool = False,
    ) -> None:
        self.failures = failures or Failures()
        if future is not None:
            future, layout = with_future_columns(frame, future, layout)
        frame, self.layout = complete(frame, layout)
        review(frame, layout, self.layout)
        self.ids, self.targets = names(self.layout.id), names(self.layout.targets)
        self.known_ahead = names(layout.future_covariates)
        self.covariates = names(layout.past_covariates) + self.known_ahead
        self._rows = GroupedRows(frame, self.layout, self.targets + self.covariates, self.failures.keep_going)
        self.keys, self.calendar = self._rows.keys, self._rows.calendar
        self.targets_per_series = len(self.targets) if layout.joint else 1
        self._series_per_group = len(self.targets) // self.targets_per_series
        for group, error in self._rows.refused.items():
            own = range(group * self._series_per_group, (group + 1) * self._series_per_group)
            self.failures.skip(dict.fromkeys(own, error))
        self._spans = SeriesSpans(
            self._rows, self.layout, bool(self.known_ahead) and future is None, self.failures, from_first_row
        )
        self._firsts, self.lengths = self._spans.firsts, self._spans.lengths
        self._future = Future(self._rows, self.layout, future)

    def __len__(self) -> int:
        return len(self.keys) * self._series_per_group

    @property
    def num_lines(self) -> int:
        return len(self.keys) * len(self.targets)

    @property
    def line_lengths(self) -> Ints:
        return np.repeat(self.lengths, self.targets_per_series)

    @property
    def num_steps_ahead(self) -> int:
        """How many steps the rows with future covariates reach beyond the series, where that is least."""
        if not self.known_ahead:
            return 0
        last_rows = self._rows.bounds[np.arange(len(self)) // self._series_per_group + 1] - 1
        return max(0, int((self._rows.steps[last_rows] - self._firsts - self.lengths + 1).min()))

    @property
    def season(self) -> int:
        return self.calendar.season

    @property
    def calendar_season(self) -> int | None:
        """Numbered steps say nothing of a season."""
        return None if self.calendar.axis.numeric else self.season

    def end_together(self) -> None:
        """Give the series that end early missing values up to the latest end, so that their forecasts can be added."""
        groups, lasts = np.arange(len(self)) // self._series_per_group, self._firsts + self.lengths - 1
        ends = self.calendar.steps_at(int(self.calendar.instants(groups, lasts).max()))[groups]
        if len(early := np.flatnonzero((ends > lasts) & self.failures.kept(len(self)))):
            count = f" ({len(early):,} series do)" if len(early) > 1 else ""
            problem = f"ends before the others{count}. It is taken to go on, with its last values missing"
            fix = f"If it has stopped, give {self.layout.spell(fill='zero')}"
            notes.warn(f"{self._rows.subject(int(groups[early[0]]))} {problem}. {fix}.")
        self.lengths = self.lengths + np.maximum(ends - lasts, 0)

    def hierarchy_keys(self, hierarchy: Sequence[str]) -> tuple[list[str], Texts, Ints]:
        """The id columns with the hierarchy's first, each series' cells in them, and the number of its target."""
        columns = [*hierarchy, *(name for name in self.ids if name not in hierarchy)]
        groups, targets = np.divmod(np.arange(len(self)), self._series_per_group)
        return columns, self.keys[columns].astype(str).to_numpy(object)[groups], targets

    def block(self, context: int | None = None, horizon: int | None = None) -> Block:
        """Each series' newest `context` steps, with NaN in the gaps, and its covariates over the `horizon`."""
        size, num_targets = len(self), self.targets_per_series
        covariates = sorted(self.covariates, key=str)
        width = num_targets + len(covariates)
        groups, stops = np.arange(size) // self._series_per_group, self._firsts + self.lengths
        # A category's number comes from the whole history, whatever the context.
        categories = self._rows.categories
        starts = self._firsts if categories.labels else stops - np.minimum(self.lengths, context or self.lengths)
        self._spans.check_size(stops - starts)
        if horizon:
            self._spans.warn_of_late_start()
        future = None
        if horizon and self.known_ahead:
            ahead = self._future.values(groups, stops, horizon, self.failures)
            future = Lines(ahead.ravel(), np.zeros(size * width, np.int64), np.zeros(size * width, np.int64))
            for number, name in enumerate(self.known_ahead):
                own = slice(num_targets + covariates.index(name), None, width)
                future.starts[own], future.lengths[own] = (number * size + np.arange(size)) * horizon, horizon
        line_names = np.array([None] * num_targets + list(map(str, covariates)), object)
        block = Block(
            self._histories(groups, starts, stops, covariates),
            np.arange(size + 1) * width,
            np.full(size, num_targets),
            np.full(size, num_targets > 1),
            future,
            np.tile(line_names, size) if covariates else None,
            Ids(_SeriesNames(self._rows, self.targets if self._series_per_group > 1 else ())),
        )
        return categories.encoded(block, context) if categories.labels else block

    def labels_of(self, covariate: str) -> pd.Index | None:
        """Its categories in the order of their codes; None if it holds numbers."""
        return self._rows.categories.labels.get(covariate)

    def release_rows(self) -> None:
        """Make room for the results once the block is made. After this, `block` and `history` cannot be called."""
        self._rows.release()

    def history(self, group: int, target: int) -> pd.Series:
        """One target of one group, indexed by time."""
        line = group * len(self.targets) + target
        first, length = (each[line // self.targets_per_series] for each in (self._firsts, self.lengths))
        rows = slice(*self._rows.first_from(np.full(2, group), np.array([first, first + length])))
        values = np.full(length, self._spans.fill_value)
        values[self._rows.steps[rows] - first] = self._rows.values(self.targets[target], rows)
        return pd.Series(values, self.times(np.array([line]), np.array([0]), length))

    def describe(self) -> str:
        zone = self.calendar.axis.zone
        roles = {"id": self.ids, "values": self.targets, "covariates": self.covariates}
        roles["as categories"] = tuple(map(str, self._rows.categories.labels))
        found = "".join(f"; {role} {listed(columns)}" for role, columns in roles.items() if columns)
        steps = f"{self.calendar.name}{f' in {zone}' if zone else ''}"
        steps += " in opening hours" if self._rows.calendar.opening_hours else ""
        found += self._spans.describe_gaps()
        return f"{len(self):,} series; time {quoted(self.layout.time)}, frequency {steps}{found}"

    def times(self, lines: Ints, starts: Ints, counts: Ints | int) -> pd.Index:
        """The times of `counts` steps of each of these lines. `starts` are counted from the line's first step."""
        counts, series = np.broadcast_to(counts, len(lines)), lines // self.targets_per_series
        offsets = offsets_of(counts)
        instants = np.empty(offsets[-1], np.int64)
        for part in slices(counts):
            groups = np.repeat(series[part] // self._series_per_group, counts[part])
            steps = ranges(self._firsts[series[part]] + starts[part], counts[part])
            instants[offsets[part.start] : offsets[part.stop]] = self.calendar.instants(groups, steps)
        return self.calendar.axis.decode(instants)

    def frame(self, lines: Ints, starts: Ints, counts: Ints | int, columns: Mapping[str, Any]) -> pd.DataFrame:
        """A row for each step that `times` gives. Arrays in `columns` are in that order."""
        groups, targets = np.divmod(lines, len(self.targets))
        labels = {name: ids.repeat(counts) for name, ids in self._id_columns(groups).items()}
        labels[self.layout.time] = self.times(lines, starts, counts)
        return self._assemble(labels, targets.repeat(counts) if len(self.targets) > 1 else None, columns)

    def labelled(self, columns: Mapping[str, Any]) -> pd.DataFrame:
        """A row for each series."""
        groups, targets = np.divmod(np.arange(len(self)), self._series_per_group)
        return self._assemble(self._id_columns(groups), targets if self._series_per_group > 1 else None, columns)

    def _id_columns(self, groups: Ints) -> dict[Any, Any]:
        return {name: self.keys[name].array.take(groups) for name in self.ids}

    def _assemble(self, labels: dict[Any, Any], targets: Ints | None, columns: Mapping[str, Any]) -> pd.DataFrame:
        ours = {} if targets is None else {"target": np.array(self.targets, dtype=object)[targets]}
        ours |= {name: values.ravel() if isinstance(values, np.ndarray) else values for name, values in columns.items()}
        theirs = {f"input_{name}" if name in ours else name: values for name, values in labels.items()}
        return pd.DataFrame(theirs | ours, copy=False)

    def _histories(self, groups: Ints, starts: Ints, stops: Ints, covariates: list[str]) -> Lines:
        """For each series, its targets and then the covariates, over the steps from its start to its stop."""
        rows, lengths = self._rows, stops - starts
        first_rows = rows.first_from(groups, starts)
        num_rows = rows.first_from(groups, stops) - first_rows
        if len(self.targets) == 1 and not covariates and (num_rows == lengths).all():
            # With one column and no gaps, the series are runs of that column.
            return Lines(np.ascontiguousarray(rows.values(self.targets[0])), first_rows, lengths)

        width = self.targets_per_series + len(covariates)
        history = Lines.from_lengths(np.full(lengths.sum() * width, np.nan), lengths.repeat(width))
        if self.layout.fills_zeros:
            history.values[np.repeat(np.arange(len(history)) % width < self.targets_per_series, history.lengths)] = 0
        for first in range(self._series_per_group):
            own = np.arange(first, len(self), self._series_per_group)
            columns = [*self.targets[first : first + self.targets_per_series], *covariates]
            for part in slices(num_rows[own]):
                series = own[part]
                chosen = ranges(first_rows[series], num_rows[series])
                for line, name in enumerate(columns):
                    step_zero = np.repeat(history.starts[series * width + line] - starts[series], num_rows[series])
                    history.values[step_zero + rows.steps[chosen]] = rows.values(name, chosen)
        return history


@dataclass(frozen=True)
class _SeriesNames:
    """Spells a series' id only when a message or a remote request needs it."""

    rows: GroupedRows
    targets: tuple[str, ...]
    """Empty if each group is one series."""

    def __getitem__(self, index: int) -> str | None:
        group, target = divmod(index, len(self.targets) or 1)
        parts = [self.rows.label(group)] if len(self.rows.keys.columns) else []
        return "/".join([*parts, *map(str, self.targets[target : target + 1])]) or None
