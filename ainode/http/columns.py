"""Builds a block from series that arrive as columns: the targets of all of them, then each covariate of all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ainode.blocks import Block, Ints, Lines, offsets_of, ranges
from ainode.errors import InvalidInput


@dataclass(frozen=True)
class Covariate:
    """One covariate's lines, for the series that have it."""

    positions: Ints
    """Where those series are in the block."""
    lines: Lines


def with_covariates(targets: Block, past: Mapping[str, Covariate], future: Mapping[str, Covariate]) -> Block:
    """`targets` has no covariates yet. A future covariate is left out of a series that lacks its past."""
    if not past:
        return targets
    num_lines = targets.num_targets.copy()
    for covariate in past.values():
        num_lines[covariate.positions] += 1
    line_offsets = offsets_of(num_lines)
    names = np.full(line_offsets[-1], None, object)
    history = [(ranges(line_offsets[:-1], targets.num_targets), targets.history)]
    ahead: list[tuple[Ints, Lines]] = []
    next_line = line_offsets[:-1] + targets.num_targets
    for name in sorted(past):
        positions = past[name].positions
        names[next_line[positions]] = name
        history.append((next_line[positions], past[name].lines))
        if known := future.get(name):
            kept = np.flatnonzero(np.isin(known.positions, positions))
            ahead.append((next_line[known.positions[kept]], known.lines.take(kept)))
        next_line[positions] += 1
    return replace(
        targets,
        history=_interleave(history, len(names)),
        line_offsets=line_offsets,
        future=_interleave(ahead, len(names)),
        names=names,
    )


def with_placeholders(block: Block, errors: Mapping[int, InvalidInput]) -> Block:
    """A copy in which the series at these positions only keep their place and id, as `UnusableSeries` do."""
    unusable, reasons = np.zeros(len(block), bool), np.full(len(block), None)
    unusable[list(errors)], reasons[list(errors)] = True, list(errors.values())
    padded = replace(
        block,
        history=block.history.extended(Lines.of([np.full(1, np.nan)])),
        num_targets=np.where(unusable, 1, block.num_targets),
        has_target_axis=block.has_target_axis & ~unusable,
        future=block.future and block.future.extended(Lines.of([np.empty(0)])),
        names=None if block.names is None else np.append(block.names, np.full(1, None)),
        salts=None if block.salts is None else np.where(unusable, "", block.salts),
        errors=reasons,
    )
    num_lines = np.where(unusable, 1, block.num_variates)
    first_lines = np.where(unusable, len(block.history), block.line_offsets[:-1])
    kept = padded.with_lines(ranges(first_lines, num_lines), offsets_of(num_lines))
    return kept if kept.has_covariates else replace(kept, future=None, names=None)


def _interleave(parts: list[tuple[Ints, Lines]], num_lines: int) -> Lines:
    """Each part's lines at the places given with it. All other lines are empty."""
    starts, lengths, offset = np.zeros(num_lines, np.int64), np.zeros(num_lines, np.int64), 0
    for places, lines in parts:
        starts[places], lengths[places] = lines.starts + offset, lines.lengths
        offset += len(lines.values)
    return Lines(np.concatenate([np.empty(0), *(lines.values for _, lines in parts)]), starts, lengths)
