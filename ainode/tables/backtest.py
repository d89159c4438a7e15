"""Rolling-origin evaluation of several models beside seasonal naive."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist

import numpy as np

from ainode.backend import Backend
from ainode.forecasts import ForecastRequest
from ainode.options import integer, parsed
from ainode.series import Floats, Series
from ainode.tables.batches import Progress, forecaster
from ainode.tables.rolling import Windows, checked, forecast_windows, last_cutoffs

BASELINE = "seasonal_naive"
DEFAULT_QUANTILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
DEFAULT_WINDOWS = 5


@dataclass(frozen=True)
class Score:
    """Means over the points that have an actual value. NaN where a measure has nothing to go on.

    Errors are divided by the mean absolute change from one season to the next before the window's cut-off, so that
    series of any size weigh alike. A window whose history never changes counts only towards `coverage`.
    """

    mase: float
    quantile_loss: float
    """Twice the pinball loss, averaged over the quantiles and scaled as `mase` is."""
    coverage: float
    """The share of actual values between the lowest and the highest quantile."""
    points: int


@dataclass(frozen=True, eq=False)
class SeriesBacktest:
    """Each mapping has the models in the order given, then `BASELINE`. Lists follow the request's series."""

    scores: dict[str, Score]
    series_scores: dict[str, list[Score]]
    windows: dict[str, list[Windows]]


async def backtest_series(
    backend: Backend,
    request: ForecastRequest,
    *,
    models: Sequence[str] = (),
    windows: int = DEFAULT_WINDOWS,
    step: int | None = None,
    season: int = 1,
    known_ahead: Collection[str] = (),
    progress: Progress | None = None,
) -> SeriesBacktest:
    """Score `models` (by default the request's) on the same windows, which are those of `rolling_forecasts`.

    `season` is the number of points in a cycle. A request without quantiles gets `DEFAULT_QUANTILES`; a model that
    has none is scored on its point forecast alone.
    """
    request = checked(replace(request, quantiles=tuple(request.quantiles) or DEFAULT_QUANTILES))
    season = parsed("season", integer(1), season)
    able = {model: await forecaster(backend, model) for model in models or [request.model] if model != BASELINE}
    cutoffs = last_cutoffs(request, windows, step, max([2, *(each.min_context for each in able.values())]))

    def report(models_done: int, done: int, total: int) -> None:
        if progress is not None:
            progress(models_done * total + done, len(able) * total)

    made: dict[str, list[Windows]] = {}
    for model, capabilities in able.items():
        asked = replace(request, model=model, quantiles=request.quantiles if capabilities.quantile_range else ())
        made[model] = await forecast_windows(backend, asked, cutoffs, known_ahead, partial(report, len(made)))
    return await asyncio.to_thread(_score, request, cutoffs, made, season)


def _score(
    request: ForecastRequest, cutoffs: Sequence[np.ndarray], made: dict[str, list[Windows]], season: int
) -> SeriesBacktest:
    naive = [_seasonal_naive(one, cuts, request, season) for one, cuts in zip(request.series, cutoffs, strict=True)]
    made = {**made, BASELINE: [windows for windows, _ in naive]}
    sums = np.zeros((len(made), len(naive), 2, 4))
    for index, (_, scale) in enumerate(naive):
        rivals = [windows[index] for windows in made.values()]
        # A point that one model could not forecast counts for none, so that the scores compare.
        counted = ~np.isnan(rivals[0].actual + sum(rival.forecast for rival in rivals))
        sums[:, index] = [_sums(rival, scale, counted) for rival in rivals]
    return SeriesBacktest(
        {model: _means(rows.sum(axis=0)) for model, rows in zip(made, sums, strict=True)},
        {model: list(map(_means, rows)) for model, rows in zip(made, sums, strict=True)},
        made,
    )


def _seasonal_naive(
    series: Series, cutoffs: np.ndarray, request: ForecastRequest, season: int
) -> tuple[Windows, Floats]:
    """The last cycle repeated, with the intervals of a seasonal random walk; and each window's scale for errors."""
    values, ahead = series.values, np.arange(request.horizon)
    if cutoffs[0] <= season:
        season = 1
    change = np.abs(values[..., season:] - values[..., :-season])

    def mean_before_cutoffs(terms: Floats) -> Floats:
        last = cutoffs - season - 1
        count = np.cumsum(~np.isnan(terms), axis=-1)[..., last]
        mean: Floats = np.nancumsum(terms, axis=-1)[..., last] / np.where(count, count, np.nan)
        return mean.T[..., None]

    forecast = np.moveaxis(_filled(values, season)[..., cutoffs[:, None] - season + ahead % season], -2, 0)
    spread = np.sqrt(mean_before_cutoffs(change**2) * (ahead // season + 1))
    quantiles = {level: forecast + NormalDist().inv_cdf(level) * spread for level in request.quantiles}
    actual = np.moveaxis(values[..., cutoffs[:, None] + ahead], -2, 0)
    return Windows(series.id, cutoffs, actual, forecast, quantiles), mean_before_cutoffs(change)


def _filled(values: Floats, season: int) -> Floats:
    """Each missing value replaced by the latest one at its place in the cycle, or else by the latest of all."""
    length = values.shape[-1]
    for period in (season, 1):
        if np.isnan(values).any():
            padding = [(0, 0)] * (values.ndim - 1) + [(0, -length % period)]
            cycles = np.pad(values, padding).reshape(*values.shape[:-1], -1, period)
            latest = np.where(np.isnan(cycles), 0, np.arange(cycles.shape[-2])[:, None])
            cycles = np.take_along_axis(cycles, np.maximum.accumulate(latest, axis=-2), axis=-2)
            values = cycles.reshape(*values.shape[:-1], -1)[..., :length]
    return values


def _sums(windows: Windows, scale: Floats, counted: np.ndarray) -> Floats:
    """[total, count] of each field of a `Score`."""
    actual, levels = windows.actual, sorted(windows.quantiles)
    scale = np.where(scale > 0, scale, np.nan)
    terms = np.full((4, *actual.shape), np.nan)
    terms[0], terms[3] = np.abs(actual - windows.forecast) / scale, 1
    if levels:
        lines = np.stack([windows.quantiles[level] for level in levels], axis=-1)
        miss = actual[..., None] - lines
        terms[1] = 2 * (miss * (np.array(levels) - (miss < 0))).mean(axis=-1) / scale
        if len(levels) > 1:
            terms[2] = np.where(np.isnan(miss[..., 0]), np.nan, (miss[..., 0] >= 0) & (miss[..., -1] <= 0))
    terms = terms[:, counted]
    return np.array([np.nansum(terms, axis=1), (~np.isnan(terms)).sum(axis=1)])


def _means(sums: Floats) -> Score:
    totals, counts = sums.tolist()
    mase, loss, coverage, _ = (t / n if n else math.nan for t, n in zip(totals, counts, strict=True))
    return Score(mase, loss, coverage, int(counts[-1]))
