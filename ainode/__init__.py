"""Fast time-series forecasting. Importing this package does not import torch."""

from ainode.errors import AinodeError
from ainode.forecasts import Chunk, Forecast, ForecastRequest
from ainode.series import Series

__version__ = "0.1.0"
__all__ = ["AinodeError", "Chunk", "Forecast", "ForecastRequest", "Series"]
