"""`NodeStore` and `EdgeStore`: the rows of one node type and of one edge table, in the graph's index space."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config import ReadOptions
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.attributes import NodeData
from nodeloom.tables.column_names import NON_FEATURE_PATTERNS, find_all_matches
from nodeloom.tables.table import Table, create_null_column, pad_column

TYPE_SEPARATOR = ":"
UNTYPED_EDGE_STORE_NAME = "edges"


@dataclass(frozen=True, eq=False, repr=False)
class NodeStore:
    """One node type, whose nodes are the graph's indices `start:stop`. `data` has a row for each of them."""

    name: str
    start: int
    ids: pl.Series  # as the user gave them, without the type
    data: NodeData
    options: ReadOptions = field(default_factory=ReadOptions)  # those that gave the columns their roles

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def is_labeled(self) -> bool:
        return self.data.has_target_column

    def build_keys(self) -> pl.Series:
        """Return `type:id` for each node."""
        return (self.name + TYPE_SEPARATOR + self.ids.cast(pl.String)).alias("id")

    def build_label_data(self, node_count: int) -> NodeData:
        """Return the labels, split and label time over all `node_count` indices of the graph, without features."""
        table = self.data.table
        row_count = self.start + table.num_rows
        role_indices = set(self.data.roles.indices.values())
        columns = [
            pad_column(column, row_count).shift(self.start)
            if index in role_indices and column.dtype != pl.Null
            else create_null_column("", row_count)
            for index, column in enumerate(table.columns)
        ]
        table = table.number_rows()
        assert table.lines is not None
        lines = pad_column(table.lines, row_count).shift(self.start).fill_null(1)
        roles = replace(self.data.roles, features=())
        return NodeData(node_count, replace(table, columns=columns, lines=lines), roles)


@dataclass(frozen=True, eq=False, repr=False)
class EdgeStore:
    """One edge table: a row for each input row, in input order and in the direction in which it was listed.

    Rows refer to arcs by their endpoints, so a store stays valid when arcs are dropped or made undirected. It then
    still has the rows of the dropped arcs, unless `select_edge_rows` dropped them.
    """

    name: str
    source_type: str | None
    target_type: str | None
    rows: PackedArcs  # node and relation indices of the graph, and the weights in the table's own unit
    data: NodeData  # the other columns
    directed: bool = False  # in a typed graph: whether a row gives one arc, not one each way
    has_direction: bool = True  # false for rows that are derived from an undirected adjacency
    foreign_key: str | None = None  # the column of the source type's table that the rows come from
    options: ReadOptions = field(default_factory=ReadOptions)  # in a typed graph: those of this table
    joins_two_kinds: bool = False  # without types: the header names two kinds of node, whose ids do not collide

    @property
    def num_rows(self) -> int:
        return len(self.rows)

    @property
    def sources(self) -> NDArray[np.int32]:
        """The source node of each row. Each access decodes it from `rows`."""
        return self.rows.sources

    @property
    def targets(self) -> NDArray[np.int32]:
        """The target node of each row. Each access decodes it from `rows`."""
        return self.rows.targets

    @property
    def weights(self) -> NDArray[np.float64] | None:
        return self.rows.weights

    @property
    def has_times(self) -> bool:
        """Whether there is a time column. Unlike `times`, this parses nothing."""
        return "time" in self.data.roles.indices

    @property
    def times(self) -> NDArray[np.float64] | None:
        """Numbers as given, dates as epoch seconds, and NaN for a blank cell. An invalid cell raises `InputError`."""
        return self.data.time

    @property
    def attribute_indices(self) -> tuple[int, ...]:
        roles = self.data.roles
        reserved = find_all_matches(self.data.table.names, NON_FEATURE_PATTERNS)
        return tuple(sorted({*roles.features, *roles.indices.values()}.difference(reserved) | {*roles.features}))

    @cached_property
    def attributes(self) -> Table:
        """The features, the time, and any label or split whose name is not reserved for one, as `label` is."""
        if self.attribute_indices == self.data.roles.features:
            return self.data.features
        return replace(self.data.roles, features=self.attribute_indices).build_feature_table(self.data.table)

    def filter_rows(self, mask: NDArray[np.bool_]) -> Self:
        """Return the rows where `mask` is true. Errors still name their original lines."""
        rows = self.rows.filter(mask)
        table = self.data.table
        table = table.number_rows().filter_rows(pl.Series(mask)) if table.columns else table
        return replace(self, rows=rows, data=replace(self.data, count=len(rows), table=table))
