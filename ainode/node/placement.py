"""A model on a pool."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Literal

from ainode.errors import AinodeError
from ainode.node.job import ServedModel

MIN_WINDOW = 16


@dataclass(eq=False)
class Placement:
    """It outlasts restarts of the pool, which load it again."""

    model: ServedModel
    pinned: bool
    """It was given this device, so load does not spread it to others."""
    kept: bool = False
    """It was loaded on request, not on demand, and is not unloaded to make room."""
    state: Literal["loading", "loaded", "unloading", "gone"] = "loading"
    leaving: bool = False
    """It takes no new jobs, and is unloaded when the last has ended."""
    error: AinodeError | None = None
    since: float = field(default_factory=time.monotonic)
    """When it began to load, or was last used."""
    num_crashes: int = 0
    num_jobs: int = 0
    resident_bytes: int = 0
    token_s: float = 0.0
    window: int = MIN_WINDOW
    """How many of one call's jobs the pool may hold: enough for a few steps, so that it never waits for more."""

    @property
    def open(self) -> bool:
        return self.state == "loaded" and not self.leaving
