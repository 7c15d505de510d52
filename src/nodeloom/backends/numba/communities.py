"""Community detection kernels: Louvain local moving, graph contraction and triangle counting."""

import numpy as np
from numpy.typing import NDArray

from nodeloom.backends.array_types import Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba.intrinsics import prefetch, select
from nodeloom.backends.numba.jit import kernel
from nodeloom.backends.numba.sampling import U64

MIN_GAIN = 1e-9  # relative to the node's volume, so that rounding cannot cause oscillation
PREFETCH_DISTANCE = 4  # queue positions per level of dependent loads

WeightedCSR = tuple[Int64Array, Int32Array, Float64Array]


@kernel
def move_nodes(
    adjacency: WeightedCSR,
    volumes: Float64Array,
    resolution: float,
    communities: Int32Array,
    totals: Float64Array,
    queue: Int32Array,
    is_queued: NDArray[np.bool_],
    link_weights: Float64Array,
    neighbor_labels: Int32Array,
    max_visit_count: int,
) -> None:
    """Move each queued node to the community of highest modularity gain and requeue its neighbors, until convergence.

    It also stops after `max_visit_count` visits.
    `adjacency` has no self-loops, and `volumes` sums to 1. `totals` holds the volumes of 2 × nodes communities: the
    second half is one singleton per node. `link_weights` has the same length, and is zero before and after. `is_queued`
    starts all true, so a node outside the initial queue never moves. `neighbor_labels` is a scratch buffer as long as
    the longest row.
    """
    indptr, indices, weights = adjacency
    node_count = len(communities)
    capacity = len(queue)
    head = 0
    queued_count = capacity
    for _ in range(max_visit_count):
        if not queued_count:
            break
        if head + 3 * PREFETCH_DISTANCE < capacity:
            far = U64(queue[head + 3 * PREFETCH_DISTANCE])
            near = U64(queue[head + 2 * PREFETCH_DISTANCE])
            prefetch(indptr, far)
            prefetch(volumes, far)
            prefetch(communities, far)
            prefetch(indices, indptr[near])
            prefetch(weights, indptr[near])
            prefetch(totals, communities[near])
            prefetch(totals, node_count + queue[head + 2 * PREFETCH_DISTANCE])
        node = queue[head]
        head = select(head + 1 < capacity, head + 1, 0)
        queued_count -= 1
        is_queued[node] = False
        row = indices[indptr[node] : indptr[node + 1]]
        row_weights = weights[indptr[node] : indptr[node + 1]]
        candidate_count = 0
        for index in range(len(row)):
            community = communities[U64(row[index])]
            neighbor_labels[U64(candidate_count)] = community
            candidate_count += link_weights[U64(community)] == 0
            link_weights[U64(community)] += row_weights[index]
            prefetch(totals, community)
        current = communities[node]
        penalty = resolution * volumes[node]
        totals[current] -= volumes[node]
        best = np.int64(current)
        best_gain = link_weights[current] - penalty * totals[current] + MIN_GAIN * volumes[node]
        if -penalty * totals[node_count + node] > best_gain:
            best = np.int64(node_count + node)
            best_gain = -penalty * totals[node_count + node]
        for community in neighbor_labels[:candidate_count]:
            gain = link_weights[U64(community)] - penalty * totals[U64(community)]
            link_weights[U64(community)] = 0.0
            best = select(gain > best_gain, community, best)
            best_gain = select(gain > best_gain, gain, best_gain)
        communities[node] = best
        totals[best] += volumes[node]
        if best != current:
            for neighbor in row:  # without a branch: the slot at the tail is free, since `node` is not queued
                is_added = (communities[U64(neighbor)] != best) & ~is_queued[U64(neighbor)]
                tail = head + queued_count
                queue[U64(select(tail < capacity, tail, tail - capacity))] = neighbor
                is_queued[U64(neighbor)] |= is_added
                queued_count += is_added


@kernel
def filter_internal_edges(adjacency: WeightedCSR, communities: Int32Array, out: WeightedCSR) -> None:
    """Copy the intra-community edges to `out`."""
    indptr, indices, weights = adjacency
    edge_count = 0
    for node in range(len(communities)):
        for edge in range(U64(indptr[node]), U64(indptr[node + 1])):
            out[1][U64(edge_count)] = indices[edge]
            out[2][U64(edge_count)] = weights[edge]
            edge_count += communities[U64(indices[edge])] == communities[node]
        out[0][node + 1] = edge_count


@kernel
def contract_communities(
    adjacency: WeightedCSR,
    communities: Int32Array,
    starts: Int64Array,
    members: Int64Array,
    edge_indices: Int64Array,
    out: WeightedCSR,
) -> None:
    """Sum the edge weights between each pair of communities. `edge_indices` must start at −1, and `out` at 0."""
    indptr, indices, weights = adjacency
    out_indptr, out_indices, out_weights = out
    edge_count = 0
    for community in range(len(edge_indices)):
        for index in range(starts[community], starts[community + 1]):
            if index + 2 * PREFETCH_DISTANCE < len(members):
                near = indptr[members[index + PREFETCH_DISTANCE]]
                prefetch(indptr, members[index + 2 * PREFETCH_DISTANCE])
                prefetch(indices, near)
                prefetch(weights, near)
            for edge in range(U64(indptr[members[index]]), U64(indptr[members[index] + 1])):
                other = communities[U64(indices[edge])]
                if other != community:
                    if edge_indices[U64(other)] < out_indptr[community]:
                        edge_indices[U64(other)] = edge_count
                        out_indices[U64(edge_count)] = other
                        edge_count += 1
                    out_weights[U64(edge_indices[U64(other)])] += weights[edge]
        out_indptr[community + 1] = edge_count


@kernel
def label_components(adjacency: WeightedCSR, communities: Int32Array, queue: Int32Array, out: Int32Array) -> None:
    """Number the connected components of the intra-community edges by breadth-first search. `out` must start at −1."""
    indptr, indices, _ = adjacency
    component_count = 0
    for root in range(len(communities)):
        if out[root] >= 0:
            continue
        out[root] = component_count
        queue[0] = root
        head = 0
        tail = 1
        while head < tail:
            prefetch(indices, indptr[queue[min(head + PREFETCH_DISTANCE, tail - 1)]])
            for other in indices[indptr[queue[head]] : indptr[queue[head] + 1]]:
                if (communities[U64(other)] == communities[root]) & (out[U64(other)] < 0):
                    out[U64(other)] = component_count
                    queue[tail] = other
                    prefetch(indptr, other)
                    tail += 1
            head += 1
        component_count += 1


@kernel
def count_triangles(indptr: Int64Array, indices: Int32Array, marks: Int32Array, out: Int64Array) -> None:
    """Count the triangles at each node, given an acyclic orientation of the edges. `marks` must start at −1."""
    for first in range(len(out)):
        for edge in range(indptr[first], indptr[first + 1]):
            marks[indices[edge]] = first
        for edge in range(indptr[first], indptr[first + 1]):
            second = indices[edge]
            for second_edge in range(indptr[second], indptr[second + 1]):
                if marks[indices[second_edge]] == first:
                    out[first] += 1
                    out[second] += 1
                    out[indices[second_edge]] += 1
