"""Tuning for Python and the command line: from a frame or series to a job, on an embedded node or a remote one."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ainode import notes
from ainode.analysis.plan import ForecastPlan
from ainode.analysis.running import Progress, check_result_size
from ainode.blocks import Block
from ainode.errors import InvalidInput
from ainode.tables import Layout
from ainode.tables.planning import Prepared, prepare
from ainode.tuning import TuningBackend, TuningRequest, TuningResult, TuningStatus


def with_frame(request: TuningRequest, frame: Any, layout: Layout, holidays: str | None) -> TuningRequest:
    """The request with the frame's series in it. This takes a while, so call it in a thread."""
    from ainode.tables.panel import Panel
    from ainode.tables.timeline import Timeline

    if request.known_ahead:
        raise InvalidInput("known_ahead is for series. Name a frame's columns in future_covariates.", "known_ahead")
    panel = Panel(frame, layout)
    notes.summarise(panel.describe())
    # With their gaps filled in, the series can have far more points than the frame has rows.
    check_result_size(int(panel.line_lengths.sum()))
    given = Prepared(panel.block(), panel.failures, Timeline(panel), panel.known_ahead)
    given = prepare(ForecastPlan(holidays=holidays), given)
    return replace(request, series=given.series, known_ahead=tuple(map(str, given.known_ahead)))


async def run_job(backend: TuningBackend, request: TuningRequest, progress: Progress | None = None) -> TuningResult:
    """Pass the job's notes and losses on to the user as they come. `progress` follows its steps."""
    seen: TuningStatus | None = None

    def watch(status: TuningStatus) -> None:
        nonlocal seen
        if seen is None:
            for text in status.notes:
                notes.note(text)
        for each in status.evaluations[len(seen.evaluations) if seen else 0 :]:
            notes.summarise(f"Step {each.step:,} of {status.steps:,}: the held-out loss is {each.loss:.4g}.")
        if progress and (seen is None or status.step != seen.step):
            progress(status.step, status.steps)
        seen = status

    return await backend.tune(request, watch)


async def tune_data(
    backend: TuningBackend,
    request: TuningRequest,
    frame: Any,
    layout: Layout,
    holidays: str | None,
    progress: Progress | None,
) -> TuningResult:
    """`run_job` on the frame if there is one, and else on the request's own series."""
    if frame is not None:
        request = await asyncio.to_thread(with_frame, request, frame, layout, holidays)
    elif holidays:
        raise InvalidInput("holidays is for data frames. A Series takes them as a covariate.", "holidays")
    return await run_job(backend, request, progress)


def job_fields(request: TuningRequest) -> dict[str, Any]:
    """The JSON body that starts the job on a remote node."""
    body = {each.name: getattr(request, each.name) for each in fields(request) if each.name != "labels"}
    return body | {"series": list(_series_fields(Block.of(request.series)))}


def _series_fields(block: Block) -> Iterator[dict[str, Any]]:
    """Categories travel as labels. Their numbers come from all of the target's values, the held-out ones too."""
    for index, series in enumerate(block):
        past: dict[str, Any] = dict(series.past_covariates)
        if block.categories is not None and block.names is not None:
            for line in range(*block.line_offsets[index : index + 2]):
                if (codes := block.categories[line]) is not None:
                    past[block.names[line]] = [None if np.isnan(code) else f"{code:09.0f}" for code in codes]
        # A future only marks its covariate as known ahead, so its values stay here.
        future = {name: [None] for name in series.future_covariates}
        yield {"id": series.id, "values": series.values, "past_covariates": past, "future_covariates": future}
