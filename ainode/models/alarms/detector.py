"""Scores each point against what its series has usually done, from the points before it alone.

A series is looked at in several views, such as its value, its jumps and its patterns. Each view is measured against
the highest peaks of its own past. So no distribution is assumed, neither level nor unit matters, and bursts that a
series often has stop raising alarms.
"""

from __future__ import annotations

import numpy as np

from ainode.blocks import Ints
from ainode.models.alarms.events import FROZEN, LEVEL_SHIFT, NOISE, SPIKE
from ainode.models.alarms.views import CYCLES, DELAY, PAST, PATTERN_LAGS, RECENT, SEASONS, View, views
from ainode.models.alarms.windows import count, four_peaks, highest, lagged, mean, median_of_five, previous
from ainode.series import Floats

FEWEST = 32
"""Nothing is judged against fewer points."""
WARMUP = DELAY + FEWEST
ERRORS_MEMORY = PAST + PATTERN_LAGS + RECENT + 256
"""How far back a score depends on the expected values."""
PEAK_STRETCH = 32
"""A stretch of this many points has one peak, so that one burst does not count as many."""
PEAK_CAP = 2.0
"""No peak counts as more than this many times the fourth highest, or one wild reading would hide the next."""
SHORT_PAST = 8.0
"""A short past has probably not seen the series' highest peaks yet.

So the usual peak is raised by this many typical movements, divided by the square root of the past's length.
"""
UNREMARKABLE = 0.6
"""The share of a view's limit that scores 0. The limit itself scores 1."""
NOISE_PEAK = 3.3
"""The usual peak is at least this many times the latest movements, so that a rise in noise raises no spikes."""
RUN_STRETCH = 128
"""A stretch of this many points has one longest run of equal values."""


def memory(season: int | None) -> int:
    """A point's score depends on no more than this many points before it."""
    return CYCLES * max(*SEASONS, season or 0) + PAST + RECENT + 256


def judge(values: Floats, expected: Floats | None, season: int | None, sensitivity: float) -> tuple[Floats, Ints]:
    """Each point's score, and its label: 0 unless the score is above 1 / `sensitivity`.

    With `expected`, the errors of those values are judged, in place of the series and its cycles.
    """
    with np.errstate(all="ignore"):
        found = [
            ((_times_usual(view) / view.limit - UNREMARKABLE) / (1 - UNREMARKABLE), view.label, view.echo)
            for view in views(values, expected, season)
        ]
        found.append((_frozen_scores(values), FROZEN, 0))
    threshold = np.where(np.isnan(values), np.inf, 1 / sensitivity)
    spikes = np.any([each > threshold for each, label, echo in found if label == SPIKE and not echo], axis=0)

    scores, labels = np.zeros(len(values)), np.zeros(len(values), np.int64)
    for each, label, echo in found:
        # Some views still show a spike for `echo` points after it. Those points are not flagged, since they would only
        # make the event longer, or make it look like a level shift.
        flagged = (each > threshold) & (count(spikes, echo + 1) == spikes)
        scores[flagged] = np.maximum(scores, each)[flagged]
        labels[flagged] = np.maximum(labels[flagged], label)
    labels[(labels == SPIKE) & (count(labels > 0, 8) == 8)] = LEVEL_SHIFT
    return scores, labels


def _times_usual(view: View) -> Floats:
    """How far each value lies from the view's centre, as a multiple of the usual peak on that side."""
    values, past = view.values, lagged(view.values, DELAY)
    known = count(~np.isnan(past), PAST)
    peaks = four_peaks(past, PEAK_STRETCH, PAST)
    if view.signed:
        centre = mean(past, PAST, FEWEST)
        peaks = np.where(values > centre, peaks - centre, four_peaks(-past, PEAK_STRETCH, PAST) + centre)
        distance, moves = np.abs(values - centre), np.abs(past - lagged(past, view.width))
    else:
        # A pattern stays unusual for as long as it includes the odd point. The distance counts only while it grows, so
        # that the event ends when its cause does.
        distance, moves = np.where(values <= lagged(values, 1), 0, values), past

    least, usual = _usual_peak(np.maximum(peaks, 0) + view.floor, known)
    if view.signed and view.label != NOISE:
        latest = median_of_five(np.abs(values - lagged(values, 1))) if view.width == 1 else moves
        usual = np.fmax(usual, NOISE_PEAK * mean(latest, 128, 16))
    unseen = SHORT_PAST * np.fmin(mean(moves, PAST, 8), least / 2) * np.sqrt(view.width / known)
    return np.where((known >= FEWEST) & view.where, distance / (usual + unseen), np.nan)


def _usual_peak(peaks: Floats, known: Ints) -> tuple[Floats, Floats]:
    """The least of the four highest peaks, and their geometric mean once they are capped."""
    # A short past has few stretches. At most half of their peaks are used, since the lower ones are ordinary values.
    num_peaks = np.clip(known // (2 * PEAK_STRETCH), 1, 4)
    peaks = np.where(np.arange(4)[:, None] < num_peaks, peaks, np.nan)
    least = np.fmin.reduce(peaks)
    ratios = np.where(peaks > least, np.minimum(peaks / least, PEAK_CAP), 1)
    return least, least * ratios.prod(axis=0) ** (1 / num_peaks)


def _often_reached(past: Floats, points: Ints) -> Floats:
    """For each of the points, the peak that a quarter of the stretches of its past reach. It is at least zero."""
    peaks = np.append(np.full(PAST, np.nan), highest(past, RUN_STRETCH))
    ranked = np.sort(-peaks[PAST + points[:, None] - np.arange(0, PAST, RUN_STRETCH)], axis=1)
    return np.asarray(np.maximum(0, -ranked[np.arange(len(points)), (~np.isnan(ranked)).sum(axis=1) // 4]))


def _frozen_scores(values: Floats) -> Floats:
    """How much longer a value has stood still than the series' values usually do. After `RECENT` points it is usual."""
    places, before = np.arange(len(values)), previous(values, 64)
    repeats = values == before
    began = np.maximum.accumulate(np.where(~np.isnan(values) & ~repeats, places, 0))
    totals = np.cumsum(repeats)
    runs = np.where(places - began < RECENT, totals - totals[began] + 1.0, np.nan)
    points = np.flatnonzero(repeats & (runs > 2))
    starts = began[points]

    # A run enters the past when it ends, so that a sensor that froze once is flagged again the next time.
    ended = np.where(~np.isnan(values) & ~repeats, np.nan_to_num(lagged(runs, 1), nan=RECENT), np.nan)
    ended[np.isnan(before)] = np.nan
    usual = np.minimum(highest(ended, PAST)[starts], 2 * _often_reached(ended, starts))
    known = count(~np.isnan(values), PAST)[starts]
    lively = (known >= FEWEST) & (2 * count(repeats, PAST)[starts] < known)
    scores = np.zeros(len(values))
    scores[points] = np.where(lively, (runs[points] - usual) / (2 * usual + 5), 0)
    return scores
