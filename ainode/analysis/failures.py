"""Goes on without the series that cannot be forecast, or forecasts them with a simple model, and says which."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ainode import notes
from ainode.analysis.covariates import only_covariates
from ainode.analysis.running import Progress, collect, unfilled, valid_block
from ainode.backend import Backend
from ainode.blocks import Block, Bools, Ids, Ints
from ainode.errors import AinodeError, ForecastFailed, InvalidInput, OutOfMemory, about_series, names_series
from ainode.forecasts import ForecastBlock, ForecastRequest
from ainode.series import Series, UnusableSeries

FALLBACK_MODEL = "naive_forecaster"
FALLBACK_OPTIONS = ("quantile", "point", "lower_bound", "upper_bound", "cache_salt")
"""The options that say what the answer is, and so hold for the fallback too."""


@dataclass
class Failures:
    """What to do with a series that fails, and which series of a request have failed, by position."""

    on_error: str = "fail"
    season: int = 1
    """The points in the cycle that the fallback repeats."""
    hint: str = ""
    """Added to the error that ends a request, to say how to go on without the series."""
    skipped: dict[int, AinodeError] = field(default_factory=dict)
    replaced: dict[int, AinodeError] = field(default_factory=dict)
    """Those that got the fallback's forecast."""

    @property
    def keep_going(self) -> bool:
        return self.on_error != "fail"

    def skip(self, errors: Mapping[int, AinodeError]) -> None:
        """Leave these series out, or raise the first error. A series keeps the first reason that it was given."""
        for position, error in errors.items():
            if not self.keep_going:
                raise self.with_hint(error)
            self.skipped.setdefault(position, error)
            self.replaced.pop(position, None)

    def with_hint(self, error: AinodeError) -> AinodeError:
        """Add the hint to an error that names its series. Skipping is no help if there is only one series."""
        is_one_of_many = self.hint and names_series(error)
        return type(error)(f"{error.message} {self.hint}", error.field) if is_one_of_many else error

    def replace(self, errors: Mapping[int, AinodeError]) -> None:
        for position in errors.keys() - self.skipped.keys():
            self.replaced.setdefault(position, errors[position])

    def kept(self, num_series: int) -> Bools:
        return ~_marked(self.skipped, num_series)

    def fell_back(self, num_series: int) -> Bools:
        return _marked(self.replaced, num_series)

    def screened(self, series: Sequence[Series]) -> Block:
        """The series as a block, with the invalid ones skipped."""
        if not self.keep_going:
            return valid_block(series)
        if isinstance(series, Block):
            self.skip(dict(series.faults()))
        else:
            self.skip({at: one.fault for at, one in enumerate(series) if isinstance(one, UnusableSeries)})
        return Block.of(series)

    def require_some(self, series: Block) -> None:
        if len(self.skipped) == len(series) > 0:
            first = self.skipped[0]
            raise type(first)(f"No series could be used. {_reason(first, series, 0)}", first.field)

    def report(self, series: Block) -> dict[int, str]:
        """Warn of each series that failed, and return why it did. If no series is left, that is an error."""
        self.require_some(series)
        reasons: dict[int, str] = {}
        for errors, outcome in ((self.skipped, "left out"), (self.replaced, "forecast by seasonal naive instead")):
            own = {position: _reason(errors[position], series, position) for position in sorted(errors)}
            if own:
                notes.warn("\n  ".join([f"{len(own):,} of {len(series):,} series {outcome}:", *own.values()]))
            reasons |= own
        return reasons


async def collect_each(
    backend: Backend, request: ForecastRequest, failures: Failures, progress: Progress | None = None
) -> ForecastBlock:
    """`collect`, with what fails noted in `failures`. The values of a skipped series are NaN."""
    if not failures.keep_going:
        try:
            return await collect(backend, request, progress)
        except (InvalidInput, ForecastFailed, OutOfMemory) as error:
            raise failures.with_hint(error) from None
    series = Block.of(request.series)
    made = unfilled(series, request)
    made.values.fill(np.nan)
    kept = np.flatnonzero(failures.kept(len(series)))
    errors = await _fill(backend, request, made, series, kept, progress)
    left = errors
    if errors and failures.on_error == "fallback":
        targets = await asyncio.to_thread(only_covariates, series, ())
        options = {name: value for name, value in request.options.items() if name in FALLBACK_OPTIONS}
        # A series that is shorter than its season repeats its last value.
        for season in dict.fromkeys([failures.season, 1]):
            simple = replace(request, model=FALLBACK_MODEL, options={**options, "sp": season})
            left = await _fill(backend, simple, made, targets, np.array(sorted(left), np.int64))
    failures.skip({position: errors[position] for position in left})
    failures.replace(errors)
    return made


async def _fill(
    backend: Backend,
    request: ForecastRequest,
    made: ForecastBlock,
    series: Block,
    chosen: Ints,
    progress: Progress | None = None,
) -> dict[int, AinodeError]:
    """Write the forecasts of the chosen series into `made`, and return the errors."""
    asked = replace(request, series=named(series).take(chosen), keep_going=True)
    some = await collect(backend, asked, progress)
    made.values[series.targets_of(chosen)] = some.values
    made.choices.update({int(chosen[place]): choice for place, choice in some.choices.items()})
    return {int(chosen[place]): error for place, error in some.errors.items()}


def named(series: Block) -> Block:
    """With its position as the id of each series that has none, so that an error names it in any part of the block."""
    return replace(series, ids=Ids(_IdOrPosition(series.ids)))


@dataclass(frozen=True)
class _IdOrPosition:
    ids: Ids

    def __getitem__(self, position: int) -> str:
        return str(position) if (own := self.ids[position]) is None else own


def _reason(error: AinodeError, series: Block, position: int) -> str:
    """The message, with the series' name unless it has one. A table without ids calls its one series "The series"."""
    if names_series(error) or (len(series) == 1 and error.message.startswith("The series ")):
        return error.message
    return about_series(error, _IdOrPosition(series.ids)[position]).message


def _marked(positions: Mapping[int, object], size: int) -> Bools:
    marked = np.zeros(size, bool)
    marked[list(positions)] = True
    return marked
