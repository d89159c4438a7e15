"""Chooses kernels by trying them: processors differ in what is fast, and some compute narrow types wrongly."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch

from ainode.errors import InvalidSetting
from ainode.kernels.attention import AttentionSpec
from ainode.kernels.cpu import INSTRUCTION_SETS, InstructionSet
from ainode.kernels.cpu.attention import PackedAttention
from ainode.kernels.cpu.linear import integer_linear
from ainode.kernels.cpu.norm import CompiledLayerNorm
from ainode.kernels.cpu.prepacked import HalfWeightLinear, OneDnnLinear
from ainode.kernels.cpu.tape import make_tape
from ainode.kernels.cpu.threads import own_threads
from ainode.kernels.cuda.graphs import CudaCapture
from ainode.kernels.cuda.probe import with_fused_attention
from ainode.kernels.kernels import Kernels, plain_kernels
from ainode.kernels.linear import Dense, Linear, Norm, PlainLinear
from ainode.kernels.spans import Spans

log = logging.getLogger(__name__)

TOLERANCE = {"float32": 1e-5, "float16": 3e-3, "int16": 3e-3, "bfloat16": 1.5e-2, "int8": 4e-2}
"""The relative error of one product that rounding explains."""
_MARGIN = 1.2
"""A later candidate must be this much faster, so that noise does not change the choice from one start to the next."""


@dataclass(frozen=True)
class Candidate:
    precision: str
    name: str
    make: Callable[[Dense], Linear]
    auto: bool = True
    instructions: InstructionSet | None = None
    """Set if every product runs on the compiled kernels."""
    narrows: bool = False
    """Whether it uses fewer bits where a model allows them."""


def candidates(device: torch.device) -> list[Candidate]:
    """The likeliest to win come first."""

    def plain(precision: str, auto: bool) -> Candidate:
        return Candidate(
            precision, "plain torch", partial(PlainLinear, device=device, dtype=getattr(torch, precision)), auto
        )

    def compiled(bits: int, auto: bool) -> list[Candidate]:
        makers = {each: partial(integer_linear, bits=bits, instructions=each) for each in INSTRUCTION_SETS}
        return [
            Candidate(f"int{bits}", f"{each.name} kernels", make, auto, each, narrows=auto)
            for each, make in makers.items()
        ]

    if device.type != "cpu":
        native_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return [plain("bfloat16", native_bfloat16), plain("float16", False), plain("float32", not native_bfloat16)]
    return [
        *compiled(16, auto=True),
        Candidate("bfloat16", "oneDNN", partial(OneDnnLinear, dtype=torch.bfloat16)),
        Candidate("float16", "FBGEMM", HalfWeightLinear),
        Candidate("float32", "oneDNN", partial(OneDnnLinear, dtype=torch.float32)),
        plain("float32", auto=True),
        *compiled(8, auto=False),
        plain("bfloat16", auto=False),
        plain("float16", auto=False),
    ]


@cache
@torch.inference_mode()
def choose_kernels(device: str = "cpu", precision: str = "auto", known: tuple[str, str] | None = None) -> Kernels:
    """`known` is the precision and name that an earlier probe chose for this setup. They are taken without a trial."""
    plain = plain_kernels(device)
    allowed = [
        each for each in candidates(plain.device) if each.precision == precision or (precision == "auto" and each.auto)
    ]
    mixes = precision == "auto" and plain.device.type == "cpu"
    remembered = [*allowed, *(_mixed(each, ours) for each in allowed for ours in _eight_bits() if mixes)]
    best = next((each for each in remembered if (each.precision, each.name) == known), None)
    if best is None:
        best = fastest_correct(allowed, plain.device)
        if best is None:
            raise InvalidSetting(f"The precision {precision} is not available on the device {device}.", "precision")
        # With AMX, bfloat16 may beat our 16 bits and still lose to our 8, for the maps that allow those.
        if mixes and not best.instructions:
            narrow = fastest_correct([*_eight_bits(), best], plain.device)
            best = _mixed(best, narrow) if narrow and narrow.instructions else best
    kernels = replace(plain, precision=best.precision, name=best.name, make_linear=best.make)
    if plain.device.type == "cuda":
        return with_fused_attention(kernels, partial(CudaCapture, plain.device))
    if plain.device.type != "cpu":
        return kernels

    kernels = replace(kernels, may_narrow=precision == "auto" and best.narrows)
    for instructions in [best.instructions] if best.instructions else INSTRUCTION_SETS:
        if _packed_attention_works(plain, instructions):
            attention = partial(PackedAttention, instructions=instructions)
            kernels = replace(kernels, attention=attention, layer_norm=CompiledLayerNorm(instructions))
            if not best.instructions:  # Torch's products need torch's threads.
                return kernels
            record = partial(make_tape, instructions=instructions)
            return replace(kernels, stepping=partial(own_threads, instructions), record=record)
    return kernels


def _eight_bits() -> list[Candidate]:
    return [each for each in candidates(torch.device("cpu")) if each.precision == "int8"]


def _mixed(wide: Candidate, ours: Candidate) -> Candidate:
    """`wide`, but with our kernels for the maps that are sparse or allow 8 bits."""

    def make(dense: Dense) -> Linear:
        if ours.instructions and (dense.sparse or dense.enough_bits == 8):
            return integer_linear(dense, 16, ours.instructions)
        return wide.make(dense)

    return Candidate(wide.precision, f"{wide.name} and {ours.name}", make, narrows=True)


def fastest_correct(allowed: list[Candidate], device: torch.device) -> Candidate | None:
    random = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(shape, generator=random) for shape in ((768, 768), (768,), (120, 768)))
    # Some integer instructions saturate. That shows when all terms of a sum are at full range and have the same sign.
    weight[0] = x[0] = 3 * x[0].sign()
    dense, x = Dense(weight, bias, Norm(torch.ones(768), None, 1e-6)), x.to(device)
    expected = PlainLinear(dense, device, torch.float32)(x)

    best, best_s, report = None, math.inf, []
    for candidate in allowed:
        label = f"{candidate.precision} on {candidate.name}"
        try:
            linear = candidate.make(dense)
            error = float(((linear(x) - expected).norm(dim=1) / expected.norm(dim=1)).max())
        except Exception as problem:
            report.append(f"{label}: unavailable ({str(problem).splitlines()[0][:60]})")
            continue
        if not error <= TOLERANCE[candidate.precision]:
            report.append(f"{label}: wrong by {error:.1%}")
            continue
        seconds = _seconds(linear, x, give_up_s=2 * best_s)
        report.append(f"{label}: {seconds * 1e3:.2f} ms")
        if seconds * _MARGIN < best_s:
            best, best_s = candidate, seconds
    log.info("Kernels tried: %s", "; ".join(report))
    return best


def _seconds(linear: Linear, x: torch.Tensor, give_up_s: float) -> float:
    """The best time for products of few rows, as in a single call, and of many, as under load.

    On the CPU it is the processor time of one thread, which other programs on the machine do not add to.
    """
    best, threads, clock = math.inf, torch.get_num_threads(), time.thread_time if x.is_cpu else time.perf_counter
    torch.set_num_threads(1)
    try:
        for attempt in range(6):
            start = clock()
            for rows in (10, 10, 40, len(x)):
                float(linear(x[:rows])[0, 0])
            best = min(best, clock() - start)
            if attempt and best > give_up_s:
                break
    finally:
        torch.set_num_threads(threads)
    return best


def _packed_attention_works(plain: Kernels, instructions: InstructionSet) -> bool:
    spec = AttentionSpec(2, 16, 0.25, causal=True, rope_theta=100.0)
    spans = Spans(np.array([19, 3]), np.array([1, 1]), np.arange(22))
    qkv = torch.randn(22, 3 * spec.width, generator=torch.Generator().manual_seed(0))
    try:
        packed = PackedAttention(spec, spans, None, instructions)
    except OSError:
        return False
    return torch.allclose(packed(qkv), plain.attention(spec, spans, None)(qkv), atol=1e-5)
