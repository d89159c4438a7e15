"""Flags the points that lie outside the interval forecast for them from the points before."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ainode.analysis.cutoffs import MIN_HISTORY, Cutoffs
from ainode.analysis.failures import Failures
from ainode.analysis.preflight import check_request
from ainode.analysis.rolling import WindowsBlock, forecast_windows
from ainode.analysis.running import Progress, checked, forecaster, reserve
from ainode.analysis.slices import SLICE_POINTS
from ainode.backend import Backend
from ainode.blocks import Block, Bools, offsets_of, ranges
from ainode.errors import InvalidInput, quoted
from ainode.forecasts import DEFAULT_MODEL, ForecastRequest
from ainode.options import integer, parsed, quantile_level
from ainode.series import Floats

DEFAULT_HORIZON = 12
DEFAULT_COVERAGE = 0.98
DEFAULT_WARMUP = 64
NUM_RESULT_ARRAYS = 5
DEFAULT_CONTEXT = 512
"""Shorter than most models allow, because a search makes a forecast every few points and long contexts cost more."""


@dataclass(frozen=True, eq=False)
class Anomalies:
    """Arrays have the shape of the series' values. Where nothing could be judged, the numbers are NaN."""

    id: str | None
    forecast: Floats
    lower: Floats
    upper: Floats
    score: Floats
    """The distance from the interval's middle, in half widths: above 1 is outside."""
    anomaly: Bools


@dataclass(frozen=True, eq=False)
class AnomaliesBlock:
    """`Anomalies` of all series. Each array has every point of every target of every series, end to end."""

    series: Block
    forecast: Floats
    lower: Floats
    upper: Floats
    score: Floats
    anomaly: Bools
    actual: Floats

    def by_series(self) -> list[Anomalies]:
        series, lengths = self.series, self.series.lengths
        offsets = offsets_of(series.num_targets * lengths).tolist()

        def one(index: int) -> Anomalies:
            own = slice(offsets[index], offsets[index + 1])
            shape = (series.num_targets[index], lengths[index]) if series.has_target_axis[index] else (-1,)
            numbers = (line[own].reshape(shape) for line in (self.forecast, self.lower, self.upper, self.score))
            forecast, lower, upper, score = numbers
            return Anomalies(series.ids[index], forecast, lower, upper, score, self.anomaly[own].reshape(shape))

        return list(map(one, range(len(series))))


async def detect_anomalies_series(
    backend: Backend,
    request: ForecastRequest,
    *,
    coverage: float | None = None,
    warmup: int | None = None,
    known_ahead: Collection[str] = (),
    progress: Progress | None = None,
    failures: Failures | None = None,
    last: int | None = None,
) -> list[Anomalies]:
    """Forecast each series `request.horizon` points at a time, and compare. The request's quantiles are not used.

    `coverage` is the share of normal points that the interval should hold: by default `DEFAULT_COVERAGE`, or the
    most that the model gives. The first `warmup` points are only history: by default `DEFAULT_WARMUP`, or half of a
    short series. With `last`, only that many of the newest points are judged, as the whole search judges them.
    """
    found = await detect_anomalies_block(
        backend, replace(request, keep_going=False), coverage, warmup, known_ahead, progress, failures, last
    )
    return await asyncio.to_thread(found.by_series)


