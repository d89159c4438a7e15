"""Work is not done twice: a series is answered from the cache, or waits for an identical one that is under way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from ainode.blocks import Ints
from ainode.config import MIB, Settings
from ainode.forecasts import BlockChunk
from ainode.models.task import TaskBlock
from ainode.node.metrics import Metrics
from ainode.node.pools.router import Router
from ainode.node.requests.cache import ResultCache, result_keys
from ainode.node.requests.job import Job, ServedModel
from ainode.node.requests.result import Listener, PendingResult
from ainode.series import Floats

Hear = Callable[[Listener, BlockChunk], None]


class Work:
    """A result that is under way, with the jobs that make it and the keys under which others can find it."""

    def __init__(self, tasks: TaskBlock, keys: list[bytes], on_end: Callable[..., None]) -> None:
        self.keys = keys
        self.result = PendingResult(tasks, partial(on_end, self) if keys else None)
        self.jobs: set[Job] = set()


class SharedWork:
    def __init__(self, settings: Settings, router: Router, metrics: Metrics) -> None:
        self._router, self._metrics, self._precision = router, metrics, settings.precision
        self._cache = ResultCache(settings.result_cache_mib * MIB) if settings.result_cache_mib else None
        self._share = settings.share_identical_requests
        self._in_flight: dict[bytes, tuple[Work, int]] = {}

    def start(
        self, model: ServedModel, tasks: TaskBlock, indices: Ints, client: str, call: int, hear: Hear
    ) -> dict[Listener, Work]:
        """Have `hear` told the forecasts of a packed block, whose series are at `indices` in the call.

        Returns the work that the call now waits for. What was in the cache has been heard already.
        """
        keys = result_keys(tasks, (model.key, self._precision)) if self._cache or self._share else []
        cached, repeated, new = self._sort(keys) if keys else ({}, [], [])
        waiting: dict[Listener, Work] = {}
        if cached or repeated:
            own_tasks = TaskBlock(tasks.question, tasks.series.take(np.array(new, np.int64)).packed())
            own_indices, own_keys = indices[new], [keys[place] for place in new]
        else:
            own_tasks, own_indices, own_keys = tasks, indices, keys
        if len(own_tasks):
            waiting[Listener(hear, own_indices)] = self._begin(model, own_tasks, own_keys, client, call)
        by_work: dict[Work, list[tuple[int, int]]] = {}
        for place in repeated:
            work, place_in_work = self._in_flight[keys[place]]
            by_work.setdefault(work, []).append((place_in_work, place))
        for work, pairs in by_work.items():
            places_in_work, places = np.array(sorted(pairs)).T
            waiting[Listener(hear, indices[places], places_in_work)] = work
        for listener, work in waiting.items():
            work.result.listen(listener)
        if cached:
            shape = -1, 1 + len(tasks.question.quantiles), tasks.question.horizon
            values = np.frombuffer(bytearray().join(cached.values())).reshape(shape)
            listener = Listener(hear, indices[list(cached)], num_ended=len(cached))
            hear(listener, BlockChunk(listener.indices, 0, values, last=True))
        return waiting

    def leave(self, listener: Listener, work: Work) -> None:
        """Work that nobody waits for any more is cancelled."""
        work.result.listeners.remove(listener)
        if not work.result.listeners:
            if work.jobs:
                self._withdraw(work, work.keys)
            while work.jobs:
                self._router.cancel(work.jobs.pop())
            work.result.close()

    def _sort(self, keys: list[bytes]) -> tuple[dict[int, bytes], list[int], list[int]]:
        """The places of the series that are in the cache (with their values), under way, and new."""
        cached: dict[int, bytes] = {}
        repeated, new, seen = [], [], set()
        for place, key in enumerate(keys):
            if self._cache and (result := self._cache.get(key)) is not None:
                cached[place] = result
            elif self._share and (key in self._in_flight or key in seen):
                repeated.append(place)
            else:
                new.append(place)
                seen.add(key)
        if self._cache:
            self._metrics.postpone(self._metrics.count_lookups, "result", len(cached), len(keys) - len(cached))
        if self._share:
            self._metrics.postpone(self._metrics.count_lookups, "in_flight", len(repeated), len(new))
        return cached, repeated, new

    def _begin(self, model: ServedModel, tasks: TaskBlock, keys: list[bytes], client: str, call: int) -> Work:
        work = Work(tasks, keys, self._end)
        self._router.submit(Job(model, tasks, client, call, work.result, work.jobs))
        if self._share:
            self._in_flight.update((key, (work, place)) for place, key in enumerate(keys))
        return work

    def _end(self, work: Work, first: int, stop: int, values: Floats | None) -> None:
        keys = work.keys[first:stop]
        self._withdraw(work, keys)
        if self._cache and values is not None:
            data = values.astype(np.float64, copy=False).tobytes()
            offsets = work.result.offsets[first : stop + 1].tolist()
            line_bytes = len(data) // len(values)
            for key, (start, end) in zip(keys, pairwise(offsets), strict=True):
                self._cache.put(key, data[(start - offsets[0]) * line_bytes : (end - offsets[0]) * line_bytes])

    def _withdraw(self, work: Work, keys: list[bytes]) -> None:
        for key in keys:
            if key in self._in_flight and self._in_flight[key][0] is work:
                del self._in_flight[key]
