"""Copies between the host and a device that do not make the host wait.

Each takes fresh pinned memory from torch's caching allocator. That allocator does not hand a block out again until
the copies that use it have finished, so any number of steps may be in flight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

DeviceArray = Tensor | NDArray[Any]
"""An array on the device. On the CPU it may be numpy's, since a step that never enters torch is quicker."""

_ALIGNMENT = 256
"""Each array of a bundle begins at a multiple of this, as a tensor of its own would. Fast kernels depend on that."""


def upload(array: DeviceArray, device: torch.device) -> Tensor:
    """On the CPU, the tensor shares the array's memory."""
    if not isinstance(array, np.ndarray):
        return array
    host = torch.from_numpy(array)
    if device.type == "cpu":
        return host
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class Bundle:
    """Arrays of any types and shapes, laid end to end so that one copy takes them all to the device."""

    def __init__(self, arrays: Sequence[NDArray[Any]]) -> None:
        self._arrays = arrays
        self.offsets = [0, *accumulate(each.nbytes + -each.nbytes % _ALIGNMENT for each in arrays)]

    def upload(self, device: torch.device) -> Tensor:
        data = np.empty(self.offsets[-1], np.uint8)
        for array, start in zip(self._arrays, self.offsets, strict=False):
            np.ndarray(array.shape, array.dtype, data, start)[...] = array
        return upload(data, device)

    def tensors(self, data: Tensor, first: int = 0) -> Iterator[Tensor]:
        """Views of `data`, the upload of this bundle or of one with the same shapes, from the array `first` on."""
        for array, start in zip(self._arrays[first:], self.offsets[first:], strict=False):
            yield data[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)


def download(tensor: DeviceArray) -> Callable[[], NDArray[Any]]:
    if isinstance(tensor, np.ndarray):
        return lambda: tensor
    if tensor.is_cpu:
        return tensor.numpy
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    # Waiting for an event, not for the stream, leaves out the steps that are launched after this one.
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return host.numpy()

    return wait
