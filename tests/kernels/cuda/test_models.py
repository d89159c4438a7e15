"""The native models on the GPU's code. With a GPU, they also run on it."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest

from ainode import Series
from ainode.kernels import choose_kernels
from ainode.kernels.cuda import network
from ainode.kernels.cuda.graphs import GraphedRows
from ainode.series import as_series
from tests.support.device import GPUS, Recorder, counting, gpu_code_on_cpu
from tests.support.native import FOLDERS, block_row, load_on, step_together, tiny, wave

each_model = pytest.mark.parametrize("name", FOLDERS)


@cache
def warmed_up(name, precision):
    """On a short ladder, which is quick to capture and leaves some steps beyond it."""
    recorder = Recorder()
    with patch.object(network, "LADDER", (64, 128)), patch.object(GraphedRows, "LADDER", (2, 8)):
        model = load_on(FOLDERS[name], gpu_code_on_cpu(precision, recorder))
        model.warm_up(2**24)
    return model, recorder


def with_covariate(length, seed):
    return Series(wave(length, seed), past_covariates={"x": wave(length, seed + 9)})


def assert_agrees_with_plain(name, model, tolerance):
    asked = [(wave(length, length), horizon, {}) for length, horizon in [(96, 5), (500, 200), (333, 800), (1000, 96)]]
    if name == "chronos2":
        asked.append((with_covariate(70, 0), 20, {}))
    if name == "sundial":
        asked.append((wave(70), 20, {"num_samples": 3}))
    for result, wanted in zip(step_together(model, asked), step_together(tiny(name, "plain"), asked), strict=True):
        assert np.abs(result - wanted).mean() < tolerance


@each_model
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 2e-5), pytest.param("bfloat16", 0.05, marks=pytest.mark.slow)]
)
def test_forecasts_agree_with_the_plain_path_and_capture_nothing(name, precision, tolerance):
    model, recorder = warmed_up(name, precision)
    num_replays = recorder.num_replays
    assert_agrees_with_plain(name, model, tolerance)
    assert recorder.num_replays > num_replays
    assert len(recorder.captured_rows) == (6 if name == "sundial" else 4)


@each_model
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("auto", 0.05)])
def test_the_gpu_agrees_with_the_plain_path(name, device, precision, tolerance, caplog):
    model = load_on(FOLDERS[name], choose_kernels(device, precision))
    model.warm_up(2**24)
    assert "CUDA graphs" in model.kernels.name
    assert "no CUDA graph" not in caplog.text
    assert_agrees_with_plain(name, model, tolerance)


@pytest.mark.parametrize(("name", "make_series"), [*((name, wave) for name in FOLDERS), ("chronos2", with_covariate)])
@pytest.mark.parametrize("graphs", [False, True], ids=["direct", "graphs"])
def test_a_steps_operations_and_transfers_do_not_grow_with_its_rows(name, make_series, graphs):
    model, seen = warmed_up(name, "float32")[0] if graphs else load_on(FOLDERS[name], gpu_code_on_cpu()), []
    horizon = 16 if name == "chronos2" else 800  # The decoders then keep state for later rounds.
    for sizes in ([2], [1, 3, 1] if graphs else [1, 9, 1, 4]):
        # All series differ, since equal ones would share Sundial's noise, which takes one more operation.
        phases = iter(range(sum(sizes)))
        blocks = [[as_series(make_series(96 + 7 * index, next(phases))) for index in range(size)] for size in sizes]
        rows = [block_row(model, block, horizon) for block in blocks]
        with counting() as counts:
            model.step(rows)
        seen.append(counts)
    assert seen[0] == seen[1]
    assert (seen[0].num_uploads, seen[0].reads) == (1, 1)
