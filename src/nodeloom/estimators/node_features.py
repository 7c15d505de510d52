"""The groups of node features, what they take from the training graph, and the base of their predictors."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack, issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import Effort, Node2Vec
from nodeloom.embeddings.auto import LEARNING_RATE, WALK_LENGTH, fit_centered_embeddings, smooth_and_whiten
from nodeloom.embeddings.embedder import Embedder, EmbeddingTable
from nodeloom.embeddings.spectral import fit_spectral_embeddings
from nodeloom.evaluation.splitters import Indices
from nodeloom.features import Preparation
from nodeloom.features.encoders import MatrixEncoder, TableEncoder
from nodeloom.features.hops import Path
from nodeloom.features.label_features import SeedLabels
from nodeloom.features.pca import PCA_COMPONENT_COUNT, compute_idf_components, compute_principal_components
from nodeloom.features.scaled_aggregates import ScaledAggregates
from nodeloom.features.structure import select_frequent_relations
from nodeloom.graph import Graph
from nodeloom.runtime.context import RunContext

FeatureBlocks = list[AnyArray | csr_array]
# These names are stored in saved models.
FeatureGroup = Literal[
    "attributes",
    "reduced_attributes",
    "neighborhood",
    "labels",
    "embeddings",
    "leading_embeddings",
    "raw_embeddings",
    "smoothed_embeddings",
    "aggregates",
    "path_components",
    "path_embeddings",
]
PCA_GROUPS = {"reduced_attributes", "neighborhood"}
EMBEDDER_GROUPS = {"embeddings", "leading_embeddings", "smoothed_embeddings"}
EMBEDDING_GROUPS = EMBEDDER_GROUPS | {"raw_embeddings", "path_embeddings"}

NARROW_WIDTH = 64  # of embeddings and hidden layers below `effort="high"`, for up to `MAX_NARROW_OUTPUT_COUNT` outputs
MAX_NARROW_OUTPUT_COUNT = 20
TOTAL_WALK_COUNT = 400_000
MIN_WALKS_PER_NODE = 4
MAX_WALKS_PER_NODE = 16
IDF_COMPONENT_COUNT = 128
MAX_IDF_NODE_COUNT = 100_000  # beyond which there are only `PCA_COMPONENT_COUNT`
MAX_SPARSE_COLUMNS = 4096  # every column costs an MLP the same time, however rarely it is used


@dataclass(frozen=True, eq=False)
class NodeFeatureState:
    """What the feature groups take from the training graph."""

    preparation: Preparation
    relations: tuple[str, ...] = ()
    principal_axes: AnyArray | None = None
    embedder: Embedder | None = None
    raw_embedder: Embedder | None = None
    seed_labels: SeedLabels | None = None  # of the predictors that hold none of their own
    sparse_columns: AnyArray | None = None  # those that are kept of very wide features
    aggregates: ScaledAggregates | None = None
    metapaths: tuple[Path, ...] = ()  # along which labels propagate, with node types or label times
    path_embedder: EmbeddingTable | None = None
    label_time_column: str | None = None  # set if each example sees only its past

    @classmethod
    def fit(cls, graph: Graph, context: RunContext, rows: Indices | None = None, is_typed: bool = False) -> Self:
        """With `rows`, only the features of those nodes are read, and no edge.

        `is_typed` says that `graph` is the labeled type of another, whose linear models gain from IDF weights.
        """
        relations = tuple(select_frequent_relations(graph)) if rows is None else ()
        state = cls(Preparation.fit(graph, rows, edges=rows is None), relations)
        for block in state.preparation.encode_node_parts(graph):
            if issparse(block) and block.shape[1] > MAX_SPARSE_COLUMNS:
                node_counts = np.bincount(csr_array(block if rows is None else block[rows]).indices)
                min_node_count = 2 if np.count_nonzero(node_counts) > MAX_SPARSE_COLUMNS else 1
                state = replace(state, sparse_columns=np.flatnonzero(node_counts >= min_node_count))
        attributes = concatenate_blocks(state.encode_attributes(graph))
        if attributes is None or attributes.shape[1] <= PCA_COMPONENT_COUNT:
            return state
        encoder = state.preparation.node_encoder
        if (
            is_typed
            and isinstance(attributes, csr_array)
            and state.preparation.matrix_encoder.is_sparse
            and not encoder.names
        ):
            count = IDF_COMPONENT_COUNT if graph.num_nodes <= MAX_IDF_NODE_COUNT else PCA_COMPONENT_COUNT
            return replace(state, principal_axes=compute_idf_components(attributes, context, count))
        attributes = attributes if rows is None else attributes[rows]
        return replace(state, principal_axes=compute_principal_components(attributes, context))

    def encode_attributes(self, graph: Graph) -> FeatureBlocks:
        blocks = self.preparation.encode_node_parts(graph)
        if self.sparse_columns is not None:
            blocks = [block[:, self.sparse_columns] if issparse(block) else block for block in blocks]
        return [block for block in blocks if block.shape[1]]

    def with_embeddings(self, graph: Graph, effort: Effort, is_wide: bool, context: RunContext) -> Self:
        """Add the embeddings of `embed`, in descending order of variance. At "high", node2vec's raw ones too."""
        if effort != "high":
            dimensions = 2 * NARROW_WIDTH if is_wide else NARROW_WIDTH
            vectors = fit_spectral_embeddings(graph, dimensions, context, effort)
            return replace(self, embedder=EmbeddingTable(graph.ids, vectors))
        graph = graph.undirected().simple()
        num_walks = int(np.clip(TOTAL_WALK_COUNT // graph.num_nodes, MIN_WALKS_PER_NODE, MAX_WALKS_PER_NODE))
        # The smoothed initialization needs only half the learning rate.
        method = Node2Vec(num_walks=num_walks, walk_length=WALK_LENGTH, learning_rate=LEARNING_RATE / 2)
        raw = fit_centered_embeddings(graph, method, context)
        smoothed = raw.copy()
        smooth_and_whiten(smoothed, np.empty_like(raw), graph, context)
        return replace(self, embedder=EmbeddingTable(graph.ids, smoothed), raw_embedder=EmbeddingTable(graph.ids, raw))

    def restrict_to_groups(self, groups: Collection[FeatureGroup], seed_labels: SeedLabels) -> Self:
        """Return only what `groups` need, for saving."""
        return replace(
            self,
            principal_axes=None if PCA_GROUPS.isdisjoint(groups) else self.principal_axes,
            embedder=self.embedder if EMBEDDER_GROUPS.intersection(groups) else None,
            raw_embedder=self.raw_embedder if "raw_embeddings" in groups else None,
            seed_labels=seed_labels if "labels" in groups else None,
            path_embedder=self.path_embedder if "path_embeddings" in groups else None,
        )


NO_FEATURES = NodeFeatureState(Preparation(MatrixEncoder(), TableEncoder(), TableEncoder(), ()))


@dataclass(frozen=True, eq=False)
class NodePredictor:
    """The base of the "node" predictors. In a model they share the `seed_labels` of its `NodeFeatureState`."""

    feature_groups: tuple[FeatureGroup, ...]
    seed_labels: SeedLabels | None = field(default=None, kw_only=True)

    def get_known_ids(self, state: NodeFeatureState) -> pl.Series | None:
        """Return the nodes that the predictor requires by id, or None if it is inductive."""
        # With label times, a graph without the training labels only has no earlier labels, like the first examples.
        uses_labels = "labels" in self.feature_groups and state.label_time_column is None
        if not uses_labels and EMBEDDING_GROUPS.isdisjoint(self.feature_groups):
            return None
        if embedder := state.embedder or state.raw_embedder or state.path_embedder:
            return embedder.known_ids
        return state.seed_labels.ids if state.seed_labels else None


def concatenate_blocks(blocks: FeatureBlocks) -> AnyArray | csr_array | None:
    if len(blocks) > 1:
        return csr_array(hstack([csr_array(block) for block in blocks]))
    return blocks[0] if blocks else None
