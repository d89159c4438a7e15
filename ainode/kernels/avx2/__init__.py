"""Compiled kernels for x86-64 processors with AVX2. The package's build makes them; without them, torch's are used."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

LIBRARY = Path(__file__).with_name("libavx2.so")


@cache
def library() -> ctypes.CDLL:
    """Raises OSError, with the reason, where they cannot run."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise OSError("this processor has no AVX2")
    if not LIBRARY.exists():
        raise OSError("they were not built for this platform")
    loaded = ctypes.CDLL(str(LIBRARY))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    loaded.linear.argtypes = [pointer, pointer, pointer, pointer, count, ctypes.c_int]
    loaded.attention.argtypes = [pointer, pointer, pointer, count, count, ctypes.c_int]
    return loaded


def checked(tensor: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The C code trusts its pointers, so whatever reaches it passes through here."""
    if tensor.shape != (rows, columns) or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise ValueError(f"expected float32 [{rows}, {columns}] on the CPU, got {tensor.dtype} {list(tensor.shape)}")
    return tensor.contiguous()
