import random

import numpy as np
import pandas as pd
import pytest

from ainode.errors import InvalidInput
from ainode.tables.layout import Layout
from ainode.tables.panel import Panel
from tests.support.table_fuzzing import FLAGS, check_table, damaged
from tests.support.tables import reading
from tests.tables.test_shapes import SHAPES

FOUND = [
    ("2023\t364\t1\n1e999\t365\t2\n2024\t001\t3\n", ""),
    ("2023,12,30,1e999,1\n2023,12,31,1e999,2\n2024,1,1,1e999,3\n2024,1,2,1e999,4\n", ""),
    ("2021;02;0001-01-01;24:00\n", "--freq D --aggregate sum"),
]
"""Files and flags that broke a rule when `benchmarks/fuzz_tables.py` tried them."""


@pytest.mark.parametrize(("text", "flags"), FOUND)
def test_what_the_fuzzer_found_is_read_or_refused(tmp_path, text, flags):
    (tmp_path / "table").write_text(text, encoding="utf-8")
    check_table(tmp_path / "table", flags)


@pytest.mark.parametrize("times", [np.array([1, 2, 1e30]), np.array([1, 2, 2**63], np.uint64)])
def test_a_time_too_large_to_count_is_refused(times):
    with pytest.raises(InvalidInput, match="is too large"):
        Panel(pd.DataFrame({"time": times, "y": [1, 2, 3]}), Layout(time="time"))


def test_times_of_day_across_the_header_without_a_date_are_steps(tmp_path):
    (tmp_path / "table").write_text("shop,06:00,12:00,18:00\na,2,3,4\nb,6,7,8\n")
    found = reading(tmp_path / "table", "--across")
    assert list(found.values.values()) == [[2, 3, 4], [6, 7, 8]]
    assert list(found.panel.times(np.arange(1), found.panel.line_lengths[:1], 2)) == [4, 5]


@pytest.mark.parametrize("name", ["B 2024", "2024 n", "n 1 2", "1-b-24"])
def test_a_column_named_by_a_letter_and_numbers_is_not_a_date(tmp_path, name):
    (tmp_path / "table").write_text(f"date,{name}\n2024-01-01,5\n2024-01-02,6\n2024-01-03,8\n")
    assert list(reading(tmp_path / "table", "").values.values()) == [[5, 6, 8]]


def test_damaged_tables_are_read_or_refused(tmp_path):
    chance, outcomes = random.Random(0), set()
    for text, *_ in list(SHAPES.values())[::2]:
        (tmp_path / "table").write_text(damaged(text, chance), encoding="utf-8")
        outcomes.add(check_table(tmp_path / "table", chance.choice(FLAGS)))
    assert outcomes == {True, False}
