"""Decides who shares the next step. Plain data in, a plan out."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ainode.engine.request import InferenceRequest
from ainode.engine.turns import FairQueue

_RESERVED_SHARE = 0.25
"""Of the room for state, for calls that hold none: a large call must not make a small one wait for its last round."""


class Limits(Protocol):
    @property
    def step_tokens(self) -> int: ...

    @property
    def busy_tokens(self) -> int: ...

    @property
    def state_bytes(self) -> int: ...


@dataclass(frozen=True)
class Plan:
    model: str
    requests: list[InferenceRequest]
    num_tokens: int


class Scheduler:
    """Models take turns at steps. The requests of a plan leave the scheduler, and `requeue` brings one back."""

    def __init__(self, limits: Mapping[str, Limits]) -> None:
        self._limits = limits
        self._queues: OrderedDict[str, FairQueue[InferenceRequest]] = OrderedDict()
        self._waiting: dict[int, InferenceRequest] = {}
        self._started: dict[int, InferenceRequest] = {}
        """Those of the waiting requests that hold state."""

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: InferenceRequest) -> None:
        self._waiting[request.id] = request
        # A started request holds memory, so it goes on before its call starts another.
        self._queues.setdefault(request.model, FairQueue()).push(request, first=request.num_steps > 0)

    def requeue(self, request: InferenceRequest) -> None:
        request.num_steps += 1
        self._started[request.id] = request
        self.add(request)

    def cancel(self, request_id: int) -> None:
        if request := self._waiting.get(request_id):
            self._queues[request.model].discard(request)
            self._forget(request)

    def schedule(self) -> Plan | None:
        while self._queues:
            model, queue = self._queues.popitem(last=False)
            if queue:
                self._queues[model] = queue
                return self._fill(model, queue)
        return None

    def _fill(self, model: str, queue: FairQueue[InferenceRequest]) -> Plan:
        step_tokens, state_bytes = self._limits[model].step_tokens, self._limits[model].state_bytes
        started = [request for request in self._started.values() if request.model == model]
        held, holders = sum(request.row.state_bytes for request in started), {request.call for request in started}
        chosen: list[InferenceRequest] = []
        busy_tokens, num_waiting = self._limits[model].busy_tokens, len(self)
        num_tokens, num_begun, crowded = 0, 0, False
        for request in queue.turns():
            tokens, needed = request.row.num_tokens, 0 if request.num_steps else request.row.state_bytes
            # The first always fits, so a series beyond either budget runs alone.
            if needed and held:
                if request.call not in holders:
                    # Once a call lacks room to begin, those behind it must not keep taking what comes free.
                    crowded = crowded or held + needed > state_bytes
                elif held + needed > state_bytes * (1 - _RESERVED_SHARE):
                    continue
                if crowded:
                    continue
            # Series that begin together end in steps of light rounds alone, which mostly wait for memory.
            # Spread over as many steps as each takes, they let those rounds ride along with first ones.
            light_rounds = 0 if request.num_steps else request.row.num_light_rounds
            if light_rounds and num_tokens >= busy_tokens and num_begun * (1 + light_rounds) >= num_waiting:
                continue
            if chosen and (request.alone or chosen[0].alone or num_tokens + tokens > step_tokens):
                break
            queue.take(request)
            self._forget(request)
            chosen.append(request)
            num_tokens, held = num_tokens + tokens, held + needed
            num_begun += not request.num_steps
            holders.add(request.call)
        return Plan(model, chosen, num_tokens)

    def _forget(self, request: InferenceRequest) -> None:
        del self._waiting[request.id]
        self._started.pop(request.id, None)
