"""The rows below a header that belong to its table, a block at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ainode import notes
from ainode.blocks import Bools, Ints
from ainode.tables.errors import RowName
from ainode.tables.files.cells import Cells
from ainode.tables.files.header import SEARCHED_CELLS, Header, could_be_header, is_comment
from ainode.tables.numerals import looks_like_number
from ainode.tables.times.dates import looks_like_date

FOOTER_ROWS = 20


class TextBlock(NamedTuple):
    cells: pa.RecordBatch
    lines: Ints


def text_blocks(cells: Cells, header: Header) -> Iterator[TextBlock]:
    """Trimmed cells, without empty rows, comments and repeats of the header, up to where another table starts."""
    after_break = has_rows = False
    for block in cells.blocks(header.start, len(header.names) + 1):
        if block.empty:
            continue
        *columns, surplus = (pc.utf8_trim_whitespace(pa.array(column, pa.string())) for column in block.to_numpy().T)
        lines = block.index.to_numpy()
        filled = np.array([np.asarray(pc.binary_length(column)) > 0 for column in columns])
        is_break = ~filled.any(axis=0) | _are_comments(columns, filled)
        is_header = _repeat(header, columns)
        keep = ~is_break & ~is_header
        follows_break = np.append(after_break, is_break[:-1]) & (has_rows | (np.cumsum(keep) > 1))
        end = _start_of_next_table([*columns[:SEARCHED_CELLS], surplus], keep & follows_break)
        keep[end:] = False
        # A note beside the table is harmless in a worksheet. In text, it shows that the row's cells have shifted.
        if cells.delimiter and (shifted := keep & (np.asarray(pc.binary_length(surplus)) > 0)).any():
            problem = "has more cells than the header. A cell that holds the delimiter needs quotes."
            raise RowName("Line", lines[shifted.argmax()]).error(problem, separator=" ")
        if keep.any():
            yield TextBlock(pa.record_batch(columns, header.names).filter(keep), lines[keep])
        if end < len(lines):
            notes.warn(f"Another table starts at line {lines[end]}. Only the one above it is read.")
            return
        after_break, has_rows = bool(is_break[-1]), has_rows or bool(keep.any())


def without_footer(block: TextBlock, time: str) -> TextBlock:
    """Totals and notes below the table have no time. A last row whose date is only mistyped is kept, and refused."""
    cells, lines = block
    end = len(lines)
    while end > max(1, len(lines) - FOOTER_ROWS):
        cell = cells[time][end - 1].as_py()
        if looks_like_date(cell) or looks_like_number(cell):
            break
        others = (cells[name][end - 1].as_py() for name in cells.schema.names[:SEARCHED_CELLS] if name != time)
        if re.search(r"\d", cell) and any(map(looks_like_number, others)):
            break
        end -= 1
    if end < len(lines):
        notes.warn(f"Ignoring the rows from line {lines[end]} on, which have no time.")
    return TextBlock(cells.slice(0, end), lines[:end])


def _are_comments(columns: list[pa.Array], filled: Bools) -> Bools:
    marked: Bools = np.asarray(pc.starts_with(columns[0], "#")) & (len(columns) > 1)
    for row in np.flatnonzero(marked):
        marked[row] = is_comment([columns[0][row].as_py(), "x" * bool(filled[1:, row].any())])
    return marked


def _repeat(header: Header, columns: list[pa.Array]) -> Bools:
    same = [np.asarray(pc.equal(column, cell)) for column, cell in zip(columns[:4], header.cells, strict=False)]
    return np.asarray(np.all(same, axis=0)) if same else np.zeros(len(columns[0]), bool)


def _start_of_next_table(columns: list[pa.Array], candidates: Bools) -> int:
    """The first of the candidate rows that is a header, or else the number of rows."""
    rows = np.flatnonzero(candidates)
    for column in columns:
        if len(rows):
            rows = rows[~np.asarray(pc.match_substring_regex(column.take(rows), r"^[-+\d.,:/ ]*\d$"))]
    starts = (int(row) for row in rows if could_be_header([column[row].as_py() for column in columns]))
    return next(starts, len(candidates))
