"""Label features under cutoff times: the labels along typed paths whose own time is strictly before the cutoff."""

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.features.edge_aggregates import PathQueries
from nodeloom.features.event_index import EventIndex, EventRanges
from nodeloom.features.hops import Path, can_extend
from nodeloom.graph.adjacency import to_dense


def list_label_paths(paths: tuple[Path, ...], node_type: str | None) -> list[Path]:
    """Return those of an aggregator's `paths` that end at `node_type`, at once or after one more hop to one node."""
    hops = dict.fromkeys(hop.reverse() for path in paths for hop in path)
    tails = [hop for hop in hops if hop.is_to_one and hop.partner_type == node_type]
    extended = [
        (*path, hop) for path in paths for hop in tails if not path[-1].is_to_one and can_extend(path, hop, node_type)
    ]
    return list(dict.fromkeys(path for path in (*paths, *extended) if path[-1].partner_type == node_type))


def compute_past_label_features(
    queries: PathQueries, paths: tuple[Path, ...], seed_indices: AnyArray, y_true: AnyArray, times: AnyArray
) -> Float32Array:
    """Return, for each of `paths`, the shrunk mean of the earlier labels at its end, and their log count.

    Args:
        queries: The examples and their cutoffs.
        paths: Paths that end at the labeled type.
        seed_indices: For each node of that type, its row in `y_true` and `times`, or -1.
        y_true: The training labels, dense or sparse.
        times: Their label times. A label without one is never used, so no example sees its own.
    """
    labels = to_dense(y_true)
    node_times = np.append(times, np.nan)[np.append(seed_indices, -1)]
    columns = []
    for path in paths:
        # A last hop such as from an order to its customer is looked up for each row, so that no prefix is expanded.
        has_tail = len(path) > 1 and path[-1].is_to_one and not path[-2].is_to_one
        *prefix, hop = path[:-1] if has_tail else path
        frontier = queries.get_frontier(tuple(prefix))
        rows = queries.rows.get_rows(hop)
        ends = rows.partners
        row_times = np.full(len(ends), -np.inf) if rows.times is None else rows.times
        if has_tail:
            tail = queries.rows.get_rows(path[-1])
            starts, stops = tail.index.find_ranges(ends)
            tail_rows = tail.index.get_last_rows(EventRanges(starts, np.minimum(starts + 1, stops)))  # the earliest
            ends = np.append(tail.partners, -1)[tail_rows]
            if tail.times is not None:
                row_times = np.maximum(row_times, np.append(tail.times, np.nan)[tail_rows])
        labeled_rows = np.flatnonzero(~np.isnan(node_times[ends]))
        partners = ends[labeled_rows]
        event_times = np.maximum(node_times[partners], row_times[labeled_rows])
        index = EventIndex(rows.owners[labeled_rows], event_times)
        ranges = index.find_ranges(frontier.nodes, queries.get_cutoffs(frontier))
        counts = frontier.reduce_values("sum", ranges.counts)
        for values in labels.T:
            sums = index.reduce_values(np.add, values[seed_indices[partners]], ranges, 0)
            columns.append((frontier.reduce_values("sum", sums) / (counts + 1)).astype(np.float32))
        columns.append(np.log1p(counts, dtype=np.float32) / 4)
    return np.stack(columns, axis=1) if columns else np.zeros((len(seed_indices), 0), np.float32)
