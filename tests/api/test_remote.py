import asyncio
import socket
from contextlib import aclosing

import numpy as np
import pytest

from ainode import AinodeError, ForecastRequest, Series
from ainode.api.remote import RemoteNode
from ainode.errors import DeadlineExceeded, Forbidden, InvalidInput, Unauthorized, Unavailable
from ainode.forecasts import Chunk, join_chunks
from tests.support.http import serving, wave
from tests.support.paths import TIMER_TINY
from tests.support.waiting import until

ENDLESS = ForecastRequest([Series(wave(200, n)) for n in range(100)], 10_000, "timer_tiny")


@pytest.fixture(scope="module")
async def remote(node):
    settings = {"http_api_keys": ("user",), "http_admin_keys": ("admin",), "model_sources": (str(TIMER_TINY),)}
    async with serving(node, **settings) as client:
        connected = RemoteNode(str(client.base_url), "admin")
        yield connected
        await connected.close()


def bits(forecast):
    lines = {None: forecast.forecast, **forecast.quantiles}
    return forecast.id, {level: (line.dtype, line.shape, line.tobytes()) for level, line in lines.items()}


@pytest.mark.parametrize(
    "series",
    [
        Series(np.where(np.arange(90) % 7, 1e9 + wave(90) / 3, np.nan), 'odd\u2028"id"\n\ndata: '),
        Series([wave(50), wave(50, 1)], None, {"price": wave(50, 2)}, {"price": [1, None, 3]}, "salt"),
        Series(wave(30_000) * 1e-300),
    ],
    ids=["missing", "covariates", "long"],
)
async def test_the_numbers_are_the_nodes_own_to_the_bit(node, remote, series):
    request = ForecastRequest([series], np.int64(3), "chronos2_tiny", [1 / 3, "0.9"], {"context_length": np.int64(64)})
    [wanted], [made] = await node.forecast(request), await remote.forecast(request)
    assert bits(made) == bits(wanted)
    assert bits(join_chunks([chunk async for chunk in remote.stream(request)])) == bits(wanted)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "absent"},
        {"horizon": 2.5},
        {"horizon": 2**40},
        {"quantiles": [2]},
        {"options": {"seed": "x"}},
        {"options": {"lower_bound": np.float32("nan")}},
        {"series": []},
        {"timeout_s": -1},
    ],
    ids=str,
)
async def test_the_errors_are_the_nodes_own(node, remote, change):
    request = ForecastRequest(**{"series": [Series(wave(50))], "horizon": 3, "model": "chronos2_tiny"} | change)
    found = []
    for work in (node.forecast(request), remote.forecast(request), anext(remote.stream(request))):
        with pytest.raises(AinodeError) as raised:
            await work
        found.append((type(raised.value), raised.value.field))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("model", ["", "..", "a/load", "a?b#c"])
async def test_any_model_id_reaches_the_node(node, remote, model):
    with pytest.raises(AinodeError) as wanted:
        await node.capabilities(model)
    with pytest.raises(type(wanted.value)) as raised:
        await remote.capabilities(model)
    assert raised.value.message == wanted.value.message


async def test_leaving_a_stream_or_cancelling_a_call_cancels_the_work(node, remote):
    before = node.metrics.value("ainode_errors_total", code="cancelled")
    async with aclosing(remote.stream(ENDLESS)) as chunks:
        assert not (await anext(chunks)).last
    await until(lambda: not node.metrics.value("ainode_queue_depth"))
    call = asyncio.create_task(remote.forecast(ENDLESS))
    await until(lambda: node.metrics.value("ainode_queue_depth"))
    call.cancel()
    await until(lambda: not node.metrics.value("ainode_queue_depth"))
    assert node.metrics.value("ainode_errors_total", code="cancelled") == before + 2


@pytest.mark.parametrize(("error", "problem"), [(DeadlineExceeded("Too late."), "Too late"), (None, "last chunk")])
async def test_a_stream_that_breaks_off_raises_after_its_chunks(node, remote, monkeypatch, error, problem):
    async def breaking(_):
        yield Chunk(0, None, 0, np.ones(2), {}, last=False)
        if error:
            raise error

    monkeypatch.setattr(node, "stream", breaking)
    chunks = remote.stream(ForecastRequest([Series([1])], 4))
    assert (await anext(chunks)).forecast.tolist() == [1, 1]
    with pytest.raises(type(error) if error else Unavailable, match=problem):
        await anext(chunks)


async def test_models_are_managed(node, remote):
    await remote.register_model("guest", TIMER_TINY)
    await remote.load_model("guest", ["cpu"])
    assert await remote.models() == await node.models()
    assert "guest" in node.loaded_models()["cpu"]
    assert await remote.capabilities("chronos2_tiny") == await node.capabilities("chronos2_tiny")
    await remote.unload_model("guest")
    assert "guest" not in node.loaded_models()["cpu"]
    await remote.drop_model("guest")
    assert "guest" not in [model.id for model in await node.models()]


@pytest.mark.parametrize(("key", "error"), [(None, Unauthorized), ("user", Forbidden)])
async def test_the_key_decides_what_is_allowed(remote, key, error):
    other = RemoteNode(remote.url, key)
    with pytest.raises(error):
        await other.load_model("timer_tiny")
    await other.close()


async def test_a_port_that_is_silent_or_closed_gives_an_error():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        silent = RemoteNode(f"user:hush@127.0.0.1:{port.getsockname()[1]}", timeout_s=0.05)
        with pytest.raises(Unavailable, match=r"Cannot reach the node at http://127\.0\.0\.1"):
            await silent.models()
        port.listen()
        with pytest.raises(DeadlineExceeded, match="has not answered"):
            await silent.models()
    await silent.close()
    with pytest.raises(Unavailable, match="closed"):
        await silent.models()


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "127.0.0.1:99999"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InvalidInput, match="url must be like"):
        RemoteNode(url)
