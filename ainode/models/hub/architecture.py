"""What the architectures that run through their makers' library have in common. Nothing here imports torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, ClassVar, TypeVar

import numpy as np

from ainode.models.base import Architecture, Config, Row
from ainode.models.checkpoint import setting
from ainode.models.layers.quantiles import interpolate_levels
from ainode.options import Parser, quantile_level
from ainode.series import Floats

DECILES = [step / 10 for step in range(1, 10)]

Item = TypeVar("Item")


class HubArchitecture(Architecture):
    modules: ClassVar[tuple[str, ...]]
    """What the hub extra installs for it."""

    def unavailable(self) -> str | None:
        if all(map(find_spec, self.modules)):
            return None
        return f"The architecture {self.name} needs the hub extra: run `pip install '.[hub]'` in ainode's folder."


def read_keys(config: Config, keys: Mapping[str, tuple[Any, ...]], prefix: str = "") -> dict[str, Any]:
    """Parse the listed keys of a config.json. `keys` gives each one's parser, and optionally a default.

    The library never sees the other keys, because some of them would make it download and run code.
    """
    return {key: setting(config, prefix + key, *how) for key, how in keys.items()}


def levels(value: object) -> list[float]:
    given = list(map(quantile_level, value)) if isinstance(value, list) else []
    if 0.5 not in given or given != sorted(set(given)):
        raise ValueError("a rising list of levels that holds 0.5")
    return given


def exactly(wanted: object) -> Parser:
    def parse(value: object) -> object:
        if value != wanted:
            raise ValueError(str(wanted))
        return wanted

    return parse


def in_batches(
    items: Sequence[Item], kind: Callable[[Item], Hashable], run: Callable[[list[Item]], Sequence[Floats]], most: int
) -> list[Floats]:
    """`run` over batches of at most `most` items of one kind, with the results in the items' order."""
    places = defaultdict(list)
    for place, item in enumerate(items):
        places[kind(item)].append(place)
    results: dict[int, Floats] = {}
    for alike in places.values():
        for start in range(0, len(alike), most):
            batch = alike[start : start + most]
            results.update(zip(batch, run([items[place] for place in batch]), strict=True))
    return [results[place] for place in range(len(items))]


def length_class(series: Floats) -> int:
    """A bucket of similar lengths. Padding within a bucket at most doubles the work, except for very short series."""
    return max(series.shape[-1] - 1, 127).bit_length()


def pad_left(batch: Sequence[Floats], multiple: int) -> Floats:
    """[series, length], with NaN before the shorter ones."""
    padded = np.full((len(batch), -(-max(map(len, batch)) // multiple) * multiple), np.nan)
    for line, series in zip(padded, batch, strict=True):
        line[-len(series) :] = series
    return padded


def answer(row: Row, quantiles: Floats, trained_levels: Sequence[float]) -> Floats:
    """A row's output, from [targets, trained levels, points]. The quantiles are sorted so that they do not cross."""
    return interpolate_levels(np.sort(quantiles, axis=1), trained_levels, (0.5, *row.task.question.levels))
