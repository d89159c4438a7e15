"""Finds the header among a file's first rows: below any title, above any units, and over one row or several."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from ainode import notes
from ainode.errors import InvalidInput
from ainode.tables.columns import is_id_name, is_time_name
from ainode.tables.numerals import MISSING, looks_like_number
from ainode.tables.roles.header_times import header_times
from ainode.tables.times.dates import MONTH_NUMBERS, looks_like_date

CellRow = list[str]
NumberedRows = dict[int, CellRow]
"""Rows that are not empty, by their position in the file."""
SEARCHED_CELLS = 30
"""The first cells of a row are enough to tell what kind of row it is."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    cells: CellRow
    """The header's own row as it was written, which some exports repeat."""
    start: int
    """How many rows come before the data."""


def find_header(head: list[CellRow]) -> Header:
    """A file may have no header. Then its columns are called `column 1` and so on."""
    rows = _chosen_table(head)
    width = max(map(len, list(rows.values())[len(rows) // 2 :]))
    numbers = list(rows)
    first = _first_data_row(list(rows.values()), width)
    above = {number: rows[number] for number in numbers[:first]}
    fullest = max(map(_count_filled, above.values()), default=0)

    def rank(number: int) -> tuple[bool, ...]:
        row = above[number]
        is_full = _count_filled(row) >= fullest - (not row[0])
        return is_full, any(map(is_time_name, row)), _are_distinct(row), not any(map(looks_like_number, _first(row)))

    at = max(reversed(above), key=rank, default=None)
    if at is None or (fullest == 1 and len(above[at]) == 1 < width):
        return Header([f"column {at + 1}" for at in range(width)], [], numbers[min(first, len(numbers) - 1)])
    levels = _levels(above, at)
    names = _joined([above[number] for number in levels]) if len(levels) > 1 else above[at]
    if names[0] == "#" and len(names) == width + 1:
        names = names[1:]  # A header in a comment, in a file with spaces between its cells.
    units = [number for number in above if number > at and not any(map(_is_value, _first(above[number])))]
    names = [" ".join(name.split()) or f"column {place}" for place, name in enumerate(names, 1)]
    return Header(names, above[at], max([*levels, *units]) + 1)


def is_comment(row: CellRow) -> bool:
    """A line of remarks, or one of those with which InfluxDB describes its columns."""
    return row[0].startswith("#") and (not any(row[1:]) or row[0] in ("#group", "#datatype", "#default"))


def could_be_header(row: CellRow) -> bool:
    """Whether it has several words and no value. After an empty line, such a row starts another table."""
    cells = _first(row)
    return sum(cell.lower() not in MISSING for cell in cells) > 1 and not any(map(_is_value, cells))


def _chosen_table(head: list[CellRow]) -> NumberedRows:
    """A report may hold several tables. This gives the first that has times, or else the longest."""
    tables: list[NumberedRows] = [{}]
    after_break = has_values = False
    for number, cells in enumerate(head):
        row = [cell.strip() for cell in cells]
        if not any(row):
            after_break = True
            continue
        if after_break and has_values and not is_comment(row) and could_be_header(row):
            while is_comment(tables[-1][max(tables[-1])]):
                tables[-1].popitem()
            tables.append({})
            has_values = False
        tables[-1][number] = row
        after_break = is_comment(row)
        has_values = has_values or (not after_break and any(map(_is_value, _first(row))))
    if not tables[0]:
        raise InvalidInput("The file is empty.")
    if len(tables) == 1:
        return tables[0]
    values = [[row for row in map(_first, table.values()) if any(map(looks_like_number, row))] for table in tables]
    dated = [at for at, rows in enumerate(values) if sum(any(map(_is_date, row)) for row in rows) >= 2]
    counted = [at for at, rows in enumerate(values) if sum(looks_like_number(row[0]) for row in rows) >= 3]
    chosen = next(iter(dated + counted), max(range(len(tables)), key=lambda at: len(values[at])))
    if any(len(rows) > 1 for rows in values[:chosen]):
        notes.note(f"Reading the table that starts at line {min(tables[chosen]) + 1}, and not what is above it.")
    return tables[chosen]


def _first_data_row(rows: list[CellRow], width: int) -> int:
    sample = [_first(row) + [""] * SEARCHED_CELLS for row in rows[len(rows) // 2 :][:20]]
    dated = [at for at in range(min(width, 20)) if 2 * sum(_is_date(row[at]) for row in sample) > len(sample)]
    top = max(rows, key=lambda row: _count_filled(row[1:]))

    def is_data(row: CellRow) -> bool:
        if dated:
            return any(_is_date(row[at]) for at in dated if at < len(row)) and _count_filled(row) >= min(2, width)
        if row is top and _names_times(row):
            return False
        # A row for each series may start with many empty cells.
        return any(map(looks_like_number, _first([cell for cell in row if cell.lower() not in MISSING])))

    # A title may hold a date or a number too, but then the header comes right after it.
    kinds = list(map(is_data, rows))
    first = next((at for at in range(len(kinds)) if all(kinds[at : at + 2])), len(kinds))
    return first if any(kinds[first:]) else 1


def _names_times(row: CellRow) -> bool:
    """Whether the numbers in a row are the times of a header, and not values."""
    times = header_times(row)
    if times is None or sum(map(looks_like_number, set(row) - set(times.columns))):
        return False
    if times.unit != "number" or times.word:
        return True
    is_named = not row[0] or is_id_name(row[0]) or is_time_name(row[0])
    return int(times.labels[0]) <= 1 and (is_named or len(times.labels) >= 8)


def _levels(above: NumberedRows, at: int) -> list[int]:
    """The rows that make up the header: the one at `at`, and the neighbours that complete its names."""
    last = max(above)
    names_index = is_time_name(above[last][0]) or is_id_name(above[last][0])
    if last != at and names_index and _count_filled(above[last]) == 1 < len(above[last]):
        # pandas writes a row for each level of the names, and then one with the name of the index.
        return [number for number in above if len(above[number]) == len(above[last]) and number >= last - 3]
    if at - 1 in above and _are_years(above[at - 1]) and any(map(_is_within_year, above[at])):
        return [at - 1, at]
    if _are_distinct(above[at]):
        return [at]
    for levels in ([at - 1, at], [at, at + 1], [at - 2, at - 1, at], [at - 1, at, at + 1]):
        rows = [above.get(number, []) for number in levels]
        if all(any(row[1:]) for row in rows) and _are_distinct(_joined(rows)):
            return levels
    return [at]


def _joined(levels: list[CellRow]) -> CellRow:
    """One name for each column. A merged cell counts for the empty ones beside it, and a constant row not at all."""
    width = max(map(len, levels))
    firsts = [row[0] for row in levels if row[0]] or [""]
    rests = [row[1:] + [""] * (width - len(row)) for row in levels if any(row[1:])]
    rests[:-1] = [list(accumulate(row, _or_previous)) for row in rests[:-1]]
    telling = [row for row in rests if len(set(row)) > 1 or _are_years(["", *row])] or rests[:1]
    names = [" ".join(cells).strip() for cells in zip(*telling, strict=True)]
    return [next(filter(is_time_name, firsts), firsts[-1]), *names]


def _are_years(row: CellRow) -> bool:
    return any(row[1:]) and all(
        len(cell) == 4 and cell.isdecimal() and cell[:2] in ("19", "20") for cell in row[1:] if cell
    )


def _is_within_year(cell: str) -> bool:
    return cell.lower() in (*MONTH_NUMBERS, "q1", "q2", "q3", "q4")


def _are_distinct(row: CellRow) -> bool:
    return len(set(row) - {""}) == _count_filled(row)


def _is_date(cell: str) -> bool:
    return looks_like_date(cell) and not looks_like_number(cell)


def _is_value(cell: str) -> bool:
    return looks_like_number(cell) or looks_like_date(cell)


def _first(row: CellRow) -> CellRow:
    return row[:SEARCHED_CELLS]


def _count_filled(row: CellRow) -> int:
    return sum(map(bool, row))


def _or_previous(previous: str, cell: str) -> str:
    """A merged cell has its text only in its first column."""
    return cell or previous
