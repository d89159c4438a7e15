"""Does for a request what the file command of the same name does."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import pandas as pd

from ainode import notes
from ainode.analysis.backtest import BASELINE
from ainode.backend import Backend
from ainode.errors import AinodeError, LimitExceeded
from ainode.forecasts import ForecastRequest
from ainode.http.files.messages import FileJob, Pipes
from ainode.http.files.query import FileQuery, mending_option
from ainode.http.files.worker.charts import SeriesCharts
from ainode.http.files.worker.node_calls import NodeCalls
from ainode.http.files.worker.replies import FileReply, make_reply
from ainode.http.files.worker.upload import check_points, find_files
from ainode.tables import Progress
from ainode.tables.events import detect_events_frame
from ainode.tables.files.reading import Table, read_outline, read_table
from ainode.tables.files.results import anomaly_table, event_table, score_table
from ainode.tables.files.typed import Dialect
from ainode.tables.frames import backtest_frame, detect_anomalies_frame, forecast_frame, quantile_column
from ainode.tables.layout import names
from ainode.tables.panel import Panel
from ainode.tables.planning import table_failures
from ainode.tables.sensor_panel import sensor_panel


class _CommandTables(NamedTuple):
    result: pd.DataFrame | None = None
    """What the command prints."""
    drawn: pd.DataFrame | None = None
    """What the command's plot shows."""
    scores: pd.DataFrame | None = None
    series_scores: pd.DataFrame | None = None


async def run_job(job: FileJob, calls: NodeCalls, pipes: Pipes) -> None:
    query, reply, files = job.query, make_reply(job, pipes), {}
    calls.settings = job.settings
    try:
        with notes.listening(reply.note):
            for model in query.models:
                if model != BASELINE or query.command != "backtest":
                    await calls.capabilities(model)
            reply.progress("reading")
            files = find_files(job)
            table, charts = _read(job, files, reply)
            outcome = _CommandTables()
            if query.command != "read":
                reply.progress("running")
                analyse = {"forecast": _forecast, "backtest": _backtest, "anomalies": _anomalies}[query.command]
                outcome = await analyse(cast(Backend, calls), query, table, reply.count)
            reply.progress("writing")
            drawn = charts.each(outcome.drawn, outcome.series_scores) if charts else None
            reply.finish(outcome.result, outcome.scores, drawn)
    except AinodeError as error:
        message = error.message
        for part, path in files.items():  # Where the node keeps a file means nothing to the caller.
            message = message.replace(str(path), "the file" if part == "file" else "the future's file")
        message = "The" + message[3:] if message.startswith("the ") else message
        raise type(error)(message, mending_option(error, query)) from None


def _read(job: FileJob, files: dict[str, Path], reply: FileReply) -> tuple[Table, SeriesCharts | None]:
    """What is found is told in steps, so that a stream shows the columns even of a file that is then refused."""
    query, settings = job.query, job.settings
    dialect = Dialect(query.flags.get("encoding"), query.flags.get("sheet"))
    reply.read(**read_outline(files["file"], query.layout, dialect)._asdict())

    layout = replace(query.layout, among_ids=query.plan.hierarchy)
    frame, found, future = table = read_table(files["file"], layout, dialect, files.get("future"))
    roles = ("id", "targets", "past_covariates", "future_covariates")
    reply.read(time=found.time, **{role: list(map(str, names(getattr(found, role)))) for role in roles})
    check_points(len(frame) * (len(names(found.targets)) + len(found.covariates)), settings)

    failures = table_failures(query.plan, found)
    is_paced = query.search and not query.plan.holidays
    panel = sensor_panel(frame, found, failures) if is_paced else Panel(frame, found, future, failures)
    if len(panel) > settings.max_series:
        problem = f"The file holds {len(panel):,} series, and the limit is {settings.max_series:,} (ain_max_series)."
        raise LimitExceeded(problem, "id")
    notes.summarise(panel.describe())
    axis = panel.calendar.axis
    reply.read(
        freq=panel.calendar.name,
        season=None if axis.numeric or not hasattr(panel.calendar, "season") else panel.season,
        dated=not axis.numeric,
        timezone=str(axis.zone) if axis.zone else None,
        num_rows=len(frame),
        num_series=len(panel),
        num_steps=int(panel.lengths.max()),
        num_steps_ahead=panel.num_steps_ahead if future is None else len(future) // len(panel.keys),
    )
    return table, SeriesCharts(panel) if query.flags.get("charts") else None


def _shared(query: FileQuery, table: Table, progress: Progress) -> dict[str, Any]:
    asked = {"horizon": query.flags["horizon"], "options": query.options, "timeout_s": query.flags.get("timeout_s")}
    return {"frame": table.frame, "layout": table.layout, "plan": query.plan, "progress": progress, **asked}


async def _forecast(backend: Backend, query: FileQuery, table: Table, progress: Progress) -> _CommandTables:
    shared = _shared(query, table, progress)
    made = await forecast_frame(
        backend, model=query.models[0], quantiles=query.quantiles, future=table.future, **shared
    )
    return _CommandTables(made, made)


async def _backtest(backend: Backend, query: FileQuery, table: Table, progress: Progress) -> _CommandTables:
    flags, shared = query.flags, _shared(query, table, progress)
    shared |= {name: flags.get(name) for name in ("windows", "step", "season")}
    made = await backtest_frame(backend, models=query.models, quantiles=query.quantiles, **shared)
    result = made.forecasts if flags.get("forecasts") else score_table(made, flags.get("by_series", False))
    levels = sorted(
        float(name[1:]) for name in made.forecasts.columns[made.forecasts.columns.get_loc("forecast") :][1:]
    )
    outermost = made.forecasts.drop(columns=list(map(quantile_column, levels[1:-1])))
    return _CommandTables(result, outermost, score_table(made, by_series=False), score_table(made, by_series=True))


async def _anomalies(backend: Backend, query: FileQuery, table: Table, progress: Progress) -> _CommandTables:
    flags, model = query.flags, query.models[0]
    if query.search:
        request = ForecastRequest((), flags["horizon"], model, (), query.options, flags.get("timeout_s"))
        events = await detect_events_frame(
            backend, table.frame, request, query.search, table.layout, query.plan, progress
        )
        return _CommandTables(event_table(events), events)
    chosen: dict[str, Any] = {name: flags.get(name) for name in ("coverage", "warmup", "last")}
    points = await detect_anomalies_frame(backend, model=model, **chosen, **_shared(query, table, progress))
    return _CommandTables(anomaly_table(points, flags.get("all", False)), points)
