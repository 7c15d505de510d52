"""Solvers of the regularized kernel system (K + noise I) x = y, on subsets of the rows of K."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_factor, cho_solve, eigh, get_lapack_funcs

from nodeloom.backends.array_types import AnyArray

Operator = Callable[[AnyArray], AnyArray]

MAX_ITERATIONS = 100
PRECONDITIONER_RANK = 400
KERNEL_TOLERANCE = 0.005


def solve_conjugate_gradients(
    multiply: Operator, y_true: AnyArray, tolerance: float, precondition: Operator = np.copy
) -> AnyArray:
    """Solve a positive definite system for each row of `y_true`, until its residual norm shrinks by `tolerance`."""
    solution = np.zeros_like(y_true)
    residuals = y_true.copy()
    directions = np.zeros_like(y_true)
    max_squared_norms = tolerance**2 * compute_dots(y_true, y_true)
    previous_dots: AnyArray | float = 1.0
    for _ in range(MAX_ITERATIONS):
        is_active = compute_dots(residuals, residuals) > np.maximum(max_squared_norms, 1e-12)
        if not is_active.any():
            break
        preconditioned = precondition(residuals) * is_active
        dots = compute_dots(residuals, preconditioned)
        directions = preconditioned + dots / previous_dots * directions
        products = multiply(directions)
        steps = is_active * dots / compute_dots(directions, products)
        solution += steps * directions
        residuals -= steps * products
        previous_dots = dots
    return solution


def compute_dots(left: AnyArray, right: AnyArray) -> AnyArray:
    """Return the products along the last axis, kept above 0 so that they can divide."""
    return np.asarray((left * right).sum(axis=-1, keepdims=True).clip(1e-20))


def solve_directly(covariance: AnyArray, masks: AnyArray, noise: float, y_true: AnyArray) -> AnyArray:
    """Return x `[subsets, outputs, rows]` for `y_true` of that shape. Both are 0 outside `masks` `[subsets, rows]`."""
    solution = np.zeros_like(y_true)
    for mask, subset_solution, subset_y in zip(masks, solution, y_true, strict=True):
        subset_solution[:, mask] = solve_submatrix(covariance, np.flatnonzero(mask), noise, subset_y[:, mask].T).T
    return solution


def solve_submatrix(covariance: AnyArray, indices: AnyArray, noise: float, y_true: AnyArray) -> AnyArray:
    """Solve (covariance[indices, indices] + noise I) x = y_true, with more noise if rounding makes it indefinite."""
    matrix = np.empty((len(indices), len(indices)), covariance.dtype)
    for row, index in zip(matrix, indices, strict=True):  # several times faster than `np.ix_`
        covariance[index].take(indices, out=row, mode="clip")
    matrix[np.diag_indices_from(matrix)] += noise
    factor, status = get_lapack_funcs("potrf", (matrix,))(matrix.T, overwrite_a=True, clean=False, lower=True)
    if status:
        return solve_submatrix(covariance, indices, 10 * noise, y_true)
    return np.asarray(cho_solve((factor, True), y_true.astype(factor.dtype), check_finite=False))


def solve_iteratively(covariance: AnyArray, masks: AnyArray, noise: float, y_true: AnyArray) -> AnyArray:
    """As `solve_directly`, in quadratic time: all subsets share each product with `covariance`.

    The preconditioner is a Nyström approximation plus the remaining diagonal, inverted by Woodbury's identity.
    """
    landmarks = np.unique(np.linspace(0, len(covariance) - 1, PRECONDITIONER_RANK).astype(np.intp))
    columns = covariance[landmarks].astype(np.float64)
    eigenvalues, eigenvectors = eigh(columns[:, landmarks])
    is_kept = eigenvalues > 1e-6 * eigenvalues[-1]
    factors = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T @ columns
    diagonal = (covariance.diagonal() - np.square(factors).sum(axis=0)).clip(0) + noise
    scaled_factors = factors / np.sqrt(diagonal)
    subset_factors = (scaled_factors[:, mask] for mask in masks)
    capacitances = [cho_factor(each @ each.T + np.eye(len(each))) for each in subset_factors]

    def precondition(residuals: AnyArray) -> AnyArray:
        scaled = residuals / diagonal
        projections = (scaled.reshape(-1, len(diagonal)) @ factors.T).reshape(*scaled.shape[:2], -1)
        weights = np.vstack([cho_solve(each, rows.T).T for each, rows in zip(capacitances, projections, strict=True)])
        return np.asarray((scaled - (weights @ factors).reshape(scaled.shape) / diagonal) * masks[:, None])

    def multiply(directions: AnyArray) -> AnyArray:
        products = directions.reshape(-1, len(diagonal)).astype(covariance.dtype) @ covariance
        return np.asarray(products.reshape(directions.shape) * masks[:, None] + noise * directions)

    return solve_conjugate_gradients(multiply, y_true, KERNEL_TOLERANCE, precondition)
