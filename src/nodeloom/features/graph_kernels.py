"""Graph kernels over Weisfeiler-Lehman color counts and graph statistics, or over fingerprints and descriptors."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.numba.graph_features import add_histogram_intersection
from nodeloom.features.graph_features import GraphFeatures
from nodeloom.features.molecule_features import ADDITIVE_FINGERPRINT_COUNT, MoleculeFeatures
from nodeloom.graph.adjacency import get_csr_indices
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress

ADDITIVE_LEVEL_COUNT = 3  # the colors of nodes, edges and the first iteration are frequent enough to have own effects
GRAPH_BLOCK_ROW_COUNT = 1024
MOLECULE_BLOCK_ROW_COUNT = 128  # whose dense fingerprints stay in cache
MAX_DOUBLE_PRECISION_MOLECULES = 2500
MIN_PROGRESS_ENTRIES = 10**7


def compute_covariance(
    left: GraphFeatures,
    right: GraphFeatures,
    weights: AnyArray,
    context: RunContext,
    coefficients: AnyArray | None = None,
) -> AnyArray:
    """Return the weighted sum `[left, right]` of the kernels, or its product with `coefficients`.

    The last of `weights` is the noise variance, which is not added.
    """

    def compute_block(rows: slice) -> AnyArray:
        kernels = iter_graph_kernels(left[rows], right)
        terms = (weight * kernel for weight, kernel in zip(weights[:-1].tolist(), kernels, strict=True))
        block = next(terms)
        for term in terms:
            block += term
        return np.asarray(block if coefficients is None else block @ coefficients)

    if coefficients is None:
        return fill_blocks(np.empty((len(left), len(right)), select_dtype(right)), compute_block, right, context)
    return fill_blocks(np.empty((len(left), coefficients.shape[1])), compute_block, right, context)


def fill_blocks(
    out: AnyArray, compute_block: Callable[[slice], AnyArray], right: GraphFeatures, context: RunContext
) -> AnyArray:
    """Fill `out` in parallel, in blocks of rows whose size does not depend on the thread count."""
    size = MOLECULE_BLOCK_ROW_COUNT if isinstance(right, MoleculeFeatures) else GRAPH_BLOCK_ROW_COUNT
    starts = range(0, len(out), size)
    if len(starts) <= 1:
        out[:] = compute_block(slice(None)) if starts else 0
        return out

    def fill_block(start: int) -> int:
        rows = slice(start, start + size)
        out[rows] = compute_block(rows)
        return len(out[rows])

    quiet = context.quiet or len(out) * len(right) < MIN_PROGRESS_ENTRIES
    with threadpool_limits(1, "blas"), Progress("kernels", len(out), "graphs", quiet) as progress:
        for row_count in context.pool.map(fill_block, starts):
            progress.advance(row_count)
    return out


def select_dtype(right: GraphFeatures) -> type[np.floating]:
    is_large = isinstance(right, MoleculeFeatures) and len(right) > MAX_DOUBLE_PRECISION_MOLECULES
    return np.float32 if is_large else np.float64


def iter_graph_kernels(left: GraphFeatures, right: GraphFeatures) -> Iterator[AnyArray]:
    """Yield positive semi-definite kernels `[left, right]`, scaled so that k(g, g) is about 1 for g in `right`."""
    if isinstance(left, MoleculeFeatures) and isinstance(right, MoleculeFeatures):
        yield from iter_molecule_kernels(left, right)
    else:
        yield from iter_color_kernels(left, right)
        yield from iter_vector_kernels(left.compress_statistics(), right.compress_statistics())
    if width := left.attributes.shape[1]:
        dtype = select_dtype(right)
        yield from iter_vector_kernels(*(side.attributes.astype(dtype) / width**0.5 for side in (left, right)))


def iter_molecule_kernels(left: MoleculeFeatures, right: MoleculeFeatures) -> Iterator[AnyArray]:
    """Yield the Tanimoto kernel, a constant, the linear kernels, and exponential kernels on the descriptors.

    Far from the training molecules only the linear ones remain, which extrapolate as group contributions do.
    """
    dtype = select_dtype(right)
    amplitudes = np.outer(left.amplitudes, right.amplitudes.astype(dtype)) if right.is_scaled else None

    def scale_kernel(kernel: AnyArray) -> AnyArray:
        return kernel if amplitudes is None else kernel * amplitudes

    yield scale_kernel(compute_tanimoto_kernel(left, right).astype(dtype, order="C"))
    yield np.ones((len(left), len(right)), dtype)
    for index in range(ADDITIVE_FINGERPRINT_COUNT):
        yield (right.color_counts[index] @ left.color_counts[index].T.astype(dtype).toarray(order="C")).T
    descriptor_count = left.descriptor_roots.shape[1]
    width = left.statistics.shape[1] - left.attributes.shape[1]
    for columns in slice(descriptor_count), slice(descriptor_count, width):
        yield compute_mean_products(left.statistics[:, columns], right.statistics[:, columns], dtype)
    yield compute_mean_products(left.descriptor_roots, right.descriptor_roots, dtype)
    for count in descriptor_count, width:
        sides = (np.arcsinh(side.statistics[:, :count] / 2, dtype=dtype) / count**0.5 for side in (left, right))
        yield scale_kernel(compute_exponential_kernel(*sides))


def compute_mean_products(left: AnyArray, right: AnyArray, dtype: type[np.floating]) -> AnyArray:
    return np.asarray(left.astype(dtype) / left.shape[1] @ right.T)


def compute_exponential_kernel(left: AnyArray, right: AnyArray) -> AnyArray:
    """Return exp(−distance), with a small constant under the root, which would otherwise amplify rounding near 0."""
    values = -2 * left @ right.T
    values += np.square(left).sum(1)[:, None] + 1e-4
    values += np.square(right).sum(1)
    np.sqrt(np.maximum(values, 0, out=values), out=values)
    return np.asarray(np.exp(np.negative(values, out=values), out=values))


def compute_tanimoto_kernel(left: MoleculeFeatures, right: MoleculeFeatures) -> AnyArray:
    """Return the mean over the fingerprints of Σ min(counts) / Σ max(counts), which is Tanimoto's for counts."""
    pairs = list(zip(left.color_counts, right.color_counts, strict=True))[ADDITIVE_FINGERPRINT_COUNT:]
    total = np.zeros((len(right), len(left)), np.float32)
    for left_counts, right_counts in pairs:
        intersection = compute_histogram_intersection(right_counts, left_counts.T.toarray(order="C"))
        union = np.add.outer(right_counts.sum(axis=1), left_counts.sum(axis=1))
        union -= intersection
        intersection /= np.maximum(union, 1, out=union)
        total += intersection
    return total.T / len(pairs)


