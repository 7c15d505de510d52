"""`TablePreparation`: the encoders of one table, such as the rows of an edge type or a graph table."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import ReadOptions
from nodeloom.features.column_types import ColumnTypes
from nodeloom.features.encoders import Feature, FeatureBlock, TableEncoder, concat_dense, concat_sparse
from nodeloom.features.leakage import list_complete_columns, require_values
from nodeloom.features.scaling import Float32Array
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.tables.table import Table

MAX_NODE_CATEGORIES = 256
MAX_EDGE_CATEGORIES = 32  # edge features are dense, and there are many edges
MAX_DENSE_ONE_HOT_WIDTH = 64


@dataclass(frozen=True)
class TablePreparation:
    encoder: TableEncoder
    complete_columns: tuple[str, ...] = ()  # those without an empty cell in training
    is_dense: bool = False
    used_notes: tuple[str, ...] = ()
    dropped_notes: tuple[str, ...] = ()

    @classmethod
    def fit(
        cls,
        table: Table,
        options: ReadOptions,
        rows: AnyArray | None = None,
        *,
        name: str = "",
        dense: bool = False,
        max_categories: int = MAX_NODE_CATEGORIES,
        listed_count: int | None = None,
    ) -> Self:
        """Infer the column types of `table` and fit their encoders.

        Args:
            table: The feature columns.
            options: Its `categorical`, `text` and `text_encoder` apply.
            rows: The indices of the only rows that are read. By default, all.
            name: The node or edge type, by which `options` may qualify a column, as in `user.zip`.
            dense: Whether to make every output dense, which reduces each text column by a truncated SVD.
            max_categories: The most values of a categorical column that get a column of their own.
            listed_count: The number of leading rows that are not padding. By default, all.

        Raises:
            InputError: If a numeric or date column has an invalid or ambiguous cell.
        """
        if rows is not None:
            rows = np.unique(rows)
            table = _select_rows(table, rows)
            listed_count = None if listed_count is None else int(rows.searchsorted(listed_count))
        types = ColumnTypes.from_table(table, listed_count, options, name)
        encoder = TableEncoder.fit(types, max_categories, options.text_encoder, dense)
        types.drop_text_columns(set(encoder.names))
        complete_columns = list_complete_columns(table, listed_count, encoder)
        used_notes = types.describe_used(options.text_encoder)
        return cls(encoder, complete_columns, dense, tuple(used_notes), tuple(types.describe_dropped()))

    @property
    def has_features(self) -> bool:
        return bool(self.encoder.names)

    def describe(self, noun: str) -> Diagnostics:
        groups = {f"{noun} features": self.used_notes, "left out": self.dropped_notes}
        return create_notes("features", *(f"{title}: {', '.join(notes)}" for title, notes in groups.items() if notes))

    def encode_blocks(self, table: Table, options: ReadOptions) -> list[FeatureBlock]:
        require_values(table, self.encoder, self.complete_columns)
        return list(self.encoder.encode_blocks(table, options.text_encoder))

    def encode(self, table: Table, options: ReadOptions) -> tuple[Float32Array, csr_array]:
        """Return the dense and the sparse columns of `table`. Either part may have no columns.

        Raises:
            InputError: If a fitted column is missing, invalid, or all blank although it was full in training.
        """
        blocks = list(zip(self.encode_blocks(table, options), self._sparse_block_flags, strict=True))
        dense = concat_dense([block for block, is_sparse in blocks if not is_sparse], table.num_rows)
        return dense, concat_sparse([block for block, is_sparse in blocks if is_sparse], table.num_rows)

    def list_features(self) -> list[Feature]:
        """Return the meaning of each column of `encode`: the dense ones, then the sparse ones."""
        blocks = zip(self.encoder.list_block_features(), self._sparse_block_flags, strict=True)
        features = [feature._replace(is_sparse=is_sparse) for block, is_sparse in blocks for feature in block]
        return sorted(features, key=lambda feature: feature.is_sparse)

    @property
    def _sparse_block_flags(self) -> list[bool]:
        layout = self.encoder.list_block_layouts()
        return [is_sparse and width > MAX_DENSE_ONE_HOT_WIDTH and not self.is_dense for width, is_sparse in layout]


def _select_rows(table: Table, rows: AnyArray) -> Table:
    """Return the sorted `rows` of `table`, whose errors still name the original line. Padding rows have no line."""
    lines = table.number_rows().lines
    assert lines is not None
    columns = [column.gather(rows) for column in table.columns]
    return replace(table.number_rows(), columns=columns, lines=lines.gather(rows[rows < len(lines)]))
