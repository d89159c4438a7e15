"""The work around the networks, in the working tree and in an earlier commit, all in one run. Linux only.

scripts/benchmark blocks [--parts arrow processor nixtla call] [--baseline COMMIT] [--tiny]

arrow      Series a second, for one Arrow request of many short series to the tiny Timer-XL.
processor  Processor time a series at 512 -> 96 through Arrow, in the node and in the pool outside the network.
nixtla     Processor time a series at 512 -> 96 in the node, for one large request from Nixtla's SDK.
call       The time of one Thrift call outside the network, which has random weights of the published size.

The network is what runs inside the callables that `Kernels.packed` and `Kernels.rowwise` return. The two commits take
turns, every input is fresh, and caches are off unless a row says otherwise. Run nothing else meanwhile.
"""

import argparse
import ctypes
import logging
import shutil
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa

from ainode.models import architectures
from ainode.models.random_weights import write_random_checkpoint
from benchmarks import baseline
from benchmarks.serving import DEFAULTS, processes
from benchmarks.workloads import ONE_CALL, TITLES, fresh_series, processor, table
from tests.support import wire
from tests.support.nodes import NO_CACHES
from tests.support.paths import TIMER_TINY

NETWORK_CLOCK = Path(__file__).with_name("network_clock")
NARROW_DECODER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
NARROW = {
    "sundial": NARROW_DECODER | {"flow_loss_depth": 1, "num_sampling_steps": 2},
    "timer_xl": NARROW_DECODER,
    "chronos2": {"d_model": 64, "d_ff": 64, "num_heads": 1, "num_layers": 1},
}
"""These shrink only the network. Patch sizes, round lengths and quantiles stay as published."""
WARM_UP_SERIES = 200
WARM_UP_CALLS = 3


class TimedNode:
    """A running node, with the clocks of its processes and of its networks."""

    def __init__(self, server, clock_file):
        self.server, self._clock_file = server, clock_file

    def processor_s(self):
        """Of the node's process, of its pool outside the network, and of the network."""
        node, *pools = (process_time(each.pid) for each in processes(self.server))
        network = np.fromfile(self._clock_file)[0]
        return np.array([node, sum(pools) - network, network])

    def network_wall_s(self):
        return np.fromfile(self._clock_file)[1]


