"""The file routes. Each saves its body, hands it to a worker, and passes on the worker's reply."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ainode.analysis.running import deadline
from ainode.api import wire
from ainode.errors import AinodeError, InvalidInput, Unavailable
from ainode.http.context import Admitted, RequestContext
from ainode.http.exchange import JSON, while_connected
from ainode.http.files.messages import BODY_FILE, CSV, JSON_LINES, FileJob, ReplyPiece
from ainode.http.files.processes import FileProcesses
from ainode.http.files.query import FileCommand, option_names, parse_query
from ainode.http.files.supervision import FileSupervision
from ainode.http.openapi import BINARY
from ainode.node.threads import in_thread

router = APIRouter(prefix="/v1/files", tags=["Files"])


def _describe(command: FileCommand) -> dict[str, Any]:
    form = {"type": "object", "required": ["file"], "properties": dict.fromkeys(("file", "future"), BINARY["schema"])}
    text = {"schema": {"type": "string"}}
    replies = {JSON: {"schema": {"type": "object"}}, JSON_LINES: text} | ({} if command == "read" else {CSV: text})
    return {
        "parameters": [{"name": name, "in": "query", **text} for name in option_names(command)],
        "requestBody": {
            "required": True,
            "content": {"application/octet-stream": BINARY, "multipart/form-data": {"schema": form}},
        },
        "responses": {"200": {"content": replies}},
    }


@router.post("/read", openapi_extra=_describe("read"))
async def read_file(context: Admitted) -> Response:
    """Say how a CSV, Parquet or xlsx file is read: its ids, time, targets and frequency, with every warning."""
    return _FileExchange(context, "read")


@router.post("/forecast", openapi_extra=_describe("forecast"))
async def forecast_file(context: Admitted) -> Response:
    """`ainode forecast` on the file in the body. The parameters are that command's flags."""
    return _FileExchange(context, "forecast")


@router.post("/backtest", openapi_extra=_describe("backtest"))
async def backtest_file(context: Admitted) -> Response:
    """`ainode backtest` on the file in the body. The parameters are that command's flags."""
    return _FileExchange(context, "backtest")


@router.post("/anomalies", openapi_extra=_describe("anomalies"))
async def find_anomalies_in_file(context: Admitted) -> Response:
    """`ainode anomalies` on the file in the body. The parameters are that command's flags."""
    return _FileExchange(context, "anomalies")


class _FileExchange(Response):
    """The status is sent with the first piece, so a request that fails before that gets its error's status."""

    def __init__(self, context: RequestContext, command: FileCommand) -> None:
        super().__init__()
        self._context, self._has_begun = context, False
        self._query = parse_query(command, context.request.query_params.multi_items())
        accepted = context.request.headers.get("accept", "").lower()
        offered = [kind for kind in (JSON, JSON_LINES, CSV) if kind in accepted]
        self._reply_type = min(offered, key=accepted.index, default=JSON)
        if self._reply_type == CSV and (command == "read" or self._query.flags.get("charts")):
            raise InvalidInput("CSV holds only a result. For what was read, or for charts, ask for JSON.", "Accept")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, self._send = self._context, send
        with suppress(ClientDisconnect):
            folder = _make_folder()
            try:
                size = await context.bodies.read(context.request, lambda body: _save(body, folder), may_expand=True)
                scope["delivery"].count(size)
                await while_connected(receive, self._relay(folder, size))
            finally:
                await in_thread(shutil.rmtree, folder, True)
            await send({"type": "http.response.body", "body": b""})

    async def _relay(self, folder: Path, size: int) -> None:
        context, request, settings = self._context, self._context.request, self._context.node.settings
        processes: FileProcesses = request.app.state.file_processes
        job = FileJob(self._query, folder, request.headers.get("content-type", ""), self._reply_type, settings)
        timeout_s = min(self._query.flags.get("timeout_s", settings.max_timeout_s), settings.max_timeout_s)
        try:
            async with deadline(timeout_s), processes.lend(request.scope["delivery"].client) as process:
                await FileSupervision(context, processes, process, size).run(job, self._deliver)
        except AinodeError as error:
            if not self._has_begun:
                raise
            context.node.metrics.count_error(error)
            if self._reply_type != JSON_LINES:
                # The status has been sent. Breaking the connection tells the caller that the table is incomplete.
                request.scope["state"]["transport"].abort()
                await request.receive()
                raise ClientDisconnect from None
            await self._deliver(ReplyPiece(wire.encode({"error": wire.problem_of(error)}) + b"\n"))

    async def _deliver(self, piece: ReplyPiece) -> None:
        if not self._has_begun:
            self._has_begun = True
            kind = f"{CSV}; charset=utf-8" if self._reply_type == CSV else self._reply_type
            headers = [(b"content-type", kind.encode()), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": [*headers, *piece.headers]})
        await self._send({"type": "http.response.body", "body": piece.body, "more_body": True})


def _make_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="ainode-"))
    except OSError as error:
        raise Unavailable(f"The node cannot store the file: {error.strerror}.") from None


def _save(body: memoryview, folder: Path) -> int:
    if not body:
        raise InvalidInput("The file is empty, or was not sent as the request's body.", "file")
    if bytes(body[:2]) == b'{"':
        raise InvalidInput("This route takes a CSV, Parquet or xlsx file. For JSON, use /v1/forecast.", "file")
    try:
        return (folder / BODY_FILE).write_bytes(body)
    except OSError as error:
        raise Unavailable(f"The node cannot store the file: {error.strerror}.") from None
