"""`Triads`: the common neighbors of each row's endpoints, among strictly earlier rows if there are times."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.edge_rows import Columns, EdgeRows
from nodeloom.features.event_index import EventIndex, EventRanges, search_sorted

CHUNK_WEDGE_COUNT = 1 << 21
DIRECTED_TRIADS = {
    "mutual neighbors of both endpoints": (3, 3),
    "common targets": (1, 1),
    "common sources": (2, 2),
    "two-step paths from source to target": (1, 2),
    "two-step paths from target to source": (2, 1),
}


@dataclass(frozen=True, eq=False)
class Triads:
    """The first four fields have one entry per triad. A pair is an index of `EdgeRows.pair_indices // 2`."""

    rows: AnyArray
    neighbors: AnyArray
    source_pairs: AnyArray  # of the row's source and the common neighbor
    target_pairs: AnyArray
    source_degrees: AnyArray  # the number of distinct neighbors, for each row
    target_degrees: AnyArray
    max_neighbors: int

    @classmethod
    def from_rows(cls, rows: EdgeRows, max_neighbors: int) -> Self:
        """Test up to `max_neighbors` of the endpoint with fewer neighbors, latest first, so that time is linear."""
        pairs = rows.pair_indices // 2
        lower, upper = np.zeros((2, int(pairs.max()) + 1), np.int32)
        lower[pairs] = np.minimum(rows.sources, rows.targets)
        upper[pairs] = np.maximum(rows.sources, rows.targets)
        keys = rows.pack_pairs(lower, upper)
        first_times = None
        if rows.times is not None:
            first_times = np.full(len(keys), np.inf)
            np.minimum.at(first_times, pairs, rows.times)
        index = EventIndex(np.r_[lower, upper], None if first_times is None else np.tile(first_times, 2))
        source_ranges, target_ranges = (index.find_ranges(nodes, rows.times) for nodes in (rows.sources, rows.targets))
        is_from_source = source_ranges.counts <= target_ranges.counts
        ranges = EventRanges(*np.where(is_from_source, source_ranges, target_ranges)).keep_latest(max_neighbors)
        partners = np.r_[upper, lower]
        parts = []
        chunk_size = CHUNK_WEDGE_COUNT // max_neighbors
        for start in range(0, len(rows), chunk_size):
            queries, arcs = index.expand_ranges(EventRanges(*(bounds[start : start + chunk_size] for bounds in ranges)))
            queries = queries + start
            neighbors = partners[arcs]
            far_nodes = np.where(is_from_source[queries], rows.targets[queries], rows.sources[queries])
            closing_keys = rows.pack_pairs(np.minimum(neighbors, far_nodes), np.maximum(neighbors, far_nodes))
            closing_pairs = search_sorted(keys, closing_keys).clip(max=len(keys) - 1)
            is_triad = keys[closing_pairs] == closing_keys
            is_triad &= (neighbors != rows.sources[queries]) & (neighbors != rows.targets[queries])
            if first_times is not None:
                is_triad &= first_times[closing_pairs] < rows.get_times()[queries]
            queries = queries[is_triad]
            sides = np.array([arcs[is_triad] % len(keys), closing_pairs[is_triad]])
            sides = np.where(is_from_source[queries], sides, sides[::-1])
            parts.append(np.vstack([queries, neighbors[is_triad], sides]).astype(np.int32))
        triad_rows, neighbors, source_pairs, target_pairs = np.hstack(parts)
        degrees = source_ranges.counts, target_ranges.counts
        return cls(triad_rows, neighbors, source_pairs, target_pairs, *degrees, max_neighbors)

    def estimate_counts(self) -> AnyArray:
        """Return each row's number of common neighbors, scaled up where only some neighbors were tested."""
        scales = np.maximum(np.minimum(self.source_degrees, self.target_degrees) / self.max_neighbors, 1)
        return np.asarray(np.bincount(self.rows, minlength=len(scales)) * scales, np.float32)

    def iter_columns(self, rows: EdgeRows) -> Columns:
        counts = self.estimate_counts()
        union_sizes = self.source_degrees + self.target_degrees - counts
        smaller_degrees = np.minimum(self.source_degrees, self.target_degrees)
        yield "number of common neighbors", np.log1p(counts)
        yield "Jaccard similarity of the neighbors", counts / np.maximum(union_sizes, 1)
        yield "overlap of the neighbors", counts / np.maximum(smaller_degrees, 1)
        first_times = np.full(int(rows.pair_indices.max()) // 2 * 2 + 2, np.inf)
        np.minimum.at(first_times, rows.pair_indices, 0 if rows.times is None else rows.times)
        cutoffs = 1 if rows.times is None else rows.times[self.rows]
        directions = []  # for each side of each triad: 1 to the common neighbor, 2 from it, 3 both
        for pairs, endpoints in (self.source_pairs, rows.sources), (self.target_pairs, rows.targets):
            arcs = 2 * pairs + (endpoints[self.rows] > self.neighbors)
            directions.append((first_times[arcs] < cutoffs) + 2 * (first_times[arcs ^ 1] < cutoffs))
        for description, (source_side, target_side) in DIRECTED_TRIADS.items():
            is_counted = (directions[0] == source_side) & (directions[1] == target_side)
            yield f"number of {description}", np.log1p(np.bincount(self.rows[is_counted], minlength=len(rows)))
