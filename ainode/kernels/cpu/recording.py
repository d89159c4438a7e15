"""Runs a network once on stand-ins for its tensors, to learn which compiled kernels it calls, and on what.

Any other use of a stand-in, such as in one of torch's operations, raises an error, and the network is not recorded.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ainode.kernels.attention import AttentionSpec
from ainode.kernels.cpu import InstructionSet, checked
from ainode.kernels.cpu.linear import IntegerLinear
from ainode.kernels.cpu.norm import CompiledLayerNorm
from ainode.kernels.linear import StandIn, fill_blank

log = logging.getLogger(__name__)

ValueKind = Literal["input", "linear", "sparse_linear", "attention", "layer_norm", "take_wanted", "fill_blank"]


@dataclass(eq=False)
class Value(StandIn):
    """Stands in for a float32 tensor, and says how it is made."""

    recorder: Recorder
    kind: ValueKind
    width: int
    only_wanted: bool = False
    """Whether it has a row for each wanted token, or else for each token."""
    x: Value | None = None
    other: Value | None = None
    constants: Sequence[IntegerLinear | Tensor] = ()
    layer: int = 0
    eps: float = 0

    def __post_init__(self) -> None:
        self.recorder.values.append(self)

    def __getitem__(self, index: object) -> Value:
        _require(index is self.recorder.wanted and not self.only_wanted)
        return Value(self.recorder, "take_wanted", self.width, True, self)

    def pass_through(self, kernel: object, *arguments: Any) -> Any:
        if isinstance(kernel, IntegerLinear):
            return _linear(kernel, self, *arguments)
        if isinstance(kernel, CompiledLayerNorm):
            return _layer_norm(self, *arguments)
        _require(kernel is fill_blank)
        return _fill_blank(self, *arguments)


class Recorder:
    """It keeps the values in the order of their making, and stands in for the `Attention`."""

    def __init__(self, spec: AttentionSpec, instructions: InstructionSet) -> None:
        self.values: list[Value] = []
        self.wanted, self.instructions, self._width = object(), instructions, spec.width

    def __call__(self, qkv: Value, layer: int = 0, only_wanted: bool = False) -> Value:
        _require(qkv.width == 3 * self._width and not qkv.only_wanted and layer >= 0)
        return Value(self, "attention", self._width, only_wanted, qkv, layer=layer)


def record(
    network: Callable[..., Any], spec: AttentionSpec, num_features: int, instructions: InstructionSet
) -> list[Value] | None:
    """Its input, each value that it makes, and last its output. None if it does more than call these kernels."""
    recorder = Recorder(spec, instructions)
    try:
        output = network(Value(recorder, "input", num_features), recorder)
        _require(output is recorder.values[-1] and output.kind != "input")
    except Exception as error:  # If the network itself is at fault, its first real call raises the error again.
        log.debug("A network will call its kernels one by one, since it cannot be recorded: %s", repr(error))
        return None
    finally:
        # The values refer to the recorder, and that cycle would keep the weights alive until the next collection.
        values, recorder.values = recorder.values, []
    return values


def _linear(linear: IntegerLinear, x: Value, residual: Value | None) -> Value:
    _require(x.width == linear.inputs and linear.instructions == x.recorder.instructions)
    _require(residual is None or (residual.width, residual.only_wanted) == (linear.outputs, x.only_wanted))
    return Value(x.recorder, linear.packed.values["kernel"], linear.outputs, x.only_wanted, x, residual, [linear])


def _layer_norm(x: Value, scale: Tensor, shift: Tensor, eps: float) -> Value:
    vectors = [checked(each[None], 1, x.width) for each in (scale, shift)]
    return Value(x.recorder, "layer_norm", x.width, x.only_wanted, x, None, vectors, eps=eps)


def _fill_blank(h: Value, tokens: Value, vector: Tensor) -> Value:
    _require(h.only_wanted == tokens.only_wanted)
    return Value(h.recorder, "fill_blank", h.width, h.only_wanted, h, tokens, [checked(vector[None], 1, h.width)])


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("this call cannot be recorded")
