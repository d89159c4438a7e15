import asyncio
import os
import signal

import pytest

from ainode.errors import InvalidInput, InvalidModel, OutOfMemory, Unavailable
from tests.support.stage import ask, counting, points
from tests.support.waiting import until


async def test_a_request_goes_to_the_least_loaded_pool_that_holds_the_model(stage):
    node = await stage.start(num_pools=3)
    await node.load_model("puppet", ["cpu", "1"])
    gate, held = await stage.hold(horizon=10_000)
    for last in range(5):
        assert points(await node.forecast(ask(last))) == counting(last)
    assert not held.done()
    assert node.loaded_models() == {"cpu": {"puppet": 1}, "1": {"puppet": 1}, "2": {}}
    held.cancel()
    gate.open()


async def test_a_busy_model_spreads_and_a_removed_pools_work_goes_to_the_others(stage):
    node = await stage.start(num_pools=2)
    gate, held = await stage.hold()
    (first,) = (pool for pool in stage.pools if pool.jobs)
    queued = await stage.send(ask(10))
    await until(lambda: node.loaded_models() == {"cpu": {"puppet": 1}, "1": {"puppet": 1}})
    await asyncio.gather(node.router.remove_pool(first), node.router.remove_pool(first))
    gate.open()
    assert (points(await held), points(await queued)) == (counting(0), counting(10))

    _, orphan = await stage.hold()
    await node.router.remove_pool(next(pool for pool in stage.pools if pool is not first))
    with pytest.raises(Unavailable, match="No worker is left"):
        await orphan
    assert not node.health().ready


async def test_a_model_that_no_pool_can_load_is_tried_once_on_each(stage, caplog):
    node = await stage.start(num_pools=2)
    stage.cue("puppet").write_text("raise")
    with pytest.raises(InvalidModel):
        await node.forecast(ask(0))
    assert [caplog.text.count(f"cannot be loaded on {device}.") for device in ("cpu", "1")] == [1, 1]


async def test_a_request_cancelled_while_its_pool_restarts_never_runs(stage):
    node = await stage.start()
    gate, held = await stage.hold()
    os.kill(stage.pools[0].link.pid, signal.SIGKILL)
    await until(lambda: not node.health().ready)
    held.cancel()
    gate.open()
    await node.forecast(ask(1))
    assert stage.count("rows", model="puppet") == 1


async def test_clients_take_turns_at_the_statistical_workers(stage):
    await stage.start(num_pools=0, statistical_workers=1)
    gate, held = await stage.hold(model="fitted", client="heavy")
    order = []
    tasks = [await stage.send(ask(0, model="fitted", client=client)) for client in ["heavy"] * 10 + ["light"]]
    for task in tasks:
        task.add_done_callback(order.append)
    gate.open()
    await asyncio.gather(held, *tasks)
    assert order.index(tasks[-1]) <= 1


async def test_idle_models_loaded_on_demand_make_room_and_a_model_that_cannot_fit_is_refused(stage):
    node = await stage.start(memory_limit_mib=210)
    for model in "one", "two":
        await stage.register(model, mib=100)
    await node.forecast(ask(0, model="one"))
    assert points(await node.forecast(ask(0, model="two"))) == counting(0)
    assert node.loaded_models() == {"cpu": {"two": 1}}

    await node.load_model("two")
    with pytest.raises(OutOfMemory, match=r"needs 120 MiB to load, and \d+ MiB are free"):
        await node.forecast(ask(0, model="one"))
    assert points(await node.forecast(ask(1, model="two"))) == counting(1)
    await node.unload_model("two")
    assert points(await node.forecast(ask(2, model="one"))) == counting(2)


async def test_a_model_that_is_given_a_device_leaves_the_one_that_it_came_to_by_itself(stage):
    node = await stage.start(num_pools=2)
    await node.forecast(ask(0))
    (other,) = (pool for pool in stage.pools if not pool.placements)
    await node.load_model("puppet", [other.device])
    gate, held = await stage.hold()
    queued = await stage.send(ask(1))
    assert len(other.jobs) == 2
    gate.open()
    await asyncio.gather(held, queued)


async def test_a_load_onto_a_device_of_the_wrong_kind_is_refused_at_once(stage):
    node = await stage.start(num_pools=2)
    with pytest.raises(InvalidInput, match="runs only on the device cpu, not on 1"):
        node.start_loading("fitted", ["1"])


async def test_a_job_leaves_at_once_only_for_a_pool_with_nothing_to_do(stage, monkeypatch):
    node = await stage.start()
    await node.forecast(ask(0))
    queued, enqueue = [], node.router.enqueue
    monkeypatch.setattr(node.router, "enqueue", lambda job: (queued.append(job), enqueue(job)))
    gate, held = await stage.hold()
    assert not queued
    second = await stage.send(ask(10))
    assert len(queued) == 1
    gate.open()
    assert (points(await held), points(await second)) == (counting(0), counting(10))
