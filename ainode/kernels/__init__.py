"""Linear maps and attention for each device and precision."""

from ainode.kernels.attention import Attention, AttentionSpec, GroupAttention
from ainode.kernels.kernels import Kernels, PackedNetwork, Rowwise, plain_kernels
from ainode.kernels.linear import Linear, Norm
from ainode.kernels.probe import choose_kernels
from ainode.kernels.slab import NO_SLOT, Slab
from ainode.kernels.spans import Groups, Spans
from ainode.kernels.transfer import DeviceArray

__all__ = [
    "NO_SLOT",
    "Attention",
    "AttentionSpec",
    "DeviceArray",
    "GroupAttention",
    "Groups",
    "Kernels",
    "Linear",
    "Norm",
    "PackedNetwork",
    "Rowwise",
    "Slab",
    "Spans",
    "choose_kernels",
    "plain_kernels",
]
