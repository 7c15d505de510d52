"""Converting Python objects (sequences, dicts, arrays, Polars and pandas frames) to columns and tables."""

from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real
from operator import length_hint
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.runtime.concurrency import require_polars
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables import column_names
from nodeloom.tables.column_names import ID_PATTERNS, find_best_matches, find_endpoint_columns
from nodeloom.tables.limits import check_graph_size
from nodeloom.tables.table import Table

EDGE_FORMS = "a data frame, a dict of columns, an array with one row per edge, or (source, target[, weight]) tuples"


def build_series(values: Iterable[Any]) -> pl.Series:
    """Convert text, numbers, times or vectors. Other or mixed values get the Object type, which cannot be an id."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biufU":
        return pl.Series(values)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "Mm":
        return pl.Series(values.astype(f"{values.dtype.kind}8[us]"))
    values = list(values)
    types = set(map(type, values)) - {type(None)}
    if types <= {str}:
        return _build_text_series(values)
    if types and all(issubclass(value_type, bool | np.bool_) for value_type in types):
        return pl.Series([value if value is None else bool(value) for value in values])
    if types == {int} and None not in values and -(2**63) <= min(values) <= max(values) < 2**63:
        return pl.Series(np.array(values, np.int64))
    if all(issubclass(value_type, str) for value_type in types):
        return _build_text_series([value and str(value) for value in values])
    if all(issubclass(value_type, Integral) for value_type in types):
        integers = [None if value is None else int(value) for value in values]
        if all(value is None or -(2**63) <= value < 2**63 for value in integers):
            return pl.Series(integers, dtype=pl.Int64)
        return build_series([None if value is None else str(value) for value in integers])
    if types == {Decimal}:  # from database drivers; text preserves every digit
        return _build_text_series([None if value is None else f"{value:f}" for value in values])
    if all(issubclass(value_type, Real) for value_type in types):
        numbers = pl.Series(np.array(values, np.float64))
        return numbers.fill_nan(None) if None in values else numbers
    matrix = stack_vectors(values)
    if matrix is None:
        return pl.Series(values, dtype=pl.Object)
    vectors = pl.Series(matrix)
    return vectors.zip_with(pl.Series([value is not None for value in values]), vectors.clear(len(values)))


def stack_vectors(values: list[Any]) -> Any:
    """Return numeric vectors of equal length as a matrix, with zeros for None. Return None for any other `values`."""
    first: Any = next((value for value in values if value is not None), None)
    if not (isinstance(first, list | tuple) or getattr(first, "ndim", None) == 1) or not len(first):
        return None
    try:
        zeros = np.zeros_like(np.asarray(first))
        matrix = np.stack([zeros if value is None else np.asarray(value) for value in values])
    except (ValueError, TypeError, RuntimeError):
        return None
    return matrix if matrix.ndim == 2 and matrix.dtype.kind in "biuf" else None


def _build_text_series(values: list[str | None]) -> pl.Series:
    try:
        return pl.Series(values, dtype=pl.String)
    except UnicodeEncodeError as error:
        raise InputError(f"The text {error.object!r} is not valid Unicode. Decode it with its own encoding.") from None


def build_edge_table(edges: Any, origin: str = "edges") -> Table:
    check_graph_size(origin, edge_count=_count_rows(edges))
    if is_column_dict(edges) and find_endpoint_columns(list(edges)):
        columns = _read_dict_columns(edges, origin)
    elif is_frame(edges):
        columns = _read_edge_frame(edges, origin)
    elif isinstance(edges, np.ndarray):
        if edges.ndim != 2 or edges.shape[1] not in (2, 3):
            hint = "Transpose an edge index, and give an adjacency matrix to Graph.from_scipy."
            raise InputError(f"{origin} must have 2 or 3 columns, not the shape {edges.shape}. {hint}")
        columns = [build_series(column) for column in np.asarray(edges).T]
    else:
        columns = [build_series(column) for column in zip(*_validate_edge_rows(edges, origin), strict=True)]
    return Table(origin, columns, text_ids=False)


def build_node_table(nodes: Any, origin: str = "nodes") -> Table:
    check_graph_size(origin, node_count=_count_rows(nodes))
    if is_column_dict(nodes) and find_best_matches(nodes, ID_PATTERNS + column_names.GRAPH_PATTERNS):
        return Table(origin, _read_dict_columns(nodes, origin), text_ids=False)
    if is_frame(nodes):
        return Table(origin, _read_node_frame(nodes), text_ids=False)
    if not _is_collection(nodes) or hasattr(nodes, "columns") or isinstance(nodes, set | frozenset | dict):
        raise InputError(f"{origin} must be a data frame or an ordered sequence of ids, not {type(nodes).__name__}.")
    column = nodes if isinstance(nodes, pl.Series) else build_series(nodes)
    return Table(origin, [column.alias("id")], text_ids=False)


def read_column_dict(values_by_name: dict[str, Any], origin: str) -> Table:
    return Table(origin, _read_dict_columns(values_by_name, origin), text_ids=False)


def build_molecule_table(molecules: Any, origin: str = "molecules") -> Table:
    if is_column_dict(molecules):
        return Table(origin, _read_dict_columns(molecules, origin), text_ids=False)
    if is_frame(molecules):
        return build_node_table(molecules, origin)
    if not _is_collection(molecules) or isinstance(molecules, set | frozenset | dict):
        problem = "must be a data frame, a dict of columns or a sequence of SMILES strings"
        raise InputError(f"{origin} {problem}, not {type(molecules).__name__}.")
    return Table(origin, [build_series(molecules).alias("smiles")], text_ids=False)


def _count_rows(value: Any) -> int:
    """Return the length of a table or a sequence without converting it, or 0 if it has none."""
    column = next(iter(value.values()), ()) if isinstance(value, dict) else value
    return length_hint(column)


def is_frame(value: Any) -> bool:
    """pandas is detected by its attributes, since it need not be installed."""
    return isinstance(value, pl.DataFrame | pl.LazyFrame) or (hasattr(value, "iloc") and hasattr(value, "columns"))


def is_column_dict(value: Any) -> bool:
    """The caller must also check the keys, since a dict of lists may be an adjacency list."""
    return isinstance(value, dict) and all(isinstance(name, str) and _is_collection(value[name]) for name in value)


def _read_dict_columns(values_by_name: dict[str, Any], origin: str) -> list[pl.Series]:
    columns = [
        _convert_pandas_column(name, values) if hasattr(values, "iloc") else build_series(values).alias(name)
        for name, values in values_by_name.items()
    ]
    if len(set(map(len, columns))) > 1:
        lengths = format_name_list([f"{column.name!r} has {len(column):,}" for column in columns])
        raise InputError(f"{origin}: its columns must have equal lengths, but {lengths}.")
    return columns


def _read_frame_columns(frame: Any) -> list[pl.Series]:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        require_polars()
        return frame.lazy().collect().get_columns()
    return [_convert_pandas_column(name, column) for name, column in frame.items()]


def _read_named_index_levels(frame: Any) -> list[pl.Series]:
    """After `groupby` or `set_index`, pandas keeps columns in the index."""
    names = frame.index.names if hasattr(frame, "iloc") else []
    levels = [level for level, name in enumerate(names) if isinstance(name, str) and name not in frame.columns]
    return [_convert_pandas_column(names[level], frame.index.get_level_values(level).to_series()) for level in levels]


def _read_edge_frame(frame: Any, origin: str) -> list[pl.Series]:
    # The first columns of an adjacency matrix would be read as edges. An unnamed 2×2 or 3×3 frame may really be edges.
    if hasattr(frame, "iloc") and frame.index.equals(frame.columns) and list(frame) not in ([], [0, 1], [0, 1, 2]):
        raise InputError(f"{origin}: this is an adjacency matrix. Use Graph.from_scipy(frame, nodes=frame.index).")
    levels = _read_named_index_levels(frame)
    columns = levels + _read_frame_columns(frame)
    if len(levels) == 1 and not find_endpoint_columns([column.name for column in columns]):
        return columns[1:]  # the index only labels the rows
    return columns


def _read_node_frame(frame: Any) -> list[pl.Series]:
    """A pandas index holds the ids, unless it only numbers the rows and a column could hold them."""
    index = getattr(frame, "index", None)
    columns = _read_frame_columns(frame)
    if index is None or index.nlevels > 1 or find_best_matches([column.name for column in columns], ID_PATTERNS[:3]):
        return _read_named_index_levels(frame) + columns
    if index.name is not None or index.dtype.kind not in "iu":
        return [_convert_pandas_column("id", index.to_series()), *columns]
    candidates = [column for column in columns if not find_best_matches([column.name], column_names.NODE_ROLE_PATTERNS)]
    if candidates and _could_be_ids(candidates[0]):
        return columns
    return [_convert_pandas_column("", index.to_series()), *columns]


def _could_be_ids(column: pl.Series) -> bool:
    if column.dtype == pl.Object or (column.dtype.is_float() and (column.drop_nans() % 1 != 0).any()):
        return False
    return 2 * column.n_unique() > len(column)


def _convert_pandas_column(name: Any, column: Any) -> pl.Series:
    values = column.to_numpy()
    if values.dtype == object:  # pandas has several missing-value markers
        values = np.where(column.isna().to_numpy(), np.array(None), values)
    name = name[-1] if isinstance(name, tuple) and name else name  # the last level of a MultiIndex
    return build_series(values).alias(name if isinstance(name, str) else "")


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | PathLike)


def _validate_edge_rows(edges: Any, origin: str) -> list[Any]:
    if not _is_collection(edges) or isinstance(edges, dict):
        raise InputError(f"{origin} must be {EDGE_FORMS}, not {type(edges).__name__}. For a file, use nodeloom.read.")
    # A set's order changes with the hash seed, and the order of the nodes would follow it.
    rows = sorted(edges, key=repr) if isinstance(edges, set | frozenset) else list(edges)
    for row_number, row in enumerate(rows, 1):
        is_sequence = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.ndim == 1)
        if not is_sequence or len(row) not in (2, 3) or len(row) != len(rows[0]):
            raise InputError(f"{origin}, row {row_number}: found {row!r}. Give {EDGE_FORMS}, all of one length.")
    if rows and isinstance(rows[0][-1], dict):
        raise InputError(f"{origin}, row 1: found {rows[0]!r}. For edges with attributes, use Graph.from_networkx.")
    return rows
