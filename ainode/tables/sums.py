"""`sum_over`: asks the model for what totals over time need, and makes them from its forecast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from ainode import notes
from ainode.analysis.failures import Failures
from ainode.analysis.period_sums import NUM_PATHS, error_correlations, total_quantiles
from ainode.analysis.planned import PlannedBlock
from ainode.analysis.slices import slices
from ainode.backend import Capabilities
from ainode.blocks import Ints
from ainode.errors import InvalidInput
from ainode.forecasts import ForecastBlock, ForecastRequest
from ainode.models.layers.quantiles import levels_across
from ainode.options import POINT, integer, number, parsed, quantile_level
from ainode.series import Floats
from ainode.tables.periods import Periods, find_periods

if TYPE_CHECKING:
    from ainode.tables.timeline import Timeline


class Sums:
    """Everything that can be wrong is found when this is made, before any forecast."""

    def __init__(self, period: str, request: ForecastRequest, able: Capabilities, timeline: Timeline | None) -> None:
        self._period, self._quantiles = period, tuple(request.quantiles)
        if period.strip().lstrip("+-").isdecimal():
            self._cohorts = np.zeros(len(request.series), np.int64) if timeline is None else timeline.cohorts
            self._periods = _every(parsed("sum_over", integer(1), period), request.horizon, timeline)
        elif timeline is None:
            raise InvalidInput("sum_over must be a number of steps, unless freq and end give the dates.", "sum_over")
        else:
            self._cohorts, self._periods = timeline.cohorts, find_periods(timeline, period, request.horizon)

        options = {str(name).strip().lower(): value for name, value in request.options.items() if value is not None}
        low, high = (options.get(name) for name in ("lower_bound", "upper_bound"))
        self._limits = (
            -np.inf if low is None else parsed("lower_bound", number(), low),
            np.inf if high is None else parsed("upper_bound", number(), high),
        )
        self._point_level: float | None = None
        self.request = request
        """What to ask the model for."""
        if able.quantile_range:
            # Means add up, and quantiles do not. So a total's median or quantile is taken from sums of sampled paths.
            if "quantile" in options:
                self._point_level = parsed("quantile", quantile_level, options.pop("quantile"))
            elif parsed("point", POINT.parse, options.get("point", "mean")) == "median":
                self._point_level = 0.5
            needs_paths = self._quantiles or self._point_level
            levels = levels_across(able.quantile_range) if needs_paths else ()
            self.request = replace(request, quantiles=levels, options={**options, "point": "mean"})

    @property
    def is_additive(self) -> bool:
        """Whether the point forecast of a total is the sum of its steps'."""
        return self._point_level is None

    def total(self, steps: PlannedBlock, failures: Failures) -> PlannedBlock:
        """A first period that began in the history includes what has happened in it so far."""
        series = steps.made.series
        shape = len(steps.made.values), max(len(each.bounds) for each in self._periods) - 1
        totals = PlannedBlock(
            ForecastBlock(series, self._quantiles, np.full((shape[0], 1 + len(self._quantiles), shape[1]), np.nan)),
            np.array([len(each.bounds) - 1 for each in self._periods])[self._cohorts],
            None if steps.baseline is None else np.full(shape, np.nan),
            {name: np.full(shape, np.nan) for name in steps.effects},
            None if self._periods[0].labels is None else [self._periods[each].labels for each in self._cohorts],
        )
        totals.made.choices.update(steps.made.choices)
        kept = np.flatnonzero(failures.kept(len(series)))
        order = kept[np.argsort(self._cohorts[kept], kind="stable")]
        for cohort in np.split(order, np.flatnonzero(np.diff(self._cohorts[order])) + 1):
            for part in slices(NUM_PATHS * series.num_targets[cohort]):
                self._fill(totals, steps, cohort[part], self._periods[self._cohorts[cohort[0]]].bounds)
        self._describe(totals, kept)
        return totals

    def _fill(self, totals: PlannedBlock, steps: PlannedBlock, chosen: Ints, bounds: Ints) -> None:
        """For some series of one cohort."""
        some, lines = steps.made.series.take(chosen), steps.made.series.targets_of(chosen)
        history, values = some.history.take(some.target_lines), steps.made.values[lines]
        edges = np.maximum(bounds, 0).tolist()
        so_far = np.zeros((len(lines), len(edges) - 1))
        if bounds[0] < 0:
            # Before a series starts, nothing has happened in it.
            so_far[:, 0] = [history[line][bounds[0] :].sum() for line in range(len(lines))]

        def summed(points: Floats) -> Floats:
            return np.add.reduceat(points[:, : edges[-1]], edges[:-1], axis=1)

        periods = slice(len(edges) - 1)
        totals.made.values[lines, 0, periods] = so_far + summed(values[:, 0])
        if totals.baseline is not None and steps.baseline is not None:
            totals.baseline[lines, periods] = so_far + summed(steps.baseline[lines])
        for name, effect in steps.effects.items():
            totals.effects[name][lines, periods] = summed(effect[lines])
        if wanted := [*([self._point_level] if self._point_level else []), *self._quantiles]:
            correlations = np.array([error_correlations(history[line], edges) for line in range(len(lines))])
            for period, (start, stop) in enumerate(pairwise(edges)):
                own = values[:, 1:, start:stop]
                found = total_quantiles(own, steps.made.quantiles, correlations[:, period], wanted, self._limits)
                totals.made.values[lines, -len(wanted) :, period] = so_far[:, [period]] + found

    def _describe(self, totals: PlannedBlock, kept: Ints) -> None:
        centre = "the sum of its steps' means" if self.is_additive else f"its {self._point_level:g} quantile"
        notes.summarise(f"Totals over {self._period}: the forecast of each is {centre}")
        if any(each.bounds[0] < 0 for each in self._periods):
            notes.note("The first period began in the history, so its total includes the actual values so far.")
        if unknown := int(np.isnan(totals.made.values[totals.made.series.targets_of(kept), 0, 0]).sum()):
            notes.warn(f"The first total of {unknown:,} series is empty, because an actual value in it is missing.")


def _every(size: int, horizon: int, timeline: Timeline | None) -> Sequence[Periods]:
    """Runs of `size` steps from the first forecast on, each labelled by its first step."""
    if size > horizon:
        raise InvalidInput(f"A horizon of {horizon} does not finish one period of {size} steps.", "horizon")
    if horizon % size:
        whole = horizon + size - horizon % size
        notes.note(f"The horizon ends within a period, which is left out. A horizon of {whole} would finish it.")
    bounds = np.arange(0, horizon + 1, size)
    if timeline is None:
        return [Periods(bounds, None)]
    return [Periods(bounds, timeline.times(cohort, 0, horizon)[bounds[:-1]]) for cohort in range(timeline.num_cohorts)]
