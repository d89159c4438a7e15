"""Runs a model on requests. Whatever goes wrong is narrowed down to the series that causes it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ainode.engine import messages as m
from ainode.engine.batchers import Batch
from ainode.engine.loader import Resident, is_out_of_memory
from ainode.engine.request import InferenceRequest
from ainode.errors import AinodeError, ForecastFailed, OutOfMemory
from ainode.models.base import BlockModel, BlockRow, Row
from ainode.models.task import TaskBlock
from ainode.series import Floats

if TYPE_CHECKING:
    from ainode.models.layers.lora import Adaptable, LoraAdapter

log = logging.getLogger(__name__)

Outcome = tuple[InferenceRequest, m.Output | m.Failed]
"""The request may be a part of the one that was launched, if that had to be split."""


class Runner:
    def __init__(self, resident: Resident, check_device: Callable[[], None]) -> None:
        """`check_device` raises if the device is broken for good. That ends the pool, and blames no series."""
        self.model, self.budget, self._check_device = resident.model, resident.budget, check_device
        self.takes_blocks = isinstance(self.model, BlockModel)
        self.resident = replace(resident, adapter=None)
        self.adapters: dict[str, LoraAdapter] = {}
        self._with_adapters: BlockModel[Any] | None = None
        self._for_embeddings: dict[tuple[str, bool], BlockModel[Any]] = {}

    def add_adapter(self, key: str, adapter: LoraAdapter) -> None:
        self.adapters[key] = adapter
        self._with_adapters = self._with_adapters or cast("Adaptable[Any]", self.model).with_adapters(self.adapters)

    def drop_adapter(self, key: str) -> None:
        del self.adapters[key]
        self._for_embeddings = {use: model for use, model in self._for_embeddings.items() if use[0] != key}

    def prepare(self, job: m.Submit, whole: bool) -> Iterator[InferenceRequest | m.Failed]:
        """One request for the `whole` block if the model takes blocks, and otherwise one for each series."""
        if job.model in self.adapters:
            tasks = TaskBlock(replace(job.tasks.question, adapter=job.model), job.tasks.series)
            job = job._replace(model=self.resident.key, tasks=tasks)
        prepare: Callable[[TaskBlock], Row] = self._prepare_block if self.takes_blocks else self._prepare_one
        if whole and self.takes_blocks:
            yield from self._prepare(job, job.tasks, 0, prepare)
            return
        for index in range(len(job.tasks)):
            one = job.tasks.take(slice(index, index + 1)) if len(job.tasks) > 1 else job.tasks
            yield from self._prepare(job, one, index, prepare)

    def launch(self, batch: Batch) -> Callable[[], list[Outcome]]:
        """Begin a step. The function that this returns waits for it, and advances its requests."""
        if self.adapters:
            # Each run of neighbours with one adapter costs a product in every map, so the runs should be few.
            batch = sorted(batch, key=lambda request: cast(BlockRow, request.row).tasks.question.adapter)
        rows: list[Any] = [request.row for request in batch]
        if not self.takes_blocks:
            return partial(self._finish, batch, partial(self.model.step, rows))
        models = [self._block_model(row.tasks) for row in rows]
        if models.count(models[0]) < len(models):
            pairs = list(zip(batch, models, strict=True))
            waits = [self.launch([each for each, own in pairs if own is model]) for model in dict.fromkeys(models)]
            return lambda: [outcome for wait in waits for outcome in wait()]
        if self._with_adapters and models[0] is self.model and any(row.tasks.question.adapter for row in rows):
            models[0] = self._with_adapters
        try:
            return partial(self._finish, batch, models[0].launch(rows))
        except Exception as error:
            failure = self._failure(batch, error)
        return partial(self._narrow_down, batch, failure)

    def _block_model(self, tasks: TaskBlock) -> BlockModel[Any]:
        """Embeddings share a step with forecasts, but take a pass of their own through the network."""
        if (embedding := tasks.question.embedding) is None:
            return self.model  # type: ignore[return-value]
        model = cast("BlockModel[Any]", self.model)
        adapter, given = use = tasks.question.adapter, embedding.use == "given"
        if use not in self._for_embeddings:
            model = cast("Adaptable[Any]", model).with_adapter(self.adapters[adapter]) if adapter else model
            self._for_embeddings[use] = model.for_embeddings(given)
        return self._for_embeddings[use]

    def _prepare_block(self, tasks: TaskBlock) -> Row:
        return cast(Row, self._block_model(tasks).prepare_block(tasks))

    def _prepare_one(self, tasks: TaskBlock) -> Row:
        return cast(Row, self.model.prepare(tasks.task(0)))

    def _prepare(
        self, job: m.Submit, tasks: TaskBlock, first: int, prepare: Callable[[TaskBlock], Row]
    ) -> Iterator[InferenceRequest | m.Failed]:
        try:
            row = prepare(tasks)
            self.budget.check(row)
        except Exception as error:
            self._check_device()
            if len(tasks) == 1:
                yield m.Failed(job.id, first, first + 1, _for_caller(error))
                return
        else:
            yield InferenceRequest(
                job.id, job.model, row, job.client, job.call, job.alone, first=first, num_series=len(tasks)
            )
            return
        half = len(tasks) // 2
        yield from self._prepare(job, tasks.take(slice(half)), first, prepare)
        yield from self._prepare(job, tasks.take(slice(half, None)), first + half, prepare)

    def _finish(self, batch: Batch, wait: Callable[[], list[Floats]]) -> list[Outcome]:
        try:
            outputs = wait()
            if len(outputs) != len(batch):
                raise ValueError(f"its step gave {len(outputs)} outputs for {len(batch)} rows")
        except Exception as error:
            failure = self._failure(batch, error)
        else:
            return [outcome for pair in zip(batch, outputs, strict=True) for outcome in self._record(*pair)]
        del wait  # It holds the failed step's tensors, and the retries may need their memory.
        return self._narrow_down(batch, failure)

    def _failure(self, batch: Batch, error: Exception) -> AinodeError | None:
        """The error to report if the batch is a single series; None if the guilty one has yet to be found."""
        self._check_device()
        return _for_caller(error) if len(batch) == batch[0].num_series == 1 else None

    def _narrow_down(self, batch: Batch, failure: AinodeError | None) -> list[Outcome]:
        """A batch that has failed is halved and tried again, until the guilty series fails alone."""
        if failure:
            return [(batch[0], m.Failed(*batch[0].part, failure))]
        if len(batch) == 1:
            batch = list(batch[0].split(batch[0].num_series // 2))
        half = len(batch) // 2
        return self.launch(batch[:half])() + self.launch(batch[half:])()

    def _record(self, request: InferenceRequest, output: Floats) -> list[Outcome]:
        row: Any = request.row
        start = row.num_done
        try:
            if getattr(output, "shape", ())[:-1] != self._output_shape(row):
                raise ValueError(f"its step gave an output of the shape {np.shape(output)}")
            model = self._block_model(row.tasks) if self.takes_blocks else self.model
            values = model.record(row, output)
        except Exception as error:
            if request.num_series == 1 or not isinstance(error, ForecastFailed):
                return [(request, m.Failed(*request.part, _for_caller(error)))]
        else:
            first, last = request.first, not row.num_remaining
            return [(request, m.Output(request.id, first, first + request.num_series, start, values, last))]
        # Some forecast is not finite. The others are sound, so the step need not run again.
        head, tail = request.split(request.num_series // 2)
        num_lines = self._output_shape(head.row)[0]
        return self._record(head, output[:num_lines]) + self._record(tail, output[num_lines:])

    def _output_shape(self, row: Any) -> tuple[int, ...]:
        """Of one step's output, without the axis of its points."""
        if self.takes_blocks:
            return row.tasks.num_output_lines, 1 + len(row.tasks.question.levels)
        return len(row.task.targets), 1 + len(row.task.question.levels)


def _for_caller(error: Exception) -> AinodeError:
    """An error with no traceback, which would keep the failed step's tensors alive."""
    if isinstance(error, AinodeError):
        return type(error)(error.message, error.field)
    if is_out_of_memory(error):
        return OutOfMemory("The device ran out of memory on this series, even alone.", "series")
    log.error("A model failed on a series", exc_info=error)
    return ForecastFailed(f"The model failed on this series: {type(error).__name__}: {str(error)[:300]}")
