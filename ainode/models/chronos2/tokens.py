"""How Chronos-2 reads lines: a token for each patch of the past, a separator, and one for each patch to predict."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Bools, Ints, Lines, ranges
from ainode.kernels import Groups, Spans
from ainode.kernels.cpu import first_that_runs
from ainode.kernels.cpu.patches import CompiledCut
from ainode.models.chronos2 import Chronos2Config
from ainode.models.layers.line_scaling import standardise
from ainode.models.layers.lines import per_item, place, starts_of
from ainode.models.scaling import Scale
from ainode.series import Floats


@dataclass(slots=True)
class Tokens:
    """The tokens of some lines, with a span for each line."""

    features: NDArray[np.float32]
    """[tokens, 3 * patch]: the patch's times, its values, and flags for which of those are known."""
    spans: Spans

    def take(self, lines: Bools) -> Tokens:
        spans, tokens = self.spans, lines.repeat(self.spans.lengths)
        some = Spans(spans.lengths[lines], spans.num_wanted[lines], spans.positions[tokens])
        return Tokens(self.features[tokens], some)

    def groups(self, num_variates: Ints) -> tuple[Groups, Groups]:
        """The tokens of one series at one time attend to each other. This groups all tokens, then the wanted ones."""
        spans, series = self.spans, np.arange(len(num_variates)).repeat(num_variates)
        moments = series.repeat(spans.lengths) << 32 | spans.positions
        return _groups(moments), _groups(moments[spans.wanted_tokens()])


def _groups(moments: Ints) -> Groups:
    order = np.argsort(moments, kind="stable")
    ordered = moments[order]
    bounds = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, [len(order)]])
    return Groups(order, bounds[1:] - bounds[:-1])


class Tokenizer:
    def __init__(self, config: Chronos2Config) -> None:
        self.config, patch = config, config.patch
        self._max_past = -(-config.max_context // patch)
        times = np.arange(-self._max_past * patch, config.round_length).reshape(-1, patch) / config.time_scale
        blank = np.zeros((len(times), 3, patch), np.float32)
        blank[:, 0] = times
        self._blank = np.insert(blank, self._max_past, 0, axis=0)
        """Tokens with no values, from the oldest past to the furthest future. The separator is all zeros."""
        compiled = partial(CompiledCut, blank=self._blank, max_past=self._max_past, squashed=config.arcsinh)
        self.compiled_cut = first_that_runs(compiled)

    def __call__(self, history: Lines, future: Lines | None, num_future: Ints) -> tuple[Tokens, Scale]:
        """Both sets of lines are packed. `num_future` has each line's patches to predict."""
        scaled, scale = standardise(history)
        if future is not None:
            centre, spread = (per_item(each[:, 0], future.lengths) for each in (scale.centre, scale.spread))
            future = Lines(self._squash((future.values - centre) / spread), future.starts, future.lengths)
        cut = self.compiled_cut or self.plain_cut
        return Tokens(*cut(scaled, history.lengths, future, num_future)), scale

    def plain_cut(
        self, scaled: Floats, past_lengths: Ints, ahead: Lines | None, num_future: Ints
    ) -> tuple[NDArray[np.float32], Spans]:
        """The tokens of a past that is `scaled`, and of what is known `ahead`, which is squashed as well."""
        patch = self.config.patch
        num_past = (past_lengths + (patch - 1)) // patch
        lengths = num_past + num_future + 1
        starts = starts_of(lengths)
        separators, places = starts + num_past, np.arange(int(starts[-1] + lengths[-1]))

        values = np.full((len(places), patch), np.nan, np.float32)
        past = self._squash(scaled.astype(np.float32))  # Unlike the future, the scaled past cannot overflow.
        place(values.ravel(), separators * patch - past_lengths, past, past_lengths)
        if ahead is not None:
            values.ravel()[ranges((separators + 1) * patch, ahead.lengths)] = ahead.values
        missing = np.isnan(values)
        np.putmask(values, missing, 0)

        times = places - per_item(separators - self._max_past, lengths)
        features = self._blank.take(times, axis=0)
        features[:, 1], features[:, 2] = values, ~missing
        positions = places - per_item(starts, lengths)
        # A patch of the past with no value is hidden from all attention, so it need not run.
        if np.count_nonzero(np.isnan(past)):
            kept = (times >= self._max_past) | ~missing.all(axis=1)
            features, positions, lengths = (
                features[kept],
                positions[kept],
                np.add.reduceat(kept, starts, dtype=np.int64),
            )
        return features.reshape(-1, 3 * patch), Spans(lengths, num_future, positions)

    def closing_tokens(self) -> NDArray[np.float32]:
        """The separator, and a round of patches to predict of which nothing is known."""
        return self._blank[self._max_past :].reshape(-1, 3 * self.config.patch)

    def _squash(self, scaled: NDArray[Any]) -> NDArray[Any]:
        """In place."""
        return np.arcsinh(scaled, out=scaled) if self.config.arcsinh else scaled
