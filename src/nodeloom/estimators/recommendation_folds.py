"""Holding out events for the ranker of a recommender, and building its examples from them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.estimators.listwise_ranker import RankingExamples, concatenate_examples
from nodeloom.features.event_lists import fill_missing_times, symmetrize_events
from nodeloom.features.retrieval import Events, Nodes, RetrievalIndex, RetrievalSettings
from nodeloom.graph.interactions import Interactions, find_latest_rows
from nodeloom.graph.pairs import PairSet, mark_nodes
from nodeloom.runtime.context import RunContext, split_range
from nodeloom.sampling.candidates import CHUNK_PAIR_COUNT, select_best_targets

FOLD_COUNT = 10  # one in this many events is held out at a time
MAX_POSITIVES_PER_SOURCE = 10  # with times: a source's next events, which its suggestions are for
RANDOM_TARGET_COUNT = 4  # per source. Without times, the ranker scores any pair, so it must see distant ones.
EMPTY_LIST_RATE = 0.15  # of the candidate lists without a positive. They teach only the scale of the scores.
COLD_START_FRACTION = 0.04
MAX_NEW_TARGET_RATIO = 0.25  # more targets without events, per target with some, are unpopular rather than new
RECALL_CUTOFF = 10


class Fold(NamedTuple):
    visible: Events
    held_out: Interactions


def split_latest_events(events: Events) -> Fold:
    """Hold out the latest tenth of the links. The edges of other types are cut at the same time."""
    links = events.links
    times = fill_missing_times(links)
    is_held_out = times == times.max(initial=-np.inf)
    # If most sources have an event at the last time, times count steps, and the next step is what is predicted.
    source_counts = [np.count_nonzero(np.bincount(nodes)) for nodes in (links.pairs[is_held_out, 0], links.pairs[:, 0])]
    if 2 * source_counts[0] < source_counts[1] or is_held_out.all():
        is_held_out = find_latest_rows(np.where(np.isfinite(times), times, np.nan), 1 / FOLD_COUNT)
    cutoff = times[is_held_out].min(initial=np.inf)
    side = events.side.select_rows(fill_missing_times(events.side) < cutoff)
    return Fold(Events(links.select_rows(~is_held_out), side, events.non_edges), links.select_rows(is_held_out))


def iter_folds(events: Events, is_temporal: bool, rng: np.random.Generator) -> Iterator[Fold]:
    """Yield ever earlier periods, or without times disjoint tenths of the linked pairs."""
    if is_temporal:
        while len((fold := split_latest_events(events)).held_out):
            yield fold
            events = fold.visible
        return
    pair_set = PairSet(events.links.pairs, directed=True)
    fold_indices = (rng.permutation(len(pair_set)) % FOLD_COUNT)[pair_set.find_indices(events.links.pairs)]
    for index in range(min(FOLD_COUNT, len(pair_set) - 1)):
        is_held_out = fold_indices == index
        yield Fold(events._replace(links=events.links.select_rows(~is_held_out)), events.links.select_rows(is_held_out))


def select_relevant_events(fold: Fold, settings: RetrievalSettings) -> Interactions:
    """Return the first held-out event of each pair that could be suggested, in order of source and then of time."""
    events = symmetrize_events(fold.held_out) if settings.is_symmetric else fold.held_out
    if not settings.allows_repeats:
        visible_pairs = PairSet(fold.visible.links.pairs, directed=not settings.is_symmetric)
        events = events.select_rows(~visible_pairs.contains(events.pairs))
    events = events.select_rows(np.lexsort((fill_missing_times(events), events.pairs[:, 0])))
    groups = PairSet(events.pairs, directed=True).find_indices(events.pairs)
    return events.select_rows(np.sort(np.unique(groups, return_index=True)[1]))


def simulate_cold_start(
    fold: Fold, all_links: Interactions, nodes: Nodes, settings: RetrievalSettings, rng: np.random.Generator
) -> tuple[Fold, Nodes]:
    """Hide the history of a few nodes that have columns or other edges, so that the ranker learns to use those.

    The returned nodes have only the targets whose lack of events does not reveal a held-out one.
    """
    count = len(nodes.content)
    links = fold.visible.links
    is_described = nodes.content.any(axis=1) | mark_nodes(fold.visible.side.pairs, count)
    is_linked = mark_nodes(links.pairs, count)
    is_cold = is_described & is_linked & (rng.random(count) < COLD_START_FRACTION)
    is_new = nodes.is_target & ~mark_nodes(all_links.pairs, count)
    is_target = is_linked | (is_described & ~is_new & settings.is_temporal)
    if is_new.sum() > MAX_NEW_TARGET_RATIO * np.sum(nodes.is_target & ~is_new):
        is_target |= is_new
    visible = fold.visible._replace(links=links.select_rows(~(is_cold[links.pairs[:, 0]] | is_cold[links.pairs[:, 1]])))
    return fold._replace(visible=visible), nodes._replace(is_target=nodes.is_target & is_target)


def sample_examples(
    index: RetrievalIndex, events: Interactions, max_source_count: int, rng: np.random.Generator, context: RunContext
) -> tuple[RankingExamples, float]:
    """Return the candidate lists of a sample of the sources, labeled by their held-out `events`.

    The second value is their recall in the order of retrieval, which involves no training.
    """
    node_count = len(index.nodes.content)
    is_known = index.nodes.is_source & ~index.find_unknown_sources(np.arange(node_count, dtype=np.int32))
    event_counts = np.bincount(events.pairs[:, 0], minlength=node_count)
    has_event = event_counts > 0
    active, inactive = (rng.permutation(np.flatnonzero(is_known & mask)) for mask in (has_event, ~has_event))
    active_count = min(len(active), max_source_count)
    inactive_count = min(len(inactive), max(active_count // 4, 1))
    sources = np.sort(np.r_[active[:active_count], inactive[:inactive_count]]).astype(np.int32)
    inactive_weight = len(inactive) / max(inactive_count, 1) * (active_count + 1) / (len(active) + 1)
    events = events.select_rows(index.nodes.is_target[events.pairs[:, 1]])
    positions = np.arange(len(events)) - events.pairs[:, 0].searchsorted(events.pairs[:, 0])
    is_next = (positions < MAX_POSITIVES_PER_SOURCE) | (not index.settings.is_temporal)
    held_out = PairSet(events.pairs, directed=True)
    labels = np.zeros(len(held_out) + 1, np.float32)
    labels[held_out.find_indices(events.pairs)] = np.where(is_next, events.strengths, np.nan)
    history = index.lists[0]
    linked = None if index.settings.is_temporal else PairSet(np.c_[history.list_rows(), history.nodes], directed=True)
    count = index.settings.candidate_count

    def sample_chunk(rows: slice, rng: np.random.Generator) -> tuple[RankingExamples, float]:
        chunk = sources[rows]
        pairs = np.zeros((len(chunk) * count, 2), np.int32)
        pairs[:, 0] = chunk.repeat(count)
        list_size = len(pairs)
        all_targets = index.statistics.popular_nodes
        if linked is not None and len(all_targets):
            random_sources = chunk.repeat(RANDOM_TARGET_COUNT)
            random_pairs = np.column_stack([random_sources, rng.choice(all_targets, len(random_sources))])
            random_pairs = random_pairs[~linked.contains(random_pairs) & ~held_out.contains(random_pairs)]
            pairs = np.concatenate([pairs, random_pairs, events.pairs[np.isin(events.pairs[:, 0], chunk)]])
        offsets, order = group_by_key(chunk.searchsorted(pairs[:, 0]).astype(np.int32), len(chunk))
        candidates = index.compute_features(chunk, offsets, pairs[order, 1], count)
        pairs = np.column_stack([candidates.sources, candidates.targets])
        y_true = np.where(held_out.contains(pairs), labels[held_out.find_indices(pairs)], 0)
        is_valid = (candidates.targets != PADDING_INDEX) & ~np.isnan(y_true)
        y_true[~is_valid] = 0
        lists = np.flatnonzero(order < list_size).reshape(len(chunk), count)
        distant = np.flatnonzero(order >= list_size)
        if len(distant):
            distant = distant[~PairSet(pairs[lists[is_valid[lists]]], directed=True).contains(pairs[distant])]
        best = select_best_targets(
            pairs[lists, 1], candidates.features[lists, index.settings.score_column], RECALL_CUTOFF
        )
        hits = held_out.contains(np.column_stack([chunk.repeat(best.targets.shape[1]), best.targets.ravel()]))
        recall_sum = float(np.sum(hits.reshape(best.targets.shape) / event_counts[chunk, None].clip(1)))
        rates = np.where(y_true[lists].any(axis=1) | ~has_event[chunk], 1, EMPTY_LIST_RATE)
        is_sampled = rng.random(len(chunk)) < rates
        weights = np.where(has_event[chunk], 1, inactive_weight) / rates
        lists = lists[is_sampled]
        examples = RankingExamples(
            candidates.features[lists],
            y_true[lists],
            is_valid[lists],
            weights[is_sampled].astype(np.float32),
            candidates.features[distant],
            y_true[distant],
            np.full(len(distant), np.log(max(len(all_targets), 1) / RANDOM_TARGET_COUNT), np.float32),
        )
        return examples, recall_sum

    chunks = split_range(len(sources), len(sources) * count // CHUNK_PAIR_COUNT + 1)
    parts, recall_sums = zip(*context.map(sample_chunk, chunks, rng.spawn(len(chunks))), strict=True)
    return concatenate_examples(list(parts)), sum(recall_sums) / max(active_count, 1)
