"""Puts models on pools, and jobs on the pool that will be done with them first."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence

from ainode.config import Settings
from ainode.engine.messages import Output, StepDone
from ainode.errors import AinodeError, Unavailable
from ainode.node.job import Job, ServedModel
from ainode.node.link import Link
from ainode.node.metrics import Metrics
from ainode.node.placement import Placement
from ainode.node.supervisor import MAX_FAILED_STARTS, Kind, Supervisor

log = logging.getLogger(__name__)

_MIN_CALL_WINDOW = 256


class Router:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.pools: list[Supervisor] = []
        self.searching = True
        """Until the devices are known, jobs wait rather than settle for the first pool or fail for want of one."""
        self._settings, self._metrics = settings, metrics
        self._waiting: dict[int, dict[int, Job]] = {}
        """By call, in turn, the jobs for which no pool has room yet."""
        self._refusals: dict[str, dict[Supervisor, AinodeError]] = {}
        """By model, the pools on which it has failed to load."""
        self._series_s: dict[str, tuple[float, float]] = {}
        self._changed = asyncio.Event()

    def add_pool(self, device: str, kind: Kind, connect: Callable[[], Link]) -> Supervisor:
        """A statistical worker starts when it is first needed, any other pool now."""
        pool = Supervisor(device, kind, connect, self, self._settings, self._metrics)
        self.pools.append(pool)
        if kind != "statistical":
            pool.start()
        return pool

    async def remove_pool(self, pool: Supervisor) -> None:
        """Its jobs go to the others."""
        self.pools.remove(pool)
        await pool.stop()
        self.on_change(pool)

    def eligible(self, statistical: bool) -> list[Supervisor]:
        """Where a model goes unless it is told otherwise: the GPUs, if any work."""
        kinds = ("statistical",) if statistical else ("cuda", "cpu")
        by_kind = [[pool for pool in self.pools if pool.kind == kind] for kind in kinds]
        working = (pools for pools in by_kind if any(pool.num_failed_starts < MAX_FAILED_STARTS for pool in pools))
        return next(working, [pool for pools in by_kind for pool in pools])

    def placements(self, model_id: str) -> list[tuple[Supervisor, Placement]]:
        return [(pool, each) for pool in self.pools for each in pool.placements.values() if each.model.id == model_id]

    def window(self, model: ServedModel) -> int:
        """How many of one call's series may be under way."""
        return max(_MIN_CALL_WINDOW, 2 * sum(placement.window for _, placement in self.placements(model.id)))

    def series_s(self, model_id: str) -> float:
        """The time between finished series while the model is busy; 0 until that is known."""
        seconds, finished = self._series_s.get(model_id, (0, 0))
        return seconds / finished / max(1, len(self.placements(model_id))) if finished >= 8 else 0.0

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def load(self, model: ServedModel, pools: Sequence[Supervisor]) -> None:
        """Pin the model to the pools. With none named, see that some pool has it."""
        await self.until(lambda: not self.searching and not any(p.leaving for _, p in self.placements(model.id)))
        self._refusals.pop(model.key, None)
        for pool in pools:
            if pool.num_failed_starts >= MAX_FAILED_STARTS or pool not in self.pools:
                raise pool.start_error()
        if pools:
            placements = [pool.load(model, pinned=True) for pool in pools]
        else:
            if error := self._spread(model, busy=False):
                raise error
            placements = [pool.placements[model.key] for pool in self.pools if model.key in pool.placements]
        for placement in placements:
            placement.kept = True
        self.dispatch()
        await self.until(lambda: all(placement.state != "loading" for placement in placements))
        if error := next((placement.error for placement in placements if placement.error), None):
            raise error

    async def unload(self, placements: Sequence[Placement]) -> None:
        for placement in placements:
            placement.leaving = True
        self.dispatch()
        await self.until(lambda: all(placement.state == "gone" for placement in placements))

    def enqueue(self, job: Job) -> None:
        """It moves on with the next `dispatch`."""
        self._waiting.setdefault(job.call, {})[job.id] = job

    def cancel(self, job: Job) -> None:
        self._waiting.get(job.call, {}).pop(job.id, None)
        for pool in self.pools:
            if job.id in pool.jobs:
                pool.cancel(job)

    def dispatch(self) -> None:
        hopeless: list[tuple[Job, AinodeError]] = []
        for call, jobs in list(self._waiting.items()):
            if jobs and not self.searching and (error := self._place(jobs)):
                hopeless += [(job, error) for job in jobs.values()]
                jobs.clear()
            if not jobs:
                del self._waiting[call]
        for pool in self.pools:
            pool.flush()
        for job, error in hopeless:  # Last, since a failure ends calls, which cancel their other jobs.
            self._refusals.pop(job.model.key, None)
            job.fail(error)

    def on_change(self, pool: Supervisor | None = None) -> None:
        self.dispatch()
        self._changed.set()

    def on_step(self, model: ServedModel, step: StepDone) -> None:
        self._metrics.count_step(model.id, step)
        seconds, finished = self._series_s.get(model.id, (0, 0))
        newly = sum(isinstance(result, Output) and result.last for result in step.results)
        self._series_s[model.id] = 0.95 * seconds + step.seconds, 0.95 * finished + newly

    def on_load_failed(self, pool: Supervisor, placement: Placement, error: AinodeError, missing: int) -> None:
        others = (each for each in pool.placements.values() if each.open and not each.kept and not each.num_jobs)
        idle = sorted(others, key=lambda each: each.since)
        if 0 < missing <= sum(each.resident_bytes for each in idle):
            while missing > 0:
                log.info("Unloading %s to make room for %s", idle[0].model.id, placement.model.id)
                idle[0].leaving = True
                missing -= idle.pop(0).resident_bytes
            pool.send_load(placement.model)
            return
        error = type(error)(f"Model [{placement.model.id}] cannot be loaded on {pool.device}. {error.message}", "model")
        log.error("%s", error)
        pool.remove(placement, error)
        self._refusals.setdefault(placement.model.key, {})[pool] = error
        # Those who wait now learn of it. Later callers try afresh, since the cause may have passed.
        asyncio.get_running_loop().call_later(1, self._refusals.pop, placement.model.key, None)

    def _place(self, jobs: dict[int, Job]) -> AinodeError | None:
        """Hand over as many of one call's jobs as pools will take. An error means that none ever will."""
        job = next(iter(jobs.values()))
        model, call, busy = job.model, job.call, False
        while jobs and (pools := [pool for pool in self.pools if pool.has_room(job)]):
            pool = min(pools, key=lambda each: (each.work + job.work) * each.placements[model.key].token_s)
            busy |= bool(pool.jobs)
            pool.submit(jobs.pop(job.id))
            self._waiting[call] = self._waiting.pop(call)  # To the back of the line.
            job = next(iter(jobs.values()), job)
        if not jobs and not busy:
            return None
        error = self._spread(model, busy or len(jobs) > 1 or any(p.open for _, p in self.placements(model.id)))
        return error if jobs else None

    def _spread(self, model: ServedModel, busy: bool) -> AinodeError | None:
        """Load a model that no pool has, and put one that is busy on every pool, unless it was given its devices."""
        held = {pool: each for pool in self.pools if (each := pool.placements.get(model.key))}
        serving = [each for pool, each in held.items() if not each.leaving and (pool.ready or not pool.trouble)]
        if serving and (not busy or (not model.statistical and any(each.pinned for each in serving))):
            return None
        eligible, refusals = self.eligible(model.statistical), self._refusals.get(model.key, {})
        free = [p for p in eligible if p not in held and p not in refusals and p.num_failed_starts < MAX_FAILED_STARTS]
        for pool in sorted(free, key=lambda each: (not each.ready, each.work, len(each.placements)))[
            : None if busy else 1
        ]:
            pool.load(model, pinned=False)
        if held or free:
            return None
        if refusals:
            return next(iter(refusals.values()))
        return eligible[0].start_error() if eligible else Unavailable("No worker is left to run forecasts.")
