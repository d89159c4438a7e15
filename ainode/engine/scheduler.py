"""Decides which series share the next step. It splits blocks to fit the budget, and joins those of many calls."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ainode.engine.request import InferenceRequest
from ainode.engine.turns import FairQueue

_RESERVED_SHARE = 0.25
"""This much of the memory for KV state is kept for calls that hold none, so that a large call cannot lock them out."""


class Limits(Protocol):
    @property
    def step_tokens(self) -> int: ...

    @property
    def busy_tokens(self) -> int: ...

    @property
    def state_bytes(self) -> int: ...


@dataclass(slots=True)
class Plan:
    model: str
    requests: list[InferenceRequest]
    num_tokens: int


class Scheduler:
    """Models take turns at steps. The requests of a plan leave the scheduler, and `requeue` brings one back."""

    def __init__(self, limits: Mapping[str, Limits]) -> None:
        self._limits = limits
        self._queues: OrderedDict[str, FairQueue[InferenceRequest]] = OrderedDict()
        self._by_job: dict[int, set[InferenceRequest]] = {}
        self._started: set[InferenceRequest] = set()
        """The waiting requests that have had a step, and so hold state."""
        self._num_series = 0
        self._lone: InferenceRequest | None = None
        """A single series that has the pool to itself. No rule could hold it back, so it joins no queue."""

    def __len__(self) -> int:
        """The number of waiting series."""
        return self._num_series

    def add(self, request: InferenceRequest, first: bool = False) -> None:
        self._num_series += request.num_series
        if self._num_series == 1:
            self._lone = request
        else:
            self._queue_lone()
            self._queue(request, first)

    def requeue(self, request: InferenceRequest) -> None:
        """A started request holds memory, so it goes ahead of the rest of its call."""
        request.num_steps += 1
        self.add(request, first=True)

    def cancel(self, job_id: int) -> None:
        self._queue_lone()
        for request in list(self._by_job.get(job_id, ())):
            self._queues[request.model].discard(request)
            self._forget(request)

    def schedule(self, running: Sequence[InferenceRequest] = ()) -> Plan | None:
        """`running` is the step that the device has yet to finish, if any. Its state counts against the budget."""
        if (lone := self._lone) and not running:
            self._lone, self._num_series = None, 0
            return Plan(lone.model, [lone], lone.row.num_tokens)
        self._queue_lone()
        while self._queues:
            model, queue = self._queues.popitem(last=False)
            if queue:
                self._queues[model] = queue
                plan = self._fill(model, queue, running)
                return plan if plan.requests else None
        return None

    def _queue_lone(self) -> None:
        if lone := self._lone:
            self._lone = None
            self._queue(lone, first=False)

    def _queue(self, request: InferenceRequest, first: bool) -> None:
        self._by_job.setdefault(request.id, set()).add(request)
        if request.num_steps:
            self._started.add(request)
        if request.model not in self._queues:
            self._queues[request.model] = FairQueue()
        self._queues[request.model].push(request, first)

    def _fill(self, model: str, queue: FairQueue[InferenceRequest], running: Sequence[InferenceRequest]) -> Plan:
        holders = [each for each in (*self._started, *running) if each.model == model]
        step = _PlanBuilder(self._limits[model], holders, len(self))
        for request in queue.turns():
            count = min(step.count_with_memory(request), step.count_staggered(request))
            if not count:
                continue  # Its call waits, and others may still join.
            count = min(count, step.count_with_tokens(request), step.count_in_one_turn(request, queue.num_calls))
            if not count:
                break  # The step is full. This call keeps its turn for the next one.
            step.add(self._take(queue, request, count))
        return Plan(model, step.requests, step.num_tokens)

    def _take(self, queue: FairQueue[InferenceRequest], request: InferenceRequest, count: int) -> InferenceRequest:
        """Remove the first `count` series of the request. The others keep their place."""
        taken = request
        if count < request.num_series:
            taken, rest = request.split(count)
            self.add(rest, first=True)
        queue.take(request)
        self._forget(request)
        return taken

    def _forget(self, request: InferenceRequest) -> None:
        self._by_job[request.id].remove(request)
        if not self._by_job[request.id]:
            del self._by_job[request.id]
        self._started.discard(request)
        self._num_series -= request.num_series


class _PlanBuilder:
    """A step that is being filled. Each `count_` rule says how many of a request's leading series it would allow."""

    def __init__(self, limits: Limits, holders: Iterable[InferenceRequest], num_waiting: int) -> None:
        self.requests: list[InferenceRequest] = []
        self.num_tokens = 0
        self._limits, self._max_tokens, self._num_waiting = limits, limits.step_tokens, num_waiting
        self._num_begun = self._state_bytes = 0
        self._calls_with_state: set[int] = set()
        self._memory_is_awaited = False
        for request in holders:
            self._hold_state(request)

    def add(self, request: InferenceRequest) -> None:
        self.requests.append(request)
        self.num_tokens += request.row.num_tokens
        if not request.num_steps:
            self._num_begun += request.num_series
            self._hold_state(request)

    def count_with_memory(self, request: InferenceRequest) -> int:
        """A series begins only if there is memory for the KV state that it will hold until its last round."""
        if request.num_steps or not request.row.state_bytes:
            return request.num_series
        if self._memory_is_awaited:
            return 0
        free_bytes = self._limits.state_bytes - self._state_bytes
        if count := request.count_within_state(free_bytes - _RESERVED_SHARE * self._limits.state_bytes):
            return count
        if not self._state_bytes:
            return 1  # It is larger than the budget, and may run because nothing else holds any.
        if request.call in self._calls_with_state:
            return 0
        if request.count_within_state(free_bytes):
            return 1
        # If later calls could take each bit of memory that comes free, there would never be enough for this one.
        self._memory_is_awaited = True
        return 0

    def count_staggered(self, request: InferenceRequest) -> int:
        """Series with several rounds begin a share at a time, once the step is busy.

        Later rounds have few tokens, so a step of them alone spends its time reading the weights. If a fifth of the
        series with five rounds begin in each step, the later rounds share steps with first ones, and cost little.
        """
        if request.num_steps or not (num_later_rounds := request.row.num_light_rounds):
            return request.num_series
        missing_tokens = self._limits.busy_tokens - self.num_tokens
        until_busy = max(1, request.count_within_tokens(missing_tokens)) if missing_tokens > 0 else 0
        share = -(-self._num_waiting // (1 + num_later_rounds))
        return max(until_busy, share - self._num_begun)

    def count_with_tokens(self, request: InferenceRequest) -> int:
        """A step stays within its tokens. Its first series always fits, so one that is too large runs alone."""
        if self.requests and (request.alone or self.requests[0].alone):
            return 0
        count = request.count_within_tokens(self._max_tokens - self.num_tokens)
        return count if self.requests else max(1, count)

    def count_in_one_turn(self, request: InferenceRequest, num_calls: int) -> int:
        """A turn takes an equal share of the step, so that a large block leaves room for the calls behind it."""
        return max(1, request.count_within_tokens(self._max_tokens / num_calls))

    def _hold_state(self, request: InferenceRequest) -> None:
        self._state_bytes += request.row.state_bytes
        self._calls_with_state.add(request.call)
