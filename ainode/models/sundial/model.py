"""Sundial's forward pass, and the forecast that its samples make."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ainode.blocks import Ints, Lines
from ainode.kernels import DeviceArray, Kernels
from ainode.models.base import Checkpoint
from ainode.models.layers.decoder import Decoder, NetworkOutput, Summarise
from ainode.models.layers.decoder_batch import DecoderBatch
from ainode.models.layers.decoder_config import DecoderConfig
from ainode.models.layers.decoder_layer import NORM_EPS
from ainode.models.layers.decoder_row import Inputs
from ainode.models.layers.line_scaling import complete_histories, standardise, undo_scale, unit_scale
from ainode.models.layers.lines import count_patches, place
from ainode.models.layers.quantiles import as_float64, sample_quantiles
from ainode.models.layers.weights import Weights
from ainode.models.sundial import FLOW, flow_sizes
from ainode.models.sundial.flow import FlowHead
from ainode.models.sundial.noise import Noise, draw_distinct, shape_seeds
from ainode.models.task import ModelInfo, Question, make_question, make_task
from ainode.options import NUM_SAMPLES
from ainode.series import Floats, Series


class Sundial(Decoder):
    def __init__(self, info: ModelInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        weights, config = Weights(checkpoint.weights), DecoderConfig.read(checkpoint.config)
        self.embed = weights.residual_block(kernels, "model.embed_layer", "silu")
        self.head = weights.linear(kernels, f"{FLOW}.cond_embed", norm=weights.norm("model.norm", NORM_EPS))
        self.flow = kernels.rowwise(FlowHead(weights, kernels, *flow_sizes(checkpoint.config)))
        super().__init__(info, config, weights, kernels, num_features=2 * config.patch, norm_first=True)

    @torch.inference_mode()
    def warm_up(self, state_bytes: int) -> int:
        reserved_bytes = super().warm_up(state_bytes)
        shapes = (1, self.config.width), (1, NUM_SAMPLES.default, self.config.round_length)
        self.flow.warm_up(*(torch.zeros(shape, device=self.kernels.device) for shape in shapes))
        return reserved_bytes

    def count_tokens(self, lengths: Ints) -> Ints:
        return count_patches(lengths, self.config.patch, padding=self.config.patch - 1)

    def head_tokens(self, question: Question) -> int:
        # At the published size a token takes 0.23 GFLOP, and the head 0.65 plus 0.41 for each sample.
        return 3 + 2 * int(question.options["num_samples"])

    def read(self, history: Lines, seeds: Sequence[int | None], revin: bool) -> Inputs:
        history = complete_histories(history)
        if revin or None in seeds:
            scaled, scale = standardise(history)
        own = shape_seeds(scaled, history.lengths) if None in seeds else [0] * len(seeds)
        chosen = [shape if given is None else given for given, shape in zip(seeds, own, strict=True)]
        if not revin:
            scaled, scale = history.values, unit_scale(len(history))
        return Inputs(*self._tokens(scaled, history.lengths), scale, chosen)

    def run(self, batches: Sequence[DecoderBatch], summarise: Summarise) -> DeviceArray:
        # The head takes one number of samples at a time, and the batches come sorted by it.
        groups = [list(group) for _, group in groupby(batches, lambda batch: batch.kind.num_samples)]
        draws = [self._noise(group) for group in groups]
        summaries, extras = summarise(batches, [array for draw in draws for array in draw if array is not None])
        on_device, outputs, start = iter(extras), [], 0
        for group, (_, index) in zip(groups, draws, strict=True):
            noise: Any = next(on_device)
            stop = start + sum([batch.num_lines for batch in group])
            outputs.append(self.flow(summaries[start:stop], noise if index is None else noise[next(on_device)]))
            start = stop
        return outputs[0] if len(outputs) == 1 else torch.cat([self.kernels.tensor(each).flatten() for each in outputs])

    def output_shape(self, batch: DecoderBatch) -> tuple[int, int, int]:
        return batch.num_lines, batch.kind.num_samples, self.config.round_length

    def predict(self, batch: DecoderBatch, output: NetworkOutput) -> tuple[Floats, Inputs | None]:
        output = output[..., : batch.num_points]
        lines = np.add.reduce(as_float64(output), axis=1, keepdims=True) / output.shape[1]
        if batch.kind.levels:
            lines = np.concatenate([lines, sample_quantiles(output, batch.kind.levels)], axis=1)
        following = self._following(batch.inputs, output) if batch.kind.continues else None
        return undo_scale(batch.inputs.scale, lines), following

    @torch.inference_mode()
    @np.errstate(all="ignore")
    def sample(self, values: Any, horizon: int, noise: Noise, revin: bool = True) -> Floats:
        """The paths, [samples, horizon], that given noise, [rounds, samples, round length], makes of one series."""
        question = make_question(self.info, horizon, options={"revin": revin})
        row, rounds = self.prepare(make_task(self.info, question, Series(values))), []
        for each in noise[: 1 + row.rounds.later_rounds]:
            (batch,) = self.begin([row])
            summary, (on_device,) = self.summarise([batch], [np.ascontiguousarray(each[None])])
            samples = self.kernels.download(self.flow(summary, on_device))()
            rounds.append(batch.inputs.scale.undo(samples[0, :, : batch.num_points], hold_constant=False))
            self.advance([batch], [self._following(batch.inputs, samples) if batch.kind.continues else None])
            row.num_done += batch.num_points
        return np.concatenate(rounds, axis=1)

    def _noise(self, group: Sequence[DecoderBatch]) -> tuple[Noise, Ints | None]:
        length = self.config.round_length
        rounds = [index for batch in group for row in batch.rows for index in [row.num_done // length] * row.num_lines]
        seeds = [seed for batch in group for seed in batch.inputs.seeds]
        return draw_distinct(list(zip(rounds, seeds, strict=True)), group[0].kind.num_samples, length)

    def _following(self, inputs: Inputs, samples: NetworkOutput) -> Inputs:
        """All of a line's samples go on from one history: their median, and of two middle values the lower."""
        medians = np.sort(samples, axis=1)[:, (samples.shape[1] - 1) // 2]
        return Inputs(
            *self._tokens(medians.ravel(), np.full(len(medians), medians.shape[1])), inputs.scale, inputs.seeds
        )

    def _tokens(self, scaled: NDArray[Any], lengths: Ints) -> tuple[NDArray[np.float32], Ints]:
        """The tokens of packed lines, and how many each has.

        A token is a patch's values, then flags that tell them from the zeros that pad a line's oldest patch.
        """
        patch, counts = self.config.patch, self.count_tokens(lengths)
        ends = np.add.accumulate(counts)
        tokens = np.empty((int(ends[-1]), 2, patch), np.float32)
        tokens.fill(1)
        if len(scaled) < len(tokens) * patch:
            padded = np.zeros(len(tokens) * patch, np.float32)
            place(padded, ends * patch - lengths, scaled, lengths)
            tokens[ends - counts, 1] = np.arange(patch) >= (-lengths % patch)[:, None]
            scaled = padded
        tokens[:, 0] = scaled.reshape(-1, patch)
        return tokens.reshape(-1, 2 * patch), counts
