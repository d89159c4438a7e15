"""A network's whole forward pass as one compiled call, much as a CUDA graph is on a GPU, but for any number of tokens.

Each kernel pushes the interpreter out of the caches, so Python between them would cost a single series a tenth of its
time. The network's own code, which gives the same bits, remains the reference.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ainode.kernels.attention import AttentionSpec
from ainode.kernels.cpu import InstructionSet, address_of, library
from ainode.kernels.cpu.attention import PackedAttention
from ainode.kernels.cpu.recording import Value, record
from ainode.kernels.slab import Slab
from ainode.kernels.spans import Spans

_KINDS = ("linear", "sparse_linear", "attention", "layer_norm", "take_wanted", "fill_blank")
_NONE, _INPUT, _OUTPUT = -1, -2, -3
_FLOATS_PER_CACHE_LINE = 16


class _Operation(ctypes.Structure):
    """`Operation` in tape.c."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "x", "other", "y", "only_wanted")),
        *((name, ctypes.c_int64) for name in ("width", "other_width", "layer")),
        ("constants", ctypes.c_void_p * 2),
        ("eps", ctypes.c_double),
    )


def make_tape(
    network: Callable[..., Any], spec: AttentionSpec, num_features: int, instructions: InstructionSet
) -> Tape | None:
    values = record(network, spec, num_features, instructions)
    return Tape(values, spec, instructions) if values else None


class Tape:
    def __init__(self, values: Sequence[Value], spec: AttentionSpec, instructions: InstructionSet) -> None:
        self._spec, self._instructions, self._function = spec, instructions, library(instructions).replay
        self._num_features, self._width, self._only_wanted = values[0].width, values[-1].width, values[-1].only_wanted
        self._last_layer = max(each.layer for each in values)
        self._constants = [each.constants for each in values]  # They own the memory that the operations point to.
        for value, later in _prefetches(values).items():
            value.constants = [*value.constants, *later.constants]
        names, self._floats_per_token = _assign_buffers(values)
        self._operations = (_Operation * (len(values) - 1))(*(_operation(each, names) for each in values[1:]))

    def __call__(self, tokens: NDArray[Any], spans: Spans, slab: Slab) -> NDArray[np.float32]:
        attention = PackedAttention(self._spec, spans, slab, self._instructions)
        attention.check_layer(self._last_layer)
        num_tokens, num_wanted = attention.num_tokens, attention.num_wanted
        if tokens.shape != (num_tokens, self._num_features) or tokens.dtype != np.float32:
            expected = f"float32 [{num_tokens}, {self._num_features}]"
            raise ValueError(f"expected {expected}, got {tokens.dtype} {list(tokens.shape)}")
        tokens = np.ascontiguousarray(tokens)
        output = np.empty((num_wanted if self._only_wanted else num_tokens, self._width), np.float32)
        if not self._function(
            *(self._operations, len(self._operations), self._floats_per_token),
            *(attention.address, attention.wanted_address, address_of(tokens), address_of(output)),
            *(num_tokens, num_wanted, torch.get_num_threads()),
        ):
            raise MemoryError
        return output


def _operation(value: Value, names: dict[Value | None, int]) -> _Operation:
    addresses = [each.data_ptr() if isinstance(each, Tensor) else each.address for each in value.constants]
    return _Operation(
        *(_KINDS.index(value.kind), names[value.x], names[value.other], names[value], value.only_wanted),
        *(value.width, value.other.width if value.other else 0, value.layer, tuple(addresses), value.eps),
    )


def _assign_buffers(values: Sequence[Value]) -> tuple[dict[Value | None, int], int]:
    """Each value's buffer, by its name in tape.c, and the floats that all buffers take for one token.

    A buffer is used again once its value has been read for the last time, so that few stay in the caches.
    """
    last_reader = {each: value for value in values for each in (value.x, value.other)}
    buffers: dict[Value, int] = {}
    widths: list[int] = []
    free: list[int] = []
    for value in values[1:-1]:
        read = dict.fromkeys((value.x, value.other))
        ended = [each for each in read if each in buffers and last_reader[each] is value]
        # These kernels may write a result over the input that they add it to, or copy it from.
        overwritten = value.x if value.kind == "fill_blank" else value.other
        if overwritten in ended:
            ended.remove(overwritten)
            buffers[value] = buffers[overwritten]
        elif free:
            buffers[value] = min(free, key=lambda each: abs(widths[each] - value.width))
            free.remove(buffers[value])
        else:
            buffers[value] = len(widths)
            widths.append(0)
        widths[buffers[value]] = max(widths[buffers[value]], value.width + -value.width % _FLOATS_PER_CACHE_LINE)
        free += [buffers[each] for each in ended]
    names: dict[Value | None, int] = {value: sum(widths[:buffer]) for value, buffer in buffers.items()}
    return names | {None: _NONE, values[0]: _INPUT, values[-1]: _OUTPUT}, sum(widths)


def _prefetches(values: Sequence[Value]) -> dict[Value, Value]:
    """For a dense product over all tokens, the largest product before the next such one.

    That one is sparse or has few rows, so it would spend most of its time waiting for its weights.
    """
    chosen: dict[Value, Value] = {}
    dense = None
    for value in values:
        if value.kind == "linear" and not value.only_wanted:
            dense = value
        elif dense and value.kind in ("linear", "sparse_linear"):
            chosen[dense] = max(chosen.get(dense, value), value, key=lambda each: each.width * (each.x or each).width)
    return chosen
