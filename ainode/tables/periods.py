"""Which steps of a forecast belong to which day, week, month, quarter or year."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ainode import notes
from ainode.analysis.running import check_result_size
from ainode.blocks import Ints
from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.tables.timeline import Timeline, local_days
from ainode.tables.times.frequency import DAY, Frequency, parse_frequency

DAYS_IN_TICK = {"D": 1, "B": 1, "SMS": 15, "SME": 15}
DAYS_IN_MONTH = 30
MAX_STEPS = 1_000_000


@dataclass(frozen=True, eq=False)
class Periods:
    """The whole periods that a horizon finishes, for one cohort of series."""

    bounds: Ints
    """The first step of each, then the step after the last one. The first period may begin in the history."""
    labels: pd.Index | None


def find_periods(timeline: Timeline, spelled: str, horizon: int) -> list[Periods]:
    """For each cohort. A period is labelled as `--freq` labels it: `W` by its Sunday, `MS` by its first day."""
    period = _parse(timeline, spelled)
    # Enough steps to reach across any one period, even where a calendar makes it longer than usual.
    reach = int(1.25 * _length(period) / _length(timeline.frequency)) + 3
    if reach > MAX_STEPS:
        raise LimitExceeded(f"A period of {spelled} has too many steps of {timeline.frequency.name}.", "sum_over")
    check_result_size(timeline.num_cohorts * (horizon + 2 * reach))
    found, unfinished = [], 0
    for cohort in range(timeline.num_cohorts):
        labels = _labels(timeline.stamps(cohort, -reach, horizon + reach), period)
        starts = np.flatnonzero(labels[1:] != labels[:-1]) + 1 - reach
        first, beyond = starts.searchsorted(0, "right") - 1, starts.searchsorted(horizon, "right")
        bounds = starts[first:beyond]
        if len(bounds) < 2:
            problem = f"A horizon of {horizon} does not finish one period of {spelled}"
            raise InvalidInput(f"{problem}. That takes a horizon of {starts[beyond]}.", "horizon")
        if bounds[-1] < horizon:
            unfinished = max(unfinished, int(starts[beyond]))
        found.append(Periods(bounds, labels[bounds[:-1] + reach]))
    if unfinished:
        notes.note(f"The horizon ends within a period, which is left out. A horizon of {unfinished} would finish it.")
    if timeline.frequency.unit == "D" and timeline.frequency.step > 1 and period.unit != "D":
        notes.note("A step that spans two periods counts wholly towards the one that its date is in.")
    return found


def _parse(timeline: Timeline, spelled: str) -> Frequency:
    if not timeline.has_dates:
        raise InvalidInput(f"Without dates, sum_over must be a number of steps, not {quoted(spelled)}.", "sum_over")
    try:
        period = parse_frequency(spelled)
    except InvalidInput:
        problem = f"sum_over must be a period such as D, W, MS, QS or YS, or a number of steps, not {quoted(spelled)}."
        raise InvalidInput(problem, "sum_over") from None
    if _length(period) < _length(timeline.frequency):
        problem = f"A period of {spelled} is shorter than the series' steps of {timeline.frequency.name}."
        raise InvalidInput(problem, "sum_over")
    return period


def _length(frequency: Frequency) -> int:
    """Roughly, in microseconds."""
    return frequency.step * (DAY * DAYS_IN_TICK.get(frequency.unit, DAYS_IN_MONTH) if frequency.counts_days else 1)


def _labels(stamps: pd.DatetimeIndex, period: Frequency) -> pd.DatetimeIndex:
    if not period.counts_days:
        wall = stamps.tz_localize(None).to_numpy("M8[us]").view(np.int64)
        if period.step <= DAY // 24:  # The hour that comes twice when the clocks go back is two periods.
            return stamps - pd.to_timedelta(wall % period.step, "us").as_unit("us")
        starts = (wall - wall % period.step).view("M8[us]")
    else:
        ticks, sign = period.ticks(local_days(stamps)), 1 if period.closing else -1
        starts = period.days(ticks + sign * (sign * (period.phase - ticks) % period.step)).astype("M8[D]")
    labels = pd.DatetimeIndex(starts).as_unit(stamps.unit)
    return labels.tz_localize(stamps.tz, ambiguous=np.ones(len(labels), bool), nonexistent="shift_forward")
