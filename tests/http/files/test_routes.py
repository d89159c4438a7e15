"""The file routes against the commands whose work they do."""

import asyncio
import gzip
import io
import json
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import fields, replace
from urllib.parse import parse_qsl

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from ainode.cli import app
from ainode.cli.files import Shared
from ainode.http.files.query import option_names
from tests.support.http import connect, failure, post_head, serving
from tests.support.paths import ROOT
from tests.support.waiting import until

SALES, HIRES, PUMPS, ORDERS = (ROOT / f"examples/{name}.csv" for name in ("sales", "hires", "pumps", "orders"))
TINY = "model=chronos2_tiny"
FORECAST = f"forecast?{TINY}&horizon=3"
CSV, LINES = {"Accept": "text/csv"}, {"Accept": "application/x-ndjson"}


async def post(client, address, content, headers=None):
    content = content if isinstance(content, bytes | str) else content.read_bytes()
    return await client.post(f"/v1/files/{address}", content=content, headers=headers)


def days(*columns, count=20, header="date,y"):
    rows = (",".join([f"2025-01-{day:02}", *columns, str(day % 7)]) for day in range(1, count + 1))
    return "\n".join([header, *rows])


def workers():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return {child.pid for child in children if "ainode.http.files.worker" in child.cmdline()}


@pytest.mark.parametrize(
    ("file", "address"),
    [
        (SALES, f"{FORECAST}&quantiles=0.1,0.9&option=lower_bound=0"),
        (SALES, f"{FORECAST}&hierarchy=shop&sum_over=W&horizon=14"),
        (HIRES, f"{FORECAST}&future_covariates=rain_mm&explain"),
        (ORDERS, f"{FORECAST}&id=shop&target=quantity&freq=W&aggregate=sum"),
        (SALES, f"backtest?{TINY},timer_tiny&horizon=7&windows=2&by_series"),
        (SALES, f"anomalies?{TINY}&coverage=0.5&last=20"),
        (PUMPS, "anomalies?events&sensitivity=1.5"),
    ],
)
async def test_the_csv_and_the_notes_are_the_commands(client, tmp_path, file, address):
    command, _, query = address.partition("?")
    flags = [f"--{name.replace('_', '-')}{value and '='}{value}" for name, value in parse_qsl(query, True)]
    arguments = [command, str(file), *flags, "--url", str(client.base_url), "--output", str(tmp_path / "out.csv")]
    ran = await asyncio.to_thread(CliRunner().invoke, app, arguments)
    assert ran.exit_code == 0, ran.output
    expected = pd.read_csv(tmp_path / "out.csv")
    assert len(expected)

    reply = await post(client, address, file, CSV)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(reply.text)), expected, rtol=1e-4)
    document = (await post(client, address, file)).json()
    pd.testing.assert_frame_equal(pd.DataFrame(document["result"]).fillna(np.nan), expected, rtol=1e-4)
    said = [line.removeprefix("Warning: ") for line in ran.stderr.splitlines() if not line.endswith(" forecasts")]
    # Only the spelling of advice differs.
    assert [note["text"][:40] for note in document["notes"]] == [line[:40] for line in said]
    assert reply.headers.get_list("ainode-summary")[0] in said


@pytest.mark.parametrize("command", ["forecast", "backtest", "anomalies"])
def test_every_flag_is_an_option_unless_it_names_a_path_or_sets_up_a_node(command):
    parameters = typer.main.get_command(app).get_command(None, command).params
    flags = {each.opts[0].removeprefix("--").replace("-", "_") for each in parameters} - {"file"}
    local = {
        "output",
        "plot",
        "future",
        "follow",
        "url",
        "api_key",
        "precision",
        "home",
        "config",
        "ray_address",
        "quiet",
    }
    assert local - {"future", "follow"} < {each.name for each in fields(Shared)}
    assert set(option_names(command)) == flags - local | {"charts"}


async def test_parquet_xlsx_and_gzip_are_read_like_the_csv(client):
    frame, parquet, sheet = pd.read_csv(SALES, parse_dates=["date"]), io.BytesIO(), io.BytesIO()
    frame.to_parquet(parquet)
    frame.to_excel(sheet, sheet_name="Sales", index=False)
    expected = (await post(client, FORECAST, SALES)).json()
    assert expected["result"][0].keys() == {"shop", "date", "forecast"}
    assert expected["result"][0]["date"] == "2025-06-23"
    assert expected["read"] == {
        "columns": ["shop", "date", "sales"],
        "sheets": [],
        "sheet": None,
        "time": "date",
        "id": ["shop"],
        "targets": ["sales"],
        "past_covariates": [],
        "future_covariates": [],
        "freq": "D",
        "season": 7,
        "dated": True,
        "timezone": None,
        "num_rows": 336,
        "num_series": 2,
        "num_steps": 168,
        "num_steps_ahead": 0,
    }
    for content in parquet.getvalue(), gzip.compress(SALES.read_bytes()), sheet.getvalue():
        document = (await post(client, FORECAST, content)).json()
        assert document["result"] == expected["result"]
    assert (document["read"]["sheets"], document["read"]["sheet"]) == (["Sales"], "Sales")
    assert failure(await post(client, "read?sheet=Costs", content)) == (400, "invalid_input", "sheet")


