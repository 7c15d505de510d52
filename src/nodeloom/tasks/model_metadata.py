"""`ModelMetadata`: what kind of graph a model was trained on, and how to read another graph in the same way."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from nodeloom.config import Method, ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.config.options import LABEL_OPTIONS, OptionalName
from nodeloom.graph import Graph
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.fingerprint import EdgeFingerprint
from nodeloom.graph.id_spaces import IdSpaces
from nodeloom.runtime.diagnostics import Diagnostics
from nodeloom.tables.labels import is_named_target
from nodeloom.tables.roles import find_named_columns
from nodeloom.tasks.graph_types import GraphTypes

EDGE_ROLES = ("source", "target", "weight", "relation")
COLUMN_LIST_OPTIONS = ("ignore", "categorical", "text")  # not `text_encoder`, with which a model could start a download


@dataclass(frozen=True)
class ModelMetadata:
    """How a model was trained, and on what kind of graph."""

    method: Method
    read_options: ReadOptions  # those that give the tables their meaning, not those that describe a file's syntax
    diagnostics: Diagnostics
    edge_fingerprint: EdgeFingerprint | None = None  # a graph collection has none
    merges_by_pair: bool = True  # see `Graph.merges_by_pair`; true for a model that was saved without this field
    types: GraphTypes | None = None  # of a typed graph
    has_edge_label: bool = False  # `read_options.label` names a column of an edge table
    id_spaces: IdSpaces | None = None  # of an untyped table such as `user_id,item_id`

    @classmethod
    def from_graph(cls, graph: Graph, method: Method, diagnostics: Diagnostics) -> Self:
        columns = {role: getattr(graph.read_options, role) for role in (*EDGE_ROLES, "bipartite", "id", *LABEL_OPTIONS)}
        columns |= {name: getattr(graph.read_options, name) for name in ("time", "smiles", *COLUMN_LIST_OPTIONS)}
        columns["label"] = get_label_name(graph)
        read_options = ReadOptions(directed=graph.directed, unweighted=graph.weights is None, **columns)
        types = None
        if graph.node_stores:  # whether a table has weights is part of its type
            read_options = replace(read_options, unweighted=graph.read_options.unweighted)
            types = GraphTypes.from_graph(graph)
        id_spaces = IdSpaces.from_graph(graph)
        fingerprint = None if graph.graph_data else EdgeFingerprint.from_graph(graph)
        return cls(method, read_options, diagnostics, fingerprint, False, types, has_edge_label(graph), id_spaces)

    def is_unrelated_graph(self, graph: Graph, known_ids: pl.Series) -> bool:
        """Return whether `graph` only reuses `known_ids` for other nodes, as any graph numbered from 0 does."""
        return self.edge_fingerprint is not None and self.edge_fingerprint.conflicts_with(graph, known_ids)

    def get_read_options(self, explicit_options: Container[str]) -> dict[str, Any]:
        """Return the options of `read` that give a new table the same meaning and do not conflict with the user's."""
        saved = self.read_options
        options = {name: getattr(saved, name) for name in ("unweighted", "bipartite", "time", *EDGE_ROLES)}
        options["directed"] = None if self.types else saved.directed
        if "nodes" in explicit_options or self.types:
            options["id"] = saved.id
            options["label_time"] = saved.label_time and OptionalName(saved.label_time)
        if "nodes" in explicit_options or "graphs" in explicit_options or self.types or self.has_edge_label:
            options["missing_label"] = saved.missing_label
        if saved.smiles is not None:  # a new table of molecules may name these columns differently
            options |= {name: OptionalName(value) for name in ("smiles", "id") if (value := getattr(saved, name))}
        if self.has_edge_label:  # or the column might be read as the weight
            options |= {name: getattr(saved, name) or None for name in ("regression", "classification")}
            options["label"] = tuple(map(OptionalName, saved.label_names)) or None
        for name in COLUMN_LIST_OPTIONS:
            options[name] = tuple(map(OptionalName, getattr(saved, name) or ())) or None
        if "weight" in explicit_options or "unweighted" in explicit_options:
            del options["weight"], options["unweighted"]
        return {name: value for name, value in options.items() if value is not None}

    def conform_graph(self, graph: Graph) -> Graph:
        """Return `graph` with the training graph's label column, and without direction or weights that it lacked."""
        if self.types:
            graph = self.conform_edge_columns(self.types.conform_graph(graph))
            stores = list(graph.node_stores)
            for index, store in enumerate(stores):
                if store.name == self.types.labeled_type:
                    stores[index] = replace(store, data=self.conform_labels(store.data, graph.read_options, store.name))
            graph = replace(graph, node_stores=tuple(stores))
            return graph.select_node_type(self.types.labeled_type) if self.types.labeled_type else graph
        if self.id_spaces is not None:
            graph = self.id_spaces.conform_graph(graph)
        if graph.node_stores:
            raise InputError(
                "The model was trained on a graph without types, and this one has types, as a table of users and items "
                "does once an id occurs in both columns. Retrain it on this graph."
            )
        graph = self.conform_edge_columns(graph).adapt_to_model(self.read_options, self.merges_by_pair)
        if self.read_options.directed and not graph.directed:
            raise InputError("The model was trained on a directed graph, and this one is not. Use `directed=True`.")
        if not self.read_options.unweighted and graph.weights is None:
            raise InputError("The model was trained on weighted edges, and these have no weights. Add a weight column.")
        graph = replace(graph, weights=None) if self.read_options.unweighted else graph
        if graph.graph_data:
            graph = replace(graph, graph_data=self.conform_labels(graph.graph_data, graph.read_options))
        else:
            graph = replace(graph, node_data=self.conform_labels(graph.node_data, graph.read_options))
        return graph if self.read_options.directed else graph.undirected()

    def conform_edge_columns(self, graph: Graph) -> Graph:
        """Return `graph` with the time and label columns that options named in training, unless its own name them."""
        saved = self.read_options
        stores = []
        for store in graph.edge_stores:
            data = store.data
            if graph.read_options.time is None:
                data = assign_feature_role(data, "time", saved.time, store.name)
            if self.has_edge_label and not graph.read_options.label:
                data = assign_feature_role(data, "label", saved.label_names[0], store.name)
                if data.roles.features != store.data.roles.features and "label" in data.roles.indices:
                    data = assign_label_column(data, data.table.names[data.roles.indices["label"]])
            stores.append(store if data is store.data else replace(store, data=data))
        return replace(graph, edge_stores=tuple(stores))

    def conform_labels(self, data: NodeData, options: ReadOptions, type_name: str = "") -> NodeData:
        """Return `data` with the model's label, label time and missing labels, unless its own `options` set them."""
        if not options.label_time:
            data = assign_feature_role(data, "label_time", self.read_options.label_time, type_name)
        if self.read_options.missing_label and not options.missing_label:
            data = replace(data, roles=replace(data.roles, missing_labels=self.read_options.missing_label))
        if self.read_options.label and not options.label and not self.has_edge_label:
            data = assign_label_column(data, strip_type_name(self.read_options.label_names[0], type_name))
        return data


