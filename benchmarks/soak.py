"""Soak a real `ainode serve` over Thrift and HTTP, and check every answer: `python -m benchmarks.soak`.

Exits non-zero if a request is lost, answered twice or answered wrongly, or if the node's use of memory, threads or
open files grows after warm-up.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil

from ainode.engine.resources import IDLE_S
from benchmarks.soak_caller import DEADLINE_S, MODELS, PATIENCE_S, Caller, Fault, make_cases
from tests.support.nodes import make_home
from tests.support.server import Server

NUM_CLIENTS = 32
WARM_UP_SHARE = 0.2
KILLING_SHARE = 0.7
"""The share of the requests after warm-up during which pools are killed. The rest run on one pool, to show leaks."""
ACTIONS = {"thrift": 44, "http": 23, "stream": 17, "bad_input": 7, "hang_up": 7, "pipeline": 1.5, "slow_reader": 0.5}
BLOCK_EVERY = 40
"""Every request with such a number is a block."""
NEIGHBOUR = """
import time
for _ in range({num_rounds}):
    time.sleep(6)
    end = time.monotonic() + 2
    while time.monotonic() < end:
        pass
"""
"""Another program on the host, which takes a core for two seconds in every eight."""
MANAGE_SHARE = 0.004
# Caches this small are full before warm-up ends.
SETTINGS = {"threads": 1, "statistical_workers": 1, "result_cache_mib": 1, "prefix_cache_mib": 4}


class Soak:
    def __init__(self, server, cases, seed, max_seconds, block_size):
        self.server, self.cases, self.seed, self.block_size = server, cases, seed, block_size
        self.num_checked, self.seconds = 0, defaultdict(list)
        self.node, self.deadline = psutil.Process(server.pid), time.monotonic() + max_seconds
        self.faults, self.lock = [], threading.Condition()
        self.under_way, self.hit = set(), set()

    def run(self, numbers, kills=()):
        """Make the numbered requests. A pool is killed before each one whose number is among `kills`."""
        numbers = iter(numbers)
        with ThreadPoolExecutor(NUM_CLIENTS) as threads:
            for client in [threads.submit(self.client, numbers, kills) for _ in range(NUM_CLIENTS)]:
                client.result()

    def client(self, numbers, kills):
        with closing(Caller(self.server, self.cases, self.block_size)) as caller:
            for number in numbers:
                if time.monotonic() > self.deadline or len(self.faults) > 100:
                    return
                choose = random.Random(f"{self.seed} {number}")
                if number in kills:
                    self.kill_a_pool(choose)
                with self.lock:
                    self.under_way.add(number)
                (action,) = choose.choices(list(ACTIONS), list(ACTIONS.values()))
                action = "manage" if choose.random() < MANAGE_SHARE else action
                action = action if number % BLOCK_EVERY else "block"
                start = time.monotonic()
                try:
                    caller.act(action, choose)
                except Fault as fault:
                    self.faults.append(
                        (fault.args[0], f"request {number}, {action} on {caller.model}: {fault.args[1]}")
                    )
                with self.lock:
                    self.seconds[action].append(time.monotonic() - start)
                    self.num_checked, caller.num_checked = self.num_checked + caller.num_checked, 0
                    self.under_way.remove(number)
                    self.lock.notify_all()

    def kill_a_pool(self, choose):
        """Mostly the neural pool, which is the larger, and at times the statistical worker.

        It waits for the requests that the last kill hit: one that is hit twice is rightly taken for the cause.
        """
        with self.lock:
            self.lock.wait_for(lambda: not self.hit & self.under_way, PATIENCE_S)
            children = sorted(self.node.children(), key=lambda child: child.memory_info().rss)
            children[-1 if choose.random() < 0.8 else 0].kill()
            self.hit = set(self.under_way)

    def at_rest(self):
        """What the node uses once it is idle, with every model loaded."""
        with closing(Caller(self.server, self.cases)) as caller:
            for model in MODELS:
                caller.post(f"/v1/models/{model}/load", b"{}").read()
        deadline = time.monotonic() + 10
        while (depth := self.server.metric("ainode_queue_depth")) and time.monotonic() < deadline:
            time.sleep(0.1)
        if depth:
            self.faults.append(("lost", f"{depth:.0f} requests are still in the node, with no caller left"))
        time.sleep(1)
        if num_bytes := self.server.metric("ainode_queued_bytes"):
            self.faults.append(("lost", f"{num_bytes:.0f} bytes are still counted, with no caller left"))
        time.sleep(2 * IDLE_S)  # By then, each process has given back what it had freed.
        pools = self.node.children(recursive=True)
        return {
            "node MiB": self.node.memory_info().rss // 2**20,
            "pools MiB": sum(pool.memory_info().rss for pool in pools) // 2**20,
            "threads": sum(each.num_threads() for each in [self.node, *pools]),
            "open files": sum(each.num_fds() for each in [self.node, *pools]),
            "processes": 1 + len(pools),
        }


@contextmanager
def busy_neighbours(count, max_seconds):
    program = NEIGHBOUR.format(num_rounds=1 + int(max_seconds / 8))
    neighbours = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(count)]
    try:
        yield
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


def has_grown(name, warm, end):
    return end > {"processes": warm, "threads": warm + 4, "open files": warm + 4}.get(name, 1.1 * warm + 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12_000)
    parser.add_argument("--series", type=int, default=0, help="make the blocks large enough to check this many series")
    parser.add_argument("--neighbours", type=int, default=1, help="processes that compete for the cores in bursts")
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-seconds", type=float, default=900, help="after this, the run stops and fails")
    given = parser.parse_args()
    start, num_warm = time.monotonic(), int(given.requests * WARM_UP_SHARE)
    spacing, choose = (given.requests - num_warm) * KILLING_SHARE / max(1, given.kills), random.Random(given.seed)
    kills = {num_warm + int(spacing * (turn + choose.uniform(0.1, 0.7))) for turn in range(given.kills)}
    block_size = max(100, -(-given.series // len(range(0, given.requests, BLOCK_EVERY))))
    cases = make_cases(given.seed, per_horizon=min(20, 2 + given.requests // 1000))

    with (
        tempfile.TemporaryDirectory() as home,
        Server(make_home(Path(home)), request_timeout_s=DEADLINE_S, **SETTINGS) as server,
        busy_neighbours(given.neighbours, given.max_seconds),
    ):
        soak = Soak(server, cases, given.seed, given.max_seconds, block_size)
        soak.run(range(num_warm))
        warm = soak.at_rest()
        soak.run(range(num_warm, given.requests), kills)
        end, restarts = soak.at_rest(), server.metric("ainode_pool_restarts_total")
        log = server.log()

    problems = [f"{kind}: {details}" for kind, details in soak.faults[:20]]
    problems += [f"{name} grew after warm-up" for name in warm if has_grown(name, warm[name], end[name])]
    num_done = sum(map(len, soak.seconds.values()))
    if num_done < given.requests or soak.num_checked < given.series:
        problems.append("the run stopped early")
    if restarts != len(kills):
        problems.append(f"{len(kills)} pools were to be killed, and {restarts:.0f} were replaced")
    if "Traceback" in log:
        problems.append(f"the node logged an exception:\n{log[log.index('Traceback') :][:3000]}")
    counts = Counter(kind for kind, _ in soak.faults)
    print(f"{num_done} requests in {time.monotonic() - start:.0f} s, {restarts:.0f} pools killed and replaced")
    print(
        f"{soak.num_checked} series checked:",
        ", ".join(f"{counts[kind]} {kind}" for kind in ("lost", "doubled", "wrong")),
    )
    print(f"\n{'':12}{'requests':>10}{'median s':>10}{'p99 s':>10}{'slowest s':>10}")
    for action, seconds in sorted(soak.seconds.items()):
        print(f"{action:12}{len(seconds):10}", *(f"{each:9.2f}" for each in np.percentile(seconds, [50, 99, 100])))
    print(f"\n{'':12}{'after warm-up':>14}{'at the end':>12}")
    for name in warm:
        print(f"{name:12}{warm[name]:14}{end[name]:12}")
    sys.exit("\n".join(["\nFAILED", *problems]) if problems else 0)


if __name__ == "__main__":
    main()
