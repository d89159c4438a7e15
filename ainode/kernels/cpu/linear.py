"""Linear maps on the compiled kernels. `packing.py` explains their number formats."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from ainode.kernels.cpu import INSTRUCTION_SETS, InstructionSet, checked, library
from ainode.kernels.cpu.packing import PackedWeights, pack
from ainode.kernels.linear import Dense, StandIn


class _Map(ctypes.Structure):
    """`Linear` in linear.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "column_scales", "bias", "gains", "offsets", "places")),
        *((name, ctypes.c_int64) for name in ("inputs", "padded_inputs", "outputs", "num_panels", "panel_bytes")),
        *((name, ctypes.c_int64) for name in ("bits", "norm", "activation")),
        *((name, ctypes.c_double) for name in ("eps", "max_length")),
    )


def integer_linear(dense: Dense, bits: int, instructions: InstructionSet) -> IntegerLinear:
    """With weights of `bits` bits, or fewer if `dense` says that fewer are enough."""
    library(instructions)  # Where it cannot run, this fails before the work of packing.
    return IntegerLinear(pack(dense, min(bits, dense.enough_bits), instructions))


class IntegerLinear:
    def __init__(self, packed: PackedWeights) -> None:
        """`packed` must come from this very version of `pack`, since the C code trusts it."""
        self.packed, values = packed, dict(packed.values)
        name = values.pop("instructions")
        self.instructions = next(each for each in INSTRUCTION_SETS if each.name == name)
        self._function = getattr(library(self.instructions), values.pop("kernel"))
        self.inputs, self.outputs = values["inputs"], values["outputs"]
        self._map = _Map(**{name: each.data_ptr() for name, each in packed.tensors.items()}, **values)
        self.address = ctypes.addressof(self._map)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, StandIn):
            return x.pass_through(self, residual)
        rows = x.shape[0]
        x, y = checked(x, rows, self.inputs), x.new_empty(rows, self.outputs)
        residual = None if residual is None else checked(residual, rows, self.outputs)
        added = None if residual is None else residual.data_ptr()
        if not self._function(self.address, x.data_ptr(), added, y.data_ptr(), rows, torch.get_num_threads()):
            raise MemoryError
        return y
