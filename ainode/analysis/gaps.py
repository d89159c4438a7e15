"""Fills missing values. Each gap is forecast from the points before it, and backwards from the points after it.

The two are averaged at each point, the one with the narrower interval counting more. For a random walk that gives the
straight line, and for a seasonal series it keeps the pattern. Covariates and the other targets are known over a gap.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ainode.analysis.running import (
    Progress,
    check_result_size,
    checked,
    collect,
    deadline,
    forecaster,
    reserve,
    valid_block,
)
from ainode.backend import Backend, Capabilities
from ainode.blocks import Block, Bools, Ids, Ints, Lines, offsets_of, ranges
from ainode.errors import InvalidInput
from ainode.forecasts import ForecastRequest
from ainode.options import integer, learns_across, parsed
from ainode.series import Floats

CONTEXT, SHORT_CONTEXT, SHORT_GAP = 1024, 256, 4
"""The points read on each side, unless `context_length` says otherwise. Short gaps are many, and need less."""
HORIZON_STEP = 16
"""Gaps are forecast to the next multiple of this, so that those of about one length share a request."""
MIN_KNOWN = 8
"""A side with fewer values is left out, unless the other has no more."""
SPREAD_LEVELS = (0.1, 0.9)


@dataclass(frozen=True, eq=False)
class Imputed:
    """One series with its gaps filled. Arrays have the shape of its values. A known value is its own quantiles."""

    id: str | None
    values: Floats
    filled: Bools
    quantiles: dict[float, Floats]


@dataclass(frozen=True, eq=False)
class ImputedBlock:
    series: Block
    quantiles: tuple[float, ...]
    values: Floats
    """[1 + quantiles, points], with all targets of all series end to end."""
    filled: Bools
    num_gaps: int

    def each(self) -> Iterator[Imputed]:
        series = self.series
        ends = offsets_of(series.num_targets * series.lengths).tolist()
        for index, has_axis in enumerate(series.has_target_axis.tolist()):
            own, shape = slice(ends[index], ends[index + 1]), (series.num_targets[index], -1) if has_axis else (-1,)
            point, *lines = (line.reshape(shape) for line in self.values[:, own])
            quantiles = dict(zip(self.quantiles, lines, strict=True))
            yield Imputed(series.ids[index], point, self.filled[own].reshape(shape), quantiles)


@dataclass(frozen=True)
class _Side:
    """The gaps as they are seen in one direction of time."""

    history: Lines
    backwards: bool
    starts: Ints
    """Where each gap begins in its line."""


async def impute_block(
    backend: Backend, request: ForecastRequest, progress: Progress | None = None, joint: bool = True
) -> ImputedBlock:
    """With `joint`, a series' targets inform each other, if the model takes covariates. The horizon is not read."""
    request = checked(replace(request, horizon=1))
    if learns_across(request.options):
        raise InvalidInput("cross_learning would join gaps of different times. Use joint targets.", "cross_learning")
    able = await forecaster(backend, request.model, request.options)
    series = await asyncio.to_thread(valid_block, request.series)
    num_points = int(series.num_targets @ series.lengths) * (2 + len(request.quantiles))
    check_result_size(num_points)
    with reserve(backend, request, num_points):
        gaps = await asyncio.to_thread(_Gaps, series, able, request.options.get("context_length"), joint)
        levels = tuple(dict.fromkeys((*request.quantiles, *(SPREAD_LEVELS if able.quantile_range else ()))))
        check_result_size(num_working := gaps.working_points(2 * (1 + len(levels))))
        with reserve(backend, request, num_working):
            async with deadline(request.timeout_s):
                estimates = await _forecast_gaps(backend, replace(request, quantiles=levels), gaps, progress)
            return await asyncio.to_thread(_fill, gaps, estimates, levels, tuple(request.quantiles))


