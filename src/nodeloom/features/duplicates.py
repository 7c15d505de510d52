"""Hashes that are equal for copies of a graph or of a node, whatever their ids and the order of their rows."""

from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array, issparse

from nodeloom.backends.array_types import AnyArray, Int64Array
from nodeloom.features.graph_inputs import GraphInputs
from nodeloom.features.local_structure import UNDIRECTED_COLUMN_COUNT
from nodeloom.features.weisfeiler_lehman import (
    ITERATION_COUNT,
    Colors,
    compute_arc_colors,
    find_discrete_columns,
    hash_rows,
    hash_segments,
    hash_splitmix64,
)
from nodeloom.graph import Graph
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.runtime.formatting import format_count
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.table import cast_to_text

MIN_GROUP_COUNT = 10  # fewer groups cannot be divided into folds
MAX_MEAN_COPY_COUNT = 10  # nodes that are equal more often are values of a category, not repeated records
MAX_QUERY_SAMPLE_SIZE = 10_000
MAX_COLUMN_SAMPLE_SIZE = 100_000
MIN_NAMED_FRACTION = 0.5
MIN_RECORD_WIDTH = 4  # columns that must be equal for records that differ in one more to be copies
MAX_COMPARED_CELLS = 20_000_000
MIN_WARNING_FRACTION = 0.01  # of the held-out examples. A smaller overlap is a note.


def hash_graphs(inputs: GraphInputs) -> Int64Array:
    """Return Weisfeiler-Lehman hashes `[3, graphs]`, from coarse to fine.

    The first ignores the columns in which copies may differ: see `select_type_columns`. The last also covers edge
    directions and the graph table's features. Isomorphic graphs always have equal hashes. Other graphs rarely do,
    which only makes a split coarser.
    """
    edge_features = inputs.edge_features if inputs.weights is None else np.c_[inputs.edge_features, inputs.weights]
    colors = compute_final_colors(inputs, inputs.node_features, inputs.sparse_features, edge_features)
    directed = inputs.structure_features[:, UNDIRECTED_COLUMN_COUNT:]
    fine = hash_segments(~colors + hash_rows(directed), inputs.node_offsets) + hash_rows(inputs.graph_features)
    hashes = [hash_segments(colors, inputs.node_offsets), fine]
    is_edge = (inputs.sources <= inputs.targets) | inputs.directed
    node_columns = select_type_columns(inputs.node_features, inputs.graph_indices)
    edge_columns = select_type_columns(edge_features[is_edge], inputs.graph_indices[inputs.sources[is_edge]])
    sparse_features = inputs.sparse_features
    rows, columns = sparse_features.nonzero()
    if not has_repeats(inputs.graph_indices[rows], columns):
        sparse_features = sparse_features[:, :0]
    selected = inputs.node_features[:, node_columns], sparse_features, edge_features[:, edge_columns]
    originals = inputs.node_features, inputs.sparse_features, edge_features
    if any(part.shape != original.shape for part, original in zip(selected, originals, strict=True)):
        colors = compute_final_colors(inputs, *selected)
    return np.stack([hash_segments(colors, inputs.node_offsets), *hashes]).view(np.int64)


def compute_final_colors(
    inputs: GraphInputs, node_features: AnyArray, sparse_features: csr_array, edge_features: AnyArray
) -> Colors:
    """Return each node's color after the last iteration, whatever the directions of the edges."""
    arc_colors = compute_arc_colors(inputs, edge_features)
    colors = hash_splitmix64(hash_rows(node_features) + hash_matrix_rows(sparse_features))
    colors += hash_rows(inputs.structure_features[:, :UNDIRECTED_COLUMN_COUNT])
    for _ in range(ITERATION_COUNT):
        refined = hash_splitmix64(~colors) + hash_segments(colors[inputs.sources] + arc_colors, inputs.indptr)
        if inputs.directed:
            np.add.at(refined, inputs.sources, hash_splitmix64(colors[inputs.targets] + arc_colors))
        colors = hash_splitmix64(refined)
    return colors


def select_type_columns(features: AnyArray, graph_indices: AnyArray) -> Int64Array:
    """Return the columns that say what kind a node or an edge is. `graph_indices` are those of the rows, sorted.

    The others are continuous, such as coordinates; or number or name the rows of each graph; or are constant within
    each graph, such as a batch.
    """
    columns = []
    indicators = []  # of one-hot values that occur once per graph. They are names if nearly every row has one.
    sample = features[:MAX_COLUMN_SAMPLE_SIZE]
    graph_indices = graph_indices[:MAX_COLUMN_SAMPLE_SIZE]
    for index in find_discrete_columns(features):
        values = sample[:, index]
        if not np.diff(values)[np.diff(graph_indices) == 0].any():
            continue
        is_indicator = np.isin(values, (0, 1)).all()
        rows = np.flatnonzero(values) if is_indicator else slice(None)
        if has_repeats(graph_indices[rows], values[rows]):
            columns.append(index)
        elif is_indicator:
            indicators.append(index)
    are_names = bool(indicators) and sample[:, indicators].any(axis=1).mean() > MIN_NAMED_FRACTION
    return np.array(columns if are_names else sorted(columns + indicators), np.int64)


def has_repeats(graph_indices: AnyArray, values: AnyArray) -> bool:
    """Return whether some graph has one of `values` twice."""
    return bool(pl.DataFrame({"graph": graph_indices, "value": values}).n_unique() < len(values))


def group_graphs(hashes: Int64Array, rows: AnyArray) -> Int64Array:
    """Return the coarsest row of `hash_graphs` by which the graphs `rows` form enough groups, or else the finest."""
    return np.asarray(next((row for row in hashes if len(np.unique(row[rows])) >= MIN_GROUP_COUNT), hashes[-1]))


