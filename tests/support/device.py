"""Runs the GPU's code on the CPU, and counts what a step asks of its device.

Only what needs a GPU is replaced: torch's two fused attention operators get a plain CPU implementation, and a
recording of torch's operations stands in for a CUDA graph.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ainode.blocks import ranges
from ainode.kernels import Spans, plain_kernels
from ainode.kernels.cuda.network import GpuKernels
from ainode.kernels.cuda.probe import with_fused_attention
from ainode.kernels.linear import PlainLinear

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPUS = [pytest.param(f"cuda:{index}", marks=needs_gpu) for index in range(max(1, torch.cuda.device_count()))]

READS = {"numpy", "item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__", "__array__"}
"""On a GPU, each of these makes the host wait for the device."""


def spans_of(lengths, num_wanted=1, num_past=None, slots=None):
    lengths = np.array(lengths)
    past = None if num_past is None else np.array(num_past)
    positions = ranges(np.zeros_like(lengths) if past is None else past, lengths)
    return Spans(lengths, np.minimum(num_wanted, lengths), positions, past, slots)


@dataclass
class Counts:
    operations: Counter = field(default_factory=Counter)
    """How often each torch operator ran."""
    reads: int = 0
    """Of tensors' values by the host."""

    @property
    def num_uploads(self):
        """Tensors made from host data, each of which a GPU would need a copy of."""
        return self.operations["aten.lift_fresh.default"]


@contextmanager
def counting():
    """`with counting() as counts:` counts this thread's work. Compare the `Counts` of few rows and of many."""
    counts = Counts()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            # Torch turns a slice that happens to cover a whole axis into an alias.
            counts.operations[str(function).replace("alias.default", "slice.Tensor")] += 1
            return function(*args, **(kwargs or {}))

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts.reads += function.__name__ in READS
            return function(*args, **(kwargs or {}))

    with Operations(), Reads():
        yield counts


def plain_varlen(q, k, v, query_offsets, key_offsets, max_queries, max_keys, causal, scale):
    """As strict about its arguments as the fused kernels are. What they leave undefined, it fills with NaN."""
    assert q.dtype == k.dtype == v.dtype
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert all(x.shape[2] % 8 == 0 and x.stride(2) == 1 and x.stride(0) % 8 == 0 for x in (q, k, v))
    assert all(x.data_ptr() % 16 == 0 for x in (q, k, v))
    output = torch.full(q.shape, torch.nan, dtype=q.dtype)
    for queries, keys in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        num_queries, num_keys = queries[1] - queries[0], keys[1] - keys[0]
        assert 0 <= num_queries <= max_queries
        assert num_queries <= num_keys <= max_keys
        if num_queries:
            scores = scale * torch.einsum("qhd,khd->hqk", q[slice(*queries)].float(), k[slice(*keys)].float())
            if causal:
                scores += torch.full((num_queries, num_keys), -torch.inf).triu(num_keys - num_queries + 1)
            output[slice(*queries)] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), v[slice(*keys)].float())
    return output


def _flash(q, k, v, query_offsets, key_offsets, max_queries, max_keys, dropout, causal, debug, *, scale):
    assert q.dtype in (torch.float16, torch.bfloat16)
    output = plain_varlen(q, k, v, query_offsets, key_offsets, max_queries, max_keys, causal, scale)
    return output, *(torch.empty(0) for _ in range(4))


def _efficient(q, k, v, bias, query_offsets, key_offsets, max_queries, max_keys, dropout, mask, *, scale):
    causal = {0: False, 2: True}[mask]
    output = plain_varlen(
        *(x.squeeze(0) for x in (q, k, v)), query_offsets, key_offsets, max_queries, max_keys, causal, scale
    )
    return output[None], *(torch.empty(0) for _ in range(3)), max_queries, max_keys


# The product's calls go through torch's dispatcher, which checks them against the real operators' signatures.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", _flash, "CPU")
_library.impl("_efficient_attention_forward", _efficient, "CPU")


class Recorder:
    """Stands in for capture. As with a graph, a replay runs no Python of the function, and uses the same tensors.

    Reading a value back, or bringing one in from the host, fails the capture. `counting` sees nothing of a replay.
    """

    def __init__(self):
        self.captured_rows = []
        """The length of each graph's output, in the order of capture."""
        self.num_replays = 0

    def __call__(self, function):
        recorded = []

        class Record(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                call = partial(operator, *args, **(kwargs or {}))
                recorded.append((call, result := call()))
                return result

        with counting() as counts, Record():
            output = function()
        if counts.reads or counts.num_uploads:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.captured_rows.append(len(output))

        def replay():
            self.num_replays += 1
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                for call, result in recorded:
                    for kept, fresh in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                        if isinstance(kept, torch.Tensor) and kept.data_ptr() != fresh.data_ptr():
                            kept.copy_(fresh)

        return replay, output


class FailingRecorder(Recorder):
    """It runs out of memory for as long as `failing` is set."""

    failing = True

    def __call__(self, function):
        if self.failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().__call__(function)


def gpu_code_on_cpu(precision="float32", capture=None):
    """The kernels that a GPU gets. Models on them use graphs once they are warmed up."""
    linear = partial(PlainLinear, device=torch.device("cpu"), dtype=getattr(torch, precision))
    plain = replace(plain_kernels(), precision=precision, make_linear=linear)
    kernels = with_fused_attention(plain, Recorder if capture is None else lambda: capture)
    assert isinstance(kernels, GpuKernels)
    return kernels
