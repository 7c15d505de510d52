"""Exact top-k nearest-neighbor search by cosine similarity."""

import numpy as np
from numpy.typing import NDArray

from nodeloom.io.blocks import Vectors, iter_row_blocks
from nodeloom.runtime.global_state import use_default_error_state

Neighbors = tuple[NDArray[np.intp], NDArray[np.intp], Vectors]  # a count for each query; all rows; their cosines


class CosineIndex:
    """A row of zeros has no direction, so it has no neighbors and is never one."""

    @use_default_error_state()
    def __init__(self, vectors: Vectors) -> None:
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
        self.is_zero = norms == 0
        self.unit_vectors = np.divide(vectors, np.where(self.is_zero, 1, norms)[:, None], out=np.empty_like(vectors))

    def search_rows(self, rows: NDArray[np.intp], top: int) -> Neighbors:
        """Find the neighbors of the index's own `rows`, which are not their own neighbors."""
        return self._search(self.unit_vectors[rows], top, rows)

    @use_default_error_state()
    def search_vectors(self, vectors: NDArray[np.floating], top: int) -> Neighbors:
        scales = np.abs(vectors).max(axis=1, keepdims=True)  # so that any finite values fit in float32
        scaled = (vectors / np.where(scales > 0, scales, 1)).astype(np.float32)
        return self._search(CosineIndex(scaled).unit_vectors, top, None)

    @use_default_error_state()
    def _search(self, queries: Vectors, top: int, excluded_rows: NDArray[np.intp] | None) -> Neighbors:
        top = max(0, min(top, int((~self.is_zero).sum()) - (excluded_rows is not None)))
        counts = np.where(queries.any(axis=1), top, 0)
        answered = np.flatnonzero(counts)
        neighbors = np.empty((len(answered), top), np.intp)
        cosines = np.empty((len(answered), top), np.float32)
        for block in iter_row_blocks(len(answered), len(self.unit_vectors), 1 << 24):
            estimates = queries[answered[block]] @ self.unit_vectors.T
            estimates[:, self.is_zero] = -np.inf
            if excluded_rows is not None:
                estimates[np.arange(len(estimates)), excluded_rows[answered[block]]] = -np.inf
            for index, row_estimates in enumerate(estimates, block.start):
                neighbors[index], cosines[index] = self._rerank(queries[answered[index]], row_estimates, top)
        return counts, neighbors.ravel(), cosines.ravel()

    def _rerank(self, query: Vectors, estimates: Vectors, top: int) -> tuple[NDArray[np.intp], Vectors]:
        # The rounding of a matrix product depends on the position. Rescoring the candidates one by one makes equal
        # vectors tie, and the result independent of the other queries.
        tolerance = 2 * self.unit_vectors.shape[1] * np.finfo(np.float32).eps
        candidates = np.flatnonzero(estimates >= np.partition(estimates, -top)[-top] - tolerance)
        exact = np.einsum("ij,j->i", self.unit_vectors[candidates], query, dtype=np.float64)
        cosines = exact.clip(-1, 1).astype(np.float32)
        best = np.argsort(-cosines, kind="stable")[:top]
        return candidates[best], cosines[best]
