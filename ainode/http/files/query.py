"""The options in the address of a file route: the flags of its command, with `a_b` for `--a-b`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal
from urllib.parse import parse_qsl

from ainode.analysis.anomalies import DEFAULT_HORIZON
from ainode.analysis.backtest import DEFAULT_WINDOWS
from ainode.analysis.events import EventSearch, anomaly_model
from ainode.analysis.plan import NO_PLAN, ForecastPlan
from ainode.errors import AinodeError, InvalidInput, quoted
from ainode.forecasts import DEFAULT_MODEL
from ainode.options import Parser, boolean, integer, number, parsed, quantile_level, split_options
from ainode.tables.errors import InvalidColumn
from ainode.tables.files.flags import LIST_FLAGS, SWITCH_FLAGS, TEXT_FLAGS, flag_of, layout_of, split
from ainode.tables.layout import Layout

FileCommand = Literal["read", "forecast", "backtest", "anomalies"]

_READING = (*LIST_FLAGS, *TEXT_FLAGS, *SWITCH_FLAGS, "encoding", "sheet", "timeout_s", "charts")
_ASKING = ("model", "horizon", "option")
_OWN: dict[FileCommand, tuple[str, ...]] = {
    "read": ("on_error", "events"),
    "forecast": (*_ASKING, "quantiles"),
    "backtest": (*_ASKING, "quantiles", "windows", "step", "season", "by_series", "forecasts"),
    "anomalies": (*_ASKING, "events", "sensitivity", "season", "last", "coverage", "warmup", "all"),
}
_PLURALS = {"targets": "target", "options": "option", "models": "model"}
"""Python and the other routes have these names, so they are accepted too."""
_REPEATABLE = (*LIST_FLAGS, "model", "option", "quantiles")
_PARSERS: dict[str, Parser] = {
    **dict.fromkeys((*SWITCH_FLAGS, "charts", "by_series", "forecasts", "events", "all"), boolean),
    **dict.fromkeys(("horizon", "windows", "step", "season", "last", "warmup"), integer(1)),
    **dict.fromkeys(("sensitivity", "coverage"), number()),
    "timeout_s": number(above=0, below=1e7),
}


class QueryLayout(Layout):
    def spell(self, **settings: object) -> str:
        """As a piece of an address, in backquotes. The page turns such a piece into a button."""
        words = {flag_of(name): "true" if value is True else str(value) for name, value in settings.items()}
        escaped = {
            name: re.sub(r"[&+%#`\x00- ]", lambda it: f"%{ord(it[0]):02X}", word) for name, word in words.items()
        }
        return "`" + "&".join(f"{name}={word}" for name, word in escaped.items()) + "`"


@dataclass(frozen=True)
class FileQuery:
    command: FileCommand
    layout: Layout
    plan: ForecastPlan
    models: list[str]
    """Only a backtest has several, and `read` has none."""
    options: dict[str, str]
    quantiles: list[float]
    search: EventSearch | None
    flags: Mapping[str, Any]
    """The other options, parsed. One that has no default and was not given is absent."""


def option_names(command: FileCommand) -> list[str]:
    planning = {} if command == "read" else ForecastPlan.keywords(command, tables=True)
    return [*_OWN[command], *planning, *_READING]


def parse_query(command: FileCommand, pairs: Iterable[tuple[str, str]]) -> FileQuery:
    flags = _parse_flags(command, pairs)
    if command in ("forecast", "backtest") and "horizon" not in flags:
        raise InvalidInput("horizon is needed in the address, as in ?horizon=12.", "horizon")
    flags = {"horizon": DEFAULT_HORIZON, "windows": DEFAULT_WINDOWS} | flags
    if command == "read":
        plan = ForecastPlan(on_error=flags.get("on_error", NO_PLAN.on_error))
    else:
        plan = ForecastPlan.take(flags, command, tables=True)

    search, named = None, flags.get("model", [])
    if command in ("read", "anomalies"):
        chosen = {name: flags.get(name) for name in ("sensitivity", "season", "warmup", "last")}
        search = EventSearch.given(flags.get("events", False), flags.get("coverage"), **chosen)
    models = {
        "read": [],
        "forecast": named[-1:] or [DEFAULT_MODEL],
        "backtest": split(named) or [DEFAULT_MODEL],
        "anomalies": named[-1:] or [anomaly_model(None, search is not None)],
    }[command]

    if search and flags.get("all"):
        raise InvalidInput("all gives points, so it does not work with events.", "all")
    if flags.get("forecasts") and flags.get("by_series"):
        raise InvalidInput("by_series and forecasts each choose the result, so only one can be given.", "forecasts")
    if flags.get("charts") and (plan.sum_over or plan.hierarchy):
        raise InvalidInput("charts has the file's own series and steps, so not with sum_over or hierarchy.", "charts")
    options = split_options(",".join(flags.get("option", ())))
    quantiles = [parsed("quantiles", quantile_level, level) for level in split(flags.get("quantiles"))]
    return FileQuery(command, layout_of(flags, QueryLayout), plan, models, options, quantiles, search, flags)


def _parse_flags(command: FileCommand, pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """As on a command line, a list may be given in several pieces, and otherwise the last value counts."""
    known = option_names(command)
    planning = {} if command == "read" else ForecastPlan.keywords(command, tables=True)
    flags: dict[str, Any] = {}
    for spelled, value in pairs:
        name = _PLURALS.get(spelled, spelled)
        if name not in known:
            raise InvalidInput(_unknown_option(name, known), name[:80])
        kind = planning[name].kind if name in planning else None
        if kind is list:
            flags.setdefault(name, []).extend(split([value]))
        elif name in _REPEATABLE:
            flags.setdefault(name, []).append(value)
        elif kind is bool or _PARSERS.get(name) is boolean:
            flags[name] = parsed(name, boolean, value or True)
        else:
            flags[name] = parsed(name, _PARSERS.get(name, str), value)
    return flags


def _unknown_option(name: str, known: list[str]) -> str:
    if name == "future":
        return "The future is a second file. Send both as the parts 'file' and 'future' of a form."
    advice = [f"Did you mean {match}?" for match in get_close_matches(name[:80], known, n=1)]
    return f"There is no option {quoted(name)} here. {advice[0] if advice else 'The options are: ' + ', '.join(known)}"


def mending_option(error: AinodeError, query: FileQuery) -> str | None:
    """The option that the message advises, or else the one at fault. `file` stands for the file's own content."""
    field = flag_of(_PLURALS.get(error.field or "", error.field or ""))
    # Advice has the form that `QueryLayout.spell` gives it. The page finds its buttons in the message in the same way.
    advised: list[list[str]] = [
        [name for name, _ in parse_qsl(piece, True)] for piece in re.findall(r"`(\w+=[^`]*)`", error.message)
    ]
    if field in option_names(query.command):  # Leaving a series out gets round a fault, but does not mend it.
        advised = [names for names in advised if names != ["on_error"]]
    if advised and not any(field in names for names in advised):
        return advised[0][-1]
    if field in query.options:
        return "option"
    if isinstance(error, InvalidColumn):
        roles = ("future_covariates", "past_covariates", "targets", "id", "time")
        for role in roles:
            given = getattr(query.layout, role) or ()
            columns = [given, *given.split(",")] if isinstance(given, str) else given
            if error.column in columns:
                return flag_of(role)
    is_about_content = field in ("", "frame", "layout", "values", "series")
    return "file" if is_about_content and error.http_status in (400, 413) else field or None
