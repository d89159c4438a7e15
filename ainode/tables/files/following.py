"""Reads delimited text as it arrives. A row that cannot be read is reported and skipped."""

from __future__ import annotations

import codecs
import csv
import io
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from typing import Any, cast

import pandas as pd

from ainode import notes
from ainode.errors import InvalidInput
from ainode.tables.errors import InvalidRow
from ainode.tables.files.cells import TextCells
from ainode.tables.files.header import find_header
from ainode.tables.files.reading import Table, read_table
from ainode.tables.files.typed import Dialect
from ainode.tables.layout import Layout, names

HEAD_LINES = 32
"""The columns and their spelling are found from this many lines. Waiting for them delays no alarm, which needs more."""
BATCH_LINES = 8192
MAX_LINE_CHARACTERS = 8192
UNDECODED = "\udfff"
"""Marks bytes that are not text in the input's encoding, so that their line is reported and the next one is read.

It is a lone surrogate, which valid text cannot hold.
"""
_MARK_UNDECODED = "ainode.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: (UNDECODED, cast(UnicodeDecodeError, error).end))

Line = tuple[int, str]
"""Its number, and its text."""
Skip = Callable[[int, str], None]
"""Told the number of a line that is left out, and why."""


def arriving_lines(path: Path, encoding: str | None) -> Iterator[list[Line]]:
    """Waits for a line, and gives it with all that have arrived. The path `-` is standard input."""
    waiting: Queue[Line | Exception | None] = Queue(BATCH_LINES)

    def read() -> None:
        try:
            # Not through `sys.stdin.buffer`: this thread holds a buffer's lock while it waits for a line, and Python
            # aborts if it cannot take the lock of that buffer when it exits.
            source: Any = path.open("rb", 0) if str(path) != "-" else getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
            with io.TextIOWrapper(io.BufferedReader(source), encoding or "utf-8-sig", _MARK_UNDECODED) as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    waiting.put((number, line.rstrip("\n")))
                    while len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                        line = text.readline(MAX_LINE_CHARACTERS + 1)
            waiting.put(None)
        except (OSError, LookupError, UnicodeError) as error:
            waiting.put(InvalidInput(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}", "file"))

    threading.Thread(target=read, daemon=True).start()
    while True:
        batch = [waiting.get()] + [waiting.get() for _ in range(waiting.qsize())]
        yield [line for line in batch if isinstance(line, tuple) and line[1].strip()]
        if isinstance(batch[-1], Exception):
            raise batch[-1]
        if batch[-1] is None:
            return


class LineReader:
    """Reads each batch of lines as a small file, by the reader of files, so that both understand the same spellings.

    The first rows go into each of those files. They settle what a few rows cannot, such as the order of day and month.
    """

    def __init__(self, head: list[Line], layout: Layout, dialect: Dialect, skip: Skip) -> None:
        self._layout, self._dialect, self._skip = layout, replace(dialect, encoding=None), skip
        self._folder = TemporaryDirectory()
        self._file = Path(self._folder.name) / "rows"
        self._write([text[:MAX_LINE_CHARACTERS].replace(UNDECODED, "?") for _, text in head])
        cells = TextCells(self._file, None)
        header = find_header(cells.head)
        self.columns, start = header.names, header.start
        self._delimiter, self._width = cells.delimiter, len(self.columns)
        self._header = [text for _, text in head[:start]]
        undecoded = [UNDECODED in text for _, text in head]
        if any(undecoded[:start]) or (any(undecoded) and all(undecoded[start:])):
            fix = f"If it is text, give its encoding, such as {layout.spell(encoding='cp1252')}"
            raise InvalidInput(f"The input is not delimited text in UTF-8. {fix}.", "encoding")
        self.first_rows = self._well_formed(head[start:])
        found = self._learn()
        self._sample = [text for _, text in self.first_rows]
        self._layout = replace(layout, id=found.layout.id, targets=found.layout.targets)
        self.layout, self.times = found.layout, pd.Index(found.frame[found.layout.time])

    def read(self, lines: list[Line]) -> Iterator[pd.DataFrame]:
        """The rows that can be read, in order, indexed by the numbers of their lines."""
        return self._frames(self._well_formed(lines))

    def _frames(self, lines: list[Line]) -> Iterator[pd.DataFrame]:
        if not lines:
            return
        try:
            # A good row comes last, or bad ones at the end would pass for a footer.
            frame = self._table([*self._sample, *(text for _, text in lines), self._sample[0]]).frame
            self._check(frame, len(self._sample) + len(lines) + 1)
        except InvalidInput as error:
            if len(lines) == 1:
                self._skip(lines[0][0], _without_line(error))
                return
            yield from self._frames(lines[: len(lines) // 2])
            yield from self._frames(lines[len(lines) // 2 :])
        else:
            yield frame.iloc[len(self._sample) : -1].set_axis([number for number, _ in lines])

    def _check(self, frame: pd.DataFrame, num_rows: int) -> None:
        if len(frame) != num_rows:
            raise InvalidInput("it is not a row of data.")
        if frame[self.layout.time].dtype.kind != self.times.dtype.kind:
            raise InvalidInput("its time is not spelled like the others.")
        if frame[list(names(self.layout.id))].isna().any(axis=None):
            raise InvalidInput("its id is missing.")

    def _learn(self) -> Table:
        """The table of the first rows, without those that an error names."""
        rows = self.first_rows
        dropped: list[tuple[int, InvalidInput]] = []
        while True:
            try:
                table = self._table([text for _, text in rows])
            except InvalidRow as error:
                at = -1 if error.line is None else error.line - len(self._header) - 1
                if not 0 <= at < len(rows) or error.field in ("date_order", "decimal"):
                    raise
                dropped.append((rows.pop(at)[0], error))
                if len(dropped) > len(rows):
                    raise dropped[0][1] from None
                continue
            kept = set(table.frame.index - len(self._header) - 1)
            dropped += [
                (row[0], InvalidInput("it is not a row of data.")) for at, row in enumerate(rows) if at not in kept
            ]
            rows[:] = [row for at, row in enumerate(rows) if at in kept]
            for number, reason in dropped:
                self._skip(number, _without_line(reason))
            return table

    def _well_formed(self, lines: list[Line]) -> list[Line]:
        kept = []
        for number, text in lines:
            if problem := self._problem(text):
                self._skip(number, problem)
            elif text not in self._header:
                kept.append((number, text))
        return kept

    def _problem(self, text: str) -> str | None:
        if len(text) > MAX_LINE_CHARACTERS:
            return f"it has more than {MAX_LINE_CHARACTERS:,} characters."
        if UNDECODED in text or "\0" in text:
            return "it is not text in the input's encoding."
        try:
            cells = next(csv.reader([text.rstrip(" ")], delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return "its quotation marks do not match."
        if len(cells) < self._width or any(cells[self._width :]):
            return f"it has {len(cells)} cells, and the header has {self._width}."
        return None

    def _table(self, rows: list[str]) -> Table:
        self._write([*self._header, *rows])
        with notes.collected():  # Drop the notes: they are about this small file, and not the input.
            return read_table(self._file, self._layout, self._dialect)

    def _write(self, lines: list[str]) -> None:
        self._file.write_text("\n".join([*lines, ""]), "utf-8")


def _without_line(error: InvalidInput) -> str:
    """The line that the error names is one of the small file, and not of the input."""
    return error.problem if isinstance(error, InvalidRow) else error.message
