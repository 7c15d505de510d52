"""`Timeline`: a graph's events, indexed so that any pair can be described as of any time, and new events inserted."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba import timeline as kernels
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.backends.numba.row_search import search_rows
from nodeloom.backends.numba.timeline import CHANNEL_COUNT, CONTACTS, CONTEXT, INCOMING, LOW_BITS, OUTGOING
from nodeloom.backends.scratch import get_scratch_array
from nodeloom.graph.pairs import Mask, Pairs
from nodeloom.graph.splicing import insert_rows


class Events(NamedTuple):
    """A time is -inf for a row of a table without times, and inf for a blank cell, which no given time follows."""

    sources: AnyArray
    targets: AnyArray
    times: AnyArray
    strengths: AnyArray
    is_context: AnyArray  # of another edge type than the predicted one

    def select_rows(self, rows: AnyArray | slice) -> "Events":
        return Events(*(column[rows] for column in self))

    def sort_by_time(self) -> "Events":
        return self.select_rows(np.argsort(self.times, kind="stable"))

    def find_first_contacts(self) -> Mask:
        """Return whether each of these sorted events is the first between its two nodes, in either direction."""
        keys = np.minimum(self.sources, self.targets).astype(np.int64) << 32 | np.maximum(self.sources, self.targets)
        is_first = np.zeros(len(keys), np.bool_)
        is_first[np.unique(keys, return_index=True)[1]] = True
        return is_first

    def list_entries(self, numbers: Int64Array, is_first: Mask) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return the row, the neighbor and the event's number of each entry. A row's are in order of events."""
        nodes = np.column_stack([self.sources, self.targets]).astype(np.int64)
        channels = np.where(self.is_context[:, None], CONTEXT, [OUTGOING, INCOMING])
        rows = np.concatenate([CHANNEL_COUNT * nodes + channels, CHANNEL_COUNT * nodes[is_first] + CONTACTS])
        neighbors = np.concatenate([nodes, nodes[is_first]])[:, ::-1]
        return rows.ravel(), neighbors.ravel(), np.concatenate([numbers, numbers[is_first]]).repeat(2)


