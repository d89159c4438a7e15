"""The causal transformer under Sundial and Timer-XL, and the course of one step through it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ainode.blocks import Ints, Lines
from ainode.kernels import Attention, AttentionSpec, DeviceArray, Kernels
from ainode.models.base import BlockModel
from ainode.models.layers.decoder_batch import DecoderBatch, RowKind, spans_of
from ainode.models.layers.decoder_config import DecoderConfig
from ainode.models.layers.decoder_layer import ROPE_THETA, DecoderLayer, layer_norm
from ainode.models.layers.decoder_row import DecoderRow, Inputs, Rounds
from ainode.models.layers.lines import join, pack
from ainode.models.layers.lora import Adaptable
from ainode.models.layers.weights import Weights
from ainode.models.task import ModelInfo, Question, TaskBlock
from ainode.series import Floats

NetworkOutput = NDArray[np.float32]
Summarise = Callable[[Sequence[DecoderBatch], Sequence[NDArray[Any]]], tuple[DeviceArray, Sequence[DeviceArray]]]


class Decoder(Adaptable[DecoderRow]):
    """A round reads the new tokens, and turns the newest one's output, its summary, into the next points."""

    embed: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    """Takes the last layer's output, before `model.norm`, and gives the summary."""

    def __init__(
        self,
        info: ModelInfo,
        config: DecoderConfig,
        weights: Weights,
        kernels: Kernels,
        num_features: int,
        norm_first: bool,
        layer_bits: int = 16,
    ) -> None:
        """`layer_bits` is how many bits `auto` may round the layers' weights to."""
        self.info, self.config, self.kernels = info, config, kernels
        narrowed = kernels.narrowed(layer_bits)
        self.layers = [DecoderLayer(weights, narrowed, index, norm_first) for index in range(config.num_layers)]
        head_dim = config.width // config.num_heads
        self.final_norm = layer_norm(weights, "model.norm", kernels)
        """For embeddings. A forecast has it folded into `head`."""
        self.num_features = num_features
        self.attention_spec = AttentionSpec(
            config.num_heads, head_dim, head_dim**-0.5, causal=True, rope_theta=ROPE_THETA
        )
        self.network = kernels.packed(self._forward, self.attention_spec, num_features, config.num_layers)
        self.slab, self.maps = self.network.slab, weights.maps

    @abstractmethod
    def count_tokens(self, lengths: Ints) -> Ints:
        """The tokens that histories of these lengths make."""

    def head_tokens(self, question: Question) -> int:
        """What it costs to turn one summary into points, in tokens."""
        return 0

    @abstractmethod
    def read(self, history: Lines, seeds: Sequence[int | None], revin: bool) -> Inputs:
        """The first round's inputs. `history` is packed, and `seeds` has each line's `seed` option."""

    @abstractmethod
    def run(self, batches: Sequence[DecoderBatch], summarise: Summarise) -> DeviceArray:
        """Start the device's work. The result has the outputs of all batches, one after another."""

    @abstractmethod
    def output_shape(self, batch: DecoderBatch) -> tuple[int, int, int]:
        """Of a batch's part of what `run` gives: [lines, samples, points]."""

    @abstractmethod
    def predict(self, batch: DecoderBatch, output: NetworkOutput) -> tuple[Floats, Inputs | None]:
        """This round's [lines, 1 + levels, points], and the next round's inputs if the batch continues."""

    def replace_layers(self, adapted: Callable[[Any], Any]) -> None:
        self.embed, self.layers, self.head = adapted((self.embed, self.layers, self.head))
        self.network = self.kernels.packed(self._forward, self.attention_spec, self.num_features, len(self.layers))
        self.network.slab = self.slab

    def warm_up(self, state_bytes: int) -> int:
        return self.network.warm_up(state_bytes)

    def for_embeddings(self, given: bool) -> BlockModel[Any]:
        from ainode.models.layers.decoder_embeddings import DecoderEmbedder, DecoderFromEmbeddings

        return DecoderFromEmbeddings(self) if given else DecoderEmbedder(self)

    def prepare_block(self, tasks: TaskBlock) -> DecoderRow:
        config, question = self.config, tasks.question
        later_rounds = (question.horizon - 1) // config.round_length
        # With revin, one new point changes every token. Only the very same context could hit, and for bulk input
        # that is too rare to pay for. It would also push the contexts of single calls out of the cache.
        caches = self.prefix_cache is not None and (len(tasks) == 1 or not question.options["revin"])
        token_bytes = self.slab.token_bytes if later_rounds or caches else 0
        rounds = Rounds(
            later_rounds, config.round_length // config.patch, self.head_tokens(question), token_bytes, caches
        )
        return DecoderRow(tasks, rounds, self.count_tokens(tasks.series.history.lengths))

    def launch(self, rows: Sequence[DecoderRow]) -> Callable[[], list[Floats]]:
        batches = self.begin(rows)
        wait = self.kernels.download(self.run(batches, self.summarise))
        return lambda: self._finish(rows, batches, wait())

    def begin(self, rows: Sequence[DecoderRow]) -> list[DecoderBatch]:
        """Join the rows of each kind, read their inputs, and give them slots."""
        by_kind: dict[RowKind, list[DecoderRow]] = {}
        for row in rows:
            by_kind.setdefault(RowKind.of(row, self.config.round_length), []).append(row)
        batches = []
        for kind, members in sorted(by_kind.items()):
            if kind.started:
                inputs = Inputs.join([row.state.inputs for row in members if row.state is not None])
            else:
                seeds = [seed for row in members for seed in [row.tasks.question.options["seed"]] * row.num_lines]
                inputs = self.read(pack([row.tasks.series.history for row in members]), seeds, kind.revin)
            num_points = min(self.config.round_length, max([row.num_remaining for row in members]))
            batches.append(DecoderBatch(kind, members, inputs, num_points))
            batches[-1].assign_slots(self.slab, self.prefix_cache)
        return batches

    def summarise(
        self, batches: Sequence[DecoderBatch], extras: Sequence[NDArray[Any]] = ()
    ) -> tuple[DeviceArray, Sequence[DeviceArray]]:
        """Each line's summary, and `extras` on the device. They go there in one upload with the tokens."""
        tokens = join([batch.inputs.tokens for batch in batches])
        network = self.network_for(row for batch in batches for row in batch.rows)
        return network(tokens, spans_of(batches), extras=extras)

    def advance(self, batches: Sequence[DecoderBatch], following: Sequence[Inputs | None]) -> None:
        """Move the rows on to their next round. Whatever can fail is done before the first of them changes."""
        if len(batches) == 1 and batches[0].lease is None:
            return  # Its rows have no state, and get none.
        pairs = zip(batches, following, strict=True)
        states = [batch.keep(self.slab, self.prefix_cache, inputs) for batch, inputs in pairs]
        for batch, own in zip(batches, states, strict=True):
            for row, state in zip(batch.rows, own, strict=True):
                row.state = state

    def _finish(self, rows: Sequence[DecoderRow], batches: list[DecoderBatch], output: NetworkOutput) -> list[Floats]:
        forecasts, following, output, offset = {}, [], np.ascontiguousarray(output), 0
        for batch in batches:
            own = np.ndarray(self.output_shape(batch), output.dtype, output, offset)
            forecast, inputs = self.predict(batch, own)
            following.append(inputs)
            offset, start = offset + own.nbytes, 0
            for row in batch.rows:
                forecasts[row] = forecast[start : start + row.num_lines]
                start += row.num_lines
        self.advance(batches, following)
        return [forecasts[row] for row in rows]

    def transform(self, h: Tensor, attention: Attention) -> Tensor:
        """Embedded tokens to the last layer's output for the wanted ones."""
        for layer in self.layers:
            h = layer(h, attention, last=layer is self.layers[-1])
        return h

    def _forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        return self.head(self.transform(self.embed(tokens), attention))