def process_time(pid):
    """`time.process_time` of another process. psutil's figure moves in steps of 10 ms, which is too coarse."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


@contextmanager
def timed_nodes(trees, **settings):
    """A node of each tree. All stay running, and idle, while the others take their turns."""
    with ExitStack() as stack:
        nodes = []
        for tree in trees:
            clock_file = stack.enter_context(tempfile.NamedTemporaryFile()).name
            np.zeros(2).tofile(clock_file)
            clock = {"python_path": [NETWORK_CLOCK], "variables": [f"AINODE_NETWORK_CLOCK={clock_file}"]}
            server = stack.enter_context(baseline.serve(tree, **clock, **DEFAULTS | settings))
            nodes.append(TimedNode(server, clock_file))
        yield nodes


def take_turns(nodes, rounds, measure):
    """What `measure` gives, as [nodes, rounds, ...]. A busy spell of the machine falls on each node alike."""
    return np.array([[measure(node) for node in nodes] for _ in range(rounds)]).swapaxes(0, 1)


def write_model(models_dir, model, narrow):
    """Random weights. Returns the id under which a node serves them."""
    config = architectures()[model].builtins[0].config | (NARROW[model] if narrow else {})
    model_id = f"{model}_{'narrow' if narrow else 'full'}"
    write_random_checkpoint(models_dir / "user_defined" / model_id, model, config)
    return model_id


def arrow_request(node, model, num_series, context, options=""):
    """The seconds from sending the request to having the whole reply."""
    values = pa.array(fresh_series(num_series * context))
    lists = pa.ListArray.from_arrays(np.arange(num_series + 1) * context, values)
    series = pa.table({"id": [f"series {number}" for number in range(num_series)], "values": lists})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, series.schema) as writer:
        writer.write_table(series)
    request = {
        "params": {"model": model, "horizon": ONE_CALL.horizon} | ({"options": options} if options else {}),
        "content": sink.getvalue().to_pybytes(),
        "headers": {"Content-Type": "application/vnd.apache.arrow.stream"},
    }
    with httpx.Client(base_url=node.server.url, timeout=None, trust_env=False) as client:
        start = time.perf_counter()
        reply = client.post("/v1/forecast", **request)
        seconds = time.perf_counter() - start
    if not reply.is_success:
        raise RuntimeError(reply.text)
    forecasts = pa.ipc.open_stream(reply.content).read_all()["forecast"].combine_chunks().flatten()
    if len(forecasts) != num_series * ONE_CALL.horizon:
        raise RuntimeError(f"{num_series} series were sent, but the reply has {len(forecasts)} points")
    return seconds


def processor_us(node, model, num_series, options):
    before = node.processor_s()
    arrow_request(node, model, num_series, ONE_CALL.context, options)
    used = 1e6 * (node.processor_s() - before) / num_series
    require_timed(used[-1])
    return used


def calls_ms(node, model, num_calls):
    """For each call, its time outside the network and its whole time. The client's own coding is left out."""
    time.sleep(0.3)  # The threads of the node that ran last spin for a moment before they sleep.
    times = []
    with wire.Client(node.server.thrift_port) as client:
        for _ in range(WARM_UP_CALLS + num_calls):
            values = wire.write_block(fresh_series(ONE_CALL.context))
            frame = wire.frame("forecast", {1: model, 2: values, 3: ONE_CALL.horizon, 7: wire.Map()})
            network_before, start = node.network_wall_s(), time.perf_counter()
            client.socket.sendall(frame)
            client.socket.recv(1, socket.MSG_PEEK)
            whole = time.perf_counter() - start
            if (status := client.receive()[1][1])[1] != wire.OK:
                raise RuntimeError(status[2].decode())
            require_timed(network := node.network_wall_s() - network_before)
            times.append([whole - network, whole])
    return 1e3 * np.array(times[WARM_UP_CALLS:])


def require_timed(network_time):
    if network_time <= 0:
        raise RuntimeError("No network was timed: the model did not go through Kernels.packed or Kernels.rowwise.")


def measure_arrow(trees, models_dir, arguments):
    shutil.copytree(TIMER_TINY, models_dir / "user_defined/timer_tiny")
    send = partial(arrow_request, model="timer_tiny", context=96)
    with timed_nodes(trees, models_dir=models_dir, **NO_CACHES) as nodes:
        take_turns(nodes, 1, partial(send, num_series=WARM_UP_SERIES))
        seconds = take_turns(nodes, arguments.rounds, partial(send, num_series=arguments.arrow_series))
    old, new = arguments.arrow_series / np.median(seconds, axis=1)
    what = f"{arguments.arrow_series:,} series, 96 → 96, tiny Timer-XL"
    header = ["Through Arrow, series/s", arguments.baseline, "Working tree", "Speed-up"]
    return table(header, [[what, f"{old:,.0f}", f"{new:,.0f}", f"{new / old:.1f}x"]])


def measure_processor(trees, models_dir, arguments):
    ids = {model: write_model(models_dir, model, narrow=True) for model in arguments.models}
    cases = [(model, options) for model in ids for options in (["", "seed=1"] if model == "sundial" else [""])]
    rows = []
    for caches, settings in (("off", NO_CACHES), ("on", {})):
        with timed_nodes(trees, models_dir=models_dir, threads=1, **settings) as nodes:
            for model, options in cases:
                send = partial(processor_us, model=ids[model], options=options)
                take_turns(nodes, 1, partial(send, num_series=WARM_UP_SERIES))
                turns = take_turns(nodes, arguments.rounds, partial(send, num_series=arguments.processor_series))
                cells = [f"{old:.1f} → {new:.1f}" for old, new in np.median(turns, axis=1).T]
                rows.append([TITLES[model] + (f", `{options}`" if options else ""), caches, *cells])
    what = f"Processor µs a series, {arguments.baseline} → working tree"
    return table([what, "Caches", "Node", "Pool, outside the network", "The narrow network"], rows)


