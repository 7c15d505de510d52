"""Assigning nodes to communities: by k-means on embeddings, and out of sample, where known nodes keep theirs.

In `assign`, `indices` holds each node's index in the training partition `known`, or `UNKNOWN_INDEX`. With
`has_fixed_count`, it adds no community.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.embeddings.embedder import Embedder
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import normalize_rows
from nodeloom.graph.id_lookup import UNKNOWN_INDEX
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.runtime.context import RunContext
from nodeloom.tasks.community_detection.local_moving import merge_new_communities
from nodeloom.tasks.community_detection.modularity import VolumeGraph, renumber_by_size
from nodeloom.tasks.community_detection.resolution import PartitionSearch

MAX_FULL_BATCH_DISTANCES = 2_000_000  # nodes times clusters
RANDOM_STREAM = 102


@dataclass(frozen=True)
class ModularityAssigner:
    resolution: float
    has_fixed_count: bool
    weight_exponent: float = 1

    def assign(
        self, graph: Graph, edges: VolumeGraph, indices: AnyArray, known: AnyArray, context: RunContext
    ) -> AnyArray:
        count = int(known.max()) + 1
        rng = context.create_rng()
        edges = edges.apply_weight_exponent(self.weight_exponent)
        partition = merge_new_communities(edges, add_singletons(indices, known), count, self.resolution, rng)
        if self.has_fixed_count:  # as in training, the rest join any neighbor, and a whole component the smallest
            partition = np.minimum(merge_new_communities(edges, partition, count, 0, rng), count - 1)
        return partition.astype(np.int64)


@dataclass(frozen=True, eq=False)
class CentroidAssigner:
    embedder: Embedder
    community_ids: AnyArray  # one per centroid
    centroids: AnyArray
    has_fixed_count: bool

    @classmethod
    def fit(
        cls, embedder: Embedder, vectors: AnyArray, partition: AnyArray, edges: VolumeGraph, has_fixed_count: bool
    ) -> Self:
        members = np.flatnonzero((edges.degrees > 0) | has_fixed_count)
        community_ids, rows = np.unique_inverse(partition[members])
        averaging = normalize_rows(csr_array((np.ones(len(rows)), (rows, members)), (len(community_ids), len(vectors))))
        return cls(embedder, community_ids, averaging @ normalize_l2(vectors.copy()), has_fixed_count)

    def assign(
        self, graph: Graph, edges: VolumeGraph, indices: AnyArray, known: AnyArray, context: RunContext
    ) -> AnyArray:
        vectors = normalize_l2(self.embedder.predict(graph, context))
        is_informative = vectors.any(axis=1) & (edges.degrees > 0)
        is_assigned = (indices == UNKNOWN_INDEX) & (is_informative | self.has_fixed_count)
        partition = add_singletons(np.where(is_assigned, 0, indices), known)
        offsets = np.square(self.centroids).sum(axis=1) / 2
        nodes = np.flatnonzero(is_assigned)
        for block in iter_row_blocks(len(nodes), len(self.centroids)):
            nearest = (vectors[nodes[block]] @ self.centroids.T - offsets).argmax(axis=1)
            partition[nodes[block]] = self.community_ids[nearest]
        return partition


def add_singletons(indices: AnyArray, known: AnyArray) -> AnyArray:
    """Return the known nodes' communities, and a new community for each other node."""
    return np.where(indices == UNKNOWN_INDEX, known.max() + np.cumsum(indices == UNKNOWN_INDEX), known[indices])


def cluster_embeddings(
    vectors: AnyArray, search: PartitionSearch, k: int | None, context: RunContext
) -> tuple[AnyArray, int]:
    """Return the partition and k. Without `k`, isolated nodes are singletons, and `auto` finds k for the rest."""
    if k is not None:
        return renumber_by_size(run_kmeans(vectors, k, context)), k
    is_connected = search.graph.degrees > 0
    k = len(np.unique(search.refine(search.find_partition(None), None).partition[is_connected]))
    partition = k + np.arange(len(vectors))
    partition[is_connected] = run_kmeans(vectors[is_connected], k, context)
    return renumber_by_size(partition), k


def run_kmeans(vectors: AnyArray, k: int, context: RunContext) -> AnyArray:
    """Cluster unit vectors, since the norm mostly reflects the degree. Equal vectors can give fewer than `k`."""
    from sklearn.cluster import KMeans, MiniBatchKMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    seed = int(context.create_rng(RANDOM_STREAM).integers(2**32))
    if len(vectors) * k <= MAX_FULL_BATCH_DISTANCES:
        model = KMeans(k, n_init=10, random_state=seed)
    else:
        model = MiniBatchKMeans(k, batch_size=max(4096, 4 * k), random_state=seed)
    # Several threads would sum the centroids in any order, so a seeded run would not be reproducible.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return np.asarray(model.fit_predict(normalize_l2(np.array(vectors))))
