"""Snapshots: a graph as it was strictly before some time, for methods that take one graph for many examples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.hops import GraphRows
from nodeloom.graph import Graph, NodeData
from nodeloom.tables.matrix import FeatureMatrix


def select_past_edges(rows: GraphRows, before: float) -> Graph:
    """Return the graph with all its nodes, and the edge rows that exist strictly before the time `before`."""
    times = {name: rows.compute_row_times(store) for name, store in rows.stores.items() if np.isfinite(before)}
    masks = {name: values < before for name, values in times.items() if values is not None}
    return rows.graph.select_edge_rows(masks) if masks else rows.graph


def group_by_snapshot(cutoffs: AnyArray, max_count: int) -> Iterator[tuple[float, AnyArray]]:
    """Yield up to `max_count` times, each with the indices of the `cutoffs` for which it is the latest not after them.

    Cutoffs of NaN form one more group, whose time is infinite.
    """
    times = np.unique(cutoffs[~np.isnan(cutoffs)])
    if len(times) > max_count:
        times = np.unique(np.nanquantile(cutoffs, np.arange(max_count) / max_count, method="lower"))
    times = np.append(times, np.inf)
    groups = times.searchsorted(cutoffs, "right") - 1
    return ((float(times[group]), np.flatnonzero(groups == group)) for group in np.unique(groups))


def merge_snapshots(snapshots: list[tuple[Graph, AnyArray]], features: Any) -> tuple[Graph, AnyArray]:
    """Return the disjoint union of snapshots of one graph, and the index in it of each snapshot's examples, in order.

    A node that is neither an example nor an endpoint is left out, since it may not exist yet. The union has no types
    and no edge features, and its feature matrix has the nodes' rows of `features`.
    """
    nodes: list[AnyArray] = []
    indices = []
    positions = []
    for graph, examples in snapshots:
        is_kept = graph.degrees() > 0
        is_kept[examples] = True
        new_indices = (sum(map(len, nodes)) + np.cumsum(is_kept) - 1).astype(np.int32)
        nodes.append(np.flatnonzero(is_kept))
        indices.append(new_indices[graph.indices])
        positions.append(new_indices[examples])
    graphs = [graph for graph, _ in snapshots]
    degrees = np.concatenate([np.diff(graph.indptr)[kept] for graph, kept in zip(graphs, nodes, strict=True)])
    weights = concatenate_optional([graph.weights for graph in graphs])
    relations = concatenate_optional([graph.relations for graph in graphs])
    matrix = None
    if features is not None:
        matrix = FeatureMatrix.from_array("the features", features[np.concatenate(nodes)])
    union = Graph(
        ids=pl.int_range(len(degrees), eager=True).alias("id"),
        indptr=np.r_[0, degrees.cumsum()],
        indices=np.concatenate(indices),
        weights=weights,
        directed=graphs[0].directed,
        relations=relations,
        relation_names=graphs[0].relation_names,
        node_data=NodeData(len(degrees), feature_matrix=matrix),
    )
    return union, np.concatenate(positions)


def concatenate_optional(parts: list[Any]) -> Any:
    return None if any(part is None for part in parts) else np.concatenate(parts)
