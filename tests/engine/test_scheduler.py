import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ainode.engine.request import InferenceRequest
from ainode.engine.scheduler import Scheduler
from ainode.models.base import BlockRow

_ids = itertools.count()


def scheduler_of(step_tokens=10, state_bytes=10**9, busy_tokens=10):
    limits = SimpleNamespace(step_tokens=step_tokens, state_bytes=state_bytes, busy_tokens=busy_tokens)
    return Scheduler(dict.fromkeys("ab", limits))


def add(scheduler, count=1, tokens=1, state=0, rounds=1, model="a", client="", alone=False):
    """The series of one call."""
    call = next(_ids)
    rows = [SimpleNamespace(num_tokens=tokens, state_bytes=state, num_light_rounds=rounds - 1) for _ in range(count)]
    requests = [InferenceRequest(next(_ids), model, row, client, call, alone) for row in rows]
    for request in requests:
        scheduler.add(request)
    return requests


class Costs(BlockRow):
    """A block with nothing but each series' tokens and state."""

    series_tokens = series_state_bytes = num_light_rounds = None

    def __init__(self, tokens, state, later_rounds):
        self.series_tokens, self.series_state_bytes, self.num_light_rounds = tokens, state, later_rounds

    def split(self, count):
        parts = slice(count), slice(count, None)
        return tuple(Costs(self.series_tokens[p], self.series_state_bytes[p], self.num_light_rounds) for p in parts)


def add_block(scheduler, tokens, state=0, rounds=1, model="a", client="", alone=False):
    """One call's job. Returns its id."""
    row, job = Costs(np.array(tokens), np.broadcast_to(state, len(tokens)), rounds - 1), next(_ids)
    scheduler.add(InferenceRequest(job, model, row, client, job, alone, num_series=len(tokens)))
    return job


def parts(requests):
    return [tuple(request.part) for request in requests]


def step(scheduler):
    requests = scheduler.schedule().requests
    for request in requests:
        if request.num_steps < request.row.num_light_rounds:
            scheduler.requeue(request)
    return requests


def test_a_large_call_is_split_across_steps_in_order():
    scheduler = scheduler_of()
    requests = add(scheduler, 7, tokens=3)
    assert [step(scheduler) for _ in range(3)] == [requests[:3], requests[3:6], requests[6:]]
    assert scheduler.schedule() is None


def test_an_unfinished_request_shares_its_next_step_with_newcomers():
    scheduler = scheduler_of()
    old = add(scheduler, rounds=2)
    assert step(scheduler) == old
    new = add(scheduler)
    assert step(scheduler) == old + new


@pytest.mark.parametrize(("rounds", "busy_tokens", "begun"), [(4, 5, 3), (4, 40, 8), (2, 5, 6), (1, 5, 12)])
def test_series_of_several_rounds_begin_a_few_at_a_time_once_a_step_is_busy(rounds, busy_tokens, begun):
    scheduler = scheduler_of(step_tokens=1000, busy_tokens=busy_tokens)
    requests = [add(scheduler, tokens=5, rounds=rounds)[0] for _ in range(12)]
    assert step(scheduler) == requests[:begun]
    assert set(map(id, step(scheduler) if rounds > 1 else requests)) >= set(map(id, requests[: begun + 1]))


@given(
    tokens=st.integers(1, 30),
    state=st.integers(0, 20),
    rounds=st.integers(1, 30),
    head_start=st.integers(0, 40),
    model=st.sampled_from("ab"),
    client=st.sampled_from(["", "other"]),
)
def test_a_single_series_runs_within_two_steps_whatever_a_large_call_holds(
    tokens, state, rounds, head_start, model, client
):
    scheduler = scheduler_of(step_tokens=20, state_bytes=100)
    add(scheduler, 1000, tokens, state, rounds)
    for _ in range(head_start):
        step(scheduler)
    (single,) = add(scheduler, 1, tokens, state, model=model, client=client)
    assert single in step(scheduler) + step(scheduler)


def test_a_client_with_many_calls_gets_no_more_turns_than_one_with_a_single_call():
    scheduler = scheduler_of()
    for _ in range(50):
        add(scheduler, client="heavy")
    add(scheduler, 50, client="light")
    assert [request.client for request in step(scheduler)] == ["heavy", "light"] * 5


def test_a_call_that_lacks_room_for_its_state_is_not_overtaken_for_ever():
    scheduler = scheduler_of(state_bytes=100)
    add(scheduler, state=40, rounds=3)
    step(scheduler)
    (large,) = add(scheduler, state=90)
    ran = []
    for _ in range(4):
        add(scheduler, state=40, rounds=3)
        ran += step(scheduler)
    assert large in ran


def test_a_cancelled_request_never_runs_and_gives_up_its_room():
    scheduler = scheduler_of(state_bytes=10)
    (holder,) = add(scheduler, state=10, rounds=9)
    step(scheduler)
    cancelled, kept = add(scheduler, 2, state=10)
    for request in holder, holder, cancelled:
        scheduler.cancel(request.id)
    assert step(scheduler) == [kept]
    assert not scheduler


