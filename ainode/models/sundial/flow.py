"""Sundial's flow-matching head, rearranged so that its loop does as little as possible.

The paper integrates x <- x + (F w_k + b - noise) / K over K steps, where w_k is a small network's output for
g = W x + c. All of this is linear in w_k, so the loop can stay in g, and the sample is F mean(w_k) + b.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ainode.kernels import DeviceArray, Kernels
from ainode.kernels.cpu.flow import compiled_flow_head
from ainode.models.layers.weights import Weights
from ainode.models.sundial import FLOW, TIME_FEATURES

NORM_EPS = 1e-6


class FlowHead:
    def __init__(self, weights: Weights, kernels: Kernels, num_blocks: int, num_steps: int) -> None:
        def affine(name: str) -> tuple[Tensor, Tensor]:
            return weights[f"{FLOW}.{name}.weight"], weights[f"{FLOW}.{name}.bias"]

        self.num_steps, self.layer_norm = num_steps, kernels.layer_norm
        half = TIME_FEATURES // 2
        angles = torch.outer(1000 * torch.arange(num_steps) / num_steps, 10000 ** (-torch.arange(half) / half))
        times = F.linear(torch.cat([angles.cos(), angles.sin()], dim=1), *affine("time_embed.mlp.0"))
        self.times = F.linear(F.silu(times), *affine("time_embed.mlp.2")).to(kernels.device)

        # One product gives every (shift, scale, gate). With the bias as a last column, each is a matrix, and
        # (LN(g) w + b)(1 + scale) + shift becomes LN(g) scale' + shift'.
        self.blocks, modulations = [], []
        for block in (f"res_blocks.{index}" for index in range(num_blocks)):
            shift, scale, gate = torch.column_stack(affine(f"{block}.adaLN_modulation.1")).chunk(3)
            scale[:, -1] += 1
            weight, bias = affine(f"{block}.in_ln")
            modulations += [shift + bias[:, None] * scale, weight[:, None] * scale, gate]
            first, second = affine(f"{block}.mlp.0"), affine(f"{block}.mlp.2")
            self.blocks.append((kernels.linear(*first, activation="silu"), kernels.linear(*second)))
        shift, scale = torch.column_stack(affine("final_layer.adaLN_modulation.1")).chunk(2)
        scale[:, -1] += 1
        modulation = torch.cat([*modulations, shift, scale])
        self.modulate = kernels.linear(modulation[:, :-1].contiguous(), modulation[:, -1].contiguous())

        (into, into_bias), (out, out_bias) = affine("input_proj"), affine("final_layer.linear")
        self.project = kernels.linear(into)
        self.project_bias = into_bias.to(kernels.device)
        self.feed_back = kernels.linear(into @ out / num_steps, into @ out_bias / num_steps)
        self.read_out = kernels.linear(out / num_steps, out_bias)
        loop = [*(linear for block in self.blocks for linear in block), self.feed_back]
        maps = [self.modulate, self.project, self.read_out, *loop]
        self.compiled = compiled_flow_head(maps, self.times, self.project_bias, NORM_EPS)

    def __call__(self, conditions: DeviceArray, noise: DeviceArray) -> DeviceArray:
        """`cond_embed` of each row's summary, [rows, width], and noise, [rows, samples, points], to samples."""
        if self.compiled:
            return self.compiled(conditions, noise)
        return self.plain(torch.as_tensor(conditions), torch.as_tensor(noise))

    def plain(self, conditions: Tensor, noise: Tensor) -> Tensor:
        rows, width = conditions.shape
        # The modulations depend on the row and the step, not on the sample.
        context = F.silu(self.times[:, None] + conditions).flatten(0, 1)
        modulations = self.modulate(context).view(self.num_steps, rows, -1, width)
        projected = self.project(noise.flatten(0, 1))
        total = self._loop(modulations, projected + self.project_bias, projected / self.num_steps)
        return self.read_out(total).view_as(noise)

    def _loop(self, modulations: Tensor, state: Tensor, drift: Tensor) -> Tensor:
        """The sum of all w_k. `modulations` is [steps, rows, parts, width], and the others [rows * samples, width]."""
        total = torch.zeros_like(state)
        for step in modulations.transpose(1, 2):
            parts, g = step.unbind(), state
            for index, (first, second) in enumerate(self.blocks):
                shift, scale, gate = parts[3 * index : 3 * index + 3]
                change = second(first(self.layer_norm(g, scale, shift, NORM_EPS)))
                g = _gated_sum(g, gate, change)
            w = self.layer_norm(g, parts[-1], parts[-2], NORM_EPS)
            total += w
            state = self.feed_back(w, state - drift)
        return total


def _gated_sum(g: Tensor, gate: Tensor, change: Tensor) -> Tensor:
    """g + gate * change, where all samples of a row share its gate."""
    rows, width = gate.shape
    return torch.addcmul(g.view(rows, -1, width), gate[:, None], change.view(rows, -1, width)).view(-1, width)
