"""A pool that is told to use the second GPU. It runs the GPU's code on the CPU, and torch's CUDA calls are mocked."""

import gc
import queue
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from ainode.engine import messages as m
from ainode.engine.budget import Profile, state_bytes_of
from ainode.engine.loader import Loader
from ainode.engine.pool import RequestPool
from ainode.engine.runner import Runner
from ainode.kernels.cuda import network, retries
from ainode.models import open_adapter, open_checkpoint
from ainode.models.task import TaskBlock, make_question, make_task
from ainode.series import Series
from tests.support.device import FailingRecorder, counting, gpu_code_on_cpu
from tests.support.lora import write_adapter
from tests.support.native import wave
from tests.support.nodes import TINY, direct
from tests.support.waiting import eventually

CONFIG = m.PoolConfig(device="cuda:1", precision="float32", threads=torch.get_num_threads())
FREE_BYTES, GRAPH_BYTES = 2**28, 2**24


@pytest.fixture
def gpu(monkeypatch):
    """Its memory is taken by each graph, and by each slab that is reserved."""
    gpu = SimpleNamespace(recorder=FailingRecorder(), name="H100", slabs=[], current=threading.local(), captured_on=[])
    gpu.recorder.failing = False

    def capture(function):
        gpu.captured_on.append(getattr(gpu.current, "device", "cuda:0"))
        return gpu.recorder(function)

    def slab(*arguments, make=network.Slab):
        gpu.slabs.append(make(*arguments))
        return gpu.slabs[-1]

    def used():
        return GRAPH_BYTES * len(gpu.recorder.captured_rows) + sum(each.tensor.nbytes for each in gpu.slabs)

    kernels = gpu_code_on_cpu(capture=capture)
    monkeypatch.setattr(network, "LADDER", (64,))
    monkeypatch.setattr(network, "Slab", slab)
    monkeypatch.setattr("ainode.kernels.choose_kernels", lambda *_: kernels)
    monkeypatch.setattr("ainode.engine.loader.CudaMemory", lambda *_: Mock(used=used, free=lambda: FREE_BYTES - used()))
    monkeypatch.setattr("ainode.engine.loader.measure", lambda *_: Profile(token_s=1e-5, token_bytes=1000))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(gpu.current, "device", device))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu.name)
    return gpu


@pytest.fixture
def pool(gpu):
    inbox, outbox = queue.SimpleQueue(), queue.SimpleQueue()
    thread = threading.Thread(target=lambda: RequestPool(CONFIG, inbox, outbox.put).run(), daemon=True)
    thread.start()

    def ask(message, answer):
        inbox.put([message])
        while not isinstance(outbox.get(timeout=60), answer):
            pass

    yield ask
    inbox.put(None)
    thread.join()


def job(number, model, base="timer_tiny"):
    info = direct(base).info
    return m.Submit(number, model, TaskBlock.of(make_task(info, make_question(info, 5), Series(wave(96, number)))))


def test_the_thread_that_loads_a_model_captures_on_the_pools_own_gpu(gpu, pool):
    pool(m.Load("m", open_checkpoint(TINY["timer_tiny"])), m.Loaded)
    assert gpu.captured_on == ["cuda:1", "cuda:1"]


def test_an_idle_pool_captures_the_graphs_that_failed_at_the_load_and_still_frees_the_model(gpu, pool, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_S", 0.0)
    gpu.recorder.failing = True
    pool(m.Load("m", open_checkpoint(TINY["timer_tiny"])), m.Loaded)
    gpu.recorder.failing = False
    pool(job(0, "m"), m.StepDone)
    eventually(lambda: len(gpu.recorder.captured_rows) == 2)
    slab = weakref.ref(gpu.slabs.pop())
    pool(m.Unload("m"), m.Unloaded)
    gc.collect()
    assert slab() is None


@pytest.mark.parametrize("name", ["timer_tiny", "chronos2_tiny"])
def test_the_graphs_memory_comes_out_of_the_budget_whether_or_not_the_model_keeps_state(gpu, name):
    budget = Loader(CONFIG).load("m", open_checkpoint(TINY[name])).budget
    expected = state_bytes_of(FREE_BYTES - 2 * GRAPH_BYTES, CONFIG.memory_usage_ratio)
    assert budget.state_bytes == pytest.approx(expected, rel=1e-3)


def test_another_model_of_gpu_gets_a_profile_of_its_own(gpu, tmp_path):
    for gpu.name in "H100", "T4", "H100":
        Loader(replace(CONFIG, profile_dir=tmp_path)).load("m", open_checkpoint(TINY["timer_tiny"]))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("base", ["timer_tiny", "chronos2_tiny"])
def test_a_steps_operations_do_not_grow_with_rows_that_alternate_between_an_adapter_and_its_base(gpu, tmp_path, base):
    adapter = open_adapter(write_adapter(tmp_path / "tuned", TINY[base], base), open_checkpoint(TINY[base]))
    resident, seen = Loader(CONFIG).load("tuned", adapter, base), []
    runner = Runner(resident, lambda: None)
    runner.add_adapter("tuned", resident.adapter)
    for num_rows in 4, 12:
        jobs = [job(number, ("tuned", base)[number % 2], base) for number in range(num_rows)]
        with counting() as counts:
            outcomes = runner.launch([request for each in jobs for request in runner.prepare(each, whole=True)])()
        assert {type(result) for _, result in outcomes} == {m.Output}
        seen.append(counts)
    assert seen[0] == seen[1]
