"""Counts, sums, extremes and recency of the rows along typed paths, for queries `(node, cutoff time or none)`.

A path is a prefix and a last hop. The prefix is expanded to the nodes that it reaches, the last hop's rows are
summarized at each of those, and the summaries are reduced over the query. Every hop sees only rows strictly before the
query's cutoff. Only prefixes whose expansion is linear in the rows are used, given one query per node.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.config.errors import InputError
from nodeloom.features.event_times import get_type_store
from nodeloom.features.hops import GraphRows, Hop, Path, can_extend, format_path
from nodeloom.features.row_encoder import RowColumn, RowEncoder
from nodeloom.features.row_statistics import RowStatistics, Statistic, divide_or_nan
from nodeloom.graph import Graph, NodeData
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.numbers import FLOAT32_MAX

MAX_PATH_COUNT = 24
MAX_COLUMN_COUNT = 600
MIN_COLUMN_COUNT = 40
MAX_OUTPUT_ENTRIES = 200_000_000  # nodes × columns
MAX_WORK = 2_500_000_000  # the sum over columns of the rows that each reads
MAX_RELATION_COUNT = 16


class Frontier(NamedTuple):
    """The nodes that a prefix reaches, sorted by query. A node appears once for each route to it."""

    queries: AnyArray
    nodes: AnyArray  # within their type
    query_count: int

    def reduce_values(self, reducer: str, values: AnyArray) -> AnyArray:
        if reducer in ("min", "max"):
            reduced = np.full(self.query_count, np.nan)
            (np.fmin if reducer == "min" else np.fmax).at(reduced, self.queries, values.astype(np.float64, copy=False))
            return reduced
        is_valid = ~np.isnan(values)
        sums = np.bincount(self.queries, np.where(is_valid, values, 0), self.query_count)
        return sums if reducer == "sum" else divide_or_nan(sums, np.bincount(self.queries, is_valid, self.query_count))


class PathQueries:
    """Expands prefixes for a batch of queries. `nodes` are indices within their type."""

    def __init__(self, rows: GraphRows, nodes: AnyArray, cutoffs: AnyArray | None) -> None:
        self.rows = rows
        self.cutoffs = cutoffs
        self.frontiers: dict[Path, Frontier] = {(): Frontier(np.arange(len(nodes)), nodes, len(nodes))}

    def get_cutoffs(self, frontier: Frontier) -> AnyArray | None:
        return None if self.cutoffs is None else self.cutoffs[frontier.queries]

    def get_frontier(self, prefix: Path) -> Frontier:
        if prefix not in self.frontiers:
            frontier = self.get_frontier(prefix[:-1])
            rows = self.rows.get_rows(prefix[-1])
            ranges = rows.index.find_ranges(frontier.nodes, self.get_cutoffs(frontier))
            entries, row_indices = rows.index.expand_ranges(ranges.keep_latest(1) if prefix[-1].is_to_one else ranges)
            self.frontiers[prefix] = Frontier(
                frontier.queries[entries], rows.partners[row_indices], frontier.query_count
            )
        return self.frontiers[prefix]


@dataclass(frozen=True, eq=False)
class EdgeAggregator:
    """The fitted paths and encoders. Its columns mean the same in any graph with the same tables."""

    node_type: str | None
    paths: tuple[Path, ...]
    edge_encoders: dict[str, RowEncoder]  # by edge type
    node_encoders: dict[str, RowEncoder]  # by node type, with "" in a graph without types
    time_spans: dict[str, float]  # of the training rows of each edge type that has times
    weighted_types: tuple[str, ...]
    relations: tuple[str, ...]  # the most frequent ones of a graph without types
    names: tuple[str, ...] = ()  # of the columns
    component_paths: tuple[int, ...] = ()  # the index in `paths` of each principal component, and -1 for other columns

    @classmethod
    def fit(
        cls,
        graph: Graph | GraphRows,
        node_type: str | None = None,
        before: float | None = None,
        exclude: Collection[str] = (),
        max_hops: int = 1,
        partner_columns: bool = True,
    ) -> Self:
        """Choose the paths and fit the encoders.

        Args:
            graph: The training graph, or its `GraphRows`, which keep their indexes for `transform`.
            node_type: The type of the queried nodes, or None in a graph without types.
            before: Only rows strictly before this time are read. Pass the latest cutoff of the training queries.
            exclude: The edge types to leave out.
            max_hops: The length of the longest path. Above 1, time is linear only with one query per node.
            partner_columns: Whether the node table's columns of each row's partner are aggregated too.
        """
        rows = graph if isinstance(graph, GraphRows) else GraphRows(graph)
        graph = rows.graph
        paths = list_paths(rows.list_hops(before, exclude), node_type, max_hops)
        edge_encoders = {}
        time_spans = {}
        past_rows = {}
        for name in dict.fromkeys(hop.edge_type for path in paths for hop in path):
            store = rows.get_store(name)
            past_rows[name] = past = rows.select_past_rows(store, before)
            edge_encoders[name] = RowEncoder.fit(store.data, graph.get_table_options(name), past, before is None)
            if (times := rows.compute_row_times(store)) is not None and np.isfinite(times[past]).any():
                time_spans[name] = float(np.ptp(times[past][np.isfinite(times[past])]))
        node_encoders = {}
        for partner_type in dict.fromkeys(path[-1].partner_type for path in paths if partner_columns):
            nodes = get_type_store(graph, partner_type)
            is_visible = np.zeros(graph.num_nodes, bool)
            for name, past in past_rows.items():
                is_visible[rows.stores[name].sources[past]] = is_visible[rows.stores[name].targets[past]] = True
            visible = np.flatnonzero(is_visible[nodes.start : nodes.stop])
            options = graph.get_table_options(nodes.name)
            node_encoders[nodes.name] = RowEncoder.fit(nodes.data, options, visible, before is None)
        weighted_types = tuple(name for name in past_rows if rows.stores[name].weights is not None)
        relations: tuple[str, ...] = ()
        if node_type is None and graph.relation_names and past_rows:
            ((name, past),) = past_rows.items()
            used = pl.Series("name", graph.relation_names).gather(rows.stores[name].rows.relations[past])
            relations = tuple(used.value_counts().sort("count", "name", descending=True)["name"][:MAX_RELATION_COUNT])
        aggregator = cls(node_type, tuple(paths), edge_encoders, node_encoders, time_spans, weighted_types, relations)
        return aggregator.select_columns(rows, {name: len(past) for name, past in past_rows.items()})

    def select_columns(self, rows: GraphRows, row_counts: dict[str, int]) -> Self:
        """Name the columns, and keep those of the shortest paths that fit in the budgets of memory and work."""
        no_queries = PathQueries(rows, np.zeros(0, np.int32), None)
        data = get_type_store(rows.graph, self.node_type).data
        node_count = data.num_listed or data.count
        max_count = int(np.clip(MAX_OUTPUT_ENTRIES // max(node_count, 1), MIN_COLUMN_COUNT, MAX_COLUMN_COUNT))
        names: list[str] = []
        component_paths = []
        work = 0
        for index, statistic in ColumnBuilder(self, no_queries).iter_columns():
            work += sum(row_counts[hop.edge_type] for hop in self.paths[index][-2:])
            if len(names) >= max_count or (work > MAX_WORK and len(names) >= MIN_COLUMN_COUNT):
                break
            names.append(statistic.name)
            component_paths.append(index if statistic.is_component else -1)
        return replace(self, names=tuple(names), component_paths=tuple(component_paths))

    def iter_columns(
        self, graph: Graph | GraphRows, nodes: AnyArray, cutoffs: AnyArray | None = None
    ) -> Iterator[AnyArray]:
        """Yield each column of `transform`, in float64."""
        rows = graph if isinstance(graph, GraphRows) else GraphRows(graph)
        queries = PathQueries(rows, nodes - get_type_store(rows.graph, self.node_type).start, cutoffs)
        statistics = (statistic for _, statistic in ColumnBuilder(self, queries).iter_columns())
        for name in self.names:
            values = next((statistic.values for statistic in statistics if statistic.name == name), None)
            if values is None:
                raise InputError(f"The model takes the {name}, but these rows have no times. Add the time column.")
            yield np.where(np.abs(values) <= FLOAT32_MAX, values, np.nan)

    def transform(self, graph: Graph | GraphRows, nodes: AnyArray, cutoffs: AnyArray | None = None) -> Float32Array:
        """Return `[queries, names]`, with NaN where a value is undefined, such as the mean of no rows.

        Args:
            graph: A graph with the tables of the training graph.
            nodes: The graph's index of each query's node, which is of `node_type`.
            cutoffs: The time of each query. With NaN or None it sees every row, and ages count from the latest.
        """
        matrix = np.empty((len(self.names), len(nodes)), np.float32)
        for row, values in zip(matrix, self.iter_columns(graph, nodes, cutoffs), strict=True):
            row[:] = values
        return matrix.T

    def describe(self) -> Diagnostics:
        tables = {**self.edge_encoders, **{name or "nodes": each for name, each in self.node_encoders.items()}}
        notes = [f"aggregated from {name}: {', '.join(each.notes)}" for name, each in tables.items() if each.notes]
        paths = format_name_list([format_path(path) for path in self.paths], 6)
        return create_notes("features", f"{len(self.names):,} aggregates along {paths}", *notes) if self.names else ()


@dataclass(eq=False)
class ColumnBuilder:
    aggregator: EdgeAggregator
    queries: PathQueries

    def encode_table(self, encoder: RowEncoder | None, data: NodeData, name: str) -> list[RowColumn]:
        rows = self.queries.rows
        if encoder and encoder not in rows.encoded_tables:
            rows.encoded_tables[encoder] = encoder.encode_columns(data, rows.graph.get_table_options(name))
        return rows.encoded_tables[encoder] if encoder else []

    def iter_row_columns(self, hop: Hop) -> Iterator[RowColumn]:
        """Yield the weight, the relation and the columns of the edge table, then those of the partner's table."""
        rows = self.queries.rows.get_rows(hop)
        store = rows.store
        if hop.edge_type in self.aggregator.weighted_types:
            weights = np.ones(store.num_rows) if store.weights is None else store.weights
            yield RowColumn("weight", "number", rows.align_values(weights))
        indices = {name: index for index, name in enumerate(self.queries.rows.graph.relation_names)}
        for name in self.aggregator.relations:
            is_member = store.rows.relations == indices.get(name, -1)
            yield RowColumn(f"relation = {name}", "share", rows.align_values(is_member))
        for column in self.encode_table(self.aggregator.edge_encoders[store.name], store.data, store.name):
            yield column._replace(values=rows.align_values(column.values))
        nodes = get_type_store(self.queries.rows.graph, hop.partner_type)
        encoder = self.aggregator.node_encoders.get(nodes.name)
        for name, kind, values in self.encode_table(encoder, nodes.data, nodes.name):
            yield RowColumn(f"{nodes.name or 'partner'}.{name}", kind, values[rows.partners])

    def iter_columns(self) -> Iterator[tuple[int, Statistic]]:
        """Yield each column with the index of its path. Components come last, so a budget drops them first."""
        for is_component in False, True:
            for index, path in enumerate(self.aggregator.paths):
                for statistic in self.iter_path_columns(path, is_component):
                    yield index, statistic._replace(name=f"{statistic.name} ({format_path(path)})")

    def iter_path_columns(self, path: Path, is_component: bool) -> Iterator[Statistic]:
        *prefix, hop = path
        columns = (column for column in self.iter_row_columns(hop) if (column.kind == "component") == is_component)
        if is_component and not self.has_components(hop):
            return
        frontier = self.queries.get_frontier(tuple(prefix))
        is_single = all(each.is_to_one for each in prefix)
        rows = self.queries.rows.get_rows(hop)
        statistics = RowStatistics(rows, frontier.nodes, self.queries.get_cutoffs(frontier), is_single)
        if hop.is_to_one and not is_single and not is_component:
            yield Statistic("distinct partners", count_distinct_nodes(self.queries.get_frontier(path)))
        time_span = self.aggregator.time_spans.get(hop.edge_type, 0)
        for statistic in statistics.iter_statistics(columns, time_span):
            if statistic.is_component != is_component:
                continue
            if is_single:
                values = np.full(frontier.query_count, np.nan)
                values[frontier.queries] = statistic.values
                yield statistic._replace(values=values)
                continue
            for reducer in statistic.reducers:
                # A sum over shared nodes mostly repeats the first hop's count.
                if reducer != "sum" or hop.is_to_one or prefix[-1].is_exclusive:
                    values = frontier.reduce_values(reducer, statistic.values)
                    yield statistic._replace(name=f"{reducer} of {statistic.name}", values=values)

    def has_components(self, hop: Hop) -> bool:
        aggregator = self.aggregator
        encoders = aggregator.edge_encoders[hop.edge_type], aggregator.node_encoders.get(hop.partner_type or "")
        return any(encoder.matrix_encoder.width or encoder.wide_encoder.names for encoder in encoders if encoder)


def list_paths(hops: list[Hop], node_type: str | None, max_hops: int) -> list[Path]:
    """Return the shortest paths from `node_type` whose prefix has a linear expansion."""
    paths: list[Path] = []
    prefixes: list[Path] = [()]
    for _ in range(max_hops):
        extended = [(*prefix, hop) for prefix in prefixes for hop in hops if can_extend(prefix, hop, node_type)]
        paths += extended
        prefixes = [path for path in extended if path[-1].is_to_one or all(hop.is_exclusive for hop in path[:-1])]
        prefixes = prefixes[:MAX_PATH_COUNT]
    return paths[: max(MAX_PATH_COUNT, sum(len(path) == 1 for path in paths))]


def count_distinct_nodes(frontier: Frontier) -> AnyArray:
    pairs = np.sort(frontier.queries.astype(np.int64) << 32 | frontier.nodes)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] >> 32, minlength=frontier.query_count)
