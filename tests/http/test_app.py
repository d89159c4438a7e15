import jsonschema
import pytest

from tests.support.http import failure, question, serving
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("method", "path", "wanted"),
    [
        ("GET", "/nowhere%0Aelse", (404, "not_found", None)),
        ("GET", "/docs", (404, "not_found", None)),
        ("GET", "/v1/forecast", (405, "method_not_allowed", None)),
        ("GET", "/model_params", (400, "invalid_input", "model")),
        ("POST", "/v1/forecast", (400, "invalid_input", None)),
    ],
)
async def test_the_frameworks_own_failures_have_the_same_form(client, method, path, wanted):
    assert failure(await client.request(method, path)) == wanted


async def test_a_bug_is_a_500_whose_details_stay_in_the_log(node, monkeypatch, caplog):
    monkeypatch.setattr(node, "devices", lambda: {}["a private detail"])
    async with serving(node) as client:
        response = await client.get("/v1/devices")
    assert failure(response) == (500, "internal", None)
    assert "a private detail" not in response.text
    assert "a private detail" in caplog.text


async def test_metrics_count_each_error_once_and_hold_no_callers_text(client, node):
    codes = ("unknown_model", "invalid_input")
    before = [node.metrics.value("ainode_errors_total", code=code) for code in codes]
    await client.post("/v1/forecast", json=question())
    await client.post("/v1/forecast", json=question(model='x"} 1\nforged'))
    await client.post("/v1/forecast", json=question(forged=1))
    assert [node.metrics.value("ainode_errors_total", code=code) - 1 for code in codes] == before
    text = (await client.get("/metrics")).text
    assert "forged" not in text
    for name in ("queue_depth", "batch_size_bucket", "wait_seconds_bucket", "step_seconds_bucket", "cache_hits_total"):
        assert f"ainode_{name}" in text


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("post", "/v1/forecast", question(quantiles=[0.1], options={"seed": 1}), "200"),
        ("post", "/v1/forecast", question(series=[{"values": [[1, None], [2, 3]]}]), "200"),
        ("post", "/v1/forecast", question(model="absent"), "default"),
        ("post", "/v1/backtest", question(series=[{"values": [1] * 30}]), "200"),
        ("post", "/v1/anomalies", question(), "200"),
        ("post", "/v1/models/{model}/load", {"devices": ["cpu"]}, "200"),
        ("get", "/v1/models/{model}", None, "200"),
        ("get", "/v1/models", None, "200"),
        ("get", "/v1/devices", None, "200"),
        ("get", "/health", None, "200"),
        ("get", "/health/ready", None, "200"),
    ],
)
async def test_requests_and_replies_fit_the_openapi_document(client, node, method, path, body, status):
    await until(lambda: node.health().ready)
    document = (await client.get("/openapi.json")).json()
    operation = document["paths"][path][method]

    def check(value, part):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )

    response = await client.request(method, path.format(model="timer_tiny"), json=body)
    assert response.is_success == (status == "200")
    assert "422" not in operation["responses"]
    check(response.json(), operation["responses"][status])
    if body:
        check(body, operation["requestBody"])
        with pytest.raises(jsonschema.ValidationError):
            check(body | {"colour": "red"}, operation["requestBody"])