def iter_color_kernels(left: GraphFeatures, right: GraphFeatures) -> Iterator[AnyArray]:
    """On the first levels: optimal assignment (Kriege, Giscard and Wilson, 2016) and linear. On all: min-max."""
    intersection_sum = np.zeros((len(left), len(right)))
    for level, (left_counts, right_counts) in enumerate(zip(left.color_counts, right.color_counts, strict=True)):
        rows = left_counts[:, :-1]  # the last column counts the rare colors, which match nothing
        columns = right_counts[:, :-1].T.toarray(order="C")
        intersection = compute_histogram_intersection(rows, columns).astype(np.float64)
        intersection_sum += intersection
        if level < ADDITIVE_LEVEL_COUNT:
            yield intersection / max(columns.sum(dtype=np.float64) / len(right), 1)
            yield rows.astype(np.float64) @ columns / max(np.square(columns).sum(dtype=np.float64) / len(right), 1)
    totals = [sum(counts.sum(axis=1, dtype=np.float64) for counts in side.color_counts) for side in (left, right)]
    yield intersection_sum / (np.add.outer(*totals) - intersection_sum).clip(1)


def compute_histogram_intersection(counts: csr_array, columns: AnyArray) -> AnyArray:
    out = np.zeros((counts.shape[0], columns.shape[1]), np.float32)
    add_histogram_intersection(*get_csr_indices(counts), counts.data, columns, out)
    return out


def iter_vector_kernels(left: AnyArray, right: AnyArray) -> Iterator[AnyArray]:
    """Yield the linear, Gaussian and exponential kernels."""
    products = left @ right.T
    yield products
    squared_distances = (np.add.outer(np.square(left).sum(1), np.square(right).sum(1)) - 2 * products).clip(0)
    yield np.exp(-squared_distances / 2)
    yield np.exp(-np.sqrt(squared_distances) / 2)
