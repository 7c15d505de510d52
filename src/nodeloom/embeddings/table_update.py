"""Updating a table of node vectors on a changed graph, by smoothing it and mapping it back to its coordinates."""

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Int64Array
from nodeloom.backends.numba.intrinsics import allocate_aligned_zeros
from nodeloom.embeddings.changes import GraphChanges
from nodeloom.embeddings.smoothing import ArcMatrix, has_neighbors
from nodeloom.embeddings.spectral import DEGREE_EXPONENT, WHITENING_STRENGTH, fit_spectral_embeddings, set_degree_column
from nodeloom.embeddings.tables import get_padded_width
from nodeloom.embeddings.whitening import (
    compute_ridge_whitening_matrix,
    compute_whitening_matrix,
    factorize_scatter,
    transform_rows,
    use_one_blas_thread,
)
from nodeloom.graph import Graph
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.resources import require_memory

RESET_NORM = 1e-3  # of a reset node's random vector, which matters only if no neighbor has a vector
RESET_HOP_COUNT = 6
RESET_SELF_WEIGHT = 0.3
SELF_WEIGHTS = (0, 0, 1)  # of the hops over the whole graph. Without the last, a bipartite graph's sides would not mix.
MIN_ANCHORS_PER_COLUMN = 4  # with fewer, a linear map could reproduce the old vectors whatever has changed
MAX_ANCHORS_PER_COLUMN = 64
ALIGNMENT_RIDGE = 1e-3
NETWORK_DAMPING = 0.5  # a network's output for a node also moves with the rows of its neighbors


def update_table(
    graph: Graph,
    table: Float32Array,
    changes: GraphChanges,
    context: RunContext,
    *,
    has_degree_column: bool = False,
    is_network_input: bool = False,
) -> Float32Array:
    """Return a row for each node of `graph` in the coordinates of `table`, whose rows are the model's nodes.

    Each row keeps its norm, and a new one gets the median. A node without neighbors gets zeros. The axes'
    variances follow the graph, unless the table `is_network_input`, for which they must stay as in training.
    """
    width = table.shape[1]
    require_memory(4 * 4 * graph.num_nodes * get_padded_width(width), "Train a model with fewer `dimensions`.")
    graph = graph.undirected().simple()
    has_edges = has_neighbors(graph)
    old = changes.select_rows(table)
    norms = np.sqrt(np.einsum("ij,ij->i", old, old))
    is_reset = changes.find_reset_nodes(old) & has_edges
    anchors = np.flatnonzero(has_edges & ~is_reset)
    needs_refit = changes.is_large or len(anchors) < MIN_ANCHORS_PER_COLUMN * width
    anchors = anchors[:: 1 + len(anchors) // (MAX_ANCHORS_PER_COLUMN * width)]
    vectors = allocate_aligned_zeros(*old.shape)
    np.divide(old, np.where(norms, norms, 1)[:, None], out=vectors)
    targets = vectors[anchors]
    transitions = ArcMatrix.from_transitions(graph, context, DEGREE_EXPONENT, keeps_loops=False)
    scratch = allocate_aligned_zeros(*old.shape)
    initialize_reset_rows(vectors, scratch, np.flatnonzero(is_reset), transitions)
    with use_one_blas_thread():
        if needs_refit:
            del scratch
            vectors = fit_spectral_embeddings(graph, width, context, initial=vectors)
            matrix = compute_rotation(vectors[anchors].T @ targets)
            offset = np.zeros(width, np.float32)
        else:
            for self_weight in SELF_WEIGHTS:
                transitions.smooth_table(vectors, scratch, self_weight)
                vectors, scratch = scratch, vectors
            matrix, offset = fit_alignment(vectors[anchors], targets, is_network_input, context)
        transform_rows(vectors, matrix, offset, has_edges, context)
    if has_degree_column:
        set_degree_column(vectors, graph, context)
    vectors *= np.where(norms, norms, np.median(norms[norms > 0]) if norms.any() else 1)[:, None]
    changes.blend_tables(old, vectors, transitions, NETWORK_DAMPING if is_network_input else 1)
    return vectors


def initialize_reset_rows(
    vectors: Float32Array, scratch: Float32Array, nodes: Int64Array, transitions: ArcMatrix
) -> None:
    """Smooth only the rows `nodes`, from a faint random start, so that a new component gets a direction of its own."""
    rng = transitions.context.create_rng(RandomStream.TABLES)
    vectors[nodes] = RESET_NORM * (rng.random((len(nodes), vectors.shape[1]), np.float32) - 0.5)
    transitions = transitions.select_rows(nodes)
    for _ in range(RESET_HOP_COUNT):
        transitions.smooth_table(vectors, scratch, RESET_SELF_WEIGHT)
        vectors[nodes] = scratch[nodes]


def fit_alignment(
    sources: Float32Array, targets: Float32Array, keeps_covariance: bool, context: RunContext
) -> tuple[Float32Array, Float32Array]:
    """Return the matrix and offset that whiten `sources` and rotate them onto `targets`. Both may be overwritten.

    Least squares would shrink the weak axes, a little more with each update.
    """
    source_mean = sources.mean(axis=0)
    sources -= source_mean
    scatter, cross_products = context.map(np.matmul, [sources.T] * 2, [sources, targets])
    if not keeps_covariance:
        whitening = compute_whitening_matrix(scatter, WHITENING_STRENGTH)
        matrix = whitening @ compute_rotation(whitening.T @ cross_products)
        return matrix, -source_mean @ matrix
    target_mean = targets.mean(axis=0)
    targets -= target_mean
    whitening = compute_ridge_whitening_matrix(scatter.astype(np.float64), ALIGNMENT_RIDGE)
    coloring = factorize_scatter((targets.T @ targets).astype(np.float64), ALIGNMENT_RIDGE).astype(np.float32)
    matrix = whitening @ compute_rotation(whitening.T @ cross_products @ coloring) @ coloring.T
    return matrix, target_mean - source_mean @ matrix


def compute_rotation(cross_products: AnyArray) -> Float32Array:
    """Return the orthogonal R that minimizes |X R - Y|, given XᵀY."""
    left, _, right = np.linalg.svd(cross_products.astype(np.float64))
    return np.asarray(left @ right, np.float32)