@dataclass(frozen=True, eq=False)
class Timeline:
    """The layout is described in `backends/numba/timeline.py`. A *cutoff* is a number of events."""

    events: Events  # in order of time, and then of arrival
    offsets: Int64Array
    by_time: Int64Array
    by_neighbor: Int64Array

    @classmethod
    def from_events(cls, events: Events, node_count: int) -> Self:
        events = events.sort_by_time()
        rows, neighbors, numbers = events.list_entries(np.arange(len(events.times)), events.find_first_contacts())
        rows = rows.astype(np.int32)
        offsets, order = group_by_key(rows, CHANNEL_COUNT * node_count)
        by_time = (numbers << 32 | neighbors)[order]
        order = group_by_key(neighbors.astype(np.int32), node_count)[1]
        order = order[group_by_key(rows[order], CHANNEL_COUNT * node_count)[1]]
        return cls(events, offsets, by_time, (neighbors << 32 | numbers)[order])

    @property
    def node_count(self) -> int:
        return len(self.offsets) // CHANNEL_COUNT

    @property
    def known_time_count(self) -> int:
        return int(self.events.times.searchsorted(np.inf))

    @property
    def last_time(self) -> float:
        return float(self.get_latest_times(np.array([len(self.events.times)]))[0])

    def add_nodes(self, node_count: int, new_indices: Int32Array | None) -> Self:
        """`new_indices` is the increasing map of the old nodes, or None if they keep their indices."""
        if new_indices is None:
            added_count = CHANNEL_COUNT * (node_count - self.node_count)
            return replace(self, offsets=np.pad(self.offsets, (0, added_count), "edge")) if added_count else self
        counts = np.zeros((node_count, CHANNEL_COUNT), np.int64)
        counts[new_indices] = np.diff(self.offsets).reshape(-1, CHANNEL_COUNT)
        events = self.events
        events = events._replace(sources=new_indices.take(events.sources), targets=new_indices.take(events.targets))
        codes = map_halves(self.by_time, new_indices, False), map_halves(self.by_neighbor, new_indices, True)
        return type(self)(events, np.append(0, counts.cumsum()), *codes)

    def add_events(self, added: Events) -> Self:
        """Return what `from_events` would with `added` as the last rows. Arrays are copied, but not sorted again."""
        added = added.sort_by_time()
        old_count = len(self.events.times)
        positions = self.events.times.searchsorted(added.times, "right")
        contact_rows = CHANNEL_COUNT * added.sources.astype(np.int64) + CONTACTS
        contacts = search_rows(self.offsets, self.by_neighbor, contact_rows, added.targets.astype(np.int64) << 32)
        codes = self.by_neighbor.take(contacts, mode="clip") if old_count else contacts
        has_contact = (contacts < self.offsets[contact_rows + 1]) & (codes >> 32 == added.targets)
        if (has_contact & (codes & LOW_BITS >= positions)).any():  # a late row replaces a pair's first event
            events = Events(*map(np.concatenate, zip(self.events, added, strict=True)))
            return self.from_events(events, self.node_count)
        by_time = self.by_time
        by_neighbor = self.by_neighbor
        if (positions < old_count).any():
            shifts = np.arange(len(positions) + 1).repeat(np.diff(positions, prepend=0, append=old_count))
            new_numbers = (np.arange(old_count) + shifts).astype(np.int32)
            by_time = map_halves(by_time, new_numbers, True)
            by_neighbor = map_halves(by_neighbor, new_numbers, False)
        rows, neighbors, numbers = added.list_entries(
            positions + np.arange(len(positions)), added.find_first_contacts() & ~has_contact
        )

        def insert_codes(codes: Int64Array, new_codes: Int64Array) -> Int64Array:
            order = np.lexsort((new_codes, rows))
            indices = search_rows(self.offsets, codes, rows[order], new_codes[order])
            return insert_rows(codes, indices, new_codes[order])

        row_shifts = np.arange(len(rows) + 1).repeat(np.diff(np.sort(rows), prepend=-1, append=len(self.offsets) - 1))
        return type(self)(
            Events(*(insert_rows(old, positions, new) for old, new in zip(self.events, added, strict=True))),
            self.offsets + row_shifts,
            insert_codes(by_time, numbers << 32 | neighbors),
            insert_codes(by_neighbor, neighbors << 32 | numbers),
        )

    def truncate(self, time: float) -> Self:
        """Return the timeline of the events that are strictly earlier than `time`."""
        cutoff = self.events.times.searchsorted(time)
        return self.from_events(self.events.select_rows(slice(cutoff)), self.node_count)

    def find_cutoffs(self, times: Float64Array) -> Int64Array:
        """Count the events that are strictly earlier than each of `times`. NaN is later than all of them."""
        return np.asarray(self.events.times.searchsorted(times), np.int64)

    def get_latest_times(self, cutoffs: Int64Array) -> Float64Array:
        """Return the last known time before each cutoff, or 0 if there is none."""
        counts = np.minimum(cutoffs, self.known_time_count)
        times = self.events.times[counts - 1] if self.known_time_count else np.zeros(len(cutoffs))
        return np.where((counts > 0) & (times > -np.inf), times, 0.0)

    def find_events(self, nodes: AnyArray, channel: int, cutoffs: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the starts and stops in `by_time` of each node's events before its cutoff."""
        rows = CHANNEL_COUNT * nodes.astype(np.int64) + channel
        return self.offsets[rows], search_rows(self.offsets, self.by_time, rows, cutoffs << 32)

    def count_pair_events(self, pairs: Pairs, cutoffs: Int64Array) -> Int64Array:
        rows = CHANNEL_COUNT * pairs[:, 0].astype(np.int64) + OUTGOING
        codes = pairs[:, 1].astype(np.int64) << 32
        starts, stops = (
            search_rows(self.offsets, self.by_neighbor, rows, values) for values in (codes, codes | cutoffs)
        )
        return stops - starts

    def compute_features(
        self, pairs: Pairs, cutoffs: Int64Array, current_times: Float64Array, vectors: Float32Array
    ) -> Float32Array:
        """Return `[pairs, FEATURE_COUNT]`. `vectors` has a row of node features, of any width, for each node."""
        features = np.empty((len(pairs), kernels.FEATURE_COUNT), np.float32)
        index = self.offsets, self.by_time, self.by_neighbor
        paths = get_scratch_array("timeline paths", (self.node_count, kernels.PATH_SCRATCH_WIDTH), np.float32)
        reached = get_scratch_array("timeline nodes", (self.node_count + 1,), np.int32)
        scratch = paths, reached, np.empty(vectors.shape[1], np.float32)
        values = self.events.times, self.events.strengths, vectors
        pairs = np.ascontiguousarray(pairs, np.int32)
        kernels.compute_timeline_features(index, *values, pairs, cutoffs, current_times, *scratch, features)
        return features


def map_halves(codes: Int64Array, mapping: Int32Array, is_high: bool) -> Int64Array:
    """Return `codes` with `mapping` applied to their high or their low 32 bits."""
    if is_high:
        return np.asarray(mapping.take(codes >> 32).astype(np.int64) << 32 | codes & LOW_BITS)
    return np.asarray(codes & ~LOW_BITS | mapping.take(codes & LOW_BITS))
