from functools import partial

import numpy as np
import pytest

from ainode.errors import InvalidInput
from ainode.models import open_checkpoint
from ainode.models.timer_xl import reference
from tests.support.native import assert_matches_case, reference_cases, tiny, wave
from tests.support.paths import TIMER_TINY

CASES = reference_cases(TIMER_TINY)


@pytest.mark.parametrize("path", ["reference", "plain", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_gives_the_authors_numbers(name, path):
    case = CASES[name]
    for row, values in enumerate(case["input"].astype(float)):
        generate = (
            partial(reference.generate, open_checkpoint(TIMER_TINY))
            if path == "reference"
            else tiny("timer_xl", path).generate
        )
        result = generate(values, case["expected"].shape[-1], revin=bool(case["revin"][0]))
        assert_matches_case(getattr(result, "forecast", result), case, row)


def test_less_than_a_patch_names_the_minimum():
    with pytest.raises(InvalidInput, match="at least 96 points, but got 95"):
        tiny("timer_xl").generate(wave(95), 5)


@pytest.mark.parametrize("asked", [{"quantiles": [0.1]}, {"quantile": 0.9}])
def test_says_that_it_has_no_quantiles(asked):
    with pytest.raises(InvalidInput, match="has no quantiles"):
        tiny("timer_xl").generate(wave(96), 5, **asked)


def test_a_patch_with_few_known_values_is_forecast():
    values = np.r_[np.full(190, np.nan), 1.0, 2.0]
    assert np.isfinite(tiny("timer_xl").generate(values, 100).forecast).all()


def test_later_rounds_read_only_their_new_token():
    model, seen = tiny("timer_xl"), []
    embed = model.embed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "embed", lambda tokens: seen.append(len(tokens)) or embed(tokens))
        model.generate(wave(960), 3 * 96)
    assert seen == [10, 1, 1]
