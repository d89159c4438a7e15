"""The real SDK, unmodified, against a port on loopback."""

import asyncio

import numpy as np
import pandas as pd
import pytest
from nixtla import NixtlaClient
from nixtla.nixtla_client import ApiError

from tests.support.http import failure, serving, wave
from tests.support.nodes import direct

MODEL = "chronos2_tiny"
LENGTHS = {"a": 80, "b": 67}


@pytest.fixture(scope="module")
async def client(node):
    async with serving(node, http_api_keys=("key",)) as connected:
        yield connected


@pytest.fixture
def sdk(client):
    return NixtlaClient(api_key="key", base_url=str(client.base_url), max_retries=1)


def frame(name, length, seed):
    columns = {"y": wave(length, seed), "price": wave(length, seed + 10) ** 2, "rain": wave(length, seed + 20)[::-1]}
    return pd.DataFrame({"unique_id": name, "ds": pd.date_range("2024-01-01", periods=length), **columns})


WHOLE = pd.concat([frame(name, length, seed) for seed, (name, length) in enumerate(LENGTHS.items())], ignore_index=True)
PLAIN = WHOLE[["unique_id", "ds", "y"]]


def check(rows, past, future=None):
    """`price` is known ahead and `rain` is not."""
    series = {"values": past.y}
    if future is not None:
        series |= {"past_covariates": past[["price", "rain"]], "future_covariates": future[["price"]]}
    wanted = direct(MODEL).generate(series, len(rows), [0.1, 0.9])
    made = rows[["TimeGPT", "TimeGPT-lo-80", "TimeGPT-hi-80"]].to_numpy().T
    np.testing.assert_allclose(made, [wanted.forecast, *wanted.quantiles.values()], atol=2e-3)


@pytest.mark.parametrize("partitions", [None, 2])
async def test_forecast_with_levels_and_exogenous_columns(sdk, partitions):
    future = WHOLE.groupby("unique_id").tail(4)
    past = WHOLE.drop(future.index)
    arguments = {"X_df": future[["unique_id", "ds", "price"]], "hist_exog_list": ["rain"], "num_partitions": partitions}
    made = await asyncio.to_thread(sdk.forecast, past, 4, model=MODEL, level=[80, 95.5], **arguments)
    assert made.ds.tolist() == future.ds.tolist()
    assert (made["TimeGPT-lo-95.5"] <= made["TimeGPT-lo-80"]).all()
    for name in LENGTHS:
        check(*(each[each.unique_id == name] for each in (made, past, future)))


async def test_quantiles_and_model_parameters(sdk):
    arguments = {"model": MODEL, "quantiles": [0.1, 0.5], "model_parameters": {"context_length": 32}}
    made = await asyncio.to_thread(sdk.forecast, PLAIN, 3, **arguments)
    wanted = direct(MODEL).generate(PLAIN.y[:80], 3, [0.1], context_length=32)
    np.testing.assert_allclose(made["TimeGPT-q-10"][:3], wanted.quantiles[0.1], atol=2e-3)


@pytest.mark.parametrize("exogenous", [False, True])
async def test_cross_validation_forecasts_each_window_from_its_past(sdk, exogenous):
    data, arguments = (WHOLE, {"hist_exog_list": ["rain"]}) if exogenous else (PLAIN, {})
    made = await asyncio.to_thread(
        sdk.cross_validation, data, 4, model=MODEL, level=[80], n_windows=3, step_size=2, **arguments
    )
    assert len(made) == 2 * 3 * 4
    for (name, cutoff), rows in made.groupby(["unique_id", "cutoff"]):
        own = WHOLE[WHOLE.unique_id == name]
        future = own[own.ds > cutoff].head(4)
        assert rows.y.tolist() == future.y.tolist()
        check(rows, own[own.ds <= cutoff], future if exogenous else None)


async def test_a_payload_large_enough_for_the_sdk_to_compress(sdk):
    data = frame("a", 70_000, 0).assign(ds=pd.date_range("2024-01-01", periods=70_000, freq="min"))
    made = await asyncio.to_thread(sdk.cross_validation, data, 4, model=MODEL, level=[80], hist_exog_list=["rain"])
    check(made, data[:-4], data[-4:])


async def test_keys_and_models(client, sdk):
    assert await asyncio.to_thread(sdk.validate_api_key)
    assert not await asyncio.to_thread(NixtlaClient("wrong", base_url=str(client.base_url)).validate_api_key)
    assert MODEL in await asyncio.to_thread(sdk.list_models)
    with pytest.raises(ApiError, match=r"404.*timegpt"):
        await asyncio.to_thread(sdk.forecast, PLAIN, 3)


@pytest.mark.parametrize(
    "argument",
    [
        {"finetune_steps": 5},
        {"finetuned_model_id": "mine"},
        {"multivariate": True},
        {"clean_ex_first": False},
        {"add_history": True},
        {"feature_contributions": True},
        {"categorical_exog_list": ["kind"]},
    ],
    ids=lambda argument: next(iter(argument)),
)
async def test_an_unsupported_argument_is_refused_by_name(sdk, argument):
    with pytest.raises(ApiError, match=f"501.*{next(iter(argument))}"):
        await asyncio.to_thread(sdk.forecast, PLAIN.assign(kind="x"), 3, model=MODEL, **argument)


@pytest.mark.filterwarnings("ignore::FutureWarning")
async def test_an_unsupported_call_is_refused_by_name(sdk):
    for name, call in {
        "finetune": lambda: sdk.finetune(PLAIN, model=MODEL),
        "detect_anomalies_online": lambda: sdk.detect_anomalies_online(PLAIN, 3, 10, model=MODEL),
        "jobs": lambda: sdk.jobs.forecast(PLAIN, 3, model=MODEL),
        "usage": sdk.usage,
    }.items():
        with pytest.raises(ApiError, match=f"501.*{name} is not supported"):
            await asyncio.to_thread(call)


@pytest.mark.parametrize(
    ("series", "field"),
    [
        ({"sizes": [2]}, "series.sizes"),
        ({"sizes": [4, -1]}, "series.sizes"),
        ({"sizes": 3}, "series.sizes"),
        ({"y": "text"}, "series.y"),
        ({"X": [[1, 2]]}, "series.X"),
        ({"X": 1}, "series.X"),
        ({"X_future": [[1]]}, "future_covariates"),
    ],
)
async def test_a_payload_that_does_not_add_up_is_refused(client, series, field):
    body = {"series": {"y": [1, 2, 3], "sizes": [3]} | series, "model": MODEL, "h": 1}
    response = await client.post("/v2/forecast", json=body, headers={"Authorization": "Bearer key"})
    assert failure(response) == (400, "invalid_input", field)
