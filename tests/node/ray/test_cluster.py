"""A node on a real Ray cluster: a bare head, and the one-processor hosts `a` and `b`."""

import asyncio
import fcntl
import io
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from ainode import ForecastRequest, Series
from ainode.engine.messages import Submit
from ainode.errors import DeadlineExceeded, ForecastFailed, Unavailable
from ainode.kernels import plain_kernels
from ainode.node.memory import measure_memory
from tests.support.lora import merged, write_adapter
from tests.support.native import load_on
from tests.support.nodes import TINY, direct, make_home, running_node
from tests.support.ray_cluster import LoopbackCluster
from tests.support.server import Server
from tests.support.waiting import until
from tests.support.wire import Client

pytestmark = pytest.mark.slow

MODEL = "timer_tiny"
IDS = {"a": b"0", "b": b"1"}
FATAL_HORIZON = 13
TRAP = f"""
import os
from ainode.models.base import Model
from ainode.models.timer_xl import TimerXLArchitecture

def arm(record=Model.record):
    Model.record = lambda self, row, *rest: (
        os.kill(os.getpid(), 9) if row.task.question.horizon == {FATAL_HORIZON} else record(self, row, *rest)
    )
    return TimerXLArchitecture()
"""


def sockets():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {(process.pid, each.laddr) for process in processes for each in process.net_connections()}


@pytest.fixture(scope="module")
def earlier_sockets():
    """What other tests have left open in this process, such as a connection to the hub."""
    return sockets()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, earlier_sockets):
    """Its hosts have a plug-in that kills the pool in the middle of any step for `FATAL_HORIZON`."""
    plugins = tmp_path_factory.mktemp("plugins")
    (plugins / "trap.py").write_text(TRAP)
    (plugins / "trap-1.dist-info").mkdir()
    (plugins / "trap-1.dist-info/METADATA").write_text("Name: trap\nVersion: 1\n")
    (plugins / "trap-1.dist-info/entry_points.txt").write_text("[ainode.architectures]\ntrap = trap:arm\n")
    with LoopbackCluster(PYTHONPATH=str(plugins)) as started:
        started.hosts = {name: started.add_host(name) for name in "ab"}
        yield started


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="class")
async def node(cluster, home):
    """It knows its home by a path that leads nowhere in any other process, so no worker can read a file there."""
    opened = os.open(home, os.O_RDONLY)
    descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 900)
    async with running_node(Path(f"/proc/self/fd/{descriptor}"), ray_address=cluster.address, threads=0) as started:
        await until(lambda: len(started.devices()) == 3)
        yield started
    os.close(opened)
    os.close(descriptor)
    assert not sys.modules["ray"].is_initialized()
    assert not everywhere(cluster, cluster.copies)


@pytest.fixture
def submitted(cluster, monkeypatch):
    """Counts the series sent to each host."""
    from ainode.node.ray.link import RayLink

    counts, send = Counter(), RayLink.send

    def counting(link, messages):
        counts[link._host.name] += sum(len(each.tasks) for each in messages if isinstance(each, Submit))
        send(link, messages)

    monkeypatch.setattr(RayLink, "send", counting)
    return counts


def request(count=1, horizon=24, model=MODEL, length=200, timeout_s=200):
    values = np.random.default_rng(count).normal(size=(count, length)).cumsum(axis=1)
    series = [Series(each, id=index) for index, each in enumerate(values)]
    return ForecastRequest(series, horizon, model, timeout_s=timeout_s)


def expected(values, horizon, model=MODEL):
    return direct(model).generate(values, horizon).forecast


