"""Finds a first or last period that the rows cover only in part, and whose sum is therefore too low.

A period is unfinished if its rows stop sooner before its end than those of other periods do, and by more than the
usual gap between rows. So a month is finished on its last working day, and a log of rare orders is not cut for a
quiet week.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from ainode import notes
from ainode.blocks import Bools, Ints
from ainode.tables.times.calendar import Calendar

TOLERATED_SHARE = 0.02
"""A period that lacks less than this is finished."""
NO_LIMIT = 2**62


def finished_steps(
    calendar: Calendar, instants: Ints, bounds: Ints, valued: Bools, fills_zeros: bool
) -> tuple[Ints, Ints] | None:
    """Each group's first and last finished step, or None if all are finished. Only `valued` rows count."""
    rows = np.flatnonzero(valued)
    times = np.sort(pd.unique(instants[rows]))
    if len(times) < 2:
        return None
    wall, (starts, ends) = calendar.axis.wall(times), calendar.period(times)
    is_first = np.append(True, starts[1:] != starts[:-1])
    is_last = np.append(is_first[1:], True)
    if is_first.all() or is_first.sum() < 2:
        return None
    gap = _usual(np.diff(times)[~is_first[1:]])
    slack = TOLERATED_SHARE * (ends - starts)
    heads, tails = wall - starts, ends - wall
    starts_late = (heads >= gap) & (heads > _usual(heads[is_first][1:]) + slack)
    stops_early = tails > max(gap, _usual(tails[is_last][:-1])) + slack

    # For each group, its first and last row with a value, and their places in `times`.
    begin, beyond = np.searchsorted(rows, bounds[:-1]), np.searchsorted(rows, bounds[1:])
    first_rows, last_rows = rows.take(begin, mode="clip"), rows[beyond - 1]
    first, last = np.searchsorted(times, instants[first_rows]), np.searchsorted(times, instants[last_rows])
    # A series with a row at nearly every time of the table is judged by its own first and last row. In a sparse one, a
    # late start or an early stop may be chance, so it is cut only where the whole table starts or stops.
    is_dense = beyond - begin >= 0.9 * (last - first + 1)
    is_dense &= starts[first] < starts[last]
    in_first, in_last = starts[first] == starts[0], starts[last] == starts[-1]
    cut_first = (in_first & starts_late[0]) | (is_dense & starts_late[first])
    cut_last = (in_last & stops_early[-1]) | (is_dense & stops_early[last] & (not fills_zeros))

    first_steps, last_steps = (calendar.positions[each].astype(np.int64) for each in (first_rows, last_rows))
    earliest = np.where(cut_first, first_steps + 1, -NO_LIMIT)
    latest = np.where(cut_last, last_steps - 1, NO_LIMIT)
    if stops_early[-1]:
        latest = np.minimum(latest, calendar.steps_at(int(calendar.snap(times[-1:])[0])) - 1)
    if cut_first.any():
        _warn(calendar, "first", "start only at", times[first[cut_first].min()], int(cut_first.sum()))
    if cut_last.any():
        _warn(calendar, "last", "stop at", times[last[cut_last].max()], int(cut_last.sum()))
    return (earliest, latest) if cut_first.any() or cut_last.any() else None


def _usual(lengths: Ints) -> int:
    """The longest but for rare ones, such as those of an outage."""
    return int(np.quantile(lengths, 0.95, method="higher"))


def _warn(calendar: Calendar, which: str, verb: str, instant: int, num_series: int) -> None:
    label, time = (calendar.axis.show(each) for each in (calendar.snap(np.array([instant]))[0], instant))
    series = f" of {num_series:,} series" if num_series > 1 else ""
    notes.warn(f"The {which} period{series}, {label}, is unfinished and is left out: its rows {verb} {time}.")
