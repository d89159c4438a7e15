"""The `series` of a JSON body, and the checks on them that JSON and Arrow share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ainode.blocks import Block, Ids, Lines, offsets_of
from ainode.config import Settings
from ainode.errors import InvalidInput, LimitExceeded
from ainode.http.columns import Covariate, with_covariates
from ainode.http.json_input import to_array, to_covariate
from ainode.http.schemas import SeriesBody
from ainode.series import Floats, Series, UnusableSeries

MAX_ID_LENGTH = 4096
FEW_SERIES = 8
"""Up to this many, checking each series is quicker than checking a block."""


def check_count(num_series: int, settings: Settings) -> None:
    if not num_series:
        raise InvalidInput("A request needs at least one series.", "series")
    if num_series > settings.max_series:
        raise LimitExceeded(f"A request may hold {settings.max_series} series (ain_max_series).", "series")


def check_id(id: str | None) -> None:
    if id and len(id) > MAX_ID_LENGTH:
        raise LimitExceeded(f"An id may have {MAX_ID_LENGTH} characters.", "id")


@contextmanager
def at_position(position: int) -> Iterator[None]:
    """Ids are optional, so an error also gives the position of its series, as in `series[3].values`."""
    try:
        yield
    except (InvalidInput, LimitExceeded) as error:
        raise type(error)(error.message, f"series[{position}].{error.field}") from None


def from_json(written: list[SeriesBody], settings: Settings, keep_going: bool = False) -> Sequence[Series]:
    check_count(len(written), settings)
    if len(written) > FEW_SERIES:
        # If a series is not valid, reading them one by one says which and why. A request is also read that way
        # if it has categorical covariates, or too many different covariates to treat them as columns.
        with suppress(InvalidInput, LimitExceeded):
            return _as_block(written, settings)
    return one_by_one(written, settings, keep_going)


def one_by_one(written: list[SeriesBody], settings: Settings, keep_going: bool = False) -> list[Series]:
    def read(position: int) -> Series:
        each = written[position]
        values, id = to_array(each.values, "values", settings), _id(each)
        past, future = (_covariates(each, field, settings) for field in ("past_covariates", "future_covariates"))
        return Series(values, id, past, future, each.cache_salt)

    return read_each(read, [each.id for each in written], keep_going)


def read_each(read: Callable[[int], Series], ids: Sequence[object], keep_going: bool) -> list[Series]:
    """The series at each position. With `keep_going`, an invalid one only keeps its place."""
    series = []
    for position, id in enumerate(ids):
        with at_position(position):
            try:
                series.append(read(position))
            except InvalidInput as error:
                if not keep_going:
                    raise
                series.append(UnusableSeries(id, error.with_traceback(None)))
    return series


def _as_block(written: list[SeriesBody], settings: Settings) -> Block:
    values = [to_array(each.values, "values", settings) for each in written]
    num_targets = np.array([len(each) if each.ndim == 2 else 1 for each in values], np.int64)
    lengths = np.repeat([each.shape[-1] for each in values], num_targets)
    salts = [each.cache_salt for each in written]
    block = Block(
        Lines.from_lengths(np.concatenate(values, axis=None), lengths),
        offsets_of(num_targets),
        num_targets,
        has_target_axis=np.array([each.ndim == 2 for each in values]),
        ids=Ids([_id(each) for each in written]),
        salts=np.array(salts, object) if any(salts) else None,
    )
    for each in written:
        if not (each.future_covariates or {}).keys() <= (each.past_covariates or {}).keys():
            raise InvalidInput("A future covariate has no past.")
    past, future = (_by_name(written, field, settings) for field in ("past_covariates", "future_covariates"))
    block = with_covariates(block, past, future)
    block.check()
    return block


def _by_name(written: list[SeriesBody], field: str, settings: Settings) -> dict[str, Covariate]:
    found: dict[str, dict[int, Floats]] = defaultdict(dict)
    for position, each in enumerate(written):
        if getattr(each, field):
            for name, line in _covariates(each, field, settings).items():
                if isinstance(line, list) or line.ndim != 1 or not len(line) or len(found) > settings.max_variates:
                    raise InvalidInput("The covariates do not form columns.")
                found[name][position] = line
    return {name: Covariate(np.array(list(lines)), Lines.of(list(lines.values()))) for name, lines in found.items()}


def _id(written: SeriesBody) -> str | None:
    id = None if written.id is None else str(written.id)
    check_id(id)
    return id


def _covariates(written: SeriesBody, field: str, settings: Settings) -> dict[str, Any]:
    covariates = getattr(written, field) or {}
    if len(covariates) > settings.max_variates:
        raise LimitExceeded(f"{field} may have {settings.max_variates} names (ain_max_variates).", field)
    return {name: to_covariate(raw, field, settings) for name, raw in covariates.items()}
