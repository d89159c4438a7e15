"""A request's endings, and what loading, unloading, dropping and closing do to it."""

import asyncio
import os
import random
import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest

from ainode.errors import AinodeError, DeadlineExceeded, ForecastFailed, InvalidModel, Unavailable, UnknownModel
from ainode.forecasts import ForecastRequest, join_chunks
from ainode.models.random_weights import write_random_checkpoint
from ainode.models.timer_xl import PUBLISHED
from ainode.node.catalogue.catalogue import Catalogue
from ainode.series import Series
from tests.support.nodes import TINY, direct, running_node
from tests.support.stage import ROUND, ask, counting, points, settle
from tests.support.waiting import until


def wave(length, phase=0.0):
    return np.sin(np.arange(length) / 5 + phase)


@pytest.mark.parametrize("model", TINY)
async def test_many_series_and_targets_come_back_in_order_and_chunks_join_to_the_answer(node, model):
    given = [wave(300), np.stack([wave(120, 1), 5 + wave(120, 2)]), wave(97, 3)]
    quantiles = () if model == "timer_tiny" else (0.1, 0.9)
    request = ForecastRequest([Series(each, f"s{n}") for n, each in enumerate(given)], 1025, model, quantiles)
    whole, chunks = await node.forecast(request), [chunk async for chunk in node.stream(request)]
    assert [each.id for each in whole] == ["s0", "s1", "s2"]
    for index, values in enumerate(given):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert len(own) > 1
        assert [chunk.last for chunk in own] == [False] * (len(own) - 1) + [True]
        expected = direct(model).generate(values, 1025, quantiles)
        for made in whole[index], join_chunks(own):
            np.testing.assert_allclose(made.forecast, expected.forecast, atol=2e-3)
            for level in quantiles:
                np.testing.assert_allclose(made.quantiles[level], expected.quantiles[level], atol=2e-3)


@pytest.mark.parametrize("model", TINY)
async def test_a_meter_at_a_billion_keeps_its_swing(node, model):
    low, high = await node.forecast(ForecastRequest([Series(wave(200)), Series(1e9 + wave(200))], 48, model))
    np.testing.assert_allclose(high.forecast - 1e9, low.forecast, atol=1e-3)


async def test_the_same_question_gets_the_same_samples_and_a_seed_changes_them(node):
    async def draw(**options):
        return points(await node.forecast(ForecastRequest([Series(wave(200))], 24, "sundial_tiny", options=options)))

    assert await draw() == await draw()
    assert await draw(seed=1) == await draw(seed=1) != await draw(seed=2)


async def test_a_single_series_waits_for_at_most_two_steps_of_a_large_request(stage):
    node = await stage.start()
    await node.forecast(ask(0))
    gate, large = await stage.hold(*range(10_000))
    single = await stage.send(ask(5, gate=(own := stage.gate()).path))
    before = stage.count("steps", model="puppet")
    gate.open()
    await own.reached()
    await asyncio.sleep(0.05)
    assert stage.count("steps", model="puppet") - before <= 2
    assert stage.count("rows", model="puppet") < 1000
    own.open()
    assert points(await single) == counting(5)
    assert points(await large) == [value for last in range(10_000) for value in counting(last)]


async def test_cancelled_closed_and_expired_requests_stop_using_the_device(stage):
    node = await stage.start()
    gate, running = await stage.hold(horizon=10_000, at=1)
    queued = await stage.send(ask(0, horizon=10_000))
    running.cancel()
    queued.cancel()
    with pytest.raises(DeadlineExceeded, match=r"within 0\.2 s"):
        await node.forecast(ask(0, horizon=10_000, timeout_s=0.2))
    await settle()  # The caller hears of its deadline before the cancellation has left for the pool.
    gate.open()
    await node.forecast(ask(0))
    assert stage.count("rows", model="puppet") == 2 + 1

    stream = node.stream(ask(0, horizon=10_000, gate=(gate := stage.gate()).path, at=1))
    await anext(stream)
    await gate.reached()
    await stream.aclose()
    await settle()
    gate.open()
    await node.forecast(ask(0))
    assert stage.count("rows", model="puppet") == 3 + 2 + 1
    assert (stage.count("errors", code="cancelled"), stage.count("errors", code="deadline_exceeded")) == (3, 1)


async def test_a_stream_that_is_not_read_starts_few_series_and_ends_at_its_deadline(stage):
    node = await stage.start()
    await node.load_model("puppet")
    stream = node.stream(ask(*range(2000), timeout_s=2))
    await anext(stream)
    await until(lambda: not node.metrics.value("ainode_queue_depth"))
    assert stage.count("rows", model="puppet") < 1000
    with pytest.raises(DeadlineExceeded):
        [chunk async for chunk in stream]


@pytest.mark.parametrize("how", ["unload_model", "drop_model"])
async def test_unloading_and_dropping_let_running_requests_finish(stage, how):
    node = await stage.start()
    gate, running = await stage.hold(*range(600), horizon=2 * ROUND)
    leaving = asyncio.create_task(getattr(node, how)("puppet"))
    await settle()
    assert not leaving.done()
    if how == "drop_model":
        for refused in node.forecast(ask(0)), node.load_model("puppet"), node.drop_model("puppet"):
            with pytest.raises(UnknownModel, match="being dropped"):
                await refused
    gate.open()
    assert points(await running) == [value for last in range(600) for value in counting(last, 2 * ROUND)]
    await leaving
    assert node.loaded_models() == {"cpu": {}}


