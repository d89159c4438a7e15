"""One step of Chronos-2: its rows' lines are joined, read, encoded, and turned into quantiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ainode.blocks import ranges
from ainode.kernels import AttentionSpec, Kernels
from ainode.models.base import BlockModel, Checkpoint
from ainode.models.chronos2 import Chronos2Config
from ainode.models.chronos2.encoder import Encoder
from ainode.models.chronos2.read_out import fastest_read_out, unsquash
from ainode.models.chronos2.row import Chronos2Row, Paths
from ainode.models.chronos2.tokens import Tokenizer, Tokens
from ainode.models.layers.line_scaling import held_spread, take_scale, undo_scale
from ainode.models.layers.lines import join, pack, starts_of
from ainode.models.layers.lora import Adaptable
from ainode.models.layers.quantiles import interpolate_levels, sort_levels
from ainode.models.layers.weights import Weights
from ainode.models.scaling import Scale
from ainode.models.task import ModelInfo, TaskBlock
from ainode.series import Floats

NetworkOutput = NDArray[np.float32]


class Chronos2Kind(NamedTuple):
    """The outputs of rows of one kind are worked on together."""

    num_future: int
    levels: tuple[float, ...]
    one_round: bool


@dataclass(slots=True)
class Chronos2Batch:
    """The rows of one kind in a step. Their lines lie side by side, in this order."""

    kind: Chronos2Kind
    rows: list[Chronos2Row]
    num_lines: int


class Chronos2(Adaptable[Chronos2Row]):
    def __init__(self, info: ModelInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info, self.kernels = info, kernels
        self.config = config = Chronos2Config.read(checkpoint.config)
        self.tokenize, self.read_out = Tokenizer(config), fastest_read_out(config.levels, config.arcsinh)
        weights = Weights(checkpoint.weights)
        self.encoder, self.maps = Encoder(config, weights, kernels), weights.maps
        self.along_time = AttentionSpec(config.num_heads, config.head_dim, scale=1.0, rope_theta=config.rope_theta)
        self.network = kernels.packed(self.encoder, self.along_time, 3 * config.patch, grouped=True)

    def replace_layers(self, adapted: Callable[[Any], Any]) -> None:
        self.encoder = adapted(self.encoder)
        self.network = self.kernels.packed(self.encoder, self.along_time, 3 * self.config.patch, grouped=True)

    def warm_up(self, state_bytes: int) -> int:
        return self.network.warm_up(state_bytes)

    def for_embeddings(self, given: bool) -> BlockModel[Any]:
        from ainode.models.chronos2.embeddings import Chronos2Embedder, Chronos2FromEmbeddings

        return Chronos2FromEmbeddings(self) if given else Chronos2Embedder(self)

    def prepare_block(self, tasks: TaskBlock) -> Chronos2Row:
        return Chronos2Row(tasks, self.config)

    def launch(self, rows: Sequence[Chronos2Row]) -> Callable[[], list[Floats]]:
        by_kind: dict[Chronos2Kind, list[Chronos2Row]] = {}
        for row in rows:
            question = row.tasks.question
            kind = Chronos2Kind(row.num_future, question.levels, question.horizon <= self.config.round_length)
            by_kind.setdefault(kind, []).append(row)
        batches = [Chronos2Batch(kind, own, sum([row.num_lines for row in own])) for kind, own in by_kind.items()]
        ordered = [row for batch in batches for row in batch.rows]

        history, future = pack([row.history() for row in ordered]), None
        if any(row.tasks.series.future is not None for row in ordered):
            future = pack([row.future() for row in ordered])
        num_future = np.array([count for batch in batches for count in [batch.kind.num_future] * batch.num_lines])
        tokens, scale = self.tokenize(history, future, num_future)
        wait = self._encode(tokens, ordered)
        return lambda: self._finish(rows, batches, scale, wait())

    def _encode(self, tokens: Tokens, rows: Sequence[Chronos2Row]) -> Callable[[], NetworkOutput]:
        """Start the network. The function that is returned waits for [future patches, levels * patch]."""
        download = self.kernels.download
        if all(row.num_lines == len(row.tasks) for row in rows):
            return download(self.network_for(rows)(tokens.features, tokens.spans)[0])
        num_variates = join([row.tasks.series.num_variates for row in rows])
        grouped = num_variates > 1
        if grouped.all():
            return download(self.network_for(rows)(tokens.features, tokens.spans, tokens.groups(num_variates))[0])

        # A lone series takes a shortcut through each layer. In a pass with groups it would cost more, and at a narrow
        # precision its numbers would depend on its neighbours. So there are two passes, and one download.
        in_group = grouped.repeat(num_variates)
        lone, others = tokens.take(~in_group), tokens.take(in_group)
        first = self.network_for(rows, ~in_group)(lone.features, lone.spans)[0]
        groups = others.groups(num_variates[grouped])
        second = self.network_for(rows, in_group)(others.features, others.spans, groups)[0]
        wait = download(torch.cat([self.kernels.tensor(first), self.kernels.tensor(second)]))
        in_second = in_group.repeat(tokens.spans.num_wanted)
        order = np.where(in_second, len(first) + np.cumsum(in_second), np.cumsum(~in_second)) - 1
        return lambda: wait()[order]

    def _finish(
        self, rows: Sequence[Chronos2Row], batches: list[Chronos2Batch], scale: Scale, output: NetworkOutput
    ) -> list[Floats]:
        config, line = self.config, 0
        results: dict[Chronos2Row, tuple[Floats, Paths | None]] = {}
        for batch in batches:
            count = batch.num_lines * batch.kind.num_future
            patches, output = (
                output[:count].reshape(batch.num_lines, -1, len(config.levels), config.patch),
                output[count:],
            )
            own = scale if len(batches) == 1 else take_scale(scale, slice(line, line + batch.num_lines))
            line += batch.num_lines
            forecast = self._forecast_one_round if batch.kind.one_round else self._forecast_along_paths
            results.update(zip(batch.rows, forecast(batch, patches, own), strict=True))
        for row in rows:  # Nothing can fail from here on.
            row.paths = results[row][1]
        return [results[row][0] for row in rows]

    def _forecast_one_round(
        self, batch: Chronos2Batch, patches: NetworkOutput, scale: Scale
    ) -> list[tuple[Floats, Paths | None]]:
        """`patches` is [lines, patches, levels, patch]. Only the targets' levels that were asked for are converted."""
        counts = [row.tasks.series.num_target_lines for row in batch.rows]
        if sum(counts) < batch.num_lines:
            series = [row.tasks.series for row in batch.rows]
            firsts = starts_of(join([each.num_variates for each in series]))
            targets = ranges(firsts, join([each.num_targets for each in series]))
            patches, scale = patches[targets], take_scale(scale, targets)
        forecast, start = self.read_out(patches, (0.5, *batch.kind.levels), scale.centre, held_spread(scale)), 0
        results: list[tuple[Floats, Paths | None]] = []
        for count in counts:
            results.append((forecast[start : start + count], None))
            start += count
        return results

    def _forecast_along_paths(
        self, batch: Chronos2Batch, patches: NetworkOutput, scale: Scale
    ) -> list[tuple[Floats, Paths | None]]:
        levels, results, start = self.config.levels, [], 0
        scaled = unsquash(patches.swapaxes(1, 2), self.config.arcsinh)
        outcomes = undo_scale(scale, scaled.reshape(len(patches), len(levels), -1))
        for row in batch.rows:
            quantiles, paths = row.follow(outcomes[start : start + row.num_lines].copy())
            ordered = sort_levels(quantiles[row.tasks.series.target_lines])
            results.append((interpolate_levels(ordered, levels, (0.5, *batch.kind.levels)), paths))
            start += row.num_lines
        return results
