"""Each forecaster against values worked out by hand, or by another route through statsmodels."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.arima.model import ARIMA
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

from ainode.errors import ForecastFailed, InvalidInput, LimitExceeded
from tests.support.statistical import RAMP, SEASONAL, forecast, model

Z90 = 1.2815515655446004


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (RAMP, {"strategy": "drift"}, [200, 201, 202]),
        (RAMP, {}, [199, 199, 199]),
        (RAMP, {"sp": 2}, [198, 199, 198]),
        (RAMP, {"strategy": "mean", "window_length": 4}, [197.5] * 3),
        ([1, 10, 3, 20, 5], {"strategy": "mean", "sp": 2}, [15, 3, 15]),
        ([0, 10, 1, 11, 2], {"strategy": "drift", "sp": 2}, [12, 3, 13]),
        ([50, 0, 1, 2], {"strategy": "drift", "window_length": 3}, [3, 4, 5]),
    ],
)
def test_naive_strategies(values, options, expected):
    assert forecast("naive_forecaster", values, 3, **options).tolist() == expected


@pytest.mark.parametrize(("strategy", "horizon"), [("last", 1), ("last", 9), ("drift", 9), ("mean", 9)])
def test_naive_intervals_cover_what_they_claim(strategy, horizon):
    noise = np.random.default_rng(0).normal(size=(1000, 60 + horizon))
    paths = {"last": noise.cumsum(1), "drift": (noise + 1).cumsum(1), "mean": noise}[strategy]
    upper = forecast("naive_forecaster", paths[:, :60], horizon, strategy=strategy, quantile=0.9)
    assert np.mean(paths[:, -1] < upper[:, -1]) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(
    ("model_id", "options"),
    [
        ("arima", {"order": "0:1:0"}),
        ("arima", {"order": "0:1:0", "simple_differencing": True}),
        ("holtwinters", {"trend": "add"}),
        ("exponential_smoothing", {"trend": "add"}),
        ("stl_forecaster", {}),
    ],
)
def test_the_first_value_is_the_step_after_the_input(model_id, options):
    np.testing.assert_allclose(forecast(model_id, RAMP, 3, **options), [200, 201, 202], atol=0.02)


@pytest.mark.parametrize(
    ("model_id", "options"),
    [
        ("arima", {"order": "0:0:0", "seasonal_order": "0:1:1:6"}),
        ("holtwinters", {"trend": "add", "seasonal": "add", "sp": 6}),
        ("stl_forecaster", {"sp": 6}),
    ],
)
def test_a_season_is_continued_in_phase(model_id, options):
    np.testing.assert_allclose(forecast(model_id, SEASONAL[:109], 11, **options), SEASONAL[109:], atol=1.3)


@pytest.mark.parametrize(("order", "trend"), [((1, 0, 0), "c"), ((2, 1, 0), "n"), ((1, 0, 0), "n")])
def test_arima_agrees_with_statsmodels_on_the_raw_values(order, trend):
    expected = ARIMA(SEASONAL, order=order, trend=trend).fit().get_forecast(10)
    result = model("arima").generate(SEASONAL, 10, [0.9], order=order, with_intercept=trend == "c")
    np.testing.assert_allclose(result.forecast, expected.predicted_mean, atol=0.02)
    np.testing.assert_allclose(result.quantiles[0.9], expected.conf_int(alpha=0.2)[:, 1], atol=0.02)


@pytest.mark.parametrize(
    ("route", "trend"), [("simple_differencing", "ct"), ("hamilton_representation", "c"), ("concentrate_scale", "ct")]
)
def test_arima_reaches_the_same_forecast_by_each_route(route, trend):
    values, form = SEASONAL + 0.01 * np.arange(120) ** 2, {"order": "1:1:0", "trend": trend, "quantile": 0.9}
    expected = forecast("arima", values, 3, **form)
    np.testing.assert_allclose(forecast("arima", values, 3, **form, **{route: True}), expected, atol=0.05)


@pytest.mark.slow
def test_arima_with_a_random_search_repeats_itself():
    options = {"method": "basinhopping", "maxiter": 1}
    np.testing.assert_array_equal(*(forecast("arima", SEASONAL[:30], **options) for _ in range(2)))


@pytest.mark.parametrize("suppress", [False, True])
def test_arima_logs_a_fit_that_did_not_converge(caplog, suppress):
    forecast("arima", SEASONAL, order="2:0:2", maxiter=1, suppress_warnings=suppress)
    assert ("did not converge" in caplog.text) != suppress


def test_arima_refuses_orders_that_would_exhaust_memory():
    with pytest.raises(LimitExceeded, match="states, which allows"):
        forecast("arima", np.arange(10_000.0), seasonal_order="1:1:1:1000")


def test_a_fit_that_the_library_refuses_gives_its_reason():
    with pytest.raises(ForecastFailed, match=r"arima could not be fitted.*in both the seasonal"):
        forecast("arima", SEASONAL, order="6:0:0", seasonal_order="1:0:0:6")


def test_smoothing_intervals_agree_with_the_state_space_form():
    start = {"initialization_method": "known", "initial_level": 20, "initial_trend": 0.1, "initial_seasonal": [0] * 6}
    form = {"trend": "add", "damped_trend": True, "seasonal": "add", **start}
    weights = {"smoothing_level": 0.4, "smoothing_trend": 0.25, "smoothing_seasonal": 0.3, "damping_trend": 0.9}
    result = model("holtwinters").generate(SEASONAL, 20, [0.9], sp=6, optimized=False, **form, **weights)
    # The state-space form's trend weight is the product of the level's and the trend's.
    ets = ETSModel(pd.Series(SEASONAL), seasonal_periods=6, **form).smooth([0.4, 0.1, 0.3, 0.9])
    expected = ets.get_prediction(120, 139)
    np.testing.assert_allclose(result.forecast, expected.predicted_mean, atol=1e-6)
    np.testing.assert_allclose(result.quantiles[0.9] - result.forecast, Z90 * expected.var_pred_mean**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("model_id", "options", "field"),
    [
        ("naive_forecaster", {"sp": 121}, "values"),
        ("naive_forecaster", {"sp": 6, "window_length": 3}, "window_length"),
        ("holtwinters", {"seasonal": "add"}, "sp"),
        ("holtwinters", {"sp": 61}, "values"),
        ("holtwinters", {"smoothing_seasonal": 0.1}, "smoothing_seasonal"),
        ("holtwinters", {"initial_level": 1}, "initial_level"),
        ("holtwinters", {"initialization_method": "known", "sp": 3, "initial_seasonal": "1:2"}, "initial_seasonal"),
        ("arima", {"seasonal_order": "1:0:0:0"}, "seasonal_order"),
        ("arima", {"hamilton_representation": True, "trend": "t"}, "hamilton_representation"),
        ("arima", {"start_params": "1"}, "start_params"),
        ("arima", {"out_of_sample_size": 120}, "values"),
        ("stl_forecaster", {"seasonal": 8}, "seasonal"),
        ("stl_forecaster", {"sp": 6, "trend": 5}, "trend"),
        ("stl_forecaster", {"sp": 61}, "values"),
    ],
)
def test_options_that_do_not_fit_together_name_the_one_at_fault(model_id, options, field):
    with pytest.raises(InvalidInput) as raised:
        forecast(model_id, SEASONAL, **options)
    assert raised.value.field == field
