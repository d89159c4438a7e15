import json
import struct
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ainode.analysis.failures import Failures
from ainode.blocks import Block
from ainode.config import Settings
from ainode.errors import InvalidInput, LimitExceeded
from ainode.forecasts import ForecastBlock
from ainode.http import arrow_input, arrow_output, categorical
from ainode.http.arrow_input import read_block, read_row, read_rows
from ainode.http.arrow_stream import read_table
from ainode.series import Series
from tests.support.http import ARROW, contents, failure, question, to_arrow, wave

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
        ({"values": [[1.0]], "future_covariates": [{"a": [1]}]}, {"horizon": 1}, "series[0].future_covariates"),
        ({"values": [[1.0]], "id": pa.array(["a"]).dictionary_encode()}, {"horizon": 1}, "id"),
    ],
)
async def test_a_wrong_column_or_parameter_is_named(client, columns, query, field):
    assert failure(await send(client, "/v1/forecast", pa.table(columns), **query)) == (400, "invalid_input", field)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_compressed_buffers_are_read_only_if_they_fit(codec):
    def body(length):
        return to_arrow(pa.table({"values": [np.zeros(length)]}), compression=codec)

    assert read_block(body(1001), SETTINGS)[0].length == 1001
    lying = body(1001).replace(struct.pack("<q", 8008), struct.pack("<q", 2**40))
    for too_large in (body(200_000), lying):
        with pytest.raises(LimitExceeded, match="expands past 1 MiB"):
            read_table(too_large, SETTINGS)


def test_counts_past_the_limits_are_refused():
    no_rows = pa.Array.from_buffers(pa.list_(pa.int8(), 0), 2**30, [None], children=[pa.array([], pa.int8())])
    for values, limit in [
        (pa.array([[1.0]] * 1001), "ain_max_series"),
        (pa.array([np.ones(100_001, bool)]), "ain_max_points"),
        (pa.ListArray.from_arrays([0, 2**30], no_rows), "ain_max_variates"),
    ]:
        with pytest.raises(LimitExceeded, match=limit):
            read_table(to_arrow(pa.table({"values": values})), SETTINGS)
    wide = pa.table({"values": [[1]], "past_covariates": [{str(n): [1] for n in range(257)}]})
    with pytest.raises(LimitExceeded, match="256 covariates"):
        read_table(to_arrow(wide), SETTINGS)


@given(st.data(), st.sampled_from([None, "zstd"]))
def test_a_damaged_stream_is_read_or_refused(data, codec):
    body = bytearray(to_arrow(pa.Table.from_pylist(ROWS), compression=codec))
    for place, byte in data.draw(st.dictionaries(st.integers(0, 1200), st.integers(0, 255), max_size=4)).items():
        body[place] = byte
    try:
        assert len(read_block(body, SETTINGS)) <= len(ROWS)
    except (InvalidInput, LimitExceeded) as error:
        message = error.message
        assert message.isprintable()


@st.composite
def tables(draw):
    """Mostly valid rows, in any of the types and in one batch or several."""
    lists = draw(st.sampled_from([pa.list_, pa.large_list, lambda kind: pa.list_(kind, 2)]))
    kind = draw(st.sampled_from([pa.float64(), pa.float32(), pa.int16()]))
    point = st.sampled_from([1, 2, 3, 4, 5, 6, 7, None])
    line = st.lists(point, min_size=2, max_size=2)
    if not pa.types.is_fixed_size_list(lists(kind)) and draw(st.booleans()):
        line |= st.lists(point, max_size=3)
    nested = draw(st.booleans())
    values = st.lists(line, min_size=1, max_size=3) if nested else line
    rows = []
    for _ in range(draw(st.integers(1, 4))):
        past = draw(st.none() | st.dictionaries(st.sampled_from("ab"), line))
        future = {name: draw(st.none() | line) for name in past or ()}
        texts = {"id": draw(st.none() | st.integers(0, 9)), "cache_salt": draw(st.sampled_from([None, "x", "y"]))}
        rows.append({"values": draw(values), "past_covariates": past, "future_covariates": future} | texts)
    named = pa.struct({"b": lists(kind), "a": lists(kind)})
    schema = {"id": pa.int64(), "values": pa.list_(lists(kind)) if nested else lists(kind), "cache_salt": pa.string()}
    table = pa.Table.from_pylist(rows, pa.schema(schema | {"past_covariates": named, "future_covariates": named}))
    return pa.Table.from_batches(table.to_batches(draw(st.integers(1, 4))))


