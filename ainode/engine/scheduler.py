"""Decides who shares the next step. Plain data in, a plan out."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from ainode.engine.request import InferenceRequest


class Limits(Protocol):
    @property
    def step_tokens(self) -> int: ...

    @property
    def state_bytes(self) -> int: ...


@dataclass(frozen=True)
class Plan:
    model: str
    requests: list[InferenceRequest]
    num_tokens: int


class FairQueue:
    """Clients take turns, and so do each client's calls: 10,000 series get no more turns than one."""

    def __init__(self) -> None:
        self._clients: OrderedDict[str, OrderedDict[int, deque[InferenceRequest]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._clients)

    def push(self, request: InferenceRequest) -> None:
        line = self._clients.setdefault(request.client, OrderedDict()).setdefault(request.call, deque())
        # A started request holds memory, so it goes on before its call starts another.
        (line.appendleft if request.num_steps else line.append)(request)

    def pop(self, fits: Callable[[InferenceRequest], bool]) -> InferenceRequest | None:
        """The next in turn that fits. Those passed over keep their place at the front."""
        for client, calls in self._clients.items():
            for call, line in calls.items():
                if fits(request := line[0]):
                    calls.move_to_end(call)
                    self._clients.move_to_end(client)
                    self.remove(request)
                    return request
        return None

    def remove(self, request: InferenceRequest) -> None:
        calls = self._clients[request.client]
        calls[request.call].remove(request)
        if not calls[request.call]:
            del calls[request.call]
        if not calls:
            del self._clients[request.client]


class Scheduler:
    """Models take turns at steps. Each request of a plan must come back through `requeue` or `finish`."""

    def __init__(self, limits: Mapping[str, Limits]) -> None:
        self._limits = limits
        self._queues: OrderedDict[str, FairQueue] = OrderedDict()
        self._waiting: dict[int, InferenceRequest] = {}
        self._held: dict[str, dict[int, int]] = {}
        """For each model, the state bytes of its started requests."""

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: InferenceRequest) -> None:
        self._waiting[request.id] = request
        self._queues.setdefault(request.model, FairQueue()).push(request)

    def requeue(self, request: InferenceRequest) -> None:
        request.num_steps += 1
        self.add(request)

    def finish(self, request: InferenceRequest) -> None:
        self._held.get(request.model, {}).pop(request.id, None)

    def cancel(self, request_id: int) -> None:
        if request := self._waiting.pop(request_id, None):
            self._queues[request.model].remove(request)
            self.finish(request)

    def schedule(self) -> Plan | None:
        for model in [model for model, queue in self._queues.items() if not queue]:
            del self._queues[model]
        if not self._queues:
            return None
        model = next(iter(self._queues))
        self._queues.move_to_end(model)
        return self._fill(model)

    def _fill(self, model: str) -> Plan:
        limits, held = self._limits[model], self._held.setdefault(model, {})
        step_tokens, room = limits.step_tokens, limits.state_bytes - sum(held.values())
        chosen: list[InferenceRequest] = []
        num_tokens = 0
        crowded = False

        def fits(request: InferenceRequest) -> bool:
            nonlocal crowded
            # Once a newcomer lacks room for its state, later ones must not keep taking what comes free.
            if held and request.id not in held and (needed := request.row.state_bytes):
                crowded = crowded or needed > room
                if crowded:
                    return False
            # The first always fits, so a series beyond the budget gets a step of its own.
            return not chosen or (not request.alone and num_tokens + request.row.num_tokens <= step_tokens)

        while request := self._queues[model].pop(fits):
            del self._waiting[request.id]
            chosen.append(request)
            num_tokens += request.row.num_tokens
            if request.id not in held and (needed := request.row.state_bytes):
                held[request.id] = needed
                room -= needed
            if request.alone:
                break
        return Plan(model, chosen, num_tokens)
