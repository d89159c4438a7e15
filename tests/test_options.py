import numpy as np
import pytest
from numpy.testing import assert_allclose

from ainode import ForecastRequest, Series, options
from ainode.errors import InvalidInput
from tests.support.nodes import direct, running_node

VALUES = np.sin(np.arange(300) / 7) + np.arange(300) / 50
COUNT, SHARE, MODE = options.integer(1, 10), options.number(above=0, below=1), options.choice("Fast", "slow")


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (COUNT, [3, 3.0, " +3 ", np.int8(3), np.float64(3)], 3),
        (SHARE, [0.25, "0.25", "2.5e-1", np.float32(0.25)], 0.25),
        (options.boolean, [True, 1, "TRUE", " 1", np.True_], True),
        (options.boolean, [False, 0, "false", "0"], False),
        (MODE, ["Fast", " fast "], "Fast"),
        (options.text, [7, "7"], "7"),
    ],
)
def test_a_value_and_its_text_parse_alike(parse, spellings, value):
    assert [(type(parse(each)), parse(each)) for each in spellings] == [(type(value), value)] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values", "wanted"),
    [
        (COUNT, [0, 11, 2.5, "2.5", "", "9" * 5000, True, None, [1], np.nan, np.inf], "a whole number from 1 to 10"),
        (SHARE, [0, 1, "nan", "half", True, None, 10**400], "a number above 0 and below 1"),
        (options.number(), ["inf", np.nan], "a finite number"),
        (options.boolean, ["maybe", 2, None], "true or false"),
        (MODE, ["quick", 1], "one of Fast, slow"),
        (options.text, ["x" * 257, None, ["a"]], "text of at most 256 characters"),
    ],
)
def test_a_malformed_value_gets_a_short_error_that_names_the_option(parse, values, wanted):
    for value in values:
        with pytest.raises(InvalidInput, match=f"^knob must be {wanted}, not ") as caught:
            options.parsed("knob", parse, value)
        assert caught.value.field == "knob"
        assert len(caught.value.message) < 200


def test_options_are_split_as_iotdb_spells_them():
    assert options.split_options(" seed = 1,, cache_salt=a=b,") == {"seed": "1", "cache_salt": "a=b"}
    for spelled in ("seed", "seed=", "=1"):
        with pytest.raises(InvalidInput, match="name=value"):
            options.split_options(spelled)


async def test_the_request_beats_the_configuration_which_beats_the_models_defaults(tmp_path):
    configured = {"sundial_tiny": {"num_samples": "3", "seed": "5"}}
    async with running_node(tmp_path, model_options=configured) as node:
        made = []
        for asked, merged in (({}, {"num_samples": 3, "seed": 5}), ({"seed": 6}, {"num_samples": 3, "seed": 6})):
            (forecast,) = await node.forecast(ForecastRequest([Series(VALUES)], 8, "sundial_tiny", options=asked))
            expected = direct("sundial_tiny").generate(VALUES, 8, (), revin=True, **merged)
            assert_allclose(forecast.forecast, expected.forecast, atol=1e-4)
            made.append(forecast.forecast)
    made.append(direct("sundial_tiny").generate(VALUES, 8, (), seed=5).forecast)
    assert not np.allclose(made[0], made[1], atol=1e-3)
    assert not np.allclose(made[0], made[2], atol=1e-3)


@pytest.mark.parametrize(
    ("model", "asked", "message"),
    [
        ("sundial_tiny", {"series": [Series(VALUES, None, {"x": VALUES})]}, "cannot use covariates.*chronos2"),
        ("timer_tiny", {"quantiles": [0.9]}, "has no quantiles.*(chronos2|sundial)"),
        ("chronos2_tiny", {"options": {"num_samples": 5}}, "no option 'num_samples'.*sundial"),
    ],
)
async def test_what_a_model_cannot_use_is_an_error_that_names_one_that_can(node, model, asked, message):
    with pytest.raises(InvalidInput, match=message):
        await node.forecast(ForecastRequest(**{"series": [Series(VALUES)], "horizon": 8, "model": model, **asked}))
