"""Recipes on a real node, through a wrapper that adds a number to any model's forecast."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from ainode.blocks import Block, Lines
from ainode.errors import DeadlineExceeded, ForecastFailed, InvalidInput
from ainode.forecasts import ForecastRequest
from ainode.models import recipe
from ainode.node.pools.router import Router
from ainode.node.requests.composite import MIN_PART_SERIES, MIN_PARTS
from ainode.options import Option, number
from ainode.series import Series
from tests.support.nodes import running_node


class Shift(recipe.Wrapper):
    options = (Option("shift", number()),)

    def __init__(self):
        self.num_parts, self.gate, self.num_stopped = 0, None, 0

    async def answer(self, tasks, members):
        question = tasks.question
        self.num_parts += 1
        if self.gate:
            try:
                await self.gate.wait()
            except asyncio.CancelledError:
                self.num_stopped += 1
                raise
        made = await members.forecast(members.model, tasks.series, question.horizon, question.levels, members.options)
        return replace(made, values=await members.compute(np.add, made.values, 1 / (1 / question.options["shift"])))


@pytest.fixture
def shift(monkeypatch):
    wrapper = Shift()
    monkeypatch.setattr(recipe, "wrappers", lambda: (wrapper,))
    return wrapper


def waves(count, length=40):
    return [Series(np.sin(np.arange(length) / 3) + n, f"s{n}") for n in range(count)]


def asking(series, model="chronos2_tiny", **options):
    return ForecastRequest(series, 5, model, (0.1, 0.9), options)


async def test_a_wrapper_runs_the_model_and_the_common_options_act_on_its_answer(node, shift):
    series = [*waves(MIN_PART_SERIES + 3), Series(np.arange(60.0).reshape(2, 30))]
    plain = await node.forecast_block(asking(series, quantile=0.7))
    shifted = await node.forecast_block(asking(series, quantile=0.7, shift=100, upper_bound=150))
    np.testing.assert_allclose(shifted.values, np.minimum(plain.values + 100, 150), rtol=1e-5)
    assert shift.num_parts == 2


async def test_a_series_that_fails_in_a_member_fails_alone_and_is_named_once(node, shift):
    series = [*waves(MIN_PART_SERIES + 1, 4), Series([1.0, 2.0])]
    request = ForecastRequest(series, 2, "naive_forecaster", options={"sp": 3, "shift": 1})
    made = await node.forecast_block(replace(request, keep_going=True))
    assert list(made.errors) == [MIN_PART_SERIES + 1]
    assert made.errors[MIN_PART_SERIES + 1].message.startswith(f"Series {MIN_PART_SERIES + 1}: The strategy")
    np.testing.assert_allclose(made.values[MIN_PART_SERIES, 0], series[MIN_PART_SERIES].values[1:3] + 1)
    with pytest.raises(InvalidInput, match=f"^Series {MIN_PART_SERIES + 1}: The strategy"):
        await node.forecast(request)


async def test_a_fault_in_a_recipe_ends_its_request(node, shift):
    with pytest.raises(ForecastFailed, match="ZeroDivisionError"):
        await node.forecast(asking(waves(1), shift=0))
    assert node.metrics.value("ainode_queue_depth") == 0


async def test_the_deadline_stops_the_recipe(node, shift):
    shift.gate = asyncio.Event()
    with pytest.raises(DeadlineExceeded):
        await node.forecast(replace(asking(waves(1), shift=1), timeout_s=0.3))
    await asyncio.sleep(0)
    assert (shift.num_stopped, node.metrics.value("ainode_queue_depth")) == (1, 0)


async def test_parts_start_only_while_the_caller_reads(node, shift, monkeypatch):
    monkeypatch.setattr(Router, "window", lambda *_: (3, 32))
    chunks = node.stream_blocks(asking(Block.of(waves(MIN_PART_SERIES * 6, 8)), shift=1))
    assert len((await anext(chunks)).indices) == MIN_PART_SERIES
    await asyncio.sleep(0.2)
    await chunks.aclose()
    # The one read replaces the parts that are done when it wakes, which may be all of them.
    assert shift.num_parts <= 2 * MIN_PARTS
    assert node.metrics.value("ainode_queue_depth") == 0


class Repeat(recipe.Wrapper):
    """Asks the model for each series `repeat` times, and notes the sizes of its parts and how many run at once."""

    options = (Option("repeat", number()),)

    def __init__(self):
        self.sizes, self.num_running, self.most_running = [], 0, 0

    async def answer(self, tasks, members):
        self.sizes.append(len(tasks))
        self.num_running += 1
        self.most_running = max(self.most_running, self.num_running)
        asked = tasks.question
        for _ in range(int(asked.options["repeat"])):
            made = await members.forecast(members.model, tasks.series, asked.horizon, asked.levels, members.options)
        self.num_running -= 1
        return made


@pytest.mark.parametrize(
    ("window", "options", "wanted"),
    [
        ((3, 8), {"repeat": 1}, (MIN_PARTS, MIN_PART_SERIES)),
        ((6, 300), {"repeat": 1}, (6, 300)),
        ((3, 600), {"repeat": 2}, (3, 300)),
        ((6, 300), {"repeat": 1, "shift": 1}, (6, 300)),
    ],
)
async def test_parts_follow_the_routers_window_for_their_members(node, monkeypatch, window, options, wanted):
    repeat = Repeat()
    monkeypatch.setattr(recipe, "wrappers", lambda: (repeat, Shift()))
    monkeypatch.setattr(Router, "window", lambda *_: window)
    series = Block.univariate(Lines.from_lengths(np.tile(np.arange(8.0), 2400), np.full(2400, 8)))
    made = await node.forecast_block(asking(series, **options))
    assert np.isfinite(made.values).all()
    assert (repeat.most_running, max(repeat.sizes)) == wanted


async def test_a_members_jobs_are_sized_by_the_whole_request_and_not_by_one_part(node, shift, monkeypatch):
    sizes = set()
    monkeypatch.setattr(Router, "window", lambda _, model, num_series: sizes.add(num_series) or (3, 64))
    await node.forecast_block(asking(Block.of(waves(300, 8)), shift=1))
    assert sizes == {300}


@pytest.mark.slow
async def test_an_admitted_request_finishes_on_a_node_that_is_full_and_draining(tmp_path, shift):
    async with running_node(tmp_path, max_queued_requests=1) as node:
        shift.gate = asyncio.Event()
        answer = asyncio.create_task(node.forecast(ForecastRequest(waves(2), 1, "naive_forecaster", (), {"shift": 1})))
        while not shift.num_parts:
            await asyncio.sleep(0.01)
        draining = asyncio.create_task(node.drain())
        await asyncio.sleep(0)
        shift.gate.set()
        assert (await answer)[1].forecast[0] == pytest.approx(waves(2)[1].values[-1] + 1)
        await draining
