"""The SDK's `detect_anomalies` and `detect_anomalies_online`: points outside the interval forecast for them."""

from functools import partial
from statistics import NormalDist

import numpy as np
from fastapi import APIRouter, Response

from ainode.analysis.anomalies import DEFAULT_HORIZON, compare_with_interval
from ainode.analysis.cutoffs import MIN_HISTORY, Cutoffs
from ainode.blocks import Block, offsets_of
from ainode.errors import InvalidInput
from ainode.http.context import Admitted
from ainode.http.nixtla.handling import Answer, Handling
from ainode.http.nixtla.inquiry import Inquiry
from ainode.http.nixtla.payloads import AnomaliesPayload, OnlineAnomaliesPayload
from ainode.http.nixtla.reading import Received, receive
from ainode.http.nixtla.windows import PastForecasts, whole_history, with_short_context
from ainode.series import Floats

MAX_SCORE = 1e6
"""An interval of no width would give an infinite score, which JSON cannot hold."""

router = APIRouter()


@router.post("/v2/anomaly_detection")
async def detect_anomalies(context: Admitted) -> Response:
    received = await receive(context, AnomaliesPayload)
    inquiry = with_short_context(await Inquiry.of(context, received, DEFAULT_HORIZON))
    handling = Handling(context, received)
    forecasts = PastForecasts(handling, received, inquiry, whole_history(inquiry))
    return await handling.reply(inquiry.request.model, partial(forecasts.answer, finish=partial(_judged, received)))


@router.post("/v2/online_anomaly_detection")
async def detect_anomalies_online(context: Admitted) -> Response:
    received = await receive(context, OnlineAnomaliesPayload)
    payload, series, handling = received.payload, received.series, Handling(context, received)
    together = payload.threshold_method == "multivariate"
    if together and (series.lengths != series.lengths[0]).any():
        raise InvalidInput("threshold_method='multivariate' needs series of the same length.", "threshold_method")
    inquiry = with_short_context(await Inquiry.of(context, received, payload.h))
    cutoffs = _newest_windows(series, payload, max(inquiry.able.min_context, MIN_HISTORY))

    def finish(answer: Answer) -> Answer:
        judged = _judged(received, _once_each(answer, series) if cutoffs.step < payload.h else answer)
        return _judged_together(judged, len(series), payload.level) if together else judged

    forecasts = PastForecasts(handling, received, inquiry, cutoffs)
    return await handling.reply(inquiry.request.model, partial(forecasts.answer, payload.refit, finish=finish))


def _newest_windows(series: Block, payload: OnlineAnomaliesPayload, min_history: int) -> Cutoffs:
    lengths = series.lengths
    if (too_short := lengths <= min_history).any():
        problem = f"the first {min_history} points are only history, and there are {lengths[too_short][0]}"
        raise series[int(too_short.argmax())].error(problem, "values")
    firsts, step = np.maximum(lengths - payload.detection_size, min_history), payload.step_size or payload.h
    return Cutoffs(series, payload.h, firsts, (lengths - firsts - 1) // step + 1, step)


def _once_each(answer: Answer, series: Block) -> Answer:
    """Where windows overlap, a point gets the mean of their forecasts and of their bounds."""
    places, point, counts = np.unique(answer["idxs"], return_inverse=True, return_counts=True)

    def merged(line: Floats) -> Floats:
        # Averaging the differences from one of the forecasts avoids any rounding when they are all equal.
        one = np.empty(len(places))
        one[point] = line
        return one + np.bincount(point, line - one[point]) / counts

    return answer | {
        "mean": merged(answer["mean"]),
        "intervals": {column: merged(line) for column, line in answer["intervals"].items()},
        "idxs": places,
        "sizes": np.diff(np.searchsorted(places, offsets_of(series.lengths))),
    }


def _judged(received: Received[AnomaliesPayload], answer: Answer) -> Answer:
    """`anomaly_score` is a z-score: the interval is taken for that of a normal distribution at the same level."""
    series, level = received.series, received.payload.level
    # The targets come first among a block's values, laid out as in `y`.
    actual, (lower, upper) = series.history.values[answer["idxs"]], answer["intervals"].values()
    half_widths, anomaly = compare_with_interval(actual, lower, upper)
    score = np.minimum(half_widths * NormalDist().inv_cdf((100 + level) / 200), MAX_SCORE)
    return answer | {"anomaly": anomaly, "anomaly_score": np.copysign(score, actual - (lower / 2 + upper / 2))}


def _judged_together(answer: Answer, num_series: int, level: float) -> Answer:
    """The sum of the series' squared scores at each step is held against its chi-squared distribution."""
    from scipy.special import chdtri

    squares = answer["anomaly_score"].reshape(num_series, -1) ** 2
    total = np.nansum(squares, axis=0)
    flagged = total > chdtri(np.maximum(np.count_nonzero(~np.isnan(squares), axis=0), 1), 1 - level / 100)
    return answer | {"anomaly": np.tile(flagged, num_series), "accumulated_anomaly_score": np.tile(total, num_series)}
