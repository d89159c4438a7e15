"""A request pool as the child of a node: `python -m ainode.engine FD [neural]`, where FD is a socket to the node."""

from __future__ import annotations

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from importlib import import_module
from typing import Any

from ainode.engine.messages import FRAME_HEADER, FromPool, frame, unframe
from ainode.engine.pool import Arrival, serve
from ainode.engine.resources import return_memory_when_idle

_PR_SET_PDEATHSIG = 1
_FIRST_READ_BYTES = 2**15
"""Enough for a single series to come with its header, in one system call."""


class Channel:
    """The pool's `Inbox`, and its way back. The loop reads the socket itself, which saves a request a thread switch.

    Once the node has gone, however it ended, nothing here is worth finishing, so the process exits.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._local: deque[Arrival] = deque()
        self._received = b""
        """What has been read from the socket and not yet passed on."""
        self._wake_reader, self._wake_writer = os.pipe()
        self._readable = select.poll()
        for source in connection, self._wake_reader:
            self._readable.register(source, select.POLLIN)

    def put(self, item: Arrival) -> None:
        self._local.append(item)
        os.write(self._wake_writer, b"!")

    def empty(self) -> bool:
        return not (self._received or self._readable.poll(0))

    def get(self) -> Any:
        if not self._received:
            self._readable.poll()
        if self._local:
            os.read(self._wake_reader, 1)
            return self._local.popleft()
        while len(self._received) < FRAME_HEADER.size:
            self._received += self._receive(_FIRST_READ_BYTES)
        end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(self._received)[0]
        body, self._received = self._received[FRAME_HEADER.size : end], self._received[end:]
        while missing := end - FRAME_HEADER.size - len(body):
            body += self._receive(missing, socket.MSG_WAITALL)
        return unframe(body)

    def send(self, message: FromPool) -> None:
        data = frame(message)
        try:
            with self._sending:
                self._connection.sendall(data)
        except OSError:
            os._exit(0)

    def exit_on_hangup(self) -> None:
        """For a thread of its own, since the loop does not look at the socket during a step."""
        closed = select.poll()
        closed.register(self._connection, select.POLLHUP)
        closed.poll()
        os._exit(0)

    def _receive(self, size: int, flags: int = 0) -> bytes:
        try:
            data = self._connection.recv(size, flags)
        except OSError:
            data = b""
        if not data:
            os._exit(0)
        return data


def _import_ahead() -> None:
    """The slow part of a start needs no settings, so it is done while the node is still reading them."""
    gc.disable()  # Imports leave little garbage, and looking for it takes a tenth of their time.
    with suppress(Exception):  # The loader meets the same error, and can report it.
        import_module("ainode.kernels")
    gc.freeze()
    gc.enable()


def main() -> None:
    if sys.platform == "linux":
        # A pool that is paused, or stuck with the interpreter's lock, would never see its socket close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    channel = Channel(connection)
    threading.Thread(target=channel.exit_on_hangup, daemon=True).start()
    return_memory_when_idle()
    try:
        if "neural" in sys.argv:
            _import_ahead()
        serve(channel.get(), channel, channel.send)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
