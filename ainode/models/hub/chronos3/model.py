"""Runs Chronos-3 one round at a time, with the same results as its pipeline with `cross_learning=False`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from chronos.chronos3 import Chronos3Config, Chronos3Model, Chronos3Pipeline

from ainode.kernels import Kernels
from ainode.models.base import Checkpoint, Model, Row
from ainode.models.hub.architecture import DECILES, answer, in_batches, length_class
from ainode.models.hub.chronos3 import read_config
from ainode.models.hub.library import load_network
from ainode.models.layers.quantiles import interpolate_levels, mix_quantiles
from ainode.models.scaling import Scale
from ainode.models.task import ModelInfo, Task
from ainode.series import Floats

MAX_BATCH = 32
MAX_LEVEL = 1000
"""The largest mean, in standard deviations, at which float32 still resolves 1/10,000 of a standard deviation."""


class Pass(NamedTuple):
    """One input of the pipeline: a series, or the same series negated."""

    history: Floats
    """[variates, length]"""
    future: Floats
    """[variates, points], NaN where unknown."""
    upsampled: bool


class Stepped(NamedTuple):
    """A row's output from one step, and its state for the next."""

    output: Floats
    guesses: Floats
    outcomes: list[Floats]


def _within_float32(history: Floats) -> Scale:
    """Some checkpoints read a series' level and spread, so these are changed only as far as float32 requires."""
    natural = Scale.of(history)
    spread = np.where(natural.constant, 1.0, natural.spread)
    shift = natural.centre - np.clip(natural.centre, -MAX_LEVEL * spread, MAX_LEVEL * spread)
    return Scale(shift, spread / np.clip(spread, 1e-10, 1e10), natural.constant)


