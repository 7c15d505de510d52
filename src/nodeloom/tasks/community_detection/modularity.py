"""The graph that the kernels work on, and the modularity of a partition. `partition[node]` is the node's community."""

from math import log
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.numba.communities import (
    WeightedCSR,
    contract_communities,
    filter_internal_edges,
    label_components,
)
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.backends.numba.planted_partition import sum_internal_weights
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import build_adjacency, downcast_indptr, get_csr_indices
from nodeloom.graph.structure import format_weight_hint


class VolumeGraph(NamedTuple):
    """A symmetric adjacency without self-loops, and node volumes that sum to 1.

    A node's volume is its weighted degree in the original graph, which includes any edges that were contracted or
    filtered out. These are plain arrays, since SciPy's validation takes longer than the kernels on a small graph.
    """

    indptr: AnyArray
    indices: AnyArray
    weights: AnyArray
    volumes: AnyArray

    @classmethod
    def from_adjacency(cls, adjacency: csr_array) -> Self:
        return cls.from_arrays(*get_csr_indices(adjacency), adjacency.data)

    @classmethod
    def from_arrays(cls, indptr: AnyArray, indices: AnyArray, weights: AnyArray) -> Self:
        """Scale `weights` to a sum of 1."""
        weights = weights / (weights.sum() or 1)
        volumes = np.zeros(len(indptr) - 1)
        rows = np.flatnonzero(np.diff(indptr))
        volumes[rows] = np.add.reduceat(weights, indptr[rows])
        return cls(indptr, indices, weights, volumes)

    @property
    def node_count(self) -> int:
        return len(self.volumes)

    @property
    def arc_count(self) -> int:
        return len(self.indices)

    @property
    def arrays(self) -> WeightedCSR:
        return self.indptr, self.indices, self.weights

    @property
    def degrees(self) -> AnyArray:
        return np.diff(self.indptr)

    @property
    def has_uniform_weights(self) -> bool:
        return not np.ptp(self.weights)

    def to_adjacency(self) -> csr_array:
        return csr_array((self.weights, self.indices, downcast_indptr(self.indptr)), (self.node_count,) * 2)

    def replace_weights(self, weights: AnyArray) -> Self:
        return self.from_arrays(self.indptr, self.indices, weights)

    def apply_weight_exponent(self, exponent: float) -> Self:
        return self if exponent == 1 or self.has_uniform_weights else self.replace_weights(self.weights**exponent)

    def filter_internal_edges(self, partition: AnyArray) -> Self:
        """Return the graph without the edges between communities."""
        output = self.allocate_arrays(self.node_count)
        filter_internal_edges(self.arrays, partition, output)
        return self.trim_arrays(output, self.volumes)

    def contract(self, partition: AnyArray, min_count: int = 0) -> Self:
        """Return the graph whose nodes are the communities, of which there are at least `min_count`."""
        count = max(int(partition.max()) + 1, min_count)
        output = self.allocate_arrays(count)
        contract_communities(self.arrays, partition, *group_by_key(partition, count), np.full(count, -1), output)
        return self.trim_arrays(output, np.bincount(partition, self.volumes, count))

    def allocate_arrays(self, node_count: int) -> WeightedCSR:
        return np.zeros(node_count + 1, np.int64), np.empty(self.arc_count, np.int32), np.zeros(self.arc_count)

    @classmethod
    def trim_arrays(cls, arrays: WeightedCSR, volumes: AnyArray) -> Self:
        indptr, indices, weights = arrays
        return cls(indptr, indices[: indptr[-1]], weights[: indptr[-1]], volumes)

    def compute_internal_arc_mask(self, partition: AnyArray) -> AnyArray:
        return np.asarray(np.repeat(partition, self.degrees) == partition[self.indices])

    def sum_internal_weights(self, partition: AnyArray) -> AnyArray:
        """Return the weight of the arcs inside each community."""
        sums = np.zeros(partition.max() + 1)
        sum_internal_weights(self.arrays, partition.astype(np.int32, copy=False), sums)
        return sums


def build_volume_graph(graph: Graph) -> VolumeGraph:
    adjacency = build_adjacency(graph.undirected())
    if not adjacency.nnz:
        raise InputError(f"No edge of positive weight joins two nodes.{format_weight_hint(graph)}")
    return VolumeGraph.from_adjacency(adjacency)


def renumber_consecutively(partition: AnyArray) -> AnyArray:
    is_used = np.zeros(partition.max() + 1, bool)
    is_used[partition] = True
    return np.asarray((np.cumsum(is_used, dtype=np.int32) - 1).take(partition))


def renumber_by_size(partition: AnyArray) -> AnyArray:
    """Number the communities by descending size, and then by first member."""
    sizes = np.bincount(partition)
    first_members = np.full(len(sizes), len(partition))
    np.minimum.at(first_members, partition, np.arange(len(partition)))
    return np.asarray(np.argsort(np.lexsort([first_members, -sizes]))[partition])


def split_disconnected(graph: VolumeGraph, partition: AnyArray) -> AnyArray:
    """Return the connected components of each community."""
    components = np.full(graph.node_count, -1, np.int32)
    label_components(graph.arrays, partition, np.empty_like(components), components)
    return components


def compute_internal_fractions(graph: VolumeGraph, partition: AnyArray) -> tuple[float, float]:
    """Return the fraction of the weight that is inside communities, and its expectation in the configuration model."""
    expected = np.square(np.bincount(partition, graph.volumes)).sum()
    return float(graph.sum_internal_weights(partition).sum()), float(expected)


def compute_modularity(graph: VolumeGraph, partition: AnyArray) -> float:
    observed, expected = compute_internal_fractions(graph, partition)
    return observed - expected


def estimate_resolution(graph: VolumeGraph, partition: AnyArray) -> float:
    """Return the logarithmic mean of the two densities, at which modularity equals their likelihood (Newman, 2016)."""
    observed, expected = compute_internal_fractions(graph, partition)
    internal = observed / expected
    external = max(1 - observed, 1e-3) / max(1 - expected, 1e-3)
    return (internal - external) / log(internal / external) if internal > external + 1e-6 else 1.0
