import asyncio
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, Overloaded
from ainode.forecasts import ForecastRequest
from ainode.node.requests.admission import Admission, Ticket, check_limits
from ainode.series import Series
from tests.support.nodes import make_home
from tests.support.stage import ask, counting, points


def fill(admission, ticket, timeout_s=60):
    """How many such requests get in."""
    count = 0
    with suppress(Overloaded):
        while True:
            admission.admit(ticket, timeout_s)
            count += 1
    return count


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("max_horizon", 5), ("max_series", 3), ("max_variates", 3), ("max_points", 90), ("max_output_points", 60)],
)
def test_a_request_at_a_limit_passes_and_one_past_it_is_told_the_key(setting, limit):
    series = Series(np.ones((2, 10)), past_covariates={"price": np.ones(10)})
    request = ForecastRequest([series] * 3, 5, quantiles=[0.5])
    check_limits(request, Settings(**{setting: limit}))
    with pytest.raises(LimitExceeded, match=rf"is {limit}, and the limit is {limit - 1} \(ain_{setting}\)"):
        check_limits(request, Settings(**{setting: limit - 1}))


def test_a_request_that_could_never_be_queued_is_not_told_to_try_again():
    with pytest.raises(LimitExceeded, match="ain_max_queued_mib"):
        check_limits(ForecastRequest([Series(np.ones(MIB))], 1), Settings(max_queued_mib=8))
    with pytest.raises(InvalidInput, match="no series"):
        check_limits(ForecastRequest([], 1), Settings())


@pytest.mark.parametrize(("size", "capacity"), [(1, 100), (MIB, 40), (10 * MIB, 4)])
def test_the_queue_is_bounded_in_requests_and_bytes_and_no_client_fills_it(size, capacity):
    admission = Admission(Settings(max_queued_requests=100, max_queued_mib=40), lambda _: 0)
    shares = [fill(admission, Ticket("m", f"client{number}", 1, size)) for number in range(10)]
    assert shares[0] == capacity * 3 // 4
    assert shares[1] > 0
    assert sum(shares) == capacity
    admission.release(Ticket("m", "client0", 1, size))
    assert fill(admission, Ticket("m", "client0", 1, size)) == 0
    assert fill(admission, Ticket("m", "newcomer", 1, size)) == 1


def test_a_large_request_cannot_take_the_room_that_its_client_must_leave():
    admission = Admission(Settings(max_queued_mib=40), lambda _: 0)
    admission.admit(Ticket("m", "heavy", 1, 20 * MIB), 60)
    assert fill(admission, Ticket("m", "heavy", 1, 20 * MIB)) == 0


@pytest.mark.parametrize(("num_series", "admitted"), [(1, 61), (10, 7)])
def test_work_that_would_expire_in_the_queue_is_refused_but_not_a_light_clients(num_series, admitted):
    admission = Admission(Settings(), lambda _: 0.1)
    assert fill(admission, Ticket("m", "heavy", num_series, 1), timeout_s=10.01) == admitted
    admission.admit(Ticket("m", "light", 1, 1), timeout_s=1)


def test_a_clients_large_requests_do_not_count_in_full_against_its_small_one():
    admission = Admission(Settings(), lambda _: 0.1)
    for _ in range(5):
        admission.admit(Ticket("m", "", 10_000, 1), 1e6)
    admission.admit(Ticket("m", "", 1, 1), 1)


async def test_a_full_node_refuses_at_once_and_still_lets_another_client_in(stage):
    node = await stage.start(max_queued_requests=8)
    gate, held = await stage.hold(client="heavy")
    flood = [await stage.send(ask(1, client="heavy")) for _ in range(10)]
    light = await stage.send(ask(2, client="light"))
    assert [type(task.exception()) for task in flood if task.done()] == [Overloaded] * 5
    gate.open()
    await asyncio.wait([held, *flood])
    assert points(await light) == counting(2)
    assert stage.count("errors", code="overloaded") == 5
    assert points(await node.forecast(ask(3, client="heavy"))) == counting(3)


PAST_THE_LIMITS = """
import asyncio, resource, sys
import numpy as np, psutil
from ainode.config import Settings
from ainode.errors import AinodeError
from ainode.forecasts import ForecastRequest
from ainode.node.node import Node
from ainode.series import Series

async def main():
    node = Node(Settings(sys.argv[1], precision="float32", threads=1))
    await node.start()
    short, long, wide = Series(np.ones(100)), Series(np.ones(10**6)), Series(np.ones((256, 100)))
    await node.forecast(ForecastRequest([short] * 501, 1, "sundial_tiny", options={"num_samples": 1}))
    for process in psutil.Process(), *psutil.Process().children():
        process.rlimit(resource.RLIMIT_AS, [process.memory_info().vms + 200 * 2**20] * 2)
    for series, horizon, quantiles, samples in [
        ([short], 10**15, (), 1),
        ([short] * 10**6, 1, (), 1),
        ([long] * 10**4, 1, (), 1),
        ([Series(np.ones((257, 1)))], 1, (), 1),
        ([wide] * 100, 10**4, (), 1),
        ([short] * 100, 10**4, np.linspace(0.01, 0.99, 199), 1),
        ([short], 1, (), 10**9),
        ([wide], 10**4, (), 1000),
        ([short], 1, (), 1),
    ]:
        try:
            await node.forecast(ForecastRequest(series, horizon, "sundial_tiny", quantiles, {"num_samples": samples}))
            print("served")
        except AinodeError as error:
            print(error.code)
    await node.close()

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps another process's memory")
def test_refusals_come_before_any_allocation(tmp_path):
    command = [sys.executable, "-c", PAST_THE_LIMITS, str(make_home(tmp_path))]
    outcomes = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout.split()
    assert outcomes == ["limit_exceeded"] * 6 + ["invalid_input", "limit_exceeded", "served"]
