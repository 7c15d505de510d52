"""Validating ids and edge endpoints, and mapping them to node indices."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config import ReadOptions
from nodeloom.tables import column_names
from nodeloom.tables.table import Table, find_first_true

IndexArray = NDArray[np.int32]

BIPARTITE_PREFIXES = ("left:", "right:")
ENDPOINT_ROLES = ("source", "target")
MIN_VALUE_BY_DIGIT_COUNT = np.array([0, 0, *(10**power for power in range(1, 11))])
MAX_MANUAL_ID_COUNT = 100_000  # more ids than this were not typed by hand, and are not checked for typing errors


def read_id_column(table: Table, index: int, role: str) -> pl.Series:
    """Return column `index` as String or Int64, without missing values. The ids of a file are always String."""
    column = table.get_column(index)
    subject = f"the {role} ({table.format_column(index)})"
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise table.make_error(f"{subject} must be all text or all integers. Convert it to text.")
    if column.dtype.is_float():
        column = column.fill_nan(None)
    if column.dtype.is_numeric() and (integers := column.cast(pl.Int64, strict=False)).eq_missing(column).all():
        column = integers
    if column.dtype != pl.Int64 or table.text_ids:
        column = column.cast(pl.String)
    is_blank = column.is_null() | (column == "") if column.dtype == pl.String else column.is_null()
    if (row := find_first_true(is_blank)) is not None:
        raise table.make_error(f"{subject} is blank. Fill it in or remove the row.", row)
    if table.multiline and (row := find_first_true(column.str.contains("\n", literal=True))) is not None:
        raise table.make_error(f"the {role} spans several lines. Remove the stray quote or the line break.", row)
    if table.spreadsheet:
        # Excel converts names such as SEPT2 to dates, and keeps 15 digits of a number. Both can merge distinct ids.
        is_date = column.str.contains(r"^\d{4}-\d\d-\d\d$")
        is_converted = column.str.contains(r"^\d(\.\d+)?E\+\d\d$") | (is_date & (not is_date.all()))
        if (row := find_first_true(is_converted)) is not None:
            problem = f"the {role} is {column[row]!r}, as Excel has converted it to a date or a rounded number."
            hint = "Format the column as text and enter it again, or save the sheet as CSV."
            raise table.make_error(f"{problem} {hint}", row)
    return column


def concat_ids(columns: list[pl.Series]) -> pl.Series:
    has_text = any(column.dtype == pl.String for column in columns)
    return pl.concat([(column.cast(pl.String) if has_text else column).alias("id") for column in columns])


def factorize_values(values: pl.Series, order: NDArray[np.uint32] | None = None) -> tuple[pl.Series, IndexArray]:
    """Return the distinct values by first appearance and each value's index among them, visiting rows in `order`."""
    codes = _compute_codes(values)
    if order is not None:
        codes = codes[order]
    first_row_by_code = np.full(int(codes.max()) + 1, len(codes), np.uint32)
    np.minimum.at(first_row_by_code, codes, np.arange(len(codes), dtype=np.uint32))
    first_rows = np.sort(first_row_by_code[first_row_by_code < len(codes)])
    index_by_code = np.empty(len(first_row_by_code), np.int32)
    index_by_code[codes[first_rows]] = np.arange(len(first_rows))
    return values.gather(first_rows if order is None else order[first_rows]), index_by_code[codes]


def _compute_codes(values: pl.Series) -> NDArray[np.uint32]:
    """Return small integers that are equal where `values` are. Threads assign them, so they may vary between runs."""
    if values.dtype == pl.Int64 and values.is_between(0, min(4 * len(values), 2**31)).all():
        return values.cast(pl.UInt32).to_numpy()
    text = values.cast(pl.String)
    # Most large graphs have small integers as ids, which parse several times faster than they hash.
    if text[0].isdigit() and not (parsed := text.cast(pl.UInt32, strict=False)).has_nulls():
        integers = parsed.to_numpy()
        min_values = MIN_VALUE_BY_DIGIT_COUNT.take(text.str.len_bytes().to_numpy(), mode="clip")
        if integers.max() < 4 * len(integers) and (integers >= min_values).all():  # 007 and +7 are not 7
            return integers
    return text.cast(pl.Categorical(pl.Categories.random())).to_physical().to_numpy()


