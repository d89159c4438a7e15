"""`ainode anomalies --follow`."""

from __future__ import annotations

import csv
import io
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer

from ainode import notes
from ainode.analysis.events import EventSearch
from ainode.analysis.plan import ForecastPlan
from ainode.analysis.watching import Alarm, Watcher
from ainode.api.backends import create_backend
from ainode.cli.files import Shared
from ainode.errors import InvalidInput, quoted
from ainode.forecasts import ForecastRequest
from ainode.node.threads import in_thread
from ainode.tables.columns import STEP, listed
from ainode.tables.events import COLUMNS, label_names
from ainode.tables.files.following import HEAD_LINES, Line, LineReader, arriving_lines
from ainode.tables.layout import names
from ainode.tables.live import LiveTable
from ainode.tables.times.axis import Axis

NEED_THE_WHOLE_FILE = (
    "output",
    "plot",
    "freq",
    "aggregate",
    "fill",
    "across",
    "joint",
    "past_covariates",
    "future_covariates",
    "sheet",
)


async def follow_file(
    shared: Shared, plan: ForecastPlan, file: Path, request: ForecastRequest, search: EventSearch
) -> None:
    given = {name: getattr(shared, name) for name in NEED_THE_WHOLE_FILE}
    given |= {"last": search.last, "holidays": plan.holidays, "on_error": plan.on_error != "fail"}
    for name in filter(given.get, given):
        raise InvalidInput(f"--{name.replace('_', '-')} does not work with --follow.", name)
    backend = create_backend(**shared.backend_settings)
    try:
        await backend.start()
        await backend.capabilities(request.model)
        await _follow(shared, file, Watcher(backend, request, search))
    finally:
        await backend.close()


async def _follow(shared: Shared, file: Path, watcher: Watcher) -> None:
    batches = arriving_lines(file, shared.encoding)

    async def next_batch() -> list[Line] | None:
        return await in_thread(lambda: next(batches, None))

    head: list[Line] = []
    while len(head) < HEAD_LINES and (batch := await next_batch()) is not None:
        head += batch
    reader = await in_thread(LineReader, head[:HEAD_LINES], shared.layout, shared.dialect, _report)
    layout = reader.layout
    ids, targets, axis = names(layout.id), names(layout.targets), Axis(reader.times, layout)
    notes.summarise(f"Following; time {quoted(layout.time)}; id {listed(ids) or 'none'}; values {listed(targets)}")
    if not shared.target and (unused := [name for name in reader.columns if name not in layout.columns]):
        notes.warn(f"Going by the first lines, {listed(unused)} will not be used. See --target and --id.")
    table = LiveTable(watcher, layout, axis, layout.time == STEP and STEP not in reader.columns, _report)
    dates_only = isinstance(reader.times, pd.DatetimeIndex) and reader.times.is_normalized

    def time(instant: int | None) -> object:
        if instant is None:
            return ""
        return axis.show(instant) if dates_only else axis.decode(np.array([instant]))[0]

    def row(alarm: Alarm) -> list[Any]:
        own_ids, target = alarm.key
        label = [targets[target]] if len(targets) > 1 else []
        return [*own_ids, *label, time(alarm.start), time(alarm.end), alarm.score, alarm.kind]

    _print([[*label_names(ids, len(targets)), *COLUMNS]])
    lines: list[Line] | None = reader.first_rows + head[HEAD_LINES:]
    while lines is not None:
        frames: list[pd.DataFrame] = await in_thread(list, reader.read(lines))
        if frames:
            async for alarms in table.add(pd.concat(frames)):
                _print(map(row, alarms))
        lines = await next_batch()
    _print(map(row, table.close()))


def _print(rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    sys.stdout.buffer.write(text.getvalue().encode())
    sys.stdout.buffer.flush()


def _report(line: int, problem: str) -> None:
    """This is not a note: notes are remembered so as to be shown once, and an endless pipe would fill the memory."""
    typer.echo(f"Skipped line {line}: {problem}", err=True)
