import numpy as np
import pytest

from ainode import ForecastRequest, Series, notes
from ainode.analysis import events as module
from ainode.analysis.anomalies import detect_anomalies_series
from ainode.analysis.events import EventSearch, detect_events_series
from ainode.analysis.failures import Failures
from ainode.analysis.watching import NewPoints, Watcher
from ainode.blocks import Block, Lines
from ainode.errors import InvalidInput
from ainode.models.alarms.detector import memory
from ainode.models.alarms.events import KINDS
from tests.support.sensors import FAULTS, daily, faulty, noise

LONG = np.concatenate([daily(15_000), faulty()])


async def find(node, *series, model="alarms", horizon=12, known_ahead=(), **search):
    request = ForecastRequest([each if isinstance(each, Series) else Series(each) for each in series], horizon, model)
    return await detect_events_series(node, request, search=EventSearch(**search), known_ahead=known_ahead)


async def test_each_series_and_target_gets_its_own_events_whatever_its_length(node):
    both = Series([daily(2100), faulty()], "both")
    alone, clean, targets, long = await find(node, faulty(), daily(300), both, LONG)
    assert [event.kind for event in alone] == list(FAULTS)
    assert clean == []
    assert [(event.id, event.target, event.start, event.score) for event in targets] == [
        ("both", 1, event.start, event.score) for event in alone
    ]
    assert [event.kind for event in long] == list(FAULTS)


async def test_the_detectors_labels_are_the_same_alarms(node):
    [labelled] = await node.forecast(ForecastRequest([Series(faulty())], 2100, "alarms"))
    wanted = np.zeros(2100)
    for event in (await find(node, faulty()))[0]:
        wanted[event.start : event.end + 1] = KINDS.index(event.kind)
    assert set(wanted) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(labelled.forecast, wanted)


async def test_the_size_of_the_pieces_changes_nothing(node, monkeypatch):
    wanted = await find(node, LONG, sensitivity=8)
    monkeypatch.setattr(module, "PIECE_POINTS", 3001)
    assert await find(node, LONG, sensitivity=8) == wanted


@pytest.mark.parametrize("last", [1, 700, 2**63 - 1])
async def test_last_gives_the_whole_runs_events_that_reach_into_those_points(node, last):
    values = LONG[:-700]  # It ends while frozen.
    [whole], [newest] = [await find(node, values, last=each) for each in (None, last)]
    assert newest[-1].kind == "frozen"
    assert newest == [event for event in whole if event.end >= len(values) - last]


async def test_last_sends_the_pool_as_much_whatever_the_history(node, monkeypatch):
    sent, stream = [], node.stream_blocks
    monkeypatch.setattr(node, "stream_blocks", lambda asked: sent.append(asked.series.num_points) or stream(asked))
    for length in (20_000, 2_000_000):
        await find(node, noise(length), last=10)
    assert sent[0] == sent[1] < 15_000


async def test_last_also_limits_the_search_for_points(node):
    request = ForecastRequest([Series(daily(200))], 12, "chronos2_tiny")
    totals = []
    [whole] = await detect_anomalies_series(node, request)
    [newest] = await detect_anomalies_series(node, request, last=7, progress=lambda _, total: totals.append(total))
    assert totals[0] == 2
    assert np.isnan(newest.score[:-7]).all()
    assert not newest.anomaly[:-7].any()
    np.testing.assert_allclose(newest.forecast[-7:], whole.forecast[-7:], atol=1e-3)


async def test_a_model_supplies_the_expected_values_and_may_use_covariates(node):
    values = noise(400)
    values[300] = 40
    series = Series(values, past_covariates={"load": noise(400, 1)})
    for last in (None, 150):
        [found] = await find(node, series, model="chronos2_tiny", horizon=50, known_ahead=["load"], last=last)
        assert [event.start for event in found] == [300]
    with pytest.raises(InvalidInput, match="Covariates need a model"):
        await find(node, series)


async def test_what_was_expected_raises_no_alarm(node):
    values, expected = noise(400), np.zeros(400)
    values[300] = expected[300] = 40
    series = [Series(values), Series(values, past_covariates={"expected": expected})]
    plain, explained = await node.forecast(ForecastRequest(series, 400, "alarms"))
    assert plain.forecast[300] == 1
    assert not explained.forecast.any()


async def test_series_that_are_too_short_or_skipped_are_reported(node):
    with notes.collected() as heard:
        found = await find(node, Series(noise(50), "new"), faulty(), warmup=600)
    assert [[event.kind for event in own] for own in found] == [[], list(FAULTS)[1:]]
    assert "1 of 2 series, such as 'new', could not be judged" in heard[0].text
    request = ForecastRequest(Block.univariate(Lines.of([np.full(200, np.nan), faulty()])), 12, "alarms")
    failures = Failures("skip")
    found = await detect_events_series(node, request, search=EventSearch(), failures=failures)
    assert (list(map(len, found)), list(failures.skipped)) == ([0, 4], [0])


@pytest.mark.parametrize("wrong", [{"sensitivity": 0}, {"last": 0}, {"season": 10**6}, {"warmup": "x"}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(InvalidInput, match=next(iter(wrong))):
        EventSearch(**wrong)


@pytest.mark.parametrize(("model", "values"), [("alarms", LONG), ("naive_forecaster", faulty()[:1500])])
async def test_a_watcher_finds_the_same_events_in_bounded_memory(node, model, values):
    watcher, alarms = Watcher(node, ForecastRequest((), 48, model), EventSearch(3)), []
    for positions in np.split(np.arange(len(values)), [5, 40, 500, 501, 502, *range(905, len(values), 1777)]):
        alarms += await watcher.add({"a": NewPoints(positions, values[positions], positions.tolist())})
        assert len(watcher._series["a"].values) <= memory(None)
    alarms += watcher.forget("a")
    [whole] = await find(node, values, model=model, horizon=48, sensitivity=3)
    assert whole
    assert [alarm.start for alarm in alarms if alarm.end is None] == [event.start for event in whole]
    assert [(each.start, each.end, each.score, each.kind) for each in alarms if each.end is not None] == [
        (each.start, each.end, each.score, each.kind) for each in whole
    ]
