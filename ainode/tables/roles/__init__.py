"""Gives a table's columns the roles that its layout leaves open, in the same steps for a file and for a frame.

1. Text that spells numbers is read (`ainode.tables.numerals`).
2. Times across the header are turned into rows (`across`).
3. The time is found, in one column or in several (`time_columns`).
4. The ids are found (`ids`), and what is left holds the targets.

`review` then checks whether the result is plausible.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.tables.columns import (
    STEP,
    TARGET_NAMES,
    holds_dates,
    is_id_name,
    is_number,
    is_text,
    is_time_name,
    listed,
    numbers_the_rows,
    row_namer,
)
from ainode.tables.errors import InvalidColumn
from ainode.tables.layout import Layout, names
from ainode.tables.numerals import CellRemarks, Numerals, finish_all, holds_numbers
from ainode.tables.roles.across import one_row_per_time
from ainode.tables.roles.codes import without_codes
from ainode.tables.roles.ids import find_ids, names_things
from ainode.tables.roles.time_columns import named_time_columns, with_times

MAX_COLUMNS = 20_000


def complete(frame: pd.DataFrame, layout: Layout, remarks: CellRemarks | None = None) -> tuple[pd.DataFrame, Layout]:
    """The frame with a row for each time, and the layout with every role filled in.

    A file's reader has read the numbers already, and passes on its `remarks`.
    """
    if not isinstance(frame, pd.DataFrame):
        raise InvalidInput(f"A pandas DataFrame is needed, not {type(frame).__name__}.", "frame")
    frame = flattened(frame, layout)
    check_columns(list(frame.columns), replace(layout, targets=()))
    if frame.empty:
        raise InvalidInput("The table has no rows.", "frame")
    given = list(frame.columns)
    if remarks is None:
        frame, remarks = with_numbers(frame, layout)
    frame, time = one_row_per_time(frame, layout) or with_times(frame, layout)
    consumed = set(given) - set(frame.columns)
    remarks.tell(consumed)
    layout = replace(layout, time="" if time is None else time, across=False)
    check_columns(list(frame.columns), layout)

    named = set(layout.columns)
    free = [name for name in frame.columns if name not in named]
    free = [name for name in free if not _is_bookkeeping(frame, name)] or free
    check_columns(list(frame.columns), replace(layout, id=layout.among_ids))
    ids = find_ids(frame, time, free, layout) if layout.id is None else names(layout.id)
    ids = (*(name for name in names(layout.among_ids) if name not in ids), *ids)
    if layout.aggregate == "count":
        frame["count"] = np.ones(len(frame))
        layout = replace(layout, targets="count", aggregate="sum")
    targets = names(layout.targets) or _find_targets(frame, [name for name in free if name not in ids], layout)
    if time is None:
        by_id = frame.groupby(list(ids), observed=True, dropna=False) if ids else None
        frame[STEP] = np.arange(len(frame)) if by_id is None else by_id.cumcount()
    layout = replace(layout, time=STEP if time is None else time, id=ids, targets=targets)
    remarks.tell(set(layout.columns[len(ids) + 1 :]))
    return without_codes(frame, layout.columns[len(ids) + 1 :], layout), layout


def flattened(frame: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """A shallow copy, with one row of names, and with an index that holds times or ids made into columns."""
    frame = frame.copy(deep=False)
    for at, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.ArrowDtype) and pa.types.is_string_view(dtype.pyarrow_dtype):
            frame.isetitem(at, pa.array(frame.iloc[:, at].array).to_numpy(zero_copy_only=False))
    if isinstance(frame.columns, pd.MultiIndex) and not any(isinstance(name, tuple) for name in layout.columns):
        levels = [frame.columns.get_level_values(at).astype(str) for at in range(frame.columns.nlevels)]
        varying = [level for level in levels if len(set(level) - {""}) > 1] or levels[:1]
        frame.columns = pd.Index([" ".join(parts).strip() for parts in zip(*varying, strict=True)])
    index = frame.index
    name = index.name
    named = name is not None and (name in layout.columns or is_time_name(name) or is_id_name(name))
    labels = name is not None and is_text(pd.Series(index[:20]))
    holds_data = named or labels or isinstance(index, pd.MultiIndex) or holds_dates(pd.Series(index[:20]))
    if not holds_data or any(name in frame.columns for name in index.names):
        return frame
    return (frame.rename_axis("time") if index.names == [None] and "time" not in frame else frame).reset_index()


def check_columns(present: Sequence[str], layout: Layout) -> None:
    check_width(len(present))
    counts = Counter(present)
    for name in (name for name, count in counts.items() if count > 1):
        raise InvalidInput(f"Two columns are called {quoted(name)}.", "frame")
    for name in (*named_time_columns(present, layout), *replace(layout, time=None).columns):
        if name not in counts:
            problem = f"There is no column {quoted(name)}. The columns are {listed(present)}."
            raise InvalidColumn(problem, "layout", name)


def check_width(num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        problem = f"The table has {num_columns:,} columns, and the limit is {MAX_COLUMNS:,}."
        raise LimitExceeded(f"{problem} Make it long, with a row for each id and time.", "frame")


def with_numbers(frame: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, CellRemarks]:
    """Read the columns of text that spell numbers, as a file's would be."""
    targets, labels = set(names(layout.targets)), {*names(layout.id), *named_time_columns(frame.columns, layout)}
    labels |= set(names(layout.categorical))
    columns: dict[Any, Numerals] = {}
    for name in (name for name, dtype in frame.dtypes.items() if dtype.kind in "OU" and name not in labels):
        column = frame[name]
        if not is_text(column) or not (name in targets or _spells_numbers(column, layout)):
            continue
        if not layout.decimal:
            with suppress(ValueError, TypeError):
                frame[name] = pd.to_numeric(column.astype(object))
                continue
        codes, distinct = pd.factorize(column)
        columns[name] = Numerals(str(name), layout)
        cells = pa.array([str(cell).strip() for cell in distinct], pa.string())
        columns[name].add(cells.take(pa.array(codes, mask=codes < 0)))
    values, remarks = finish_all(columns, False, row_namer(frame.index))
    for name, numbers in values.items():
        frame[name] = numbers
    return frame, remarks


