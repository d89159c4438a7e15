"""A request pool as the child of a node: `python -m ainode.engine FD`, where FD is a socket to the node."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
from typing import Any, BinaryIO

from ainode.engine.messages import FRAME_HEADER, FromPool, frame
from ainode.engine.pool import Inbox, serve

_PR_SET_PDEATHSIG = 1


def _receive(source: BinaryIO) -> Any:
    try:
        (size,) = FRAME_HEADER.unpack(source.read(FRAME_HEADER.size))
        return pickle.loads(source.read(size))
    except Exception:
        os._exit(0)  # The node has gone, however it ended. Nothing here is worth finishing.


def main() -> None:
    if sys.platform == "linux":
        # A pool that is paused, or stuck with the interpreter's lock, would never see its socket close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    source, inbox, sending = connection.makefile("rb"), Inbox(), threading.Lock()
    config = _receive(source)

    def listen() -> None:
        while True:
            inbox.put(_receive(source))

    def send(message: FromPool) -> None:
        data = frame(message)
        try:
            with sending:
                connection.sendall(data)
        except OSError:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        serve(config, inbox, send)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
