"""Seeded normal numbers on the host. The compiled generator gives exactly numpy's, several times as fast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ainode.kernels.cpu import InstructionSet, address_of, first_that_runs, library

Keys = Sequence[tuple[int, int]]
"""A number below 2**32 and one below 2**64 seed each row."""
Normals = NDArray[np.float32]

_LAYERS, _PLACES = 256, 2**23
_TAIL = 3.6541528853610088
"""Where the tail begins when 256 layers of equal area cover the curve."""


def plain_normals(keys: Keys, size: int) -> Normals:
    """A row of `size` numbers for each key."""
    rows = np.empty((len(keys), size), np.float32)
    for key, row in zip(keys, rows, strict=True):
        np.random.default_rng(key).standard_normal(dtype=np.float32, out=row)
    return rows


class CompiledNormals:
    def __init__(self, instructions: InstructionSet) -> None:
        self._function, self._table = library(instructions).normals, ziggurat().tobytes()

    def __call__(self, keys: Keys, size: int) -> Normals:
        seeds, rows = np.array(keys, np.uint64).tobytes(), np.empty((len(keys), size), np.float32)
        self._function(self._table, seeds, address_of(rows), len(keys), size)
        return rows


@cache
def fastest_normals() -> Callable[[Keys, int], Normals]:
    return first_that_runs(CompiledNormals) or plain_normals


def ziggurat() -> NDArray[np.float32]:
    """The table that normal.c reads. Layer 0 is the base with the tail, and the others run from the top down."""

    def curve(x: float) -> float:
        return math.exp(-x * x / 2)

    area = _TAIL * curve(_TAIL) + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    edges = [_TAIL]
    while len(edges) < _LAYERS - 1:
        edges.insert(0, math.sqrt(-2 * math.log(curve(edges[0]) + area / edges[0])))
    widths = np.array([area / curve(_TAIL), *edges])
    steps, inner = widths / _PLACES, np.round(np.array([_TAIL, 0, *edges[:-1]]) / widths * _PLACES)
    layers = np.stack([np.append(steps, -steps), np.tile(inner, 2)], axis=1).ravel()
    return np.concatenate([layers, [1, *map(curve, edges), _TAIL]]).astype(np.float32)
