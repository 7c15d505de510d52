"""`BoundEmbedding`: the vectors of one graph's nodes, kept equal to `Embedder.predict` while the graph grows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int32Array
from nodeloom.embeddings.embedder import Embedder, EmbeddingTable
from nodeloom.graph import Graph
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, TrainingIndices
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.lazy import Lazy


class ComputedVectors(NamedTuple):
    is_computed: np.ndarray  # by node
    nodes: np.ndarray  # where `is_computed` is true
    vectors: Float32Array


@dataclass(frozen=True, eq=False)
class BoundEmbedding:
    """A trained row of a table never changes. The other vectors are computed once per update, when one is needed."""

    embedder: Embedder
    context: RunContext
    rows: TrainingIndices | None  # in the table of an `EmbeddingTable`
    computed: Lazy[ComputedVectors]

    @classmethod
    def from_embedder(cls, embedder: Embedder, graph: Graph, context: RunContext) -> Self:
        rows = TrainingIndices.from_graph(embedder.ids, graph) if isinstance(embedder, EmbeddingTable) else None
        return cls(embedder, context, rows, Lazy(partial(compute_vectors, embedder, graph, rows, context)))

    def precompute(self) -> None:
        self.computed.get()

    def get_vectors(self, nodes: Int32Array) -> Float32Array:
        """Return a new array with the rows `nodes` of `embedder.predict(graph)`."""
        if self.rows is None or not isinstance(self.embedder, EmbeddingTable):
            return self.computed.get().vectors[nodes]
        rows = self.rows.indices[nodes]
        vectors = np.asarray(self.embedder.table[rows])
        if (rows == UNKNOWN_INDEX).any() or not vectors.any(axis=1).all():
            computed = self.computed.get()
            mask = computed.is_computed[nodes]
            vectors[mask] = computed.vectors[computed.nodes.searchsorted(nodes[mask])]
        return vectors

    def add_edges(self, update: GraphUpdate) -> Self:
        rows = self.rows and self.rows.add_nodes(update.graph, update.new_nodes)
        computed = Lazy(partial(compute_vectors, self.embedder, update.graph, rows, self.context))
        return replace(self, rows=rows, computed=computed)


def compute_vectors(
    embedder: Embedder, graph: Graph, rows: TrainingIndices | None, context: RunContext
) -> ComputedVectors:
    if rows is not None and isinstance(embedder, EmbeddingTable):
        is_missing, vectors = embedder.embed_missing_nodes(graph, rows.indices, context)
    else:
        is_missing = np.ones(graph.num_nodes, np.bool_)
        vectors = embedder.predict(graph, context)
    return ComputedVectors(is_missing, np.flatnonzero(is_missing), vectors)
