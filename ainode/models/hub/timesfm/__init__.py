"""TimesFM 2.5, a decoder over patches, run through transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ainode.backend import Capabilities
from ainode.errors import InvalidModel
from ainode.models.base import Builtin, Checkpoint, Config, Model, Shapes
from ainode.models.checkpoint import depth, linear_shapes, size
from ainode.models.hub.architecture import DECILES, HubArchitecture, exactly, levels, read_keys
from ainode.models.task import ModelInfo
from ainode.options import boolean, choice, number

if TYPE_CHECKING:
    from ainode.kernels import Kernels

SIZES = {
    "patch_length": 32,
    "context_length": 16384,
    "horizon_length": 128,
    "output_quantile_len": 1024,
    "hidden_size": 1280,
    "intermediate_size": 1280,
    "head_dim": 80,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
REVISION = "5a9806b9b291fad9233b5249d88263f1846304d3"
SHA256 = "b53f6d52114e2ad786890f3c4637ce05f580b7800d6e24401f88b398b76035ef"
PUBLISHED = {"model_type": "timesfm2_5", "num_hidden_layers": 20, "quantiles": DECILES, **SIZES}
NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def read_config(config: Config) -> dict[str, Any]:
    """The arguments of TimesFm2_5Config."""
    keys = {
        **dict.fromkeys(SIZES, (size,)),
        **dict.fromkeys(
            ("use_continuous_quantile_head", "force_flip_invariance", "infer_is_positive"), (boolean, True)
        ),
        **dict.fromkeys(("use_bias", "attention_bias"), (exactly(False), False)),
        "num_hidden_layers": (depth,),
        "quantiles": (levels,),
        "activation": (choice("swish", "silu", "relu", "gelu"), "swish"),
        "rms_norm_eps": (number(above=0), 1e-6),
    }
    rope = {"rope_theta": (number(above=0), 10000.0), "rope_type": (choice("default"), "default")}
    own = read_keys(config, keys)
    if own["head_dim"] % 2 or own["num_attention_heads"] % own["num_key_value_heads"]:
        raise InvalidModel("In config.json, head_dim must be even, and num_key_value_heads divide num_attention_heads.")
    median = 1 + own["quantiles"].index(0.5)
    own |= read_keys(config, {"decode_index": (exactly(median), median)})
    return own | {"rope_parameters": read_keys(config, rope, "rope_parameters.")}


def _block_shapes(name: str, outputs: int, hidden: int, inputs: int, bias: bool) -> dict[str, tuple[int, ...]]:
    layers = {"input": (hidden, inputs), "output": (outputs, hidden), "residual": (outputs, inputs)}
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, shape in layers.items():
        shapes |= linear_shapes(f"{name}.{layer}_layer", *shape, bias=bias)
    return shapes


class TimesFmArchitecture(HubArchitecture):
    name = "timesfm"
    modules = ("transformers",)
    builtins = (Builtin("timesfm", "timesfm2_5", "google/timesfm-2.5-200m-transformers", PUBLISHED, REVISION, SHA256),)

    def recognises(self, config: Config) -> bool:
        return config.get("model_type") == "timesfm2_5"

    def title(self, config: Config) -> str:
        return "TimesFM 2.5"

    def describe(self, config: Config) -> ModelInfo:
        own = read_config(config)
        return ModelInfo("TimesFM", Capabilities(1, own["context_length"], (own["quantiles"][0], own["quantiles"][-1])))

    def tensor_shapes(self, config: Config) -> Shapes:
        own = read_config(config)
        width, ffn, head = own["hidden_size"], own["intermediate_size"], own["head_dim"]
        queries, keys = head * own["num_attention_heads"], head * own["num_key_value_heads"]
        shapes = _block_shapes("model.input_ff_layer", width, width, 2 * own["patch_length"], bias=True)
        for name, points in (("point", own["horizon_length"]), ("quantiles", own["output_quantile_len"])):
            outputs = points * (1 + len(own["quantiles"]))
            shapes |= _block_shapes(f"output_projection_{name}", outputs, width, width, bias=False)
        each_layer: dict[str, tuple[int, ...]] = {
            **{f"{name}_layernorm.weight": (width,) for name in NORMS},
            **{f"self_attn.{name}": (head,) for name in ("q_norm.weight", "k_norm.weight", "scaling")},
            **{f"self_attn.{name}_proj.weight": (keys, width) for name in "kv"},
            "self_attn.q_proj.weight": (queries, width),
            "self_attn.o_proj.weight": (width, queries),
            "mlp.ff0.weight": (ffn, width),
            "mlp.ff1.weight": (width, ffn),
        }
        for index in range(own["num_hidden_layers"]):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in each_layer.items()}
        return shapes

    def load(self, checkpoint: Checkpoint, kernels: Kernels | None) -> Model[Any]:
        from ainode.models.hub.timesfm.model import TimesFm

        assert kernels is not None
        return TimesFm(self.describe(checkpoint.config), checkpoint, kernels)
