import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ainode.models.scaling import Scale


@settings(max_examples=300)
@given(
    shape=st.sampled_from([(1,), (2,), (96,), (3, 2880)]),
    level=st.sampled_from([0, 0.1, -7, 1e9, 1e300]),
    swing=st.sampled_from([0, 1e-200, 1e-6, 1, 1e200]),
    missing=st.sampled_from([0, 0, 0.3]),
    ddof=st.integers(0, 1),
)
def test_the_quick_way_agrees_with_the_general_one(shape, level, swing, missing, ddof):
    random = np.random.default_rng(0)
    values = np.where(random.random(shape) < missing, np.nan, level + swing * random.standard_normal(shape))
    quick, general = Scale.of(values, ddof), Scale.of_any(values, ddof, 0)
    np.testing.assert_array_equal(quick.constant, general.constant)
    np.testing.assert_allclose(quick.spread, general.spread, rtol=1e-9)
    np.testing.assert_allclose(quick.apply(values), general.apply(values), atol=1e-5)
