"""A block of series in Chronos-2, and how it goes on beyond one round."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from ainode.blocks import Ints, Lines
from ainode.models.base import BlockRow
from ainode.models.chronos2 import Chronos2Config
from ainode.models.layers.lines import extend, pack
from ainode.models.layers.quantiles import interpolate_levels, mix_quantiles
from ainode.models.task import TaskBlock
from ainode.series import Floats

PATH_LEVELS = tuple(step / 10 for step in range(1, 10))
"""Beyond the first round, the history is continued along each of these quantiles, and the outcomes are mixed."""


@dataclass(frozen=True)
class Paths:
    """What a row carries from one step to the next, once its first round is over."""

    guesses: Floats
    """[lines, paths, points]: how each path has continued the history."""
    outcomes: tuple[Floats, ...] = ()
    """[lines, levels, points] for each path that has run in this round."""

    def take(self, lines: slice) -> Paths:
        return Paths(self.guesses[lines], tuple(each[lines] for each in self.outcomes))


class Chronos2Row(BlockRow):
    """A step runs one path, so a later round takes nine steps, none much longer than the first round's."""

    def __init__(self, tasks: TaskBlock, config: Chronos2Config) -> None:
        super().__init__(tasks)
        self.config = config
        self.num_lines = len(tasks.series.history)
        """Its targets and covariates."""
        self.paths: Paths | None = None

    @property
    def num_future(self) -> int:
        """The patches that its next step predicts for each line."""
        return -(-min(self.num_remaining, self.config.round_length) // self.config.patch)

    @property
    def series_tokens(self) -> Ints:
        series, config = self.tasks.series, self.config
        lengths = np.minimum(series.lengths + self.num_done, config.max_context)
        return np.asarray(series.num_variates * (-(-lengths // config.patch) + 1 + self.num_future))

    @property
    def num_tokens(self) -> int:
        if self.num_lines > 1:
            return super().num_tokens
        # The scheduler asks often, and for one line Python's integers cost far less than arrays.
        length = min(int(self.tasks.series.history.lengths[0]) + self.num_done, self.config.max_context)
        return -(-length // self.config.patch) + 1 + self.num_future

    @property
    def state_bytes(self) -> int:
        return 0

    def split(self, count: int) -> tuple[Self, Self]:
        first, rest = (type(self)(self.tasks.take(part), self.config) for part in (slice(count), slice(count, None)))
        first.num_done = rest.num_done = self.num_done
        if self.paths is not None:
            first.paths, rest.paths = map(self.paths.take, (slice(first.num_lines), slice(first.num_lines, None)))
        return first, rest

    def history(self) -> Lines:
        """The past that its next step reads."""
        if self.paths is None:
            return self.tasks.series.history
        given, guess = pack([self.tasks.series.history]), self.paths.guesses[:, len(self.paths.outcomes)]
        values = extend(given.values, given.lengths, guess.ravel(), np.full(len(guess), guess.shape[1]))
        return Lines.from_lengths(values, given.lengths + guess.shape[1]).newest(self.config.max_context)

    def future(self) -> Lines:
        """What is known of the points that its next step predicts; an empty line where nothing is."""
        future = self.tasks.series.future
        if future is None:
            nothing = np.zeros(self.num_lines, np.int64)
            return Lines(np.empty(0), nothing, nothing)
        if self.tasks.question.horizon <= self.config.round_length:
            return future
        lengths = np.minimum(future.lengths, min(self.num_remaining, self.config.round_length))
        return Lines(future.values, future.starts + self.num_done, lengths)

    def follow(self, outcome: Floats) -> tuple[Floats, Paths | None]:
        """Given a step's [lines, levels, points], the round's quantiles and the paths to go on with.

        The quantiles have no points until the round's last path has run. The row itself is not changed.
        """
        config, paths, quantiles = self.config, self.paths, outcome
        if paths is not None:
            outcomes = (*paths.outcomes, outcome)
            if len(outcomes) < len(PATH_LEVELS):
                return outcome[..., :0], Paths(paths.guesses, outcomes)
            quantiles = mix_quantiles(np.stack(outcomes), PATH_LEVELS, config.levels)
        if self.num_remaining <= config.round_length:
            return quantiles, None
        guesses, future = interpolate_levels(quantiles, config.levels, PATH_LEVELS), self.future()
        if (lines := np.flatnonzero(future.lengths)).size:
            known = future.take(lines).matrix()[:, None]
            guesses[lines] = np.where(np.isnan(known), guesses[lines], known)
        if paths is not None:
            guesses = np.concatenate([paths.guesses, guesses], axis=2)
        return quantiles, Paths(guesses[..., -config.max_context :])
