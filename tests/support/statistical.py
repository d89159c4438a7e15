"""Direct calls of the statistical models, and series to try them on."""

from functools import cache

import numpy as np

from ainode.models import Checkpoint, architectures

FORECASTERS = ("arima", "holtwinters", "exponential_smoothing", "naive_forecaster", "stl_forecaster")
DETECTORS = ("gaussian_hmm", "gmm_hmm", "stray")

_noise = np.random.default_rng(0).normal(size=120)
RAMP = np.arange(200.0)
SEASONAL = 20 + 0.1 * np.arange(120) + 3 * np.sin(np.arange(120) * np.pi / 3) + 0.4 * _noise
REGIMES = np.repeat([5.0, 0.0, 5.0, 10.0], 30) + 0.3 * _noise


@cache
def model(model_id):
    return architectures()[model_id].load(Checkpoint(model_id, {}, None, model_id), None)


def forecast(model_id, values, horizon=8, **options):
    return model(model_id).generate(values, horizon, **options).forecast
