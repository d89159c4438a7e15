"""Encodes the categorical covariates of a block that was built from columns, with whole arrays."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

import numpy as np

from ainode.analysis.slices import slices
from ainode.blocks import Block, Ints, Lines, ranges
from ainode.categories import encode_many

SLICE_LABELS = 2**15
"""So many labels are encoded at a time, so that the temporary arrays fit in the processor's cache."""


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


def _places(lines: Lines, chosen: Ints) -> Ints:
    """Where the values of the chosen lines are in `lines.values`, end to end."""
    return ranges(lines.starts[chosen], lines.lengths[chosen])
