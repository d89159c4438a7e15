"""Puts models on pools, and jobs on the pool that will be done with them first."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from ainode.config import Settings
from ainode.engine.messages import Output, StepDone
from ainode.engine.turns import FairQueue
from ainode.errors import AinodeError, Unavailable
from ainode.node.metrics import Metrics
from ainode.node.pools.fairness import WorkerShares
from ainode.node.pools.link import Link
from ainode.node.pools.placement import FIRST_JOB_SIZE, Placement
from ainode.node.pools.supervisor import MAX_FAILED_STARTS, Kind, Supervisor
from ainode.node.requests.job import Job, ServedModel

JOBS_PER_POOL = 3
"""Of one call: one job that runs, one that the pool prepares, and one on its way, so that the pool never waits."""
_SHARES_PER_POOL = 12
"""A call on several pools is cut into at least this many jobs for each, so that a slow pool ends up with fewer."""
_SPREAD_RETRY_S = 60
"""For this long after a load has failed on a pool, a model that serves elsewhere is not spread to it."""


def _cost(job: Job, pool: Supervisor) -> tuple[bool, float]:
    """A pool that has its share of the job's call comes last. Of the others, the first to be done wins."""
    has_its_share = sum(each.call == job.call for each in pool.jobs.values()) >= JOBS_PER_POOL
    return has_its_share, (pool.work + job.work) * pool.placements[job.model.key].token_s


def _cost_of_loading(model: ServedModel, pool: Supervisor) -> tuple[int, ...]:
    """A pool that has the weights already, for an adapter's base or for another of its adapters, is preferred."""
    lacks_weights = all(each.model.base_key != model.base_key for each in pool.placements.values())
    return model.statistical and bool(pool.jobs), not pool.ready, lacks_weights, pool.work, len(pool.placements)


