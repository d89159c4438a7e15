"""Lays out a linear map's weights for the compiled kernels.

Processors multiply integers two or four times as fast as floats, but their sums can overflow. By the Cauchy-Schwarz
inequality, a sum of products is at most the product of the two vectors' lengths. Vectors are therefore scaled by their
length, not only by their largest entry, and no input can overflow or saturate a sum.

- 16 bits: a whole row and column have lengths whose product is under 2^31. That leaves about as many digits as float16.
- 12 bits: the same arithmetic, on weights that take a quarter less memory. It speeds up products of few rows.
- 8 bits: VNNI and NEON sum 256 inputs in 32 bits. The other processors sum 32 inputs in two lanes of 16 bits, and each
  lane's inputs have a scale of their own.
- Sparse: the same 16 bits, stored input by input, so that those of an input that is zero need not be read.

`balancing.py` first makes the weights and inputs easier to round.
"""

from __future__ import annotations

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ainode.kernels.cpu import InstructionSet
from ainode.kernels.cpu.balancing import balanced, gains_of
from ainode.kernels.cpu.rounding import round_in_turn
from ainode.kernels.linear import Dense

_ACTIVATIONS = (None, "relu", "silu", "swiglu")
# Rounding adds at most sqrt(16) / 2 to the length of a lane: (168 + 2) * (190 + 2) < 2^15.
_WEIGHT_LANE_LENGTH, _INPUT_LANE_LENGTH = 168, 190
_BLOCKS = 8
"""In a group, as in quantise.h."""
_TINY = 1e-30
_HUGE_PAGE = 2**21


@dataclass(frozen=True)
class PackedWeights:
    """All that an `IntegerLinear` needs, in a form that can be stored."""

    tensors: dict[str, Tensor]
    """Flat and contiguous. They are only read, so they may be mapped from a file, best at multiples of 64 bytes."""
    values: dict[str, Any]
    """Numbers and strings, as JSON holds them."""


def pack(dense: Dense, bits: int, instructions: InstructionSet) -> PackedWeights:
    if dense.sparse and dense.norm is None and dense.activation is None:
        return _pack_sparse(dense, instructions)
    (weight, bias, by_input), norm = balanced(dense, bits), dense.norm
    panel, gated = 2 * instructions.lanes, dense.activation == "swiglu"
    columns, bias = _in_panels(weight, panel, gated), _in_panels(bias[:, None], panel, gated)
    if bits == 8:
        # Only a trained matrix, with many more outputs than inputs, shows which inputs move together.
        in_turn = dense.usual_inputs is not None and len(weight) >= 2 * weight.shape[1]
        panels, scales, max_length = _pack8(columns, instructions, in_turn)
    else:
        panels, scales, max_length = (_pack12 if bits == 12 else _pack16)(columns)

    values = {
        "kernel": "linear",
        "padded_inputs": weight.shape[1],
        "outputs": len(weight) // 2 if gated else len(weight),
        "bits": bits,
        "norm": 0 if norm is None else 1 if norm.bias is None else 2,
        "activation": _ACTIVATIONS.index(dense.activation),
        "eps": norm.eps if norm else 0,
        "max_length": max_length,
    }
    return _packed(dense, instructions, panels, {"column_scales": scales, "bias": bias, **by_input}, values)


def _pack_sparse(dense: Dense, instructions: InstructionSet) -> PackedWeights:
    """[panels, inputs, width], with the columns in the order that `zip_low` and `zip_high` in vectors.h restore."""
    width, outputs, gains = 8 * instructions.lanes, len(dense.weight), gains_of(dense, rotated=False)
    integers, scales, max_length = _integers16(_in_panels(dense.weight / gains, width, gated=False))
    bias = F.pad(torch.zeros(outputs) if dense.bias is None else dense.bias, (0, -outputs % width))
    values = {"kernel": "sparse_linear", "outputs": outputs, "bits": 16, "max_length": max_length}
    panels = torch.unflatten(integers, 1, (4, 2, -1, 4)).permute(0, 5, 1, 3, 2, 4)
    return _packed(dense, instructions, panels, {"column_scales": scales, "bias": bias, "gains": gains}, values)


def _packed(
    dense: Dense, instructions: InstructionSet, panels: Tensor, others: dict[str, Tensor], values: dict[str, Any]
) -> PackedWeights:
    tensors = {"panels": on_own_pages(panels), **others}
    sizes = {"inputs": dense.weight.shape[1], "num_panels": len(panels), "panel_bytes": panels[0].nbytes}
    flat = {name: each.contiguous().view(-1) for name, each in tensors.items()}
    return PackedWeights(flat, {"instructions": instructions.name, **sizes, **values})


