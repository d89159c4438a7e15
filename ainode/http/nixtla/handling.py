"""Carries out a request's work, with any tuning that it asks for, and sends the reply or the error."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from fastapi import Response

from ainode.analysis.preflight import check_request
from ainode.blocks import Block
from ainode.errors import AinodeError, ForecastFailed, InvalidInput, ModelExists, Overloaded, UnknownModel
from ainode.forecasts import ForecastRequest
from ainode.http.context import RequestContext
from ainode.http.exchange import bulk_reply, while_connected
from ainode.http.nixtla.payloads import Payload
from ainode.http.nixtla.reading import Received
from ainode.http.nixtla.retries import Retries
from ainode.tuning import TuningRequest, TuningResult

Answer = dict[str, Any]

MODEL_HEADER = "Ainode-Model"
TEMPORARY = "temporary-"
"""The prefix of the id of a model that is tuned for one request."""
RANKS = (8, 16, 32, 48, 64)
"""The adapter's rank for each `finetune_depth`."""
RETRIED_STATUSES = (408, 409, 429, 502, 503, 504)
"""The SDK sends a request up to six times if it gets one of these."""
SDK_NAMES = {
    "cross_learning": "multivariate",
    "explain": "feature_contributions",
    "rank": "finetune_depth",
    "save_as": "output_model_id",
    "steps": "finetune_steps",
}


class Handling:
    def __init__(self, context: RequestContext, received: Received[Payload]) -> None:
        self.node, self.tunes = context.node, received.payload.finetune_steps > 0
        self._context, self._received, self._has_begun_tuning = context, received, False
        if self.tunes:
            context.require_manager()

    async def reply(self, model: str, work: Callable[[], Coroutine[Any, Any, Answer]]) -> Response:
        """A header names the `model` that answers."""
        context = self._context
        if self.tunes:
            retries: Retries = context.request.app.state.retries
            key = context.caller.tenant, context.request.scope["path"], self._received.digest
            running = retries.share(key, lambda: self._for_the_sdk(work))
        else:
            running = self._for_the_sdk(work)
        answer = await while_connected(context.request.receive, running)
        arrays = [*answer.values(), *(answer.get("intervals") or {}).values()]
        context.count_answer(num_points := sum(each.size for each in arrays if isinstance(each, np.ndarray)))
        response = bulk_reply(answer, num_points)
        response.headers[MODEL_HEADER] = model
        return response

    async def tune(self, model: str, series: Block, horizon: int, save_as: str) -> TuningResult:
        payload, freq = self._received.payload, self._received.freq or ""
        labels = {"freq": freq[:80], "depth": str(payload.finetune_depth), "created_by": self._context.caller.tenant}
        request = TuningRequest(
            series,
            horizon,
            save_as,
            model,
            payload.finetune_steps,
            # A model that is tuned further keeps its rank, so the SDK's default must not ask for another.
            rank=RANKS[payload.finetune_depth - 1] if payload.finetune_depth > 1 else None,
            known_ahead=self._received.known_ahead,
            labels=tuple(labels.items()),
        )
        return await self.node.tune(request, self._note_job)

    @asynccontextmanager
    async def tuned(self, request: ForecastRequest, history: Block) -> AsyncIterator[ForecastRequest]:
        """The request for a model that is tuned on `history`, and dropped afterwards."""
        await check_request(self.node, request, history)
        model = TEMPORARY + uuid.uuid4().hex
        try:
            await self.tune(request.model, history, request.horizon, model)
            options = {**self.node.settings.model_options.get(request.model, {}), **request.options}
            yield replace(request, model=model, options=options)
        finally:
            with suppress(UnknownModel):
                await asyncio.shield(self.node.drop_model(model))

    def _note_job(self, _: object) -> None:
        self._has_begun_tuning = True

    async def _for_the_sdk(self, work: Callable[[], Coroutine[Any, Any, Answer]]) -> Answer:
        """Errors name the SDK's arguments, and have a status that it retries only if that is safe and may help."""
        try:
            return await work()
        except AinodeError as error:
            kind, name = type(error), SDK_NAMES.get(error.field or "")
            may_retry = not self.tunes or (kind is Overloaded and not self._has_begun_tuning)
            if kind is ModelExists:
                kind = InvalidInput
            elif error.http_status in RETRIED_STATUSES and not may_retry:
                kind = ForecastFailed
            elif name is None:
                raise
            changed = kind(f"{name}: {error.message}" if name else error.message, name or error.field)
            changed.counted = error.counted
            raise changed from None
