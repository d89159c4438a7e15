import json
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ainode.config import Settings
from ainode.errors import InvalidInput, LimitExceeded
from ainode.http import arrow
from tests.support.http import ARROW, failure, question, to_arrow, wave

SETTINGS = Settings(max_message_mib=1, max_series=1000, max_points=100_000)
ROWS = [
    {
        "id": f"s{n}",
        "values": [None, *wave(40 + n, n)],
        "past_covariates": {"price": wave(41 + n).tolist()},
        "future_covariates": {"price": [1.0, 2.0, 3.0, 4.0, 5.0] if n else None},
    }
    for n in range(3)
]


async def send(client, path, table, **query):
    return await client.post(path, params=query, content=to_arrow(table), headers={"Content-Type": ARROW})


def table_of(response):
    assert response.headers["content-type"] == ARROW, response.text
    return pa.ipc.open_stream(response.content).read_all()


async def test_arrow_gives_what_json_gives(client):
    query = {"model": "chronos2_tiny", "horizon": 5, "quantiles": "0.1,0.9", "options": "context_length=32,seed=1"}
    made = table_of(await send(client, "/v1/forecast", pa.Table.from_pylist(ROWS), **query))
    series = [ROWS[0] | {"future_covariates": None}, *ROWS[1:]]
    body = question(series=series, quantiles=[0.1, 0.9], options={"context_length": 32})
    assert made.to_pylist() == (await client.post("/v1/forecast", json=body)).json()["forecasts"]


async def test_accept_chooses_the_format_of_the_answer(client):
    body = question(series=[{"values": [1, 1]}, {"id": "b", "values": [[2, 2], [3, 3]]}], horizon=1)
    made = table_of(await client.post("/v1/forecast", json=body, headers={"Accept": ARROW}))
    assert made.column_names == ["id", "forecast"]
    assert made["id"].to_pylist() == [None, "b"]
    assert [np.round(cell, 3).tolist() for cell in made["forecast"].to_pylist()] == [[[1]], [[2], [3]]]

    headers = {"Content-Type": ARROW, "Accept": "application/json"}
    content = to_arrow(pa.table({"id": [7], "values": [[[4, 4], [5, 5]]]}))
    response = await client.post("/v1/forecast?model=chronos2_tiny&horizon=1", content=content, headers=headers)
    [made] = response.json()["forecasts"]
    assert (made["id"], np.round(made["forecast"], 3).tolist()) == ("7", [[4], [5]])


@pytest.mark.parametrize(
    ("path", "name", "plan"),
    [("/v1/backtest", "backtests", {"models": ["timer_tiny", "chronos2_tiny"]}), ("/v1/anomalies", "anomalies", {})],
)
async def test_backtests_and_anomalies_come_as_arrow_too(client, path, name, plan):
    body = question(series=[{"id": "a", "values": wave(140).tolist()}], **plan)
    table = pa.Table.from_pylist(body["series"])
    made = table_of(await send(client, path, table, model="chronos2_tiny", horizon=5, **plan))
    wanted = (await client.post(path, json=body)).json()
    rows = made.to_pylist()
    if "scores" in wanted:
        assert json.loads(made.schema.metadata[b"scores"]) == wanted["scores"]
        assert set(rows[0]["quantiles"].values()) == {None}
        rows[0]["quantiles"] = {}
    assert rows == wanted[name]


@pytest.mark.parametrize(
    ("columns", "query", "field"),
    [
        ({"values": [[1.0]]}, {}, "horizon"),
        ({"values": [[1.0]]}, {"horizon": 1, "colour": "red"}, "colour"),
        ({"values": [[1.0]], "colour": ["red"]}, {"horizon": 1}, "colour"),
        ({"id": ["a"]}, {"horizon": 1}, "values"),
        ({"values": [1.0]}, {"horizon": 1}, "values"),
        ({"values": [[None] * 5]}, {"horizon": 1}, "values"),
        ({"values": [[1.0], None]}, {"horizon": 1}, "series[1].values"),
        ({"values": [[[1.0], None]]}, {"horizon": 1}, "series[0].values"),
        ({"values": [[1.0]], "id": pa.array(["a"]).dictionary_encode()}, {"horizon": 1}, "id"),
    ],
)
async def test_a_wrong_column_or_parameter_is_named(client, columns, query, field):
    assert failure(await send(client, "/v1/forecast", pa.table(columns), **query)) == (400, "invalid_input", field)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_compressed_buffers_are_read_only_if_they_fit(codec):
    def body(length):
        return to_arrow(pa.table({"values": [np.zeros(length)]}), compression=codec)

    assert len(next(arrow.read_series(arrow.read_table(body(1001), SETTINGS)))["values"]) == 1001
    lying = body(1001).replace(struct.pack("<q", 8008), struct.pack("<q", 2**40))
    for too_large in (body(200_000), lying):
        with pytest.raises(LimitExceeded, match="expands past 1 MiB"):
            arrow.read_table(too_large, SETTINGS)


def test_counts_past_the_limits_are_refused():
    no_rows = pa.Array.from_buffers(pa.list_(pa.int8(), 0), 2**30, [None], children=[pa.array([], pa.int8())])
    for values, limit in [
        (pa.array([[1.0]] * 1001), "ain_max_series"),
        (pa.array([np.ones(100_001, bool)]), "ain_max_points"),
        (pa.ListArray.from_arrays([0, 2**30], no_rows), "ain_max_variates"),
    ]:
        with pytest.raises(LimitExceeded, match=limit):
            arrow.read_table(to_arrow(pa.table({"values": values})), SETTINGS)
    wide = pa.table({"values": [[1]], "past_covariates": [{str(n): [1] for n in range(257)}]})
    with pytest.raises(LimitExceeded, match="256 covariates"):
        arrow.read_table(to_arrow(wide), SETTINGS)


@given(st.data(), st.sampled_from([None, "zstd"]))
def test_a_damaged_stream_is_read_or_refused(data, codec):
    body = bytearray(to_arrow(pa.Table.from_pylist(ROWS), compression=codec))
    for place, byte in data.draw(st.dictionaries(st.integers(0, 1200), st.integers(0, 255), max_size=4)).items():
        body[place] = byte
    try:
        assert len(list(arrow.read_series(arrow.read_table(body, SETTINGS)))) <= len(ROWS)
    except (InvalidInput, LimitExceeded) as error:
        message = error.message
        assert message.isprintable()
