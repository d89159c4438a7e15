"""The pool's loop in a thread of this process, with the tiny checkpoints."""

import itertools
import json
import queue
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ainode.blocks import Block
from ainode.engine import messages as m
from ainode.engine.budget import MAX_STEP_TOKENS, Budget, Profile
from ainode.engine.loader import Loader
from ainode.engine.pool import RequestPool
from ainode.engine.runner import Runner
from ainode.errors import ForecastFailed
from ainode.kernels import plain_kernels
from ainode.models import open_adapter, open_checkpoint
from ainode.models.task import TaskBlock, make_question, make_task
from ainode.series import Series
from tests.support.lora import merged, write_adapter
from tests.support.native import load_on
from tests.support.nodes import TINY, direct

_ids = itertools.count()
CONFIG = m.PoolConfig(precision="float32", threads=1)


class Pool:
    """Its budget is fixed, so that what shares a step does not depend on this machine's speed or memory."""

    def __init__(self, config, step_tokens=MAX_STEP_TOKENS, busy_tokens=MAX_STEP_TOKENS):
        limits = {"step_tokens": step_tokens, "busy_tokens": busy_tokens}
        fixed_budget = type("FixedBudget", (Budget,), limits)
        self.inbox, self.outbox, self.latecomers = queue.SimpleQueue(), queue.SimpleQueue(), []
        self.thread = threading.Thread(target=lambda: RequestPool(config, self.inbox, self._hear).run(), daemon=True)
        self.thread.start()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ainode.engine.loader.Budget", fixed_budget)
            patch.setattr("ainode.engine.loader.measure", lambda *_: Profile(token_s=1e-5, token_bytes=1000))
            self.inbox.put([m.Load(model, open_checkpoint(folder)) for model, folder in TINY.items()])
            assert [type(self.outbox.get(timeout=120)) for _ in range(4)] == [m.Ready, m.Loaded, m.Loaded, m.Loaded]

    def _hear(self, message):
        if isinstance(message, m.StepDone) and self.latecomers:
            self.inbox.put([self.latecomers.pop()])
        self.outbox.put(message)

    def run(self, model, jobs, num_late=0):
        """Each series' outputs or failure, and the steps. The last `num_late` jobs arrive one after each step."""
        blocks = [job if isinstance(job, TaskBlock) else TaskBlock.of(job) for job in jobs]
        submits = [m.Submit(number := next(_ids), model, block, call=number) for block in blocks]
        self.latecomers = submits[len(submits) - num_late :]
        self.inbox.put(submits[: len(submits) - num_late])
        offsets = {submit.id: submit.tasks.output_offsets for submit in submits}
        outcomes = {(submit.id, place): [] for submit in submits for place in range(len(submit.tasks))}
        steps, num_ended = [], 0
        while num_ended < len(outcomes):
            message = self.outbox.get(timeout=120)
            if isinstance(message, m.StepDone):
                steps.append(message.stats)
            for result in [message] if isinstance(message, m.Failed) else getattr(message, "results", ()):
                lines = offsets[result.id] - offsets[result.id][result.first]
                for place in range(result.first, result.stop):
                    failed = isinstance(result, m.Failed)
                    own = result if failed else result._replace(values=result.values[lines[place] : lines[place + 1]])
                    outcomes[result.id, place].append(own)
                    num_ended += failed or result.last
        return list(outcomes.values()), steps


@pytest.fixture(scope="module")
def pools():
    threads = torch.get_num_threads()
    pools = {batcher: Pool(replace(CONFIG, batcher=batcher)) for batcher in ("packed", "basic")}
    pools["overlapped"] = Pool(replace(CONFIG, overlap=True))
    pools["short steps"] = Pool(replace(CONFIG, overlap=True), step_tokens=20)
    pools["staggered"] = Pool(CONFIG, busy_tokens=1)
    yield pools
    for pool in pools.values():
        pool.inbox.put(None)
        pool.thread.join()
    torch.set_num_threads(threads)


def task_of(model, values, horizon, **options):
    info = direct(model).info
    quantiles = [0.2, 0.8] if info.capabilities.quantile_range else []
    return make_task(info, make_question(info, horizon, quantiles, options), Series(values))


def joined(outputs):
    assert [output.start for output in outputs] == [0, *np.cumsum([each.values.shape[-1] for each in outputs[:-1]])]
    return np.concatenate([output.values for output in outputs], axis=-1)


