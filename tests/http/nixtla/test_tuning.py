"""A real job takes long, so the default tests put a stand-in in its place, which registers a random adapter."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest
from nixtla import NixtlaClient
from nixtla.nixtla_client import ApiError

from ainode.errors import Unavailable
from ainode.forecasts import ForecastRequest
from ainode.http.nixtla import retries
from ainode.series import Series
from tests.support.lora import write_adapter
from tests.support.nixtla import LENGTHS, MODEL, PLAIN, WHOLE, close, own, split
from tests.support.nodes import direct
from tests.support.paths import CHRONOS2_TINY
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
async def admin(client, node):
    """It would retry at once, and so shows any status that the SDK retries."""
    before = {each.id for each in await node.models()}
    yield NixtlaClient(api_key="admin", base_url=str(client.base_url), max_retries=3, retry_interval=0)
    left = {each.id for each in await node.models()} - before
    for model in left:
        await node.drop_model(model)
    assert not left


@pytest.fixture
def jobs(node, monkeypatch, tmp_path):
    """Job number n gives the adapter in `folders[n]`, once `go` is set."""
    jobs = SimpleNamespace(requests=[], folders=[], go=asyncio.Event(), error=None, cancelled=False)
    jobs.go.set()

    async def tune(request, watch):
        watch(None)
        jobs.requests.append(request)
        jobs.folders.append(folder := tmp_path / request.save_as)
        try:
            await jobs.go.wait()
        except asyncio.CancelledError:
            jobs.cancelled = True
            raise
        if jobs.error:
            raise jobs.error
        write_adapter(folder, CHRONOS2_TINY, MODEL, seed=len(jobs.folders), size=0.3)
        await node.register_model(request.save_as, folder)
        return SimpleNamespace(model=request.save_as, summary="")

    monkeypatch.setattr(node, "tune", tune)
    return jobs


async def forecast_with(node, folder, series, horizon):
    await node.register_model("reference", folder)
    try:
        [made] = await node.forecast(ForecastRequest([series], horizon, "reference"))
    finally:
        await node.drop_model("reference")
    assert np.abs(made.forecast - direct(MODEL).generate(series, horizon).forecast).max() > 0.01
    return made.forecast


async def test_tuning_and_deleting_need_the_right_to_manage_models(sdk, admin, jobs):
    for call in (lambda: sdk.finetune(PLAIN), lambda: sdk.cross_validation(PLAIN, 3, finetune_steps=2)):
        with pytest.raises(ApiError, match=r"403.*admin key"):
            await asyncio.to_thread(call)
    assert not jobs.requests
    model = await asyncio.to_thread(admin.finetune, PLAIN)
    assert not await asyncio.to_thread(sdk.delete_finetuned_model, model)
    assert [each.id for each in await asyncio.to_thread(sdk.finetuned_models)] == [model]
    assert await asyncio.to_thread(admin.delete_finetuned_model, model)


async def test_a_model_that_was_not_tuned_is_neither_shown_nor_deleted(admin, node):
    for model in (MODEL, "chronos2", "nothing"):
        assert not await asyncio.to_thread(admin.delete_finetuned_model, model)
        with pytest.raises(ApiError, match="404"):
            await asyncio.to_thread(admin.finetuned_model, model)
    assert MODEL in [each.id for each in await node.models()]


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ({"output_model_id": "sundial_tiny"}, "400.*output_model_id.*exists"),
        ({"output_model_id": "../up"}, "400.*output_model_id"),
        ({"finetune_steps": 0}, "400.*finetune_steps"),
        ({"finetune_steps": 10**6}, "413.*finetune_steps"),
        ({"model": "naive_forecaster"}, "400.*cannot be tuned"),
    ],
    ids=str,
)
async def test_a_plain_refusal_has_a_status_that_is_not_retried(admin, arguments, refusal):
    with pytest.raises(ApiError, match=refusal):
        await asyncio.to_thread(admin.finetune, PLAIN, **arguments)


async def test_what_would_be_refused_costs_no_tuning(admin, jobs):
    for call, refusal in {
        lambda: admin.forecast(PLAIN, 3, finetune_steps=2, model_parameters={"depth": 1}): "depth",
        lambda: admin.forecast(PLAIN, 20_000, finetune_steps=2): "ain_max_horizon",
        lambda: admin.cross_validation(PLAIN, 1, n_windows=21, finetune_steps=2): "refit",
    }.items():
        with pytest.raises(ApiError, match=refusal):
            await asyncio.to_thread(call)
    assert not jobs.requests


async def test_a_job_that_failed_is_not_run_again(admin, jobs):
    jobs.error = Unavailable("The job's process was killed.")
    with pytest.raises(ApiError, match=r"422.*killed"):
        await asyncio.to_thread(admin.forecast, PLAIN, 3, finetune_steps=2)
    assert len(jobs.requests) == 1


async def test_a_job_is_cancelled_if_its_caller_does_not_come_back(client, admin, jobs, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_S", 0)
    jobs.go.clear()
    body = {"series": {"y": list(range(30)), "sizes": [30]}, "model": MODEL}
    call = asyncio.create_task(client.post("/v2/finetune", json=body, headers={"Authorization": "Bearer admin"}))
    await until(lambda: jobs.requests)
    call.cancel()
    await until(lambda: jobs.cancelled)


async def test_a_retry_collects_the_outcome_of_work_that_ended_meanwhile():
    shared, runs, go = retries.Retries(), [], asyncio.Event()

    async def work():
        runs.append(await go.wait())
        return len(runs)

    first = asyncio.create_task(shared.share("key", work))
    await asyncio.sleep(0)
    first.cancel()
    go.set()
    await until(lambda: runs)
    assert await shared.share("key", work) == 1
    assert await shared.share("key", work) == 2


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("online", [False, True])
async def test_no_window_is_tuned_on_before_it_is_forecast(admin, node, jobs, refit, online):
    arguments = {"finetune_steps": 7, "finetune_depth": 2, "refit": refit, "hist_exog_list": ["rain"]}
    if online:
        made = await asyncio.to_thread(admin.detect_anomalies_online, WHOLE, 4, 8, **arguments)
    else:
        made = await asyncio.to_thread(admin.cross_validation, WHOLE, 4, n_windows=2, **arguments)
    assert len(jobs.requests) == 1 + refit
    for request, left_out in zip(jobs.requests, (8, 4), strict=False):
        assert (request.model, request.horizon, request.steps, request.rank) == (MODEL, 4, 7, 16)
        assert request.series.history.values.size == 3 * (len(WHOLE) - 2 * left_out)
        for series, name in zip(request.series, LENGTHS, strict=True):
            close(series.values, own(WHOLE, name).y[:-left_out])
            close(*(series.past_covariates[each] for each in request.known_ahead), own(WHOLE, name).price[:-left_out])
    rows = own(WHOLE, "b")
    for window, cutoff in enumerate((59, 63)):
        series = Series(rows.y[:cutoff], None, rows[["price", "rain"]][:cutoff], rows[["price"]][cutoff : cutoff + 4])
        wanted = await forecast_with(node, jobs.folders[window * refit], series, 4)
        close(own(made, "b").TimeGPT[4 * window :][:4], wanted)


async def test_categories_carry_nothing_of_a_test_window_into_tuning(admin, jobs):
    data = own(PLAIN).assign(kind=["x", "y"] * 40)
    for last in (0, 1000):
        changed = data.assign(y=data.y.mask(data.index >= 76, last))
        await asyncio.to_thread(admin.cross_validation, changed, 4, finetune_steps=2, categorical_exog_list=["kind"])
    first, second = (request.series for request in jobs.requests)
    assert first.history.values.tolist() == second.history.values.tolist()
    assert len(first.categories[1]) == 76


@pytest.mark.slow
async def test_finetune_outlasts_the_sdks_timeout_and_runs_once(client, admin, node):
    impatient = NixtlaClient("admin", str(client.base_url), timeout=1, max_retries=1000, retry_interval=0)
    num_before, began = len(node.tuning.statuses()), time.time()
    model = await asyncio.to_thread(impatient.finetune, PLAIN, finetune_steps=20, finetune_depth=2)
    [job] = node.tuning.statuses()[num_before:]

    [listed] = await asyncio.to_thread(admin.finetuned_models)
    assert listed == await asyncio.to_thread(admin.finetuned_model, model)
    assert (listed.id, listed.model, listed.steps, listed.depth, listed.freq) == (model, MODEL, 20, 2, "D")
    assert listed.created_at.timestamp() > began
    assert listed.loss_after == job.result.loss_after < listed.loss_before

    made = await asyncio.to_thread(admin.forecast, PLAIN, 4, finetuned_model_id=model)
    [wanted] = await node.forecast(ForecastRequest([Series(own(PLAIN).y)], 4, model))
    close(own(made).TimeGPT, wanted.forecast)
    assert np.abs(wanted.forecast - direct(MODEL).generate(own(PLAIN).y, 4).forecast).max() > 0.01
    assert await asyncio.to_thread(admin.delete_finetuned_model, model)
    assert await asyncio.to_thread(admin.finetuned_models) == []


@pytest.mark.slow
async def test_finetune_steps_forecasts_with_a_model_that_is_not_kept(admin, node):
    past, future = split(WHOLE.assign(kind=np.where(WHOLE.y > 50, "high", "low")))
    known = future[["unique_id", "ds", "price", "kind"]]
    arguments = {"X_df": known, "hist_exog_list": ["rain"], "categorical_exog_list": ["kind"], "level": [99]}
    plain = await asyncio.to_thread(admin.forecast, past, 4, **arguments)
    tuned = await asyncio.to_thread(admin.forecast, past, 4, finetune_steps=20, **arguments)
    assert node.tuning.statuses()[-1].result.best_step == 20
    assert np.abs(tuned.TimeGPT - plain.TimeGPT).max() > 0.01
