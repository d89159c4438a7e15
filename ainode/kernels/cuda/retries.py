"""When to try again for graphs that could not be captured, for instance because memory was short at the load."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

FIRST_WAIT_S, LONGEST_WAIT_S = 10.0, 3600.0
"""The wait doubles after each failure, so a graph that can never be captured costs next to no time."""


class Ladder(Protocol):
    missing: deque[Any]
    """The rungs that have no graph, in the order in which to capture them."""

    def capture(self, rung: Any) -> bool:
        """Whether the rung has a graph now."""


class _Wait(NamedTuple):
    seconds: float
    since: float


class CaptureRetries:
    def __init__(self) -> None:
        self._waits: WeakKeyDictionary[Ladder, _Wait] = WeakKeyDictionary()
        """It is weak, so that an unloaded model is freed."""

    def capture_all(self, ladder: Ladder) -> None:
        """Try each missing rung now. Those that fail are due again later."""
        for _ in range(len(ladder.missing)):
            _capture_next(ladder)
        self._waits[ladder] = _Wait(FIRST_WAIT_S, time.monotonic())

    def due(self) -> Callable[[], None] | None:
        """The next try, if one is due. It is for a single graph, so a request that arrives meanwhile waits little."""
        for ladder, wait in self._waits.items():
            if ladder.missing and time.monotonic() - wait.since >= wait.seconds:
                return partial(self._retry, ladder, wait)
        return None

    def _retry(self, ladder: Ladder, wait: _Wait) -> None:
        if not _capture_next(ladder):
            self._waits[ladder] = _Wait(min(2 * wait.seconds, LONGEST_WAIT_S), time.monotonic())


def _capture_next(ladder: Ladder) -> bool:
    """A rung that fails goes to the back, so that it does not keep the others from being tried."""
    with suppress(torch.OutOfMemoryError):
        if ladder.capture(ladder.missing[0]):
            ladder.missing.popleft()
            return True
    ladder.missing.rotate(-1)
    return False
