"""A linear map with what usually surrounds it, and the plain implementation that the others are checked against."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["relu", "silu", "swiglu"]


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it has a bias, and otherwise RMSNorm, which does not centre."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class UsualInputs(NamedTuple):
    """What a map's inputs are like, after its norm but before that norm's weights."""

    mean: Tensor
    spread: Tensor
    """The standard deviation."""


@dataclass(frozen=True)
class Dense:
    """activation(weight @ norm(x) + bias), in float32 on the host.

    For `swiglu`, `weight` is the gate's rows followed by the value's, and the result is silu(gate) * value.
    """

    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    enough_bits: int = 16
    """A kernel may round the weights to this many bits: 16, 12 or 8. At 8 it may round the inputs so too."""
    sparse: bool = False
    """Whether nearly all inputs are expected to be zeros. A kernel may then skip them."""
    usual_inputs: UsualInputs | None = None
    """With these, a kernel at 8 bits can round more finely, and may leave out inputs that have next to no effect."""

    def folded_weight(self) -> Tensor:
        return self.weight if self.norm is None else self.weight * self.norm.weight

    def folded_bias(self) -> Tensor | None:
        """With `folded_weight`, this leaves the norm no parameters of its own."""
        if self.norm is None or self.norm.bias is None:
            return self.bias
        shift = self.weight @ self.norm.bias
        return shift if self.bias is None else shift + self.bias


Linear = Callable[..., Tensor]
"""`linear(x, residual=None)`: float32 [rows, inputs] to float32 [rows, outputs], plus `residual` if given."""


class StandIn:
    """Takes a tensor's place while a network is recorded. A kernel that is given one only reports the call to it."""

    def pass_through(self, kernel: object, *arguments: Any) -> Tensor:
        """A stand-in for the kernel's result."""
        raise NotImplementedError


def plain_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """LayerNorm of [rows, width]. The rows divide into equal runs, and `scale` and `shift` are [runs, width].

    If all rows share them, they may be [width].
    """
    if scale.dim() == 1:
        return F.layer_norm(x, scale.shape, scale, shift, eps)
    runs, width = scale.shape
    normal = F.layer_norm(x, (width,), eps=eps).view(runs, -1, width)
    return torch.addcmul(shift[:, None], normal, scale[:, None]).view(-1, width)


def fill_blank(h: Tensor, tokens: Tensor, vector: Tensor) -> Tensor:
    """`h`, but with `vector` for each of the tokens that is all zeros."""
    if isinstance(h, StandIn):
        return h.pass_through(fill_blank, tokens, vector)
    return torch.where(tokens.any(dim=1, keepdim=True), h, vector)


def activate(y: Tensor, activation: Activation | None) -> Tensor:
    """It may overwrite `y`."""
    if activation == "relu":
        return y.relu_()
    if activation == "silu":
        return F.silu(y.float(), inplace=True)
    if activation == "swiglu":
        gate, value = y.chunk(2, dim=-1)
        return F.silu(gate.float()).mul_(value)
    return y


class TorchLinear(ABC):
    """Only the product runs in a narrow type. Norms, activations and the residual stream stay float32."""

    def __init__(self, dense: Dense) -> None:
        self.inputs, self.activation = dense.weight.shape[1], dense.activation
        self.eps = dense.norm.eps if dense.norm else None
        self.centred = dense.norm is not None and dense.norm.bias is not None

    @abstractmethod
    def product(self, x: Tensor) -> Tensor: ...

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.eps is not None:
            x = (F.layer_norm if self.centred else F.rms_norm)(x, x.shape[-1:], eps=self.eps)
        y = activate(self.product(x), self.activation) if self.activation else self.product(x)
        return y.float() if residual is None else residual + y


class PlainLinear(TorchLinear):
    def __init__(self, dense: Dense, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(dense)
        bias = dense.folded_bias()
        self.weight = dense.folded_weight().to(device, dtype)
        self.bias = None if bias is None else bias.to(device, dtype)

    def product(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)
