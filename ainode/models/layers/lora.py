"""Runs LoRA adapters on a loaded model's weights. The series of many adapters, and of the base, share one step.

The base model itself is never changed. A step with adapters runs on a copy of its layers, in which each linear map
makes one product for all tokens, and then adds each adapter's low-rank update to that adapter's tokens.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Protocol, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ainode.blocks import Bools, offsets_of
from ainode.kernels import DeviceArray, Kernels, PackedNetwork, Spans
from ainode.kernels.linear import activate
from ainode.kernels.low_rank import Factors, Update
from ainode.kernels.updates import make_update, without_activation
from ainode.models.base import BlockModel, BlockRowT, Checkpoint
from ainode.models.layers.hidden_units import sort_units
from ainode.models.layers.weights import HiddenUnits, NamedMap, Weights
from ainode.models.peft import factor_names
from ainode.models.task import TaskBlock

Run = tuple["LoraAdapter", int, int]
"""An adapter, and the start and stop of some neighbouring tokens that are its own."""
NetworkCall = Callable[..., tuple[DeviceArray, Sequence[DeviceArray]]]


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    updates: dict[int, Update]
    """By the place of their linear map in `Adaptable.maps`."""

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self.updates.values())


class RowOfLines(Protocol):
    tasks: TaskBlock
    num_lines: int


class Routing:
    """Tells the linear maps which of their input's rows belong to which adapter, in the pass that is under way."""

    def __init__(self, adapters: Mapping[str, LoraAdapter]) -> None:
        self._adapters = adapters
        self._runs: dict[int, list[Run]] = {}

    def runs(self, num_tokens: int) -> Sequence[Run]:
        """A map is given either all tokens or only the wanted ones, so their number says which.

        Attention across variates puts the tokens in another order, but moves none out of its series.
        """
        return self._runs[num_tokens]

    def run(
        self, network: PackedNetwork, keys: Sequence[str], tokens: NDArray[Any], spans: Spans, *more: Any, **named: Any
    ) -> tuple[DeviceArray, Sequence[DeviceArray]]:
        """Call the network. `keys` has each sequence's adapter, or an empty string for the base."""
        groups = [(key, len(list(alike))) for key, alike in groupby(keys)]
        firsts = offsets_of(np.array([count for _, count in groups]))
        try:
            for counts in spans.lengths, spans.num_wanted:
                bounds = offsets_of(counts)[firsts].tolist()
                self._runs[bounds[-1]] = [
                    (self._adapters[key], bounds[index], bounds[index + 1])
                    for index, (key, _) in enumerate(groups)
                    if key
                ]
            return network(tokens, spans, *more, **named)
        finally:
            self._runs.clear()


class AdaptedLinear:
    def __init__(self, index: int, base: NamedMap, runs: Callable[[int], Sequence[Run]]) -> None:
        self._index, self._linear, self._activation, self._runs = index, base.linear, base.activation, runs
        self._bare = without_activation(base.linear, base.activation) if base.activation else None
        self._num_units = base.units.count if base.units else 0

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        index = self._index
        runs = [(own, start, stop) for each, start, stop in self._runs(x.shape[0]) if (own := each.updates.get(index))]
        bare = self._bare if runs else None
        # The base's maps leave out the ReLU's units that are never active. An adapter may activate them, so their
        # columns are added back at the end, as zeros.
        if bare:
            y = _widened(bare(x).contiguous(), self._num_units)
        elif self._num_units:
            y = self._linear(x[:, : cast(Any, self._linear).inputs], residual)
            x = _widened(x, self._num_units) if runs else x
        else:
            y = self._linear(x, residual)
        for update, start, stop in runs:
            update.add(x, y, start, stop)
        if bare is None:
            return y
        y = activate(y, self._activation)
        return y if residual is None else residual + y


