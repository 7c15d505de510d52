"""Modularity under a degree-preserving null model, since even a sparse random graph has high modularity."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.numba.planted_partition import swap_edges
from nodeloom.runtime.context import RunContext
from nodeloom.tasks.community_detection.effort import WorkPlan, map_with_progress
from nodeloom.tasks.community_detection.local_moving import maximize_modularity
from nodeloom.tasks.community_detection.modularity import VolumeGraph, compute_modularity

MIN_GRAPH_COUNT = 2
MAX_GRAPH_COUNT = 20
SWAPS_PER_EDGE = 1.5  # each of which replaces two edges
MAX_SWAP_ROUNDS = 8  # a dense graph rejects most swaps
HASH_SLOTS_PER_EDGE = 16
MIN_HASH_SLOT_COUNT = 2**14
MIN_NODES_PER_NEIGHBOR = 3  # in a smaller graph, relative to the mean degree of an edge's endpoint
Z_THRESHOLD = 3
MIN_MODULARITY_MARGIN = 0.01
MIN_REDUCED_MARGIN = 0.06  # smaller random graphs are off by up to 0.02, so they do not decide a close case
RANDOM_STREAM = 101


class NullModelComparison(NamedTuple):
    """The highest modularity found in the graph, and its distribution over `graph_count` random graphs."""

    highest_modularity: float
    mean: float
    std: float
    graph_count: int
    sample_size: int | None  # the nodes of each random graph, if it is smaller than the graph

    @property
    def is_significant(self) -> bool:
        return self.highest_modularity - self.mean > max(Z_THRESHOLD * self.std, MIN_MODULARITY_MARGIN)


def compare_with_null_model(
    graph: VolumeGraph, partition: AnyArray, plan: WorkPlan, context: RunContext
) -> NullModelComparison:
    """`partition` is a run of `plan` at resolution 1, as on the random graphs: a better optimizer would find more."""
    observed = compute_modularity(graph, partition)
    graph_count = min(max(plan.null_arc_budget // graph.arc_count, MIN_GRAPH_COUNT), MAX_GRAPH_COUNT)

    def compare_with_degrees(degrees: AnyArray | None) -> NullModelComparison:
        def find_highest_modularity(index: int) -> float:
            rng = context.create_rng(RANDOM_STREAM, index)
            sample = draw_random_graph(graph, degrees, rng)
            return compute_modularity(sample, maximize_modularity(sample, 1, rng, plan.pass_count)[-1])

        samples = np.array(map_with_progress("null model", find_highest_modularity, range(graph_count), context))
        sample_size = None if degrees is None else len(degrees)
        return NullModelComparison(
            observed, float(samples.mean()), float(samples.std(ddof=1)), graph_count, sample_size
        )

    degrees = reduce_degrees(graph, plan.null_arc_budget // MIN_GRAPH_COUNT) if plan.shrinks_null_model else None
    if degrees is not None:
        comparison = compare_with_degrees(degrees)
        if comparison.is_significant and observed - comparison.mean > MIN_REDUCED_MARGIN:
            return comparison
    return compare_with_degrees(None)


def reduce_degrees(graph: VolumeGraph, arc_count: int) -> AnyArray | None:
    """Return the degrees of a graph of about `arc_count` arcs, or None if it would not be much smaller than `graph`.

    The modularity of a sparse random graph depends on its degree distribution, and hardly on its size. Each node stands
    for a run of nodes in the order of degree, and has their mean degree.
    """
    degrees = graph.degrees
    degrees = degrees[degrees > 0]
    min_node_count = MIN_NODES_PER_NEIGHBOR * np.square(degrees).sum() / graph.arc_count
    node_count = int(max(len(degrees) * arc_count / graph.arc_count, min_node_count))
    if 2 * node_count > len(degrees):
        return None
    cumulative = np.r_[0, np.sort(degrees).cumsum()]
    bounds = np.arange(node_count + 1) * len(degrees) // node_count
    means = np.diff(cumulative[bounds]) / np.diff(bounds)
    return np.asarray(np.diff(np.r_[0, means.cumsum()].round()), np.int64)


def draw_random_graph(graph: VolumeGraph, degrees: AnyArray | None, rng: Generator) -> VolumeGraph:
    """Return a random graph with `degrees`, or for None those of `graph`, and with the weights of random edges.

    The swaps remove the self-loops and duplicates that matching the stubs of `degrees` creates, where that is possible.
    """
    node_count = graph.node_count if degrees is None else len(degrees)
    sources = np.arange(node_count, dtype=np.int32).repeat(graph.degrees if degrees is None else degrees)
    if degrees is None:
        is_forward = sources < graph.indices
        endpoints = np.column_stack([sources[is_forward], graph.indices[is_forward]])
        weights = rng.permutation(graph.weights[is_forward])
    else:
        endpoints = rng.permutation(sources)[: len(sources) // 2 * 2].reshape(-1, 2)
        weights = rng.choice(graph.weights, len(endpoints))
    counts = np.zeros(min(max(HASH_SLOTS_PER_EDGE * len(endpoints), MIN_HASH_SLOT_COUNT), 2**32 - 1), np.uint16)
    key = rng.integers(2**63, dtype=np.uint64)
    swap_edges(endpoints, key, MAX_SWAP_ROUNDS, int(SWAPS_PER_EDGE * len(endpoints)), counts)
    is_proper = endpoints[:, 0] != endpoints[:, 1]
    endpoints = endpoints[is_proper]
    coordinates = endpoints.ravel(), endpoints[:, ::-1].ravel()
    return VolumeGraph.from_adjacency(csr_array((weights[is_proper].repeat(2), coordinates), (node_count,) * 2))
