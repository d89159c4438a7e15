import json

import numpy as np

from ainode.blocks import Block
from ainode.config import Settings
from ainode.http import categorical
from ainode.http.nixtla.payloads import ForecastPayload
from ainode.http.nixtla.reading import _parse
from ainode.series import Series


def test_the_categories_of_all_series_are_encoded_at_once_and_as_if_alone(monkeypatch):
    calls, encode_many = [], categorical.encode_many
    monkeypatch.setattr(categorical, "encode_many", lambda *arguments: calls.append(1) or encode_many(*arguments))
    random, sizes = np.random.default_rng(0), [3, 9000, 200, 3, 1]
    ys = [random.normal(50, 9, size).tolist() for size in sizes]
    pasts, futures = ([random.choice(["a", "b", "c", None], n).tolist() for n in each] for each in (sizes, [2] * 5))
    y, past, future = ([value for line in lines for value in line] for lines in (ys, pasts, futures))
    series = {"y": y, "sizes": sizes, "X": [past], "X_future": [future], "categorical_exog": [0]}
    body = json.dumps({"model": "timegpt-1", "h": 2, "series": series}).encode()

    made = _parse(ForecastPayload, Settings(), memoryview(body)).series
    wanted = Block.of([Series(y, None, {"x": x}, {"x": ahead}) for y, x, ahead in zip(ys, pasts, futures, strict=True)])
    assert made.history.packed().values.tolist() == wanted.history.values.tolist()
    assert made.future.packed().values.tolist() == wanted.future.values.tolist()
    assert len(calls) == 1
