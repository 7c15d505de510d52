"""The node and edge types that a model was trained on, against which a new graph is checked."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.graph_tables import GraphTables
from nodeloom.tables.table import Table
from nodeloom.tables.two_types import split_into_types


@dataclass(frozen=True)
class EdgeType:
    name: str
    source_type: str | None
    target_type: str | None
    directed: bool
    weighted: bool

    def conform_store(self, store: EdgeStore) -> EdgeStore:
        """Return `store` with the direction of training, and without weights that it then lacked."""
        if (store.source_type, store.target_type) != (self.source_type, self.target_type):
            raise InputError(
                f"The edges {self.name!r} joined {self.source_type!r} to {self.target_type!r} in training, and now "
                f"join {store.source_type!r} to {store.target_type!r}. Correct `source_type` and `target_type`."
            )
        if self.weighted and store.weights is None and store.num_rows:
            raise InputError(f"The edges {self.name!r} had weights in training, and now have none. Add that column.")
        rows = store.rows if self.weighted else replace(store.rows, weights=None)
        return replace(store, rows=rows, directed=self.directed)


@dataclass(frozen=True)
class GraphTypes:
    node_types: tuple[str, ...]
    edge_types: tuple[EdgeType, ...]
    labeled_type: str | None

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        edge_types = tuple(
            EdgeType(
                store.name,
                store.source_type,
                store.target_type,
                graph.directed and store.directed,
                graph.weights is not None and store.weights is not None,
            )
            for store in graph.edge_stores
        )
        return cls(tuple(store.name for store in graph.node_stores), edge_types, graph.labeled_type)

    def conform_graph(self, graph: Graph) -> Graph:
        """Return `graph` with each table's direction and weights as in training. Its types may be in any order."""
        graph = _split_two_kinds(graph)
        if not graph.node_stores:
            listed = format_name_list(list(map(repr, self.node_types)))
            raise InputError(
                f"The model was trained on the node types {listed}, and this graph has none. Give it a schema."
            )
        _check_names("node", self.node_types, tuple(store.name for store in graph.node_stores))
        edge_types = {edge_type.name: edge_type for edge_type in self.edge_types}
        # A table that a relation column divides has an edge type `table.relation` only for the relations in its rows.
        tables = {store.name.partition(".")[0] for store in graph.edge_stores if not store.foreign_key}
        present = tuple(store.name for store in graph.edge_stores)
        required = tuple(name for name in edge_types if name in present or name.partition(".")[0] not in tables)
        _check_names("edge", required, present)
        stores = [edge_types[store.name].conform_store(store) for store in graph.edge_stores]
        if GraphTypes.from_graph(graph).edge_types == tuple(edge_types[name] for name in present):
            return graph
        weights = np.zeros(0) if any(edge_type.weighted for edge_type in self.edge_types) else None
        if weights is None:  # the rows keep theirs, since a weight of 0 marks a non-edge
            stores = [replace(store, rows=old.rows) for store, old in zip(stores, graph.edge_stores, strict=True)]
        directed = any(edge_type.directed for edge_type in self.edge_types)
        return replace(graph, directed=directed, weights=weights).replace_edge_stores(stores)


def _split_two_kinds(graph: Graph) -> Graph:
    """Give types to a table such as `user_id,item_id`, which was read without them since no ids collide."""
    store = next(iter(graph.edge_stores), None)
    if store is None or not store.joins_two_kinds or graph.relation_names or graph.node_data.table.columns:
        return graph
    names = {column.role: column.name for column in graph.columns if column.table == "edges"}
    columns = [graph.ids.gather(store.sources).alias(names["source"])]
    columns.append(graph.ids.gather(store.targets).alias(names["target"]))
    columns += [] if store.weights is None else [pl.Series("weight", store.weights)]
    table = Table(store.data.table.origin, columns, text_ids=False)
    inputs = split_into_types(GraphTables(table), (0, 1))
    assert inputs is not None
    typed = Graph.assemble(table.origin, *inputs, ReadOptions())
    stores = (replace(typed.edge_stores[0], data=store.data),)
    return replace(typed, edge_stores=stores, read_options=graph.read_options)


def _check_names(kind: str, expected: tuple[str, ...], actual: tuple[str, ...]) -> None:
    if unknown := format_name_list([repr(name) for name in actual if name not in expected]):
        listed = format_name_list(list(map(repr, expected)))
        raise InputError(
            f"The model was not trained on the {kind} type {unknown}, only on {listed}. Remove it, or retrain."
        )
    if missing := format_name_list([repr(name) for name in expected if name not in actual]):
        raise InputError(
            f"The model was trained with the {kind} type {missing}, which this graph lacks. Add its table."
        )
