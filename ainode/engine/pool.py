"""The request pool's loop: drain the inbox, schedule, step, slice per request, re-queue or finish."""

from __future__ import annotations

import gc
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from ainode.engine import messages as m
from ainode.engine.batchers import BATCHERS, Batch
from ainode.engine.budget import Budget
from ainode.engine.loader import Loader, Resident, is_out_of_memory
from ainode.engine.request import InferenceRequest
from ainode.engine.scheduler import Scheduler
from ainode.errors import AinodeError, ForecastFailed, OutOfMemory
from ainode.series import Floats

log = logging.getLogger(__name__)

_FIT_NICENESS = 10

Inbox = SimpleQueue[list[m.ToPool] | Resident | m.LoadFailed | None]
"""Messages from the node, the outcomes of loads, and None to stop."""


def serve(config: m.PoolConfig, inbox: Inbox, send: Callable[[m.FromPool], None]) -> None:
    """Make this process a pool until it is told to stop. Its log goes to the node, so `send` must be thread-safe."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(m.Log(record.levelno, self.format(record)))

    logger = logging.getLogger("ainode")
    logger.handlers, logger.propagate = [Forward()], False
    logger.setLevel(logging.INFO)
    try:
        RequestPool(config, inbox, send).run()
    except AinodeError as error:
        log.critical("%s", error)
    except Exception as error:
        log.exception("The pool's loop failed")
        log.critical("%s: %s", type(error).__name__, error)


class RequestPool:
    """Holds every model of one device. It knows nothing of how its messages travel."""

    def __init__(self, config: m.PoolConfig, inbox: Inbox, send: Callable[[m.FromPool], None]) -> None:
        self._inbox, self._send = inbox, send
        self._loader = Loader(config)
        self._batcher = BATCHERS[config.batcher]()
        self._residents: dict[str, Resident] = {}
        self._budgets: dict[str, Budget] = {}
        self._scheduler = Scheduler(self._budgets)
        self._loads: deque[m.Load] = deque()

    def run(self) -> None:
        gc.freeze()  # What the imports left never dies, so collections need not walk it.
        self._send(self._loader.ready)
        # Fits yield the processor to neural forecasts. On Linux a priority belongs to one thread, so a statistical
        # worker still loads its libraries, and answers the node, at full speed.
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_FIT_NICENESS,)) as fits:
            while self._drain():
                if self._loader.kernels:
                    with self._loader.turn_to_step():
                        self._step()
                else:
                    fits.submit(self._step).result()

    def _drain(self) -> bool:
        """Take in all that has arrived, waiting only if there is nothing to step."""
        while not self._scheduler or not self._inbox.empty():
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
        match message:
            case m.Submit():
                self._admit(message)
            case m.Cancel(ids):
                for request_id in ids:
                    self._scheduler.cancel(request_id)
                self._send(m.Dropped())
            case m.Load():
                self._loads.append(message)
                if len(self._loads) == 1:
                    self._start_load()
            case m.Unload(key):
                del self._residents[key], self._budgets[key]
                self._loader.memory.release()
                self._send(m.Unloaded(key))

    def _start_load(self) -> None:
        # A thread for each load: while a second team of OpenMP threads exists, the first waits less eagerly.
        load = self._loads[0]
        threading.Thread(target=lambda: self._inbox.put(self._loader.load(*load)), daemon=True).start()

    def _finish_load(self, outcome: Resident | m.LoadFailed) -> None:
        if isinstance(outcome, Resident):
            self._residents[outcome.key], self._budgets[outcome.key] = outcome, outcome.budget
            self._send(m.Loaded(outcome.key, outcome.num_bytes, outcome.budget.token_s))
        else:
            self._send(outcome)
        self._loads.popleft()
        if self._loads:
            self._start_load()

    @np.errstate(all="ignore")
    def _admit(self, submit: m.Submit) -> None:
        resident = self._residents[submit.model]
        if submit.alone:  # It may be its preparation that brings a pool down.
            self._send(m.StepStarted([submit.id], 0))
        try:
            row = resident.model.prepare(submit.task)
            resident.budget.check(row)
        except Exception as error:
            self._send(m.Failed(submit.id, _for_caller(error)))
        else:
            request = InferenceRequest(submit.id, submit.model, row, submit.client, submit.call, submit.alone)
            self._scheduler.add(request)
        if submit.alone:
            self._send(m.StepStarted([], 0))

    @np.errstate(all="ignore")  # A forecast that is not finite is refused, request by request.
    def _step(self) -> None:
        if (plan := self._scheduler.schedule()) is None:
            return
        resident, start = self._residents[plan.model], time.monotonic()
        waits_s = [start - request.arrived for request in plan.requests if not request.num_steps]
        self._send(m.StepStarted([request.id for request in plan.requests], plan.num_tokens * resident.budget.token_s))
        results = [
            result
            for batch in self._batcher.batch(plan.requests)
            for request, output in self._run(resident, batch)
            if (result := self._record(resident, request, output))
        ]
        seconds = time.monotonic() - start
        resident.budget.observe(plan.num_tokens, seconds)
        sizes = len(plan.requests), len({request.call for request in plan.requests}), plan.num_tokens
        lookups = cache.take_counts() if (cache := resident.model.prefix_cache) else (0, 0)
        self._send(m.StepDone(plan.model, results, seconds, resident.budget.token_s, *sizes, waits_s, *lookups))

    def _run(self, resident: Resident, batch: Batch) -> Iterator[tuple[InferenceRequest, Floats | AinodeError]]:
        """A batch that fails is halved and tried again, until the guilty request fails alone."""
        outputs: list[Floats] | list[AinodeError] | None
        try:
            outputs = resident.model.step([request.row for request in batch])
            if len(outputs) != len(batch):
                raise ValueError(f"its step gave {len(outputs)} outputs for {len(batch)} rows")
        except Exception as error:
            outputs = [_for_caller(error)] if len(batch) == 1 else None
        if outputs is None:
            yield from self._run(resident, batch[: len(batch) // 2])
            yield from self._run(resident, batch[len(batch) // 2 :])
        else:
            yield from zip(batch, outputs, strict=True)

    def _record(
        self, resident: Resident, request: InferenceRequest, output: Floats | AinodeError
    ) -> m.Output | m.Failed | None:
        start = request.row.num_done
        try:
            if isinstance(output, AinodeError):
                raise output
            values, task = resident.model.record(request.row, output), request.row.task
            if values.shape[:-1] != (len(task.targets), 1 + len(task.question.quantiles)):
                raise ValueError(f"its step gave an output of the shape {values.shape}")
        except Exception as error:
            return m.Failed(request.id, _for_caller(error))
        last = not request.row.num_remaining
        if not last:
            self._scheduler.requeue(request)
        return m.Output(request.id, start, values, last) if values.shape[-1] else None


def _for_caller(error: Exception) -> AinodeError:
    """An error with no traceback, which would keep the failed step's tensors alive."""
    if isinstance(error, AinodeError):
        return type(error)(error.message, error.field)
    if is_out_of_memory(error):
        return OutOfMemory("The device ran out of memory on this series, even alone.", "series")
    log.error("A model failed on a series", exc_info=error)
    return ForecastFailed(f"The model failed on this series: {type(error).__name__}: {str(error)[:300]}")
