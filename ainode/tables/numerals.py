"""Reads numbers as people write them: decimal commas, grouped thousands, currencies, `66.71K`, words for "missing"."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ainode import notes
from ainode.errors import InvalidInput, quoted
from ainode.series import Floats
from ainode.tables.columns import listed
from ainode.tables.errors import Where
from ainode.tables.layout import Layout

MISSING = {
    *(
        "",
        "nan",
        "na",
        "n/a",
        "n.a.",
        "n.d.",
        "#n/a",
        "null",
        "none",
        "nil",
        "<na>",
        "\\n",
        "undefined",
        "missing",
        "?",
    ),
    *(mark * count for mark in "-.*" for count in range(1, 9)),
    *("\N{EN DASH}", "\N{EM DASH}", "\N{HORIZONTAL ELLIPSIS}", ":", *(f": {flag}" for flag in "bcdenpuz")),
}
SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
GROUPING = SPACES + "'\N{RIGHT SINGLE QUOTATION MARK}"
TIDYING = (
    ("\N{MINUS SIGN}", "-"),
    (f"[{SPACES}]*([$€£¥₹%]|USD|EUR|GBP|CHF)[{SPACES}]*", ""),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),
    (r"^\+", ""),
)
"""Replacements that leave a bare number. Accountants write a minus as brackets, or after the digits."""
OTHER_MARK = {".": ",", ",": "."}
WHOLE = r"(\d+|[1-9]\d{0,2}([_]\d{2,3})*[_]\d{3})"
"""`_` stands for what groups the digits: in threes, or in twos as in India."""
NUMBER = {
    mark: rf"^-?({WHOLE.replace('_', other + GROUPING)}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, other in OTHER_MARK.items()
}
"""By decimal mark."""
PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")
PARTS = rf"^(?P<bound>[<>]?) ?(?P<number>.*\d[.,]?)(?P<suffix>[{SPACES}]?[^\d\s.,][^\d]{{0,11}})?$"
"""`<1`, `66.71K` and `12.3 p` have something before or after the number."""

_POWERS = {3: "k K thousand", 6: "M Mil Mio mn million", 9: "B G Bil Mrd bn billion", 12: "T Tri tn trillion"}
SCALES = {"": 1.0} | {name: 10.0**power for power, names in _POWERS.items() for name in names.split()}
BYTES = {"B": 1.0, "KB": 1e3} | {
    f"{letter.upper() if base == 1024 else letter}{ending}": float(base**power)
    for power, letter in enumerate("kMGTP", 1)
    for base, ending in ((1000, "B"), (1024, "iB"))
}
SECONDS = {"ns": 1e-9, "µs": 1e-6, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "mins": 60.0, "hour": 3600.0}
FOOTNOTE = re.compile(r"[bcdefnprsuz]{1,3}|\*+|\(\w\)|\[\w\]")
"""Statistical offices flag a value as provisional, estimated and so on."""


def looks_like_number(cell: str) -> bool:
    """A whole number with a suffix does not count, since `3M` and `10 min` are as likely to be names."""
    if PLAIN.fullmatch(cell):
        return True
    number, suffix = _split(cell)
    return bool(number) and (not suffix or not number.isdecimal())


def holds_numbers(sample: Sequence[str], layout: Layout) -> bool:
    """Whether most of a column's first cells are numbers, where they are not missing."""
    filled = [cell for cell in sample if cell.lower() not in MISSING and cell not in layout.missing][:100]
    if any(re.fullmatch(r"0\d+", cell) for cell in filled):
        return False
    if 2 * sum(cell.isdecimal() or looks_like_number(cell) for cell in filled) >= len(filled):
        return True
    # Labels such as 3M and 6M come again and again, and measurements vary.
    suffixes = [suffix for number, suffix in map(_split, filled) if number]
    is_known = len(set(suffixes)) == 1 or all(map(_is_known, suffixes))
    return is_known and len(suffixes) == len(filled) and 2 * len(set(filled)) > len(filled)


@dataclass
class CellRemarks:
    """What there is to say about reading each column. It is said only of the columns that turn out to be used."""

    faults: dict[str, InvalidInput] = field(default_factory=dict)
    guesses: dict[str, list[str]] = field(default_factory=dict)
    """For each guess, the columns that it was made for."""

    def tell(self, used: Collection[str]) -> None:
        for name in filter(set(used).__contains__, self.faults):
            raise self.faults[name]
        for guess, columns in self.guesses.items():
            if columns := [name for name in columns if name in used]:
                notes.note(f"In {listed(columns, 4)}, {guess}.")


