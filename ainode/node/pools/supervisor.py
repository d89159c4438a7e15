"""Keeps one pool alive, wherever it runs, and knows what it holds."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import Literal, Protocol

from ainode.config import Settings
from ainode.engine import messages as m
from ainode.errors import AinodeError, ForecastFailed, Unavailable
from ainode.node.metrics import Metrics
from ainode.node.pools.handle import PoolHandle
from ainode.node.pools.link import Link
from ainode.node.pools.placement import Placement, evict_idle
from ainode.node.requests.job import Job, ServedModel

log = logging.getLogger(__name__)

Kind = Literal["cpu", "cuda", "statistical"]
MAX_FAILED_STARTS = 3
SLOW_FIT_S = 1.0
"""A statistical fit counts as slow after this long.

If all workers run slow fits and another client or model has waited as long, one of the fits may be postponed.
"""
_MAX_LOAD_CRASHES = 3
_MIN_START_TIMEOUT_S = 120
_STABLE_S = 10
_MAX_BACKOFF_S = 10
_FIT_GRACE_S = 0.5
_ABANDONED_FIT = "its fit was cancelled, or had to make way for another"


class Owner(Protocol):
    def enqueue(self, job: Job, first: bool = False) -> None: ...

    def on_change(self, pool: Supervisor) -> None: ...

    def on_slow_fit(self) -> None: ...

    def on_step(self, model: ServedModel, step: m.StepDone) -> None: ...


class Supervisor:
    """Keeps one pool alive. Messages for the pool are collected, and sent with the next `flush`."""

    def __init__(
        self, device: str, kind: Kind, connect: Callable[[], Link], owner: Owner, settings: Settings, metrics: Metrics
    ) -> None:
        self.device, self.kind = device, kind
        self.placements: dict[str, Placement] = {}
        self.failed_loads: dict[str, Placement] = {}
        """By model id, the latest load if it failed."""
        self.jobs: dict[int, Job] = {}
        self.work = 0
        self.trouble = ""
        """Why its last process ended."""
        self.num_failed_starts = 0
        self._connect, self._owner, self._settings, self._metrics = connect, owner, settings, metrics
        self._task: asyncio.Task[None] | None = None
        self._handle = PoolHandle(str(self), self._receive)

    @property
    def link(self) -> Link | None:
        return self._handle.link

    @property
    def ready(self) -> m.Ready | None:
        return self._handle.ready

    @property
    def fitting_s(self) -> float:
        """For how long a statistical worker has been at a fit that somebody waits for."""
        return self._handle.silent_s if self.jobs and self._handle.step else 0.0

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        """Its jobs go back to the owner at once, and this returns when the pool is gone."""
        self.trouble = "it was stopped"
        for job in self._replace_handle():
            for retry in reversed(job.retries(running=())):
                self._owner.enqueue(retry, first=True)
        for placement in list(self.placements.values()):
            self._remove(placement, Unavailable(f"Device {self.device} has gone."))
        self._owner.on_change(self)
        if self._task:
            if not self._task.cancelling():  # A second cancellation would cut its clean-up short.
                self._task.cancel()
            await asyncio.wait([self._task])

    def accepts(self, job: Job) -> bool:
        placement = self.placements.get(job.model.key)
        if placement is None or not placement.open:
            return False
        # A job that is `alone` is suspected of a crash. It waits for loads, or it would be blamed if one crashed.
        if job.alone and self._loading():
            return False
        if self.kind == "statistical":  # Nothing must queue behind a slow fit while another worker could take it.
            return not self.jobs and not self._handle.num_unanswered
        return True

    def submit(self, job: Job, flush: bool = False) -> None:
        self._handle.post(m.Submit(job.id, job.model.key, job.tasks, job.client, job.call, job.alone))
        if flush:
            self._handle.flush()
        self.jobs[job.id] = job
        self._count(job, 1)

    def cancel(self, job: Job) -> None:
        self._release(job)
        if self._handle.cancel(job.id):
            asyncio.get_running_loop().call_soon(self._owner.on_change, self)

    def postpone_fit(self) -> None:
        """Give the running fit back, to start over later. With nobody waiting for it, the worker is then replaced."""
        for job in list(self.jobs.values()):
            self.cancel(job)
            for retry in job.retries(running=()):
                self._owner.enqueue(retry, first=True)

    def load(self, model: ServedModel, pinned: bool) -> Placement:
        self.start()
        if model.key not in self.placements:
            self.placements[model.key] = Placement(model, pinned)
            self.failed_loads.pop(model.id, None)
            self._post_load(self.placements[model.key])
        placement = self.placements[model.key]
        if placement.state == "dormant" and not placement.leaving:
            placement.state = "loading"
            self._load_again(placement)
        placement.pinned |= pinned
        return placement

    def flush(self) -> None:
        if self.placements:
            self._post_unloads()
        self._handle.flush()

    def start_error(self) -> Unavailable:
        return Unavailable(f"{self} cannot start: {self.trouble}")

    def __str__(self) -> str:
        return "A statistical worker" if self.kind == "statistical" else f"The pool on device {self.device}"

    def _count(self, job: Job, sign: int) -> None:
        self.work += sign * job.work
        placement = self.placements[job.model.key]
        placement.num_jobs += sign
        placement.since = time.monotonic()

    def _release(self, job: Job) -> None:
        del self.jobs[job.id]
        self._count(job, -1)

    def _loading(self) -> Placement | None:
        """A pool loads one model at a time, in order."""
        placements = self.placements.values()
        return next((each for each in placements if each.state == "loading" and each.successor != "waiting"), None)

    def _has_predecessor(self, placement: Placement) -> bool:
        others = self.placements.values() if not placement.superseded else ()
        return any(each.superseded and each.model.id == placement.model.id for each in others)

    def _load_again(self, placement: Placement) -> None:
        # Placements are kept in the order in which the pool loads them, so this one moves to the end.
        self.placements[placement.model.key] = self.placements.pop(placement.model.key)
        self._post_load(placement)

    def _post_load(self, placement: Placement) -> None:
        if self.ready and placement.state == "loading":
            placement.since = time.monotonic()
            placement.successor = "loading" if self._has_predecessor(placement) else "no"
            self._handle.post(m.Load(placement.model.key, placement.model.checkpoint, placement.model.base_key))

    def _post_unloads(self) -> None:
        for placement in [each for each in self.placements.values() if each.leaving and not each.num_jobs]:
            if not self.ready or placement.state == "dormant" or placement.successor == "waiting":
                self._remove(placement)
            elif placement.state == "loaded":
                placement.state = "unloading"
                self._handle.post(m.Unload(placement.model.key))

    def _remove(self, placement: Placement, error: AinodeError | None = None) -> None:
        placement.state, placement.error, placement.since = "gone", error, time.monotonic()
        del self.placements[placement.model.key]

    def _refuse(self, placement: Placement, cause: AinodeError) -> None:
        error = type(cause)(f"Model [{placement.model.id}] cannot be loaded on {self.device}. {cause.message}", "model")
        log.error("%s", error)
        self._remove(placement, error)
        self.failed_loads[placement.model.id] = placement

    def _receive(self, message: m.FromPool) -> None:
        match message:
            case m.StepDone():
                placement = self.placements[message.model]
                placement.token_s, placement.job_size = message.token_s, message.job_size or 1
                for result in message.results:
                    self._take(result)
                self._owner.on_step(placement.model, message)
                return
            case m.Failed():
                self._take(message)
            case m.Ready():
                log.info("%s is ready: %s", self, message.kernels)
                self.num_failed_starts = 0
                for placement in self.placements.values():
                    self._post_load(placement)
            case m.Loaded(key, resident_bytes, token_s, adapter_bytes):
                placement = self.placements[key]
                placement.state, placement.num_crashes = "loaded", 0
                placement.resident_bytes, placement.token_s = resident_bytes, token_s
                placement.adapter_bytes = adapter_bytes
                log.info("%s has loaded %s", self, placement.model.id)
            case m.LoadFailed(key, error, missing_bytes):
                placement = self.placements[key]
                if not placement.leaving and evict_idle(self.placements.values(), missing_bytes):
                    self._post_unloads()
                    self._load_again(placement)
                elif missing_bytes and self._has_predecessor(placement):
                    placement.successor = "waiting"
                elif missing_bytes and placement.successor == "loading":
                    # The version that it replaces has since freed its memory.
                    self._load_again(placement)
                else:
                    self._refuse(placement, error)
            case m.Unloaded(key):
                self._remove(self.placements[key])
                for placement in [each for each in self.placements.values() if each.successor == "waiting"]:
                    self._load_again(placement)
        self._owner.on_change(self)

    def _take(self, result: m.Output | m.Failed) -> None:
        job = self.jobs.get(result.id)
        if job is None:  # The job was cancelled while this result was on its way.
            return
        if isinstance(result, m.Failed) or result.last:
            job.num_open -= result.stop - result.first
            if not job.num_open:
                self._release(job)
        job.receive(result)

    async def _supervise(self) -> None:
        delay_s = 0.0
        while True:
            started, handle = time.monotonic(), self._handle
            endings = [asyncio.create_task(handle.run(self._connect)), asyncio.create_task(self._watch(handle))]
            try:
                (first, *_), _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                self._recover(first.result())
            finally:
                for task in endings:
                    task.cancel()
                await asyncio.wait(endings)
            blameless = time.monotonic() - started > _STABLE_S or self.trouble == _ABANDONED_FIT
            delay_s = 0.0 if blameless else min(2 * delay_s + 0.1, _MAX_BACKOFF_S)
            await asyncio.sleep(delay_s)

    async def _watch(self, handle: PoolHandle) -> str:
        """Returns once the pool is stuck. While it is idle, nothing here runs."""
        tick_s, load_timeout_s = min(0.25, self._settings.step_timeout_s / 4), self._settings.load_timeout_s
        while True:
            await asyncio.sleep(tick_s)
            loading, fitting = self._loading(), handle.step and self.kind == "statistical"
            if fitting and loading:
                loading.since = time.monotonic()  # A worker takes up a load only between fits.
            if fitting and self.fitting_s >= SLOW_FIT_S:
                self._owner.on_slow_fit()
            if handle.ready and loading and time.monotonic() - loading.since > load_timeout_s:
                loading.num_crashes = _MAX_LOAD_CRASHES
                return f"a load took more than {load_timeout_s:g} s"
            unloading = any(each.state == "unloading" for each in self.placements.values())
            if not handle.ready or self.jobs or handle.step or handle.num_unanswered or unloading:
                # Counted in ticks, not by the clock: the pool is not to blame for a pause of the node itself.
                handle.silent_s += tick_s
                if handle.silent_s > (patience_s := self._patience_s(handle)):
                    return _ABANDONED_FIT if fitting else f"it gave no answer for {patience_s:.3g} s"
            elif loading:  # A load may be long, but the pool's loop must go on answering beside it.
                handle.post(m.Cancel(()))
                handle.flush()
            else:
                handle.was_sent_work.clear()
                await handle.was_sent_work.wait()

    def _patience_s(self, handle: PoolHandle) -> float:
        if not handle.ready:
            return max(_MIN_START_TIMEOUT_S, self._settings.step_timeout_s)
        if handle.step and self.kind == "statistical":
            # A fit cannot be interrupted. It may run while somebody waits for it, and is killed when nobody does.
            return math.inf if self.jobs else _FIT_GRACE_S
        return self._settings.step_timeout_s + (10 * handle.step.expected_s if handle.step else 0)

    def _replace_handle(self) -> list[Job]:
        """Stop listening to the present process. Gives the jobs that it held, newest first."""
        self._handle.discarded, self._handle = True, PoolHandle(str(self), self._receive)
        jobs = list(reversed(self.jobs.values()))
        for job in jobs:
            self._release(job)
        return jobs

    def _recover(self, reason: str) -> None:
        """Hand back the dead pool's jobs, and mark its models to be loaded again."""
        if reason == _ABANDONED_FIT:
            log.info("%s will be replaced: %s", self, reason)
            self._metrics.stopped_fits.inc()
        else:
            log.warning("%s will be replaced: %s", self, reason)
            self._metrics.restarts.labels(self.device).inc()
        handle, self.trouble = self._handle, reason
        if not handle.ready:
            self.num_failed_starts += 1
        elif reason != _ABANDONED_FIT and (loading := self._loading()):
            loading.num_crashes += 1
        guilty = []
        for job in self._replace_handle():
            for retry in reversed(job.retries(handle.step.parts if handle.step else None)):
                if retry.num_crashes < 2:
                    self._owner.enqueue(retry, first=True)
                else:
                    guilty.append(retry)
        for placement in list(self.placements.values()):
            # The statistical libraries take seconds each to import, and the next fit must not wait for all of them.
            lazy = self.kind == "statistical" and placement.state != "loading"
            placement.state = "dormant" if lazy else "loading"
            if placement.num_crashes >= _MAX_LOAD_CRASHES:
                self._refuse(placement, Unavailable(f"Loading it brings the pool down: {reason}."))
            elif self.num_failed_starts >= MAX_FAILED_STARTS:
                self._remove(placement, self.start_error())
        for job in guilty:
            job.fail(ForecastFailed(f"This series brought its pool down twice: {reason}."))
        self._owner.on_change(self)