def on_own_pages(tensor: Tensor) -> Tensor:
    """A copy outside the heap, so that unloading frees it, and on huge pages if it can, since those stream faster."""
    size = tensor.nbytes
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % slack if slack else 0
    if slack:
        with suppress(OSError):  # Only whole huge pages are advised, so the last one wastes no memory.
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _in_panels(matrix: Tensor, panel: int, gated: bool) -> Tensor:
    """[outputs, inputs] as [panels, panel, inputs]. A gated panel is half gates, then their values."""
    parts: Tensor = matrix.unflatten(0, (2 if gated else 1, -1))
    height = panel // len(parts)
    parts = F.pad(parts, (0, 0, 0, -parts.shape[1] % height)).unflatten(1, (-1, height))
    return parts.transpose(0, 1).flatten(1, 2)


def _steps(vectors: Tensor, max_length: float, max_integer: float) -> Tensor:
    """The quantisation step that keeps each vector along the last axis within the largest value and length."""
    lengths, peaks = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True), vectors.abs().amax(dim=-1, keepdim=True)
    return torch.maximum(lengths / max_length, peaks / max_integer).clamp(min=_TINY)


def _integers16(columns: Tensor) -> tuple[Tensor, Tensor, float]:
    """The rounded weights, each column's step, and the length that both a column and a row of inputs may have."""
    max_length = 0.999 * math.sqrt(2**31) - math.sqrt(columns.shape[2]) / 2
    steps = _steps(columns, max_length, 32767)
    return (columns / steps).round_().to(torch.int16), steps, max_length


def _pack16(columns: Tensor) -> tuple[Tensor, Tensor, float]:
    """[panels, inputs / 2, panel, 2]: one instruction multiplies a pair of inputs with a vector of columns."""
    integers, steps, max_length = _integers16(columns)
    return integers.view(torch.int32).transpose(1, 2), steps, max_length


def _pack12(columns: Tensor) -> tuple[Tensor, Tensor, float]:
    """As `_pack16`, but of every four vectors, the last is kept in the lowest four bits of the other three."""
    steps = _steps(columns, math.inf, 2047)
    integers = (columns / steps).round_()
    longest = max(1.0, float(torch.linalg.vector_norm(integers, dim=-1).max()))
    pairs = integers.to(torch.int16).view(torch.int32).transpose(1, 2).contiguous()
    vectors = pairs.view(torch.int16).view(len(columns), -1, 4, columns.shape[1])
    nibbles = vectors[:, :, 3:] >> torch.tensor([[8], [4], [0]], dtype=torch.int16) & 15
    return vectors[:, :, :3] << 4 | nibbles, steps, 0.998 * 2**31 / longest - math.sqrt(columns.shape[2]) / 2


def _in_lanes(columns: Tensor) -> Tensor:
    """[outputs, blocks, 2, 16]: the weights of the two columns of a group's square that make each block."""
    return torch.unflatten(columns.flatten(0, 1), 1, (-1, 16, 8, 2)).permute(0, 1, 3, 4, 2).flatten(1, 2).contiguous()


def _pack8(columns: Tensor, instructions: InstructionSet, in_turn: bool) -> tuple[Tensor, Tensor, float]:
    """[panels, groups, bytes]. A step has two weights of both lanes of each column.

    Without wide sums, each group's steps are followed by its scale in each column.
    """
    lanes, panel, wide = _in_lanes(columns), columns.shape[1], instructions.wide_sums
    largest, max_length = (127, math.inf) if wide else (instructions.weight_offset - 1, _WEIGHT_LANE_LENGTH)
    by_group = _steps(lanes, max_length, largest).view(len(lanes), -1, 2 * _BLOCKS).amax(dim=2)
    scales = by_group.amax(dim=1, keepdim=True)
    steps = (scales.expand_as(by_group) if wide else by_group).repeat_interleave(_BLOCKS, dim=1)[:, :, None, None]

    def rounded(some: Tensor) -> Tensor:
        # The errors that `round_in_turn` passes on may have made a lane a little too long.
        return (some / _steps(some, max_length, math.inf).clamp(min=1)).round_().clamp_(-largest, largest)

    integers = round_in_turn(lanes, steps, rounded) if in_turn else rounded(lanes / steps)
    pairs = (integers + instructions.weight_offset).to(torch.int16).to(torch.uint8).view(torch.int16)
    parts = [pairs.view(-1, panel, by_group.shape[1], _BLOCKS, 2, 8).permute(0, 2, 3, 5, 1, 4).flatten(2)]
    if not wide:
        parts.append((by_group / scales).view(len(columns), panel, -1).transpose(1, 2).contiguous().view(torch.int16))
    return torch.cat(parts, dim=2).view(torch.uint8), scales, _INPUT_LANE_LENGTH