class Adaptable(BlockModel[BlockRowT]):
    """A model that takes adapters. Its architecture's `adaptable_modules` says which maps they may change."""

    kernels: Kernels
    network: PackedNetwork
    maps: Sequence[NamedMap]
    _routing: Routing | None = None

    @abstractmethod
    def replace_layers(self, adapted: Callable[[Any], Any]) -> None:
        """On a copy of the model: replace whatever holds linear maps by `adapted` of it, and make a new network.

        The network shares the old one's KV state. It is never warmed up, so on a GPU it runs without graphs.
        """

    def load_adapter(self, checkpoint: Checkpoint) -> LoraAdapter:
        assert checkpoint.base is not None
        own, base, updates = Weights(checkpoint.weights), Weights(checkpoint.base.weights), {}
        for index, each in enumerate(self.maps):
            pairs = [_read_factors(own, module, checkpoint.scales.get(module)) for module in each.modules]
            if each.units and pairs[0]:
                pairs = [_in_unit_order(pairs[0], each, each.units, base)]
            if factors := _chained(each.modules, pairs, base) if each.chained else _side_by_side(pairs):
                updates[index] = make_update(self.kernels, each.linear, factors, each.norm)
        return LoraAdapter(updates)

    def with_adapter(self, adapter: LoraAdapter) -> Self:
        """A model on the same weights that runs every row with this adapter."""
        model = self._copy(lambda num_tokens: [(adapter, 0, num_tokens)])
        model.prefix_cache = None
        return model

    def with_adapters(self, adapters: Mapping[str, LoraAdapter]) -> Self:
        """A model on the same weights that runs each row with the adapter that its question names, or with none."""
        routing = Routing(adapters)
        model = self._copy(routing.runs)
        model._routing = routing
        return model

    def network_for(self, rows: Iterable[RowOfLines], lines: Bools | None = None) -> NetworkCall:
        """The network, for one pass over these rows' lines in order, or over the chosen `lines` among them."""
        if self._routing is None:
            return self.network
        keys = [key for row in rows for key in [row.tasks.question.adapter] * row.num_lines]
        if lines is not None:
            keys = [keys[line] for line in np.flatnonzero(lines).tolist()]
        return partial(self._routing.run, self.network, keys)

    def _copy(self, runs: Callable[[int], Sequence[Run]]) -> Self:
        # `deepcopy` takes what its memo holds for an object in place of a copy, so no matrix is copied.
        memo = {id(each.linear): AdaptedLinear(index, each, runs) for index, each in enumerate(self.maps)}
        model = copy(self)
        model.replace_layers(lambda layers: deepcopy(layers, memo))
        return model


def _read_factors(weights: Weights, module: str, scale: float | None) -> Factors | None:
    down, up = factor_names(module)
    return None if scale is None else Factors(weights[down], weights[up] * scale)


def _in_unit_order(factors: Factors, named: NamedMap, units: HiddenUnits, base: Weights) -> Factors:
    order, _ = sort_units(*base.maps_around(units))
    if named.modules == (units.hidden,):
        return Factors(factors.down, factors.up[order])
    return Factors(factors.down[:, order], factors.up)


def _widened(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.shape[1])) if x.shape[1] < width else x


def _side_by_side(pairs: Sequence[Factors | None]) -> list[Factors]:
    """For modules of one size whose outputs lie side by side."""
    return [Factors(pair.down, pair.up, place * len(pair.up)) for place, pair in enumerate(pairs) if pair]


def _chained(modules: Sequence[str], pairs: Sequence[Factors | None], base: Weights) -> list[Factors]:
    """For the product of two modules: (P + p)(Q + q) = PQ + Pq + p(Q + q), where p and q are their updates."""
    (outer_name, inner_name), (outer, inner) = modules, pairs
    downs, ups = [], []
    if inner:
        downs.append(inner.down)
        ups.append(base[f"{outer_name}.weight"] @ inner.up)
    if outer:
        through = outer.down @ base[f"{inner_name}.weight"]
        downs.append(through + outer.down @ inner.up @ inner.down if inner else through)
        ups.append(outer.up)
    return [Factors(torch.cat(downs), torch.cat(ups, dim=1))] if downs else []
