"""Node, edge and graph attributes. They are parsed lazily, so an invalid cell stops only the jobs that use it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.tables.dates import parse_times
from nodeloom.tables.labels import match_ambiguous_labels, parse_labels, parse_targets
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import parse_split
from nodeloom.tables.roles import ColumnRoles
from nodeloom.tables.table import Table, cast_to_text, pad_column


@dataclass(frozen=True, eq=False, repr=False)
class NodeData:
    """Each property has `count` rows, in node order. Nodes that `table` does not list come last, as missing values."""

    count: int = 0
    table: Table = field(default_factory=lambda: Table("the graph", []))
    roles: ColumnRoles = field(default_factory=lambda: ColumnRoles({}))
    feature_matrix: FeatureMatrix | None = None
    graph_ids: pl.Series | None = None  # set if `table` alone does not determine them
    has_integer_graph_ids: bool = False  # in the edge table

    @property
    def num_listed(self) -> int:
        return self.table.num_rows

    @property
    def has_target_column(self) -> bool:
        """Whether some column is to be predicted, as classes or as numbers."""
        return "label" in self.roles.indices or "target" in self.roles.indices

    @cached_property
    def label(self) -> pl.Series | None:
        """The classes as text, with multiple labels as `a|b`, and null for a missing label."""
        if (column := self.get_column("label")) is None:
            return None
        return pad_column(parse_labels(column, self.roles.missing_labels).alias("label"), self.count)

    @cached_property
    def unambiguous_label(self) -> pl.Series | None:
        """`label` without a value such as -1, which may be a class or missing unless `missing_label` says which."""
        column = self.get_column("label")
        if self.label is None or column is None or self.roles.missing_labels:
            return self.label
        return self.label.set(match_ambiguous_labels(self.label, column), None)

    @cached_property
    def target(self) -> pl.Series | None:
        """The regression targets."""
        if (column := self.get_column("target")) is None:
            return None
        values = parse_targets(self.table, column, self.roles.missing_labels).get_values()
        return pad_column(pl.Series("target", values, nan_to_null=True), self.count)

    @cached_property
    def split(self) -> pl.Series | None:
        """`train`, `val`, `test` or null."""
        splits = parse_split(self.table, self.roles)
        return None if splits is None else pad_column(splits, self.count)

    @cached_property
    def label_time(self) -> NDArray[np.float64] | None:
        """When each label was to be predicted, on the scale of `EdgeStore.times`, with NaN for a blank cell."""
        return self._parse_time_column("label_time")

    @cached_property
    def time(self) -> NDArray[np.float64] | None:
        """The times of an edge table's rows."""
        return self._parse_time_column("time", self.get_column("time of day"))

    def _parse_time_column(self, role: str, clock: pl.Series | None = None) -> NDArray[np.float64] | None:
        if (column := self.get_column(role)) is None:
            return None
        times = parse_times(self.table, column, clock)
        return np.pad(times, (0, self.count - len(times)), constant_values=np.nan)

    @cached_property
    def graph(self) -> pl.Series | None:
        """The id of each node's graph in a collection, as text."""
        if self.graph_ids is not None or (column := self.get_column("graph")) is None:
            return self.graph_ids
        return pad_column(cast_to_text(column).alias("graph"), self.count)

    @cached_property
    def features(self) -> Table:
        """The feature columns, unparsed."""
        table = self.roles.build_feature_table(self.table)
        return replace(table, columns=[pad_column(column, self.count) for column in table.columns])

    @cached_property
    def matrix(self) -> Any:
        """The feature matrix: an array, a `csr_array` or None."""
        return None if self.feature_matrix is None else self.feature_matrix.pad_rows(self.count)

    def get_column(self, role: str) -> pl.Series | None:
        """Return the unparsed column of `table` that has `role`."""
        index = self.roles.indices.get(role)
        return None if index is None else self.table.columns[index]