class _Gaps:
    """Every run of missing values in a block's targets, in order."""

    def __init__(self, series: Block, able: Capabilities, context: object, joint: bool) -> None:
        self.series = series
        self._num_unused = np.zeros_like(series.num_targets) if joint and able.covariates else series.num_targets - 1
        """Of each series' lines, those that are neither a gap's own nor shown to the model beside it."""
        history = series.history.packed()
        self.targets = history.take(series.target_lines).packed()
        missing = np.isnan(self.targets.values)
        opens, closes = missing & ~np.roll(missing, 1), missing & ~np.roll(missing, -1)
        firsts, lasts = self.targets.starts, self.targets.starts + self.targets.lengths - 1
        opens[firsts], closes[lasts] = missing[firsts], missing[lasts]
        places = np.flatnonzero(opens)
        target = np.searchsorted(firsts, places, "right") - 1
        self.lengths = np.flatnonzero(closes) + 1 - places
        self.horizons = -(-self.lengths // HORIZON_STEP) * HORIZON_STEP
        self.lines, self.owners = series.target_lines[target], np.arange(len(series)).repeat(series.num_targets)[target]
        starts, ends = places - firsts[target], history.starts + history.lengths
        mirrored = Lines(history.values[::-1].copy(), len(history.values) - ends, history.lengths)
        after = history.lengths[self.lines] - starts - self.lengths
        self.sides = _Side(history, False, starts), _Side(mirrored, True, after)
        usual = np.where(self.lengths > SHORT_GAP, CONTEXT, SHORT_CONTEXT)
        asked = usual if context is None else np.full_like(usual, parsed("context_length", integer(1), context))
        self._contexts = np.clip(asked, able.min_context, able.max_context)
        self.usable = self._usable_sides(able.min_context)

    def working_points(self, num_lines: int) -> int:
        """The numbers that are held while the gaps are forecast."""
        return int(self.horizons @ (num_lines + (self.series.num_variates - self._num_unused)[self.owners]))

    def windows(self, side: _Side, chosen: Ints, horizon: int) -> Block:
        """A series for each chosen gap: its own line is the target, and its series' other lines are covariates."""
        series, owners = self.series, self.owners[chosen]
        counts = (series.num_variates - self._num_unused)[owners]
        offsets, places = offsets_of(counts), ranges(np.zeros_like(counts), counts)
        # The unused lines are the first ones, and the gap's own line is skipped among the others.
        own = self.lines[chosen].repeat(counts)
        others = (series.line_offsets[:-1] + self._num_unused)[owners].repeat(counts) + places - 1
        lines = np.where(places == 0, own, others + (others >= own))
        gaps, whole = chosen.repeat(counts), side.history.take(lines)
        future = names = None
        if len(lines) > len(chosen):
            ahead = side.starts[gaps, None] + np.arange(horizon)
            known = whole.values.take(whole.starts[:, None] + ahead, mode="clip")
            known[ahead >= whole.lengths[:, None]] = np.nan
            future = Lines(known.ravel(), np.arange(len(lines)) * horizon, np.where(places > 0, horizon, 0))
            names = np.array([f"{place:06}" for place in range(counts.max())], object)[places]
        ids = series.ids if series.ids.source is not None or len(series) == 1 else Ids(range(len(series)))
        salts = None if series.salts is None else series.salts[owners]
        ones = np.ones_like(owners)
        return Block(self._before(side, lines, gaps), offsets, ones, ones == 0, future, names, ids.take(owners), salts)

    def _before(self, side: _Side, lines: Ints, gaps: Ints) -> Lines:
        lengths = np.minimum(side.starts[gaps], self._contexts[gaps])
        return Lines(side.history.values, side.history.starts[lines] + side.starts[gaps] - lengths, lengths)

    def _usable_sides(self, min_context: int) -> Bools:
        """[sides, gaps]"""
        windows = [self._before(side, self.lines, np.arange(len(self.lines))) for side in self.sides]
        known = np.array([(w.lengths - w.count(np.isnan(w.values))) * (w.lengths >= min_context) for w in windows])
        for gap in np.flatnonzero(known.max(axis=0) == 0).tolist():
            problem = f"the gap at point {self.sides[0].starts[gap]} needs {min_context} points on one of its sides"
            raise self.series[int(self.owners[gap])].error(f"{problem} for this model", "values")
        return np.asarray(known >= np.minimum(MIN_KNOWN, known.max(axis=0)))


async def _forecast_gaps(backend: Backend, request: ForecastRequest, gaps: _Gaps, progress: Progress | None) -> Floats:
    """[sides, 1 + quantiles, missing points], with NaN where a side was not used."""
    offsets, total, num_done = offsets_of(gaps.lengths), int(gaps.usable.sum()), 0
    estimates = np.full((2, 1 + len(request.quantiles), offsets[-1]), np.nan)

    def report(count: int, _: int) -> None:
        if progress:
            progress(num_done + count, total)

    for side, usable, estimate in zip(gaps.sides, gaps.usable, estimates, strict=True):
        # The longest gaps go first, so that a horizon that is too long is refused before any work is done.
        for horizon in np.unique(gaps.horizons[usable])[::-1].tolist():
            chosen = np.flatnonzero(usable & (gaps.horizons == horizon))
            windows = await asyncio.to_thread(gaps.windows, side, chosen, horizon)
            made = await collect(backend, replace(request, series=windows, horizon=horizon), report)
            lengths, num_done = gaps.lengths[chosen], num_done + len(chosen)
            steps = ranges(np.zeros_like(lengths), lengths)
            steps = (lengths - 1).repeat(lengths) - steps if side.backwards else steps
            estimate[:, ranges(offsets[chosen], lengths)] = made.values[
                np.arange(len(chosen)).repeat(lengths), :, steps
            ].T
    return estimates


def _fill(gaps: _Gaps, estimates: Floats, levels: tuple[float, ...], quantiles: tuple[float, ...]) -> ImputedBlock:
    steps = ranges(np.ones_like(gaps.lengths), gaps.lengths)
    # With no interval, the variance is taken to grow with the distance from each side, as a random walk's does.
    variances = np.array([steps, gaps.lengths.repeat(gaps.lengths) + 1 - steps], float)
    if SPREAD_LEVELS[0] in levels:
        low, high = (estimates[:, 1 + levels.index(level)] for level in SPREAD_LEVELS)
        widths = np.nan_to_num(high / 2 - low / 2)
        # The floor keeps a side that is constant, and so has no width, from deciding alone.
        variances = np.square(widths / np.maximum(widths.max(axis=0), np.finfo(float).tiny)) + 0.02
    weights = ~np.isnan(estimates[:, 0]) / variances
    weights /= weights.sum(axis=0)
    known, filled = gaps.targets.values, np.isnan(gaps.targets.values)
    values = np.tile(known, (1 + len(quantiles), 1))
    values[:, filled] = (np.nan_to_num(estimates[:, : len(values)]) * weights[:, None]).sum(axis=0)
    return ImputedBlock(gaps.series, quantiles, values, filled, len(gaps.lengths))
