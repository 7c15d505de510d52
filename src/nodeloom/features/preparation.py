"""`Preparation`: feature preprocessing that is fitted on one graph and applies to any."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.encoders import Feature, FeatureBlock, MatrixEncoder, TableEncoder, concat_dense, concat_sparse
from nodeloom.features.node_encoder import NodeEncoder, encode_diagonal_parts, fit_node_types, list_diagonal_features
from nodeloom.features.scaling import Float32Array
from nodeloom.features.table_preparation import MAX_EDGE_CATEGORIES, TablePreparation
from nodeloom.features.text import TextEncoder
from nodeloom.graph import Graph
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.diagnostics import Diagnostics, create_notes, format_account
from nodeloom.tables.ids import IndexArray
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.table import Table

NO_FEATURE_DIAGNOSTICS = create_notes("features", "no features")
NO_EDGE_TABLE = Table("the edges", [])


@dataclass(frozen=True)
class Preparation:
    """Scales numbers, one-hot encodes categories, vectorizes text and imputes missing values. It uses no labels."""

    # These encoders are empty if the graph has types.
    matrix_encoder: MatrixEncoder
    node_encoder: TableEncoder
    edge_encoder: TableEncoder
    diagnostics: Diagnostics
    complete_node_columns: tuple[str, ...] = ()  # those without an empty cell in training
    complete_edge_columns: tuple[str, ...] = ()
    node_types: tuple[NodeEncoder, ...] = ()
    edge_types: tuple[tuple[str, TablePreparation], ...] = ()  # by name, for those with features

    @classmethod
    def fit(
        cls,
        graph: Graph,
        rows: AnyArray | None = None,
        *,
        edges: bool = True,
        edge_rows: Mapping[str, AnyArray] | None = None,
    ) -> Self:
        """Infer the column types of `graph` and fit their encoders, separately for each node type and edge type.

        Args:
            graph: The training graph.
            rows: The indices of the nodes to fit on. A node type without any of them is fitted on all its nodes.
            edges: Whether to use edge features. With False, an invalid cell among them is not an error.
            edge_rows: The indices of the rows to fit on, by the name of their edge store. By default, all.

        Raises:
            InputError: If a numeric or date column has an invalid or ambiguous cell.
        """
        options = graph.read_options
        rows = None if rows is None or not len(rows) else np.asarray(rows)
        node_types = fit_node_types(graph, rows) if graph.node_stores else ()
        nodes = NodeEncoder.fit(graph.node_data, options, None if node_types else rows)
        stores = [store for store in graph.edge_stores if store.data.roles.features]
        edge_types = {
            store.name: TablePreparation.fit(
                store.data.features,
                options,
                (edge_rows or {}).get(store.name),
                name=store.name,
                dense=True,
                max_categories=MAX_EDGE_CATEGORIES,
            )
            for store in stores
            if edges
        }
        diagnostics = _describe_encoders(node_types or (nodes,), edge_types, bool(stores) and not edges)
        if node_types:
            used_types = tuple((name, table) for name, table in edge_types.items() if table.has_features)
            return cls(MatrixEncoder(), TableEncoder(), TableEncoder(), diagnostics, (), (), node_types, used_types)
        arcs = next(iter(edge_types.values()), TablePreparation(TableEncoder()))
        complete_columns = nodes.table.complete_columns, arcs.complete_columns
        return cls(nodes.matrix_encoder, nodes.table.encoder, arcs.encoder, diagnostics, *complete_columns)

    @property
    def account(self) -> str:
        """`diagnostics` as one line: the type that each column was encoded as, and the columns that were dropped."""
        return format_account(self.diagnostics)

    @property
    def has_node_features(self) -> bool:
        return any(encoder.has_features for encoder in self.list_node_encoders())

    def list_node_encoders(self) -> tuple[NodeEncoder, ...]:
        """Return the encoders of each node type, or the single one of a graph without types."""
        return self.node_types or (self.get_node_encoder(None),)

    def list_text_encoders(self) -> list[TextEncoder]:
        """Return the encoders of all text columns of nodes."""
        return [text for encoder in self.list_node_encoders() for text in encoder.table.encoder.text_encoders]

    def get_node_encoder(self, type_name: str | None) -> NodeEncoder:
        """Return the encoders of a node type, or for None those of a graph without types. An unknown type has none."""
        untyped = NodeEncoder(self.matrix_encoder, TablePreparation(self.node_encoder, self.complete_node_columns))
        return next((encoder for encoder in self.node_types if encoder.type_name == type_name), untyped)

    def nodes(self, graph: Graph) -> FeatureBlock | None:
        """Encode the node features of `graph`. Each node type has its own columns, which are zero for other types.

        Returns:
            A float32 matrix of shape `(num_nodes, width)`, or None if no feature is usable. Whether it is a
            `csr_array` depends only on the fitted encoders.

        Raises:
            InputError: If a fitted column is missing, invalid, or all blank although it was full in training, or the
                feature matrix has another width.
        """
        if not self.has_node_features:
            return None
        if self.node_types:
            blocks = self.encode_node_parts(graph)
            is_sparse = len(blocks) > 1
        else:
            encoder = self.get_node_encoder(None)
            blocks = encoder.encode_blocks(graph.node_data, graph.read_options)
            is_sparse = encoder.is_sparse
        return concat_sparse(blocks, graph.num_nodes) if is_sparse else concat_dense(blocks, graph.num_nodes)

    def list_node_features(self) -> list[Feature]:
        """Return the meaning of each column of `nodes`. `str` gives a readable name."""
        if self.node_types and self.has_node_features:
            return list_diagonal_features(self.node_types)
        return [feature for block in self.get_node_encoder(None).list_block_features() for feature in block]

    def edges(self, graph: Graph) -> Float32Array | None:
        """Encode the edge features of `graph`, averaging the rows that were merged into one edge.

        Returns:
            A float32 array of shape `(len(graph.indices), width)`, or None if no feature is usable.

        Raises:
            InputError: If a fitted column is missing, invalid, or all blank although it was full in training.
        """
        blocks = []
        if self.edge_encoder.names:
            preparation = TablePreparation(self.edge_encoder, self.complete_edge_columns)
            blocks += _encode_arcs(preparation, graph, next(iter(graph.edge_stores), None), bool(len(graph.indices)))
        for name, preparation in self.edge_types:
            store = next((store for store in graph.edge_stores if store.name == name), None)
            blocks += _encode_arcs(preparation, graph, store, bool(store and store.num_rows))
        return concat_dense(blocks, len(graph.indices)) if blocks else None

    def encode_node_parts(self, graph: Graph) -> list[FeatureBlock]:
        """Return the columns of `nodes` in up to two parts: the dense columns, then the wide sparse blocks."""
        if not self.has_node_features:
            return []
        return encode_diagonal_parts(self.node_types, graph) if self.node_types else self.encode_node_type(graph, None)

    def encode_node_type(self, graph: Graph, type_name: str | None) -> list[FeatureBlock]:
        """Return up to two parts, as `encode_node_parts` does, with only the rows and columns of one node type."""
        encoder = self.get_node_encoder(type_name)
        data = graph.node_data if type_name is None else graph.get_node_store(type_name).data
        return encoder.group_blocks(encoder.encode_blocks(data, graph.read_options))

    def encode_node_table(self, graph: Graph) -> list[FeatureBlock]:
        """Return the blocks of the columns of an untyped graph's node table, without those of the feature matrix."""
        return self.get_node_encoder(None).table.encode_blocks(graph.node_data.features, graph.read_options)

    def encode_row_parts(
        self, matrix: FeatureMatrix, blocks: list[FeatureBlock], rows: IndexArray
    ) -> list[FeatureBlock]:
        """Return `rows` of `encode_node_parts`, from a dense `matrix` and the `blocks` of the whole node table."""
        matrix_blocks = self.matrix_encoder.encode_blocks(matrix.gather_rows(rows))
        return self.get_node_encoder(None).group_blocks([*matrix_blocks, *(block[rows] for block in blocks)])


