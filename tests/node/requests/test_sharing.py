import asyncio
from dataclasses import replace

import numpy as np
import pytest

from ainode.api.remote import RemoteNode
from ainode.blocks import Block, Lines
from ainode.errors import ForecastFailed
from ainode.forecasts import ForecastRequest
from ainode.series import Series
from tests.support.http import serving
from tests.support.nodes import direct, running_node
from tests.support.stage import ROUND, ask, counting, points, settle
from tests.support.waiting import until


def lookups(node, cache):
    return tuple(node.metrics.value(f"ainode_cache_{kind}_total", cache=cache) for kind in ("hits", "misses"))


def strangers(request):
    """The same question from those who must not share its work."""
    (series,) = request.series
    return [
        replace(request, tenant="other"),
        replace(request, options={**request.options, "cache_salt": "other"}),
        replace(request, series=[Series(series.values, cache_salt="other")]),
    ]


async def test_identical_requests_in_flight_are_computed_once_even_if_the_first_caller_leaves(stage):
    node, gate = await stage.start(share_identical_requests=True), stage.gate()
    request = ask(0, horizon=3 * ROUND, gate=gate.path, at=1)
    first = await stage.send(request)
    await gate.reached()
    late = [await stage.send(each) for each in (request, request, *strangers(request))]
    first.cancel()
    await settle()
    gate.open()
    assert all(points(each) == counting(0, 3 * ROUND) for each in await asyncio.gather(*late))
    assert stage.count("rows", model="puppet") == 3 * 4
    assert lookups(node, "in_flight") == (2, 4)

    failing = [node.forecast(ask(0, 0, fault="raise")) for _ in range(2)]
    assert [type(each) for each in await asyncio.gather(*failing, return_exceptions=True)] == [ForecastFailed] * 2


async def test_a_repeated_question_is_answered_from_the_cache_and_no_other_is(stage):
    node, request = await stage.start(result_cache_mib=1), ask(0, horizon=6)
    for _ in range(3):
        (made,) = await node.forecast(request)
        assert made.forecast.tolist() == counting(0, 6)
        made.forecast[:] = -1
    assert points([chunk async for chunk in node.stream(request)]) == counting(0, 6)
    assert (lookups(node, "result"), stage.count("rows", model="puppet")) == ((3, 1), 2)

    others = [*strangers(request), ask(1, horizon=6), ask(0, horizon=5), ask(0, horizon=6, upper_bound=2)]
    for other in others:
        await node.forecast(other)
    for _ in range(2):
        with pytest.raises(ForecastFailed):
            await node.forecast(ask(0, horizon=6, fault="raise", at=1))
    assert lookups(node, "result") == (3, 1 + len(others) + 2)

    await node.drop_model("puppet")
    await stage.register("puppet", offset=100)
    assert points(await node.forecast(request)) == counting(100, 6)


async def test_a_block_shares_series_with_the_cache_with_other_blocks_and_with_itself(stage):
    node = await stage.start(result_cache_mib=1, share_identical_requests=True)
    gate, horizon = stage.gate(), 3 * ROUND

    def block(*lasts):
        return ask(*lasts, horizon=horizon, gate=gate.path, at=1)

    gate.open()
    await node.forecast(block(1, 2))
    gate.file.unlink()
    await gate.reached()
    first = await stage.send(block(3, 1, 4, 5, 3))
    await gate.reached()
    await asyncio.sleep(0.05)
    lasts = [5, 6, 2, 3, 6, 5, 7]
    second = await stage.send(block(*lasts))
    first.cancel()
    gate.open()
    assert points(await second) == [value for last in lasts for value in counting(last, horizon)]
    assert stage.count("rows", model="puppet") == 3 * 7
    assert points(await node.forecast(block(7, 5, 3))) == [n for last in (7, 5, 3) for n in counting(last, horizon)]
    assert stage.count("rows", model="puppet") == 3 * 7


