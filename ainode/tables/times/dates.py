"""Reads a column of times, however they are spelled. Where two readings differ, it asks instead of guessing."""

from __future__ import annotations

import datetime as dt
import re
import zoneinfo
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ainode.blocks import Ints
from ainode.errors import InvalidInput, quoted
from ainode.tables.errors import Where
from ainode.tables.layout import DATE_ORDERS, Layout

MONTHS = "january february march april may june july august september october november december"
WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
MONTH_NUMBERS = {word: number for number, name in enumerate(MONTHS.split(), 1) for word in (name, name[:3], name[:4])}
FILLER = {word for name in WEEKDAYS.split() for word in (name, name[:3])} | {"st", "nd", "rd", "th", "of", "at", "m"}
SHAPES = "Ynn=ymd Ybn=ymd nbY=dmy bnY=mdy nbn=dmy bnn=mdy Yn=ym Yb=ym nY=my bY=my bn=my Yqn=y-q qnY=-qy nqY=q-y Ywn=y-w"
FIELDS = dict(pair.split("=") for pair in SHAPES.split())
"""The meaning of a date's words by their shape: Y has four digits, n one or two, and b is a month's name."""
CLOCK = r"(\d{1,2})(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?)?\s*(?:([ap])\.?m\.?)?"
PARTS = (
    r"(?i)^(?P<date>.*?)(?:[T\s,_]+(?P<clock>\d{1,2}(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[ap]\.?m\.?)?|\s*[ap]m))"
    r"\s*(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)?)?$"
)
COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
LIKELY_ZONES = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Athens",
    "America/New_York",
    "America/Chicago",
    "Australia/Sydney",
    "Pacific/Auckland",
)
NO_OFFSET = 1
BLOCK_ROWS = 500_000


def looks_like_date(text: str) -> bool:
    parts = re.match(PARTS, text.strip()[:64], re.DOTALL)
    return parts is not None and any(_date(parts["date"], order) for order in DATE_ORDERS)


def full_year(two_digits: int) -> int:
    return two_digits + (2000 if 2000 + two_digits <= dt.date.today().year + 10 else 1900)


def clock_microseconds(text: str) -> int | None:
    """The time of day in `14:05`, `2:05:30.5 pm` and the like."""
    if not (found := re.fullmatch(CLOCK, text.strip().lower() or "0")):
        return None
    hour, minute, second = int(found[1]), int(found[2] or 0), float((found[3] or "0").replace(",", "."))
    if found[4] and hour <= 12:
        hour = hour % 12 + 12 * (found[4] == "p")
    return None if hour > 24 or minute > 59 or second >= 61 else round((hour * 3600 + minute * 60 + second) * 1e6)


def parse_times(texts: pa.ChunkedArray, name: str, layout: Layout, where: Where) -> pd.Index:
    """Timestamps, or numbers where the column counts steps."""
    with suppress(pa.ArrowInvalid):
        return pd.DatetimeIndex(pc.cast(texts, pa.timestamp("us")).to_numpy())
    with suppress(pa.ArrowInvalid):
        return from_numbers(pd.Index(pc.cast(texts, pa.int64()).to_numpy()), name, layout)
    if not looks_like_date(texts[0].as_py()):
        with suppress(pa.ArrowInvalid):
            numbers = pc.cast(pc.replace_substring(texts, ",", "."), pa.float64())
            return from_numbers(pd.Index(numbers.to_numpy()), name, layout)

    def refuse(row: int, problem: str, field: str = "time") -> InvalidInput:
        return where(row).error(f"{quoted(texts[row].as_py())} in column {quoted(name)} {problem}.", field)

    dates, clocks, zones = _split(texts)
    times = _days(dates, layout, refuse) * 86_400_000_000
    time_of_day = np.array([clock_microseconds(text) for text in clocks.categories], dtype=float)[clocks.codes]
    if np.isnan(time_of_day).any():
        raise refuse(int(np.isnan(time_of_day).argmax()), "has no valid time of day")
    times += time_of_day.astype(np.int64)
    if list(zones.categories) == [""]:
        return pd.DatetimeIndex(times.view("M8[us]"))
    offsets = np.array([_offset_microseconds(text) for text in zones.categories])[zones.codes]
    if (offsets == NO_OFFSET).any():
        raise refuse(int((offsets == NO_OFFSET).argmax()), "has no offset from UTC, though other rows have")
    instants = pd.DatetimeIndex((times - offsets).view("M8[us]"), tz="UTC")
    return instants if layout.timezone else instants.tz_convert(_zone_with(instants, offsets))


def from_numbers(numbers: pd.Index, name: str, layout: Layout) -> pd.Index:
    """Dates for 20240131, Unix times and a spreadsheet's day numbers. Other numbers count steps."""
    low, high = numbers.min(), numbers.max()
    if low > 0 and np.isfinite(high) and (numbers % 1 == 0).all():
        spelling = COMPACT.get(len(str(int(high))))
        if spelling and 1800 <= int(str(int(low))[:4]) <= int(str(int(high))[:4]) <= 2100:
            codes, distinct = pd.factorize(numbers)
            with suppress(ValueError):
                return pd.to_datetime(distinct.astype("int64").astype(str), format=spelling).take(codes)
    for per_second in (1, 10**3, 10**6, 10**9):
        if 1e8 * per_second <= low <= high < 4e9 * per_second:
            microseconds = np.round(numbers.to_numpy() * (1e6 / per_second)).astype(np.int64)
            return pd.DatetimeIndex(microseconds.view("M8[us]"), tz="UTC" if layout.timezone else None)
    if re.search("dat|month|^ds$|stamp", name.lower()) and 10_000 <= low <= high < 80_000:
        return pd.DatetimeIndex(np.datetime64("1899-12-30") + np.round(numbers.to_numpy() * 86_400).astype("m8[s]"))
    return numbers


