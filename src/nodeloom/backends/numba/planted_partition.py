"""Kernels for the planted partition model and its null model: statistics, Gibbs sweeps, merges and edge swaps."""

import numpy as np
from numpy.typing import NDArray

from nodeloom.backends.array_types import Float32Array, Float64Array, Int32Array
from nodeloom.backends.numba.communities import WeightedCSR
from nodeloom.backends.numba.intrinsics import select
from nodeloom.backends.numba.jit import inline, inline_reduction, kernel
from nodeloom.backends.numba.sampling import U64, draw_bits, to_bounded_int

# The columns of a table with one row per community. Its log posterior for a node is REWARD × link weight
# − PENALTY × node volume × VOLUME + LOG_SIZE.
INTERNAL, VOLUME, SIZE, LOG_SIZE, REWARD, PENALTY, SCORE, HAS_MERGED = range(8)
COLUMN_COUNT = 8

INDICATOR_VALUES = np.array([0.0, 1.0])  # a lookup, since LLVM turns a selection of floats into a branch
MIN_SCORE_GAIN = 1e-9
MIN_MERGE_DENSITY = 0.35  # between two communities, relative to the configuration model
UNCERTAIN_MARGIN = 3.0  # in nats
SINGLETON_PRIOR = 0.01  # the size of a community without other members

Gaussians = tuple[Float32Array, Float32Array]  # a vector per node and a mean per community, perhaps of width 0


@kernel
def sum_internal_weights(adjacency: WeightedCSR, communities: Int32Array, out: Float64Array) -> None:
    """Add the weight of the arcs inside each community to `out`."""
    indptr, indices, weights = adjacency
    for node in range(len(communities)):
        total = 0.0
        for edge in range(U64(indptr[node]), U64(indptr[node + 1])):
            is_internal = communities[U64(indices[edge])] == communities[node]
            total += weights[edge] * INDICATOR_VALUES[U64(is_internal)]
        out[communities[node]] += total


@inline_reduction
def score_features(gaussians: Gaussians, node: int, community: int) -> float:
    """Return the log density of the node's vector at the community's mean with unit variance, up to a constant."""
    vectors, means = gaussians
    total = np.float32(0)
    for column in range(vectors.shape[1]):
        difference = vectors[U64(node), column] - means[U64(community), column]
        total += difference * difference
    return float(-0.5 * total)


@kernel
def reassign_nodes(
    adjacency: WeightedCSR,
    volumes: Float64Array,
    table: Float64Array,
    gaussians: Gaussians,
    noise: Float64Array,
    key: U64,
    communities: Int32Array,
    is_active: NDArray[np.bool_],
    link_weights: Float64Array,
    neighbor_labels: Int32Array,
) -> None:
    """Move each active node to the adjacent community of highest log posterior, and update the statistics in `table`.

    Each score gets a random element of `noise`, whose length is a power of 2. Gumbel noise gives a Gibbs sweep, and
    zeros a greedy one. A node stays active if its two best scores are within `UNCERTAIN_MARGIN`, and a move activates
    its neighbors in other communities. The scratch buffers are those of `move_nodes`.
    """
    indptr, indices, weights = adjacency
    mask = U64(len(noise) - 1)
    for node in range(len(communities)):
        if not is_active[node]:
            continue
        is_active[node] = False
        row = indices[indptr[node] : indptr[node + 1]]
        row_weights = weights[indptr[node] : indptr[node + 1]]
        current = communities[node]
        candidate_count = 0
        for index in range(len(row)):
            community = communities[U64(row[index])]
            neighbor_labels[U64(candidate_count)] = community
            candidate_count += (community != current) & (link_weights[U64(community)] == 0)
            link_weights[U64(community)] += row_weights[index]
        current_weight = link_weights[current]
        link_weights[current] = 0.0
        if not candidate_count:
            continue
        volume = volumes[node]
        remaining_log_size = np.log(max(table[current, SIZE] - 1, SINGLETON_PRIOR))
        position = draw_bits(key, node)
        best = current
        best_weight = current_weight
        best_score = table[current, REWARD] * current_weight + remaining_log_size + noise[position & mask]
        best_score += MIN_SCORE_GAIN - table[current, PENALTY] * volume * (table[current, VOLUME] - volume)
        best_score += score_features(gaussians, node, current)
        second_score = -np.inf
        for community in neighbor_labels[:candidate_count]:
            other = U64(community)
            position += U64(1)
            score = table[other, REWARD] * link_weights[other] + table[other, LOG_SIZE] + noise[position & mask]
            score -= table[other, PENALTY] * volume * table[other, VOLUME]
            score += score_features(gaussians, node, community)
            second_score = max(second_score, min(score, best_score))
            best = select(score > best_score, community, best)
            best_weight = select(score > best_score, link_weights[other], best_weight)
            best_score = max(score, best_score)
            link_weights[other] = 0.0
        is_active[node] = best_score - second_score < UNCERTAIN_MARGIN
        if best != current:
            communities[node] = best
            table[current, INTERNAL] -= 2 * current_weight
            table[current, VOLUME] -= volume
            table[current, SIZE] -= 1
            table[current, LOG_SIZE] = remaining_log_size
            table[best, INTERNAL] += 2 * best_weight
            table[best, VOLUME] += volume
            table[best, SIZE] += 1
            table[best, LOG_SIZE] = np.log(table[best, SIZE])
            for neighbor in row:
                is_active[U64(neighbor)] |= communities[U64(neighbor)] != best


