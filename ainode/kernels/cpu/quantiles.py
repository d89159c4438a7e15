"""The compiled sorting, interpolation and unscaling of quantiles. It works on the host, whichever device made them."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ainode.kernels.cpu import InstructionSet, address_of, bytes_of, library
from ainode.series import Floats

MAX_LEVELS = 64


class CompiledQuantiles:
    def __init__(self, instructions: InstructionSet, levels: tuple[float, ...], squashed: bool) -> None:
        """`squashed` says that the network gives the arcsinh of each value."""
        if not 0 < len(levels) <= MAX_LEVELS:
            raise ValueError(f"expected at most {MAX_LEVELS} levels")
        self._function, self._levels, self._squashed = library(instructions).read_quantiles, levels, squashed

    def __call__(
        self, patches: NDArray[np.float32], wanted: tuple[float, ...], centre: Floats, spread: Floats
    ) -> Floats:
        """[lines, patches, levels, patch] to [lines, wanted, points], times each line's spread and plus its centre."""
        num_lines, num_patches, num_levels, patch = patches.shape
        if num_levels != len(self._levels) or not centre.size == spread.size == num_lines:
            raise ValueError(f"expected {len(self._levels)} levels, and a centre and a spread for each line")
        output = np.empty((num_lines, len(wanted), num_patches * patch))
        self._function(
            *(bytes_of(patches, np.float32), address_of(output)),
            *(bytes_of(centre, np.float64), bytes_of(spread, np.float64)),
            *(_places(self._levels, wanted), len(wanted), *patches.shape, self._squashed),
        )
        return output


@lru_cache(256)
def _places(levels: tuple[float, ...], wanted: tuple[float, ...]) -> bytes:
    places = np.interp(wanted, levels, np.arange(len(levels)))
    if np.isnan(places).any():
        raise ValueError("a level is not a number")
    return np.clip(places, 0, len(levels) - 1).tobytes()
