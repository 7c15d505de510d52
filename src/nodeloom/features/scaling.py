"""Feature scaling: robust standardization of dense columns, and L2 normalization of sparse rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from nodeloom.tables.matrix import iter_row_chunks
from nodeloom.tables.numbers import FLOAT32_MAX

Float64Array = NDArray[np.float64]  # one column, with NaN for a missing value
Float32Array = NDArray[np.float32]

LINEAR_RANGE = 3.0  # in robust standard deviations; values beyond it grow logarithmically
MAX_TAIL_LENGTH = 5.0
MIN_STD = 0.5  # so that a rare value is not amplified
SCALER_SAMPLE_SIZE = 50_000
MAX_MAGNITUDE = 1e307  # so that the difference of two quantiles is finite


@dataclass(frozen=True)
class ColumnScaler:
    """Standardizes a column after compressing its tails. A missing value becomes 0."""

    median: float = 0.0
    robust_std: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    has_missing_indicator: bool = False  # in a second column

    @classmethod
    def fit(cls, values: Float64Array, has_missing_indicator: bool) -> Self:
        valid = values[~np.isnan(values)].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        if is_binary(valid):
            return cls(has_missing_indicator=has_missing_indicator)
        if len(valid) > SCALER_SAMPLE_SIZE:
            valid = np.random.default_rng(0).choice(valid, SCALER_SAMPLE_SIZE)
        low, median, high = np.quantile(valid, [0.25, 0.5, 0.75]).tolist()
        distances = np.abs(valid[valid != median] - median)
        robust_std = (high - low) / 1.349 or (float(np.median(distances)) if len(distances) else 1.0)
        compressed = _compress_tails(valid, median, robust_std)
        std = max(float(compressed.std()), MIN_STD)
        return cls(median, robust_std, float(compressed.mean()), std, has_missing_indicator)

    def transform(self, values: Float64Array) -> list[Float32Array]:
        is_missing = np.isnan(values)
        scaled = ((_compress_tails(values, self.median, self.robust_std) - self.mean) / self.std).astype(np.float32)
        scaled[is_missing] = 0
        return [scaled, is_missing.astype(np.float32)] if self.has_missing_indicator else [scaled]


def fit_scalers(columns: Iterable[Float64Array]) -> tuple[ColumnScaler, ...]:
    """Columns with missing values in the same rows share one indicator."""
    scalers = []
    seen_patterns = set()
    for values in columns:
        is_missing = np.isnan(values)
        pattern = np.packbits(is_missing).tobytes()
        scalers.append(ColumnScaler.fit(values, bool(is_missing.any()) and pattern not in seen_patterns))
        seen_patterns.add(pattern)
    return tuple(scalers)


def count_scaled_columns(scalers: Iterable[ColumnScaler]) -> int:
    return sum(1 + scaler.has_missing_indicator for scaler in scalers)


def scale_columns(scalers: Iterable[ColumnScaler], columns: Iterable[Float64Array]) -> Float32Array:
    pairs = zip(scalers, columns, strict=True)
    return np.stack([column for scaler, values in pairs for column in scaler.transform(values)]).T


def scale_matrix(scalers: Sequence[ColumnScaler], matrix: NDArray[np.floating] | csr_array) -> Float32Array:
    """Like `scale_columns`, vectorized over the columns of `matrix`."""
    median, robust_std, mean, std, has_indicator = np.array([[*vars(scaler).values()] for scaler in scalers]).T.copy()
    indicated = np.flatnonzero(has_indicator)
    out = np.empty((matrix.shape[0], len(scalers) + len(indicated)), np.float32)
    for rows in iter_row_chunks(*matrix.shape):
        values = matrix[rows].toarray() if issparse(matrix) else matrix[rows]  # type: ignore[union-attr]
        scores = _compress_tails(np.ascontiguousarray(values, np.float64), median, robust_std)
        is_missing = np.isnan(values)
        scores -= mean
        scores /= std
        scores[is_missing] = 0
        out[rows] = np.insert(scores, indicated + 1, is_missing[:, indicated], axis=1) if len(indicated) else scores
    return out


def is_binary(values: Float64Array) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def is_mostly_zero(columns: Iterable[NDArray[np.floating]]) -> bool:
    """Return whether at least three quarters of the non-missing values are zero."""
    zero_count, valid_count = np.sum([[(values == 0).sum(), (~np.isnan(values)).sum()] for values in columns], axis=0)
    return bool(4 * zero_count >= 3 * valid_count)


def normalize_rows_l2(matrix: NDArray[np.floating] | csr_array) -> csr_array:
    """Scale each row to unit L2 norm, so that document length does not matter. A missing value becomes 0."""
    rows = csr_array(matrix)
    values = np.nan_to_num(rows.data.astype(np.float64), copy=False)
    if np.abs(values).max(initial=0) > FLOAT32_MAX:  # the squares could overflow
        magnitudes = csr_array((np.abs(values), rows.indices, rows.indptr), rows.shape).max(axis=1).toarray()
        values /= np.repeat(magnitudes.clip(1), np.diff(rows.indptr))
    squares = csr_array((values**2, rows.indices, rows.indptr), rows.shape) @ np.ones(rows.shape[1])
    values /= np.repeat(np.where(squares > 0, squares, 1) ** 0.5, np.diff(rows.indptr))
    rows = csr_array((values.astype(np.float32), rows.indices.copy(), rows.indptr.copy()), rows.shape)
    rows.eliminate_zeros()
    return rows


def compute_idf(matrix: csr_array) -> Float32Array:
    """Return the smoothed inverse document frequency of each column."""
    document_counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    return np.asarray(np.log((2 + matrix.shape[0]) / (1 + document_counts)), np.float32)


def _compress_tails(values: Float64Array, median: float | Float64Array, scale: float | Float64Array) -> Float64Array:
    with np.errstate(over="ignore"):
        scores = (values - median) / scale
    flat = scores.reshape(-1)
    outliers = np.flatnonzero(np.abs(flat) > LINEAR_RANGE)
    tails = np.minimum(np.log1p(np.abs(flat[outliers]) - LINEAR_RANGE), MAX_TAIL_LENGTH)
    flat[outliers] = np.copysign(LINEAR_RANGE + tails, flat[outliers])
    return scores
