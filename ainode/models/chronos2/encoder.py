"""Chronos-2's network, over packed tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from ainode.kernels import Attention, GroupAttention, Kernels
from ainode.kernels.linear import fill_blank
from ainode.models.chronos2 import Chronos2Config
from ainode.models.chronos2.precision import PUBLISHED_DIGEST, published_bits, usual_inputs, weights_digest
from ainode.models.layers.weights import Weights


class Layer:
    def __init__(self, weights: Weights, kernels: Kernels, index: int, eps: float, published: bool) -> None:
        def kernels_for(matrix: str) -> Kernels:
            return (
                kernels.narrowed(published_bits(index, matrix), usual_inputs(index, matrix)) if published else kernels
            )

        name = f"encoder.block.{index}.layer"
        norms = [weights.norm(f"{name}.{part}.layer_norm", eps) for part in range(3)]
        time, group = f"{name}.0.self_attention", f"{name}.1.self_attention"
        self.time_qkv = weights.linear(kernels_for("time_qkv"), *(f"{time}.{x}" for x in "qkv"), norm=norms[0])
        self.time_out = weights.linear(kernels_for("time_out"), f"{time}.o")
        self.group_qkv = weights.linear(kernels_for("group_qkv"), *(f"{group}.{x}" for x in "qkv"), norm=norms[1])
        self.group_out = weights.linear(kernels_for("group_out"), f"{group}.o")
        # A lone variate attends only to itself, with weight 1. So Q and K drop out, and O times V is one matrix.
        self.lone = weights.chain(kernels_for("lone"), f"{group}.o", f"{group}.v", norms[1])
        # The ReLU leaves about one hidden value in thirteen.
        self.up, self.down = weights.around_relu(kernels_for("up"), f"{name}.2.mlp.wi", f"{name}.2.mlp.wo", norms[2])

    def __call__(self, h: Tensor, time: Attention, groups: GroupAttention | None, last: bool) -> Tensor:
        mixed = time(self.time_qkv(h), only_wanted=last)
        h = self.time_out(mixed, h[time.wanted] if last else h)
        h = self.lone(h, h) if groups is None else groups(h, self._across_variates)
        return self.down(self.up(h), h)

    def _across_variates(self, h: Tensor, attention: Attention) -> Tensor:
        return self.group_out(attention(self.group_qkv(h)), h)


class Encoder:
    def __init__(self, config: Chronos2Config, weights: Weights, kernels: Kernels) -> None:
        eps = config.norm_eps
        self.embed = weights.residual_block(kernels, "input_patch_embedding", "relu")
        self.separator = weights["shared.weight"][1].to(kernels.device)
        published = kernels.may_narrow and weights_digest(weights.file) == PUBLISHED_DIGEST
        self.layers = [Layer(weights, kernels, i, eps, published) for i in range(config.num_layers)]
        final_norm = weights.norm("encoder.final_layer_norm", eps)
        self.head = weights.residual_block(kernels, "output_patch_embedding", "relu", final_norm)
        self._final_weight, self._eps = final_norm.weight.to(kernels.device), eps

    def __call__(self, tokens: Tensor, time: Attention, *groups: GroupAttention) -> Tensor:
        """[tokens, 3 * patch] to [future tokens, levels * patch]."""
        return self.head(self.transform(self.embed_tokens(tokens), time, *groups))

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """A token of zeros is the separator, [REG]."""
        return fill_blank(self.embed(tokens), tokens, self.separator)

    def transform(
        self,
        h: Tensor,
        time: Attention,
        groups: GroupAttention | None = None,
        wanted_groups: GroupAttention | None = None,
    ) -> Tensor:
        """Embedded tokens to the last layer's output for the wanted ones."""
        for layer in self.layers[:-1]:
            h = layer(h, time, groups, last=False)
        return self.layers[-1](h, time, wanted_groups, last=True)

    def final_norm(self, h: Tensor) -> Tensor:
        """For embeddings. A forecast has it folded into `head`."""
        return torch.rms_norm(h, h.shape[-1:], self._final_weight, self._eps)
