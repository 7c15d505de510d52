"""`EdgeColumnEncoder`: the edge table's own columns, as features of its rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.duplicates import hash_matrix_rows
from nodeloom.features.encoders import FeatureBlock, concat_sparse, find_columns
from nodeloom.features.scaling import is_binary
from nodeloom.features.table_preparation import MAX_DENSE_ONE_HOT_WIDTH, TablePreparation
from nodeloom.features.weisfeiler_lehman import hash_splitmix64
from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.table import Table

MAX_COMPARED_CELLS = 20_000_000  # rows × the columns that are compared with an endpoint's other rows
MAX_COMPARED_COLUMNS = 6  # of each kind
PROBE_ROW_COUNT = 10_000


class EncodedColumns(NamedTuple):
    blocks: list[FeatureBlock]  # narrow ones, which every estimator takes as dense columns
    names: list[str]  # of their columns
    words: csr_array  # the wide sparse blocks
    word_names: list[str]
    amounts: AnyArray  # [rows, amount_names], on a logarithmic scale
    categories: AnyArray  # [rows, category_names]
    contents: AnyArray  # a hash of each row's cells


def build_column_table(graph: Graph, store: EdgeStore) -> Table:
    """Return the feature columns of `store`, with its weight and relation under those names unless they are taken."""
    table = store.data.features
    columns = [] if store.weights is None else [pl.Series("weight", store.weights)]
    if graph.relation_names and not graph.node_stores:
        columns.append(pl.Series("relation", graph.relation_names).gather(store.rows.relations))
    columns = [column.alias(f"edge {column.name}") if column.name in table.names else column for column in columns]
    return replace(table, columns=[*columns, *table.columns])


@dataclass(frozen=True)
class EdgeColumnEncoder:
    preparation: TablePreparation
    amount_names: tuple[str, ...]  # the numeric columns that are also taken relative to the endpoints' usual values
    category_names: tuple[str, ...]  # likewise

    @classmethod
    def fit(cls, graph: Graph, store: EdgeStore, rows: AnyArray | None) -> Self:
        """Fit on `rows` of `store`, or on all."""
        table = build_column_table(graph, store)
        preparation = TablePreparation.fit(table, graph.get_table_options(store.name), rows)
        encoder = preparation.encoder
        names = [name for name, parser in encoder.numeric_columns if parser == "number"]
        columns = find_columns(table, names)
        probe = np.arange(min(store.num_rows, PROBE_ROW_COUNT)) if rows is None else rows[:PROBE_ROW_COUNT]
        names = [name for name in names if not is_binary(parse_numbers(table, columns[name].gather(probe)).values)]
        limit = int(np.clip(MAX_COMPARED_CELLS // store.num_rows, 1, MAX_COMPARED_COLUMNS))
        return cls(preparation, tuple(names[:limit]), tuple(each.name for each in encoder.one_hot_encoders[:limit]))

    def encode(self, graph: Graph, store: EdgeStore) -> EncodedColumns:
        table = build_column_table(graph, store)
        count = store.num_rows
        blocks = self.preparation.encode_blocks(table, graph.get_table_options(store.name))
        narrow: list[FeatureBlock] = []
        wide: list[FeatureBlock] = []
        names: list[str] = []
        word_names: list[str] = []
        contents = np.zeros(count, np.uint64)
        categories = np.zeros((count, len(self.category_names)), np.int16)
        for block, features in zip(blocks, self.preparation.encoder.list_block_features(), strict=True):
            is_wide = issparse(block) and block.shape[1] > MAX_DENSE_ONE_HOT_WIDTH
            (wide if is_wide else narrow).append(block)
            (word_names if is_wide else names).extend(map(str, features))
            if features[0].kind != "component":  # a language model's rounding depends on the batch
                contents = hash_splitmix64(contents + hash_matrix_rows(block))
            if isinstance(block, csr_array) and features[0].column in self.category_names:
                codes = np.where(np.diff(block.indptr) > 0, np.append(block.indices, 0)[block.indptr[:-1]] + 1, 0)
                categories[:, self.category_names.index(features[0].column)] = codes
        amounts = np.empty((count, len(self.amount_names)), np.float32)
        for index, column in enumerate(find_columns(table, list(self.amount_names)).values()):
            values = parse_numbers(table, column).values
            amounts[:, index] = np.where(np.isfinite(values), np.arcsinh(values), np.nan)
        return EncodedColumns(narrow, names, concat_sparse(wide, count), word_names, amounts, categories, contents)
