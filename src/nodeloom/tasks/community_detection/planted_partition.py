"""The degree-corrected planted partition model: a density inside each community, and one between them all.

Modularity assumes one density for all communities and equal prior sizes, so it splits the large communities of a graph
or merges the small ones. This model makes neither assumption.
"""

import numpy as np
from numpy.random import Generator
from scipy.special import gammaln, rel_entr

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.numba.planted_partition import (
    COLUMN_COUNT,
    INTERNAL,
    LOG_SIZE,
    PENALTY,
    REWARD,
    SIZE,
    VOLUME,
    Gaussians,
    merge_communities,
    reassign_nodes,
)
from nodeloom.tasks.community_detection.modularity import VolumeGraph, renumber_consecutively

MIN_MERGE_GAIN = 8.0  # in nats. Description length alone merges small communities that are distinct.
NOISE_TABLE_SIZE = 4096
NO_GAUSSIANS = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.float32)


class DescriptionLength:
    """Scores partitions of one graph. A heavy edge counts as one edge, whose weight is encoded separately."""

    def __init__(self, graph: VolumeGraph) -> None:
        self.unweighted = graph.apply_weight_exponent(0)
        self.is_connected = graph.degrees > 0
        self.standardized: VolumeGraph | None = None  # its weights are the z-scores of the log weights
        if not graph.has_uniform_weights:
            log_weights = np.log(graph.weights.clip(1e-300))
            self.standardized = graph._replace(weights=(log_weights - log_weights.mean()) / (log_weights.std() + 1e-6))

    def compute_gain(self, partition: AnyArray) -> float:
        """Return the nats that `partition` saves in encoding the edges, minus those that encode `partition` itself.

        Unlike modularity, this is comparable across resolutions, and gains nothing from communities that fit noise.
        """
        edge_count = self.unweighted.arc_count / 2
        observed = self.unweighted.sum_internal_weights(partition)
        expected = np.bincount(partition, self.unweighted.volumes) ** 2
        distributions = (np.append(weights, 1 - weights.sum()).clip(1e-12) for weights in (observed, expected))
        edge_gain = edge_count * rel_entr(*distributions).sum() if observed.sum() > expected.sum() else 0
        sizes = np.bincount(partition, self.is_connected)
        sizes = sizes[sizes > 0]
        node_count = sizes.sum()
        size_cost = gammaln(node_count) - gammaln(len(sizes)) - gammaln(node_count - len(sizes) + 1)
        membership_cost = gammaln(node_count + 1) - gammaln(sizes + 1).sum() - gammaln(len(sizes) + 1)
        density_cost = np.log1p(edge_count * observed).sum() / 2
        weight_gain = self.compute_weight_gain(partition, float(observed.sum()))
        return float(edge_gain + weight_gain - size_cost - membership_cost - density_cost)

    def compute_weight_gain(self, partition: AnyArray, internal_fraction: float) -> float:
        """Return the nats saved if the weights are log-normal, and higher inside communities than between them."""
        variance = internal_fraction * (1 - internal_fraction)
        if self.standardized is None or variance < 1e-10:
            return 0.0
        covariance = max(self.standardized.sum_internal_weights(partition).sum(), 0) / self.standardized.arc_count
        return float(-self.standardized.arc_count / 4 * np.log1p(-min(covariance**2 / variance, 0.999)))


def build_community_table(graph: VolumeGraph, partition: AnyArray) -> AnyArray:
    table = np.zeros((partition.max() + 1, COLUMN_COUNT))
    table[:, INTERNAL] = graph.sum_internal_weights(partition)
    table[:, VOLUME] = np.bincount(partition, graph.volumes)
    table[:, SIZE] = np.bincount(partition)
    table[:, LOG_SIZE] = np.log(table[:, SIZE].clip(1))
    return table


def estimate_background_density(table: AnyArray, edge_count: float) -> float:
    """Return the density between communities, relative to the configuration model."""
    observed = 1 - table[:, INTERNAL].sum()
    expected = 1 - np.square(table[:, VOLUME]).sum()
    return float(max(observed, 1 / edge_count) / max(expected, 1 / edge_count))


def update_densities(table: AnyArray, edge_count: float) -> None:
    """Set the rewards and penalties. Each density has a prior of one edge at the mean internal density."""
    background = estimate_background_density(table, edge_count)
    expected = np.square(table[:, VOLUME])
    inverse_mean_density = expected.sum() / max(table[:, INTERNAL].sum(), 1 / edge_count)
    densities = (edge_count * table[:, INTERNAL] + 1) / (edge_count * expected + inverse_mean_density)
    densities = densities.clip(background)
    table[:, REWARD] = 2 * edge_count * np.log(densities / background)
    table[:, PENALTY] = 2 * edge_count * (densities - background)


def sample_partition(
    graph: VolumeGraph, partition: AnyArray, sweep_count: int, rng: Generator, gaussians: Gaussians = NO_GAUSSIANS
) -> AnyArray:
    """Run Gibbs sweeps from `partition`, take each node's majority community, and finish with a greedy sweep.

    Sampling dissolves the communities that fit noise, in which greedy moves are stuck. With `gaussians`, node
    features count as evidence beside the edges.
    """
    edge_count = graph.arc_count / 2
    partition = partition.copy()
    table = build_community_table(graph, partition)
    is_active = np.ones(graph.node_count, bool)
    scratch = np.zeros(len(table)), np.empty(graph.node_count, np.int32)

    def run_sweep(table: AnyArray, partition: AnyArray, noise: AnyArray) -> None:
        update_densities(table, edge_count)
        key = rng.integers(2**63, dtype=np.uint64)
        reassign_nodes(graph.arrays, graph.volumes, table, gaussians, noise, key, partition, is_active, *scratch)

    noise = rng.gumbel(size=NOISE_TABLE_SIZE)
    majority = partition.copy()
    margins = np.zeros(graph.node_count, np.int8)
    for sweep in range(sweep_count):
        run_sweep(table, partition, noise)
        if sweep >= sweep_count // 3:  # Boyer-Moore majority vote, after a burn-in
            np.copyto(majority, partition, where=margins == 0)
            margins += 2 * (majority == partition).view(np.int8) - 1
    is_active |= margins < sweep_count - sweep_count // 3
    run_sweep(build_community_table(graph, majority), majority, np.zeros(1))
    return renumber_consecutively(majority)


def merge_by_description_length(graph: VolumeGraph, partition: AnyArray) -> AnyArray:
    """Merge communities, smallest first, while a merge saves more than `MIN_MERGE_GAIN`."""
    edge_count = graph.arc_count / 2
    table = build_community_table(graph, partition)
    quotient = graph.contract(partition)
    merged = np.arange(len(table), dtype=np.int32)
    while True:
        identity = np.arange(len(table), dtype=np.int32)
        parents = identity.copy()
        order = np.argsort(table[:, VOLUME], kind="stable").astype(np.int32)
        background = estimate_background_density(table, edge_count)
        scratch = np.zeros(len(table))
        merge_communities(quotient.arrays, table, edge_count, background, order, MIN_MERGE_GAIN, parents, scratch)
        is_root = parents == identity
        if is_root.all():
            return np.asarray(merged.take(partition))
        mapping = renumber_consecutively(parents)
        table = table[is_root]
        quotient = quotient.contract(mapping)
        merged = mapping[merged]
