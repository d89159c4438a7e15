"""`ainode serve` as a real process: its ports, its lock and its signals."""

import json
import resource
import signal
import socket
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest

from tests.support.http import post_head, question, wave
from tests.support.nodes import make_home
from tests.support.server import Server
from tests.support.waiting import eventually
from tests.support.wire import Client

slow = pytest.mark.slow


def long_stream(server, num_series):
    series = [{"values": wave(200, n).tolist()} for n in range(num_series)]
    body = question(model="timer_tiny", horizon=10_000, series=series, stream=True)
    return httpx.stream("POST", f"{server.url}/v1/forecast", json=body, timeout=120)


def refusal(server):
    assert server.launch().process.wait(120) == 1
    assert "Traceback" not in server.log()
    return server.log().splitlines()[-1]


def test_both_ports_are_on_loopback_and_give_the_same_forecast(server):
    listening = {each.laddr for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"}
    assert listening == {("127.0.0.1", server.thrift_port), ("127.0.0.1", server.http_port)}
    [made] = httpx.post(f"{server.url}/v1/forecast", json=question(), timeout=120).json()["forecasts"]
    with Client(server.thrift_port) as thrift:
        np.testing.assert_array_equal(made["forecast"], thrift.forecast("chronos2_tiny", wave(96), 5))
    assert f"HTTP at {server.url}" in (server.home / "logs/ainode.log").read_text()


def test_a_second_node_on_the_same_home_is_refused(server):
    assert "Error: Another node is already running" in refusal(Server(server.home))
    assert int((server.home / "data/ainode/system/ainode.pid").read_text()) == server.pid


def test_a_second_node_with_a_system_folder_of_its_own_is_refused_the_homes_log(server, tmp_path):
    assert "give this one its own ain_logs_dir" in refusal(Server(server.home, system_dir=tmp_path))


@slow
def test_of_two_nodes_that_start_together_on_one_home_one_serves(tmp_path):
    both = [Server(tmp_path).launch() for _ in range(2)]
    try:
        eventually(lambda: all(each.process.poll() or "serves Thrift" in each.log() for each in both))
        (winner,), (loser,) = ([each for each in both if each.process.poll() == status] for status in (None, 1))
        assert "Another node is already running" in loser.log()
        assert int((tmp_path / "data/ainode/system/ainode.pid").read_text()) == winner.pid
    finally:
        for each in both:
            each.stop()


@slow
@pytest.mark.parametrize("name", ["http", "thrift"])
def test_a_second_node_on_the_same_port_is_refused(server, tmp_path, name):
    port = getattr(server, f"{name}_port")
    line = refusal(Server(tmp_path, f"--{name}-port", port))
    assert str(port) in line
    assert "in use" in line


@slow
def test_a_bad_flag_names_its_setting(tmp_path):
    assert "ain_precision must be one of" in refusal(Server(tmp_path, "--precision", "float8"))


@slow
def test_sigterm_refuses_new_requests_and_lets_running_ones_finish(tmp_path):
    with Server(make_home(tmp_path), drain_timeout_s=120) as server, long_stream(server, 30) as response:
        server.process.terminate()
        eventually(lambda: "Stopping" in server.log())
        with httpx.Client(base_url=server.url) as client:
            assert client.get("/health/ready").status_code == 503
            assert client.get("/health").json() | {"reason": ""} == {"alive": True, "ready": False, "reason": ""}
            assert client.post("/v1/forecast", json=question()).json()["code"] == "unavailable"
        chunks = [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line]
        assert sum(chunk["last"] for chunk in chunks) == 30
        assert server.process.wait(60) == 0
    assert not (tmp_path / "data/ainode/system/ainode.pid").exists()


@slow
@pytest.mark.parametrize(("drain_timeout_s", "second_signal"), [(0.1, False), (600, True)])
def test_a_drain_that_is_cut_short_ends_requests_with_an_error(tmp_path, drain_timeout_s, second_signal):
    with (
        Server(make_home(tmp_path), drain_timeout_s=drain_timeout_s) as server,
        long_stream(server, 500) as response,
        socket.create_connection(("127.0.0.1", server.http_port)) as stalled,
    ):
        stalled.sendall(post_head(100))
        server.process.terminate()
        if second_signal:
            eventually(lambda: "Stopping" in server.log())
            server.process.send_signal(signal.SIGINT)
        last_event = response.read().split(b"\n\n")[-2]
        assert last_event.startswith(b'event: error\ndata: {"code":"unavailable"')
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log()


@slow
def test_after_sigkill_no_child_is_left_and_the_next_start_works(tmp_path):
    with Server(make_home(tmp_path)) as first, socket.create_connection(("127.0.0.1", first.http_port)):
        children = psutil.Process(first.pid).children(recursive=True)
        assert children
        first.stop(signal.SIGKILL)
        eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in children), 10)
    with Server(tmp_path, http_port=first.http_port, rpc_port=first.thrift_port) as second:
        assert httpx.post(f"{second.url}/v1/forecast", json=question(), timeout=120).is_success


@slow
def test_keys_share_no_cached_work_and_never_reach_the_log(tmp_path):
    keys = ["first-secret", "second-secret"]
    with Server(make_home(tmp_path), http_api_keys=",".join(keys), log_level="DEBUG") as server:

        def hits_after_forecast(key):
            with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=120) as client:
                assert client.post("/v1/forecast", json=question()).is_success
                lines = client.get("/metrics").text.splitlines()
            return sum(float(line.split()[-1]) for line in lines if line.startswith("ainode_cache_hits_total"))

        assert [hits_after_forecast(key) for key in (*keys, keys[0])] == [0, 0, 1]
        httpx.get(f"{server.url}/v1/models?key={keys[0]}", headers={"Authorization": "Bearer wrong-secret"})
        httpx.get(f"{server.url}/%0Aforged")
    assert "unauthorized" in server.log()
    assert "secret" not in server.log()
    assert "\nforged" not in server.log()


@slow
def test_a_thousand_idle_and_dribbling_connections_keep_nobody_out(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
        server = stack.enter_context(Server(make_home(tmp_path)))
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        for number in range(1000):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.http_port)))
            connection.sendall([b"", b"POST /v1/fore", post_head(200_000_000) + b"{"][number % 3])
        assert httpx.post(f"{server.url}/v1/forecast", json=question(), timeout=120).is_success
        with Client(server.thrift_port) as thrift:
            assert thrift.heartbeat() == "Running"
        assert psutil.Process(server.pid).num_fds() > 1000


@slow
def test_a_full_queue_is_a_429_with_retry_after(tmp_path):
    with Server(make_home(tmp_path), max_queued_requests=1) as server, long_stream(server, 500):
        response = httpx.post(f"{server.url}/v1/forecast", json=question())
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
