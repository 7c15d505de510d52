"""`EventLists`: each node's events in order of time, to which new events can be added without sorting the old."""

from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.backends.numba.retrieval import find_insertion_points
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.interactions import Interactions

NO_EVENTS = Interactions.from_pairs(np.zeros((0, 2), np.int32))


class EventLists(NamedTuple):
    """A CSR matrix whose rows are sorted by time and then by node. An event without a time precedes all others."""

    indptr: Int64Array
    nodes: Int32Array
    strengths: Float32Array
    times: Float64Array

    @classmethod
    def from_interactions(cls, events: Interactions, node_count: int) -> Self:
        """List each event in the row of its source."""
        sources, targets = events.pairs.T
        times = fill_missing_times(events)
        order = group_by_key(targets.copy(), node_count)[1]
        if events.times is not None:
            order = order[times[order].argsort(kind="stable")]
        indptr, row_order = group_by_key(sources[order], node_count)
        order = order[row_order]
        return cls(indptr, targets[order], events.strengths[order], times[order])

    @property
    def lengths(self) -> Int64Array:
        return np.diff(self.indptr)

    def list_rows(self) -> Int32Array:
        """Return the row of each event."""
        return np.arange(len(self.indptr) - 1, dtype=np.int32).repeat(self.lengths)

    def find_first_entries(self, time: float) -> Int64Array:
        """Return for each row the position of its first event at or after `time`, or else of its end."""
        rows = np.arange(len(self.indptr) - 1, dtype=np.int32)
        return self.find_positions(rows, np.full(len(rows), -1, np.int32), np.full(len(rows), time))

    def find_positions(self, rows: Int32Array, nodes: Int32Array, times: Float64Array) -> Int64Array:
        positions = np.empty(len(rows), np.int64)
        find_insertion_points((self.indptr, self.nodes, self.strengths, self.times), rows, nodes, times, positions)
        return positions

    def add_events(self, events: Interactions, update: GraphUpdate) -> Self:
        """Return the lists that `from_interactions` gives for the old events and `events` together."""
        lengths = update.grow_array(self.lengths)
        nodes = self.nodes if update.new_indices is None else update.new_indices.take(self.nodes)
        old = self._replace(indptr=np.append(0, lengths.cumsum()), nodes=nodes)
        if not len(events):
            return old
        new = self.from_interactions(events, len(lengths))
        positions = old.find_positions(new.list_rows(), new.nodes, new.times)
        return type(self)(
            old.indptr + new.indptr,
            np.insert(old.nodes, positions, new.nodes),
            np.insert(old.strengths, positions, new.strengths),
            np.insert(old.times, positions, new.times),
        )


def fill_missing_times(events: Interactions) -> Float64Array:
    return np.full(len(events), -np.inf) if events.times is None else np.fmax(events.times, -np.inf)


def reverse_events(events: Interactions) -> Interactions:
    return Interactions(events.pairs[:, ::-1], events.times, events.strengths)


def symmetrize_events(events: Interactions) -> Interactions:
    return Interactions.concatenate([events, reverse_events(events)])
