"""What `ainode.models.scaling` does to one series, for packed lines of any lengths at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.blocks import Index, Ints, Lines, ranges
from ainode.kernels.cpu import first_that_runs
from ainode.kernels.cpu.scaling import CompiledStandardise
from ainode.models.layers.lines import any_true, join, pack, per_item, place
from ainode.models.scaling import Scale
from ainode.series import Floats


def standardise(lines: Lines, ddof: int = 0, epsilon: float = 0.0) -> tuple[Floats, Scale]:
    """The scaled values, with NaN left in place, and each line's scale as [lines, 1].

    Call it with numpy's floating-point warnings off: lines that overflow here are done again in a slower way.
    """
    scaled, moments, all_ordinary = _fastest_standardise()(lines, ddof, epsilon)
    scale = Scale(moments[0], moments[1], np.zeros((len(lines.lengths), 1), bool))
    if not all_ordinary:
        _rescale(lines, np.flatnonzero(np.isnan(scale.spread)), scale, ddof, epsilon)
        centre, spread = (per_item(each, lines.lengths) for each in moments[:, :, 0])
        scaled = (lines.values - centre) / spread
        if any_true(overflowed := np.isinf(scaled)):
            # A value may lie further from its centre than float64 can count. Half of that distance always fits.
            scaled = np.where(overflowed, (lines.values / 2 - centre / 2) / (spread / 2), scaled)
    return scaled, scale


@cache
def _fastest_standardise() -> Callable[[Lines, int, float], tuple[Floats, Floats, bool]]:
    return first_that_runs(CompiledStandardise) or plain_standardise


def plain_standardise(lines: Lines, ddof: int, epsilon: float) -> tuple[Floats, Floats, bool]:
    """The scaled values, the centres and spreads as [2, lines, 1], and whether all lines are ordinary.

    A line is ordinary if its spread is more than rounding error, and far from where its square would overflow or
    vanish. Any other gets a spread of NaN.
    """
    values, starts, lengths = lines.values, lines.starts, lines.lengths
    counts, sums, missing = lengths, np.add.reduceat(values, starts), None
    if np.count_nonzero(np.isnan(sums)):
        missing = np.isnan(values)
        counts, sums = lengths - lines.count(missing), np.add.reduceat(np.where(missing, 0.0, values), starts)
    centre = sums / counts
    centred = values - per_item(centre, lengths)
    squares = np.square(centred)
    if missing is not None:
        squares[missing] = 0
    spread = np.sqrt(np.add.reduceat(squares, starts) / (counts - ddof))
    ordinary = (1e-100 + 1e-10 * abs(centre) < spread) & (spread < 1e100)
    spread = np.where(ordinary, spread + epsilon, np.nan)
    centred /= per_item(spread, lengths)
    return centred, np.array([centre, spread])[:, :, None], bool(ordinary.all())


def _rescale(lines: Lines, chosen: Ints, scale: Scale, ddof: int, epsilon: float) -> None:
    """Correct `scale` for lines that are constant, empty, or near the ends of float64's range."""
    # Padding to a power of two makes a few matrices, in which a line's width depends on that line alone.
    widths = 2 ** np.ceil(np.log2(lines.lengths[chosen])).astype(np.int64)
    for width in set(widths.tolist()):
        index = chosen[widths == width]
        some, padded = pack([lines.take(index)]), np.full(len(index) * width, np.nan)
        place(padded, np.arange(len(index)) * width, some.values, some.lengths)
        exact = Scale.of_any(padded.reshape(-1, width), ddof, epsilon)
        scale.centre[index], scale.spread[index], scale.constant[index] = exact.centre, exact.spread, exact.constant


def unit_scale(num_lines: int) -> Scale:
    zeros = np.zeros((num_lines, 1))
    return Scale(zeros, zeros + 1, np.zeros((num_lines, 1), bool))


def take_scale(scale: Scale, index: Index) -> Scale:
    return Scale(scale.centre[index], scale.spread[index], scale.constant[index])


def join_scales(scales: Sequence[Scale]) -> Scale:
    return Scale(*(join([getattr(each, part) for each in scales]) for part in ("centre", "spread", "constant")))


def held_spread(scale: Scale) -> Floats:
    """The spread by which a forecast is scaled back. It is zero for a constant line, which so stays that constant."""
    return np.where(scale.constant, 0.0, scale.spread) if any_true(scale.constant) else scale.spread


def undo_scale(scale: Scale, scaled: NDArray[Any]) -> Floats:
    """`Scale.undo` for [lines, any, points]."""
    result, spread, centre = scaled.astype(np.float64), held_spread(scale), scale.centre
    # Broadcasting has a set-up cost that a single line need not pay.
    result *= spread.item() if spread.size == 1 else spread[:, None]
    result += centre.item() if centre.size == 1 else centre[:, None]
    return result


def complete_histories(lines: Lines, min_length: int = 1) -> Lines:
    """`complete_history` for packed lines, each of which has a value. The result is packed too."""
    missing = np.isnan(lines.values)
    if not any_true(missing):
        return lines
    starts, ends, known = lines.starts, lines.starts + lines.lengths, np.flatnonzero(~missing)
    first, last = known[np.searchsorted(known, starts)], known[np.searchsorted(known, ends) - 1]
    values = lines.values.copy()
    # The nearest value is held beyond a line's ends, so no gap that is left reaches into another line.
    for start, count, nearest in (starts, first - starts, first), (last + 1, ends - last - 1, last):
        outside = ranges(start, count)
        values[outside], missing[outside] = values[nearest].repeat(count), False
    gaps = np.flatnonzero(missing)
    if len(gaps):
        edges = np.flatnonzero(~missing & (np.roll(missing, 1) | np.roll(missing, -1)))
        values[gaps] = np.interp(gaps, edges, values[edges])
    starts = np.maximum(starts, np.minimum(first, ends - min_length))
    return pack([Lines(values, starts, ends - starts)])
