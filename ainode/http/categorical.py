"""Encodes the categorical covariates of a block that was built from columns, with whole arrays."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

import numpy as np

from ainode.analysis.slices import slices
from ainode.blocks import Block, Ints, Lines, ranges
from ainode.categories import Codes, encode, encode_many

SLICE_LABELS = 2**15
"""So many labels are encoded at a time, so that the temporary arrays fit in the processor's cache.

A longer line is encoded on its own, which takes less memory.
"""


def lines_named(block: Block, names: Set[str]) -> Ints:
    """Where the covariates of these names are in the block's history."""
    if block.names is None or not names:
        return np.arange(0)
    return np.flatnonzero(np.fromiter(map(names.__contains__, block.names), bool, len(block.names)))


def encoded(block: Block, lines: Ints) -> Block:
    """With numbers in place of the labels on these lines, as `Series` would give them. The block is changed.

    A label is any float that sorts as its category does. The codes are kept in `categories`, so that each window of a
    backtest can be encoded from its own past.
    """
    if not len(lines):
        return block
    history, future, categories = block.history, block.future, np.full(len(block.history), None)
    assert future is not None
    is_long = history.lengths[lines] > SLICE_LABELS
    for line in lines[is_long].tolist():
        categories[line] = _encode_line(block, line)
    lines = lines[~is_long]
    for part in slices(history.lengths[lines] + future.lengths[lines], SLICE_LABELS):
        chosen = lines[part]
        series = block.line_offsets.searchsorted(chosen, "right") - 1
        past, ahead = _places(history, chosen), _places(future, chosen)
        target = history.values[_places(history, block.line_offsets[series])]
        labels = np.append(history.values[past], future.values[ahead])
        owners = np.tile(np.arange(len(chosen)), 2).repeat(np.append(history.lengths[chosen], future.lengths[chosen]))
        codes, numbers = encode_many(target, labels, owners, block.num_targets[series] > 1)
        history.values[past], future.values[ahead] = numbers[: len(past)], numbers[len(past) :]
        by_line = Lines.from_lengths(codes, history.lengths[chosen])
        categories[chosen] = np.fromiter(map(by_line.__getitem__, range(len(chosen))), object, len(chosen))
    return replace(block, categories=categories)


def _encode_line(block: Block, line: int) -> Codes:
    """The same for one line. Gives the codes of its past."""
    assert block.future is not None
    series = int(block.line_offsets.searchsorted(line, "right")) - 1
    first, past, ahead = block.line_offsets[series], block.history[line], block.future[line]
    distinct = np.union1d(past, ahead)
    codes = [np.where(np.isnan(labels), np.nan, distinct.searchsorted(labels)) for labels in (past, ahead)]
    targets = block.history.take(slice(first, first + block.num_targets[series])).matrix()
    past[:], ahead[:] = encode(targets, *codes)
    return codes[0]


def _places(lines: Lines, chosen: Ints) -> Ints:
    """Where the values of the chosen lines are in `lines.values`, end to end."""
    return ranges(lines.starts[chosen], lines.lengths[chosen])
