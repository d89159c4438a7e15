"""Embeddings out of Chronos-2, and its forecasts from embeddings."""

from __future__ import annotations

import numpy as np
import torch

from ainode.blocks import Ints, Lines, offsets_of, ranges
from ainode.kernels import Spans
from ainode.models.base import BlockRow
from ainode.models.chronos2.model import Chronos2
from ainode.models.chronos2.row import Chronos2Row
from ainode.models.chronos2.tokens import Tokens
from ainode.models.layers.embedder import Embedder, Encoded, Given, count_given
from ainode.models.scaling import Scale
from ainode.models.task import Question, TaskBlock


class Chronos2Embedder(Embedder):
    """As in `chronos-forecasting`, the history's patches are followed by the separator and one patch to predict."""

    def __init__(self, model: Chronos2) -> None:
        self.info, self._model, encoder = model.info, model, model.encoder
        self._network = model.kernels.packed(
            lambda tokens, *attention: encoder.final_norm(encoder.transform(encoder.embed_tokens(tokens), *attention)),
            model.along_time,
            3 * model.config.patch,
            grouped=True,
        )

    def encode(self, history: Lines, num_variates: Ints, question: Question, input_layer: bool) -> Encoded:
        model, kernels = self._model, self._model.kernels
        tokens, scale = model.tokenize(history, None, np.ones(len(history), np.int64))
        lengths, positions = tokens.spans.lengths, tokens.spans.positions
        if input_layer:
            past = ranges(offsets_of(lengths)[:-1], lengths - 2)
            vectors = model.encoder.embed_tokens(kernels.tensor(tokens.features[past]))
            return Encoded(kernels.download(vectors), lengths - 2, positions[past], scale)
        every = Tokens(tokens.features, Spans(lengths, lengths, positions))
        groups = every.groups(num_variates) if len(num_variates) < len(history) else None
        return Encoded(
            kernels.download(self._network(every.features, every.spans, groups)[0]), lengths, positions, scale
        )


class GivenRow(Chronos2Row):
    num_tokens = BlockRow.num_tokens

    @property
    def series_tokens(self) -> Ints:
        series = self.tasks.series
        return series.num_variates * (count_given(series.lengths, self.config.width) + 1 + self.num_future)


class Chronos2FromEmbeddings(Chronos2):
    """The same step, for one round, with the given embeddings in place of the first layer's."""

    @torch.inference_mode()
    def __init__(self, model: Chronos2) -> None:
        self.info, self.kernels, self.config = model.info, model.kernels, model.config
        encoder, kernels, self.read_out = model.encoder, model.kernels, model.read_out
        self.network = kernels.packed(
            lambda vectors, *attention: encoder.head(encoder.transform(vectors, *attention)),
            model.along_time,
            self.config.width,
            grouped=True,
        )
        self._closing = kernels.download(encoder.embed_tokens(kernels.tensor(model.tokenize.closing_tokens())))()
        self.tokenize = self._tokenize  # type: ignore[assignment]

    def prepare_block(self, tasks: TaskBlock) -> Chronos2Row:
        return GivenRow(tasks, self.config)

    def _tokenize(self, history: Lines, future: Lines | None, num_future: Ints) -> tuple[Tokens, Scale]:
        given, zeros = Given.read(history, self.config.width), np.zeros_like(num_future)
        lengths = given.num_patches + 1 + num_future
        starts = offsets_of(lengths)[:-1]
        vectors, past = np.empty((lengths.sum(), self.config.width), np.float32), ranges(starts, given.num_patches)
        vectors[past] = given.vectors
        vectors[ranges(starts + given.num_patches, 1 + num_future)] = self._closing[ranges(zeros, 1 + num_future)]
        kept = np.ones(len(vectors), bool)
        kept[past] = given.known
        spans = Spans(np.add.reduceat(kept, starts, dtype=np.int64), num_future, ranges(zeros, lengths)[kept])
        return Tokens(vectors[kept], spans), given.scale
