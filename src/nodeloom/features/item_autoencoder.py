"""Item vectors from a denoising autoencoder with a softmax loss, after Mult-DAE (Liang and others, 2018).

    logit(source, item) = TEMPERATURE · unit(Σ inputs[visible items of the source]) · outputs[item] + biases[item]

The softmax is over the items of the batch, each weighted by the inverse of its probability of being there.
"""

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import Float32Array
from nodeloom.graph.adjacency import multiply_sparse_dense

BATCH_ENTRY_COUNT = 4000
MAX_BATCH_ROW_COUNT = 256
MAX_EPOCHS = 25
VISIBLE_RATE = 0.5
TEMPERATURE = 5
LEARNING_RATE = 0.025
INPUT_PENALTY = 0.05
OUTPUT_PENALTY = 0.07
EPSILON = 0.05
BIAS_EXPONENT = 0.5


def fit_item_autoencoder(
    matrix: csr_array, initial_vectors: Float32Array, max_step_count: int, rng: np.random.Generator
) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Return `inputs`, `outputs` and `biases`, trained by Adagrad to predict hidden entries of the rows of `matrix`."""
    row_count, item_count = matrix.shape
    frequencies = np.bincount(matrix.indices, minlength=item_count)
    batch_size = min(BATCH_ENTRY_COUNT * row_count // max(matrix.nnz, 1) + 1, MAX_BATCH_ROW_COUNT, row_count)
    log_inclusions = np.log(1 - (1 - batch_size / row_count) ** frequencies.clip(1)).astype(np.float32)
    inputs = initial_vectors.copy()
    outputs = initial_vectors.copy()
    biases = (BIAS_EXPONENT * np.log(frequencies + 0.5)).astype(np.float32)
    parameters = inputs, outputs, biases[:, None]
    square_sums = np.zeros((len(parameters), item_count, 1), np.float32)
    for _ in range(min(max_step_count, MAX_EPOCHS * row_count // batch_size)):
        batch = matrix[rng.choice(row_count, batch_size, replace=False)]
        items, columns = np.unique(batch.indices, return_inverse=True)
        rows = np.arange(batch_size).repeat(np.diff(batch.indptr))
        is_visible = rng.random(batch.nnz) < VISIBLE_RATE
        visible = csr_array((batch.data * is_visible, columns, batch.indptr), (batch_size, len(items)))
        hidden = batch.data * ~is_visible
        batch_inputs = inputs[items]
        batch_outputs = outputs[items]
        profiles = multiply_sparse_dense(visible, batch_inputs)
        norms = np.linalg.norm(profiles, axis=1, keepdims=True)
        scales = (norms > 0) / (norms + 1e-6)
        profiles *= scales
        logits = (TEMPERATURE * profiles) @ batch_outputs.T
        logits += biases[items] - log_inclusions[items]
        logits[rows, columns] += np.where(is_visible, -30, log_inclusions[batch.indices])
        errors = np.exp(logits, out=logits)
        errors *= np.bincount(rows, hidden, batch_size).astype(np.float32)[:, None] / errors.sum(axis=1, keepdims=True)
        errors[rows, columns] -= hidden
        profile_gradients = errors @ batch_outputs
        profile_gradients -= profiles * (profile_gradients * profiles).sum(axis=1, keepdims=True)
        gradients = (
            multiply_sparse_dense(csr_array(visible.T), profile_gradients * scales) + INPUT_PENALTY * batch_inputs,
            errors.T @ profiles + OUTPUT_PENALTY * batch_outputs,
            errors.sum(axis=0)[:, None],
        )
        for parameter, gradient, square_sum in zip(parameters, gradients, square_sums, strict=True):
            square_sum[items] += np.einsum("ij,ij->i", gradient, gradient)[:, None] / gradient.shape[1]
            parameter[items] -= gradient * (LEARNING_RATE / (np.sqrt(square_sum[items]) + EPSILON))
    return inputs, outputs, biases
