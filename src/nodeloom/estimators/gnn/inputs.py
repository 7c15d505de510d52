"""A GNN's input features and edges: a transform that is fitted on one graph and applied to any."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array, hstack

from nodeloom.backends.array_types import Int32Array
from nodeloom.config import GNN, Node2Vec
from nodeloom.config.errors import InputError
from nodeloom.embeddings.auto import fit_centered_embeddings
from nodeloom.embeddings.embedder import EmbeddingTable
from nodeloom.features import Preparation, structural
from nodeloom.features.structure import select_frequent_relations
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_training_indices
from nodeloom.graph.structure import map_relation_indices
from nodeloom.nn import Block, Encoder, Sparse
from nodeloom.nn.sparse import Features, LazyFeatures, as_features, select_columns
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.resources import require_memory
from nodeloom.runtime.thread_limits import limit_threads_by_workload
from nodeloom.training.node_loader import NodeLoader
from nodeloom.training.torch_utils import BYTES_PER_WEIGHT, configure_torch

WALK_EMBEDDING_METHOD = Node2Vec(num_walks=20, walk_length=40)
WALK_EMBEDDING_SCALE = 3  # about the norm of a row of structural features
MAX_USED_COLUMN_FRACTION = 0.75  # below this, the weights of empty sparse columns would take much of each step
MAX_FIRST_LAYER_WEIGHTS = 2**24  # in a relational first layer; wider inputs are projected first
MATRICES_PER_RECURRENT_CELL = 8
FEATURE_NOTES: dict[tuple[str, ...], str] = {
    ("one-hot",): "a learned input embedding for each node",
    ("structural", "walks"): "input embeddings learned from random walks, beside structural features",
    ("structural",): "structural features as inputs",
}


@dataclass(frozen=True, eq=False)
class GNNInputTransform:
    """Builds the graph's node features, unless `structural_relations` or `one_hot_ids` replaces them."""

    preparation: Preparation
    relations: tuple[str, ...]  # in the order of their weight matrices
    structural_relations: tuple[str, ...] | None = None  # use structural features, with counts of these relations
    walk_embeddings: EmbeddingTable | None = None  # appended to the structural features
    one_hot_ids: pl.Series | None = None  # use one-hot inputs, so that the first weights are these nodes' embeddings
    columns: Int32Array | None = None  # the node feature columns that have weights, if not all

    @property
    def training_ids(self) -> pl.Series | None:
        return self.walk_embeddings.ids if self.walk_embeddings else self.one_hot_ids

    @property
    def feature_kinds(self) -> tuple[str, ...]:
        if self.structural_relations is not None:
            return ("structural", "walks") if self.walk_embeddings else ("structural",)
        if self.one_hot_ids is not None:
            return ("one-hot",)
        return ("node", "text") if self.preparation.list_text_encoders() else ("node",)

    def build_features(self, graph: Graph, context: RunContext) -> Features | LazyFeatures:
        if self.one_hot_ids is not None:
            indices = lookup_training_indices(self.one_hot_ids, graph)
            known = np.flatnonzero(indices != UNKNOWN_INDEX)  # a new node has a zero row, and relies on its neighbors
            shape = len(indices), len(self.one_hot_ids)
            return Sparse.of(csr_array((np.ones(len(known)), (known, indices[known])), shape))
        if self.structural_relations is None:
            features = build_node_features(self.preparation, graph)
            return features if self.columns is None else select_columns(features, self.columns)
        matrix = structural(graph, self.structural_relations)
        if self.walk_embeddings:
            matrix = np.hstack([matrix, WALK_EMBEDDING_SCALE * self.walk_embeddings.embed_nodes(graph, context)])
        return as_features(matrix)

    def build_block(self, graph: Graph, method: GNN) -> Block:
        graph = graph.orient_edges() if has_typed_inverses(graph, method) else graph
        block = Block.from_graph(graph, self.preparation.edges(graph), relative=True)
        if method.aggregate != "relational" or not self.relations:
            return replace(block, relations=None)
        return replace(block, relations=map_relation_indices(self.relations, graph.relation_names)[block.edge_types])


def has_typed_inverses(graph: Graph, method: GNN) -> bool:
    """A typed graph stores both arcs under one relation, but user to item and item to user need separate weights."""
    is_typed = bool(graph.node_stores and graph.edge_stores) and graph.relations is not None
    return is_typed and method.aggregate == "relational" and method.inverse


def generate_input_transforms(
    graph: Graph, method: GNN, context: RunContext, is_validated: bool
) -> Iterator[GNNInputTransform]:
    """Yield the transform for the node features, or for a featureless graph each candidate to replace them."""
    if method.readout:
        raise InputError("`readout` has no effect on nodes. It applies to the graphs task.")
    transform = GNNInputTransform(Preparation.fit(graph), graph.relation_names)
    if transform.preparation.has_node_features:
        if method.featureless:
            raise InputError("`featureless` has no effect, since this graph has node features.")
        yield replace(transform, columns=find_used_columns(transform.preparation, graph))
        return
    structural_transform = replace(transform, structural_relations=tuple(select_frequent_relations(graph)))
    kinds = [method.featureless or "learned"]
    if is_validated and not method.featureless:  # the likelier winner is first, so the other can be abandoned early
        kinds = ["structural", "learned"] if method.aggregate == "relational" else ["learned", "structural"]
    for kind in kinds:
        if kind == "structural":
            yield structural_transform
        elif method.aggregate == "relational" and graph.relations is not None:
            yield replace(transform, one_hot_ids=graph.ids)
        else:
            embeddings = fit_centered_embeddings(graph.undirected().simple(), WALK_EMBEDDING_METHOD, context)
            yield replace(structural_transform, walk_embeddings=EmbeddingTable(graph.ids, embeddings))


