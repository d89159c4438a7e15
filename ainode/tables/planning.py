"""Carries out a `ForecastPlan`, for a table's series and for plain ones. Only a plan with dates imports pandas."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ainode.analysis.explain import explain, plan_shares
from ainode.analysis.failures import Failures, collect_each
from ainode.analysis.plan import HOLIDAY_COVARIATE, ForecastPlan
from ainode.analysis.planned import PlannedBlock, PlannedForecast
from ainode.analysis.preflight import check_request
from ainode.analysis.running import Progress, check_result_size, checked, deadline, forecaster, reserve, with_season
from ainode.backend import Backend
from ainode.blocks import Block
from ainode.errors import InvalidInput
from ainode.forecasts import ForecastRequest
from ainode.series import Floats, Series
from ainode.tables.layout import Layout

if TYPE_CHECKING:
    from ainode.tables.timeline import Timeline

T = TypeVar("T")


@dataclass(frozen=True)
class Prepared:
    """Series with the covariates that a plan adds, and what an analysis needs to know beside them."""

    series: Block
    failures: Failures
    timeline: Timeline | None = None
    known_ahead: Collection[str] = ()


def table_failures(plan: ForecastPlan, layout: Layout) -> Failures:
    return Failures(plan.on_error, hint=f"To go on without such series, use {layout.spell(on_error='skip')}.")


def prepare(plan: ForecastPlan, given: Prepared, horizon: int = 0) -> Prepared:
    """Add the holidays. Their future covers the `horizon`, which is 0 for an analysis of the past."""
    if not plan.holidays:
        return given
    if given.timeline is None:
        raise InvalidInput("Holidays need dates. Give freq, and end, the time of the last value.", "holidays")
    from ainode.tables.public_holidays import with_holidays

    series = with_holidays(given.series, given.timeline, plan.holidays, horizon)
    return replace(given, series=series, known_ahead=(*given.known_ahead, HOLIDAY_COVARIATE))


def prepare_series(
    plan: ForecastPlan, series: Sequence[Series], known_ahead: Collection[str] = (), horizon: int = 0
) -> Prepared:
    """`prepare` for plain series."""
    timeline = None
    if plan.freq or plan.end:
        from ainode.tables.timeline import Timeline

        timeline = Timeline.of_plan(plan, len(series))
    failures = Failures(plan.on_error, timeline.season if timeline else 1)
    return prepare(plan, Prepared(failures.screened(series), failures, timeline, known_ahead), horizon)


async def forecast_series(
    backend: Backend, request: ForecastRequest, plan: ForecastPlan, progress: Progress | None = None
) -> list[PlannedForecast]:
    """A result for each series in order, even for one that is skipped; then those of a hierarchy's totals."""
    request = checked(request)
    if not request.series:
        raise InvalidInput("There is no series to forecast.", "series")
    check_result_size(len(request.series) * request.horizon)
    given = await asyncio.to_thread(prepare_series, plan, request.series, (), request.horizon)
    if given.timeline:
        able = await forecaster(backend, request.model)
        request = replace(request, options=with_season(request.options, able, given.timeline.season))
    if plan.hierarchy:
        from ainode.tables.totals import Totals, keys_of_ids

        keys = await asyncio.to_thread(keys_of_ids, given.series, plan.hierarchy)
        planned = await Totals(plan, given, keys).run(backend, request, progress)
    else:
        planned = await run_plan(backend, request, plan, given, progress)
    reasons, replaced = given.failures.report(given.series), given.failures.fell_back(len(planned.counts))
    return await asyncio.to_thread(planned.forecasts, reasons, replaced.tolist())


async def analyse_series(
    analyse: Callable[..., Awaitable[T]],
    backend: Backend,
    request: ForecastRequest,
    plan: ForecastPlan,
    known_ahead: Collection[str] = (),
    **more: Any,
) -> tuple[T, dict[int, str]]:
    """`backtest_series` or `detect_anomalies_series` under a plan; and why series failed, by position."""
    given = await asyncio.to_thread(prepare_series, plan, request.series, known_ahead)
    asked = replace(request, series=given.series)
    result = await analyse(backend, asked, known_ahead=given.known_ahead, failures=given.failures, **more)
    return result, given.failures.report(given.series)


async def run_plan(
    backend: Backend, request: ForecastRequest, plan: ForecastPlan, given: Prepared, progress: Progress | None
) -> PlannedBlock:
    """Forecast each step, explain that, and then sum over periods. The request must be `checked`."""
    series, failures, sums = given.series, given.failures, None
    request = replace(request, series=series)
    failures.require_some(series)
    if failures.keep_going or plan.sum_over:
        await check_request(backend, request, series)
    shares = plan_shares(series) if plan.explain else {}
    if plan.sum_over:
        from ainode.tables.sums import Sums

        able = await forecaster(backend, request.model, request.options)
        sums = await asyncio.to_thread(Sums, plan.sum_over, request, able, given.timeline)
        if plan.explain and not sums.is_additive:
            raise InvalidInput("Only the mean of a total can be explained, not its median or quantile.", "explain")
        request = sums.request

    runs = itertools.count()

    def next_progress() -> Progress | None:
        run = next(runs)
        return progress and (lambda done, total: progress(run * total + done, (len(shares) or 1) * total))

    async def forecast_with(fewer: Block) -> Floats:
        asked = replace(request, series=fewer, quantiles=())
        return (await collect_each(backend, asked, failures, next_progress())).values[:, 0]

    num_columns = 1 + len(request.quantiles) + (2 + len(next(iter(shares.values()))) if shares else 0)
    num_points = series.num_target_lines * request.horizon * num_columns
    with reserve(backend, request, num_points):
        check_result_size(num_points)
        async with deadline(request.timeout_s):
            made = await collect_each(backend, request, failures, next_progress())
            failures.require_some(series)
            planned = PlannedBlock(made, np.full(len(series), request.horizon))
            if shares:
                baseline, effects = await explain(series, shares, made.values[:, 0], forecast_with, failures)
                planned = replace(planned, baseline=baseline, effects=effects)
            return await asyncio.to_thread(sums.total, planned, failures) if sums else planned
