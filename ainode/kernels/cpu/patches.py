"""The compiled cutting of scaled lines into Chronos-2's tokens, on the host."""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Ints, Lines
from ainode.kernels.cpu import InstructionSet, address_of, bytes_of, library
from ainode.kernels.spans import Spans
from ainode.series import Floats


class _Format(ctypes.Structure):
    """`Format` in patches.c."""

    _fields_ = (
        ("blank", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("patch", "max_past", "max_future", "squashed")),
    )


class CompiledCut:
    """As `Tokenizer.plain_cut`."""

    def __init__(self, instructions: InstructionSet, blank: NDArray[np.float32], max_past: int, squashed: bool) -> None:
        """`blank` is [tokens, 3, patch], with the separator at `max_past`."""
        self._function, self._blank = library(instructions).cut_patches, np.array(blank, np.float32, order="C")
        self._patch = blank.shape[2]
        self._format = _Format(address_of(self._blank), self._patch, max_past, len(blank) - max_past - 1, squashed)
        self._address = ctypes.addressof(self._format)

    def __call__(
        self, past: Floats, lengths: Ints, ahead: Lines | None, num_future: Ints
    ) -> tuple[NDArray[np.float32], Spans]:
        num_lines = len(lengths)
        if len(num_future) != num_lines or (ahead is not None and len(ahead) != num_lines):
            raise ValueError("the past and the future differ in their number of lines")
        room = len(past) // self._patch + 2 * num_lines + sum(num_future.tolist())
        tokens = np.empty((room, 3 * self._patch), np.float32)
        positions, counts = np.empty(room, np.int64), np.empty(num_lines, np.int64)
        known = (bytes_of(ahead.values, np.float32), bytes_of(ahead.lengths, np.int64)) if ahead else (None, None)
        total = self._function(
            *(self._address, bytes_of(past, np.float64), bytes_of(lengths, np.int64), bytes_of(num_future, np.int64)),
            *(address_of(tokens), address_of(positions), address_of(counts), *known),
            *(num_lines, len(past), len(ahead.values) if ahead else 0, room),
        )
        if total < 0:
            raise ValueError("the lines are not packed, or are too long for the model")
        return tokens[:total], Spans(counts, num_future, positions[:total])
