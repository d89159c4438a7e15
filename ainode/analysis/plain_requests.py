"""Sends a block to a backend that takes only lists of series, such as a node reached over HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from ainode.analysis.slices import slices
from ainode.backend import Backend
from ainode.blocks import Block, Ints, offsets_of
from ainode.errors import DeadlineExceeded, ForecastFailed, InvalidInput, LimitExceeded, Overloaded
from ainode.forecasts import BlockChunk, Chunk, Forecast, ForecastRequest
from ainode.options import learns_across
from ainode.series import Floats

MAX_PART_SERIES = 1024
MAX_PART_POINTS = 2**19
"""Points in and out. It keeps a request for long series well within the node's default deadline."""
RETRY_PAUSES_S = (0.25, 0.5, 1, 2, 4, 8, 16)
"""Once some series are done, a full node is waited for, so that the finished work is not lost."""


async def send_in_parts(backend: Backend, request: ForecastRequest, early: bool) -> AsyncGenerator[BlockChunk, None]:
    """One request of bounded size after another. `early` streams each of them."""
    block = Block.of(request.series)
    together = learns_across(request.options)
    parts = [np.arange(len(block))] if together else _parts(block, request)[::-1]
    under_way, refusals = False, 0
    while parts:
        part, answered = parts.pop(), False
        try:
            asked = replace(request, series=await asyncio.to_thread(list, block.take(part)), keep_going=False)
            async with aclosing(_send(backend, asked, part, early)) as chunks:
                async for chunk in chunks:
                    answered = True
                    yield chunk
            under_way, refusals = True, 0
        except Overloaded:
            if answered or not under_way or refusals == len(RETRY_PAUSES_S):
                raise
            await asyncio.sleep(RETRY_PAUSES_S[refusals])
            refusals += 1
            parts.append(part)
        except DeadlineExceeded as error:
            # The caller set no deadline, so a slow node is asked for less at a time, which fits in the node's own.
            if answered or request.timeout_s is not None or error.field != "timeout_s" or len(part) == 1 or together:
                raise
            parts += np.array_split(part, 2)[::-1]
        except (LimitExceeded, InvalidInput, ForecastFailed) as error:
            # Halving finds a size that the node accepts. With `keep_going`, it also finds the series at fault.
            too_large = isinstance(error, LimitExceeded) and len(part) > 1
            if answered or not (request.keep_going or too_large) or (together and too_large):
                raise
            if together and len(part) > 1:
                if not (refused := await _refused_alone(backend, request, block, part)):
                    raise
                for chunk in refused:
                    yield chunk
                rest = np.setdiff1d(part, np.concatenate([chunk.indices for chunk in refused]))
                parts += [rest] if len(rest) else []
            elif len(part) > 1:
                parts += np.array_split(part, 2)[::-1]
            else:
                yield BlockChunk(part, 0, np.empty((0, 0, 0)), True, error)


async def _refused_alone(backend: Backend, request: ForecastRequest, block: Block, part: Ints) -> list[BlockChunk]:
    """Series that inform each other cannot be halved. Forecasting them apart shows which of them are at fault."""
    alone = replace(request, series=block.take(part), options={**request.options, "cross_learning": False})
    chunks = send_in_parts(backend, alone, early=False)
    return [replace(chunk, indices=part[chunk.indices]) async for chunk in chunks if chunk.error]


def _parts(block: Block, request: ForecastRequest) -> list[Ints]:
    sizes = np.diff(offsets_of(block.history.lengths)[block.line_offsets])
    sizes += block.num_targets * request.horizon * (1 + len(request.quantiles))
    # Each series counts as at least this large, so that a part has no more than `MAX_PART_SERIES` of them.
    sizes = np.maximum(sizes, MAX_PART_POINTS // MAX_PART_SERIES)
    return [np.arange(part.start, part.stop) for part in slices(sizes, MAX_PART_POINTS)]


async def _send(
    backend: Backend, request: ForecastRequest, indices: Ints, early: bool
) -> AsyncGenerator[BlockChunk, None]:
    if not early:
        made = await backend.forecast(request)
        yield BlockChunk(indices, 0, _values(made, request), True, choices=[one.choice for one in made])
        return
    async with aclosing(backend.stream(request)) as chunks:
        async for chunk in chunks:
            yield BlockChunk(indices[[chunk.index]], chunk.start, _values([chunk], request), chunk.last)


def _values(made: Sequence[Forecast | Chunk], request: ForecastRequest) -> Floats:
    """As [targets, 1 + quantiles, points]."""
    lines = [[one.forecast for one in made], *([one.quantiles[level] for one in made] for level in request.quantiles)]
    return np.stack([np.vstack(line) for line in lines], axis=1)
