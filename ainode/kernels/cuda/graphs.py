"""CUDA graphs: a small step is thousands of tiny kernels, and a graph launches them all at once."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ainode.kernels.cuda.retries import CaptureRetries
from ainode.kernels.kernels import Rowwise

log = logging.getLogger(__name__)

Capture = Callable[[Callable[[], Tensor]], tuple[Callable[[], None], Tensor]]
"""Records a function without running it. Gives a way to run it, and the tensor that each run fills."""

_ATTEMPTS = 3
"""A capture can fail for a passing reason, such as another model's step holding the memory that it needs."""
_NUM_STREAMS = 32
"""Torch hands out this many streams for a device, in turn."""
_capturing = threading.Lock()
_stream_owners: WeakValueDictionary[torch.cuda.Stream, CudaCapture] = WeakValueDictionary()


class CudaCapture:
    """Its graphs share one memory pool, which is freed with them. Capture the largest first: the rest fit in it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first: torch.cuda.CUDAGraph | None = None
        """Held so that its pool outlives any graph that is dropped."""

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Nothing ever runs on it. Graphs are replayed on the default stream, in order with all other work.

        No other ladder may share it. In some versions of torch, graphs from one stream share cuBLAS's workspace, and
        it is freed with the first of them to go (pytorch/pytorch#193402). Unloading a model would then break others.
        """
        for _ in range(_NUM_STREAMS):
            stream = torch.cuda.Stream(self._device)
            if _stream_owners.setdefault(stream, self) is self:
                return stream
        raise RuntimeError("other models hold all of the device's streams")

    def __call__(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        try:
            return self._capture(function)
        except torch.OutOfMemoryError:
            # During a capture, torch cannot free its cached blocks to make room. The next attempt may need them.
            torch.cuda.empty_cache()
            raise

    def _capture(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        # This avoids `torch.cuda.graph`, which waits for the whole device and empties the allocators' caches at each
        # capture, while other models may be serving.
        with _capturing, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            pool = None if self._first is None else self._first.pool()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph.replay, output


class Graph:
    """A function of tensors with fixed shapes, captured on one input and verified on another."""

    def __init__(
        self, function: Callable[..., Tensor], first: Sequence[Tensor], second: Sequence[Tensor], capture: Capture
    ) -> None:
        self._inputs = inputs = [each.clone() for each in first]
        # Running directly also loads the kernels and creates this thread's cuBLAS handle, which a capture cannot do.
        stale, expected = function(*first), function(*second)
        self._replay, self._output = capture(lambda: function(*inputs))
        error = (self(*second) - expected).norm()
        if not error <= min(0.01 * expected.norm(), 0.1 * (stale - expected).norm()):
            raise ArithmeticError("a replay on new input differs from the direct result")

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor, num_rows: int | None = None) -> Tensor:
        """The first `num_rows` of the result. A short input is padded with the rows that earlier calls left."""
        for place, each in zip(self._inputs, inputs, strict=True):
            place.narrow(0, 0, len(each)).copy_(each)
        self._replay()
        # The next replay of any graph in the pool overwrites the output. The stream runs this copy before that.
        return self._output[:num_rows].clone()


def try_capture(
    what: str, function: Callable[..., Tensor], first: Sequence[Tensor], second: Sequence[Tensor], capture: Capture
) -> Graph | None:
    """None, with a warning, if it fails every time. That says nothing about other graphs, which are still tried."""
    for _ in range(_ATTEMPTS):
        try:
            return Graph(function, first, second, capture)
        except (RuntimeError, ArithmeticError) as error:
            problem = str(error)
    log.warning("There is no CUDA graph for %s, so such steps are slower until a later try succeeds: %s", what, problem)
    return None


class GraphedRows(Rowwise):
    """Replays a function of independent rows from the smallest graph that holds them."""

    LADDER = (2, 8, 16, 32, 64, 128)
    """Numbers of rows. With more, launching the kernels costs little beside their work."""

    def __init__(self, function: Callable[..., Tensor], capture: Capture, retries: CaptureRetries) -> None:
        super().__init__(function)
        self._capture, self._retries = capture, retries
        self._graphs: dict[tuple[object, int], Graph] = {}
        self.missing: deque[tuple[Sequence[Tensor], int]] = deque()

    def warm_up(self, *example: Tensor) -> None:
        kind = _kind_of_row(example)
        self.missing.extend((example, size) for size in reversed(self.LADDER) if (kind, size) not in self._graphs)
        self._retries.capture_all(self)

    @torch.inference_mode()
    def capture(self, rung: tuple[Sequence[Tensor], int]) -> bool:
        (example, size), random = rung, torch.Generator().manual_seed(0)
        first, second = (
            [torch.randn(size, *each.shape[1:], generator=random).to(each) for each in example] for _ in range(2)
        )
        if graph := try_capture(f"{size} rows", self._function, first, second, self._capture):
            self._graphs[_kind_of_row(example), size] = graph
        return graph is not None

    def __call__(self, *inputs: Tensor) -> Tensor:
        num_rows, kind = len(inputs[0]), _kind_of_row(inputs)
        for size in self.LADDER:
            if num_rows <= size and (graph := self._graphs.get((kind, size))):
                return graph(*inputs, num_rows=num_rows)
        output: Tensor = self._function(*inputs)
        return output


def _kind_of_row(inputs: Sequence[Tensor]) -> object:
    return tuple((each.shape[1:], each.dtype) for each in inputs)
