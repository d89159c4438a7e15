"""What runs on a Ray host: a request pool in a thread of an actor, and the host's copies of model files."""

from __future__ import annotations

import atexit
import fcntl
import os
import pickle
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray

from ainode import __version__
from ainode.config import Settings
from ainode.engine import messages as m
from ainode.engine.pool import Arrival, serve
from ainode.engine.resources import host_memory, return_memory_when_idle
from ainode.node.catalogue.holds import remove_if_unused

FOLDER_PREFIX = "ainode-ray-"
LINGER_S = 0.05
MESSAGE_PIECE_BYTES = 96 * 1024
"""A larger argument would go through Ray's object store, which blocks the caller while it is full."""


class Outbox:
    """A pool's messages, until the node fetches them.

    Every trip through Ray costs time at both ends, so `StepStarted` waits briefly to travel with its `StepDone`. If
    the pool crashes meanwhile, that message is lost, and the node suspects every job that the pool held. Those jobs
    come back marked `alone`. Their steps do not start until the node has heard of them, so a second crash shows which
    job is at fault.
    """

    def __init__(self) -> None:
        self.suspects: set[int] = set()
        self._changed = threading.Condition()
        self._messages: list[bytes] = []
        self._urgent = self._closed = self._after_suspect = False
        self._num_put = self._num_heard = 0

    def put(self, message: m.FromPool) -> None:
        data, starting = pickle.dumps(message, pickle.HIGHEST_PROTOCOL), isinstance(message, m.StepStarted)
        confirm = False
        if isinstance(message, m.StepStarted):
            # A step with a suspected job starts only once the node has heard of it. So does the step after it:
            # otherwise a crash there would be blamed on the suspect, which the node would think was still running.
            suspect = not self.suspects.isdisjoint(part.id for part in message.parts)
            confirm, self._after_suspect = suspect or self._after_suspect, suspect
        with self._changed:
            self._messages.append(data)
            self._num_put += 1
            self._urgent |= confirm or not starting
            self._changed.notify_all()
            if confirm:
                number = self._num_put
                self._changed.wait_for(lambda: self._num_heard >= number)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def take(self) -> bytes:
        """Wait for messages. No bytes mean that the pool has ended.

        The node asks again only after it has handled the last ones, so each call confirms all earlier messages.
        """
        with self._changed:
            self._num_heard = self._num_put - len(self._messages)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._messages or self._closed)
            self._changed.wait_for(lambda: self._urgent or self._closed, LINGER_S)
            messages, self._messages, self._urgent = self._messages, [], False
        return b"".join(messages)


class Copies:
    """The model files that one node has sent to this host, by fingerprint. The host's pools share the folder.

    Each holds a shared lock on it, so a folder that nobody has locked was left by a node that has gone.
    """

    def __init__(self, root: Path, owner: str) -> None:
        self.folder = root / f"{FOLDER_PREFIX}{owner}"
        for other in root.glob(f"{FOLDER_PREFIX}*"):
            if other != self.folder:
                remove_if_unused(other)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def find(self, fingerprint: str) -> Path | None:
        return self.folder / fingerprint if (self.folder / fingerprint).exists() else None

    def write(self, name: str, offset: int, piece: bytes) -> None:
        """Add to a file of the model that is on its way."""
        (self.folder / "draft").mkdir(parents=True, exist_ok=True)
        with (self.folder / "draft" / name).open("ab" if offset else "wb") as file:
            file.write(piece)

    def finish(self, fingerprint: str) -> Path:
        return (self.folder / "draft").rename(self.folder / fingerprint)

    def keep_only(self, fingerprints: Collection[str]) -> None:
        for copy in self.folder.glob("*"):
            if copy.name not in fingerprints:
                shutil.rmtree(copy)

    def release(self) -> None:
        """The last pool to let go removes the folder."""
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        remove_if_unused(self.folder)


class PoolWorker:
    """Each concurrency group has one thread, so its calls run in the order in which the node made them.

    Messages go as plain bytes, which Ray passes on faster than anything else.
    """

    def __init__(self, version: str, config: m.PoolConfig, owner: str) -> None:
        if version != __version__:
            raise RuntimeError(f"its host has ainode {__version__}, and the node has {version}")
        self._inbox, self._outbox, self._pieces = SimpleQueue[Arrival](), Outbox(), list[bytes]()
        self._copies = Copies(Path(tempfile.gettempdir()), owner)
        atexit.register(self._copies.release)
        # Speeds are measured for each host, though several may mount one home.
        config = replace(config, profile_dir=Settings().system_dir / "profiles" / socket.gethostname())
        threading.Thread(target=self._serve, args=[config], daemon=True).start()
        return_memory_when_idle()

    def deliver(self, piece: bytes) -> None:
        """A short piece is the last of its list of messages."""
        self._pieces.append(piece)
        if len(piece) < MESSAGE_PIECE_BYTES:
            messages, self._pieces = pickle.loads(b"".join(self._pieces)), []
            self._outbox.suspects.update(each.id for each in messages if isinstance(each, m.Submit) and each.alone)
            self._inbox.put(messages)

    @ray.method(concurrency_group="fetch")
    def fetch(self) -> bytes:
        return self._outbox.take()

    @ray.method(concurrency_group="files")
    def with_copies(self, method: Callable[..., object], *arguments: object) -> object:
        return method(self._copies, *arguments)

    @ray.method(concurrency_group="files")
    def resident_bytes(self) -> int:
        return host_memory().used()

    def _serve(self, config: m.PoolConfig) -> None:
        try:
            serve(config, self._inbox, self._outbox.put)
        finally:
            self._outbox.close()


_OPTIONS: dict[str, Any] = {"concurrency_groups": {"fetch": 1, "files": 1}, "enable_task_events": False}
PoolActor = ray.remote(**_OPTIONS)(PoolWorker)
