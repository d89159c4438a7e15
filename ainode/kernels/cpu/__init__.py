"""Compiled kernels for x86-64 and ARM. The package's build makes them; without them, torch's are used."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

FOLDER = Path(__file__).parent
T = TypeVar("T")


@dataclass(frozen=True)
class InstructionSet:
    """The same C source is compiled once for each."""

    name: str
    file: str
    lanes: int
    flags: tuple[str, ...]
    """What /proc/cpuinfo must list."""
    wide_sums: bool = False
    weight_offset: int = 96
    """This and `wide_sums` are as in dot.h."""


AVX2 = InstructionSet("AVX2", "libavx2.so", 8, ("avx2", "fma", "bmi2", "f16c"))
AVX512 = InstructionSet("AVX-512", "libavx512.so", 16, ("avx512bw", "avx512dq", "avx512vl"))
VNNI = InstructionSet("AVX-512 VNNI", "libvnni.so", 16, (*AVX512.flags, "avx512_vnni"), True, 128)
NEON = InstructionSet("NEON", "libneon.so", 8, ("asimddp",), True, 0)
INSTRUCTION_SETS = (NEON,) if platform.machine() == "aarch64" else (VNNI, AVX512, AVX2)
"""Those for this kind of machine, the fastest first."""


def missing_flags(instructions: InstructionSet) -> list[str]:
    present = set(Path("/proc/cpuinfo").read_text().split())
    return [flag for flag in instructions.flags if flag not in present]


@cache
def library(instructions: InstructionSet) -> ctypes.CDLL:
    """Raises OSError, with the reason, where it cannot run."""
    if not (FOLDER / instructions.file).exists():
        raise OSError("they were not built for this platform")
    if missing := missing_flags(instructions):
        raise OSError(f"this processor has no {missing[0]}")
    loaded = ctypes.CDLL(str(FOLDER / instructions.file))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    loaded.linear.argtypes = loaded.sparse_linear.argtypes = [pointer, pointer, pointer, pointer, count, ctypes.c_int]
    loaded.low_rank.argtypes = [pointer, pointer, pointer, count, count, ctypes.c_int]
    loaded.layer_norm.argtypes = [*[pointer] * 4, *[count] * 4, ctypes.c_float, ctypes.c_int]
    loaded.flow_head.argtypes = [*[pointer] * 4, count, count, ctypes.c_int]
    loaded.replay.argtypes = [pointer, count, count, *[pointer] * 4, count, count, ctypes.c_int]
    loaded.standardise.argtypes = [*[pointer] * 4, *[count] * 3, ctypes.c_double]
    loaded.cut_patches.argtypes = [*[pointer] * 9, *[count] * 4]
    loaded.standardise.restype = loaded.cut_patches.restype = count
    loaded.read_quantiles.argtypes = [*[pointer] * 5, *[count] * 6]
    loaded.normals.argtypes = [pointer, pointer, pointer, count, count]
    loaded.plan_attention.argtypes = [pointer]
    loaded.attention.argtypes = [pointer, pointer, pointer, count, count, ctypes.c_int]
    return loaded


def first_that_runs(make: Callable[[InstructionSet], T]) -> T | None:
    """What `make` gives for the fastest instruction set whose library loads, or None if none does."""
    for instructions in INSTRUCTION_SETS:
        with suppress(OSError):
            return make(instructions)
    return None


def address_of(array: NDArray[Any]) -> int:
    """Of a contiguous array. `array.ctypes.data` runs Python code, so it serves only if that is read-only or empty."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def bytes_of(array: NDArray[Any], dtype: type[np.generic]) -> bytes:
    """A contiguous copy, for C code to read. For a small array that is quicker than finding its address."""
    return np.asarray(array, dtype).tobytes()


def checked(tensor: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The C code trusts its pointers, so whatever reaches it passes through here."""
    if tensor.shape != (rows, columns) or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise ValueError(f"expected float32 [{rows}, {columns}] on the CPU, got {tensor.dtype} {list(tensor.shape)}")
    return tensor.contiguous()
