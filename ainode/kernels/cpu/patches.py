"""The compiled cutting of scaled lines into Chronos-2's tokens, on the host."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Ints, Lines
from ainode.kernels.cpu import InstructionSet, address_of, library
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
        num_lines, past = len(lengths), np.ascontiguousarray(past, np.float64)
        if len(num_future) != num_lines or (ahead is not None and len(ahead) != num_lines):
            raise ValueError("the past and the future differ in their number of lines")
        lengths, num_future = np.ascontiguousarray(lengths, np.int64), np.ascontiguousarray(num_future, np.int64)
        room = len(past) // self._patch + 2 * num_lines + sum(num_future.tolist())
        tokens = np.empty((room, 3 * self._patch), np.float32)
        positions, counts = np.empty(room, np.int64), np.empty(num_lines, np.int64)
        known: list[NDArray[Any]] = []
        if ahead is not None:
            known = [ahead.values.astype(np.float32), ahead.lengths.astype(np.int64)]
        arrays: list[NDArray[Any]] = [past, lengths, num_future, tokens, positions, counts]
        total = self._function(
            *(self._address, *map(address_of, arrays)),
            *(map(address_of, known) if known else (None, None)),
            *(num_lines, len(past), len(known[0]) if known else 0, room),
        )
        if total < 0:
            raise ValueError("the lines are not packed, or are too long for the model")
        return tokens[:total], Spans(counts, num_future, positions[:total])
