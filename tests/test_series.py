import subprocess
import sys
from datetime import date
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ainode.errors import InvalidInput
from ainode.series import Series, as_series, one_or_many

NAN = float("nan")
GAPPED = {
    "list": [1, None, 3],
    "tuple": (1.0, NAN, 3.0),
    "list with NA": [1, pd.NA, 3],
    "exact numbers": [Decimal(1), None, Fraction(6, 2)],
    "numpy scalars": [np.bool_(True), None, np.float16(3)],
    "float32": np.array([1, NAN, 3], np.float32),
    "big-endian": np.array([1, NAN, 3], ">f8"),
    "strided": np.array([3, 0, NAN, 0, 1])[::-2],
    "masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    "masked infinity": np.ma.masked_invalid([1, np.inf, 3]),
    "tensor with a gradient": torch.tensor([1, NAN, 3], requires_grad=True),
    "bfloat16": torch.tensor([1, NAN, 3], dtype=torch.bfloat16),
    "pandas": pd.Series([1, NAN, 3], index=[7, 5, 6]),
    "Int64": pd.Series([1, None, 3], dtype="Int64"),
    "Float32": pd.Series([1, None, 3], dtype="Float32"),
    "object": pd.Series([1, pd.NA, 3], dtype=object),
    "category": pd.Series([1, None, 3], dtype="category"),
    "sparse": pd.Series([1, NAN, 3], dtype="Sparse[float]"),
    "Arrow-backed": pd.Series([1, None, 3], dtype="int64[pyarrow]"),
    "extension array": pd.array([1, None, 3], dtype="Int8"),
    "index": pd.Index([1, None, 3], dtype="Int64"),
    "Arrow": pa.array([1, None, 3]),
    "chunked Arrow": pa.chunked_array([[1], [None, 3]]),
}
NOT_NUMBERS = {
    "text": ["1", "2"],
    "text beside None": ["1", None],
    "a string": "123",
    "bytes": b"123",
    "pandas text": pd.Series(["1", None], dtype="string"),
    "masked text": np.ma.array(["1", "2"]),
    "dates": [date(2024, 1, 1), None],
    "datetime64": pd.Series(pd.date_range("2024", periods=2)),
    "zoned times": pd.Series(pd.date_range("2024", periods=2, tz="UTC")),
    "durations": [np.timedelta64(1, "ns"), None],
    "complex": [1j, None],
    "complex tensor": torch.tensor([1j]),
    "sparse tensor": torch.ones(3).to_sparse(),
    "ragged": [[1, 2], [3]],
    "a row among numbers": [1, [2, 3]],
    "a set": {1, 2},
    "a mapping": {"a": 1},
    "too large": [10**400],
}


@pytest.mark.parametrize("form", GAPPED)
def test_every_form_gives_the_same_doubles(form):
    series = one_or_many(GAPPED[form])
    assert series.values.dtype == np.float64
    assert_array_equal(series.values, [1, NAN, 3])
    assert_array_equal(Series([GAPPED[form]] * 2).targets, [[1, NAN, 3]] * 2)
    assert_array_equal(Series([4, 5, 6], past_covariates={"x": GAPPED[form]}).past_covariates["x"], [1, NAN, 3])


def test_truth_values_and_ranges_are_numbers():
    assert_array_equal(Series(pd.Series([True, None, False], dtype="boolean")).values, [1, NAN, 0])
    assert_array_equal(one_or_many(range(3)).values, [0, 1, 2])


def test_a_high_level_keeps_its_small_swing():
    for values in ([10**15, 10**15 + 1], torch.tensor([10**15, 10**15 + 1])):
        assert np.diff(Series(values).values) == 1


def test_the_columns_of_a_table_are_targets_or_covariates():
    frame = pd.DataFrame({"a": pd.array([1, None, 3], dtype="Int64"), "b": [4.0, 5.0, 6.0]})
    for table in (frame, pa.Table.from_pandas(frame)):
        assert_array_equal(Series(table).targets, [[1, NAN, 3], [4, 5, 6]])
    series = Series([1, 2, 3], past_covariates=frame, future_covariates=frame[["b"]].head(2))
    assert (list(series.past_covariates), list(series.future_covariates), series.num_points) == (["a", "b"], ["b"], 11)


