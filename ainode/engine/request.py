"""One series inside a pool."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ainode.models.base import Row


@dataclass(eq=False, slots=True)
class InferenceRequest:
    """It is stepped, and re-queued with the state in `row`, until its horizon is covered."""

    id: int
    model: str
    row: Row
    client: str = ""
    call: int = 0
    alone: bool = False
    arrived: float = field(default_factory=time.monotonic)
    num_steps: int = 0
