"""Times that are spread over several columns: a year and a month, a date and an hour, and so on."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ainode.series import Floats
from ainode.tables.columns import is_number
from ainode.tables.times.dates import MONTH_NUMBERS, clock_microseconds, full_year
from ainode.tables.times.frequency import DAY, HOUR, SECOND

NAMES = {
    "year": "year yr yy yyyy jahr ano año anno annee année jaar",
    "quarter": "quarter qtr q quartal trimestre",
    "month": "month mo mon mm mth mnth monat mes mois mese maand",
    "week": "week wk w weeknum weekofyear epiweek woche kw semana semaine",
    "day_of_year": "doy dayofyear yearday yday jday julianday",
    "day": "day dy dd da d dom dayofmonth date tag dia día jour giorno dag",
    "hour": "hour hr hh h he hourending hourofday time hhmm hrmn stunde hora heure uhrzeit",
    "minute": "minute min mn mi mm",
    "second": "second sec ss",
}
LIMITS = {
    "year": (1, 9999),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (1, 53),
    "day_of_year": (1, 366),
    "day": (1, 31),
    "minute": (0, 59),
    "second": (0, 60),
}
FINER = {
    "year": ("day_of_year", "month", "week", "quarter", "day"),
    "month": ("day",),
    "week": ("day",),
    "day_of_year": ("hour",),
    "day": ("hour",),
    "date": ("hour",),
    "hour": ("minute",),
    "minute": ("second",),
}
"""The units that can follow each unit, the most useful first."""
MARKED = {
    "month": r"M\d\d?|" + "|".join(MONTH_NUMBERS),
    "quarter": r"Q0?\d",
    "week": r"W\d\d?",
    "hour": r"\d\d?:\d\d.*",
}
"""Values that show their unit themselves."""
SAMPLE_ROWS = 2000

Parts = dict[str, str]
"""The column of each unit, the coarsest first. It starts with `year` or with `date`."""


def is_named(name: object, unit: str) -> bool:
    """Whether a name such as `MO`, `Month No.` or `arrival_month` means the unit."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*", str(name))]
    words = [word for word in words if word not in ("no", "nr", "num", "number", "name", "utc", "gmt", "lst")]
    known = NAMES[unit].split()
    endings = ("".join(words[at:]) for at in range(1, len(words)) if words[at - 1] not in ("of", "per"))
    is_count = re.search(r"\d", str(name)) is not None
    return not is_count and ("".join(words) in known or any(len(end) > 2 and end in known for end in endings))


def is_unnamed(name: object) -> bool:
    return re.fullmatch(r"(column )?\d{1,3}", str(name)) is not None


def finer_parts(frame: pd.DataFrame, parts: Parts, free: Sequence[str]) -> Parts:
    """Add the columns whose names or values show that they refine the time."""
    sample = frame.head(SAMPLE_ROWS)
    for unit in FINER.get(list(parts)[-1], ()):
        for name in (name for name in free if name not in parts.values()):
            if not (is_named(name, unit) or _is_marked(sample[name], unit)):
                continue
            values = part_values(sample[name], unit)
            if unit == "day" and "year" in parts and len(parts) == 1:
                # A day that follows a year directly is a day of the year, if it goes beyond 31.
                unit, values = "day_of_year", part_values(sample[name], "day_of_year")
                if not (values > 31).any():
                    continue
            if np.isnan(values).mean() > 0.2 or (unit == "day" and "week" in parts and np.nanmax(values) > 7):
                continue
            found = finer_parts(frame, parts | {unit: name}, free)
            if unit == "month" and "day" not in found and (weekly := _by_week(frame, parts, free)):
                return weekly
            return found
    return parts


def counted_parts(frame: pd.DataFrame, parts: Parts, columns: Sequence[str], every: bool) -> Parts:
    """Add columns in the order given, each as the unit that its range suggests.

    Unless `every` one is wanted, it must also count like a calendar, and be needed to tell the rows apart.
    """
    for name in columns:
        last = list(parts)[-1]
        fitting = [unit for unit in FINER.get(last, ()) if not np.isnan(part_values(frame[name], unit)).any()]
        if last == "year":
            fitting = [unit for unit in ("quarter", "month", "week", "day_of_year") if unit in fitting]
            if "quarter" in fitting and (frame[parts["year"]].nunique() == 1 or name != columns[-1]) and every:
                fitting.remove("quarter")
        unit = next((unit for unit in fitting if is_named(name, unit)), next(iter(fitting), None))
        if unit is None or not (every or _is_needed(frame, parts, name, unit)):
            break
        parts = parts | {unit: name}
    return parts


def counts_like_calendar(values: Floats) -> bool:
    """Whether whole numbers run from 0 or 1 to where months, weeks, days or hours end."""
    seen = np.unique(values)
    ends = (12, 23, 24, 31, 47, 48, 52, 53, 95, 96, 365, 366)
    return len(seen) > 0 and seen[0] in (0, 1) and seen[-1] in ends and len(seen) == seen[-1] - seen[0] + 1


