"""Randomized PCA without centering, for dense or sparse features."""

import numpy as np
from scipy.sparse import csr_array, diags_array
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.scaling import compute_idf
from nodeloom.runtime.context import RunContext

PCA_COMPONENT_COUNT = 64  # wider features are projected before they are averaged over neighbors
OVERSAMPLING = 16
POWER_ITERATIONS = 4
MIN_MULTITHREAD_SIZE = 20_000_000  # dense values. Otherwise QR dominates, which more threads only slow down.


def compute_principal_components(
    features: AnyArray | csr_array, context: RunContext, count: int = PCA_COMPONENT_COUNT
) -> AnyArray:
    """Return the components as a float32 matrix of shape `(features.shape[1], count)`.

    Uses subspace iteration, which unlike Lanczos methods handles rank-deficient input.
    """
    width = features.shape[1]
    used_columns = np.unique(features.indices) if isinstance(features, csr_array) else np.arange(width)
    if len(used_columns) < width:
        features = features[:, used_columns]
    tall = features.T if features.shape[0] < features.shape[1] else features  # QR is cheaper on the smaller side
    is_large = not isinstance(features, csr_array) and features.size >= MIN_MULTITHREAD_SIZE
    with threadpool_limits(context.workers if is_large else 1, "blas"):
        basis = context.create_rng().standard_normal((tall.shape[1], count + OVERSAMPLING), np.float32)
        for _ in range(POWER_ITERATIONS):
            basis = np.linalg.qr(tall.T @ (tall @ basis)).Q
        if tall is not features:
            basis = np.linalg.qr(tall @ basis).Q
        projected = features @ basis
        basis = basis @ np.linalg.eigh(projected.T @ projected).eigenvectors[:, ::-1][:, :count]
    components = np.zeros((width, count), np.float32)
    components[used_columns, : basis.shape[1]] = basis
    return components


def compute_idf_components(counts: csr_array, context: RunContext, count: int = PCA_COMPONENT_COUNT) -> AnyArray:
    """Return axes that weight the columns of `counts` by inverse document frequency, and then project them by PCA."""
    idf = compute_idf(counts)
    idf /= np.sqrt(np.square(idf[counts.indices]).sum() / max(counts.nnz, 1)) or 1
    return np.asarray(idf[:, None] * compute_principal_components(csr_array(counts @ diags_array(idf)), context, count))
