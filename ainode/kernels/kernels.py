"""What a model asks of its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from ainode.kernels.attention import Attention, AttentionSpec, GroupAttention, PlainAttention
from ainode.kernels.linear import Activation, Dense, Linear, Norm, PlainLinear, UsualInputs, plain_layer_norm
from ainode.kernels.slab import Slab
from ainode.kernels.spans import Groups, Spans
from ainode.kernels.transfer import DeviceArray, download, upload

Network = Callable[..., Tensor]
"""`network(tokens, attention)`: float32 [tokens, features] to the outputs of the wanted tokens.

A call with groups is `network(tokens, attention, groups, wanted_groups)`, with a `GroupAttention` over all tokens and
one over the wanted ones. A network may be given padding tokens, and may be captured in a graph. So it must treat
tokens independently outside attention, and must neither branch on values nor read them back.
"""
Replay = Callable[[NDArray[Any], Spans, Slab], NDArray[Any]]
"""A network with no groups, as one compiled call on the host."""


@dataclass(frozen=True)
class Kernels:
    """A model builds its layers from these, and so runs on any device at any precision."""

    device: torch.device
    precision: str
    name: str
    make_linear: Callable[[Dense], Linear]
    attention: Callable[[AttentionSpec, Spans, Slab | None], Attention]
    cached: Callable[[str, Callable[[], Linear]], Linear] = field(default=lambda name, make: make(), kw_only=True)
    """`cached(name, make)` is `make()`, unless an earlier load of the same checkpoint has left that map on disk."""
    layer_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] = field(default=plain_layer_norm, kw_only=True)
    stepping: Callable[[], AbstractContextManager[None]] = field(default=nullcontext, kw_only=True)
    """Surrounds each run of a network that is built from these kernels."""
    record: Callable[[Network, AttentionSpec, int], Replay | None] = field(default=lambda *_: None, kw_only=True)
    """`record(network, spec, num_features)` is None unless these kernels can replay all that the network does."""
    may_narrow: bool = field(default=False, kw_only=True)
    """Whether the precision was left to `auto`, and these kernels can use fewer bits where a model allows it."""

    @property
    def description(self) -> str:
        return f"{self.precision} on {self.name}" + (" (fewer bits where a model allows)" if self.may_narrow else "")

    def narrowed(self, bits: int, usual_inputs: UsualInputs | None = None) -> Self:
        """Kernels for maps that are accurate enough with weights of `bits` bits. Only `auto` makes use of that."""
        if not self.may_narrow:
            return self
        return replace(
            self,
            make_linear=lambda dense: self.make_linear(replace(dense, enough_bits=bits, usual_inputs=usual_inputs)),
        )

    def for_sparse_inputs(self) -> Self:
        """Kernels for maps whose inputs are nearly all zeros. They are right for any input, but slower for others."""
        return replace(self, make_linear=lambda dense: self.make_linear(replace(dense, sparse=True)))

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, norm: Norm | None = None, activation: Activation | None = None
    ) -> Linear:
        return self.make_linear(Dense(weight, bias, norm, activation))

    def tensor(self, array: DeviceArray) -> Tensor:
        return upload(array, self.device)

    def download(self, tensor: DeviceArray) -> Callable[[], NDArray[Any]]:
        """Start one copy to the host. The function that is returned waits for it."""
        return download(tensor)

    def check_device(self) -> None:
        """Raise if an earlier error has broken the device's context, which only a new process can mend."""
        if self.device.type == "cuda":
            # Waiting for the whole device would break a capture that is under way in another thread.
            torch.cuda.current_stream(self.device).synchronize()

    def idle_work(self) -> Callable[[], None] | None:
        """Work that is due, for a pool to do while no request waits and no model is loading."""
        return None

    def packed(
        self,
        network: Network,
        spec: AttentionSpec,
        num_features: int,
        num_cached_layers: int = 0,
        grouped: bool = False,
    ) -> PackedNetwork:
        """`num_cached_layers` is how many layers keep KV state. `grouped` says whether any call will have groups."""
        return PackedNetwork(self, network, spec, Slab(num_cached_layers, spec.width, self.device), num_features)

    def rowwise(self, function: Callable[..., Any]) -> Rowwise:
        return Rowwise(function, self.stepping)


class PackedNetwork:
    """A network as a function of host arrays."""

    def __init__(self, kernels: Kernels, network: Network, spec: AttentionSpec, slab: Slab, num_features: int) -> None:
        self.slab = slab
        self._kernels, self._network, self._spec, self._num_features = kernels, network, spec, num_features

    @cached_property
    def replay(self) -> Replay | None:
        return self._kernels.record(self._network, self._spec, self._num_features)

    def warm_up(self, state_bytes: int) -> int:
        """Reserve the slab and, on a GPU, capture the graphs. Gives the slab's bytes. Calls also work without this."""
        self.slab.reserve(state_bytes)
        return self.slab.capacity * self.slab.token_bytes

    def __call__(
        self,
        tokens: NDArray[Any],
        spans: Spans,
        groups: tuple[Groups, Groups] | None = None,
        extras: Sequence[NDArray[Any]] = (),
    ) -> tuple[DeviceArray, Sequence[DeviceArray]]:
        """The outputs of the wanted tokens, and `extras` on the device. No later call overwrites either.

        `groups` divide all the tokens, and then the wanted ones. `extras` are other arrays that the step needs on the
        device; they travel in the same upload.
        """
        self.slab.trim()
        kernels = self._kernels
        if not groups and self.replay:
            return self.replay(tokens, spans, self.slab), extras
        with torch.inference_mode(), kernels.stepping():
            attention = kernels.attention(self._spec, spans, self.slab)
            output = self._network(kernels.tensor(tokens), attention, *map(self._group_attention, groups or ()))
        return output, [kernels.tensor(each) for each in extras]

    def _group_attention(self, groups: Groups) -> GroupAttention:
        kernels = self._kernels
        attention = kernels.attention(self._spec.across_groups(), groups.spans(), None)
        return GroupAttention(kernels.tensor(groups.order), kernels.tensor(groups.inverse()), attention)


class Rowwise:
    """A function whose arguments and result are on the device, with one independent row for each leading index."""

    def __init__(
        self, function: Callable[..., Any], stepping: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self._function, self._stepping = function, stepping

    def warm_up(self, *example: Tensor) -> None:
        """On a GPU, capture graphs for rows like these: float tensors on the device, whose first axis has length 1."""

    def __call__(self, *inputs: Any) -> DeviceArray:
        with self._stepping():
            output: DeviceArray = self._function(*inputs)
        return output


def plain_kernels(device: torch.device | str = "cpu") -> Kernels:
    """The reference that every faster choice must agree with."""
    where = torch.device(device)
    linear = partial(PlainLinear, device=where, dtype=torch.float32)
    return Kernels(where, "float32", "plain torch", linear, partial(PlainAttention, device=where))
