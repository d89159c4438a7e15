"""Turns requests into calls: checks them, admits them, and knows which have yet to end."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from ainode.config import MIB, Settings
from ainode.errors import AinodeError, InvalidModel, Unavailable
from ainode.forecasts import ForecastRequest
from ainode.models.recipe import Recipe, find_recipe, wrapped
from ainode.models.task import ModelInfo, Question, TaskBlock, make_question, make_tasks, with_embeddings
from ainode.node.catalogue.catalogue import Entry
from ainode.node.catalogue.resolver import Resolver
from ainode.node.metrics import Metrics
from ainode.node.pools.router import Router
from ainode.node.requests.admission import Admission, Ticket, check_limits, check_result_limits
from ainode.node.requests.call import Call, naming
from ainode.node.requests.composite import Composer
from ainode.node.requests.sharing import SharedWork
from ainode.node.requests.together import JointCall, check_together
from ainode.node.threads import in_thread
from ainode.options import number, parsed

_MAX_SERIES_ON_LOOP, _MAX_BYTES_ON_LOOP = 500, 8 * MIB
"""A larger request is checked in a thread, so that heartbeats need not wait for it."""
_timeout = number(above=0, below=1e7)


@dataclass(frozen=True, slots=True)
class _Terms:
    """What a request asks of its model, whatever its series are."""

    asked: tuple[str, int, str] | None
    """The model, the horizon and the tenant, if the request has nothing else."""
    own_info: ModelInfo
    options: Mapping[str, object]
    """As they were given, over the node's defaults for the model."""
    recipe: Recipe | None
    info: ModelInfo
    """`own_info` with the wrappers that the options switch on."""
    question: Question


