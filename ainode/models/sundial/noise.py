"""The noise that Sundial's samples start from. It depends on a seed and the round, never on the batch."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Ints
from ainode.kernels.cpu.normal import fastest_normals
from ainode.series import Floats

Noise = NDArray[np.float32]


def draw_noise(seed: int, round_index: int, num_samples: int, length: int) -> Noise:
    return draw_distinct([(round_index, seed)], num_samples, length)[0].reshape(num_samples, length)


def draw_distinct(keys: Sequence[tuple[int, int]], num_samples: int, length: int) -> tuple[Noise, Ints | None]:
    """One draw for each distinct (round, seed), as [draws, samples, length], and each key's draw if any repeat."""
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    noise = fastest_normals()(list(places), num_samples * length).reshape(-1, num_samples, length)
    return noise, None if len(places) == len(keys) else np.array([places[key] for key in keys])


def shape_seeds(scaled: Floats, lengths: Ints) -> list[int]:
    """For each packed line, a seed from its shape alone. It is coarse, so that level and rounding do not change it."""
    places = scaled * 16
    places += 0.381966  # This keeps round numbers off the edges of the grid.
    steps = np.floor(places, out=places).astype(np.int64).data
    bounds = pairwise(accumulate(lengths.tolist(), initial=0))
    return [int.from_bytes(sha256(steps[start:stop]).digest()[:8]) for start, stop in bounds]
