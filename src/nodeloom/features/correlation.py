"""Choosing the few columns of a wide sparse matrix that trees are trained on."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import Int64Array
from nodeloom.graph.adjacency import to_dense


def select_correlated_features(counts: csr_array, y_true: Any, count: int) -> Int64Array:
    """Return `count` columns of `counts` whose square roots correlate most with any column of `y_true`."""
    roots = counts.astype(np.float64).sqrt()
    y_true = to_dense(y_true)
    std = np.sqrt((roots.power(2).mean(axis=0) - roots.mean(axis=0) ** 2).clip(1e-9))
    correlations = np.abs(roots.T @ ((y_true - y_true.mean(0)) / y_true.std(0).clip(1e-9))).max(axis=1) / std
    return np.sort(np.argsort(-correlations, kind="stable")[:count])
