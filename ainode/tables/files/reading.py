"""Reads CSV, TSV, xlsx and Parquet into a typed frame, whatever the file is called."""

from __future__ import annotations

import csv
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ainode import notes
from ainode.errors import InvalidInput, quoted
from ainode.tables.columns import row_namer
from ainode.tables.files.cells import SheetCells, TextCells
from ainode.tables.files.header import find_header
from ainode.tables.files.typed import Dialect, in_order, type_cells
from ainode.tables.future import with_future_columns
from ainode.tables.layout import Layout, names
from ainode.tables.numerals import CellRemarks
from ainode.tables.roles import check_width, complete
from ainode.tables.roles.review import review
from ainode.tables.roles.time_columns import find_time
from ainode.tables.times.dates import parse_times

LONG_COLUMN = 100_000
"""Memory is handed back after each column of this many rows."""


class Table(NamedTuple):
    frame: pd.DataFrame
    """Only the columns that will be used."""
    layout: Layout
    """With every role filled in."""
    future: pd.DataFrame | None


class Outline(NamedTuple):
    columns: list[str]
    sheets: list[str]
    """Empty unless the file is a workbook."""
    sheet: str | None


def read_outline(path: Path, layout: Layout, dialect: Dialect) -> Outline:
    """The names that a layout and a dialect can choose from. Only the file's first rows are read."""
    with _opened(path, layout) as file:
        if (kind := file_kind(file)) == "parquet":
            return Outline(pq.read_schema(file).names, [], None)
        if kind == "text":
            return Outline(find_header(TextCells(file, dialect.encoding).head).names, [], None)
        cells = SheetCells(file, dialect.sheet)
        return Outline(find_header(cells.head).names, cells.sheet_names, cells.chosen_name)


def read_table(path: Path, layout: Layout, dialect: Dialect, future: Path | None = None) -> Table:
    """The path `-` is standard input. `future` holds the covariates' values over the horizon."""
    ahead = None if future is None else _read_future(future, layout, dialect)
    with _opened(path, layout) as file:
        frame, remarks = _read(file, layout, dialect)
        if ahead is not None:
            ahead, layout = with_future_columns(frame, ahead, layout)
        frame, found = complete(frame, layout, remarks)
        if file_kind(file) != "parquet" and any(pd.api.types.is_numeric_dtype(frame[name]) for name in names(found.id)):
            # The ids were read as numbers, which loses how they were typed, as in 1.50. So they are read again as text.
            del frame
            with notes.collected():  # Drop the notes, which would repeat those of the first reading.
                frame, remarks = _read(file, replace(layout, id=found.id), dialect)
                frame, found = complete(frame, replace(layout, id=found.id), remarks)
    review(frame, layout, found)
    for name in names(found.id):
        _warn_of_near_twins(frame[name])
    return Table(pd.DataFrame({name: frame[name] for name in found.columns}, copy=False), found, ahead)


def _read_future(path: Path, layout: Layout, dialect: Dialect) -> pd.DataFrame:
    with _opened(path, layout) as file:
        frame, remarks = _read(file, replace(layout, targets=(), past_covariates=()), dialect)
    if remarks is not None:
        remarks.tell(names(layout.future_covariates) or set(frame.columns))
    return frame


@contextmanager
def _opened(path: Path, layout: Layout) -> Iterator[Path]:
    """A file that can be read more than once, which a pipe cannot. The libraries' errors become ours."""
    try:
        if str(path) != "-" and (path.is_file() or path.is_dir()):
            yield path
            return
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as pipe, NamedTemporaryFile() as copy:
            # Unbuffered: after Ctrl-C this thread would still hold the buffer's lock, which Python needs to exit.
            shutil.copyfileobj(getattr(pipe, "raw", pipe), copy)
            copy.flush()
            yield Path(copy.name)
    except UnicodeError:
        fix = f"If it is text, give its encoding, such as {layout.spell(encoding='cp1252')}"
        raise InvalidInput(f"{path} is not Parquet, xlsx or Unicode text. {fix}.", "encoding") from None
    except (OSError, EOFError, LookupError, BadZipFile, zlib.error, csv.Error, SyntaxError, pa.ArrowException) as error:
        raise InvalidInput(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}", "file") from None
    finally:
        pa.default_memory_pool().release_unused()


def _warn_of_near_twins(ids: pd.Series) -> None:
    """Ids stay as typed, so a slip in one splits its series in two."""
    distinct = pd.Index(np.asarray(ids.unique()))
    if distinct.inferred_type != "string":
        return
    typed = pa.array(distinct, pa.large_string())
    # Arrow has no case folding. Going through upper case comes to the same, except for the German sharp s.
    folded = pc.replace_substring(pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(typed, "NFKC"))), "ß", "ss")
    spaced = pc.replace_substring_regex(pc.utf8_trim_whitespace(folded), r"\s+", " ")
    codes = pc.utf8_rtrim(spaced, ".").dictionary_encode().indices.to_numpy()
    # Codes are given in order of first appearance, so the first one that is out of step repeats an earlier id.
    for second in np.flatnonzero(codes != np.arange(len(codes)))[:1]:
        twins = (quoted(typed[at].as_py()) for at in (codes[second], second))
        notes.warn(f"The ids {' and '.join(twins)} look alike, but are two series.")


def file_kind(path: Path) -> str:
    with path.open("rb") as file:
        return {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}.get(file.read(4), "text")


def _read(path: Path, layout: Layout, dialect: Dialect) -> tuple[pd.DataFrame, CellRemarks | None]:
    if (kind := file_kind(path)) == "parquet":
        return _read_parquet(path, layout), None
    cells = SheetCells(path, dialect.sheet) if kind == "xlsx" else TextCells(path, dialect.encoding)
    return type_cells(cells, layout)


def _read_parquet(path: Path, layout: Layout) -> pd.DataFrame:
    table = _read_columns(pq.ParquetFile(path))
    time = find_time(table.slice(0, 1000).to_pandas(), layout)
    if time in table.column_names and "string" in str(table[time].type) and len(table) and not table[time].null_count:
        times = parse_times(table[time].cast(pa.string()), str(time), layout, row_namer(pd.RangeIndex(len(table))))
        table = table.set_column(table.column_names.index(time), time, pa.array(times))
    frame: pd.DataFrame = table.to_pandas(strings_to_categorical=True, split_blocks=True, self_destruct=True)
    for name in frame.select_dtypes("category"):
        pa.default_memory_pool().release_unused()
        frame[name] = in_order(frame[name].array)
    pa.default_memory_pool().release_unused()
    return frame


def _read_columns(file: pq.ParquetFile) -> pa.Table:
    """One column at a time, each in a single piece that pandas can take without a copy, and text as a dictionary."""
    schema, columns = file.schema_arrow, []
    check_width(len(schema))
    # A saved index stays plain text. As a dictionary, it would sort by first appearance, not alphabetically.
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    for at, field in enumerate(schema):
        column = file.reader.read_column(at)
        if pa.types.is_string_view(field.type):
            column = column.cast(pa.large_string())
        if pa.types.is_decimal(field.type):
            column = column.cast(pa.float64())
        elif column.type in (pa.string(), pa.large_string()) and field.name not in index:
            column = column.dictionary_encode()
        columns.append(column.combine_chunks() if column.num_chunks > 1 else column)
        del column
        if file.metadata.num_rows > LONG_COLUMN:
            pa.default_memory_pool().release_unused()
    return pa.table(columns, schema.names, metadata=schema.metadata)
