"""`Recommender`: retrieves each source's candidates from the whole catalogue, and ranks them."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray, Int32Array
from nodeloom.backends.numba import retrieval_signals
from nodeloom.backends.numba.neighbor_sampling import group_by_key
from nodeloom.config import Effort
from nodeloom.estimators.listwise_ranker import (
    ListwiseRanker,
    RankingExamples,
    concatenate_examples,
    fit_listwise_ranker,
)
from nodeloom.estimators.recommendation_folds import (
    iter_folds,
    sample_examples,
    select_relevant_events,
    simulate_cold_start,
)
from nodeloom.features.event_lists import NO_EVENTS
from nodeloom.features.item_models import ItemModels, ItemModelSize
from nodeloom.features.retrieval import Events, Nodes, RetrievalIndex, RetrievalSettings, build_event_lists
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Pairs
from nodeloom.runtime.context import RunContext
from nodeloom.sampling.candidates import Suggestions, select_best_targets

CANDIDATES_PER_SUGGESTION = 2
POPULAR_TARGET_COUNT = 20  # on which the time windows of popularity are compared


class RecommenderBudget(NamedTuple):
    model_size: ItemModelSize
    candidate_count: int
    walk_budget: int
    compared_count: int
    max_fold_count: int
    source_count: int  # with held-out events, in all training folds together
    step_count: int


BUDGETS: dict[Effort, RecommenderBudget] = {
    "low": RecommenderBudget(ItemModelSize(40, 1500, 50, 32, False, 0), 40, 600, 0, 3, 4000, 200),
    "medium": RecommenderBudget(ItemModelSize(100, 3000, 200, 64, True, 70), 100, 4000, 24, 4, 16_000, 600),
    "high": RecommenderBudget(ItemModelSize(200, 6000, 400, 128, True, 250), 200, 12_000, 64, 9, 40_000, 2500),
}


class RecommenderData(NamedTuple):
    ids: pl.Series
    nodes: Nodes
    events: Events


@dataclass(frozen=True, eq=False)
class Recommender:
    settings: RetrievalSettings
    models: ItemModels
    ranker: ListwiseRanker
    # For a source of which nothing is known: the column of `TargetStatistics.popularities`, and its number of events.
    popularity_window: int
    new_source_event_count: float

    def build_index(self, data: RecommenderData, context: RunContext) -> RetrievalIndex:
        """The item models are fitted again only for a graph whose events are mostly with targets that they lack."""
        node_items = lookup_indices(self.models.ids, data.ids)
        is_known = node_items[data.events.links.pairs[:, 1]] != UNKNOWN_INDEX
        if 2 * is_known.sum() < np.count_nonzero(data.events.links.strengths):
            return fit_index(data, self.settings, context)
        lists = build_event_lists(data.events, self.settings.is_symmetric, len(data.ids))
        return RetrievalIndex.build(self.settings, self.models, node_items, data.nodes, lists)

    def count_candidates(self, index: RetrievalIndex, top: int) -> int:
        count = max(self.settings.candidate_count, CANDIDATES_PER_SUGGESTION * top)
        return max(min(count, len(index.statistics.popular_nodes)), 1)

    def recommend_targets(self, index: RetrievalIndex, sources: Int32Array, top: int) -> Suggestions:
        count = self.count_candidates(index, top)
        candidates = index.retrieve_candidates(sources, count)
        targets = candidates.targets.reshape(-1, count)
        logits = self.ranker.compute_logits(candidates.features).reshape(-1, count)
        if (is_unknown := index.find_unknown_sources(sources)).any():
            popularities = self.compute_popularity_logits(index)
            targets[is_unknown] = index.find_popular_targets(sources[is_unknown], popularities, count)
            logits[is_unknown] = popularities[targets[is_unknown]]
        suggestions = select_best_targets(targets, logits, top)
        return suggestions._replace(scores=self.ranker.convert_logits(suggestions.scores))

    def score_pairs(self, index: RetrievalIndex, pairs: Pairs) -> AnyArray:
        """`pairs` lead from a source to a target."""
        sources, groups = np.unique(pairs[:, 0], return_inverse=True)
        offsets, order = group_by_key(groups.astype(np.int32), len(sources))
        logits = np.empty(len(pairs))
        logits[order] = self.ranker.compute_logits(
            index.compute_features(sources, offsets, pairs[order, 1], 0).features
        )
        if (is_unknown := index.find_unknown_sources(pairs[:, 0])).any():
            logits[is_unknown] = self.compute_popularity_logits(index)[pairs[is_unknown, 1]]
        return self.ranker.convert_logits(logits)

    def compute_popularity_logits(self, index: RetrievalIndex) -> AnyArray:
        popularities = index.statistics.popularities
        fractions = popularities[:, self.popularity_window] + 0.01 * popularities[:, 0].astype(float)  # breaks ties
        return np.asarray(np.log(self.new_source_event_count * fractions + 1e-9))


@dataclass(eq=False)
class RecommenderTrainer:
    """Collects examples from folds of held-out events, and fits a ranker on those so far."""

    settings: RetrievalSettings
    budget: RecommenderBudget
    rng: np.random.Generator
    context: RunContext
    examples: list[RankingExamples] = field(default_factory=list)
    popular_hit_counts: AnyArray | float = 0.0  # of each time window, on the events of sources without a history
    event_counts: list[AnyArray] = field(default_factory=list)  # of each source with held-out events
    period_recalls: list[float] = field(default_factory=list)  # of the untrained retrieval in each fold, latest first

    @classmethod
    def from_data(
        cls,
        data: RecommenderData,
        is_symmetric: bool,
        allows_repeats: bool,
        effort: Effort,
        rng: np.random.Generator,
        context: RunContext,
    ) -> Self:
        budget = BUDGETS[effort]
        links = data.events.links
        is_one_type = bool((data.nodes.is_source & data.nodes.is_target).any())
        channels = (
            [*range(retrieval_signals.MATRIX_COUNT * retrieval_signals.PROFILE_COUNT)]
            if links.is_temporal
            else [0, 1, 3, 4]
        )
        channels.append(retrieval_signals.SIMILAR_SOURCES)
        if is_one_type:
            channels += [retrieval_signals.TWO_HOP, *range(retrieval_signals.INCOMING, retrieval_signals.INCOMING + 3)]
        if allows_repeats:
            channels += range(retrieval_signals.OUTGOING, retrieval_signals.OUTGOING + 3)
        if len(data.events.side):
            channels += [
                *range(retrieval_signals.SIDE_HISTORY, retrieval_signals.SIDE_PATHS + 1),
                retrieval_signals.SIDE_DIRECT,
            ]
        if data.nodes.content[data.nodes.is_target].any():
            channels.append(retrieval_signals.CONTENT)
        settings = RetrievalSettings(
            links.is_temporal,
            allows_repeats,
            is_symmetric,
            bool(data.nodes.content[data.nodes.is_source].any()),
            tuple(channels),
            budget.walk_budget,
            min(budget.candidate_count, int(data.nodes.is_target.sum())),
            budget.compared_count,
            budget.model_size,
        )
        return cls(settings, budget, rng, context)

    def add_folds(self, data: RecommenderData, all_links: Interactions) -> None:
        """Hold out folds of `data.events` up to the budget. `all_links` tell which targets ever have an event."""
        remaining_count = self.budget.source_count
        for fold in islice(iter_folds(data.events, self.settings.is_temporal, self.rng), self.budget.max_fold_count):
            events = select_relevant_events(fold, self.settings)
            fold, nodes = simulate_cold_start(fold, all_links, data.nodes, self.settings, self.rng)
            index = fit_index(RecommenderData(data.ids, nodes, fold.visible), self.settings, self.context)
            self.period_recalls.append(self.add_examples(index, events, remaining_count))
            remaining_count -= len(self.event_counts[-1])
            if 2 * remaining_count < len(self.event_counts[-1]):
                break

    def add_latest_examples(self, index: RetrievalIndex, events: Interactions) -> None:
        """Add the fold on which the ranker so far is evaluated, and which follows all the others in time."""
        if not self.settings.is_temporal:  # a target whose only event is held out would be a certain positive
            events = events.select_rows(index.lists[1].lengths[events.pairs[:, 1]] > 0)
        self.period_recalls.insert(0, self.add_examples(index, events, self.budget.source_count))

    def count_positives(self) -> int:
        return sum(int(np.count_nonzero(examples.y_true)) for examples in self.examples)

    def add_examples(self, index: RetrievalIndex, events: Interactions, max_source_count: int) -> float:
        """Return the recall of the retrieval alone."""
        examples, recall = sample_examples(index, events, max_source_count, self.rng, self.context)
        self.examples.append(examples.sample_lists(self.budget.source_count // 2, self.rng))  # which bounds the memory
        _, groups, counts = np.unique(events.pairs[:, 0], return_inverse=True, return_counts=True)
        self.event_counts.append(counts)
        weights = index.find_unknown_sources(events.pairs[:, 0]) * events.strengths / counts[groups]
        demands = np.bincount(events.pairs[:, 1], weights, len(index.nodes.content))
        popular = np.argsort(-index.statistics.popularities, axis=0, kind="stable")[:POPULAR_TARGET_COUNT]
        self.popular_hit_counts = self.popular_hit_counts + demands[popular].sum(axis=0)
        return recall

    def fit_recommender(self, index: RetrievalIndex, is_final: bool = True) -> Recommender:
        """A ranker that is only evaluated trains for half as many steps."""
        if not self.examples:
            self.add_examples(index, NO_EVENTS, 0)
        self.examples = [concatenate_examples(self.examples)]
        step_count = self.budget.step_count // (1 if is_final else 2)
        with threadpool_limits(1, "blas"):  # the products are small
            ranker = fit_listwise_ranker(self.examples[0], self.settings.score_column, step_count, self.rng)
        hit_counts = np.atleast_1d(self.popular_hit_counts)
        # A recent window must beat all-time popularity by a standard error.
        window = int(hit_counts.argmax()) if hit_counts.max() > hit_counts[0] + np.sqrt(hit_counts[0] + 1) else 0
        event_count = float(np.median(np.concatenate([*self.event_counts, [1]])))
        return Recommender(self.settings, index.models, ranker, window, event_count)


def fit_index(data: RecommenderData, settings: RetrievalSettings, context: RunContext) -> RetrievalIndex:
    lists = build_event_lists(data.events, settings.is_symmetric, len(data.ids))
    content = data.nodes.content
    source_content = content if settings.has_source_content else content[:, :0]
    models = ItemModels.fit(lists[0], data.ids, source_content, settings.is_temporal, settings.model_size, context)
    return RetrievalIndex.build(settings, models, lookup_indices(models.ids, data.ids), data.nodes, lists)
