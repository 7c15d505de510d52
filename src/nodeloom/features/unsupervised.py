"""Node features for the tasks without labels, in which nothing but their scale says how much each column counts."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.encoders import Feature, concat_dense, concat_sparse
from nodeloom.features.event_times import get_type_store
from nodeloom.features.preparation import Preparation
from nodeloom.features.scaling import compute_idf
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import to_dense
from nodeloom.runtime.resources import require_memory

DENSE_COPY_COUNT = 6  # that the tasks hold at once


class SplitFeatures(NamedTuple):
    """The features of one node type. Either part may have no columns."""

    dense: AnyArray  # standardized numbers, and one-hot categories
    dense_columns: list[Feature]
    sparse: csr_array  # weighted by inverse document frequency (IDF)


def split_features(graph: Graph, preparation: Preparation, node_type: str | None) -> SplitFeatures:
    nodes = get_type_store(graph, node_type)
    encoder = preparation.get_node_encoder(node_type)
    blocks = encoder.encode_blocks(nodes.data, graph.read_options) if encoder.has_features else []
    if blocks:
        features = (concat_sparse if encoder.is_sparse else concat_dense)(blocks, len(nodes.ids))
    else:
        features = np.zeros((len(nodes.ids), 0), np.float32)
    columns = [feature for block in encoder.list_block_features() for feature in block]
    is_sparse = np.array([column.is_sparse for column in columns], bool)
    dense_columns = [column for column in columns if not column.is_sparse]
    require_memory(DENSE_COPY_COUNT * 4 * len(nodes.ids) * len(dense_columns), "Leave out some feature columns.")
    sparse = csr_array(features[:, is_sparse])
    if is_sparse.any():
        has_idf = np.array([column.kind == "word" for column in columns])[is_sparse]  # from the text encoder
        sparse = sparse @ diags_array(np.where(has_idf, 1, compute_idf(sparse)))
    return SplitFeatures(to_dense(features[:, ~is_sparse]), dense_columns, sparse)
