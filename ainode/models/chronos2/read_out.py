"""From Chronos-2's output for one round to the quantiles that were asked for, in the series' own units."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.kernels.cpu import first_that_runs
from ainode.kernels.cpu.quantiles import MAX_LEVELS, CompiledQuantiles
from ainode.models.layers.quantiles import as_float64, interpolate_levels, sort_levels
from ainode.series import Floats

ReadOut = Callable[[NDArray[np.float32], tuple[float, ...], Floats, Floats], Floats]


def fastest_read_out(levels: tuple[float, ...], squashed: bool) -> ReadOut:
    make = partial(CompiledQuantiles, levels=levels, squashed=squashed)
    return (first_that_runs(make) if len(levels) <= MAX_LEVELS else None) or partial(plain_read_out, levels, squashed)


def plain_read_out(
    levels: tuple[float, ...],
    squashed: bool,
    patches: NDArray[np.float32],
    wanted: tuple[float, ...],
    centre: Floats,
    spread: Floats,
) -> Floats:
    """[lines, patches, levels, patch] to [lines, wanted, points]. `centre` and `spread` are [lines, 1]."""
    # The network predicts each level on its own, so neighbours can cross until they are sorted.
    ordered = sort_levels(patches.swapaxes(1, 2).reshape(len(patches), len(levels), -1))
    scaled = interpolate_levels(ordered, levels, wanted, partial(unsquash, squashed=squashed))
    return scaled * spread[:, None] + centre[:, None]


def unsquash(output: NDArray[Any], squashed: bool) -> Floats:
    values = as_float64(output)
    return np.sinh(values, out=values) if squashed else values
