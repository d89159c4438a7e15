import json

import numpy as np
import pytest

from ainode import ForecastRequest, Series
from ainode.tables import backtest_series, detect_anomalies_series
from tests.support.http import connect, failure, post, question, serving, wave
from tests.support.nodes import direct, running_node
from tests.support.waiting import until

ENDLESS = question(model="timer_tiny", horizon=10_000, series=[{"values": wave(200, n).tolist()} for n in range(100)])


def events(text):
    return [dict(line.split(": ", 1) for line in event.split("\n")) for event in text.split("\n\n") if event]


async def test_a_forecast_has_the_promised_form_and_the_models_numbers(client):
    values = wave(96)
    values[[0, 40, -1]] = np.nan
    written = [None if np.isnan(value) else value for value in values]
    body = question(series=[{"id": "007", "values": written}], quantiles=[0.1, 0.9])
    [made] = (await client.post("/v1/forecast", json=body)).json()["forecasts"]
    wanted = direct("chronos2_tiny").generate(values, 5, [0.1, 0.9])
    assert list(made) == ["id", "forecast", "quantiles"]
    assert made["id"] == "007"
    assert list(made["quantiles"]) == ["0.1", "0.9"]
    np.testing.assert_allclose(made["forecast"], wanted.forecast, atol=1e-3)
    np.testing.assert_allclose(made["quantiles"]["0.9"], wanted.quantiles[0.9], atol=1e-3)


async def test_targets_covariates_and_options_reach_the_model(client):
    series = {
        "values": [wave(64).tolist(), wave(64, 1).tolist()],
        "past_covariates": {"holiday": [n % 7 == 0 for n in range(64)]},
        "future_covariates": {"holiday": [False, True, False, False, False]},
    }
    response = await client.post("/v1/forecast", json=question(series=[series], options={"context_length": 32}))
    wanted = direct("chronos2_tiny").generate(series, 5, context_length=32)
    np.testing.assert_allclose(response.json()["forecasts"][0]["forecast"], wanted.forecast, atol=1e-3)


async def test_a_large_request_is_answered_in_order(client):
    series = [{"id": n, "values": [n] * 600} for n in range(120)]
    response = await client.post("/v1/forecast", json=question(series=series, horizon=40, quantiles=[0.5]))
    assert response.headers["transfer-encoding"] == "chunked"
    made = response.json()["forecasts"]
    assert [each["id"] for each in made] == list(map(str, range(120)))
    np.testing.assert_allclose([each["quantiles"]["0.5"] for each in made], [[n] * 40 for n in range(120)], atol=1e-6)


async def test_streamed_chunks_join_to_the_whole_forecast(client):
    body = question(model="timer_tiny", horizon=250, series=[{"values": wave(200, n).tolist()} for n in range(2)])
    whole = (await client.post("/v1/forecast", json=body)).json()["forecasts"]
    response = await client.post("/v1/forecast", json=body | {"stream": True})
    assert response.headers["content-type"] == "text/event-stream"
    chunks = [json.loads(event["data"]) for event in events(response.text)]
    for index, wanted in enumerate(whole):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert len(own) > 1
        assert [chunk["last"] for chunk in own] == [False] * (len(own) - 1) + [True]
        np.testing.assert_allclose(np.concatenate([chunk["forecast"] for chunk in own]), wanted["forecast"], atol=1e-3)


