"""When the rows of node and edge tables happened, which decides what an example with a cutoff time may see."""

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.graph import Graph, NodeData
from nodeloom.graph.stores import EdgeStore, NodeStore
from nodeloom.tables.column_names import TIME_PATTERNS, find_best_matches
from nodeloom.tables.dates import parse_times
from nodeloom.tables.numbers import nullify_missing
from nodeloom.tables.table import cast_to_text

MIN_MATCH_FRACTION = 0.9  # of a sample of the cells
SAMPLE_ROW_COUNT = 100
DATE_PATTERN = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\w{1,3}[-/.](\d{4}|\d\d)|\d\d? \p{L}+,? \d{4}|\p{L}+ \d\d?,? \d{4})"
    r"([T ,]|$)"
)
NUMBER_PATTERN = r"^-?\d+(\.\d*)?([eE][+-]?\d+)?$"


def get_type_store(graph: Graph, node_type: str | None) -> NodeStore:
    """Return the store of `node_type`, or for None one store of all nodes."""
    return NodeStore("", 0, graph.ids, graph.node_data) if node_type is None else graph.get_node_store(node_type)


def find_time_column(data: NodeData, allows_any_date: bool) -> int | None:
    """Return the index of the feature column with a name such as `date`, or else that of the first column of dates."""
    columns = data.table.columns
    features = data.roles.features
    for position in find_best_matches([columns[index].name for index in features], TIME_PATTERNS):
        if match_most_cells(columns[features[position]], f"{DATE_PATTERN}|{NUMBER_PATTERN}"):
            return features[position]
    # A date that most rows lack, such as that of a cancellation, is not when they were created.
    candidates = (index for index in features if allows_any_date and 2 * columns[index].count() > data.num_listed)
    return next((index for index in candidates if match_most_cells(columns[index], DATE_PATTERN)), None)


def match_most_cells(column: pl.Series, pattern: str) -> bool:
    sample = nullify_missing(cast_to_text(column.drop_nulls().head(SAMPLE_ROW_COUNT))).drop_nulls()
    return bool(sample.str.contains(pattern).sum() > MIN_MATCH_FRACTION * len(sample))


class EventTimes:
    """Caches the time of each node of a type. NaN is a blank cell, which no cutoff includes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.own_times: dict[str | None, AnyArray | None] = {}

    def list_foreign_keys(self, node_type: str | None) -> list[EdgeStore]:
        return [store for store in self.graph.edge_stores if store.foreign_key and store.source_type == node_type]

    def get_own_times(self, node_type: str | None) -> AnyArray | None:
        if node_type not in self.own_times:
            self.own_times[node_type] = self.parse_own_times(node_type)
        return self.own_times[node_type]

    def parse_own_times(self, node_type: str | None) -> AnyArray | None:
        """The labeled rows of a table with foreign keys are events too, and without another time have `label_time`."""
        nodes = get_type_store(self.graph, node_type)
        data = nodes.data
        keys = self.list_foreign_keys(node_type)
        for store in keys:
            if store.has_times:
                times = np.full(data.count, np.nan)
                times[store.sources - nodes.start] = store.times
                if store.num_rows == data.count:
                    return times
                return parse_times(data.table, data.table.columns[store.data.roles.indices["time"]])
        is_labeled = node_type == self.graph.labeled_type
        index = find_time_column(data, not is_labeled) if self.graph.read_options.time != "" else None
        if index is None:
            return data.label_time if is_labeled and keys else None
        times = parse_times(data.table, data.table.columns[index])
        return np.pad(times, (0, data.count - len(times)), constant_values=np.nan)

    def compute_node_times(self, node_type: str | None, excluded: tuple[str, ...] = ()) -> AnyArray | None:
        """Return the type's own times, or else the latest among the rows that its foreign keys refer to.

        So an order's items happen with the order. The foreign keys that `excluded` names are not followed.
        """
        times = self.get_own_times(node_type)
        if times is not None:
            return times
        nodes = get_type_store(self.graph, node_type)
        for store in self.list_foreign_keys(node_type):
            if store.name in excluded:
                continue
            if (parent_times := self.compute_node_times(store.target_type, (*excluded, store.name))) is not None:
                times = np.full(len(nodes.ids), -np.inf) if times is None else times
                children = store.sources - nodes.start
                parents = store.targets - get_type_store(self.graph, store.target_type).start
                times[children] = np.maximum(times[children], parent_times[parents])
        return times
