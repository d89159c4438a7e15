"""Recent results, under keys that cover all that a forecast depends on."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from itertools import pairwise

import numpy as np

from ainode.blocks import Bools, Ints, Lines, offsets_of
from ainode.models.task import TaskBlock

_OVERHEAD_BYTES = 200
"""What Python spends on keeping one result and its key."""


class ResultCache:
    """Each series' values as bytes. The least recently used go first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.num_bytes = max_bytes, 0
        self._results: OrderedDict[bytes, bytes] = OrderedDict()

    def get(self, key: bytes) -> bytes | None:
        if (result := self._results.get(key)) is not None:
            self._results.move_to_end(key)
        return result

    def put(self, key: bytes, result: bytes) -> None:
        if key in self._results or len(result) + _OVERHEAD_BYTES > self.max_bytes:
            return
        self._results[key] = result
        self.num_bytes += len(result) + _OVERHEAD_BYTES
        while self.num_bytes > self.max_bytes:
            self.num_bytes -= len(self._results.popitem(last=False)[1]) + _OVERHEAD_BYTES


def result_keys(tasks: TaskBlock, setup: object) -> list[bytes]:
    """A key for each series of a packed block, the same in any block. `setup` stands for the model and its precision.

    The digest is a cryptographic one because clients share the cache: one who could make two series collide could
    plant a wrong answer for another.
    """
    block, question = tasks.series, hashlib.blake2b(repr(setup).encode() + tasks.question.text, digest_size=32)
    if len(block.history) == len(block) and block.salts is None:
        parts = [_values(block.history, block.line_offsets)]
        heads = [b""] * len(block)
    else:
        nothing = np.zeros(len(block.history), np.int64)
        future = block.future or Lines(np.empty(0), nothing, nothing)
        parts = [_values(block.history, block.line_offsets), _values(future, block.line_offsets)]
        heads = _heads(tasks, future.lengths > 0)
    keys = []
    for head, *values in zip(heads, *parts, strict=True):
        digest = question.copy()
        digest.update(head + b"\0")
        for part in values:
            digest.update(part)
        keys.append(digest.digest())
    return keys


def _values(lines: Lines, line_offsets: Ints) -> list[memoryview]:
    """Each series' part of packed lines."""
    view = lines.values.data
    if len(line_offsets) == 2:
        return [view]
    return [view[start:stop] for start, stop in pairwise(offsets_of(lines.lengths)[line_offsets].tolist())]


def _heads(tasks: TaskBlock, known_ahead: Bools) -> list[bytes]:
    """What says how to read each series' values, and who may share them. It is empty for a lone, unsalted target."""
    block, known = tasks.series, known_ahead.tolist()
    salts = [""] * len(block) if block.salts is None else block.salts
    described = zip(block.num_targets.tolist(), pairwise(block.line_offsets.tolist()), salts, strict=True)
    return [
        repr((num_targets, known[first:stop], salt)).encode() if salt or stop - first > 1 else b""
        for num_targets, (first, stop), salt in described
    ]
