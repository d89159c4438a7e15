"""Errors about one row or column of a table. They say which in attributes, so that no caller has to read the message.

The attributes stay in the process that reads the table. A copy made from the message and the field has none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ainode.errors import InvalidInput


class InvalidRow(InvalidInput):
    line: int | None = None
    """The row's line, if it was read from a file."""
    problem = ""
    """The message without the row's name."""


class InvalidColumn(InvalidInput):
    """The layout names a column that is not there, or gives it two roles."""

    def __init__(self, message: str, field: str | None = None, column: str | None = None) -> None:
        super().__init__(message, field)
        self.column = column


class RowName(NamedTuple):
    """How a message names a row: `Line 12` of a file, `Row 12` by the index of a frame, or `The header`."""

    kind: Literal["Line", "Row", "The header"]
    label: Any = None

    def __str__(self) -> str:
        return self.kind if self.kind == "The header" else f"{self.kind} {self.label}"

    def error(self, problem: str, field: str | None = None, separator: str = ": ") -> InvalidRow:
        error = InvalidRow(f"{self}{separator}{problem}", field)
        error.line, error.problem = self.label if self.kind == "Line" else None, problem
        return error


Where = Callable[[int], RowName]
"""Names the row at a position."""
