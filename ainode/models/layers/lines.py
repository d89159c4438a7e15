"""Moving whole sets of lines at once. Lines are "packed" when they lie end to end and their array holds no more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Bools, Ints, Lines, offsets_of, ranges, single
from ainode.series import Floats

_FIRST = np.zeros(1, np.int64)


def join(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate`, which does not copy a single array."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def any_true(flags: Bools) -> bool:
    """For a short array, searching its bytes takes a fraction of the time of numpy's `any`."""
    return 1 in flags.tobytes()


def pack(parts: Sequence[Lines]) -> Lines:
    """The lines of all parts, packed. The values may be a view of the caller's, so they must not be changed."""
    if len(parts) == 1 and len(parts[0].starts) == 1 and len(parts[0].values) == parts[0].lengths.item():
        return parts[0]
    lengths = join([part.lengths for part in parts])
    return Lines(join([_end_to_end(part) for part in parts]), starts_of(lengths), lengths)


def _end_to_end(lines: Lines) -> Floats:
    """Their values, which are copied only if the lines do not lie so already."""
    starts, lengths = lines.starts, lines.lengths
    if len(starts) == 1:
        return lines[0]
    if len(starts) and np.array_equal(starts[1:], starts[:-1] + lengths[:-1]):
        return lines.values[starts[0] : starts[-1] + lengths[-1]]
    return lines.packed().values


def whole_patches(lines: Lines, patch: int) -> Lines:
    """Packed lines without their oldest points that fill no patch."""
    if len(lines.starts) == 1:
        values = lines.values[len(lines.values) % patch :]
        return Lines(values, _FIRST, single(len(values)))
    excess = lines.lengths % patch
    return pack([Lines(lines.values, lines.starts + excess, lines.lengths - excess)]) if excess.any() else lines


def count_patches(lengths: Ints, patch: int, padding: int = 0) -> Ints:
    """The whole patches of lines that are padded by this many points."""
    return single((lengths.item() + padding) // patch) if len(lengths) == 1 else (lengths + padding) // patch


def starts_of(lengths: Ints) -> Ints:
    return _FIRST if len(lengths) == 1 else offsets_of(lengths)[:-1]


def per_item(per_line: NDArray[Any], lengths: Ints) -> NDArray[Any]:
    """Each line's number, in a form that broadcasts against the items of the packed lines."""
    return per_line if len(lengths) == 1 else per_line.repeat(lengths)


def place(target: NDArray[Any], starts: Ints, values: NDArray[Any], lengths: Ints) -> None:
    """Copy packed lines into a flat array, each to its own start."""
    length = int(lengths[0])
    if len(lengths) == 1:
        start = int(starts[0])
        target[start : start + length] = values
    elif (lengths == length).all():  # Whole lines are copied, with no index for each value.
        windows = np.ndarray((len(target) - length + 1, length), target.dtype, target, 0, 2 * target.strides)
        windows[starts] = values.reshape(len(lengths), length)
    else:
        target[ranges(starts, lengths)] = values


def extend(first: NDArray[Any], first_lengths: Ints, second: NDArray[Any], second_lengths: Ints) -> NDArray[Any]:
    """Packed lines, each made of a line of `first` and then the matching one of `second`."""
    result, starts = np.empty(len(first) + len(second), first.dtype), starts_of(first_lengths + second_lengths)
    place(result, starts, first, first_lengths)
    place(result, starts + first_lengths, second, second_lengths)
    return result
