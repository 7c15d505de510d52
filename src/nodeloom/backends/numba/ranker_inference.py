"""Inference for a network with one hidden layer. Unlike with BLAS, a row's result does not depend on the batch."""

import numpy as np

from nodeloom.backends.array_types import Float32Array, Float64Array
from nodeloom.backends.numba.intrinsics import get_pointer, stack_alloc
from nodeloom.backends.numba.jit import kernel
from nodeloom.backends.numba.pair_scores import dot
from nodeloom.backends.numba.short_vectors import add_scaled, fill_zeros, sum_products, update_maximum

HIDDEN_SIZE = 32


@kernel
def compute_network_outputs(
    features: Float32Array,
    hidden_weights: Float32Array,
    hidden_biases: Float32Array,
    output_weights: Float32Array,
    linear_weights: Float32Array,
    out: Float64Array,
) -> None:
    hidden = stack_alloc(HIDDEN_SIZE, np.float32)
    activations = stack_alloc(HIDDEN_SIZE, np.float32)
    for index in range(len(features)):
        row = features[index]
        fill_zeros(hidden, HIDDEN_SIZE)
        add_scaled(hidden, get_pointer(hidden_biases, 0), np.float32(1), HIDDEN_SIZE)
        for column in range(len(row)):
            add_scaled(hidden, get_pointer(hidden_weights, column * HIDDEN_SIZE), row[column], HIDDEN_SIZE)
        fill_zeros(activations, HIDDEN_SIZE)
        update_maximum(activations, hidden, HIDDEN_SIZE)
        out[index] = sum_products(activations, get_pointer(output_weights, 0), HIDDEN_SIZE) + dot(row, linear_weights)
