"""Rounds weights to 8 bits so that the errors partly cancel, in the manner of GPTQ (Frantar et al., 2022).

The inputs are rounded a block at a time. Each block's error is made up for, as far as can be, by the weights of the
blocks that are still to come. That takes knowing which inputs move together. A trained matrix shows this itself, since
training grows its weights only in the directions that its inputs take.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Rounder = Callable[[Tensor], Tensor]
"""Takes the weights of some blocks, in units of their steps, and gives whole numbers."""

_DAMPING = 0.03
"""Every direction is taken to hold at least this share of the inputs' mean variance."""


def round_in_turn(weights: Tensor, steps: Tensor, rounded: Rounder) -> Tensor:
    """`rounded(weights / steps)`, for [outputs, blocks, ...], with each block's error passed on to later ones."""
    # In float64 the order of a sum hardly ever tips a rounding, so the weights do not depend on the number of threads.
    flat = weights.flatten(1).double()
    size, covariance = flat.shape[1] // weights.shape[1], flat.T @ flat
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-60)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(covariance)), upper=True)
    parts = []
    for block, step in enumerate(steps.split(1, dim=1)):
        own, later = slice(block * size, (block + 1) * size), slice((block + 1) * size, None)
        integers = rounded(flat[:, own].float().view(weights[:, :1].shape) / step)
        spread = torch.linalg.solve_triangular(factor[own, own], factor[own, later], upper=True)
        flat[:, later].addmm_(flat[:, own] - (integers * step).flatten(1), spread, alpha=-1)
        parts.append(integers)
    return torch.cat(parts, dim=1)
