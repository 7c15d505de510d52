"""Weights for negatives that keep a hidden edge from being recognized by the degrees that it lowered.

Where degrees are nearly fixed, as in a regular or k-nearest-neighbor graph, a low training degree reveals a hidden
edge. That says nothing about the full graph. Popularity has the opposite sign: hidden edges per node rise with the
degree. So the rate of hidden edges is divided into an isotonic fit on the degree, which is kept as signal if it is
significant, and a residual factor, in proportion to which the endpoints of negatives are sampled.
"""

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.graph import Graph
from nodeloom.graph.pairs import Pairs, to_unweighted_simple_graph
from nodeloom.sampling.pair_space import CandidatePairSpace

DEVIANCE_Z_THRESHOLD = 3
MIN_POPULARITY_DEVIANCE = 12  # the gain of an isotonic fit over a constant, which noise exceeds about once in 100
MIN_WEIGHT = 1e-9  # so that any set of candidates can be sampled from


def compute_endpoint_weights(train_graph: Graph, hidden_edges: Pairs, space: CandidatePairSpace) -> Float64Array:
    """Return `[2, nodes]`: each node's weight as a source and as a target. All are 1 if degrees reveal nothing."""
    graph = to_unweighted_simple_graph(train_graph)
    degrees = graph.undirected().degrees()
    weights = np.ones((2, graph.num_nodes))
    for side in np.unique(space.sides):
        nodes = np.flatnonzero((space.sides == side) & (degrees > 0))
        counts = np.stack([np.bincount(column, minlength=graph.num_nodes)[nodes] for column in hidden_edges.T])
        weights[:, nodes] = fit_residual_factors(degrees[nodes], counts.sum(axis=0), weights[0, nodes])
        if graph.directed:
            for column, endpoints in enumerate((graph.sources(), graph.indices)):
                arc_counts = np.bincount(endpoints, minlength=graph.num_nodes)[nodes]
                weights[column, nodes] *= fit_residual_factors(arc_counts, counts[column], weights[column, nodes])
    return weights


def fit_residual_factors(degrees: Int64Array, hidden_counts: Int64Array, node_weights: Float64Array) -> Float64Array:
    """Return for each node the ratio of the hidden edges at its degree to their isotonic fit.

    The ratios are 1 unless hidden edges lie at lower degrees on average, or the fit has a significant Poisson deviance.
    """
    if not hidden_counts.any():
        return np.ones(len(degrees))
    strata = np.unique_inverse(degrees).inverse_indices
    observed = np.bincount(strata, hidden_counts)
    exposures = np.bincount(strata, node_weights)
    ratios, deviance = compare_counts(observed, exposures * fit_isotonic_rates(observed, exposures))
    constant_ratios, constant_deviance = compare_counts(observed, exposures * observed.sum() / exposures.sum())
    if constant_deviance - deviance < MIN_POPULARITY_DEVIANCE:
        ratios = constant_ratios  # removing only the decreasing part of noise would leave a bias toward high degrees
    is_misfit = deviance > len(observed) + DEVIANCE_Z_THRESHOLD * np.sqrt(2 * len(observed))
    is_decreasing = np.average(degrees, weights=hidden_counts) < np.average(degrees, weights=node_weights)
    return np.asarray(ratios[strata]) if is_misfit or is_decreasing else np.ones(len(degrees))


def compare_counts(observed: AnyArray, expected: AnyArray) -> tuple[Float64Array, float]:
    """Return the ratios and the Poisson deviance of counts with equal sums."""
    ratios = np.divide(observed, expected, out=np.ones(len(observed)), where=expected > 0).clip(MIN_WEIGHT)
    return ratios, float(2 * observed @ np.log(ratios))


def fit_isotonic_rates(counts: AnyArray, exposures: AnyArray) -> Float64Array:
    """Fit non-decreasing values to `counts / exposures` by pooling adjacent violators."""
    blocks: list[AnyArray] = []  # each holds its count, exposure and length
    for block in np.column_stack([counts, exposures, np.ones(len(counts))]):
        while blocks and blocks[-1][0] * block[1] > block[0] * blocks[-1][1]:
            block += blocks.pop()
        blocks.append(block)
    block_counts, block_exposures, lengths = np.transpose(blocks)
    return np.asarray(np.repeat(block_counts / block_exposures, lengths.astype(int)))


def resample_pairs(pairs: Pairs, endpoint_weights: Float64Array, rng: np.random.Generator) -> Pairs:
    weights = endpoint_weights[0, pairs[:, 0]] * endpoint_weights[1, pairs[:, 1]]
    return np.asarray(pairs[sample_columns(weights[None], rng)[0]])


def resample_targets(targets: Int32Array, node_weights: Float64Array, rng: np.random.Generator) -> Int32Array:
    """Resample within each row. The padding stays where it is."""
    is_target = targets != PADDING_INDEX
    is_empty = ~is_target.any(axis=1, keepdims=True)
    columns = sample_columns(node_weights[targets] * is_target + is_empty, rng)
    return np.where(is_target, np.take_along_axis(targets, columns, 1), targets)


def sample_columns(weights: Float64Array, rng: np.random.Generator) -> Int64Array:
    """Return column indices in the shape of `weights`, sampled from each row in proportion to it and shuffled.

    Systematic resampling draws every column of a row with equal weights once.
    """
    row_count, column_count = weights.shape
    cumulative = weights.cumsum(axis=1)
    bounds = np.floor(cumulative / cumulative[:, -1:] * column_count + rng.random((row_count, 1))).astype(int)
    counts = np.diff(bounds.clip(max=column_count), axis=1, prepend=0)
    columns = np.tile(np.arange(column_count), row_count).repeat(counts.ravel())
    return rng.permuted(columns.reshape(weights.shape), axis=1)
