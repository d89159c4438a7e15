"""All that passes between the node and a pool."""

from __future__ import annotations

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ainode.engine.disk_cache.folder import CacheFolder
from ainode.errors import AinodeError
from ainode.models.base import Checkpoint
from ainode.models.task import TaskBlock, unflatten_tasks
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
    disk_cache: CacheFolder | None = None
    overlap: bool | None = None
    """Prepare each step while the device runs the one before. By default, that is done on a GPU only."""

    @property
    def on_gpu(self) -> bool:
        return (self.device or "").startswith("cuda")


class Load(NamedTuple):
    model: str
    checkpoint: Checkpoint
    base: str = ""
    """For an adapter, the model whose weights it runs on. The pool loads those too, unless it holds them."""


class Unload(NamedTuple):
    """Sent only when the pool has no request left for the model."""

    model: str


class Submit(NamedTuple):
    """A job: a block of series from one call."""

    id: int
    model: str
    tasks: TaskBlock
    client: str = ""
    call: int = 0
    """Shared by the jobs of one caller's request."""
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
    """For an adapter, those of its base model."""
    token_s: float
    adapter_bytes: int = 0


class LoadFailed(NamedTuple):
    model: str
    error: AinodeError
    missing_bytes: int = 0
    """How much more free memory would have let it load."""


class Unloaded(NamedTuple):
    model: str


class Dropped(NamedTuple):
    pass


class Part(NamedTuple):
    """The series of a job from `first` up to `stop`."""

    id: int
    first: int
    stop: int


class StepStarted(NamedTuple):
    """All that is running now. It tells the node whom to suspect if the pool dies, and when to give up on it."""

    parts: list[Part]
    expected_s: float


class Output(NamedTuple):
    """The points from `start` on, for a `Part` of a job."""

    id: int
    first: int
    stop: int
    start: int
    values: Floats
    """[targets, 1 + quantiles, points]"""
    last: bool

    def follows(self, other: Output) -> bool:
        """Whether it has the same points for the next series of the same job."""
        same_points = self.start == other.start and self.values.shape[-1] == other.values.shape[-1]
        return self.id == other.id and self.first == other.stop and same_points


class Failed(NamedTuple):
    """Ends a `Part` of a job."""

    id: int
    first: int
    stop: int
    error: AinodeError


class StepStats(NamedTuple):
    seconds: float
    num_series: int
    num_calls: int
    num_tokens: int
    waits_s: list[float]
    """How long each request that had its first step had queued."""
    prefix_hits: int
    prefix_misses: int


class StepDone(NamedTuple):
    model: str
    results: list[Output | Failed]
    token_s: float
    job_size: int
    """How many series like these would fill a step. The node cuts its next jobs to this size."""
    stats: StepStats

    def __reduce__(self) -> tuple[Any, ...]:
        return _step_done, self.flattened()

    def flattened(self) -> tuple[Any, ...]:
        """Built-in types only: pickling an array or a class costs a single call more than its values do."""
        results = [
            each if isinstance(each, Failed) else (*each[:4], each.last, each.values.shape, _float_bytes(each.values))
            for each in self.results
        ]
        return self.model, results, self.token_s, self.job_size, tuple(self.stats)


def _float_bytes(values: Floats) -> bytearray:
    return bytearray(np.ascontiguousarray(values, np.float64).data)


def _step_done(model: str, packed: list[Any], token_s: float, job_size: int, stats: tuple[Any, ...]) -> StepDone:
    results = [each if isinstance(each, Failed) else _output(*each) for each in packed]
    return StepDone(model, results, token_s, job_size, StepStats(*stats))


def _output(id: int, first: int, stop: int, start: int, last: bool, shape: tuple[int, ...], data: bytearray) -> Output:
    return Output(id, first, stop, start, np.ndarray(shape, np.float64, data), last)


class Log(NamedTuple):
    """At the level CRITICAL, the reason why the pool is about to exit."""

    level: int
    text: str


ToPool = Load | Unload | Submit | Cancel
FromPool = Ready | Loaded | LoadFailed | Unloaded | Dropped | StepStarted | StepDone | Failed | Log

FRAME_HEADER = struct.Struct("<Q")


def frame(message: object) -> bytes:
    """The bytes to send on the private socket between a node and its child. Nothing from outside is unpickled.

    The two messages of every forecast travel as plain tuples, since pickle imports each class that it meets by name.
    """
    if isinstance(message, StepDone):
        message = message.flattened()
    elif isinstance(message, list):
        message = [(*each[:2], each.tasks.flattened(), *each[3:]) if type(each) is Submit else each for each in message]
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return FRAME_HEADER.pack(len(body)) + body


def unframe(body: bytes | bytearray) -> Any:
    message = pickle.loads(body)
    if type(message) is list:
        return [_submit(*each) if type(each) is tuple else each for each in message]
    return _step_done(*message) if type(message) is tuple else message


def _submit(id: int, model: str, tasks: tuple[Any, ...], *rest: Any) -> Submit:
    return Submit(id, model, unflatten_tasks(*tasks), *rest)
