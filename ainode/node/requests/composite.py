"""A request to a model that is made of others. It is admitted once, and its members' calls are part of it."""

from __future__ import annotations

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ainode.blocks import Block, Ids, Ints, ranges
from ainode.errors import AinodeError, ForecastFailed, InvalidModel
from ainode.forecasts import BlockChunk, ForecastBlock, ForecastRequest
from ainode.models import architectures
from ainode.models.recipe import Recipe, find_recipe, wrapped
from ainode.models.task import ModelInfo, Question, TaskBlock, make_question, make_tasks
from ainode.node.catalogue.catalogue import Entry
from ainode.node.catalogue.resolver import Resolver
from ainode.node.pools.router import Router
from ainode.node.requests.call import Call
from ainode.node.requests.job import ServedModel
from ainode.node.requests.sharing import SharedWork
from ainode.node.threads import in_thread
from ainode.options import lowered

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_PART_SERIES = 128
"""A part starts several calls and threads whatever its size, so it is not cut as small as a slow model's job."""
MIN_PARTS = 2
"""One part's members keep the pools busy while the other part's answers are combined."""
APPLIED_LAST = ("quantile", "point", "lower_bound", "upper_bound")
"""The options that act on a recipe's answer, and so not on its members'."""


class Composer:
    """Makes a request's call: a composite one if it has a recipe."""

    def __init__(self, resolver: Resolver, router: Router, work: SharedWork) -> None:
        self.resolver, self.router, self.work = resolver, router, work

    def call(
        self,
        recipe: Recipe | None,
        request: ForecastRequest,
        options: Mapping[str, object],
        on_end: Callable[[Call], None],
    ) -> Call:
        if recipe is None:
            return Call(request, self.router, self.work, on_end)
        return CompositeCall(request, self, recipe, options, on_end)


class CompositeCall(Call):
    """It hands its block to the recipe in parts, and like any call starts them only while its caller reads.

    A part holds all its members' forecasts until they are combined, so the parts under way need a bound, as jobs do.
    They follow the router's window for those members, and `_cut` caps a part's size as it does a job's.
    """

    def __init__(
        self,
        request: ForecastRequest,
        composer: Composer,
        recipe: Recipe,
        options: Mapping[str, object],
        on_end: Callable[[Call], None],
    ) -> None:
        super().__init__(request, composer.router, composer.work, on_end)
        self._composer, self._recipe = composer, recipe
        own = {*APPLIED_LAST, *(option.name for option in recipe.options)}
        self._passed_on = {name: value for name, value in lowered(options).items() if name not in own}
        self._parts: set[asyncio.Task[None]] = set()
        self._timeout_s, self._num_resolving = 0.0, 0
        self.members: set[Call] = set()
        self.window = MIN_PARTS, MIN_PART_SERIES
        """How many parts may be under way, and the series in each. The first part to end shows who the members are."""
        self.outermost = self
        """The call that the caller holds. It has the deadline."""

    def expire_in(self, seconds: float, restart: bool = False) -> None:
        self._timeout_s = seconds
        super().expire_in(seconds, restart)

    async def resolve(self, entry: Entry) -> ServedModel:
        """A member may need a download first. That time counts against the deadline only if the caller set one."""
        if self.request.timeout_s:
            return await self._composer.resolver.resolve(entry)
        if self._timer:
            self._timer.cancel()
        self._num_resolving += 1
        try:
            return await self._composer.resolver.resolve(entry)
        finally:
            self._num_resolving -= 1
            if not self._num_resolving:
                self.expire_in(self._timeout_s, restart=True)

    def end(self, error: AinodeError | None = None) -> None:
        super().end(error)
        for part in self._parts:
            part.cancel()
        for call in list(self.members):
            call.abandon()

    def _start_jobs(self) -> None:
        max_parts, part_size = self.window
        while len(self._unstarted) and len(self._parts) < max_parts:
            self._parts.add(asyncio.create_task(self._answer(*self._cut(part_size))))

    async def _answer(self, tasks: TaskBlock, indices: Ints) -> None:
        members = CallMembers(self, self._composer, self._model, self._passed_on)
        try:
            made = await self._recipe.answer(tasks, members)
            chunk, errors = await in_thread(_finish, made, tasks.question, indices, self._model.info.name)
        except AinodeError as error:
            return self.end(error)
        except Exception as error:
            log.exception("The model %s failed.", self._model.id)
            return self.end(ForecastFailed(f"{self._model.info.name} failed: {type(error).__name__}: {error}"))
        self.window = members.window(len(tasks))
        self._parts = {part for part in self._parts if part is not asyncio.current_task()}
        for place, problem in sorted(errors.items()):
            if not self.ended.done():
                self._fail(indices[place : place + 1], problem)
        if len(chunk.indices) and not self.ended.done():
            self._pass_on(chunk)
        return None


