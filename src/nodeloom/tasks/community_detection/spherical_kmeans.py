"""Spherical k-means that infers the number of clusters. scikit-learn's k-means takes a second to import."""

import numpy as np
from numpy.random import Generator

from nodeloom.backends.array_types import AnyArray
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.tasks.community_detection.modularity import renumber_consecutively

MAX_CLUSTER_COUNT = 24
MIN_MERGE_COSINE = 0.18  # the centroids of unrelated clusters have a cosine of 0 or less, since the data is centered
INITIAL_ITERATIONS = 4
FINAL_ITERATIONS = 8


def sum_by_cluster(vectors: AnyArray, clusters: AnyArray) -> AnyArray:
    return np.asarray(np.eye(clusters.max() + 1, dtype=np.float32)[clusters].T @ vectors)


def assign_to_centroids(vectors: AnyArray, sums: AnyArray) -> AnyArray:
    """Return each vector's cluster by cosine. Clusters without a member are dropped."""
    return renumber_consecutively((vectors @ normalize_l2(sums.copy()).T).argmax(axis=1))


def run_lloyd(vectors: AnyArray, clusters: AnyArray, iteration_count: int) -> AnyArray:
    for _ in range(iteration_count):
        clusters = assign_to_centroids(vectors, sum_by_cluster(vectors, clusters))
    return clusters


def draw_centroids(vectors: AnyArray, rng: Generator) -> AnyArray:
    """Return `MAX_CLUSTER_COUNT` rows by k-means++."""
    distances = np.full(len(vectors), 2.0)
    rows = []
    for _ in range(MAX_CLUSTER_COUNT):
        cumulative = distances.cumsum()
        rows.append(cumulative.searchsorted(rng.random() * cumulative[-1]))
        distances = np.minimum(distances, (1 - vectors @ vectors[rows[-1]]).clip(1e-9))
    return vectors[rows]


def cluster_unit_vectors(vectors: AnyArray, k: int | None, rng: Generator) -> AnyArray:
    """Find too many clusters, and merge the most similar two until none are similar, or at most `k` remain."""
    clusters = run_lloyd(vectors, assign_to_centroids(vectors, draw_centroids(vectors, rng)), INITIAL_ITERATIONS)
    while clusters.max() >= (k or 1):
        sums = sum_by_cluster(vectors, clusters)
        centroids = normalize_l2(sums.copy())
        cosines = centroids @ centroids.T
        np.fill_diagonal(cosines, -np.inf)
        first, second = divmod(int(cosines.argmax()), len(cosines))
        if k is None and cosines[first, second] < MIN_MERGE_COSINE:
            break
        sums[first] += sums[second]
        clusters = assign_to_centroids(vectors, np.delete(sums, second, axis=0))
    return run_lloyd(vectors, clusters, FINAL_ITERATIONS)
