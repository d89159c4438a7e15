"""What happens around a capture: its stream, and later tries after a failure. Torch's CUDA calls are mocked."""

import gc
import itertools
import time
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch

from ainode.kernels import AttentionSpec
from ainode.kernels.cuda import network, retries
from ainode.kernels.cuda.graphs import CudaCapture, GraphedRows
from tests.support.device import FailingRecorder, gpu_code_on_cpu, spans_of

GPU = torch.device("cuda:1")


@pytest.fixture
def cuda(monkeypatch):
    """Like torch, it hands out 32 streams in turn."""
    streams, cuda = itertools.cycle(range(32)), MagicMock()
    cuda.Stream = lambda device: (device, next(streams))
    monkeypatch.setattr(torch, "cuda", cuda)
    return cuda


@pytest.fixture
def clock(monkeypatch):
    clock = Mock(wraps=time, monotonic=Mock(return_value=0.0))
    monkeypatch.setattr(retries, "time", clock)
    return clock.monotonic


def test_a_ladder_is_captured_on_its_own_device_and_on_one_stream_that_no_other_has(cuda):
    def stream_of(capture):
        capture(lambda: None)
        cuda.device.assert_called_with(GPU)
        return cuda.stream.call_args.args[0]

    lasting = CudaCapture(GPU)
    own = stream_of(lasting)
    assert own not in [stream_of(CudaCapture(GPU)) for _ in range(70)]
    assert stream_of(lasting) == own


def test_a_capture_that_ran_out_of_memory_is_ended_and_frees_the_cached_blocks(cuda):
    with pytest.raises(torch.OutOfMemoryError):
        CudaCapture(GPU)(Mock(side_effect=torch.OutOfMemoryError))
    assert [name for name, *_ in cuda.mock_calls if name.endswith(("capture_end", "empty_cache"))] == [
        "CUDAGraph().capture_end",
        "empty_cache",
    ]


def warmed_up(kernels):
    """Two calls, of a network and of a function of rows."""
    spec = AttentionSpec(1, 8, 0.3, causal=True)
    packed = kernels.packed(lambda qkv, attention: attention(qkv, only_wanted=True), spec, 24, num_cached_layers=1)
    packed.warm_up(20 * packed.slab.token_bytes)
    double = kernels.rowwise(lambda x: 2 * x)
    double.warm_up(torch.zeros(1, 1))
    return lambda: (packed(np.ones((5, 24), np.float32), spans_of([5])), double(torch.ones(2, 1))), packed.slab


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(network, "LADDER", (32,))
    monkeypatch.setattr(GraphedRows, "LADDER", (2,))
    return FailingRecorder()


def test_graphs_that_failed_at_the_load_serve_after_a_later_try(recorder, clock):
    kernels = gpu_code_on_cpu(capture=recorder)
    call, slab = warmed_up(kernels)
    recorder.failing = False
    call()
    assert (recorder.num_replays, kernels.idle_work()) == (0, None)

    clock.return_value = retries.FIRST_WAIT_S
    for num_graphs, work in enumerate(iter(kernels.idle_work, None), 1):
        work()
        assert len(recorder.captured_rows) == num_graphs
    before = recorder.num_replays
    call()
    assert (recorder.num_replays, slab.num_used) == (before + 2, 0)
    clock.return_value = 1e9
    assert kernels.idle_work() is None


def test_tries_grow_rarer_while_they_fail_and_end_with_the_model(recorder, clock):
    kernels, moments = gpu_code_on_cpu(capture=recorder), []
    model = warmed_up(kernels)
    for clock.return_value in range(200):
        for work in iter(kernels.idle_work, None):
            work()
            moments.append(clock.return_value)
    assert sorted(set(moments)) == [10, 30, 70, 150]
    del model, work
    gc.collect()
    clock.return_value = 1e9
    assert kernels.idle_work() is None


def test_a_later_try_leaves_the_state_of_running_series_alone(recorder, clock):
    kernels = gpu_code_on_cpu(capture=recorder)
    _, slab = warmed_up(kernels)
    recorder.failing, tensor, held = False, slab.tensor, slab.allocate(10)
    with torch.inference_mode():
        tensor[:, held] = 7
    more = slab.allocate(10)
    for clock.return_value, num_graphs in (100, 1), (200, 3):  # The network's wait until the slab has room.
        for work in iter(kernels.idle_work, None):
            work()
        assert len(recorder.captured_rows) == num_graphs
        slab.release(more)
        more = more[:0]
    assert slab.tensor is tensor
    assert (tensor[:, held] == 7).all()
