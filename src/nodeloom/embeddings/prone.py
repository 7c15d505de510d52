"""ProNE (Zhang, Dong, Wang, Tang and Ding, 2019): a sparse matrix factorization, then a spectral band-pass filter."""

from dataclasses import replace

import numpy as np
from scipy.special import iv

from nodeloom.backends.array_types import Float32Array, Float64Array
from nodeloom.config import ProNE
from nodeloom.embeddings.plan import NOISE_EXPONENT
from nodeloom.embeddings.smoothing import ArcMatrix, has_neighbors
from nodeloom.embeddings.tables import fill_uniform, split_into_row_blocks
from nodeloom.embeddings.whitening import compute_ridge_whitening_matrix, compute_whitening_matrix, use_one_blas_thread
from nodeloom.graph import Graph
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext, split_range
from nodeloom.runtime.resources import require_memory
from nodeloom.sampling.walks import compute_weighted_degrees

OVERSAMPLING = 16  # further columns of the randomized SVD
POWER_ITERATIONS = 5
ORTHOGONALIZATION_RIDGE = 1e-4  # keeps the Cholesky factor of a float32 Gram matrix finite
MIN_PROBABILITY = 1e-30
TABLE_COUNT = 7
MAX_GRAM_BLOCK_COUNT = 8


def fit_prone(graph: Graph, method: ProNE, context: RunContext) -> Float32Array:
    byte_count = TABLE_COUNT * 4 * graph.num_nodes * (method.dimensions + OVERSAMPLING)
    require_memory(byte_count, f"Decrease `dimensions` (currently {method.dimensions}).")
    graph = graph.undirected().simple()
    with use_one_blas_thread():
        vectors = factorize_proximity(graph, method.dimensions, context)
        vectors = apply_band_pass_filter(graph, normalize_l2(vectors), method, context)
        vectors[~has_neighbors(graph)] = 0
        matrix = compute_whitening_matrix(compute_gram_matrix(vectors, context), 0.5)
        return normalize_l2(multiply_by_blocks(vectors, matrix, context))


def factorize_proximity(graph: Graph, dimensions: int, context: RunContext) -> Float32Array:
    """Return U √Σ of the matrix log P(u, v) - log noise(v), whose entries are the arcs, by randomized SVD."""
    transitions = ArcMatrix.from_transitions(graph, context)
    noise = np.bincount(graph.indices, transitions.values, graph.num_nodes) ** NOISE_EXPONENT
    log_noise = np.log(np.maximum(noise / noise.sum(), MIN_PROBABILITY))
    sources = graph.sources()
    degrees = compute_weighted_degrees(graph.indptr, graph.weights)
    log_degrees = np.log(np.where(degrees > 0, degrees, 1))
    log_weights = 0 if graph.weights is None else np.log(graph.weights)
    # The graph is undirected, so the transpose has the same arcs.
    matrix, transposed = (
        replace(transitions, values=(log_weights - log_degrees[rows] - log_noise[columns]).astype(np.float32))
        for rows, columns in ((sources, graph.indices), (graph.indices, sources))
    )
    basis = np.empty((graph.num_nodes, dimensions + OVERSAMPLING), np.float32)
    fill_uniform(basis, basis.shape[1], 1, context)
    for step in [matrix, transposed] * POWER_ITERATIONS:
        basis = step.multiply_table(basis)
        orthogonalizer = compute_ridge_whitening_matrix(compute_gram_matrix(basis, context), ORTHOGONALIZATION_RIDGE)
        basis = multiply_by_blocks(basis, orthogonalizer, context)
    scaled = matrix.multiply_table(basis)  # U Σ, up to a rotation
    rotation = compute_whitening_matrix(compute_gram_matrix(scaled, context), 0.5)
    return multiply_by_blocks(scaled, rotation[:, :dimensions], context)


def apply_band_pass_filter(graph: Graph, vectors: Float32Array, method: ProNE, context: RunContext) -> Float32Array:
    """Return (A + I) (X - g(L) X), where g is the series of the authors' code and A has a mean weight of 1."""
    weights = graph.compute_relative_weights()
    adjacency = replace(ArcMatrix.from_transitions(graph, context), values=weights.astype(np.float32))
    inverse_degrees = (1 / (1 + compute_weighted_degrees(graph.indptr, weights)[:, None])).astype(np.float32)

    def multiply_looped(table: Float32Array) -> Float32Array:
        product = adjacency.multiply_table(table)
        product += table
        return product

    def multiply_shifted_laplacian(table: Float32Array) -> Float32Array:
        product = multiply_looped(table)
        product *= -inverse_degrees
        product += np.float32(1 - method.mu) * table
        return product

    previous = vectors
    current = 0.5 * multiply_shifted_laplacian(multiply_shifted_laplacian(vectors)) - vectors
    filtered = float(iv(0, method.theta)) * previous - 2 * float(iv(1, method.theta)) * current
    for order in range(2, method.terms):
        following = multiply_shifted_laplacian(multiply_shifted_laplacian(current))
        following -= 2 * current + previous
        previous = current
        current = following
        filtered += (-1) ** order * 2 * float(iv(order, method.theta)) * current
    return multiply_looped(vectors - filtered)


def compute_gram_matrix(table: Float32Array, context: RunContext) -> Float64Array:
    blocks = split_range(len(table), min(MAX_GRAM_BLOCK_COUNT, len(split_into_row_blocks(table))))
    return np.asarray(np.sum(context.map(lambda rows: table[rows].T @ table[rows], blocks), axis=0, dtype=np.float64))


def multiply_by_blocks(table: Float32Array, matrix: Float32Array, context: RunContext) -> Float32Array:
    out = np.empty((len(table), matrix.shape[1]), np.float32)
    context.map(lambda rows: np.matmul(table[rows], matrix, out=out[rows]), split_into_row_blocks(table))
    return out
