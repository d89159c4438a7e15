"""A time column as integers, and back."""

from __future__ import annotations

import datetime as dt
import zoneinfo
from typing import Any

import numpy as np
import pandas as pd

from ainode.blocks import Ints
from ainode.errors import InvalidInput, quoted
from ainode.tables.layout import Layout
from ainode.tables.times.frequency import SECOND


class Axis:
    """Turns a time column into integers, microseconds for timestamps, and back into the column's own type."""

    def __init__(self, times: pd.Index, layout: Layout) -> None:
        self.dtype: Any = times.dtype
        self.numeric = pd.api.types.is_numeric_dtype(times)
        self.scale = SECOND if pd.api.types.is_float_dtype(times) else 1
        self.zone: dt.tzinfo | None = getattr(times, "tz", None)
        if layout.timezone and not self.numeric:
            try:
                self.zone = zoneinfo.ZoneInfo(layout.timezone)
            except (KeyError, ValueError, OSError):
                problem = f"timezone must be a name such as Europe/Berlin, not {quoted(layout.timezone)}."
                raise InvalidInput(problem, "timezone") from None

    def encode(self, times: pd.Index, codes: Ints) -> Ints:
        if self.numeric != pd.api.types.is_numeric_dtype(times):
            raise InvalidInput("The times of the history and of the future must both be dates, or numbers.", "future")
        if self.numeric:
            if self.scale == 1 and times.dtype == np.int64:
                return times.to_numpy()
            numbers = times.to_numpy()
            if (beyond := np.abs(numbers) >= (limit := 2**63 // self.scale)).any():
                problem = f"The time {numbers[beyond][0]:g} is too large. Times like these must be below {limit:.1e}."
                raise InvalidInput(problem, "time")
            return np.asarray(np.round(numbers * self.scale), dtype=np.int64)
        stamps = pd.DatetimeIndex(times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times)
        if stamps.tz is None and self.zone is not None:
            # When the clocks go back an hour comes twice, and only the order of the rows tells which is which.
            twice = pd.DataFrame({"series": codes, "time": stamps})
            earlier = ~twice.duplicated(keep="first" if stamps[0] <= stamps[-1] else "last").to_numpy()
            stamps = stamps.tz_localize(self.zone, ambiguous=earlier, nonexistent="shift_forward")
        elif stamps.tz is not None and self.zone is None:
            raise InvalidInput("The future's times have a zone, and the history's have none.", "future")
        return stamps.to_numpy("M8[us]").view(np.int64)

    def decode(self, instants: Ints) -> pd.Index:
        if self.numeric:
            return pd.Index(instants if self.scale == 1 else instants / self.scale)
        stamps = self._stamps(instants)
        if isinstance(self.dtype, pd.PeriodDtype):
            return stamps.tz_localize(None).to_period(self.dtype.freq)  # type: ignore[arg-type]
        if "[ns" in str(self.dtype) and np.abs(instants).max() < 2**63 // 1000:
            return stamps.as_unit("ns")
        return stamps

    def wall(self, instants: Ints) -> Ints:
        """What the local clock shows."""
        return instants if self.zone is None else self._stamps(instants).tz_localize(None).to_numpy().view(np.int64)

    def from_wall(self, wall: Ints) -> Ints:
        if self.zone is None:
            return wall
        stamps = pd.DatetimeIndex(wall.view("M8[us]"))
        stamps = stamps.tz_localize(self.zone, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward")
        return stamps.to_numpy("M8[us]").view(np.int64)

    def show(self, instant: int) -> str:
        return str(self.decode(np.array([instant]))[0]).removesuffix(" 00:00:00")

    def _stamps(self, instants: Ints) -> pd.DatetimeIndex:
        stamps = pd.DatetimeIndex(instants.view("M8[us]"))
        return stamps if self.zone is None else stamps.tz_localize("UTC").tz_convert(self.zone)
