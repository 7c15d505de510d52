"""FastRP (Chen, Sultan, Tian, Chen and Skiena, 2019): a sparse random projection of the transition matrix's powers."""

import numpy as np

from nodeloom.backends.array_types import Float32Array
from nodeloom.config import FastRP
from nodeloom.embeddings.smoothing import ArcMatrix, has_neighbors
from nodeloom.embeddings.tables import fill_uniform
from nodeloom.graph import Graph
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.resources import require_memory
from nodeloom.sampling.walks import compute_weighted_degrees

NONZERO_FRACTION = 1 / 3  # of the projection's entries (Achlioptas, 2003)
MIN_SPARSE_DIMENSIONS = 64  # with fewer, the projection is dense, since a whole row could be zero


def fit_fastrp(graph: Graph, method: FastRP, context: RunContext) -> Float32Array:
    """Return Σ `hop_weights`[k - 1] × unit(Pᵏ L R), for the transition matrix P and L = degree ** `degree_exponent`."""
    hint = f"Decrease `dimensions` (currently {method.dimensions})."
    require_memory(4 * 4 * graph.num_nodes * method.dimensions, hint)
    graph = graph.undirected().simple()
    power = create_projection(graph.num_nodes, method.dimensions, context)
    degrees = compute_weighted_degrees(graph.indptr, graph.compute_relative_weights())
    power *= (np.maximum(degrees, 1e-12) ** method.degree_exponent).astype(np.float32)[:, None]
    transitions = ArcMatrix.from_transitions(graph, context)
    vectors = np.zeros_like(power)
    for weight in method.hop_weights:
        power = transitions.multiply_table(power)
        if weight:
            term = normalize_l2(power.copy())
            term *= weight
            vectors += term
    vectors[~has_neighbors(graph)] = 0
    return vectors


def create_projection(node_count: int, dimensions: int, context: RunContext) -> Float32Array:
    """Return random entries of -1, 0 and 1."""
    uniform = np.empty((node_count, dimensions), np.float32)
    fill_uniform(uniform, dimensions, (dimensions / 3) ** 0.5, context)  # from -1 to 1
    threshold = 1 - NONZERO_FRACTION if dimensions >= MIN_SPARSE_DIMENSIONS else 0
    return np.subtract(uniform >= threshold, uniform < -threshold, out=uniform, dtype=np.float32)
