"""A tuning job as the child of a node: `python -m ainode.training FD NICE`, where FD is a socket to the node."""

from __future__ import annotations

import gc
import os
import pickle
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from ainode.engine.messages import FRAME_HEADER, frame
from ainode.engine.resources import keep_freed_memory
from ainode.errors import AinodeError, OutOfMemory
from ainode.node.tuning.messages import FromJob


def _give_way(nice: int) -> None:
    """Forecasts come first for the processors, and if memory runs out the system is to kill this process first."""
    os.nice(nice)
    with suppress(OSError):  # Only Linux has this file.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _exit_with_node(connection: socket.socket) -> None:
    """The node sends nothing more, so this returns only when the node has gone."""
    with suppress(OSError):
        connection.recv(1)
    os._exit(0)


def _as_error(raised: Exception) -> AinodeError:
    if isinstance(raised, AinodeError):
        return raised
    # On a processor, torch reports a lack of memory as a plain RuntimeError.
    if isinstance(raised, MemoryError) or any(words in str(raised) for words in ("out of memory", "allocate memory")):
        return OutOfMemory("The job ran out of memory. Give a smaller batch_size or context_length.", "batch_size")
    traceback.print_exception(raised)
    return AinodeError(f"Training failed with a {type(raised).__name__}. The node's standard error has the details.")


def main() -> None:
    _give_way(int(sys.argv[2]))
    keep_freed_memory()
    connection = socket.socket(fileno=int(sys.argv[1]))
    with connection.makefile("rb") as incoming:
        (size,) = FRAME_HEADER.unpack(incoming.read(FRAME_HEADER.size))
        assignment = pickle.loads(incoming.read(size))
    threading.Thread(target=_exit_with_node, args=[connection], daemon=True).start()

    def send(message: FromJob) -> None:
        connection.sendall(frame(message))

    try:
        gc.disable()  # Imports leave little garbage, and looking for it takes much of their time.
        from ainode.training.trainer import train

        gc.freeze()
        gc.enable()
        send(train(assignment, send))
    except Exception as error:
        send(_as_error(error))


if __name__ == "__main__":
    with suppress(Exception):  # Only talking to the node can fail here, which means that it has gone.
        main()
    os._exit(0)
