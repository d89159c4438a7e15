"""The compiled LayerNorm, for the norms that no linear map takes in."""

from __future__ import annotations

import torch
from torch import Tensor

from ainode.kernels.cpu import InstructionSet, checked, library
from ainode.kernels.linear import StandIn


class CompiledLayerNorm:
    """As `plain_layer_norm`."""

    def __init__(self, instructions: InstructionSet) -> None:
        self._function = library(instructions).layer_norm

    def __call__(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        if isinstance(x, StandIn):
            return x.pass_through(self, scale, shift, eps)
        if scale.dim() == 1:
            scale, shift = scale[None], shift[None]
        rows, (runs, width), strides = len(x), scale.shape, scale.stride()
        x, y = checked(x, rows, width), x.new_empty(rows, width)
        in_place = strides == shift.stride() and strides[1] == 1 and shift.shape == scale.shape
        if not (in_place and scale.dtype is shift.dtype is torch.float32 and scale.is_cpu and shift.is_cpu):
            scale, shift, strides = checked(scale, runs, width), checked(shift, runs, width), (width, 1)
        if not runs or rows % runs:
            raise ValueError(f"{rows} rows do not divide into {runs} runs")
        pointers = x.data_ptr(), scale.data_ptr(), shift.data_ptr(), y.data_ptr()
        self._function(*pointers, rows, width, rows // runs, strides[0], eps, torch.get_num_threads())
        return y