@pytest.mark.parametrize("form", NOT_NUMBERS)
def test_what_is_not_numbers_is_refused(form):
    with pytest.raises(InvalidInput, match=r"^Series '007': values must be numbers") as caught:
        Series(NOT_NUMBERS[form], "007")
    assert caught.value.field == "values"


@pytest.mark.parametrize(
    ("arguments", "message", "field"),
    [
        ({"values": []}, "empty", "values"),
        ({"values": [[], []]}, "empty", "values"),
        ({"values": None}, "must have the shape", "values"),
        ({"values": 5}, "must have the shape", "values"),
        ({"values": np.ones((2, 2, 2))}, r"not \[2, 2, 2\]", "values"),
        ({"values": [None, NAN]}, "All values are missing", "values"),
        ({"values": [[1, 2], [None, None]]}, "All values are missing", "values"),
        ({"values": [1, 2, -np.inf]}, "point 2 is infinite", "values"),
        ({"values": [1, 2], "past_covariates": [1, 2]}, "must map names", "past_covariates"),
        (
            {"values": [1, 2], "past_covariates": {"x": [1]}},
            "'x' has 1 points, but the target has 2",
            "past_covariates",
        ),
        ({"values": [1, 2], "past_covariates": {"x": [[1, 2]]}}, r"shape \[length\], not", "past_covariates"),
        ({"values": [1], "past_covariates": {1: [1], "1": [2]}}, "Two covariates are called '1'", "past_covariates"),
        ({"values": [1, 2], "future_covariates": {"x": [1]}}, "'x' needs its history", "future_covariates"),
        ({"values": [1], "value": [1]}, "no field 'value'", "series"),
        ({"id": "a"}, "needs 'values'", "values"),
    ],
)
def test_a_malformed_series_is_refused_with_the_field_at_fault(arguments, message, field):
    with pytest.raises(InvalidInput, match=message) as caught:
        as_series(arguments)
    assert caught.value.field == field


def test_a_mapping_holds_the_arguments_of_a_series():
    series = one_or_many({"values": [1, 2], "id": 7, "past_covariates": {"x": [3, 4]}, "cache_salt": None})
    assert (series.id, series.cache_salt, list(series.past_covariates)) == ("7", "", ["x"])
    assert as_series(series) is series


@pytest.mark.parametrize(
    ("data", "shapes"),
    [
        ([[1, 2, 3]], [(3,)]),
        ([[1, 2, 3], [4]], [(3,), (1,)]),
        (np.ones((2, 3)), [(3,), (3,)]),
        (torch.ones(2, 3), [(3,), (3,)]),
        (np.ones((2, 4, 3)), [(4, 3), (4, 3)]),
        (pd.Series([[1, 2], [3]]), [(2,), (1,)]),
        ((np.ones(length) for length in (1, 2)), [(1,), (2,)]),
        ({"a": [1, 2]}.values(), [(2,)]),
        ([Series(np.ones((2, 3))), {"values": [1]}, pd.Series([1, 2])], [(2, 3), (1,), (2,)]),
    ],
)
def test_anything_made_of_series_is_many(data, shapes):
    assert [series.values.shape for series in one_or_many(data)] == shapes


def test_a_bad_one_among_many_is_named_by_its_position():
    with pytest.raises(InvalidInput, match=r"^At position 2: The series is empty"):
        one_or_many([[1], [2], []])


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.dates()
KEYS = st.sampled_from([*Series.__slots__, "x"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)))
def test_any_input_gives_valid_series_or_a_clear_error(data):
    try:
        found = one_or_many(data)
    except InvalidInput:
        return
    for series in found if isinstance(found, list) else [found]:
        assert np.isfinite(series.targets).any(axis=1).all()
        assert not np.isinf(series.values).any()


def test_importing_the_package_imports_nothing_heavy():
    script = """
import sys, ainode
ainode.Series([1, None])
assert not {"torch", "pandas", "javaproperties", "ainode.api"} & set(sys.modules)
from ainode import AsyncForecaster, Forecaster
assert not {"torch", "pandas", "duckdb"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