@pytest.mark.parametrize("as_block", [False, True])
async def test_overwriting_the_callers_array_cannot_put_a_wrong_answer_into_the_cache(stage, as_block):
    node, values = await stage.start(result_cache_mib=1), np.array([10.0])
    stage.cue("puppet").write_text("wait")  # While the model loads, the series has been hashed and not yet sent.
    series = Block.univariate(Lines.from_lengths(values, np.array([1]))) if as_block else [Series(values)]
    first = await stage.send(replace(ask(), series=series))
    await until(lambda: node.router.placements("puppet"))
    values[0] = 99
    (replacement := stage.path / "next.cue").write_text("")
    replacement.replace(stage.cue("puppet"))
    assert points(await first) == points(await node.forecast(ask(10))) == counting(10)
    assert lookups(node, "result") == (1, 1)


@pytest.mark.parametrize("way", ["stream", "stream_blocks", "remote", "remote stream"])
async def test_nor_can_it_by_any_other_way_in(stage, way):
    node, values = await stage.start(result_cache_mib=1), np.array([10.0])
    stage.cue("puppet").write_text("wait")
    request = replace(ask(), series=Block.univariate(Lines.from_lengths(values, np.array([1]))))

    async def first_point(remote):
        if way == "remote":
            return (await remote.forecast(request))[0].forecast[0]
        (chunk,) = [each async for each in getattr(remote if "remote" in way else node, way.split()[-1])(request)]
        made = chunk.values if way == "stream_blocks" else chunk.forecast
        point, made.flat[0] = made.flat[0], -1  # Nor must writing to an answer reach the cache.
        return point

    async with serving(node) as client:
        remote = RemoteNode(str(client.base_url))
        first = asyncio.create_task(first_point(remote))
        await until(lambda: node.router.placements("puppet"))
        values[0] = 99
        (replacement := stage.path / "next.cue").write_text("")
        replacement.replace(stage.cue("puppet"))
        assert await first == 11
        await remote.close()
    assert points(await node.forecast(ask(10))) == counting(10)
    assert lookups(node, "result") == (1, 1)


async def test_with_the_switches_off_nothing_is_shared(node):
    request = ForecastRequest([Series(np.arange(300.0))], 96, "timer_tiny")
    before = node.metrics.value("ainode_rows_total", model="timer_tiny")
    await asyncio.gather(node.forecast(request), node.forecast(request))
    await node.forecast(request)
    assert node.metrics.value("ainode_rows_total", model="timer_tiny") - before == 3
    assert [lookups(node, cache) for cache in ("result", "in_flight", "prefix")] == [(0, 0)] * 3


async def test_the_prefix_cache_hits_only_where_that_is_exact_and_allowed(tmp_path):
    history = np.random.default_rng(0).standard_normal(1056).cumsum() / 10
    async with running_node(tmp_path, prefix_cache_mib=16) as node:

        async def hits(request):
            before = lookups(node, "prefix")
            (made,) = await node.forecast(request)
            expected = direct(request.model).generate(request.series[0], request.horizon, **request.options)
            np.testing.assert_allclose(made.forecast, expected.forecast, atol=1e-3)
            assert sum(lookups(node, "prefix")) == sum(before) + 1
            return lookups(node, "prefix")[0] > before[0]

        for model in "timer_tiny", "sundial_tiny":
            request = ForecastRequest([Series(history[:960])], 96, model)
            raw = replace(request, options={"revin": False})
            assert not await hits(request)
            assert await hits(replace(request, horizon=200))
            assert await hits(replace(request, options={"seed": 5}))
            assert not await hits(replace(request, series=[Series(history)]))
            assert not await hits(raw)
            assert await hits(replace(raw, series=[Series(history)]))
            assert [await hits(each) for each in strangers(request)] == [False] * 3
            await node.unload_model(model)
            assert not await hits(request)
