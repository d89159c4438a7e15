"""Turns the series of a payload into a block, and works out which of its covariates are known ahead."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from ainode.blocks import Block, Ints, Lines
from ainode.config import Settings
from ainode.errors import InvalidInput, LimitExceeded
from ainode.http import json_input
from ainode.http.categorical import encoded, lines_named
from ainode.http.columns import Covariate, with_covariates
from ainode.http.context import RequestContext
from ainode.http.json_errors import check_size
from ainode.http.nixtla.date_features import rows_known_ahead
from ainode.http.nixtla.payloads import (
    NULL,
    CrossValidationPayload,
    ForecastPayload,
    Payload,
    PredictionPayload,
    RowNumbers,
    SeriesPayload,
)
from ainode.options import Parser, boolean, integer, parsed
from ainode.series import Floats

P = TypeVar("P", bound=Payload, covariant=True)


@dataclass(frozen=True)
class Received(Generic[P]):
    payload: P
    series: Block
    covariates: Sequence[str]
    """Their names, in the order of the rows of `X`."""
    known_ahead: Sequence[str]
    """Those that a model may see over the points that it forecasts."""
    freq: str | None
    """None if the series are numbered by integers."""
    digest: bytes
    """A hash of the body, so that a retry can be recognised. It is empty unless the request tunes a model."""


async def receive(context: RequestContext, kind: type[P]) -> Received[P]:
    return await context.bodies.read(context.request, partial(_parse, kind, context.node.settings))


def _parse(kind: type[P], settings: Settings, body: memoryview) -> Received[P]:
    payload = json_input.decode(body, kind, settings)
    payload.refuse_unsupported()
    # The series' text points into the body. Removing it lets the body be freed while the forecast runs.
    columns, payload.series = payload.series, SeriesPayload(y=NULL, sizes=NULL)
    targets = _targets(columns, settings)
    # Only /v2/forecast takes X_future. Cross-validation's payload is a subclass, hence the second test.
    horizon = payload.h if isinstance(payload, ForecastPayload) and kind is ForecastPayload else 0
    exogenous = _Exogenous(columns, len(targets.values), len(targets) * horizon, settings)
    known = _known_rows(payload, columns, targets, exogenous)
    series = exogenous.beside(targets, known[: len(exogenous.future)], horizon)
    names = [_covariate_name(row) for row in range(len(exogenous.past))]
    # For integer times, the SDK sends the frequency of months, and no dates.
    freq = None if payload.freq == "MS" and columns.start_datetime == NULL else payload.freq
    digest = hashlib.sha256(body).digest() if payload.finetune_steps else b""
    return Received(payload, series, names, [names[row] for row in known], freq, digest)


def _targets(columns: SeriesPayload, settings: Settings) -> Lines:
    y, sizes = (json_input.to_array(getattr(columns, name), f"series.{name}", settings) for name in ("y", "sizes"))
    if len(sizes) > settings.max_series:
        raise LimitExceeded(f"A request may hold {settings.max_series} series (ain_max_series).", "series")
    if y.ndim != 1 or sizes.ndim != 1 or not 0 < len(y) == sizes.sum() or (sizes % 1).any() or (sizes < 1).any():
        raise InvalidInput("series.sizes must be whole numbers that add up to the length of series.y.", "series.sizes")
    return Lines.from_lengths(y, sizes.astype(np.int64))


class _Exogenous:
    """The rows of `X` and `X_future`. A categorical row holds a code for each category."""

    def __init__(self, columns: SeriesPayload, num_past: int, num_future: int, settings: Settings) -> None:
        check_size("series.categorical_exog", columns.categorical_exog)
        try:
            self.categorical = set(msgspec.json.decode(columns.categorical_exog, type=RowNumbers | None) or ())
        except msgspec.ValidationError:
            raise InvalidInput("series.categorical_exog must list rows of X.", "series.categorical_exog") from None
        self.past = self._rows(columns.X, "series.X", num_past, settings)
        self.future = self._rows(columns.X_future, "series.X_future", num_future, settings)
        if len(self.future) > len(self.past):
            raise InvalidInput("Each row of series.X_future needs its history in series.X.", "future_covariates")
        self.check_rows(self.categorical, "series.categorical_exog")
        for row in self.categorical:
            self.past[row], *self.future[row : row + 1] = _codes(self.past[row], *self.future[row : row + 1])

    def _rows(self, raw: msgspec.Raw, field: str, length: int, settings: Settings) -> list[Any]:
        rows = [
            (json_input.to_covariate if row in self.categorical else json_input.to_array)(text, field, settings)
            for row, text in enumerate([] if raw == NULL else json_input.to_rows(raw, field, settings))
        ]
        if any(len(row) != length or getattr(row, "ndim", 1) != 1 for row in rows):
            raise InvalidInput(f"Each row of {field} must be a flat list of {length} values.", field)
        return rows

    def check_rows(self, rows: set[int], field: str) -> None:
        if max(rows, default=-1) >= len(self.past):
            raise InvalidInput(f"{field} names row {max(rows)}, but series.X has {len(self.past)} rows.", field)

    def beside(self, targets: Lines, continued: Sequence[int], horizon: int) -> Block:
        """`continued` has the row of `X` that each row of `X_future` belongs to."""

        def covariates(rows: Sequence[int], lines: Sequence[Floats], lengths: Ints) -> dict[str, Covariate]:
            return {
                _covariate_name(row): Covariate(np.arange(len(lengths)), Lines.from_lengths(line, lengths))
                for row, line in zip(rows, lines, strict=True)
            }

        past = covariates(range(len(self.past)), self.past, targets.lengths)
        future = covariates(continued, self.future, np.full(len(targets), horizon))
        block = with_covariates(Block.univariate(targets, _Numbered()), past, future)
        block.check()
        return encoded(block, lines_named(block, set(map(_covariate_name, self.categorical))))


def _codes(*lines: Floats | list[Any]) -> list[Floats]:
    """A categorical column's history and perhaps its future. Numbers serve as their own codes."""
    if all(isinstance(line, np.ndarray) for line in lines):
        return [np.asarray(line) for line in lines]
    if not all(isinstance(line, list) or np.isnan(line).all() for line in lines):
        raise InvalidInput("A categorical column must have the same type in df and X_df.", "categorical_exog_list")
    labelled = [line if isinstance(line, list) else [None] * len(line) for line in lines]
    labels = dict.fromkeys(label for line in labelled for label in line)
    codes = {label: np.nan if label is None else code for code, label in enumerate(labels)}
    return [np.fromiter(map(codes.__getitem__, line), np.float64, len(line)) for line in labelled]


