"""A plug-in whose models misbehave on request. It imports little, so that a pool which runs it starts quickly.

A puppet counts on from a series' last value, `ROUND` points a step. Its options say what goes wrong: `fault` is one
of `FAULTS`, and `gate` names a file that the step waits for. Both act in round number `at`. A load does the fault
that is written in the file which config.json names as `cue`, for as long as that file exists.
"""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from ainode.backend import Capabilities
from ainode.models import Architecture, Model, ModelInfo, Row
from ainode.options import Option, choice, integer, text

ROUND = 4
FAULTS = ("raise", "oom", "oom_in_company", "nan", "misshapen", "hang", "seize", "kill", "kill_on_prepare")
OPTIONS = Option("fault", choice(*FAULTS)), Option("gate", text), Option("at", integer(0), 0)


def misbehave(fault):
    match fault:
        case "raise":
            raise RuntimeError("the string broke")
        case "oom":
            np.empty(2**60, np.uint8)
        case "hang":
            time.sleep(600)
        case "seize":
            ctypes.PyDLL(None).sleep(600)  # Holds the interpreter's lock, so that no other thread runs.
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)


class PuppetRow(Row):
    num_tokens = 0
    """Free of cost, so that all waiting series share a step whatever the budget."""


class Puppet(Model):
    def __init__(self, info, weights):
        self.info, self.weights = info, weights

    def prepare(self, task):
        if task.question.options["fault"] == "kill_on_prepare":
            misbehave("kill")
        return PuppetRow(task)

    def step(self, rows):
        return [self._round(row, alone=len(rows) == 1) for row in rows]

    def _round(self, row, alone):
        options = row.task.question.options
        counts = row.task.targets[:, None, -1:] + self.weights[0] + row.num_done + np.arange(1, ROUND + 1)
        if row.num_done != options["at"] * ROUND:
            return counts
        if gate := options["gate"]:
            Path(f"{gate}.reached").touch()
            while not os.path.exists(gate):
                time.sleep(0.005)
        fault = options["fault"]
        misbehave("oom" if fault == "oom_in_company" and not alone else fault)
        return {"nan": counts * np.nan, "misshapen": np.hstack([counts, counts])}.get(fault, counts)


class Puppets(Architecture):
    name = "puppet"

    def recognises(self, config):
        return config.get("model_type") == self.name

    def describe(self, config):
        return ModelInfo("Puppet", Capabilities(1, 100_000), OPTIONS)

    def load(self, checkpoint, kernels):
        cue = Path(checkpoint.config["cue"])
        while cue.exists() and (fault := cue.read_text()) == "wait":
            time.sleep(0.005)
        if cue.exists():
            misbehave(fault)
        return Puppet(self.describe(checkpoint.config), load_file(checkpoint.weights)["weights"].copy())


class FittedPuppets(Puppets):
    name = "fitted_puppet"
    statistical = True
