"""`Embedder`: the learned state of an embedding method, which also embeds the new nodes of a grown graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices, lookup_training_indices
from nodeloom.graph.neighborhoods import list_outgoing_arcs
from nodeloom.graph.structure import scale_to_unit_mean
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext

DEGREE_EXPONENT = 0.5  # downweights hubs, which carry little information about any one neighbor
MAX_IMPUTATION_HOPS = 32  # a new node farther than this from every known node gets zeros


class Embedder(ABC):
    @abstractmethod
    def embed_nodes(self, graph: Graph, context: RunContext) -> Float32Array:
        """Return an array of shape (graph.num_nodes, dimensions)."""

    def predict(self, data: Graph, context: RunContext) -> Float32Array:
        return self.embed_nodes(data, context)

    @property
    def known_ids(self) -> pl.Series | None:
        """The nodes that were learned by id, or None if the embedder is inductive."""
        return None

    def extend_to_new_nodes(self, graph: Graph, context: RunContext) -> Self:
        """Return an embedder that also knows the new nodes of `graph`."""
        return self

    def bind_rows(self, graph: Graph, context: RunContext) -> Callable[[Int32Array], Float32Array | None] | None:
        """Return a function that embeds a few distinct nodes faster than all, if there is one. It may give None."""
        return None

    def get_receptive_hop_count(self, graph: Graph) -> int | None:
        """Return over how many arcs a new edge can change a vector, or None if there is no limit."""
        return None


@dataclass(frozen=True, eq=False)
class EmbeddingTable(Embedder):
    """A fixed row per known node. A row of zeros was never trained, so its node counts as new once it has edges."""

    ids: pl.Series
    table: Float32Array

    @property
    def known_ids(self) -> pl.Series:
        return self.ids

    def embed_nodes(self, graph: Graph, context: RunContext) -> Float32Array:
        extended = self.extend_to_new_nodes(graph, context)
        return extended.table[lookup_indices(extended.ids, graph.ids)]

    def extend_to_new_nodes(self, graph: Graph, context: RunContext) -> Self:
        rows = lookup_training_indices(self.ids, graph)
        is_new = rows == UNKNOWN_INDEX
        is_missing, vectors = self.embed_missing_nodes(graph, rows, context)
        if not is_missing.any():
            return self
        table = np.concatenate([self.table, vectors[is_new[is_missing]]])
        table[rows[is_missing & ~is_new]] = vectors[~is_new[is_missing]]
        ids = pl.concat([self.ids.cast(pl.String), graph.ids.filter(is_new).cast(pl.String)])
        return replace(self, ids=ids, table=table)

    def embed_missing_nodes(self, graph: Graph, rows: Int32Array, context: RunContext) -> tuple[AnyArray, Float32Array]:
        """Return a mask of the new and the untrained nodes, and their vectors. `rows` indexes `table` by node."""
        is_missing = (rows == UNKNOWN_INDEX) | self.find_untrained_nodes(graph, rows)
        if not is_missing.any():
            return is_missing, self.table[:0]
        return is_missing, self.embed_new_nodes(graph, np.where(is_missing, UNKNOWN_INDEX, rows), context)

    def embed_new_nodes(self, graph: Graph, rows: Int32Array, context: RunContext) -> Float32Array:
        """Give each node whose row is `UNKNOWN_INDEX` the direction of its neighbors' mean, and their mean norm."""

        def gather_with_norms(nodes: AnyArray) -> Float32Array:
            vectors = self.table[rows[nodes]]
            return np.column_stack([vectors, np.linalg.norm(vectors, axis=1)])

        means = average_neighbors(graph, np.flatnonzero(rows == UNKNOWN_INDEX), gather_with_norms)
        return np.asarray(normalize_l2(means[:, :-1]) * means[:, -1:])

    def find_untrained_nodes(self, graph: Graph, rows: Int32Array) -> AnyArray:
        """Return a mask of the nodes with zero vectors that training on `graph` would have embedded."""
        is_zero = self.table[:, 0] == 0  # which spares reading most of the table
        is_zero[is_zero] = ~self.table[is_zero].any(axis=1)
        return np.asarray(is_zero[rows] & (graph.degrees() > 0))


def impute_from_neighbors(graph: Graph, table: Float32Array, is_missing: AnyArray, factor: float = 1) -> Float32Array:
    """Fill the missing rows in place, breadth-first, with `factor` times the weighted mean of the filled neighbors."""
    table[is_missing] = average_neighbors(graph, np.flatnonzero(is_missing), table.__getitem__, factor)
    return table


def average_neighbors(
    graph: Graph, missing_nodes: AnyArray, gather_rows: Callable[[AnyArray], Float32Array], factor: float = 1
) -> Float32Array:
    """Return the rows that `impute_from_neighbors` fills in. It reads only those of the missing nodes' neighbors."""
    from scipy.sparse import csr_array  # loading or searching an `Embedding` must not import SciPy

    simple = graph.undirected().simple()
    arcs, indptr = list_outgoing_arcs(simple, missing_nodes)
    neighbors = simple.indices[arcs]
    weights = (simple.indptr[neighbors + 1] - simple.indptr[neighbors]) ** -DEGREE_EXPONENT
    if simple.weights is not None:
        weights *= scale_to_unit_mean(simple.weights[arcs])
    nodes, columns = np.unique_inverse(np.concatenate([missing_nodes, neighbors]))
    missing_rows, columns = np.split(columns, [len(missing_nodes)])
    adjacency = csr_array((weights, columns, indptr), (len(missing_nodes), len(nodes)))
    table = gather_rows(nodes)
    table[missing_rows] = 0
    is_filled = np.ones(len(nodes), np.bool_)
    is_filled[missing_rows] = False
    for _ in range(MAX_IMPUTATION_HOPS):
        pending = np.flatnonzero(~is_filled[missing_rows])
        weight_sums = adjacency[pending] @ is_filled
        frontier = pending[weight_sums > 0]
        if not len(frontier):
            break
        averaging = adjacency[frontier].multiply(factor / weight_sums[weight_sums > 0, None])
        table[missing_rows[frontier]] = averaging.astype(table.dtype) @ table
        is_filled[missing_rows[frontier]] = True
    return table[missing_rows]