async def detect_anomalies_block(
    backend: Backend,
    request: ForecastRequest,
    coverage: float | None,
    warmup: int | None,
    known_ahead: Collection[str],
    progress: Progress | None,
    failures: Failures | None = None,
    last: int | None = None,
) -> AnomaliesBlock:
    """See `detect_anomalies_series`."""
    able = await forecaster(backend, request.model, request.options)
    if able.quantile_range is None:
        problem = f"{quoted(request.model)} has no quantiles, so it gives no interval to compare with."
        raise InvalidInput(f"{problem} Give the option intervals=conformal, or use {DEFAULT_MODEL}.", "model")
    widest = round(1 - 2 * max(able.quantile_range[0], 1 - able.quantile_range[1]), 9)
    coverage = min(DEFAULT_COVERAGE, widest) if coverage is None else parsed("coverage", quantile_level, coverage)
    if coverage > widest:
        raise InvalidInput(f"coverage can be at most {widest:g} for {request.model}, not {coverage:g}.", "coverage")
    levels = round((1 - coverage) / 2, 12), round((1 + coverage) / 2, 12)
    options = {"context_length": max(DEFAULT_CONTEXT, able.min_context), **request.options}
    request = checked(replace(request, quantiles=levels, options=options))
    warmup = None if warmup is None else parsed("warmup", integer(1), warmup)
    last = None if last is None else min(parsed("last", integer(1), last), 2**62)

    failures = failures or Failures()
    series = await asyncio.to_thread(failures.screened, request.series)
    if failures.keep_going:
        await check_request(backend, request, series)
    cutoffs = cutoffs_after_warmup(series, request.horizon, warmup, able.min_context, failures)
    if last:
        num_skipped = np.maximum(series.lengths - last - cutoffs.firsts, 0) // cutoffs.step
        cutoffs = replace(
            cutoffs, firsts=cutoffs.firsts + num_skipped * cutoffs.step, counts=cutoffs.counts - num_skipped
        )
    # The last window takes its whole horizon, in the results and in the covariates, even if its series ends sooner.
    spans = np.maximum(series.lengths, float(min(request.horizon, 2**63)))
    num_points = NUM_RESULT_ARRAYS * int(series.num_targets @ spans)
    num_points += int(cutoffs.known_lines(known_ahead).sum()) * request.horizon
    with reserve(backend, request, num_points):
        made = await forecast_windows(backend, request, cutoffs, known_ahead, progress, failures)
        return await asyncio.to_thread(_judge, made, last)


def cutoffs_after_warmup(
    series: Block, horizon: int, warmup: int | None, min_context: int, failures: Failures
) -> Cutoffs:
    """Windows from the end of the warm-up to the end of each series."""
    lengths = series.lengths
    longest = int(lengths.max(initial=1))
    wanted = np.full_like(lengths, min(warmup, longest)) if warmup else np.minimum(DEFAULT_WARMUP, lengths // 2)
    firsts = np.maximum(wanted, min_context)
    if failures.on_error == "fallback":
        firsts = np.where(firsts < lengths, firsts, np.maximum(wanted, MIN_HISTORY))
    for index in np.flatnonzero((firsts >= lengths) & failures.kept(len(series))).tolist():
        problem = f"the first {max(warmup or 0, int(firsts[index]))} points are only history"
        failures.skip({index: series[index].error(f"{problem}, and there are {lengths[index]}", "values")})
    failures.require_some(series)
    firsts = np.where(failures.kept(len(series)), firsts, lengths)
    step = min(horizon, longest)
    return Cutoffs(series, horizon, firsts, (lengths - firsts - 1) // step + 1, step)


def _judge(made: WindowsBlock, last: int | None) -> AnomaliesBlock:
    cutoffs, series = made.cutoffs, made.cutoffs.series
    targets, rows = series.history.take(series.target_lines), cutoffs.rows_by_target
    actual = targets.packed().values
    warmups = np.repeat(cutoffs.firsts, series.num_targets)
    judged = np.tile([False, True], len(targets)).repeat(np.column_stack([warmups, targets.lengths - warmups]).ravel())
    points_left = series.history.lengths[cutoffs.row_lines] - cutoffs.points[cutoffs.row_windows]
    within_series = np.arange(cutoffs.horizon) < points_left[rows, None]

    # The first window may begin before the `last` points.
    num_early = np.maximum(targets.lengths - last - warmups, 0) if last else np.zeros_like(warmups)
    too_old = ranges(offsets_of(targets.lengths)[:-1] + warmups, num_early)

    def along_series(windows: Floats) -> Floats:
        line = np.full(len(actual), np.nan)
        line[judged] = windows[rows][within_series]
        line[too_old] = np.nan
        return line

    forecast, lower, upper = map(along_series, (made.forecast, *made.quantiles.values()))
    return AnomaliesBlock(series, forecast, lower, upper, *compare_with_interval(actual, lower, upper), actual)


def compare_with_interval(actual: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Bools]:
    """Each point's `Anomalies.score`, and whether it lies outside its interval."""
    score, anomaly = np.empty_like(actual), np.empty(len(actual), bool)
    for start in range(0, len(actual), SLICE_POINTS):
        part = slice(start, start + SLICE_POINTS)
        # The values are halved so that their differences cannot overflow.
        low, value, high = lower[part] / 2, actual[part] / 2, upper[part] / 2
        beyond, width = np.maximum(low - value, value - high), high - low
        with np.errstate(divide="ignore", invalid="ignore"):
            score[part] = np.where((beyond == 0) & (width == 0), 0, 1 + 2 * (beyond / width))
        anomaly[part] = beyond > 0
    return score, anomaly
