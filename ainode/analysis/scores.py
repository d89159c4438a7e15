"""The measures of a backtest, which `backtest.Score` defines."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.analysis.rolling import WindowsBlock
from ainode.blocks import Ints, offsets_of
from ainode.series import Floats

ScoreColumns = dict[str, NDArray[Any]]
"""An array for each field of `Score`, with an entry for each series."""


def score_columns(actual: Floats, windows: WindowsBlock, half_scale: Floats) -> tuple[ScoreColumns, ScoreColumns]:
    """The scores of all series together, as columns of one entry, and those of each series."""
    terms = _terms(actual, windows.forecast, windows.quantiles, half_scale)
    sums, counts = np.nansum(terms, axis=-1), (~np.isnan(terms)).sum(axis=-1)
    window_mase = sums[0] / np.where(counts[0], counts[0], np.nan)

    def columns(offsets: Ints) -> ScoreColumns:
        means = _means(_by_series(sums, offsets), _by_series(counts, offsets))
        return means | _relative(actual, windows.forecast, offsets) | {"median_mase": _medians(window_mase, offsets)}

    return columns(np.array([0, len(actual)])), columns(windows.cutoffs.row_offsets)


def _by_series(rows: NDArray[Any], offsets: Ints, combine: np.ufunc = np.add) -> NDArray[Any]:
    """The sums of each series' rows, along the last axis. A series that was skipped has none."""
    has_rows = offsets[:-1] < offsets[1:]
    sums = np.zeros((*rows.shape[:-1], len(has_rows)), rows.dtype)
    sums[..., has_rows] = combine.reduceat(rows, offsets[:-1][has_rows], axis=-1)
    return sums


def _terms(actual: Floats, forecast: Floats, quantiles: dict[float, Floats], half_scale: Floats) -> Floats:
    """What each point adds to each field of a `Score`, or NaN where it does not count."""
    half_actual = actual / 2

    def scaled_error(line: Floats) -> Floats:
        """Both values are halved first, so that their difference cannot overflow."""
        return (half_actual - line / 2) / half_scale

    loss = inside = np.full_like(actual, np.nan)
    if quantiles:
        pinball = sum(scaled_error(line) * (level - (actual < line)) for level, line in quantiles.items())
        loss = np.asarray(2 * pinball / len(quantiles))
    if len(quantiles) > 1:
        lower, upper = quantiles[min(quantiles)], quantiles[max(quantiles)]
        inside = np.where(np.isnan(actual) | np.isnan(lower), np.nan, (lower <= actual) & (actual <= upper))
    return np.stack([np.abs(scaled_error(forecast)), loss, inside, np.where(np.isnan(actual), np.nan, 1)])


def _means(totals: Floats, counts: Ints) -> ScoreColumns:
    mase, loss, coverage, _ = totals / np.where(counts, counts, np.nan)
    return {"mase": mase, "quantile_loss": loss, "coverage": coverage, "points": counts[-1]}


def _relative(actual: Floats, forecast: Floats, offsets: Ints) -> ScoreColumns:
    """WAPE and bias. Values are summed as shares of their series' largest, so that the sums cannot overflow."""
    largest = _by_series(np.fmax.reduce(np.abs(actual), axis=-1, initial=0), offsets, np.maximum)
    unit = np.repeat(np.where(largest, largest, np.nan), np.diff(offsets))[:, None]
    errors = forecast / unit - actual / unit
    terms = np.abs(errors), errors, np.abs(actual) / unit
    absolute, signed, size = _by_series(np.array([np.nansum(each, axis=-1) for each in terms]), offsets)
    size[size == 0] = np.nan
    return {"wape": absolute / size, "bias": signed / size}


def _medians(values: Floats, offsets: Ints) -> Floats:
    """For each series, of its values that are not NaN."""
    known = ~np.isnan(values)
    owners, values = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[known], values[known]
    counts = np.bincount(owners, minlength=len(offsets) - 1)
    ordered, starts = np.append(values[np.lexsort((values, owners))], np.nan), offsets_of(counts)[:-1]
    return np.where(counts, ordered[starts + (counts - 1) // 2] / 2 + ordered[starts + counts // 2] / 2, np.nan)
