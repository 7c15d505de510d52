"""Link prediction kernels: path scores of node pairs, and candidate search, with hub degrees capped."""

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int32Array, Int64Array
from nodeloom.backends.numba.jit import inline, inline_reduction, kernel
from nodeloom.backends.numba.sampling import U64

CSRPattern = tuple[Int64Array, Int32Array]
CSRMatrix = tuple[Int64Array, Int32Array, Float32Array]

MAX_HUB_EDGES = 1000  # edges followed out of one intermediate node
SYMMETRIC_SCORE_COUNT = 6
PATH_SCORE_COUNT = 10
HOP_COUNT = 4
PADDING_INDEX = -1


@inline
def get_capped_edge_slice(indptr: Int64Array, node: int) -> slice:
    return slice(indptr[node], min(indptr[node + 1], indptr[node] + MAX_HUB_EDGES))


@inline
def add_path(path_counts: Float32Array, node: int, inverse_degree: float, inverse_sqrt_degree: float) -> None:
    path_counts[node, 1] += 1
    path_counts[node, 2] += inverse_sqrt_degree
    path_counts[node, 3] += inverse_degree


@inline
def is_target_side_cheaper(adjacency: CSRPattern, pairs: Int32Array, group: Int64Array) -> bool:
    """Compare the edges that leave the neighbors of the group's source with those of all its targets' neighbors."""
    indptr, indices = adjacency
    source = pairs[group[0], 0]
    budget = 0
    for middle in indices[indptr[source] : indptr[source + 1]]:
        budget += 2 * min(indptr[middle + 1] - indptr[middle], MAX_HUB_EDGES)
    for index in group:
        for node in indices[get_capped_edge_slice(indptr, pairs[index, 1])]:
            budget -= indptr[node + 1] - indptr[node]
            if budget <= 0:
                return False
    return True


@inline
def count_paths_to_node(adjacency: CSRPattern, degrees: Float32Array, node: int, path_counts: Float32Array) -> None:
    """Fill the node's row of `path_counts` from its own edges, with the sums and their order as from the source."""
    indptr, indices = adjacency
    for middle in indices[indptr[node] : indptr[node + 1]]:
        if path_counts[middle, 0] and node <= indices[get_capped_edge_slice(indptr, middle).stop - 1]:
            add_path(path_counts, node, 1 / degrees[middle], np.sqrt(1 / degrees[middle]))


@kernel
def score_paths(
    adjacency: CSRPattern,
    degrees: Float32Array,
    pairs: Int32Array,
    order: Int64Array,
    path_counts: Float32Array,
    out: Float32Array,
) -> None:
    """Score the paths of length 2 and 3 between the endpoints of each pair. `order` groups the pairs by source.

    `path_counts` is a `[nodes, 4]` scratch array, zero before and after. Column 0 flags the source's neighbors. The
    others count the paths of length 2 from the source, weighted by 1, 1/√d and 1/d for a middle node of degree d.
    They are filled for all of a source's pairs at once, unless it is a hub with few of them.
    """
    indptr, indices = adjacency
    start = 0
    while start < len(order):
        source = pairs[order[start], 0]
        stop = start + 1
        while stop < len(order) and pairs[order[stop], 0] == source:
            stop += 1
        group = order[start:stop]
        start = stop
        starts_at_targets = is_target_side_cheaper(adjacency, pairs, group)
        neighbors = indices[indptr[source] : indptr[source + 1]]
        for middle in neighbors:
            path_counts[middle, 0] = 1
            if not starts_at_targets:
                inverse_degree = 1 / degrees[middle]
                inverse_sqrt_degree = np.sqrt(inverse_degree)
                for node in indices[get_capped_edge_slice(indptr, middle)]:
                    add_path(path_counts, node, inverse_degree, inverse_sqrt_degree)
        for index in group:
            row = out[index]
            for node in indices[get_capped_edge_slice(indptr, pairs[index, 1])]:
                if starts_at_targets:
                    count_paths_to_node(adjacency, degrees, node, path_counts)
                inverse_degree = 1 / degrees[node]
                common = path_counts[node, 1]
                if path_counts[node, 0]:
                    row[0] += inverse_degree  # resource allocation
                    row[1] += 1  # common neighbors
                    row[2] += 1 / np.log(max(degrees[node], 2))  # Adamic-Adar
                    row[6] += common * inverse_degree  # clustering of the common neighbors around the source
                if common:
                    row[3] += path_counts[node, 3] * inverse_degree
                    row[4] += path_counts[node, 2] * np.sqrt(inverse_degree)
                    row[5] += common
                    similarity = common * common * inverse_degree / degrees[source]  # to the target's neighbor
                    row[7] += similarity
                    row[8] = max(row[8], similarity)
                    row[9] += 1 / degrees[pairs[index, 1]]  # fraction of the target's neighbors reached
                if starts_at_targets:
                    path_counts[node, 1] = path_counts[node, 2] = path_counts[node, 3] = 0
        for middle in neighbors:
            path_counts[middle, 0] = 0
            if not starts_at_targets:
                for node in indices[get_capped_edge_slice(indptr, middle)]:
                    path_counts[node, 1] = path_counts[node, 2] = path_counts[node, 3] = 0


