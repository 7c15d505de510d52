"""Link prediction with times: trees on the events before each pair's time. Nothing is learned per node.

Two rankers share the features. One answers for a pair with a time: if the source has an event then, is this its
target? The other answers for a pair without: will it have an event in the period that follows the last one?
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba import timeline as kernels
from nodeloom.backends.numba.timeline import LOW_BITS, OUTGOING, RECENT_COUNT, WINDOWS
from nodeloom.config import Effort
from nodeloom.estimators.gbdt import Forest, TabularDataset, fit_gbdt
from nodeloom.estimators.link_timeline import TimelineFeatureTable, orient_pairs
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.features.pair_features import map_chunks
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.pairs import Pairs, PairSet
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.thread_limits import limit_threads_by_workload
from nodeloom.sampling.pair_space import CandidatePairSpace

# Negative targets for each positive: uniform, among the source's latest targets, and among everyone's latest.
UNIFORM_NEGATIVE_COUNT = 3
HISTORY_NEGATIVE_COUNT = 1
POPULAR_NEGATIVE_COUNT = 1
ACTIVITY_WINDOW = 2  # the index in `WINDOWS` of the events that define "latest"
PERIOD_FRACTION = 0.1  # of the training events: the length of the period that a pair without a time is scored for
PERIOD_COUNT = 5
FUTURE_NODE_FRACTION = 0.2
MIN_POSITIVE_COUNT = 30
BIN_SAMPLE_ROW_COUNT = 10_000
VALIDATION_FRACTION = 0.1
MAX_GAP_QUANTILE = 0.99
OVERSAMPLING_EXPONENT = 0.5  # a negative that is drawn k times as often as a uniform one weighs k to minus this power


class ForecastBudget(NamedTuple):
    event_positive_count: int
    period_positive_count: int
    max_rounds: int
    learning_rate: float
    refits_trees: bool  # on all events, after the evaluation

    def reduce_for_evaluation(self) -> "ForecastBudget":
        """Trees that are only measured get less work, so their metrics are slightly low."""
        if not self.refits_trees:
            return self
        return self._replace(
            event_positive_count=self.event_positive_count // 3,
            max_rounds=self.max_rounds // 2,
            learning_rate=1.5 * self.learning_rate,
        )


BUDGETS: dict[Effort, ForecastBudget] = {
    "low": ForecastBudget(2000, 1000, 30, 0.25, False),
    "medium": ForecastBudget(25_000, 5000, 140, 0.07, True),
    "high": ForecastBudget(120_000, 40_000, 500, 0.035, True),
}


@dataclass(frozen=True)
class ForecastRanker:
    """The trees tell positives from sampled negatives. The log of their rate corrects the odds to all pairs."""

    target_count: float  # the possible targets of a source
    source_count: int = 0  # 0 if the source is given, as it is for an event
    positive_count: float = 1  # for one source and time, or in one period
    trees: str = ""  # LightGBM's model string. Without trees, the sampling rate alone ranks the pairs.

    @cached_property
    def forest(self) -> Forest:
        return Forest.from_model_string(self.trees)

    @property
    def uniform_rate(self) -> float:
        """How often a pair without any recent event is drawn for one positive."""
        return UNIFORM_NEGATIVE_COUNT / self.target_count / max(2 * self.source_count, 1)

    def compute_oversampling(self, features: Float32Array, cutoffs: Int64Array) -> Float64Array:
        """Return the rate at which `ForecastTrainer` draws each pair as a negative, over `uniform_rate`."""
        window_sizes = cutoffs.clip(1, WINDOWS[ACTIVITY_WINDOW])
        window_column = kernels.WINDOW_COUNTS + ACTIVITY_WINDOW
        rates = POPULAR_NEGATIVE_COUNT * features[:, kernels.TARGET_INCOMING + window_column] / window_sizes
        rates += HISTORY_NEGATIVE_COUNT * features[:, kernels.RECENT_SHARE]
        source_factors = 1 + self.source_count * features[:, kernels.SOURCE_OUTGOING + window_column] / window_sizes
        return np.asarray(source_factors * (1 + rates * self.target_count / UNIFORM_NEGATIVE_COUNT))

    def compute_logits(self, features: Float32Array, cutoffs: Int64Array) -> Float64Array:
        log_oversampling = np.log(self.compute_oversampling(features, cutoffs))
        logits = log_oversampling - np.log(UNIFORM_NEGATIVE_COUNT + HISTORY_NEGATIVE_COUNT + POPULAR_NEGATIVE_COUNT)
        if self.trees:
            logits = self.forest.predict(features)[:, 0] + (1 - OVERSAMPLING_EXPONENT) * log_oversampling
        return np.asarray(logits + np.log(self.uniform_rate * self.positive_count))


@dataclass(frozen=True, eq=False)
class LinkForecaster:
    event_ranker: ForecastRanker
    period_ranker: ForecastRanker
    max_gap: float  # a pair's time is taken as at most this long after the last event before it, as in training
    last_time: float  # of the training events
    projection: NodeFeatureProjection


@dataclass(frozen=True, eq=False)
class ForecastScorer:
    """A `LinkForecaster` bound to the events of a graph."""

    forecaster: LinkForecaster
    table: TimelineFeatureTable

    def score_pairs(
        self, pairs: Pairs, times: Float64Array | None = None, context: RunContext | None = None
    ) -> Float64Array:
        """A time of NaN, or no `times`, asks for the next period. With a `context`, many pairs use its threads."""
        table = self.table
        times = np.full(len(pairs), np.nan) if times is None else times
        pairs = orient_pairs(pairs, table.space)
        if not table.is_symmetric:
            return np.asarray(expit(self.compute_logits(pairs, times, context)))
        logits = self.compute_logits(np.concatenate([pairs, pairs[:, ::-1]]), np.tile(times, 2), context)
        return np.asarray(expit(logits.reshape(2, -1).mean(axis=0)))

    def compute_logits(self, pairs: Pairs, times: Float64Array, context: RunContext | None) -> Float64Array:
        timeline = self.table.timeline
        forecaster = self.forecaster
        logits = np.empty(len(pairs))
        for ranker, mask in (forecaster.event_ranker, ~np.isnan(times)), (forecaster.period_ranker, np.isnan(times)):
            indices = np.flatnonzero(mask)
            if not len(indices):
                continue
            indices = indices[np.lexsort((pairs[indices, 0], times[indices]))]  # such pairs share most of the work

            def compute_chunk(rows: slice, ranker: ForecastRanker = ranker, indices: AnyArray = indices) -> AnyArray:
                chunk_times = times[indices[rows]]
                cutoffs = timeline.find_cutoffs(chunk_times)
                latest_times = timeline.get_latest_times(cutoffs)
                gaps = np.where(np.isnan(chunk_times), 0, np.minimum(chunk_times - latest_times, forecaster.max_gap))
                features = self.table.compute_rows(pairs[indices[rows]], cutoffs, latest_times + gaps)
                return ranker.compute_logits(features, cutoffs)

            logits[indices] = map_chunks(compute_chunk, len(indices), context)
        return logits

    def add_edges(self, update: GraphUpdate, space: CandidatePairSpace) -> Self:
        return replace(self, table=self.table.add_edges(update, space))

    def precompute(self) -> None:
        self.score_pairs(
            np.zeros((2, 2), np.int32), np.array([0, np.nan])
        )  # which parses the trees and loads the kernels


class Queries(NamedTuple):
    """Training pairs, in groups that share a source and a cutoff."""

    pairs: Pairs
    cutoffs: Int64Array
    current_times: Float64Array
    y_true: AnyArray
    groups: Int64Array


@dataclass(frozen=True, eq=False)
class ForecastTrainer:
    """Fits rankers on the events of `table`."""

    table: TimelineFeatureTable
    budget: ForecastBudget
    rng: np.random.Generator
    context: RunContext

    @classmethod
    def from_table(cls, table: TimelineFeatureTable, budget: ForecastBudget, context: RunContext) -> Self:
        return cls(table.add_future_nodes(FUTURE_NODE_FRACTION), budget, context.create_rng(), context)

    @cached_property
    def positives(self) -> Int64Array:
        """The events to learn from: each with a probability of its strength, if it has an earlier one."""
        events = self.table.timeline.events
        times = events.times
        is_eligible = np.isfinite(times) & ~events.is_context
        is_eligible &= times > times[is_eligible].min(initial=np.inf)
        return np.flatnonzero(is_eligible & (self.rng.random(len(times)) < events.strengths))

    @cached_property
    def source_pool(self) -> Int32Array:
        return self.table.list_sources()

    @property
    def target_count(self) -> float:
        return float(self.table.space.count_targets()[self.source_pool].mean())

    def build_forecaster(self, event_ranker: ForecastRanker, period_ranker: ForecastRanker) -> LinkForecaster:
        times = self.table.timeline.events.times
        gaps = np.diff(np.unique(times[np.isfinite(times)]))
        max_gap = float(np.quantile(gaps, MAX_GAP_QUANTILE, method="higher")) if len(gaps) else 0.0
        return LinkForecaster(
            event_ranker, period_ranker, max_gap, self.table.timeline.last_time, self.table.projection
        )

    def fit_event_ranker(self) -> ForecastRanker:
        timeline = self.table.timeline
        events = timeline.events
        chosen = self.positives
        if len(chosen) > (count := self.budget.event_positive_count):
            # Weighted sampling without replacement, which prefers later events, since they resemble the future more.
            keys = self.rng.exponential(size=len(chosen)) / np.arange(1, len(chosen) + 1) ** 2
            chosen = chosen[np.sort(np.argpartition(keys, count)[:count])]
        sources = events.sources[chosen]
        cutoffs = timeline.find_cutoffs(events.times[chosen])
        targets = np.column_stack([events.targets[chosen], self.sample_targets(sources, cutoffs)])
        is_kept = (targets >= 0) & (self.table.space.target_sides[sources, None] == self.table.space.sides[targets])
        is_kept[:, 1:] &= targets[:, 1:] != targets[:, :1]
        groups, columns = np.nonzero(is_kept)
        pairs = np.column_stack([sources[groups], targets[is_kept]])
        queries = Queries(pairs, cutoffs[groups], events.times[chosen][groups], columns == 0, groups)
        return self.fit_trees(ForecastRanker(self.target_count), queries)

    def fit_period_ranker(self) -> ForecastRanker:
        events = self.table.timeline.events
        ranker = ForecastRanker(self.target_count, len(self.source_pool))
        length = max(int(PERIOD_FRACTION * len(self.positives)), 1)
        starts = np.unique(events.times[self.positives[::-1][length - 1 :: length][:PERIOD_COUNT]])
        if not len(starts):
            return ranker
        bounds = np.append(self.table.timeline.find_cutoffs(starts), len(events.times))
        parts = []
        positive_counts = []
        for cutoff, stop in pairwise(bounds):
            chosen = self.positives[slice(*self.positives.searchsorted([cutoff, stop]))]
            positives = PairSet(np.column_stack([events.sources[chosen], events.targets[chosen]]), directed=True)
            positive_counts.append(len(positives))
            parts.append(self.build_period_queries(positives, cutoff, self.budget.period_positive_count // len(starts)))
        ranker = replace(ranker, positive_count=float(np.mean(positive_counts)))
        return self.fit_trees(ranker, Queries(*map(np.concatenate, zip(*parts, strict=True))))

    def build_period_queries(self, positives: PairSet, cutoff: int, max_count: int) -> Queries:
        """Half of the negatives' sources are uniform, and half are those of the latest events."""
        timeline = self.table.timeline
        chosen = self.rng.permutation(positives.pairs)[:max_count]
        cutoffs = np.full(len(chosen), cutoff)
        active_sources = self.sample_latest_endpoints(timeline.events.sources, cutoffs)
        uniform_sources = self.rng.choice(self.source_pool, len(chosen))
        sources = np.where(self.rng.random(len(chosen)) < 0.5, active_sources, uniform_sources)
        sources = sources[np.isin(sources, self.source_pool)]
        targets = self.sample_targets(sources, cutoffs[: len(sources)])
        negatives = np.column_stack([sources.repeat(targets.shape[1]), targets.ravel()])[targets.ravel() >= 0]
        pairs = np.concatenate([chosen, negatives[~positives.contains(negatives)]])
        order = np.argsort(pairs[:, 0], kind="stable")
        cutoffs = np.full(len(pairs), cutoff)
        groups = np.arange(len(pairs))
        return Queries(pairs[order], cutoffs, timeline.get_latest_times(cutoffs), order < len(chosen), groups)

    def sample_targets(self, sources: Int32Array, cutoffs: Int64Array) -> Int32Array:
        """Return a row of targets for each source, with -1 for a failed draw. `ForecastRanker` knows their rates."""
        timeline = self.table.timeline
        space = self.table.space
        has_targets = space.count_targets()[sources] > 0
        columns = [np.full((len(sources), UNIFORM_NEGATIVE_COUNT), -1)]
        columns[0][has_targets] = space.sample_targets(
            sources[has_targets, None].repeat(UNIFORM_NEGATIVE_COUNT, 1), self.rng
        )
        starts, stops = timeline.find_events(sources, OUTGOING, cutoffs)
        for _ in range(HISTORY_NEGATIVE_COUNT):
            positions = stops - 1 - self.rng.integers((stops - starts).clip(1, RECENT_COUNT))
            columns.append(np.where(stops > starts, timeline.by_time[positions] & LOW_BITS, -1))
        columns += [
            self.sample_latest_endpoints(timeline.events.targets, cutoffs) for _ in range(POPULAR_NEGATIVE_COUNT)
        ]
        return np.column_stack(columns).astype(np.int32)

    def sample_latest_endpoints(self, endpoints: Int32Array, cutoffs: Int64Array) -> Int32Array:
        """Draw one of the events in the activity window before each cutoff. Another edge type gives -1."""
        numbers = cutoffs - 1 - self.rng.integers(cutoffs.clip(1, WINDOWS[ACTIVITY_WINDOW]))
        return np.where(self.table.timeline.events.is_context[numbers], -1, endpoints[numbers])

    def fit_trees(self, ranker: ForecastRanker, queries: Queries) -> ForecastRanker:
        positive_count = int(queries.y_true.sum())
        if min(positive_count, len(queries.y_true) - positive_count) < MIN_POSITIVE_COUNT:
            return ranker
        features = map_chunks(
            lambda rows: self.table.compute_rows(
                queries.pairs[rows], queries.cutoffs[rows], queries.current_times[rows]
            ),
            len(queries.pairs),
            self.context,
        )
        parameters = {
            "objective": "binary",
            "learning_rate": self.budget.learning_rate,
            "num_leaves": int(np.clip(positive_count**0.5 // 4, 4, 31)),
            "lambda_l2": 10,
            "feature_fraction": 0.3,
            "extra_trees": False,
            "bin_construct_sample_cnt": BIN_SAMPLE_ROW_COUNT,
            "num_threads": limit_threads_by_workload(self.context, features.size).thread_count,
        }
        is_validation = (self.rng.random(queries.groups.max() + 1) < VALIDATION_FRACTION)[queries.groups]
        oversampling = ranker.compute_oversampling(features, queries.cutoffs)
        weights = np.where(queries.y_true, 1, oversampling**-OVERSAMPLING_EXPONENT)
        train, validation = (
            TabularDataset(features[mask], queries.y_true[mask], weights=weights[mask])
            for mask in (~is_validation, is_validation)
        )
        trees, _ = fit_gbdt(parameters, train, validation, self.budget.max_rounds, self.rng, self.context)
        return replace(ranker, trees=trees)
