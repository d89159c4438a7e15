"""Faults, in real pool processes."""

import asyncio
import os
import signal
import sys
import time
from dataclasses import replace
from itertools import pairwise

import psutil
import pytest

from ainode.errors import DeadlineExceeded, ForecastFailed, InvalidModel, OutOfMemory, Unavailable
from ainode.node.pools.link import ChildProcess
from tests.support.stage import ROUND, ask, counting, points
from tests.support.waiting import until


def send_signal(pool, number=signal.SIGKILL):
    os.kill(pool.link.pid, number)


async def in_one_step(stage, *requests):
    """The outcomes of requests that reach the pool together."""
    gate, held = await stage.hold()
    tasks = [await stage.send(request) for request in requests]
    gate.open()
    await held
    return await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_step_that_fails_is_split_until_the_guilty_request_fails_alone(stage):
    await stage.start()
    expected = {
        "raise": (ForecastFailed, "RuntimeError: the string broke"),
        "oom": (OutOfMemory, "even alone"),
        "nan": (ForecastFailed, "not finite"),
        "misshapen": (ForecastFailed, "shape"),
    }
    for fault, (kind, words) in expected.items():
        shared = stage.count("shared_steps", model="puppet")
        first, guilty, *rest = await in_one_step(
            stage, ask(10), ask(20, fault=fault), ask(30, horizon=9), ask(40, fault="oom_in_company")
        )
        assert isinstance(guilty, kind)
        assert words in guilty.message
        assert list(map(points, [first, *rest])) == [counting(10), counting(30, 9), counting(40)]
        assert stage.count("shared_steps", model="puppet") > shared
    assert stage.num_restarts == 0


@pytest.mark.parametrize("fault", ["kill", "kill_on_prepare", "seize"])
@pytest.mark.slow
async def test_a_request_that_brings_its_pool_down_twice_fails_alone(stage, fault):
    node = await stage.start(step_timeout_s=1 if fault == "seize" else 20)
    before, guilty, after = await in_one_step(stage, ask(10, horizon=12), ask(20, fault=fault), ask(30, 40))
    assert isinstance(guilty, ForecastFailed)
    assert "brought its pool down twice" in guilty.message
    assert (points(before), points(after)) == (counting(10, 12), counting(30) + counting(40))
    assert points(await node.forecast(ask(50))) == counting(50)
    assert stage.num_restarts == 2


async def test_a_stream_resumes_after_a_kill_with_no_chunk_repeated_or_missing(stage):
    node, gate = await stage.start(), stage.gate()
    await stage.register("bystander")
    await node.load_model("bystander")
    stream = node.stream(ask(0, horizon=5 * ROUND, gate=gate.path, at=2))
    chunks = [await anext(stream), await anext(stream)]
    await gate.reached()
    send_signal(stage.pools[0])
    await until(lambda: not node.health().ready)
    assert "restarting: it ended on signal 9" in node.health().reason
    gate.open()
    chunks += [chunk async for chunk in stream]
    assert [(chunk.start, chunk.last) for chunk in chunks] == [(ROUND * n, n == 4) for n in range(5)]
    assert points(chunks) == counting(0, 5 * ROUND)
    assert node.health().ready
    assert node.loaded_models() == {"cpu": {"bystander": 1, "puppet": 1}}


async def test_a_paused_pool_is_killed_and_replaced(stage):
    node = await stage.start(step_timeout_s=1)
    await node.forecast(ask(0))
    paused = stage.pools[0].link.pid
    send_signal(stage.pools[0], signal.SIGSTOP)
    assert points(await node.forecast(ask(1))) == counting(1)
    assert not psutil.pid_exists(paused)


async def test_a_pause_of_the_node_is_not_blamed_on_the_pool(stage):
    await stage.start(step_timeout_s=1)
    gate, held = await stage.hold()
    time.sleep(1.2)
    await asyncio.sleep(0.01)
    gate.open()
    assert points(await held) == counting(0)
    assert stage.num_restarts == 0


