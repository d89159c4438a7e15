"""Rows of a decoder joined for one step: the KV slots that their lines read and write, and what is kept after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ainode.blocks import Ints, ranges, single
from ainode.kernels import NO_SLOT, Slab, Spans
from ainode.models.layers.decoder_row import DecoderRow, Inputs, State
from ainode.models.layers.lease import Lease
from ainode.models.layers.lines import extend, join, per_item, starts_of
from ainode.models.layers.prefix_cache import PrefixCache, prefix_key, scope_digest


class RowKind(NamedTuple):
    """Rows of one kind are worked on together, whatever their lengths, horizons and seeds."""

    num_samples: int
    """First, so that sorting brings together the rows that share a call of Sundial's head."""
    started: bool
    continues: bool
    caches: bool
    revin: bool
    levels: tuple[float, ...]

    @staticmethod
    def of(row: DecoderRow, round_length: int) -> RowKind:
        question, started = row.tasks.question, row.state is not None
        return RowKind(
            question.options.get("num_samples", 0),
            started,
            row.num_remaining > round_length,
            row.rounds.caches and not started,
            question.options["revin"],
            question.levels,
        )


@dataclass(slots=True)
class DecoderBatch:
    """The rows of one kind in a step. The network sees their lines side by side, in this order."""

    kind: RowKind
    rows: list[DecoderRow]
    inputs: Inputs
    num_points: int
    """How many of the round's points any of the rows needs."""
    num_past: Ints | None = None
    """Each line's tokens whose state exists already, from earlier rounds or the prefix cache; None if none has any."""
    lease: Lease | None = None
    """Each line's past slots and then its new ones, held while the step runs; None if no state is read or kept."""
    keys: Sequence[bytes] = ()
    """Each line's key in the prefix cache."""

    @property
    def num_lines(self) -> int:
        return len(self.inputs.lengths)

    def assign_slots(self, slab: Slab, cache: PrefixCache | None) -> None:
        past, count = self._find_past(cache), len(self.inputs.tokens)
        if self.kind.continues or self.keys:
            self.lease = Lease.allocate(slab, count)
        if past is not None and self.num_past is not None:
            self.lease = self.lease or Lease(slab, np.full(count, NO_SLOT))
            slots = extend(past, self.num_past, self.lease.slots, self.inputs.lengths)
            self.lease.merge(Lease.share(slab, past), slots)

    def spans(self) -> Spans:
        """A sequence for each line, of which only the newest token's output is wanted."""
        lengths, positions, num_wanted = self.inputs.lengths, np.arange(len(self.inputs.tokens)), single(1)
        if len(lengths) > 1:
            positions -= starts_of(lengths).repeat(lengths)
            num_wanted = np.ones_like(lengths)
        if self.num_past is not None:
            positions += per_item(self.num_past, lengths)
        return Spans(lengths, num_wanted, positions, self.num_past, self.lease.slots if self.lease else None)

    def keep(self, slab: Slab, cache: PrefixCache | None, following: Inputs | None) -> Sequence[State | None]:
        """After the step, hand the slots to the prefix cache and to each row's next state. No row is changed."""
        lease, self.lease = self.lease, None
        if lease is not None:
            totals = self.inputs.lengths if self.num_past is None else self.inputs.lengths + self.num_past
            if cache is not None and self.keys:
                cached = lease if following is None else Lease.share(slab, lease.slots)
                for key, own in zip(self.keys, cached.split(totals.tolist(), copy=True), strict=True):
                    cache.store(key, own)
            if following is not None:
                return State(following, totals, lease).split([row.num_lines for row in self.rows])
        return [None] * len(self.rows)

    def _find_past(self, cache: PrefixCache | None) -> Ints | None:
        """The slots that the lines will read. `inputs` loses the tokens that the prefix cache has."""
        if self.kind.started:
            states = [row.state for row in self.rows if row.state is not None]
            self.num_past = join([state.num_past for state in states])
            return join([state.past.slots for state in states])
        if not self.kind.caches or cache is None:
            return None
        found = self._look_up(cache)
        if not any(counts := [len(each) for each in found]):
            return None
        inputs, self.num_past = self.inputs, np.array(counts)
        lengths = inputs.lengths - self.num_past
        tokens = inputs.tokens[ranges(starts_of(inputs.lengths) + self.num_past, lengths)]
        self.inputs = Inputs(tokens, lengths, inputs.scale, inputs.seeds)
        return join(found)

    def _look_up(self, cache: PrefixCache) -> list[Ints]:
        digests = [digest for row in self.rows for digest in _scope_digests(row)]
        self.keys, found, start = [], [], 0
        for digest, length in zip(digests, self.inputs.lengths.tolist(), strict=True):
            self.keys.append(key := prefix_key(digest, self.inputs.tokens[start : start + length]))
            found.append(cache.find(key, length))
            start += length
        return found


def _scope_digests(row: DecoderRow) -> list[bytes]:
    """For each line, what it must have in common with another to share its state."""
    question, series = row.tasks.question, row.tasks.series
    if series.salts is None:
        return [scope_digest(question.cache_scope(""))] * row.num_lines
    return [scope_digest(question.cache_scope(salt)) for salt in series.salts.repeat(series.num_targets)]


def spans_of(batches: Sequence[DecoderBatch]) -> Spans:
    """Those of all batches, one after another."""
    if len(batches) == 1:
        return batches[0].spans()
    parts = [batch.spans() for batch in batches]
    num_past = slots = None
    if any(part.num_past is not None for part in parts):
        num_past = join([part.past_lengths() for part in parts])
    if any(part.slots is not None for part in parts):
        slots = join([np.full(len(part.positions), NO_SLOT) if part.slots is None else part.slots for part in parts])
    lengths = join([part.lengths for part in parts])
    return Spans(lengths, np.ones_like(lengths), join([part.positions for part in parts]), num_past, slots)
