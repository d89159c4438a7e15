"""The remote kind of `Link`: a pool as a Ray actor on a given host."""

from __future__ import annotations

import asyncio
import io
import logging
import pickle
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ainode import __version__
from ainode.config import MIB
from ainode.engine import messages as m
from ainode.errors import AinodeError, InvalidModel, Unavailable
from ainode.models.base import Checkpoint
from ainode.models.checkpoint import located, unchanged
from ainode.node.pools.supervisor import Supervisor
from ainode.node.ray.connection import GOODBYE_S, live_hosts, try_at_shutdown
from ainode.node.ray.worker import MESSAGE_PIECE_BYTES, Copies, PoolActor
from ainode.node.threads import in_thread

log = logging.getLogger(__name__)

FILE_PIECE_BYTES = 8 * MIB
_MEMORY_WAIT_S = 2
"""A host that does not answer must not hold up the other metrics."""
_RESOURCE_WAIT_S = 3


@dataclass(eq=False)
class Host:
    id: str
    name: str
    pools: dict[int | None, Supervisor] = field(default_factory=dict)
    """By GPU; None for the processors."""
    owner: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the folder that holds this node's model files there."""
    copying: asyncio.Lock = field(default_factory=asyncio.Lock)
    leaving: bool = False


class RayLink:
    def __init__(self, host: Host, gpu: int | None, num_cpus: int, config: m.PoolConfig) -> None:
        self._host, self._gpu, self._num_cpus, self._config = host, gpu, num_cpus, config
        self._actor: Any = None
        self._chores: set[asyncio.Task[None]] = set()
        self._stepping = False

    async def run(self, receive: Callable[[m.FromPool], None]) -> str:
        self._receive = receive
        try:
            self._actor = await in_thread(self._create)
            while ray.is_initialized() and (data := await self._actor.fetch.remote()):
                pickles = io.BytesIO(data)
                while pickles.tell() < len(data):
                    self._pass_on(pickle.load(pickles))
                await asyncio.sleep(0)  # Let callers have their answers before time is spent on the next fetch.
        except AinodeError as error:
            return error.message
        except RayError as error:
            return await self._explain(error)
        finally:
            await self._end()
        return "its loop ended"

    def send(self, messages: Sequence[m.ToPool]) -> None:
        direct = []
        for message in messages:
            if isinstance(message, m.Load) and message.checkpoint.folder:
                self._start(self._load(message))  # Nothing else is sent about a model until it has loaded.
            else:
                direct.append(message)
        if direct:
            self._deliver(direct)

    async def resident_bytes(self) -> int | None:
        if not ray.is_initialized():
            return None
        try:
            async with asyncio.timeout(_MEMORY_WAIT_S):
                return int(await (await in_thread(self._actor.resident_bytes.remote)))
        except (RayError, TimeoutError):
            return None

    def _deliver(self, messages: list[m.ToPool]) -> None:
        if not ray.is_initialized():  # After a user's ray.shutdown(), any call would start a cluster of its own.
            return
        data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        for start in range(0, len(data) + 1, MESSAGE_PIECE_BYTES):
            self._actor.deliver.remote(data[start : start + MESSAGE_PIECE_BYTES])

    def _pass_on(self, message: m.FromPool) -> None:
        if isinstance(message, m.StepStarted | m.StepDone):
            self._stepping = isinstance(message, m.StepStarted) and bool(message.parts)
        self._receive(message)
        if isinstance(message, m.Ready | m.Unloaded | m.LoadFailed):
            self._start(self._remove_unused_copies())

    def _create(self) -> Any:
        needed = {"CPU": self._num_cpus, "GPU": int(self._gpu is not None)}
        deadline = time.monotonic() + _RESOURCE_WAIT_S  # A pool that has just ended may still hold its share.
        while True:
            free = available_resources_per_node().get(self._host.id, {})  # type: ignore[no-untyped-call]
            if all(free.get(name, 0) >= count for name, count in needed.items()) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if self._host.id not in live_hosts():
            raise Unavailable(f"its host {self._host.name} has left the Ray cluster")
        if free.get("GPU", 0) < needed["GPU"]:
            raise Unavailable(f"other work on Ray holds the GPUs of {self._host.name}")
        num_cpus = min(self._num_cpus, int(free.get("CPU", 0)))
        if num_cpus < self._num_cpus:
            log.warning("Other work on Ray leaves the pool on %s only %d processors.", self._host.name, num_cpus)
        placed = NodeAffinitySchedulingStrategy(self._host.id, soft=False)
        actor = PoolActor.options(num_cpus=num_cpus, num_gpus=needed["GPU"], scheduling_strategy=placed)
        return actor.remote(__version__, replace(self._config, threads=max(1, num_cpus)), self._host.owner)

    async def _explain(self, error: RayError) -> str:
        """Say how the pool ended, and tell the supervisor whom to suspect: see `Outbox`."""
        # Ray reports a dead process at once, but a lost host at first only as an actor that does not answer. No job is
        # to blame for a lost host, so the supervisor is told of a step with no jobs.
        if isinstance(error, ActorUnavailableError) or self._host.id not in await in_thread(live_hosts):
            self._receive(m.StepStarted([], 0))
            return f"its host {self._host.name} does not answer"
        if not self._stepping:
            jobs = self._host.pools[self._gpu].jobs.values()
            self._receive(m.StepStarted([m.Part(job.id, 0, len(job.tasks)) for job in jobs if not job.alone], 0))
        log.debug("%s", error)
        return f"its actor on {self._host.name} died: {_last_line(error)}"

    async def _end(self) -> None:
        for chore in self._chores:
            chore.cancel()
        if self._actor is None or not ray.is_initialized():
            return
        if self._host.leaving:
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._actor.with_copies.remote(Copies.release), GOODBYE_S)
        await try_at_shutdown(ray.kill, self._actor)

    async def _load(self, load: m.Load) -> None:
        error: AinodeError
        try:
            async with self._host.copying:
                checkpoint = await self._on_host(load.checkpoint)
        except RayTaskError as failure:
            error = Unavailable(f"Its files cannot be copied to {self._host.name}: {failure.cause}")
        except RayError as failure:
            # If the actor has died, `run` cancels this task during the pause, and the next pool loads the model.
            await asyncio.sleep(GOODBYE_S)
            error = Unavailable(f"Its files cannot be sent to {self._host.name}: {_last_line(failure)}")
        except OSError as failure:
            error = InvalidModel(f"Its files cannot be read: {failure.strerror}.")
        except InvalidModel as failure:
            error = failure
        else:
            self._deliver([load._replace(checkpoint=checkpoint)])
            return
        self._pass_on(m.LoadFailed(load.model, error))

    async def _on_host(self, checkpoint: Checkpoint) -> Checkpoint:
        """The host's copy of the files, and of an adapter's base. They are sent unless they are there."""
        base = await self._on_host(checkpoint.base) if checkpoint.base else None
        folder = await self._with_copies(Copies.find, checkpoint.fingerprint)
        while not folder:
            found = located(checkpoint)
            try:
                folder = await self._copy(found)
            except InvalidModel:
                # A model that is replaced during the copy has its files moved aside. Then the loop copies from there.
                if located(checkpoint) == found:
                    raise
        return replace(checkpoint, folder=folder, identity=None, base=base, once_replaced=None)

    async def _copy(self, checkpoint: Checkpoint) -> Path:
        with unchanged(checkpoint):
            for name in checkpoint.files:
                with checkpoint.weights.with_name(name).open("rb") as file:
                    offset = 0
                    while piece := await in_thread(file.read, FILE_PIECE_BYTES):
                        await self._with_copies(Copies.write, name, offset, piece)
                        offset += len(piece)
        folder: Path = await self._with_copies(Copies.finish, checkpoint.fingerprint)
        return folder

    async def _remove_unused_copies(self) -> None:
        async with self._host.copying:
            placements = (each for pool in self._host.pools.values() for each in pool.placements.values())
            used = {one for each in placements for one in _fingerprints(each.model.checkpoint)}
            with suppress(RayError):  # If this actor has died, the next pool on the host removes the copies.
                await self._with_copies(Copies.keep_only, used)

    async def _with_copies(self, method: Callable[..., object], *arguments: object) -> Any:
        if not ray.is_initialized():
            raise RayError("This process has left Ray.")
        return await (await in_thread(self._actor.with_copies.remote, method, *arguments))

    def _start(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def _fingerprints(checkpoint: Checkpoint) -> list[str]:
    return [each.fingerprint for each in (checkpoint, checkpoint.base) if each]


def _last_line(error: RayError) -> str:
    """Ray's messages end with their cause, and then some guesses."""
    return str(error).strip().splitlines()[-1].partition(" Worker exit detail")[0][:300].rstrip(".")
