"""`EdgeFingerprint`: a sample of edges that tests whether another graph uses the same ids for the same nodes."""

from dataclasses import dataclass
from string import digits
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.graph.graph import Graph

CANDIDATE_EDGE_COUNT = 20_000
MAX_EXPANDED_ARC_COUNT = 10**6  # below this, listing every source is faster than searching for the candidates'
MAX_STORED_EDGES = 200
MIN_COMPARED_EDGES = 10
MIN_MATCH_FRACTION = 0.2  # unrelated graphs share a few edges by chance


@dataclass(frozen=True, eq=False)
class EdgeFingerprint:
    sources: pl.Series
    targets: pl.Series

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        """Prefer ids that end in low numbers, since a smaller graph would reuse only those."""
        arc_count = len(graph.indices)
        arcs = np.random.default_rng(0).choice(arc_count, min(CANDIDATE_EDGE_COUNT, arc_count), replace=False)
        if arc_count < MAX_EXPANDED_ARC_COUNT:
            sources = graph.sources()[arcs]
        else:
            sources = (np.searchsorted(graph.indptr, arcs, "right") - 1).astype(np.int32)
        endpoints = np.array([sources, graph.indices[arcs]])[:, sources != graph.indices[arcs]]
        if graph.num_nodes < endpoints.size:  # each id is parsed once
            numbers = parse_trailing_numbers(graph.ids)[endpoints]
        else:
            numbers = parse_trailing_numbers(graph.ids.gather(endpoints.ravel())).reshape(endpoints.shape)
        order = np.argsort(numbers.max(axis=0), kind="stable")
        quantiles = (np.arange(MAX_STORED_EDGES) / MAX_STORED_EDGES) ** 3
        selected = order[np.unique(quantiles * len(order) // 1).astype(int)] if len(order) else order
        selected_ids = (graph.ids.gather(nodes).to_list() for nodes in endpoints[:, selected])
        return cls(*(pl.Series(list(map(str, ids)), dtype=pl.String) for ids in selected_ids))

    def conflicts_with(self, graph: Graph, known_ids: pl.Series) -> bool:
        """Return whether `graph` joins `known_ids` by different edges. Edges of new nodes alone never conflict."""
        ids = graph.ids.cast(pl.String)
        is_sampled = ids.is_in(pl.concat([self.sources, self.targets]).implode())
        nodes = dict(zip(ids.filter(is_sampled), is_sampled.arg_true(), strict=True))
        matches = [
            nodes[target] in graph.indices[graph.indptr[nodes[source]] : graph.indptr[nodes[source] + 1]]
            for source, target in zip(self.sources, self.targets, strict=True)
            if source in nodes and target in nodes
        ]
        if len(matches) < MIN_COMPARED_EDGES or np.mean(matches) >= MIN_MATCH_FRACTION:
            return False
        is_known = ids.is_in(known_ids.cast(pl.String).implode()).to_numpy()
        return bool((is_known[graph.sources()] & is_known[graph.indices]).any())


def parse_trailing_numbers(ids: pl.Series) -> NDArray[np.int64]:
    """Parse at most 15 trailing digits, without Polars' thread pool, which hangs in a forked process."""
    if ids.dtype == pl.Int64:
        return np.asarray(np.abs(np.fmod(ids.to_numpy(), 10**15)))
    return np.array([int(name[len(name.rstrip(digits)) :][-15:] or 0) for name in map(str, ids.to_list())], np.int64)
