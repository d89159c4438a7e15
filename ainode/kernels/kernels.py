"""What a model asks of its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ainode.kernels.attention import Attention, AttentionSpec, PlainAttention, Span, upload
from ainode.kernels.linear import Activation, Dense, Linear, Norm, PlainLinear

Network = Callable[[Tensor, Attention], Tensor]
"""Packed input tokens, [tokens, features], to the outputs of the wanted ones."""
PackedRun = Callable[[NDArray[Any], Sequence[Span]], Tensor]


@dataclass(frozen=True)
class Kernels:
    """A model builds its layers from these, and so runs on any device at any precision."""

    device: torch.device
    precision: str
    name: str
    make_linear: Callable[[Dense], Linear]
    attention: Callable[[AttentionSpec, Sequence[Span]], Attention]

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, norm: Norm | None = None, activation: Activation | None = None
    ) -> Linear:
        return self.make_linear(Dense(weight, bias, norm, activation))

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)

    def packed(self, network: Network, spec: AttentionSpec) -> PackedRun:
        """`network` as a function of host tokens and their spans. It must not branch on values."""
        return lambda tokens, spans: network(self.tensor(tokens), self.attention(spec, spans))

    def rowwise(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function`, whose arguments and result are tensors with one independent row for each leading index."""
        return function


def plain_kernels(device: torch.device | str = "cpu") -> Kernels:
    """The reference that every faster choice must agree with."""
    where = torch.device(device)
    return Kernels(
        where,
        "float32",
        "plain torch",
        lambda dense: PlainLinear(dense, where, torch.float32),
        lambda spec, spans: PlainAttention(spec, spans, where),
    )
