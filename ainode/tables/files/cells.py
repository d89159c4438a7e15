"""A delimited text file or a worksheet as blocks of text cells, each row with the number of its line."""

from __future__ import annotations

import csv
import gzip
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import charset_normalizer
import pandas as pd

from ainode.errors import InvalidInput, quoted
from ainode.tables.columns import listed
from ainode.tables.errors import RowName
from ainode.tables.numerals import looks_like_number
from ainode.tables.roles import check_width
from ainode.tables.times.dates import looks_like_date

HEAD_ROWS = 200
BLOCK_CELLS = 500_000
DELIMITERS = "\t;|,"
"""In order of preference. The comma is last, because it also occurs within numbers and dates."""
ALIGNED_ROW = re.compile(r"\s*[-+\d.]\S*( +\S+)* +[-+\d.*]+\s*")
"""Cells with only spaces between them, as in the text files of weather services."""
BARE_VALUE = re.compile(r"[-\d.:/ ]+(,\d+)?")


class Cells(Protocol):
    delimiter: str
    head: list[list[str]]
    """The first rows, in which to look for the header."""

    def blocks(self, skip: int, width: int) -> Iterator[pd.DataFrame]:
        """The rows after the first `skip`, with `width` cells each. The last one is filled if any further one is."""


class TextCells:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with path.open("rb") as file:
            self.compressed = file.read(2) == b"\x1f\x8b"
        with self._bytes() as file:
            # These two encodings match only by their byte-order mark, so nothing is guessed from the text.
            marked = charset_normalizer.from_bytes(file.read(4), cp_isolation=["utf_16", "utf_32"]).best()
        self.encoding = encoding or (marked.encoding if marked else "utf-8-sig")
        with self._text() as text:
            lines = list(islice(text, HEAD_ROWS))
        if lines and "\0" in lines[0]:
            fix = "If it is UTF-16 text without a byte-order mark, give --encoding utf-16-le or utf-16-be"
            raise InvalidInput(f"Line 1 holds null bytes. {fix}.", "encoding")
        check_width(max((line.count(mark) for line in lines[:1] for mark in DELIMITERS), default=0))
        readings = {mark: list(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in DELIMITERS}
        self.delimiter = max(DELIMITERS, key=lambda mark: _delimiter_score(readings[mark]))
        if all(re.fullmatch(r"\s*(-?\d+(,\d+)?)?\s*", line) for line in lines[1:]) and "," not in "".join(lines[:1]):
            self.delimiter = ";"  # One column with decimal commas.
        elif _delimiter_score(readings[self.delimiter]) == (0, 0) and _are_aligned(lines[len(lines) // 2 :]):
            self.delimiter = " "
        self.head = list(self._split(lines))
        check_width(max(map(len, self.head), default=0))

    def blocks(self, skip: int, width: int) -> Iterator[pd.DataFrame]:
        done = skip
        if self.delimiter != " " and max(map(len, self.head[skip:]), default=0) <= width:
            try:
                for block in self._fast_blocks(skip, width):
                    yield block
                    done += len(block)
                return
            except pd.errors.ParserError as error:
                # pandas gives the row only in its message, and the `csv` module does not notice an open quote at all.
                if row := re.search(r"string starting at row (\d+)", str(error)):
                    raise RowName("Line", int(row[1]) + skip + 1).error("a quotation mark is never closed.") from None
        # pandas stops at a row that is too long, which may be no fault: another table may start above it.
        with self._text() as text:
            yield from _blocks_of(self._split(text), done, width)

    def _fast_blocks(self, skip: int, width: int) -> Iterator[pd.DataFrame]:
        with self._text() as text:
            for _ in islice(self._split(text), skip):
                pass
            for block in pd.read_csv(
                text,
                sep=self.delimiter,
                names=range(width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                chunksize=_block_rows(width),
            ):
                yield block.set_axis(block.index + skip + 1)

    def _split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        if self.delimiter == " ":
            return map(str.split, lines)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)

    def _bytes(self) -> gzip.GzipFile | io.BufferedReader:
        return gzip.GzipFile(self.path) if self.compressed else self.path.open("rb")

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._bytes(), self.encoding, newline="")


class SheetCells:
    delimiter = ""
    sheet_names: list[str]
    chosen_name: str

    def __init__(self, path: Path, sheet: str | None) -> None:
        self.path, self.sheet = path, sheet
        self.head = list(islice(self._rows(), HEAD_ROWS))

    def blocks(self, skip: int, width: int) -> Iterator[pd.DataFrame]:
        return _blocks_of(self._rows(), skip, width)

    def _rows(self) -> Iterator[list[str]]:
        import openpyxl

        with self.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles, which we do not read.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                sheet = self._choose_sheet(book)
                self.sheet_names, self.chosen_name = book.sheetnames, sheet.title
                sheet.reset_dimensions()
                for row in sheet.iter_rows():
                    yield list(map(_cell_text, row))

    def _choose_sheet(self, book: Any) -> Any:
        """The sheet that was named, or the first that has a table rather than a cover note."""
        if self.sheet is not None:
            if self.sheet not in book.sheetnames:
                problem = f"There is no sheet {quoted(self.sheet)}. The sheets are {listed(book.sheetnames)}."
                raise InvalidInput(problem, "sheet")
            return book[self.sheet]
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in visible:
            rows = sheet.iter_rows(max_row=HEAD_ROWS, values_only=True)
            if sum(any(BARE_VALUE.fullmatch(str(value)) for value in row) for row in rows) >= 3:
                return sheet
        return visible[0]


def _blocks_of(rows: Iterator[list[str]], skip: int, width: int) -> Iterator[pd.DataFrame]:
    rows, line, padding = islice(rows, skip, None), skip + 1, [""] * width
    while block := list(islice(rows, _block_rows(width))):
        cells = [[*(row + padding)[: width - 1], "".join(row[width - 1 :])] for row in block]
        yield pd.DataFrame(cells, range(line, line + len(block)), dtype=object)
        line += len(block)


def _block_rows(width: int) -> int:
    return max(HEAD_ROWS, BLOCK_CELLS // width)


def _are_aligned(lines: list[str]) -> bool:
    """Whether spaces separate the cells of most lines. A lone number such as `1 234`, or a date, does not count."""
    filled = [line.strip()[:1000] for line in lines if line.strip()]
    rows = [line for line in filled if ALIGNED_ROW.fullmatch(line)]
    return 2 * sum(not looks_like_number(line) and not looks_like_date(line) for line in rows) > len(filled)


def _delimiter_score(rows: list[list[str]]) -> tuple[int, int]:
    """A delimiter's score: the number of rows that it splits, then the number of cells that are a number or a date.

    Only the second half of the rows counts, since the first may hold a title.
    """
    filled = [row for row in rows if row]
    split = [row for row in filled[len(filled) // 2 :] if len(row) > 1]
    if 2 * len(split) < len(filled) // 2:
        return 0, 0
    return len(split), sum(bool(BARE_VALUE.fullmatch(cell)) for row in split[:20] for cell in row)


def _cell_text(cell: Any) -> str:
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # An id such as 007.
    return "" if cell.value is None else str(cell.value)
