"""Guards against feature columns that hold an outcome: known only where the label is, or a restatement of it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.column_types import parse_feature_numbers
from nodeloom.features.constant_outcomes import PROBE_ROW_COUNT, is_constant_outcome, select_training_rows
from nodeloom.features.encoders import TableEncoder
from nodeloom.graph.attributes import NodeData
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics, create_notes
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.resources import require_memory
from nodeloom.tables.labels import parse_labels
from nodeloom.tables.matrix import FeatureMatrix, iter_row_chunks
from nodeloom.tables.numbers import nullify_missing
from nodeloom.tables.table import Table, cast_to_text, pad_column

MIN_STRAY_ROW_COUNT = 2  # so many rows without any feature, or this fraction, are stray ids rather than queries
MAX_STRAY_FRACTION = 0.005
MIN_CHANCE_PROBABILITY = 0.05  # that all rows to predict are blank, at the rate of the training rows
MAX_COMPARED_ROWS = 2000
MIN_COMPARED_PAIRS = 15
MAX_UNEXPLAINED_VARIANCE = 0.1  # of the target, below which one column counts as predicting it


def select_rows_to_predict(is_labeled: AnyArray, subsets: pl.Series | None) -> AnyArray:
    """Return the unlabeled rows marked `test`, or else all unlabeled rows, or else the labeled rows marked `test`."""
    is_test = np.zeros(len(is_labeled), bool) if subsets is None else subsets.eq_missing("test").to_numpy()
    masks = is_test & ~is_labeled, ~is_labeled, is_test
    return np.flatnonzero(next((mask for mask in masks if mask.any()), is_test))


def is_blank(cells: pl.Series) -> bool:
    """Return whether there are `cells`, and each is empty or spells a missing value."""
    return len(cells) > 0 and not (nullify_missing(cells[:PROBE_ROW_COUNT]).count() or nullify_missing(cells).count())


def is_blank_on_rows(table: Table, column: pl.Series, rows: AnyArray) -> bool:
    """Return whether `column` has values, but none in `rows`. A shared category such as `none` is a value."""
    if not is_blank(column.gather(rows[:PROBE_ROW_COUNT])) or not is_blank(column.gather(rows)) or is_blank(column):
        return False
    text = cast_to_text(column)
    is_category = text.clone().scatter(rows, None).is_in(text.gather(rows).drop_nulls().implode()).any()
    return not is_category or parse_feature_numbers(table, column).is_mostly_valid


def drop_blank_columns(
    data: NodeData, rows: AnyArray, noun: str, groups: AnyArray | None = None
) -> tuple[NodeData, Diagnostics]:
    """Return `data` without the feature columns that are blank on all of `rows`, the examples to predict.

    A column stays if its blanks say nothing: `rows` are a few without any feature, or labeled rows are often blank too.
    An outcome that holds one default value on `rows` is left out as well. There, rows with equal `groups` count once.
    """
    table = data.table
    columns = {index: pad_column(table.columns[index], data.count) for index in data.roles.features}
    if not len(rows) or _are_stray_rows(data, columns.values(), rows):
        return data, ()
    # Columns of one name go together, since a model finds the second of them by its position among those.
    names = {column.name or index for index, column in columns.items() if _is_outcome_column(data, column, rows)}
    blank = [index for index, column in columns.items() if (column.name or index) in names]
    names = {
        column.name or index for index, column in columns.items() if is_constant_outcome(data, column, rows, groups)
    }
    constant = [index for index, column in columns.items() if (column.name or index) in names and index not in blank]
    matrix, matrix_columns = _clear_outcome_matrix_columns(data, rows)
    listed = [*map(table.format_column, blank), *(f"matrix column {index + 1}" for index in matrix_columns)]
    diagnostics = describe_blank_columns(format_name_list(listed), noun) if listed else ()
    if constant:
        message = (
            f"left out, as an outcome that varies in training but has one value for every {noun} to predict: "
            + format_name_list(list(map(table.format_column, constant)))
        )
        diagnostics += (Diagnostic("features", message, is_warning=True),)
    if not diagnostics:
        return data, ()
    roles = replace(data.roles, features=tuple(sorted(columns.keys() - {*blank, *constant})))
    return replace(data, roles=roles, feature_matrix=matrix), diagnostics


def _are_stray_rows(data: NodeData, columns: Iterable[pl.Series], rows: AnyArray) -> bool:
    if len(rows) > max(MIN_STRAY_ROW_COUNT, MAX_STRAY_FRACTION * data.num_listed):
        return False
    if (matrix := data.feature_matrix) is not None:
        is_dense = isinstance(matrix.values, np.ndarray)
        if not (np.isnan(matrix.gather_rows(rows)).all() if is_dense else data.matrix[rows].nnz == 0):
            return False
    return all(is_blank(column.gather(rows)) for column in columns)


def _is_outcome_column(data: NodeData, column: pl.Series, rows: AnyArray) -> bool:
    """The markers of a missing label count as blank, since a second outcome is likely to use the same."""
    markers = data.roles.missing_labels
    if any(markers) and is_blank(parse_labels(column.gather(rows[:PROBE_ROW_COUNT]), markers)):
        column = parse_labels(column, markers)
    if not is_blank_on_rows(data.table, column, rows):
        return False
    training_cells = column.gather(select_training_rows(data, rows, MAX_COMPARED_ROWS))
    return not is_blank_by_chance(nullify_missing(training_cells).is_null(), rows)


def is_blank_by_chance(is_training_blank: Any, rows: AnyArray) -> bool:
    return bool((is_training_blank.sum() / max(len(is_training_blank), 1)) ** len(rows) >= MIN_CHANCE_PROBABILITY)


def _clear_outcome_matrix_columns(data: NodeData, rows: AnyArray) -> tuple[FeatureMatrix | None, list[int]]:
    """Return the matrix with NaN throughout each column that has only NaN in `rows`, and those columns."""
    matrix = data.feature_matrix
    if matrix is None or not isinstance(matrix.values, np.ndarray):
        return matrix, []
    is_missing = np.ones(matrix.width, bool)
    for chunk in iter_row_chunks(len(rows), matrix.width):
        is_missing &= np.isnan(matrix.gather_rows(rows[chunk])).all(axis=0)
        if not is_missing.any():
            return matrix, []
    is_training_missing = np.isnan(matrix.gather_rows(select_training_rows(data, rows, MAX_COMPARED_ROWS))).T
    indices = [i for i in np.flatnonzero(is_missing).tolist() if not is_blank_by_chance(is_training_missing[i], rows)]
    if len(indices) in (0, matrix.width):
        return None if indices else matrix, indices
    require_memory(8 * matrix.values.size, f"Remove column {indices[0] + 1} of {matrix.origin}, which is an outcome.")
    values = np.array(matrix.values)
    values[:, indices] = np.nan
    return replace(matrix, values=values), indices


def describe_blank_columns(names: str, noun: str) -> Diagnostics:
    return create_notes("features", f"left out, as blank for every {noun} to predict: {names}")


def list_complete_columns(table: Table, listed_count: int | None, encoder: TableEncoder) -> tuple[str, ...]:
    """Return the columns of `encoder` with no empty cell in the first `listed_count` rows of `table`."""
    names = set(encoder.names)
    columns = (column[:listed_count] for column in table.columns if column.name in names)
    return tuple(
        column.name
        for column in columns
        if not (column.fill_nan(None) if column.dtype.is_float() else column).has_nulls()
    )


def require_values(table: Table, encoder: TableEncoder, complete_columns: Iterable[str]) -> None:
    """Raise `InputError` if a column that had no missing value in training has nothing else in `table`."""
    # For models that store no `complete_columns`, the absence of a missing indicator says the same.
    names = {*complete_columns, *(each.name for each in encoder.one_hot_encoders if not each.has_missing_indicator)}
    if not any(scaler.has_missing_indicator for scaler in encoder.scalers):
        names.update(name for name, _ in encoder.numeric_columns)
    categories = {each.name: each.values for each in encoder.one_hot_encoders}
    columns = {column.name.casefold(): column for column in table.columns} | {each.name: each for each in table.columns}
    blank_names = []
    for name in filter(names.__contains__, encoder.names):
        column = columns.get(name, columns.get(name.casefold()))
        if column is not None and is_blank(column) and not cast_to_text(column).is_in(categories.get(name, ())).any():
            blank_names.append(repr(name))
    if blank_names:
        raise table.make_error(
            f"every row is blank in {format_name_list(blank_names)}, which had a value in every row in training. "
            "Fill in the values, or train again without them."
        )


def warn_of_predictive_columns(table: Table, encoder: TableEncoder, rows: AnyArray, y_true: Any) -> Diagnostics:
    """Name each dense column of `encoder` whose `rows` alone determine the encoded targets `y_true`."""
    if len(rows) <= MIN_COMPARED_PAIRS:
        return ()
    used_names = set(encoder.names) - set(encoder.sparse_columns) - {each.name for each in encoder.text_encoders}
    sample = np.random.default_rng(0).permutation(len(rows))[:MAX_COMPARED_ROWS]  # shuffled, to break ties at random
    y_true = csr_array(y_true[sample])
    columns = (column.gather(rows[sample]) for column in table.columns if column.name in used_names)
    names = [repr(column.name) for column in columns if predicts_target(table, column, y_true)]
    if not names:
        return ()
    message = (
        f"the label follows almost exactly from {'each of ' if len(names) > 1 else ''}{format_name_list(names)} alone. "
        "If such a column is not known before the label is, leave it out with `ignore`"
    )
    return (Diagnostic("features", message, is_warning=True),)


def predicts_target(table: Table, column: pl.Series, y_true: csr_array) -> bool:
    """Return whether rows that are adjacent in the order of `column` have nearly the same `y_true`."""
    parsed = parse_feature_numbers(table, column)
    values = cast_to_text(column).rank("dense").fill_null(0).to_numpy() if parsed.invalid_count else parsed.values
    order = np.argsort(values, kind="stable")
    pairs = np.c_[order[:-1], order[1:]]
    is_tie = np.equal(*values[pairs].T)
    if parsed.invalid_count or is_tie.mean() >= 0.5:  # categories and codes have no meaningful order
        pairs = pairs[is_tie]
    if len(pairs) < max(MIN_COMPARED_PAIRS, len(values) / 3):
        return False
    left, right = (y_true[rows] for rows in pairs.T)
    variance = left.power(2).sum() / len(pairs) - np.square(left.mean(axis=0)).sum()
    return bool((left - right).power(2).sum() / (2 * len(pairs)) < MAX_UNEXPLAINED_VARIANCE * variance - 1e-6)
