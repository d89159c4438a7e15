"""Many series as flat values, offsets and ids. Bulk input takes this form, and all work travels in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, final, overload

import numpy as np
from numpy.typing import NDArray

from ainode.errors import InvalidInput
from ainode.series import Floats, Series

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Texts = NDArray[np.object_]
Index = slice | Ints


def offsets_of(counts: Ints) -> Ints:
    """Where each of the runs with these lengths begins, and then where the last one ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=offsets[1:])
    return offsets


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`arange(start, start + count)` for each pair, end to end."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


@dataclass(frozen=True, eq=False)
class Lines:
    """Runs of numbers of any lengths in one flat array.

    They may overlap or leave gaps, so cutting them to a context, or into a backtest's windows, copies no values.
    """

    values: Floats
    starts: Ints
    lengths: Ints

    @staticmethod
    def from_offsets(values: Floats, offsets: Ints) -> Lines:
        return Lines(values, offsets[:-1], offsets[1:] - offsets[:-1])

    @staticmethod
    def from_lengths(values: Floats, lengths: Ints) -> Lines:
        return Lines(values, offsets_of(lengths)[:-1], lengths)

    @staticmethod
    def of(arrays: Sequence[Floats]) -> Lines:
        """A copy of arrays of one dimension."""
        values = np.concatenate(arrays) if arrays else np.empty(0)
        return Lines.from_lengths(values, np.array([len(each) for each in arrays], np.int64))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Floats:
        start = self.starts.item(index)
        return self.values[start : start + self.lengths.item(index)]

    @property
    def extent(self) -> tuple[int, int, int]:
        """The shortest length, the longest, and their total."""
        return (self.lengths.item(),) * 3 if len(self.lengths) == 1 else self._extent

    @cached_property
    def _extent(self) -> tuple[int, int, int]:
        if len(self.lengths) > 100:
            return int(self.lengths.min()), int(self.lengths.max()), int(self.lengths.sum())
        lengths = self.lengths.tolist() or [0]  # For a few lines, numpy's reductions cost ten times as much.
        return min(lengths), max(lengths), sum(lengths)

    def take(self, index: Index) -> Lines:
        return Lines(self.values, self.starts[index], self.lengths[index])

    def newest(self, count: int) -> Lines:
        """The last `count` values of each line, or all that it has."""
        if self.extent[1] <= count:
            return self
        lengths = np.minimum(self.lengths, count)
        return Lines(self.values, self.starts + self.lengths - lengths, lengths)

    def matrix(self) -> Floats:
        """A copy as [lines, length]. All must be equally long."""
        shortest, length, _ = self.extent
        assert shortest == length, "lines of different lengths make no matrix"
        values = np.ascontiguousarray(self.values)
        windows: Floats = np.ndarray((len(values) - length + 1, length), values.dtype, values, 0, 2 * values.strides)
        return windows[self.starts]

    def packed(self) -> Lines:
        """A copy whose lines lie end to end, and which holds nothing else."""
        shortest, longest, _ = self.extent
        values = self.matrix().ravel() if 0 < shortest == longest else self.values[ranges(self.starts, self.lengths)]
        return Lines.from_lengths(values, self.lengths)

    def extended(self, more: Lines) -> Lines:
        """A copy with more lines at the end."""
        starts = np.append(self.starts, more.starts + len(self.values))
        return Lines(np.append(self.values, more.values), starts, np.append(self.lengths, more.lengths))

    def replaced(self, lines: Sequence[int], arrays: Sequence[Floats]) -> Lines:
        """A copy in which these lines hold other values."""
        order = np.arange(len(self))
        order[list(lines)] = len(self) + np.arange(len(lines))
        return self.extended(Lines.of(arrays)).take(order)

    def count(self, marked: Bools) -> Ints:
        """For each line, how many of its values are marked. `marked` has the shape of `values`."""
        if len(marked) > 2**16 and 2 * np.count_nonzero(marked) > len(marked):
            # Listing the marked positions takes 8 bytes for each. Most are marked, so count the unmarked ones instead.
            return self.lengths - self.count(~marked)
        places = np.flatnonzero(marked)
        return np.searchsorted(places, self.starts + self.lengths) - np.searchsorted(places, self.starts)

    def all_missing(self) -> Bools:
        """For each line, whether it is empty or all NaN."""
        return np.asarray(self.count(np.isnan(self.values)) == self.lengths)


@dataclass(frozen=True, eq=False)
class Ids:
    """The ids of a block's series. They stay as they came, such as in an Arrow array, until one is asked for."""

    source: Any = None
    """Anything that a position indexes; None if the series have no ids."""
    places: Ints | None = None
    """Each series' position in `source`, where that is not its own."""

    def __getitem__(self, index: int) -> str | None:
        if self.source is None:
            return None
        found = self.source[index if self.places is None else int(self.places[index])]
        found = found.as_py() if hasattr(found, "as_py") else found
        return None if found is None else str(found)

    def take(self, index: Ints) -> Ids:
        return self if self.source is None else Ids(self.source, index if self.places is None else self.places[index])


