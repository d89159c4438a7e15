"""Attention over packed rows: many sequences laid end to end, each attending only to itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    head_dim: int
    scale: float
    causal: bool = False
    rope_theta: float | None = None

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim


@dataclass(slots=True)
class Span:
    """One sequence's share of the packed tokens."""

    length: int
    num_wanted: int = 0
    """How many of its last tokens the model reads after the last layer."""
    cache: Tensor | None = None
    """[layers, capacity, 2 * width]: each token's rotated key, then its value. New tokens are written to it."""
    num_past: int = 0
    """Tokens that are in `cache` already."""
    positions: Indices | None = None
    """By default, the new tokens follow the past ones."""


def token_positions(spans: Sequence[Span]) -> Indices:
    return np.concatenate(
        [np.arange(s.num_past, s.num_past + s.length) if s.positions is None else s.positions for s in spans]
    )


def wanted_tokens(spans: Sequence[Span]) -> Indices:
    ends = np.cumsum([span.length for span in spans])
    return np.concatenate([np.arange(end - span.num_wanted, end) for span, end in zip(spans, ends, strict=True)])


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, the copy to a GPU does not make the host wait."""
    host = torch.from_numpy(array)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class Attention(ABC):
    """Serves every layer of one forward pass."""

    def __init__(self, spec: AttentionSpec, positions: Tensor, wanted: Tensor) -> None:
        self.spec = spec
        self.wanted = wanted
        """Where the wanted tokens are among the packed ones."""
        self.rotation: tuple[Tensor, Tensor] | None = None
        """Cosines and sines, each [tokens, head_dim / 2]."""
        if spec.rope_theta is not None:
            exponents = torch.arange(0, spec.head_dim, 2, device=positions.device) / spec.head_dim
            angles = positions[:, None] * (1 / spec.rope_theta**exponents)
            self.rotation = angles.cos(), angles.sin()

    @abstractmethod
    def __call__(self, qkv: Tensor, layer: int = 0, only_wanted: bool = False) -> Tensor:
        """[tokens, 3 * width] to [tokens, width], or to [wanted tokens, width]."""

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """Rotated queries, [tokens, width], and what a cache holds, [tokens, 2 * width]."""
        width = self.spec.width
        if self.rotation is None:
            return qkv[:, :width], qkv[:, width:]
        cos, sin = (each[:, None] for each in self.rotation)
        a, b = qkv[:, : 2 * width].unflatten(1, (-1, self.spec.head_dim)).chunk(2, dim=-1)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(1)
        return rotated[:, :width], torch.cat([rotated[:, width:], qkv[:, 2 * width :]], dim=1)

    def attend(self, q: Tensor, kv: Tensor, mask: Tensor | None) -> Tensor:
        """[rows, queries, width] against [rows, keys, 2 * width], giving [rows * queries, width]."""
        q, k, v = (x.unflatten(2, (self.spec.num_heads, -1)).transpose(1, 2) for x in (q, *kv.chunk(2, dim=-1)))
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=self.spec.scale)
        return y.transpose(1, 2).reshape(-1, self.spec.width)


class PlainAttention(Attention):
    """The reference: one call of torch's attention for each run of spans of equal shape."""

    def __init__(self, spec: AttentionSpec, spans: Sequence[Span], device: torch.device) -> None:
        super().__init__(spec, upload(token_positions(spans), device), upload(wanted_tokens(spans), device))
        self.runs = [list(run) for _, run in groupby(spans, lambda s: (s.length, s.num_past, s.num_wanted))]

    def __call__(self, qkv: Tensor, layer: int = 0, only_wanted: bool = False) -> Tensor:
        sizes = [len(run) * run[0].length for run in self.runs]
        queries, fresh = (x.split(sizes) for x in self.split(qkv))
        outputs = []
        for run, q, kv in zip(self.runs, queries, fresh, strict=True):
            length, past = run[0].length, run[0].num_past
            q, kv = q.unflatten(0, (-1, length)), kv.unflatten(0, (-1, length))
            caches = [(span.cache, new) for span, new in zip(run, kv, strict=True) if span.cache is not None]
            for cache, new in caches:
                cache[layer, past : past + length] = new
            if past:
                kv = torch.stack([cache[layer, : past + length] for cache, _ in caches])
            if only_wanted:
                q = q[:, length - run[0].num_wanted :]
            mask = None
            if self.spec.causal:
                mask = torch.ones(q.shape[1], kv.shape[1], dtype=torch.bool, device=q.device)
                mask = mask.tril(kv.shape[1] - q.shape[1])
            outputs.append(self.attend(q, kv, mask))
        return torch.cat(outputs)
