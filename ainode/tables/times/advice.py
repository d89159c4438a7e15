"""Names the likely cause of repeated or uneven times, since averaging such rows is right for only one of them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ainode.blocks import Bools, Ints
from ainode.tables.layout import Layout
from ainode.tables.times.axis import Axis
from ainode.tables.times.dates import LIKELY_ZONES
from ainode.tables.times.frequency import DAY, HOUR


def for_repeats(axis: Axis, instants: Ints, repeated: Bools, layout: Layout, freq: str) -> str:
    """`repeated` marks each row that the next one repeats."""
    walls = axis.wall(np.unique(instants[:-1][repeated])[:1000])
    stamps = pd.DatetimeIndex(walls.view("M8[us]"))
    is_short = not axis.numeric and len(walls) < 1000 and (walls % DAY > 0).all() and (walls % DAY <= 4 * HOUR).all()
    for zone in LIKELY_ZONES if is_short else ():
        if axis.zone is None and stamps.tz_localize(zone, "NaT", "shift_forward").isna().all():
            fix = layout.spell(timezone=zone)
            return f"That hour comes twice when the clocks go back. Give the zone of the times, such as {fix}"
        before = (stamps - pd.Timedelta(1, "us")).tz_localize(zone, np.ones(len(walls), bool), "NaT")
        if np.logical_or(before.isna(), stamps.tz_localize(zone, "NaT", "NaT").isna()).all():
            cause = f"The clocks changed then in {zone}, and the times of that hour were lost"
            return f"{cause}. Keep one of those rows with {layout.spell(freq=freq, aggregate='last')}"
    # If many times repeat, several series are probably mixed. If only a few do, those rows are probably mistakes.
    is_run = len(walls) >= 3 and 10 * int(repeated.sum()) >= len(instants)
    if is_run or (len(walls) == 2 and 2 * int(repeated.sum()) >= len(instants)):
        apart = f"If rows of several series are mixed, name their id with {layout.spell(id='COLUMN')}"
        total, copies = layout.spell(freq=freq, aggregate="sum"), layout.spell(aggregate="last")
        return f"{apart}. If they are events, add them up with {total}; if copies, keep one with {copies}"
    return f"Say how such rows become one, for example with {layout.spell(freq=freq, aggregate='mean')}"


def for_shifting_hour(axis: Axis, instants: Ints, layout: Layout) -> str | None:
    """Times that are even on some local clock move by an hour in UTC when that clock changes."""
    times = np.sort(pd.unique(instants[:100_000]))
    if axis.numeric or layout.timezone or len(times) < 3:
        return None
    step = min(int(np.median(np.diff(times))), DAY)
    if step <= HOUR or len(np.unique(times % step)) != 2:
        return None
    stamps = pd.DatetimeIndex(times.view("M8[us]"), tz="UTC")
    for zone in (*LIKELY_ZONES, "America/Denver", "America/Los_Angeles"):
        local = stamps.tz_convert(zone).tz_localize(None).to_numpy("M8[us]").view(np.int64)
        if len(np.unique(local % step)) == 1:
            cause = "The times move by an hour when the clocks change"
            proviso = ", which works for Unix times and for times that end in Z" if axis.zone is None else ""
            return f"{cause}. Give their zone, such as {layout.spell(timezone=zone)}{proviso}"
    return None