async def test_a_form_brings_the_future_as_a_second_file(client):
    frame = pd.read_csv(HIRES)
    known = frame["bikes_hired"].notna()
    files = {"file": frame[known].to_csv(index=False), "future": frame[~known][["date", "rain_mm"]].to_csv(index=False)}
    address = f"{FORECAST}&future_covariates=rain_mm"
    reply = await client.post(f"/v1/files/{address}", files=files)
    from_one_file = (await post(client, address, HIRES)).json()
    assert reply.json()["result"] == from_one_file["result"]
    assert reply.json()["read"]["num_steps_ahead"] == from_one_file["read"]["num_steps_ahead"] == (~known).sum()
    for form in {"files": {"table": "a"}}, {"files": {"future": "a"}}, {"files": files, "data": {"horizon": "3"}}:
        assert failure(await client.post(f"/v1/files/{address}", **form)) == (400, "invalid_input", "file")


async def test_a_stream_follows_the_work_and_gives_each_series_its_own_rows(client):
    hours = pd.date_range("2025-03-28", periods=80, freq="h", tz="Europe/Berlin")
    frame = pd.concat(pd.DataFrame({"id": name, "time": hours, "a": n, "b": n + 0.5}) for n, name in enumerate("y=x"))
    reply = await post(client, f"{FORECAST}&charts&timezone=Europe/Berlin", frame.to_csv(index=False), LINES)
    lines = list(map(json.loads, reply.text.splitlines()))
    assert lines[0] == {"progress": {"stage": "reading"}}
    assert {"progress": {"stage": "running", "done": 6, "total": 6}} in lines
    assert lines[-1] == {"done": True}
    charts = [chart for line in lines for chart in line.get("charts", ())]
    assert [(*chart["id"], chart["target"]) for chart in charts] == [(name, each) for name in "=xy" for each in "ab"]
    for chart in charts:
        level = "y=x".index(chart["id"][0]) + (chart["target"] == "b") / 2
        assert chart["history"] == {"time": [hour.timestamp() for hour in hours], "value": [level] * 80}
        assert chart["rows"]["time"] == [hours[-1].timestamp() + 3600 * step for step in (1, 2, 3)]
        np.testing.assert_allclose(chart["rows"]["forecast"], level, atol=1e-3)
    assert "\n'=,2025-03-31 09:00:00+02:00,a," in "".join(line.get("csv", "") for line in lines)
    assert any("apostrophe" in line["note"]["text"] for line in lines if "note" in line)


@pytest.mark.parametrize(
    ("address", "content", "field", "words"),
    [
        (FORECAST, "date,y\n01/02/2024,1\n02/02/2024,2\n03/02/2024,3", "date_order", "`date_order=dmy`"),
        (FORECAST, days() + "\n2025-01-20,1", "aggregate", "`freq=D&aggregate=mean`"),
        (FORECAST, days(count=25) + "\n2025-01-26,n&a +", "missing", "`missing=n%26a%20%2B`"),
        (FORECAST, "date,größe\n2025-01-01,1".encode("cp1252"), "encoding", "The file is not"),
        (FORECAST, b"PAR1 and then nothing", "file", "Cannot read the file"),
        (FORECAST, b"", "file", "empty"),
        (FORECAST, '{"horizon": 3, "series": [{"values": [1, 2]}]}', "file", "/v1/forecast"),
        (f"backtest?{TINY}&horizon=30", days("a", header="date,id,y"), "horizon", "`on_error=skip`"),
        (f"{FORECAST}&target=y&id=shop", days(), "id", "no column 'shop'"),
        (f"{FORECAST}&target={'y' * 90}a&id={'y' * 90}b", days(header=f"date,{'y' * 90}a"), "id", "no column 'yyy"),
        (f"{FORECAST}&timezone=/etc/localtime", days(), "timezone", "Europe/Berlin"),
        (f"{FORECAST}&output=result.csv", days(), "output", "no option"),
        (f"{FORECAST}&future=ahead.csv", days(), "future", "form"),
        (f"{FORECAST}&date-order=dmy", days(), "date-order", "Did you mean date_order?"),
        (f"{FORECAST}&option=colour=red", days(), "option", "colour"),
        (f"forecast?{TINY}", days(), "horizon", "needed"),
        (f"backtest?{TINY}&horizon=3&forecasts=all.csv", days(), "forecasts", "true or false"),
    ],
    ids=lambda value: str(value)[-20:],
)
async def test_a_refusal_names_the_option_that_mends_it(client, address, content, field, words):
    reply = await post(client, address, content)
    assert failure(reply) == (400, "invalid_input", field)
    assert words in reply.json()["message"]
    assert tempfile.gettempdir() not in reply.text


