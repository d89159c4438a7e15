"""Checkpoints with random weights, for measuring speed and testing where the published ones cannot be had."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ainode.models import architectures
from ainode.models.base import Config


def write_random_checkpoint(folder: Path, architecture: str, config: Config | None = None, seed: int = 0) -> Path:
    """By default at the size of the architecture's built-in model."""
    kind = architectures()[architecture]
    config = config or kind.builtins[0].config
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in (kind.tensor_shapes(config) or {}).items():
        noise = random.standard_normal(shape, dtype=np.float32)
        if len(shape) == 2:
            tensors[name] = noise * np.float32(0.5 * shape[1] ** -0.5)
        else:
            tensors[name] = noise * np.float32(0.05) + np.float32(name.endswith(".weight"))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, str(folder / "model.safetensors"), {"format": "pt"})
    return folder
