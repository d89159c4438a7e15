"""Split the series into trend, season and remainder with statsmodels' STL, and continue each part naively."""

from __future__ import annotations

import numpy as np
from statsmodels.tsa.seasonal import STL

from ainode.errors import InvalidInput
from ainode.models.scaling import Scale
from ainode.models.statistical.model import Options, Prediction, require_points
from ainode.models.statistical.naive import extend
from ainode.series import Floats

_PASSED_ON = (
    *("seasonal", "trend", "low_pass", "robust"),
    *(f"{part}_{knob}" for part in ("seasonal", "trend", "low_pass") for knob in ("deg", "jump")),
)


def forecast(values: Floats, horizon: int, options: Options) -> Prediction:
    period = options["sp"]
    require_points(values, 2 * period, f"stl_forecaster with sp={period}")
    for name in ("trend", "low_pass"):
        if options[name] is not None and options[name] <= period:
            raise InvalidInput(f"{name} must be greater than sp, which is {period}.", name)
    scale = Scale.of(values)
    model = STL(scale.apply(values), period=period, **{name: options[name] for name in _PASSED_ON})
    parts = model.fit(inner_iter=options["inner_iter"], outer_iter=options["outer_iter"])
    mean = (
        extend(parts.trend, horizon, options["forecaster_trend"] or "drift", 1).mean
        + extend(parts.seasonal, horizon, options["forecaster_seasonal"] or "last", period).mean
        + extend(parts.resid, horizon, options["forecaster_resid"] or "mean", period).mean
    )
    return Prediction(scale.undo(mean), np.full(horizon, np.nan))
