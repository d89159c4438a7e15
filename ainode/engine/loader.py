"""Brings a pool's device up, and models onto it."""

from __future__ import annotations

import hashlib
import logging
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from ainode import __version__
from ainode.engine.budget import Budget, Profile, measure, read_profile, state_bytes_of, write_profile
from ainode.engine.messages import LoadFailed, PoolConfig, Ready
from ainode.engine.resources import (
    CudaMemory,
    bound_kernel_caches,
    container_processors,
    host_memory,
    keep_freed_memory,
)
from ainode.errors import AinodeError, InvalidModel, OutOfMemory
from ainode.models import architectures
from ainode.models.base import BlockModel, Checkpoint, Model
from ainode.models.checkpoint import located, unchanged
from ainode.models.layers.prefix_cache import PrefixCache

if TYPE_CHECKING:
    from ainode.kernels import Kernels
    from ainode.models.layers.lora import Adaptable, LoraAdapter

log = logging.getLogger(__name__)

_MAX_PAUSE_S = 2
_PROFILE_METHOD = 2
"""Part of a profile's file name. It goes up whenever profiles measured in an earlier way would mislead."""


@dataclass(frozen=True)
class Resident:
    key: str
    model: Model[Any]
    budget: Budget
    num_bytes: int
    adapter: LoraAdapter | None = None
    """Set if it was an adapter that was asked for. The other fields are then its base model's."""


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError) or any(s in str(error) for s in ("out of memory", "can't allocate memory"))


