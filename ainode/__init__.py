"""Fast time-series forecasting. Importing this package imports neither torch nor pandas."""

from typing import TYPE_CHECKING, Any

from ainode.errors import AinodeError
from ainode.forecasts import Chunk, Forecast, ForecastRequest
from ainode.series import Series

if TYPE_CHECKING:
    from ainode.api.forecaster import AsyncForecaster, Forecaster

__version__ = "0.1.0"
__all__ = ["AinodeError", "AsyncForecaster", "Chunk", "Forecast", "ForecastRequest", "Forecaster", "Series"]


def __getattr__(name: str) -> Any:
    # Pools import this package too, on hosts that may have nothing but torch, numpy and safetensors.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ainode.api import forecaster

    return getattr(forecaster, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
