"""`NodeFeatureProjection`: node features in the forms that link prediction compares."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import diags_array, issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.features import Preparation
from nodeloom.features.pair_similarity import (
    NodeMatrix,
    PairFeatureFunction,
    build_similarity_features,
    build_smoothed_similarity_features,
    to_unit_norm,
)
from nodeloom.features.pca import PCA_COMPONENT_COUNT, compute_principal_components
from nodeloom.features.scaling import compute_idf
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import build_adjacency, to_dense
from nodeloom.runtime.context import RunContext

LEADING_COMPONENT_COUNT = 4  # principal components of wide features that the trees receive directly


class EncodedNodes(NamedTuple):
    """These depend on no edge."""

    features: NodeMatrix
    reduced: AnyArray  # dense, with at most PCA_COMPONENT_COUNT columns
    leading: AnyArray

    def build_pair_features(self, graph: Graph) -> list[PairFeatureFunction]:
        leading = self.leading
        return [
            *build_similarity_features(self.features, build_adjacency(graph), graph.directed),
            lambda pairs: leading[pairs].reshape(len(pairs), 2 * leading.shape[1]),
            lambda pairs: np.abs(leading[pairs[:, 0]] - leading[pairs[:, 1]]),
            *build_smoothed_similarity_features(self.reduced, graph),
        ]


@dataclass(frozen=True, eq=False)
class NodeFeatureProjection:
    """Encodes node features for comparison: IDF weights if they are sparse, and PCA if they are wide."""

    preparation: Preparation
    idf: AnyArray | None = None
    components: AnyArray | None = None

    @classmethod
    def fit(cls, graph: Graph, context: RunContext) -> Self:
        projection = cls(Preparation.fit(graph, edges=False))
        features: NodeMatrix = projection.preparation.nodes(graph)
        if issparse(features):
            idf = compute_idf(features)
            idf[[feature.kind == "word" for feature in projection.preparation.list_node_features()]] = 1  # is TF-IDF
            projection = replace(projection, idf=idf)
        if features is None or features.shape[1] <= PCA_COMPONENT_COUNT:
            return projection
        return replace(projection, components=compute_principal_components(projection.apply_idf(features), context))

    def apply_idf(self, features: NodeMatrix) -> NodeMatrix:
        return features if self.idf is None else to_unit_norm(features @ diags_array(self.idf))

    def encode_nodes(self, graph: Graph) -> EncodedNodes | None:
        """Return None if no node feature is usable."""
        features = self.preparation.nodes(graph)
        if features is None:
            return None
        features = self.apply_idf(features)
        reduced = to_dense(features if self.components is None else features @ self.components)
        leading = reduced if self.components is None else reduced[:, :LEADING_COMPONENT_COUNT]
        return EncodedNodes(features, reduced, leading)