def get_label_name(graph: Graph) -> str | None:
    """Return the name of the predicted column, unless that name alone gives it the same role in any table."""
    options = graph.read_options
    data = graph.graph_data or graph.node_data
    column = data.get_column("target" if options.regression else "label")
    if options.label or column is None:
        return next(iter(options.label_names), None)
    return column.name if options.regression or options.classification or is_named_target(column) else None


def has_edge_label(graph: Graph) -> bool:
    """Return whether the option `label` was applied to an edge table. Any other table has first claim on it."""
    names = graph.read_options.label_names
    if not names or not any(store.data.has_target_column for store in graph.edge_stores):
        return False
    tables = [(store.name, store.data) for store in graph.node_stores] or [("", graph.graph_data or graph.node_data)]
    return not any(find_named_columns(data.table, strip_type_name(names[0], name)) for name, data in tables)


def strip_type_name(column_name: str, type_name: str) -> str:
    return column_name.removeprefix(f"{type_name}.") if type_name else column_name


def assign_feature_role(data: NodeData, role: str, name: str | None, type_name: str) -> NodeData:
    """Return `data` with its feature `name` as `role`, or `data` itself if it has no such feature."""
    indices = find_named_columns(data.table, strip_type_name(name, type_name)) if name else []
    if len(indices) != 1 or indices[0] not in data.roles.features:
        return data
    return replace(data, roles=data.roles.assign(role, indices[0], data.table))


def assign_label_column(data: NodeData, name: str) -> NodeData:
    """Return `data` with the column `name` as its label, or with no label if it has no such column."""
    indices = {role: index for role, index in data.roles.indices.items() if role not in ("label", "target")}
    for index, column_name in enumerate(data.table.names):
        if column_name.casefold() == name.casefold():
            indices |= {"label": index, "target": index}
    return replace(data, roles=replace(data.roles, indices=indices))
