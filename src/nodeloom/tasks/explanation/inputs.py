"""The inputs of one node's prediction, and the graph without some of them."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl
from scipy.sparse import issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.column_types import MIN_SPARSE_WIDTH, parse_feature_numbers
from nodeloom.features.words import list_words, remove_words
from nodeloom.graph import EdgeStore, Graph, NodeData
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.id_lookup import lookup_indices
from nodeloom.graph.subgraph import filter_rows_and_arcs
from nodeloom.runtime.formatting import truncate_middle
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.table import Table, cast_to_text

MAX_DETAIL_LENGTH = 40
# A value is removed by averaging over these quantiles of its column. A blank would be imputed with the mean, which a
# tree may treat like the value itself.
REFERENCE_QUANTILES = np.array([1, 7, 3, 5]) / 8
REFERENCE_SAMPLE_SIZE = 2000


@dataclass(frozen=True, eq=False)
class NodeInput:
    """A cell, a word, a neighbor or a column of the node's edges. It is valid in any subgraph with the node."""

    kind: Literal["feature", "word", "neighbor", "edge feature"]
    name: str  # of the column, or the word, or the neighbor's id
    detail: str | None = None  # the cell, the word's column, the neighbor's label, or the edge type
    column_index: int = -1
    table: str | None = None  # None for the node table, "" for the feature matrix, or the name of an edge store
    references: Any = None  # the column's values at `REFERENCE_QUANTILES`, or None if the input is simply left out


def locate_node(graph: Graph, node: int) -> tuple[NodeData, int]:
    """Return the data of the labeled type, and the row of `node` in it."""
    store = graph.labeled_store
    return (graph.node_data, node) if store is None else (store.data, node - store.start)


def list_features(graph: Graph, node: int, text_columns: Container[str]) -> list[NodeInput]:
    """Return the node's cells that have a value, other than the zeros of wide data, and the columns of its edges."""
    data, row = locate_node(graph, node)
    inputs = []
    for index in data.roles.features if row < data.num_listed else ():
        column = data.table.columns[index]
        name = column.name or f"column {index + 1}"
        cell = cast_to_text(column.slice(row, 1))[0]
        if cell is not None and (len(data.roles.features) < MIN_SPARSE_WIDTH or cell not in ("0", "0.0", "false")):
            detail = f"{column[row]:.6g}" if column.dtype.is_float() else truncate_middle(cell, MAX_DETAIL_LENGTH)
            references = None if name.casefold() in text_columns else _select_references(data.table, column)
            inputs.append(NodeInput("feature", name, detail, index, None, references))
    inputs += _list_matrix_features(data, row)
    for store in graph.edge_stores:
        table = store.data.table
        is_visible = _mask_visible_rows(store, data, row)
        for index in store.data.roles.features if _mask_incident_rows(store.rows, node).any() else ():
            name = table.names[index] or f"column {index + 1}"
            references = _select_references(table, table.columns[index].filter(is_visible))
            edge_type = store.name if graph.node_stores else None
            inputs.append(NodeInput("edge feature", name, edge_type, index, store.name, references))
    return inputs


def _mask_visible_rows(store: EdgeStore, data: NodeData, row: int) -> AnyArray:
    """Return the rows of `store` that precede the label time of the node in `row`, or all if either lacks a time."""
    if store.times is None or data.label_time is None:
        return np.ones(len(store.rows), bool)
    return np.asarray(~(store.times >= data.label_time[row]))


