"""One HTTP connection, with the bounds that uvicorn leaves to a proxy."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from ainode.api.wire import encode, problem_of
from ainode.errors import AinodeError, InvalidInput, LimitExceeded, Overloaded

MAX_HEAD_BYTES = 64 * 1024
IDLE_TIMEOUT_S = 75
"""Longer than the minute for which proxies commonly keep a connection, so that they close it first."""
MAX_PIPELINED = 8
"""Once this many requests wait behind the running one, no more is read from their connection."""
_SLICE_BYTES = 1024
"""The parser cannot be stopped within what it is given, so outside a body it gets only this much at a time."""


class _Flow(FlowControl):
    """uvicorn resumes reading after every reply, however many requests still wait. This can refuse to."""

    held = False

    def resume_reading(self) -> None:
        if not self.held:
            super().resume_reading()


class BoundedConnection(HttpToolsProtocol):
    """Limits a request's head, the requests sent ahead of their turn, silent peers, and the number of peers."""

    max_connections: int
    idle: dict[BoundedConnection, None]
    """The port's connections that have no request running, longest waiting first."""

    flow: _Flow
    _timer: asyncio.TimerHandle | None = None
    _running: RequestResponseCycle | None = None
    _unparsed = b""
    _head_bytes = 0
    """Bytes parsed since the last complete head or piece of a body."""
    _body_bytes_left = 0
    """Going by the request's Content-Length."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self.app_state = {**self.app_state, "transport": transport}  # Each request finds it in its scope's state.
        if len(self.connections) > self.max_connections:
            spare = next((each for each in self.idle if not each.transport.get_write_buffer_size()), None)
            if spare is None:
                self._refuse(Overloaded(f"All {self.max_connections} connections are busy (ain_max_connections)."))
                return
            del self.idle[spare]
            spare.transport.abort()
        self.idle[self] = None
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self.idle.pop(self, None)
        self._stop_watching()
        # uvicorn tells only the newest request, but with pipelining it is the oldest one that runs.
        self.cycle, self._unparsed = self._running or self.cycle, b""
        self.pipeline.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        data, start = self._unparsed + data, 0
        while start < len(data) and len(self.pipeline) < MAX_PIPELINED and not self.transport.is_closing():
            piece = data[start : start + max(self._body_bytes_left, _SLICE_BYTES)]
            start += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self._refuse(LimitExceeded(f"A request's address and headers may take {MAX_HEAD_BYTES // 1024} KiB."))
        self._unparsed = b"" if self.transport.is_closing() else data[start:]
        self.flow.held = bool(self._unparsed)
        if self.flow.held:
            self.flow.pause_reading()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        # The parser takes a request for another protocol to have no body, whatever length it states.
        self._body_bytes_left = 0 if self.parser.should_upgrade() else int(dict(self.headers).get(b"content-length", 0))
        super().on_headers_complete()
        if not self.pipeline:
            self._running = self.cycle
        self.idle.pop(self, None)
        if not self.flow.write_paused:
            self._stop_watching()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes_left -= len(body)
        # uvicorn appends each piece to a bytearray and later copies that to bytes. With empty bytes in place of the
        # bytearray, both steps give back the piece itself, so a large one is never copied.
        if len(body) > _SLICE_BYTES and not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._running = self.pipeline[-1][0] if self.pipeline else None
        if not self.pipeline and self in self.connections:
            self.idle[self] = None
            self._watch()
        super().on_response_complete()
        if self._unparsed:
            self.data_received(b"")
            if not self.transport.is_closing():
                self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self not in self.idle:
            self._stop_watching()

    def send_400_response(self, msg: str, *_: Any) -> None:
        self._refuse(InvalidInput("This is not a valid HTTP request."))

    def _refuse(self, error: AinodeError) -> None:
        body = encode(problem_of(error))
        retry = b"retry-after: 1\r\n" if isinstance(error, Overloaded) else b""
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
        self.transport.write(STATUS_LINE[error.http_status] + retry + headers + b"\r\n" + body)
        self.transport.close()

    def _watch(self) -> None:
        """Drop the peer unless, in time, it completes a request's head or reads some of its reply."""
        self._stop_watching()
        self._timer = self.loop.call_later(IDLE_TIMEOUT_S, self._check, self.transport.get_write_buffer_size())

    def _check(self, unread_before: int) -> None:
        if self.transport.get_write_buffer_size() < unread_before:
            self._watch()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
