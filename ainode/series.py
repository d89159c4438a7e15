"""The one typed input. Whatever a caller holds becomes a `Series` here, and is validated once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.errors import InvalidInput, quoted

Floats = NDArray[np.float64]


class Series:
    """The history of one thing to forecast, oldest point first. NaN and None mean missing.

    `values` is one target, [length], or several, [targets, length]: a list, an array, a tensor or a pandas
    Series. The columns of a DataFrame are targets. Each past covariate is as long as the targets. Each future
    covariate covers the horizon, and has its history under the same name in `past_covariates`.
    """

    __slots__ = ("cache_salt", "future_covariates", "id", "past_covariates", "values")

    def __init__(
        self,
        values: Any,
        id: str | None = None,
        past_covariates: Mapping[str, Any] | None = None,
        future_covariates: Mapping[str, Any] | None = None,
        cache_salt: str = "",
    ) -> None:
        self.id = None if id is None else str(id)
        self.cache_salt = str(cache_salt)
        self.values = self._numbers(values, "values", max_dimensions=2)
        if self.values.size == 0:
            raise self.error("the series is empty", "values")
        if np.isnan(self.values).all(axis=-1).any():
            raise self.error("all values are missing", "values")
        self.past_covariates = self._covariates(past_covariates, "past_covariates")
        self.future_covariates = self._covariates(future_covariates, "future_covariates")
        for name, past in self.past_covariates.items():
            if len(past) != self.length:
                problem = f"past covariate {quoted(name)} has {len(past)} points, but the target has {self.length}"
                raise self.error(problem, "past_covariates")
        for name in self.future_covariates:
            if name not in self.past_covariates:
                problem = f"future covariate {quoted(name)} needs its history under the same name in past_covariates"
                raise self.error(problem, "future_covariates")

    @property
    def targets(self) -> Floats:
        """The values as [targets, length], however they were given."""
        return self.values.reshape(-1, self.length)

    @property
    def length(self) -> int:
        return int(self.values.shape[-1])

    @property
    def num_points(self) -> int:
        covariates = (*self.past_covariates.values(), *self.future_covariates.values())
        return self.values.size + sum(map(len, covariates))

    def error(self, problem: str, field: str) -> InvalidInput:
        """An error that says which series it is about."""
        if self.id is None:
            return InvalidInput(f"{problem[0].upper()}{problem[1:]}.", field)
        return InvalidInput(f"Series {quoted(self.id)}: {problem}.", field)

    def __repr__(self) -> str:
        return f"Series(id={self.id!r}, shape={self.values.shape}, covariates={list(self.past_covariates)})"

    def _covariates(self, given: Mapping[str, Any] | None, field: str) -> dict[str, Floats]:
        if given is None:
            return {}
        if not hasattr(given, "items"):
            raise self.error(f"{field} must map names to values", field)
        return {
            str(name): self._numbers(values, field, label=f"covariate {quoted(name)}") for name, values in given.items()
        }

    def _numbers(self, given: Any, field: str, max_dimensions: int = 1, label: str = "values") -> Floats:
        # Tensors and pandas objects are told by their methods, so that neither library is imported here.
        try:
            if hasattr(given, "detach"):
                given = given.detach().cpu().double().numpy()
            elif hasattr(given, "iloc"):
                given = given.to_numpy(dtype=object if given.to_numpy().dtype == object else None)
                given = np.where(_is_pandas_missing(given), np.nan, given).T if given.dtype == object else given.T
            elif isinstance(given, np.ma.MaskedArray):
                given = given.astype(np.float64).filled(np.nan)
            if np.asarray(given).dtype.kind not in "biufO":
                raise TypeError("it holds text, dates or complex numbers")
            array = np.asarray(given, dtype=np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise self.error(f"{label} must be numbers, in rows of equal length ({str(error)[:120]})", field) from None
        if not 1 <= array.ndim <= max_dimensions:
            wanted = "[length] or [targets, length]" if max_dimensions == 2 else "[length]"
            raise self.error(f"{label} must have the shape {wanted}, not {list(array.shape)}", field)
        if np.isinf(array).any():
            position = int(np.argwhere(np.isinf(array))[0][-1])
            raise self.error(f"{label} must be finite or missing, but point {position} is infinite", field)
        return array


_is_pandas_missing = np.vectorize(lambda value: type(value).__name__ == "NAType", otypes=[bool])


def as_series(given: Any) -> Series:
    """One series, from a `Series`, a mapping of its arguments, or its values alone."""
    if isinstance(given, Series):
        return given
    if not isinstance(given, Mapping):
        return Series(given)
    for key in given:
        if key not in Series.__slots__:
            raise InvalidInput(f"A series has no field {quoted(key)}. It has: {', '.join(Series.__slots__)}.", "series")
    if "values" not in given:
        raise InvalidInput("A series needs 'values'.", "values")
    return Series(**given)