def _known_rows(payload: Payload, columns: SeriesPayload, targets: Lines, exogenous: _Exogenous) -> list[int]:
    """The rows of `X` that are known ahead. For a forecast, they are in the order of `X_future`."""
    num_dates = _own_parameter(payload, "num_date_features", integer(0))
    categories_known = _own_parameter(payload, "categories_known_ahead", boolean)
    rows, historic = range(len(exogenous.past)), set(getattr(payload, "hist_exog", None) or ())
    exogenous.check_rows(historic, "hist_exog")
    if isinstance(payload, CrossValidationPayload) and not payload.full_history:
        # The SDK does not send whether a category is in hist_exog_list. It tells its user that all are historic.
        historic |= set() if categories_known else exogenous.categorical
    elif isinstance(payload, ForecastPayload):
        num_known = len(rows) - len(historic) if isinstance(payload, CrossValidationPayload) else len(exogenous.future)
        numeric = [row for row in rows if row not in exogenous.categorical]
        leading = [row for row in numeric if row < num_known]
        past = [exogenous.past[row] for row in numeric]
        future = [exogenous.future[row] for row in leading] if exogenous.future else []
        places = rows_known_ahead(targets, past, future, len(leading), columns.start_datetime, payload.freq, num_dates)
        moved = {row: numeric[place] for row, place in zip(leading, places, strict=True)}
        return [moved.get(row, row) for row in range(num_known)]
    return [row for row in rows if row not in historic]


def _own_parameter(payload: Payload, name: str, parse: Parser) -> Any:
    """Takes out of `model_parameters` one that describes the request, and is not an option of the model."""
    given = (payload.model_parameters or {}).pop(name, None) if isinstance(payload, PredictionPayload) else None
    return None if given is None else parsed(name, parse, given)


class _Numbered:
    """The SDK sends no ids, so errors name a series by its number."""

    def __getitem__(self, position: int) -> str:
        return f"number {position + 1}"


def _covariate_name(row: int) -> str:
    return f"X{row:03}"
