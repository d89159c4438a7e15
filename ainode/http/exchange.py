"""One request's way in and out: its body within bounds, its work tied to its connection, its reply in pieces."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ainode.api import wire
from ainode.config import MIB, Settings
from ainode.errors import AinodeError, InvalidInput, LimitExceeded, Overloaded, quoted
from ainode.forecasts import Chunk
from ainode.http.errors import RequestTimeout, UnsupportedEncoding

T = TypeVar("T")

JSON = "application/json"
ARROW = "application/vnd.apache.arrow.stream"
EVENTS = "text/event-stream"

SMALL_BYTES = 64 * 1024
"""Up to this, converting on the loop is quicker than handing over to a thread."""
SMALL_POINTS = 8192

_converters = ThreadPoolExecutor(2, "http-convert")
"""Few, since they take turns at the interpreter with the loop."""


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_converters, function, *arguments)


class Bodies:
    """Reads request bodies. Each is at most `max_message_mib`, and all that are in hand at most twice that."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limit = settings.max_message_mib * MIB
        self._num_held = 0

    async def read(self, request: Request, parse: Callable[[bytearray], T], may_expand: bool = False) -> T:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "zstd"):
            raise UnsupportedEncoding(f"A body may be gzip or zstd, not {quoted(encoding)}.", "Content-Encoding")
        self._check_size(int(request.headers.get("content-length", 0)))
        body, num_charged = bytearray(), 0
        try:
            # Bytes are charged as they come, so that claiming a length reserves nothing, and a small body is not
            # charged at all, so that large ones cannot crowd it out.
            async with asyncio.timeout(self._settings.request_timeout_s) as deadline:
                async for piece in request.stream():
                    self._check_size(len(body) + len(piece))
                    body += piece
                    if len(body) > SMALL_BYTES:
                        num_charged += self._charge(len(body) - num_charged)
                        deadline.reschedule((deadline.when() or 0) + len(piece) / MIB)
            if encoding != "identity":
                compressed, body = await off_loop(_Decompressor, body, encoding), bytearray()
                while piece := await off_loop(compressed.read):
                    self._check_size(len(body) + len(piece))
                    num_charged += self._charge(len(piece))
                    body += piece
            return parse(body) if len(body) <= SMALL_BYTES and not may_expand else await off_loop(parse, body)
        except TimeoutError:
            raise RequestTimeout("The body came too slowly (ain_request_timeout_s, and a second a MiB).") from None
        finally:
            self._num_held -= num_charged

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._limit:
            raise LimitExceeded(f"A body may take {self._settings.max_message_mib} MiB (ain_max_message_mib).")

    def _charge(self, num_bytes: int) -> int:
        if self._num_held + num_bytes > 2 * self._limit:
            raise Overloaded("Too many large bodies are being read at once. Try again shortly.")
        self._num_held += num_bytes
        return num_bytes


class _Decompressor:
    def __init__(self, body: bytearray, encoding: str) -> None:
        import pyarrow as pa

        self._encoding = encoding
        self._stream = pa.CompressedInputStream(pa.BufferReader(body), encoding)

    def read(self) -> bytes:
        try:
            return bytes(self._stream.read(MIB))
        except OSError:
            raise InvalidInput(f"The body is not valid {self._encoding}.", "Content-Encoding") from None


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancel the work if the client goes. The body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        abandoned = working.cancel()
    if abandoned:
        await asyncio.wait((working,))
        if working.cancelled():
            raise ClientDisconnect
    return working.result()


def reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(wire.encode(document), status, headers, JSON)


def bulk_reply(document: Mapping[str, Any], num_points: int) -> Response:
    """A large one is written as the client reads it, so that it never exists as a whole."""
    if num_points <= SMALL_POINTS:
        return reply(document)
    return StreamingResponse(_in_pieces(document), media_type=JSON)


def _in_pieces(document: Mapping[str, Any]) -> Iterator[bytes]:
    piece = bytearray()
    for part in _parts(document):
        piece += part
        if len(piece) > MIB // 4:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _parts(value: Any) -> Iterator[bytes]:
    """The same JSON as `wire.encode` gives, in parts that are each quick to make."""
    is_large = isinstance(value, np.ndarray) and value.size > SMALL_POINTS
    if isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + wire.encode({key: 0})[1:-2]
            yield from _parts(item)
        yield b"}"
    elif is_large and value.ndim == 1:
        for start in range(0, len(value), SMALL_POINTS):
            yield (b"," if start else b"[") + wire.encode(value[start : start + SMALL_POINTS])[1:-1]
        yield b"]"
    elif is_large or (isinstance(value, list) and value):
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from _parts(item)
        yield b"]"
    else:
        yield wire.encode(value)


class EventStream(Response):
    """Server-sent events. The status waits for the first chunk, so that a refusal has its own."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        super().__init__()
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._relay(send))

    async def _relay(self, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            chunk = await anext(chunks, None)
            headers = {b"content-type": EVENTS.encode(), b"cache-control": b"no-store", b"x-accel-buffering": b"no"}
            await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
            ending = b""
            try:
                while chunk is not None:
                    small = chunk.forecast.size * (1 + len(chunk.quantiles)) <= SMALL_POINTS
                    data = wire.encode(chunk) if small else await off_loop(wire.encode, chunk)
                    await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": True})
                    # Neither sending nor a chunk that is ready gives the loop a turn.
                    await asyncio.sleep(0)
                    chunk = await anext(chunks, None)
            except AinodeError as error:
                ending = wire.ERROR_EVENT + b"data: %b\n\n" % wire.encode(wire.problem_of(error))
        await send({"type": "http.response.body", "body": ending})