async def test_a_stream_that_is_refused_has_the_status_of_its_error(client):
    response = await client.post("/v1/forecast", json=question(model="absent", stream=True))
    assert failure(response)[:2] == (404, "unknown_model")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/forecast", ENDLESS),
        ("/v1/forecast", ENDLESS | {"stream": True}),
        (
            "/v1/backtest",
            question(model="timer_tiny", horizon=9000, step=1, windows=90, series=[{"values": [1, 2] * 5000}]),
        ),
    ],
    ids=["plain", "stream", "backtest"],
)
async def test_a_disconnect_cancels_the_work_quietly(client, node, caplog, path, body):
    before = node.metrics.value("ainode_errors_total", code="cancelled")
    reader, writer = await connect(client, post(body, path))
    if body.get("stream"):
        await reader.readuntil(b"data: ")
    await until(lambda: node.metrics.value("ainode_queue_depth"))
    writer.close()
    await until(lambda: not node.metrics.value("ainode_queue_depth"))
    assert node.metrics.value("ainode_errors_total", code="cancelled") > before
    assert [record for record in caplog.records if record.exc_info] == []


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ({"horizon": 0}, (400, "invalid_input", "horizon")),
        ({"horizon": "5"}, (400, "invalid_input", "horizon")),
        ({"horizon": 10**6}, (413, "limit_exceeded", "horizon")),
        ({"horizn": 5}, (400, "invalid_input", "horizn")),
        ({"quantiles": [0.5, 1.5]}, (400, "invalid_input", "quantiles[1]")),
        ({"options": {"sede": 1}}, (400, "invalid_input", "sede")),
        ({"options": {"seed": {}}}, (400, "invalid_input", "options")),
        ({"series": []}, (400, "invalid_input", "series")),
        ({"series": [[1, 2]]}, (400, "invalid_input", "series[0]")),
        ({"series": [{"id": "a"}]}, (400, "invalid_input", "series[0].values")),
        ({"series": [{"values": [1], "colour": 1}]}, (400, "invalid_input", "series[0].colour")),
        ({"series": [{"values": [1]}, {"values": [1, "2"]}]}, (400, "invalid_input", "series[1].values")),
        ({"series": [{"values": [None]}]}, (400, "invalid_input", "series[0].values")),
        ({"series": [{"values": [[1], [1, 2]]}]}, (400, "invalid_input", "series[0].values")),
        ({"series": [{"values": [1], "id": "x" * 5000}]}, (413, "limit_exceeded", "series[0].id")),
        (
            {"series": [{"values": [1], "past_covariates": {"a": [1]}, "future_covariates": {"a": []}}]},
            (400, "invalid_input", "future_covariates"),
        ),
        ({"model": "timer_tiny", "quantiles": [0.1]}, (400, "invalid_input", "quantiles")),
        ({"timeout_s": 1e-9}, (504, "deadline_exceeded", "timeout_s")),
    ],
)
async def test_an_error_has_its_status_and_names_the_field(client, change, wanted):
    assert failure(await client.post("/v1/forecast", json=question(**change))) == wanted


async def test_a_parameter_beside_a_json_body_is_not_ignored(client):
    assert failure(await client.post("/v1/forecast?stream=true", json=question())) == (400, "invalid_input", "stream")


async def test_a_backtest_gives_the_scores_and_windows_of_the_python_one(client, node):
    plan = {"models": ["chronos2_tiny", "timer_tiny"], "windows": 2, "step": 3, "season": 19}
    body = question(series=[{"id": "a", "values": wave(200).tolist()}], **plan)
    answer = (await client.post("/v1/backtest", json=body)).json()
    wanted = await backtest_series(node, ForecastRequest([Series(wave(200), "a")], 5), **plan)
    assert list(answer["scores"]) == ["chronos2_tiny", "timer_tiny", "seasonal_naive"]
    assert answer["scores"]["timer_tiny"]["quantile_loss"] is None
    for row in answer["backtests"]:
        assert (row["id"], row["cutoffs"]) == ("a", [192, 195])
        assert row["mase"] == pytest.approx(wanted.scores[row["model"]].mase, abs=1e-3)
        np.testing.assert_allclose(row["forecast"], wanted.windows[row["model"]][0].forecast, atol=1e-3)


async def test_anomalies_are_those_of_the_python_function(client, node):
    values = wave(120)
    values[100] = 1e6
    body = question(series=[{"values": values.tolist()}], warmup=80, coverage=0.8)
    [found] = (await client.post("/v1/anomalies", json=body)).json()["anomalies"]
    request = ForecastRequest([Series(values)], 5, "chronos2_tiny")
    [wanted] = await detect_anomalies_series(node, request, warmup=80, coverage=0.8)
    assert found["anomaly"][100] is True
    assert found["upper"][:80] == [None] * 80
    np.testing.assert_allclose(found["upper"][80:], wanted.upper[80:], rtol=1e-3)


async def test_rolling_forecasts_are_held_to_the_limits_on_output_and_memory(tmp_path):
    def bodies(length):
        values = wave(length).tolist()
        body = question(series=[{"values": values}], horizon=10)
        nixtla = {"series": {"y": values, "sizes": [length]}, "model": body["model"], "h": 10, "n_windows": length}
        windows = {"windows": length // 100}
        return {"/v1/backtest": body | windows, "/v1/anomalies": body, "/v2/cross_validation": nixtla}.items()

    async with running_node(tmp_path, max_output_points=100_000, max_queued_mib=1) as node, serving(node) as client:
        for path, body in bodies(60_000):
            assert failure(await client.post(path, json=body)) == (413, "limit_exceeded", "series"), path
        with node.reserve("another", 100_000):
            for path, body in bodies(19_000):
                assert failure(await client.post(path, json=body))[:2] == (429, "overloaded"), path
