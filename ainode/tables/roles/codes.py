"""Numbers such as -999 that stand for a missing value."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ainode.series import Floats
from ainode.tables.columns import is_number
from ainode.tables.layout import Layout

USUAL_CODE = re.compile(
    r"-?99+(\.9+)?|-9\.9+|-(8888+|7777+|6999|999\.25)|-32768|32767|65535|-2147483648|2147483647|4294967295"
    r"|-?(1|3\.40\d*|9\.96\d*|9\.9+)e\+[23]\d"
)
"""Runs of nines, the ends of integer types, and the fill values of NetCDF and its like."""
MOST_CODES = 3


def without_codes(frame: pd.DataFrame, columns: Iterable[str], layout: Layout) -> pd.DataFrame:
    """Make the numbers in `layout.missing` NaN. Codes that are words went when the text was read."""
    codes = pd.to_numeric(pd.Series(layout.missing, dtype=object), errors="coerce").dropna().to_numpy(float)
    for name in columns if len(codes) else ():
        if is_number(frame[name]):
            values = frame[name].to_numpy(np.float64, na_value=np.nan)
            # A column of float32 holds -99.9 only roughly.
            is_code = np.isin(values, [*codes, *codes[np.abs(codes) < 1e38].astype(np.float32)])
            if is_code.any():
                frame[name] = np.where(is_code, np.nan, values)
    return frame


def likely_codes(values: Floats) -> list[str]:
    """The lowest and highest values, if they look like codes and stand apart from the rest."""
    found: list[str] = []
    while len(found) < MOST_CODES and len(values):
        ends = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        code = next((end for end in ends if _stands_apart(end, values)), None)
        if code is None:
            break
        found.append(_spelled(code))
        values = values[values != code]
    return found


def _stands_apart(end: float, values: Floats) -> bool:
    is_usual = USUAL_CODE.fullmatch(_spelled(end)) is not None
    if not is_usual and not (end < 0 and end.is_integer()):
        return False
    others = values[(values != end) & ~np.isnan(values)]
    count = np.count_nonzero(values == end)
    if not len(others):
        return is_usual and end < 0
    low, high = float(others.min()), float(others.max())
    gap, spread = low - end if end < low else end - high, high - low
    if not is_usual:
        # A code such as -1 or -200 among values that are never negative. A small negative among whole numbers does not
        # count, since it may be real: returned goods make a day's sales -1.
        return bool(count >= 3 and low >= 0 and (-end > max(5, spread / 10) or (others % 1 != 0).any()))
    if end < 0:
        return gap > spread / 2 or low >= 0
    return bool(gap > 2 * spread and gap > end / 2 and (end > 100 or count > 1))


def _spelled(value: float) -> str:
    """As it was typed, even if it was stored as float32."""
    is_narrow = abs(value) < 1e38 and float(np.float32(value)) == value and not value.is_integer()
    return (str(np.float32(value)) if is_narrow else repr(value)).removesuffix(".0")
