"""Serving a task with a row per node from its cached table, in which new edges make some or all rows stale."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.backends.array_types import Int32Array
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.graph.neighborhoods import mark_nodes_within
from nodeloom.graph.stores import TYPE_SEPARATOR
from nodeloom.runtime.concurrency import hold_compute_lock
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.lazy import Lazy

STALE_ROW = -2
MIN_ROW_QUERY_LIMIT = 8
NODES_PER_ROW_QUERY = 1000  # of the whole table, which take about as long as one row alone


class Locality(NamedTuple):
    """Which rows of a table an update can change, besides those of new nodes."""

    hop_count: int | None  # those within this many arcs of a new edge's endpoints
    is_volatile: NDArray[np.bool_] | None = None  # and these, wherever the edge is. Other nodes never become volatile.


RowFunction = Callable[[Int32Array], pl.DataFrame | None]  # of distinct nodes. None if they need the whole table.


class TableModel(Protocol):
    """The methods of `Model` that serve a table."""

    def conform_graph(self, graph: Graph) -> Graph: ...

    def predict_table(self, graph: Graph, context: RunContext, **options: Any) -> pl.DataFrame: ...

    def bind_rows(self, graph: Graph, context: RunContext, **options: Any) -> RowFunction | None: ...

    def find_locality(self, graph: Graph, context: RunContext) -> Locality | None: ...


@dataclass(frozen=True, eq=False)
class NodeTable:
    """The table of a command, with the row of each node."""

    frame: pl.DataFrame
    rows: Int32Array  # or `UNKNOWN_INDEX` for a node of a type that is not predicted, or `STALE_ROW`
    locality: Locality | None  # None if any edge can change any row

    def mark_stale_rows(self, update: GraphUpdate) -> Self | None:
        """Return the table with the rows that still hold for `update.graph`, or None if none does."""
        if self.locality is None or update.graph.ids.dtype != update.previous.ids.dtype:
            return None
        hop_count, is_volatile = self.locality
        rows = self.rows if is_volatile is None else np.where(is_volatile, np.int32(STALE_ROW), self.rows)
        rows = update.grow_array(rows, STALE_ROW)
        if hop_count is not None:
            rows[mark_nodes_within(update.graph, update.touched_nodes, hop_count)] = STALE_ROW
        return replace(self, rows=rows, locality=Locality(hop_count))


@dataclass(frozen=True, eq=False)
class TableSource:
    """A model with the arguments of `bind`."""

    model: TableModel
    context: RunContext
    options: dict[str, Any]

    @contextmanager
    def activate(self) -> Iterator[None]:
        with nullcontext() if self.context.is_concurrent else hold_compute_lock(), self.context.activate():
            yield

    def compute_table(self, graph: Graph) -> NodeTable:
        with self.activate():
            prepared = self.model.conform_graph(graph)
            frame = self.model.predict_table(prepared, self.context, **self.options)
            locality = self.model.find_locality(prepared, self.context)
        return NodeTable(frame.rechunk(), find_node_rows(frame, graph), locality)

    def bind_rows(self, graph: Graph) -> RowFunction | None:
        with self.activate():
            return self.model.bind_rows(self.model.conform_graph(graph), self.context, **self.options)


@dataclass(frozen=True, eq=False)
class TableState:
    """Stale rows are computed alone if the model can, until that has cost about as much as the whole table."""

    source: TableSource
    graph: Graph
    table: Lazy[NodeTable]
    row_function: Lazy[RowFunction | None]
    earlier: NodeTable | None  # of a graph with fewer edges
    stale_query_counter: Iterator[int] = field(default_factory=count)

    @classmethod
    def from_graph(cls, source: TableSource, graph: Graph, earlier: NodeTable | None = None) -> Self:
        table = Lazy(partial(source.compute_table, graph))
        return cls(source, graph, table, Lazy(partial(source.bind_rows, graph)), earlier)

    def precompute(self) -> None:
        self.table.get()

    def predict_nodes(self, nodes: Int32Array) -> pl.DataFrame:
        table = self.earlier
        if table is None or (table.rows[nodes] == STALE_ROW).any():
            if not self.table.is_computed and (frame := self.compute_rows(nodes)) is not None:
                return frame
            table = self.table.get()
        return select_rows(table.frame, table.rows[nodes], self.graph, nodes)

    def compute_rows(self, nodes: Int32Array) -> pl.DataFrame | None:
        """Return None if the table is needed. One query is chosen to compute it, and the others do not wait."""
        limit = MIN_ROW_QUERY_LIMIT + self.graph.num_nodes // NODES_PER_ROW_QUERY
        if not 0 < len(nodes) <= limit or next(self.stale_query_counter) == limit:
            return None
        distinct, inverse = np.unique_inverse(nodes)
        predict_rows = self.row_function.get()
        frame = predict_rows(distinct) if predict_rows else None
        return frame if frame is None or len(nodes) == 1 else frame[inverse]

    def add_edges(self, update: GraphUpdate) -> Self:
        latest = self.table.get() if self.table.is_computed else self.earlier
        return self.from_graph(self.source, update.graph, latest and latest.mark_stale_rows(update))


def find_node_rows(frame: pl.DataFrame, graph: Graph) -> Int32Array:
    """Return the row of each node in a command's table, or `UNKNOWN_INDEX`."""
    keys = frame["type"] + TYPE_SEPARATOR + frame["id"].cast(pl.String) if graph.node_stores else frame["id"]
    return lookup_indices(keys, graph.ids)


def select_rows(frame: pl.DataFrame, rows: Int32Array, graph: Graph, nodes: Int32Array) -> pl.DataFrame:
    """Return the `rows` of `nodes`. A single one is sliced, which needs none of Polars' threads."""
    for node in nodes[rows == UNKNOWN_INDEX][:1]:
        raise InputError(f"The node {graph.ids[int(node)]!r} has a type that is not predicted.")
    return frame.slice(int(rows[0]), 1) if len(rows) == 1 else frame[rows]
