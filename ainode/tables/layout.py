"""What the columns of a table mean, and which calendar its rows follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ainode.errors import quoted
from ainode.options import boolean, choice, parsed
from ainode.tables.errors import InvalidColumn

AGGREGATES = ("mean", "sum", "min", "max", "median", "first", "last", "count")
FILLS = ("missing", "zero")
DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class Layout:
    """Whatever is left out is found from the table. A role for several columns also takes a single name."""

    time: str | None = None
    """`""` says that there is none, and that the rows are in order. `"year,month"` names one in several columns."""
    id: str | Sequence[str] | None = None
    """The columns that tell series apart. `()` says that there are none."""
    targets: str | Sequence[str] = ()
    past_covariates: str | Sequence[str] = ()
    future_covariates: str | Sequence[str] = ()
    """Covariates whose values are known over the horizon too."""
    joint: bool = False
    """Give the model all targets of an id as one series, so that they inform each other."""
    freq: str | None = None
    """A pandas frequency such as `5min`, `h`, `D`, `B`, `W`, `MS` or `QE`; for numbered steps, a number."""
    aggregate: str | None = None
    """How rows that fall on the same step become one: one of `AGGREGATES`."""
    timezone: str | None = None
    """The zone of times that carry none; times that carry one are converted to it."""
    date_order: str | None = None
    """How to read a date such as 01/02/03: one of `DATE_ORDERS`."""

    missing: Sequence[str] = ()
    """Codes that stand for a missing value, such as `-999`. Also takes numbers, and a text with commas."""
    fill: str | None = None
    """What a period without rows is: one of `FILLS`. By default it is zero in a sum, and otherwise missing."""
    decimal: str | None = None
    """The decimal mark of numbers that come as text."""
    across: bool = False
    """The header counts times, even if its names do not show it."""
    among_ids: Sequence[str] = ()
    """Columns that are ids, whichever others are named or found. A hierarchy's are."""
    categorical: str | Sequence[str] = ()
    """Covariates whose values are labels, even if they look like numbers. Text and booleans need no naming."""

    def __post_init__(self) -> None:
        choices = {"aggregate": AGGREGATES, "date_order": DATE_ORDERS, "fill": FILLS, "decimal": (".", ",")}
        for name in (name for name in choices if getattr(self, name) is not None):
            object.__setattr__(self, name, parsed(name, choice(*choices[name]), getattr(self, name)))
        object.__setattr__(self, "across", parsed("across", boolean, self.across))
        codes: Any = self.missing.split(",") if isinstance(self.missing, str) else self.missing
        codes = codes if isinstance(codes, Iterable) else [codes]
        object.__setattr__(self, "missing", tuple(str(code).strip() for code in codes if code is not None))
        if isinstance(self.time, list):
            object.__setattr__(self, "time", ",".join(map(str, self.time)))
        for column, count in Counter(self.columns).items():
            if count > 1:
                problem = f"The column {quoted(column)} is named twice, but can have only one role."
                raise InvalidColumn(problem, "layout", column)

    @property
    def fills_zeros(self) -> bool:
        return self.fill == "zero" or (self.fill is None and self.aggregate == "sum")

    @property
    def covariates(self) -> tuple[str, ...]:
        return names(self.past_covariates) + names(self.future_covariates)

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that is named."""
        roles = (self.id, self.time, self.targets, self.past_covariates, self.future_covariates)
        return tuple(column for role in roles for column in names(role))

    def spell(self, **settings: object) -> str:
        """Settings as the user would write them, for a message that says how to fix a problem."""
        spelled = {name: as_list(name, value) for name, value in settings.items()}
        return ", ".join(f"{name}={value!r}" for name, value in spelled.items())

    def spell_missing(self, *codes: str) -> str:
        """The setting that adds these codes to those already given."""
        return self.spell(missing=",".join([*self.missing, *codes]))


def as_list(setting: str, value: object) -> object:
    """Messages name several columns with commas between them, as flags do. Python and SQL need a list."""
    return str(value).split(",") if setting in ("id", "future_covariates") and "," in str(value) else value


def names(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    if columns is None or (isinstance(columns, str) and not columns):
        return ()
    return (columns,) if isinstance(columns, str | int) else tuple(columns)