@given(tables())
def test_a_block_holds_what_its_rows_hold_or_names_the_first_bad_one(table):
    wanted = []
    for position in range(len(table)):
        try:
            wanted.append(read_row(table, position))
        except InvalidInput as error:
            field = error.field
            break
        if not all(map(len, wanted[-1].future_covariates.values())):
            field = "future_covariates"
            break
    else:
        assert contents(read_block(to_arrow(table), SETTINGS)) == contents(wanted)
        return
    with pytest.raises(InvalidInput) as raised:
        read_block(to_arrow(table), SETTINGS)
    assert raised.value.field == f"series[{position}].{field}"


LABELS = {
    pa.string(): ["rain", "sun", "", "Zoo", "é", "\U0001f327", "\uffff"],
    pa.large_string(): ["sun", "fog"],
    pa.bool_(): [True, False],
    pa.float64(): [0.0, 1.0, 0.5, -3.0],
}


def mixed_table(random, fault_rate):
    """Covariates of every type, whose future may have another type than their past. Some rows are invalid."""
    kinds, nested = list(LABELS), random.random() < 0.4
    past = {name: kinds[random.integers(4)] for name in "cab"}
    future = {name: kinds[random.integers(4)] if random.random() < fault_rate else past[name] for name in "bc"}

    def rarely():
        return random.random() < fault_rate / 5

    def line(choices, length):
        choices = [*choices, np.inf] if isinstance(choices[0], float) and rarely() else choices
        own = [None, *(each for each in choices if random.random() < 0.7)]
        return [own[place] for place in random.integers(len(own), size=length + rarely())]

    rows = []
    for number in range(12):
        length = 0 if rarely() else random.choice([9, 20, 300])
        values = [[*line(random.normal(50, 9, 40), length), 1 / 3][: length + 1 - rarely()] for _ in range(2)]
        before = {name: line(LABELS[kind], length + 1) for name, kind in past.items() if random.random() < 0.8}
        ahead = {name: line(LABELS[kind], 5) for name, kind in future.items() if name in before or rarely()}
        row = {"id": number or None, "values": values[: random.integers(1, 3)] if nested else values[0]}
        row |= {"values": random.choice(np.array([None, []], object))} if rarely() else {}
        rows.append(row | {"past_covariates": before, "future_covariates": ahead, "cache_salt": f"s{number % 2}"})
    points = pa.list_(pa.float64())
    schema = {"id": pa.int64(), "values": pa.list_(points) if nested else points, "cache_salt": pa.string()}
    for column, types in (("past_covariates", past), ("future_covariates", future)):
        schema[column] = pa.struct({name: pa.list_(kind) for name, kind in types.items()})
    return pa.Table.from_batches(pa.Table.from_pylist(rows, pa.schema(schema)).to_batches(5))


def as_analysed(read, on_error):
    """All that an analysis gets of the series, to the last digit; or the error that ends the request."""
    failures = Failures(on_error)
    try:
        block = failures.screened(read(failures.keep_going))
    except InvalidInput as error:
        return error.message, error.field
    lines = range(len(block.history))
    return {
        "errors": {position: (error.message, error.field) for position, error in failures.skipped.items()},
        "ids": [block.ids[position] for position in range(len(block))],
        "layout": [each.tolist() for each in (block.line_offsets, block.num_targets, block.has_target_axis)],
        "names": None if block.names is None else block.names.tolist(),
        "salts": [""] * len(block) if block.salts is None else block.salts.tolist(),
        "history": [str(block.history[line].tolist()) for line in lines],
        "future": block.future and [str(block.future[line].tolist()) for line in lines],
        "codes": block.categories is not None
        and [each is not None and str(each.tolist()) for each in block.categories],
    }


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("fault_rate", [0, 0.05, 0.4])
def test_categories_and_invalid_rows_make_a_block_that_equals_the_rows(monkeypatch, fault_rate, on_error):
    random = np.random.default_rng(0)
    for slice_labels in [1000, 100] * 10:  # The longest lines are beyond the second.
        monkeypatch.setattr(categorical, "SLICE_LABELS", slice_labels)
        table = mixed_table(random, fault_rate)
        wanted = as_analysed(partial(read_rows, table), on_error)
        assert as_analysed(partial(read_block, to_arrow(table), SETTINGS), on_error) == wanted
        assert type(read_block(to_arrow(table), SETTINGS, keep_going=True)) is Block


