"""Finds events: the few stretches in which a series does what it has not done before. The pools do the judging."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ainode import notes
from ainode.analysis.anomalies import DEFAULT_CONTEXT
from ainode.analysis.cutoffs import Cutoffs
from ainode.analysis.failures import Failures
from ainode.analysis.preflight import check_request
from ainode.analysis.rolling import forecast_windows
from ainode.analysis.running import Progress, checked, collect, deadline, forecaster, reserve
from ainode.backend import Backend
from ainode.blocks import Block, Ints, Lines, ranges
from ainode.errors import InvalidInput, quoted
from ainode.forecasts import DEFAULT_MODEL, ForecastRequest
from ainode.models.alarms import ALARMS, SEASON, SENSITIVITY
from ainode.models.alarms.detector import ERRORS_MEMORY, WARMUP, memory
from ainode.models.alarms.events import KINDS, QUIET_POINTS, FlaggedRuns, unpack
from ainode.models.alarms.views import RECENT
from ainode.options import boolean, integer, parsed

PIECE_POINTS = 8192
"""A long series is judged in pieces, which the workers share."""
LOOK_BACK = RECENT + 4 * QUIET_POINTS
"""How far before the last points the start of an event that is still going on is looked for."""
FIRST_CUTOFF = 32


class _Unchosen(str):
    """The default model of a search for points, in a form that tells it from the same id given by the caller."""


UNCHOSEN_MODEL = _Unchosen(DEFAULT_MODEL)


def anomaly_model(model: str | None, events: bool) -> str:
    """Without a choice, points are compared with the default model's intervals, and events need no forecaster."""
    if model is None or model is UNCHOSEN_MODEL:
        return ALARMS if events else DEFAULT_MODEL
    return model


@dataclass(frozen=True)
class EventSearch:
    """What a caller may choose. Each takes a typed value or its text."""

    sensitivity: float | None = None
    """Higher finds more, and raises more false alarms. An event scores above 1 / `sensitivity`; by default, above 1."""
    season: int | None = None
    """The points in a cycle, or 1 for none. By default it is found from the values."""
    warmup: int | None = None
    """The first points, in which no event is reported."""
    last: int | None = None
    """Report only the events that reach into this many of the newest points."""

    def __post_init__(self) -> None:
        parsers = {"sensitivity": SENSITIVITY.parse, "season": SEASON.parse, "warmup": integer(1), "last": integer(1)}
        for name, parse in parsers.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parsed(name, parse, getattr(self, name)))

    @staticmethod
    def given(events: bool, coverage: float | None, **chosen: Any) -> EventSearch | None:
        """From a front end's arguments; None if they ask for points. One that would have no effect is refused."""
        events = parsed("events", boolean, events)
        if events and coverage is not None:
            raise InvalidInput("coverage is for points outside an interval. For events, use sensitivity.", "coverage")
        for name in () if events else ("sensitivity", "season"):
            if chosen.get(name) is not None:
                raise InvalidInput(f"{name} applies only to events. Ask for events too.", name)
        return EventSearch(**chosen) if events else None

    def first_judged(self, model: str) -> int:
        """How many points of a series are only history."""
        return max(WARMUP + (0 if model == ALARMS else FIRST_CUTOFF), min(self.warmup or 0, 2**62))


@dataclass(frozen=True)
class Event:
    id: str | None
    target: int
    """Which of its series' targets."""
    start: int
    """The position of its first point, which raised the alarm."""
    end: int
    """The position of its last point."""
    score: float
    """How unusual its worst point is. It is above 1 / `sensitivity`."""
    kind: str
    """`spike`, `level shift`, `noise` or `frozen`."""


@dataclass(frozen=True, eq=False)
class EventsBlock:
    series: Block
    spans: FlaggedRuns
    """Their lines count the targets of all series."""

    def by_series(self) -> list[list[Event]]:
        found: list[list[Event]] = [[] for _ in range(len(self.series))]
        offsets = self.series.target_offsets
        owners = np.searchsorted(offsets, self.spans.lines, "right") - 1
        columns = (owners, self.spans.lines - offsets[owners], *self.spans[1:])
        for owner, target, start, end, score, label in zip(*(column.tolist() for column in columns), strict=True):
            found[owner].append(Event(self.series.ids[owner], target, start, end, score, KINDS[label]))
        return found


