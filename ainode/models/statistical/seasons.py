"""Finds a series' season in its values, for callers that send no times, and takes a season out of a series."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ainode.series import Floats

USUAL_SEASONS = (4, 5, 7, 12, 24, 48, 52, 96, 144, 168, 288, 365, 1440)
"""Those of calendars and clocks. They need less evidence than any other length."""
_UNUSUAL_PENALTY = 12.0
_NUM_HARMONICS = 3
_MOST_OF_GAIN = 0.8
_NUM_PEAKS = 4
_MAX_POINTS = 8192


@dataclass(frozen=True)
class Pattern:
    """One cycle of a season, ending at the series' last point. It multiplies the series, or is added to it."""

    cycle: Floats
    multiplies: bool

    @staticmethod
    def of(values: Floats, season: int, multiplies: bool) -> Pattern:
        """The classical decomposition: the mean departure from a centred moving average. It needs two cycles."""
        sums = np.cumsum(np.concatenate([[0.0], values]))
        trend = (sums[season:] - sums[:-season]) / season
        if season % 2 == 0:
            trend = (trend[1:] + trend[:-1]) / 2
        places = np.arange(len(trend)) + season // 2
        departures = values[places] / trend if multiplies else values[places] - trend
        phases = (places - len(values)) % season
        cycle = np.bincount(phases, departures) / np.bincount(phases)
        return Pattern(cycle / cycle.mean() if multiplies else cycle - cycle.mean(), multiplies)

    def remove(self, values: Floats) -> Floats:
        past = self.cycle[np.arange(-len(values), 0) % len(self.cycle)]
        return values / past if self.multiplies else values - past

    def restore(self, mean: Floats, deviation: Floats) -> tuple[Floats, Floats]:
        """Put the season back into a forecast of the series without it."""
        ahead = np.resize(self.cycle, len(mean))
        return (mean * ahead, deviation * ahead) if self.multiplies else (mean + ahead, deviation)


def find_season(values: Floats) -> int:
    """The points in a cycle, or 1 if the series shows none. It must have no gaps.

    Each candidate's pattern is taken out, and the one wins that leaves the most predictable rest, by the corrected AIC.
    """
    values = values[-_MAX_POINTS:]
    low, high = values.min(), values.max()
    if len(values) < 8 or low == high:
        return 1
    # Logarithms make a season that grows with the level additive.
    values = np.log(values / high) if 0 < low < high / 1.5 else (values / 2 - low / 2) / (high / 2 - low / 2)
    values = (values - values.mean()) / values.std()
    candidates = {*USUAL_SEASONS, *_peaks(_detrended(values)), *_peaks(np.diff(values))}
    length = len(values)
    scores = {1: _aicc(values, 0)}
    for season in sorted(each for each in candidates if 2 * each <= length):
        pattern = Pattern.of(values, season, multiplies=False)
        score = _aicc(pattern.remove(values), season - 1)
        harmonics = np.fft.rfft(pattern.cycle)
        # A long season is often one smooth wave, and then far fewer numbers describe it.
        if season > 4 * _NUM_HARMONICS and np.abs(harmonics).argmax() == 1:
            smooth = np.fft.irfft(harmonics[: 1 + _NUM_HARMONICS], season)
            score = min(score, _aicc(Pattern(smooth, multiplies=False).remove(values), 2 * _NUM_HARMONICS))
        # Each season pays a penalty, since among many candidates some fit by chance.
        scores[season] = score + np.log(length) - 1 + (0 if season in USUAL_SEASONS else _UNUSUAL_PENALTY)
    best = min(scores, key=scores.__getitem__)
    # A multiple of the true season fits too. So a divisor of the best one is preferred if it does nearly as well.
    enough = scores[1] - _MOST_OF_GAIN * (scores[1] - scores[best])
    return next(season for season, score in scores.items() if season == best or (best % season == 0 and score < enough))


def _detrended(values: Floats) -> Floats:
    steps = np.arange(len(values)) - (len(values) - 1) / 2
    return np.asarray(values - values.mean() - steps * (steps @ values) / (steps @ steps))


def _aicc(values: Floats, num_fitted: int) -> float:
    """The corrected AIC of predicting each value from a straight line and the two values before it."""
    rest = _detrended(values)
    before = np.stack([rest[1:-1], rest[:-2]], axis=1)
    errors = rest[2:] - before @ np.linalg.lstsq(before, rest[2:])[0]
    # Two lags predict a clean sine exactly. A share of the whole variance lets its season win all the same.
    variance, length = errors.var() + 1e-3 * rest.var() + 1e-12, len(values)
    return float(length * np.log(variance) + 2 * num_fitted * length / max(length - num_fitted - 4, 1))


def _peaks(values: Floats) -> list[int]:
    """The lags at which the autocorrelation has its highest local maxima, and their neighbours."""
    spectrum = np.abs(np.fft.rfft(values - values.mean(), 2 * len(values))) ** 2
    correlation = np.fft.irfft(spectrum)[: len(values) // 2 + 2]
    middle = correlation[1:-1]
    lags = np.flatnonzero((middle > correlation[:-2]) & (middle >= correlation[2:])) + 1
    # A smooth series has small maxima at short lags, which are high only because they are near lag 0. A true season has
    # a low correlation at half its length, so each lag is marked down by the correlation there.
    heights = correlation[lags] - correlation[lags // 2] / 2
    best = lags[np.argsort(-heights, kind="stable")[:_NUM_PEAKS]].tolist()
    return [lag + shift for lag in best for shift in ((-1, 0, 1) if lag > 12 else (0,))]
