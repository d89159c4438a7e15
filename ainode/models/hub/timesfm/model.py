"""Runs TimesFM one round at a time.

The library's own `forward` pads every series to the longest context, stops after one round, and clamps at zero only
if no series of the batch is negative. So its decoder and heads are called from here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import TimesFm2_5Config, TimesFm2_5ModelForPrediction

from ainode.kernels import Kernels
from ainode.models.base import Checkpoint, Model, Row
from ainode.models.hub.architecture import answer, in_batches, length_class, pad_left
from ainode.models.hub.library import load_network
from ainode.models.hub.timesfm import read_config
from ainode.models.scaling import Scale, complete_history
from ainode.models.task import ModelInfo, Task
from ainode.series import Floats

MAX_BATCH = 16


class TimesFmRow(Row):
    def __init__(self, task: Task, patch: int, num_passes: int) -> None:
        super().__init__(task)
        self.patch, self.num_passes = patch, num_passes
        self.scale = Scale.of(task.targets[:, None])
        self.histories = [complete_history(target) for target in self.scale.apply(task.targets[:, None])[:, 0]]
        """Each target, continued by its median so far."""
        self.offsets: Floats | None = None
        """[targets, levels, points]: each quantile's distance from the median, as the first round gave it."""

    @property
    def num_tokens(self) -> int:
        return self.num_passes * sum(-(-len(history) // self.patch) for history in self.histories)


class Round(NamedTuple):
    """A row's output, and its state for the next round."""

    output: Floats
    histories: list[Floats]
    offsets: Floats | None


class TimesFm(Model[TimesFmRow]):
    def __init__(self, info: ModelInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info, self.kernels = info, kernels
        self.config = config = TimesFm2_5Config(**read_config(checkpoint.config))
        self.levels = list(config.quantiles)
        self.median = self.levels.index(0.5)
        self.network = load_network(
            lambda: TimesFm2_5ModelForPrediction(config),
            checkpoint,
            kernels,
            stored_as=lambda name: name.replace("mlp.fc1", "mlp.ff0").replace("mlp.fc2", "mlp.ff1"),
        )
        # Only the newest patch's output is read. Its results are broadcast over the others, which are then ignored.
        last = self.network.model.layers[-1]
        for module in last.self_attn.o_proj, last.mlp:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])

    def prepare(self, task: Task) -> TimesFmRow:
        return TimesFmRow(task, self.config.patch_length, 1 + self.config.force_flip_invariance)

    def step(self, rows: Sequence[TimesFmRow]) -> list[Floats]:
        histories = [history for row in rows for history in row.histories]
        outcomes = iter(in_batches(histories, length_class, self._run, MAX_BATCH))
        rounds = [self._finish(row, np.array([next(outcomes) for _ in row.histories])) for row in rows]
        # Rows are updated last, so that a step that fails can be run again.
        for row, each in zip(rows, rounds, strict=True):
            row.histories, row.offsets = each.histories, each.offsets
        return [each.output for each in rounds]

    @torch.inference_mode()
    def _run(self, batch: list[Floats]) -> list[Floats]:
        """For each series, [levels, points]: the point head's round, then the longer one of the quantile head."""
        values = self.kernels.tensor(pad_left(batch, self.config.patch_length).astype(np.float32))
        if self.config.force_flip_invariance:
            values = torch.cat([values, -values])
        decoded = self.network.model(past_values=values.nan_to_num(), past_values_padding=values.isnan().long())
        last = decoded.last_hidden_state[:, -1]
        heads = torch.cat(
            [self.network.output_projection_point(last), self.network.output_projection_quantiles(last)], 1
        )
        heads = heads * decoded.context_sigma[:, -1:] + decoded.context_mu[:, -1:]
        quantiles = heads.unflatten(1, (-1, 1 + len(self.levels)))[..., 1:].mT  # Index 0 is the mean.
        if self.config.force_flip_invariance:
            quantiles = (quantiles[: len(batch)] - quantiles[len(batch) :].flip(1)) / 2
        return list(quantiles.cpu().double().numpy())

    def _finish(self, row: TimesFmRow, outcome: Floats) -> Round:
        quantiles, far = np.split(outcome, [self.config.horizon_length], axis=-1)
        median, offsets = quantiles[:, [self.median]], row.offsets
        if self.config.use_continuous_quantile_head:
            # Later rounds treat earlier forecasts as observed values, so their own intervals would be too narrow.
            if offsets is None:
                offsets = far - far[:, [self.median]]
            quantiles = median + offsets.take(row.num_done + np.arange(median.shape[-1]), axis=-1, mode="clip")
        quantiles = row.scale.undo(quantiles)
        if self.config.infer_is_positive:
            never_negative = np.nanmin(row.task.targets, axis=1) >= 0
            quantiles[never_negative] = np.maximum(quantiles[never_negative], 0)
        histories = [
            np.concatenate([history, new])[-self.config.context_length :]
            for history, new in zip(row.histories, median[:, 0], strict=True)
        ]
        return Round(answer(row, quantiles, self.levels), histories, offsets)
