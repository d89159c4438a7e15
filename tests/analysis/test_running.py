import asyncio
import gc
import itertools
import weakref

import numpy as np
import pytest

from ainode import ForecastRequest, Series
from ainode.analysis.plain_requests import MAX_PART_POINTS, MAX_PART_SERIES
from ainode.analysis.running import collect
from ainode.blocks import Block, Lines
from ainode.errors import DeadlineExceeded, ForecastFailed, LimitExceeded, Overloaded
from tests.support.recorder import Recorder


def constants(count, length=1):
    """Series number `n` has the value `n` throughout."""
    return Block.univariate(Lines.from_lengths(np.arange(float(count)).repeat(length), np.full(count, length)))


async def run(backend, series, **request):
    return (await collect(backend, ForecastRequest(series, 1, **request))).values.ravel().tolist()


@pytest.mark.parametrize(("count", "length"), [(3500, 2), (30, 60_000)])
async def test_a_plain_backend_gets_lists_of_bounded_size(count, length):
    backend = Recorder()
    assert await run(backend, constants(count, length), tenant="t") == list(range(count))
    assert len(backend.requests) == 4
    for request in backend.requests:
        assert (request.tenant, type(request.series)) == ("t", list)
        assert len(request.series) <= MAX_PART_SERIES
        assert length * len(request.series) <= MAX_PART_POINTS


async def test_a_node_with_low_limits_gets_smaller_requests():
    class Strict(Recorder):
        async def forecast(self, request):
            if len(request.series) > 3 or request.series[0].length > 1:
                raise LimitExceeded("Too much.")
            return await super().forecast(request)

    assert await run(Strict(), constants(20)) == list(range(20))
    with pytest.raises(LimitExceeded):
        await run(Strict(), constants(20, 2))


@pytest.mark.parametrize("error", [ForecastFailed, DeadlineExceeded])
async def test_a_failure_or_the_deadline_cancels_the_rest(error):
    started, ended = [], []

    class Stuck:
        async def forecast(self, request):
            started.append(request)
            try:
                if error is ForecastFailed:
                    raise error("No.")
                await asyncio.Event().wait()
            finally:
                ended.append(request)

    with pytest.raises(error):
        await run(Stuck(), constants(5, MAX_PART_POINTS), timeout_s=0.5 if error is DeadlineExceeded else None)
    assert len(started) == len(ended) == 1


async def test_work_that_misses_its_deadline_frees_its_input_without_the_garbage_collector():
    class Stuck:
        async def forecast(self, request):
            await asyncio.Event().wait()

    series = constants(3)
    values = weakref.ref(series.history.values)
    gc.disable()
    try:
        with pytest.raises(DeadlineExceeded):
            await asyncio.create_task(run(Stuck(), series, timeout_s=0.01))
        del series
        await asyncio.sleep(0)  # The loop holds the task until its next turn.
        assert values() is None
    finally:
        gc.enable()


async def test_a_full_node_refuses_new_work_but_only_delays_work_under_way():
    class Full(Recorder):
        def __init__(self, refused):
            super().__init__()
            self.refused, self.turns = refused, itertools.count()

        async def forecast(self, request):
            if next(self.turns) == self.refused:
                raise Overloaded("Full.")
            return await super().forecast(request)

    assert await run(Full(refused=1), constants(1100)) == list(range(1100))
    with pytest.raises(Overloaded):
        await run(Full(refused=0), constants(1100))


async def test_with_keep_going_a_plain_backend_fails_only_the_series_at_fault():
    class Choosy(Recorder):
        async def forecast(self, request):
            if any(series.values[0] == 4 for series in request.series):
                raise ForecastFailed("Not four.")
            return await super().forecast(request)

    series, reports = constants(6), []
    series.history.values[1] = np.inf
    made = await collect(Choosy(), ForecastRequest(series, 1, keep_going=True), lambda *pair: reports.append(pair))
    np.testing.assert_array_equal(made.values.ravel(), [0, np.nan, 2, 3, np.nan, 5])
    assert {index: error.code for index, error in made.errors.items()} == {1: "invalid_input", 4: "forecast_failed"}
    assert reports[-1] == (6, 6)


async def test_a_node_gives_the_same_numbers_for_a_block_as_for_plain_requests(node):
    class Plain:
        forecast = node.forecast

    wave = np.sin(np.arange(40.0))
    series = [Series(wave), Series([wave, wave**2]), Series(wave[:9], past_covariates={"load": wave[9:18]})]
    request = ForecastRequest(series, 3, "chronos2_tiny", (0.1, 0.9))
    whole, in_parts = await collect(node, request), await collect(Plain(), request)
    assert whole.values.shape == (4, 3, 3)
    np.testing.assert_allclose(whole.values, in_parts.values, atol=1e-5)


async def test_a_slow_node_is_asked_for_less_at_a_time_unless_the_deadline_is_the_callers():
    class Slow(Recorder):
        async def forecast(self, request):
            if len(request.series) > 3:
                raise DeadlineExceeded("Too late.", "timeout_s")
            return await super().forecast(request)

    assert await run(Slow(), constants(20)) == list(range(20))
    with pytest.raises(DeadlineExceeded):
        await run(Slow(), constants(20), timeout_s=60)
