"""What a tuned model remembers of its tuning. It is kept in the header of the adapter's safetensors file."""

from __future__ import annotations

import json
import struct
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import msgspec
from safetensors import SafetensorError, safe_open

from ainode.config import Settings
from ainode.errors import UnknownModel
from ainode.node.catalogue.store import Store
from ainode.node.tuning.messages import Trained
from ainode.node.tuning.outcome import result_of
from ainode.node.tuning.plan import TrainingPlan

_FILE, _KEY = "adapter_model.safetensors", "ainode_tuning"
_HEADER_SIZE = struct.Struct("<Q")


@dataclass(frozen=True)
class TuningRecord:
    """The defaults stand for an adapter that was trained elsewhere."""

    tuned_from: str | None = None
    steps: int = 0
    loss_before: float | None = None
    loss_after: float | None = None
    helped: bool | None = None
    labels: dict[str, str] = field(default_factory=dict)


def with_record(trained: Trained, tuned_from: str, plan: TrainingPlan) -> Trained:
    """The adapter with its record in the file's header.

    `safetensors` can write a header only with its metadata in a random order, and the same job must give the same
    bytes. So the header, which is a length and then JSON, is replaced here.
    """
    result = result_of(tuned_from, "", plan, trained)
    record = TuningRecord(tuned_from, plan.steps, result.loss_before, result.loss_after, result.helped, plan.labels)
    weights = trained.files[_FILE]
    end = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(weights)[0]
    header = json.loads(weights[_HEADER_SIZE.size : end])
    header["__metadata__"] = {"format": "pt", _KEY: msgspec.json.encode(record).decode()}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return replace(trained, files=trained.files | {_FILE: _HEADER_SIZE.pack(len(text)) + text + weights[end:]})


def read_record(settings: Settings, model: str) -> tuple[TuningRecord, datetime]:
    """A registered adapter's record, and when it was stored."""
    file = Store(settings.models_dir).folder("user_defined", model) / _FILE
    try:
        stored = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        with suppress(msgspec.DecodeError), safe_open(file, "numpy") as tensors:
            return msgspec.json.decode((tensors.metadata() or {}).get(_KEY, "{}"), type=TuningRecord), stored
    except (OSError, SafetensorError):
        raise UnknownModel(f"Model [{model}] has just been removed or replaced.", "model") from None
    return TuningRecord(), stored
