"""Each test of `forecaster` runs against an embedded node and against a client of a running one."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from ainode import AsyncForecaster, Forecast, Forecaster, Series
from ainode.errors import DeadlineExceeded, InvalidInput, InvalidSetting, Unavailable, UnknownModel
from ainode.forecasts import join_chunks
from ainode.tables import Layout
from tests.support.nodes import NO_CACHES, direct, make_home
from tests.support.paths import TIMER_TINY
from tests.support.waiting import eventually

CHRONOS, TIMER = "chronos2_tiny", "timer_tiny"
RANDOM = np.random.default_rng(0)
WAVES = np.sin(np.arange(200) / np.array([[5], [9]])) + RANDOM.normal(0, 0.1, (2, 200))
FRAME = pd.concat(
    pd.DataFrame({"shop": shop, "day": pd.date_range("2024-01-01", periods=200), "sold": wave, "price": wave[::-1]})
    for shop, wave in zip(["007", "NA"], WAVES, strict=True)
).sample(frac=1, random_state=0)
COLUMNS = {"id": "shop", "time": "day", "targets": "sold", "model": CHRONOS}


def long_job():
    """Far more work than any test waits for."""
    return {"data": RANDOM.normal(size=(1000, 200)), "horizon": 10_000, "model": TIMER}


@pytest.fixture(scope="module")
def embedded(server):
    """It shares its home with the running server."""
    with Forecaster(home=server.home, precision="float32", threads=1, **NO_CACHES) as forecaster:
        yield forecaster


@pytest.fixture(scope="module", params=["embedded", "client"])
def forecaster(request, embedded, server):
    """With `metric`, which reads the counters of the node behind it."""
    if request.param == "embedded":
        embedded.metric = embedded._async._backend.metrics.value
        yield embedded
        return
    with Forecaster(server.url) as client:
        client.metric = server.metric
        yield client


def wait_for_cancellation(metric, before):
    eventually(lambda: metric("ainode_errors_total", code="cancelled") == before + 1)
    assert metric("ainode_queue_depth") == 0


def test_one_series_gives_one_forecast_in_any_form(forecaster):
    expected = direct(CHRONOS).generate(WAVES[0], 5, [0.9])
    for data in (WAVES[0].tolist(), WAVES[0], torch.tensor(WAVES[0]), pd.Series(WAVES[0]), {"values": WAVES[0]}):
        made = forecaster.forecast(data, 5, model=CHRONOS, quantiles=0.9)
        assert isinstance(made, Forecast)
        assert_allclose([made.forecast, made.quantiles[0.9]], [expected.forecast, expected.quantiles[0.9]], atol=1e-4)


def test_the_rows_of_a_matrix_are_separate_unless_it_is_one_series(forecaster):
    separate = forecaster.forecast(WAVES, 5, model=CHRONOS, quantiles=np.array([0.1, 0.9]))
    joint = forecaster.forecast(Series(WAVES, "pair"), 5, model=CHRONOS)
    for wave, made in zip(WAVES, separate, strict=True):
        assert_allclose(made.forecast, direct(CHRONOS).generate(wave, 5).forecast, atol=1e-4)
    assert joint.id == "pair"
    assert_allclose(joint.forecast, direct(CHRONOS).generate(WAVES, 5).forecast, atol=1e-4)


def test_options_are_keywords_or_a_mapping(forecaster):
    expected = direct(CHRONOS).generate(WAVES[0, -32:], 5).forecast
    for asked in ({"context_length": 32, "seed": None}, {"options": {"context_length": "32"}}):
        assert_allclose(forecaster.forecast(WAVES[0], 5, model=CHRONOS, **asked).forecast, expected, atol=1e-4)


def test_a_frame_gives_a_frame_on_its_calendar(forecaster):
    made = forecaster.forecast(FRAME, 2, quantiles=[0.1], **COLUMNS)
    assert list(made) == ["shop", "day", "forecast", "q0.1"]
    assert list(made.shop) == ["007", "007", "NA", "NA"]
    assert list(made.day.astype(str)) == ["2024-07-19", "2024-07-20"] * 2
    assert_allclose(made.forecast, np.ravel([direct(CHRONOS).generate(wave, 2).forecast for wave in WAVES]), atol=1e-4)
    arrow = pa.Table.from_pandas(FRAME)
    same = forecaster.forecast(arrow, 2, model=CHRONOS, quantiles=[0.1], layout=Layout(targets="sold"))
    assert_frame_equal(same, made, atol=1e-4, check_dtype=False)


def test_a_frames_future_covariates_reach_the_model(forecaster):
    future = pd.DataFrame({"shop": "007", "day": pd.date_range("2024-07-19", periods=3), "price": [1.0, 5.0, 2.0]})
    made = forecaster.forecast(FRAME[FRAME.shop == "007"], 3, future=future, **COLUMNS)
    typed = Series(WAVES[0], None, {"price": WAVES[0, ::-1]}, {"price": future.price})
    assert_allclose(made.forecast, forecaster.forecast(typed, 3, model=CHRONOS).forecast, atol=1e-4)
    assert not np.allclose(made.forecast, direct(CHRONOS).generate(WAVES[0], 3).forecast, atol=1e-3)


@pytest.mark.parametrize(
    ("data", "asked", "error", "message"),
    [
        (WAVES, {"model": "nothing"}, UnknownModel, "nothing"),
        (WAVES, {"model": ["a"]}, InvalidInput, "model must be"),
        (WAVES, {"horizon": 0}, InvalidInput, "horizon must be"),
        (WAVES, {"quantiles": "0.1,0.9"}, InvalidInput, "quantiles must be"),
        (WAVES, {"sead": 1}, InvalidInput, "no option 'sead'"),
        (WAVES, {"options": "seed=1"}, InvalidInput, "options must map"),
        (WAVES, {"aggregate": "sum"}, InvalidInput, "aggregate is for data frames"),
        (WAVES, {"future": FRAME}, InvalidInput, "future is for data frames"),
        ("sales.csv", {}, InvalidInput, "must be numbers"),
        (FRAME, {"time": "when"}, InvalidInput, "no column 'when'"),
        (FRAME, {"layout": "wide"}, InvalidInput, "layout must be"),
        (FRAME, {"id": ()}, InvalidInput, "several series are mixed.*id='shop'"),
        (WAVES, {"horizon": 10_000, "timeout_s": 0.001}, DeadlineExceeded, "within 0.001 s"),
        (FRAME, {"horizon": 10_000, "timeout_s": 0.001}, DeadlineExceeded, "within 0.001 s"),
    ],
)
def test_errors_reach_the_caller_and_the_reader(forecaster, data, asked, error, message):
    asked = {"horizon": 3, "model": CHRONOS, **asked}
    with pytest.raises(error, match=message):
        forecaster.forecast(data, **asked)
    with pytest.raises(error, match=message):
        list(forecaster.stream(data, **asked))


def test_plain_series_take_freq_only_with_end_and_never_in_a_stream(forecaster):
    with pytest.raises(InvalidInput, match="freq and end are needed together"):
        forecaster.forecast(WAVES, 3, model=CHRONOS, freq="D")
    with pytest.raises(InvalidInput, match="freq is for data frames"):
        list(forecaster.stream(WAVES, 3, model=CHRONOS, freq="D"))


def test_chunks_join_to_the_forecast(forecaster):
    chunks = list(forecaster.stream(WAVES, 200, model=TIMER))
    for index, whole in enumerate(forecaster.forecast(WAVES, 200, model=TIMER)):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert [(chunk.start, chunk.last) for chunk in own] == [(0, False), (96, False), (192, True)]
        assert_allclose(join_chunks(own).forecast, whole.forecast, atol=1e-4)


@pytest.mark.parametrize("joint", [False, True])
def test_a_frames_pieces_join_to_its_forecast(forecaster, joint):
    asked = {**COLUMNS, "targets": ["sold", "price"], "joint": joint, "quantiles": [0.9, 0.1], "horizon": 1030}
    pieces = list(forecaster.stream(FRAME, **asked))
    assert len(pieces) == (4 if joint else 8)
    assert_frame_equal(pd.concat(pieces).sort_index(), forecaster.forecast(FRAME, **asked), atol=1e-3)


def test_a_stalled_reader_holds_up_nobody_and_leaving_cancels_the_rest(forecaster):
    before = forecaster.metric("ainode_errors_total", code="cancelled")
    for _ in forecaster.stream(**long_job()):
        assert forecaster.forecast(WAVES[0], 3, model=TIMER).forecast.shape == (3,)
        assert forecaster.metric("ainode_queue_depth") == 1
        break
    wait_for_cancellation(forecaster.metric, before)


@pytest.mark.parametrize(
    "call", [Forecaster.forecast, lambda *given, **asked: list(Forecaster.stream(*given, **asked))]
)
def test_ctrl_c_cancels_the_work_and_leaves_the_forecaster_usable(forecaster, call):
    before, main = forecaster.metric("ainode_errors_total", code="cancelled"), threading.get_ident()

    def press():
        eventually(lambda: forecaster.metric("ainode_queue_depth"))
        signal.pthread_kill(main, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call(forecaster, **long_job())
    finally:
        signal.signal(signal.SIGINT, handler)
    wait_for_cancellation(forecaster.metric, before)
    assert forecaster.forecast(WAVES[0], 3, model=TIMER).forecast.shape == (3,)


def test_threads_share_batches(forecaster):
    before, rows = forecaster.metric("ainode_shared_steps_total", model=TIMER), RANDOM.normal(size=(4, 200))
    with ThreadPoolExecutor(4) as threads:
        made = list(threads.map(lambda row: forecaster.forecast(row, 5000, model=TIMER), rows))
    assert forecaster.metric("ainode_shared_steps_total", model=TIMER) > before
    for row, one in zip(rows, made, strict=True):
        assert_allclose(one.forecast[:96], direct(TIMER).generate(row, 96).forecast, atol=1e-4)


def test_a_backtest_scores_frames_and_series_alike(forecaster):
    asked, seen = {"models": [CHRONOS, TIMER], "windows": 3, "step": 2, "quantiles": [0.2, 0.8]}, []
    framed = forecaster.backtest(FRAME, 7, targets="sold", progress=lambda *done: seen.append(done), **asked)
    plain = forecaster.backtest(WAVES, 7, season=7, **asked)
    assert list(framed.scores.model) == list(plain.scores) == [CHRONOS, TIMER, "seasonal_naive"]
    assert_allclose(framed.scores.mase, [score.mase for score in plain.scores.values()], atol=1e-3)
    assert list(plain.windows[CHRONOS][0].cutoffs) == [189, 191, 193]
    assert seen[-1] == (12, 12)
    assert list(forecaster.backtest(WAVES[0], 7, model=TIMER).scores) == [TIMER, "seasonal_naive"]


def test_anomalies_are_found_in_frames_and_series_alike(forecaster):
    spiked = FRAME.assign(sold=FRAME.sold.mask((FRAME.day == "2024-07-18") & (FRAME.shop == "007"), 1e6))
    framed = forecaster.detect_anomalies(spiked, warmup=150, coverage=0.8, **COLUMNS)
    plain = forecaster.detect_anomalies([*WAVES[0, :-1], 1e6], warmup=150, coverage=0.8, model=CHRONOS)
    assert framed.score.idxmax() == np.nanargmax(plain.score) == 199
    assert plain.anomaly[199]
    assert_allclose(framed.upper[:200], plain.upper, atol=1e-4)


def test_models_are_registered_loaded_unloaded_and_dropped(embedded):
    def devices():
        return {model.id: model.devices for model in embedded.models()}.get("from_python")

    embedded.register_model("from_python", TIMER_TINY)
    assert devices() == ()
    assert embedded.capabilities("from_python").quantile_range is None
    embedded.load_model("from_python", "cpu")
    assert devices() == ("cpu",)
    embedded.unload_model("from_python")
    assert devices() == ()
    embedded.drop_model("from_python")
    assert devices() is None


def test_an_embedded_node_opens_no_port(embedded):
    embedded.load_model(TIMER)
    pools = [child for child in psutil.Process().children() if "ainode.engine" in child.cmdline()]
    assert pools
    assert not any(pool.net_connections("inet") for pool in pools)


async def test_the_blocking_form_works_where_a_loop_is_running(forecaster):
    assert forecaster.forecast(WAVES[0], 3, model=TIMER).forecast.shape == (3,)
    assert len(list(forecaster.stream(WAVES, 3, model=TIMER))) == 2


async def test_the_async_form_gathers_streams_and_cancels(forecaster):
    asking = forecaster._async
    made = await asyncio.gather(*(asking.forecast(wave, 3, model=TIMER) for wave in WAVES))
    assert_allclose(made[1].forecast, direct(TIMER).generate(WAVES[1], 3).forecast, atol=1e-4)
    assert [chunk.start async for chunk in asking.stream(WAVES[0], 100, model=TIMER)] == [0, 96]

    before = forecaster.metric("ainode_errors_total", code="cancelled")
    async for _ in asking.stream(**long_job()):
        break
    await asyncio.to_thread(wait_for_cancellation, forecaster.metric, before)
    task = asyncio.create_task(asking.forecast(**long_job()))
    await asyncio.to_thread(eventually, lambda: forecaster.metric("ainode_queue_depth"))
    task.cancel()
    await asyncio.to_thread(wait_for_cancellation, forecaster.metric, before + 1)


async def test_closing_fails_the_calls_under_way_and_later_ones(server):
    async with AsyncForecaster(server.url) as client:
        task = asyncio.create_task(client.forecast(**long_job()))
        await asyncio.to_thread(eventually, lambda: server.metric("ainode_queue_depth"))
    for call in (task, client.models(), anext(client.stream(WAVES, 3))):
        with pytest.raises(Unavailable):
            await call
    await client.close()
    await asyncio.to_thread(eventually, lambda: not server.metric("ainode_queue_depth"))


def test_a_callback_that_would_deadlock_is_refused(forecaster):
    with pytest.raises(RuntimeError, match="own progress callback"):
        forecaster.forecast(FRAME, 2, progress=lambda *_: forecaster.models(), **COLUMNS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "float7"}, "precision must be"),
        ({"precission": "float32"}, "no setting called 'precission'"),
        ({"api_key": "key"}, "api_key is for a running node"),
        ({"url": "http://127.0.0.1:1", "precision": "int8"}, "precision cannot be given"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(settings, message):
    with pytest.raises(InvalidSetting, match=message):
        Forecaster(**settings)


def test_settings_reach_the_embedded_node(tmp_path):
    with (
        Forecaster(home=make_home(tmp_path), max_horizon=5) as forecaster,
        pytest.raises(ValueError, match="limit is 5"),
    ):
        forecaster.forecast(WAVES, 6, model=TIMER)
