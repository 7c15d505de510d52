"""`RetrievalIndex`: the state of one graph, from which a source's candidates and their features are computed."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba import retrieval, retrieval_signals
from nodeloom.backends.numba.pair_scores import PADDING_INDEX, CSRMatrix, CSRPattern, compute_dense_dots
from nodeloom.features.event_lists import EventLists, reverse_events, symmetrize_events
from nodeloom.features.item_models import RECENT_EVENT_FRACTIONS, ItemModels, ItemModelSize
from nodeloom.graph.adjacency import get_csr_indices
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Mask

CONTENT_POOL_SIZE = 2000  # targets with the fewest events that are searched by content, beside all those with none
MAX_LOG_AGE = 10
MIN_WINDOW_FILL = 0.25  # of a time window's usual number of events


@dataclass(frozen=True)
class RetrievalSettings:
    is_temporal: bool
    allows_repeats: bool
    is_symmetric: bool  # whether an event is also one from its target to its source
    has_source_content: bool
    channels: tuple[int, ...]  # of `backends/numba/retrieval_signals.py`
    walk_budget: int  # entries that one walk from a source reads
    candidate_count: int
    compared_count: int  # a source's latest targets, with which a candidate is compared one by one
    model_size: ItemModelSize

    @property
    def score_column(self) -> int:
        """The feature by which candidates are retrieved. It ranks them without any training."""
        return 2 * len(self.channels)

    def compute_fusion_weights(self) -> Float32Array:
        """The many item-item channels agree with each other, and must not outweigh the few of direct evidence."""
        weights = np.ones(retrieval_signals.CHANNEL_COUNT, np.float32)
        weights[: retrieval_signals.SIMILAR_SOURCES] = 0.5 if self.is_temporal else 1
        weights[retrieval_signals.CONTENT :] = 2
        return weights * np.bincount(self.channels, minlength=len(weights)).astype(np.float32)


class Nodes(NamedTuple):
    """What is known of each node apart from its edges."""

    is_source: Mask
    is_target: Mask
    content: Float32Array  # unit-norm vectors of the node columns, of width 0 without any


class Events(NamedTuple):
    links: Interactions  # of the predicted edge type, from source to target
    side: Interactions  # of the other edge types
    non_edges: Interactions

    def list_directed(self, is_symmetric: bool) -> tuple[Interactions, ...]:
        """Return the rows of each of `RetrievalIndex.lists`."""
        links = symmetrize_events(self.links) if is_symmetric else self.links
        non_edges = symmetrize_events(self.non_edges) if is_symmetric else self.non_edges
        return links, reverse_events(links), symmetrize_events(self.side), non_edges


class TargetStatistics(NamedTuple):
    clock: Float64Array  # the time of the last event, and the unit of ages
    popularities: Float32Array  # `[nodes, windows]`: the fraction of all events, then of those in each time window
    priors: Float32Array
    popular_nodes: Int32Array
    content_pool: Int32Array
    source_features: Float32Array
    target_features: Float32Array


class CandidateFeatures(NamedTuple):
    """Row `i` is of the pair `(sources[i], targets[i])`, unless that target is `PADDING_INDEX`."""

    sources: Int32Array
    targets: Int32Array
    features: Float32Array


@dataclass(frozen=True, eq=False)
class RetrievalIndex:
    """Immutable, so that queries are safe from several threads."""

    settings: RetrievalSettings
    models: ItemModels
    matrices: tuple[CSRMatrix, ...]  # those of `models`, as the kernel takes them
    node_items: Int32Array  # each node's row in `models`, or `PADDING_INDEX`
    item_nodes: Int32Array  # the inverse
    nodes: Nodes
    lists: tuple[EventLists, ...]  # events as a source and as a target, edges of other types, and known non-edges
    statistics: TargetStatistics

    @classmethod
    def build(
        cls,
        settings: RetrievalSettings,
        models: ItemModels,
        node_items: Int32Array,
        nodes: Nodes,
        lists: tuple[EventLists, ...],
    ) -> Self:
        item_count = len(models.ids)
        # The kernels check no bounds.
        assert models.cooccurrences.shape == models.regression.shape == models.transitions.shape == (item_count,) * 2
        assert all(left.shape == right.shape and len(left) == item_count for left, right in models.vectors)
        item_nodes = np.full(item_count, PADDING_INDEX, np.int32)
        item_nodes[node_items[node_items != PADDING_INDEX]] = np.flatnonzero(node_items != PADDING_INDEX)
        matrices = tuple(
            (*get_csr_indices(matrix), np.require(matrix.data, np.float32, "W"))
            for matrix in (models.cooccurrences, models.regression, models.transitions)
        )
        statistics = compute_statistics(lists, nodes, settings, models, node_items)
        return cls(settings, models, matrices, node_items, item_nodes, nodes, lists, statistics)

    def add_events(self, events: Events, nodes: Nodes, new_items: Int32Array, update: GraphUpdate) -> Self:
        """`new_items` are the rows of `update.new_nodes` in the item models, which stay as they were trained."""
        added = events.list_directed(self.settings.is_symmetric)
        lists = tuple(old.add_events(rows, update) for old, rows in zip(self.lists, added, strict=True))
        node_items = update.grow_array(self.node_items)
        node_items[update.new_nodes] = new_items
        return self.build(self.settings, self.models, node_items, nodes, lists)

    def find_unknown_sources(self, sources: Int32Array) -> Mask:
        """Return which of `sources` have neither edges nor columns, so that only popularity applies to them."""
        edge_counts = sum(events.indptr[sources + 1] - events.indptr[sources] for events in self.lists[:3])
        return np.asarray((edge_counts == 0) & ~self.nodes.content[sources].any(axis=1))

    def find_popular_targets(self, sources: Int32Array, popularities: AnyArray, count: int) -> Int32Array:
        """Return the `count` targets of highest `popularities` that each of `sources` may be suggested."""
        excluded = [self.lists[3]] if self.settings.allows_repeats else [self.lists[0], self.lists[3]]
        patterns = [(events.indptr, events.nodes) for events in excluded]
        return find_first_targets(sources, sort_targets(self.nodes.is_target, popularities), patterns, count)

    def compute_features(
        self, sources: Int32Array, offsets: Int64Array, targets: Int32Array, retrieved_count: int
    ) -> CandidateFeatures:
        """Return the features of each of `sources` with its `targets[offsets[i]:offsets[i + 1]]`.

        The first `retrieved_count` targets of each source are overwritten with its best candidates, in no order.
        """
        settings = self.settings
        statistics = self.statistics
        content = self.nodes.content
        node_count = len(content)
        node_indices = np.arange(node_count if content.shape[1] else 0, dtype=np.int32)
        tables = [(vectors, self.node_items) for vectors in self.models.vectors]
        tables += [((content, content), node_indices)] if retrieval_signals.CONTENT in settings.channels else []
        profile_count = retrieval_signals.PROFILE_COUNT if settings.is_temporal else 2
        table_width = profile_count + 2 * bool(settings.compared_count)
        column = settings.score_column + 1
        endpoint_width = statistics.source_features.shape[1] + statistics.target_features.shape[1]
        width = column + len(tables) * table_width + bool(self.models.audiences.shape[1]) + endpoint_width
        features = np.zeros((len(targets), width), np.float32)
        weights = np.empty((retrieval_signals.MAX_HISTORY_LENGTH, retrieval_signals.PROFILE_COUNT), np.float32)
        heap_size = max(
            retrieved_count, retrieval_signals.SIMILAR_SOURCE_COUNT, retrieval_signals.CONTENT_CANDIDATE_COUNT
        )
        retrieval.retrieve_candidates(
            tuple(map(tuple, self.lists)),  # type: ignore[arg-type]
            self.matrices,  # type: ignore[arg-type]
            (self.node_items, self.item_nodes),
            (self.nodes.is_target, statistics.priors, statistics.popular_nodes),
            (content, node_indices, statistics.content_pool),
            (settings.is_temporal, settings.allows_repeats, settings.walk_budget, retrieved_count),
            statistics.clock,
            np.array(settings.channels, np.int32),
            settings.compute_fusion_weights(),
            sources,
            offsets,
            (
                np.zeros(node_count, np.int32),
                np.empty(node_count + 1, np.int32),
                np.empty((node_count + 1, retrieval_signals.CHANNEL_COUNT), np.float32),
                np.zeros(1, np.int64),
            ),
            (
                np.zeros(node_count, np.float32),
                np.empty(node_count + 1, np.int32),
                np.empty(heap_size, np.float32),
                np.empty(heap_size, np.int32),
                weights,
                np.empty((1, content.shape[1]), np.float32),
            ),
            targets,
            features,
        )
        history: Any = tuple(self.lists[0])
        for vectors, rows in tables:
            retrieval.compute_profile_similarities(
                history,
                self.lists[1].indptr,
                settings.is_temporal,
                vectors,
                rows,
                (sources, offsets, targets),
                (weights, np.empty((profile_count, vectors[0].shape[1]), np.float32)),
                settings.compared_count,
                column,
                features,
            )
            column += table_width
        pair_sources = sources.repeat(np.diff(offsets))
        if self.models.audiences.shape[1]:
            items = self.node_items[targets]
            affinities = np.empty(len(targets), np.float32)
            compute_dense_dots(
                content, self.models.audiences, np.column_stack([pair_sources, items.clip(0)]), affinities
            )
            features[:, column] = np.where(items == PADDING_INDEX, 0, affinities)
            column += 1
        source_stop = column + statistics.source_features.shape[1]
        features[:, column:source_stop] = statistics.source_features.take(pair_sources, axis=0)
        features[:, source_stop:] = statistics.target_features.take(targets, axis=0)
        return CandidateFeatures(pair_sources, targets, features)

    def retrieve_candidates(self, sources: Int32Array, count: int) -> CandidateFeatures:
        """Return `count` rows for each of `sources`."""
        offsets = count * np.arange(len(sources) + 1)
        return self.compute_features(sources, offsets, np.empty(offsets[-1], np.int32), count)


def sort_targets(is_target: Mask, scores: AnyArray) -> Int32Array:
    targets = np.flatnonzero(is_target).astype(np.int32)
    return np.asarray(targets[np.argsort(-scores[targets], kind="stable")])


def find_first_targets(sources: Int32Array, targets: Int32Array, excluded: list[CSRPattern], count: int) -> Int32Array:
    """Return for each source the first `count` of `targets`, except itself and its row of one or two `excluded`."""
    out = np.full((len(sources), count), PADDING_INDEX, np.int32)
    marks = np.zeros(len(excluded[0][0]), np.int32)
    retrieval.fill_first_targets(sources, targets, (excluded[0], excluded[-1]), marks, out)
    return out


def build_event_lists(events: Events, is_symmetric: bool, node_count: int) -> tuple[EventLists, ...]:
    return tuple(EventLists.from_interactions(rows, node_count) for rows in events.list_directed(is_symmetric))


def compute_popularities(sums: Float32Array) -> Float32Array:
    """Normalize the `[windows, nodes]` sums of strengths, whose first row covers all time.

    After a long pause a window holds few events, each of which would dominate it. All-time popularity fills it up.
    """
    totals = sums.sum(axis=1, keepdims=True)
    min_fractions = MIN_WINDOW_FILL * np.array([0, *RECENT_EVENT_FRACTIONS], np.float32)[: len(sums), None]
    deficits = np.maximum(min_fractions * totals[0] - totals, 0)
    filled = sums + deficits * (sums[0] / np.maximum(totals[0], 1e-9))
    return np.asarray(filled / np.maximum(totals + deficits, 1e-9))


def compute_statistics(
    lists: tuple[EventLists, ...], nodes: Nodes, settings: RetrievalSettings, models: ItemModels, node_items: Int32Array
) -> TargetStatistics:
    history, incoming, side, _ = lists
    time_unit, *durations = models.time_windows
    now = float(history.times.max(initial=-np.inf))
    now = now if np.isfinite(now) else 0.0
    cumulative_strengths = np.append(0, incoming.strengths.cumsum(dtype=float))
    totals = cumulative_strengths[incoming.indptr[1:]]
    starts = [incoming.indptr[:-1], *(incoming.find_first_entries(now - duration) for duration in durations)]
    sums = np.array([totals - cumulative_strengths[entries] for entries in starts], np.float32).round(3)
    popularities = compute_popularities(sums)
    priors = np.sqrt(popularities / np.maximum(popularities.max(axis=1, keepdims=True), 1e-9)).mean(axis=0)
    targets = np.flatnonzero(nodes.is_target).astype(np.int32)
    counts = incoming.lengths
    content_pool = targets[:0]
    if retrieval_signals.CONTENT in settings.channels:
        pool_size = CONTENT_POOL_SIZE + np.count_nonzero(counts[targets] == 0)
        content_pool = targets[counts[targets].argsort(kind="stable")[:pool_size]]

    def compute_log_ages(events: EventLists) -> list[AnyArray]:
        """Return the age of each node's first and last event."""
        if not settings.is_temporal or not len(events.times):
            return [np.full(len(counts), MAX_LOG_AGE)] * 2 * settings.is_temporal
        ages = now - events.times.take([events.indptr[:-1], events.indptr[1:] - 1], mode="clip")
        return list(np.where(events.lengths > 0, np.log1p(ages / time_unit).clip(max=MAX_LOG_AGE), MAX_LOG_AGE))

    source_columns = [np.log1p(history.lengths), history.lengths == 0, *compute_log_ages(history)]
    target_columns = [*np.log1p(sums), counts == 0, (sums[0] + 1.5) / (counts + 2), *compute_log_ages(incoming)]
    target_columns += list(np.pad(models.features, ((0, 1), (0, 0)))[node_items].T)
    target_columns += [np.log((recent + 0.5) / (sums[0] + 5)) for recent in sums[1:]]
    if retrieval_signals.SIDE_HISTORY in settings.channels:
        source_columns.append(np.log1p(side.lengths))
        target_columns.append(source_columns[-1])
    if retrieval_signals.INCOMING in settings.channels:
        target_columns += source_columns[:4]
    return TargetStatistics(
        np.array([now, time_unit]),
        popularities.T,
        priors,
        sort_targets(nodes.is_target, priors),
        content_pool,
        np.stack(source_columns, axis=1, dtype=np.float32),
        np.stack(target_columns, axis=1, dtype=np.float32),
    )
