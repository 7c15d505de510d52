"""`LabelChannels`: labels as a few standardized numbers, which can be averaged and factorized."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray, Float32Array

NUMERIC_CHANNEL = "mean label"
MIN_BALANCED_FREQUENCY = 0.4
OFFSET_STEP = 1 / 16  # in standard deviations
MAX_CHANNEL_COUNT = 32
MAX_CHANNEL_CELLS = 20_000_000  # rows × channels


@dataclass(frozen=True, eq=False)
class LabelChannels:
    names: tuple[str, ...]  # of each channel's mean
    weights: Float32Array  # [outputs, channels]
    offsets: Float32Array

    @classmethod
    def fit(cls, classes: pl.Series | None, y_true: Any, row_count: int) -> Self:
        """Of two classes take a rare one, or else the second. Of more take the most frequent.

        If those are numbers, their rank comes first.

        Args:
            classes: The name of each output, or None for regression.
            y_true: The encoded targets of the training rows.
            row_count: The size of the table, which limits the number of channels.
        """
        if classes is None:
            return cls((NUMERIC_CHANNEL,), np.ones((1, 1), np.float32), np.zeros(1, np.float32))
        frequencies = y_true.mean(axis=0)
        order = np.argsort(-frequencies, kind="stable")
        is_binary = len(classes) == 2 and y_true.nnz == y_true.shape[0]
        if is_binary:
            order = np.array([int(frequencies[0] >= MIN_BALANCED_FREQUENCY)])
        else:
            order = order[: np.clip(MAX_CHANNEL_CELLS // row_count, 2, MAX_CHANNEL_COUNT)]
        names = [f"rate of class {name!r}" for name in classes.gather(order)]
        weights = (np.arange(len(classes))[:, None] == order).astype(float)
        numbers = classes.cast(pl.Float64, strict=False).to_numpy()
        if not is_binary and np.isfinite(numbers).all():
            names.insert(0, NUMERIC_CHANNEL)
            weights = np.c_[numbers.argsort().argsort(), weights]
        values = y_true @ weights
        # Every row's features depend on these statistics. Rounded, they almost never depend on a single label.
        stds = 2 ** (np.round(2 * np.log2(values.std(axis=0).clip(1e-3))) / 2)
        offsets = np.round(values.mean(axis=0) / stds / OFFSET_STEP) * OFFSET_STEP
        return cls(tuple(names), (weights / stds).astype(np.float32), offsets.astype(np.float32))

    def encode(self, y_true: Any, rows: AnyArray, row_count: int) -> Float32Array:
        """Return `[row_count, channels]` from `y_true`, the encoded targets of `rows`. The other rows are NaN."""
        labels = np.full((row_count, len(self.names)), np.nan, np.float32)
        labels[rows] = y_true @ self.weights - self.offsets
        return labels
