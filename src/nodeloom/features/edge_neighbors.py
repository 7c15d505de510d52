"""Neighborhood collaborative filtering: the labels that similar nodes have with the same partner."""

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.numba.pair_scores import compute_dense_dots
from nodeloom.graph.adjacency import multiply_sparse_dense

MAX_TABLE_ENTRIES = 8_000_000  # nodes × anchors
MIN_ANCHOR_COUNT = 50
MIN_LABELS_PER_NODE = 8  # with fewer, two nodes seldom share enough partners to be compared
PRIOR_DISTANCE = 2.0  # the mean squared difference of independent standardized labels
PRIOR_PARTNER_COUNT = 3.0
SHARPNESS = 8.0  # a neighbor's weight is exp(-SHARPNESS * distance)


def choose_anchor_count(label_count: int, node_count: int, max_work: int) -> int:
    """Return how many nodes may be neighbors within `max_work`, in labels × anchors, or 0 if too few."""
    count = min(max_work // label_count, MAX_TABLE_ENTRIES // node_count)
    return count if count >= MIN_ANCHOR_COUNT and label_count >= MIN_LABELS_PER_NODE * node_count else 0


def average_over_neighbors(
    owners: AnyArray, partners: AnyArray, values: AnyArray, residuals: AnyArray, queries: AnyArray, anchor_count: int
) -> AnyArray:
    """Return `[3, queries]`: weighted means of `values` and of `residuals`, and the logarithm of the total weight.

    The neighbors of an owner are the `anchor_count` other owners with the most labels. Their distance is the mean
    squared difference of `values` over the partners that both have.

    Args:
        owners, partners, values, residuals: One entry for each visible label.
        queries: `[2, queries]`, the owner and the partner of each row to describe.
        anchor_count: From `choose_anchor_count`.
    """
    results = np.zeros((3, queries.shape[1]), np.float32)
    if not len(values):
        return results
    ids, indices = zip(*(np.unique(nodes, return_inverse=True) for nodes in (owners, partners)), strict=True)
    pairs = np.column_stack([known.searchsorted(nodes) for known, nodes in zip(ids, queries, strict=True)])
    is_known = np.isin(queries[0], ids[0]) & np.isin(queries[1], ids[1])
    pairs = pairs[is_known].astype(np.int32)
    counts, sums, residual_sums = (
        csr_array((terms.astype(np.float32), indices)) for terms in (np.ones(len(values)), values, residuals)
    )
    mask, means, residual_means, squares = (
        csr_array((terms, counts.indices, counts.indptr), counts.shape)
        for terms in (
            np.ones_like(counts.data),
            sums.data / counts.data,
            residual_sums.data / counts.data,
            np.square(sums.data / counts.data),
        )
    )
    anchors = np.argsort(-np.diff(mask.indptr), kind="stable")[:anchor_count]
    anchor_mask, anchor_means, anchor_residuals = (
        matrix[anchors].T.toarray(order="C") for matrix in (mask, means, residual_means)
    )
    weights = multiply_sparse_dense(squares, anchor_mask)
    weights += multiply_sparse_dense(mask, np.square(anchor_means))
    weights -= 2 * multiply_sparse_dense(means, anchor_means)
    weights += PRIOR_DISTANCE * PRIOR_PARTNER_COUNT
    weights /= multiply_sparse_dense(mask, anchor_mask) + PRIOR_PARTNER_COUNT
    np.exp(-SHARPNESS * np.minimum(weights, 2 * PRIOR_DISTANCE), out=weights)
    weights[anchors, np.arange(len(anchors))] = 0
    totals = np.empty((3, len(pairs)), np.float32)
    for total, table in zip(totals, (anchor_means, anchor_residuals, anchor_mask), strict=True):
        compute_dense_dots(weights, table, pairs, total)
    prior_weight = np.exp(-SHARPNESS * PRIOR_DISTANCE)
    totals[2] += prior_weight
    results[:, is_known] = totals[0] / totals[2], totals[1] / totals[2], np.log(totals[2] / prior_weight)
    return results
