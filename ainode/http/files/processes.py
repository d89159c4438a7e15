"""The child processes that work on files: how many there may be, who gets one, and how much memory they may take."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

import psutil

from ainode.config import MIB, Settings
from ainode.errors import AinodeError, LimitExceeded, Overloaded, Unavailable
from ainode.http.files.messages import Pipes, WorkerIdle
from ainode.node.pools.process import child_environment
from ainode.node.threads import in_thread

MAX_PROCESSES = 4
MAX_PER_CLIENT = 3
MAX_WAITING_FILES = 32
KEEP_IDLE_S = 300
"""One process stays this long after its job, since importing pandas takes longer than most files do."""
MAX_IDLE_GROWTH = 256 * MIB


class FileProcess:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ainode.http.files.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
            process_group=0,  # Ctrl-C must leave it to finish while the node drains.
        )
        assert self._process.stdout
        assert self._process.stdin
        self._pipes = Pipes(self._process.stdout, self._process.stdin)
        self._start_bytes = 0
        self.pid = self._process.pid
        self.is_idle = False
        """Whether its job has come to an end, so that it can take another."""

    async def wait_until_started(self) -> None:
        if not isinstance(await self.receive(), WorkerIdle):
            raise Unavailable("The process that reads files did not start. The node's log has the details.")
        self._start_bytes = self.growth()

    async def send(self, message: object) -> None:
        await in_thread(self._pipes.send, message)

    async def receive(self) -> object:
        """None once the process has ended."""
        return await in_thread(self._pipes.receive)

    def growth(self) -> int:
        """The memory that it has taken since its start, in bytes."""
        try:
            return int(psutil.Process(self.pid).memory_info().rss) - self._start_bytes
        except psutil.Error:
            return 0

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> asyncio.Future[None]:
        """The future is done once the process is gone."""
        self._process.kill()
        return in_thread(self._reap)

    def _reap(self) -> None:
        with suppress(OSError), self._process:  # Leaving this block closes the pipes and waits.
            pass


class FileProcesses:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._places = asyncio.Semaphore(MAX_PROCESSES)
        self._client_places: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._num_files = 0
        self.busy: set[FileProcess] = set()
        self._idle: tuple[FileProcess, asyncio.TimerHandle] | None = None

    @asynccontextmanager
    async def lend(self, client: str) -> AsyncIterator[FileProcess]:
        """Wait for a process. Unless it is idle when it comes back, it is killed, which stops its work."""
        if self._num_files >= MAX_PROCESSES + MAX_WAITING_FILES:
            raise Overloaded(f"The node is busy: {MAX_WAITING_FILES} files are waiting. Try again shortly.")
        self._num_files += 1
        try:
            async with self._client_places.setdefault(client, asyncio.Semaphore(MAX_PER_CLIENT)), self._places:
                warm = self._take_idle()
                process = warm or FileProcess()
                self.busy.add(process)
                try:
                    if not warm:
                        await process.wait_until_started()
                    process.is_idle = False
                    yield process
                finally:
                    self.busy.remove(process)
                    if process.is_idle and not self._idle and process.growth() < MAX_IDLE_GROWTH:
                        self._idle = process, asyncio.get_running_loop().call_later(KEEP_IDLE_S, self._end_idle)
                    else:
                        await process.kill()
        finally:
            self._num_files -= 1

    def memory_error(self, process: FileProcess) -> AinodeError | None:
        """All the processes together may take `ain_max_queued_mib`. Beyond that, the largest has to go."""
        limit = self._settings.max_queued_mib
        growths = {each: each.growth() for each in self.busy}
        if growths[process] > limit * MIB:
            return LimitExceeded(
                f"The work on this file takes over {limit} MiB of memory (ain_max_queued_mib).", "file"
            )
        if sum(growths.values()) > limit * MIB and growths[process] == max(growths.values()):
            return Overloaded(f"The node is busy: files take {limit} MiB (ain_max_queued_mib). Try again shortly.")
        return None

    async def close(self) -> None:
        await asyncio.gather(*(process.kill() for process in (*self.busy, self._take_idle()) if process))

    def _take_idle(self) -> FileProcess | None:
        if self._idle is None:
            return None
        (process, timer), self._idle = self._idle, None
        timer.cancel()
        if process.is_alive():
            return process
        process.kill()
        return None

    def _end_idle(self) -> None:
        if process := self._take_idle():
            process.kill()
