"""Answers that nobody reads."""

import asyncio
import json

import pytest

from ainode.config import MIB
from ainode.http import delivery
from tests.support.http import ARROW, connect, failure, post, serving
from tests.support.stage import stage  # noqa: F401
from tests.support.waiting import until

LEVELS = [number / 100 for number in range(1, 100)]
ANSWER_BYTES = 8 * 2 * 10_000 * 100
PLAIN = {"model": "naive_forecaster", "horizon": 10_000, "quantiles": LEVELS, "series": [{"values": [1, 3, 2]}] * 2}
NIXTLA = {
    "model": "naive_forecaster",
    "h": 10_000,
    "level": [*range(1, 51)],
    "series": {"y": [1, 3] * 2, "sizes": [2, 2]},
}
BACKTEST = PLAIN | {"models": ["seasonal_naive"], "windows": 1, "series": [{"values": [1 / 3, 3, 2] * 3400}] * 2}
AS_ARROW = b"\r\nAccept: %b\r\n\r\n" % ARROW.encode()
REQUESTS = {
    "json": post(PLAIN),
    "arrow": post(PLAIN).replace(b"\r\n\r\n", AS_ARROW),
    "stream": post(PLAIN | {"stream": True}),
    "nixtla": post(NIXTLA, "/v2/forecast"),
    "backtest": post(BACKTEST, "/v1/backtest"),
}


def counted(node):
    return node.metrics.value("ainode_queued_bytes")


async def test_an_answer_counts_until_it_is_sent(stage):  # noqa: F811
    node = await stage.start(num_pools=0, max_queued_mib=28)
    async with serving(node) as client:
        for name, request in REQUESTS.items():
            reader, writer = await connect(client, request)
            assert b"200 OK" in await reader.readline(), name
            await until(lambda: not node.metrics.value("ainode_queue_depth"))
            await until(lambda: counted(node) >= ANSWER_BYTES)
            await asyncio.sleep(0.1)
            # A stream also holds the text of the chunk that it is sending.
            assert ANSWER_BYTES <= counted(node) < (2.4 if name == "stream" else 1.2) * ANSWER_BYTES, name
            assert failure(await client.post("/v1/forecast", json=PLAIN))[:2] == (429, "overloaded")
            writer.transport.abort()
            await until(lambda: not counted(node))
        read = await client.post("/v1/forecast", content=json.dumps(PLAIN), headers={"Accept": ARROW})
        assert len(read.content) > ANSWER_BYTES
        await until(lambda: not counted(node))


@pytest.mark.parametrize("name", ["json", "arrow", "stream"])
async def test_a_reader_that_only_nibbles_is_cut_off(node, monkeypatch, name):
    monkeypatch.setattr(delivery, "MIN_BYTES_PER_S", 1000 * MIB)
    async with serving(node, request_timeout_s=0.2) as client:
        reader, writer = await connect(client, REQUESTS[name])
        assert b"200 OK" in await reader.readline()
        async with asyncio.timeout(30):
            while counted(node):
                await reader.read(100)
                await asyncio.sleep(0.01)
        writer.transport.abort()
