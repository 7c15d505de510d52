"""Serving a table of embeddings, whose trained rows no edge changes."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from nodeloom.backends.array_types import Float32Array, Int32Array
from nodeloom.embeddings.bound import BoundEmbedding
from nodeloom.graph import Graph
from nodeloom.graph.growth import GraphUpdate
from nodeloom.io.blocks import get_vector_column_names
from nodeloom.runtime.lazy import Lazy


@dataclass(frozen=True, eq=False)
class VectorState:
    embedding: BoundEmbedding
    id_frame: Lazy[pl.DataFrame]

    @classmethod
    def from_embedding(cls, embedding: BoundEmbedding, graph: Graph) -> Self:
        return cls(embedding, Lazy(lambda: graph.build_id_frame().rechunk()))

    def precompute(self) -> None:
        self.embedding.precompute()
        self.id_frame.get()

    def predict_nodes(self, nodes: Int32Array) -> pl.DataFrame:
        return build_vector_rows(self.id_frame.get(), nodes, self.embedding.get_vectors(nodes))

    def add_edges(self, update: GraphUpdate) -> Self:
        return self.from_embedding(self.embedding.add_edges(update), update.graph)


def build_vector_rows(id_frame: pl.DataFrame, nodes: Int32Array, vectors: Float32Array) -> pl.DataFrame:
    """Return the rows `nodes` of `id_frame` beside `vectors`, several times faster than with a series per dimension."""
    names = get_vector_column_names(vectors.shape[1])[1:]
    if len(nodes) == 1:
        ids = id_frame.slice(int(nodes[0]), 1)
        values = pl.Series(vectors[0]).to_frame().transpose(column_names=names)
    else:
        ids = id_frame[nodes]
        values = pl.Series(vectors).arr.to_struct(names).struct.unnest()
    return pl.concat([ids, values], how="horizontal")
