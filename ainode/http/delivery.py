"""Sends replies. A large one counts against `ain_max_queued_mib` until it has gone, and must be read in time."""

from __future__ import annotations

import asyncio
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ainode.node.node import Node

SMALL_BYTES = 64 * 1024
"""A reply up to this size is neither counted nor timed. It fits the connection's write buffer, which is bounded."""
PIECE_BYTES = 1024 * 1024
MIN_BYTES_PER_S = 100 * 1024
"""A reader may keep its reply waiting for `ain_request_timeout_s`, and beyond that must keep up this speed."""


class Delivery:
    """One request's reply, on its way out. Routes find it in their scope, as `delivery`."""

    def __init__(self, node: Node, scope: Scope, send: Send) -> None:
        self.client = ""
        """Whose share of the node's memory the reply takes."""
        self._node, self._scope, self._send = node, scope, send
        self._num_counted = 0
        self._patience_s = node.settings.request_timeout_s

    def count(self, num_bytes: int) -> None:
        """Count this much memory for the reply until it has been sent, unless more is counted already."""
        if num_bytes > max(self._num_counted, SMALL_BYTES):
            self._node.count_unsent(self.client, num_bytes - self._num_counted)
            self._num_counted = num_bytes

    def end(self) -> None:
        if self._num_counted:
            self._node.count_unsent(self.client, -self._num_counted)

    async def send(self, message: Message) -> None:
        body, more_body = message.get("body", b""), message.get("more_body", False)
        if len(body) <= SMALL_BYTES and not more_body:
            await self._send(message)
            return
        self.count(len(body))
        whole = memoryview(body)
        for start in range(0, len(whole), PIECE_BYTES):
            await self._send_in_time(whole[start : start + PIECE_BYTES], more_body=True)
        if not more_body:
            await self._send_in_time(b"", more_body=False)

    async def _send_in_time(self, piece: bytes | memoryview, more_body: bool) -> None:
        """Sending waits until the client has read most of the previous piece. One that is too slow is disconnected."""
        loop = asyncio.get_running_loop()
        cutoff = loop.time() + self._patience_s
        timer = loop.call_at(cutoff, self._scope["state"]["transport"].abort)
        try:
            await self._send({"type": "http.response.body", "body": piece, "more_body": more_body})
        finally:
            timer.cancel()
        self._patience_s = cutoff - loop.time() + len(piece) / MIN_BYTES_PER_S


class Deliveries:
    """Middleware that gives every request a `Delivery`, and times those that bring work."""

    def __init__(self, app: ASGIApp, node: Node) -> None:
        self._app, self._node = app, node

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["delivery"] = delivery = Delivery(self._node, scope, send)
        started = time.perf_counter()
        try:
            await self._app(scope, receive, delivery.send)
        finally:
            delivery.end()
            if _brings_work(scope):
                self._node.metrics.time_request("http", started)


def _brings_work(scope: Scope) -> bool:
    """Whether the request is timed. Health checks, listings and model loads would distort the forecasts' latency."""
    return scope["method"] == "POST" and "endpoint" in scope and not scope["path"].startswith("/v1/models")
