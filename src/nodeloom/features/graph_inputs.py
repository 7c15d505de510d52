"""Encodes a graph collection as arrays. Once the encoder is fitted, each graph is encoded independently."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, issparse

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array, Int64Array
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.config.errors import InputError
from nodeloom.config.options import format_argument
from nodeloom.features import Preparation
from nodeloom.features.encoders import TableEncoder
from nodeloom.features.leakage import describe_blank_columns, drop_blank_columns, is_blank_on_rows, require_values
from nodeloom.features.local_structure import compute_local_structure
from nodeloom.features.preparation import NO_FEATURE_DIAGNOSTICS
from nodeloom.features.table_preparation import MAX_EDGE_CATEGORIES, TablePreparation
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import to_dense
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.edge_list import validate_membership
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_name_list, format_nonzero_count
from nodeloom.tables.column_names import find_best_matches
from nodeloom.tables.roles import ColumnRoles
from nodeloom.tables.smiles import SMILES_PATTERNS
from nodeloom.tables.table import Table, cast_to_text

MAX_RELATIVE_WEIGHT = 1e6  # in median weights, so that sums over several layers stay finite


@dataclass(frozen=True, eq=False)
class GraphCollection:
    graph: Graph
    names: pl.Series
    graph_indices: Int32Array  # of each node
    data: NodeData  # one row per graph
    smiles: pl.Series | None = None  # of a table of molecules, with null for an invalid string

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        """Without a graph table, the graphs are those that the nodes name."""
        membership = graph.node_data.graph
        data = graph.graph_data
        if membership is None or data is None or data.graph is None:
            check_unread_smiles(graph)
            endpoints = [graph.sources(), graph.indices]
            membership = validate_membership(graph.node_data, graph.ids, Table("the collection", []), endpoints)
            names = membership.unique(maintain_order=True)
            data = NodeData(len(names), Table("the graph table (`graphs`)", []))
        else:
            names = data.graph
        graph_indices = membership.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int32)
        names = restore_name_dtype(names, graph.graph_data or graph.node_data)
        collection = cls(graph, names.alias("graph"), graph_indices, data)
        return collection.attach_smiles() if "smiles" in data.roles.indices else collection

    def attach_smiles(self) -> Self:
        """Also blank the labels of the rows without a valid string, which are then neither trained on nor scored."""
        data = self.data
        is_valid = pl.Series(np.bincount(self.graph_indices, minlength=len(self.names)) > 0)
        columns = list(data.table.columns)
        smiles = cast_to_text(columns[data.roles.indices["smiles"]])
        if not is_valid.all():
            for index in {data.roles.indices[role] for role in ("label", "target") if role in data.roles.indices}:
                column = cast_to_text(columns[index]) if columns[index].dtype == pl.Object else columns[index]
                columns[index] = column.zip_with(is_valid, column.clear(len(column)))
            data = replace(data, table=replace(data.table, columns=columns))
        return replace(self, data=data, smiles=smiles.zip_with(is_valid, smiles.clear(len(smiles))))

    def compute_valid_mask(self) -> AnyArray:
        """Return whether each graph can be predicted. Only an invalid molecule cannot."""
        return np.ones(len(self.names), bool) if self.smiles is None else self.smiles.is_not_null().to_numpy()

    def list_column_names(self) -> tuple[tuple[str, ...], ...]:
        """Return the feature columns of each table, in which the collections of several targets may differ."""
        tables = self.data, self.graph.node_data, *(store.data for store in self.graph.edge_stores)
        return tuple(tuple(data.features.names) for data in tables)

    def drop_blank_columns(self, rows: Int64Array) -> tuple[Self, Diagnostics]:
        """Return a copy without the graph, node and edge columns that are blank throughout the graphs `rows`."""
        is_queried = np.isin(self.graph_indices, rows)
        data, notes = drop_blank_columns(self.data, rows, "graph")
        if self.smiles is not None:  # the columns of atoms and bonds follow from the strings, so none is an outcome
            return replace(self, data=data), notes
        nodes = np.flatnonzero(is_queried)
        node_data, node_notes = drop_blank_columns(self.graph.node_data, nodes, "graph", self.graph_indices)
        graph = replace(self.graph, node_data=node_data) if node_notes else self.graph
        for store in graph.edge_stores:  # a collection has at most one
            table = store.data.features
            edge_rows = np.flatnonzero(is_queried[store.sources])
            if names := [column.name for column in table.columns if is_blank_on_rows(table, column, edge_rows)]:
                table = replace(table, columns=[column for column in table.columns if column.name not in names])
                roles = ColumnRoles({}, tuple(range(len(table.columns))))
                graph = replace(graph, edge_stores=(replace(store, data=NodeData(store.num_rows, table, roles)),))
                notes += describe_blank_columns(format_name_list([repr(name) for name in names]), "graph")
        return replace(self, graph=graph, data=data), notes + node_notes


def check_unread_smiles(graph: Graph) -> None:
    """A table of molecules with columns such as `source` and `target` is read as edges, which form no collection."""
    names = [column.name for column in graph.columns if column.table == "edges"]
    if graph.node_data.graph is None and (indices := find_best_matches(names, SMILES_PATTERNS[:-1])):
        option = format_argument("smiles", names[indices[0]])
        raise InputError(
            f"The table was read as edges, and has no graph column. If each row is a molecule, pass {option}."
        )


def restore_name_dtype(names: pl.Series, data: NodeData) -> pl.Series:
    """Return `names` as integers if they were passed as integers from Python."""
    index = data.roles.indices.get("graph")
    integers = names.cast(pl.Int64, strict=False)
    is_integer = data.has_integer_graph_ids if index is None else data.table.columns[index].dtype.is_integer()
    return integers if is_integer and not integers.has_nulls() else names


@dataclass(frozen=True, eq=False)
class GraphInputs:
    """Nodes are sorted by graph, and arcs by target. A feature matrix may have no columns."""

    node_offsets: Int64Array  # of each graph's nodes
    node_features: Float32Array
    sparse_features: csr_array  # the node features that are wide and sparse
    structure_features: Float32Array
    indptr: Int64Array  # of the arcs that enter each node
    sources: Int32Array
    edge_features: Float32Array  # with a column for each frequent relation
    weights: Float32Array | None
    relations: Int32Array | None
    graph_features: Float32Array
    directed: bool
    diagnostics: Diagnostics

    def __len__(self) -> int:
        return len(self.node_offsets) - 1

    @cached_property
    def graph_indices(self) -> Int32Array:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.node_offsets))

    @cached_property
    def targets(self) -> Int32Array:
        return np.repeat(np.arange(len(self.node_features), dtype=np.int32), np.diff(self.indptr))

    @cached_property
    def sizes(self) -> Int64Array:
        """The node count and the arc count of each graph, `[graphs, 2]`."""
        return np.diff([self.node_offsets, self.indptr[self.node_offsets]]).T


@dataclass(frozen=True, eq=False)
class GraphInputEncoder:
    preparation: Preparation
    graph_table_encoder: TableEncoder
    relations: tuple[str, ...]  # in descending order of frequency
    median_weight: float
    diagnostics: Diagnostics = ()
    complete_graph_columns: tuple[str, ...] = ()  # those without an empty cell in training

    @classmethod
    def fit(cls, collection: GraphCollection) -> Self:
        graph = collection.graph
        preparation = Preparation.fit(graph)
        data = collection.data
        table = TablePreparation.fit(data.features, graph.read_options, dense=True, listed_count=data.num_listed)
        weights = np.ones(len(graph.indices)) if graph.weights is None else graph.weights
        median_weight = float(np.median(weights[weights > 0])) if weights.any() else 1.0
        relation_counts = Counter(() if graph.relations is None else graph.relations[weights > 0].tolist())
        relations = tuple(graph.relation_names[code] for code, _ in relation_counts.most_common())
        node_columns = (column for column in graph.columns if column.table == "nodes")
        node_labels = [repr(column.name) for column in node_columns if column.role in ("label", "target")]
        notes = {
            "edge types": format_nonzero_count(len(relations), "relation"),
            "graph features": list(table.used_notes),
            "left out of the graph table": list(table.dropped_notes),
            "left out of the node table as a label (rename it to make it a feature)": node_labels,
        }
        diagnostics = preparation.diagnostics
        if collection.smiles is not None:  # the columns of atoms and bonds are not the user's
            diagnostics = ()
        elif diagnostics == NO_FEATURE_DIAGNOSTICS:
            diagnostics = create_notes("features", "no node or edge features")
        messages = (f"{heading}: {', '.join(items)}" for heading, items in notes.items() if items)
        diagnostics += create_notes("features", *messages)
        return cls(preparation, table.encoder, relations, median_weight, diagnostics, table.complete_columns)

    def transform(self, collection: GraphCollection, quiet: bool) -> GraphInputs:
        require_values(collection.data.features, self.graph_table_encoder, self.complete_graph_columns)
        graph = collection.graph
        node_count = graph.num_nodes
        node_offsets, node_order = group_by_key(collection.graph_indices, len(collection.names))
        sorted_indices = np.empty(node_count, np.int32)
        sorted_indices[node_order] = np.arange(node_count)
        relations = self.encode_relations(graph)
        weights = np.ones(len(graph.indices))
        if graph.weights is not None:
            weights = graph.weights.clip(0, MAX_RELATIVE_WEIGHT * self.median_weight) / self.median_weight
        kept_arcs = np.flatnonzero((weights > 0) & (relations >= 0))
        indptr, arc_order = group_by_key(sorted_indices[graph.indices[kept_arcs]], node_count)
        arcs = kept_arcs[arc_order]
        sources = sorted_indices[graph.sources()[arcs]]
        adjacency = csr_array((weights[arcs], sources, indptr), (node_count, node_count))
        one_hot_relations = relations[:, None] == np.arange(min(len(self.relations), MAX_EDGE_CATEGORIES))
        node_blocks = self.preparation.encode_node_parts(graph)
        dense_blocks = [block for block in node_blocks if not issparse(block)]
        sparse_blocks = (block[node_order] for block in node_blocks if issparse(block))
        text_encoder = graph.read_options.text_encoder
        graph_blocks = list(self.graph_table_encoder.encode_blocks(collection.data.features, text_encoder))
        unseen_count = int(((relations < 0) & graph.compute_edge_mask()).sum())
        notes = format_nonzero_count(unseen_count, "edge", "of a relation that the model has not seen left out")
        return GraphInputs(
            node_offsets=node_offsets,
            node_features=stack_columns(dense_blocks, node_count)[node_order],
            sparse_features=next(sparse_blocks, csr_array((node_count, 0), dtype=np.float32)),
            structure_features=compute_local_structure(adjacency, graph.directed, graph.weights is not None, quiet),
            indptr=indptr,
            sources=sources,
            edge_features=stack_columns([self.preparation.edges(graph), one_hot_relations], len(weights))[arcs],
            weights=None if graph.weights is None else weights[arcs].astype(np.float32),
            relations=relations[arcs] if self.relations else None,
            graph_features=stack_columns(graph_blocks, len(collection.names)),
            directed=graph.directed,
            diagnostics=create_notes("input", *notes),
        )

    def encode_relations(self, graph: Graph) -> Int32Array:
        """Return each arc's index in `relations`, or -1 for an unseen relation."""
        if not self.relations or not len(graph.indices):
            return np.zeros(len(graph.indices), np.int32)
        if graph.relations is None:
            raise InputError("The model was trained with relations, and these edges have none. Add a relation column.")
        codes = {name: code for code, name in enumerate(self.relations)}
        return np.array([codes.get(name, -1) for name in graph.relation_names], np.int32)[graph.relations]


def stack_columns(blocks: list[Any], row_count: int) -> Float32Array:
    dense_blocks = [to_dense(block) for block in blocks if block is not None]
    return np.hstack([np.empty((row_count, 0)), *dense_blocks], dtype=np.float32)
