"""Request options and the parsers of single values. Each parser takes a typed value or its text."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ainode.errors import InvalidInput, quoted

Parser = Callable[[object], Any]
"""For a bad value, raises a ValueError whose text completes the sentence "NAME must be ..."."""

MAX_SAMPLES = 1000


def integer(low: int, high: int = 2**63 - 1) -> Parser:
    wanted = f"a whole number from {low} to {high}" if high < 2**63 - 1 else f"a whole number, at least {low}"

    def parse(value: object) -> int:
        if type(value) is int and low <= value <= high:
            return value
        if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,19}\s*", value):
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            raise ValueError(wanted)
        return int(value)

    return parse


def number(above: float = -math.inf, below: float = math.inf) -> Parser:
    """A finite number strictly between the bounds."""
    bounds = [f"{word} {bound:g}" for word, bound in (("above", above), ("below", below)) if math.isfinite(bound)]
    wanted = f"a number {' and '.join(bounds)}" if bounds else "a finite number"

    def parse(value: object) -> float:
        if type(value) is float and above < value < below:
            return value
        if isinstance(value, bool) or not isinstance(value, (float, str, numbers.Real)):
            raise ValueError(wanted)
        try:
            parsed = float(value)
        except (ValueError, OverflowError):
            raise ValueError(wanted) from None
        if not above < parsed < below:
            raise ValueError(wanted)
        return parsed

    return parse


def boolean(value: object) -> bool:
    spelling = str(value).strip().lower() if isinstance(value, str | int | np.bool_) else ""
    if spelling not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return spelling in ("true", "1")


def choice(*names: str) -> Parser:
    def parse(value: object) -> str:
        for name in names:
            if isinstance(value, str) and value.strip().lower() == name.lower():
                return name
        raise ValueError(f"one of {', '.join(names)}")

    return parse


def text(value: object) -> str:
    if not isinstance(value, str | int) or len(str(value)) > 256:
        raise ValueError("text of at most 256 characters")
    return str(value)


def parsed(name: str, parse: Parser, value: object) -> Any:
    """`parse(value)`, or an error that names the input."""
    try:
        return parse(value)
    except ValueError as error:
        raise InvalidInput(f"{name} must be {error}, not {quoted(value)}.", name) from None


@dataclass(frozen=True)
class Option:
    name: str
    parse: Parser
    default: Any = None


quantile_level = number(above=0, below=1)

POINT = Option("point", choice("median", "mean"))
COMMON_OPTIONS = (
    Option("seed", integer(0)),
    Option("context_length", integer(1)),
    Option("quantile", quantile_level),
    POINT,
    Option("lower_bound", number()),
    Option("upper_bound", number()),
    Option("cache_salt", text, ""),
)
"""Every model takes these. Those below apply only to models that list them."""
NUM_SAMPLES = Option("num_samples", integer(1, MAX_SAMPLES), 10)
REVIN = Option("revin", boolean, True)
CROSS_LEARNING = Option("cross_learning", boolean, False)


def lowered(options: Mapping[str, object]) -> dict[str, object]:
    """With the names as models know them."""
    return {str(name).strip().lower(): value for name, value in options.items()}


def learns_across(options: Mapping[str, object]) -> bool:
    """Whether a request's series inform each other, and so must not be sent in parts."""
    given = [value for name, value in options.items() if str(name).strip().lower() == CROSS_LEARNING.name]
    return any(parsed(CROSS_LEARNING.name, boolean, value) for value in given if value is not None)


def split_options(spelled: str) -> dict[str, str]:
    """`"seed=1, revin=false"` as a mapping: the spelling of IoTDB's MODEL_OPTIONS."""
    options = {}
    for piece in filter(str.strip, spelled.split(",")):
        name, _, value = map(str.strip, piece.partition("="))
        if not name or not value:
            raise InvalidInput(f"An option is written name=value, not {quoted(piece.strip())}.", "options")
        options[name] = value
    return options
