"""The ways in which the detector looks at a series. Each gives a number for each point, from its past alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ainode.blocks import Bools, Ints
from ainode.models.alarms.events import LEVEL_SHIFT, NOISE, SPIKE
from ainode.models.alarms.patterns import novelty
from ainode.models.alarms.windows import count, highest, lagged, lowest, mean, median_of_five, previous
from ainode.series import Floats

PAST = 4096
"""The points that say what is usual."""
DELAY = 64
"""The newest points are left out of the past. Otherwise a gradual change would already count as usual."""
RECENT = 1024
"""The points that say how finely and how often a series is measured, and how much it moves."""
PATTERN_LAGS = 2048
"""How many earlier patterns a pattern is compared with."""
SEASONS = (7, 12, 24, 48, 60, 96, 144, 168, 288, 336, 672, 720, 1008, 1440, 2016)
"""Hours, days, weeks and years at the usual rates of sampling. CLASSIFY gives no frequency, so all are tried."""
CYCLES = 3
LEAST_NOISE_CHANGE = 0.05
"""In the logarithm of the noise."""


class View(NamedTuple):
    values: Floats
    label: int
    limit: float
    """How many times its usual peak a value must reach to raise an alarm."""
    floor: Floats | float
    """Added to the usual peak, so that a series that hardly moves does not raise alarms over nothing."""
    width: int = 1
    """About how many points each value is made of."""
    signed: bool = True
    """Whether it can be unusually high or low. If not, it is a distance, which is judged only while it grows."""
    where: Bools | bool = True
    """The points that it judges."""
    echo: int = 0
    """For how many points after a spike the view still shows it."""


def views(values: Floats, expected: Floats | None, season: int | None) -> Iterator[View]:
    """The limits were chosen on the tuning half of the benchmark in docs/sensors.md, and on made-up faults."""
    resolution = _resolution(values)
    signal = values if expected is None else values - expected
    held = _held(signal)
    smooth, changes = median_of_five(held), signal - lagged(held, 1)
    movement = mean(np.abs(changes), RECENT, 16)

    # A series with a steady trend is always outside its past range. So allow for twice the distance that the trend
    # covers in the `DELAY` points since that past ended.
    drift = 2 * DELAY * np.abs(lagged(mean(held - lagged(held, 16), PAST, 1), DELAY)) / 16
    least_shift = resolution + drift + lagged(movement, DELAY) / 4
    yield View(signal, SPIKE, 1.3, resolution + drift)
    yield View(mean(held, 4, 2), SPIKE, 1.2, least_shift, width=4, echo=3)
    yield View(mean(smooth, 32, 16), LEVEL_SHIFT, 1.1, least_shift, width=32)

    # The second view of the jumps finds one that is modest for the series, but large for a calm spell.
    jumps = signal - lagged(smooth, 1)
    sizes = lagged(np.abs(jumps), 2)
    lately = mean(sizes, 64, 16) + mean(sizes, RECENT, 16) / 4 + resolution
    yield View(jumps, SPIKE, 1.3, resolution)
    yield View(jumps / lately, SPIKE, 1.8, resolution / lately)

    wobble = _wobble(values, held, resolution)
    noise = mean(wobble, 64, 32) + mean(wobble, RECENT, 32) / 20 + resolution
    yield View(np.log(noise), NOISE, 1.5, LEAST_NOISE_CHANGE, width=16)

    # Two kinds of pattern are compared with the past: the latest two changes, and the latest three values. In a noisy
    # series even usual patterns differ, so the floor grows with the noise.
    alike = np.where(np.isnan(signal), np.nan, (lagged(movement, 16) + resolution) / 4)
    floor = resolution + np.nan_to_num(lagged(mean(wobble, 128, 8), 8)) / 5
    steps = held - lagged(held, 1)
    for parts, limit in (([steps, lagged(steps, 1)], 1.15), ([held, lagged(held, 1), lagged(held, 2)], 1.2)):
        yield View(novelty(parts, alike, 16, PATTERN_LAGS), SPIKE, limit, floor, signed=False, echo=2)

    if expected is None and season != 1:
        seasons = _seasons(values) if season is None else np.full(len(values), season)
        for length in np.unique(seasons[seasons > 0]).tolist():
            yield from _cycle_views(values, length, resolution, seasons == length)


def _cycle_views(values: Floats, season: int, resolution: Floats, where: Bools) -> Iterator[View]:
    """Compares a point, and a run of points, with the same place in the last cycles.

    Only the closest of those cycles counts, so an event raises no second alarm one cycle later.
    """
    lags = [cycle * season for cycle in range(1, CYCLES + 1)]
    if 7 * season in SEASONS:
        # A weekly season takes three weeks to find. Until then, comparing with a week ago keeps weekends quiet.
        lags.append(7 * season)
    differences = np.array([np.abs(values - lagged(values, lag)) for lag in lags])
    for width, label, limit in ((1, SPIKE, 2.0), (16, LEVEL_SHIFT, 1.1)):
        by_cycle = np.array([mean(each, width, (width + 1) // 2) for each in differences])
        closest = np.where((~np.isnan(by_cycle)).sum(axis=0) >= 2, np.fmin.reduce(by_cycle), np.nan)
        # Days are often noisier than nights, so the past must hold the differences of most of a cycle.
        seen = count(~np.isnan(closest), PAST) >= DELAY + min(season * 3 // 4, RECENT)
        yield View(closest, label, limit, resolution, width, signed=False, where=where & seen, echo=width - 1)


def _wobble(values: Floats, held: Floats, resolution: Floats) -> Floats:
    """How far each point is off the line through the two before it, which a smooth cycle hardly adds to."""
    bends = median_of_five(np.abs(held - 2 * lagged(held, 1) + lagged(held, 2)))
    # Leave out frozen stretches, or the series' normal noise would look high after one.
    bends[(count(values == lagged(values, 1), 8) == 8) | np.isnan(values)] = np.nan
    # One spike makes three large bends in a row, which a median of five does not remove. So bends are capped at four
    # times their recent mean, or a spike would look like a rise in noise.
    return np.minimum(bends, 4 * lagged(mean(bends, 32, 4), 5) + resolution)


def _resolution(values: Floats) -> Floats:
    """The smallest change that the series has lately made. Counts and rounded readings cannot move by less."""
    changes = np.abs(values - previous(values, 4))
    high, low = highest(values, RECENT), lowest(values, RECENT)
    rounding = 1e-9 * (high - low) + 1e-14 * np.maximum(np.abs(high), np.abs(low))
    return np.fmax(lagged(lowest(np.where(changes > rounding, changes, np.nan), RECENT), DELAY), rounding)


def _held(values: Floats) -> Floats:
    """In a series that often skips steps, each value is held until the next, unless the gap is far longer than usual.

    In any other series a gap stays one, or the change over its whole length would look like a jump.
    """
    places, present = np.arange(len(values)), ~np.isnan(values)
    newest = np.maximum.accumulate(np.where(present, places, 0))
    longest = np.minimum(8 / mean(present.astype(np.float64), RECENT, 1) - 8, 64)
    return np.where(places - newest <= longest, values[newest], np.nan)


def _seasons(values: Floats) -> Ints:
    """At each point, the length of the cycle that its past repeats best, or 0."""

    def error(steps: int, fewest: int) -> Floats:
        return lagged(mean(np.abs(values - lagged(values, steps)), PAST // 2, fewest), DELAY)

    seasons, best = np.zeros(len(values), np.int64), np.full(len(values), np.inf)
    for season in (each for each in SEASONS if 2 * each < len(values)):
        # In a smooth series every short lag predicts well. In a cycle, a whole one predicts better than half of one.
        whole = error(season, min(season + 64, PAST // 4))
        better = (whole < 0.7 * error(season // 2, 64)) & (whole < 0.9 * best)
        seasons[better], best[better] = season, whole[better]
    return seasons
