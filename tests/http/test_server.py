import asyncio
import gc
from contextlib import suppress

import pytest
import trustme

from ainode.api.remote import RemoteNode
from ainode.errors import InvalidSetting, Unavailable
from ainode.http import connection
from tests.support.http import connect, failure, post, post_head, question, read_reply, serving
from tests.support.waiting import until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def read_to_end(reader):
    received = bytearray()
    async with asyncio.timeout(60):
        with suppress(ConnectionResetError):
            while piece := await reader.read(2**20):
                received += piece
    return received


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"\x00\x01 no HTTP\r\n\r\n", 400), (b"GET /health HTTP/1.1\r\nLong: " + b"x" * 70_000, 413)],
    ids=["garbage", "endless header"],
)
async def test_a_bad_head_costs_only_its_own_connection(client, data, status):
    reader, writer = await connect(client, data)
    assert failure(await read_reply(reader))[0] == status
    assert await read_to_end(reader) == b""
    writer.close()
    assert (await client.get("/health")).is_success


@pytest.mark.parametrize("data", [b"", b"GET /hea", HEALTH + b"GET /hea"])
async def test_a_peer_that_never_completes_a_request_is_dropped(client, monkeypatch, data):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_S", 0.1)
    reader, writer = await connect(client, data)
    assert (await read_to_end(reader)).count(b"200 OK") == data.count(HEALTH)
    writer.close()


async def test_a_peer_that_never_reads_its_reply_is_dropped(client, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_S", 0.1)
    body = question(models=["seasonal_naive"], series=[{"values": [1 / 3, 1 / 7] * 1000}], horizon=500, step=1)
    reader, writer = await connect(client, post(body | {"windows": 250}, "/v1/backtest"))
    await reader.readuntil(b"200 OK")
    async with asyncio.timeout(60):
        # Writing to a dropped connection fails, and reads nothing from it.
        while not writer.is_closing():
            writer.write(b"\r\n")
            await asyncio.sleep(0.05)


async def test_pipelined_requests_are_answered_in_order_whatever_their_sizes(client):
    horizons = range(1, 41)
    bodies = [question(horizon=horizon, series=[{"values": [1, 2] * horizon**2}]) for horizon in horizons]
    reader, writer = await connect(client, b"".join(post(body) + HEALTH * 3 for body in bodies))
    for horizon in horizons:
        assert len((await read_reply(reader)).json()["forecasts"][0]["forecast"]) == horizon
        assert [(await read_reply(reader)).json()["alive"] for _ in range(3)] == [True] * 3
    writer.write(HEALTH)
    assert (await read_reply(reader)).is_success
    writer.close()


@pytest.fixture
def held_forecasts(node, monkeypatch):
    """Forecasts that never end, as on a very busy pool. Gives the requests that are waiting."""
    waiting = []

    async def forecast_block(request):
        waiting.append(request)
        try:
            await asyncio.Future()
        finally:
            waiting.pop()

    monkeypatch.setattr(node, "forecast_block", forecast_block)
    return waiting


def connections_with_a_backlog():
    return [e for e in gc.get_objects() if issubclass(type(e), connection.BoundedConnection) and e.pipeline]


@pytest.mark.parametrize("first", [HEALTH, post(question())], ids=["replies unread", "behind a forecast"])
async def test_a_peer_that_sends_without_reading_is_not_read_from(node, held_forecasts, monkeypatch, first):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_S", 5)
    async with serving(node) as client:
        _, writer = await connect(client, first + b"GET /openapi.json HTTP/1.1\r\n\r\n" * 600_000)
        await client.get("/openapi.json")
        await until(connections_with_a_backlog)
        (flooded,) = connections_with_a_backlog()
        await asyncio.sleep(0.3)  # Time for the backlog to grow, if it were going to.
        assert len(flooded.pipeline) < 50
        assert len(flooded._unparsed) <= 256 * 1024
        assert writer.transport.get_write_buffer_size() > 0
        assert (await client.get("/health")).is_success
        writer.transport.abort()
    await until(lambda: not held_forecasts)


async def test_hanging_up_cancels_the_running_request_of_a_pipeline(client, held_forecasts):
    _, writer = await connect(client, post(question()) + HEALTH)
    await until(lambda: held_forecasts)
    writer.close()
    await until(lambda: not held_forecasts)


async def test_at_the_limit_an_idle_connection_makes_room_and_a_busy_one_does_not(node):
    async with serving(node, max_connections=2) as client:
        busy = post_head(10).replace(b"\r\n\r\n", b"\r\nExpect: 100-continue\r\n\r\n")
        idle_reader, idle = await connect(client, HEALTH)
        await read_reply(idle_reader)
        writers = [idle]
        for _ in range(2):
            reader, writer = await connect(client, busy)
            await reader.readuntil(b"100 Continue")
            writers.append(writer)
        assert await read_to_end(idle_reader) == b""
        reader, writer = await connect(client)
        refused = await read_reply(reader)
        assert (failure(refused)[0], refused.headers["retry-after"]) == (429, "1")
        for each in (writer, *writers):
            each.close()


async def test_tls_serves_only_a_client_that_trusts_it(node, tmp_path):
    authority, files = trustme.CA(), {name: tmp_path / name for name in ("ca", "cert", "key")}
    issued = authority.issue_cert("127.0.0.1")
    for blob, name in [
        (authority.cert_pem, "ca"),
        (issued.cert_chain_pems[0], "cert"),
        (issued.private_key_pem, "key"),
    ]:
        blob.write_to_path(files[name])
    async with serving(node, http_ssl_cert_file=files["cert"], http_ssl_key_file=files["key"]) as client:
        url = str(client.base_url)
        trusting = RemoteNode(url, ca_file=files["ca"])
        assert (await trusting.capabilities("chronos2_tiny")).covariates
        await trusting.close()
        for other, problem in [(url, "CERTIFICATE_VERIFY_FAILED"), (url.replace("https", "http"), "Cannot reach")]:
            refused = RemoteNode(other)
            with pytest.raises(Unavailable, match=problem):
                await refused.models()
            await refused.close()


@pytest.mark.parametrize("setting", ["http_ssl_cert_file", "http_ssl_key_file"])
async def test_half_a_tls_setting_never_falls_back_to_plain_text(node, tmp_path, setting):
    (tmp_path / "pem").write_text("not a certificate")
    with pytest.raises(InvalidSetting, match="ain_http_ssl_cert_file"):
        async with serving(node, **{setting: tmp_path / "pem"}):
            pass