def _finish(
    made: ForecastBlock, question: Question, indices: Ints, name: str
) -> tuple[BlockChunk, dict[int, AinodeError]]:
    """Apply what holds for every model. Gives a chunk of the series that succeeded, and the others' errors."""
    series, values = made.series, question.finish(made.values)
    broken = np.logical_or.reduceat(~np.isfinite(made.values).all(axis=(1, 2)), series.target_offsets[:-1])
    not_finite = ForecastFailed(f"{name} gave a forecast that is not finite for this series.")
    errors = dict.fromkeys(np.flatnonzero(broken).tolist(), not_finite) | made.errors
    good = np.delete(np.arange(len(series)), list(errors))
    lines = ranges(series.target_offsets[good], series.num_targets[good])
    choices = list(map(made.choices.get, good.tolist())) if made.choices else []
    return BlockChunk(indices[good], 0, values[lines], True, choices=choices), errors


class CallMembers:
    """The `Members` of one part of a call."""

    def __init__(self, call: CompositeCall, composer: Composer, served: ServedModel, options: Mapping[str, object]):
        self._call, self._composer, self._served = call, composer, served
        self.model, self.options = served.id, options
        self._num_asked: Counter[str] = Counter()
        self._windows: dict[str, tuple[int, int]] = {}
        """By model id, as is `_num_asked`: the window that a call to that member has."""

    def window(self, part_size: int) -> tuple[int, int]:
        """How many parts, of how many series, fill the window of the member that is full first.

        A member that was asked for 20 forecasts of each series is full with a twentieth as many series.
        """
        scaled = [(jobs, size * part_size / self._num_asked[model]) for model, (jobs, size) in self._windows.items()]
        num_jobs, job_size = min(scaled, key=math.prod, default=(0, 0))
        size = max(MIN_PART_SERIES, int(job_size))
        return max(MIN_PARTS, int(num_jobs * job_size / size)), size

    def describe(self, model: str) -> ModelInfo:
        resolver = self._composer.resolver
        return self._served.info if model == self.model else resolver.describe(resolver.entry(model))

    async def compute(self, function: Callable[..., T], *arguments: object) -> T:
        return await in_thread(function, *arguments)

    async def forecast(
        self,
        model: str,
        series: Block,
        horizon: int,
        quantiles: Sequence[float] = (),
        options: Mapping[str, object] | None = None,
    ) -> ForecastBlock:
        if not series:
            return ForecastBlock(series, tuple(quantiles), np.empty((0, 1 + len(quantiles), horizon)))
        # The caller's own model is not looked up again: it may be dropped meanwhile, which waits for this request.
        resolver = self._composer.resolver
        served = self._served
        if model != self.model:
            entry = resolver.entry(model)
            served = resolver.resolved(entry) or await self._call.outermost.resolve(entry)
        asked = options or {}
        recipe = find_recipe(architectures()[served.checkpoint.architecture].recipe, asked)
        info = wrapped(served.info, asked)
        # A recipe's levels may repeat, and be more than a caller may ask for. Only their range needs a check.
        span = (min(quantiles), max(quantiles)) if quantiles else ()
        question = make_question(info, horizon, span, asked, tenant=self._call.request.tenant)
        question = replace(question, quantiles=tuple(quantiles))
        # Without ids, errors name no series. The composite call names them by their place in the caller's request.
        unnamed = replace(series, ids=Ids())
        request = replace(self._call.request, series=unnamed, model=model, options=asked, keep_going=True)
        tasks, refused = await in_thread(_checked, info, question, unnamed)
        call = self._composer.call(recipe, request, asked, self._call.members.discard)
        call.names_series, call.num_whole = False, len(self._call.outermost.tasks)
        if isinstance(call, CompositeCall):
            call.outermost = self._call.outermost
        self._call.members.add(call)
        try:
            if self._call.ended.done():
                raise asyncio.CancelledError  # A task that the recipe started has outlived the request.
            call.begin(served, tasks, refused)
            made = await call.collect()
        except InvalidModel:
            resolver.forget(model)  # Its files may be mended by the time of the next request.
            raise
        finally:
            call.abandon()
        self._num_asked[model] += len(series)
        if isinstance(call, CompositeCall):
            self._windows[model] = call.window
        else:
            self._windows[model] = self._composer.router.window(served, call.num_whole)
        return made


def _checked(info: ModelInfo, question: Question, series: Block) -> tuple[TaskBlock, dict[int, AinodeError]]:
    tasks, faults = make_tasks(info, question, series)
    return tasks, dict(faults)
