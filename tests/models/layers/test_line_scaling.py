"""Whole blocks against the plain functions for one series."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ainode.blocks import Lines
from ainode.kernels.cpu.scaling import CompiledStandardise
from ainode.models.layers.line_scaling import complete_histories, plain_standardise, standardise
from ainode.models.scaling import Scale, complete_history
from tests.support.native import INSTRUCTION_SETS


@st.composite
def any_line(draw):
    random, length = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(1, 40))
    level, swing = draw(st.sampled_from([0, 0.1, 1e9, 1e300])), draw(st.sampled_from([0, 1e-200, 1, 1, 1e200]))
    missing = random.random(length) < draw(st.sampled_from([0, 0.3, 0.9]))
    missing[random.integers(length)] = False
    return np.where(missing, np.nan, level + swing * random.standard_normal(length))


@settings(max_examples=150)
@given(st.lists(any_line() | st.just(np.full(3, np.nan)), min_size=1, max_size=5), st.integers(0, 1), st.booleans())
def test_each_line_is_scaled_as_it_would_be_alone(arrays, ddof, with_epsilon):
    lines, epsilon = Lines.of(arrays), 1e-5 * with_epsilon
    with np.errstate(all="ignore"):
        scaled, scale = standardise(lines, ddof, epsilon)
        for index, values in enumerate(arrays):
            own, expected = Lines(scaled, lines.starts, lines.lengths)[index], Scale.of_any(values, ddof, epsilon)
            assert scale.constant[index] == expected.constant
            np.testing.assert_allclose(scale.spread[index], expected.spread, rtol=1e-9)
            np.testing.assert_allclose(own, expected.apply(values), atol=1e-5)
            np.testing.assert_array_equal(own, standardise(Lines.of([values]), ddof, epsilon)[0])


@settings(max_examples=150)
@given(st.lists(any_line(), min_size=1, max_size=5), st.sampled_from([1, 8]))
def test_each_line_is_completed_as_it_would_be_alone(arrays, min_length):
    lines = Lines.of(arrays)
    completed, expected = complete_histories(lines, min_length), [complete_history(x, min_length) for x in arrays]
    np.testing.assert_array_equal(completed.values, np.concatenate(expected))
    assert completed.lengths.tolist() == [len(each) for each in expected]
    np.testing.assert_array_equal(lines.values, np.concatenate(arrays))


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@settings(max_examples=100)
@given(st.lists(any_line() | st.just(np.full(3, np.nan)), min_size=1, max_size=5), st.integers(0, 1), st.booleans())
def test_the_compiled_scaling_agrees_with_the_plain_one(instructions, arrays, ddof, with_epsilon):
    arguments = Lines.of(arrays), ddof, 1e-5 * with_epsilon
    with np.errstate(all="ignore"):
        scaled, moments, ordinary = plain_standardise(*arguments)
    got_scaled, got_moments, got_ordinary = CompiledStandardise(instructions)(*arguments)
    assert got_ordinary == ordinary
    np.testing.assert_allclose(got_moments[1], moments[1], rtol=1e-9)
    np.testing.assert_allclose(got_scaled, scaled, atol=1e-5)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("lengths", [[3, 3], [2, 2], [-1, 6]])
def test_lengths_that_do_not_fit_the_values_are_refused(instructions, lengths):
    with pytest.raises(ValueError, match="not packed"):
        CompiledStandardise(instructions)(Lines.from_lengths(np.arange(5.0), np.array(lengths)), 0, 0)
