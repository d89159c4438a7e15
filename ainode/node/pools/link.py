"""How the node starts a pool and talks to it, and the local way of doing so: a child process behind a socket."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Protocol

import psutil

from ainode.engine.messages import FRAME_HEADER, FromPool, PoolConfig, ToPool, frame, unframe
from ainode.node.pools.process import start_process


class Link(Protocol):
    async def run(self, receive: Callable[[FromPool], None]) -> str:
        """Start the pool and pass its messages on, in order, until it ends. Returns how it ended.

        When this returns, raises or is cancelled, the pool is gone.
        """

    def send(self, messages: Sequence[ToPool]) -> None:
        """Never blocks or raises. Called only once the pool has said `Ready`."""

    async def resident_bytes(self) -> int | None:
        """The memory of the pool's process, or None if it cannot be read. It does not wait for a step to end."""


class ChildProcess(asyncio.Protocol):
    """It is started as a module, not through multiprocessing, so the user's script needs no main guard."""

    def __init__(self, config: PoolConfig) -> None:
        self._config = config
        self._buffer = bytearray()
        self._closed = asyncio.Event()
        self.pid: int | None = None

    async def run(self, receive: Callable[[FromPool], None]) -> str:
        self._receive = receive
        process, ours = start_process(neural=self._config.device is not None)
        with ours:
            self.pid = process.pid
            try:
                loop = asyncio.get_running_loop()
                self._transport, _ = await loop.create_unix_connection(lambda: self, sock=ours.dup())
                self._transport.write(frame(self._config))
                with closing(self._transport):
                    await self._closed.wait()
            finally:
                process.kill()
                while process.poll() is None:
                    await asyncio.sleep(0.01)
        code = process.returncode
        return (
            f"it exited with status {code}" if code >= 0 else f"it ended on signal {-code} ({signal.strsignal(-code)})"
        )

    def send(self, messages: Sequence[ToPool]) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(list(messages)))

    async def resident_bytes(self) -> int | None:
        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return None

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= FRAME_HEADER.size:
            end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = unframe(buffer[FRAME_HEADER.size : end])
            del buffer[:end]
            self._receive(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