async def detect_events_series(
    backend: Backend,
    request: ForecastRequest,
    *,
    search: EventSearch,
    known_ahead: Collection[str] = (),
    progress: Progress | None = None,
    failures: Failures | None = None,
) -> list[list[Event]]:
    """The events of each series: see `detect_events_block`."""
    found = await detect_events_block(backend, request, search, known_ahead, progress, failures or Failures())
    return await asyncio.to_thread(found.by_series)


async def detect_events_block(
    backend: Backend,
    request: ForecastRequest,
    search: EventSearch,
    known_ahead: Collection[str],
    progress: Progress | None,
    failures: Failures,
) -> EventsBlock:
    """`request.model` is `alarms`, or a forecaster whose errors are judged, `request.horizon` points at a time."""
    request = checked(replace(request, quantiles=(), keep_going=False))
    _detector_options(request, search)  # Check the options now, so that a mistake is found before any forecast is made.
    series = await asyncio.to_thread(failures.screened, request.series)
    if not len(series):
        raise InvalidInput("There is no series to judge.", "series")
    failures.require_some(series)
    if request.model == ALARMS and series.has_covariates:
        raise InvalidInput("Covariates need a model that forecasts from them, such as chronos2.", "model")
    targets = series.history.take(series.target_lines)
    last = min(search.last or 2**62, 2**62)
    async with deadline(request.timeout_s):
        expected = None
        if request.model != ALARMS:
            await check_request(backend, request, series)
            starts = np.maximum(series.lengths - (last + LOOK_BACK + ERRORS_MEMORY), 0)
            expected = await expected_values(
                backend, request, series, starts, np.zeros_like(starts), known_ahead, progress, failures
            )
            progress = None
        kept = failures.kept(len(series))
        counts = np.minimum(targets.lengths, last + LOOK_BACK) * kept.repeat(series.num_targets)
        points = await flagged_points(backend, request, targets, expected, counts, search, progress)
    first = search.first_judged(request.model)
    events = points.take(np.flatnonzero(points.starts >= first)).merged()
    events = events.take(np.flatnonzero(events.ends >= targets.lengths[events.lines] - last))
    if (short := np.flatnonzero(kept & (series.lengths <= first))).size:
        name = series.ids[int(short[0])]
        which = f"{len(short):,} of {len(series):,} series" + ("" if name is None else f", such as {quoted(name)},")
        notes.warn(f"{which} could not be judged: the first {first:,} points are only history.")
    return EventsBlock(series, events)


async def expected_values(
    backend: Backend,
    request: ForecastRequest,
    series: Block,
    starts: Ints,
    num_dropped: Ints,
    known_ahead: Collection[str] = (),
    progress: Progress | None = None,
    failures: Failures | None = None,
) -> Lines:
    """For each target, the rolling forecasts of its points from `starts` on; NaN where there is none.

    Cut-offs are counted from a series' very first point, also if the block lacks its first `num_dropped`. So a point
    gets the same forecast however much of its series is judged.
    """
    able = await forecaster(backend, request.model)
    options = {"context_length": max(DEFAULT_CONTEXT, able.min_context), **request.options}
    earliest, step = max(FIRST_CUTOFF, able.min_context), min(request.horizon, 2**40)
    firsts = earliest + np.maximum(starts + num_dropped - earliest, 0) // step * step - num_dropped
    if failures:
        firsts = np.where(failures.kept(len(series)), firsts, series.lengths)
    counts = np.maximum(series.lengths - firsts + step - 1, 0) // step
    cutoffs = Cutoffs(series, request.horizon, firsts, counts, step)
    lengths = np.repeat(series.lengths, series.num_targets)
    with reserve(backend, request, cutoffs.num_points + int(lengths.sum())):
        asked = replace(request, options=options)
        made = await forecast_windows(backend, asked, cutoffs, known_ahead, progress, failures)

        def along_series() -> Lines:
            expected = Lines.from_lengths(np.full(lengths.sum(), np.nan), lengths)
            own_firsts, rows = np.repeat(firsts, series.num_targets), cutoffs.rows_by_target
            points_left = series.history.lengths[cutoffs.row_lines] - cutoffs.points[cutoffs.row_windows]
            places = ranges(expected.starts + own_firsts, np.maximum(lengths - own_firsts, 0))
            expected.values[places] = made.forecast[rows][np.arange(request.horizon) < points_left[rows, None]]
            return expected

        return await asyncio.to_thread(along_series)


