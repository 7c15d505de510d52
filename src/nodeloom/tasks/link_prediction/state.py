"""`BoundLinks`: a model of `links` with one graph. `links`, `predict` and `bind` all answer through it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float64Array, Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.config import Effort
from nodeloom.estimators.link_forecast import ForecastScorer
from nodeloom.estimators.link_prediction import StaticScorer
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.graph import Graph
from nodeloom.graph.edge_ratings import RatingScale
from nodeloom.graph.edge_subsets import assign_row_roles
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Mask, Pairs, PairSet, contains_arcs, mark_nodes
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.lazy import Lazy
from nodeloom.sampling.candidates import Suggestions
from nodeloom.sampling.pair_space import EMPTY, LEFT, UNKNOWN, CandidatePairSpace
from nodeloom.tasks.link_prediction.recommendation import RecommendationScorer
from nodeloom.tasks.link_prediction.suggestions import PairSuggester, list_suggestions

Scorer = StaticScorer | ForecastScorer | RecommendationScorer


class LinkSettings(Protocol):
    """What `BoundLinks` reads of its `LinkPredictionModel`."""

    @property
    def effort(self) -> Effort: ...

    @property
    def allows_repeats(self) -> bool: ...

    @property
    def ignored_edge_types(self) -> tuple[str, ...]: ...

    @property
    def non_edge_label(self) -> str | None: ...

    @property
    def rating_scale(self) -> RatingScale | None: ...

    def get_projection(self) -> NodeFeatureProjection | None: ...

    def extend_pair_space(self, graph: Graph) -> CandidatePairSpace: ...


@dataclass(frozen=True, eq=False)
class BoundLinks:
    """It implements `LinkState`. A method's `context` is optional, and lends its threads to a large query."""

    model: LinkSettings
    graph: Graph  # only the training rows
    non_edges: PairSet
    space: CandidatePairSpace
    scorer: Scorer  # of pairs
    recommender: RecommendationScorer | None  # without times, it is also the `scorer`
    suggester: Lazy[PairSuggester]  # for the sources that no recommender covers
    is_source: Lazy[Mask]
    edge_graph: Lazy[Graph]  # `graph` without the other edge types

    @classmethod
    def from_scorer(
        cls,
        model: LinkSettings,
        graph: Graph,
        non_edges: Pairs,
        space: CandidatePairSpace,
        scorer: Scorer,
        recommender: RecommendationScorer | None,
    ) -> Self:
        edge_graph = Lazy(partial(space.select_edge_type, graph))
        options = model.effort, model.get_projection(), model.allows_repeats
        suggester = Lazy(partial(PairSuggester.from_graph, graph, space, non_edges, *options))
        is_source = Lazy(lambda: mark_nodes(space.list_sources(graph), graph.num_nodes))
        non_edge_set = PairSet(non_edges, graph.directed)
        return cls(model, graph, non_edge_set, space, scorer, recommender, suggester, is_source, edge_graph)

    @property
    def edge_type(self) -> str | None:
        return self.space.edge_type

    def precompute(self) -> None:
        self.find_fixed_pairs(np.zeros((1, 2), np.int32), None)
        self.scorer.precompute()
        self.suggest_targets(self.is_source.get().nonzero()[0][:1].astype(np.int32), 1)

    def find_fixed_pairs(self, pairs: Pairs, times: Float64Array | None) -> tuple[Mask, Mask]:
        """Return the pairs that score 1, and those that score 0. With times, an edge is scored like any other pair."""
        is_excluded = self.space.excludes(pairs) | self.non_edges.contains(pairs)
        if not isinstance(self.scorer, ForecastScorer):
            is_edge = contains_arcs(self.edge_graph.get(), pairs)
            return is_edge, is_excluded & ~is_edge
        if is_excluded.any():
            is_excluded &= ~contains_arcs(self.edge_graph.get(), pairs)
            if times is not None:  # the rows that exclude a pair may be later than its time
                is_same_side = self.space.excludes(pairs) & (pairs[:, 0] != pairs[:, 1])
                is_excluded = np.where(np.isnan(times), is_excluded, is_same_side)
        return np.zeros(len(pairs), np.bool_), is_excluded

    def score_pairs(self, pairs: Pairs, times: Float64Array | None, context: RunContext | None = None) -> AnyArray:
        is_edge, is_excluded = self.find_fixed_pairs(pairs, times)
        scores = is_edge.astype(float)
        if (mask := ~(is_edge | is_excluded)).any():
            scores[mask] = self.scorer.score_pairs(pairs[mask], None if times is None else times[mask], context)
        return scores

    def recommend_targets(
        self, sources: Int32Array, top: int, context: RunContext | None = None
    ) -> tuple[Pairs, AnyArray]:
        sources = sources[self.is_source.get()[sources]]
        return list_suggestions(partial(self.suggest_targets, context=context), sources, top, context)

    def suggest_targets(self, sources: Int32Array, top: int, context: RunContext | None = None) -> Suggestions:
        """A recommender covers only one side of a bipartite graph, and both may get suggestions."""
        top = min(top, self.graph.num_nodes)
        is_covered = np.zeros(len(sources), np.bool_) if self.recommender is None else self.space.sides[sources] == LEFT
        parts = []
        if self.recommender is not None and is_covered.any():
            parts.append((is_covered, self.recommender.suggest_targets(sources[is_covered], top, context)))
        if (mask := ~is_covered & (self.space.target_sides[sources] != EMPTY)).any():
            score = partial(self.scorer.score_pairs, times=None, context=context)
            parts.append((mask, self.suggester.get().suggest_targets(score, sources[mask], top, context)))
        suggestions = Suggestions(np.full((len(sources), top), PADDING_INDEX, np.int32), np.zeros((len(sources), top)))
        for mask, part in parts:
            suggestions.targets[mask, : part.targets.shape[1]] = part.targets
            suggestions.scores[mask, : part.targets.shape[1]] = part.scores
        return suggestions

    def add_edges(self, update: GraphUpdate) -> Self:
        non_edges = self.non_edges.pairs if update.new_indices is None else update.new_indices[self.non_edges.pairs]
        is_train = np.full(update.rows.num_rows, update.rows.name not in self.model.ignored_edge_types)
        if self.edge_type in (None, update.rows.name) and len(is_train):
            rows = Interactions.from_store(update.graph, update.rows, self.model.rating_scale)
            roles = assign_row_roles(update.graph, update.rows, self.model.non_edge_label, require_label=False)
            is_negative = roles.is_train & ~rows.is_positive & (not isinstance(self.scorer, ForecastScorer))
            is_train = roles.is_train & ~is_negative
            non_edges = np.concatenate([non_edges, rows.pairs[is_negative | roles.has_label & ~roles.is_held_out]])
        if self.graph is not update.previous or not is_train.all():
            graph = update.grow_graph(self.graph, is_train)
            update = replace(update, previous=self.graph, graph=graph, rows=update.rows.filter_rows(is_train))
        space = self.grow_space(update).add_sources(update.graph, non_edges[:, 0])
        new_non_edges = non_edges[len(self.non_edges) :]
        recommender = self.recommender and self.recommender.add_edges(
            update, space, new_non_edges, self.model.rating_scale
        )
        scorer = recommender if isinstance(self.scorer, RecommendationScorer) else self.scorer.add_edges(update, space)
        assert scorer is not None
        state = self.from_scorer(self.model, update.graph, non_edges, space, scorer, recommender)
        if not self.suggester.is_computed:
            return state
        suggester = self.suggester.get().add_edges(update, space, new_non_edges)
        state = replace(state, suggester=Lazy(lambda: suggester))
        state.suggester.get()  # so that the next update is incremental too
        return state

    def grow_space(self, update: GraphUpdate) -> CandidatePairSpace:
        """A new node of a bipartite graph goes opposite a known neighbor. Any other case needs the whole graph."""
        space = self.space
        if space.is_bipartite and self.edge_type is None:
            sides = update.grow_array(space.sides, UNKNOWN)
            pairs = np.column_stack([update.rows.sources, update.rows.targets])
            is_new = np.isin(pairs, update.new_nodes)
            opposites = sides[pairs[:, ::-1]]
            sides[pairs[is_new & (opposites != UNKNOWN)]] = 1 - opposites[is_new & (opposites != UNKNOWN)]
            target_sides = np.full(UNKNOWN + 1, UNKNOWN + 1, np.int32)
            target_sides[space.sides] = space.target_sides
            space = replace(space, sides=sides, target_sides=target_sides[sides])
            if space.contains(pairs).all():
                return space
        return self.model.extend_pair_space(update.graph)
