"""A block of series on its way to a pool, and what becomes of it if that pool dies."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ainode.engine.messages import Failed, Output, Part
from ainode.errors import AinodeError
from ainode.models.base import Checkpoint
from ainode.models.task import ModelInfo, TaskBlock
from ainode.node.catalogue.holds import Hold
from ainode.node.requests.result import PendingResult

_MAX_SINGLE_SUSPECTS = 32
"""More suspects than this are first retried together, since a step for each would take long, and most crashes, such as
a kill from outside, do not come again."""


@dataclass(frozen=True, eq=False)
class ServedModel:
    id: str
    checkpoint: Checkpoint
    info: ModelInfo
    statistical: bool
    hold: Hold | None = None
    """Keeps its files while it is served, even if it is replaced."""

    @cached_property
    def key(self) -> str:
        """Its name in pools and caches. A model that is dropped and created again gets another."""
        return f"{self.id}@{self.checkpoint.fingerprint}"

    @cached_property
    def base_key(self) -> str:
        """The `key` of the model whose weights it runs on: its own, unless it is an adapter."""
        base = self.checkpoint.base
        return f"{base.model_id}@{base.fingerprint}" if base else self.key


_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Job:
    """It makes all of its `result`, unless it is a retry of some of the series."""

    model: ServedModel
    tasks: TaskBlock
    client: str
    call: int
    result: PendingResult
    jobs: set[Job]
    """All that make this result, itself included."""
    first: int = 0
    """Where its first series is in the result."""
    num_told: int = 0
    """The points that an earlier try has passed on already."""
    alone: bool = False
    num_crashes: int = 0
    """How many pools have died while working on this single series, since it last made progress."""
    since: float = field(default_factory=time.monotonic)
    id: int = field(init=False)
    num_open: int = field(init=False)
    """Its series that have not ended."""
    work: int = field(init=False)
    """A rough size, for comparing how busy pools are."""

    def __post_init__(self) -> None:
        self.id, self.num_open = next(_ids), len(self.tasks)
        self.work = self.tasks.series.history.values.size + self.num_open * self.tasks.question.horizon
        self.jobs.add(self)

    def receive(self, news: Output | Failed) -> None:
        first, stop = self.first + news.first, self.first + news.stop
        if not self.num_open:
            self.jobs.discard(self)
        if isinstance(news, Failed):
            self.result.fail(first, stop, news.error)
            return
        # A retry starts over, and makes the same points again.
        start, values = news.start, news.values
        if start < self.num_told:
            start, values = self.num_told, values[..., self.num_told - start :]
        if values.shape[-1]:
            self.num_crashes = 0
            self.result.add(first, stop, start, values)

    def fail(self, error: AinodeError) -> None:
        """For a job that is in no pool."""
        self.jobs.discard(self)
        self.result.fail(self.first, self.first + len(self.tasks), error)

    def retries(self, running: Sequence[Part] | None) -> list[Job]:
        """The jobs that take its place once its pool has gone. `running` is what that pool was stepping, if known.

        Suspects share no step with others, so if the next pool dies too, the guilty series is known.
        """
        num_done = self.result.num_done[self.first : self.first + len(self.tasks)]
        # Between steps, a pool runs a model's code only to prepare new jobs. A job that is `alone` announces that.
        suspect = (num_done == 0) & (running is None and not self.alone)
        for part in running or ():
            if part.id == self.id:
                suspect[part.first : part.stop] = True
        one_by_one = self.alone or suspect.sum() <= _MAX_SINGLE_SUSPECTS
        cuts = (np.diff(num_done) != 0) | np.diff(suspect) | (suspect[1:] & one_by_one)
        self.jobs.discard(self)
        return [
            replace(
                self,
                tasks=TaskBlock(self.tasks.question, self.tasks.series[first:stop].packed()),
                first=self.first + first,
                num_told=int(num_done[first]),
                alone=bool(self.num_crashes or suspect[first]),
                num_crashes=self.num_crashes + bool(suspect[first] and one_by_one),
            )
            for first, stop in itertools.pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(self.tasks)])
            if num_done[first] < self.tasks.question.horizon
        ]
