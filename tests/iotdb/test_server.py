"""Connections that idle, dribble, flood or vanish, and who may connect at all."""

import asyncio
import gc
import resource
import socket
import ssl
import threading
import tracemalloc
from contextlib import ExitStack, suppress
from ipaddress import ip_network

import numpy as np
import psutil
import pytest
import trustme
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ainode.config import MIB
from ainode.errors import InvalidSetting, Unavailable
from tests.support.waiting import eventually
from tests.support.wire import OK, Client, Long, ThriftError, frame, read_block, sized, write_block

HEARTBEAT = frame("getAIHeartbeat", {1: Long(1), 2: False})
SERIES = np.sin(np.arange(256) / 7)


def announce(num_bytes):
    """The start of a message that is still to come."""
    return num_bytes.to_bytes(4) + b"\x80"


def assert_closed(client):
    with pytest.raises((ConnectionError, ssl.SSLError)):
        client.receive()


def assert_serves(port, **options):
    with Client(port, **options) as client:
        assert client.heartbeat() == "Running"
        assert client.forecast("timer_xl", SERIES, 8).shape == (8,)


@pytest.fixture
def clients():
    """Opens connections that last until the end of the test."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    with ExitStack() as stack:
        yield lambda port, count: [stack.enter_context(Client(port)) for _ in range(count)]


@pytest.fixture
def held_forecasts(host, monkeypatch):
    """Keeps forecasts from ending, as a very busy pool would. Gives those that have begun, and those cancelled."""
    begun, cancelled = [], threading.Event()

    async def forecast(request):
        begun.append(request)
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    monkeypatch.setattr(host.node, "forecast_block", forecast)
    return begun, cancelled


def test_calls_are_answered_in_order_however_their_bytes_arrive(client):
    forecast = frame("forecast", {1: "timer_xl", 2: write_block(SERIES), 3: 8}, sequence=1)
    stream = forecast + frame("showAIDevices", sequence=2) + frame("showAIDevices", sequence=3)
    for piece in (stream[:1], stream[1:4], stream[4:5], stream[5:-7], stream[-7:]):
        client.socket.sendall(piece)
    replies = [client.receive() for _ in range(3)]
    assert [sequence for sequence, _ in replies] == [1, 2, 3]
    assert read_block(replies[0][1][2][0]).shape == (8,)


def test_a_message_of_many_megabytes_is_served(client):
    assert client.forecast("naive_forecaster", np.arange(1_500_000.0), 2).tolist() == [1_499_999] * 2


@pytest.mark.parametrize(
    "garbage",
    [
        pytest.param(b"GET / HTTP/1.1\r\n\r\n", id="HTTP"),
        pytest.param(b"\xff\xff\xff\xff", id="a negative size"),
        pytest.param((MIB + 1).to_bytes(4), id="a size past the limit, before any of the body"),
        pytest.param((1000).to_bytes(4) + b"x", id="no protocol, before the rest of the body"),
        pytest.param(bytes(4), id="an empty frame"),
        pytest.param(sized(HEARTBEAT[4:-9]), id="a message cut short"),
        pytest.param(frame("getAIHeartbeat", kind=2), id="a reply"),
        pytest.param(sized(frame("forecast", {})[4:-2] + b"\x0c\0\x09" * 100_000), id="deep nesting"),
    ],
)
def test_garbage_costs_only_its_own_connection(serve, clients, garbage, caplog):
    bystander, sender = clients(serve(max_message_mib=1).port, 2)
    sender.socket.sendall(garbage)
    assert_closed(sender)
    assert bystander.heartbeat() == "Running"
    assert "Closed a Thrift connection from 127.0.0.1" in caplog.text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(damage=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_call_is_answered_or_dropped_and_never_an_internal_error(client, caplog, damage):
    payload = bytearray(frame("forecast", {1: "naive_forecaster", 2: write_block([1, 2]), 3: 2})[4:])
    for position, byte in damage:
        payload[position % len(payload)] = byte
    with Client(client.socket.getpeername()[1]) as sender, suppress(ConnectionError):
        sender.socket.sendall(sized(payload))
        sender.socket.recv(1)
    assert client.heartbeat() == "Running"
    assert not [record for record in caplog.records if record.exc_info]


def test_a_thousand_idle_or_dribbling_connections_hold_up_nothing_and_take_little_memory(serve, clients):
    port = serve().port
    assert_serves(port)
    process = psutil.Process()
    memory, threads = process.memory_info().vms, process.num_threads()
    crowd = clients(port, 1000)
    for client in crowd[::2]:
        client.socket.sendall(announce(200 * MIB))
    for _ in range(3):
        for client in crowd[::2]:
            client.socket.sendall(b"\0")
        assert_serves(port)
    assert process.memory_info().vms - memory < 100 * MIB
    assert process.num_threads() <= threads
    assert crowd[1].heartbeat() == "Running"


def test_when_unfinished_messages_fill_their_room_the_largest_goes(serve, clients):
    large, small = clients(serve(max_queued_mib=1).port, 2)
    small.socket.sendall(HEARTBEAT[:-1])
    with suppress(ConnectionError):
        large.socket.sendall(announce(100 * MIB) + bytes(MIB))
    assert_closed(large)
    small.socket.sendall(HEARTBEAT[-1:])
    assert small.receive()[1][2] == b"Running"


def test_a_message_must_arrive_within_the_deadline_but_a_connection_may_idle(serve, clients):
    idle, slow = clients(serve(request_timeout_s=0.2).port, 2)
    assert idle.heartbeat() == "Running"
    slow.socket.sendall(HEARTBEAT[:-1])
    assert_closed(slow)
    assert idle.heartbeat() == "Running"


def test_a_caller_that_never_reads_is_dropped(serve, clients, caplog):
    (deaf,) = clients(serve(request_timeout_s=1).port, 1)
    deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    # The reply repeats the method's name, so a long one soon fills the socket.
    with suppress(ConnectionError):
        deaf.socket.sendall(frame("x" * MIB) * 16)
    eventually(lambda: "or to read a reply" in caplog.text)


def test_a_caller_that_sends_without_waiting_is_not_read_from(serve, clients, held_forecasts):
    front = serve()
    (eager,) = clients(front.port, 1)
    eager.send("forecast", {1: "sundial", 2: write_block(SERIES), 3: 8})
    eager.socket.settimeout(0.5)
    with pytest.raises(TimeoutError):
        eager.socket.sendall(HEARTBEAT * 1_000_000)
    assert front._server.buffered_bytes < MIB


def test_an_unread_reply_counts_as_the_nodes_memory_and_the_calls_behind_it_are_all_answered(host, serve, clients):
    (slow,) = clients(serve().port, 1)
    counted = host.node._intake._admission
    # The reply repeats the method's name.
    sending = threading.Thread(target=slow.socket.sendall, args=[frame("x" * 16 * MIB) + HEARTBEAT * 5000])
    sending.start()
    eventually(lambda: counted.num_bytes > 4 * MIB)
    with pytest.raises(ThriftError, match="no method"):
        slow.receive()
    assert {slow.receive()[1][2] for _ in range(5000)} == {b"Running"}
    sending.join()
    assert counted.num_bytes == 0


def test_at_the_connection_limit_the_longest_idle_makes_room(serve, clients):
    port = serve(max_connections=2).port
    used, unused = clients(port, 2)
    for client in (unused, used):
        assert client.heartbeat() == "Running"
    assert clients(port, 1)[0].heartbeat() == "Running"
    assert_closed(unused)
    assert used.heartbeat() == "Running"


def test_at_the_connection_limit_a_running_call_is_never_dropped(serve, clients, held_forecasts):
    begun, cancelled = held_forecasts
    port = serve(max_connections=1).port
    clients(port, 1)[0].send("forecast", {1: "sundial", 2: write_block(SERIES), 3: 8})
    eventually(lambda: begun)
    assert_closed(clients(port, 1)[0])
    assert not cancelled.is_set()


def test_heartbeats_pass_waiting_forecasts_and_hanging_up_cancels_one(serve, clients, held_forecasts):
    begun, cancelled = held_forecasts
    monitor, *callers = clients(serve(request_timeout_s=45).port, 101)
    for caller in callers:
        caller.send("forecast", {1: "sundial", 2: write_block(SERIES), 3: 8})
    eventually(lambda: len(begun) == 100)
    assert (begun[0].client, begun[0].timeout_s) == ("127.0.0.1", 45)
    assert monitor.heartbeat() == "Running"
    assert not cancelled.is_set()
    callers[0].close()
    assert cancelled.wait(30)


@pytest.fixture
def kept_bytes():
    """Gives the bytes that were allocated during the test and are still held, with no garbage collector to help."""
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize("model", ["unknown", "timer_xl"])
def test_a_refused_call_frees_its_message_at_once(client, kept_bytes, model):
    client.send("forecast", {1: model, 2: write_block(np.full(500_000, np.nan)), 3: 8})
    assert client.receive()[1][1][1] != OK
    eventually(lambda: kept_bytes() < 2 * MIB)


def test_hanging_up_frees_the_message_at_once(client, kept_bytes, held_forecasts):
    begun, _ = held_forecasts
    client.send("forecast", {1: "timer_xl", 2: write_block(np.ones(500_000)), 3: 8})
    eventually(lambda: begun)
    begun.clear()
    client.close()
    eventually(lambda: kept_bytes() < 2 * MIB)


def test_only_allowed_addresses_may_call(serve, clients, caplog):
    assert_serves(serve(rpc_allowed_clients=(ip_network("::1"), ip_network("127.0.0.0/30"))).port)
    assert_closed(clients(serve(rpc_allowed_clients=(ip_network("127.0.0.2"),)).port, 1)[0])
    assert "not among ain_rpc_allowed_clients" in caplog.text


def test_a_busy_port_is_named(serve):
    port = serve().port
    with pytest.raises(Unavailable, match=f"127.0.0.1:{port}: Address already in use"):
        serve(rpc_port=port)


class TestTLS:
    authority = trustme.CA()

    @pytest.fixture
    def files(self, tmp_path):
        issued = self.authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        issued.private_key_pem.write_to_path(tmp_path / "key.pem")
        self.authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        return {"thrift_ssl_cert_file": tmp_path / "cert.pem", "thrift_ssl_key_file": tmp_path / "key.pem"}

    def caller(self, signed_by=None):
        context = ssl.create_default_context()
        self.authority.configure_trust(context)
        if signed_by:
            signed_by.issue_cert("datanode").configure_cert(context)
        return context

    def test_the_stock_keys_turn_it_on(self, serve, files):
        port = serve(**files).port
        assert_serves(port, tls=self.caller())
        with pytest.raises(ConnectionError):
            assert_serves(port)

    def test_with_an_authority_callers_need_its_certificate(self, serve, files, tmp_path):
        port = serve(**files, thrift_ssl_ca_file=tmp_path / "ca.pem").port
        assert_serves(port, tls=self.caller(self.authority))
        for stranger in (None, trustme.CA()):
            with pytest.raises((ConnectionError, ssl.SSLError)):
                assert_serves(port, tls=self.caller(stranger))

    def test_a_bad_file_or_half_a_setting_is_named(self, serve, files):
        with pytest.raises(InvalidSetting, match="needs ain_thrift_ssl_cert_file"):
            serve(thrift_ssl_key_file=files["thrift_ssl_key_file"])
        files["thrift_ssl_key_file"].write_text("not a key")
        with pytest.raises(InvalidSetting, match=r"ain_thrift_ssl_key_file=\S+key.pem"):
            serve(**files)
