"""A network's step on a GPU: one upload, then one graph if the step fits the ladder, or else direct launches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ainode.blocks import Ints
from ainode.kernels.attention import AttentionSpec, GroupAttention
from ainode.kernels.cuda.attention import Extent, FusedAttention, Varlen, attention_inputs, padded
from ainode.kernels.cuda.graphs import Capture, Graph, GraphedRows, try_capture
from ainode.kernels.cuda.retries import CaptureRetries
from ainode.kernels.kernels import Kernels, Network, PackedNetwork, Rowwise
from ainode.kernels.slab import NO_SLOT, Slab
from ainode.kernels.spans import Groups, Spans
from ainode.kernels.transfer import Bundle

LADDER = (64, 128, 256, 512, 768, 1024, 1536, 2048)
"""The numbers of tokens that have a graph. With more, launching the kernels costs little beside their work."""

# A fused kernel starts a block of threads for every tile of every sequence that it might be given, and a graph gathers
# every past key that it might need. These limits keep that waste small. A step beyond them runs without a graph.
_MAX_LENGTH = 640
_MAX_GROUP_SIZE = 128
_MAX_PAST = 4096
_MIN_SEQUENCES, _TOKENS_PER_SEQUENCE = 64, 8

_NUM_SAMPLE_SLOTS = 8


class Step(NamedTuple):
    tokens: NDArray[Any]
    spans: Spans
    groups: Sequence[Groups]

    def extents(self) -> tuple[Extent, ...]:
        """Of the attention along time, and then of each attention across groups."""
        return Extent.of(self.spans), *(Extent.of(each.spans()) for each in self.groups)

    def inputs(self, extents: Sequence[Extent]) -> list[NDArray[Any]]:
        """All that the device needs, in the order in which `GpuNetwork._forward` reads it."""
        inputs = [padded(self.tokens, extents[0].num_tokens), *attention_inputs(self.spans, extents[0])]
        for groups, extent in zip(self.groups, extents[1:], strict=True):
            padding = np.arange(len(groups.order), extent.num_tokens)
            inputs += [np.concatenate([groups.order, padding]), np.concatenate([groups.inverse(), padding])]
            inputs += attention_inputs(groups.spans(), extent)
        return inputs


@dataclass(frozen=True)
class GpuKernels(Kernels):
    varlen: Varlen
    make_capture: Callable[[], Capture]
    retries: CaptureRetries = field(default_factory=CaptureRetries)

    def packed(
        self,
        network: Network,
        spec: AttentionSpec,
        num_features: int,
        num_cached_layers: int = 0,
        grouped: bool = False,
    ) -> PackedNetwork:
        slab = Slab(num_cached_layers, spec.width, self.device, getattr(torch, self.precision))
        return GpuNetwork(self, network, spec, slab, num_features, grouped)

    def rowwise(self, function: Callable[..., Tensor]) -> Rowwise:
        return GraphedRows(function, self.make_capture(), self.retries)

    def idle_work(self) -> Callable[[], None] | None:
        return self.retries.due()


class GpuNetwork(PackedNetwork):
    def __init__(
        self, kernels: GpuKernels, network: Network, spec: AttentionSpec, slab: Slab, num_features: int, grouped: bool
    ) -> None:
        super().__init__(kernels, network, spec, slab, num_features)
        self._varlen, self._capture, self._retries = kernels.varlen, kernels.make_capture(), kernels.retries
        # A graph with state writes and gathers the slab in every layer, so steps that need none get their own graphs.
        variants = sorted(product({False, slab.token_bytes > 0}, {False, grouped}))
        self._rungs = [_rung(size, has_state, has_groups) for size in LADDER for has_state, has_groups in variants]
        self._graphs: dict[tuple[Extent, ...], Graph] = {}
        self.missing: deque[tuple[Extent, ...]] = deque()
        self._captured_state = slab.tensor
        """The graphs hold its address, so they cannot be used while the slab has outgrown it."""

    def warm_up(self, state_bytes: int) -> int:
        slab = self.slab
        reserved_bytes = super().warm_up(max(state_bytes, (slab.num_used + _NUM_SAMPLE_SLOTS) * slab.token_bytes))
        if slab.tensor is not self._captured_state:
            self._graphs, self._captured_state = {}, slab.tensor
        self.missing = deque(rung for rung in reversed(self._rungs) if rung not in self._graphs)
        self._retries.capture_all(self)
        return reserved_bytes

    @torch.inference_mode()
    def capture(self, rung: tuple[Extent, ...]) -> bool:
        slab = self.slab
        slab.trim()
        if slab.tensor is not self._captured_state:
            return False
        if rung[0].num_past is None:
            self._capture_rung(rung, None)
        elif slab.num_used + _NUM_SAMPLE_SLOTS <= slab.capacity:
            slots = slab.allocate(_NUM_SAMPLE_SLOTS)
            try:
                slab.tensor[:, self._kernels.tensor(slots)] = 1.0
                self._capture_rung(rung, slots)
            finally:
                slab.release(slots)
        return rung in self._graphs

    @torch.inference_mode()
    def __call__(
        self,
        tokens: NDArray[Any],
        spans: Spans,
        groups: tuple[Groups, Groups] | None = None,
        extras: Sequence[NDArray[Any]] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        self.slab.trim()
        step = Step(tokens, spans, groups or ())
        extents = step.extents()
        rung = self._smallest_rung(extents)
        inputs = step.inputs(rung or extents)
        bundle = Bundle([*inputs, *extras])
        data = bundle.upload(self._kernels.device)
        if rung is None:
            output = self._forward(extents, bundle, data)
        else:
            output = self._graphs[rung](data[: bundle.offsets[len(inputs)]], num_rows=extents[0].num_wanted)
        return output, list(bundle.tensors(data, first=len(inputs)))

    def _smallest_rung(self, extents: tuple[Extent, ...]) -> tuple[Extent, ...] | None:
        if self.slab.tensor is self._captured_state:
            for rung in self._rungs:
                if len(rung) == len(extents) and all(map(Extent.holds, rung, extents)) and rung in self._graphs:
                    return rung
        return None

    def _forward(self, extents: Sequence[Extent], bundle: Bundle, data: Tensor) -> Tensor:
        inputs = bundle.tensors(data)
        tokens, attention = next(inputs), FusedAttention(self._spec, extents[0], inputs, self.slab.tensor, self._varlen)
        return self._network(tokens, attention, *(self._fused_groups(extent, inputs) for extent in extents[1:]))

    def _fused_groups(self, extent: Extent, inputs: Iterator[Tensor]) -> GroupAttention:
        order, inverse, spec = next(inputs), next(inputs), self._spec.across_groups()
        return GroupAttention(order, inverse, FusedAttention(spec, extent, inputs, self.slab.tensor, self._varlen))

    def _capture_rung(self, rung: tuple[Extent, ...], slots: Ints | None) -> None:
        # The step that verifies the graph differs from the captured one in its values, lengths, groups and state.
        first = Bundle(self._sample(rung, length=8, slots=None).inputs(rung))
        second = Bundle(self._sample(rung, length=16, slots=slots).inputs(rung))
        what = f"{rung[0].num_tokens} tokens" + " in groups" * (len(rung) > 1) + " with state" * (slots is not None)
        device, forward = self._kernels.device, partial(self._forward, rung, first)
        if graph := try_capture(what, forward, [first.upload(device)], [second.upload(device)], self._capture):
            self._graphs[rung] = graph

    def _sample(self, rung: tuple[Extent, ...], length: int, slots: Ints | None) -> Step:
        """A step that fills the rung, so that every output is defined. `slots` are its first sequence's past."""
        size, random = rung[0].num_tokens, np.random.default_rng(length)
        lengths, num_past = np.full(size // length, length), np.zeros(size // length, np.int64)
        if slots is not None:
            num_past[0], slots = len(slots), np.concatenate([slots, np.full(size, NO_SLOT)])
        spans = Spans(lengths, lengths, np.arange(size) % length, num_past, slots)
        groups = [Groups(random.permutation(size), lengths) for _ in rung[1:]]
        return Step(random.standard_normal((size, self._num_features), np.float32), spans, groups)


def _rung(size: int, has_state: bool, has_groups: bool) -> tuple[Extent, ...]:
    """Every size of a graph follows from its number of tokens."""
    num_sequences = max(_MIN_SEQUENCES, size // _TOKENS_PER_SEQUENCE)
    time = Extent(size, size, num_sequences, min(size, _MAX_LENGTH), _MAX_PAST if has_state else None)
    across = Extent(size, 0, size, min(size, _MAX_GROUP_SIZE))
    return (time, across, across) if has_groups else (time,)
