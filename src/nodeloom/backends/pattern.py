"""CSR sparsity patterns, and deterministic gather and scatter operations on tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nodeloom.backends.array_types import Int32Array, Int64Array
from nodeloom.backends.device import upload_cached
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.config.errors import InputError


@dataclass(frozen=True, eq=False)
class Pattern:
    """The structure of a sparse matrix in compressed sparse row (CSR) format, with its derived arrays cached.

    Attributes:
        indptr: `[height + 1]` int64 offsets. Row i has the entries `indptr[i]:indptr[i + 1]`.
        picks: `[entries]` int32 column indices. `rows` holds the matching row indices.
        width: The number of columns.
    """

    indptr: Int64Array
    picks: Int32Array
    width: int

    @classmethod
    def of(cls, rows: Int32Array, columns: Int32Array, height: int, width: int) -> tuple[Self, Int64Array]:
        """Build a pattern from coordinates in any order.

        Args:
            rows: `[entries]` integer row indices.
            columns: `[entries]` integer column indices.
            height: The number of rows.
            width: The number of columns.

        Returns:
            The pattern, and the index that each of its entries had in `rows` and `columns`.

        Raises:
            InputError: If the arrays differ in length, are not integers, or hold an index out of range.
        """
        rows = np.asarray(rows)
        columns = np.asarray(columns)
        for name, indices, count in ("rows", rows, height), ("columns", columns, width):  # kernels check no bounds
            if (
                indices.shape != (len(rows),)
                or indices.dtype.kind not in "iu"
                or (len(rows) and not 0 <= indices.min() <= indices.max() < count)
            ):
                raise InputError(f"`{name}` must hold {len(rows):,} integers from 0 to {count - 1:,}.")
        indptr, order = group_by_key(np.ascontiguousarray(rows, np.int32), height)
        return cls(indptr, columns[order].astype(np.int32, copy=False), width), order

    @property
    def height(self) -> int:
        return len(self.indptr) - 1

    @property
    def size(self) -> int:
        return len(self.picks)

    @cached_property
    def row_lengths(self) -> Int64Array:
        return np.diff(self.indptr)

    @cached_property
    def rows(self) -> Int32Array:
        """The row of each entry."""
        return np.repeat(np.arange(self.height, dtype=np.int32), self.row_lengths)

    @cached_property
    def transposed(self) -> tuple["Pattern", Int64Array]:
        return Pattern.of(self.picks, self.rows, self.width, self.height)

    @cached_property
    def entry_pattern(self) -> "Pattern":
        """The same rows with one column per entry, for summing per-entry values."""
        if self.size > np.iinfo(np.int32).max:
            raise InputError(f"A batch has {self.size:,} arcs, and must have under 2³¹. Set `fanout` to sample them.")
        return Pattern(self.indptr, np.arange(self.size, dtype=np.int32), self.size)

    @cached_property
    def _first_rows_cache(self) -> dict[int, "Pattern"]:
        return {}

    def get_first_rows(self, height: int) -> "Pattern":
        """Return the pattern of the first `height` rows."""
        if height == self.height:
            return self
        if height not in self._first_rows_cache:
            picks = self.picks[: self.indptr[height]]
            self._first_rows_cache[height] = Pattern(self.indptr[: height + 1], picks, self.width)
        return self._first_rows_cache[height]

    def select_entries(self, rows: Int32Array) -> tuple[Int64Array, Int64Array]:
        """Return the `indptr` of the submatrix of `rows`, and the indices of its entries."""
        counts = self.row_lengths[rows]
        indptr = lengths_to_indptr(counts)
        return indptr, np.arange(indptr[-1]) + np.repeat(self.indptr[rows] - indptr[:-1], counts)


def lengths_to_indptr(counts: Int64Array) -> Int64Array:
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def take_rows(values: Tensor, indices: Int32Array | Int64Array | Tensor) -> Tensor:
    """Return `values[indices]`, by the torch operation whose backward pass is deterministic on this device."""
    index = indices if isinstance(indices, Tensor) else upload_cached(indices, values.device)
    return values.index_select(0, index) if values.is_cpu else values[index]


def sum_by_group(values: Tensor, groups: Int32Array, count: int) -> Tensor:
    """Sum `values` into `count` groups, deterministically and in float64."""
    zeros = values.new_zeros(count, dtype=torch.float64)
    index = upload_cached(groups, values.device)
    doubles = values.double()
    sums = zeros.index_add(0, index, doubles) if values.is_cpu else zeros.index_put([index], doubles, accumulate=True)
    return sums.to(values.dtype)
