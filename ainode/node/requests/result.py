"""The result of a block of series while it is being made, and the calls that wait for all or some of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ainode.blocks import Ints, ranges
from ainode.errors import AinodeError
from ainode.forecasts import BlockChunk
from ainode.models.task import TaskBlock
from ainode.series import Floats

NO_VALUES = np.empty((0, 0, 0))

OnEnd = Callable[[int, int, Floats | None], None]
"""Takes the first and the stop of some series that have ended, and their whole values, or None if they failed."""


@dataclass(eq=False, slots=True)
class Listener:
    """A call that waits for series of a result."""

    hear: Callable[[Listener, BlockChunk], None]
    indices: Ints
    """Where those series are in the call."""
    places: Ints | None = None
    """Where they are in the result, in rising order. None means all of its series, as they are."""
    num_ended: int = 0


class PendingResult:
    def __init__(self, tasks: TaskBlock, on_end: OnEnd | None = None) -> None:
        """Only a result with `on_end` keeps its values, for the cache and for listeners who come late."""
        self.listeners: list[Listener] = []
        self._num_done: Ints | None = None
        self._progress: list[tuple[int, int, int]] = []
        """Updates of `num_done` that are yet to be applied, as (first, stop, points). Most results never need them."""
        self._horizon, self.offsets, self._on_end = tasks.question.horizon, tasks.output_offsets, on_end
        self._values = NO_VALUES

    @property
    def num_done(self) -> Ints:
        """For each series, the points that have been passed on; the whole horizon once it has failed."""
        if self._num_done is None:
            self._num_done = np.zeros(len(self.offsets) - 1, np.int64)
        for first, stop, count in self._progress:
            self._num_done[first:stop] = count
        self._progress.clear()
        return self._num_done

    def listen(self, listener: Listener) -> None:
        """A listener who comes late is first told the points so far. Its series must not have ended."""
        self.listeners.append(listener)
        if listener.places is None or not self._values.size:
            return
        num_done = self.num_done[listener.places]
        for count in np.unique(num_done[num_done > 0]).tolist():
            values = self._values[self._lines(listener.places[num_done == count]), :, :count]
            listener.hear(listener, BlockChunk(listener.indices[num_done == count], 0, values, last=False))

    def add(self, first: int, stop: int, start: int, values: Floats) -> None:
        """The next points of the series from `first` up to `stop`."""
        end = start + values.shape[-1]
        self._progress.append((first, stop, end))
        if self._on_end:
            whole = values if end - start == self._horizon else self._keep(first, stop, start, values)
            if end == self._horizon:
                self._on_end(first, stop, whole)
        self._tell(first, stop, start, values, end == self._horizon)

    def fail(self, first: int, stop: int, error: AinodeError) -> None:
        self._progress.append((first, stop, self._horizon))
        if self._on_end:
            self._on_end(first, stop, None)
        self._tell(first, stop, 0, NO_VALUES, True, error)

    def close(self) -> None:
        """Free the values now. `on_end` refers back to this result, so they would otherwise wait for a collection."""
        self._on_end, self._values = None, NO_VALUES

    def _keep(self, first: int, stop: int, start: int, values: Floats) -> Floats:
        if not self._values.size:
            self._values = np.empty((self.offsets[-1], values.shape[1], self._horizon))
        kept = self._values[self.offsets[first] : self.offsets[stop]]
        kept[..., start : start + values.shape[-1]] = values
        return kept

    def _tell(
        self, first: int, stop: int, start: int, values: Floats, last: bool, error: AinodeError | None = None
    ) -> None:
        for listener in tuple(self.listeners):
            if listener.places is None:
                indices, own = listener.indices, values
                if stop - first < len(indices):
                    indices = indices[first:stop]
            else:
                wanted = slice(*listener.places.searchsorted((first, stop)))
                indices = listener.indices[wanted]
                own = values if error else values[self._lines(listener.places[wanted]) - self.offsets[first]]
            if len(indices):
                listener.num_ended += len(indices) * last
                listener.hear(listener, BlockChunk(indices, start, own, last, error))

    def _lines(self, places: Ints) -> Ints:
        return ranges(self.offsets[places], self.offsets[places + 1] - self.offsets[places])
