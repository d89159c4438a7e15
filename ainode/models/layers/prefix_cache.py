"""KV state of recent contexts, reused only where that is exact: for identical leading input tokens."""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Ints
from ainode.models.layers.lease import Lease

_SCOPE_BYTES = hashlib.sha256().digest_size
_NO_SLOTS = np.empty(0, np.int64)


@lru_cache(256)
def scope_digest(scope: bytes) -> bytes:
    return hashlib.sha256(scope).digest()


def prefix_key(digest: bytes, tokens: NDArray[Any]) -> bytes:
    """Contexts share state as far as their keys begin alike."""
    return digest + tokens.tobytes()


class PrefixCache:
    """Belongs to one loaded model, so that its weights and precision are part of every key.

    It copies no state: an entry is a lease on the slab slots that a step wrote.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = self.num_hits = self.num_misses = 0
        self._entries: OrderedDict[bytes, Lease] = OrderedDict()
        """The least recently used comes first."""
        self._sorted: list[bytes] = []
        """In sorted order, the key that shares the longest prefix with another is one of its two neighbours."""

    def find(self, key: bytes, num_tokens: int) -> Ints:
        """The slots of the longest run of leading tokens that is held.

        The newest token is left out. It must always run, because its output is not among what is kept.
        """
        token_size = (len(key) - _SCOPE_BYTES) // num_tokens
        first_token, place = key[: _SCOPE_BYTES + token_size], bisect_left(self._sorted, key)
        best, count = key, 0
        for other in self._sorted[max(place - 1, 0) : place + 1]:
            if other.startswith(first_token):
                shared = min((_common_length(key, other) - _SCOPE_BYTES) // token_size, num_tokens - 1)
                if shared > count:
                    best, count = other, shared
        if not count:
            self.num_misses += 1
            return _NO_SLOTS
        self.num_hits += 1
        self._entries.move_to_end(best)
        return self._entries[best].slots[:count]

    def store(self, key: bytes, lease: Lease) -> None:
        """Keep the state of all the key's tokens. Its slots must not be written again."""
        keys, num_bytes = self._sorted, lease.num_bytes
        place = bisect_left(keys, key)
        if num_bytes > self.max_bytes or (place < len(keys) and keys[place].startswith(key)):
            return
        keys.insert(place, key)
        self._entries[key] = lease
        self.num_bytes += num_bytes
        if place and key.startswith(keys[place - 1]):  # The series has grown, and its older entry adds nothing.
            self._remove(keys[place - 1])
        while self.num_bytes > self.max_bytes:
            self._remove(next(iter(self._entries)))

    def take_counts(self) -> tuple[int, int]:
        """The hits and misses since the last call."""
        counts, self.num_hits, self.num_misses = (self.num_hits, self.num_misses), 0, 0
        return counts

    def _remove(self, key: bytes) -> None:
        self.num_bytes -= self._entries.pop(key).num_bytes
        del self._sorted[bisect_left(self._sorted, key)]


def _common_length(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return int((np.frombuffer(a, np.uint8, length) != np.frombuffer(b, np.uint8, length)).argmax())