def factorize_endpoints(table: Table, column_indices: tuple[int, int]) -> tuple[pl.Series, list[IndexArray]]:
    """Return the ids by first appearance, and the node indices of the sources and of the targets."""
    columns = [table.columns[index] for index in column_indices]
    needs_validation = table.multiline or any(column.has_nulls() for column in columns)
    if table.interned_ids and table.interned_ids.endpoint_columns == column_indices and not needs_validation:
        ids = table.interned_ids.ids
        endpoints = [column.to_numpy() for column in columns]
    else:
        is_integer = all(table.get_column(index).dtype.is_integer() for index in column_indices)
        input_table = replace(table, text_ids=False) if is_integer else table  # only distinct ids become text, below
        roles = zip(column_indices, ENDPOINT_ROLES, strict=True)
        ids, endpoints = _factorize_interleaved([read_id_column(input_table, index, role) for index, role in roles])
        ids = ids.cast(pl.String) if table.text_ids else ids
    if table.bipartite:
        sided = [pl.Series(2 * nodes.astype(np.int64) + side) for side, nodes in enumerate(endpoints)]
        keys, endpoints = _factorize_interleaved(sided)
        ids = pl.Series("id", BIPARTITE_PREFIXES).gather(keys % 2) + ids.cast(pl.String).gather(keys // 2)
    return ids, endpoints


def factorize_column(table: Table, index: int, role: str) -> tuple[pl.Series, IndexArray]:
    """Return the distinct ids of one column by first appearance, and each row's index among them."""
    column = table.columns[index]
    interned = table.interned_ids
    if interned and index in interned.endpoint_columns and not (table.multiline or column.has_nulls()):
        codes, indices = factorize_values(column.cast(pl.Int64))
        return interned.ids.gather(codes), indices
    is_integer = table.get_column(index).dtype.is_integer()  # then only the distinct ids become text
    ids, indices = factorize_values(
        read_id_column(replace(table, text_ids=False) if is_integer else table, index, role)
    )
    return ids.cast(pl.String) if table.text_ids else ids, indices


def _factorize_interleaved(columns: list[pl.Series]) -> tuple[pl.Series, list[IndexArray]]:
    order = np.arange(2 * len(columns[0]), dtype=np.uint32).reshape(2, -1).T.ravel()
    ids, indices = factorize_values(concat_ids(columns), order)
    return ids, [indices[0::2], indices[1::2]]


def check_endpoints(
    table: Table, column_indices: tuple[int, int], ids: pl.Series, endpoints: list[IndexArray], options: ReadOptions
) -> None:
    """Raise `InputError` for endpoints that would silently create the wrong nodes."""
    if ids.dtype == pl.String and table.text_ids:
        check_missing_endpoints(table, ids, endpoints)
        check_scientific_notation(table, ids)
        _check_float_formatted_ids(table, column_indices[0], ids, *endpoints)
        _check_float_formatted_ids(table, column_indices[1], ids, *reversed(endpoints))
        if options.target is None and len(ids) <= MAX_MANUAL_ID_COUNT:
            _check_target_lists(table, column_indices[1], ids, *endpoints)


def check_scientific_notation(table: Table, ids: pl.Series) -> None:
    """Raise `InputError` if `ids` has one integer in two notations, as R writes the double 100000 as 1e+05."""
    if ids.dtype != pl.String:
        return
    candidates = ids.filter(ids.str.contains("+", literal=True))
    candidates = candidates.filter(candidates.str.contains(r"^\d(\.\d+)?[eE]\+\d\d$"))
    if candidates.is_empty():
        return
    integers = candidates.cast(pl.Float64).cast(pl.Int64, strict=False).cast(pl.String)
    if (index := find_first_true(integers.is_in(ids.implode()))) is not None:
        problem = f"the ids {candidates[index]!r} and {integers[index]!r} are one number, but would be two nodes."
        raise table.make_error(f"{problem} Write all ids as integers, in R after options(scipen = 99).")


def check_missing_endpoints(table: Table, ids: pl.Series, endpoints: list[IndexArray]) -> None:
    """All edges with a missing endpoint would meet in one hub. Among non-numeric ids, NA may be a real id."""
    is_missing = ids.is_in(column_names.MISSING_ID_TOKENS)
    if not is_missing.any():
        return
    other_ids = ids.filter(~is_missing).cast(pl.Float64, strict=False)
    if other_ids.has_nulls() or other_ids.n_unique() <= 2:
        is_missing = ids.is_in(column_names.INVALID_ID_TOKENS)
    if (node := find_first_true(is_missing)) is not None:
        row = int(((endpoints[0] == node) | (endpoints[1] == node)).argmax())
        raise table.make_error(f"{ids[node]!r} stands for a missing endpoint. Fill it in or remove the row.", row)


def _check_float_formatted_ids(table: Table, index: int, ids: pl.Series, nodes: IndexArray, others: IndexArray) -> None:
    """pandas writes 7 as 7.0 in a column that once had a missing value, which would duplicate every node."""
    if ids[int(nodes[0])].endswith(".0") and ids[int(others[0])].isdigit():
        float_ids = ids.gather(np.unique(nodes))
        duplicates = float_ids.filter(float_ids.str.strip_suffix(".0").is_in(ids.gather(np.unique(others)).implode()))
        if float_ids.str.contains(r"^\d+\.0$").all() and len(duplicates) > 1:
            problem = f"has {duplicates[0]!r} where the other endpoint has {duplicates[0][:-2]!r}."
            hint = "Write both as integers, in pandas with astype(int)."
            raise table.make_error(f"{table.format_column(index)} {problem} {hint}")


def _check_target_lists(table: Table, index: int, ids: pl.Series, sources: IndexArray, targets: IndexArray) -> None:
    """Surveys and mail programs put all targets of a row in one cell, such as `a; b` or `['a', 'b']`."""
    has_separator = ids.str.contains("[,;|]").to_numpy()
    if not has_separator.any() or has_separator[sources].any():
        return
    items = ids.filter(has_separator).str.extract_all("[^,;|]+")
    items = items.list.eval(pl.element().str.replace_all(r"""^[\s'"\[\]]+|[\s'"\[\]]+$""", ""))
    items = items.list.filter(pl.element() != "")
    id_set = set(ids)
    known_counts = np.array([len(cell) if cell <= id_set else 0 for cell in map(set, items.to_list())])
    has_several = known_counts > 1
    # A cell such as `0;` or `0;0` holds one target, so it is evidence neither for nor against a column of lists.
    if has_several.sum() > max(1, (known_counts != 1).sum() / 2):
        node = int(np.flatnonzero(has_separator)[has_several.argmax()])
        hint = f'List one edge per row, or use `target="{index + 1}"` if that is one id.'
        raise table.make_error(f"{ids[node]!r} looks like several targets. {hint}", int((targets == node).argmax()))
