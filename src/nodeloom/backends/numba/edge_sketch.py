"""A random projection of each node's edge weights, from which a later graph's changes are estimated."""

from nodeloom.backends.array_types import Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba.intrinsics import get_pointer
from nodeloom.backends.numba.jit import inline, kernel
from nodeloom.backends.numba.row_operations import Pointer
from nodeloom.backends.numba.sampling import U64, draw_bits

# Saved models hold sketches, so the width and the keys are part of their format.
SKETCH_WIDTH = 4
OUTGOING_KEY = 0x243F6A8885A308D3
INCOMING_KEY = 0x13198A2E03707344
UNIFORM_SCALE = (12 / SKETCH_WIDTH) ** 0.5 / 2**16  # gives each random vector an expected squared norm of 1


@inline
def add_random_vector(sums: Pointer, bits: U64, weight: float) -> None:
    for column in range(SKETCH_WIDTH):
        sums[column] += weight * UNIFORM_SCALE * (float((bits >> U64(16 * column)) & U64(0xFFFF)) - 32767.5)
    sums[SKETCH_WIDTH] += weight
    sums[SKETCH_WIDTH + 1] += weight * weight


@kernel
def sum_neighbor_vectors(
    indptr: Int64Array,
    indices: Int32Array,
    weights: Float64Array,
    weight_unit: float,
    is_directed: bool,
    labels: Int32Array,
    sums: Float64Array,
) -> None:
    """Add to each node's row of `sums`: Σ w r, Σ w and Σ w² over its arcs. r is a hash of the neighbor's label.

    Empty `weights` stand for ones, and empty `labels` for the node indices.
    """
    width = sums.shape[1]
    for node in range(len(indptr) - 1):
        incoming_bits = draw_bits(U64(INCOMING_KEY), labels[node] if len(labels) else node)
        for arc in range(indptr[node], indptr[node + 1]):
            target = indices[U64(arc)]
            weight = weights[U64(arc)] / weight_unit if len(weights) else 1.0
            bits = draw_bits(U64(OUTGOING_KEY), labels[U64(target)] if len(labels) else target)
            add_random_vector(get_pointer(sums, node * width), bits, weight)
            if is_directed:
                add_random_vector(get_pointer(sums, target * width), incoming_bits, weight)
