"""A flow-matching head as one compiled call. It keeps Python out of the sampling loop's many small steps."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ainode.kernels.cpu import address_of, checked, library
from ainode.kernels.cpu.linear import IntegerLinear
from ainode.kernels.linear import Linear


class _Head(ctypes.Structure):
    """`Head` in flow.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("modulate", "project", "read_out", "loop", "times", "project_bias")),
        *((name, ctypes.c_int64) for name in ("num_blocks", "num_steps")),
        ("eps", ctypes.c_double),
    )


def compiled_flow_head(maps: Sequence[Linear], times: Tensor, bias: Tensor, eps: float) -> CompiledFlowHead | None:
    """None unless all maps run on the compiled kernels. They come in the order of `Head` in flow.c."""
    compiled = [each for each in maps if isinstance(each, IntegerLinear)]
    return CompiledFlowHead(compiled, times, bias, eps) if len(compiled) == len(maps) else None


class CompiledFlowHead:
    """As `FlowHead.plain`."""

    def __init__(self, maps: Sequence[IntegerLinear], times: Tensor, bias: Tensor, eps: float) -> None:
        self._points, self._width = points, width = maps[1].inputs, maps[1].outputs
        num_blocks, instructions = (len(maps) - 3) // 2, maps[0].instructions
        sizes = [(width, (3 * num_blocks + 2) * width), (points, width), (width, points)]
        sizes += [(width, width)] * (2 * num_blocks + 1)
        found = [(each.packed.values["kernel"], each.instructions, each.inputs, each.outputs) for each in maps]
        if found != [("linear", instructions, *each) for each in sizes]:
            raise ValueError("the maps do not fit together as a flow-matching head")
        vectors = checked(times, len(times), width), checked(bias[None], 1, width)
        loop = (ctypes.c_void_p * (len(maps) - 3))(*(each.address for each in maps[3:]))
        self._owners = maps, vectors, loop  # Kept alive, since the C struct holds raw pointers to them.
        addresses = *(each.address for each in maps[:3]), ctypes.addressof(loop), *(each.data_ptr() for each in vectors)
        self._head = _Head(*addresses, num_blocks, len(times), eps)
        self._function = library(instructions).flow_head

    def __call__(self, conditions: Any, noise: Any) -> NDArray[np.float32]:
        conditions, noise = np.ascontiguousarray(conditions, np.float32), np.ascontiguousarray(noise, np.float32)
        num_lines, num_samples, points = noise.shape
        if conditions.shape != (num_lines, self._width) or points != self._points:
            raise ValueError(f"expected [lines, {self._width}] and [lines, samples, {self._points}]")
        samples = np.empty(noise.shape, np.float32)
        addresses = ctypes.addressof(self._head), address_of(conditions), address_of(noise), address_of(samples)
        if not self._function(*addresses, num_lines, num_samples, torch.get_num_threads()):
            raise MemoryError
        return samples