async def test_a_stream_that_is_refused_has_told_the_columns(client, node):
    before = node.metrics.value("ainode_errors_total", code="invalid_input")
    for address in f"{FORECAST}&id=shop", f"{FORECAST}&option=colour=red":
        *lines, last = map(json.loads, (await post(client, address, days(), LINES)).text.splitlines())
        assert lines[1]["read"]["columns"] == ["date", "y"]
        assert last["error"]["code"] == "invalid_input"
    assert node.metrics.value("ainode_errors_total", code="invalid_input") == before + 2


def packed(kind):
    """Small files that unpack to 4 MiB."""
    file, text = io.BytesIO(), b"1\n" * 2**21
    if kind == "xlsx":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/worksheets/sheet1.xml", text)
    elif kind == "parquet":
        pq.write_table(pa.table({"y": np.zeros(2**19)}), file, use_dictionary=False, compression="zstd")
    return file.getvalue() or gzip.compress(text)


@pytest.mark.parametrize(
    ("setting", "limit", "content"),
    [
        *(("max_message_mib", 1, kind) for kind in ("gzip", "xlsx", "parquet")),
        ("max_points", 1000, "parquet"),
        ("max_points", 335, SALES),
        ("max_series", 1, SALES),
        ("max_output_points", 5, SALES),
    ],
)
async def test_the_nodes_limits_hold_for_what_a_file_unpacks_to(client, node, monkeypatch, setting, limit, content):
    monkeypatch.setattr(node, "settings", replace(node.settings, **{setting: limit}))
    reply = await post(client, FORECAST, packed(content) if isinstance(content, str) else content)
    assert failure(reply)[:2] == (413, "limit_exceeded")
    assert f"ain_{setting}" in reply.text


async def test_keys_and_origins_are_checked_before_any_file_is_read(node):
    before = workers()
    async with serving(node, http_api_keys=("secret",)) as client:
        assert failure(await post(client, FORECAST, SALES))[0] == 401
    async with serving(node) as client:
        assert failure(await post(client, FORECAST, SALES, {"Origin": "https://elsewhere.example"}))[0] == 403
        assert workers() == before


async def test_a_client_that_leaves_ends_the_process_and_the_forecasts(client, node, monkeypatch, tmp_path):
    await post(client, "read", SALES)
    (worker,) = workers()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    body = ("id,t,y\n" + "".join(f"{n // 20},{n % 20},{n}\n" for n in range(40_000))).encode()
    _, writer = await connect(client, post_head(len(body), f"/v1/files/forecast?{TINY}&horizon=9000") + body)
    await until(lambda: node.metrics.value("ainode_queue_depth"))
    assert list(tmp_path.iterdir())
    writer.close()
    await until(lambda: not (psutil.pid_exists(worker) or list(tmp_path.iterdir())))
    await until(lambda: not node.metrics.value("ainode_queue_depth") + node.metrics.value("ainode_queued_bytes"))


@pytest.mark.slow
async def test_a_file_that_hides_its_size_or_never_ends_harms_no_other(node):
    """The first file's one long text is stored once, and would take 4 GiB in all its rows."""
    texts = pa.DictionaryArray.from_arrays(np.zeros(2**14, np.int32), ["x" * 2**18])
    pq.write_table(pa.table({"id": texts, "y": np.zeros(2**14)}), bomb := io.BytesIO(), store_schema=False)
    async with serving(node, max_queued_mib=100, request_timeout_s=60) as client:
        reply = await post(client, FORECAST, bomb.getvalue())
        assert failure(reply) == (413, "limit_exceeded", "file")
        assert "ain_max_queued_mib" in reply.text
        assert failure(await post(client, f"{FORECAST}&timeout_s=0.001", SALES)) == (
            504,
            "deadline_exceeded",
            "timeout_s",
        )

        before = workers()
        assert (await post(client, FORECAST, SALES)).is_success
        (worker,) = workers() - before
        psutil.Process(worker).suspend()
        node.settings = replace(node.settings, request_timeout_s=1)
        assert failure(await post(client, FORECAST, SALES)) == (504, "deadline_exceeded", "file")
        assert not psutil.pid_exists(worker)


@pytest.mark.slow
def test_the_node_answers_for_a_file_without_importing_pandas(tmp_path):
    code = f"""
import asyncio, pathlib, sys
from ainode.config import Settings
from ainode.http import HTTPFrontEnd
from ainode.node.node import Node
import httpx

async def main():
    node = Node(Settings(pathlib.Path({str(tmp_path)!r}), http_port=0))
    front = HTTPFrontEnd(node)
    await node.start(), await front.start()
    async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
        reply = await client.post(front.url + "/v1/files/anomalies?events", content=open({str(PUMPS)!r}).read())
    await node.close(), await front.close()
    print(bool(reply.json()["result"]), "pandas" in sys.modules)

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stdout == b"True False\n"