class Numerals:
    """A column's cells, given a block at a time. What they mean is settled once all have been seen.

    A block of plain numbers is converted at once. Any other is kept as a dictionary of its distinct cells.
    """

    def __init__(self, name: str, layout: Layout) -> None:
        self._name, self._layout = name, layout
        self._missing = pa.array([*MISSING, *(code.lower() for code in layout.missing)], pa.string())
        self._blocks: list[Floats | _Spelled] = []
        self._num_rows = 0
        self.marks: dict[str, tuple[int, str]] = {}
        """For each decimal mark, the first row and cell that can only be read with it."""

    def add(self, cells: pa.Array) -> None:
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), self._missing), None, cells)
        block: Floats | _Spelled | None = self._plain(cells)
        if block is None:
            block = _Spelled(cells, self._num_rows)
            for mark, other in OTHER_MARK.items():
                if mark not in self.marks and (found := block.first(block.fits[mark] & ~block.fits[other])):
                    self.marks[mark] = found
        self._blocks.append(block)
        self._num_rows += len(cells)

    def finish(self, elsewhere: str | None, semicolons: bool, where: Where, remarks: CellRemarks) -> Floats:
        """The values. `elsewhere` is the decimal mark that the table's other columns show, if they agree."""
        spelled = [block for block in self._blocks if isinstance(block, _Spelled)]
        settled = self._layout.decimal or min(self.marks, key=self.marks.__getitem__, default=elsewhere)
        mark = settled or ("," if semicolons else ".")
        suffixes = {suffix for block in spelled for suffix in block.suffixes[block.fits[mark]]}
        if suffixes - {""} and any(not np.isnan(each).all() for each in self._blocks if isinstance(each, np.ndarray)):
            suffixes.add("")
        factors, guess = _factors(suffixes)
        if guess:
            remarks.guesses.setdefault(guess, []).append(self._name)
        if any(block.bounds.any() for block in spelled):
            guess = "a value such as <1 is read as half of that limit, and one such as >100 as the limit"
            remarks.guesses.setdefault(guess, []).append(self._name)
        if spelled and (fault := self._fault(spelled, mark, factors, where) or (
            None if settled else self._doubt(spelled, semicolons, where)
        )):  # fmt: skip
            remarks.faults[self._name] = fault
        parts = [each if isinstance(each, np.ndarray) else each.values(mark, factors) for each in self._blocks]
        self._blocks.clear()
        return np.concatenate(parts)

    def _plain(self, cells: pa.Array) -> Floats | None:
        """The values, if they are spelled as a program would, and no later cell can change what they mean."""
        try:
            values: Floats = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
        if np.isinf(values).any():
            return None
        if (self._layout.decimal or "." * ("." in self.marks)) == ".":
            return values
        dotted = pc.match_substring(cells, ".")
        if not pc.any(dotted).as_py():
            return values
        row = pc.index(pc.and_not(dotted, pc.match_substring_regex(cells, r"^[+-]?[1-9]\d?\d?\.\d{3}$")), True).as_py()
        if row < 0 or self._layout.decimal:
            return None
        self.marks["."] = self._num_rows + row, cells[row].as_py()
        return values

    def _fault(
        self, spelled: list[_Spelled], mark: str, factors: Mapping[str, float], where: Where
    ) -> InvalidInput | None:
        if len(self.marks) == 2 and not self._layout.decimal:
            (row, cell), (later, other) = sorted(self.marks.values())
            problem = f"has another decimal mark than {quoted(cell)} ({str(where(row)).lower()})"
            return where(later).error(f"{self._cell(other)} {problem}.", "values")
        for block in spelled:
            if found := block.first(~np.isfinite(block.distinct_values(mark, factors))):
                row, cell = found
                fix = f"If it means that there is no value, give {self._layout.spell_missing(cell)}."
                problem = f"{self._cell(cell)} is not a finite number."
                return where(row).error(f"{problem} {fix}" if len(cell) < 40 and "," not in cell else problem, "values")
        return None

    def _doubt(self, spelled: list[_Spelled], semicolons: bool, where: Where) -> InvalidInput | None:
        """Nothing shows the decimal mark. Then `1.234` is taken at face value, unless something speaks against it."""
        hundreds = any(
            ((np.abs(each) >= 100) & (np.abs(each) < 1000)).any()
            if isinstance(each, np.ndarray)
            else each.matches(r"^-?\d{3}$").any()
            for each in self._blocks
        )
        for block in spelled:
            if found := block.first(block.matches("[.,]" if semicolons or hundreds else ",")):
                fix = f"{self._layout.spell(decimal='.')} or {self._layout.spell(decimal=',')}"
                row, cell = found
                return where(row).error(f"{self._cell(cell)} could have decimals or thousands. Give {fix}", "decimal")
        return None

    def _cell(self, cell: str) -> str:
        return f"{quoted(cell)} in column {quoted(self._name)}"


