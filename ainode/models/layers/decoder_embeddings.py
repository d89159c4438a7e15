"""Embeddings out of Sundial and Timer-XL, and their forecasts from embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ainode.blocks import Ints, Lines, offsets_of, ranges
from ainode.kernels import DeviceArray, Spans
from ainode.models.layers.decoder import Decoder, NetworkOutput, Summarise
from ainode.models.layers.decoder_batch import DecoderBatch
from ainode.models.layers.decoder_row import Inputs
from ainode.models.layers.embedder import Embedder, Encoded, Given, count_given
from ainode.models.task import Question
from ainode.series import Floats


class DecoderEmbedder(Embedder):
    """A patch's embedding is the last layer's output, after the final norm."""

    def __init__(self, model: Decoder) -> None:
        self.info, self._model = model.info, model
        self._network = model.kernels.packed(
            lambda tokens, attention: model.final_norm(model.transform(model.embed(tokens), attention)),
            model.attention_spec,
            model.num_features,
        )

    def encode(self, history: Lines, num_variates: Ints, question: Question, input_layer: bool) -> Encoded:
        model, kernels = self._model, self._model.kernels
        inputs = model.read(history, [None] * len(history), question.options["revin"])
        lengths = inputs.lengths
        positions = ranges(np.zeros_like(lengths), lengths)
        vectors: DeviceArray
        if input_layer:
            vectors = model.embed(kernels.tensor(inputs.tokens))
        else:
            vectors = self._network(inputs.tokens, Spans(lengths, lengths, positions))[0]
        num_skipped = model.count_tokens(history.lengths) - lengths  # The patches of a leading gap.
        places = positions + num_skipped.repeat(lengths)
        return Encoded(kernels.download(vectors), lengths, places, inputs.scale, inputs.seeds)


class DecoderFromEmbeddings(Decoder):
    """The same layers with no first one. The patches that it forecasts are embedded before they are fed back."""

    def __init__(self, model: Decoder) -> None:
        self.info, self.config, self.kernels, self._model = model.info, model.config, model.kernels, model
        self.network = model.kernels.packed(
            lambda vectors, attention: model.head(model.transform(vectors, attention)),
            model.attention_spec,
            model.config.width,
            model.config.num_layers,
        )
        self.slab = self.network.slab

    def count_tokens(self, lengths: Ints) -> Ints:
        return count_given(lengths, self.config.width)

    def head_tokens(self, question: Question) -> int:
        return self._model.head_tokens(question)

    def read(self, history: Lines, seeds: Sequence[int | None], revin: bool) -> Inputs:
        given = Given.read(history, self.config.width)
        lengths = np.add.reduceat(given.known, offsets_of(given.num_patches)[:-1], dtype=np.int64)
        chosen = [own if asked is None else asked for asked, own in zip(seeds, given.seeds, strict=True)]
        return Inputs(given.vectors[given.known], lengths, given.scale, chosen)

    def run(self, batches: Sequence[DecoderBatch], summarise: Summarise) -> DeviceArray:
        return self._model.run(batches, summarise)

    def output_shape(self, batch: DecoderBatch) -> tuple[int, int, int]:
        return self._model.output_shape(batch)

    @torch.inference_mode()
    def predict(self, batch: DecoderBatch, output: NetworkOutput) -> tuple[Floats, Inputs | None]:
        forecast, following = self._model.predict(batch, output)
        if following is None:
            return forecast, None
        vectors = self.kernels.download(self._model.embed(self.kernels.tensor(following.tokens)))()
        return forecast, replace(following, tokens=vectors)