def _spells_numbers(column: pd.Series, layout: Layout) -> bool:
    """Text that is all digits was made text on purpose, as ids are."""
    if names_things(column.name) or is_time_name(column.name) or holds_dates(column):
        return False
    sample = [str(cell).strip() for cell in column.head(1000).dropna()]
    if not any(map(str.isdecimal, "".join(sample))) or not holds_numbers(sample, layout):
        return False
    return not all(str(cell).isdecimal() for cell in column.dropna().unique())


def _is_bookkeeping(frame: pd.DataFrame, name: str) -> bool:
    """A column that numbers the rows, or the tables of an InfluxDB query."""
    return numbers_the_rows(frame[name]) or (name in ("result", "table") and "_time" in frame)


def _find_targets(frame: pd.DataFrame, free: list[str], layout: Layout) -> tuple[str, ...]:
    numbers = [name for name in free if is_number(frame[name]) and frame[name].notna().any()]
    numbers = [name for name in numbers if not names_things(name)] or numbers
    by_name = {str(name).lower(): name for name in numbers}
    if "x" in by_name:
        by_name.pop("y", None)  # Next to a column called x, y is a coordinate and not the target.
    if not numbers:
        problem = f"No column holds numbers to forecast, among {listed(frame.columns)}."
        count = layout.spell(freq=layout.freq or "D", aggregate="count")
        fix = f"Name one with {layout.spell(targets='NAME')}, or count the rows with {count}."
        raise InvalidInput(f"{problem} {fix}", "targets")
    return tuple([by_name[name] for name in TARGET_NAMES if name in by_name][:1] or numbers)
