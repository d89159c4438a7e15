"""The node as front ends see it."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ainode.backend import Capabilities, ModelStatus
from ainode.config import Settings
from ainode.embeddings import EmbeddingBlock
from ainode.errors import AinodeError, DuplicateDevice, InvalidInput, InvalidModel, Unavailable, UnknownModel
from ainode.forecasts import BlockChunk, Chunk, Forecast, ForecastBlock, ForecastRequest
from ainode.hints import unknown_device
from ainode.node.catalogue.catalogue import Catalogue
from ainode.node.catalogue.resolver import Fetch, Resolver
from ainode.node.metrics import Metrics
from ainode.node.pools.devices import add_statistical_workers, find_pools
from ainode.node.pools.router import Router
from ainode.node.pools.supervisor import Supervisor
from ainode.node.requests.embedding import embed
from ainode.node.requests.intake import Intake
from ainode.node.threads import in_thread
from ainode.node.tuning.jobs import TuningJobs
from ainode.node.tuning.models import TunedModels
from ainode.tuning import TuningRequest, TuningResult, Watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Health:
    ready: bool
    reason: str


class Node:
    """A `Backend` and `BlockBackend` whose pools are child processes or Ray actors. It belongs to one event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.catalogue = Catalogue(settings)
        self.metrics = Metrics()
        self.router = Router(settings, self.metrics)
        self._resolver = Resolver(self.catalogue, settings, self._start_retiring)
        self._intake = Intake(settings, self._resolver, self.router, self.metrics)
        self.tuning = TuningJobs(settings, TunedModels(self.catalogue, settings), self._intake.entry)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._background: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Returns at once. Requests wait for the pools, which come up meanwhile."""
        add_statistical_workers(self.router, self.settings)
        self._in_background(find_pools(self.router, self.settings)).add_done_callback(self._end_search)
        self._intake.closed_because = ""

    async def drain(self) -> None:
        """Refuse new requests, and give the others `drain_timeout_s` to finish."""
        self._intake.closed_because = "The node is shutting down."
        await self._intake.wait_for_calls(timeout_s=self.settings.drain_timeout_s)

    async def close(self) -> None:
        self._intake.close()
        await self.tuning.close()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await asyncio.gather(*map(self.router.remove_pool, self.router.pools))

    def health(self) -> Health:
        pools = self.router.eligible(statistical=False)
        problems = [f"{p} is {f'restarting: {p.trouble}' if p.trouble else 'starting'}." for p in pools if not p.ready]
        if self._intake.closed_because:
            return Health(False, self._intake.closed_because)
        if not pools:
            return Health(False, "The node is starting." if self.router.searching else self.router.no_pools_reason)
        return Health(len(problems) < len(pools), " ".join(problems))

    async def forecast(self, request: ForecastRequest) -> list[Forecast]:
        return (await self.forecast_block(_all_or_nothing(request))).forecasts()

    async def forecast_block(self, request: ForecastRequest) -> ForecastBlock:
        call = await self._intake.open(request)
        try:
            return await call.collect()
        finally:
            call.abandon()

    async def stream(self, request: ForecastRequest) -> AsyncGenerator[Chunk, None]:
        call = await self._intake.open(_all_or_nothing(request))
        try:
            with self._intake.until_read(call):
                while pieces := await call.read():
                    for piece in pieces:
                        for chunk in piece.chunks(call.tasks.series, call.tasks.question.quantiles):
                            yield chunk
        finally:
            call.abandon()

    async def stream_blocks(self, request: ForecastRequest) -> AsyncGenerator[BlockChunk, None]:
        call = await self._intake.open(request, bulk=True)
        try:
            while chunks := await call.read():
                for chunk in chunks:
                    yield chunk
        finally:
            call.abandon()

    async def embed(self, request: ForecastRequest) -> EmbeddingBlock:
        return await embed(self._intake, request)

    async def tune(self, request: TuningRequest, watch: Watch | None = None) -> TuningResult:
        return await self.tuning.run(request, watch)

    def reserve(self, client: str, num_points: int) -> AbstractContextManager[None]:
        return self._intake.reserve(client, num_points)

    async def check(self, request: ForecastRequest) -> None:
        self._intake.check(request)

    def count_unsent(self, client: str, num_bytes: int) -> None:
        """For front ends: an answer counts against `max_queued_mib` until a negative number says that it has gone."""
        self._intake.count_unsent(client, num_bytes)

    async def capabilities(self, model: str) -> Capabilities:
        return self._resolver.describe(self._resolver.entry(model)).capabilities

    async def models(self) -> list[ModelStatus]:
        found = [(each, self._devices_of(each.id)) for each in await in_thread(self._resolver.statuses)]
        return [replace(each, devices=devices, loaded=bool(devices)) for each, devices in found]

    async def wait_for_devices(self, timeout_s: float | None = None) -> None:
        """For some seconds after a start, it is not known which devices there are."""
        timeout_s = timeout_s or self.settings.load_timeout_s
        try:
            await asyncio.wait_for(self.router.until(lambda: not self.router.searching), timeout_s)
        except TimeoutError:
            raise Unavailable(f"No device was found within {timeout_s:g} s.") from None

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
        if recipe := self._intake.entry(model).architecture.recipe:
            for member in recipe.members:
                await self.load_model(member, () if self._intake.entry(member).architecture.statistical else devices)
            return
        async with self._lock(model):
            await self._resolver.resolve(self._intake.entry(model))
            await self.wait_for_devices()
            # Meanwhile the node may have closed, or the model been replaced.
            entry = self._intake.entry(model)
            served = self._resolver.resolved(entry) or await self._resolver.resolve(entry)
            self._check_devices(devices)
            try:
                await self.router.load(served, [self._pool_for(model, served.statistical, each) for each in devices])
            except InvalidModel:
                self._resolver.forget(model)
                raise

    async def unload_model(self, model: str, devices: Sequence[str] = ()) -> None:
        self._resolver.entry(model)
        if devices:
            await self.wait_for_devices()
        self._check_devices(devices)
        await self._unload(model, devices)

    def start_loading(self, model: str, devices: Sequence[str] = ()) -> None:
        """Check the arguments now, and load in the background, where a failure is logged. Wait for devices first."""
        entry = self._intake.entry(model)
        self._check_devices(devices)
        for device in devices:
            self._pool_for(model, entry.architecture.statistical, device)
        self._in_background(self.load_model(model, devices))

    def start_unloading(self, model: str, devices: Sequence[str] = ()) -> None:
        self._resolver.entry(model)
        self._check_devices(devices)
        self._in_background(self._unload(model, devices))

    async def register_model(
        self, model: str, source: str | Path, replace: bool = False, base: str | None = None
    ) -> None:
        """As `Catalogue.add`. Requests under way finish on a replaced model, and later ones get the new one."""
        await in_thread(self.catalogue.add, model, source, replace, base)
        with suppress(AinodeError):  # It may have been dropped already.
            self._resolver.entry(model)  # This notices a replacement, so an idle old model leaves memory at once.

    async def drop_model(self, model: str) -> None:
        """New requests are refused from now on, and those under way get `unload_timeout_s` to finish."""
        self.catalogue.check_removable(model)
        with self._resolver.dropping(model):
            await self._unload(model)
            await in_thread(self.catalogue.remove, model)

    def _lock(self, model: str) -> asyncio.Lock:
        """Loads and unloads of one model take effect in the order in which they were asked for."""
        return self._locks.setdefault(model, asyncio.Lock())

    async def _unload(self, model: str, devices: Sequence[str] = ()) -> None:
        async with self._lock(model):
            late = await self._intake.wait_for_calls(model, self.settings.unload_timeout_s)
            found = self.router.placements(model)
            chosen = [each for pool, each in found if pool.device in devices or not devices]
            # Calls that are still running fail only if the model leaves every device. Otherwise they finish on another.
            if not devices or 0 < len(chosen) == len(found):
                for call in late:
                    call.end(self.router.cut_short_error(model))
            await self.router.unload(chosen)

    def _start_retiring(self, model: str, old: Fetch) -> None:
        """A model that may be loaded here has been replaced, or another process has removed it."""
        placements = self.router.placements(model)
        for _, placement in placements:
            placement.superseded = True
        if kept := [(pool, each) for pool, each in placements if each.kept and not each.leaving]:
            devices = dict.fromkeys(pool.device for pool, each in kept if each.pinned)
            self._in_background(self._load_successor(model, list(devices)))
        self._in_background(self._retire(model, old, [call.ended for call in self._intake.calls(model)]))

    async def _retire(self, model: str, old: Fetch, endings: list[asyncio.Future[None]]) -> None:
        if endings:
            # No caller waits for this unload, so running requests get all the time that they need.
            await asyncio.wait(endings)
        keys = self._resolver.keys_in_use(apart_from=old)
        await self.router.unload([each for _, each in self.router.placements(model) if each.model.key not in keys])
        self._resolver.release(old)
        await in_thread(self.catalogue.clear_replaced)

    async def _load_successor(self, model: str, devices: Sequence[str]) -> None:
        """A model that was loaded on request stays loaded, on the same devices, when it is replaced."""
        with suppress(UnknownModel):
            await self.load_model(model, devices)

    def _end_search(self, _: object) -> None:
        """However the search for pools has ended, nobody must go on waiting for it."""
        self.router.searching = False
        self.router.on_change()

    def _devices_of(self, model: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(pool.device for pool, p in self.router.placements(model) if p.state != "loading"))

    def _check_devices(self, devices: Sequence[str]) -> None:
        if len(set(devices)) < len(devices):
            raise DuplicateDevice("Device ID list contains duplicate entries.", "devices")
        for device in devices:
            if device not in self.devices():
                raise unknown_device(device, self.devices())

    def _pool_for(self, model: str, statistical: bool, device: str) -> Supervisor:
        for pool in self.router.pools:
            if pool.device == device and (pool.kind == "statistical") == statistical:
                return pool
        where = "only on the device cpu" if statistical else "on the Ray cluster's devices"
        raise InvalidInput(f"Model [{model}] runs {where}, not on {device}.", "devices")

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._background.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("%s", error, exc_info=None if isinstance(error, AinodeError) else error)

        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(done)
        return task


def _all_or_nothing(request: ForecastRequest) -> ForecastRequest:
    """`Forecast` and `Chunk` have no place for an error, so a series that fails must fail the request."""
    return replace(request, keep_going=False) if request.keep_going else request
