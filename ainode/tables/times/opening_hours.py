"""Series that have rows only at certain hours of the week, such as a shop's visitors or a share's price.

The week is cut into slots of one step, starting on Monday at midnight on the local clock. A series is open in the
slots in which it usually has a row, and its steps count only those.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ainode.blocks import Bools, Ints, offsets_of
from ainode.tables.times.frequency import DAY, SECOND

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
THURSDAY = 3
"""The weekday of 1970-01-01."""


@dataclass(frozen=True, eq=False)
class OpeningHours:
    step: int
    slots: Ints
    """The open slots of each series in turn."""
    offsets: Ints
    """Where each series' slots begin, and then their number."""
    phases: Ints
    """How far into its slots each series has its rows."""
    origins: Ints
    """For each series, how many open slots lie between 1970 and its step 0."""
    is_stray: Bools
    """For each row, whether it falls in a closed slot."""

    @property
    def season(self) -> int:
        """The steps in a day if all open days are equally long, or else in a week. The first series decides."""
        counts = np.bincount(self._first_slots // (DAY // self.step))
        return int(counts.max() if len(set(counts) - {0}) == 1 and counts.max() > 1 else counts.sum())

    def wall(self, series: Ints, positions: Ints) -> Ints:
        """What the local clock shows at these steps."""
        weeks, within = np.divmod(positions + self.origins[series], np.diff(self.offsets)[series])
        slots = self.slots[self.offsets[series] + within]
        return np.asarray((7 * weeks - THURSDAY) * DAY + slots * self.step + self.phases[series])

    def describe(self) -> str:
        days, within = np.divmod(self._first_slots, DAY // self.step)
        minutes = (within * self.step + self.phases[0]) // (60 * SECOND)
        first, last = (f"{each // 60:02}:{each % 60:02}" for each in (minutes.min(), minutes.max()))
        hours = f"{first} to {last} on {', '.join(WEEKDAYS[day] for day in np.unique(days))}"
        return hours if len(self.phases) == 1 else f"for the first series, {hours}"

    @property
    def _first_slots(self) -> Ints:
        return self.slots[: self.offsets[1]]


def find_opening_hours(wall: Ints, num_rows: Ints, step: int) -> tuple[OpeningHours, Ints] | None:
    """The hours and each row's step within them, if the gaps recur too regularly to be missing values.

    `wall` has the times of each series in turn, in order, and `num_rows` how many each has.
    """
    per_day, num_series = DAY // step, len(num_rows)
    per_week, bounds = 7 * per_day, offsets_of(num_rows)
    if num_series * per_week > 50 * len(wall):
        return None  # Too few rows to show a pattern.
    series = np.repeat(np.arange(num_series), num_rows)
    ticks, phases = np.divmod(wall + THURSDAY * DAY, step)
    firsts, lasts = ticks[bounds[:-1], None], ticks[bounds[1:] - 1, None]
    is_new = np.append(True, (np.diff(ticks) != 0) | (np.diff(series) != 0))
    if is_new.sum() > 0.9 * (lasts - firsts + 1).sum() or (phases != phases[bounds[:-1]][series]).any():
        return None
    if 3 * np.count_nonzero(np.diff(ticks) == 1) < is_new.sum():
        return None  # The step is finer than the rows are.
    weeks, cells = np.divmod(ticks, per_week)
    cells += series * per_week

    def tally(rows: Bools) -> Ints:
        return np.bincount(cells[rows], minlength=num_series * per_week).reshape(num_series, per_week)

    # For each series and slot: in how many weeks it has a row, and in how many it could have had one.
    counts = tally(is_new)
    chances = (lasts - np.arange(per_week)) // per_week - (firsts - 1 - np.arange(per_week)) // per_week
    is_open = _open_slots(counts, chances) | (tally(is_new & (ticks > lasts[series, 0] - 2 * per_week)) == 2)
    is_erratic = 10 * (counts * ~is_open).sum(axis=1) > counts.sum(axis=1)
    is_open[is_erratic] |= counts[is_erratic] > 0

    by_time = counts.sum(axis=0).reshape(7, per_day).sum(axis=0)
    recurs = by_time.sum() >= 1.8 * np.count_nonzero(by_time) and (lasts - firsts).max() > per_day
    is_kept = counts[is_open].sum() >= 0.8 * chances[is_open].sum()
    if not (recurs and is_kept and chances[~is_open].sum() >= 0.1 * chances.sum()):
        return None
    offsets = offsets_of(is_open.sum(axis=1))
    ranks = (np.cumsum(is_open, axis=1) - is_open).ravel()
    positions = weeks * np.diff(offsets)[series] + ranks[cells]
    is_stray = ~is_open.ravel()[cells]
    origins = positions[bounds[:-1]]
    hours = OpeningHours(step, np.nonzero(is_open)[1], offsets, phases[bounds[:-1]], origins, is_stray)
    return hours, positions - origins[series]


def _open_slots(counts: Ints, chances: Ints) -> Bools:
    """For each series, which slots of the week are open.

    If a series is too short to have passed a slot twice, the other series decide. If they are too, the same time of day
    on other days does.
    """
    all_counts, all_chances = counts.sum(axis=0, keepdims=True), chances.sum(axis=0, keepdims=True)
    by_day = all_counts.reshape(7, -1)
    closed_weekend = (np.arange(7) >= 5) & ~by_day.any(axis=1) & all_chances.reshape(7, -1).any(axis=1)
    guess = _usual_times(all_counts, all_chances) & ~closed_weekend.repeat(by_day.shape[1])
    shared = np.where(chances.max(axis=0) >= 2, 4 * all_counts > all_chances, guess)
    return np.where(chances >= 2, 4 * counts > chances, (counts > 0) | (shared & _usual_times(counts, chances)))


def _usual_times(counts: Ints, chances: Ints) -> Bools:
    """For each slot, whether its time of day is not known to be closed."""
    seen, possible = (each.reshape(len(each), 7, -1).sum(axis=1) for each in (counts, chances))
    return np.tile((4 * seen > possible) | (possible == 0), 7)
