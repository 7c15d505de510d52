"""`NodeInputs`: the features of an edge's endpoints, from node tables, other edge types and embeddings."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.backends.numba.pair_scores import compute_dense_dots
from nodeloom.config import Auto, Method
from nodeloom.embeddings.embedder import EmbeddingTable, impute_from_neighbors
from nodeloom.estimators.edge_dataset import FeatureGroup
from nodeloom.estimators.embedding import fit_embeddings
from nodeloom.features.edge_aggregates import EdgeAggregator
from nodeloom.features.edge_endpoints import EndpointEncoder
from nodeloom.features.edge_rows import Columns
from nodeloom.features.hops import GraphRows
from nodeloom.features.pca import compute_principal_components
from nodeloom.graph import Graph, NodeData
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.graph.stores import EdgeStore
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.tasks.edge_prediction.inputs import list_related_types

ROLES = "source", "target"
EMBEDDING_DIMENSIONS = 16
MAX_AGGREGATE_CELLS = 100_000_000  # rows × columns, for each endpoint
MAX_DIFFERENCE_CELLS = 50_000_000
MAX_AGGREGATE_COUNT = 64


class NodeMatrices(NamedTuple):
    """Each has a row for every node of the graph."""

    attributes: tuple[Float32Array, ...]  # by role
    embeddings: Float32Array


@dataclass(frozen=True, eq=False)
class NodeInputs:
    encoders: tuple[EndpointEncoder, ...]  # one for each distinct type of the source and the target
    aggregators: tuple[EdgeAggregator, ...]  # likewise, over the other edge types; none in a graph without types
    embedder: EmbeddingTable | None = None
    embedding_time: float | None = None  # the embeddings are learned from earlier rows, and describe only later ones

    @classmethod
    def fit(
        cls,
        graph: Graph,
        store: EdgeStore,
        times: AnyArray | None,
        train: AnyArray,
        method: Method,
        context: RunContext,
    ) -> tuple[Self, Diagnostics]:
        rows = slice(None) if times is None else train
        endpoints = {store.source_type: store.sources[rows]}
        endpoints[store.target_type] = np.r_[
            endpoints.get(store.target_type, np.zeros(0, np.int32)), store.targets[rows]
        ]
        encoders = tuple(
            EndpointEncoder.fit(graph, node_type, np.flatnonzero(np.bincount(nodes)), context)
            for node_type, nodes in endpoints.items()
        )
        diagnostics = tuple(item for encoder in encoders for item in encoder.describe())
        aggregators: tuple[EdgeAggregator, ...] = ()
        if len(graph.edge_stores) > 1:
            before = None if times is None else float(times[train].max())
            excluded = list_related_types(graph, store)
            count = min(MAX_AGGREGATE_CELLS // store.num_rows, MAX_AGGREGATE_COUNT)
            fitted = (EdgeAggregator.fit(graph, node_type, before, excluded) for node_type in endpoints)
            aggregators = tuple(
                replace(each, names=each.names[:count], component_paths=each.component_paths[:count]) for each in fitted
            )
            diagnostics += tuple(item for aggregator in aggregators for item in aggregator.describe())
        if isinstance(method, Auto):
            return cls(encoders, aggregators), diagnostics
        cutoff = None if times is None else float(np.median(times[train]))
        embedding = fit_embeddings(build_unlabeled_graph(graph, store, cutoff), method, context)
        vectors = normalize_l2(embedding.outputs.copy())
        vectors = vectors @ compute_principal_components(vectors, context)[:, :EMBEDDING_DIMENSIONS]
        notes = ["its embeddings of both endpoints are features"]
        notes += [] if cutoff is None else ["they are learned from the earlier half of the training edges"]
        inputs = cls(encoders, aggregators, EmbeddingTable(graph.ids, vectors), cutoff)
        return inputs, embedding.diagnostics + create_notes("method", *notes) + diagnostics

    def encode_nodes(self, graph: Graph) -> NodeMatrices:
        matrices = [encoder.encode(graph) for encoder in self.encoders]
        embeddings = np.zeros((graph.num_nodes, 0), np.float32)
        if self.embedder is not None:
            indices = lookup_indices(self.embedder.ids, graph.ids)
            is_new = indices == UNKNOWN_INDEX
            embeddings = np.where(is_new[:, None], 0, self.embedder.table[indices])
            if is_new.any() and self.embedding_time is None:  # with times, a new node's neighbors may be later
                embeddings = impute_from_neighbors(graph, embeddings, is_new)
        return NodeMatrices((matrices[0], matrices[-1]), embeddings)

    def list_feature_groups(
        self, matrices: NodeMatrices, store: EdgeStore, times: AnyArray | None
    ) -> list[FeatureGroup]:
        groups = []
        encoders = self.encoders[0], self.encoders[-1]
        endpoints = store.sources, store.targets
        for role, encoder, matrix, nodes in zip(ROLES, encoders, matrices.attributes, endpoints, strict=True):
            groups.append(FeatureGroup([f"{role}'s {name}" for name in encoder.list_names()], matrix, nodes))
        if self.embedder is not None:
            names = [f"embedding {index + 1}" for index in range(matrices.embeddings.shape[1])]
            matrix = np.pad(matrices.embeddings, ((0, 1), (0, 0)))
            for role, nodes in zip(ROLES, self.mask_early_endpoints(store, times, len(matrix) - 1), strict=True):
                groups.append(FeatureGroup([f"{role}'s {name}" for name in names], matrix, nodes))
        return groups

    def mask_early_endpoints(self, store: EdgeStore, times: AnyArray | None, padding_index: int) -> AnyArray:
        """Return `[2, rows]`: the endpoints, with `padding_index` in the rows that the embeddings were learned from."""
        endpoints = np.array([store.sources, store.targets])
        return endpoints if times is None else np.where(times < self.embedding_time, padding_index, endpoints)

    def iter_columns(self, graph: Graph, matrices: NodeMatrices, store: EdgeStore, times: AnyArray | None) -> Columns:
        """Yield the comparisons of the two endpoints, and their aggregates."""
        sources = store.sources
        targets = store.targets
        attributes = matrices.attributes[0]
        if len(self.encoders) == 1 and attributes.size:
            yield "similarity of the endpoints' features", compute_cosines(attributes, attributes, sources, targets)
            names = self.encoders[0].list_names()[: len(self.encoders[0].kept_columns)]
            for name, values in zip(names, attributes.T[: MAX_DIFFERENCE_CELLS // store.num_rows], strict=False):
                yield f"difference of the endpoints' {name}", np.abs(values[sources] - values[targets])
        if self.embedder is not None:
            matrix = np.pad(matrices.embeddings, ((0, 1), (0, 0)))
            yield (
                "similarity of the endpoints' embeddings",
                compute_cosines(matrix, matrix, *self.mask_early_endpoints(store, times, graph.num_nodes)),
            )
        rows = GraphRows(graph)
        for role, aggregator, nodes in zip(
            ROLES, self.aggregators[:1] + self.aggregators[-1:], (sources, targets), strict=False
        ):
            for name, values in zip(aggregator.names, aggregator.iter_columns(rows, nodes, times), strict=True):
                yield f"{role}'s {name}", np.arcsinh(values)


def compute_cosines(left: Float32Array, right: Float32Array, sources: AnyArray, targets: AnyArray) -> AnyArray:
    cosines = np.empty(len(sources), np.float32)
    pairs = np.column_stack([sources, targets]).astype(np.int32, copy=False)
    compute_dense_dots(normalize_l2(left.copy()), normalize_l2(right.copy()), pairs, cosines)
    return cosines


def build_unlabeled_graph(graph: Graph, store: EdgeStore, cutoff: float | None) -> Graph:
    """Return the graph to embed: its rows before `cutoff`, and no column of the predicted table for a GNN to read."""
    names = list_related_types(graph, store)
    if cutoff is not None:
        graph = graph.select_edge_rows(
            {item.name: item.times < cutoff for item in graph.edge_stores if item.times is not None}
        )
    stores = (replace(item, data=NodeData(item.num_rows)) if item.name in names else item for item in graph.edge_stores)
    return replace(graph, edge_stores=tuple(stores))