class Loader:
    def __init__(self, config: PoolConfig) -> None:
        self.config = config
        self.kernels: Kernels | None = None
        self.memory = host_memory(config.memory_limit_bytes)
        self.ready = Ready("statistical libraries", num_gpus=0)
        self._stepping, self._may_step = threading.Lock(), threading.Event()
        self._may_step.set()
        if config.device is None:
            return

        import torch

        from ainode.engine.disk_cache.choice import remembered_kernels
        from ainode.kernels import choose_kernels

        bound_kernel_caches()
        keep_freed_memory()
        torch.set_num_threads(config.threads or max(1, int(min(torch.get_num_threads(), container_processors()))))
        self._enter_device()
        if config.on_gpu:
            self.memory = CudaMemory(config.device, config.memory_limit_bytes)
        if config.disk_cache and config.device == "cpu":
            self.kernels = remembered_kernels(config.disk_cache, config.precision)
        else:
            self.kernels = choose_kernels(config.device, config.precision)
        # A saved profile belongs to this description, so another model of GPU is measured afresh.
        description = f"{self.kernels.description}, {torch.get_num_threads()} threads"
        if config.on_gpu:
            description += f", {torch.cuda.get_device_name(config.device)}"
        self.ready = Ready(description, torch.cuda.device_count())

    def load(
        self, key: str, checkpoint: Checkpoint, base: str = "", held: Resident | None = None
    ) -> Resident | LoadFailed:
        """Runs beside the pool's loop, which goes on serving. It never raises, since the node waits for its outcome.

        `held` is the model, or for an adapter its `base`, if the pool has those weights already.
        """
        try:
            self._enter_device()
            while True:
                found = located(checkpoint)
                try:
                    return self._load_files(key, found, base, held)
                except InvalidModel:
                    if located(checkpoint) == found:  # Otherwise the files were moved aside while they were read.
                        raise
        except AinodeError as error:
            failure = type(error)(error.message, error.field)
        except BaseException as error:  # A plug-in may even call `sys.exit`.
            log.exception("Loading failed")
            kind = OutOfMemory if is_out_of_memory(error) else InvalidModel
            failure = kind(f"The model could not be loaded: {type(error).__name__}: {error}")
        try:
            self.memory.release()
        except Exception:
            log.exception("The memory of a failed load could not be released")
        return LoadFailed(key, failure)

    def check_device(self) -> None:
        """Raise if the device can do no more work in this process, as after most CUDA errors."""
        if self.kernels:
            self.kernels.check_device()

    @property
    def is_measuring(self) -> bool:
        return not self._may_step.is_set()

    def turn_to_step(self) -> AbstractContextManager[object]:
        """Steps pause while a new model is measured, or their time and memory would count as its own.

        The pause is limited, so that a slow measurement cannot stall the models that are serving.
        """
        if self.is_measuring:
            self._may_step.wait(_MAX_PAUSE_S)
            self._may_step.set()
        return self._stepping

    def _enter_device(self) -> None:
        """CUDA's current device belongs to a thread. Without this, a new thread would work on the first GPU."""
        if self.config.on_gpu:
            import torch

            torch.cuda.set_device(self.config.device)

    def _measure(self, model: Model[Any]) -> tuple[Profile, bool]:
        """The profile, and whether it was measured with no other model's step beside it."""
        self._may_step.clear()
        try:
            with self._stepping:  # Waits for the step under way.
                pass
            return measure(model, self.memory, self.config.step_s), self.is_measuring
        finally:
            self._may_step.set()

    def _build(self, checkpoint: Checkpoint) -> Model[Any]:
        architecture, config = architectures()[checkpoint.architecture], self.config
        lasting = checkpoint.folder not in (None, checkpoint.once_replaced)
        if not (self.kernels and config.disk_cache and config.device == "cpu" and lasting):
            return architecture.load(checkpoint, self.kernels)
        from ainode.engine.disk_cache.weights import with_cached_weights

        with with_cached_weights(self.kernels, config.disk_cache, checkpoint, config.precision) as kernels:
            return architecture.load(checkpoint, kernels)

    def _load_files(self, key: str, checkpoint: Checkpoint, base: str, held: Resident | None) -> Resident | LoadFailed:
        whole = checkpoint.base or checkpoint
        with unchanged(whole), unchanged(checkpoint):
            size = whole.weights.stat().st_size if whole.folder and not held else 0
            size += checkpoint.weights.stat().st_size if checkpoint.base else 0
            needed = int(size * self.config.extra_memory_ratio)
            if needed > (free := self.memory.free()):
                problem = f"The model needs {needed / 2**20:.0f} MiB to load, and {free / 2**20:.0f} MiB are free."
                return LoadFailed(key, OutOfMemory(problem), missing_bytes=needed - free)
            resident = held or self._load(base or key, whole)
            return self._load_adapter(resident, checkpoint) if checkpoint.base else resident

    def _load_adapter(self, base: Resident, checkpoint: Checkpoint) -> Resident:
        adapter = cast("Adaptable[Any]", base.model).load_adapter(checkpoint)
        self.memory.release()
        return replace(base, adapter=adapter)

    def _load(self, key: str, checkpoint: Checkpoint) -> Resident:
        config, before = self.config, self.memory.used()
        model = self._build(checkpoint)
        self.memory.release()
        free_bytes = self.memory.free()
        state_bytes = state_bytes_of(free_bytes, config.memory_usage_ratio)
        cache_bytes = min(config.prefix_cache_bytes, state_bytes)
        reserved_bytes = model.warm_up(state_bytes + cache_bytes) if isinstance(model, BlockModel) else 0
        # The cache comes after the measurement, which repeats one series and would only measure hits.
        profile = self._profile(model, checkpoint)
        model.prefix_cache = PrefixCache(cache_bytes) if cache_bytes else None
        self.memory.release()
        # What the warm-up took beyond the state and the cache, such as graphs, comes out of the budget.
        free_bytes = min(free_bytes, self.memory.free() + reserved_bytes)
        budget = Budget(profile, config.step_s, free_bytes, config.memory_usage_ratio, config.extra_memory_ratio)
        return Resident(key, model, budget, max(0, self.memory.used() - before))

    def _profile(self, model: Model[Any], checkpoint: Checkpoint) -> Profile:
        if self.kernels is None:
            return Profile(token_s=self.config.step_s, token_bytes=1)  # The node hands over one fit at a time.
        if self.config.profile_dir is None:
            return self._measure(model)[0]
        setup = repr(
            (
                checkpoint.architecture,
                checkpoint.config,
                self.config.device,
                self.config.precision,
                self.ready.kernels,
                __version__,
                _PROFILE_METHOD,
            )
        )
        file = self.config.profile_dir / f"{hashlib.sha256(setup.encode()).hexdigest()[:24]}.json"
        if (profile := read_profile(file)) is None:
            profile, undisturbed = self._measure(model)
            if undisturbed:
                write_profile(file, profile)
        return profile
