"""Statements about devices in a node's first seconds, before it knows which devices there are."""

import asyncio

import pytest

from ainode.iotdb import IoTDBFrontEnd
from tests.support.stage import stage  # noqa: F401
from tests.support.waiting import until
from tests.support.wire import Client


@pytest.mark.parametrize(
    ("method", "request_", "code"),
    [
        ("loadModel", {1: "puppet", 2: ["999"]}, 1508),
        ("loadModel", {1: "puppet", 2: ["1"]}, 200),
        ("unloadModel", {1: "puppet", 2: ["1"]}, 200),
        ("showLoadedModels", {1: ["1"]}, 200),
        ("showAIDevices", None, 200),
    ],
)
async def test_they_wait_for_the_devices(stage, monkeypatch, method, request_, code):  # noqa: F811
    found = asyncio.Event()

    async def find_pools(router, settings):
        await found.wait()
        await stage.find_pools(router, settings)

    def call():
        with Client(front.port) as client:
            return client.call(method, request_)

    monkeypatch.setattr("ainode.node.node.find_pools", find_pools)
    starting = asyncio.create_task(stage.start(num_pools=2, rpc_port=0))
    await until(lambda: stage.node and stage.node.router.pools)
    front = IoTDBFrontEnd(stage.node, lambda: None)
    await front.start()
    reply = asyncio.create_task(asyncio.to_thread(call))
    early, _ = await asyncio.wait([reply], timeout=0.2)
    found.set()
    result, _ = await asyncio.gather(reply, starting)
    await front.close()
    assert not early
    assert (result[1] if isinstance(result[1], int) else result[1][1]) == code