class _Spelled:
    """A block of cells that are not all plain numbers. Its arrays have an entry for each distinct cell."""

    def __init__(self, cells: pa.Array, first_row: int) -> None:
        encoded = cells.dictionary_encode()
        self._cells, self._first_row = encoded.dictionary, first_row
        self._codes = encoded.indices.fill_null(-1).to_numpy()
        tidy = self._cells
        for pattern, replacement in (*TIDYING, ("(?i)^true$", "1"), ("(?i)^false$", "0")):
            tidy = pc.replace_substring_regex(tidy, pattern, replacement)
        bounds, self._numbers, suffixes = (part.fill_null("") for part in pc.extract_regex(tidy, PARTS).flatten())
        self.bounds = np.asarray(pc.not_equal(bounds, ""))
        self._halved = np.asarray(pc.equal(bounds, "<"))
        kinds = suffixes.dictionary_encode()
        self.suffixes = pd.Categorical.from_codes(kinds.indices.to_numpy(), kinds.dictionary.to_pylist())
        self.fits = {mark: self.matches(pattern) for mark, pattern in NUMBER.items()}

    def matches(self, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self._numbers, pattern))

    def first(self, marked: np.ndarray) -> tuple[int, str] | None:
        """The first row that has one of the marked cells, and that cell. A dictionary is in order of appearance."""
        if not marked.any():
            return None
        code = int(marked.argmax())
        return self._first_row + int((self._codes == code).argmax()), self._cells[code].as_py()

    def distinct_values(self, mark: str, factors: Mapping[str, float]) -> Floats:
        """NaN where a cell is no number."""
        bare = pc.if_else(self.fits[mark], self._numbers, None)
        bare = pc.replace_substring(pc.replace_substring_regex(bare, f"[{OTHER_MARK[mark]}{GROUPING}]", ""), mark, ".")
        scales = np.array([factors.get(suffix, np.nan) for suffix in self.suffixes.categories])[self.suffixes.codes]
        with np.errstate(over="ignore"):
            values: Floats = pc.cast(bare, pa.float64()).to_numpy(zero_copy_only=False) * scales / (1 + self._halved)
        return np.where(np.isinf(values), np.nan, values)

    def values(self, mark: str, factors: Mapping[str, float]) -> Floats:
        values: Floats = np.append(self.distinct_values(mark, factors), np.nan)[self._codes]
        return values


def finish_all(
    columns: Mapping[str, Numerals], semicolons: bool, where: Where
) -> tuple[dict[str, Floats], CellRemarks]:
    """Each column's values. One that does not show its decimal mark takes that of the others."""
    seen, remarks = {mark for column in columns.values() for mark in column.marks}, CellRemarks()
    elsewhere = seen.pop() if len(seen) == 1 else None
    return {name: column.finish(elsewhere, semicolons, where, remarks) for name, column in columns.items()}, remarks


def _factors(suffixes: set[str]) -> tuple[dict[str, float], str | None]:
    """What each of a column's suffixes multiplies by, and how to say so. One that is left out is a fault."""
    names = {suffix: suffix.strip() for suffix in sorted(suffixes)}
    units = sorted(set(names.values()) - {""})
    if not units:
        return {"": 1.0}, None
    # A column in which every cell ends in " K" is as likely to be in kelvins as in thousands.
    has_one_unit = len(names) == 1 and (units[0] not in SCALES or (len(units[0]) == 1 and units[0] not in names))
    for factors, unit in ((SCALES, ""), (BYTES, " bytes"), (SECONDS, " seconds")):
        if not has_one_unit and all(name in factors for name in names.values()):
            meanings = ", ".join(
                f"1{name} as {factors[name]:,.15g}{unit}" for name in sorted(units, key=factors.__getitem__)
            )
            return {suffix: factors[name] for suffix, name in names.items()}, f"suffixes are read: {meanings}"
    if has_one_unit:
        return dict.fromkeys(names, 1.0), f"the unit {quoted(units[0])} is left off the numbers"
    if all(map(FOOTNOTE.fullmatch, units)):
        return dict.fromkeys(names, 1.0), "flags and footnote marks after the numbers are ignored"
    return {suffix: SCALES[name] for suffix, name in names.items() if name in SCALES} | {"": 1.0}, None


def _split(cell: str) -> tuple[str, str]:
    """A cell's number and suffix, or two empty texts if it has no number."""
    if len(cell) > 64 or not any(map(str.isdecimal, cell)):
        return "", ""
    for pattern, replacement in TIDYING:
        cell = re.sub(pattern, replacement, cell)
    parts = re.match(PARTS, cell, re.ASCII)
    if parts and any(re.match(pattern, parts["number"], re.ASCII) for pattern in NUMBER.values()):
        return parts["number"], (parts["suffix"] or "").strip()
    return "", ""


def _is_known(suffix: str) -> bool:
    return suffix in SCALES or suffix in BYTES or suffix in SECONDS or FOOTNOTE.fullmatch(suffix) is not None
