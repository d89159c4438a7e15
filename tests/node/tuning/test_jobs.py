"""Jobs that end before they have imported torch, which makes them quick."""

import asyncio
import socket
from dataclasses import replace

import psutil
import pytest

from ainode.config import Settings
from ainode.engine.messages import frame
from ainode.errors import (
    BuiltinModel,
    DeadlineExceeded,
    InvalidInput,
    ModelExists,
    OutOfMemory,
    Overloaded,
    Unavailable,
    UnknownJob,
    UnknownModel,
)
from ainode.node.catalogue.catalogue import Catalogue
from ainode.node.tuning import process
from ainode.node.tuning.jobs import TuningJobs
from ainode.node.tuning.models import TunedModels
from ainode.tuning import TuningRequest
from tests.support.nodes import make_home
from tests.support.tuning import assignment_for, sines
from tests.support.waiting import until

ENDLESS = TuningRequest(sines(), 8, "tuned", "timer_tiny", steps=10_000)


def trainers():
    found = []
    for child in psutil.Process().children():
        try:
            found += [child] if "ainode.training" in child.cmdline() else []
        except psutil.Error:
            continue
    return found


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return Settings(make_home(tmp_path_factory.mktemp("jobs")), tune_max_jobs=2, tune_nice=1)


@pytest.fixture
async def jobs(settings):
    """Afterwards, no process is left and the home is as it was."""
    catalogue, files = Catalogue(settings), set(settings.home.rglob("*"))
    made = TuningJobs(settings, TunedModels(catalogue, settings), catalogue.get)
    yield made
    await made.close()
    assert not trainers()
    assert set(settings.home.rglob("*")) == files


@pytest.mark.parametrize(
    ("fields", "kind", "field"),
    [
        ({"save_as": "../up"}, InvalidInput, "save_as"),
        ({"save_as": "sundial_tiny"}, ModelExists, "save_as"),
        ({"save_as": "chronos2"}, ModelExists, "save_as"),
        ({"save_as": "chronos2", "replace": True}, BuiltinModel, "save_as"),
        ({"save_as": "timer_tiny", "replace": True}, InvalidInput, "save_as"),
        ({"replace": "perhaps"}, InvalidInput, "replace"),
        ({"model": "arima"}, InvalidInput, "model"),
        ({"model": "auto"}, InvalidInput, "model"),
        ({"model": "nothing"}, UnknownModel, "model"),
        ({"series": sines(1, 20)}, InvalidInput, "horizon"),
    ],
)
async def test_a_request_is_refused_before_it_becomes_a_job(jobs, fields, kind, field):
    with pytest.raises(kind) as raised:
        await jobs.start(replace(ENDLESS, **fields))
    assert raised.value.field == field
    assert jobs.statuses() == []


async def test_jobs_take_turns_in_a_bounded_queue_and_can_be_cancelled_in_any_state(jobs):
    first = await jobs.start(ENDLESS)
    with pytest.raises(ModelExists, match=first.id):
        await jobs.start(ENDLESS)
    second = await jobs.start(replace(ENDLESS, save_as="second"))
    with pytest.raises(Overloaded, match="ain_tune_max_jobs"):
        await jobs.start(replace(ENDLESS, save_as="third"))
    await until(lambda: [each.nice() for each in trainers()] == [min(19, psutil.Process().nice() + 1)])
    assert [each.state for each in jobs.statuses()] == ["running", "queued"]

    assert (await jobs.cancel(second.id)).state == "cancelled"
    third = await jobs.start(replace(ENDLESS, save_as="third"))
    assert (await jobs.cancel(third.id)).state == "cancelled"
    assert jobs.status(first.id).state == "running"
    ended = await jobs.cancel(first.id)
    assert (ended.state, ended.error.code, trainers()) == ("cancelled", "cancelled", [])
    assert await jobs.cancel(first.id) == ended
    with pytest.raises(UnknownJob):
        jobs.status("nothing")


async def test_cancelling_the_caller_cancels_its_job(jobs):
    running = asyncio.create_task(jobs.run(ENDLESS))
    await until(trainers)
    running.cancel()
    await asyncio.wait([running])
    assert ([each.state for each in jobs.statuses()], trainers()) == (["cancelled"], [])


async def test_a_killed_job_fails_and_the_next_one_runs_until_the_node_closes(jobs):
    first, second = [await jobs.start(replace(ENDLESS, save_as=name)) for name in ("first", "second")]
    await until(trainers)
    trainers()[0].kill()
    with pytest.raises(Unavailable, match="was killed"):
        (await jobs.wait(first.id)).outcome()
    await until(lambda: jobs.status(second.id).state == "running")
    await jobs.close()
    assert "shut down" in jobs.status(second.id).error.message


async def test_a_job_is_stopped_when_its_time_is_up(jobs):
    with pytest.raises(DeadlineExceeded, match=r"more than 0\.05 s"):
        await jobs.run(replace(ENDLESS, timeout_s=0.05))


async def test_a_process_that_outgrows_its_memory_is_stopped():
    settings = Settings(tune_memory_mib=1, tune_nice=0)
    with pytest.raises(OutOfMemory, match="ain_tune_memory_mib"):
        await process.train_in_process(assignment_for(sines(), steps=10_000), settings, print)
    assert not trainers()


def test_the_process_ends_when_the_node_has_gone():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = process._start_trainer(theirs, nice=0)
        ours.sendall(frame(assignment_for(sines(), steps=10_000)))
    try:
        assert child.wait(60) == 0
    finally:
        child.kill()