async def test_a_pool_that_cannot_start_backs_off_says_why_and_recovers(stage):
    attempts, broken = [], True

    def connect(config):
        attempts.append(time.monotonic())
        if len(attempts) == 1:
            raise OSError("no process to be had")
        return ChildProcess(replace(config, batcher="unheard_of") if broken else config)

    node = await stage.start(connect=connect)
    with pytest.raises(Unavailable, match=r"cannot start: .*unheard_of"):
        await node.forecast(ask(0))
    with pytest.raises(Unavailable, match="cannot start"):
        await node.load_model("puppet", ["cpu"])
    assert not node.health().ready
    assert "unheard_of" in node.health().reason
    broken = False
    await until(lambda: node.health().ready)
    assert points(await node.forecast(ask(0))) == counting(0)
    gaps = [later - earlier for earlier, later in pairwise(attempts)]
    assert all(gap > least for gap, least in zip(gaps, [0.09, 0.29, 0.69], strict=False))


async def test_a_load_that_fails_names_the_cause_and_is_tried_afresh_by_the_next_request(stage):
    node = await stage.start()
    stage.cue("puppet").write_text("raise")
    with pytest.raises(InvalidModel, match=r"\[puppet\] cannot be loaded on cpu.*the string broke"):
        await node.load_model("puppet")
    with pytest.raises(InvalidModel, match=r"^Model \[puppet\]"):
        await node.forecast(ask(0, 1))
    stage.cue("puppet").unlink()
    assert points(await node.forecast(ask(0))) == counting(0)


@pytest.mark.slow
async def test_a_load_that_kills_the_pool_is_given_up_and_the_other_requests_are_not_blamed(stage):
    node = await stage.start()
    await stage.register("fatal")
    stage.cue("fatal").write_text("wait")
    await node.forecast(ask(0))
    loading = asyncio.create_task(node.load_model("fatal"))
    await until(lambda: node.router.placements("fatal"))
    gate, held = await stage.hold()
    (replacement := stage.path / "next.cue").write_text("kill")
    replacement.replace(stage.cue("fatal"))
    with pytest.raises(Unavailable, match="Loading it brings the pool down"):
        await loading
    gate.open()
    assert points(await held) == counting(0)


@pytest.mark.slow
async def test_a_load_holds_up_no_other_model_and_is_given_up_at_its_deadline(stage):
    node = await stage.start(load_timeout_s=2)
    await stage.register("slow")
    stage.cue("slow").write_text("hang")
    await node.forecast(ask(0))
    loading = asyncio.create_task(node.load_model("slow"))
    await until(lambda: node.router.placements("slow"))
    assert points(await node.forecast(ask(1))) == counting(1)
    assert not loading.done()
    with pytest.raises(Unavailable, match="a load took more than 2 s"):
        await loading
    assert points(await node.forecast(ask(2))) == counting(2)


async def test_a_slow_fit_delays_nobody_and_is_stopped_at_its_deadline(stage):
    node = await stage.start()
    await stage.register("other", "fitted_puppet")
    gate, slow = await stage.hold(model="fitted")
    assert points(await node.forecast(ask(1))) == counting(1)
    assert points(await node.forecast(ask(2, model="other"))) == counting(2)
    assert points(await node.forecast(ask(3, model="fitted"))) == counting(3)
    gate.open()
    assert points(await slow) == counting(0)

    _, endless = await stage.hold(model="fitted", timeout_s=1.5)
    (worker,) = (pool.link.pid for pool in node.router.pools if pool.jobs)
    if sys.platform == "linux":
        assert max(os.getpriority(os.PRIO_PROCESS, each.id) for each in psutil.Process(worker).threads()) > os.nice(0)
    with pytest.raises(DeadlineExceeded):
        await endless
    await until(lambda: not psutil.pid_exists(worker))
    assert points(await node.forecast(ask(4, model="fitted"))) == counting(4)


async def test_a_killed_statistical_worker_is_replaced_and_its_fit_retried(stage):
    node = await stage.start(num_pools=0, statistical_workers=1)
    gate, fit = await stage.hold(model="fitted")
    send_signal(node.router.pools[0])
    await gate.reached()
    gate.open()
    assert points(await fit) == counting(0)
