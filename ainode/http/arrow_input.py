"""An Arrow body into a block. Each row is a series, and its columns are the fields that a series has in JSON."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ainode.blocks import Block, Bools, Ids, Ints, Lines, Texts, offsets_of, ranges
from ainode.config import Settings
from ainode.errors import InvalidInput, quoted
from ainode.http.arrow_stream import is_labels, is_list, read_table
from ainode.http.categorical import encoded, lines_named
from ainode.http.columns import Covariate, with_covariates, with_placeholders
from ainode.http.series_input import MAX_ID_LENGTH, at_position, check_id, read_each
from ainode.series import Floats, Series


def read_block(body: bytes | memoryview, settings: Settings, keep_going: bool = False) -> Sequence[Series]:
    """Float64 values in one batch, with no nulls and no covariates, are not copied.

    Whole columns show which rows may be invalid. Only those are read as a `Series`, which words the error. With
    `keep_going`, an invalid row keeps its place in the block, and its error goes into `Block.errors`.
    """
    table = read_table(body, settings).combine_chunks()
    columns = {name: table[name].chunk(0) for name in table.column_names}
    past_lists, future_lists = (_fields(columns.get(name)) for name in ("past_covariates", "future_covariates"))
    texts = _sorted_texts(past_lists, future_lists)
    past, future = _covariates(past_lists, texts), _covariates(future_lists, texts)
    has_labels = any(is_labels(lists.type) for lists in (*past_lists.values(), *future_lists.values()))
    if has_labels and not keep_going and not all(each.lines.lengths.all() for each in future.values()):
        # Here an empty future is left for the route to judge, and only a `Series` can tell it from no future at all.
        return read_rows(table, keep_going)
    block = with_covariates(_targets(columns), past, future)
    doubtful = _doubtful(block, past, future, keep_going)
    for name in past.keys() & future.keys() if has_labels else ():
        # A future that has values must be text if its past is, and must not be otherwise.
        before, ahead = _has_values(past[name], len(block)), _has_values(future[name], len(block))
        doubtful |= ahead & ((before & _is_text(past_lists[name])) != _is_text(future_lists[name]))
    if errors := _errors(table, doubtful, keep_going):
        block = with_placeholders(block, errors)
    if max(len(body), table.get_total_buffer_size()) > 16 * block.num_points:
        # The node counts a request by its points, so the block must not keep much more than those in memory.
        block = block.packed()
    lines = lines_named(block, {name for name, lists in past_lists.items() if is_labels(lists.type)})
    # As in `Series`, a covariate whose past is all missing is not categorical, whatever its column's type.
    return encoded(block, lines[~block.history.take(lines).all_missing()]) if len(lines) else block


def read_rows(table: pa.Table, keep_going: bool) -> list[Series]:
    """The reference for `read_block`: the same series, read one by one."""
    ids = table["id"].to_pylist() if "id" in table.column_names else [None] * len(table)
    return read_each(partial(read_row, table), ids, keep_going)


def _errors(table: pa.Table, doubtful: Bools, keep_going: bool) -> dict[int, InvalidInput]:
    """Why each invalid row is so, by its position. Without `keep_going`, the first error is raised."""
    errors = {}
    for position in np.flatnonzero(doubtful).tolist():
        with at_position(position):
            try:
                series = read_row(table, position)
            except InvalidInput as error:
                if not keep_going:
                    raise
                errors[position] = InvalidInput(error.message, error.field)  # A copy, which holds no traceback.
            else:
                if not keep_going:
                    _refuse_empty_future(series)
    return errors


def read_row(table: pa.Table, position: int) -> Series:
    """One row as a `Series`, which words the error if it is not valid."""
    cells = {name: _cell(table[name][position]) for name in table.column_names}
    values = cells.pop("values")
    check_id(cells.get("id"))
    return Series(() if values is None else values, **cells)


def _cell(cell: pa.Scalar) -> Any:
    if not cell.is_valid:
        return None
    if pa.types.is_struct(cell.type):
        present = {name: each for name, each in cell.items() if each.is_valid}
        return {name: each.as_py() if is_labels(each.type) else _cell(each) for name, each in present.items()}
    if not is_list(cell.type):
        return str(cell.as_py())
    return list(map(_cell, cell.values)) if is_list(cell.type.value_type) else _floats(cell.values)


def _doubtful(block: Block, past: dict[str, Covariate], future: dict[str, Covariate], keep_going: bool) -> Bools:
    """Beside the block's own faults, there are long ids, and future covariates that are empty or have no past."""
    doubtful = block.invalid.copy()
    if block.ids.source is not None:
        doubtful |= pc.utf8_length(block.ids.source).to_numpy(zero_copy_only=False) > MAX_ID_LENGTH
    for name, covariate in future.items():
        has_past = np.isin(covariate.positions, past[name].positions if name in past else [])
        is_empty = (covariate.lines.lengths == 0) & (not keep_going)
        doubtful[covariate.positions[~has_past | is_empty]] = True
    return doubtful


