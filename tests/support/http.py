"""An HTTP port on a node in this process, and the means to talk to it byte by byte."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import numpy as np
import pyarrow as pa

from ainode.http import HTTPFrontEnd

ARROW = "application/vnd.apache.arrow.stream"


@asynccontextmanager
async def serving(node, **settings):
    """Gives a client of a new port. Of the node itself, only what reads `node.settings` sees the settings."""
    original = node.settings
    node.settings = replace(original, http_port=0, **settings)
    try:
        front = HTTPFrontEnd(node)
        await front.start()
        try:
            async with httpx.AsyncClient(base_url=front.url, timeout=120, verify=False, trust_env=False) as client:
                yield client
        finally:
            await front.close()
    finally:
        node.settings = original


def wave(length, seed=0):
    return 50 + 10 * np.sin(np.arange(length) / 3) + np.random.default_rng(seed).normal(size=length)


def question(**fields):
    return {"model": "chronos2_tiny", "horizon": 5, "series": [{"id": "a", "values": wave(96).tolist()}]} | fields


def contents(series):
    """Everything in some series, in a form that can be compared."""

    def named(covariates):
        return {name: str(values.tolist()) for name, values in covariates.items()}

    return [
        (
            each.id,
            each.cache_salt,
            str(each.values.tolist()),
            named(each.past_covariates),
            named(each.future_covariates),
        )
        for each in series
    ]


def failure(response):
    """The status, code and field of an error reply, which must have the one form that they all have."""
    assert response.headers["content-type"] == "application/json"
    problem = response.json()
    assert problem.keys() == {"code", "message", "field"}
    assert problem["message"].isprintable()
    return response.status_code, problem["code"], problem["field"]


def to_arrow(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


async def connect(client, data=b""):
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.write(data)
    return reader, writer


def post_head(length, path="/v1/forecast"):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def post(document, path="/v1/forecast"):
    body = json.dumps(document).encode()
    return post_head(len(body), path) + body


async def read_reply(reader):
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    content = await reader.readexactly(int(headers["content-length"]))
    return httpx.Response(int(status.split()[1]), headers=headers, content=content)
