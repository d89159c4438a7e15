import pytest

from ainode import Series
from ainode.config import Settings
from ainode.errors import Overloaded
from ainode.http.room import Room, window_points


def test_work_is_refused_while_other_work_fills_the_room_but_never_when_alone():
    room = Room(Settings(max_queued_mib=1))
    with room.reserve([], 100_000), room.reserve([], 100), pytest.raises(Overloaded), room.reserve([], 100_000):
        pass
    with room.reserve([], 1_000_000):
        pass


def test_only_windows_that_fit_are_counted():
    series = [Series([[1] * 10] * 2), Series([1] * 100), Series([1])]
    assert window_points(series, horizon=4, windows=5, step=3) == 4 * (2 * 3 + 5)
