"""Features of an edge row that use no label: counts, recency, reciprocity, and values relative to usual ones.

With times, each comes from strictly earlier rows.
"""

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.features.edge_rows import (
    PAIR,
    REVERSE_PAIR,
    SOURCE_INCOMING,
    SOURCE_OUTGOING,
    TARGET_INCOMING,
    Columns,
    EdgeRows,
    Scope,
)
from nodeloom.features.event_index import EventIndex, EventRanges
from nodeloom.features.pca import compute_principal_components
from nodeloom.graph.adjacency import multiply_sparse_dense
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext

BURST_ROW_COUNT = 4  # the time that this many rows took measures a burst, in any unit of time
MIN_AMOUNT_VARIANCE = 0.01  # on the logarithmic scale
SPECTRAL_DIMENSIONS = 24
SECONDS_PER_DAY = 86_400


def iter_activity_columns(rows: EdgeRows, amounts: dict[str, AnyArray], neighbor_counts: AnyArray | None) -> Columns:
    """`amounts` are numeric columns on a logarithmic scale, with NaN for a blank cell."""
    averaged = {} if neighbor_counts is None else {"mean common neighbors": np.log1p(neighbor_counts)}
    for scope, index, ranges in rows.iter_scope_ranges(rows.times):
        counts = ranges.counts
        yield f"number of {scope}", np.log1p(counts)
        if rows.times is not None:
            yield f"time since the last of {scope}", rows.compute_ages(rows.times, index.get_last_rows(ranges))
        if scope == PAIR:
            averaged["fraction of repeats"] = counts > (rows.times is None)
        elif scope == REVERSE_PAIR:
            averaged["fraction reciprocated"] = counts > 0
        else:
            for name, values in averaged.items():
                yield f"{name} among {scope}", index.sum_values(values, ranges) / np.where(counts, counts, np.nan)
        if rows.times is not None and scope in (SOURCE_OUTGOING, TARGET_INCOMING):
            burst_rows = index.get_last_rows(ranges, BURST_ROW_COUNT - 1)
            first_rows = index.get_last_rows(EventRanges(ranges.starts, np.minimum(ranges.starts + 1, ranges.stops)))
            yield f"time spanned by the last {BURST_ROW_COUNT} of {scope}", rows.compute_ages(rows.times, burst_rows)
            yield f"time since the first of {scope}", rows.compute_ages(rows.times, first_rows)
        for name, values in amounts.items():
            yield from iter_amount_columns(name, values, scope, index, ranges, rows.times is not None)


def iter_amount_columns(
    name: str, values: AnyArray, scope: Scope, index: EventIndex, ranges: EventRanges, has_times: bool
) -> Columns:
    if has_times and scope in (SOURCE_OUTGOING, SOURCE_INCOMING):
        previous = np.append(values, np.nan)[index.get_last_rows(ranges)]
        yield f"{name} relative to the last of {scope}", values - previous
    if scope not in (SOURCE_OUTGOING, TARGET_INCOMING):
        return
    is_valid = ~np.isnan(values)
    filled = np.where(is_valid, values, 0).astype(np.float64)
    # Without times a row is in its own scope, where an outlier would mask itself.
    counts, sums, square_sums = (
        index.sum_values(terms, ranges) - (0 if has_times else terms) for terms in (is_valid, filled, filled**2)
    )
    counts[counts == 0] = np.nan
    means = sums / counts
    variances = np.maximum(square_sums / counts - means**2, 0) + MIN_AMOUNT_VARIANCE + 1 / counts**2
    yield f"{name} relative to the mean of {scope}", values - means
    yield f"{name} in standard deviations of {scope}", (values - means) / np.sqrt(variances)
    if has_times and scope == SOURCE_OUTGOING:
        yield f"{name} relative to the maximum of {scope}", values - index.reduce_values(np.fmax, values, ranges)


def iter_category_columns(rows: EdgeRows, categories: dict[str, AnyArray]) -> Columns:
    """Yield how usual each row's category is for its source, such as a country or a type of device."""

    def count_rows(keys: AnyArray) -> AnyArray:
        if rows.times is None:
            return np.asarray(np.bincount(inverse := np.unique(keys, return_inverse=True)[1])[inverse] - 1)
        return EventIndex(keys, rows.times).find_ranges(keys, rows.times).counts

    totals = count_rows(rows.sources) if categories else 0
    for name, codes in categories.items():
        counts = count_rows(rows.sources.astype(np.int64) * (int(codes.max()) + 1) + codes)
        yield f"fraction of {SOURCE_OUTGOING} with the same {name}", (counts + 1) / (totals + 1)


def iter_calendar_columns(epoch_seconds: AnyArray) -> Columns:
    days = np.where(np.isfinite(epoch_seconds), epoch_seconds, np.nan) / SECONDS_PER_DAY
    yield "hour of the day", days % 1 * 24
    yield "day of the week", np.floor(days + 3) % 7  # day 0 was a Thursday, so that Monday is 0


def build_normalized_adjacency(rows: EdgeRows) -> csr_array:
    """Return which pairs have a row at all, scaled by the inverse square roots of both degrees."""
    matrix = csr_array((np.ones(len(rows), np.float32), (rows.sources, rows.targets)), (rows.node_count,) * 2)
    matrix = matrix if rows.is_bipartite else matrix + matrix.T
    row_degrees = np.diff(matrix.indptr)
    matrix.data[:] = 1 / np.sqrt(np.repeat(row_degrees, row_degrees) * np.bincount(matrix.indices)[matrix.indices])
    return matrix


def fit_spectral_basis(rows: EdgeRows, context: RunContext) -> Float32Array:
    """Return `[nodes, SPECTRAL_DIMENSIONS]`, the leading right singular vectors of the normalized adjacency."""
    return compute_principal_components(build_normalized_adjacency(rows), context)[:, :SPECTRAL_DIMENSIONS].copy()


def compute_spectral_vectors(rows: EdgeRows, basis: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return a unit vector for each node as a source and as a target. A node beyond `basis` has its neighbors'."""
    matrix = build_normalized_adjacency(rows)
    source_vectors = multiply_sparse_dense(matrix, np.pad(basis, ((0, rows.node_count - len(basis)), (0, 0))))
    target_vectors = multiply_sparse_dense(matrix.T.tocsr(), source_vectors) if rows.is_bipartite else source_vectors
    return normalize_l2(source_vectors), normalize_l2(target_vectors)


def iter_neighbor_degree_columns(rows: EdgeRows) -> Columns:
    """These read every row, so they are only for a table without times."""
    tails = np.r_[rows.sources, rows.targets]
    degrees = np.bincount(tails)
    means = np.bincount(tails, np.log1p(degrees)[np.roll(tails, len(rows))]) / np.maximum(degrees, 1)
    for role, nodes in ("source", rows.sources), ("target", rows.targets):
        yield f"mean degree of the {role}'s neighbors", means[nodes]