def _describe_encoders(
    node_encoders: tuple[NodeEncoder, ...], edge_tables: Mapping[str, TablePreparation], has_unused_edges: bool
) -> Diagnostics:
    is_typed = bool(node_encoders[0].type_name)
    tables = [(each.type_name, "node", each.describe_used(), each.table.dropped_notes) for each in node_encoders]
    tables += [(name, "edge", table.used_notes, table.dropped_notes) for name, table in edge_tables.items()]
    used: dict[str, tuple[str, ...]] = {}
    dropped: dict[str, tuple[str, ...]] = {}
    for name, noun, used_notes, dropped_notes in tables:
        suffix = f" of {name!r}" if is_typed else ""
        used[f"{noun} features{suffix}"] = used_notes
        dropped[f"left out{suffix}"] = dropped.get(f"left out{suffix}", ()) + dropped_notes
    if has_unused_edges:
        used["edge features"] = ("unused",)
    messages = [f"{heading}: {', '.join(notes)}" for heading, notes in (used | dropped).items() if notes]
    return create_notes("features", *messages) or NO_FEATURE_DIAGNOSTICS


def _encode_arcs(
    preparation: TablePreparation, graph: Graph, store: EdgeStore | None, requires_columns: bool
) -> list[FeatureBlock]:
    """Return blocks with a row for each arc of `graph`, which is zero unless the arc has rows in `store`."""
    if not requires_columns:
        width = sum(width for width, _ in preparation.encoder.list_block_layouts())
        return [np.zeros((len(graph.indices), width), np.float32)]
    # The encoders of older models include the time column, which `attributes` has.
    blocks = preparation.encode_blocks(store.attributes if store else NO_EDGE_TABLE, graph.read_options)
    assert store  # or else a column was missing
    averaging = _build_row_averaging_matrix(graph, store)
    return [averaging @ block for block in blocks]


def _build_row_averaging_matrix(graph: Graph, store: EdgeStore) -> csr_array:
    """Return the arcs × rows matrix that averages the table rows with each arc's endpoints and relation."""
    rows = store.rows
    sources = np.concatenate([rows.sources, graph.sources()])
    targets = np.concatenate([rows.targets, graph.indices])
    if not graph.directed or (graph.node_stores and not store.directed):
        lower = np.minimum(sources, targets)
        targets = np.maximum(sources, targets)
        sources = lower
    relations = None if graph.relations is None else np.concatenate([rows.relations, graph.relations])
    keys, edge_indices = np.unique(PackedArcs.pack(sources, targets, relations, None).keys, return_inverse=True)
    row_edges, arc_edges = np.split(edge_indices, [len(rows)])
    weights = (1 / np.bincount(row_edges)[row_edges]).astype(np.float32)
    return csr_array((weights, (row_edges, np.arange(len(rows)))), (len(keys), len(rows)))[arc_edges]
