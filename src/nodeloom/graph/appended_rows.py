"""Appending rows to the columns of a node or edge table, whose new values may have other data types."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config.errors import InputError
from nodeloom.graph.attributes import NodeData
from nodeloom.runtime.formatting import format_count
from nodeloom.tables.dates import holds_dates
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.table import Table, cast_to_text, create_null_column

MAX_CHUNK_COUNT = 32  # appending a chunk copies nothing, but many chunks are slow to read


def concat_columns(old: pl.Series, new: pl.Series) -> pl.Series:
    """Return both columns in one data type, which is text unless both are numeric, temporal or vectors."""
    if old.dtype == pl.Null:  # no job reads it
        return create_null_column(old.name, len(old) + len(new))
    if not new.count():
        old = cast_to_text(old) if old.dtype == pl.Object else old
        new = old.clear(len(new))
    kinds = ("is_numeric", "is_temporal", "is_nested")
    if old.dtype.is_nested() and new.dtype.is_nested():
        new = new.cast(old.dtype, strict=False)
    elif old.dtype != new.dtype and not any(getattr(old.dtype, kind)() & getattr(new.dtype, kind)() for kind in kinds):
        old = old if old.dtype == pl.String else cast_to_text(old)
        new = cast_to_text(new)
    if old.dtype == new.dtype:
        return pl.concat([old, new], rechunk=old.n_chunks() >= MAX_CHUNK_COUNT)
    return pl.concat([old.to_frame("cell"), new.to_frame("cell")], how="vertical_relaxed").to_series().alias(old.name)


def build_added_data(data: NodeData, columns: Mapping[int, pl.Series], row_count: int, origin: str) -> NodeData:
    """Return `row_count` rows in the layout of `data`. `columns` is by column index, and the others are blank."""
    added = [
        columns[index].alias(column.name) if index in columns else create_null_column(column.name, row_count)
        for index, column in enumerate(data.table.columns)
    ]
    return NodeData(row_count, Table(origin, added, text_ids=False), data.roles)


def _append_table(table: Table, added: Table) -> Table:
    columns = [concat_columns(old, new) for old, new in zip(table.columns, added.columns, strict=True)]
    return replace(table, columns=columns)


def append_edge_data(data: NodeData, added: NodeData) -> NodeData:
    """Times are stored as parsed, since the new ones may have another format."""
    count = data.count + added.count
    if not data.table.columns:
        return replace(data, count=count)
    if data.time is None or added.time is None:
        return replace(data, count=count, table=_extend_lines(_append_table(data.table, added.table)))
    index = data.roles.indices["time"]
    table = _append_table(_replace_times(data.table, index, data.time), _replace_times(added.table, index, added.time))
    indices = {role: position for role, position in data.roles.indices.items() if role != "time of day"}
    grown = replace(data, count=count, table=_extend_lines(table), roles=replace(data.roles, indices=indices))
    vars(grown)["time"] = np.concatenate([data.time, added.time])  # fills the cache, so that no row is parsed again
    return grown


def _replace_times(table: Table, index: int, times: NDArray[np.float64]) -> Table:
    column = table.columns[index]
    if column.dtype in (pl.Float64, pl.Datetime("us")):
        return table
    if holds_dates(column):
        parsed = pl.Series(column.name, np.rint(times * 1e6), nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("us"))
    else:
        parsed = pl.Series(column.name, times, nan_to_null=True)
    return replace(table, columns=[*table.columns[:index], parsed, *table.columns[index + 1 :]])


def _extend_lines(table: Table) -> Table:
    """Number the appended rows on from the last line, so that rows can be selected together with their lines."""
    if table.lines is None or not len(table.lines):
        return replace(table, lines=None)
    added = pl.int_range(1, table.num_rows - len(table.lines) + 1, eager=True) + table.lines[-1]
    return replace(table, lines=concat_columns(table.lines, added.cast(table.lines.dtype)))


def append_node_data(data: NodeData, old_ids: pl.Series, added: NodeData) -> NodeData:
    """Return `data` with the rows `added`. The nodes that its table did not list get blank rows before those."""
    table = data.table
    if table.columns:
        unlisted = old_ids[data.num_listed :]
        id_columns = {data.roles.indices["id"]: unlisted} if "id" in data.roles.indices else {}
        if len(unlisted):
            table = _append_table(table, build_added_data(data, id_columns, len(unlisted), table.origin).table)
        table = _extend_lines(_append_table(table, added.table))
    return replace(extend_node_data(data, added.count, added.feature_matrix), table=table)


def extend_node_data(data: NodeData, added_count: int, added: FeatureMatrix | None = None) -> NodeData:
    """Return `data` with `added_count` further nodes, whose values are missing except for the matrix `added`."""
    matrix = data.feature_matrix
    if added is not None:
        if matrix is None or added.values.shape != (added_count, matrix.width):
            expected = "none" if matrix is None else f"the shape {(added_count, matrix.width)}"
            problem = f"`features` has the shape {added.values.shape}, for {format_count(added_count, 'new node')}"
            raise InputError(f"{problem}. The graph's feature matrix requires {expected}.")
        matrix = FeatureMatrix(matrix.origin, _stack_matrices(data.matrix, added.values))
    elif matrix is not None and matrix.row_indices is not None:
        missing_row = matrix.values.shape[0]
        matrix = replace(matrix, row_indices=np.pad(matrix.row_indices, (0, added_count), constant_values=missing_row))
    graph_ids = None if data.graph_ids is None else data.graph_ids.extend_constant(None, added_count)
    return replace(data, count=data.count + added_count, feature_matrix=matrix, graph_ids=graph_ids)


def _stack_matrices(old: Any, new: Any) -> Any:
    if isinstance(old, np.ndarray):
        return np.concatenate([old, new if isinstance(new, np.ndarray) else new.toarray()], dtype=old.dtype)
    from scipy.sparse import csr_array, vstack

    return vstack([old, csr_array(new, dtype=old.dtype)], format="csr")
