"""Trains a LoRA adapter with `peft` and the trainer of `transformers`, and keeps the step that scores best."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments, set_seed

from ainode.engine.resources import container_processors
from ainode.errors import ForecastFailed
from ainode.models import Checkpoint
from ainode.models.base import ADAPTER_FILES
from ainode.models.checkpoint import unchanged
from ainode.models.peft import BASE_KEY
from ainode.node.tuning.messages import Assignment, Report, StepTaken, Trained
from ainode.training.decoders import SundialObjective, TimerXLObjective
from ainode.training.objective import Objective
from ainode.training.windows import WindowBatch, WindowSource
from ainode.tuning import Evaluation

MAX_EVALUATIONS = 10
MIN_EVALUATION_INTERVAL = 20
"""In steps. An evaluation costs about as much as four of them."""
WARMUP_SHARE = 0.05


def train(assignment: Assignment, report: Callable[[Report], None]) -> Trained:
    plan = assignment.plan
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(assignment.threads or max(1, int(min(torch.get_num_threads(), container_processors()))))
    set_seed(plan.seed)
    base = assignment.checkpoint.base or assignment.checkpoint
    with unchanged(base), unchanged(assignment.checkpoint):
        objective = load_objective(base, device)
        model = _with_adapter(objective, assignment)
    windows = WindowSource(plan, objective.training_points(plan.holdout.horizon))
    held_out = windows.held_out()
    best = _BestStep(model, objective, held_out, report)
    before = best.evaluate(0)
    if not math.isfinite(before.loss):
        raise ForecastFailed("The held-out windows cannot be scored: the model's forecasts of them are not finite.")

    # The data set is the steps' numbers, from each of which the collator makes that step's batch.
    trainer = Trainer(
        _Loss(model, objective),
        _arguments(assignment, device),
        data_collator=lambda steps: {"batch": windows.for_step(steps[0])},
        train_dataset=range(plan.steps),
        callbacks=[best],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    files = dict(zip(ADAPTER_FILES, (_config_json(model, assignment.base_id), best.weights), strict=True))
    num_windows = sum(len(batch.windows) for batch in held_out)
    return Trained(files, objective.loss_name, before, best.evaluation, num_windows, device.type, time.process_time())


def load_objective(checkpoint: Checkpoint, device: torch.device) -> Objective:
    if checkpoint.architecture == "chronos2":
        # Imported here because it is slow, and the other architectures do not need it.
        from ainode.training.chronos2 import Chronos2Objective

        return Chronos2Objective(checkpoint, device)
    return (SundialObjective if checkpoint.architecture == "sundial" else TimerXLObjective)(checkpoint, device)


def _with_adapter(objective: Objective, assignment: Assignment) -> PeftModel:
    """`peft` changes the objective's network in place."""
    if assignment.checkpoint.base:
        return PeftModel.from_pretrained(objective.network, str(assignment.checkpoint.folder), is_trainable=True)
    rank = assignment.plan.rank
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(objective.adapted))
    return PeftModel(objective.network, config)


def _arguments(assignment: Assignment, device: torch.device) -> TrainingArguments:
    plan = assignment.plan
    return TrainingArguments(
        max_steps=plan.steps,
        learning_rate=plan.learning_rate,
        lr_scheduler_type="linear",
        warmup_steps=int(WARMUP_SHARE * plan.steps),
        max_grad_norm=1.0,
        seed=plan.seed,
        use_cpu=device.type == "cpu",
        full_determinism=device.type == "cuda",
        per_device_train_batch_size=1,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        # The trainer needs a folder, although with these settings it writes nothing.
        output_dir=tempfile.gettempdir(),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        push_to_hub=False,
        disable_tqdm=True,
    )


def _config_json(model: PeftModel, base_id: str) -> bytes:
    config = model.active_peft_config.to_dict() | {BASE_KEY: base_id, "revision": None}
    return json.dumps(config | {"inference_mode": True}, indent=2, sort_keys=True, default=sorted).encode()


class _Loss(torch.nn.Module):
    """The model in the form that the trainer calls."""

    def __init__(self, model: PeftModel, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = model, objective

    def forward(self, batch: WindowBatch) -> dict[str, Tensor]:
        return {"loss": self._objective.training_loss(batch)}


class _BestStep(TrainerCallback):
    """Scores the held-out windows from time to time, and remembers the adapter that did best."""

    def __init__(
        self, model: PeftModel, objective: Objective, held_out: list[WindowBatch], report: Callable[[Report], None]
    ) -> None:
        self._model, self._objective, self._held_out, self._report = model, objective, held_out, report
        self.evaluation, self.weights = Evaluation(0, math.inf), b""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._report(StepTaken(state.global_step))
        interval = max(MIN_EVALUATION_INTERVAL, math.ceil(state.max_steps / MAX_EVALUATIONS))
        if state.global_step % interval == 0 or state.global_step == state.max_steps:
            self.evaluate(state.global_step)

    @torch.no_grad()
    def evaluate(self, step: int) -> Evaluation:
        self._model.eval()  # The trainer switches back before each step.
        errors = torch.cat([self._objective.errors(batch) for batch in self._held_out])
        evaluation = Evaluation(step, errors.double().mean().item())
        if math.isfinite(evaluation.loss):  # Training can diverge, and JSON has no NaN.
            self._report(evaluation)
        if evaluation.loss < self.evaluation.loss:
            tensors = get_peft_model_state_dict(self._model, save_embedding_layers=False)
            self.evaluation, self.weights = evaluation, safetensors.torch.save(tensors, {"format": "pt"})
        return evaluation
