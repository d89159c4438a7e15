"""The compiled attention: any mix of lengths in one call."""

from __future__ import annotations

import ctypes
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from ainode.kernels.attention import Attention, AttentionSpec, rotary_angles
from ainode.kernels.cpu import InstructionSet, address_of, checked, library
from ainode.kernels.slab import Slab
from ainode.kernels.spans import Spans

_SPAN_FIELDS = 6
"""The size of `Span` in attention.c, in 64-bit integers."""


class _AttentionLayout(ctypes.Structure):
    """`Layout` in attention.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("arrays", "spans", "wanted", "slab")),
        *((name, ctypes.c_int64) for name in ("num_spans", "num_tokens", "num_keys", "num_slots")),
        *((name, ctypes.c_int64) for name in ("num_heads", "head_dim", "causal")),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("num_wanted", "max_keys", "max_position", "work")),
        ("rotation", ctypes.c_void_p),
    )


@lru_cache(maxsize=32)
def _rotary_table(head_dim: int, theta: float, num_positions: int) -> tuple[Tensor, int]:
    """[positions, head_dim]: the cosines, then the sines. And the table's address."""
    angles = rotary_angles(torch.arange(num_positions), head_dim, theta)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table, table.data_ptr()


class PackedAttention(Attention):
    def __init__(self, spec: AttentionSpec, spans: Spans, slab: Slab | None, instructions: InstructionSet) -> None:
        compiled = library(instructions)
        self._function, self.width = compiled.attention, spec.width
        num_spans, num_tokens, num_past = len(spans.lengths), len(spans.positions), spans.past_lengths()
        if not num_spans == len(spans.num_wanted) == len(num_past):
            raise ValueError("the spans' arrays differ in length")
        arrays = [spans.lengths, spans.num_wanted, num_past, spans.positions]
        self._state, state_address, num_keys, num_slots = None, None, 0, 0
        if spans.slots is not None:
            self._state = state = _checked_state(slab, spec)
            state_address, num_keys, num_slots = state.data_ptr(), len(spans.slots), state.shape[1]
            arrays.append(spans.slots)

        # The C code gets a copy of the arrays, so that nothing can change them after it has checked them.
        self._arrays = np.concatenate(arrays, dtype=np.int64)
        self._tables = np.empty(num_tokens + _SPAN_FIELDS * num_spans, np.int64)
        self.wanted_address = tables = address_of(self._tables)
        self._layout = layout = _AttentionLayout(
            *(address_of(self._arrays), tables + 8 * num_tokens, tables, state_address),
            *(num_spans, num_tokens, num_keys, num_slots, spec.num_heads, spec.head_dim, spec.causal, spec.scale),
        )
        self.address = ctypes.addressof(layout)
        if not compiled.plan_attention(self.address):
            raise ValueError("the spans do not fit their tokens, or name slots that the slab does not have")
        if spec.rope_theta is not None:
            num_positions = 1 << layout.max_position.bit_length()
            self._rotation, layout.rotation = _rotary_table(spec.head_dim, spec.rope_theta, num_positions)
        self.num_tokens, self.num_wanted = num_tokens, layout.num_wanted

    @cached_property
    def wanted(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._tables[: self.num_wanted])

    def check_layer(self, layer: int) -> None:
        if layer < 0 or (self._state is not None and layer >= self._state.shape[0]):
            raise IndexError(f"the slab has no layer {layer}")

    def __call__(self, qkv: Tensor, layer: int = 0, only_wanted: bool = False) -> Tensor:
        self.check_layer(layer)
        qkv = checked(qkv, self.num_tokens, 3 * self.width)
        out = qkv.new_empty(self.num_wanted if only_wanted else self.num_tokens, self.width)
        if not self._function(
            self.address, qkv.data_ptr(), out.data_ptr(), layer, only_wanted, torch.get_num_threads()
        ):
            raise MemoryError
        return out


def _checked_state(slab: Slab | None, spec: AttentionSpec) -> Tensor:
    state = None if slab is None else slab.tensor
    if state is None or state.shape[2] != 2 * spec.width or state.dtype is not torch.float32 or not state.is_cpu:
        raise ValueError(f"slots need a float32 slab of width {spec.width} on the CPU")
    return state
