"""The compiled centring and scaling of packed lines, on the host."""

from __future__ import annotations

import numpy as np

from ainode.blocks import Lines
from ainode.kernels.cpu import InstructionSet, address_of, library
from ainode.series import Floats


class CompiledStandardise:
    """As `plain_standardise`."""

    def __init__(self, instructions: InstructionSet) -> None:
        self._function = library(instructions).standardise

    def __call__(self, lines: Lines, ddof: int, epsilon: float) -> tuple[Floats, Floats, bool]:
        values, lengths = np.ascontiguousarray(lines.values, np.float64), np.ascontiguousarray(lines.lengths, np.int64)
        scaled, moments = np.empty(len(values)), np.empty((2, len(lengths), 1))
        addresses = map(address_of, (values, lengths, scaled, moments))
        num_unusual = self._function(*addresses, len(lengths), len(values), ddof, epsilon)
        if num_unusual < 0:
            raise ValueError("the lines are not packed")
        return scaled, moments, not num_unusual
