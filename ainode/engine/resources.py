"""The memory and processors that a pool really has: the device's, the host's or its container's."""

from __future__ import annotations

import ctypes
import gc
import math
import os
import re
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_libc = ctypes.CDLL(None)
IDLE_S = 2.0
"""A process that has hardly run for this long counts as idle."""
_KEPT_GROWTH = 16 * 2**20
"""An idle process keeps this many bytes, so that calls which come now and then still find their buffers mapped."""


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _field(file: Path, name: str) -> int | None:
    match = re.search(rf"^{name}:?\s+(\d+)", _read(file), re.MULTILINE)
    return int(match[1]) if match else None


def _own_cgroups(root: Path) -> list[Path]:
    """This process's control group and those above it, any of which may set a limit."""
    own = re.search(r"^0::/(.*)$", _read(Path("/proc/self/cgroup")), re.MULTILINE)
    path = Path(own[1] if own else "")
    return [root / each for each in (path, *path.parents)]


def container_free_bytes(root: Path = _CGROUPS) -> float:
    places = [(group, "memory.max", "memory.current", "inactive_file") for group in _own_cgroups(root)]
    places.append((root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"))
    free = math.inf
    for group, limit_file, usage_file, reclaimable in places:
        limit, usage = _read(group / limit_file).strip(), _read(group / usage_file).strip()
        if limit.isdigit() and usage.isdigit():
            free = min(free, int(limit) - int(usage) + (_field(group / "memory.stat", reclaimable) or 0))
    return free


def container_processors(root: Path = _CGROUPS) -> float:
    quotas = [_read(group / "cpu.max").split() for group in _own_cgroups(root)]
    quotas.append([_read(root / "cpu" / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    return min((int(each[0]) / int(each[1]) for each in quotas if each and each[0].isdigit()), default=math.inf)


class HostMemory:
    """As Linux's /proc and control groups tell it."""

    def __init__(self, limit_bytes: int = 0) -> None:
        self.limit_bytes = limit_bytes or math.inf

    def used(self) -> int:
        return (_field(Path("/proc/self/status"), "VmRSS") or 0) * 1024

    def free(self) -> int:
        return int(max(0, min(self._free_on_device(), self.limit_bytes - self.used())))

    def reset_peak(self) -> None:
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return  # The peak then includes what came before, which errs on the safe side.

    def peak(self) -> int:
        return (_field(Path("/proc/self/status"), "VmHWM") or 0) * 1024

    def release(self) -> None:
        """Hand what has been freed back to the system, and also what only reference cycles still hold."""
        gc.collect()
        if hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)

    def _free_on_device(self) -> float:
        available_kib = _field(Path("/proc/meminfo"), "MemAvailable")
        return min(_physical_bytes() if available_kib is None else available_kib * 1024, container_free_bytes())


class PortableMemory(HostMemory):
    """For a host without /proc, such as macOS. It runs the system's own tools, which is quick enough for a load."""

    def __init__(self, limit_bytes: int = 0) -> None:
        super().__init__(limit_bytes)
        self._peak_at_reset = 0

    def used(self) -> int:
        resident_kib = _output("ps", "-o", "rss=", "-p", str(os.getpid())).strip()
        return int(resident_kib) * 1024 if resident_kib.isdigit() else _lifetime_peak()

    def reset_peak(self) -> None:
        self._peak_at_reset = _lifetime_peak()

    def peak(self) -> int:
        """The system's peak cannot be reset. While an earlier one stands, the present use is the nearest figure."""
        peak = _lifetime_peak()
        return peak if peak > self._peak_at_reset else self.used()

    def _free_on_device(self) -> float:
        report = _output("vm_stat")
        page = re.search(r"page size of (\d+) bytes", report)
        counts = re.findall(r"^Pages (?:free|inactive|speculative):\s+(\d+)", report, re.MULTILINE)
        return int(page[1]) * sum(map(int, counts)) if page and counts else _physical_bytes() - self.used()


def host_memory(limit_bytes: int = 0) -> HostMemory:
    return (HostMemory if Path("/proc/self/status").exists() else PortableMemory)(limit_bytes)


def _output(*command: str) -> str:
    """Empty if the host lacks the tool."""
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _lifetime_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class CudaMemory(HostMemory):
    """Torch counts the working memory of CUDA graphs as cached. Nothing else can have it, so here it counts as used."""

    def __init__(self, device: str, limit_bytes: int = 0) -> None:
        import torch

        super().__init__(limit_bytes)
        self._cuda, self._device = torch.cuda, torch.device(device).index or 0

    def used(self) -> int:
        return self._cuda.memory_allocated(self._device) + self._held_by_graphs()

    def reset_peak(self) -> None:
        self._cuda.reset_peak_memory_stats(self._device)

    def peak(self) -> int:
        return self._cuda.max_memory_allocated(self._device) + self._held_by_graphs()

    def release(self) -> None:
        super().release()
        self._cuda.empty_cache()

    def _held_by_graphs(self) -> int:
        """The part of the graphs' memory pools that is not allocated to a tensor."""
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in self._cuda.memory_snapshot()
            if segment["device"] == self._device and any(segment["segment_pool_id"])
        )

    def _free_on_device(self) -> float:
        return self._cuda.mem_get_info(self._device)[0] + self._cuda.memory_reserved(self._device) - self.used()


def bound_kernel_caches() -> None:
    """Limit the two caches in which oneDNN keeps compiled code for each shape of product.

    By default each holds 1024 shapes, which comes to half a gigabyte. Call this before the first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")


def keep_freed_memory(max_buffer_mib: int = 32, max_kept_mib: int = 256) -> None:
    """Have glibc reuse freed buffers, instead of unmapping them and faulting them in again for the next block."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(mmap_threshold, max_buffer_mib * 2**20)
        _libc.mallopt(trim_threshold, max_kept_mib * 2**20)
        _libc.mallopt(arena_max, 1)  # Only the main arena can be trimmed when a model is unloaded.


def return_memory_when_idle() -> None:
    """Start a thread that hands freed memory back to the system, once the burst of work that needed it is over."""
    if hasattr(_libc, "malloc_trim"):
        threading.Thread(target=_trim_when_idle, name="trim", daemon=True).start()


def _trim_when_idle() -> None:
    memory = HostMemory()
    lowest = memory.used()
    while True:
        busy_s = time.process_time()
        time.sleep(IDLE_S)
        if time.process_time() - busy_s > 0.02 * IDLE_S:
            continue
        lowest = min(lowest, used := memory.used())
        if used - lowest > _KEPT_GROWTH:
            memory.release()
            lowest = memory.used()
