"""Timer-XL's forward pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ainode.blocks import Ints, Lines
from ainode.kernels import DeviceArray, Kernels
from ainode.models.base import Checkpoint
from ainode.models.layers.decoder import Decoder, NetworkOutput, Summarise
from ainode.models.layers.decoder_batch import DecoderBatch
from ainode.models.layers.decoder_config import DecoderConfig
from ainode.models.layers.decoder_layer import NORM_EPS
from ainode.models.layers.decoder_row import Inputs
from ainode.models.layers.line_scaling import complete_histories, standardise, undo_scale, unit_scale
from ainode.models.layers.lines import count_patches, whole_patches
from ainode.models.layers.weights import Weights
from ainode.models.task import ModelInfo
from ainode.series import Floats


class TimerXL(Decoder):
    def __init__(self, info: ModelInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        weights, config = Weights(checkpoint.weights), DecoderConfig.read(checkpoint.config)
        self.embed = weights.linear(kernels, "model.embed_layer.emb")
        self.head = weights.linear(kernels, "lm_heads.0", norm=weights.norm("model.norm", NORM_EPS))
        # A single call has only a few tokens, and waits for the weights to come from memory. 12-bit weights come a
        # quarter sooner, and since they are rotated first, their error stays near float16's whatever their outliers.
        # A narrow model stays in the cache, and would gain nothing.
        bits = 12 if config.width >= 512 else 16
        super().__init__(info, config, weights, kernels, num_features=config.patch, norm_first=False, layer_bits=bits)

    def count_tokens(self, lengths: Ints) -> Ints:
        return count_patches(lengths, self.config.patch)

    def read(self, history: Lines, seeds: Sequence[int | None], revin: bool) -> Inputs:
        history = complete_histories(history, self.config.patch)
        return self._inputs(whole_patches(history, self.config.patch), revin)

    def run(self, batches: Sequence[DecoderBatch], summarise: Summarise) -> DeviceArray:
        return summarise(batches, ())[0]

    def output_shape(self, batch: DecoderBatch) -> tuple[int, int, int]:
        return batch.num_lines, 1, self.config.round_length

    def predict(self, batch: DecoderBatch, output: NetworkOutput) -> tuple[Floats, Inputs | None]:
        points = undo_scale(batch.inputs.scale, output)
        if not batch.kind.continues:
            return points, None
        # As in the authors' code, a later round is scaled by the round before it alone.
        lines = Lines.from_lengths(points.ravel(), np.full(len(points), self.config.round_length))
        return points, self._inputs(lines, batch.kind.revin)

    def _inputs(self, lines: Lines, revin: bool) -> Inputs:
        scaled, scale = standardise(lines, ddof=1) if revin else (lines.values, unit_scale(len(lines)))
        tokens = scaled.astype(np.float32).reshape(-1, self.config.patch)
        return Inputs(tokens, self.count_tokens(lines.lengths), scale, [])
