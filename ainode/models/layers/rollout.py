"""A base for models in which each series keeps a state of its own, while all series share one packed pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Ints, offsets_of
from ainode.kernels import Groups, Kernels, PackedNetwork, Spans
from ainode.models.base import BlockModel, BlockRow
from ainode.models.layers.lines import join
from ainode.models.task import Task, TaskBlock
from ainode.series import Floats


@dataclass(frozen=True)
class Feed:
    """What one series gives to a step, and what it does with the answer."""

    tokens: NDArray[np.float32]
    spans: Spans
    finish: Callable[[Floats], tuple[Floats, Rollout]]
    """From the outputs of the wanted tokens to [targets, 1 + levels, points], and the state for the next step."""
    groups: tuple[Groups, Groups] | None = None
    """Of all its tokens, and of the wanted ones."""


class Rollout(ABC):
    """One series between two steps. It never changes, so a step that fails can be run again."""

    @property
    @abstractmethod
    def num_tokens(self) -> int: ...

    @property
    def state_bytes(self) -> int:
        return 0

    @abstractmethod
    def feed(self) -> Feed: ...


class RolloutRow(BlockRow):
    def __init__(self, tasks: TaskBlock, rollouts: list[Rollout]) -> None:
        super().__init__(tasks)
        self.rollouts = rollouts

    @property
    def series_tokens(self) -> Ints:
        return np.array([each.num_tokens for each in self.rollouts], np.int64)

    @property
    def series_state_bytes(self) -> Ints:
        return np.array([each.state_bytes for each in self.rollouts], np.int64)

    def split(self, count: int) -> tuple[Self, Self]:
        first, rest = (
            type(self)(self.tasks.take(part), self.rollouts[part]) for part in (slice(count), slice(count, None))
        )
        first.num_done = rest.num_done = self.num_done
        self.rollouts = []
        return first, rest


class RolloutModel(BlockModel[RolloutRow]):
    kernels: Kernels
    network: PackedNetwork

    @abstractmethod
    def begin(self, task: Task) -> Rollout: ...

    def warm_up(self, state_bytes: int) -> int:
        return self.network.warm_up(state_bytes)

    # Numpy's warnings are off, as in a step: a forecast that overflows is refused as not finite.
    @np.errstate(all="ignore")
    def prepare_block(self, tasks: TaskBlock) -> RolloutRow:
        return RolloutRow(tasks, [self.begin(tasks.task(index)) for index in range(len(tasks))])

    def launch(self, rows: Sequence[RolloutRow]) -> Callable[[], list[Floats]]:
        feeds = [rollout.feed() for row in rows for rollout in row.rollouts]
        tokens, spans = join([feed.tokens for feed in feeds]), _join_spans([feed.spans for feed in feeds])
        pairs = [feed.groups for feed in feeds if feed.groups]
        groups = None
        if pairs:
            groups = _join_groups([every for every, _ in pairs]), _join_groups([wanted for _, wanted in pairs])
        wait = self.kernels.download(self.network(tokens, spans, groups)[0])
        return lambda: _finish(rows, feeds, wait().astype(np.float64))


def _finish(rows: Sequence[RolloutRow], feeds: Sequence[Feed], output: Floats) -> list[Floats]:
    parts = np.split(output, np.cumsum([feed.spans.num_wanted.sum() for feed in feeds[:-1]], dtype=np.int64))
    results = (feed.finish(part) for feed, part in zip(feeds, parts, strict=True))
    by_row = [[next(results) for _ in row.rollouts] for row in rows]
    forecasts = [np.concatenate([forecast for forecast, _ in own]) for own in by_row]
    for row, own in zip(rows, by_row, strict=True):  # Nothing can fail from here on.
        row.rollouts = [rollout for _, rollout in own]
    return forecasts


def _join_spans(parts: Sequence[Spans]) -> Spans:
    """Either all the parts have slots, or none has."""
    slots = [part.slots for part in parts if part.slots is not None]
    return Spans(
        join([part.lengths for part in parts]),
        join([part.num_wanted for part in parts]),
        join([part.positions for part in parts]),
        join([part.past_lengths() for part in parts]) if slots else None,
        join(slots) if slots else None,
    )


def _join_groups(parts: Sequence[Groups]) -> Groups:
    starts = offsets_of(np.array([len(part.order) for part in parts]))
    orders = [part.order + start for part, start in zip(parts, starts, strict=False)]
    return Groups(join(orders), join([part.sizes for part in parts]))
