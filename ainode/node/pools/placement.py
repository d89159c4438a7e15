"""A model on a pool."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from ainode.errors import AinodeError
from ainode.node.requests.job import ServedModel

log = logging.getLogger(__name__)

FIRST_JOB_SIZE = 4
"""The series in a job, until a step has shown how many fit into one."""


@dataclass(eq=False)
class Placement:
    """It outlasts restarts of the pool, which load it again."""

    model: ServedModel
    pinned: bool
    """The user chose this device, so the router does not load the model on others when it is busy."""
    kept: bool = False
    """It was loaded on request, not on demand, and is not unloaded to make room."""
    state: Literal["loading", "loaded", "dormant", "unloading", "gone"] = "loading"
    """Dormant: its statistical worker has been replaced, and the new one loads it when it is next needed."""
    leaving: bool = False
    """It takes no new jobs, and is unloaded when the last has ended."""
    superseded: bool = False
    """Another model has taken its id. It leaves when the requests that began on it have ended."""
    successor: Literal["no", "loading", "waiting"] = "no"
    """`loading` if its load began while the version that it replaces was still on the pool.

    `waiting` if that load ran out of memory, and will be tried again once the old version has been unloaded.
    """
    error: AinodeError | None = None
    since: float = field(default_factory=time.monotonic)
    """The time of the latest of these: the start of its load, its last use, and its removal."""
    num_crashes: int = 0
    num_jobs: int = 0
    resident_bytes: int = 0
    """Of the weights that it runs on. A model and its adapters share them."""
    adapter_bytes: int = 0
    token_s: float = 0.0
    job_size: int = FIRST_JOB_SIZE
    """How many series fill a step, going by the last one."""

    @property
    def open(self) -> bool:
        return self.state == "loaded" and not self.leaving


def evict_idle(placements: Collection[Placement], num_bytes: int) -> bool:
    """Have idle models that were loaded on demand leave, longest unused first, if that frees enough."""
    if num_bytes <= 0:
        return False
    idle = [each for each in placements if each.open and not each.kept and not each.num_jobs]
    idle.sort(key=lambda each: each.since)
    num_users = Counter(each.model.base_key for each in placements)
    for count, last in enumerate(idle, start=1):
        num_users[last.model.base_key] -= 1
        num_bytes -= last.adapter_bytes + (0 if num_users[last.model.base_key] else last.resident_bytes)
        if num_bytes <= 0:
            for placement in idle[:count]:
                log.info("Unloading %s to make room", placement.model.id)
                placement.leaving = True
            return True
    return False
