"""How much a model may do in one step, and hold between steps, from measurements made when it was loaded."""

from __future__ import annotations

import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ainode.atomic import atomic_write
from ainode.engine.resources import HostMemory
from ainode.errors import LimitExceeded, OutOfMemory
from ainode.models.base import BlockModel, BlockRow, Model, Row
from ainode.models.task import TaskBlock, make_question, make_task
from ainode.series import Series

log = logging.getLogger(__name__)

MAX_STEP_TOKENS = 16384
MAX_ROW_TOKENS = 32768
"""The stated limit on one series' targets, covariates, context and samples taken together."""
_PROFILE_HORIZON = 1024
_PROFILE_MAX_SERIES = 256


@dataclass(frozen=True)
class Profile:
    token_s: float
    token_bytes: float


def measure(model: Model[Any], memory: HostMemory, step_s: float) -> Profile:
    """Step the longest context, on more and more series until a step's fixed costs no longer matter."""
    info = model.info
    history = Series(np.sin(np.arange(min(info.capabilities.max_context, 2**16)) / 7))
    task = make_task(info, make_question(info, min(_PROFILE_HORIZON, history.length)), history)

    def step(num_series: int) -> tuple[int, float]:
        if isinstance(model, BlockModel):
            rows = [model.prepare_block(TaskBlock.of(task).take(np.zeros(num_series, np.int64)))]
        else:
            rows = [model.prepare(task) for _ in range(num_series)]
        num_tokens, start = sum(row.num_tokens for row in rows), time.perf_counter()
        model.step(rows)
        return num_tokens, time.perf_counter() - start

    memory.release()
    before, num_series = memory.used(), 1
    memory.reset_peak()
    while True:
        num_tokens, seconds = step(num_series)
        used = max(memory.peak() - before, 1)
        full = num_series >= _PROFILE_MAX_SERIES or num_tokens * 4 > MAX_STEP_TOKENS or used * 8 > memory.free()
        if full or seconds > step_s / 4:
            # The first step of a size also pays for choosing kernels and faulting memory in, so it is timed again.
            return Profile(step(num_series)[1] / max(1, num_tokens), used / max(1, num_tokens))
        num_series *= 4


def read_profile(file: Path) -> Profile | None:
    """None if it is missing or damaged."""
    try:
        figures = {name: float(value) for name, value in json.loads(file.read_text()).items()}
        return Profile(**figures) if all(1e-12 < value < 1e12 for value in figures.values()) else None
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def write_profile(file: Path, profile: Profile) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as draft:
            draft.write_text(json.dumps(asdict(profile)))
    except OSError as error:
        log.warning("The model will be measured again at the next start, since %s cannot be written: %s", file, error)


def state_bytes_of(free_bytes: int, usage_ratio: float) -> int:
    """Of a model's working memory, a quarter is for KV state, a quarter for its cache and half for a step."""
    return int(free_bytes * usage_ratio / 4)


class Budget:
    def __init__(self, profile: Profile, step_s: float, free_bytes: int, usage_ratio: float, margin: float) -> None:
        self.token_s, self._step_s = profile.token_s, step_s
        self._shortest_s = step_s
        self._token_bytes, self._free_bytes = profile.token_bytes * margin, free_bytes
        self.state_bytes = state_bytes_of(free_bytes, usage_ratio)
        self._max_tokens = min(MAX_STEP_TOKENS, 2 * self.state_bytes / self._token_bytes)

    @property
    def step_tokens(self) -> int:
        return max(1, int(min(self._max_tokens, self._step_s / self.token_s)))

    @property
    def busy_tokens(self) -> int:
        """From this size on, a step's arithmetic hides its fixed cost, which is mostly that of reading the weights."""
        return int(2 * self._shortest_s / self.token_s)

    def observe(self, num_tokens: int, seconds: float) -> None:
        """Follow the real speed. Small steps say little about it, being mostly fixed costs."""
        self._shortest_s = min(self._shortest_s, seconds)
        if 2 * num_tokens >= self.step_tokens:
            self.token_s += 0.3 * (seconds / num_tokens - self.token_s)

    def check(self, row: Row) -> None:
        """Refuse a row that holds a series which could not run even alone."""
        num_tokens = row.num_tokens
        num_bytes = num_tokens * self._token_bytes + row.state_bytes
        if (num_tokens > MAX_ROW_TOKENS or num_bytes > self._free_bytes) and isinstance(row, BlockRow):
            num_tokens = int(row.series_tokens.max())
            num_bytes = float((row.series_tokens * self._token_bytes + row.series_state_bytes).max())
        advice = "Use fewer targets, covariates or samples, or a shorter context_length."
        if num_tokens > MAX_ROW_TOKENS:
            problem = f"This series comes to {num_tokens} tokens in one step, and the limit is {MAX_ROW_TOKENS}."
            raise LimitExceeded(f"{problem} {advice}", "series")
        if num_bytes > self._free_bytes:
            problem = f"This series needs {num_bytes / 2**20:.0f} MiB, and {self._free_bytes / 2**20:.0f} MiB are free."
            raise OutOfMemory(f"{problem} {advice}", "series")
