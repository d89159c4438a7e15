"""The bodies of the /v1 routes. These types both decode requests and make the OpenAPI document."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, TypedDict

from msgspec import Meta, Struct

from ainode.analysis.anomalies import DEFAULT_HORIZON, Anomalies
from ainode.analysis.backtest import DEFAULT_WINDOWS
from ainode.analysis.events import Event
from ainode.analysis.planned import PlannedForecast
from ainode.forecasts import DEFAULT_MODEL
from ainode.http.json_input import CovariatePoints, PointsOrRows
from ainode.http.planned import with_plan
from ainode.series import Floats

Count = Annotated[int, Meta(ge=1, le=2**62)]
Level = Annotated[float, Meta(gt=0, lt=1)]
Scalar = bool | int | float | str | None
Options = dict[str, Scalar | list[Scalar]]


class Body(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class SeriesBody(Body, kw_only=True):
    """One history, oldest point first: one target, or a list of several. null means missing."""

    id: str | int | None = None
    values: PointsOrRows
    past_covariates: dict[str, CovariatePoints] | None = None
    future_covariates: dict[str, CovariatePoints] | None = None
    cache_salt: str = ""

    def __post_init__(self) -> None:
        """Empty on purpose. msgspec calls it for each series, and any Python call lets other threads take a turn."""


class ManySeriesBody(Body, kw_only=True):
    series: list[SeriesBody]
    model: str = DEFAULT_MODEL
    options: Annotated[Options, Meta(description="Such as seed, context_length and lower_bound.")] = {}
    timeout_s: Annotated[float, Meta(gt=0)] | None = None


@with_plan("forecast")
class ForecastBody(ManySeriesBody, kw_only=True):
    horizon: Count
    quantiles: list[Level] = []
    stream: bool = False


@with_plan("backtest")
class BacktestBody(ManySeriesBody, kw_only=True):
    horizon: Count
    quantiles: Annotated[list[Level], Meta(description="By default 0.1, 0.2, ... 0.9.")] = []
    models: Annotated[list[str], Meta(description="Several to compare, in place of `model`.")] = []
    windows: Count = DEFAULT_WINDOWS
    step: Annotated[Count | None, Meta(description="Points between cut-offs; by default the horizon.")] = None
    season: Annotated[Count, Meta(description="Points in a cycle, for MASE and seasonal naive.")] = 1
    known_ahead: Annotated[list[str], Meta(description="Past covariates that the model may see over a window.")] = []


@with_plan("anomalies")
class AnomaliesBody(ManySeriesBody, kw_only=True):
    model: Annotated[str, Meta(description=f"By default {DEFAULT_MODEL}, or for events, alarms.")] = ""
    events: Annotated[bool, Meta(description="A few alarms, in place of every point's interval.")] = False
    sensitivity: Annotated[float | None, Meta(description="For events: higher finds more. By default 1.")] = None
    season: Annotated[Count | None, Meta(description="For events: points in a cycle. By default it is found.")] = None
    last: Annotated[Count | None, Meta(description="Judge only this many of the newest points.")] = None
    horizon: Annotated[Count, Meta(description="Points forecast at a time.")] = DEFAULT_HORIZON
    coverage: Annotated[Level | None, Meta(description="The share of normal points inside the interval.")] = None
    warmup: Annotated[Count | None, Meta(description="Points at the start that are only history.")] = None
    known_ahead: Annotated[list[str], Meta(description="Past covariates that the model may see ahead.")] = []


class CheckBody(Body, kw_only=True):
    model: str = DEFAULT_MODEL
    horizon: Count
    quantiles: list[Level] = []
    options: Options = {}
    timeout_s: float | None = None


class DevicesBody(Body):
    devices: list[str | int] = []


class RegistrationBody(Body):
    id: str
    source: Annotated[str, Meta(description="A folder on the node's host, or hf://owner/name.")]
    replace: Annotated[bool, Meta(description="Take the place of a registered model with this id.")] = False
    base: Annotated[str | None, Meta(description="A LoRA adapter's base model, in place of the one it names.")] = None


class ScoreReply(TypedDict):
    """A measure is null where it cannot be computed."""

    mase: float | None
    quantile_loss: float | None
    coverage: float | None
    points: int
    wape: float | None
    bias: float | None
    median_mase: float | None


class ScoredWindows(ScoreReply):
    """One model on one series. `cutoffs` counts the points before each window, and the arrays have a row for each."""

    model: str
    id: str | None
    cutoffs: list[int]
    actual: Floats
    forecast: Floats
    quantiles: dict[float, Floats]


class Remarks(TypedDict, total=False):
    """`notes` says what was left out or filled in. With `on_error`, `errors` says why series failed, by position."""

    notes: list[str]
    errors: dict[int, str]


class ForecastReply(Remarks):
    """A forecast has the fields after `quantiles` only if the request gives them a meaning."""

    forecasts: list[PlannedForecast]


class BacktestReply(Remarks):
    scores: dict[str, ScoreReply]
    backtests: list[ScoredWindows]


@dataclass(frozen=True)
class SeriesEvent(Event):
    series: int
    """The position of its series in the request."""


class AnomaliesReply(Remarks, total=False):
    """It has `events` if they were asked for, and otherwise `anomalies`."""

    anomalies: list[Anomalies]
    events: list[SeriesEvent]


class DevicesReply(TypedDict):
    """The kind of each device, by id."""

    devices: dict[str, str]


class HealthReply(TypedDict):
    alive: bool
    ready: bool
    reason: str