@st.composite
def histories(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.integers(1, 2)), draw(st.sampled_from([96, 200]) | st.integers(96, 700))
    values = random.standard_normal(shape).cumsum(axis=1)
    values[random.random(shape) < draw(st.sampled_from([0, 0.1]))] = np.nan
    return values + draw(st.sampled_from([0, 1e9]))


questions = st.tuples(histories(), st.sampled_from([96, 97, 721, 1025]) | st.integers(1, 200))


@pytest.mark.parametrize("model", TINY)
@settings(max_examples=8)
@given(st.lists(questions, min_size=2, max_size=4), st.integers(1, 3))
@pytest.mark.slow
def test_a_forecast_is_the_same_alone_in_any_batch_joining_late_and_under_either_batcher(pools, model, asked, num_late):
    tasks = [task_of(model, values, horizon) for values, horizon in asked]
    alone = [joined(pools["packed"].run(model, [task])[0][0]) for task in tasks]
    np.testing.assert_allclose(
        alone[0][:, 0], direct(model).generate(*asked[0]).forecast, rtol=0, atol=1e-3 * np.nanstd(asked[0][0])
    )
    for pool, late in itertools.product(
        map(pools.get, ("packed", "basic", "overlapped")), (0, min(num_late, len(tasks) - 1))
    ):
        outcomes, steps = pool.run(model, tasks, late)
        assert steps[0].num_calls == len(tasks) - late
        for outputs, expected, task in zip(outcomes, alone, tasks, strict=True):
            np.testing.assert_allclose(joined(outputs), expected, rtol=0, atol=1e-3 * np.nanstd(task.targets))


def block_of(model, series, horizon, **options):
    return TaskBlock(task_of(model, series[0], horizon, **options).question, Block.of(list(map(Series, series))))


@pytest.mark.parametrize("model", TINY)
@settings(max_examples=3)
@given(st.lists(histories(), min_size=3, max_size=6), st.sampled_from([96, 200, 1025]))
def test_a_forecast_is_the_same_in_a_block_however_the_steps_split_it(pools, model, series, horizon):
    alone = [joined(pools["packed"].run(model, [task_of(model, values, horizon)])[0][0]) for values in series]
    for name, pool in pools.items():
        outcomes, steps = pool.run(model, [block_of(model, series, horizon)])
        if name == "short steps":
            assert all(step.num_tokens <= 20 or step.num_series == 1 for step in steps)
        else:
            has_light_rounds = horizon > {"timer_tiny": 96, "sundial_tiny": 720}.get(model, horizon)
            assert (steps[0].num_series < len(series)) == (name == "staggered" and has_light_rounds)
        for outputs, expected, values in zip(outcomes, alone, series, strict=True):
            np.testing.assert_allclose(joined(outputs), expected, rtol=0, atol=1e-3 * np.nanstd(values))


@pytest.mark.parametrize("pool", ["packed", "overlapped"])
@pytest.mark.parametrize("model", ["timer_tiny", "sundial_tiny"])
def test_a_series_whose_forecast_is_not_finite_or_that_is_too_large_leaves_its_block(pools, pool, model):
    good = np.sin(np.arange(192.0))
    series = [good, good * 1e300, good, good, np.ones((256, 2880)), good * 1e300, good]
    options = {"revin": False} | ({"seed": 1} if model == "sundial_tiny" else {})
    if model == "timer_tiny":
        series[4] = good * 1e300  # No series that the node admits is too large for it.
    outcomes, _ = pools[pool].run(model, [block_of(model, series, 750, **options)])
    assert [isinstance(outputs[-1], m.Failed) for outputs in outcomes] == [each is not good for each in series]
    expected = direct(model).generate(good, 750, **options).forecast
    for place in 0, 2, 3, 6:
        np.testing.assert_allclose(joined(outcomes[place])[0, 0], expected, atol=1e-2)


@pytest.mark.parametrize("batcher", ["packed", "basic"])
@pytest.mark.parametrize("model", TINY)
def test_a_bad_request_fails_alone(pools, model, batcher):
    values = np.sin(np.arange(192.0))
    good = task_of(model, values, 100)
    if model == "chronos2_tiny":  # It scales whatever a caller can send, so this is what a caller cannot.
        bad = replace(good, targets=np.full((1, 192), np.inf))
    else:
        bad = task_of(model, values * 1e300, 100, revin=False)
    (before, (failure,), after), steps = pools[batcher].run(model, [good, bad, good])
    assert steps[0].num_series == 3
    assert isinstance(failure.error, ForecastFailed)
    for outputs in before, after:
        np.testing.assert_allclose(joined(outputs)[0, 0], direct(model).generate(values, 100).forecast, atol=1e-3)


