"""Undoes the SDK's mix-up of columns in a forecast that has both `hist_exog_list` and `date_features`.

The protocol says that `X_future` continues the first rows of `X`. But the SDK appends the date features to both after
it has put the historic columns in place:

    X         known ahead, historic, date features
    X_future  known ahead,           date features

A request does not say how many date features it has. So they are recognised by their values, from the calendar.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import msgspec
import numpy as np

from ainode.blocks import Ints, Lines
from ainode.errors import InvalidInput
from ainode.series import Floats

NUM_COMPARED = 1000
"""The most points of the history, and of the horizon, that are looked at."""
MANY_FLAGS = 5
"""The SDK adds a 0/1 column for each holiday. This many in a row are taken for holidays even if their futures are all
0, which would fit any other column too."""
CALENDAR_FIELDS = (
    *("year", "quarter", "month", "day", "dayofyear", "weekday", "days_in_month"),
    *("hour", "minute", "second", "microsecond"),
)


def rows_known_ahead(
    targets: Lines,
    past: Sequence[Floats],
    future: Sequence[Floats],
    num_known: int,
    starts: msgspec.Raw,
    freq: str | None,
    num_dates: int | None,
) -> list[int]:
    """Which `num_known` of the numeric rows in `past` are known ahead. `num_dates` is the caller's own count.

    `future` is empty in the second request of `add_history`, whose rows are in the same order as the first one's.
    """
    if num_dates is not None and num_dates > num_known:
        problem = f"num_date_features is {num_dates}, but only {num_known} numeric columns are known ahead."
        raise InvalidInput(problem, "num_date_features")
    if num_dates is None and 0 < num_known < len(past):
        longest = int(targets.lengths.argmax())
        histories = [Lines(row, targets.starts, targets.lengths)[longest][-NUM_COMPARED:] for row in past]
        futures = [row.reshape(len(targets), -1)[longest, :NUM_COMPARED] for row in future]
        num_points = len(histories[0]) + (len(futures[0]) if futures else 0)
        first = int(targets.lengths[longest]) - len(histories[0])
        # Only whole numbers can be from the calendar, and checking that spares most requests the import of pandas.
        may_match = any(not (row % 1).any() for row in histories[len(past) - num_known :])
        calendar = _calendar(starts, longest, freq, first + np.arange(num_points)) if may_match else []
        num_dates = _count(histories, futures, calendar) if futures else _count_last(histories, calendar, num_known)
    num_dates = num_dates or 0
    return [*range(num_known - num_dates), *range(len(past) - num_dates, len(past))]


def _count(histories: Sequence[Floats], futures: Sequence[Floats], calendar: Sequence[Floats]) -> int:
    """How many futures are date features. They come last, starting at the first one that continues a later row."""
    shift = len(histories) - len(futures)

    def continues(row: int, place: int) -> bool:
        return _is_in(np.append(histories[row], futures[place]), calendar)

    def may_be_chance(place: int) -> bool:
        """A constant 0 or 1 can match the calendar by chance: the hour of daily data is 0, and January is 1."""
        return _is_constant_flag(histories[place + shift]) and bool(np.isin(futures[place], histories[place]).all())

    misplaced = [
        place for place in range(len(futures)) if continues(place + shift, place) and not continues(place, place)
    ]
    first = next((place for place in misplaced if not may_be_chance(place)), len(futures))
    while first < len(futures) and first - 1 in misplaced:
        first -= 1
    if _looks_misplaced(histories, futures[:first], shift, calendar):
        raise InvalidInput(
            "With both hist_exog_list and date_features, the SDK pairs futures with the wrong columns. This request"
            " seems to have date features that cannot be recognised from the calendar. Say how many columns"
            " date_features adds, or 0, as in model_parameters={'num_date_features': 2}.",
            "date_features",
        )
    return len(futures) - first


def _count_last(histories: Sequence[Floats], calendar: Sequence[Floats], num_known: int) -> int:
    """How many of the last rows are fields of the calendar."""
    count = next((n for n in range(num_known) if not _is_in(histories[-1 - n], calendar)), num_known)
    return 0 if all(map(_is_constant_flag, histories[len(histories) - count :])) else count


def _looks_misplaced(
    histories: Sequence[Floats], futures: Sequence[Floats], shift: int, calendar: Sequence[Floats]
) -> bool:
    """Whether the last futures look like date features that the calendar lacks: counters, holidays' flags or waves.

    Each must fit the row that lies `shift` further on, and one of them must not fit the row that it is paired with.
    """
    for count, place in enumerate(reversed(range(len(futures))), 1):
        future, paired, later = futures[place], np.nan_to_num(histories[place]), histories[place + shift]
        moved, is_new = np.append(later, future), not np.isin(future, paired).all()
        if _is_flag(moved):
            misfit = not _is_flag(paired) and (is_new or count >= MANY_FLAGS)
        elif _is_in(later, calendar):
            return False  # `later` is a calendar field, and `_count` would have recognised its true future.
        elif _ticks_like_a_clock(moved):
            misfit = not _ticks_like_a_clock(np.append(paired, future))
        elif np.abs(moved).max() <= 1:
            repeats = np.isin(future.round(4), later.round(4)).all()
            misfit = bool(np.abs(paired).max() > 1 and is_new and (repeats or future.min() < paired.min()))
        else:
            return False
        if misfit:
            return True
    return False


def _is_flag(line: Floats) -> bool:
    return bool(((line == 0) | (line == 1)).all())


def _ticks_like_a_clock(line: Floats) -> bool:
    """Whole numbers that rise by regular steps, and now and then start again."""
    steps = np.diff(line)
    rises = steps[steps > 0]
    return not (line % 1).any() and len(np.unique(rises)) <= 3 and len(rises) > 2 * (len(steps[steps < 0]) + 1)


def _is_constant_flag(line: Floats) -> bool:
    return bool((line == 0).all() or (line == 1).all())


def _is_in(line: Floats, calendar: Sequence[Floats]) -> bool:
    return any(np.array_equal(line, field[: len(line)]) for field in calendar)


def _calendar(starts: msgspec.Raw, series: int, freq: str | None, steps: Ints) -> list[Floats]:
    """Each field of the calendar at these steps from a series' start. There are none if its times are not known."""
    import pandas as pd

    from ainode.tables.times.frequency import DAY, parse_frequency

    with suppress(ValueError, TypeError, IndexError, OverflowError):
        start = np.datetime64(pd.Timestamp(msgspec.json.decode(starts, type=list[str])[series]).tz_localize(None), "us")
        frequency, micros = parse_frequency(freq or ""), int(start.astype(np.int64))
        times = micros + frequency.step * steps
        if frequency.counts_days:
            ticks = frequency.ticks(np.array([micros // DAY])) + frequency.step * steps
            times = DAY * frequency.days(ticks) + micros % DAY
        index = pd.DatetimeIndex(times.astype("M8[us]"))
        # Polars counts weekdays from 1.
        others = (index.weekday + 1, index.isocalendar().week, index.isocalendar().year)
        return [
            np.asarray(field, np.float64) for field in (*(getattr(index, name) for name in CALENDAR_FIELDS), *others)
        ]
    return []
