"""Totals over series: their histories, and forecasts that add up from level to level."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode import notes
from ainode.analysis.running import check_result_size
from ainode.analysis.slices import slices
from ainode.blocks import Block, Bools, Ints, Lines, offsets_of, ranges
from ainode.errors import InvalidInput
from ainode.models.scaling import carried_forward
from ainode.series import Floats

_MAX_ROUNDS = 20
"""The most rounds of sharing out a difference. What a series at its bound cannot take goes to the next round."""


@dataclass(frozen=True, eq=False)
class Tree:
    """Levels from the grand totals down to the series themselves. Arrays of nodes hold one level after another."""

    parents: tuple[Ints, ...]
    """For each level below the top, each node's parent in the level above. Siblings are neighbours."""

    @staticmethod
    def of(codes: Ints) -> Tree:
        """`codes` is [series, levels of totals], sorted. A total has the series that agree up to its column."""
        differs = np.logical_or.accumulate(codes[1:] != codes[:-1], axis=1)
        opens = [*differs.T, np.ones(len(codes) - 1, bool)]
        nodes = [offsets_of(each.astype(np.int64)) for each in opens]
        return Tree(tuple(above[np.append(True, new)] for above, new in zip(nodes, opens[1:], strict=False)))

    @cached_property
    def levels(self) -> list[slice]:
        offsets = offsets_of(np.array([self.parents[0][-1] + 1, *map(len, self.parents)])).tolist()
        return list(map(slice, offsets, offsets[1:]))

    @property
    def num_totals(self) -> int:
        return int(self.levels[-1].start)

    def first_series(self) -> Ints:
        """For each node, the first of the series below it."""
        return self._upwards(np.arange(len(self.parents[-1])), np.minimum)

    def longest(self, lengths: Ints) -> Ints:
        return self._upwards(lengths, np.maximum)

    def sums(self, values: Floats) -> Floats:
        """For each node, the sum of its series' values, which are along the first axis."""
        return self._upwards(values, np.add)

    def _upwards(self, values: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
        levels = [values]
        for parents in reversed(self.parents):
            levels.append(combine.reduceat(levels[-1], _firsts(parents)))
        return np.concatenate(levels[::-1])


def _firsts(parents: Ints) -> Ints:
    return np.flatnonzero(np.diff(parents, prepend=-1))


def total_histories(tree: Tree, series: Block, season: int) -> Block:
    """A series for each total. The `series` end together. A total's covariates are the means of its series'.

    A series counts as 0 before it starts. A gap in it is filled from its last cycle, or the total would drop there.
    """
    width, num_targets = int(series.num_variates[0]), int(series.num_targets[0])
    alike = (series.num_variates == width).all() and (series.num_targets == num_targets).all()
    if not alike or (series.names is not None and (series.names.reshape(-1, width) != series.names[:width]).any()):
        raise InvalidInput("The series of a hierarchy must all have the same targets and covariates.", "hierarchy")
    history, num_filled = _combined(tree, series.history, width, num_targets, season)
    if num_filled:
        notes.note(f"In the totals' histories, {num_filled:,} missing values are filled in from the cycle before.")
    size, length = tree.num_totals, history.shape[-1]
    lengths = tree.longest(series.lengths)[:size].repeat(width)
    future = None
    if series.future:
        ahead, _ = _combined(tree, series.future, width, 0, season)
        is_known = tree.longest(series.future.lengths.reshape(-1, width))[:size].ravel()
        future = Lines(ahead.ravel(), np.arange(size * width) * ahead.shape[-1], is_known)
    return Block(
        Lines(history.ravel(), np.arange(1, size * width + 1) * length - lengths, lengths),
        np.arange(size + 1) * width,
        np.full(size, num_targets),
        np.full(size, series.has_target_axis[0]),
        future,
        None if series.names is None else np.tile(series.names[:width], size),
    )


def _combined(tree: Tree, lines: Lines, width: int, num_summed: int, season: int) -> tuple[Floats, int]:
    """[totals, width, longest], with sums of the first lines and means of the others; and the gaps filled."""
    parents, length, num_filled = tree.parents[-1], max(1, lines.extent[1]), 0
    check_result_size(tree.num_totals * width * length)
    sums, counts = np.zeros((2, parents[-1] + 1, width, length))
    for part in slices(np.full(len(parents), width * length)):
        some = lines.take(slice(part.start * width, part.stop * width))
        values = np.full((len(some) // width, width, length), np.nan)
        values.ravel()[ranges(np.arange(1, len(some) + 1) * length - some.lengths, some.lengths)] = some.packed().values
        given = values[:, :num_summed].reshape(-1, length)
        filled = carried_forward(carried_forward(given, season), 1)
        num_filled += int(np.isnan(given).sum() - np.isnan(filled).sum())
        values[:, :num_summed] = filled.reshape(len(values), num_summed, length)
        firsts = _firsts(parents[part])
        sums[parents[part][firsts]] += np.add.reduceat(np.nan_to_num(values), firsts)
        counts[parents[part][firsts]] += np.add.reduceat(~np.isnan(values), firsts, dtype=float)
    above = Tree(tree.parents[:-1])
    sums, counts = above.sums(sums), above.sums(counts)
    counts[:, :num_summed] = counts[:, :num_summed] > 0
    return sums / np.where(counts, counts, np.nan), num_filled


def reconcile(tree: Tree, separate: Floats, spread: Floats, never_negative: Bools, low: float, high: float) -> Floats:
    """Forecasts that add up, from [nodes, 1 + quantiles, targets, points] that were made for each node separately.

    `spread` is [nodes, targets, points], and `never_negative` [series, targets]. `low` and `high` bound each series.
    """
    point, bottom = separate[:, 0], tree.levels[-1]
    # A series that has never been negative is not pushed below zero. If its forecast is negative, that is its floor.
    floor = np.where(never_negative[..., None], np.clip(np.minimum(point[bottom], 0), low, high), low)
    lowest, highest = tree.sums(floor), tree.sums(np.full_like(floor, high))
    made = _share_out(tree, point, spread, lowest, highest)

    # Quantiles do not add up. Each node keeps its own, moved as far as its point forecast was. Quantiles near zero move
    # less, because an item that often sells nothing still does so after its forecast has been moved.
    quantiles, change = separate[:, 1:], (made - point)[:, None]
    near = np.where(made < point, np.minimum(spread, point), spread)[:, None]
    floored = (tree.sums(np.where(never_negative, 0.0, 1.0)) == 0)[:, None, :, None]
    share = np.where(floored & (near > 0), quantiles / np.where(near > 0, near, 1), 1).clip(0, 1)
    moved = quantiles + share * change
    moved = np.where(floored, np.maximum(moved, np.minimum(quantiles, 0)), moved)
    moved = moved.clip(tree.sums(np.full_like(floor, low))[:, None], highest[:, None])
    return np.concatenate([made[:, None], moved], axis=1)


def _share_out(tree: Tree, separate: Floats, spread: Floats, lowest: Floats, highest: Floats) -> Floats:
    """From the top down, share the difference between a total and its parts' sum. The least certain parts move most.

    Totals are summed again at the end, so they add up even where the bounds leave the parts no room.
    """
    made = separate.clip(lowest, highest)
    for parents, above, level in zip(tree.parents, tree.levels, tree.levels[1:], strict=False):
        firsts, parts, low, high = _firsts(parents), made[level], lowest[level], highest[level]
        for _ in range(_MAX_ROUNDS):
            missed = np.nan_to_num(made[above] - np.add.reduceat(parts, firsts))[parents]
            room = np.nan_to_num(spread[level]) * np.where(missed > 0, parts < high, parts > low)
            all_room = np.add.reduceat(room, firsts)
            moved = parts + missed * (room / np.where(all_room, all_room, 1)[parents])
            parts = moved.clip(low, high)
            if (parts == moved).all():
                break
        made[level] = parts
    return tree.sums(made[tree.levels[-1]])