async def test_an_unload_or_a_drop_comes_after_the_load_that_was_asked_for_first(stage):
    node = await stage.start()
    for leave in node.unload_model, node.drop_model:
        await asyncio.gather(node.load_model("puppet"), leave("puppet"), return_exceptions=leave == node.drop_model)
        assert not node.router.placements("puppet")
    assert "puppet" not in [each.id for each in await node.models()]


async def test_a_large_request_that_races_a_drop_leaves_nothing_loaded(stage):
    node = await stage.start()
    await node.load_model("puppet")
    outcome, _ = await asyncio.gather(
        node.forecast(ask(*range(600))), node.drop_model("puppet"), return_exceptions=True
    )
    assert isinstance(outcome, UnknownModel)
    assert not node.router.placements("puppet")


async def test_a_model_replaced_by_another_process_is_served_anew_and_the_old_one_unloaded(stage):
    node = await stage.start()
    await node.forecast(ask(0))
    Catalogue(node.settings).remove("puppet")
    await stage.register("puppet", offset=100)
    assert points(await node.forecast(ask(0))) == counting(100)
    await until(lambda: len(node.router.placements("puppet")) == 1)
    assert points(await node.forecast(ask(0))) == counting(100)


async def test_files_that_cannot_be_read_give_a_clear_error(stage, monkeypatch):
    node = await stage.start(num_pools=0)
    monkeypatch.setattr(node.catalogue, "fetch", lambda _: os.read(-1, 1))
    with pytest.raises(InvalidModel, match=r"\[puppet\] cannot be read: OSError"):
        await node.forecast(ask(0))


async def test_a_drain_finishes_what_runs_and_refuses_the_rest(stage):
    node = await stage.start()
    gate, running = await stage.hold()
    draining = asyncio.create_task(node.drain())
    with pytest.raises(Unavailable, match="shutting down"):
        await (await stage.send(ask(1)))
    assert not node.health().ready
    assert not draining.done()
    gate.open()
    await draining
    assert points(await running) == counting(0)


async def test_closing_ends_all_that_waits_and_leaves_no_process(stage):
    node = await stage.start(drain_timeout_s=0.05)
    await stage.register("other")
    _, running = await stage.hold()
    pid = stage.pools[0].link.pid
    loading, unloading = map(asyncio.create_task, (node.load_model("other"), node.unload_model("puppet")))
    await until(lambda: node.router.placements("other"))
    large = asyncio.create_task(node.forecast(ask(*range(600))))
    await node.drain()
    await asyncio.gather(node.close(), node.close())
    assert not psutil.pid_exists(pid)
    for ending in running, loading, large, node.forecast(ask(0)), node.load_model("puppet"):
        with pytest.raises(Unavailable):
            await ending
    await unloading


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
async def test_every_request_ends_once_and_rightly_whatever_happens_around_it(stage, seed):
    node, choose = await stage.start(num_pools=2, share_identical_requests=True), random.Random(seed)

    async def one():
        lasts, horizon = [choose.randrange(30) for _ in range(choose.choice([1, 1, 3, 40]))], choose.randint(1, 30)
        fault, timeout_s = choose.choice([None] * 9 + ["raise"]), choose.choice([None] * 5 + [0.003])
        try:
            made = await node.forecast(ask(*lasts, horizon=horizon, fault=fault, timeout_s=timeout_s))
        except AinodeError as error:
            assert timeout_s or (isinstance(error, ForecastFailed) and (fault or "twice" in error.message))  # noqa: PT017
            return False
        assert points(made) == [value for last in lasts for value in counting(last, horizon)]
        return True

    await node.load_model("puppet", ["cpu", "1"])
    tasks, chores = [], []
    for turn in range(300):
        tasks.append(asyncio.create_task(one()))
        if choose.random() < 0.2:
            choose.choice(tasks[-5:]).cancel()
        if choose.random() < 0.1:
            chore = choose.choice([node.load_model, node.unload_model])
            chores.append(asyncio.create_task(chore("puppet", choose.choice([[], ["cpu"], ["1"]]))))
        if turn % 100 == 50 and (pool := choose.choice(stage.pools)).ready:
            with suppress(ProcessLookupError):
                os.kill(pool.link.pid, signal.SIGKILL)
        await asyncio.sleep(choose.random() / 200)
    await asyncio.gather(*chores)
    await asyncio.wait(tasks)
    assert sum(task.result() for task in tasks if not task.cancelled()) > 100


@pytest.mark.slow
async def test_twenty_rounds_of_load_forecast_and_unload_return_the_memory(tmp_path):
    folder = write_random_checkpoint(tmp_path / "big", "timer_xl", PUBLISHED | {"num_hidden_layers": 2})
    size = (folder / "model.safetensors").stat().st_size
    async with running_node(tmp_path / "home") as node:
        await node.register_model("big", folder)
        loaded, unloaded = [], []
        for turn in range(21):
            await node.forecast(ForecastRequest([Series(wave(960, turn))], 200, "big"))
            pool = psutil.Process(node.router.eligible(statistical=False)[0].link.pid)
            loaded.append(pool.memory_info().rss)
            await (node.unload_model if turn < 20 else node.drop_model)("big")
            unloaded.append(pool.memory_info().rss)
    assert all(full - empty > 0.8 * size for full, empty in zip(loaded, unloaded, strict=True))
    assert unloaded[-1] - unloaded[0] < size / 4
