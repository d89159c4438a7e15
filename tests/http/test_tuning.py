import asyncio

import jsonschema
import numpy as np
import pandas as pd
import pytest

from ainode.api import tuning, wire
from ainode.api.remote import RemoteNode
from ainode.blocks import Block
from ainode.http import json_input, series_input
from ainode.http.tuning import TuningBody
from ainode.tables import Layout
from ainode.tuning import TuningRequest
from tests.support.http import failure, serving
from tests.support.tuning import sine, sines
from tests.support.waiting import until

JOBS = "/v1/tuning/jobs"
ENDLESS = {
    "series": [{"values": sine(300).tolist()}],
    "horizon": 8,
    "model": "timer_tiny",
    "save_as": "endless",
    "steps": 10_000,
}


async def test_a_job_is_started_followed_and_cancelled_while_forecasts_are_served(client):
    started = await client.post(JOBS, json=ENDLESS)
    assert started.status_code == 202
    job = started.headers["location"]
    try:
        question = {name: ENDLESS[name] for name in ("series", "horizon", "model")}
        assert (await client.post("/v1/forecast", json=question)).is_success
        assert (await client.get(job)).json()["state"] == "running"
    finally:
        ended = (await client.post(f"{job}/cancel")).json()
    assert (ended["state"], ended["error"]["code"], ended["result"]) == ("cancelled", "cancelled", None)
    assert (await client.get(JOBS)).json()["jobs"][-1] == ended
    assert (await client.get("/v1/models/endless")).status_code == 404
    components = (await client.get("/openapi.json")).json()["components"]
    for value, name in (ENDLESS, "TuningBody"), (ended, "TuningStatus"):
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": components})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"save_as": "timer_tiny"}, (409, "model_exists", "save_as")),
        ({"steps": 10_001}, (413, "limit_exceeded", "steps")),
        ({"options": {"revin": False}}, (400, "invalid_input", "revin")),
        ({"options": {"context_length": 5}}, (400, "invalid_input", "context_length")),
    ],
)
async def test_a_bad_job_is_refused_in_the_reply(client, fields, expected):
    assert failure(await client.post(JOBS, json=ENDLESS | fields)) == expected


async def test_every_route_needs_the_right_to_manage_models(node):
    async with serving(node, http_api_keys=("user",), http_admin_keys=("admin",)) as client:
        for method, path in ("POST", JOBS), ("GET", JOBS), ("GET", f"{JOBS}/1"), ("POST", f"{JOBS}/1/cancel"):
            refused = await client.request(method, path, json=ENDLESS, headers={"Authorization": "Bearer user"})
            assert failure(refused)[:2] == (403, "forbidden")
        missing = await client.get(f"{JOBS}/1", headers={"Authorization": "Bearer admin"})
        assert failure(missing) == (404, "unknown_job", "job")


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_client_that_stops_waiting_cancels_its_job(client, node, how):
    remote, seen = RemoteNode(str(client.base_url)), []
    request = TuningRequest(sines(), 8, "endless", "timer_tiny", steps=10_000)
    waiting = asyncio.create_task(remote.tune(request, seen.append))
    await until(lambda: seen)
    waiting.cancel() if how == "cancel" else await remote.close()
    await asyncio.gather(waiting, return_exceptions=True)
    await remote.close()
    assert (await node.tuning.wait(seen[0].id)).state == "cancelled"


def test_a_frames_categories_and_holidays_reach_a_remote_node_as_they_reach_an_embedded_one(node):
    frame = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=60), "sales": sine(60), "rain": sine(60, 1)})
    frame["shift"] = [f"s{day % 12}" if day != 5 else None for day in range(60)]
    layout = Layout(targets="sales", past_covariates="rain", future_covariates="shift")
    request = tuning.with_frame(TuningRequest((), 8, "tuned"), frame, layout, "US")
    body = json_input.decode(wire.encode(tuning.job_fields(request)), TuningBody, node.settings)
    sent, received = request.series, Block.of(series_input.from_json(body.series, node.settings))
    assert body.known_ahead == ["shift", "holidays"]
    assert list(received.names) == list(sent.names) == [None, "holidays", "rain", "shift"]
    np.testing.assert_allclose(received.history.matrix(), sent.history.matrix())
    np.testing.assert_equal(list(received.categories), list(sent.categories))
