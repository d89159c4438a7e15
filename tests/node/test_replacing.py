"""A model is replaced under its id, and no request fails."""

import asyncio
import os
import signal

import pytest

from ainode.node.catalogue.catalogue import Catalogue
from tests.support.puppet import ROUND
from tests.support.stage import ask, counting, points
from tests.support.waiting import until


def replaced_files(node):
    return list((node.settings.models_dir / ".replaced").glob("*"))


async def only_the_newest_is_left(node):
    await until(lambda: len(node.router.placements("puppet")) <= 1 and not replaced_files(node))


@pytest.mark.parametrize("by", ["the node", "another process"])
async def test_under_load_each_request_gets_one_version_whole_and_none_older_than_it_should(stage, monkeypatch, by):
    node = await stage.start(result_cache_mib=1, share_identical_requests=True)
    if by == "another process":  # The node is not told, and finds the change on the disk.
        monkeypatch.setattr(
            node, "register_model", lambda *given: asyncio.to_thread(Catalogue(node.settings).add, *given)
        )
    newest, seen, horizon = 0, set(), 3 * ROUND

    async def client(number):
        while newest is not None:
            oldest_allowed, lasts = newest, range(number % 2 * 9 + 1)
            answer = points(await node.forecast(ask(*lasts, horizon=horizon)))
            offset = int(answer[0]) - 1
            assert offset >= oldest_allowed
            assert answer == [value for last in lasts for value in counting(offset + last, horizon)]
            seen.add(offset)
            await asyncio.sleep(0.001)

    clients = asyncio.gather(*map(client, range(6)))
    for offset in range(100, 1300, 100):
        await stage.register("puppet", offset=offset, replace=True)
        newest = offset
        if offset % 300 == 0:  # Two of three versions are replaced again at once.
            await until(lambda: newest in seen or clients.done())  # noqa: B023
    newest = None
    await clients
    await only_the_newest_is_left(node)


async def test_a_running_request_finishes_on_the_old_weights_even_if_its_pool_dies(stage):
    node = await stage.start()
    gate, running = await stage.hold(*range(40), horizon=2 * ROUND)
    await stage.register("puppet", offset=100, replace=True)
    later = await stage.send(ask(0))
    os.kill(stage.pools[0].link.pid, signal.SIGKILL)
    gate.open()
    assert points(await running) == [value for last in range(40) for value in counting(last, 2 * ROUND)]
    assert points(await later) == counting(100)
    await only_the_newest_is_left(node)


async def test_a_request_whose_model_is_replaced_while_it_loads_gets_the_old_one(stage):
    node = await stage.start()
    await until(lambda: stage.pools[0].ready)
    stage.cue("puppet").write_text("wait")
    waiting = await stage.send(ask(0))
    await until(lambda: node.router.placements("puppet"))
    await stage.register("puppet", offset=100, replace=True)
    stage.cue("puppet").unlink()
    assert points(await waiting) == counting(0)
    assert points(await node.forecast(ask(0))) == counting(100)


async def test_a_model_that_was_given_a_device_is_loaded_there_again(stage):
    node = await stage.start(num_pools=2)
    await node.load_model("puppet", ["1"])
    ((_, old),) = node.router.placements("puppet")
    await stage.register("puppet", offset=100, replace=True)
    await until(lambda: old.state == "gone" and node.loaded_models()["1"])
    ((pool, new),) = node.router.placements("puppet")
    assert (pool.device, new.pinned) == ("1", True)


@pytest.mark.slow
async def test_without_memory_for_both_new_requests_wait_until_the_old_model_has_gone(stage):
    node = await stage.start(memory_limit_mib=210)
    await stage.register("puppet", offset=1, mib=100, replace=True)
    await node.load_model("puppet")
    stream = node.stream(ask(*range(5000)))  # It is not read to its end, so it holds the old model.
    await anext(stream)
    await stage.register("puppet", offset=100, mib=100, replace=True)
    later = await stage.send(ask(0))
    await until(lambda: any(each.successor == "waiting" for _, each in node.router.placements("puppet")))
    await stream.aclose()
    assert points(await later) == counting(100)
    await stage.register("puppet", offset=200, mib=100, replace=True)
    assert points(await node.forecast(ask(0))) == counting(200)
