"""Shares the difference between a forecast and one without covariates among the covariates: their Shapley values."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from itertools import permutations

import numpy as np

from ainode.analysis.covariates import covariate_names, only_covariates
from ainode.analysis.failures import Failures
from ainode.blocks import Block
from ainode.errors import InvalidInput, LimitExceeded
from ainode.series import Floats

MAX_EXACT = 4
"""Up to this many covariates are added in every order, at the cost of 2 ** n forecasts. More take 2 * n."""
MAX_COVARIATES = 16

Shares = dict[frozenset[str], dict[str, float]]


def plan_shares(series: Block) -> Shares:
    """For each set of covariates to forecast with, how much that forecast counts towards each covariate's effect.

    An effect is the mean change that adding the covariate makes, over some orders of adding them all. The changes of
    one order add up to the whole difference, so the effects do too, whichever orders are used.
    """
    names = covariate_names(series)
    if not names:
        raise InvalidInput("There is nothing to explain: name some covariates, or a country's holidays.", "explain")
    if len(names) > MAX_COVARIATES:
        raise LimitExceeded(f"At most {MAX_COVARIATES} covariates can be explained, not {len(names)}.", "explain")
    orders: Sequence[Sequence[str]] = list(permutations(names)) if len(names) <= MAX_EXACT else [names, names[::-1]]
    shares: Shares = defaultdict(lambda: dict.fromkeys(names, 0.0))
    for order in orders:
        for count, name in enumerate(order):
            shares[frozenset(order[: count + 1])][name] += 1 / len(orders)
            shares[frozenset(order[:count])][name] -= 1 / len(orders)
    return dict(shares)


async def explain(
    series: Block, shares: Shares, forecast: Floats, run: Callable[[Block], Awaitable[Floats]], failures: Failures
) -> tuple[Floats, dict[str, Floats]]:
    """The forecast without covariates, and each one's effect. `run` gives a block's point forecasts."""
    # The fallback uses no covariates, even if the model could forecast the series with fewer of them.
    unmoved = np.repeat(failures.fell_back(len(series)), series.num_targets)
    baseline, effects = forecast, {name: np.zeros_like(forecast) for name in covariate_names(series)}
    for names, weights in shares.items():
        if len(names) == len(effects):
            continue
        other = await run(await asyncio.to_thread(only_covariates, series, names))
        if unmoved.any():
            other[unmoved] = forecast[unmoved]
        baseline = baseline if names else other
        # A covariate's weights add up to 0, so subtracting `forecast` does not change its effect. It keeps a small
        # effect on a large value from being lost to rounding.
        for name, weight in weights.items():
            effects[name] += weight * (other - forecast)
    return baseline, effects
