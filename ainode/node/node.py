"""The node as front ends see it."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ainode.backend import Capabilities, ModelStatus
from ainode.config import Settings
from ainode.errors import (
    AinodeError,
    Cancelled,
    DuplicateDevice,
    InvalidInput,
    InvalidModel,
    Unavailable,
    UnknownDevice,
    quoted,
)
from ainode.forecasts import Chunk, Forecast, ForecastRequest, join_chunks
from ainode.models.task import ModelInfo, Question, Task, make_question, make_task
from ainode.node.admission import Admission, Ticket, check_limits
from ainode.node.call import Call
from ainode.node.catalogue import Catalogue
from ainode.node.devices import add_statistical_workers, find_pools
from ainode.node.metrics import Metrics
from ainode.node.resolver import Resolver
from ainode.node.router import Router
from ainode.node.sharing import SharedWork
from ainode.node.supervisor import Supervisor
from ainode.node.threads import in_thread
from ainode.options import number, parsed

log = logging.getLogger(__name__)

_MAX_SERIES_ON_LOOP = 500
"""A larger request is checked in a thread, so that heartbeats need not wait for it."""
_timeout = number(above=0, below=1e7)


@dataclass(frozen=True)
class Health:
    ready: bool
    reason: str


class Node:
    """A `Backend` whose pools are this process's children, or Ray actors. It belongs to one event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.catalogue = Catalogue(settings)
        self.metrics = Metrics()
        self.router = Router(settings, self.metrics)
        self._resolver = Resolver(self.catalogue, settings, self._retire)
        self._work = SharedWork(settings, self.router, self.metrics)
        self._admission = Admission(settings)
        self._calls: dict[Call, Ticket] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._closed_because = "The node has not been started."
        self.metrics.queue_depth.set_function(lambda: self._admission.num_requests)
        self.metrics.queued_bytes.set_function(lambda: self._admission.num_bytes)

    async def start(self) -> None:
        """Returns at once. Requests wait for the pools, which come up meanwhile."""
        add_statistical_workers(self.router, self.settings)
        self._in_background(find_pools(self.router, self.settings))
        self._closed_because = ""

    async def drain(self) -> None:
        """Refuse new requests, and give the others `drain_timeout_s` to finish."""
        self._closed_because = "The node is shutting down."
        if self._calls:
            await asyncio.wait([call.ended for call in self._calls], timeout=self.settings.drain_timeout_s)

    async def close(self) -> None:
        self._closed_because = "The node has been closed."
        for call in list(self._calls):
            call.end(Unavailable("The node was shut down before the forecast was ready."))
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await asyncio.gather(*map(self.router.remove_pool, list(self.router.pools)))
        self.router.searching = False
        self.router.on_change()

    def health(self) -> Health:
        pools = self.router.eligible(statistical=False)
        problems = [f"{p} is {f'restarting: {p.trouble}' if p.trouble else 'starting'}." for p in pools if not p.ready]
        if self._closed_because or not pools:
            return Health(False, self._closed_because or "No pool is running.")
        return Health(len(problems) < len(pools), " ".join(problems))

    async def forecast(self, request: ForecastRequest) -> list[Forecast]:
        call, pieces = await self._open(request), dict[int, list[Chunk]]()
        try:
            while chunks := await call.read():
                for chunk in chunks:
                    pieces.setdefault(chunk.index, []).append(chunk)
        finally:
            self._abandon(call)
        return [join_chunks(pieces.pop(index)) for index in range(len(request.series))]

    async def stream(self, request: ForecastRequest) -> AsyncGenerator[Chunk, None]:
        call = await self._open(request)
        try:
            while chunks := await call.read():
                for chunk in chunks:
                    yield chunk
        finally:
            self._abandon(call)

    async def capabilities(self, model: str) -> Capabilities:
        return self._resolver.describe(self._resolver.entry(model)).capabilities

    async def models(self) -> list[ModelStatus]:
        listed = await in_thread(self._resolver.states)
        return [
            ModelStatus(entry.id, entry.model_type, entry.category, state, self._devices_of(entry.id))
            for entry, state in listed
        ]

    def devices(self) -> dict[str, str]:
        return {pool.device: "cuda" if pool.kind == "cuda" else "cpu" for pool in self.router.pools}

    def loaded_models(self, devices: Sequence[str] = ()) -> dict[str, dict[str, int]]:
        self._check_devices(list(dict.fromkeys(devices)))
        loaded = {device: Counter[str]() for device in devices or self.devices()}
        for pool in self.router.pools:
            if pool.device in loaded:
                loaded[pool.device].update(
                    each.model.id for each in pool.placements.values() if each.state != "loading"
                )
        return {device: dict(counts) for device, counts in loaded.items()}

    async def load_model(self, model: str, devices: Sequence[str] = ()) -> None:
        if self._closed_because:
            raise Unavailable(self._closed_because)
        served = await self._resolver.resolve(self._resolver.entry(model))
        await self.router.until(lambda: not self.router.searching)
        self._check_devices(devices)
        await self.router.load(served, [self._pool_for(model, served.statistical, device) for device in devices])

    async def unload_model(self, model: str, devices: Sequence[str] = ()) -> None:
        self._resolver.entry(model)
        self._check_devices(devices)
        await self._unload(model, devices)

    def start_loading(self, model: str, devices: Sequence[str] = ()) -> None:
        """Check the arguments now, and load in the background, where a failure is logged."""
        self._resolver.entry(model)
        self._check_devices(devices)
        self._in_background(self.load_model(model, devices))

    def start_unloading(self, model: str, devices: Sequence[str] = ()) -> None:
        self._resolver.entry(model)
        self._check_devices(devices)
        self._in_background(self._unload(model, devices))

    async def register_model(self, model: str, source: str | Path) -> None:
        await in_thread(self.catalogue.add, model, source)

    async def drop_model(self, model: str) -> None:
        """New requests are refused from now on, and those under way finish first."""
        self.catalogue.check_removable(model)
        with self._resolver.dropping(model):
            await self._unload(model)
            await in_thread(self.catalogue.remove, model)

    async def _open(self, request: ForecastRequest) -> Call:
        try:
            if self._closed_because:
                raise Unavailable(self._closed_because)
            entry = self._resolver.entry(request.model)
            large = len(request.series) > _MAX_SERIES_ON_LOOP
            limits = partial(check_limits, request, self.settings)
            ticket = Ticket(entry.id, request.client, await in_thread(limits) if large else limits())
            served = self._resolver.resolved(entry)
            question = self._question(request, served.info if served else self._resolver.describe(entry))
            if request.timeout_s is None:
                timeout_s = self.settings.request_timeout_s + len(request.series)
            else:
                timeout_s = parsed("timeout_s", _timeout, request.timeout_s)
            self._admission.admit(ticket, timeout_s, self.router.series_s(entry.id))
        except AinodeError as error:
            self.metrics.count_error(error)
            raise
        call = Call(request, self.router, self._work, self._on_end)
        self._calls[call] = ticket
        self.metrics.requests.inc()
        try:
            if served is None:
                # A first use may download. Unless the caller set the deadline, that has an allowance of its own.
                call.expire_in(timeout_s if request.timeout_s else self.settings.load_timeout_s)
                served = await call.wait_for(self._resolver.resolve(entry))
                question = self._question(request, served.info)
            call.expire_in(timeout_s, restart=not request.timeout_s)
            tasks = partial(self._tasks, request, served.info, question)
            call.begin(served, await call.wait_for(in_thread(tasks)) if large else tasks())
        except AinodeError as error:
            call.end(error)
            raise
        except BaseException:
            self._abandon(call)
            raise
        return call

    def _question(self, request: ForecastRequest, info: ModelInfo) -> Question:
        options = {**self.settings.model_options.get(request.model, {}), **request.options}
        return make_question(info, request.horizon, request.quantiles, options, self._resolver.suggest, request.tenant)

    def _tasks(self, request: ForecastRequest, info: ModelInfo, question: Question) -> list[Task]:
        return [make_task(info, question, series, self._resolver.suggest) for series in request.series]

    def _abandon(self, call: Call) -> None:
        if not call.ended.done():
            call.end(Cancelled("The caller stopped waiting."))

    def _on_end(self, call: Call) -> None:
        self._admission.release(self._calls.pop(call))
        if call.error:
            self.metrics.count_error(call.error)
        if isinstance(call.error, InvalidModel):
            self._resolver.forget(call.request.model)

    async def _unload(self, model: str, devices: Sequence[str] = ()) -> None:
        if running := [call.ended for call, ticket in self._calls.items() if ticket.model == model]:
            await asyncio.wait(running)
        await self.router.unload(
            [p for pool, p in self.router.placements(model) if pool.device in devices or not devices]
        )

    def _retire(self, key: str) -> None:
        """Another process has replaced or removed a model that is loaded here."""

        async def retire() -> None:
            if running := [call.ended for call in self._calls if call.model and call.model.key == key]:
                await asyncio.wait(running)
            await self.router.unload([pool.placements[key] for pool in self.router.pools if key in pool.placements])

        self._in_background(retire())

    def _devices_of(self, model: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(pool.device for pool, p in self.router.placements(model) if p.state != "loading"))

    def _check_devices(self, devices: Sequence[str]) -> None:
        if len(set(devices)) < len(devices):
            raise DuplicateDevice("Device ID list contains duplicate entries.", "devices")
        for device in devices:
            if device not in self.devices():
                shown = device if device.isalnum() and len(device) < 20 else quoted(device)
                advice = "You can use 'SHOW AI_DEVICES' to retrieve the available devices."
                raise UnknownDevice(f"AIDevice ID [{shown}] is not available. {advice}", "devices")

    def _pool_for(self, model: str, statistical: bool, device: str) -> Supervisor:
        for pool in self.router.pools:
            if pool.device == device and (pool.kind == "statistical") == statistical:
                return pool
        where = "only on the device cpu" if statistical else "on the Ray cluster's devices"
        raise InvalidInput(f"Model [{model}] runs {where}, not on {device}.", "devices")

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._background.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("%s", error, exc_info=None if isinstance(error, AinodeError) else error)

        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(done)
