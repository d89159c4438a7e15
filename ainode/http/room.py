"""Limits on backtests and anomaly searches. They reach the node in small batches, so it never sees their whole size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ainode.config import MIB, Settings
from ainode.errors import LimitExceeded, Overloaded
from ainode.series import Series


class Room:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._num_bytes = 0

    @contextmanager
    def reserve(self, series: Sequence[Series], num_output_points: int) -> Iterator[None]:
        if num_output_points > (limit := self._settings.max_output_points):
            problem = f"The answer would hold {num_output_points} numbers, and ain_max_output_points is {limit}."
            raise LimitExceeded(f"{problem} Ask for fewer series or windows.", "series")
        num_bytes = 8 * (num_output_points + sum(each.num_points for each in series))
        if self._num_bytes and self._num_bytes + num_bytes > self._settings.max_queued_mib * MIB:
            raise Overloaded("The backtests and anomaly searches under way fill ain_max_queued_mib. Try again shortly.")
        self._num_bytes += num_bytes
        try:
            yield
        finally:
            self._num_bytes -= num_bytes


def window_points(series: Sequence[Series], horizon: int, windows: int, step: int) -> int:
    """The points in all the windows that fit in the series."""
    counts = (len(each.targets) * min(windows, (each.length - horizon) // step + 1) for each in series)
    return horizon * sum(max(0, count) for count in counts)
