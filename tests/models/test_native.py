"""What holds for all three native models."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ainode.errors import ForecastFailed, InvalidInput
from ainode.models.layers.prefix_cache import PrefixCache
from ainode.models.task import make_question, make_task
from ainode.series import Series
from tests.support.native import FOLDERS, ROUND, step_together, tiny, wave

every_model = pytest.mark.parametrize("name", FOLDERS)


def levels(name):
    return () if name == "timer_xl" else (0.02, 0.1, 0.33, 0.5, 0.9, 0.98)


@every_model
@pytest.mark.parametrize("constant", [0.0, -3.3, 1e9 + 0.1])
def test_a_constant_series_gives_the_constant(name, constant):
    values = np.full(200, constant)
    values[50] = np.nan
    result = tiny(name).generate(values, ROUND[name] + 1, levels(name))
    assert (np.stack([result.forecast, *result.quantiles.values()]) == constant).all()


@every_model
def test_a_level_of_1e9_keeps_its_swing(name):
    low, high = (tiny(name).generate(level + wave(300), 200).forecast - level for level in (0, 1e9))
    assert low.std() > 1e-3
    np.testing.assert_allclose(high, low, atol=1e-4)


@every_model
@pytest.mark.parametrize("unit", [1e-300, 1e-170, 1e-6, 0.03, 1e150, 1e300])
@pytest.mark.parametrize("seed", [1, None])
def test_a_change_of_unit_changes_nothing_else(name, unit, seed):
    made = (tiny(name).generate(factor * (3 + wave(200)), 20, levels(name), seed=seed) for factor in (1, unit))
    usual, converted = (np.stack([each.forecast, *each.quantiles.values()]) for each in made)
    np.testing.assert_allclose(converted / unit, usual, atol=1e-4)


def test_spikes_further_from_the_mean_than_float64_can_count_are_forecast_as_in_any_other_unit():
    values = np.where(np.arange(128) % 32 == 5, 1.0, -1.0) + 0.01 * np.sin(np.arange(128))
    usual, converted = (tiny("chronos2").generate(unit * values, 3).forecast / unit for unit in (1, 1.2e308))
    np.testing.assert_allclose(converted, usual, atol=1e-4)


@every_model
@pytest.mark.parametrize("gap", [slice(0, 70), slice(100, 180), slice(-1, None), slice(-120, None), slice(0, None, 2)])
def test_missing_values_give_a_finite_forecast(name, gap):
    values = 10 + wave(300)
    values[gap] = np.nan
    forecast = tiny(name).generate(values, 30).forecast
    assert np.abs(forecast - 10).max() < 20


@pytest.mark.parametrize("name", ["sundial", "timer_xl"])
def test_gaps_are_bridged_and_leading_ones_dropped(name):
    ramp = np.arange(192.0)
    gappy = np.r_[np.full(100, np.nan), ramp]
    gappy[150:170] = np.nan
    np.testing.assert_allclose(tiny(name).generate(gappy, 9).forecast, tiny(name).generate(ramp, 9).forecast)


@every_model
@pytest.mark.parametrize(
    ("values", "message"),
    [([], "empty"), ([np.nan] * 200, "All values are missing"), ([*range(200), np.inf], "point 200 is infinite")],
)
def test_unusable_values_get_a_clear_error(name, values, message):
    with pytest.raises(InvalidInput, match=message):
        tiny(name).generate(values, 5)


@pytest.mark.parametrize("name", ["sundial", "chronos2"])
@pytest.mark.parametrize("length", [1, 2, 15])
def test_less_than_a_patch_is_forecast(name, length):
    assert tiny(name).generate(wave(length), 5).forecast.shape == (5,)


@every_model
def test_only_the_newest_points_are_used(name):
    model = tiny(name)
    values = wave(model.info.capabilities.max_context)
    longer = np.r_[np.full(500, 1e6), values]
    np.testing.assert_array_equal(model.generate(longer, 9).forecast, model.generate(values, 9).forecast)
    np.testing.assert_array_equal(
        model.generate(longer, 9, context_length=192).forecast, model.generate(values[-192:], 9).forecast
    )
    with pytest.raises(InvalidInput, match="newest 192 values"):
        model.generate(np.r_[values, np.full(192, np.nan)], 9, context_length=192)


@every_model
def test_one_point_more_than_a_round_continues_it(name):
    one, more = (tiny(name).generate(wave(200), ROUND[name] + extra).forecast for extra in (0, 1))
    assert more.shape == (ROUND[name] + 1,)
    np.testing.assert_allclose(more[:-1], one, atol=1e-5)


@pytest.mark.parametrize("name", ["sundial", "chronos2"])
def test_quantiles_never_cross(name):
    quantiles = tiny(name).generate([wave(100), wave(100, 1)], ROUND[name] + 30, levels(name)).quantiles
    steps = np.diff(list(quantiles.values()), axis=0)
    assert steps.min() >= 0
    assert steps.mean() > 0


@pytest.mark.parametrize("name", ["sundial", "chronos2"])
def test_the_quantile_option_replaces_the_point_forecast(name):
    result = tiny(name).generate(wave(100), 9, [0.1], quantile="0.9")
    expected = tiny(name).generate(wave(100), 9, [0.1, 0.9]).quantiles
    np.testing.assert_array_equal([result.quantiles[0.1], result.forecast], [expected[0.1], expected[0.9]])


@every_model
def test_bounds_clip_the_forecast(name):
    free = tiny(name).generate(wave(200), 50).forecast
    low, high = np.quantile(free, [0.3, 0.7])
    bounded = tiny(name).generate(wave(200), 50, lower_bound=low, upper_bound=high).forecast
    np.testing.assert_array_equal(bounded, free.clip(low, high))


@pytest.mark.parametrize("name", ["sundial", "timer_xl"])
def test_a_forecast_that_is_not_finite_is_an_error(name):
    with pytest.raises(ForecastFailed, match="not finite"), np.errstate(all="ignore"):
        tiny(name).generate(1e300 * wave(200), 5, revin=False)


def test_a_mask_does_not_hide_a_forecast_that_is_not_finite():
    model = tiny("timer_xl")
    row = model.prepare(make_task(model.info, make_question(model.info, 2), Series(wave(96))))
    with pytest.raises(ForecastFailed, match="not finite"):
        model.record(row, np.ma.masked_invalid([[[1.0, np.nan]]]))


@every_model
@settings(max_examples=8)
@given(
    shapes=st.lists(st.tuples(st.integers(96, 400), st.integers(1, 1100), st.integers(1, 2)), min_size=2, max_size=4)
)
def test_neighbours_do_not_change_a_forecast(name, shapes):
    questions = [([wave(length, seed) for seed in range(targets)], horizon, {}) for length, horizon, targets in shapes]
    for question, together in zip(questions, step_together(tiny(name), questions), strict=True):
        np.testing.assert_allclose(together, step_together(tiny(name, "plain"), [question])[0], atol=2e-4)


@every_model
def test_auto_stays_near_float32(name):
    exact, fast = (tiny(name, precision).generate(wave(500), 96).forecast for precision in ("plain", "auto"))
    np.testing.assert_allclose(fast, exact, atol=0.03)


@every_model
def test_a_step_that_fails_at_its_last_row_leaves_the_others_as_they_were(name, monkeypatch):
    model, horizon = tiny(name), ROUND[name] + 1
    expected = model.generate(wave(200), horizon).forecast
    monkeypatch.setattr(model, "prefix_cache", PrefixCache(2**30))
    question = make_question(model.info, horizon)
    row, guilty = (model.prepare(make_task(model.info, question, Series(wave(200, seed)))) for seed in (0, 1))
    if name == "chronos2":
        second_fails = mock.patch.object(guilty, "follow", side_effect=MemoryError)
    else:
        cache = model.prefix_cache
        second_fails = mock.patch.object(cache, "store", wraps=cache.store, side_effect=[mock.DEFAULT, MemoryError])
    with second_fails, pytest.raises(MemoryError):
        model.step([row, guilty])
    rounds = []
    while row.num_remaining:
        rounds.append(model.record(row, model.step([row])[0]))
    np.testing.assert_allclose(np.concatenate(rounds, axis=-1)[0, 0], expected, atol=1e-4)
