"""The request pool's loop: drain the inbox, schedule, step, slice per request, re-queue or finish."""

from __future__ import annotations

import gc
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ainode.engine import messages as m
from ainode.engine.adapters import by_adapter
from ainode.engine.batchers import BATCHERS
from ainode.engine.budget import MAX_STEP_TOKENS, Budget
from ainode.engine.loader import Loader, Resident
from ainode.engine.runner import Outcome, Runner
from ainode.engine.scheduler import Plan, Scheduler
from ainode.errors import AinodeError

if TYPE_CHECKING:
    from ainode.kernels import Kernels

log = logging.getLogger(__name__)

_FIT_NICENESS = 10
_SHORT_STEP_S = 0.25
_MAX_JOB_ROWS = 128
"""A job for a model that takes no blocks is prepared series by series, and no step runs meanwhile."""

Arrival = list[m.ToPool] | Resident | m.LoadFailed | None
"""Messages from the node, the outcome of a load, or None to stop."""


class Inbox(Protocol):
    """As `queue.SimpleQueue`. Any thread may put, and only the pool's loop gets."""

    def put(self, item: Arrival, /) -> None: ...

    def get(self) -> Arrival: ...

    def empty(self) -> bool: ...


def serve(config: m.PoolConfig, inbox: Inbox, send: Callable[[m.FromPool], None]) -> None:
    """Make this process a pool until it is told to stop. Its log goes to the node, so `send` must be thread-safe."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(m.Log(record.levelno, self.format(record)))

    logger = logging.getLogger("ainode")
    logger.handlers, logger.propagate = [Forward()], False
    logger.setLevel(logging.DEBUG)  # The node applies `ain_log_level`.
    try:
        RequestPool(config, inbox, send).run()
    except AinodeError as error:
        log.critical("%s", error)
    except Exception as error:
        log.exception("The pool's loop failed")
        log.critical("%s: %s", type(error).__name__, error)


@dataclass(slots=True)
class _Launched:
    """A step that the device has been given."""

    plan: Plan
    start: float
    waits: list[Callable[[], list[Outcome]]]


class RequestPool:
    """Holds every model of one device. It knows nothing of how its messages travel."""

    def __init__(self, config: m.PoolConfig, inbox: Inbox, send: Callable[[m.FromPool], None]) -> None:
        self._inbox, self._send = inbox, send
        self._overlap = config.on_gpu if config.overlap is None else config.overlap
        self._loader = Loader(config)
        self._batcher = BATCHERS[config.batcher]()
        self._runners: dict[str, Runner] = {}
        """One for each set of weights, under the base model's name."""
        self._served: dict[str, str] = {}
        """For each model that the node has loaded here, its runner's name. An adapter has that of its base."""
        self._budgets: dict[str, Budget] = {}
        self._scheduler = Scheduler(self._budgets)
        self._loads: deque[m.Load] = deque()
        self._running: _Launched | None = None
        self._last_finish = 0.0

    def run(self) -> None:
        gc.freeze()  # What the imports left never dies, so collections need not walk it.
        self._send(self._loader.ready)
        # Fits yield the processor to neural forecasts. On Linux a priority belongs to one thread, so a statistical
        # worker still loads its libraries, and answers the node, at full speed.
        # numpy's warnings are off because a forecast that is not finite is refused, series by series.
        with ThreadPoolExecutor(1, initializer=_start_fitting) as fits, np.errstate(all="ignore"):
            while self._drain():
                if kernels := self._loader.kernels:
                    if self._running and self._loader.is_measuring:
                        self._finish_running()  # Its replies should not wait for the pause that follows.
                    with self._loader.turn_to_step():
                        self._step()
                    self._use_idle_time(kernels)
                else:
                    fits.submit(self._step).result()

    def _use_idle_time(self, kernels: Kernels) -> None:
        """`work` refers to a model, so it must not be a variable of `run`, which would keep an unloaded one alive."""
        is_idle = not (self._scheduler or self._running or self._loads)
        while is_idle and (work := kernels.idle_work()) and self._inbox.empty():
            work()

    def _drain(self) -> bool:
        """Take in all that has arrived, waiting only if there is nothing to step."""
        while not (self._scheduler or self._running) or not self._inbox.empty():
            arrival = self._inbox.get()
            if arrival is None:
                return False
            if isinstance(arrival, list):
                for message in arrival:
                    self._handle(message)
            else:
                self._finish_load(arrival)
            del arrival  # While the pool waits, this must not keep an unloaded model alive.
        return True

    def _handle(self, message: m.ToPool) -> None:
        if isinstance(message, m.Submit) and not message.alone:
            self._admit(message)
            return
        self._finish_running()  # The other messages are rare, and simpler if every request is in the scheduler.
        match message:
            case m.Submit():
                # Preparing a suspect may crash the pool too. Announcing it first tells the node which job to blame.
                self._send(m.StepStarted([m.Part(message.id, 0, len(message.tasks))], 0))
                self._admit(message)
                self._send(m.StepStarted([], 0))
            case m.Cancel(ids):
                for job_id in ids:
                    self._scheduler.cancel(job_id)
                self._send(m.Dropped())
            case m.Load():
                self._loads.append(message)
                if len(self._loads) == 1:
                    self._start_load()
            case m.Unload(key):
                self._unload(key)
                self._loader.memory.release()
                self._send(m.Unloaded(key))

    def _start_load(self) -> None:
        # Each load gets a new thread, which ends with it. A lasting one would keep a second team of OpenMP threads,
        # and OpenMP then puts the stepping team to sleep sooner between products.
        load = self._loads[0]
        held = runner.resident if (runner := self._runners.get(load.base or load.model)) else None
        threading.Thread(target=lambda: self._inbox.put(self._loader.load(*load, held)), daemon=True).start()

    def _unload(self, key: str) -> None:
        """Weights stay for as long as the base model or any of its adapters is loaded."""
        base = self._served.pop(key)
        if base not in self._served.values():
            del self._runners[base], self._budgets[base]
        elif key != base:
            self._runners[base].drop_adapter(key)

    def _finish_load(self, outcome: Resident | m.LoadFailed) -> None:
        if isinstance(outcome, Resident):
            key, base = self._loads[0].model, outcome.key
            if base not in self._runners:
                self._runners[base] = Runner(outcome, self._loader.check_device)
            if outcome.adapter:
                self._runners[base].add_adapter(key, outcome.adapter)
            self._served[key], self._budgets[base] = base, outcome.budget
            adapter_bytes = outcome.adapter.num_bytes if outcome.adapter else 0
            self._send(m.Loaded(key, outcome.num_bytes, outcome.budget.token_s, adapter_bytes))
        else:
            self._loader.check_device()
            self._send(outcome)
        self._loads.popleft()
        if self._loads:
            self._start_load()

    def _admit(self, job: m.Submit) -> None:
        for prepared in self._runners[self._served[job.model]].prepare(job, self._batcher.takes_blocks):
            if isinstance(prepared, m.Failed):
                self._send(prepared)
            else:
                self._scheduler.add(prepared)

    def _step(self) -> None:
        """Launch the next step, and then finish the one before it. Without overlap, finish the new one at once."""
        plan = self._scheduler.schedule(self._running.plan.requests if self._running else ())
        if plan is None:
            self._finish_running()
            return
        overlap = self._overlap and not plan.requests[0].alone
        if not overlap:
            self._finish_running()
        previous, runner, start = self._running, self._runners[plan.model], time.monotonic()
        if previous or not self._may_skip_announcement(plan):
            self._announce([previous.plan, plan] if previous else [plan])
        self._running = _Launched(plan, start, [runner.launch(batch) for batch in self._batcher.batch(plan.requests)])
        if previous:
            self._finish(previous)
            self._announce([plan])
        if not overlap:
            self._finish_running()

    def _may_skip_announcement(self, plan: Plan) -> bool:
        """Whether the step need not be announced, which saves a single call from waking the node in mid-step.

        If a pool dies with no step announced, the node suspects every series that has not begun. That is the right
        guess when the pool holds one new series and nothing else. A long step must be announced, or it looks stuck.
        """
        request, short = plan.requests[0], plan.num_tokens * self._budgets[plan.model].token_s < _SHORT_STEP_S
        lone = len(plan.requests) == request.num_series == 1 and not self._scheduler
        return lone and short and not request.num_steps and not request.alone and self._loader.kernels is not None

    def _announce(self, plans: list[Plan]) -> None:
        expected_s = sum(plan.num_tokens * self._budgets[plan.model].token_s for plan in plans)
        self._send(m.StepStarted([request.part for plan in plans for request in plan.requests], expected_s))

    def _finish_running(self) -> None:
        if launched := self._running:
            self._running = None
            self._finish(launched)

    def _finish(self, launched: _Launched) -> None:
        plan, runner = launched.plan, self._runners[launched.plan.model]
        new, waits_s, calls, num_series = [], [], set(), 0
        for request in plan.requests:
            calls.add(request.call)
            num_series += request.num_series
            if not request.num_steps:
                new.append(request)
                waits_s.append(launched.start - request.arrived)
        results = []
        for wait in launched.waits:
            for request, result in wait():
                if isinstance(result, m.Output) and not result.last:
                    self._scheduler.requeue(request)
                if isinstance(result, m.Failed) or result.values.shape[-1]:
                    results.append(result)
        # With overlap, the device began this step only when it had finished the one before.
        start, self._last_finish = max(launched.start, self._last_finish), time.monotonic()
        seconds = self._last_finish - start
        runner.budget.observe(plan.num_tokens, seconds)
        job_size = num_series * runner.budget.step_tokens // plan.num_tokens if plan.num_tokens else MAX_STEP_TOKENS
        if not (self._batcher.takes_blocks and runner.takes_blocks):
            job_size = min(job_size, _MAX_JOB_ROWS)
        prefix_hits, prefix_misses = cache.take_counts() if (cache := runner.model.prefix_cache) else (0, 0)
        stats = m.StepStats(seconds, num_series, len(calls), plan.num_tokens, waits_s, prefix_hits, prefix_misses)
        results = _join_neighbours(results) if len(results) > 1 else results
        done = m.StepDone(plan.model, results, runner.budget.token_s, job_size, stats)
        for report in by_adapter(done, plan.requests, new) if runner.adapters else (done,):
            self._send(report)


def _start_fitting() -> None:
    os.nice(_FIT_NICENESS)
    np.seterr(all="ignore")


def _join_neighbours(results: Iterable[m.Output | m.Failed]) -> list[m.Output | m.Failed]:
    """Outputs that continue one another become one, so that the node gets blocks from a model that takes none."""
    runs: list[list[m.Output]] = []
    failures: list[m.Output | m.Failed] = []
    for result in results:
        if isinstance(result, m.Failed):
            failures.append(result)
        elif runs and result.follows(runs[-1][-1]):
            runs[-1].append(result)
        else:
            runs.append([result])
    return failures + [
        run[0]._replace(stop=run[-1].stop, values=np.concatenate([each.values for each in run])) if run[1:] else run[0]
        for run in runs
    ]