def part_values(column: pd.Series, unit: str) -> Floats:
    """The numbers of a part, or NaN where one is not valid. Those of `hour` are microseconds since midnight."""
    codes, distinct = pd.factorize(column)
    if unit == "hour":
        numbers = _clocks([str(value).removesuffix(".0") for value in distinct])
    else:
        numbers = np.array([_number(str(value), unit) for value in distinct], float)
        numbers[(numbers < LIMITS[unit][0]) | (numbers > LIMITS[unit][1])] = np.nan
    return np.asarray(np.append(numbers, np.nan)[codes])


def joined(values: Mapping[str, Floats], dates: pd.DatetimeIndex | None = None) -> pd.DatetimeIndex:
    """The times that `part_values` spell, with NaT for one that does not exist. `dates` takes the place of a year."""
    valid = ~np.isnan(sum(values.values()))
    part = {unit: np.where(valid, numbers, 1).astype(np.int64) for unit, numbers in values.items()}
    clock = part.get("hour", 0) + (60 * part.get("minute", 0) + part.get("second", 0)) * SECOND
    if dates is not None:
        return pd.DatetimeIndex((dates + pd.to_timedelta(clock, unit="us").as_unit("us")).where(valid))
    years = (part["year"] - 1970).astype("M8[Y]")
    if "week" in part:
        fourth = years.astype("M8[D]").view(np.int64) + 3  # January 4 is always in ISO week 1.
        monday = fourth - (fourth + 3) % 7 + 7 * (part["week"] - 1)
        valid &= (monday + 3).view("M8[D]").astype("M8[Y]") == years
        days = monday + part.get("day", 1) - 1
    else:
        months = part.get("month", 3 * part.get("quarter", 1) - 2)
        periods = years if "day_of_year" in part else years.astype("M8[M]") + np.asarray(months - 1).astype("m8[M]")
        days = periods.astype("M8[D]").view(np.int64) + part.get("day_of_year", part.get("day", 1)) - 1
        valid &= days.view("M8[D]").astype(periods.dtype) == periods
    return pd.DatetimeIndex(np.where(valid, (days * DAY + clock).view("M8[us]"), np.datetime64("NaT", "us")))


def _by_week(frame: pd.DataFrame, parts: Parts, free: Sequence[str]) -> Parts | None:
    """A week is finer than a month without a day."""
    for name in (name for name in free if is_named(name, "week")):
        if (part_values(frame[name].head(SAMPLE_ROWS), "week") > 6).any():
            return parts | {"week": name}
    return None


def _is_needed(frame: pd.DataFrame, parts: Parts, name: str, unit: str) -> bool:
    sample = frame.head(SAMPLE_ROWS)
    coarser = sample[list(parts.values())]
    if not coarser.duplicated().any():
        return False
    values = part_values(sample[name], unit)
    changes = np.diff(values)[~coarser.ne(coarser.shift()).any(axis=1).to_numpy()[1:]]
    changes = changes[changes != 0]
    is_regular = not len(changes) or (changes == np.median(changes)).mean() > 0.9
    reaches_end = list(parts)[-1] != "year" or coarser.nunique().max() == 1 or values.max() >= LIMITS[unit][1] * 0.98
    return bool(is_regular and reaches_end)


def _is_marked(column: pd.Series, unit: str) -> bool:
    if unit not in MARKED or column.dtype.kind not in "OU" or is_number(column):
        return False
    return all(re.fullmatch(MARKED[unit], str(value), re.IGNORECASE) for value in column.head(20))


def _number(text: str, unit: str) -> float:
    text = text.strip().lower().removesuffix(".0")
    if unit == "month" and text.rstrip(".") in MONTH_NUMBERS:
        return MONTH_NUMBERS[text.rstrip(".")]
    if not (found := re.fullmatch(rf"(?:{NAMES[unit].replace(' ', '|')}|{unit[0]})? ?([0-9]{{1,4}})", text)):
        return np.nan
    return full_year(int(found[1])) if unit == "year" and len(found[1]) <= 2 else int(found[1])


def _clocks(texts: list[str]) -> Floats:
    """Times of day, hours, the numbers of a day's half or quarter hours, or numbers such as 930 for 9:30."""
    if not all(re.fullmatch("[0-9]{1,4}", text) for text in texts) or max(map(int, texts), default=0) <= 25:
        return np.array([clock_microseconds(re.sub(r"\s*-\s*\d\d?:\d\d$", "", text)) for text in texts], float)
    numbers = np.array(texts, float)
    if len(numbers) in (48, 96) and numbers.min() <= 1 and np.ptp(numbers) == len(numbers) - 1:
        return np.asarray((numbers - numbers.min()) * (DAY // len(numbers)))
    hours, minutes = np.divmod(numbers, 100)
    return np.where(
        (hours <= 24) & (minutes < 60) & (numbers.max() >= 100), (hours + minutes / 60) * HOUR, np.nan
    ).round()
