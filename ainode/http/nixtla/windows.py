"""Forecasts of points in the series' past, for cross-validation, `add_history` and anomalies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ainode.analysis.anomalies import DEFAULT_CONTEXT, cutoffs_after_warmup
from ainode.analysis.covariates import covariate_names
from ainode.analysis.cutoffs import Cutoffs
from ainode.analysis.explain import explain, plan_shares
from ainode.analysis.failures import Failures
from ainode.analysis.rolling import WindowsBlock, forecast_windows
from ainode.analysis.running import reserve
from ainode.blocks import Block, Ints, offsets_of
from ainode.errors import LimitExceeded
from ainode.forecasts import ForecastRequest
from ainode.http.nixtla.handling import Answer, Handling
from ainode.http.nixtla.inquiry import Inquiry, contributions
from ainode.http.nixtla.payloads import PredictionPayload
from ainode.http.nixtla.reading import Received
from ainode.options import learns_across
from ainode.series import Floats

MAX_REFITS = 20


def with_short_context(inquiry: Inquiry) -> Inquiry:
    """Default to the short context of /v1/anomalies. With a window every few points, a long context costs too much."""
    options = {"context_length": max(DEFAULT_CONTEXT, inquiry.able.min_context), **inquiry.request.options}
    return replace(inquiry, request=replace(inquiry.request, options=options))


def whole_history(inquiry: Inquiry) -> Cutoffs:
    """Windows that cover each series after its warm-up, as in /v1/anomalies."""
    request = inquiry.request
    cutoffs = cutoffs_after_warmup(
        Block.of(request.series), request.horizon, None, inquiry.able.min_context, Failures()
    )
    if not learns_across(request.options):
        return cutoffs
    # Only windows that are equally far from their series' ends inform each other, so line them up there.
    spare = (cutoffs.series.lengths - cutoffs.firsts) % cutoffs.step * (cutoffs.counts > 1)
    return replace(cutoffs, firsts=cutoffs.firsts + spare, counts=cutoffs.counts - (spare > 0))


@dataclass(frozen=True)
class PastForecasts:
    handling: Handling
    received: Received[PredictionPayload]
    inquiry: Inquiry
    cutoffs: Cutoffs

    async def answer(
        self, refit: bool = False, explained: bool = False, finish: Callable[[Answer], Answer] | None = None
    ) -> Answer:
        """Each window's points in turn, as far as they lie within its series. `idxs` has their places in `y`."""
        node, request, cutoffs = self.handling.node, self.inquiry.request, self.cutoffs
        shares = plan_shares(cutoffs.series) if explained else {}
        num_columns = 2 + len({*request.quantiles, *self.inquiry.tails.wanted}) + 3 * (finish is not None)
        num_columns += 2 * len(self.received.covariates) + 2 if explained else 0
        num_futures = len(self.received.known_ahead) * len(cutoffs.series) * request.horizon
        with reserve(node, request, num_columns * cutoffs.num_points + num_futures):
            made = await (self._tuned(refit) if self.handling.tunes else self._forecast(request, cutoffs))
            explanation = None
            if explained:
                explanation = await explain(cutoffs.series, shares, made.forecast, self._forecast_with, Failures())
            answer = await asyncio.to_thread(self._by_point, made, explanation)
            return await asyncio.to_thread(finish, answer) if finish else answer

    async def _forecast(self, request: ForecastRequest, cutoffs: Cutoffs) -> WindowsBlock:
        return await forecast_windows(self.handling.node, request, cutoffs, self.received.known_ahead, None)

    async def _forecast_with(self, fewer: Block) -> Floats:
        request, cutoffs = replace(self.inquiry.request, quantiles=()), replace(self.cutoffs, series=fewer)
        known_ahead = set(covariate_names(fewer)).intersection(self.received.known_ahead)
        return (await forecast_windows(self.handling.node, request, cutoffs, known_ahead, None)).forecast

    async def _tuned(self, refit: bool) -> WindowsBlock:
        """A model never learns from the windows that it forecasts, or from later ones."""
        cutoffs, request = self.cutoffs, self.inquiry.request
        if not refit:
            return await self._tune_and_forecast(cutoffs)
        if (num_windows := int(cutoffs.counts.max())) > MAX_REFITS:
            problem = f"refit=True would tune {num_windows} models, and the limit is {MAX_REFITS}."
            raise LimitExceeded(f"{problem} Give refit=False, or fewer windows.", "refit")
        lines = np.empty((1 + len(request.quantiles), len(cutoffs.points), cutoffs.horizon))
        # The oldest window comes first, so that a history which is too short fails before any tuning.
        for back in range(num_windows, 0, -1):
            has_one = cutoffs.counts >= back
            firsts = cutoffs.firsts + cutoffs.step * np.maximum(cutoffs.counts - back, 0)
            made = await self._tune_and_forecast(replace(cutoffs, firsts=firsts, counts=has_one.astype(np.int64)))
            lines[:, cutoffs.row_offsets[1:][has_one] - back] = [made.forecast, *made.quantiles.values()]
        return WindowsBlock(cutoffs, lines[0], dict(zip(request.quantiles, lines[1:], strict=True)))

    async def _tune_and_forecast(self, cutoffs: Cutoffs) -> WindowsBlock:
        history = await asyncio.to_thread(_before, cutoffs.series, cutoffs.firsts)
        async with self.handling.tuned(self.inquiry.request, history) as request:
            return await self._forecast(request, cutoffs)

    def _by_point(self, made: WindowsBlock, explanation: tuple[Floats, dict[str, Floats]] | None) -> Answer:
        cutoffs, lengths = self.cutoffs, self.cutoffs.series.lengths
        owners, steps = cutoffs.window_series, cutoffs.points[:, None] + np.arange(cutoffs.horizon)
        inside = steps < lengths[owners, None]
        answer = self.inquiry.answer(made.forecast[inside], {at: line[inside] for at, line in made.quantiles.items()})
        answer["idxs"] = (offsets_of(lengths)[owners, None] + steps)[inside]
        answer["sizes"] = np.diff(offsets_of(inside.sum(axis=1))[cutoffs.row_offsets])
        if explanation:
            baseline, effects = explanation
            answer |= contributions(self.received, baseline[inside], {at: line[inside] for at, line in effects.items()})
        return answer


def _before(series: Block, points: Ints) -> Block:
    """A copy of each series' first `points`. Categories are encoded afresh, so that no later value leaks in."""
    history = Cutoffs(series, 1, points, np.ones_like(points), 1).windows(int(points.max()), ()).packed()
    if series.categories is not None:
        ends = zip(series.categories, history.history.lengths, strict=True)
        codes = np.fromiter((None if line is None else line[:end] for line, end in ends), object, len(series.history))
        history = replace(history, categories=codes)
    return history.take(np.flatnonzero(~history.without_values()))
