import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import until

NODE = """
import asyncio, sys
from pathlib import Path
import ainode.node.node
from tests.support.stage import Stage

async def main():
    stage = Stage(Path(sys.argv[1]))
    ainode.node.node.find_pools = stage.find_pools
    node = await stage.start(num_pools=3)
    await node.load_model("puppet", ["cpu"])
    gate, _ = await stage.hold(fault="seize")
    gate.open()
    await stage.hold(model="fitted")
    await node.router.until(lambda: all(pool.ready for pool in stage.pools))
    print(stage.pools[1].link.pid, flush=True)
    await asyncio.sleep(300)

asyncio.run(main())
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a stuck child with its parent")
@pytest.mark.slow
async def test_no_child_outlives_a_killed_node_whether_idle_fitting_stuck_or_paused(stage):
    await stage.start(num_pools=0)
    (folder := stage.path / "other").mkdir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", NODE, folder], stdout=subprocess.PIPE, env=environment) as node:
        try:
            paused = int(node.stdout.readline())
            children = psutil.Process(node.pid).children(recursive=True)
            assert len(children) >= 4
            assert not any("/dev/shm" in Path(f"/proc/{child.pid}/maps").read_text() for child in children)
            os.kill(paused, signal.SIGSTOP)
        finally:
            node.kill()
    try:
        await until(lambda: not any(map(is_alive, children)))
    finally:
        for child in filter(is_alive, children):
            child.kill()
