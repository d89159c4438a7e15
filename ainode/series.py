"""The one typed input. Whatever a caller holds becomes a `Series` here, and is validated once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from decimal import Decimal
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ainode.categories import encode
from ainode.errors import InvalidInput, quoted

Floats = NDArray[np.float64]
SERIES_FIELDS = ("cache_salt", "future_covariates", "id", "past_covariates", "values")


class Series:
    """The history of one thing to forecast, oldest point first. NaN and None mean missing.

    `values` is one target, [length], or several, [targets, length]: a list, an array, a tensor or a pandas
    Series. The columns of a DataFrame are targets. Each past covariate is as long as the targets. Each future
    covariate covers the horizon, and has its history under the same name in `past_covariates`.

    A covariate of text or booleans is turned into numbers here. `categories` keeps its codes.
    """

    __slots__ = (*SERIES_FIELDS, "categories")

    def __init__(
        self,
        values: Any,
        id: str | None = None,
        past_covariates: Mapping[str, Any] | None = None,
        future_covariates: Mapping[str, Any] | None = None,
        cache_salt: str | None = "",
    ) -> None:
        self.id = None if id is None else str(id)
        self.cache_salt = "" if cache_salt is None else str(cache_salt)
        self.values = self._array(values, "values", "values", max_dimensions=2)
        if self.values.size == 0:
            raise self.error("the series is empty", "values")
        if not all_finite(self.values):
            self._refuse_infinity(self.values, "values", "values")
            if np.isnan(self.values).all(axis=-1).any():
                raise self.error("all values are missing", "values")
        self.categories: dict[str, Floats] = {}
        self.past_covariates: dict[str, Floats] = {}
        self.future_covariates: dict[str, Floats] = {}
        if past_covariates is not None or future_covariates is not None:
            self._read_covariates(
                self._by_name(past_covariates, "past_covariates"), self._by_name(future_covariates, "future_covariates")
            )

    def _read_covariates(self, given_past: dict[str, Any], given_future: dict[str, Any]) -> None:
        categorical = [name for name, values in given_past.items() if _is_categorical(values)]
        for name in categorical:
            given_past[name], ahead = self._codes(name, given_past[name], given_future.get(name, ()))
            given_future |= {name: ahead} if name in given_future else {}
        for field, given in (("past_covariates", given_past), ("future_covariates", given_future)):
            for name, values in given.items():
                label = f"covariate {quoted(name)}"
                getattr(self, field)[name] = array = self._array(values, field, label)
                self._refuse_infinity(array, field, label)
        for name, past in self.past_covariates.items():
            if len(past) != self.length:
                problem = f"past covariate {quoted(name)} has {len(past)} points, but the target has {self.length}"
                raise self.error(problem, "past_covariates")
        for name in self.future_covariates:
            if name not in self.past_covariates:
                problem = f"future covariate {quoted(name)} needs its history under the same name in past_covariates"
                raise self.error(problem, "future_covariates")
        for name in categorical:
            self.categories[name] = codes = self.past_covariates[name]
            self.past_covariates[name], ahead = encode(self.targets, codes, given_future.get(name, codes[:0]))
            self.future_covariates |= {name: ahead} if name in given_future else {}

    @property
    def targets(self) -> Floats:
        """The values as [targets, length], however they were given."""
        return self.values.reshape(-1, self.length)

    @property
    def length(self) -> int:
        return int(self.values.shape[-1])

    @property
    def num_points(self) -> int:
        if not self.past_covariates:
            return self.values.size
        covariates = (*self.past_covariates.values(), *self.future_covariates.values())
        return self.values.size + sum(map(len, covariates))

    def error(self, problem: str, field: str) -> InvalidInput:
        """An error that says which series it is about."""
        if self.id is None:
            return InvalidInput(f"{problem[0].upper()}{problem[1:]}.", field)
        return InvalidInput(f"Series {quoted(self.id)}: {problem}.", field)

    def __repr__(self) -> str:
        return f"Series(id={self.id!r}, shape={self.values.shape}, covariates={list(self.past_covariates)})"

    def _codes(self, name: str, past: Any, future: Any) -> tuple[Floats, Floats]:
        """Each value's place among the covariate's categories in order, or NaN where it is missing."""
        try:
            lines = [[None if _is_missing(value) else value for value in _items(each)] for each in (past, future)]
            found = sorted({value for line in lines for value in line if value is not None})
        except TypeError:
            problem = f"covariate {quoted(name)} must be a flat list of only numbers, only text or only booleans"
            raise self.error(problem, "past_covariates") from None
        places = {category: place for place, category in enumerate(found)}
        coded = [np.array([places.get(value, math.nan) for value in line], np.float64) for line in lines]
        return coded[0], coded[1]

    def _by_name(self, given: Mapping[str, Any] | None, field: str) -> dict[str, Any]:
        if given is None:
            return {}
        if not hasattr(given, "items"):
            raise self.error(f"{field} must map names to values", field)
        covariates = {}
        for name, values in given.items():
            if str(name) in covariates:
                raise self.error(f"two covariates are called {quoted(str(name))}", field)
            covariates[str(name)] = values
        return covariates

    def _array(self, given: Any, field: str, label: str, max_dimensions: int = 1) -> Floats:
        try:
            array = as_floats(given)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise self.error(f"{label} must be numbers, in rows of equal length ({str(error)[:120]})", field) from None
        if not 1 <= array.ndim <= max_dimensions:
            wanted = "[length] or [targets, length]" if max_dimensions == 2 else "[length]"
            raise self.error(f"{label} must have the shape {wanted}, not {list(array.shape)}", field)
        return array

    def _refuse_infinity(self, array: Floats, field: str, label: str) -> None:
        if np.count_nonzero(np.isinf(array)):
            position = int(np.argwhere(np.isinf(array))[0][-1])
            raise self.error(f"{label} must be finite or missing, but point {position} is infinite", field)


class UnusableSeries(Series):
    """Keeps the place of a series that could not be read, in a request that goes on without it."""

    __slots__ = ("fault",)

    def __init__(self, id: object, fault: InvalidInput) -> None:
        super().__init__([0.0], None if id is None else str(id))
        self.values[0], self.fault = np.nan, fault


def _is_categorical(given: Any) -> bool:
    kind = getattr(getattr(given, "dtype", None), "kind", "O")
    if kind in "bUT":
        return True
    if kind != "O" or hasattr(given, "detach") or not _has_length(given) or isinstance(given, Mapping):
        return False
    present = (value for value in _items(given) if not _is_missing(value))
    first = next(present, None)
    return isinstance(first, str) or all(isinstance(value, bool | np.bool_) for value in chain([first], present))


def _items(given: Any) -> Iterable[Any]:
    if not _has_length(given):
        raise TypeError("it is a single value")
    items: Iterable[Any] = given.to_pylist() if hasattr(given, "to_pylist") else given
    return items


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value))


def all_finite(values: NDArray[Any]) -> bool:
    """For a short array, searching the flags' bytes takes a fraction of the time of numpy's `all`."""
    return 0 not in np.isfinite(np.asarray(values)).tobytes()


def as_floats(given: Any) -> Floats:
    if type(given) is np.ndarray and given.dtype == np.float64:
        return given
    # Tensors and tables are told by their attributes, so that neither torch nor pandas is imported here.
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = (given.double() if given.is_floating_point() else given).numpy()
    elif isinstance(given, list | tuple) and given and _has_length(given[0]) and not _has_rows(given[0]):
        given = [as_floats(row) for row in given]
    array = np.asarray(given)
    if array.dtype.kind not in "biufO":
        raise TypeError("it holds text, dates or complex numbers")
    if isinstance(given, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(given), np.nan, array)
    if array.dtype == object:
        array = np.array(list(map(_float, array.flat))).reshape(array.shape)
    return np.asarray(array.T if hasattr(given, "columns") else array, dtype=np.float64)


def _float(value: object) -> float:
    """Stricter than `float`, which would also read text and durations."""
    if value is None or type(value).__name__ == "NAType":
        return math.nan
    if not isinstance(value, Real | Decimal | np.bool_) or isinstance(value, np.timedelta64):
        raise TypeError(f"found a value of type {type(value).__name__}")
    return float(value)


def _has_length(given: Any) -> bool:
    return isinstance(given, Sized) and not isinstance(given, str | bytes) and getattr(given, "ndim", 1) > 0


def _has_rows(given: Any) -> bool:
    if isinstance(given, Mapping) or hasattr(given, "columns") or not _has_length(given):
        return False
    if getattr(given, "ndim", 1) > 1:
        return True
    first = next(iter(given), None)
    return isinstance(first, Series) or _has_length(first)


def as_series(given: Any) -> Series:
    """One series, from a `Series`, a mapping of its arguments, or its values alone."""
    if isinstance(given, Series):
        return given
    if not isinstance(given, Mapping):
        return Series(given)
    for key in given:
        if key not in SERIES_FIELDS:
            raise InvalidInput(f"A series has no field {quoted(key)}. It has: {', '.join(SERIES_FIELDS)}.", "series")
    if "values" not in given:
        raise InvalidInput("A series needs 'values'.", "values")
    return Series(**given)


def one_or_many(given: Any, keep_going: bool = False) -> Series | list[Series]:
    """Flat numbers, a `Series` and a mapping of its arguments are one series. Anything made of those is many.

    So the rows of a matrix are separate series, as a list of lists is. `Series(matrix)` makes them targets of one.
    With `keep_going`, an invalid one among many becomes an `UnusableSeries`.
    """
    if isinstance(given, Iterator):
        given = list(given)
    if not _has_rows(given):
        return as_series(given)
    many = []
    for position, item in enumerate(given):
        try:
            many.append(as_series(item))
        except InvalidInput as error:
            if not keep_going:
                raise InvalidInput(f"At position {position}: {error.message}", error.field) from None
            many.append(UnusableSeries(item.get("id") if isinstance(item, Mapping) else None, error))
    return many
