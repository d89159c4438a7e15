"""Nodes that run the puppets of `tests.support.puppet` in real pool processes, which import no torch."""

import asyncio
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from ainode.config import MIB, Settings
from ainode.forecasts import ForecastRequest
from ainode.models import PLUGIN_GROUP, architectures
from ainode.node.node import Node
from ainode.node.pools.devices import pool_config
from ainode.node.pools.link import ChildProcess
from ainode.series import Series
from tests.support.nodes import NO_CACHES
from tests.support.puppet import ROUND
from tests.support.waiting import until


def install_puppets(folder):
    """With `folder` on its path, a process finds the plug-in."""
    record = folder / "puppets-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: puppets\nVersion: 1\n")
    points = (f"{name} = tests.support.puppet:{name}" for name in ("Puppets", "FittedPuppets"))
    (record / "entry_points.txt").write_text("\n".join([f"[{PLUGIN_GROUP}]", *points]))
    return folder


def ask(*lasts, horizon=ROUND, model="puppet", timeout_s=None, client="", tenant="", **options):
    """A request for one series for each of the last values."""
    series = [Series([last]) for last in lasts]
    return ForecastRequest(series, horizon, model, options=options, timeout_s=timeout_s, client=client, tenant=tenant)


def counting(last, horizon=ROUND):
    return list(range(last + 1, last + 1 + horizon))


def points(forecasts):
    return [value for each in forecasts for value in each.forecast.tolist()]


async def settle():
    """Let the event loop finish all that is ready. On a busy host, a short sleep may last only a single turn."""
    for _ in range(100):
        await asyncio.sleep(0)


class Gate:
    """Holds a step, so that a test can act at a known moment."""

    def __init__(self, file):
        self.file, self.path = file, str(file)

    async def reached(self):
        mark = self.file.with_suffix(".reached")
        await until(mark.exists)
        mark.unlink()

    def open(self):
        self.file.touch()


class Stage:
    def __init__(self, path):
        self.path, self.node, self.pools = path, None, []
        self._num_gates = 0

    async def start(self, num_pools=1, connect=ChildProcess, **settings):
        """A node that knows the models `puppet` and `fitted`."""
        self.node = Node(Settings(self.path / "home", **NO_CACHES | settings))
        self._num_pools, self._connect = num_pools, connect
        await self.register("puppet")
        await self.register("fitted", "fitted_puppet")
        await self.node.start()
        await until(lambda: not self.node.router.searching)
        return self.node

    async def find_pools(self, router, settings):
        config = replace(pool_config(settings, None), prefix_cache_bytes=0)
        for number in range(self._num_pools):
            self.pools.append(router.add_pool(str(number or "cpu"), "cpu", partial(self._connect, config)))

    async def register(self, model, model_type="puppet", offset=0, mib=0, blocks=False, replace=False):
        """The model's forecasts are higher by `offset`."""
        folder = self.path / f"{model}-{offset}"
        folder.mkdir()
        config = {"model_type": model_type, "cue": str(self.cue(model)), "blocks": blocks}
        (folder / "config.json").write_text(json.dumps(config))
        save_file({"weights": np.full(1 + mib * MIB // 8, float(offset))}, folder / "model.safetensors")
        await self.node.register_model(model, folder, replace)

    def cue(self, model):
        return self.path / f"{model}.cue"

    def gate(self):
        self._num_gates += 1
        return Gate(self.path / f"gate{self._num_gates}")

    async def send(self, request):
        """A task for the forecast, once the node has taken it as far as it can."""
        task = asyncio.create_task(self.node.forecast(request))
        await asyncio.sleep(0.01)
        await settle()
        return task

    async def hold(self, *lasts, **arguments):
        """A gate, and a request that stands at it."""
        gate = self.gate()
        task = await self.send(ask(*lasts or [0], gate=gate.path, **arguments))
        await gate.reached()
        return gate, task

    def count(self, name, **labels):
        return self.node.metrics.value(f"ainode_{name}_total", **labels)

    @property
    def num_restarts(self):
        return self.count("pool_restarts", device="cpu")


@pytest.fixture
async def stage(tmp_path, monkeypatch, pool_forker):
    """Afterwards the node must hold nothing of any request, and no callback may have raised."""
    stage, loop, raised = Stage(tmp_path), asyncio.get_running_loop(), []
    monkeypatch.syspath_prepend(install_puppets(tmp_path / "plugins"))
    monkeypatch.setattr("ainode.node.node.find_pools", stage.find_pools)
    monkeypatch.setattr(pool_forker, "statistical_modules", ("tests.support.puppet",))
    architectures.cache_clear()
    loop.set_exception_handler(lambda _, context: raised.append(context))
    try:
        yield stage
        assert stage.node.metrics.value("ainode_queue_depth") == stage.node.metrics.value("ainode_queued_bytes") == 0
        assert not any(pool.jobs or pool.work for pool in stage.node.router.pools)
    finally:
        await stage.node.close()
        loop.set_exception_handler(None)
        architectures.cache_clear()
    assert not raised
