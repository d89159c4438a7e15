"""What every front end asks of a node, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ainode.series import Floats, Series

DEFAULT_MODEL = "chronos2"


@dataclass(frozen=True, slots=True)
class ForecastRequest:
    """Forecast `horizon` points of every series. The node checks all of this before any of it runs."""

    series: Sequence[Series]
    horizon: int
    model: str = DEFAULT_MODEL
    quantiles: Sequence[float] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    """Typed values, or their text as SQL and command lines give it."""
    timeout_s: float | None = None
    """The deadline. Without one, the node allows `ain_request_timeout_s` and a second more for each series."""
    client: str = ""
    """Who is asking, such as an address. Clients get equal shares of a busy node."""
    tenant: str = ""
    """Set by a front end that authenticates: tenants never share cached work."""


@dataclass(frozen=True, slots=True, eq=False)
class Forecast:
    """Arrays are [horizon] for a series given as [length], and [targets, horizon] for one given with targets."""

    id: str | None
    forecast: Floats
    quantiles: dict[float, Floats]


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """The points from `start` on of the request's series number `index`. A series' chunks come in order."""

    index: int
    id: str | None
    start: int
    forecast: Floats
    quantiles: dict[float, Floats]
    last: bool


def join_chunks(chunks: Sequence[Chunk]) -> Forecast:
    """The forecast that one series' chunks add up to."""
    first = chunks[0]
    if len(chunks) == 1:
        return Forecast(first.id, first.forecast, first.quantiles)
    return Forecast(
        first.id,
        np.concatenate([chunk.forecast for chunk in chunks], axis=-1),
        {level: np.concatenate([chunk.quantiles[level] for chunk in chunks], axis=-1) for level in first.quantiles},
    )
