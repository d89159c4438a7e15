"""`hierarchy`: forecasts a total for each group of series, and makes all levels add up."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ainode import notes
from ainode.analysis.failures import Failures
from ainode.analysis.hierarchy import Tree, reconcile, total_histories
from ainode.analysis.plan import ForecastPlan
from ainode.analysis.planned import PlannedBlock
from ainode.analysis.running import Progress, deadline, forecaster
from ainode.backend import Backend
from ainode.blocks import Block, Ids, Ints, Texts, offsets_of
from ainode.errors import InvalidInput, quoted
from ainode.forecasts import ForecastBlock, ForecastRequest
from ainode.options import lowered, number, parsed
from ainode.series import Floats
from ainode.tables.planning import Prepared, run_plan

if TYPE_CHECKING:
    from ainode.tables.sums import Sums

SPREAD_LEVELS = (0.1, 0.9)
SPREAD_DEVIATIONS = 2.563
"""The distance between those quantiles of a normal distribution, in standard deviations."""
BOUNDS = {"lower_bound": -np.inf, "upper_bound": np.inf}


def keys_of_ids(series: Block, hierarchy: Sequence[str]) -> Texts:
    """Plain series have no columns, so their ids are paths such as `NSW/Sydney/Holiday`."""
    paths = [(series.ids[position] or "").split("/", len(hierarchy)) for position in range(len(series))]
    width = max(len(hierarchy), len(paths[0]))
    for position, path in enumerate(paths):
        if len(path) != width or not all(path):
            wanted = "/".join([*hierarchy, "NAME"][:width])
            problem = f"With this hierarchy, every id must be a path {wanted}, but series {position} has the id"
            raise InvalidInput(f"{problem} {quoted(series.ids[position])}.", "hierarchy")
    if len(set(map(tuple, paths))) < len(paths):
        raise InvalidInput("With a hierarchy, no two series may have the same id.", "hierarchy")
    return np.array(paths, object)


class Totals:
    """`keys` has the ids of each series, those of the hierarchy first. Series with different `roots` are never added.

    The result has the series, and then the totals from the smallest up. `places` has for each of them a series that
    has its times and ids, and `depths` how many of those ids a total keeps.
    """

    def __init__(self, plan: ForecastPlan, given: Prepared, keys: Texts, roots: Ints | None = None) -> None:
        self._plan, self._given, self._keys = plan, given, keys
        self._roots = np.zeros(len(keys), np.int64) if roots is None else roots
        self.places, self.depths = np.arange(len(keys)), np.full(len(keys), keys.shape[1])
        self._upwards = np.empty(0, np.int64)
        """The tree's totals in the order of the result."""
        if plan.explain:
            raise InvalidInput("explain cannot be used with a hierarchy, which moves every forecast.", "explain")
        if given.timeline and len(set(given.timeline.cohorts[given.failures.kept(len(keys))].tolist())) > 1:
            problem = "Only series that are forecast for the same times can be added up, and these end differently."
            raise InvalidInput(f"{problem} Give them one calendar with freq, and one end.", "hierarchy")

    async def run(self, backend: Backend, request: ForecastRequest, progress: Progress | None) -> PlannedBlock:
        """Totals are made after the series' forecasts, so that they leave out the series that failed."""
        given, able = self._given, await forecaster(backend, request.model)
        options = {name: value for name, value in lowered(request.options).items() if value is not None}
        if "quantile" in options or (self._plan.sum_over and options.get("point") == "median"):
            problem = "Quantiles do not add up, so they cannot be the point forecast of a hierarchy."
            raise InvalidInput(f"{problem} Ask for them with quantiles.", "hierarchy")
        low, high = (parsed(name, number(), options[name]) if name in options else far for name, far in BOUNDS.items())

        async def forecast(some: Prepared, asked: ForecastRequest, report: Progress | None) -> _StepForecasts:
            asked, sums = replace(asked, series=some.series), None
            if self._plan.sum_over:
                from ainode.tables.sums import Sums

                sums = await asyncio.to_thread(Sums, self._plan.sum_over, asked, able, some.timeline)
                asked = sums.request
            levels = tuple(dict.fromkeys([*asked.quantiles, *(SPREAD_LEVELS if able.quantile_range else ())]))
            steps = await run_plan(backend, replace(asked, quantiles=levels), ForecastPlan(), some, report)
            return _StepForecasts(steps.made, len(asked.quantiles), sums, some.failures)

        async with deadline(request.timeout_s):
            parts = await forecast(given, request, progress)
            tree, order, summed = await asyncio.to_thread(self._sum_histories)
            # The bounds are those of one series. Only a floor that is not negative holds for their total too.
            own = {name: options[name] for name in options.keys() - BOUNDS.keys()}
            unbounded = replace(request, options=own | ({"lower_bound": low} if low >= 0 else {}))
            with notes.collected():  # Drop the notes, which would repeat those about the series.
                totals = await forecast(summed, unbounded, None)
        summed.failures.report(summed.series)
        return await asyncio.to_thread(self._add_up, tree, order, parts, totals, low, high)

    def _sum_histories(self) -> tuple[Tree, Ints, Prepared]:
        """The tree, the position of each series at its bottom, and its totals as series."""
        given, kept = self._given, np.flatnonzero(self._given.failures.kept(len(self._keys)))
        # If the hierarchy names every id, its lowest level is the series themselves.
        depth = min(len(self._plan.hierarchy), self._keys.shape[1] - 1)
        codes = np.column_stack([self._roots[kept], *map(_numbered, self._keys[kept, :depth].T)])
        ranks = np.lexsort(codes.T[::-1])
        tree, order = Tree.of(codes[ranks]), kept[ranks]
        places = order[tree.first_series()[: tree.num_totals]]
        depths = np.repeat(np.arange(depth + 1), [level.stop - level.start for level in tree.levels[:-1]])
        self._upwards = np.argsort(-depths, kind="stable")
        self.places = np.append(self.places, places[self._upwards])
        self.depths = np.append(self.depths, depths[self._upwards])

        keys = np.where(np.arange(self._keys.shape[1]) < depths[:, None], self._keys[places], "")
        series = total_histories(tree, given.series.take(order), given.failures.season)
        series = replace(series, ids=Ids(["/".join(key) for key in keys.tolist()]))
        notes.summarise(f"{len(series):,} totals of {len(order):,} series; all levels add up")
        failures = Failures("fallback" if given.failures.keep_going else "fail", given.failures.season)
        return tree, order, Prepared(series, failures, given.timeline and given.timeline.take(places))

    def _add_up(
        self, tree: Tree, order: Ints, parts: _StepForecasts, totals: _StepForecasts, low: float, high: float
    ) -> PlannedBlock:
        series, width = self._given.series, int(totals.made.series.num_targets[0])
        lines, some = series.targets_of(order), series.take(order)
        separate = np.concatenate([totals.made.values, parts.made.values[lines]])
        history = some.history.take(some.target_lines)
        never_negative = (history.count(history.values < 0) == 0).reshape(-1, width)
        by_node = separate.reshape(-1, width, *separate.shape[1:]).swapaxes(1, 2)
        spread = np.concatenate([totals.spread, parts.spread[lines]]).reshape(len(by_node), width, -1)
        made = reconcile(tree, by_node, spread, never_negative, low, high).swapaxes(1, 2).reshape(separate.shape)
        totals.made.values[:], parts.made.values[lines] = np.split(made, [len(totals.made.values)])

        first = parts.planned()
        with notes.collected():
            last = totals.planned()
        both = _joined(series, totals.made.series.take(self._upwards))
        values = np.concatenate([first.made.values, last.made.values[last.made.series.targets_of(self._upwards)]])
        # A period's total includes its actual values so far. Where a series lacks one, its totals must say so too.
        unknown = tree.sums(first.made.values[lines, 0].reshape(len(order), width, -1))[self._upwards] * 0
        values[len(first.made.values) :] += unknown.reshape(-1, 1, values.shape[-1])
        nodes, chosen = enumerate(self._upwards.tolist(), len(series)), last.made.choices
        choices = first.made.choices | {position: chosen[node] for position, node in nodes if node in chosen}
        labels = None if first.labels is None else [first.labels[place] for place in self.places.tolist()]
        whole = ForecastBlock(both, first.made.quantiles, values, choices=choices)
        return PlannedBlock(whole, first.counts[self.places], labels=labels)


