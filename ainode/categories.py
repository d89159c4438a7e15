"""Turns covariates that are text, categories or booleans into numbers, as the `chronos-forecasting` package does.

A category's code is its place among the categories in sorted order. NaN is the code of a missing value.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.float64]

_HUGE, _HUGE_UNIT = 1e280, 2.0**64
"""A target with values beyond this is summed in a larger unit, or its sum could overflow. That rounds nothing."""


def encode(
    targets: NDArray[np.float64], past: Codes, future: Codes, known: Codes | None = None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The numbers for one covariate of one series, whose `targets` are [targets, length]. Only the past decides them.

    Beside one target, a category stands for the mean of the target where it occurred, with the series' own mean
    counted as one more occurrence. Beside several, it stands for its place among the `known` codes, which by default
    are those in `past`. Either way, being missing is a category of its own.
    """
    known = np.unique(past[~np.isnan(past)]) if known is None else known
    missing, unseen = len(known), len(known) + 1

    def slots(codes: Codes) -> NDArray[np.int64]:
        return np.where(np.isnan(codes), missing, np.where(np.isin(codes, known), known.searchsorted(codes), unseen))

    past_slots = slots(past)
    if len(targets) > 1:
        numbers = np.append(np.arange(unseen), np.nan)
    else:
        observed = np.isfinite(targets[0])
        values, where = targets[0][observed], past_slots[observed]
        unit = _HUGE_UNIT if (abs(values) > _HUGE).any() else 1.0
        values /= unit
        mean = values.mean() if len(values) else 0.0
        shifts = np.bincount(where, values - mean, unseen + 1) / (1 + np.bincount(where, None, unseen + 1))
        numbers = (mean + shifts) * unit
    return numbers[past_slots], numbers[slots(future)]


def encode_many(
    target: NDArray[np.float64], labels: NDArray[np.float64], owners: NDArray[np.int64], several: NDArray[np.bool_]
) -> tuple[Codes, NDArray[np.float64]]:
    """The code and the number of each label, for many series at once. The numbers are exactly those of `encode`.

    `labels` has the pasts of all series end to end, and then their futures. They may be any floats that sort as the
    categories do. `owners` has each label's series, and `target` the value beside each label of the past. `several`
    says for each series whether it has several targets, in which case its part of `target` is not used.
    """
    # A category is one label in one series, so series share none. Sorting puts each series' missing one last.
    distinct = np.unique(labels)
    keys, slots = np.unique(owners * len(distinct) + distinct.searchsorted(labels), return_inverse=True)
    series, is_missing = keys // len(distinct), np.isnan(distinct[keys % len(distinct)])
    firsts, past_slots = series.searchsorted(series), slots[: len(target)]
    codes = np.where(is_missing, np.nan, np.arange(len(keys)) - firsts)

    is_known = (np.bincount(past_slots, None, len(keys)) > 0) & ~is_missing
    num_before: NDArray[np.intp] = np.cumsum(is_known) - is_known
    places = np.where(is_known | is_missing, num_before - num_before[firsts], np.nan)

    observed = np.isfinite(target) & ~several[owners[: len(target)]]
    values, where = target[observed], past_slots[observed]
    units = np.where(np.bincount(series[where], abs(values) > _HUGE, len(several)), _HUGE_UNIT, 1.0)[series]
    values /= units[where]
    means = _means(values, np.bincount(series[where], None, len(several)))[series]
    shifts = np.bincount(where, values - means[where], len(keys)) / (1 + np.bincount(where, None, len(keys)))
    return codes[slots], np.where(several[series], places, (means + shifts) * units)[slots]


def _means(values: NDArray[np.float64], counts: NDArray[np.intp]) -> NDArray[np.float64]:
    """The mean of each run of values with these lengths, or 0 for an empty run.

    Runs of equal length are averaged as the rows of a matrix, because only that rounds as `mean` does on a run alone.
    """
    means, starts = np.zeros(len(counts)), np.cumsum(counts) - counts
    for count in np.unique(counts[counts > 0]).tolist():
        runs = np.flatnonzero(counts == count)
        means[runs] = values[starts[runs, None] + np.arange(count)].mean(axis=1)
    return means
