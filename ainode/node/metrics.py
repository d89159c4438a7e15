"""What a node counts. Labels are model ids from the catalogue and fixed words, never a caller's text."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ainode.engine.messages import StepStats
from ainode.errors import AinodeError

FrontEnd = Literal["http", "thrift"]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(11))


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "ainode", "registry": self.registry}
        model = ["model"]
        self.queue_depth = Gauge("queue_depth", "Requests accepted and not yet ended", **own)
        self.queued_bytes = Gauge("queued_bytes", "Size of those requests, and of answers not yet sent", **own)
        self.requests = Counter("requests", "Requests accepted", **own)
        self.restarts = Counter("pool_restarts", "Pools that died or were stuck, and were replaced", ["device"], **own)
        self.stopped_fits = Counter("stopped_fits", "Statistical fits stopped by replacing their worker", **own)
        self.node_memory = Gauge("node_memory_bytes", "Resident memory of the node's own process", **own)
        self.pool_memory = Gauge("pool_memory_bytes", "Resident memory of a pool's process", ["device", "kind"], **own)
        self.model_memory = Gauge("model_memory_bytes", "Device memory that a load took", ["device", "model"], **own)
        latency = Histogram("request_seconds", "Time of a whole request", ["front_end"], buckets=_SECONDS, **own)
        self._latency = {name: latency.labels(name) for name in get_args(FrontEnd)}
        self._errors = Counter("errors", "Requests refused, failed or abandoned", ["code"], **own)
        self._hits = Counter("cache_hits", "Series that found their work done or under way", ["cache"], **own)
        self._misses = Counter("cache_misses", "Series that did not", ["cache"], **own)
        per_model: tuple[Any, ...] = (
            Counter("steps", "Steps run", model, **own),
            Counter("shared_steps", "Steps that held more than one request", model, **own),
            Counter("rows", "Series in all steps", model, **own),
            Counter("tokens", "Tokens in all steps", model, **own),
            Histogram("batch_size", "Series in a step", model, buckets=_ROWS, **own),
            Histogram("step_seconds", "Time of a step", model, buckets=_SECONDS, **own),
            Histogram("wait_seconds", "Time in a pool before a block's first step", model, buckets=_SECONDS, **own),
        )
        self._of_model = cache(lambda name: [each.labels(name) for each in per_model])
        self._lookups = cache(lambda name, hit: (self._hits if hit else self._misses).labels(name))
        self._postponed: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The event loop is kept, because `get_running_loop` makes a system call each time."""
        return asyncio.get_running_loop()

    def postpone(self, count: Callable[..., None], *arguments: Any) -> None:
        """Count on the event loop's next turn, once the request that is ready has been sent on or answered."""
        if not self._postponed:
            self._loop.call_soon(self._catch_up)
        self._postponed.append((count, arguments))

    def time_request(self, front_end: FrontEnd, started: float) -> None:
        """Record a request that ends now, however it ends. `started` is a reading of `time.perf_counter`."""
        self.postpone(self._latency[front_end].observe, time.perf_counter() - started)

    def count_step(self, model: str, step: StepStats) -> None:
        steps, shared_steps, rows, tokens, batch_size, step_seconds, wait_seconds = self._of_model(model)
        steps.inc()
        shared_steps.inc(step.num_calls > 1)
        rows.inc(step.num_series)
        tokens.inc(step.num_tokens)
        batch_size.observe(step.num_series)
        step_seconds.observe(step.seconds)
        for seconds in step.waits_s:
            wait_seconds.observe(seconds)
        if step.prefix_hits or step.prefix_misses:
            self.count_lookups("prefix", step.prefix_hits, step.prefix_misses)

    def count_lookups(self, name: str, num_hits: int, num_misses: int) -> None:
        if num_hits:
            self._lookups(name, True).inc(num_hits)
        if num_misses:
            self._lookups(name, False).inc(num_misses)

    def count_error(self, error: AinodeError) -> None:
        """An error counts once, however many layers report it on its way out."""
        if not error.counted:
            error.counted = True
            self._errors.labels(error.code).inc()

    def value(self, name: str, **labels: str) -> float:
        self._catch_up()
        return self.registry.get_sample_value(name, labels) or 0.0

    def _catch_up(self) -> None:
        postponed, self._postponed = self._postponed, []
        for count, arguments in postponed:
            count(*arguments)