calls = st.fixed_dictionaries(
    {
        "count": st.integers(1, 8),
        "tokens": st.integers(1, 15),
        "state": st.integers(0, 120),
        "rounds": st.integers(1, 4),
        "model": st.sampled_from("ab"),
        "client": st.sampled_from("xyz"),
        "alone": st.booleans(),
    }
)


@given(st.lists(st.lists(calls, max_size=4), max_size=6))
def test_every_round_runs_once_and_only_a_lone_series_exceeds_a_budget(arrivals):
    scheduler, requests, ran = scheduler_of(step_tokens=10, state_bytes=100), [], []
    while arrivals or scheduler:
        for call in arrivals.pop() if arrivals else ():
            requests += add(scheduler, **call)
        if scheduler:
            plan = step(scheduler)
            assert len({request.model for request in plan}) == 1
            assert len(plan) == 1 or sum(request.row.num_tokens for request in plan) <= 10
            assert len(plan) == 1 or not any(request.alone for request in plan)
            started = {
                each for each in ran if each.model == plan[0].model and ran.count(each) <= each.row.num_light_rounds
            }
            held = [each.row.state_bytes for each in started | set(plan) if each.row.state_bytes]
            assert len(held) <= 1 or sum(held) <= 100
            ran += plan
    assert all(ran.count(request) == 1 + request.row.num_light_rounds for request in requests)


def test_a_block_is_split_at_the_budget_and_joined_with_the_next():
    scheduler = scheduler_of()
    first = add_block(scheduler, [4, 4, 4, 20, 1])
    assert [parts(step(scheduler)) for _ in range(3)] == [[(first, 0, 2)], [(first, 2, 3)], [(first, 3, 4)]]
    second = add_block(scheduler, [1, 1, 1])
    assert parts(step(scheduler)) == [(first, 4, 5), (second, 0, 3)]
    assert not scheduler


def test_a_large_block_leaves_room_for_small_calls_and_takes_all_that_they_leave():
    scheduler = scheduler_of(step_tokens=100)
    large, *small = add_block(scheduler, [1] * 1000), *(add_block(scheduler, [1]) for _ in range(3))
    assert parts(step(scheduler)) == [(large, 0, 25), *((job, 0, 1) for job in small), (large, 25, 97)]


def test_cancelling_a_job_removes_all_its_parts():
    scheduler = scheduler_of()
    job = add_block(scheduler, [1] * 30, rounds=3)
    step(scheduler)
    scheduler.cancel(job)
    assert not scheduler
    assert scheduler.schedule() is None


def test_the_state_of_a_step_that_is_still_running_counts():
    scheduler = scheduler_of(state_bytes=100)
    add_block(scheduler, [1] * 10, state=25, rounds=2)
    running = scheduler.schedule().requests
    assert running[0].num_series == 3
    assert scheduler.schedule(running) is None


blocks = st.fixed_dictionaries(
    {
        "tokens": st.lists(st.integers(1, 15), min_size=1, max_size=12),
        "state": st.integers(0, 120),
        "rounds": st.integers(1, 4),
        "client": st.sampled_from("xyz"),
        "alone": st.booleans(),
    }
)


@given(st.lists(st.lists(blocks, max_size=4), max_size=6))
def test_every_series_of_every_block_has_each_round_once_within_the_budgets(arrivals):
    scheduler, rounds_left, held = scheduler_of(step_tokens=10, state_bytes=100), {}, {}
    while arrivals or scheduler:
        for block in arrivals.pop() if arrivals else ():
            job = add_block(scheduler, **block)
            rounds_left |= {(job, place): block["rounds"] for place in range(len(block["tokens"]))}
        plan = step(scheduler) if scheduler else []
        series = [(each.id, place) for each in plan for place in range(*each.part[1:])]
        assert len(series) <= 1 or sum(request.row.num_tokens for request in plan) <= 10
        assert len(plan) <= 1 or not any(request.alone for request in plan)
        held |= dict(zip(series, (size for each in plan for size in each.row.series_state_bytes), strict=True))
        assert sum(map(bool, held.values())) <= 1 or sum(held.values()) <= 100
        for each in series:
            rounds_left[each] -= 1
            if not rounds_left[each]:
                del held[each]
    assert not any(rounds_left.values())


def test_a_lone_series_runs_whatever_its_size_and_can_be_cancelled_before_any_round():
    scheduler = scheduler_of(state_bytes=1)
    (lone,) = add(scheduler, tokens=99, state=99, rounds=3)
    assert (len(scheduler), step(scheduler), len(scheduler)) == (1, [lone], 1)
    scheduler.cancel(lone.id)
    assert (len(scheduler), scheduler.schedule()) == (0, None)


def test_a_lone_series_keeps_its_turn_and_its_state_when_others_arrive():
    scheduler = scheduler_of(state_bytes=10)
    (lone,) = add(scheduler, state=9, rounds=2)
    step(scheduler)
    (small,), (large,) = add(scheduler), add(scheduler, state=5)
    assert [step(scheduler), step(scheduler)] == [[lone, small], [large]]
