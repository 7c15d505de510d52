"""`EndpointEncoder`: what the node tables say about the source or the target of an edge."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.features.encoders import concat_sparse
from nodeloom.features.event_times import get_type_store
from nodeloom.features.node_encoder import NodeEncoder
from nodeloom.features.pca import compute_principal_components
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import to_dense
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics

MAX_KEPT_COLUMNS = 48
COMPONENT_COUNT = 24  # of the other columns


@dataclass(frozen=True, eq=False)
class EndpointEncoder:
    """The narrowest blocks of a node type's features are kept, and the others are reduced by PCA."""

    encoder: NodeEncoder
    kept_columns: AnyArray
    components: Float32Array  # [all columns, components], with zeros for the kept ones

    @classmethod
    def fit(cls, graph: Graph, node_type: str | None, nodes: AnyArray, context: RunContext) -> Self:
        """Fit on `nodes`, which are distinct indices of `graph` and of `node_type`."""
        store = get_type_store(graph, node_type)
        rows = nodes - store.start
        encoder = NodeEncoder.fit(store.data, graph.read_options, rows, store.name)
        widths = np.array([len(features) for features in encoder.list_block_features()], int)
        order = np.argsort(widths, kind="stable")
        is_kept = np.repeat(np.isin(np.arange(len(widths)), order[widths[order].cumsum() <= MAX_KEPT_COLUMNS]), widths)
        components = np.zeros((len(is_kept), 0 if is_kept.all() else COMPONENT_COUNT), np.float32)
        if components.size:
            matrix = encode_nodes(encoder, graph)[rows][:, np.flatnonzero(~is_kept)]
            components[~is_kept] = compute_principal_components(matrix, context)[:, :COMPONENT_COUNT]
        return cls(encoder, np.flatnonzero(is_kept), components)

    def describe(self) -> Diagnostics:
        return replace(self.encoder.table, used_notes=self.encoder.describe_used()).describe(
            self.encoder.type_name or "node"
        )

    def list_names(self) -> list[str]:
        features = [feature for block in self.encoder.list_block_features() for feature in block]
        components = [f"principal component {index + 1}" for index in range(self.components.shape[1])]
        return [*(str(features[index]) for index in self.kept_columns), *components]

    def encode(self, graph: Graph) -> Float32Array:
        """Return `[graph.num_nodes, names]`, with zeros for the nodes of other types."""
        vectors = np.zeros((graph.num_nodes, len(self.kept_columns) + self.components.shape[1]), np.float32)
        if vectors.size:
            store = get_type_store(graph, self.encoder.type_name or None)
            matrix = encode_nodes(self.encoder, graph)
            vectors[store.start : store.stop] = np.c_[to_dense(matrix[:, self.kept_columns]), matrix @ self.components]
        return vectors


def encode_nodes(encoder: NodeEncoder, graph: Graph) -> csr_array:
    data = get_type_store(graph, encoder.type_name or None).data
    return concat_sparse(encoder.encode_blocks(data, graph.read_options), data.count)
