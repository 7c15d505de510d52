"""Pair features that compare vectors: embeddings, node features, and their means over neighbors.

No feature changes under a rotation of the embeddings, so trees that were trained on one embedding apply to another.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, issparse

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array, Int64Array
from nodeloom.backends.numba import pair_scores
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.backends.numba.pair_scores import CSRMatrix
from nodeloom.backends.numba.sparse import weighted_sum
from nodeloom.backends.scratch import get_scratch_array
from nodeloom.features.node_rows import NodeRows
from nodeloom.features.scaling import normalize_rows_l2
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import (
    build_adjacency,
    get_csr_indices,
    multiply_sparse_dense,
    normalize_rows,
    normalize_symmetric,
)
from nodeloom.graph.neighborhoods import list_outgoing_arcs
from nodeloom.graph.pairs import Pairs, to_unweighted_simple_graph
from nodeloom.graph.unit_norm import normalize_l2

PairFeatureFunction = Callable[[Pairs], AnyArray]
NodeMatrix = Any  # a dense array or a csr_array with one row per node

SMOOTHING_HOPS = (0, 2, 6)  # after which node features are compared
MAX_NODES_PER_SORTED_KEY = 32  # beyond which a comparison sort is faster than counting over all nodes


def order_by_node(nodes: Int32Array, node_count: int) -> Int64Array:
    if len(nodes) * MAX_NODES_PER_SORTED_KEY < node_count:
        return np.argsort(nodes, kind="stable")
    return group_by_key(np.ascontiguousarray(nodes), node_count)[1]


def list_neighbor_graphs(graph: Graph) -> list[Graph]:
    """Return the simple graph of successors and, if directed, that of predecessors. `graph` has no self-loop."""
    successors = graph.simple()
    if not graph.directed:
        return [successors]
    reverse = successors.to_scipy().T.tocsr()
    indptr, indices = get_csr_indices(reverse)
    return [successors, replace(successors, indptr=indptr, indices=indices, weights=reverse.data)]


def average_neighbor_vectors(graph: Graph, vectors: NodeRows, nodes: Int32Array) -> Float32Array:
    """Return the weighted mean of the neighbors' `vectors` for each of `nodes`, scaled to unit norm."""
    arcs, offsets = list_outgoing_arcs(graph, nodes)
    rows = np.arange(len(nodes)).repeat(np.diff(offsets))
    weights = np.ones(len(arcs)) if graph.weights is None else graph.weights[arcs]
    weights = (weights / np.bincount(rows, weights)[rows]).astype(np.float32)
    table, columns = vectors.locate_rows(graph.indices[arcs])
    means = np.empty((len(nodes), table.shape[1]), np.float32)
    weighted_sum(offsets, columns, weights[:, None].copy(), table, means, 0, len(nodes))
    return normalize_l2(means)


def compare_embeddings(vectors: NodeRows, successors: NodeRows, predecessors: NodeRows, pairs: Pairs) -> Float32Array:
    """Return the columns of `build_similarity_features`."""
    lefts = [rows.locate_rows(pairs[:, 0]) for rows in (vectors, successors)]
    rights = [rows.locate_rows(pairs[:, 1]) for rows in (vectors, predecessors)]
    products = np.empty((4, len(pairs)), np.float32)
    endpoints = np.empty((len(pairs), 2), np.int32)
    for index, column in enumerate(products):
        left, endpoints[:, 0] = lefts[index % 2]
        right, endpoints[:, 1] = rights[index // 2]
        pair_scores.compute_dense_dots(left, right, endpoints, column)
    return products.T


def build_similarity_features(matrix: NodeMatrix, adjacency: csr_array, directed: bool) -> list[PairFeatureFunction]:
    """Cosine similarities among the endpoints, the mean of the source's successors and of the target's predecessors.

    The means matter under heterophily: a buyer resembles a product's other buyers, not the product.
    """

    def average_neighbors(adjacency: csr_array) -> NodeMatrix:
        weights = normalize_rows(adjacency)
        return to_unit_norm(weights @ nodes if issparse(nodes) else multiply_sparse_dense(weights, nodes))

    nodes = to_unit_norm(matrix)
    successors = average_neighbors(adjacency)
    predecessors = average_neighbors(csr_array(adjacency.T)) if directed else successors
    return [build_dot_product_feature(left, right) for right in (nodes, predecessors) for left in (nodes, successors)]


def build_dot_product_feature(left: NodeMatrix, right: NodeMatrix) -> PairFeatureFunction:
    """The dot product of the source's row of `left` and the target's row of `right`."""
    if issparse(left):
        operands = [(*get_csr_indices(matrix), matrix.data.astype(np.float32, copy=False)) for matrix in (left, right)]
        fill = partial(fill_sparse_dot_products, operands[0], operands[1], left.shape[1])
    else:
        left = np.ascontiguousarray(left, np.float32)
        fill = partial(pair_scores.compute_dense_dots, left, np.ascontiguousarray(right, np.float32))

    def compute_products(pairs: Pairs) -> Float32Array:
        products = np.empty(len(pairs), np.float32)
        fill(pairs, products)
        return products

    return compute_products


def fill_sparse_dot_products(left: CSRMatrix, right: CSRMatrix, width: int, pairs: Pairs, out: Float32Array) -> None:
    """Only the shorter row is read for each pair, so a hub's long row is read once."""
    sources, targets = pairs.T
    is_left_longer = left[0][sources + 1] - left[0][sources] >= right[0][targets + 1] - right[0][targets]
    row = get_scratch_array("dense row", (width,), np.float32)
    cases = [(left, right, pairs, is_left_longer), (right, left, pairs[:, ::-1].copy(), ~is_left_longer)]
    for longer, shorter, endpoints, mask in cases:
        if len(indices := mask.nonzero()[0]):
            order = indices[order_by_node(endpoints[indices, 0], len(longer[0]))]
            pair_scores.compute_sparse_dots(longer, shorter, endpoints, order, row, out)


def to_unit_norm(matrix: NodeMatrix) -> NodeMatrix:
    return normalize_rows_l2(matrix) if issparse(matrix) else normalize_l2(np.array(matrix, np.float32))


def build_smoothed_similarity_features(features: AnyArray, graph: Graph) -> Iterator[PairFeatureFunction]:
    """The cosine similarity of propagated node features, which compares the endpoints' neighborhoods."""
    adjacency = build_adjacency(to_unweighted_simple_graph(graph).undirected())
    propagation = normalize_symmetric(adjacency + eye_array(graph.num_nodes))
    smoothed = to_unit_norm(features - features.mean(axis=0))
    for hop_count in range(max(SMOOTHING_HOPS) + 1):
        if hop_count in SMOOTHING_HOPS:
            normalized = to_unit_norm(smoothed)
            yield build_dot_product_feature(normalized, normalized)
        smoothed = multiply_sparse_dense(propagation, smoothed)
