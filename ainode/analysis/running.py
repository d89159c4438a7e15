"""How analyses and tables run a block of any size on a backend, and count their results against its limits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from dataclasses import replace

import numpy as np

from ainode.analysis.plain_requests import send_in_parts
from ainode.backend import Backend, BlockBackend, Capabilities
from ainode.blocks import Block
from ainode.errors import AinodeError, DeadlineExceeded, InvalidInput, LimitExceeded, quoted
from ainode.forecasts import DEFAULT_MODEL, MAX_RESULT_POINTS, BlockChunk, ForecastBlock, ForecastRequest
from ainode.models.recipe import wrapped
from ainode.models.task import ModelInfo
from ainode.options import integer, lowered, parsed, quantile_level
from ainode.series import Series

Progress = Callable[[int, int], None]
"""Called with the number of forecasts made so far, and their total."""


def run_block(backend: Backend, request: ForecastRequest, *, early: bool = False) -> AsyncGenerator[BlockChunk, None]:
    """The chunks of a request of any size. With `keep_going`, a series that fails gets a chunk with its error.

    `early` asks for the first points of a long horizon before the rest. A node in this process always gives them.
    """
    if isinstance(backend, BlockBackend):
        return backend.stream_blocks(request)
    return send_in_parts(backend, request, early)


async def collect(backend: Backend, request: ForecastRequest, progress: Progress | None = None) -> ForecastBlock:
    """The chunks of `run_block` in one array. The request must be `checked`."""
    series, done = Block.of(request.series), 0
    result = None
    if progress:
        progress(0, len(series))
    if series:
        async with deadline(request.timeout_s), aclosing(run_block(backend, replace(request, series=series))) as chunks:
            async for chunk in chunks:
                # Allocated only once the backend has accepted the request, whose horizon may be absurd.
                result = result or unfilled(series, request)
                result.add(chunk)
                if progress and (chunk.last or chunk.error):
                    done += len(chunk.indices)
                    progress(done, len(series))
    return result or unfilled(series, request)


def unfilled(series: Block, request: ForecastRequest) -> ForecastBlock:
    """Each quantile's values lie together, so that a data frame can take them as a column without a copy."""
    values = np.empty((1 + len(request.quantiles), series.num_target_lines, request.horizon))
    return ForecastBlock(series, tuple(request.quantiles), values.swapaxes(0, 1))


def reserve(backend: Backend, request: ForecastRequest, num_points: int) -> AbstractContextManager[None]:
    """Count a result against the limits of a node in this process. Any other backend does not hold the result."""
    return backend.reserve(request.client, num_points) if isinstance(backend, BlockBackend) else nullcontext()


def check_result_size(num_points: int) -> None:
    """The limit that holds on every backend."""
    if num_points > MAX_RESULT_POINTS:
        problem = f"The result would hold {num_points:,} numbers, and the limit is {MAX_RESULT_POINTS:,}."
        raise LimitExceeded(f"{problem} Ask for a shorter horizon, or fewer series, windows or quantiles.", "horizon")


def checked(request: ForecastRequest) -> ForecastRequest:
    """The request with its horizon and quantiles parsed. Results are sized by them before the node checks them."""
    levels = tuple(dict.fromkeys(parsed("quantiles", quantile_level, level) for level in request.quantiles))
    return replace(request, horizon=parsed("horizon", integer(1), request.horizon), quantiles=levels)


def valid_block(series: Sequence[Series]) -> Block:
    """The series as a block. Unlike a `Series`, a block was not checked when it was made, so that happens here."""
    if isinstance(series, Block):
        for position, error in series.faults():
            raise InvalidInput(f"At position {position}: {error.message}", error.field)
    return Block.of(series)


@asynccontextmanager
async def deadline(timeout_s: float | None) -> AsyncIterator[None]:
    """One deadline for work of several steps or requests. The node applies its own to each request alone."""
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError as error:
        if isinstance(error, AinodeError):
            raise
        # This traceback holds asyncio's timer, and so the task, which will hold our error. That cycle would keep the
        # task's input in memory until the next garbage collection.
        error.__traceback__ = None
        raise DeadlineExceeded(f"The result was not ready within {timeout_s:g} s.", "timeout_s") from None


async def forecaster(backend: Backend, model: str, options: Mapping[str, object] | None = None) -> Capabilities:
    """The capabilities of a model that continues series, with what `options` such as `intervals` add to them."""
    able = await backend.capabilities(model)
    if able.detector:
        problem = f"{quoted(model)} labels points and makes no forecast. Use a forecaster, such as {DEFAULT_MODEL}."
        raise InvalidInput(problem, "model")
    return wrapped(ModelInfo(model, able), options or {}).capabilities


def with_season(options: Mapping[str, object], able: Capabilities, season: int | None) -> Mapping[str, object]:
    """The options with the calendar's season, if that is known, the model takes one and the caller gave none."""
    if season is None or not able.seasonal or lowered(options).get("season") is not None:
        return options
    return {**options, "season": season}


def context_length(able: Capabilities, options: Mapping[str, object]) -> int:
    """How many of the newest points the model will look at: older ones need not be sent."""
    asked = options.get("context_length") or able.max_context
    return max(able.min_context, min(able.max_context, parsed("context_length", integer(1), asked)))