class Intake:
    def __init__(self, settings: Settings, resolver: Resolver, router: Router, metrics: Metrics) -> None:
        self.closed_because = "The node has not been started."
        self._settings, self._resolver, self._router, self._metrics = settings, resolver, router, metrics
        self._composer = Composer(resolver, router, SharedWork(settings, router, metrics))
        self._admission = Admission(settings, router.series_s)
        self._calls: dict[Call, Ticket] = {}
        self._last_terms: _Terms | None = None
        metrics.queue_depth.set_function(lambda: self._admission.num_requests)
        metrics.queued_bytes.set_function(lambda: self._admission.num_bytes)

    def entry(self, model_id: str) -> Entry:
        """The model, provided that the node takes new work."""
        if self.closed_because:
            raise Unavailable(self.closed_because)
        return self._resolver.entry(model_id)

    async def open(self, request: ForecastRequest, bulk: bool = False) -> Call:
        """The caller must read the call to its end, or abandon it. For `bulk`, see `check_limits`."""
        large = len(request.series) > _MAX_SERIES_ON_LOOP
        try:
            entry = self.entry(request.model)
            if large:
                num_bytes = await in_thread(check_limits, request, self._settings, bulk)
                entry = self.entry(request.model)  # The node may have closed meanwhile, or dropped the model.
            else:
                num_bytes = check_limits(request, self._settings, bulk)
            served = self._resolver.resolved(entry)
            terms = self._terms(request, entry, served.info if served else self._resolver.describe(entry))
            if together := terms.question.options.get("cross_learning"):
                check_together(request, self._settings, terms.recipe is not None)
            timeout_s = self._timeout_s(request, bulk)
            ticket = Ticket(entry.id, request.client, len(request.series), num_bytes)
            self._admission.admit(ticket, timeout_s)
        except AinodeError as error:
            self._metrics.count_error(error)
            raise
        if together:
            call: Call = JointCall(request, self._router, self._composer.work, self._on_end)
        else:
            call = self._composer.call(terms.recipe, request, terms.options, self._on_end)
        self._calls[call] = ticket
        try:
            if served is None:
                # A first use may download. Unless the caller set the deadline, that has an allowance of its own.
                call.expire_in(timeout_s if request.timeout_s else self._settings.load_timeout_s)
                served = await call.wait_for(self._resolver.resolve(entry))
                terms = self._terms(request, entry, served.info)
            if large or bulk or num_bytes > _MAX_BYTES_ON_LOOP:
                call.expire_in(timeout_s, restart=not request.timeout_s)
                call.begin(served, *await call.wait_for(in_thread(self._tasks, request, terms)))
            else:
                call.begin(served, *self._tasks(request, terms))  # The pool can wake up while the timer is set.
                call.expire_in(timeout_s, restart=not request.timeout_s)
        except AinodeError as error:
            call.end(error)
            raise
        except BaseException:
            call.abandon()
            raise
        finally:
            self._metrics.postpone(self._metrics.requests.inc)
        return call

    def check(self, request: ForecastRequest) -> None:
        entry = self.entry(request.model)
        self._terms(request, entry, self._resolver.describe(entry))

    def reserve(self, client: str, num_points: int) -> AbstractContextManager[None]:
        if not client:
            return nullcontext()
        return self._admission.reserve(client, check_result_limits(num_points, self._settings))

    def count_unsent(self, client: str, num_bytes: int) -> None:
        self._admission.count_bytes(client, num_bytes)

    @contextmanager
    def until_read(self, call: Call) -> Iterator[None]:
        """Go on counting a client's stream after its call has ended, since chunks may still wait for the reader."""
        if (ticket := self._calls.get(call)) is None or not ticket.client:
            yield
            return
        self._calls[call] = self._admission.detach_bytes(ticket)
        try:
            yield
        finally:
            self._admission.count_bytes(ticket.client, -ticket.num_bytes)

    def calls(self, model_id: str | None = None) -> list[Call]:
        """Those under way now."""
        return [call for call, ticket in self._calls.items() if model_id in (None, ticket.model)]

    async def wait_for_calls(self, model_id: str | None = None, timeout_s: float | None = None) -> list[Call]:
        """Wait for those under way now. Returns the ones that have not ended in time."""
        if calls := self.calls(model_id):
            await asyncio.wait([call.ended for call in calls], timeout=timeout_s)
        return [call for call in calls if not call.ended.done()]

    def close(self) -> None:
        self.closed_because = "The node has been closed."
        for call in list(self._calls):
            call.end(Unavailable("The node was shut down before the forecast was ready."))

    def _timeout_s(self, request: ForecastRequest, bulk: bool) -> float:
        """The program that embeds the node has no client name. It has no cap, and its tables no default deadline."""
        timeout_s: float
        if request.timeout_s is not None:
            timeout_s = parsed("timeout_s", _timeout, request.timeout_s)
        elif bulk and not request.client:
            timeout_s = math.inf
        else:
            timeout_s = self._settings.request_timeout_s + len(request.series)
        return min(timeout_s, self._settings.max_timeout_s) if request.client else timeout_s

    def _terms(self, request: ForecastRequest, entry: Entry, info: ModelInfo) -> _Terms:
        """A database asks the same plain question again and again, so the last one is kept."""
        plain = type(request.horizon) is int and not (len(request.quantiles) or request.options or request.embeddings)
        asked = (request.model, request.horizon, request.tenant) if plain else None
        if (last := self._last_terms) and last.asked == asked and last.own_info is info:
            return last
        options = {**self._settings.model_options.get(request.model, {}), **request.options}
        recipe, suggest = find_recipe(entry.architecture.recipe, options), self._resolver.suggest
        own_info, info = info, wrapped(info, options)
        question = make_question(info, request.horizon, request.quantiles, options, suggest, request.tenant)
        if request.embeddings:
            question = with_embeddings(info, question, request.embeddings, suggest)
        terms = _Terms(asked, own_info, options, recipe, info, question)
        if asked:
            self._last_terms = terms
        return terms

    def _tasks(self, request: ForecastRequest, terms: _Terms) -> tuple[TaskBlock, dict[int, AinodeError]]:
        tasks, faults = make_tasks(terms.info, terms.question, request.series, self._resolver.suggest)
        errors: dict[int, AinodeError] = {}
        for index, error in faults:
            # An error about a series with an id names it already.
            errors[index] = naming(error, tasks.series, index) if tasks.series.ids[index] is None else error
            if not request.keep_going:
                raise errors[index]
        return tasks, errors

    def _on_end(self, call: Call) -> None:
        self._admission.release(self._calls.pop(call))
        if call.error:
            self._metrics.count_error(call.error)
        if isinstance(call.error, InvalidModel):
            self._resolver.forget(call.request.model)
