"""When to try again for graphs that could not be captured, for instance because memory was short at the load."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

FIRST_WAIT_S, LONGEST_WAIT_S = 10.0, 3600.0
"""The wait doubles after each failure, so a graph that can never be captured costs next to no time."""


class Ladder(Protocol):
    def capture_missing(self) -> bool:
        """Whether it now has all of its graphs."""


class _Wait(NamedTuple):
    seconds: float
    since: float


class CaptureRetries:
    def __init__(self) -> None:
        self._waits: WeakKeyDictionary[Ladder, _Wait] = WeakKeyDictionary()
        """It is weak, so that an unloaded model is freed."""

    def capture(self, ladder: Ladder, wait_s: float = FIRST_WAIT_S) -> None:
        """Capture the ladder's graphs now. If some are still missing, another try is due after `wait_s`."""
        with suppress(torch.OutOfMemoryError):
            if ladder.capture_missing():
                self._waits.pop(ladder, None)
                return
        self._waits[ladder] = _Wait(wait_s, time.monotonic())

    def due(self) -> Callable[[], None] | None:
        """The next try for a ladder whose wait is over."""
        for ladder, wait in self._waits.items():
            if time.monotonic() - wait.since >= wait.seconds:
                return partial(self.capture, ladder, min(2 * wait.seconds, LONGEST_WAIT_S))
        return None