def test_a_models_measurements_are_kept_for_the_next_start_and_made_again_if_damaged(pools, tmp_path):
    loader, checkpoint = Loader(replace(CONFIG, profile_dir=tmp_path)), open_checkpoint(TINY["timer_tiny"])
    loader.load("m", checkpoint)
    (file,) = tmp_path.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"token_s": 0.025}))
    assert loader.load("m", checkpoint).budget.step_tokens == 10
    for damaged in "{", *(f'{{"token_s": {bad}, "token_bytes": 1}}' for bad in ("0", "-1", "NaN", "1e999")):
        file.write_text(damaged)
        assert 0 < loader.load("m", checkpoint).budget.token_s == json.loads(file.read_text())["token_s"] < 1


def test_an_error_that_breaks_the_device_ends_the_pool_and_any_other_fails_its_series(monkeypatch):
    resident = Loader(replace(CONFIG, threads=torch.get_num_threads())).load("m", open_checkpoint(TINY["timer_tiny"]))
    job = m.Submit(0, "m", TaskBlock.of(task_of("timer_tiny", np.arange(96.0), 5)))

    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(resident.model, "launch", fail)
    sound, broken = Runner(resident, lambda: None), Runner(resident, check_device=fail)
    ((_, outcome),) = sound.launch(list(sound.prepare(job, whole=True)))()
    assert isinstance(outcome.error, ForecastFailed)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        broken.launch(list(broken.prepare(job, whole=True)))
    monkeypatch.setattr(resident.model, "prepare_block", fail)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        list(broken.prepare(job, whole=True))


IMPORTS = """
import sys
before = set(sys.modules)
import {}
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""


def libraries_of(module):
    return set(subprocess.check_output([sys.executable, "-c", IMPORTS.format(module)], text=True).split())


def test_the_engine_needs_only_numpy_and_safetensors_until_it_has_a_device_and_the_node_no_torch():
    assert {name for name in libraries_of("ainode.engine.pool") if name[0] != "_"} <= {"ainode", "numpy", "safetensors"}
    assert "torch" not in libraries_of("ainode.node.node")


def test_steps_wait_while_a_model_is_measured(monkeypatch):
    loader, events = Loader(replace(CONFIG, threads=torch.get_num_threads())), []

    def step():
        with loader.turn_to_step():
            events.append("step")

    def measure(*_):
        stepper.start()
        stepper.join(0.1)
        events.append("measured")
        return Profile(1, 1)

    stepper = threading.Thread(target=step)
    monkeypatch.setattr("ainode.engine.loader.measure", measure)
    loader.load("timer_tiny", open_checkpoint(TINY["timer_tiny"]))
    stepper.join()
    assert events == ["measured", "step"]


@pytest.mark.parametrize("kind", ["packed", "basic", "overlapped"])
def test_adapters_share_a_step_with_their_base_and_each_is_reported_under_its_own_name(pools, tmp_path, kind):
    pool, base, task = pools[kind], "chronos2_tiny", task_of("chronos2_tiny", np.sin(np.arange(200)), 10)
    references = {base: direct(base)}
    for seed, name in enumerate(["one", "two"]):
        folder = write_adapter(tmp_path / name, TINY[base], base, seed)
        references[name] = load_on(merged(folder, TINY[base]), plain_kernels())
        pool.inbox.put([m.Load(name, open_adapter(folder, open_checkpoint(TINY[base])), base)])
    assert [pool.outbox.get(timeout=120).adapter_bytes > 0 for _ in range(2)] == [True, True]

    jobs = {next(_ids): name for name in ("one", base, "two", "one")}
    pool.inbox.put([m.Submit(number, name, TaskBlock.of(task), call=number) for number, name in jobs.items()])
    started, *reports = (pool.outbox.get(timeout=120) for _ in range(4))
    assert {part.id for part in started.parts} == jobs.keys()
    assert {each.model: each.stats.num_series for each in reports} == {"one": 2, base: 1, "two": 1}
    for report in reports:
        for result in report.results:
            assert jobs[result.id] == report.model
            wanted = references[report.model].generate(task.targets, 10).forecast
            np.testing.assert_allclose(result.values[:, 0], wanted, atol=1e-3)
    pool.inbox.put([m.Unload("one"), m.Unload("two")])
    assert [pool.outbox.get(timeout=120) for _ in range(2)] == [m.Unloaded("one"), m.Unloaded("two")]
