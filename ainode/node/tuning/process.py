"""Runs one job in a child process, which is gone by the time that the job has ended, however it ends."""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import closing, suppress

from ainode.config import MIB, Settings
from ainode.engine.messages import FRAME_HEADER, frame
from ainode.errors import AinodeError, OutOfMemory, Unavailable
from ainode.node.pools.process import child_environment, start_module
from ainode.node.threads import in_thread
from ainode.node.tuning.messages import Assignment, FromJob, Report, Trained

MEMORY_CHECK_S = 0.25
ENVIRONMENT = {
    # All that a job reads is on this host already.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # A thread that spins while it waits would take a core from the forecasts.
    "OMP_WAIT_POLICY": "passive",
}


async def train_in_process(assignment: Assignment, settings: Settings, report: Callable[[Report], None]) -> Trained:
    message = await in_thread(frame, assignment)
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = _start_trainer(theirs, settings.tune_nice)
        talking = asyncio.create_task(_talk(ours, message, report))
        try:
            while not (await asyncio.wait([talking], timeout=MEMORY_CHECK_S))[0]:
                _check_memory(process.pid, settings.tune_memory_mib)
        finally:
            talking.cancel()
            process.kill()
            while process.poll() is None or not talking.done():
                await asyncio.sleep(0.01)
    if (outcome := talking.result()) is None:
        raise _death(process.returncode)
    if isinstance(outcome, AinodeError):
        raise outcome
    return outcome


def _start_trainer(connection: socket.socket, nice: int) -> subprocess.Popen[bytes]:
    # With more than one GPU in sight, the trainer would divide each batch among them.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    environment = child_environment() | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": first_gpu}
    try:
        return start_module("ainode.training", connection, environment, str(nice))
    except OSError as error:
        raise Unavailable(f"Cannot start the job's process: {error.strerror}.") from None


async def _talk(
    connection: socket.socket, assignment: bytes, report: Callable[[Report], None]
) -> Trained | AinodeError | None:
    """The process's last message, or None if it ended without one."""
    reader, writer = await asyncio.open_unix_connection(sock=connection.dup())
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        writer.write(assignment)
        while True:
            (size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
            message: FromJob = pickle.loads(await reader.readexactly(size))
            if isinstance(message, Trained | AinodeError):
                return message
            report(message)
    return None


def _check_memory(pid: int, limit_mib: int) -> None:
    import psutil

    with suppress(psutil.Error):
        if psutil.Process(pid).memory_info().rss > limit_mib * MIB:
            problem = f"The job was stopped because it took more than {limit_mib:,} MiB (ain_tune_memory_mib)."
            raise OutOfMemory(f"{problem} Give a smaller batch_size or context_length.", "batch_size")


def _death(status: int) -> AinodeError:
    if status == -signal.SIGKILL:
        return Unavailable("The job's process was killed, perhaps for lack of memory. Nothing was saved.")
    how = f"with status {status}" if status >= 0 else f"on signal {-status}"
    return Unavailable(f"The job's process ended {how}. Nothing was saved.")