class Router:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.pools: list[Supervisor] = []
        self.searching = True
        """Until the devices are known, jobs wait rather than settle for the first pool or fail for want of one."""
        self.no_pools_reason = "No worker is left to run forecasts."
        self._settings, self._metrics = settings, metrics
        self._waiting: FairQueue[Job] = FairQueue()
        """The jobs that no pool can take yet: their model is loading, or every statistical worker is busy."""
        self._pace: dict[str, tuple[float, float]] = {}
        """By model id, the seconds of recent steps and the series that they finished."""
        self._changed = asyncio.Event()

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop is kept, because `get_running_loop` makes a system call each time."""
        return asyncio.get_running_loop()

    def add_pool(self, device: str, kind: Kind, connect: Callable[[], Link]) -> Supervisor:
        """A statistical worker starts when it is first needed, any other pool now."""
        pool = Supervisor(device, kind, connect, self, self._settings, self._metrics)
        self.pools.append(pool)
        if kind != "statistical":
            pool.start()
        return pool

    async def remove_pool(self, pool: Supervisor) -> None:
        """Its jobs go to the others. Safe to repeat."""
        self.pools = [each for each in self.pools if each is not pool]
        await pool.stop()

    def eligible(self, statistical: bool) -> list[Supervisor]:
        """Where a model goes unless it is told otherwise: the GPUs, if any work."""
        kinds = ("statistical",) if statistical else ("cuda", "cpu")
        by_kind = [[pool for pool in self.pools if pool.kind == kind] for kind in kinds]
        working = (pools for pools in by_kind if any(pool.num_failed_starts < MAX_FAILED_STARTS for pool in pools))
        return next(working, [pool for pools in by_kind for pool in pools])

    def placements(self, model_id: str) -> list[tuple[Supervisor, Placement]]:
        return [(pool, each) for pool in self.pools for each in pool.placements.values() if each.model.id == model_id]

    def window(self, model: ServedModel, num_series: int) -> tuple[int, int]:
        """For a call of that many series: how many jobs it may have under way, and how many series go into each.

        This is the only bound on work in flight. A job is about one step's work, so whatever the call's size, it
        holds a few steps' worth of memory, and other calls find the pools' queues short.
        """
        if num_series == 1:
            return 1, 1
        sizes = [each.job_size for pool in self._pools_for(model) if (each := pool.placements.get(model.key))]
        num_pools = max(1, len(sizes))
        even_share = num_series if num_pools == 1 else -(-num_series // (num_pools * _SHARES_PER_POOL))
        size = 1 if model.statistical else min(min(sizes, default=FIRST_JOB_SIZE), even_share)
        return JOBS_PER_POOL * num_pools, size

    def series_s(self, model_id: str) -> float:
        """The time between finished series while the model is busy; 0 until that is known."""
        seconds, finished = self._pace.get(model_id, (0, 0))
        return seconds / finished / max(1, len(self.placements(model_id))) if finished >= 8 else 0.0

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def load(self, model: ServedModel, pools: Sequence[Supervisor]) -> None:
        """Pin the model to the pools. With none named, see that some pool has it."""
        await self.until(lambda: not any(placement.leaving for _, placement in self.placements(model.id)))
        for pool in pools:
            if pool.num_failed_starts >= MAX_FAILED_STARTS or pool not in self.pools:
                raise pool.start_error()
        if pools:
            placements = [pool.load(model, pinned=True) for pool in pools]
        elif error := self._spread(model, time.monotonic(), busy=False):
            raise error
        else:
            placements = [pool.placements[model.key] for pool in self.pools if model.key in pool.placements]
        for placement in placements:
            placement.kept = True
        self.dispatch()
        await self.until(lambda: all(placement.state != "loading" for placement in placements))
        if error := next((placement.error for placement in placements if placement.error), None):
            raise type(error)(error.message, error.field)

    async def unload(self, placements: Sequence[Placement]) -> None:
        """The jobs that they hold get `unload_timeout_s` to finish, since one job can be a fit of any length."""
        for placement in placements:
            placement.leaving = True
        self.on_change()
        timer = self.loop.call_later(self._settings.unload_timeout_s, self._fail_jobs, placements)
        try:
            await self.until(lambda: all(placement.state == "gone" for placement in placements))
        finally:
            timer.cancel()

    def cut_short_error(self, model_id: str) -> Unavailable:
        limit = f"{self._settings.unload_timeout_s:g} s (ain_unload_timeout_s)"
        return Unavailable(f"Model [{model_id}] was unloaded, and this request did not finish within {limit}.")

    def submit(self, job: Job) -> None:
        """A new job with nobody to take turns with leaves at once, so that its pool works while the node goes on."""
        if not (self._waiting or self.searching) and (pool := self._best_pool(job)) and not pool.jobs:
            pool.submit(job, flush=True)
        else:
            self.enqueue(job)

    def enqueue(self, job: Job, first: bool = False) -> None:
        """It moves on with the next `dispatch`."""
        self._waiting.push(job, first)

    def cancel(self, job: Job) -> None:
        self._waiting.discard(job)
        for pool in self.pools:
            if job.id in pool.jobs:
                pool.cancel(job)

    def dispatch(self) -> None:
        """Hand waiting jobs, in turn, to the pools that accept them, and load the models that the rest need."""
        hopeless: list[tuple[Job, AinodeError]] = []
        provided: set[ServedModel] = set()
        shares = None
        for job in () if self.searching or not self._waiting else self._waiting.turns():
            model = job.model
            if model.statistical and self._waiting.num_calls > 1:
                shares = shares or WorkerShares(self.pools, self._waiting.turns())
                if any(pool.kind == "statistical" and not pool.jobs for pool in self.pools) and shares.must_wait(job):
                    continue
            if pool := self._best_pool(job):
                if pool.jobs and model not in provided:
                    self._spread(model, job.since, busy=True)
                    provided.add(model)
                self._waiting.take(job)
                pool.submit(job)
            elif model not in provided:
                busy = any(each.open or pool.jobs for pool, each in self.placements(model.id))
                if error := self._spread(model, job.since, busy):
                    self._waiting.take(job)
                    hopeless.append((job, error))
                else:
                    provided.add(model)
        for pool in self.pools:
            pool.flush()
        for job, error in hopeless:  # Last, since a failure ends calls, which cancel their other jobs.
            job.fail(error)

    def on_change(self, pool: Supervisor | None = None) -> None:
        self.dispatch()
        self._changed.set()

    def on_slow_fit(self) -> None:
        if self._waiting and (worker := WorkerShares(self.pools, self._waiting.turns()).worker_to_free()):
            worker.postpone_fit()
            self.dispatch()

    def on_step(self, model: ServedModel, step: StepDone) -> None:
        """The callers hear of their results first. Counting, and sending more work, follow on the loop's next turn."""
        self._metrics.postpone(self._count_step, model, step)
        self.loop.call_soon(self.on_change)

    def _fail_jobs(self, placements: Sequence[Placement]) -> None:
        for pool in self.pools:
            for job in list(pool.jobs.values()):
                # A failure ends calls, which cancel their other jobs.
                if job.id in pool.jobs and pool.placements[job.model.key] in placements:
                    pool.cancel(job)
                    job.fail(self.cut_short_error(job.model.id))

    def _count_step(self, model: ServedModel, step: StepDone) -> None:
        self._metrics.count_step(model.id, step.stats)
        seconds, finished = self._pace.get(model.id, (0, 0))
        newly = sum(each.stop - each.first for each in step.results if isinstance(each, Output) and each.last)
        self._pace[model.id] = 0.95 * seconds + step.stats.seconds, 0.95 * finished + newly

    def _best_pool(self, job: Job) -> Supervisor | None:
        """None if no pool accepts it now."""
        key = job.model.key
        holders = [pool for pool in self.pools if key in pool.placements]
        if len(holders) == 1:
            return holders[0] if holders[0].accepts(job) else None
        willing = [pool for pool in self._pools_for(job.model) if pool.accepts(job)]
        return min(willing, key=partial(_cost, job), default=None)

    def _pools_for(self, model: ServedModel) -> list[Supervisor]:
        """A model that was given its devices runs only there, while any of them serves it."""
        pinned = [p for p in self.pools if (each := p.placements.get(model.key)) and each.pinned and each.open]
        return pinned if pinned and not model.statistical else self.pools

    def _spread(self, model: ServedModel, asked: float, busy: bool) -> AinodeError | None:
        """Load a model that no pool has, and put one that is busy on every pool, unless it was given its devices.

        An error means that no pool will serve those who asked at that time. Whoever asks after a load has failed
        has it tried again, since the cause may have passed.
        """
        held = {pool: each for pool in self.pools if (each := pool.placements.get(model.key))}
        for pool, each in held.items():
            if each.state == "dormant":
                pool.load(model, pinned=False)
        serving = [each for pool, each in held.items() if not each.leaving and (pool.ready or not pool.trouble)]
        if serving and (not busy or (not model.statistical and any(each.pinned for each in serving))):
            return None
        eligible, cutoff = self.eligible(model.statistical), time.monotonic() - _SPREAD_RETRY_S if serving else asked
        failed = ((pool, pool.failed_loads.get(model.id)) for pool in eligible)
        refusals = {p: each.error for p, each in failed if each and each.model.key == model.key and each.since > cutoff}
        free = [p for p in eligible if p not in held and p not in refusals and p.num_failed_starts < MAX_FAILED_STARTS]
        free.sort(key=partial(_cost_of_loading, model))
        for pool in free if busy else free[:1]:
            pool.load(model, pinned=False)
        if held or free:
            return None
        if refusals:
            return next(iter(refusals.values()))
        return eligible[0].start_error() if eligible else Unavailable(self.no_pools_reason)