class Chronos3Row(Row):
    """After the first round, the series is continued along each decile. A step runs one such path, to stay short."""

    def __init__(self, task: Task, pipeline: Chronos3Pipeline, mirrored: bool) -> None:
        super().__init__(task)
        self.pipeline = pipeline
        fits = pipeline.upsampling_factor * task.question.horizon <= pipeline.model_prediction_length
        self.upsampled: bool = task.question.options["context_upsampling"] and fits
        """Whether the pipeline may lengthen a short history by repeating each point."""
        history, future = task.targets, np.full((len(task.targets), task.question.horizon), np.nan)
        if task.past_covariates is not None and task.future_covariates is not None:
            history, future = np.vstack([history, task.past_covariates]), np.vstack([future, task.future_covariates])
        self.scale = _within_float32(history)
        signs = np.array([1, -1] if mirrored else [1])[:, None, None]
        self.future = signs * self.scale.apply(future)
        """[signs, variates, horizon]"""
        self.history = signs * self.scale.apply(history)
        """[signs, variates, length]"""
        self.guesses = np.empty((1, *self.history.shape[:2], 0))
        """[paths, signs, variates, points done]"""
        self.outcomes: list[Floats] = []
        """[signs * variates, levels, points] for each path that has run in this round."""

    @property
    def num_points(self) -> int:
        return min(self.num_remaining, int(self.pipeline.model_prediction_length))

    @property
    def num_tokens(self) -> int:
        num_signs, num_variates, length = self.history.shape
        pipeline = self.pipeline
        points = min(length + self.num_done, pipeline.model_context_length) + self.num_points
        if self.upsampled and length <= pipeline.upsampling_max_history:
            points *= pipeline.upsampling_factor
        return int(num_signs * num_variates * (points // pipeline.model_output_patch_size + 3))

    def passes(self) -> list[Pass]:
        histories = np.concatenate([self.history, self.guesses[len(self.outcomes)]], axis=-1)
        futures = self.future[..., self.num_done : self.num_done + self.num_points]
        return [Pass(*each, self.upsampled) for each in zip(histories, futures, strict=True)]


class Chronos3(Model[Chronos3Row]):
    def __init__(self, info: ModelInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info = info
        config = Chronos3Config(**read_config(checkpoint.config) | {"use_aggregation_head": False})
        self.pipeline = Chronos3Pipeline(load_network(lambda: Chronos3Model(config), checkpoint, kernels))
        self.levels = self.pipeline.quantiles
        self.symmetric = np.allclose(self.levels, 1 - np.flip(self.levels))

    def prepare(self, task: Task) -> Chronos3Row:
        mirrored = task.question.options["symmetric_averaging"] and self.symmetric and not _floored_at_zero(task).all()
        return Chronos3Row(task, self.pipeline, mirrored)

    def step(self, rows: Sequence[Chronos3Row]) -> list[Floats]:
        passes = [row.passes() for row in rows]
        outcomes = iter(in_batches([each for own in passes for each in own], _kind, self._run, MAX_BATCH))
        stepped = [
            self._finish(row, np.vstack([next(outcomes) for _ in own])) for row, own in zip(rows, passes, strict=True)
        ]
        # Rows are updated last, so that a step that fails can be run again.
        for row, each in zip(rows, stepped, strict=True):
            row.guesses, row.outcomes = each.guesses, each.outcomes
        return [each.output for each in stepped]

    def _run(self, batch: list[Pass]) -> list[Floats]:
        # Covariates go in as targets, because later rounds need their forecasts too.
        inputs = [
            {
                "context": torch.tensor(each.history, dtype=torch.float32),
                "future_covariates": torch.tensor(each.future, dtype=torch.float32),
                "n_targets": len(each.history),
                "n_covariates": 0,
                "n_future_covariates": 0,
            }
            for each in batch
        ]
        forecasts = self.pipeline.predict(
            inputs,
            batch[0].future.shape[1],
            cross_learning=False,
            context_upsampling=batch[0].upsampled,
            symmetric_averaging=False,
            clip_nonnegative=False,
            snap_integers=False,
            nan_context_fallback=None,
            unrolled_quantiles=[0.5],
        )
        return [each.double().numpy() for each in forecasts]

    def _finish(self, row: Chronos3Row, outcome: Floats) -> Stepped:
        outcomes, guesses = [*row.outcomes, outcome], row.guesses
        if len(outcomes) < len(guesses):
            return Stepped(answer(row, outcome[: len(row.task.targets), :, :0], self.levels), guesses, outcomes)
        mixed = mix_quantiles(np.stack(outcomes), DECILES, self.levels) if row.num_done else outcome
        if row.num_remaining > row.num_points:
            known = row.future[..., row.num_done : row.num_done + row.num_points]
            deciles = interpolate_levels(mixed, self.levels, DECILES).swapaxes(0, 1).reshape(-1, *known.shape)
            so_far = np.broadcast_to(row.guesses, (*deciles.shape[:-1], row.num_done))
            guesses = np.concatenate([so_far, np.where(np.isnan(known), deciles, known)], axis=-1)
        return Stepped(answer(row, self._in_own_units(row, mixed), self.levels), guesses, [])

    def _in_own_units(self, row: Chronos3Row, mixed: Floats) -> Floats:
        task, options = row.task, row.task.question.options
        targets = np.nan_to_num(task.targets)
        upright, *mirror = mixed.reshape(*row.history.shape[:2], *mixed.shape[1:])
        quantiles = row.scale.undo(upright.swapaxes(0, 1)).swapaxes(0, 1)[: len(targets)]
        if mirror:
            mirrored = row.scale.undo(-mirror[0][:, ::-1].swapaxes(0, 1)).swapaxes(0, 1)[: len(targets)]
            quantiles = np.where(_floored_at_zero(task)[:, None, None], quantiles, (quantiles + mirrored) / 2)
        for target, history, own in zip(task.targets, targets, quantiles, strict=True):
            if np.nanmin(target) == np.nanmax(target):
                own[:] = np.nanmin(target)
            if options["clip_nonnegative"] and history.min() >= 0:
                own[:] = np.maximum(own, 0)
            if options["snap_integers"] and (history == history.round()).all():
                own[:] = own.round()
        return quantiles


def _floored_at_zero(task: Task) -> np.ndarray:
    """Finds series with a floor at zero, such as rainfall. Negating one gives a different kind of series."""
    return np.asarray(np.nanmin(task.targets, axis=1) == 0)


def _kind(each: Pass) -> Hashable:
    return each.future.shape[1], each.upsampled, length_class(each.history)
