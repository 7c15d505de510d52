"""Variational Bayesian matrix factorization (Lim and Teh, 2007), with prior means that are linear in side information.

    value(s, t) ~ Normal(bias[s] + bias[t] + factors[s] · factors[t], 1 / noise_precision)

The noise and the priors are estimated from the data, so no regularization strength has to be searched.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.graph.adjacency import multiply_sparse_dense

INITIAL_STD = 0.2
BIAS_PENALTY = 3.0
POWER_ITERATIONS = 8
INITIAL_PRIOR_PRECISION = 5.0
INITIAL_NOISE_PRECISION = 2.0  # of standardized values
MAX_NOISE_PRECISION = 100.0  # keeps the float32 systems well conditioned on noise-free values
SIDE_PENALTY = 30.0  # of the ridge regression from side information to the prior means
PRIOR_PSEUDO_COUNT = 5
CHUNK_ENTRY_COUNT = 1 << 18  # of the batched matrices, which then fit in the CPU cache


class Posterior(NamedTuple):
    """One row per node. Column 0 is the bias, and the others are the factors."""

    means: Float32Array
    variances: Float32Array


class FactorizationSide:
    """The sources or the targets: their observed entries, their prior and their posterior."""

    def __init__(self, entries: csr_array, side: Float32Array, rank: int, seed: int) -> None:
        self.counts, self.sums = (
            csr_array((np.ascontiguousarray(part), entries.indices, entries.indptr), entries.shape)
            for part in (entries.data.real, entries.data.imag)
        )
        self.count_totals = self.counts.sum(axis=1)
        self.value_totals = self.sums.sum(axis=1)
        self.design = np.c_[side, np.ones(len(side), np.float32)]
        self.gram = self.design.T @ self.design + SIDE_PENALTY * np.eye(self.design.shape[1])
        self.side_weights = np.zeros((self.design.shape[1], rank + 1), np.float32)
        self.upper = np.triu_indices(rank + 1)
        self.set_means(np.random.default_rng(seed).standard_normal((len(side), rank + 1), np.float32))
        self.variances = np.zeros_like(self.means)
        self.prior_means = np.zeros_like(self.means)
        self.prior_precision = INITIAL_PRIOR_PRECISION * np.eye(rank + 1, dtype=np.float32)

    def set_means(self, means: Float32Array) -> None:
        self.means = means
        self.second_moments = means.take(self.upper[0], axis=1) * means.take(self.upper[1], axis=1)

    def update_posterior(self, other: "FactorizationSide", noise_precision: float) -> float:
        """Update the posterior and the prior. Return the expected squared error, less the sum of squared values."""
        width = self.means.shape[1]
        packed_indices = np.zeros((width, width), int)
        packed_indices[self.upper] = np.arange(len(self.upper[0]))
        packed_indices = np.maximum(packed_indices, packed_indices.T)
        second_sums = multiply_sparse_dense(self.counts, other.second_moments)
        mean_sums = multiply_sparse_dense(self.counts, other.means)
        # The regressors are (1, factors) of the other side, and its bias is an offset of the value.
        projections = multiply_sparse_dense(self.sums, other.means)
        squared_error = second_sums[:, 0].sum(dtype=float) - 2 * projections[:, 0].sum(dtype=float)
        projections[:, 0] = self.value_totals - mean_sums[:, 0]
        projections[:, 1:] -= second_sums[:, 1:width]
        second_sums[:, 0] = self.count_totals
        second_sums[:, 1:width] = mean_sums[:, 1:]
        right_sides = noise_precision * projections + self.prior_means @ self.prior_precision
        covariance_sum = np.zeros((width, width))
        chunk_size = CHUNK_ENTRY_COUNT // width**2
        for start in range(0, len(self.means), chunk_size):
            nodes = slice(start, start + chunk_size)
            grams = np.ascontiguousarray(second_sums[nodes].T)[packed_indices]
            covariances = invert_matrices(noise_precision * grams + self.prior_precision[:, :, None])
            means = np.einsum("ijn,jn->in", covariances, np.ascontiguousarray(right_sides[nodes].T))
            covariance_sum += covariances.sum(axis=2)
            self.means[nodes] = means.T
            self.variances[nodes] = np.einsum("iin->ni", covariances)
            covariances += means[:, None] * means
            self.second_moments[nodes] = covariances[self.upper].T
            squared_error += float(np.einsum("ijn,ijn->n", grams, covariances).sum(dtype=float))
        self.update_prior(covariance_sum)
        return float(squared_error - 2 * (self.means * projections).sum(dtype=float))

    def update_prior(self, covariance_sum: AnyArray) -> None:
        self.side_weights = np.linalg.solve(self.gram, self.design.T @ self.means).astype(np.float32)
        self.prior_means = self.design @ self.side_weights
        residuals = self.means - self.prior_means
        scatter = residuals.T @ residuals + covariance_sum + np.eye(len(covariance_sum))
        self.prior_precision = np.linalg.inv(scatter / (len(residuals) + PRIOR_PSEUDO_COUNT)).astype(np.float32)

    def build_posterior(self, is_observed: AnyArray, side: Float32Array) -> Posterior:
        """Return a row for every node. One that is not observed has its prior."""
        means = np.einsum("ij,jk->ik", side, self.side_weights[:-1]) + self.side_weights[-1]
        variances = np.tile(np.linalg.inv(self.prior_precision).diagonal(), (len(side), 1))
        means[is_observed] = self.means
        variances[is_observed] = self.variances
        return Posterior(means, variances)


def invert_matrices(matrices: Float32Array) -> Float32Array:
    """Invert positive definite `[width, width, count]` matrices in place, by Gauss-Jordan steps over all at once.

    `np.linalg.inv` calls LAPACK once for each matrix, which takes several times as long at these widths.
    """
    for pivot in range(len(matrices)):
        column = matrices[:, pivot].copy()
        matrices[:, pivot] = 0
        matrices[pivot, pivot] = 1
        matrices[pivot] /= column[pivot]
        column[pivot] = 0
        matrices -= column[:, None] * matrices[pivot]
    return matrices


def initialize_factors(source_side: FactorizationSide, target_side: FactorizationSide) -> None:
    """Start the targets from the leading singular vectors of the values less their biases.

    From a random start, the priors would shrink weak factors to zero before the updates have found them.
    """
    counts = source_side.counts
    target_biases = np.zeros(counts.shape[1], np.float32)
    for _ in range(3):
        source_biases = (source_side.value_totals - counts @ target_biases) / (source_side.count_totals + BIAS_PENALTY)
        target_sums = target_side.value_totals - target_side.counts @ source_biases
        target_biases = target_sums / (target_side.count_totals + BIAS_PENALTY)
    biases = source_biases, target_biases
    scales = [(side.count_totals + side.count_totals.mean()) ** -0.5 for side in (source_side, target_side)]
    matrices = []
    for own, side in enumerate((source_side, target_side)):
        matrix = side.sums.copy()
        lengths = np.diff(matrix.indptr)
        matrix.data -= side.counts.data * (np.repeat(biases[own], lengths) + biases[1 - own][matrix.indices])
        matrix.data *= np.repeat(scales[own], lengths) * scales[1 - own][matrix.indices]
        matrices.append(matrix)
    # The diagonal of the Gram matrix holds only noise, which would favor single nodes.
    diagonal = matrices[1].power(2).sum(axis=1)[:, None]
    basis = target_side.means[:, 1:]
    for _ in range(POWER_ITERATIONS):
        basis = multiply_sparse_dense(matrices[1], multiply_sparse_dense(matrices[0], basis)) - diagonal * basis
        eigenvalues, rotation = np.linalg.eigh(basis.T.astype(float) @ basis)
        basis = basis @ (rotation / np.sqrt(eigenvalues.clip(1e-9 * eigenvalues[-1] + 1e-30))).astype(np.float32)
    target_side.set_means(np.c_[target_biases, INITIAL_STD * len(basis) ** 0.5 * basis])


def fit_factorization(
    sources: AnyArray,
    targets: AnyArray,
    values: AnyArray,
    sides: tuple[Float32Array, Float32Array],
    rank: int,
    iteration_count: int,
) -> tuple[Posterior, Posterior]:
    """Return the posteriors of the sources and of the targets.

    Args:
        sources, targets: The node indices of at least one pair. A pair may repeat.
        values: One standardized value per pair.
        sides: Standardized side information of each node as a source and as a target. It may have no columns.
        rank: The number of factors.
        iteration_count: The number of updates of each side.
    """
    is_source, is_target = (np.bincount(nodes, minlength=len(sides[0])) > 0 for nodes in (sources, targets))
    coordinates = (is_source.cumsum(dtype=np.int32) - 1)[sources], (is_target.cumsum(dtype=np.int32) - 1)[targets]
    # A complex matrix sorts the counts and the sums together, and keeps the entries whose sum is zero.
    entries = csr_array(((1 + 1j * values).astype(np.complex64), coordinates))
    source_side = FactorizationSide(entries, sides[0][is_source], rank, seed=0)
    target_side = FactorizationSide(entries.T.tocsr(), sides[1][is_target], rank, seed=1)
    del entries, coordinates
    initialize_factors(source_side, target_side)
    noise_precision = INITIAL_NOISE_PRECISION
    square_sum = float(np.square(values).sum(dtype=float))
    for _ in range(iteration_count):
        source_side.update_posterior(target_side, noise_precision)
        squared_error = square_sum + target_side.update_posterior(source_side, noise_precision)
        noise_precision = (len(values) + 1) / (max(squared_error, len(values) / MAX_NOISE_PRECISION) + 1)
    return source_side.build_posterior(is_source, sides[0]), target_side.build_posterior(is_target, sides[1])
