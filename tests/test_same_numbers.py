"""The same series gets the same numbers through every front end."""

import io

import duckdb
import httpx
import numpy as np
import pandas as pd
import pytest
from nixtla import NixtlaClient
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from ainode import Forecaster
from ainode.cli import app
from ainode.sql import register
from tests.support.nodes import direct
from tests.support.wire import Client

HORIZON, LENGTH = 30, 200
SWING = 10 * np.sin(np.arange(LENGTH) * np.pi / 12) + np.random.default_rng(5).normal(size=LENGTH)
VALUES = 1e6 + np.round(2 * SWING) / 2
"""Halves, since Nixtla's SDK rounds its input to float32 before it sends it."""
HOURS = pd.date_range("2024-02-21", periods=LENGTH + HORIZON, freq="h")
FRAME = pd.DataFrame({"unique_id": "007", "ds": HOURS[:LENGTH], "y": VALUES})


@pytest.fixture(scope="module")
def embedded(server):
    """A node of its own, whose answers cannot come from the server's cache."""
    with Forecaster(home=server.home, precision="float32", threads=1) as forecaster:
        yield forecaster


def lines(frame, names):
    assert list(frame.unique_id) == ["007"] * HORIZON
    assert list(pd.to_datetime(frame.ds)) == list(HOURS[LENGTH:])
    return frame[names].to_numpy(float).T


def printed(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.stderr
    return pd.read_csv(io.StringIO(done.stdout), dtype={"unique_id": str})


@pytest.mark.parametrize(
    ("model", "levels"), [("chronos2_tiny", [0.1, 0.9]), ("sundial_tiny", [0.1, 0.9]), ("timer_tiny", [])]
)
def test_every_front_end_gives_the_numbers_of_a_direct_call(server, embedded, tmp_path, model, levels):
    """Sundial samples, with no seed given: its noise too must follow from the series alone."""
    names, file, got = ["forecast", *(f"q{level}" for level in levels)], tmp_path / "series.csv", {}
    FRAME.to_csv(file, index=False)

    with Client(server.thrift_port) as thrift:
        asked = [{}, *({"quantile": level} for level in levels)]
        got["Thrift"] = [thrift.forecast(model, VALUES, HORIZON, **options) for options in asked]

    body = {"model": model, "horizon": HORIZON, "series": [{"id": "007", "values": list(VALUES)}], "quantiles": levels}
    (reply,) = httpx.post(f"{server.url}/v1/forecast", json=body, timeout=120, trust_env=False).json()["forecasts"]
    got["HTTP"] = [reply["forecast"], *(reply["quantiles"][str(level)] for level in levels)]

    sdk = NixtlaClient(api_key="unused", base_url=server.url, max_retries=1)
    answer = sdk.forecast(FRAME, HORIZON, model=model, level=[80] if levels else None)
    got["Nixtla SDK"] = lines(answer, ["TimeGPT", "TimeGPT-lo-80", "TimeGPT-hi-80"][: len(names)])

    with Forecaster(server.url) as client:
        for name, forecaster in (("Python, embedded", embedded), ("Python, client", client)):
            got[name] = lines(forecaster.forecast(FRAME, HORIZON, model=model, quantiles=levels), names)
            made = forecaster.forecast(VALUES, HORIZON, model=model, quantiles=levels)
            got[f"{name}, from an array"] = [made.forecast, *made.quantiles.values()]

    flags = ["--horizon", HORIZON, "--model", model, "--quantiles", ",".join(map(str, levels)), "--url", server.url]
    got["ainode forecast"] = lines(printed("forecast", file, *flags), names)

    query = (
        f"FROM forecast('{file}', 'ds', 'y', {HORIZON}, id := 'unique_id', model := '{model}', quantiles := {levels})"
    )
    got["ainode sql"] = lines(printed("sql", query, "--url", server.url), names)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        register(connection, embedded)
        got["DuckDB"] = lines(connection.sql(query).df(), names)

    expected = direct(model).generate(VALUES, HORIZON, levels)
    for name, numbers in got.items():
        # At this level, a forecast that passed through float32 would be off by up to 0.03.
        assert_allclose(numbers, [expected.forecast, *expected.quantiles.values()], rtol=0, atol=1e-3, err_msg=name)
