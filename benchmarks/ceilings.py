"""What this machine can do at best, and how much matrix work a forecast takes. Needs only torch and numpy."""

import time
from dataclasses import replace

import torch

from ainode.kernels import choose_kernels, plain_kernels
from ainode.models import architectures, open_checkpoint
from benchmarks.workloads import fresh_series


def best_seconds(function, seconds=1.5):
    best, end = float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        function()
        best = min(best, time.perf_counter() - start)
    return best


def gflops(precision, device="cpu"):
    """The best of many large products whose weights stay in the cache: on the node's kernel, or on plain torch."""
    rows = 384 if device == "cpu" else 16384
    weight, x = torch.randn(3072, 768), torch.randn(rows, 768, device=device)
    kernels = [choose_kernels(device, precision), *([plain_kernels(device)] if precision == "float32" else [])]
    linears = [each.linear(weight) for each in kernels]
    seconds = min(best_seconds(lambda linear=linear: float(linear(x)[0, 0])) for linear in linears)
    return 2 * rows * weight.numel() / seconds / 1e9


def gigabytes_per_s(device="cpu"):
    data = torch.ones(2**14, 2**14, device=device)
    ways = (lambda: float(data.sum()), lambda: float((data @ data[0])[0]))
    return data.nbytes / min(best_seconds(way, 1) for way in ways) / 1e9


def useful_gflop(folder, shapes):
    """For each shape, the products with weights in one forecast, counted as it runs. Attention's own are left out."""
    total, kernels = 0, plain_kernels()

    def counting(dense):
        linear, size = kernels.make_linear(dense), dense.weight.numel()

        def run(x, residual=None):
            nonlocal total
            total += 2 * len(x) * size
            return linear(x, residual)

        return run

    checkpoint = open_checkpoint(folder)
    model = architectures()[checkpoint.architecture].load(checkpoint, replace(kernels, make_linear=counting))
    counts = []
    for shape in shapes:
        total = 0
        model.generate(fresh_series(shape.context), shape.horizon)
        counts.append(total / 1e9)
    return counts
