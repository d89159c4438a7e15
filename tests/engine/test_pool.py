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

from ainode.engine import messages as m
from ainode.engine.budget import Profile
from ainode.engine.loader import Loader
from ainode.engine.pool import Inbox, RequestPool
from ainode.errors import ForecastFailed
from ainode.models import open_checkpoint
from ainode.models.task import make_question, make_task
from ainode.series import Series
from tests.support.nodes import TINY, direct

_ids = itertools.count()
CONFIG = m.PoolConfig(precision="float32", threads=1)


class Pool:
    def __init__(self, config):
        self.inbox, self.outbox, self.latecomers = Inbox(), queue.SimpleQueue(), []
        self.thread = threading.Thread(target=lambda: RequestPool(config, self.inbox, self._hear).run(), daemon=True)
        self.thread.start()
        self.inbox.put([m.Load(model, open_checkpoint(folder)) for model, folder in TINY.items()])
        assert [type(self.outbox.get(timeout=120)) for _ in range(4)] == [m.Ready, m.Loaded, m.Loaded, m.Loaded]

    def _hear(self, message):
        if isinstance(message, m.StepDone) and self.latecomers:
            self.inbox.put([self.latecomers.pop()])
        self.outbox.put(message)

    def run(self, model, tasks, num_late=0):
        """Each task's chunks or error, and the steps. The last `num_late` tasks arrive one after each step."""
        submits = [m.Submit(number := next(_ids), model, task, call=number) for task in tasks]
        self.latecomers = submits[len(submits) - num_late :]
        self.inbox.put(submits[: len(submits) - num_late])
        outcomes, steps, num_ended = {submit.id: [] for submit in submits}, [], 0
        while num_ended < len(submits):
            if isinstance(message := self.outbox.get(timeout=120), m.StepDone):
                steps.append(message)
                for result in message.results:
                    outcomes[result.id].append(result)
                    num_ended += isinstance(result, m.Failed) or result.last
        return list(outcomes.values()), steps


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    config, threads = replace(CONFIG, profile_dir=tmp_path_factory.mktemp("profiles")), torch.get_num_threads()
    loader = Loader(config)
    for model, folder in TINY.items():
        loader.load(model, open_checkpoint(folder))
    # Steps may be long, so that on a slow machine too the requests of a test fit into one.
    pools = {batcher: Pool(replace(config, batcher=batcher, step_s=100)) for batcher in ("packed", "basic")}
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
def test_a_forecast_is_the_same_alone_in_any_batch_joining_late_and_under_either_batcher(pools, model, asked, num_late):
    tasks = [task_of(model, values, horizon) for values, horizon in asked]
    alone = [joined(pools["packed"].run(model, [task])[0][0]) for task in tasks]
    np.testing.assert_allclose(
        alone[0][:, 0], direct(model).generate(*asked[0]).forecast, rtol=0, atol=1e-3 * np.nanstd(asked[0][0])
    )
    for pool, late in itertools.product(pools.values(), (0, min(num_late, len(tasks) - 1))):
        outcomes, steps = pool.run(model, tasks, late)
        assert steps[0].num_calls == len(tasks) - late
        for outputs, expected, task in zip(outcomes, alone, tasks, strict=True):
            np.testing.assert_allclose(joined(outputs), expected, rtol=0, atol=1e-3 * np.nanstd(task.targets))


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
    assert steps[0].num_rows == 3
    assert isinstance(failure.error, ForecastFailed)
    for outputs in before, after:
        np.testing.assert_allclose(joined(outputs)[0, 0], direct(model).generate(values, 100).forecast, atol=1e-3)


def test_a_models_measurements_are_kept_for_the_next_start_and_made_again_if_damaged(pools, tmp_path):
    loader, checkpoint = Loader(replace(CONFIG, profile_dir=tmp_path)), open_checkpoint(TINY["timer_tiny"])
    loader.load("m", checkpoint)
    (file,) = tmp_path.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"token_s": 0.025}))
    assert loader.load("m", checkpoint).budget.step_tokens == 10
    file.write_text("{")
    assert loader.load("m", checkpoint).budget.token_s == json.loads(file.read_text())["token_s"] != 0.025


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
