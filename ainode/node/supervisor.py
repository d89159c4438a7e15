"""Keeps one pool alive, wherever it runs, and knows what it holds."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol

from ainode.config import Settings
from ainode.engine import messages as m
from ainode.errors import AinodeError, ForecastFailed, Unavailable
from ainode.node.job import Job, ServedModel
from ainode.node.link import Link
from ainode.node.metrics import Metrics
from ainode.node.placement import MIN_WINDOW, Placement

log = logging.getLogger(__name__)

Kind = Literal["cpu", "cuda", "statistical"]
MAX_FAILED_STARTS = 3
_MAX_LOAD_CRASHES = 3
_MIN_START_TIMEOUT_S = 120
_STABLE_S = 10
_MAX_BACKOFF_S = 10
_FIT_GRACE_S = 0.5


class Owner(Protocol):
    def enqueue(self, job: Job) -> None: ...

    def on_change(self, pool: Supervisor) -> None: ...

    def on_step(self, model: ServedModel, step: m.StepDone) -> None: ...

    def on_load_failed(self, pool: Supervisor, placement: Placement, error: AinodeError, missing: int) -> None: ...


class Supervisor:
    def __init__(
        self, device: str, kind: Kind, connect: Callable[[], Link], owner: Owner, settings: Settings, metrics: Metrics
    ) -> None:
        self.device, self.kind = device, kind
        self.placements: dict[str, Placement] = {}
        self.jobs: dict[int, Job] = {}
        self.work = 0
        self.link: Link | None = None
        self.ready: m.Ready | None = None
        self.trouble = ""
        """How its last life ended."""
        self.num_failed_starts = 0
        self._connect, self._owner, self._settings, self._metrics = connect, owner, settings, metrics
        self._per_call: Counter[int] = Counter()
        self._task: asyncio.Task[None] | None = None
        self._busy = asyncio.Event()
        self._reset()

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        """Its jobs go back to the owner."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        for placement in list(self.placements.values()):
            self.remove(placement, Unavailable(f"Device {self.device} has gone."))

    def has_room(self, job: Job) -> bool:
        placement = self.placements.get(job.model.key)
        if placement is None or not placement.open:
            return False
        if self.kind == "statistical":  # Nothing must queue behind a slow fit while another worker could take it.
            return not self.jobs and not self._num_unanswered
        return self._per_call[job.call] < placement.window

    def submit(self, job: Job) -> None:
        """It is sent by the next `flush`, which must come before it can be cancelled."""
        self._track(job, 1)
        self._outbox.append(m.Submit(job.id, job.model.key, job.task, job.client, job.call, job.num_crashes > 0))

    def cancel(self, job: Job) -> None:
        self._track(job, -1)
        self._cancelled.append(job.id)
        if len(self._cancelled) == 1:
            asyncio.get_running_loop().call_soon(self._owner.on_change, self)

    def load(self, model: ServedModel, pinned: bool) -> Placement:
        self.start()
        if model.key not in self.placements:
            self.placements[model.key] = Placement(model, pinned)
            self.send_load(model)
        self.placements[model.key].pinned |= pinned
        return self.placements[model.key]

    def send_load(self, model: ServedModel) -> None:
        if self.ready:
            self._outbox.append(m.Load(model.key, model.checkpoint))

    def flush(self) -> None:
        for placement in self.placements.values():
            if placement.leaving and placement.state == "loaded" and not placement.num_jobs:
                placement.state = "unloading"
                self._outbox.insert(0, m.Unload(placement.model.key))  # A load in the outbox may need the room.
        if self._cancelled:
            self._outbox.insert(0, m.Cancel(tuple(self._cancelled)))
            self._cancelled = []
            self._num_unanswered += 1
        if self._outbox and self.link:
            messages, self._outbox = self._outbox, []
            self.link.send(messages)
            if not self._owes_answer:
                self._owes_answer, self._heard = True, time.monotonic()
            self._busy.set()

    def _reset(self) -> None:
        self.link = self.ready = None
        self._outbox: list[m.ToPool] = []
        self._cancelled: list[int] = []
        self._step: m.StepStarted | None = None
        self._num_unanswered = 0
        self._owes_answer = True
        self._heard = time.monotonic()
        self._last_words = ""

    def _track(self, job: Job, sign: int) -> None:
        if sign > 0:
            self.jobs[job.id] = job
        else:
            del self.jobs[job.id]
        self.work += sign * job.work
        self._per_call[job.call] += sign
        if not self._per_call[job.call]:
            del self._per_call[job.call]
        placement = self.placements[job.model.key]
        placement.num_jobs += sign
        placement.since = time.monotonic()

    def remove(self, placement: Placement, error: AinodeError | None = None) -> None:
        placement.state, placement.error = "gone", error
        del self.placements[placement.model.key]

    def _receive(self, link: Link, message: m.FromPool) -> None:
        if link is not self.link:  # The last words of a pool that has been given up.
            return
        if isinstance(message, m.Log):
            log.log(message.level, "%s: %s", self, message.text)
            self._last_words = message.text if message.level >= logging.CRITICAL else self._last_words
            return
        self._heard = time.monotonic()
        match message:
            case m.StepStarted():
                self._step = message
                return
            case m.StepDone():
                self._step = None
                self._take_step(message)
            case m.Failed():
                self._take(message)
            case m.Dropped():
                self._num_unanswered -= 1
            case m.Ready():
                log.info("%s is ready: %s", self, message.kernels)
                self.ready, self.num_failed_starts = message, 0
                for placement in self.placements.values():
                    placement.since = self._heard
                    self.send_load(placement.model)
            case m.Loaded(key, resident_bytes, token_s):
                placement = self.placements[key]
                placement.state, placement.num_crashes = "loaded", 0
                placement.resident_bytes, placement.token_s = resident_bytes, token_s
                log.info("%s has loaded %s", self, placement.model.id)
            case m.LoadFailed(key, error, missing_bytes):
                self._owner.on_load_failed(self, self.placements[key], error, missing_bytes)
            case m.Unloaded(key):
                self.remove(self.placements[key])
        unloading = any(each.state == "unloading" for each in self.placements.values())
        self._owes_answer = bool(self.jobs or self._num_unanswered or self._step or unloading)
        self._owner.on_change(self)

    def _take_step(self, step: m.StepDone) -> None:
        placement = self.placements[step.model]
        placement.token_s, placement.window = step.token_s, max(MIN_WINDOW, 3 * step.num_rows)
        self._owner.on_step(placement.model, step)
        for result in step.results:
            self._take(result)

    def _take(self, result: m.Output | m.Failed) -> None:
        job = self.jobs.get(result.id)
        if job is None:  # It was cancelled while this was on its way.
            return
        if isinstance(result, m.Failed):
            self._track(job, -1)
            job.fail(result.error)
            return
        if result.last:
            self._track(job, -1)
        job.receive(result.start, result.values)

    async def _supervise(self) -> None:
        delay_s = 0.0
        while True:
            started = time.monotonic()
            self._reset()
            self.link = self._connect()
            life = asyncio.create_task(self.link.run(partial(self._receive, self.link)))
            watch = asyncio.create_task(self._watch())
            try:
                (first, *_), _ = await asyncio.wait([life, watch], return_when=asyncio.FIRST_COMPLETED)
                reason = self._last_words or (repr(first.exception()) if first.exception() else first.result())
            except asyncio.CancelledError:
                self._step = None
                self._bury("it was stopped")
                raise
            else:
                log.warning("%s will be replaced: %s", self, reason)
                self._metrics.restarts.labels(self.device).inc()
                self._bury(reason)
            finally:
                life.cancel()
                watch.cancel()
                await asyncio.wait([life, watch])
            stable = time.monotonic() - started > _STABLE_S
            delay_s = 0.0 if stable else min(2 * delay_s + 0.1, _MAX_BACKOFF_S)
            await asyncio.sleep(delay_s)

    async def _watch(self) -> str:
        """Returns once the pool is stuck. While it is idle, nothing here runs."""
        settings = self._settings
        while True:
            await asyncio.sleep(min(0.25, settings.step_timeout_s / 4))
            loading = [each for each in self.placements.values() if each.state == "loading"]
            now, patience_s = time.monotonic(), self._patience_s()
            if self._owes_answer and now - self._heard > patience_s:
                return f"it gave no answer for {patience_s:.3g} s"
            if self.ready and loading and now - loading[0].since > settings.load_timeout_s:
                loading[0].num_crashes = _MAX_LOAD_CRASHES
                return f"a load took more than {settings.load_timeout_s:g} s"
            if self._owes_answer:
                continue
            if loading:  # A load may be long, but the pool's loop must go on answering beside it.
                self._outbox.append(m.Cancel(()))
                self._num_unanswered += 1
                self.flush()
            else:
                self._busy.clear()
                await self._busy.wait()

    def _patience_s(self) -> float:
        if not self.ready:
            return max(_MIN_START_TIMEOUT_S, self._settings.step_timeout_s)
        if self._step and self.kind == "statistical":
            # A fit cannot be interrupted. It may run while somebody waits for it, and is killed when nobody does.
            return float("inf") if self.jobs else _FIT_GRACE_S
        return self._settings.step_timeout_s + (10 * self._step.expected_s if self._step else 0)

    def _bury(self, reason: str) -> None:
        """Hand back the dead pool's jobs, and mark its models to be loaded again."""
        suspects, was_ready = set(self._step.ids if self._step else ()), self.ready is not None
        loading = next((each for each in self.placements.values() if each.state == "loading"), None)
        self.trouble = reason
        self.num_failed_starts += not was_ready
        self._reset()
        guilty = []
        for job in list(self.jobs.values()):
            self._track(job, -1)
            job.num_crashes += job.id in suspects
            if job.num_crashes >= 2:
                guilty.append(job)
            else:
                self._owner.enqueue(job)
        for placement in list(self.placements.values()):
            placement.state = "loading"
            placement.num_crashes += was_ready and placement is loading and not suspects
            if placement.leaving:
                self.remove(placement)
            elif placement.num_crashes >= _MAX_LOAD_CRASHES:
                self._owner.on_load_failed(
                    self, placement, Unavailable(f"Loading it brings the pool down: {reason}."), 0
                )
            elif self.num_failed_starts >= MAX_FAILED_STARTS:
                self.remove(placement, self.start_error())
        for job in guilty:
            job.fail(ForecastFailed(f"This series brought its pool down twice: {reason}."))
        self._owner.on_change(self)

    def start_error(self) -> Unavailable:
        return Unavailable(f"{self} cannot start: {self.trouble}")

    def __str__(self) -> str:
        return "A statistical worker" if self.kind == "statistical" else f"The pool on device {self.device}"
