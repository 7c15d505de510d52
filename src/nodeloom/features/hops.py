"""`Hop`: one direction of an edge type, as a step of a typed path. `HopRows` holds its rows in one graph."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.features.event_index import EventIndex
from nodeloom.features.event_times import EventTimes, get_type_store
from nodeloom.features.row_encoder import RowColumn, RowEncoder
from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore

Direction = Literal["outgoing", "incoming", "incident"]
REVERSE_DIRECTIONS: dict[Direction, Direction] = {
    "outgoing": "incoming",
    "incoming": "outgoing",
    "incident": "incident",
}


@dataclass(frozen=True)
class Hop:
    """Leads from a row's *owner* to its *partner*. The types are None in a graph without types."""

    edge_type: str
    direction: Direction
    owner_type: str | None
    partner_type: str | None
    is_to_one: bool = False  # no owner had two rows in training
    is_exclusive: bool = False  # no partner had two rows in training

    def reverse(self) -> "Hop":
        direction = REVERSE_DIRECTIONS[self.direction]
        return Hop(self.edge_type, direction, self.partner_type, self.owner_type, self.is_exclusive, self.is_to_one)

    def reverses(self, other: "Hop") -> bool:
        return self.edge_type == other.edge_type and self.direction == REVERSE_DIRECTIONS[other.direction]

    def __str__(self) -> str:
        if self.owner_type == self.partner_type:
            return self.edge_type if self.direction == "incident" else f"{self.direction} {self.edge_type}"
        return f"{self.partner_type} via {self.edge_type}"


Path = tuple[Hop, ...]


def format_path(path: Path) -> str:
    return " > ".join(map(str, path))


def can_extend(path: Path, hop: Hop, start_type: str | None) -> bool:
    """Return whether `hop` starts where `path` ends, and does not just undo its last hop, as from orders to buyers."""
    if not path:
        return hop.owner_type == start_type
    return hop.owner_type == path[-1].partner_type and not (hop.reverses(path[-1]) and hop.is_to_one)


class HopRows:
    """Owners and partners are indices within their types."""

    def __init__(self, store: EdgeStore, hop: Hop, event_times: EventTimes) -> None:
        graph = event_times.graph
        self.store = store
        self.hop = hop
        self.event_times = event_times
        endpoints = [store.sources, store.targets][:: -1 if hop.direction == "incoming" else 1]
        if hop.direction == "incident":
            endpoints = [np.concatenate(endpoints), np.concatenate(endpoints[::-1])]
        self.owners = endpoints[0] - get_type_store(graph, hop.owner_type).start
        self.partners = endpoints[1] - get_type_store(graph, hop.partner_type).start

    def align_values(self, values: AnyArray) -> AnyArray:
        """Return the `values` of the store's rows for the rows of the hop."""
        return np.tile(values, 2) if self.hop.direction == "incident" else values

    @cached_property
    def times(self) -> AnyArray | None:
        """Those of the edge table, or else of the partners. The row that a foreign key refers to is always visible."""
        store = self.store
        if store.foreign_key and self.hop.direction == "outgoing":
            return None
        if not store.foreign_key and store.times is not None:
            return self.align_values(store.times)
        if self.hop.partner_type == self.event_times.graph.labeled_type and not store.foreign_key:
            data = get_type_store(self.event_times.graph, self.hop.partner_type).data
            if self.event_times.get_own_times(self.hop.partner_type) is data.label_time:
                return None
        times = self.event_times.compute_node_times(self.hop.partner_type, (store.name,))
        return None if times is None else times[self.partners]

    @cached_property
    def index(self) -> EventIndex:
        return EventIndex(self.owners, self.times)

    @cached_property
    def reciprocated_index(self) -> EventIndex:
        """The index of the rows that have a reverse row. Each counts from when both exist."""
        owners, partners = (nodes.astype(np.int64) for nodes in (self.owners, self.partners))
        node_count = len(get_type_store(self.event_times.graph, self.hop.owner_type).ids)
        pairs = EventIndex(owners * node_count + partners, self.times)
        ranges = pairs.find_ranges(partners * node_count + owners)
        rows = np.flatnonzero(ranges.counts)
        if self.times is None:
            return EventIndex(owners[rows])
        return EventIndex(owners[rows], np.maximum(self.times[rows], self.times[pairs.order[ranges.starts[rows]]]))

    @cached_property
    def is_new_partner(self) -> AnyArray:
        """Whether each row is its owner's earliest with that partner."""
        return self.index.mark_first_occurrences(self.partners)


class GraphRows:
    """Builds and caches the rows of each hop of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stores = {store.name: store for store in graph.iter_edge_stores()}
        self.event_times = EventTimes(graph)
        self.encoded_tables: dict[RowEncoder, list[RowColumn]] = {}
        self.cache: dict[tuple[str, Direction], HopRows] = {}

    def get_store(self, edge_type: str) -> EdgeStore:
        if edge_type not in self.stores:
            raise InputError(
                f"The model was trained with the edge type {edge_type!r}, which is not here. Add its table."
            )
        return self.stores[edge_type]

    def get_rows(self, hop: Hop) -> HopRows:
        key = hop.edge_type, hop.direction
        if key not in self.cache:
            self.cache[key] = HopRows(self.get_store(hop.edge_type), hop, self.event_times)
        return self.cache[key]

    def compute_row_times(self, store: EdgeStore) -> AnyArray | None:
        """Return when each row of `store` exists with both its endpoints, or None if they always do."""
        times = store.times
        for node_type, nodes in (store.source_type, store.sources), (store.target_type, store.targets):
            if store.times is None and (node_times := self.event_times.compute_node_times(node_type)) is not None:
                endpoint_times = node_times[nodes - get_type_store(self.graph, node_type).start]
                times = endpoint_times if times is None else np.maximum(times, endpoint_times)
        return times

    def find_latest_time(self) -> float:
        """Return the time of the latest row, or -inf without any."""
        all_times = (times for times in map(self.compute_row_times, self.stores.values()) if times is not None)
        return max((float(np.fmax.reduce(times, initial=-np.inf)) for times in all_times), default=-np.inf)

    def select_past_rows(self, store: EdgeStore, before: float | None) -> AnyArray:
        """Return the indices of the rows of `store` that exist strictly before the time `before`."""
        times = None if before is None else self.compute_row_times(store)
        return np.arange(store.num_rows) if times is None else np.flatnonzero(times < before)

    def list_hops(self, before: float | None = None, exclude: Collection[str] = ()) -> list[Hop]:
        """Return each direction of each edge type that has rows before the time `before`."""
        hops = []
        for store in self.stores.values():
            if store.name in exclude or not len(rows := self.select_past_rows(store, before)):
                continue
            types = store.source_type, store.target_type
            is_directed = store.directed if self.graph.node_stores else self.graph.directed
            # An event has a sender and a receiver, even where the adjacency is undirected.
            if types[0] == types[1] and not (is_directed or store.has_times or store.foreign_key):
                hops.append(Hop(store.name, "incident", *types))
                continue
            sources_differ, targets_differ = (
                bool(np.bincount(nodes[rows]).max() == 1) for nodes in (store.sources, store.targets)
            )
            hops.append(Hop(store.name, "outgoing", *types, sources_differ, targets_differ))
            hops.append(hops[-1].reverse())
        return hops
