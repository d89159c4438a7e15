"""Chooses the fused attention that works on this GPU, by comparing each with the plain one."""

from __future__ import annotations

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ainode.blocks import ranges
from ainode.kernels.attention import Attention, AttentionSpec
from ainode.kernels.cuda.attention import efficient_attention, flash_attention
from ainode.kernels.cuda.graphs import Capture
from ainode.kernels.cuda.network import GpuKernels
from ainode.kernels.kernels import Kernels
from ainode.kernels.spans import Spans

log = logging.getLogger(__name__)

_TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 4e-2}
"""The relative error of one token's attention that rounding explains."""


def with_fused_attention(kernels: Kernels, make_capture: Callable[[], Capture]) -> Kernels:
    """`kernels` with the first fused attention that passes its check, and graphs. If none does, as they were."""
    choices = {"flash": flash_attention, "memory-efficient": efficient_attention}
    if kernels.precision == "float32":
        del choices["flash"]
    expected = _two_rounds(kernels)
    for label, varlen in choices.items():
        name = f"{kernels.name} with {label} attention and CUDA graphs"
        fused = GpuKernels(
            kernels.device, kernels.precision, name, kernels.make_linear, kernels.attention, varlen, make_capture
        )
        try:
            error = float(((_two_rounds(fused) - expected).norm(dim=1) / expected.norm(dim=1)).max())
        except torch.OutOfMemoryError:
            raise  # That says nothing about this attention. The pool is started again, and then tries afresh.
        except RuntimeError as problem:
            log.info("Torch's %s attention is not available: %s", label, str(problem).partition("\n")[0])
            continue
        if error <= _TOLERANCE[kernels.precision]:
            return fused
        log.warning("Torch's %s attention is wrong by %.1f%% on this device.", label, 100 * error)
    log.warning("Running with plain attention and no CUDA graphs, since no fused attention passed its check.")
    return kernels


@torch.inference_mode()
def _two_rounds(kernels: Kernels) -> Tensor:
    """Attention with and without a mask, over mixed lengths, first with no past state and then with some."""

    def network(qkv: Tensor, attention: Attention) -> Tensor:
        return attention(qkv, only_wanted=True).float()

    outputs, random = [], np.random.default_rng(0)
    for causal in (False, True):
        spec = AttentionSpec(2, 64, 0.125, causal, rope_theta=100.0)
        run, num_past = kernels.packed(network, spec, 3 * spec.width, num_cached_layers=1), np.zeros(3, np.int64)
        slots, starts = run.slab.allocate(600), np.array([0, 200, 400])
        for lengths in (np.array([150, 1, 7]), np.array([3, 9, 1])):
            spans = Spans(
                lengths, lengths, ranges(num_past, lengths), num_past, slots[ranges(starts, num_past + lengths)]
            )
            outputs.append(run(random.standard_normal((lengths.sum(), 3 * spec.width), np.float32), spans)[0])
            num_past = lengths
    return torch.cat([kernels.tensor(each) for each in outputs])
