"""Finds the events of many series as their points arrive, in bounded memory. They are those of the whole series."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ainode.analysis.events import EventSearch, expected_values, flagged_points
from ainode.analysis.running import checked
from ainode.backend import Backend
from ainode.blocks import Block, Ints, Lines
from ainode.forecasts import ForecastRequest
from ainode.models.alarms import ALARMS
from ainode.models.alarms.detector import memory
from ainode.models.alarms.events import KINDS, QUIET_POINTS
from ainode.series import Floats

SERIES_AT_ONCE = 256
"""Their pasts are copied for a request, so this bounds the memory that one takes."""


class NewPoints(NamedTuple):
    """A series' new points. Positions count from its first value, and those that are skipped are missing."""

    positions: Ints
    values: Floats
    times: Sequence[Any]
    """What an alarm calls each point."""


@dataclass(frozen=True)
class Alarm:
    """An event is reported twice: when it is raised, without an end, and when it is over."""

    key: Any
    start: Any
    end: Any
    score: float
    label: int

    @property
    def kind(self) -> str:
        return KINDS[self.label]


@dataclass
class _Watched:
    values: Floats = field(default_factory=lambda: np.empty(0))
    expected: Floats = field(default_factory=lambda: np.empty(0))
    num_dropped: int = 0
    alarm: Alarm | None = None
    """The event that is going on, with its end so far."""
    last_flagged: int = 0

    @property
    def length(self) -> int:
        return self.num_dropped + len(self.values)


class Watcher:
    def __init__(self, backend: Backend, request: ForecastRequest, search: EventSearch) -> None:
        """`request` has the model, its horizon and its options, as for `detect_events_block`."""
        self._backend, self._request, self._search = backend, checked(request), search
        self._series: dict[Hashable, _Watched] = {}
        self._kept = memory(search.season)

    async def add(self, arrivals: Mapping[Hashable, NewPoints]) -> list[Alarm]:
        """The events that these points raise or end."""
        keys, alarms = list(arrivals), []
        for first in range(0, len(keys), SERIES_AT_ONCE):
            alarms += await self._judge({key: arrivals[key] for key in keys[first : first + SERIES_AT_ONCE]})
        return alarms

    def forget(self, key: Hashable) -> list[Alarm]:
        """Free a series' past. An event that is going on ends where it has got to."""
        watched = self._series.pop(key, None)
        return [watched.alarm] if watched and watched.alarm else []

    async def _judge(self, arrivals: Mapping[Hashable, NewPoints]) -> list[Alarm]:
        watched = [self._series.setdefault(key, _Watched()) for key in arrivals]
        counts = np.array([_append(one, new) for one, new in zip(watched, arrivals.values(), strict=True)])
        values = Lines.of([one.values for one in watched])
        expected = None if self._request.model == ALARMS else await self._expected(watched, values, counts)
        points = await flagged_points(self._backend, self._request, values, expected, counts, self._search)
        bounds = np.searchsorted(points.lines, np.arange(len(watched) + 1))
        first_judged, alarms = self._search.first_judged(self._request.model), []
        for line, ((key, arrival), one) in enumerate(zip(arrivals.items(), watched, strict=True)):
            for point in range(bounds[line], bounds[line + 1]):
                if (position := one.num_dropped + int(points.starts[point])) >= first_judged:
                    time = arrival.times[int(np.searchsorted(arrival.positions, position))]
                    flagged = Alarm(key, time, time, float(points.scores[point]), int(points.labels[point]))
                    alarms += _extend(one, position, flagged)
            alarms += _end_if_quiet(one, one.length)
            one.num_dropped += max(len(one.values) - self._kept, 0)
            one.values, one.expected = one.values[-self._kept :].copy(), one.expected[-self._kept :].copy()
        return alarms

    async def _expected(self, watched: list[_Watched], values: Lines, counts: Ints) -> Lines:
        """Only the new points are forecast."""
        starts, num_dropped = values.lengths - counts, np.array([one.num_dropped for one in watched])
        made = await expected_values(self._backend, self._request, Block.univariate(values), starts, num_dropped)
        for line, one in enumerate(watched):
            one.expected = np.append(one.expected, made[line][starts[line] :])
        return Lines.of([one.expected for one in watched])


def _append(watched: _Watched, arrival: NewPoints) -> int:
    """Returns how many points the series has gained."""
    places = arrival.positions - watched.length
    new = np.full(places[-1] + 1, np.nan)
    new[places] = arrival.values
    watched.values = np.append(watched.values, new)
    return len(new)


def _extend(watched: _Watched, position: int, flagged: Alarm) -> list[Alarm]:
    alarms = _end_if_quiet(watched, position)
    if going := watched.alarm:
        score, label = max(going.score, flagged.score), max(going.label, flagged.label)
        watched.alarm = replace(going, end=flagged.end, score=score, label=label)
    else:
        watched.alarm = flagged
        alarms.append(replace(flagged, end=None))
    watched.last_flagged = position
    return alarms


def _end_if_quiet(watched: _Watched, position: int) -> list[Alarm]:
    if watched.alarm is None or position - watched.last_flagged <= QUIET_POINTS:
        return []
    ended, watched.alarm = watched.alarm, None
    return [ended]
