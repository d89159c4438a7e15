"""The compiled centring and scaling of packed lines, on the host."""

from __future__ import annotations

import numpy as np

from ainode.blocks import Lines
from ainode.kernels.cpu import InstructionSet, address_of, bytes_of, library
from ainode.series import Floats


class CompiledStandardise:
    """As `plain_standardise`."""

    def __init__(self, instructions: InstructionSet) -> None:
        self._function = library(instructions).standardise

    def __call__(self, lines: Lines, ddof: int, epsilon: float) -> tuple[Floats, Floats, bool]:
        size, num_lines = len(lines.values), len(lines.lengths)
        scaled, moments = np.empty(size), np.empty((2, num_lines, 1))
        values, lengths = bytes_of(lines.values, np.float64), bytes_of(lines.lengths, np.int64)
        outputs = address_of(scaled), address_of(moments)
        num_unusual = self._function(values, lengths, *outputs, num_lines, size, ddof, epsilon)
        if num_unusual < 0:
            raise ValueError("the lines are not packed")
        return scaled, moments, not num_unusual
