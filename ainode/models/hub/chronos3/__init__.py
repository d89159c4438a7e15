"""Chronos-3, an encoder that attends along time and across variates, run through chronos-forecasting."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ainode.backend import Capabilities
from ainode.errors import InvalidModel
from ainode.models.base import Checkpoint, Config, Model, Shapes
from ainode.models.checkpoint import depth, residual_block_shapes, size
from ainode.models.hub.architecture import HubArchitecture, exactly, levels, read_keys
from ainode.models.task import ModelInfo
from ainode.options import Option, boolean, number, text

if TYPE_CHECKING:
    from ainode.kernels import Kernels

OPTIONS = tuple(
    Option(name, boolean, True)
    for name in ("symmetric_averaging", "context_upsampling", "clip_nonnegative", "snap_integers")
)
NUM_FRAME_FEATURES = 11
"""What a checkpoint that was trained with text is told of each variate's level and spread."""


def _size_or_none(value: object) -> int | None:
    return None if value is None else size(value)


def read_config(config: Config) -> dict[str, Any]:
    """The arguments of Chronos3Config."""
    network = {
        **dict.fromkeys(("d_model", "d_kv", "d_ff", "num_heads"), (size,)),
        "num_layers": (depth,),
        "layer_norm_epsilon": (number(above=0), 1e-6),
        "rope_theta": (number(above=0), 10000.0),
        "logn_ref_time": (number(above=1), 129.0),
        "logn_ref_group": (number(above=1), 16.0),
        "use_aggregation_head": (boolean, False),
        "aggregation_head_num_layers": (depth, 2),
    }
    forecasting = {
        **dict.fromkeys(("context_length", "input_patch_size"), (size,)),
        **dict.fromkeys(("use_reg_token", "use_arcsinh"), (boolean, True)),
        "quantiles": (levels,),
        "max_output_patches": (size, 1),
        "time_encoding_scale": (_size_or_none, None),
    }
    reading = {
        **dict.fromkeys(("embed_dim", "max_series_tokens", "max_position_row_tokens"), (size,)),
        "embedding_model_id": (text,),  # The pipeline wants the name. It fetches that model only when given text.
        "num_row_tags": (_size_or_none, None),
    }
    own = read_keys(config, forecasting, "chronos_config.")
    same = dict.fromkeys(("input_patch_stride", "output_patch_size"), (exactly(own["input_patch_size"]),))
    arguments: dict[str, Any] = read_keys(config, network) | {
        "chronos_config": own | read_keys(config, same, "chronos_config.")
    }
    if arguments["d_kv"] % 2:
        raise InvalidModel("d_kv in config.json must be even.")
    with_text = config.get("text_config") is not None
    return arguments | {"text_config": read_keys(config, reading, "text_config.") if with_text else None}


class Chronos3Architecture(HubArchitecture):
    name = "chronos3"
    modules = ("chronos", "transformers")

    def recognises(self, config: Config) -> bool:
        return config.get("model_type") == "chronos3"

    def describe(self, config: Config) -> ModelInfo:
        own = read_config(config)["chronos_config"]
        able = Capabilities(1, own["context_length"], (own["quantiles"][0], own["quantiles"][-1]), covariates=True)
        return ModelInfo("Chronos-3", able, OPTIONS)

    def tensor_shapes(self, config: Config) -> Shapes:
        sizes = read_config(config)
        own, width, ffn, heads, head = (
            sizes[key] for key in ("chronos_config", "d_model", "d_ff", "num_heads", "d_kv")
        )
        patch, num_levels = own["input_patch_size"], len(own["quantiles"])
        norm: Shapes = {"layer_norm.weight": (width,)}
        attention: Shapes = {
            **{f"self_attention.{name}.weight": (heads * head, width) for name in "qkv"},
            **{f"self_attention.{name}_norm.weight": (head,) for name in "qk"},
            "self_attention.o.weight": (width, heads * head),
            **norm,
        }
        scaled: Shapes = {**attention, "self_attention.logn_gain": (heads,)}
        mlp: Shapes = {"mlp.wi.weight": (ffn, width), "mlp.wo.weight": (width, ffn), **norm}

        shapes: dict[str, tuple[int, ...]] = {"shared.weight": (1 + own["use_reg_token"], width)}
        shapes["encoder.final_layer_norm.weight"] = (width,)
        shapes |= residual_block_shapes("input_patch_embedding", width, ffn, 3 * patch)
        shapes |= residual_block_shapes("output_patch_embedding", num_levels * patch, ffn, width)
        for index in range(sizes["num_layers"]):
            shapes |= _stack(
                f"encoder.block.{index}.layer", scaled, {**scaled, "series_rope.signal": (heads, width)}, mlp
            )
        if sizes["use_aggregation_head"]:
            shapes |= residual_block_shapes("aggregation_head.token_block", width, ffn, width + patch + 1)
            shapes |= residual_block_shapes("aggregation_head.output_block", num_levels, ffn, width)
            shapes |= _stack("aggregation_head.layers", *[attention, mlp] * sizes["aggregation_head_num_layers"])
            vectors = ("queries.0", "queries.1", "queries.2", "final_layer_norm.weight")
            shapes |= {f"aggregation_head.{name}": (width,) for name in vectors}
        if reading := sizes["text_config"]:
            shapes |= residual_block_shapes("text.projector", width, ffn, reading["embed_dim"])
            shapes |= residual_block_shapes("frame.mlp", width, ffn, NUM_FRAME_FEATURES)
            shapes["text.sentinel.weight"] = (1, width)
            if reading["num_row_tags"]:
                shapes["text.tags.weight"] = (reading["num_row_tags"], reading["embed_dim"])
        return shapes

    def load(self, checkpoint: Checkpoint, kernels: Kernels | None) -> Model[Any]:
        from ainode.models.hub.chronos3.model import Chronos3

        assert kernels is not None
        return Chronos3(self.describe(checkpoint.config), checkpoint, kernels)


def _stack(prefix: str, *layers: Shapes) -> dict[str, tuple[int, ...]]:
    return {f"{prefix}.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}
