"""Linear maps and attention for each device and precision."""

from ainode.kernels.attention import Attention, AttentionSpec, Span
from ainode.kernels.kernels import Kernels, plain_kernels
from ainode.kernels.linear import Linear, Norm
from ainode.kernels.probe import choose_kernels

__all__ = ["Attention", "AttentionSpec", "Kernels", "Linear", "Norm", "Span", "choose_kernels", "plain_kernels"]