def find_used_columns(preparation: Preparation, graph: Graph) -> Int32Array | None:
    """Return the nonempty columns of a sparse feature matrix, or None if most columns are nonempty."""
    has_sparse_matrix = any(encoder.matrix_encoder.is_sparse for encoder in preparation.list_node_encoders())
    if not has_sparse_matrix or not isinstance(x := build_node_features(preparation, graph), Sparse):
        return None
    used = np.flatnonzero(np.bincount(x.pattern.picks)).astype(np.int32)
    return used if 0 < len(used) < MAX_USED_COLUMN_FRACTION * x.shape[1] else None


def build_node_features(preparation: Preparation, graph: Graph) -> Features | LazyFeatures:
    matrix = graph.node_data.feature_matrix
    if matrix is None or not matrix.is_large or not preparation.matrix_encoder.width:
        return concatenate_features(preparation.encode_node_parts(graph))
    table_blocks = preparation.encode_node_table(graph)

    def read_rows(nodes: Int32Array) -> Features:  # it must not capture `graph`, since it is sent to Ray workers
        return concatenate_features(preparation.encode_row_parts(matrix, table_blocks, nodes))

    return LazyFeatures((graph.num_nodes, read_rows(np.zeros(1, np.int32)).shape[1]), read_rows)


def concatenate_features(parts: list[Any]) -> Features:
    if len(parts) == 1:
        return as_features(parts[0])
    return replace(Sparse.of(hstack([csr_array(part) for part in parts])), dropout_exempt_columns=parts[0].shape[1])


@dataclass(frozen=True)
class GNNInputs:
    graph: Graph
    transform: GNNInputTransform
    x: Features | LazyFeatures
    block: Block

    @classmethod
    def from_graph(cls, graph: Graph, transform: GNNInputTransform, method: GNN, context: RunContext) -> Self:
        return cls(graph, transform, transform.build_features(graph, context), transform.build_block(graph, method))

    def create_loader(
        self, method: GNN, output_width: int, device: torch.device, quiet: bool = True, gpu_memory: int | None = None
    ) -> NodeLoader:
        """Return a loader of these inputs with a newly initialized encoder."""
        if method.aggregate == "relational" and not (self.graph.directed or has_typed_inverses(self.graph, method)):
            method = replace(method, inverse=False)  # every edge is already stored in both directions
        node_count, width = self.x.shape
        relation_count = max(1, len(self.transform.relations))
        matrix_count = relation_count * (1 + method.inverse) if method.aggregate == "relational" else 1
        first_matrix_count = method.bases or matrix_count
        project = matrix_count > 1 and first_matrix_count * width * method.hidden > MAX_FIRST_LAYER_WEIGHTS

        cell_count = sum(part in ("lstm", "janossy", "gru") for part in (method.aggregate, method.update, method.jump))
        matrices_per_layer = matrix_count + (method.bases or 0) + 2 + MATRICES_PER_RECURRENT_CELL * cell_count
        max_width = method.hidden * (method.layers if method.update == "concat" else 1)
        weight_count = matrices_per_layer * (method.layers * method.hidden + output_width) * max_width
        weight_count += width * method.hidden * (1 if project else 1 + first_matrix_count)
        state_width = output_width + method.hidden * (1 if method.jump == "last" else method.layers) + max_width
        require_memory(BYTES_PER_WEIGHT * weight_count + 8 * node_count * state_width, "Decrease `hidden` or `layers`.")

        edge_width = 0 if self.block.features is None else self.block.features.shape[1]
        encoder = Encoder(
            width, output_width, method, num_relations=relation_count, edge_width=edge_width, project=project
        )
        return NodeLoader(self.x, self.block, encoder, method, quiet, device=device, gpu_memory=gpu_memory)

    def describe(self, method: GNN) -> Diagnostics:
        """Return notes on the features in use, and on the options and edge data that have no effect."""
        graph = self.graph
        is_relational = method.aggregate == "relational"
        notes = [note for kinds, note in FEATURE_NOTES.items() if kinds == self.transform.feature_kinds]
        unused = []
        if method.layers == 1 and not method.has_linear_head:
            unused.append("the only layer is the output layer, so `hidden`, `activation` and `norm` have no effect")
        is_directed = graph.directed or has_typed_inverses(graph, method)
        if is_relational and not is_directed:
            unused.append("an undirected graph needs no inverse edges")
        if graph.weights is not None and method.aggregate in ("max-pool", "lstm", "janossy"):
            unused.append(f'edge weights are unused by `aggregate="{method.aggregate}"`')
        if graph.relations is not None and not is_relational:
            unused.append("relation types are ignored")
        if is_directed and is_relational and method.inverse:
            unused.append("messages pass along edges and, with separate weights, against them")
        elif graph.directed:
            unused.append("messages pass from source to target")
        return (
            *self.transform.preparation.diagnostics,
            *create_notes("features", *notes),
            *create_notes("method", *unused),
        )


def configure_torch_for_gnn(graph: Graph, method: GNN, context: RunContext) -> AbstractContextManager[torch.device]:
    workload = (graph.num_nodes + len(graph.indices)) * method.hidden * method.layers
    return configure_torch(limit_threads_by_workload(context, workload))
