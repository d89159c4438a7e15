"""Reads a request's body within limits, cancels its work if the client leaves, and writes large replies in pieces."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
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
"""A body up to this size is converted on the event loop, which is quicker than handing it to a thread."""
SMALL_POINTS = 8192

_converters = ThreadPoolExecutor(2, "http-convert")
"""There are only two threads, because each competes with the event loop for the interpreter's lock."""


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_converters, function, *arguments)


class Bodies:
    """Reads request bodies. Each is at most `max_message_mib`, and all those being read are at most twice that."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limit = settings.max_message_mib * MIB
        self._num_held = 0

    async def read(self, request: Request, parse: Callable[[memoryview], T], may_expand: bool = False) -> T:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "zstd"):
            raise UnsupportedEncoding(f"A body may be gzip or zstd, not {quoted(encoding)}.", "Content-Encoding")
        stated_length = int(request.headers.get("content-length", 0))
        self._check_size(stated_length)
        body, num_charged = _Buffer(stated_length), 0
        try:
            # Bytes count against the shared limit only as they arrive, so a false Content-Length reserves nothing.
            # Small bodies do not count at all, so large ones cannot keep them out.
            async with asyncio.timeout(self._settings.request_timeout_s) as deadline:
                async for piece in request.stream():
                    self._check_size(len(body) + len(piece))
                    body.append(piece)
                    if len(body) > SMALL_BYTES:
                        num_charged += self._charge(len(body) - num_charged)
                        deadline.reschedule((deadline.when() or 0) + len(piece) / MIB)
            if encoding != "identity":
                compressed, body = await off_loop(_Decompressor, body.view(), encoding), _Buffer()
                while piece := await off_loop(compressed.read):
                    self._check_size(len(body) + len(piece))
                    num_charged += self._charge(len(piece))
                    body.append(piece)
            is_quick = len(body) <= SMALL_BYTES and not may_expand
            return parse(body.view()) if is_quick else await off_loop(parse, body.view())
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


class _Buffer:
    """Collects a body. Growing a bytearray costs a page fault every 4 KiB, which is most of the time for a large body.

    So after the first 2 MiB, the rest of the stated length is allocated at once by numpy, which asks for huge pages.
    The system still commits that memory only as the bytes arrive.
    """

    def __init__(self, stated_length: int = 0) -> None:
        self._stated_length, self._length = stated_length, 0
        self._bytes: bytearray | memoryview = bytearray()

    def __len__(self) -> int:
        return self._length

    def append(self, piece: bytes) -> None:
        if 2 * MIB <= len(self._bytes) < self._stated_length:
            whole = np.empty(self._stated_length, np.uint8).data
            whole[: self._length] = self._bytes
            self._bytes = whole
        self._bytes[self._length : self._length + len(piece)] = piece
        self._length += len(piece)

    def view(self) -> memoryview:
        return memoryview(self._bytes)[: self._length]


class _Decompressor:
    def __init__(self, body: memoryview, encoding: str) -> None:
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
    """A large reply is encoded as the client reads it, so it is never whole in memory. It may hold iterators."""
    if num_points <= SMALL_POINTS:
        return reply(document)
    return _LargeReply(document, num_points)


class _LargeReply(StreamingResponse):
    def __init__(self, document: Mapping[str, Any], num_points: int) -> None:
        self._pieces, self._num_points = _in_pieces(document), num_points
        super().__init__(self._pieces, media_type=JSON)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["delivery"].count(8 * self._num_points)
        try:
            await super().__call__(scope, receive, send)
        finally:
            # If the client has left, closing the generator frees the result now, not at the next garbage collection.
            with suppress(ValueError):  # At shutdown, a thread may still be making a piece.
                self._pieces.close()


def _in_pieces(document: Mapping[str, Any]) -> Generator[bytes, None, None]:
    piece = bytearray()
    for part in _parts(document):
        piece += part
        if len(piece) > MIB // 4:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _parts(value: Any) -> Iterator[bytes]:
    """The same JSON as `wire.encode` gives, in parts that are each quick to make."""
    if _size(value) <= SMALL_POINTS:
        yield wire.encode(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + wire.encode({key: 0})[1:-2]
            yield from _parts(item)
        yield b"}"
    elif isinstance(value, np.ndarray) and value.ndim == 1:
        for start in range(0, len(value), SMALL_POINTS):
            yield (b"," if start else b"[") + wire.encode(value[start : start + SMALL_POINTS])[1:-1]
        yield b"]"
    else:
        yield b"["
        for number, item in enumerate(value):
            if number:
                yield b","
            yield from _parts(item)
        yield b"]"


def _size(value: Any) -> float:
    """How many numbers a value holds. Lists and iterators may be long, so they count as large without being read."""
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    return math.inf if hasattr(value, "__next__") or isinstance(value, list) else 1


class EventStream(Response):
    """Server-sent events. The status is sent with the first chunk, so a refused request gets its error's status."""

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
                    # Without this, chunks that are ready would keep other requests from running.
                    await asyncio.sleep(0)
                    chunk = await anext(chunks, None)
            except AinodeError as error:
                ending = wire.ERROR_EVENT + b"data: %b\n\n" % wire.encode(wire.problem_of(error))
        await send({"type": "http.response.body", "body": ending})
