"""The solvers of kernel systems, against dense equations."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from nodeloom.estimators import graph_ridge, kernel_solvers


@pytest.mark.parametrize("solve", [kernel_solvers.solve_directly, kernel_solvers.solve_iteratively])
@pytest.mark.parametrize("noise", [0.01, 1.0])
def test_solve_each_subset_matches_dense_solution(solve, noise, monkeypatch):
    monkeypatch.setattr(kernel_solvers, "PRECONDITIONER_RANK", 15)
    monkeypatch.setattr(kernel_solvers, "KERNEL_TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 3)).repeat(2, axis=0)  # copies make the kernel singular
    covariance = np.exp(-np.linalg.norm(points[:, None] - points, axis=2))
    masks = rng.random((3, len(points))) < 0.7
    y_true = rng.normal(size=(3, 2, len(points))) * masks[:, None]
    y_true[0, 0] = 0
    for mask, subset_y, actual in zip(masks, y_true, solve(covariance, masks, noise, y_true), strict=True):
        expected = np.linalg.solve(covariance[np.ix_(mask, mask)] + noise * np.eye(mask.sum()), subset_y[:, mask].T)
        np.testing.assert_allclose(actual[:, mask].T, expected, atol=1e-3)
        assert not actual[:, ~mask].any()


def test_solve_ridge_matches_normal_equations(monkeypatch):
    monkeypatch.setattr(graph_ridge, "TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    matrix = (rng.random((30, 50)) < 0.2).astype(np.float32)
    y_true = rng.normal(size=(30, 2)).astype(np.float32)
    expected = np.linalg.solve(matrix.T @ matrix + graph_ridge.PENALTY * np.eye(50), matrix.T @ y_true)
    np.testing.assert_allclose(graph_ridge.solve_ridge(csr_array(matrix), y_true), expected, atol=1e-3)
