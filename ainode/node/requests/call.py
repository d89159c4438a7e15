"""One caller's request, from its admission to its one ending: done, failed, expired or abandoned."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from ainode.blocks import Block, Ints
from ainode.errors import AinodeError, Cancelled, DeadlineExceeded, Unavailable, about_series
from ainode.forecasts import BlockChunk, ForecastBlock, ForecastRequest
from ainode.models.task import TaskBlock
from ainode.node.pools.router import Router
from ainode.node.requests.job import ServedModel
from ainode.node.requests.result import NO_VALUES, Listener
from ainode.node.requests.sharing import SharedWork, Work

T = TypeVar("T")

_MAX_JOB_SERIES, _MAX_JOB_POINTS = 4096, 2**20
"""A job is copied and hashed on the event loop. These keep that to some milliseconds, however fast the device is."""
_NO_SERIES = np.arange(0)
_ids = itertools.count()


def naming(error: AinodeError, series: Block, index: int) -> AinodeError:
    """The error with the id of the series, or else its position. A lone series needs no name."""
    if len(series) == 1:
        return type(error)(error.message, error.field)
    name = series.ids[index]
    return about_series(error, index if name is None else name)


class Call:
    """It cuts its block into jobs, and starts them only while the caller reads and the router's window has room.

    So a large request, or one whose caller is slow, takes little memory and does not delay the others.
    """

    tasks: TaskBlock
    names_series = True
    """Whether an error says which series it is about. A member of a composite call leaves that to the composite."""
    num_whole = 0
    """For a member of a composite call, the series of the whole request, by which its jobs are sized."""
    _model: ServedModel
    _unstarted: Ints

    def __init__(self, request: ForecastRequest, router: Router, work: SharedWork, on_end: Callable[[Call], None]):
        self.request, self._loop = request, router.loop
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.error: AinodeError | None = None
        self._id, self._router, self._work, self._on_end = next(_ids), router, work, on_end
        self._waiting: dict[Listener, Work] = {}
        self._chunks: list[BlockChunk] = []
        self._news: asyncio.Future[None] | None = None
        self._num_open = len(request.series)
        self._has_read = False
        self._timer: asyncio.TimerHandle | None = None

    def expire_in(self, seconds: float, restart: bool = False) -> None:
        if self.ended.done() or (self._timer and not restart):
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._expire, seconds)

    async def wait_for(self, work: Awaitable[T]) -> T:
        """The result of `work`, unless the call ends first."""
        pending: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([pending, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            pending.cancel()
        if self.error:
            raise self.error
        return cast(T, pending.result())

    def begin(self, model: ServedModel, tasks: TaskBlock, refused: Mapping[int, AinodeError]) -> None:
        """`refused` has the series that failed their checks, in a request that keeps going."""
        self._model, self.tasks, self._unstarted = model, tasks, np.arange(len(tasks))
        if refused:
            self._unstarted = np.delete(self._unstarted, list(refused))
        for index, error in refused.items():
            self._pass_on(BlockChunk(np.array([index]), 0, NO_VALUES, True, error))
        self._start_jobs()

    async def read(self) -> list[BlockChunk]:
        """The chunks made since the last read, waiting for one if need be. Empty once all have been read."""
        if self._has_read and not self.ended.done():
            await asyncio.sleep(0)  # Cache hits never wait, so a long run of them would block the event loop.
        self._has_read = True
        while not self.ended.done():
            self._start_jobs()
            if self._chunks or self.ended.done():
                break
            self._news = self._loop.create_future()
            await self._news
        chunks, self._chunks = self._chunks, []
        if self.error and not chunks:
            raise self.error
        return chunks

    async def collect(self) -> ForecastBlock:
        """Read it to its end."""
        series, question = self.tasks.series, self.tasks.question
        shape = self.tasks.num_output_lines, 1 + len(question.quantiles), question.horizon
        chunks = await self.read()
        if len(series) == 1 and chunks[0].values.shape == shape and not chunks[0].choices:
            # The usual call from a database needs no copy.
            return ForecastBlock(series, question.quantiles, chunks[0].values)
        whole = ForecastBlock(series, question.quantiles, np.empty(shape))
        while chunks:
            for chunk in chunks:
                whole.add(chunk)
            chunks = await self.read()
        return whole

    def end(self, error: AinodeError | None = None) -> None:
        """Only the first ending counts."""
        if self.ended.done():
            return
        self.error = error
        self.ended.set_result(None)
        self._wake_reader()
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            self._work.leave(*self._waiting.popitem())
        self._on_end(self)

    def abandon(self) -> None:
        if not self.ended.done():
            self.end(Cancelled("The caller stopped waiting."))

    def _expire(self, seconds: float) -> None:
        capped = seconds < float(self.request.timeout_s or 0)
        why = ", the longest deadline that this node allows (ain_max_timeout_s)" if capped else ""
        self.end(DeadlineExceeded(f"The forecast was not ready within {seconds:g} s{why}.", "timeout_s"))

    def _start_jobs(self) -> None:
        if self.ended.done() or not len(self._unstarted):
            return
        max_jobs, job_size = self._router.window(self._model, max(len(self.tasks), self.num_whole))
        for _ in range(max_jobs - len(self._waiting)):
            if not len(self._unstarted):
                break
            tasks, indices = self._cut(job_size)
            self._waiting |= self._work.start(self._model, tasks, indices, self.request.client, self._id, self._hear)
        self._router.dispatch()

    def _cut(self, job_size: int) -> tuple[TaskBlock, Ints]:
        """The next job's series, as a copy that the caller cannot change between hashing and sending."""
        series, question = self.tasks.series, self.tasks.question
        indices, self._unstarted = self._unstarted, _NO_SERIES
        if len(indices) > 1:
            most = series.take(indices[: min(job_size, _MAX_JOB_SERIES)])
            sizes = most.series_points(question.horizon * (1 + len(question.quantiles)))
            count = max(1, int(sizes.cumsum().searchsorted(_MAX_JOB_POINTS)))
            indices, self._unstarted = indices[:count], indices[count:]
        if len(indices) == len(series) and type(self.request.series) is not Block:
            return self.tasks, indices  # The intake has already copied the caller's series, to make this block.
        return TaskBlock(question, series.take(indices).packed()), indices

    def _hear(self, listener: Listener, chunk: BlockChunk) -> None:
        if self.ended.done():
            return
        if listener.num_ended == len(listener.indices) and listener in self._waiting:
            self._work.leave(listener, self._waiting.pop(listener))
        if chunk.error is None:
            self._pass_on(chunk)
        elif chunk.error.field == "model" or isinstance(chunk.error, Unavailable):  # No series is to blame.
            self.end(type(chunk.error)(chunk.error.message, chunk.error.field))
        else:
            self._fail(chunk.indices, chunk.error)

    def _fail(self, indices: Ints, error: AinodeError) -> None:
        if not self.request.keep_going:
            self.end(naming(error, self.tasks.series, int(indices[0])))
            return
        for place, index in enumerate(indices.tolist()):
            named = naming(error, self.tasks.series, index) if self.names_series else error
            self._pass_on(BlockChunk(indices[place : place + 1], 0, NO_VALUES, True, named))

    def _pass_on(self, chunk: BlockChunk) -> None:
        self._chunks.append(chunk)
        self._wake_reader()
        self._num_open -= len(chunk.indices) * chunk.last
        if not self._num_open:
            self.end()

    def _wake_reader(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)
