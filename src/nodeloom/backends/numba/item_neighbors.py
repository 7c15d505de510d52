"""Kernels that fit item-item models: windowed co-occurrences, a Gram matrix, and the largest entries of each row."""

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int32Array, Int64Array
from nodeloom.backends.numba.jit import inline, kernel
from nodeloom.backends.numba.pair_scores import PADDING_INDEX, CSRMatrix
from nodeloom.backends.numba.sampling import U64


@inline
def push_heap(keys: Float32Array, members: Int32Array, key: float | np.float32, member: int) -> None:
    """Replace the smallest key of a min-heap, `keys[0]`, which the caller has found to be less than `key`."""
    index = 0
    child = 1
    while child < len(keys):
        child += child + 1 < len(keys) and keys[child + 1] < keys[child]
        if keys[child] >= key:
            break
        keys[index] = keys[child]
        members[index] = members[child]
        index = child
        child = 2 * child + 1
    keys[index] = key
    members[index] = member


@kernel
def find_cooccurring_items(
    sequences: CSRMatrix,
    entry_rows: Int32Array,
    occurrences: tuple[Int64Array, Int64Array],
    offset_weights: Float32Array,
    scales: Float32Array,
    first_item: int,
    scratch: tuple[Float32Array, Int32Array],
    out_items: Int32Array,
    out_weights: Float32Array,
) -> None:
    """For each item from `first_item`, list the items that most often occur near it in the rows of `sequences`.

    `occurrences` lists each item's entries of `sequences`, whose values are positive. An entry at the offset `d`
    counts `offset_weights[len(offset_weights) // 2 + d]`, and the sum is multiplied by both items' `scales`.
    """
    indptr, items, values = sequences
    totals, reached = scratch
    radius = len(offset_weights) // 2
    for row in range(len(out_items)):
        item = first_item + row
        count = 0
        for entry in occurrences[1][occurrences[0][item] : occurrences[0][item + 1]]:
            start = max(indptr[entry_rows[entry]], entry - radius)
            for other in range(start, min(indptr[entry_rows[entry] + 1], entry + radius + 1)):
                neighbor = U64(items[U64(other)])
                weight = values[entry] * values[U64(other)] * offset_weights[U64(other - entry + radius)]
                reached[U64(count)] = neighbor
                count += (totals[neighbor] == 0) & (weight > 0)
                totals[neighbor] += weight
        keys = out_weights[row]
        members = out_items[row]
        keys[:] = 0
        members[:] = PADDING_INDEX
        for other_item in reached[:count]:
            key = totals[other_item] * scales[other_item] * scales[item]
            totals[other_item] = 0
            if key > keys[0] and other_item != item:
                push_heap(keys, members, key, other_item)


@kernel
def add_upper_gram(matrix: CSRMatrix, gram: Float32Array) -> None:
    """Add the upper triangle of `matrix.T @ matrix` to `gram`. The indices of each row are sorted and distinct."""
    indptr, indices, values = matrix
    for row in range(len(indptr) - 1):
        stop = U64(indptr[row + 1])
        for entry in range(U64(indptr[row]), stop):
            sums = gram[indices[entry]]
            value = values[entry]
            for other in range(entry, stop):
                sums[U64(indices[other])] += value * values[other]


@kernel
def select_largest_entries(matrix: Float32Array, out_columns: Int32Array, out_values: Float32Array) -> None:
    """List the entries of largest magnitude in each row of `matrix`. Zeros become `PADDING_INDEX`."""
    for row in range(len(matrix)):
        keys = out_values[row]
        columns = out_columns[row]
        keys[:] = 0
        columns[:] = PADDING_INDEX
        for column in range(matrix.shape[1]):
            if np.abs(matrix[row, column]) > keys[0]:
                push_heap(keys, columns, np.abs(matrix[row, column]), column)
        for index in range(len(columns)):
            if columns[index] != PADDING_INDEX:
                keys[index] = matrix[row, columns[index]]
