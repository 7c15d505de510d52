"""`TimelineFeatureTable`: the features of any pair of a graph with times, from the events before any cutoff."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from nodeloom.backends.array_types import Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.features.pair_similarity import to_unit_norm
from nodeloom.features.timeline import Events, Timeline
from nodeloom.graph import Graph
from nodeloom.graph.edge_ratings import RatingScale
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Pairs
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.lazy import Lazy
from nodeloom.sampling.pair_space import LEFT, RIGHT, CandidatePairSpace


@dataclass(frozen=True, eq=False)
class TimelineFeatureTable:
    """An undirected edge is an event from LEFT to RIGHT if the graph is bipartite, and otherwise one each way."""

    timeline: Timeline
    space: CandidatePairSpace
    is_symmetric: bool
    scale: RatingScale | None
    projection: NodeFeatureProjection
    node_features: Lazy[tuple[Float32Array, Float32Array]]  # see `encode_nodes`

    @classmethod
    def from_graph(
        cls, graph: Graph, space: CandidatePairSpace, scale: RatingScale | None, projection: NodeFeatureProjection
    ) -> Self:
        is_symmetric = not graph.directed and not space.is_bipartite
        parts = [read_events(graph, store, space, is_symmetric, scale) for store in graph.iter_edge_stores()]
        timeline = Timeline.from_events(Events(*map(np.concatenate, zip(*parts, strict=True))), graph.num_nodes)
        return cls(timeline, space, is_symmetric, scale, projection, Lazy(partial(encode_nodes, projection, graph)))

    def add_edges(self, update: GraphUpdate, space: CandidatePairSpace) -> Self:
        """`space` is that of the grown graph."""
        events = read_events(update.graph, update.rows, space, self.is_symmetric, self.scale)
        timeline = self.timeline.add_nodes(update.graph.num_nodes, update.new_indices).add_events(events)
        node_features = self.node_features
        if len(update.new_nodes):
            node_features = Lazy(partial(encode_nodes, self.projection, update.graph))
        return replace(self, timeline=timeline, space=space, node_features=node_features)

    def add_interactions(self, rows: Interactions) -> Self:
        return replace(self, timeline=self.timeline.add_events(convert_rows(rows, self.space, self.is_symmetric)))

    def add_future_nodes(self, fraction: float) -> Self:
        """Add nodes without events: as many as first appeared in the latest `fraction` of events, and like those.

        Otherwise every node without an earlier event would be one that is about to have its first.
        """
        timeline = self.timeline
        space = self.space
        events = timeline.events
        first_events = np.full(timeline.node_count, len(events.times))
        for endpoints in events.sources, events.targets:
            np.minimum.at(first_events, endpoints[~events.is_context], np.flatnonzero(~events.is_context))
        is_unseen = first_events == len(events.times)
        is_recent = (first_events >= np.quantile(np.flatnonzero(~events.is_context), 1 - fraction)) & ~is_unseen
        nodes = np.arange(timeline.node_count)
        for side in LEFT, RIGHT:
            is_member = space.sides == side
            nodes = np.append(nodes, np.flatnonzero(is_recent & is_member)[np.sum(is_unseen & is_member) :])
        vectors, leading = self.node_features.get()
        return replace(
            self,
            timeline=timeline.add_nodes(len(nodes), None),
            space=replace(space, sides=space.sides[nodes], target_sides=space.target_sides[nodes]),
            node_features=Lazy(lambda: (vectors[nodes], leading[nodes])),
        )

    def list_sources(self) -> Int32Array:
        """Return the nodes that can be the source of an event."""
        space = self.space
        return np.flatnonzero((space.count_targets() > 0) & (space.directed | (space.sides != RIGHT))).astype(np.int32)

    def compute_rows(self, pairs: Pairs, cutoffs: Int64Array, current_times: Float64Array) -> Float32Array:
        vectors, leading = self.node_features.get()
        rows = self.timeline.compute_features(pairs, cutoffs, current_times, vectors)
        return np.hstack([rows, leading[pairs[:, 0]], leading[pairs[:, 1]]]) if leading.shape[1] else rows


def encode_nodes(projection: NodeFeatureProjection, graph: Graph) -> tuple[Float32Array, Float32Array]:
    """Return unit vectors to compare, and the columns that the trees receive directly. Both may have no columns."""
    encoded = projection.encode_nodes(graph)
    if encoded is None:
        return np.empty((graph.num_nodes, 0), np.float32), np.empty((graph.num_nodes, 0), np.float32)
    return np.ascontiguousarray(to_unit_norm(encoded.reduced)), encoded.leading.astype(np.float32)


def orient_pairs(pairs: Pairs, space: CandidatePairSpace) -> Pairs:
    """Put the LEFT node of an undirected pair first."""
    if space.directed:
        return pairs
    is_reversed = (space.sides[pairs[:, 0]] == RIGHT) & (space.sides[pairs[:, 1]] == LEFT)
    return np.where(is_reversed[:, None], pairs[:, ::-1], pairs)


def read_events(
    graph: Graph, store: EdgeStore, space: CandidatePairSpace, is_symmetric: bool, scale: RatingScale | None
) -> Events:
    if space.edge_type in (None, store.name):
        return convert_rows(Interactions.from_store(graph, store, scale), space, is_symmetric)
    count = store.num_rows
    times = np.full(count, -np.inf) if store.times is None else np.where(np.isnan(store.times), np.inf, store.times)
    return Events(store.sources, store.targets, times, np.ones(count, np.float32), np.ones(count, np.bool_))


def convert_rows(rows: Interactions, space: CandidatePairSpace, is_symmetric: bool) -> Events:
    times = np.full(len(rows), np.inf) if rows.times is None else np.where(np.isnan(rows.times), np.inf, rows.times)
    pairs = orient_pairs(rows.pairs, space)
    strengths = rows.strengths
    if is_symmetric:
        pairs = np.stack([pairs, pairs[:, ::-1]], axis=1).reshape(-1, 2)
        times = times.repeat(2)
        strengths = strengths.repeat(2)
    return Events(pairs[:, 0], pairs[:, 1], times, strengths, np.zeros(len(pairs), np.bool_))