async def flagged_points(
    backend: Backend,
    request: ForecastRequest,
    values: Lines,
    expected: Lines | None,
    counts: Ints,
    search: EventSearch,
    progress: Progress | None = None,
) -> FlaggedRuns:
    """Those among the newest `counts` points of each line that raise an alarm or keep one going."""
    options = _detector_options(request, search)
    pieces, lines, stops, sizes = await asyncio.to_thread(_pieces, values, expected, counts, memory(search.season))
    found = [FlaggedRuns.none()]
    # A request has one horizon. Pieces of about the same size share one, so that no answer is mostly padding.
    size_classes, done = np.ceil(np.log2(sizes)), 0
    for size_class in np.unique(size_classes):
        chosen = np.flatnonzero(size_classes == size_class)
        horizon = int(sizes[chosen].max())
        asked = replace(request, series=pieces.take(chosen), horizon=horizon, model=ALARMS, options=options)
        with reserve(backend, request, len(chosen) * horizon):
            report = progress and partial(_report, progress, done, len(pieces))
            packed = (await collect(backend, asked, report)).values[:, 0]
            rows, places = await asyncio.to_thread(np.nonzero, packed)
            own = horizon - places <= sizes[chosen[rows]]
            rows, places = rows[own], places[own]
            points = stops[chosen[rows]] - horizon + places
            found.append(FlaggedRuns(lines[chosen[rows]], points, points, *unpack(packed[rows, places])))
        done += len(chosen)
    return FlaggedRuns.joined(found)


def _report(progress: Progress, before: int, total: int, done: int, _: int) -> None:
    progress(before + done, total)


def _detector_options(request: ForecastRequest, search: EventSearch) -> dict[str, object]:
    if request.model != ALARMS and search.season is not None:
        raise InvalidInput(f"season is not used with {request.model}, whose forecasts follow the cycles.", "season")
    for name in request.options if request.model == ALARMS else ():
        problem = f"The option {quoted(name)} is for a model that forecasts, and none was chosen."
        raise InvalidInput(f"{problem} Events take sensitivity, season, warmup and last.", "options")
    return {"output": "points", "sensitivity": search.sensitivity, "season": search.season}


def _pieces(values: Lines, expected: Lines | None, counts: Ints, past: int) -> tuple[Block, Ints, Ints, Ints]:
    """A series for each piece, with the `past` before it; and each one's line, end and number of points to judge."""
    num_pieces = -(-counts // PIECE_POINTS)
    lines = np.repeat(np.arange(len(values)), num_pieces)
    newer = PIECE_POINTS * ranges(np.zeros_like(num_pieces), num_pieces)
    stops, sizes = values.lengths[lines] - newer, np.minimum(counts[lines] - newer, PIECE_POINTS)
    starts = np.maximum(stops - sizes - past, 0)

    def cut(whole: Lines) -> Lines:
        return Lines(whole.values, whole.starts[lines] + starts, stops - starts).packed()

    own = cut(values)
    block = Block.univariate(own)
    if expected is not None:
        firsts = np.column_stack([own.starts, own.starts + len(own.values)]).ravel()
        history = Lines(np.concatenate([own.values, cut(expected).values]), firsts, own.lengths.repeat(2))
        names = np.tile(np.array([None, "expected"], object), len(own))
        block = replace(block, history=history, line_offsets=2 * block.line_offsets, names=names)
    usable = np.flatnonzero(~own.all_missing())
    return block.take(usable), lines[usable], stops[usable], sizes[usable]
