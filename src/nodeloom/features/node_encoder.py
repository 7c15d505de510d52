"""`NodeEncoder`: the encoders of one node type's matrix and table, and the layout of several types' columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import block_diag, csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.features.encoders import Feature, FeatureBlock, MatrixEncoder, concat_dense, concat_sparse
from nodeloom.features.scaling import count_scaled_columns
from nodeloom.features.table_preparation import MAX_DENSE_ONE_HOT_WIDTH, MAX_NODE_CATEGORIES, TablePreparation
from nodeloom.graph import Graph, NodeData

# The dense columns of all types together take at most this width, or this multiple of their own memory.
MAX_SHARED_DENSE_WIDTH = 128
MAX_PADDING_FACTOR = 4


@dataclass(frozen=True)
class NodeEncoder:
    matrix_encoder: MatrixEncoder
    table: TablePreparation
    type_name: str = ""
    is_padded: bool = True  # its dense columns stay dense beside those of other types, with zeros in their rows

    @classmethod
    def fit(cls, data: NodeData, options: ReadOptions, rows: AnyArray | None, type_name: str = "") -> Self:
        table = TablePreparation.fit(data.features, options, rows, name=type_name, listed_count=data.num_listed)
        return cls(MatrixEncoder.fit(data, rows), table, type_name)

    @property
    def has_features(self) -> bool:
        return bool(self.matrix_encoder.width or self.table.has_features)

    @property
    def is_sparse(self) -> bool:
        """Whether the concatenation of all blocks is a sparse matrix."""
        encoder = self.table.encoder
        one_hot_width = sum(each.width for each in encoder.one_hot_encoders)
        total_width = sum(width for width, _ in self._list_layouts())
        is_wide = one_hot_width > max(MAX_DENSE_ONE_HOT_WIDTH, 0.75 * total_width)
        has_words = any(each.is_sparse and each.width > MAX_DENSE_ONE_HOT_WIDTH for each in encoder.text_encoders)
        return bool(is_wide or has_words or self.matrix_encoder.is_sparse or encoder.sparse_columns)

    def describe_used(self) -> tuple[str, ...]:
        return *self.matrix_encoder.describe_used(), *self.table.used_notes

    def list_block_features(self) -> list[list[Feature]]:
        matrix_features = [self.matrix_encoder.list_features()] if self.matrix_encoder.width else []
        return matrix_features + self.table.encoder.list_block_features()

    def encode_blocks(self, data: NodeData, options: ReadOptions) -> list[FeatureBlock]:
        return [*self.matrix_encoder.encode_blocks(data.matrix), *self.table.encode_blocks(data.features, options)]

    def group_blocks(self, blocks: list[FeatureBlock]) -> list[FeatureBlock]:
        """Return `blocks` in up to two parts: the dense columns, then the wide sparse blocks."""
        flags = self.flag_sparse_blocks()
        narrow = [block for block, is_sparse in zip(blocks, flags, strict=True) if not is_sparse]
        wide = [block for block, is_sparse in zip(blocks, flags, strict=True) if is_sparse]
        parts: list[FeatureBlock] = [concat_dense(narrow, narrow[0].shape[0])] if narrow else []
        return [*parts, concat_sparse(wide, wide[0].shape[0])] if wide else parts

    def flag_sparse_blocks(self) -> list[bool]:
        """Return for each block whether it belongs to the sparse part."""
        is_sparse = self.is_sparse
        sparse_widths = [
            width if is_sparse and is_block_sparse else 0 for width, is_block_sparse in self._list_layouts()
        ]
        narrow_width = sum(width for width in sparse_widths if width <= MAX_DENSE_ONE_HOT_WIDTH)
        max_dense_width = 0 if narrow_width > MAX_NODE_CATEGORIES else MAX_DENSE_ONE_HOT_WIDTH
        return [width > max_dense_width for width in sparse_widths]

    def flag_diagonal_sparse_blocks(self) -> list[bool]:
        return [is_sparse or not self.is_padded for is_sparse in self.flag_sparse_blocks()]

    def compute_diagonal_widths(self) -> tuple[int, int]:
        """Return how many columns this type has in the dense part and in the sparse part of all types."""
        widths = np.array([width for width, _ in self._list_layouts()], int)
        sparse_width = int(widths[self.flag_diagonal_sparse_blocks()].sum())
        return int(widths.sum()) - sparse_width, sparse_width

    def _list_layouts(self) -> list[tuple[int, bool]]:
        matrix = self.matrix_encoder
        width = matrix.width if matrix.is_sparse else count_scaled_columns(matrix.scalers)
        return ([(width, matrix.is_sparse)] if width else []) + self.table.encoder.list_block_layouts()


def fit_node_types(graph: Graph, rows: AnyArray | None) -> tuple[NodeEncoder, ...]:
    """Fit each type on those of `rows` that it has, or on all its nodes if it has none of them."""
    encoders = []
    for store in graph.node_stores:
        type_rows = None if rows is None else rows[(store.start <= rows) & (rows < store.stop)] - store.start
        type_rows = type_rows if type_rows is not None and len(type_rows) else None
        encoders.append(NodeEncoder.fit(store.data, graph.read_options, type_rows, store.name))
    widths = [encoder.compute_diagonal_widths()[0] for encoder in encoders]
    mean_width = np.dot(widths, [len(store.ids) for store in graph.node_stores]) / graph.num_nodes
    remaining_width = max(MAX_SHARED_DENSE_WIDTH, MAX_PADDING_FACTOR * mean_width)
    # The labeled type is first, since trees read dense columns one by one and sparse ones only through PCA.
    for index in sorted(range(len(widths)), key=lambda i: (encoders[i].type_name != graph.labeled_type, widths[i])):
        if widths[index] <= remaining_width:
            remaining_width -= widths[index]
        else:
            encoders[index] = replace(encoders[index], is_padded=False)
    return tuple(encoders)


def encode_diagonal_parts(encoders: Sequence[NodeEncoder], graph: Graph) -> list[FeatureBlock]:
    """Return a dense part that starts with the one-hot node type, and any sparse part. An unknown type has zeros."""
    if not graph.node_stores:
        raise InputError("The model was trained on a graph with node types, and this one has none. Pass its schema.")
    stores = {store.name: store for store in graph.node_stores}
    widths = [encoder.compute_diagonal_widths() for encoder in encoders]
    dense = np.zeros((graph.num_nodes, len(encoders) + sum(width for width, _ in widths)), np.float32)
    dense_start = len(encoders)
    sparse_blocks = []
    row_ranges = []
    for index, (encoder, (dense_width, sparse_width)) in enumerate(zip(encoders, widths, strict=True)):
        store = stores.get(encoder.type_name)
        if store is None or not len(store.ids):
            sparse_blocks.append(csr_array((0, sparse_width), dtype=np.float32))
        else:
            encoded = encoder.encode_blocks(store.data, graph.read_options)
            blocks = list(zip(encoded, encoder.flag_diagonal_sparse_blocks(), strict=True))
            type_rows = dense[store.start : store.stop]
            type_rows[:, index] = 1
            narrow = [block for block, is_sparse in blocks if not is_sparse]
            type_rows[:, dense_start : dense_start + dense_width] = concat_dense(narrow, len(type_rows))
            sparse_blocks.append(concat_sparse([block for block, is_sparse in blocks if is_sparse], len(type_rows)))
            row_ranges.append(np.arange(store.start, store.stop, dtype=np.int32))
        dense_start += dense_width
    if not any(width for _, width in widths):
        return [dense]
    diagonal = block_diag(sparse_blocks, format="coo", dtype=np.float32)
    nodes = np.concatenate([np.zeros(0, np.int32), *row_ranges])  # the graph may list its types in another order
    coordinates = nodes[diagonal.row], diagonal.col.astype(np.int32)
    return [dense, csr_array((diagonal.data, coordinates), (graph.num_nodes, diagonal.shape[1]))]


def list_diagonal_features(encoders: Sequence[NodeEncoder]) -> list[Feature]:
    """Return the meaning of each column of `encode_diagonal_parts`. A column is named `type.column`."""
    features = [Feature("type", "category", encoder.type_name) for encoder in encoders]
    sparse_features = []
    for encoder in encoders:
        for block, is_sparse in zip(encoder.list_block_features(), encoder.flag_diagonal_sparse_blocks(), strict=True):
            named = [each._replace(column=f"{encoder.type_name}.{each.column}", is_sparse=is_sparse) for each in block]
            if is_sparse:
                sparse_features += named
            else:
                features += named
    return features + sparse_features
