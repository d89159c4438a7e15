"""A backend whose forecasts can be worked out by hand, and which shows what it was asked."""

import numpy as np

from ainode.backend import Capabilities
from ainode.forecasts import Forecast

ABLE = {
    "point_only": Capabilities(1, 512),
    "detector": Capabilities(1, 512, detector=True),
    "narrow": Capabilities(1, 512, (0.1, 0.9)),
}


class Recorder:
    """Repeats the last value. Quantile `q` lies `10 * (q - 0.5)` above it."""

    def __init__(self):
        self.requests = []

    @property
    def series(self):
        return [series for request in self.requests for series in request.series]

    async def capabilities(self, model):
        return ABLE.get(model, Capabilities(1, 512, (0.01, 0.99), covariates=True))

    async def forecast(self, request):
        self.requests.append(request)
        return [self._answer(series, request) for series in request.series]

    def _answer(self, series, request):
        last = np.reshape([line[~np.isnan(line)][-1] for line in series.targets], (*series.values.shape[:-1], 1))
        line = last.repeat(request.horizon, axis=-1)
        return Forecast(series.id, line, {level: line + 10 * (level - 0.5) for level in request.quantiles})
