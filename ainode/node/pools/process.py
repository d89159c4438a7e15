"""Starts the node's child processes. It imports only the standard library, so a command can start a pool early."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple


class PoolProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: socket.socket


_started_early: list[PoolProcess] = []


def start_early() -> None:
    """Let the first neural pool import torch while this process imports the rest and reads its settings.

    If no node comes to need that pool, it ends with this process.
    """
    _started_early.append(_spawn(neural=True))


def start_process(neural: bool) -> PoolProcess:
    return _started_early.pop() if neural and _started_early else _spawn(neural)


def child_environment() -> dict[str, str]:
    """A child finds the same modules as this process. numpy gets one thread, since more would compete with torch's."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}


def start_module(
    module: str, connection: socket.socket, environment: Mapping[str, str], *arguments: str
) -> subprocess.Popen[bytes]:
    """Run `python -m MODULE FD ARGUMENTS`, where FD is the child's end of a socket to this process."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(connection.fileno()), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=environment,
        pass_fds=[connection.fileno()],
        process_group=0,  # Ctrl-C must reach only the node, which decides when its children end.
    )


def pool_environment(neural: bool) -> dict[str, str]:
    environment = child_environment()
    environment["MALLOC_ARENA_MAX"] = "1"  # The pool asks for this too, but only once its first threads exist.
    if "OMP_WAIT_POLICY" not in environment:
        # By default an idle OpenMP thread spins for milliseconds, on a core that the thread it waits for may need.
        environment.setdefault("GOMP_SPINCOUNT", "3000")
    if not neural:
        environment["OMP_NUM_THREADS"] = "1"
    return environment


def _spawn(neural: bool) -> PoolProcess:
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            process = start_module("ainode.engine", theirs, pool_environment(neural), *(["neural"] if neural else []))
        except BaseException:
            ours.close()
            raise
    return PoolProcess(process, ours)
