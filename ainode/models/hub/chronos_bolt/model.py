"""Runs Chronos-Bolt one round at a time, so that a long horizon can stream and share steps with other requests."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from chronos.chronos_bolt import ChronosBoltModelForForecasting
from transformers import T5Config

from ainode.kernels import Kernels
from ainode.models.base import Checkpoint, Model, Row
from ainode.models.hub.architecture import answer, in_batches, length_class, pad_left
from ainode.models.hub.chronos_bolt import read_config
from ainode.models.hub.library import load_network
from ainode.models.scaling import Scale
from ainode.models.task import ModelInfo, Task
from ainode.series import Floats

MAX_BATCH = 64


class BoltRow(Row):
    def __init__(self, task: Task, patch: int) -> None:
        super().__init__(task)
        self.patch = patch
        self.scale = Scale.of(task.targets[:, None])
        self.paths = self.scale.apply(task.targets[:, None])
        """[targets, paths, length]: the history, and after the first round one continuation of it for each level."""

    @property
    def num_tokens(self) -> int:
        num_targets, num_paths, length = self.paths.shape
        return int(num_targets * num_paths * (-(-length // self.patch) + 2))


class ChronosBolt(Model[BoltRow]):
    def __init__(self, info: ModelInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info, self.kernels = info, kernels
        config = read_config(checkpoint.config)
        self.patch, self.levels = (config["chronos_config"][key] for key in ("input_patch_size", "quantiles"))
        self.network = load_network(
            lambda: ChronosBoltModelForForecasting(T5Config(**config, use_cache=False)),
            checkpoint,
            kernels,
            stored_as=lambda name: "shared.weight" if "embed_tokens" in name else name,
        )

    def prepare(self, task: Task) -> BoltRow:
        return BoltRow(task, self.patch)

    def step(self, rows: Sequence[BoltRow]) -> list[Floats]:
        paths = [path for row in rows for target in row.paths for path in target]
        outcomes = iter(in_batches(paths, length_class, self._run, MAX_BATCH))
        rounds = [self._mix(np.array([[next(outcomes) for _ in target] for target in row.paths])) for row in rows]
        answers = [answer(row, row.scale.undo(each), self.levels) for row, each in zip(rows, rounds, strict=True)]
        continued = [self._continue(row, each) for row, each in zip(rows, rounds, strict=True)]
        for row, longer in zip(rows, continued, strict=True):
            row.paths = longer
        return answers

    @torch.inference_mode()
    def _run(self, batch: list[Floats]) -> list[Floats]:
        context = self.kernels.tensor(pad_left(batch, self.patch).astype(np.float32))
        limit = self.info.capabilities.max_context
        return list(self.network(context=context[:, -limit:]).quantile_preds.cpu().double().numpy())

    def _mix(self, outcomes: Floats) -> Floats:
        """[targets, paths, levels, points] to [targets, levels, points]. Every value counts as one sample."""
        if outcomes.shape[1] == 1:
            return outcomes[:, 0]
        return np.asarray(np.quantile(outcomes, self.levels, axis=(1, 2)).swapaxes(0, 1))

    def _continue(self, row: BoltRow, quantiles: Floats) -> Floats:
        if row.num_remaining <= quantiles.shape[-1]:
            return row.paths
        histories = np.broadcast_to(row.paths, (*quantiles.shape[:2], row.paths.shape[-1]))
        return np.concatenate([histories, quantiles], axis=-1)[..., -self.info.capabilities.max_context :]
