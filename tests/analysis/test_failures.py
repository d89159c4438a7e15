import pytest

from ainode import Series, notes
from ainode.analysis.failures import Failures
from ainode.errors import InvalidInput
from ainode.series import UnusableSeries


def test_a_skipped_series_without_an_id_is_named_by_its_position():
    with pytest.raises(InvalidInput) as refusal:
        Series([])
    failures = Failures("skip")
    block = failures.screened([Series([1.0]), UnusableSeries(None, refusal.value), Series([2.0])])
    with pytest.warns(notes.AinodeWarning, match="1 of 3 series left out:\n  Series '1': The series is empty"):
        assert list(failures.report(block)) == [1]