def _has_values(covariate: Covariate, num_series: int) -> Bools:
    """For each series, whether it has the covariate, with a value that is not missing."""
    found = np.zeros(num_series, bool)
    found[covariate.positions] = ~covariate.lines.all_missing()
    return found


def _refuse_empty_future(series: Series) -> None:
    """`Series` allows an empty future covariate, but in a block that would mean that none was given."""
    for name, values in series.future_covariates.items():
        if not len(values):
            problem = f"future covariate {quoted(name)} has 0 points, but must cover the horizon"
            raise series.error(problem, "future_covariates")


def _targets(columns: dict[str, pa.Array]) -> Block:
    values = columns["values"]
    if has_target_axis := is_list(values.type.value_type):
        first_rows, num_targets = _spans(values)
        history = _lines(values.values).take(ranges(first_rows, num_targets))
    else:
        history, num_targets = _lines(values), np.ones(len(values), np.int64)
    # `take` copies the ids, so that they do not keep the body in memory.
    ids = columns["id"].take(np.arange(len(values))).cast(pa.string()) if "id" in columns else None
    salts = _texts(columns["cache_salt"]) if "cache_salt" in columns else None
    axes = np.full(len(values), has_target_axis)
    return Block(history, offsets_of(num_targets), num_targets, axes, ids=Ids(ids), salts=salts)


def _fields(column: pa.StructArray | None) -> dict[str, pa.Array]:
    """Each covariate's column of lists, by name."""
    return {field.name: lists for field, lists in zip(column.type, column.flatten(), strict=True)} if column else {}


def _covariates(fields: dict[str, pa.Array], texts: dict[str, pa.Array]) -> dict[str, Covariate]:
    """A null, of a row's whole struct or of one list, means that the series does not have the covariate.

    A text becomes its place in the covariate's `texts`, so it is the same number in the past and in the future.
    """
    found = {}
    for name, lists in fields.items():
        positions = np.flatnonzero(lists.is_valid().to_numpy(zero_copy_only=False))
        if len(positions):
            values = pc.index_in(lists.values.cast(pa.large_string()), texts[name]) if _is_text(lists) else lists.values
            found[name] = Covariate(positions, Lines(_floats(values), *_spans(lists)).take(positions))
    return found


def _is_text(lists: pa.Array) -> bool:
    return is_labels(lists.type) and lists.type.value_type != pa.bool_()


def _sorted_texts(past: dict[str, pa.Array], future: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """For each covariate that has text, the distinct texts of its past and its future together, in sorted order."""
    columns: dict[str, list[pa.Array]] = {}
    for name, lists in (*past.items(), *future.items()):
        if _is_text(lists):
            columns.setdefault(name, []).append(lists.values.cast(pa.large_string()))
    return {name: pc.unique(pa.chunked_array(each)).drop_null().sort() for name, each in columns.items()}


def _lines(lists: pa.Array) -> Lines:
    return Lines(_floats(lists.values), *_spans(lists))


def _spans(lists: pa.Array) -> tuple[Ints, Ints]:
    """Where each list begins in `lists.values`, and its length. A null list is empty."""
    if pa.types.is_fixed_size_list(lists.type):
        offsets = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    else:
        # An array of no lists need not have offsets at all.
        offsets = lists.offsets.to_numpy().astype(np.int64) if len(lists) else np.zeros(1, np.int64)
    return offsets[:-1], np.diff(offsets) * lists.is_valid().to_numpy(zero_copy_only=False)


def _floats(numbers: pa.Array) -> Floats:
    """Nulls become NaN."""
    return np.asarray(numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _texts(column: pa.Array) -> Texts:
    """Rows with the same text share one Python string."""
    shared = column.cast(pa.string()).fill_null("").dictionary_encode()
    return np.asarray(np.array(shared.dictionary.to_pylist(), object)[shared.indices.to_numpy()])