def _split(texts: pa.ChunkedArray) -> list[pd.Categorical]:
    """The date, clock and zone of each row. Each has few distinct values, and only those are parsed."""
    blocks: list[list[pa.Array]] = [[], [], []]
    for start in range(0, len(texts), BLOCK_ROWS):
        block = texts.slice(start, BLOCK_ROWS).combine_chunks().dictionary_encode()
        parts = pc.extract_regex(pc.utf8_trim_whitespace(block.dictionary), f"(?s){PARTS}").flatten()
        for kept, part in zip(blocks, parts, strict=True):
            kept.append(part.dictionary_encode().take(block.indices))
    return [pa.chunked_array(kept).to_pandas().array for kept in blocks]


def _days(dates: pd.Categorical, layout: Layout, refuse: Callable[[int, str, str], InvalidInput]) -> Ints:
    """Days since 1970, by the one order of day, month and year that fits the whole column."""
    spelled = list(dates.categories)
    readings = {
        order: np.array([_date(text, order) for text in spelled], dtype="M8[D]")
        for order in ([layout.date_order] if layout.date_order else DATE_ORDERS)
    }
    valid = {order: days for order, days in readings.items() if not np.isnat(days).any()}
    if not valid:
        row = max(int(np.isnat(days)[dates.codes].argmax()) for days in readings.values())
        fits_another_order = any(_date(spelled[dates.codes[row]], order) for order in DATE_ORDERS)
        problem = "has day and month in another order than the rest" if fits_another_order else "is not a date"
        problem += "" if row else f". Name another column with {layout.spell(time='NAME')}, or none with an empty name"
        raise refuse(row, problem, "time")
    if "dmy" in valid and all(text.count(".") == 2 for text in spelled):
        valid.pop("mdy", None)  # No country writes the month first with dots.
    if "ymd" in valid and any(np.ptp(days) <= np.ptp(valid["ymd"]) for order, days in valid.items() if order != "ymd"):
        # Read with the year first, 13/01/24 and 14/01/24 would be a year apart. Prefer an order that keeps dates close.
        del valid["ymd"]
    (order, days), *others = valid.items()
    for other_order, other in others:
        if (days != other).any():
            row = int((days != other)[dates.codes].argmax())
            both = f"could be {days[dates.codes[row]]} or {other[dates.codes[row]]}"
            fix = f"{layout.spell(date_order=order)} or {layout.spell(date_order=other_order)}"
            raise refuse(row, f"{both}: day and month are ambiguous. Give {fix}", "date_order")
    return np.asarray(days.astype(np.int64)[dates.codes])


def _shape_of(word: str) -> str:
    """The word's letter in `FIELDS`. Only the marks of a quarter and a week stand for themselves."""
    if word.isdecimal():
        return {1: "n", 2: "n", 4: "Y"}.get(len(word), "?")
    return "b" if word in MONTH_NUMBERS else word if word in ("q", "w") else "?"


def _date(text: str, order: str) -> dt.date | None:
    words = [word for word in re.findall(r"[0-9]+|[^\W\d_]+", text.lower()) if word not in FILLER]
    shape = "".join(map(_shape_of, words))
    fields = order if shape == "nnn" or (shape == "nnY" and order != "ymd") else FIELDS.get(shape, "")
    if len(fields) != len(words) or not fields or (shape == "bn" and not re.search("[-']", text)):
        return None
    parts = {key: MONTH_NUMBERS.get(word) or int(word) for key, word in zip(fields, words, strict=True) if key != "-"}
    year = parts["y"]
    if "Y" not in shape:
        year = full_year(year)
    try:
        if "w" in parts:
            return dt.date.fromisocalendar(year, parts["w"], 1)
        return dt.date(year, parts["q"] * 3 - 2 if "q" in parts else parts["m"], parts.get("d", 1))
    except ValueError:
        return None


def _offset_microseconds(zone: str) -> int:
    if not (found := re.search(r"([+-])(\d\d):?(\d\d)?", zone)):
        return 0 if zone else NO_OFFSET
    return int(found[1] + "1") * (int(found[2]) * 60 + int(found[3] or 0)) * 60_000_000


def _zone_with(instants: pd.DatetimeIndex, offsets: Ints) -> dt.tzinfo:
    """A zone whose clocks show these offsets, so that the forecast's times follow its daylight saving too."""
    if (offsets == offsets[0]).all():
        return dt.timezone(dt.timedelta(microseconds=int(offsets[0])))
    _, one_per_hour = np.unique(instants.to_numpy("M8[h]").view(np.int64) * 2 + (offsets > offsets.min()), True)
    sample, wanted = instants[one_per_hour], offsets[one_per_hour].astype("m8[us]")
    for name in (*LIKELY_ZONES, *sorted(zoneinfo.available_timezones())):
        zone = zoneinfo.ZoneInfo(name)
        if sample[0].astimezone(zone).utcoffset() != wanted[0].item():
            continue
        if (sample.tz_convert(zone).tz_localize(None) - sample.tz_localize(None) == wanted).all():
            return zone
    return dt.UTC