def check(asked, forecasts):
    assert [each.id for each in forecasts] == [each.id for each in asked.series]
    for series, got in list(zip(asked.series, forecasts, strict=True))[:: 1 + len(forecasts) // 20]:
        wanted = expected(series.values, asked.horizon, asked.model)
        np.testing.assert_allclose(got.forecast, wanted, atol=1e-3 * series.values.std())


async def ask(node, *arguments, **options):
    asked = request(*arguments, **options)
    check(asked, await node.forecast(asked))


def everywhere(cluster, find):
    return [each for host in cluster.hosts.values() for each in find(host)]


class TestOneNode:
    async def test_each_host_with_processors_has_a_pool_and_the_node_has_none(self, node, cluster):
        assert node.devices() == {"cpu": "cpu", "0": "cpu", "1": "cpu"}
        assert {pool.kind for pool in node.router.pools if pool.device == "cpu"} == {"statistical"}
        await node.load_model(MODEL, ["0", "1"])
        assert [len(cluster.pools(host)) for host in cluster.hosts.values()] == [1, 1]
        assert all("1 threads" in pool.ready.kernels for pool in node.router.pools if pool.device != "cpu")
        assert all(list((cluster.folder / name / "home").rglob("profiles/*/*.json")) for name in "ab")

    async def test_the_memory_of_each_hosts_pool_is_reported(self, node, cluster):
        await node.load_model(MODEL, ["0", "1"])
        for name, host in cluster.hosts.items():
            reported = partial(node.metrics.value, "ainode_pool_memory_bytes", device=IDS[name].decode(), kind="cpu")
            while not reported():  # A busy host may miss a reading.
                await measure_memory(node.router.pools, node.metrics)
            assert reported() == pytest.approx(cluster.pools(host)[0].memory_info().rss, rel=0.2)

    async def test_everything_listens_on_loopback_only(self, node, earlier_sockets):
        addresses = {address.ip for _, address in sockets() - earlier_sockets}
        assert addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    async def test_a_model_is_copied_in_pieces_to_its_host_alone_and_removed_when_unloaded(
        self, node, cluster, monkeypatch
    ):
        monkeypatch.setattr("ainode.node.ray.link.FILE_PIECE_BYTES", 10_000)
        model, (a, b) = "chronos2_tiny", cluster.hosts.values()
        original = node.catalogue.fetch(model).weights
        assert subprocess.run(["test", "-e", original]).returncode, "another process can read the node's files"
        before = cluster.copies(a), cluster.copies(b)
        await node.load_model(model, ["1"])
        await ask(node, 3, model=model)
        (copy,) = set(cluster.copies(b)) - set(before[1])
        assert copy.read_bytes() == (TINY[model] / "model.safetensors").read_bytes()
        assert cluster.copies(a) == before[0]
        await node.unload_model(model)
        await until(lambda: cluster.copies(b) == before[1])

    async def test_an_adapter_is_sent_with_its_base_and_can_be_replaced(self, node, tmp_path):
        base, asked = TINY["chronos2_tiny"], request(model="tuned")
        for seed in 0, 1:
            folder = write_adapter(tmp_path / str(seed), base, "chronos2_tiny", seed)
            await node.register_model("tuned", folder, replace=True)
            (got,), values = await node.forecast(asked), asked.series[0].values
            wanted = load_on(merged(folder, base), plain_kernels()).generate(values, asked.horizon)
            np.testing.assert_allclose(got.forecast, wanted.forecast, atol=1e-3 * values.std())
        await node.drop_model("tuned")

    async def test_a_host_that_cannot_store_a_model_fails_that_load_alone(self, node, cluster):
        await node.load_model(MODEL, ["0", "1"])
        obstacle = cluster.copies(cluster.hosts["a"])[0].parents[1] / "draft"
        obstacle.touch()
        with pytest.raises(Unavailable, match=r"cannot be copied to a: .*File exists"):
            await node.load_model("sundial_tiny", ["0"])
        obstacle.unlink(missing_ok=True)
        await ask(node)

    async def test_a_large_request_is_spread_and_returned_in_order(self, node, submitted):
        await node.load_model(MODEL, ["0", "1"])
        await ask(node, 400, length=2000)  # Its messages are too large for one piece.
        assert submitted.total() == 400
        assert min(submitted["a"], submitted["b"]) >= 16

    async def test_a_stream_comes_in_order_and_adds_up_to_the_forecast(self, node):
        asked = request(horizon=400)
        chunks = [chunk async for chunk in node.stream(asked)]
        assert len(chunks) > 2
        assert [chunk.start for chunk in chunks[1:]] == list(np.cumsum([len(c.forecast) for c in chunks[:-1]]))
        (whole,) = await node.forecast(asked)
        np.testing.assert_allclose(np.concatenate([chunk.forecast for chunk in chunks]), whole.forecast, atol=1e-4)

    @pytest.mark.parametrize("ending", ["cancellation", "deadline"])
    async def test_work_that_nobody_waits_for_stops_on_the_hosts(self, node, ending):
        if ending == "deadline":
            with pytest.raises(DeadlineExceeded):
                await node.forecast(request(4, horizon=10_000, timeout_s=0.02))
        else:
            async with aclosing(node.stream(request(4, horizon=10_000))) as stream:
                await anext(stream)
        assert not any(pool.jobs for pool in node.router.pools)
        await ask(node, 40)  # By its end, both pools have read the cancellation.
        steps = node.metrics.value("ainode_steps_total", model=MODEL)
        await asyncio.sleep(0.5)
        assert node.metrics.value("ainode_steps_total", model=MODEL) == steps

    async def test_a_slow_host_gets_less(self, node, cluster, submitted):
        await node.load_model(MODEL, ["0", "1"])
        (slow,) = cluster.pools(cluster.hosts["a"])
        asked = request(600, horizon=200)
        running = asyncio.create_task(node.forecast(asked))
        while not running.done():
            slow.suspend()
            await asyncio.sleep(0.2)
            slow.resume()
            await asyncio.sleep(0.02)
        check(asked, running.result())
        assert submitted["b"] > 2 * submitted["a"]

    async def test_a_series_that_kills_pools_fails_alone_and_no_files_are_sent_again(self, node, cluster):
        await node.load_model(MODEL, ["0", "1"])

        def written():
            return [copy.stat().st_mtime_ns for copy in everywhere(cluster, cluster.copies)]

        before = written()
        innocent = asyncio.create_task(ask(node, 6, horizon=500))
        with pytest.raises(ForecastFailed, match="brought its pool down twice"):
            await node.forecast(request(horizon=FATAL_HORIZON))
        await innocent
        await until(lambda: node.loaded_models(["0", "1"]) == {"0": {MODEL: 1}, "1": {MODEL: 1}})
        assert sum(node.metrics.value("ainode_pool_restarts_total", device=each) for each in "01") == 2
        assert written() == before

    async def test_a_file_command_runs_beside_a_node_that_holds_every_processor(self, node, cluster, tmp_path):
        values = request().series[0].values
        pd.DataFrame({"time": pd.date_range("2024", periods=len(values)), "y": values}).to_csv(
            tmp_path / "in.csv", index=False
        )
        command = [sys.executable, "-m", "ainode", "forecast", tmp_path / "in.csv", "--horizon", "24", "--model", MODEL]
        command += ["--home", make_home(tmp_path), "--precision", "float32", "--ray-address", cluster.address]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        np.testing.assert_allclose(pd.read_csv(io.StringIO(done.stdout))["forecast"], expected(values, 24), atol=0.01)
        assert (tmp_path / "data/ainode/system/ray-devices.json").exists()
        await ask(node)

    async def test_a_second_cluster_is_refused(self, node, tmp_path):
        async with running_node(tmp_path, ray_address="127.0.0.1:1") as other:
            with pytest.raises(Unavailable, match=r"is connected to Ray at .* cannot also use"):
                await ask(other)
        await ask(node)

    async def test_hosts_come_and_go_under_load(self, node, cluster, submitted):
        await node.load_model(MODEL, ["0", "1"])
        asked = request(200, horizon=960)
        running = asyncio.create_task(node.forecast(asked))
        await until(lambda: submitted["a"])
        cluster.kill_host(cluster.hosts.pop("a"))
        check(asked, await running)
        assert submitted.total() > 200, "nothing had to be run again"
        await until(lambda: "0" not in node.devices())

        cluster.kill_host(cluster.hosts.pop("b"))
        with pytest.raises(Unavailable, match=r"No worker is left|host b"):
            await ask(node)
        await until(lambda: list(node.devices()) == ["cpu"])
        with pytest.raises(Unavailable, match="No worker is left"):
            await ask(node)
        assert not node.health().ready

        cluster.hosts["b"] = cluster.add_host("b", num_cpus=2)
        await until(lambda: "1" in node.devices())
        await ask(node)
        assert list(node.devices()) == ["cpu", "1"]
        assert node.health().ready
        assert "2 threads" in node.router.pools[-1].ready.kernels

    async def test_a_host_that_joins_with_two_gpus_gets_two_pools_and_one_copy(self, node, cluster, monkeypatch):
        """Ray is only told that there are GPUs, so these pools are made to compute on the processor."""
        from ainode.node.ray.link import RayLink

        create, copy, devices, copied = RayLink._create, RayLink._copy, [], []

        def on_the_processor(link):
            devices.append(link._config.device)
            link._config = replace(link._config, device="cpu")
            return create(link)

        monkeypatch.setattr(RayLink, "_create", on_the_processor)
        monkeypatch.setattr(RayLink, "_copy", lambda link, what: copied.append(link._host.name) or copy(link, what))
        host = cluster.add_host("c", num_cpus=2, num_gpus=2)
        await until(lambda: "3" in node.devices())
        assert (node.devices()["2"], node.devices()["3"]) == ("cuda", "cuda")
        await node.load_model("chronos2_tiny", ["2", "3"])
        assert (devices, copied, len(cluster.pools(host))) == (["cuda:0"] * 2, ["c"], 2)
        await node.unload_model("chronos2_tiny", ["2"])
        await ask(node, model="chronos2_tiny")
        assert len(cluster.copies(host)) == 1
        cluster.kill_host(host)
        await until(lambda: "3" not in node.devices())


@pytest.fixture
async def no_pool_is_left(cluster):
    yield
    await until(lambda: not everywhere(cluster, cluster.pools))


@pytest.mark.usefixtures("no_pool_is_left")
async def test_iotdb_places_models_on_the_same_ids_after_a_restart_and_sigterm_ends_it_cleanly(cluster, home):
    values = request().series[0].values
    with Server(home, "--ray-address", cluster.address) as server, Client(server.thrift_port) as client:
        assert client.ask("showAIDevices")[2] == {b"cpu": b"cpu"} | {IDS[name]: b"cpu" for name in cluster.hosts}
        client.load(MODEL, ["1"])
        await until(lambda: client.loaded(["1"]) == {"1": {MODEL}})
        np.testing.assert_allclose(client.forecast(MODEL, values, 24), expected(values, 24), atol=0.01)
        assert server.stop(signal.SIGTERM) == 0
        assert "Traceback" not in server.log()
    assert not everywhere(cluster, cluster.copies)


EMBEDDED = f"""
import sys, ainode, ray
ray.init(sys.argv[1])
with ainode.Forecaster(ray_address=sys.argv[1], home=sys.argv[2]):
    pass
assert ray.is_initialized()
forecaster = ainode.Forecaster(ray_address=sys.argv[1], home=sys.argv[2])
forecaster.forecast([1.0, 2.0, 3.0] * 50, horizon=5, model="{MODEL}")
print("done", flush=True)
sys.stdin.read()
"""


@pytest.mark.usefixtures("no_pool_is_left")
@pytest.mark.parametrize("killed", [True, False])
async def test_a_program_with_its_own_connection_keeps_it_and_its_pools_end_with_it(cluster, home, killed):
    command = [sys.executable, "-c", EMBEDDED, cluster.address, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "done\n"
        assert everywhere(cluster, cluster.pools)
        assert len(everywhere(cluster, cluster.copies)) == 1, "what a killed node left must have been removed"
        if killed:
            program.kill()
    assert program.returncode == (-signal.SIGKILL if killed else 0)
    await until(lambda: not everywhere(cluster, cluster.pools))


def test_a_hosts_processors_are_shared_among_its_gpus(cluster):
    from ainode.node.ray.cluster import devices_of

    def shares(**resources):
        devices = devices_of({"NodeName": "a", "NodeID": "1", "Resources": resources})
        return {device.gpu: num_cpus for device, num_cpus in devices.items()}

    assert shares(CPU=9.0, GPU=2.0) == {0: 4, 1: 4}
    assert shares(GPU=1.0) == {0: 0}
    assert shares(CPU=9.0) == {None: 9}
    assert shares(memory=1e9) == {}


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:1", "127.0.0.1:99999"])
async def test_an_address_of_another_kind_is_refused(cluster, tmp_path, address):
    async with running_node(tmp_path, ray_address=address) as node:
        with pytest.raises(Unavailable, match="must be auto, or the HOST:PORT"):
            await ask(node)


async def test_an_address_where_nothing_listens_gives_a_clear_error(cluster, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with running_node(tmp_path, ray_address=f"127.0.0.1:{deaf.getsockname()[1]}") as node:
            with pytest.raises(Unavailable, match=r"Cannot connect to Ray at 127.0.0.1:.*refused"):
                await ask(node)
            assert "Cannot connect to Ray" in node.health().reason
