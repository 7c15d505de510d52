"""Triples of a typed graph, in which a relation determines the type of its source and of its target."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.backends.array_types import Float32Array, Int32Array, Int64Array
from nodeloom.backends.numba.triples import MASKED_SCORE
from nodeloom.estimators.kg.ranking import KnownTripleFilter
from nodeloom.graph import Graph
from nodeloom.graph.stores import TYPE_SEPARATOR
from nodeloom.graph.triples import ENTITY_COLUMNS, RELATION, SOURCE, TARGET, Triples
from nodeloom.tables.table import Table

NO_TYPE = -1


def list_endpoint_types(graph: Graph) -> Int32Array:
    """Return `[relations, 3]`, with the index of each relation's node types in the columns `SOURCE` and `TARGET`."""
    indices = {store.name: index for index, store in enumerate(graph.node_stores)}
    types = np.full((len(graph.relation_names), 3), NO_TYPE, np.int32)
    for store in graph.edge_stores:
        if store.name in graph.relation_names:
            row = graph.relation_names.index(store.name)
            types[row, ENTITY_COLUMNS] = indices[str(store.source_type)], indices[str(store.target_type)]
    return types


class TypedTripleFilter(KnownTripleFilter):
    """Also excludes the triples whose entities are of other types than their relation joins."""

    def __init__(self, triples: Triples, trained_mask: NDArray[np.bool_], graph: Graph) -> None:
        super().__init__(triples, trained_mask)
        self.node_types = graph.compute_node_types()
        self.endpoint_types = list_endpoint_types(graph)

    def mask_known(
        self, scores: Float32Array, queries: Triples, column: int, positions: Int32Array | None = None
    ) -> None:
        super().mask_known(scores, queries, column, positions)
        if column == RELATION:
            for other in ENTITY_COLUMNS:
                scores[self.node_types[queries[:, other], None] != self.endpoint_types[:, other]] = MASKED_SCORE
            return
        other = SOURCE + TARGET - column
        expected = self.endpoint_types[queries[:, RELATION]]
        answer_types = self.node_types if positions is None else self.node_types[positions >= 0]
        scores[answer_types != expected[:, column, None]] = MASKED_SCORE
        scores[self.node_types[queries[:, other]] != expected[:, other]] = MASKED_SCORE

    def select_sources(self, relation: int, nodes: Int32Array) -> Int32Array:
        return np.asarray(nodes[self.node_types[nodes] == self.endpoint_types[relation, SOURCE]])

    def count_negatives(self, triples: Triples) -> Int64Array:
        type_sizes = np.bincount(self.node_types, self.trained_mask).astype(np.int64)
        other_type_counts = self.trained_mask.sum() - type_sizes[self.node_types[triples[:, ENTITY_COLUMNS]]]
        return np.asarray(super().count_negatives(triples) - other_type_counts)


def create_triple_filter(graph: Graph | None, triples: Triples, trained_mask: NDArray[np.bool_]) -> KnownTripleFilter:
    if graph is not None and graph.node_stores:
        return TypedTripleFilter(triples, trained_mask, graph)
    return KnownTripleFilter(triples, trained_mask)


def convert_ids_to_keys(table: Table, graph: Graph) -> Table:
    """Return the text triples of `table` with `type:id` for each entity. Without a relation, it must be given so."""
    columns = list(table.columns)
    for column, role in zip(ENTITY_COLUMNS, ("source_type", "target_type"), strict=True):
        by_relation = {store.name: f"{getattr(store, role)}{TYPE_SEPARATOR}" for store in graph.edge_stores}
        prefixes = columns[RELATION].replace_strict(by_relation, default="", return_dtype=pl.String).fill_null("")
        ids = columns[column]
        keys = prefixes + ids
        has_prefix = pl.select(pl.lit(ids).str.starts_with(pl.lit(prefixes))).to_series()
        is_key = has_prefix & ~keys.is_in(graph.ids.implode())
        columns[column] = ids.zip_with(is_key.fill_null(True), keys).alias(ids.name)
    return replace(table, columns=columns)