def group_nodes(graph: Graph, train: AnyArray, queried: AnyArray) -> Colors | None:
    """Return a hash per node that is equal for copies, or None if a plain random split of `train` is representative.

    It is, if the `queried` nodes have a copy in `train` about as often as the training nodes themselves do.
    """
    queried = queried[:: 1 + len(queried) // MAX_QUERY_SAMPLE_SIZE]
    hashes = hash_node_features(graph, np.r_[train, queried])
    for uses_structure in (False, True):
        if uses_structure:
            hashes += hash_neighborhoods(graph)
        counts = np.unique_counts(hashes[train]).counts
        if len(counts) == len(train):
            break
        copied_fraction = counts[counts > 1].sum() / len(train)
        if len(queried):
            is_biased = np.isin(hashes[queried], hashes[train]).mean() < copied_fraction / 2
        else:
            is_biased = len(counts) * MAX_MEAN_COPY_COUNT >= len(train)
        if is_biased and len(counts) >= MIN_GROUP_COUNT:
            return hashes
    return None


def find_copied_nodes(graph: Graph, train: AnyArray, held_out: AnyArray) -> AnyArray:
    """Return whether each of `held_out` has both the features and the neighborhood of a node in `train`."""
    hashes = hash_node_features(graph, np.r_[train, held_out])
    is_copy = np.isin(hashes[held_out], hashes[train])
    if not is_copy.any() or len(np.unique(hashes[train])) * MAX_MEAN_COPY_COUNT < max(len(train), 20):
        return np.zeros(len(held_out), bool)
    hashes += hash_neighborhoods(graph)
    return np.isin(hashes[held_out], hashes[train])


def describe_overlap(is_copy: AnyArray, noun: str) -> Diagnostics:
    """Report how many examples of a given held-out set, named `noun`, are copies of one that the model has seen."""
    if not is_copy.any():
        return ()
    message = (
        f"the given split overlaps: of {format_count(len(is_copy), noun)}, {is_copy.sum():,} duplicate an example that "
        "the model was fitted on, so the scores may be optimistic"
    )
    return (Diagnostic("split", message, is_warning=bool(is_copy.mean() >= MIN_WARNING_FRACTION)),)


def hash_node_features(graph: Graph, nodes: AnyArray) -> Colors:
    """Hash the features of `nodes`, except columns that name or number them or their copies. Other nodes get 0."""
    data = graph.node_data
    hashes = np.zeros(graph.num_nodes, np.uint64)
    columns = data.features.columns
    can_omit_column = len(columns) > MIN_RECORD_WIDTH and len(columns) * len(nodes) <= MAX_COMPARED_CELLS
    row_hashes = np.zeros(len(nodes), np.uint64)
    column_hashes = []
    distinct_column_count = 0  # of features in which all nodes differ
    for index, column in enumerate(columns):
        cells = column.gather(nodes)
        text = cast_to_text(cells)
        if text.n_unique() == len(text):
            if not parse_numbers(data.features, cells).is_fractional:
                continue
            distinct_column_count += 1
        if distinct_column_count > can_omit_column:
            hashes[nodes] = nodes
            return hashes
        cell_hashes = hash_splitmix64(text.hash().to_numpy() + np.uint64(index))
        row_hashes += cell_hashes
        column_hashes += [cell_hashes] if can_omit_column else []
    if len(column_hashes) > MIN_RECORD_WIDTH:
        row_hashes = omit_replicate_column(row_hashes, column_hashes)
    if matrix := data.feature_matrix:
        is_sparse = issparse(matrix.values)
        for rows in iter_row_blocks(len(nodes), 64 if is_sparse else matrix.width):
            values = data.matrix[nodes[rows]] if is_sparse else matrix.gather_rows(nodes[rows])
            row_hashes[rows] += hash_matrix_rows(values)
    hashes[nodes] = row_hashes
    return hashes


def omit_replicate_column(row_hashes: Colors, column_hashes: list[Colors]) -> Colors:
    """Return `row_hashes`, the sum of `column_hashes`, without a column that alone separates otherwise equal rows.

    Among independent columns, omitting any one merges some rows by chance, so this one must merge far more.
    """
    distinct_count = len(np.unique(row_hashes))
    merged_counts = np.array([distinct_count - len(np.unique(row_hashes - hashes)) for hashes in column_hashes])
    second, first = np.argsort(merged_counts)[-2:]
    is_replicate = merged_counts[first] > max(distinct_count / 10, 10 * merged_counts[second])
    return np.asarray(row_hashes - column_hashes[first]) if is_replicate else row_hashes


def hash_matrix_rows(matrix: Any) -> Colors:
    """Return a random linear function, modulo 2**64, of the float32 bits in each row of a dense or CSR `matrix`."""
    bits = (matrix.data if issparse(matrix) else matrix).astype(np.float32).view(np.uint32).astype(np.uint64)
    rows = csr_array((bits, matrix.indices, matrix.indptr), matrix.shape) if issparse(matrix) else bits
    return np.asarray(rows @ hash_splitmix64(np.arange(matrix.shape[1], dtype=np.uint64)))


def hash_neighborhoods(graph: Graph) -> Colors:
    """Return each node's Weisfeiler-Lehman color in the unlabeled graph, with no temporary array of all arcs."""
    colors = hash_splitmix64(graph.degrees().astype(np.uint64))
    for _ in range(ITERATION_COUNT):
        refined = ~colors
        for arcs, sources in graph.iter_arc_chunks():
            np.add.at(refined, sources, colors[graph.indices[arcs]])
            if graph.directed:
                np.add.at(refined, graph.indices[arcs], colors[sources])
        colors = hash_splitmix64(refined)
    return colors