@inline_reduction
def dot(a: Float32Array, b: Float32Array) -> np.float32:
    total = np.float32(0)
    for index in range(len(a)):
        total += a[index] * b[index]
    return total


@kernel
def compute_dense_dots(left: Float32Array, right: Float32Array, pairs: Int32Array, out: Float32Array) -> None:
    for index in range(len(pairs)):
        out[index] = dot(left[pairs[index, 0]], right[pairs[index, 1]])


@kernel
def compute_sparse_dots(
    left: CSRMatrix, right: CSRMatrix, pairs: Int32Array, order: Int64Array, row: Float32Array, out: Float32Array
) -> None:
    """Compute the dot products of the pairs in `order`, which groups them by source. `row` is zero before and after."""
    left_indptr, left_indices, left_values = left
    right_indptr, right_indices, right_values = right
    position = 0
    while position < len(order):
        source = pairs[order[position], 0]
        for entry in range(left_indptr[source], left_indptr[source + 1]):
            row[left_indices[entry]] += left_values[entry]
        while position < len(order) and pairs[order[position], 0] == source:
            target = pairs[order[position], 1]
            total = np.float32(0)
            for other in range(U64(right_indptr[target]), U64(right_indptr[target + 1])):
                total += right_values[other] * row[U64(right_indices[other])]
            out[order[position]] = total
            position += 1
        for entry in range(left_indptr[source], left_indptr[source + 1]):
            row[left_indices[entry]] = 0


@inline
def push_top_k(heap: Int32Array, mass: Float32Array, node: int) -> None:
    """Keep the nodes of highest mass in a min-heap. An empty slot holds PADDING_INDEX, whose mass is 0."""
    if mass[node] <= mass[heap[0]]:
        return
    index = 0
    child = 1
    while child < len(heap):
        child += child + 1 < len(heap) and mass[heap[child + 1]] < mass[heap[child]]
        if mass[heap[child]] >= mass[node]:
            break
        heap[index] = heap[child]
        index = child
        child = 2 * child + 1
    heap[index] = node


@inline
def propagate_mass(
    adjacency: CSRPattern, frontier: Int32Array, mass: Float32Array, reached: Int32Array, count: int
) -> int:
    """Distribute each frontier node's mass to its neighbors. Append new nodes to `reached`; return its count."""
    for source in frontier:
        if source != PADDING_INDEX:
            mass_per_edge = mass[source] / (adjacency[0][source + 1] - adjacency[0][source])
            for node in adjacency[1][get_capped_edge_slice(adjacency[0], source)]:
                if not mass[node]:
                    reached[count] = node
                    count += 1
                mass[node] += max(mass_per_edge, 1e-30)
    return count


@kernel
def find_nearest_nodes(
    adjacency: CSRPattern, known: CSRPattern, sides: Int32Array, target_sides: Int32Array, members: CSRPattern,
    sources: Int32Array, mass: Float32Array, reached: Int32Array, out: Int32Array,
) -> None:  # fmt: skip
    """Fill `out[i]`, unordered, with the nodes on the target side that receive the most mass from `sources[i]`.

    This is a beam search: after the first hop, only the top `out.shape[1]` nodes propagate mass. Remaining slots get
    the first `members` of that side, then PADDING_INDEX. The source's `known` targets are excluded.

    `mass` is zero before and after. It has one element per node, and a last one for PADDING_INDEX.
    """
    for index in range(len(sources)):
        source = sources[index]
        heap = out[index]
        mass[source] = 1
        reached[0] = source
        count = 1
        for node in adjacency[1][adjacency[0][source] : adjacency[0][source + 1]]:
            mass[node] = 1
            reached[count] = node
            count += 1
        done = count
        count = propagate_mass(adjacency, reached[1:count], mass, reached, count)
        for _ in range(HOP_COUNT - 2):
            heap[:] = PADDING_INDEX
            for node in reached[done:count]:
                push_top_k(heap, mass, node)
            done = count
            count = propagate_mass(adjacency, heap, mass, reached, count)

        targets = known[1][known[0][source] : known[0][source + 1]]
        mass[source] = -1
        for node in targets:
            mass[node] = -1
        heap[:] = PADDING_INDEX
        for node in reached[:count]:
            if sides[node] == target_sides[source]:
                push_top_k(heap, mass, node)
        for node in members[1][members[0][target_sides[source]] : members[0][target_sides[source] + 1]]:
            if heap[0] != PADDING_INDEX:
                break
            if not mass[node]:
                mass[node] = 1e-35
                reached[count] = node
                count += 1
                push_top_k(heap, mass, node)

        for node in reached[:count]:
            mass[node] = 0
        for node in targets:
            mass[node] = 0
