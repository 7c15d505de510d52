"""Content hashes, which identify the data of a checkpointed job and each of its stages."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import issparse

from nodeloom.backends.array_types import Int32Array
from nodeloom.graph import EdgeStore, Graph, NodeStore
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.table import Table, cast_to_text

GRAPH_FIELDS = ("ids", "indptr", "indices", "weights", "directed", "relations", "relation_names")
# Other dataclasses are hashed whole. A change to either makes existing checkpoints look like those of other data.
HASHED_FIELDS: dict[type, tuple[str, ...]] = {
    NodeStore: ("name", "ids", "data"),
    EdgeStore: ("name", "source_type", "target_type", "rows", "data"),
    Table: ("columns", "decimal_comma"),
    FeatureMatrix: ("values", "row_indices"),
}
OPTIONAL_FIELDS = ("missing_labels", "is_regression_explicit")  # hashed only if set, so older checkpoints stay valid


@dataclass(frozen=True, eq=False)
class StageIdentity:
    """What distinguishes one run of a training loop from the others in its job, whose data and seed are fixed."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # resolved hyperparameters, as JSON values
    inputs: tuple[Any, ...] = ()  # arrays such as a fold's edges or the training indices
    features: tuple[str, ...] = ()  # the kinds of input features, such as "pca" or "walks"
    input_columns: Int32Array | None = None  # the feature columns that have weights, if not all
    active_rows: Int32Array | None = None  # the trained rows of a relational first layer, if not all

    def compute_hash(self) -> str:
        settings = json.dumps(dict(self.settings), sort_keys=True, default=float)
        return hash_content((settings, self.inputs, self.features, self.input_columns, self.active_rows))


def hash_content(value: Any) -> str:
    """Return a SHA-256 of the content of `value` that no library's version changes."""
    digest = hashlib.sha256()
    _update_digest(digest, value)
    return digest.hexdigest()


def _list_graph_content(graph: Graph) -> list[Any]:
    content = [getattr(graph, name) for name in GRAPH_FIELDS]
    if graph.node_stores:
        return [*content, graph.labeled_type, graph.node_stores, graph.edge_stores]
    stores = [store for store in graph.edge_stores if store.attribute_indices]
    edge_content = [stores[0].attributes, replace(stores[0].rows, weights=None)] if stores else None
    return [*content, graph.node_data, edge_content, graph.graph_data]


def _update_digest(digest: Any, value: Any) -> None:
    if issparse(value):
        value = value.data, value.indices, value.indptr
    elif isinstance(value, Graph):
        value = _list_graph_content(value)
    elif is_dataclass(value):
        listed = (names for base, names in HASHED_FIELDS.items() if isinstance(value, base))
        names = next(listed, [spec.name for spec in fields(value)])
        value = [getattr(value, name) for name in names if name not in OPTIONAL_FIELDS or getattr(value, name)]
    elif isinstance(value, pl.Series) and value.dtype.is_float():
        value = value.name, value.to_numpy()
    elif isinstance(value, pl.Series):
        value = value.name, cast_to_text(value).fill_null("").str.join("\0").item().encode()
    if isinstance(value, tuple | list):
        for part in value:
            _update_digest(digest, part)
    elif isinstance(value, np.ndarray):
        for rows in iter_row_blocks(len(value), value[:1].size):  # a mapped matrix may be too large to copy
            digest.update(np.ascontiguousarray(value[rows]).data)
    else:
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    digest.update(b"\1")
