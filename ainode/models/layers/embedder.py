"""What the native models share in making embeddings, and in reading those that a request gives."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ainode.blocks import Bools, Ints, Lines, offsets_of, ranges
from ainode.embeddings import NUM_HEADER
from ainode.errors import ForecastFailed, InvalidInput
from ainode.models.base import BlockModel, BlockRow
from ainode.models.embedding import EmbeddingQuestion
from ainode.models.layers.lines import join, pack
from ainode.models.scaling import Scale
from ainode.models.task import Question, TaskBlock
from ainode.series import Floats

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Encoded:
    """The tokens of some lines, on their way through the device."""

    wait: Callable[[], Vectors]
    lengths: Ints
    """Each line's number of tokens. A patch with no value may have none."""
    positions: Ints
    """Each token's place among its line's patches."""
    scale: Scale
    seeds: Sequence[int] = ()


class EmbeddingRow(BlockRow):
    def __init__(self, tasks: TaskBlock) -> None:
        super().__init__(tasks)
        assert tasks.question.embedding is not None
        self.asked: EmbeddingQuestion = tasks.question.embedding

    @property
    def series_tokens(self) -> Ints:
        series = self.tasks.series
        return series.num_variates * self.asked.rows_per_line(series.lengths)

    def split(self, count: int) -> tuple[Self, Self]:
        return type(self)(self.tasks.take(slice(count))), type(self)(self.tasks.take(slice(count, None)))


class Embedder(BlockModel[EmbeddingRow]):
    """It shares a model's weights, and answers in one round. A patch that the model does not read gets zeros."""

    @abstractmethod
    def encode(self, history: Lines, num_variates: Ints, question: Question, input_layer: bool) -> Encoded:
        """Start on packed lines. Either all of their series have one line, or none has."""

    def prepare_block(self, tasks: TaskBlock) -> EmbeddingRow:
        row = EmbeddingRow(tasks)
        if row.asked.use == "input" and tasks.series.has_covariates:
            raise InvalidInput("Input embeddings have no place for covariates. Leave those out.", "past_covariates")
        return row

    def record(self, row: EmbeddingRow, output: Floats) -> Floats:
        """The options that act on forecasts, such as the bounds, do not apply."""
        if not np.isfinite(output).all():
            raise ForecastFailed(f"{self.info.name} gave an embedding that is not finite for this series.")
        row.num_done = output.shape[-1]
        return output

    @np.errstate(all="ignore")
    def launch(self, rows: Sequence[EmbeddingRow]) -> Callable[[], list[Floats]]:
        by_kind: dict[object, list[EmbeddingRow]] = {}
        for row in rows:
            by_kind.setdefault((row.asked.use, row.tasks.question.options.get("revin")), []).append(row)
        started = [(alike, self._start(alike)) for alike in by_kind.values()]

        def finish() -> list[Floats]:
            outputs = {row: output for alike, wait in started for row, output in zip(alike, wait(), strict=True)}
            return [outputs[row] for row in rows]

        return finish

    def _start(self, rows: list[EmbeddingRow]) -> Callable[[], list[Floats]]:
        asked, blocks = rows[0].asked, [row.tasks.series for row in rows]
        history = pack([block.history for block in blocks])
        num_variates, num_targets = join([b.num_variates for b in blocks]), join([b.num_targets for b in blocks])
        passes = []
        for chosen in num_variates == 1, num_variates > 1:
            if len(lines := np.flatnonzero(chosen.repeat(num_variates))):
                with torch.inference_mode():
                    own = pack([history.take(lines)]), num_variates[chosen]
                    passes.append((lines, self.encode(*own, rows[0].tasks.question, asked.use == "input")))

        def finish() -> list[Floats]:
            counts = asked.rows_per_line(history.lengths)
            table, starts = _table(asked, counts, passes), offsets_of(counts)
            targets = ranges(offsets_of(num_variates)[:-1], num_targets)
            table = table[ranges(starts[targets], counts[targets])]
            if asked.use == "series":  # The mean of the tokens that were read: the flags add up to their number.
                table = np.add.reduceat(table, offsets_of(counts[targets])[offsets_of(num_targets)[:-1]])
                table /= table[:, -1:]
            ends = np.cumsum([row.tasks.num_output_lines for row in rows])
            return np.split(table[:, None, : asked.row_width], ends[:-1])

        return finish


def _table(asked: EmbeddingQuestion, counts: Ints, passes: list[tuple[Ints, Encoded]]) -> Floats:
    """`counts` rows for each line, with a last column that is 1 for the tokens that were read."""
    width, starts = asked.layout.width, offsets_of(counts)
    table = np.zeros((starts[-1], width + 1))
    for lines, encoded in passes:
        places = starts[lines].repeat(encoded.lengths) + encoded.positions + (asked.use == "input")
        table[places, :width], table[places, width] = encoded.wait(), 1
        if asked.use == "input":
            scale, seeds = encoded.scale, np.array(encoded.seeds or [0] * len(lines), np.uint64)
            spread = np.where(scale.constant, 0.0, scale.spread)
            header = np.full(len(lines), width), scale.centre, spread, *divmod(seeds, 2**32)
            table[starts[lines], :NUM_HEADER] = np.column_stack(header)
    return table


@dataclass(frozen=True)
class Given:
    """The input embeddings of some lines, one line after another."""

    vectors: Vectors
    known: Bools
    num_patches: Ints
    scale: Scale
    seeds: list[int]

    @staticmethod
    def read(lines: Lines, width: int) -> Given:
        header = lines.values[lines.starts[:, None] + np.arange(NUM_HEADER)]
        body = Lines(lines.values, lines.starts + NUM_HEADER, lines.lengths - NUM_HEADER)
        patches = body.packed().values.reshape(-1, width + 1)
        centre, spread = header[:, 1:2], header[:, 2:3]
        return Given(
            patches[:, :-1].astype(np.float32),
            patches[:, -1] != 0,
            count_given(lines.lengths, width),
            Scale(centre, np.where(spread > 0, spread, 1.0), spread == 0),
            [int(high) << 32 | int(low) for high, low in header[:, 3:].tolist()],
        )


def count_given(lengths: Ints, width: int) -> Ints:
    """The patches in lines of input embeddings."""
    return (lengths - NUM_HEADER) // (width + 1)