class _StepForecasts:
    """Those of the series or of the totals, for each step, with the `SPREAD_LEVELS` after the quantiles asked for."""

    def __init__(self, made: ForecastBlock, num_asked: int, sums: Sums | None, failures: Failures) -> None:
        self.made, self._num_asked, self._sums, self._failures = made, num_asked, sums, failures

    @property
    def spread(self) -> Floats:
        """About a standard deviation. Without quantiles, a forecast is taken to be as uncertain as it is large."""
        if not self.made.quantiles:
            return np.abs(self.made.values[:, 0])
        low, high = (self.made.values[:, 1 + self.made.quantiles.index(level)] for level in SPREAD_LEVELS)
        return np.asarray((high - low) / SPREAD_DEVIATIONS)

    def planned(self) -> PlannedBlock:
        count = self._num_asked
        made = replace(self.made, quantiles=self.made.quantiles[:count], values=self.made.values[:, : 1 + count])
        steps = PlannedBlock(made, np.full(len(made.series), made.values.shape[-1]))
        return self._sums.total(steps, self._failures) if self._sums else steps


def _numbered(column: Texts) -> Ints:
    """In order of first appearance, so that totals come in the order of their series."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in column.tolist()], np.int64)


def _joined(series: Block, totals: Block) -> Block:
    """The targets and ids of both."""
    first, last = (each.history.take(each.target_lines) for each in (series, totals))
    num_targets = np.append(series.num_targets, totals.num_targets)
    has_target_axis = np.append(series.has_target_axis, totals.has_target_axis)
    ids = Ids([each.ids[position] for each in (series, totals) for position in range(len(each))])
    return Block(first.extended(last), offsets_of(num_targets), num_targets, has_target_axis, ids=ids)