@inline
def score_community(internal: float, volume: float, size: float, edge_count: float, background: float) -> float:
    """Return a community's terms in the description length gain, given the density `background` between communities."""
    expected = background * volume * volume
    edge_gain = internal * np.log(internal / expected) - internal + expected if internal > expected > 0 else 0.0
    log_factorial = (size + 0.5) * np.log(size) - size + 1  # Stirling's formula
    return float(edge_count * edge_gain + log_factorial - np.log1p(edge_count * internal) / 2)


@kernel
def merge_communities(
    quotient: WeightedCSR,
    table: Float64Array,
    edge_count: float,
    background: float,
    order: Int32Array,
    min_gain: float,
    parents: Int32Array,
    link_weights: Float64Array,
) -> None:
    """Merge each community in `order` into the adjacent one that saves the most nats, if it saves over `min_gain`.

    `parents` starts as the identity, and gets the result. A community that has received another is not merged itself.
    `link_weights` has an element for each community, and is zero before and after.
    """
    indptr, indices, weights = quotient
    for own in order:
        table[own, SCORE] = score_community(
            table[own, INTERNAL], table[own, VOLUME], table[own, SIZE], edge_count, background
        )
        table[own, HAS_MERGED] = 0
    for own in order:
        if table[own, HAS_MERGED]:
            continue
        for edge in range(indptr[own], indptr[own + 1]):
            link_weights[parents[indices[edge]]] += weights[edge]
        best = own
        best_gain = min_gain
        best_internal = 0.0
        for edge in range(indptr[own], indptr[own + 1]):
            other = parents[indices[edge]]
            if link_weights[other] > MIN_MERGE_DENSITY * table[own, VOLUME] * table[other, VOLUME]:
                internal = table[own, INTERNAL] + table[other, INTERNAL] + 2 * link_weights[other]
                volume = table[own, VOLUME] + table[other, VOLUME]
                size = table[own, SIZE] + table[other, SIZE]
                gain = score_community(internal, volume, size, edge_count, background)
                gain -= table[own, SCORE] + table[other, SCORE]
                if gain > best_gain:
                    best = other
                    best_gain = gain
                    best_internal = internal
            link_weights[other] = 0.0
        if best != own:
            parents[own] = best
            table[best, INTERNAL] = best_internal
            table[best, VOLUME] += table[own, VOLUME]
            table[best, SIZE] += table[own, SIZE]
            table[best, SCORE] += table[own, SCORE] + best_gain
            table[best, HAS_MERGED] = 1


@inline
def hash_edge(key: U64, first: int, second: int, slot_count: int) -> int:
    return to_bounded_int(draw_bits(key, min(first, second) * 2**32 + max(first, second)), slot_count)


@kernel
def swap_edges(endpoints: Int32Array, key: U64, round_count: int, swap_limit: int, counts: NDArray[np.uint16]) -> None:
    """Apply up to `swap_limit` double-edge swaps, in rounds that propose one for each row of `endpoints`.

    A swap creates no self-loop and no duplicate. `counts` must start at 0. It counts the edges by hash, so a collision
    only rejects a valid swap.
    """
    edge_count = len(endpoints)
    for edge in range(edge_count):
        counts[hash_edge(key, endpoints[edge, 0], endpoints[edge, 1], len(counts))] += 1
    swap_count = 0
    for round_index in range(round_count):
        for edge in range(edge_count):
            bits = draw_bits(~key, round_index * edge_count + edge)
            other = to_bounded_int(bits, edge_count)
            side = np.int64(bits & U64(1))
            source = endpoints[edge, 0]
            target = endpoints[edge, 1]
            other_source = endpoints[other, side]
            other_target = endpoints[other, 1 - side]
            slot = hash_edge(key, source, other_target, len(counts))
            other_slot = hash_edge(key, other_source, target, len(counts))
            has_loop = (source == other_target) | (other_source == target)
            if has_loop | (slot == other_slot) | (counts[slot] > 0) | (counts[other_slot] > 0):
                continue
            counts[hash_edge(key, source, target, len(counts))] -= 1
            counts[hash_edge(key, other_source, other_target, len(counts))] -= 1
            counts[slot] = 1
            counts[other_slot] = 1
            endpoints[edge, 1] = other_target
            endpoints[other, 1 - side] = target
            swap_count += 1
        if swap_count >= swap_limit:
            return
