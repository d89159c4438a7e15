"""What is measured, and on what. Needs only numpy."""

import platform
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Load(NamedTuple):
    clients: int
    context: int
    horizon: int


ONE_CALL = Load(1, 512, 96)
LOADS = {"sundial": Load(10, 2880, 512), "timer_xl": Load(10, 2880, 512), "chronos2": Load(32, 512, 96)}
TITLES = {"sundial": "Sundial", "timer_xl": "Timer-XL", "chronos2": "Chronos-2"}


def fresh_series(length):
    """Never the same twice, so that no cache can answer."""
    random = np.random.default_rng()
    return np.sin(np.arange(length) * np.pi / 12 + random.uniform(0, 6)) + random.normal(0, 0.1, length)


def summary(latencies_s, per_s=None):
    p50, p99 = 1e3 * np.quantile(latencies_s, [0.5, 0.99])
    return {"p50_ms": p50, "p99_ms": p99, "per_s": per_s or 1 / np.mean(latencies_s), "calls": len(latencies_s)}


def peak_mib(pid="self"):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def processor():
    info = Path("/proc/cpuinfo").read_text()
    name, family = (re.search(rf"{key}\s*: (.*)", info) for key in ("model name", "cpu family"))
    features = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16") if f" {flag} " in info]
    return f"{name[1]} (family {family[1]}; {', '.join(features)})" if name and family else platform.machine()


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
