import asyncio

import pytest

from ainode.errors import DeadlineExceeded
from tests.support.stage import ask, counting, points
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    for module in "supervisor", "fairness":
        monkeypatch.setattr(f"ainode.node.pools.{module}.SLOW_FIT_S", 0.01)


@pytest.mark.parametrize("newcomer", [{"client": "light", "model": "fitted"}, {"client": "heavy", "model": "quick"}])
@pytest.mark.slow
async def test_slow_fits_that_hold_every_worker_make_way_and_still_finish(stage, newcomer):
    node = await stage.start(num_pools=0)
    await stage.register("quick", "fitted_puppet")
    held = [await stage.hold(last, model="fitted", client="heavy") for last in (1, 2)]
    gate = stage.gate()
    held += [(gate, await stage.send(ask(last, model="fitted", client="heavy", gate=gate.path))) for last in (3, 4)]
    assert points(await node.forecast(ask(5, timeout_s=50, **newcomer))) == counting(5)
    for gate, _ in held:
        gate.open()
    assert [points(await task) for _, task in held] == [counting(last) for last in (1, 2, 3, 4)]
    assert (stage.count("stopped_fits"), stage.num_restarts) == (1, 0)


async def test_a_clients_only_fit_is_never_stopped_for_another(stage):
    await stage.start(num_pools=0)
    held = [await stage.hold(model="fitted", client=client) for client in "ab"]
    waiting = await stage.send(ask(1, model="fitted", client="c"))
    await asyncio.sleep(1)
    for gate, _ in held:
        gate.open()
    await asyncio.gather(waiting, *(task for _, task in held))
    assert stage.count("stopped_fits") == 0


async def test_after_a_stopped_fit_only_the_model_that_is_needed_is_loaded(stage):
    node = await stage.start(num_pools=0, statistical_workers=1)
    await stage.register("quick", "fitted_puppet")
    for model in "fitted", "quick":
        await node.load_model(model)
    _, endless = await stage.hold(model="fitted", timeout_s=1)
    stage.cue("fitted").write_text("wait")  # Loading this one again would never end.
    with pytest.raises(DeadlineExceeded):
        await endless
    await until(lambda: stage.count("stopped_fits"))
    assert points(await node.forecast(ask(1, model="quick", timeout_s=50))) == counting(1)
    assert node.loaded_models() == {"cpu": {"fitted": 1, "quick": 1}}
    assert stage.num_restarts == 0
    await node.unload_model("fitted")
    assert node.loaded_models() == {"cpu": {"quick": 1}}
