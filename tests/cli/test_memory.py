"""A real node lets go of a large request's memory, however the request ended."""

import platform

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pytest

from ainode.config import MIB
from ainode.http.exchange import ARROW
from tests.support.http import to_arrow
from tests.support.nodes import NO_CACHES, make_home
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to give memory back"),
]


def forecast(server, num_series, **parameters):
    """The batches are many and the values are float32, so Arrow has to make copies of its own."""
    values = pa.array(np.random.default_rng(0).random(num_series * 512, np.float32))
    table = pa.table({"values": pa.ListArray.from_arrays(np.arange(num_series + 1) * 512, values)})
    return httpx.post(
        f"{server.url}/v1/forecast",
        params={"model": "timer_tiny", "horizon": 8} | parameters,
        content=to_arrow(pa.Table.from_batches(table.to_batches(100))),
        headers={"Content-Type": ARROW},
        timeout=120,
    )


@pytest.mark.parametrize(("parameters", "status"), [({}, 200), ({"on_error": "skip", "timeout_s": 0.01}, 504)])
def test_an_idle_node_returns_the_memory_of_large_requests(tmp_path, parameters, status):
    with Server(make_home(tmp_path), **NO_CACHES) as server:
        assert forecast(server, 200, on_error="skip").is_success
        node = psutil.Process(server.pid)
        before = node.memory_info().rss
        for _ in range(2):
            assert forecast(server, 15_000, **parameters).status_code == status
        eventually(lambda: node.memory_info().rss - before <= 24 * MIB, timeout_s=20)