def test_categories_beside_a_target_whose_sum_overflows_keep_their_means():
    units, values = [1e308, 1e-300], np.array([1, 1.5, 1.2, 1])
    rows = [{"values": unit * values, "past_covariates": {"kind": list("abab")}} for unit in units]
    table = pa.Table.from_pylist(rows)
    for read in read_block(to_arrow(table), SETTINGS), read_rows(table, keep_going=False):
        numbers = Block.of(read).history.matrix()[1::2] / np.array(units)[:, None]
        np.testing.assert_allclose(numbers, [[1.125, 1.225, 1.125, 1.225]] * 2)


def test_only_an_invalid_row_is_read_as_a_series(monkeypatch):
    read = []
    monkeypatch.setattr(arrow_input, "read_row", lambda table, at: read.append(at) or read_row(table, at))
    covariates = [{"open": [True, False], "sky": ["sun", None]}] * 3
    table = pa.table({"id": list("abc"), "values": [[1, 2], [], [3, 4]], "past_covariates": covariates})
    [(position, error)] = read_block(to_arrow(table), SETTINGS, keep_going=True)[1:].faults()
    assert (read, position, error.message) == ([1], 0, "Series 'b': the series is empty.")


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("future", [[], [np.inf]])
def test_an_empty_or_infinite_future_of_a_flag_is_read_as_in_a_series(future, on_error):
    ahead = pa.array([{"open": future}], pa.struct({"open": pa.list_(pa.float64())}))
    table = pa.table({"values": [[1, 2]], "past_covariates": [{"open": [True, False]}], "future_covariates": ahead})
    wanted = as_analysed(partial(read_rows, table), on_error)
    assert as_analysed(partial(read_block, to_arrow(table), SETTINGS), on_error) == wanted


@pytest.mark.parametrize("path", ["/v1/forecast", "/v1/backtest", "/v1/anomalies"])
async def test_categories_and_a_skipped_series_get_the_reply_that_json_gets(client, path):
    skies = np.random.default_rng(0).choice(["sun", "rain", "fog"], (3, 120)).tolist()
    rows = [{"values": wave(120, n).tolist(), "past_covariates": {"sky": sky}} for n, sky in enumerate(skies)]
    rows = [rows[0] | {"id": "a"}, rows[1] | {"id": "b", "values": []}, rows[2] | {"id": "c"}]
    query = {"model": "chronos2_tiny", "horizon": 5, "on_error": "skip"}
    headers = {"Content-Type": ARROW, "Accept": "application/json"}
    made = await client.post(path, params=query, content=to_arrow(pa.Table.from_pylist(rows)), headers=headers)
    assert made.json()["errors"] == {"1": "Series 'b': the series is empty."}
    assert made.json() == (await client.post(path, json=query | {"series": rows})).json()


def test_a_long_id_is_refused():
    with pytest.raises(LimitExceeded, match="4096") as raised:
        read_block(to_arrow(pa.table({"id": [None, "é" * 4096, "b" * 4097], "values": [[1]] * 3})), SETTINGS)
    assert raised.value.field == "series[2].id"


def test_values_are_not_copied_unless_the_body_is_mostly_something_else():
    body = to_arrow(pa.table({"id": ["a", "b"], "values": [wave(500), wave(400)]}))
    for sent, is_shared in ((body, True), (body + bytes(100_000), False)):
        values = read_block(sent, SETTINGS).history.values
        assert np.shares_memory(values, np.frombuffer(sent, np.uint8)) == is_shared


@pytest.mark.parametrize("levels", [(), (0.9, 0.1)])
@pytest.mark.parametrize("second", [[1, 2], [[1], [2]]])
def test_a_block_is_written_as_its_rows_are(second, levels):
    series = Block.of([Series([1], "a"), Series(second)])
    made = ForecastBlock(series, levels, np.random.default_rng(0).random((len(series.history), 1 + len(levels), 4)))
    rows = [{"id": each.id, "forecast": each.forecast, "quantiles": each.quantiles} for each in made.forecasts()]
    written = (arrow_output.write_forecasts(made), arrow_output.write_rows(rows, {}))
    assert pa.ipc.open_stream(written[0]).read_all() == pa.ipc.open_stream(written[1]).read_all()
