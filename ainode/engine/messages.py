"""All that passes between the node and a pool."""

from __future__ import annotations

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ainode.errors import AinodeError
from ainode.models.base import Checkpoint
from ainode.models.task import Task
from ainode.series import Floats


@dataclass(frozen=True)
class PoolConfig:
    """The first message to a pool. The fields mean what the node's settings of the same names do."""

    device: str | None = "cpu"
    """A torch device; None for a statistical worker, which imports no torch."""
    precision: str = "auto"
    batcher: str = "packed"
    threads: int = 0
    step_s: float = 0.25
    prefix_cache_bytes: int = 0
    memory_limit_bytes: int = 0
    memory_usage_ratio: float = 0.2
    extra_memory_ratio: float = 1.2
    profile_dir: Path | None = None


class Load(NamedTuple):
    model: str
    checkpoint: Checkpoint


class Unload(NamedTuple):
    """Sent only when the pool has no request left for the model."""

    model: str


class Submit(NamedTuple):
    id: int
    model: str
    task: Task
    client: str = ""
    call: int = 0
    """Shared by the series of one caller's request."""
    alone: bool = False
    """It was running when a pool died, so it shares no step: if this pool dies too, the culprit is known."""


class Cancel(NamedTuple):
    """Safe to repeat, and always answered with `Dropped`. With no ids, it shows that the loop is alive."""

    ids: tuple[int, ...]


class Ready(NamedTuple):
    kernels: str
    num_gpus: int


class Loaded(NamedTuple):
    model: str
    resident_bytes: int
    token_s: float


class LoadFailed(NamedTuple):
    model: str
    error: AinodeError
    missing_bytes: int = 0
    """How much more free memory would have let it load."""


class Unloaded(NamedTuple):
    model: str


class Dropped(NamedTuple):
    pass


class StepStarted(NamedTuple):
    """Tells the node whom to suspect if the pool dies, and when to give up on it. With no ids, suspect nobody."""

    ids: list[int]
    expected_s: float


class Output(NamedTuple):
    id: int
    start: int
    values: Floats
    """[targets, 1 + quantiles, points]"""
    last: bool


class Failed(NamedTuple):
    id: int
    error: AinodeError


class StepDone(NamedTuple):
    model: str
    results: list[Output | Failed]
    seconds: float
    token_s: float
    num_rows: int
    num_calls: int
    num_tokens: int
    waits_s: list[float]
    """How long each newcomer had queued."""
    prefix_hits: int
    prefix_misses: int


class Log(NamedTuple):
    """At the level CRITICAL, the reason why the pool is about to exit."""

    level: int
    text: str


ToPool = Load | Unload | Submit | Cancel
FromPool = Ready | Loaded | LoadFailed | Unloaded | Dropped | StepStarted | StepDone | Failed | Log

FRAME_HEADER = struct.Struct("<Q")


def frame(message: object) -> bytes:
    """For the private socket between a node and its own child; nothing from outside is ever unpickled."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return FRAME_HEADER.pack(len(body)) + body
