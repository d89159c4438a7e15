"""A server of Thrift frames on the event loop. An idle connection needs no thread and no task."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import cast

from ainode.config import MIB, Settings
from ainode.errors import Unavailable
from ainode.iotdb.messages import HEADER_BYTES, MalformedMessage, check_first_byte

log = logging.getLogger(__name__)

Handler = Callable[[bytes, str], Awaitable[bytes]]
"""Takes a message and its sender's address, and returns the frame to send back."""

HANDSHAKE_TIMEOUT_S = 10.0
CLOSE_TIMEOUT_S = 1.0
WARNING_INTERVAL_S = 1.0
MAX_PIPELINED_BYTES = 64 * 1024
"""Once this much waits behind a connection's running call or unread reply, no more is read from it."""


class FrameServer:
    """Holds the limits that all connections share."""

    def __init__(self, settings: Settings, handle: Handler, count_unsent: Callable[[str, int], None]) -> None:
        self.settings = settings
        self.handle = handle
        self.count_unsent = count_unsent
        self.connections: set[Connection] = set()
        self.buffered_bytes = 0
        """Bytes that all connections have received and not yet passed to the handler."""
        self._listener: asyncio.Server | None = None
        self._next_warning = 0.0

    async def start(self, tls: ssl.SSLContext | None) -> int:
        """Start listening, and return the port."""
        address, port = self.settings.rpc_address, self.settings.rpc_port
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: Connection(self),
                address,
                port,
                backlog=2048,
                ssl=tls,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S if tls else None,
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise Unavailable(f"Cannot listen for Thrift on {address}:{port}: {cause}.", "rpc_port") from None
        return int(self._listener.sockets[0].getsockname()[1])

    async def close(self) -> None:
        """Stop listening, give running calls a moment to reply, and cancel the rest."""
        if self._listener:
            self._listener.close()
        if calls := [each.call for each in self.connections if each.call]:
            await asyncio.wait(calls, timeout=CLOSE_TIMEOUT_S)
        for connection in list(self.connections):
            connection.close()
        # Transports release their sockets on the loop's next turn.
        await asyncio.sleep(0)

    def admit(self, connection: Connection) -> None:
        if not self._is_allowed(connection.peer):
            connection.drop("it is not among ain_rpc_allowed_clients")
            return
        if len(self.connections) >= self.settings.max_connections:
            # Close the connection that has been idle longest. Refusing the new one could block the heartbeat.
            # IoTDB reconnects when it finds a pooled connection closed.
            idle = (each for each in self.connections if not each.call)
            victim = min(idle, key=lambda each: each.idle_since, default=connection)
            victim.drop(f"ain_max_connections ({self.settings.max_connections}) is reached")
            if victim is connection:
                return
        self.connections.add(connection)

    def count_buffered(self, change: int) -> None:
        self.buffered_bytes += change
        while change > 0 and self.buffered_bytes > self.settings.max_queued_mib * MIB:
            largest = max(self.connections, key=lambda each: len(each.buffer))
            largest.drop(f"unfinished messages fill ain_max_queued_mib ({self.settings.max_queued_mib})")

    def report_drop(self, peer: str, reason: str) -> None:
        """Log at most one warning a second, however many connections are dropped."""
        level = logging.DEBUG
        if time.monotonic() >= self._next_warning:
            level, self._next_warning = logging.WARNING, time.monotonic() + WARNING_INTERVAL_S
        log.log(level, "Closed a Thrift connection from %s: %s.", peer, reason)

    def _is_allowed(self, peer: str) -> bool:
        networks = self.settings.rpc_allowed_clients
        return not networks or (bool(peer) and any(ipaddress.ip_address(peer) in network for network in networks))


class Connection(asyncio.Protocol):
    """Answers its calls one at a time, in order. It reads a little meanwhile, so that it sees its caller hang up."""

    def __init__(self, server: FrameServer) -> None:
        self.peer = ""
        self.buffer = bytearray()
        self.call: asyncio.Task[None] | None = None
        self.idle_since = time.monotonic()
        self._server, self._loop = server, asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._open = True
        self._can_write = self._reading = True
        self._unsent_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or [""])[0]
        self._server.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()

    def data_received(self, data: bytes) -> None:
        if self._open:
            self.buffer += data
            self._server.count_buffered(len(data))
            self._advance()

    def pause_writing(self) -> None:
        self._can_write = False
        self._set_unsent(self._transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._can_write = True
        self._set_unsent(0)
        self._advance()

    def close(self) -> None:
        self._release()
        self._transport.close()

    def drop(self, reason: str) -> None:
        self._server.report_drop(self.peer, reason)
        self._release()
        self._transport.abort()

    def _advance(self) -> None:
        if self._open and not self.call:
            self._start_call()
        wanted = len(self.buffer) < MAX_PIPELINED_BYTES or (self._can_write and not self.call)
        if wanted != self._reading and not self._transport.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def _set_unsent(self, num_bytes: int) -> None:
        """A reply that waits for its reader counts against the node's memory."""
        if num_bytes != self._unsent_bytes:
            self._server.count_unsent(self.peer, num_bytes - self._unsent_bytes)
            self._unsent_bytes = num_bytes

    def _start_call(self) -> None:
        """Start the next call if all of it has arrived. A client that is slow to send or to read gets a deadline."""
        try:
            payload = self._next_payload() if self._can_write else None
        except MalformedMessage as error:
            self.drop(str(error))
            return
        if payload is not None:
            self._clear_deadline()
            self.call = self._loop.create_task(self._answer(payload))
        elif self._can_write and not self.buffer:
            self._clear_deadline()
        elif not self._deadline:
            timeout_s = self._server.settings.request_timeout_s
            reason = f"it took more than {timeout_s:g} s to send a message or to read a reply"
            self._deadline = self._loop.call_later(timeout_s, self.drop, reason)

    def _next_payload(self) -> bytes | None:
        buffer, limit_mib = self.buffer, self._server.settings.max_message_mib
        if len(buffer) < HEADER_BYTES:
            return None
        size = int.from_bytes(buffer[:HEADER_BYTES])
        if size > limit_mib * MIB:
            raise MalformedMessage(f"it announced a message of {size} bytes, but ain_max_message_mib is {limit_mib}")
        if len(buffer) > HEADER_BYTES:
            check_first_byte(buffer[HEADER_BYTES])
        end = HEADER_BYTES + size
        if len(buffer) < end:
            return None
        payload = bytes(memoryview(buffer)[HEADER_BYTES:end])
        del buffer[:end]
        self._server.count_buffered(-end)
        return payload

    async def _answer(self, payload: bytes) -> None:
        try:
            frame = await self._server.handle(payload, self.peer)
        except MalformedMessage as error:
            self.drop(str(error))
        except Exception:
            log.exception("Could not answer a Thrift call")
            self.drop("its call could not be answered")
        else:
            if not self._transport.is_closing():
                self._transport.write(frame)
            self.call, self.idle_since = None, time.monotonic()
            self._advance()

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _release(self) -> None:
        """Free the connection's buffer and cancel its running call. Safe to repeat."""
        self._open = False
        self._server.connections.discard(self)
        self._server.count_buffered(-len(self.buffer))
        self.buffer.clear()
        self._set_unsent(0)
        self._clear_deadline()
        if self.call:
            self.call.cancel()
            self.call = None  # The cancelled task's traceback holds this connection and the message.
