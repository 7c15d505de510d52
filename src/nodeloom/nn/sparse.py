"""Sparse and lazily loaded matrices: adjacency matrices and wide node features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from nodeloom.backends.array_types import Int32Array
from nodeloom.backends.buffer_pool import allocate_tensor
from nodeloom.backends.device import upload_cached
from nodeloom.backends.pattern import Pattern, take_rows
from nodeloom.config.errors import InputError
from nodeloom.nn.cache import CacheMixin, cache_result
from nodeloom.nn.operators import weighted_sum

CHUNK_VALUE_COUNT = 2**21


@dataclass(frozen=True, eq=False)
class Sparse(CacheMixin):
    """A CSR matrix. `sparse @ dense` is differentiable with respect to both operands.

    Attributes:
        pattern: The positions of the entries.
        values: `[entries]`.
    """

    pattern: Pattern
    values: Tensor
    dropout_exempt_columns: int = 0  # the number of leading columns that dropout skips

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """Convert a SciPy or torch sparse matrix.

        Args:
            matrix: `[rows, columns]`. SciPy values are cast to float32; torch values keep their dtype and gradient.

        Raises:
            InputError: If `matrix` is neither.
        """
        if isinstance(matrix, Tensor):
            matrix = matrix.to_sparse(layout=torch.sparse_coo).coalesce()
            rows, columns = matrix.indices().to(torch.int32).numpy(force=True)
            return cls(Pattern.of(rows, columns, *matrix.shape)[0], matrix.values())
        if not hasattr(matrix, "tocsr"):
            raise InputError(f"Expected a tensor, an array or a sparse matrix, not a {type(matrix).__name__}.")
        matrix = matrix.tocsr()
        pattern = Pattern(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.shape[1])
        return cls(pattern, torch.from_numpy(matrix.data.astype(np.float32)))

    @classmethod
    def identity(cls, size: int) -> Self:
        """Return one-hot node features. A weight matrix applied to them is a learned embedding per node."""
        return cls(Pattern(np.arange(size + 1), np.arange(size, dtype=np.int32), size), torch.ones(size))

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.height, self.pattern.width

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return self.pattern.height

    def __matmul__(self, x: Tensor) -> Tensor:
        return weighted_sum(self.pattern, self.column, x, lambda: self.transposed.column)

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    @property
    @cache_result
    def column(self) -> Tensor:
        return self.values[:, None]

    @property
    @cache_result
    def transposed(self) -> "Sparse":
        pattern, order = self.pattern.transposed
        return Sparse(pattern, take_rows(self.values, order))

    def with_values(self, values: Tensor) -> Self:
        return type(self)(self.pattern, values, self.dropout_exempt_columns)

    def to(self, device: torch.device | str) -> Self:
        """Return the matrix on `device`."""
        values = self.values.to(device)
        return self if values is self.values else self.with_values(values)

    def to_dense(self) -> Tensor:
        rows = upload_cached(self.pattern.rows, self.device).long()
        columns = upload_cached(self.pattern.picks, self.device).long()
        return self.values.new_zeros(self.shape).index_put((rows, columns), self.values, accumulate=True)


Features = Tensor | Sparse


@dataclass(frozen=True, eq=False)
class LazyFeatures:
    """Features that may not fit in memory, whose rows are loaded on demand."""

    shape: tuple[int, int]
    load_rows: Callable[[Int32Array], Features]

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device) -> "LazyFeatures":
        if device.type == "cpu":
            return self
        return LazyFeatures(self.shape, lambda nodes: self.load_rows(nodes).to(device))

    def __matmul__(self, weight: Tensor) -> Tensor:
        """Multiply in one sequential pass over the rows, which suits disk storage."""
        out = weight.new_empty(len(self), weight.shape[1])
        for span, rows in self.iterate_chunks():
            out[span] = rows @ weight
        return out

    def iterate_chunks(self) -> Iterator[tuple[slice, Features]]:
        step = 1 + CHUNK_VALUE_COUNT // self.shape[1]
        for start in range(0, len(self), step):
            stop = min(start + step, len(self))
            yield slice(start, stop), self.load_rows(np.arange(start, stop, dtype=np.int32))

    def upload_if_dense(self, device: torch.device) -> "Tensor | LazyFeatures":
        """Copy dense features to `device` in chunks, so that the host never holds them whole."""
        if isinstance(self.load_rows(np.zeros(1, np.int32)), Sparse):
            return self
        out = torch.empty(self.shape, device=device)
        for span, rows in self.iterate_chunks():
            out[span].copy_(cast(Tensor, rows))
        return out


def as_features(x: Any) -> Features:
    """Convert a tensor, an array or a sparse matrix to a layer's input type."""
    if isinstance(x, np.ndarray):
        return torch.from_numpy(np.require(x, np.float32, ["C", "W"]))
    return x if isinstance(x, Sparse) or (isinstance(x, Tensor) and x.layout == torch.strided) else Sparse.of(x)


def get_first_rows(x: Features, count: int) -> Features:
    if count == len(x):
        return x
    if isinstance(x, Tensor):
        return x[:count]
    pattern = x.pattern.get_first_rows(count)
    return Sparse(pattern, x.values[: pattern.size])


def select_rows(x: Features | LazyFeatures, rows: Int32Array) -> Features:
    if isinstance(x, LazyFeatures):
        return x.load_rows(rows)
    if isinstance(x, Tensor):
        if x.requires_grad or x.dtype != torch.float32 or not x.is_cpu:
            return take_rows(x, rows)
        return torch.index_select(x, 0, torch.from_numpy(rows), out=allocate_tensor(len(rows), x.shape[1], like=x))
    indptr, entries = x.pattern.select_entries(rows)
    pattern = Pattern(indptr, x.pattern.picks[entries], x.pattern.width)
    return Sparse(pattern, take_rows(x.values, entries), x.dropout_exempt_columns)


def select_columns(x: Features | LazyFeatures, columns: Int32Array) -> Features | LazyFeatures:
    """Select ascending `columns` of constant features on the CPU."""
    if isinstance(x, LazyFeatures):
        shape = len(x), len(columns)
        return LazyFeatures(shape, lambda rows: cast(Features, select_columns(x.load_rows(rows), columns)))
    if isinstance(x, Tensor):
        return x[:, columns]
    matrix = csr_array((x.values.numpy(), x.pattern.picks, x.pattern.indptr), x.shape)
    exempt_count = int(columns.searchsorted(x.dropout_exempt_columns))
    return replace(Sparse.of(matrix[:, columns]), dropout_exempt_columns=exempt_count)


def to_dense(x: Features) -> Tensor:
    return x if isinstance(x, Tensor) else x.to_dense()
