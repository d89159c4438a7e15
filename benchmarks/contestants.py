"""Ways to run one model. Each stays loaded, and idle, while the others take their turns.

`run(load, seconds)` gives the latencies of one turn and its series a second.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks import baseline
from benchmarks.serving import DEFAULTS, drive, processes
from benchmarks.workloads import LOADS, ONE_CALL, peak_mib
from tests.support.nodes import NO_CACHES

AUTHORS_PACKAGES = ["sktime==1.3.0", "transformers==4.40.1", f"torch=={torch.__version__.split('+')[0]}"]
"""Sundial's and Timer-XL's own code, as sktime ships it. It fails on current transformers."""
PEER_PACKAGES = ["onnx==1.24.0", "onnxruntime==1.32.0", "openvino==2026.5.1", "ml-dtypes==0.7.0", "protobuf==7.37.1"]
"""They are installed without their dependencies, which leaves out openvino-telemetry."""
PEER_PRECISIONS = {"onnx": "float32", "onnx_int8": "int8", "openvino": "float32", "openvino_bfloat16": "bfloat16"}
PEER_BATCH = 16


class Node:
    def __init__(self, server, model):
        self.server, self.model = server, model
        self.run(LOADS[model], 0.5)
        self.precision = re.search(r"is ready: (\w+) on", server.log())[1]

    def run(self, load, seconds, mixed=False):
        return drive(self.server, self.model, load, seconds, mixed)

    def peak_mib(self):
        return sum(peak_mib(each.pid) for each in processes(self.server))


class InProcess:
    """Another implementation, in a process of its own that times its calls. Under load it takes its best batch."""

    def __init__(self, process, log, load, precision, batches):
        self.process, self.log, self.precision = process, log, precision
        self.run(ONE_CALL, 0)
        self.batch = max(batches, key=lambda batch: self._ask(batch, load, 1)["per_s"])

    def run(self, load, seconds):
        return self._ask(1 if load == ONE_CALL else self.batch, load, seconds)

    def peak_mib(self):
        return peak_mib(self.process.pid)

    def _ask(self, batch, load, seconds):
        print(json.dumps([batch, load.context, load.horizon, seconds]), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            self.log.seek(0)
            raise RuntimeError(self.log.read())
        latencies = json.loads(answer)
        return {"latencies": latencies, "per_s": batch / np.mean(latencies)}


@contextmanager
def node(models_dir, model, commit=None, **settings):
    """The working tree's node, or that of an earlier commit. All of them serve the same model folder."""
    tree = baseline.build(commit) if commit else baseline.WORKING_TREE
    patient = {"request_timeout_s": 600, "step_timeout_s": 120}  # On a slow machine, the first load takes long.
    with baseline.serve(tree, **DEFAULTS | NO_CACHES | patient | settings, models_dir=models_dir) as server:
        yield Node(server, model)


@contextmanager
def authors(model, folder, precision):
    command, load = [_python_for(model), "-m", "benchmarks.authors", model, folder, precision], LOADS[model]
    with _started(command) as (process, log):
        yield InProcess(process, log, load, precision, [load.clients, load.clients // 2, load.clients // 4])


@contextmanager
def peer(name, folder):
    """Chronos-2's exported network on ONNX Runtime or OpenVINO."""
    exports, environment = _prepare_peers(folder)
    command = [sys.executable, "-m", "benchmarks.peers", name, exports, str(torch.get_num_threads())]
    with _started(command, environment) as (process, log):
        yield InProcess(process, log, LOADS["chronos2"], PEER_PRECISIONS[name], [PEER_BATCH])


@contextmanager
def _started(command, environment=None):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log, env=environment, **pipes) as process,
    ):
        yield process, log


def _prepare_peers(folder):
    """The folder of the exported networks, and the environment that has the peers' packages. Both are kept."""
    packages = baseline.CACHE / "peers" / _digest(PEER_PACKAGES, sys.version)
    if not packages.exists():
        with baseline.kept_as(packages) as target:
            install = [baseline.UV, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
            subprocess.run([*install, "--target", target, *PEER_PACKAGES], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (baseline.WORKING_TREE, packages)))}
    exports = baseline.CACHE / "exports" / _digest(PEER_PACKAGES, (folder / "model.safetensors").resolve())
    if not exports.exists():
        print("Exporting Chronos-2 to ONNX...", file=sys.stderr)
        with baseline.kept_as(exports) as target:
            command = [sys.executable, "-m", "benchmarks.peers", "export", folder, target]
            subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return exports, environment


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _python_for(model):
    if model == "chronos2":
        return sys.executable
    uv, environment = baseline.UV, baseline.CACHE / "authors"
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", environment, *AUTHORS_PACKAGES], check=True)
    return environment / "bin/python"
