"""Events from rows that arrive one after another: sorts the rows into series, and hands them to a `Watcher`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ainode import notes
from ainode.analysis.watching import Alarm, NewPoints, Watcher
from ainode.tables.files.following import Skip
from ainode.tables.layout import Layout, names
from ainode.tables.times.axis import Axis
from ainode.tables.times.pace import FIRST_GAPS, MAX_ADVANCE, advances, paces

MAX_SERIES = 10_000
"""Beyond this many, the one that has been silent longest is forgotten. Each keeps about 90 kB of its past."""
MAX_NEW_STEPS = 2 * MAX_ADVANCE
"""Of one id at a time. Gaps could otherwise turn a few rows into very many points."""


class _Reading(NamedTuple):
    line: int
    instant: int
    values: list[float]


@dataclass
class _Sensor:
    """The rows of one id."""

    waiting: list[_Reading] = field(default_factory=list)
    doubted: _Reading | None = None
    """A row far in the future. If it were believed at once, a mistyped year would make all later rows late."""
    latest: int | None = None
    pace: int | None = None
    placed_instant: int = 0
    placed_step: int = -1
    first_steps: dict[int, int] = field(default_factory=dict)
    """For each target that has had a value, the step of its first."""


class LiveTable:
    """An alarm's key is its ids and the position of its target, and its times are instants of `axis`."""

    def __init__(self, watcher: Watcher, layout: Layout, axis: Axis, numbered: bool, skip: Skip) -> None:
        """The rows of a `numbered` table have no time, and are taken as they come."""
        self._watcher, self._layout, self._axis, self._numbered, self._skip = watcher, layout, axis, numbered, skip
        self._targets = list(names(layout.targets))
        self._sensors: OrderedDict[tuple[Any, ...], _Sensor] = OrderedDict()

    async def add(self, frame: pd.DataFrame) -> AsyncIterator[list[Alarm]]:
        """The events that these rows raise or end. The frame's index has their lines."""
        ids = list(map(tuple, frame[list(names(self._layout.id))].to_numpy(object).tolist()))
        # Each row is encoded as a series of its own. Otherwise a duplicate row could be taken for the hour that comes
        # twice when the clocks go back.
        instants = self._axis.encode(pd.Index(frame[self._layout.time]), np.arange(len(frame))).tolist()
        values = frame[self._targets].to_numpy(np.float64).tolist()
        for key, reading in zip(ids, map(_Reading, frame.index, instants, values), strict=True):
            if (sensor := self._sensors.get(key)) is None:
                sensor = self._sensors[key] = _Sensor()
            self._sensors.move_to_end(key)
            self._accept(sensor, reading)
        ready = {key: self._sensors[key] for key in ids}
        while ready := {key: sensor for key, sensor in ready.items() if sensor.waiting and sensor.pace is not None}:
            arrivals: dict[Hashable, NewPoints] = {}
            for key, sensor in ready.items():
                arrivals |= {(key, target): arrival for target, arrival in _place(sensor).items()}
            yield await self._watcher.add(arrivals)
        while len(self._sensors) > max(1, MAX_SERIES // len(self._targets)):
            notes.warn(f"There are more than {MAX_SERIES:,} series. Those that have been silent longest are forgotten.")
            yield self._forget(next(iter(self._sensors)))

    def close(self) -> list[Alarm]:
        """The events that are still going on when the input ends."""
        return [alarm for key in list(self._sensors) for alarm in self._forget(key)]

    def _forget(self, key: tuple[Any, ...]) -> list[Alarm]:
        del self._sensors[key]
        return [alarm for target in range(len(self._targets)) for alarm in self._watcher.forget((key, target))]

    def _accept(self, sensor: _Sensor, reading: _Reading) -> None:
        if self._numbered:
            reading = reading._replace(instant=0 if sensor.latest is None else sensor.latest + 1)
        if sensor.latest is not None and reading.instant <= sensor.latest:
            problem = "repeats" if reading.instant == sensor.latest else "is late: it comes after a row with"
            return self._skip(reading.line, f"it {problem} the time {self._axis.show(sensor.latest)}.")
        doubted, sensor.doubted = sensor.doubted, None
        if doubted and doubted.instant < reading.instant:
            sensor.waiting.append(doubted)
        elif doubted:
            self._skip(doubted.line, f"its time, {self._axis.show(doubted.instant)}, is far ahead of the next row's.")
            return self._accept(sensor, reading)
        elif sensor.pace and sensor.latest is not None and reading.instant - sensor.latest > MAX_ADVANCE * sensor.pace:
            sensor.doubted = reading
            return None
        sensor.waiting.append(reading)
        sensor.latest = reading.instant
        if sensor.pace is None and len(sensor.waiting) > FIRST_GAPS:
            gaps = np.diff([each.instant for each in sensor.waiting])
            sensor.pace, sensor.placed_instant = int(paces(gaps, np.array([len(gaps)]))[0]), sensor.waiting[0].instant
        return None


def _place(sensor: _Sensor) -> dict[int, NewPoints]:
    """Put the oldest waiting rows on steps, and give the new points of each target."""
    instants = np.array([each.instant for each in sensor.waiting])
    ahead = np.cumsum(advances(np.diff(instants, prepend=sensor.placed_instant), np.array(sensor.pace)))
    size = int(np.searchsorted(ahead, MAX_NEW_STEPS, "right"))
    values, steps = np.array([each.values for each in sensor.waiting[:size]]), sensor.placed_step + ahead[:size]
    del sensor.waiting[:size]
    sensor.placed_instant, sensor.placed_step = int(instants[size - 1]), int(steps[-1])
    arrivals = {}
    for target, column in enumerate(values.T):
        if (filled := np.flatnonzero(~np.isnan(column))).size or target in sensor.first_steps:
            if target not in sensor.first_steps:
                sensor.first_steps[target] = int(steps[filled[0]])
            positions = steps - sensor.first_steps[target]
            begun = positions >= 0
            arrivals[target] = NewPoints(positions[begun], column[begun], instants[:size][begun].tolist())
    return arrivals
