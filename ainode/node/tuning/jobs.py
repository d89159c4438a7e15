"""The node's tuning jobs. They run one at a time, in the order in which they were accepted."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ainode.config import Settings
from ainode.errors import (
    AinodeError,
    Cancelled,
    DeadlineExceeded,
    ModelExists,
    Overloaded,
    Unavailable,
    UnknownJob,
    quoted,
)
from ainode.node.catalogue.catalogue import Entry
from ainode.node.threads import in_thread
from ainode.node.tuning.messages import Report, StepTaken
from ainode.node.tuning.models import TunedModels
from ainode.node.tuning.outcome import result_of
from ainode.node.tuning.plan import TrainingPlan, check_tunable, make_plan
from ainode.node.tuning.process import train_in_process
from ainode.node.tuning.record import with_record
from ainode.tuning import JobError, TuningRequest, TuningResult, TuningStatus, Watch

log = logging.getLogger(__name__)

MAX_REMEMBERED = 100
"""How many jobs are remembered after they have ended."""


class TuningJob:
    def __init__(self, status: TuningStatus) -> None:
        self.status = status
        self.task: asyncio.Task[None] | None = None
        self.saving = False
        """A job that is saving its model cannot be stopped, so a cancelled job has never saved anything."""
        self.stopped_by: AinodeError | None = None
        self.changed = asyncio.Event()
        """Set, and replaced by a new one, whenever the status changes."""

    def update(self, **fields: Any) -> None:
        self.status = replace(self.status, **fields)
        self.changed.set()
        self.changed = asyncio.Event()

    def hear(self, report: Report) -> None:
        if isinstance(report, StepTaken):
            self.update(step=report.step)
        else:
            self.update(evaluations=(*self.status.evaluations, report))

    def stop(self, reason: AinodeError) -> None:
        if self.task and not self.saving and not self.stopped_by:
            self.stopped_by = reason
            # A task that is cancelled before its first turn never runs, and so would not record its end.
            asyncio.get_running_loop().call_soon(lambda: self.task and not self.saving and self.task.cancel())

    async def wait(self, watch: Watch | None = None) -> TuningStatus:
        while True:
            status, changed = self.status, self.changed
            if watch:
                watch(status)
            if status.ended:
                return status
            await changed.wait()


class TuningJobs:
    def __init__(self, settings: Settings, models: TunedModels, entry: Callable[[str], Entry]) -> None:
        """`entry` looks a model up, and raises if the node takes no new work."""
        self._settings, self._models, self._entry = settings, models, entry
        self._jobs: dict[str, TuningJob] = {}
        self._turn = asyncio.Lock()

    async def start(self, request: TuningRequest) -> TuningStatus:
        """Check the request and queue it. The job goes on whether or not anybody waits for it."""
        entry = self._admit(request)
        plan = await in_thread(make_plan, request, entry, self._settings)
        self._admit(request)  # Another job may have come meanwhile.
        status = TuningStatus(os.urandom(8).hex(), "queued", request.model, request.save_as, 0, plan.steps, plan.notes)
        job = self._jobs[status.id] = TuningJob(status)
        job.task = asyncio.create_task(self._run(job, entry, plan, request.replace))
        for old in [each.id for each in self.statuses() if each.ended][:-MAX_REMEMBERED]:
            del self._jobs[old]
        return status

    async def run(self, request: TuningRequest, watch: Watch | None = None) -> TuningResult:
        """Start a job and wait for its result, or raise its error. Cancelling the awaiting task cancels the job."""
        job_id = (await self.start(request)).id
        try:
            return (await self.wait(job_id, watch)).outcome()
        finally:
            await self.cancel(job_id)

    def status(self, job_id: str) -> TuningStatus:
        return self._job(job_id).status

    def statuses(self) -> list[TuningStatus]:
        """Oldest first."""
        return [job.status for job in self._jobs.values()]

    async def wait(self, job_id: str, watch: Watch | None = None) -> TuningStatus:
        """The job's status once it has ended."""
        return await self._job(job_id).wait(watch)

    async def cancel(self, job_id: str) -> TuningStatus:
        """Return once the job has ended. One that had ended already, or was saving its model, keeps its outcome."""
        job = self._job(job_id)
        job.stop(Cancelled("The job was cancelled. Nothing was saved."))
        return await job.wait()

    async def close(self) -> None:
        for job in self._jobs.values():
            job.stop(Unavailable("The node was shut down before the job had ended. Nothing was saved."))
        await asyncio.gather(*(job.wait() for job in self._jobs.values()))

    def check_room(self) -> None:
        if sum(not each.ended for each in self.statuses()) >= (limit := self._settings.tune_max_jobs):
            raise Overloaded(f"{limit} tuning jobs are waiting or running already (ain_tune_max_jobs).")

    def _job(self, job_id: str) -> TuningJob:
        if job_id not in self._jobs:
            raise UnknownJob(f"There is no tuning job {quoted(job_id)}. A restart forgets all jobs.", "job")
        return self._jobs[job_id]

    def _admit(self, request: TuningRequest) -> Entry:
        entry = self._entry(request.model)
        check_tunable(entry)
        self._models.check(entry, request)
        for each in self.statuses():
            if each.save_as == request.save_as and not each.ended:
                raise ModelExists(f"The job {each.id} is about to save a model as {each.save_as}.", "save_as")
        self.check_room()
        return entry

    async def _run(self, job: TuningJob, entry: Entry, plan: TrainingPlan, may_replace: bool) -> None:
        try:
            async with self._turn:
                result = await self._train_and_save(job, entry, plan, may_replace)
        except asyncio.CancelledError:
            error = job.stopped_by or Cancelled("The job was cancelled.")
        except AinodeError as raised:
            error = raised
        except Exception:
            log.exception("The tuning job %s failed", job.status.id)
            error = AinodeError("The job met an unexpected error. The node's log has the details.")
        else:
            log.info("Tuning job %s: %s", job.status.id, result.summary)
            job.update(state="succeeded", result=result)
            return
        finally:
            job.task = None
        log.info("Tuning job %s: %s", job.status.id, error.message)
        state = "cancelled" if isinstance(error, Cancelled) else "failed"
        job.update(state=state, error=JobError(error.code, error.message, error.field))

    async def _train_and_save(
        self, job: TuningJob, entry: Entry, plan: TrainingPlan, may_replace: bool
    ) -> TuningResult:
        job.update(state="running")
        limit = "ain_tune_timeout_s" if plan.timeout_s == self._settings.tune_timeout_s else "timeout_s"
        late = DeadlineExceeded(f"The job took more than {plan.timeout_s:g} s ({limit}). Nothing was saved.")
        timer = asyncio.get_running_loop().call_later(plan.timeout_s, job.stop, late)
        try:
            assignment = await in_thread(self._models.assign, entry, plan)
            trained = await train_in_process(assignment, self._settings, job.hear)
        finally:
            timer.cancel()
        trained = with_record(trained, entry.id, plan)
        job.saving = True
        await in_thread(self._models.save, job.status.save_as, entry, trained.files, may_replace)
        return result_of(entry.id, job.status.save_as, plan, trained)
