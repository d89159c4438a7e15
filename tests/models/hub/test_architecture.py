"""What holds for every architecture that runs through its makers' library."""

import asyncio
import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ainode.errors import InvalidModel
from ainode.forecasts import ForecastRequest
from ainode.models import load, open_checkpoint
from ainode.models.hub.architecture import answer
from ainode.models.task import make_question, make_task
from ainode.series import Series
from tests.support.adapters import DECILES, lines, save_tiny, wave


@pytest.fixture(scope="module", params=["chronos_bolt", "timesfm", "chronos3"])
def folder(request, tmp_path_factory):
    return save_tiny(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, precision="float32")


def edited(folder, copy, **changes):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return copy


@pytest.mark.slow
def test_a_constant_series_gives_the_constant(model):
    assert (lines(model.generate([1e9 + 0.5] * 40, 20, [0.1, 0.9])) == 1e9 + 0.5).all()


def test_a_level_of_1e9_keeps_the_swing(model):
    high, low = (model.generate(wave(60, level=level), 20).forecast - level for level in (1e9, 50))
    np.testing.assert_allclose(high, low, atol=0.01)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_values_beyond_float32_are_forecast(model, unit):
    scaled = model.generate(wave(60) * unit, 8)
    np.testing.assert_allclose(scaled.forecast / unit, model.generate(wave(60), 8).forecast, atol=0.01)


def test_quantiles_never_cross_whatever_is_missing(model):
    values = wave(70)
    values[[0, 1, 30, 69]] = np.nan
    assert (np.diff(lines(model.generate(values, 17, [0.1, 0.25, *DECILES[2:]])), axis=0) >= 0).all()


def test_a_forecast_does_not_depend_on_its_neighbours(model):
    cases = [
        (wave(100), 40),
        (wave(2, 1), 3),
        (wave(33, 2, level=4), 17),
        ([wave(57, 3), wave(57, 4)], 4),
        (wave(300), 3),
    ]
    rows = [
        model.prepare(make_task(model.info, make_question(model.info, horizon, [0.9]), Series(values)))
        for values, horizon in cases
    ]
    chunks, joined = {row: [] for row in rows}, 0
    while any(row.num_remaining for row in rows):
        joined += 3
        running = [row for row in rows[:joined] if row.num_remaining]
        assert all(row.num_tokens > 0 for row in running)
        for row, output in zip(running, model.step(running), strict=True):
            chunks[row].append(model.record(row, output))
    for row, (values, horizon) in zip(rows, cases, strict=True):
        alone = model.generate(values, horizon, [0.9]).quantiles[0.9]
        np.testing.assert_allclose(np.concatenate(chunks[row], axis=-1)[:, 1], np.atleast_2d(alone), atol=1e-3)


def test_a_step_that_fails_on_a_later_row_leaves_the_earlier_ones_unchanged(model, monkeypatch):
    task = make_task(model.info, make_question(model.info, 40, [0.9]), Series(wave(50)))
    expected = model.generate(wave(50), 40, [0.9]).quantiles[0.9]
    sound, guilty = model.prepare(task), model.prepare(task)

    def fail_on_the_guilty_row(row, *rest):
        if row is guilty:
            raise MemoryError
        return answer(row, *rest)

    monkeypatch.setattr(sys.modules[type(model).__module__], "answer", fail_on_the_guilty_row)
    chunks = []
    while sound.num_remaining:
        with pytest.raises(MemoryError):
            model.step([sound, guilty])
        chunks.append(model.record(sound, model.step([sound])[0]))
    np.testing.assert_array_equal(np.concatenate(chunks, axis=-1)[0, 1], expected)


def test_the_products_run_on_our_kernels_and_stay_close_to_float32(folder, model):
    values = wave(70) + 20
    exact, narrow = (lines(each.generate(values, 16, DECILES)) for each in (model, load(folder, "float16")))
    assert 0 < np.abs(narrow - exact).max() < 0.01 * values.std()


def test_nothing_in_a_folder_makes_the_library_fetch_or_run_code(folder, model, tmp_path):
    own_code = {"auto_map": {"AutoConfig": "own.Config"}, "attn_implementation": "nobody/kernel"}
    copy = edited(folder, tmp_path / "copy", **own_code, transformers_weights="other.safetensors")
    (copy / "own.py").write_text("raise SystemExit('code in a model folder was run')")
    (copy / "adapter_config.json").write_text('{"base_model_name_or_path": "nobody/base"}')
    np.testing.assert_array_equal(
        load(copy, "float32").generate(wave(40), 4).forecast, model.generate(wave(40), 4).forecast
    )


def test_a_missing_tensor_is_named_before_loading(folder, tmp_path):
    copy = edited(folder, tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    name, _ = tensors.popitem()
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(InvalidModel, match=f"lacks the tensor {name}"):
        open_checkpoint(copy)


def test_a_bad_key_is_named_before_loading(folder, tmp_path):
    with pytest.raises(InvalidModel, match=r"(d_kv|head_dim) in config.json must be a whole number"):
        open_checkpoint(edited(folder, tmp_path / "copy", d_kv="wide", head_dim="wide"))


@pytest.mark.slow
async def test_concurrent_requests_share_steps_in_the_pool(node, folder, model):
    model_id = f"tiny_{open_checkpoint(folder).architecture}"
    await node.register_model(model_id, folder)
    try:
        await node.load_model(model_id)
        requests = [ForecastRequest([Series(wave(20 + 9 * each, each))], 30 + each, model_id) for each in range(8)]
        for request, (result,) in zip(requests, await asyncio.gather(*map(node.forecast, requests)), strict=True):
            expected = model.generate(request.series[0], request.horizon).forecast
            np.testing.assert_allclose(result.forecast, expected, atol=1e-3)
        assert node.metrics.value("ainode_shared_steps_total", model=model_id) > 0
    finally:
        await node.drop_model(model_id)