def _select_references(table: Table, column: pl.Series) -> pl.Series | None:
    """Return cells of `column` at `REFERENCE_QUANTILES`, in numeric or else alphabetical order."""
    sample = column.gather_every(1 + len(column) // REFERENCE_SAMPLE_SIZE)
    sample = cast_to_text(sample) if sample.dtype == pl.Object else sample
    sample = sample.filter(cast_to_text(sample).is_not_null())
    if not len(sample):
        return None
    parsed = parse_feature_numbers(table, sample)
    if parsed.invalid_count or not len(parsed.valid_values):
        order = cast_to_text(sample).arg_sort().to_numpy()
    else:
        order = np.argsort(parsed.values, kind="stable")[: len(parsed.valid_values)]
    return sample.gather(order[(REFERENCE_QUANTILES * len(order)).astype(int)])


def _list_matrix_features(data: NodeData, row: int) -> list[NodeInput]:
    matrix = data.feature_matrix
    if matrix is None:
        return []
    references = None
    if issparse(matrix.values):
        values = data.matrix[[row]].toarray()[0]
    else:
        sample = matrix.gather_rows(np.r_[row, 0 : data.count : 1 + data.count // REFERENCE_SAMPLE_SIZE])
        values = sample[0]
        ranks = np.outer(REFERENCE_QUANTILES, (~np.isnan(sample[1:])).sum(axis=0)).astype(int)
        references = np.take_along_axis(np.sort(sample[1:], axis=0), ranks, 0).T
    has_value = ~np.isnan(values) & ((values != 0) | (references is not None and matrix.width < MIN_SPARSE_WIDTH))
    return [
        NodeInput(
            "feature",
            f"matrix column {i + 1}",
            f"{values[i]:.6g}",
            i,
            "",
            None if references is None else references[i],
        )
        for i in np.flatnonzero(has_value).tolist()
    ]


def list_text_words(graph: Graph, node: int, text_columns: Container[str]) -> list[NodeInput]:
    """Return the words of the node in `text_columns`, whose names are case-folded."""
    data, row = locate_node(graph, node)
    inputs = []
    for index in data.roles.features if row < data.num_listed else ():
        column = data.table.columns[index]
        name = column.name or f"column {index + 1}"
        if name.casefold() in text_columns:
            words = list_words(cast_to_text(column.slice(row, 1))[0] or "")
            inputs += [NodeInput("word", word, name, index) for word in words]
    return inputs


def list_neighbors(graph: Graph, node: int, training_ids: pl.Series) -> list[NodeInput]:
    """Return the other endpoints of the node's edges, by label, so that adjacent ones seldom cancel when removed."""
    arcs = graph.pack_arcs()
    arcs = arcs.filter(_mask_incident_rows(arcs, node))
    neighbors = np.setdiff1d(np.r_[arcs.sources, arcs.targets], [node])
    ids = graph.ids.gather(neighbors).cast(pl.String)
    data = graph.node_data
    column = data.get_column("label" if "label" in data.roles.indices else "target")
    labels = [None] * len(ids)
    if column is not None and data.num_listed:
        is_known = (lookup_indices(training_ids, ids) >= 0) & (neighbors < data.num_listed)
        cells = cast_to_text(column.gather(neighbors.clip(max=data.num_listed - 1)))
        labels = cells.set(pl.Series(~is_known), None).to_list()
    inputs = [NodeInput("neighbor", name, label) for name, label in zip(ids, labels, strict=True)]
    return sorted(inputs, key=lambda item: item.detail or "")


def remove_inputs(graph: Graph, node: int, inputs: Sequence[NodeInput], reference_index: int) -> Graph:
    """Return `graph` with reference values for the cells, without the words, and without edges to the neighbors."""
    if names := [item.name for item in inputs if item.kind == "neighbor"]:
        is_removed = graph.ids.cast(pl.String).is_in(names).to_numpy()

        def compute_mask(arcs: PackedArcs) -> Any:
            return ~(_mask_incident_rows(arcs, node) & (is_removed[arcs.sources] | is_removed[arcs.targets]))

        graph = filter_rows_and_arcs(graph, compute_mask)
    edge_stores = []
    for store in graph.edge_stores:
        if cells := _get_reference_cells([item for item in inputs if item.table == store.name], reference_index):
            store = replace(store, data=_replace_cells(store.data, _mask_incident_rows(store.rows, node), cells))
        edge_stores.append(store)
    data, row = locate_node(graph, node)
    cells = _get_reference_cells(
        [each for each in inputs if each.kind == "feature" and each.table is None], reference_index
    )
    for index in {item.column_index for item in inputs if item.kind == "word"} - cells.keys():
        words = [item.name for item in inputs if item.kind == "word" and item.column_index == index]
        cells[index] = pl.Series([remove_words(cast_to_text(data.table.columns[index].slice(row, 1))[0], words)])
    if cells:
        data = _replace_cells(data, np.arange(data.num_listed) == row, cells)
    if matrix_inputs := [item for item in inputs if item.table == ""]:
        data = _replace_matrix_values(data, row, matrix_inputs, reference_index)
    if graph.labeled_store is None:
        return replace(graph, node_data=data, edge_stores=tuple(edge_stores))
    node_stores = (replace(item, data=data) if item is graph.labeled_store else item for item in graph.node_stores)
    return replace(graph, node_stores=tuple(node_stores), edge_stores=tuple(edge_stores))


def _get_reference_cells(inputs: Sequence[NodeInput], reference_index: int) -> dict[int, pl.Series]:
    blank = pl.Series([None], dtype=pl.String)
    return {
        item.column_index: blank if item.references is None else item.references.slice(reference_index, 1)
        for item in inputs
    }


def _replace_cells(data: NodeData, row_mask: AnyArray, cells: dict[int, pl.Series]) -> NodeData:
    """Set the rows `row_mask` of each column in `cells` to its single value there."""
    columns = list(data.table.columns)
    indices = np.where(row_mask, len(row_mask), np.arange(len(row_mask)))
    for index, cell in cells.items():
        column = columns[index] if columns[index].dtype == cell.dtype else cast_to_text(columns[index])
        columns[index] = pl.concat([column, cell]).gather(indices)
    return replace(data, table=replace(data.table, columns=columns))


def _replace_matrix_values(data: NodeData, row: int, inputs: Sequence[NodeInput], reference_index: int) -> NodeData:
    assert data.feature_matrix is not None
    values = data.matrix.copy()
    indices = [item.column_index for item in inputs]
    if issparse(values):
        entries = slice(*values.indptr[row : row + 2])
        values.data[entries][np.isin(values.indices[entries], indices)] = 0
        values.eliminate_zeros()
    else:
        values[row, indices] = [item.references[reference_index] for item in inputs]
    return replace(data, feature_matrix=FeatureMatrix(data.feature_matrix.origin, values))


def _mask_incident_rows(rows: PackedArcs, node: int) -> AnyArray:
    return np.asarray((rows.sources == node) | (rows.targets == node))