@final
@dataclass(frozen=True, eq=False)
class Block(Sequence[Series]):
    """Any number of series of any shapes, with no Python object for each. Indexing it makes a `Series`.

    Nothing is checked when it is built: `faults` finds the series that `Series` would refuse.
    Code that every request runs asks `type(series) is Block`, since `isinstance` is slow with an abstract base.
    """

    history: Lines
    """For each series in turn, a line for each target, then one for each past covariate in order of name."""
    line_offsets: Ints
    """Where each series' lines begin in `history`, and then their number."""
    num_targets: Ints
    has_target_axis: Bools
    """Whether a series was given as [targets, length], and so gets its forecast as [targets, horizon]."""
    future: Lines | None = None
    """What is known ahead of each line of `history`; an empty line where nothing is."""
    names: Texts | None = None
    """For each line of `history`, its covariate's name. Needed only if there are covariates."""
    ids: Ids = Ids()
    salts: Texts | None = None
    """Each series' `cache_salt`."""
    categories: NDArray[np.object_] | None = None
    """For each line of `history`, None or the codes of a categorical covariate, which a backtest encodes afresh."""
    errors: NDArray[np.object_] | None = None
    """For each series, None or why it could not be read. One that could not only keeps its place, as a single NaN."""

    @staticmethod
    def univariate(history: Lines, ids: Any = None, salts: Texts | None = None) -> Block:
        """A series of one target for each line."""
        size = len(history)
        return Block(
            history, np.arange(size + 1), np.ones(size, np.int64), np.zeros(size, bool), None, None, Ids(ids), salts
        )

    @staticmethod
    def of_line(values: Floats, has_target_axis: bool, salts: Texts | None, id: str | None = None) -> Block:
        """A block of one target. IoTDB asks for these one at a time, so all share the same small arrays, for speed."""
        history, ids = Lines(values, _ZERO, single(len(values))), Block.ids if id is None else Ids([id])
        return Block(history, _ZERO_ONE, _ONE, _YES if has_target_axis else _NO, None, None, ids, salts)

    @staticmethod
    def of(series: Sequence[Series], context: int = 0) -> Block:
        """A block is returned as it is. Other series are copied, so their owner may change them afterwards.

        With a `context`, only that many of their newest points are copied.
        """
        if type(series) is Block:
            return series
        if len(series) == 1 and series[0].values.size == series[0].length and not series[0].past_covariates:
            one = series[0]
            salt = np.array([one.cache_salt], object) if one.cache_salt else None
            return Block.of_line(one.values.ravel()[-context:].copy(), one.values.ndim == 2, salt, one.id)
        history: list[Floats] = []
        offsets, num_targets = [0], []
        for one in series:
            history.extend((one.values,) if one.values.ndim == 1 else one.values)
            num_targets.append(len(history) - offsets[-1])
            history.extend(values for _, values in sorted(one.past_covariates.items()))
            offsets.append(len(history))
        future = names = categories = None
        if len(history) > sum(num_targets):
            named = [(one, name) for one in series for name in [None] * len(one.targets) + sorted(one.past_covariates)]
            names, nothing = np.array([name for _, name in named], object), np.empty(0)
            future = Lines.of(
                [nothing if name is None else one.future_covariates.get(name, nothing) for one, name in named]
            )
            if not context and any(one.categories for one in series):
                categories = np.fromiter(
                    (None if name is None else one.categories.get(name) for one, name in named), object, len(named)
                )
        salts = [one.cache_salt for one in series]
        return Block(
            Lines.of([line[-context:] for line in history]),
            np.array(offsets),
            np.array(num_targets, np.int64),
            np.array([one.values.ndim == 2 for one in series], bool),
            future,
            names,
            Ids([one.id for one in series]),
            np.array(salts, object) if any(salts) else None,
            categories,
        )

    def __len__(self) -> int:
        return len(self.num_targets)

    @overload
    def __getitem__(self, index: int) -> Series: ...

    @overload
    def __getitem__(self, index: slice) -> Block: ...

    def __getitem__(self, index: int | slice) -> Series | Block:
        if isinstance(index, slice):
            return self.take(index)
        index = range(len(self))[index]
        lines = range(self.line_offsets[index], self.line_offsets[index + 1])
        targets = [self.history[line] for line in lines[: self.num_targets[index]]]
        named = {self.names[line]: line for line in lines[len(targets) :]} if self.names is not None else {}
        return Series(
            targets if self.has_target_axis[index] or len(targets) != 1 else targets[0],
            self.ids[index],
            {name: self.history[line] for name, line in named.items()},
            {name: self.future[line] for name, line in named.items() if self.future and self.future.lengths[line]},
            "" if self.salts is None else self.salts[index],
        )

    def __repr__(self) -> str:
        return f"Block({len(self)} series, {self.num_points} points)"

    @property
    def num_variates(self) -> Ints:
        """How many targets and covariates each series has."""
        return self.line_offsets[1:] - self.line_offsets[:-1]

    @property
    def lengths(self) -> Ints:
        """The length of each series' history."""
        return self.history.lengths[self.line_offsets[:-1]]

    @property
    def target_offsets(self) -> Ints:
        """Where each series' targets begin among all targets, and then their number. Forecasts are laid out so."""
        return self.line_offsets if len(self.history.starts) == len(self.num_targets) else self._target_offsets

    @cached_property
    def _target_offsets(self) -> Ints:
        return offsets_of(self.num_targets)

    @property
    def num_target_lines(self) -> int:
        """How many targets all its series have together."""
        num_lines = len(self.history.starts)
        return num_lines if num_lines == len(self.num_targets) else int(self._target_offsets[-1])

    @property
    def has_covariates(self) -> bool:
        return len(self.history.starts) > self.num_target_lines

    @property
    def target_lines(self) -> Ints:
        """Where the targets are in `history`."""
        return ranges(self.line_offsets[:-1], self.num_targets)

    @property
    def num_points(self) -> int:
        return self.history.extent[2] + (self.future.extent[2] if self.future else 0)

    def series_points(self, points_per_target: int) -> Ints:
        """For each series, the points of its history, and this many more for each target."""
        return self.num_variates * self.lengths + self.num_targets * points_per_target

    def take(self, index: Index) -> Block:
        """Some of the series, in any order. No values are copied."""
        chosen = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        starts = self.line_offsets[chosen]
        counts = self.line_offsets[chosen + 1] - starts
        lines = ranges(starts, counts)
        return Block(
            self.history.take(lines),
            offsets_of(counts),
            self.num_targets[chosen],
            self.has_target_axis[chosen],
            self.future.take(lines) if self.future else None,
            None if self.names is None else self.names[lines],
            self.ids.take(chosen),
            None if self.salts is None else self.salts[chosen],
            None if self.categories is None else self.categories[lines],
            None if self.errors is None else self.errors[chosen],
        )

    def with_lines(self, lines: Ints, line_offsets: Ints) -> Block:
        """The same series and targets, made of these lines of `history`. No values are copied."""
        return replace(
            self,
            history=self.history.take(lines),
            line_offsets=line_offsets,
            future=self.future.take(lines) if self.future else None,
            names=None if self.names is None else self.names[lines],
            categories=None if self.categories is None else self.categories[lines],
        )

    def targets_of(self, chosen: Ints) -> Ints:
        """Where the targets of these series are among all targets."""
        return ranges(self.target_offsets[chosen], self.num_targets[chosen])

    def packed(self) -> Block:
        """A copy that holds only its own values, end to end."""
        return replace(self, history=self.history.packed(), future=self.future.packed() if self.future else None)

    def series_of(self, marked_lines: Bools) -> Bools:
        """For each series, whether any of its lines in `history` is marked."""
        counts = offsets_of(marked_lines.astype(np.int64))[self.line_offsets]
        return np.asarray(counts[1:] > counts[:-1])

    def without_values(self) -> Bools:
        """For each series, whether it lacks a target, or has one with no value."""
        marked = np.zeros(len(self.history), bool)
        marked[self.target_lines] = self.history.all_missing()[self.target_lines]
        return np.asarray(self.series_of(marked) | (self.num_targets == 0))

    @cached_property
    def invalid(self) -> Bools:
        """For each series, whether `Series` would refuse it."""
        history, firsts = self.history, np.repeat(self.line_offsets[:-1], self.num_variates)
        marked = (history.lengths != history.lengths[firsts]) | (history.lengths == 0)
        if self.future:
            marked |= self.future.count(np.isinf(self.future.values)) > 0
        if np.isfinite(history.values).all():  # The usual case takes one pass over the values.
            return np.asarray(self.series_of(marked) | (self.num_targets == 0))
        marked |= history.count(np.isinf(history.values)) > 0
        return np.asarray(self.series_of(marked) | self.without_values())

    def faults(self) -> Iterator[tuple[int, InvalidInput]]:
        """The position of each invalid series, and why. `Series` words the error, so that both say the same."""
        for index in np.flatnonzero(self.invalid).tolist():
            if self.errors is not None and self.errors[index] is not None:
                yield index, self.errors[index]
                continue
            try:
                self[index]
            except InvalidInput as error:
                yield index, error.with_traceback(None)

    def check(self) -> None:
        """Raise the error of the first invalid series."""
        for _, error in self.faults():
            # Raising `error` itself would make a cycle through this frame, which would keep the block in memory.
            raise InvalidInput(error.message, error.field)


def _constant(values: object) -> NDArray[Any]:
    array = np.array(values)
    array.flags.writeable = False
    return array


@lru_cache(256)
def single(count: int) -> Ints:
    """The array `[count]`, shared and read-only, so that a request for one series need not make it.

    The model's last step has pushed numpy's code out of the processor's caches, which makes even a tiny array slow.
    """
    return _constant([count])


_ZERO, _ONE, _ZERO_ONE, _NO, _YES = map(_constant, ([0], [1], [0, 1], [False], [True]))
