"""Chronos-Bolt, a T5 encoder and decoder over patches, run through chronos-forecasting."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ainode.backend import Capabilities
from ainode.models.base import Builtin, Checkpoint, Config, Model, Shapes
from ainode.models.checkpoint import depth, linear_shapes, residual_block_shapes, size
from ainode.models.hub.architecture import DECILES, HubArchitecture, exactly, levels, read_keys
from ainode.models.task import ModelInfo
from ainode.options import boolean, choice, number

if TYPE_CHECKING:
    from ainode.kernels import Kernels

CLASS = "ChronosBoltModelForForecasting"
REVISION = "772f3d25d38aec6d914c8949dab4462e2d46f5d8"
SHA256 = "06a6a19bbe74bc10a9cd193bd4bf2bf638ae07f7e0d51653ae7ab8ea968a21dd"
PUBLISHED = {
    "architectures": [CLASS],
    "model_type": "t5",
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_heads": 8,
    "num_layers": 6,
    "num_decoder_layers": 6,
    "chronos_config": {
        "context_length": 2048,
        "prediction_length": 64,
        "input_patch_size": 16,
        "input_patch_stride": 16,
        "quantiles": DECILES,
        "use_reg_token": True,
    },
}


def read_config(config: Config) -> dict[str, Any]:
    """The arguments of T5Config."""
    network = {
        **dict.fromkeys(("d_model", "d_kv", "d_ff", "num_heads"), (size,)),
        **dict.fromkeys(("num_layers", "num_decoder_layers"), (depth,)),
        "relative_attention_num_buckets": (size, 32),
        "relative_attention_max_distance": (size, 128),
        "layer_norm_epsilon": (number(above=0), 1e-6),
        "feed_forward_proj": (choice("relu"), "relu"),
        "decoder_start_token_id": (exactly(0), 0),
    }
    forecasting = {
        **dict.fromkeys(("context_length", "prediction_length", "input_patch_size"), (size,)),
        "quantiles": (levels,),
        "use_reg_token": (boolean, False),
    }
    own = read_keys(config, forecasting, "chronos_config.")
    own |= read_keys(config, {"input_patch_stride": (exactly(own["input_patch_size"]),)}, "chronos_config.")
    return read_keys(config, network) | {"chronos_config": own}


class ChronosBoltArchitecture(HubArchitecture):
    name = "chronos_bolt"
    modules = ("chronos", "transformers")
    builtins = (Builtin("chronos_bolt", "t5", "amazon/chronos-bolt-small", PUBLISHED, REVISION, SHA256),)

    def recognises(self, config: Config) -> bool:
        return config.get("architectures") == [CLASS]

    def describe(self, config: Config) -> ModelInfo:
        own = read_config(config)["chronos_config"]
        span = own["quantiles"][0], own["quantiles"][-1]
        return ModelInfo("Chronos-Bolt", Capabilities(1, own["context_length"], span))

    def tensor_shapes(self, config: Config) -> Shapes:
        t5 = read_config(config)
        own, width, ffn, inner = t5["chronos_config"], t5["d_model"], t5["d_ff"], t5["num_heads"] * t5["d_kv"]
        shapes: dict[str, tuple[int, ...]] = {"shared.weight": (1 + own["use_reg_token"], width)}
        shapes |= residual_block_shapes("input_patch_embedding", width, ffn, 2 * own["input_patch_size"])
        num_outputs = len(own["quantiles"]) * own["prediction_length"]
        shapes |= residual_block_shapes("output_patch_embedding", num_outputs, ffn, width)
        for stack, num_blocks, attentions in (
            ("encoder", t5["num_layers"], ["SelfAttention"]),
            ("decoder", t5["num_decoder_layers"], ["SelfAttention", "EncDecAttention"]),
        ):
            shapes[f"{stack}.final_layer_norm.weight"] = (width,)
            bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            shapes[bias] = (t5["relative_attention_num_buckets"], t5["num_heads"])
            for layers in (f"{stack}.block.{index}.layer" for index in range(num_blocks)):
                for part, attention in enumerate(attentions):
                    shapes |= {f"{layers}.{part}.{attention}.{name}.weight": (inner, width) for name in "qkv"}
                    shapes[f"{layers}.{part}.{attention}.o.weight"] = (width, inner)
                last = len(attentions)
                shapes |= linear_shapes(f"{layers}.{last}.DenseReluDense.wi", ffn, width, bias=False)
                shapes |= linear_shapes(f"{layers}.{last}.DenseReluDense.wo", width, ffn, bias=False)
                shapes |= {f"{layers}.{part}.layer_norm.weight": (width,) for part in range(last + 1)}
        return shapes

    def load(self, checkpoint: Checkpoint, kernels: Kernels | None) -> Model[Any]:
        from ainode.models.hub.chronos_bolt.model import ChronosBolt

        assert kernels is not None
        return ChronosBolt(self.describe(checkpoint.config), checkpoint, kernels)