def nixtla_us(node, frame):
    from nixtla import NixtlaClient

    sdk = NixtlaClient(api_key="unused", base_url=node.server.url, timeout=None, max_retries=1)
    before = node.processor_s()
    sdk.forecast(frame.assign(y=fresh_series(len(frame))), ONE_CALL.horizon, freq=1, model="timer_tiny")
    return 1e6 * (node.processor_s() - before)[0] / frame.unique_id.nunique()


def measure_nixtla(trees, models_dir, arguments):
    import pandas as pd

    logging.getLogger("nixtla").setLevel(logging.WARNING)  # Its lines for each request would bury the tables.
    shutil.copytree(TIMER_TINY, models_dir / "user_defined/timer_tiny")
    ids, times = np.indices((arguments.processor_series, ONE_CALL.context)).reshape(2, -1)
    send = partial(nixtla_us, frame=pd.DataFrame({"unique_id": ids, "ds": times}))
    with timed_nodes(trees, models_dir=models_dir, threads=1, **NO_CACHES) as nodes:
        old, new = np.median(take_turns(nodes, 1 + arguments.rounds, send)[:, 1:], axis=1)
    header = ["Processor µs a series in the node", arguments.baseline, "Working tree"]
    return table(header, [["Nixtla's SDK, tiny Timer-XL", f"{old:.0f}", f"{new:.0f}"]])


def measure_call(trees, models_dir, arguments):
    rows = []
    with timed_nodes(trees, models_dir=models_dir, **NO_CACHES) as nodes:
        for model in arguments.models:
            model_id = write_model(models_dir, model, narrow=arguments.tiny)
            turn = partial(calls_ms, model=model_id, num_calls=arguments.calls)
            turns = np.median(take_turns(nodes, arguments.call_rounds, turn), axis=2)
            (old, old_whole), (new, new_whole) = np.median(turns, axis=1)
            # The host's speed changes within seconds, so each turn is compared with the one just before it.
            low, change, high = np.percentile(turns[1, :, 0] / turns[0, :, 0] - 1, [25, 50, 75])
            changes = f"{change:+.0%} ({low:+.0%} to {high:+.0%})"
            cells = f"{old:.2f} → {new:.2f}", changes, f"{old_whole:.2f} → {new_whole:.2f}"
            rows.append([TITLES[model] + (", narrow" if arguments.tiny else ""), *cells])
    what = f"One Thrift call, median ms, {arguments.baseline} → working tree"
    return table([what, "Outside the network", "Change (quartiles)", "The whole call"], rows)


PARTS = {"arrow": measure_arrow, "processor": measure_processor, "nixtla": measure_nixtla, "call": measure_call}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--baseline", default=baseline.RELEASED, metavar="COMMIT")
    parser.add_argument("--models", nargs="+", choices=NARROW, default=list(NARROW), help="for processor and call")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--arrow-series", type=int, default=20_000, help="in a request of the part arrow")
    parser.add_argument("--processor-series", type=int, default=2000, help="in a request of processor and nixtla")
    parser.add_argument("--call-rounds", type=int, default=40, help="the rounds of the part call")
    parser.add_argument("--calls", type=int, default=7, help="in each turn of the part call")
    parser.add_argument("--tiny", action="store_true", help="narrow networks for the part call too")
    arguments = parser.parse_args()

    trees = baseline.build(arguments.baseline), baseline.WORKING_TREE
    print(f"{processor()}.\n")
    for part in arguments.parts:
        print(f"Measuring {part}...", file=sys.stderr)
        with tempfile.TemporaryDirectory() as models_dir:
            print(PARTS[part](trees, Path(models_dir), arguments), flush=True)


if __name__ == "__main__":
    main()
