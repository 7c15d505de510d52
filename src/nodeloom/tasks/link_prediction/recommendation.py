"""`top` on users and items, or on events with times: training a `Recommender`, and applying it to a graph."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.config import Effort
from nodeloom.estimators.link_prediction import LinkDataset
from nodeloom.estimators.link_timeline import orient_pairs
from nodeloom.estimators.recommendation_folds import Fold, iter_folds, select_relevant_events
from nodeloom.estimators.recommender import Recommender, RecommenderData, RecommenderTrainer, fit_index
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.top_k import prepend_evaluation
from nodeloom.features.event_lists import NO_EVENTS
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.features.pair_features import map_chunks
from nodeloom.features.retrieval import Events, Nodes, RetrievalIndex
from nodeloom.graph import Graph
from nodeloom.graph.edge_ratings import RatingScale
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.id_lookup import lookup_indices
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Pairs, PairSet, mark_nodes
from nodeloom.graph.stores import EdgeStore
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count
from nodeloom.sampling.candidates import Suggestions, suggest_in_chunks
from nodeloom.sampling.pair_space import LEFT, RIGHT, CandidatePairSpace
from nodeloom.tasks.link_prediction.evaluation import (
    MIN_TEST_EDGES,
    NOT_EVALUATED,
    TEST_EDGE_COUNTS,
    evaluate_links,
    find_evaluable_pairs,
)
from nodeloom.tasks.link_prediction.inputs import LinkInputs
from nodeloom.tasks.link_prediction.suggestion_evaluation import evaluate_suggestions

SIDE_RANKS = np.array([0, 2, 1])  # of LEFT, RIGHT and UNKNOWN, by which a pair's source is chosen


def uses_recommender(inputs: LinkInputs, space: CandidatePairSpace) -> bool:
    """Return whether `auto` trains a recommender for `top`. Otherwise the pair ranker orders the candidates."""
    if inputs.is_temporal or not space.is_bipartite:
        return inputs.is_temporal
    return not (space.directed and (space.sides[inputs.rows.pairs[:, 0]] == RIGHT).any())


@dataclass(frozen=True, eq=False)
class RecommendationScorer:
    """A `RecommendationModel` bound to a graph. A source's answers do not depend on the other queries."""

    model: "RecommendationModel"
    space: CandidatePairSpace
    index: RetrievalIndex

    def precompute(self) -> None:
        self.suggest_targets(np.zeros(1, np.int32), 1)  # which loads the kernels

    def suggest_targets(self, sources: Int32Array, top: int, context: RunContext | None = None) -> Suggestions:
        recommender = self.model.recommender
        suggest = partial(recommender.recommend_targets, self.index, top=top)
        return suggest_in_chunks(suggest, sources, recommender.count_candidates(self.index, top), context)

    def list_sources(self) -> Int32Array:
        return np.flatnonzero(self.index.nodes.is_source).astype(np.int32)

    def score_pairs(
        self, pairs: Pairs, times: Float64Array | None = None, context: RunContext | None = None
    ) -> AnyArray:
        """Return a probability for any pair, whatever its time. A pair of a target and a source is reversed."""
        side_ranks = SIDE_RANKS[self.space.sides[pairs]]
        pairs = np.where(side_ranks[:, :1] > side_ranks[:, 1:], pairs[:, ::-1], pairs)
        order = pairs[:, 0].argsort(kind="stable")  # so that a source's walks are rarely repeated
        scores = np.empty(len(pairs))
        recommender = self.model.recommender
        scores[order] = map_chunks(
            lambda rows: recommender.score_pairs(self.index, pairs[order[rows]]), len(pairs), context
        )
        return scores

    def add_edges(
        self, update: GraphUpdate, space: CandidatePairSpace, non_edges: Pairs, scale: RatingScale | None
    ) -> Self:
        """`update` has only training rows, `non_edges` are the new ones, and `space` is that of `update.graph`."""
        graph = update.graph
        content = encode_content(self.model.projection, graph) if len(update.new_nodes) else self.index.nodes.content
        is_link = space.edge_type in (None, update.rows.name)
        rows = Interactions.from_store(graph, update.rows, scale) if is_link else NO_EVENTS
        events = build_events(graph, space, rows, [update.rows], non_edges)
        items = np.full(len(update.new_nodes), PADDING_INDEX, np.int32)
        if len(items) and (self.index.item_nodes == PADDING_INDEX).any():  # a trained item may return
            items = lookup_indices(self.index.models.ids, graph.ids.gather(update.new_nodes))
        return replace(
            self, space=space, index=self.index.add_events(events, build_nodes(space, content), items, update)
        )


@dataclass(frozen=True, eq=False)
class RecommendationModel:
    recommender: Recommender
    projection: NodeFeatureProjection | None  # of the node columns, if there are any

    def bind_inputs(self, inputs: LinkInputs, space: CandidatePairSpace, context: RunContext) -> RecommendationScorer:
        index = self.recommender.build_index(build_data(inputs, space, self.projection), context)
        return RecommendationScorer(self, space, index)


class RecommendationFit(NamedTuple):
    scorer: RecommendationScorer  # bound to all training rows
    evaluation: EvaluationResult  # without times, also against sampled negatives
    diagnostics: Diagnostics


def fit_recommendations(
    inputs: LinkInputs,
    space: CandidatePairSpace,
    projection: NodeFeatureProjection,
    top: int,
    effort: Effort,
    evaluates: bool,
    context: RunContext,
) -> RecommendationFit:
    """Train on all rows of `inputs`. If `evaluates`, first measure `top` suggestions on a held-out tenth of them."""
    used_projection = projection if projection.preparation.has_node_features else None
    data = build_data(inputs, space, used_projection)
    rng = context.create_rng(RandomStream.TRAINING)
    trainer = RecommenderTrainer.from_data(
        data, not (space.directed or space.is_bipartite), inputs.has_repeats, effort, rng, context
    )
    settings = trainer.settings
    fold = next(iter_folds(data.events, settings.is_temporal, rng), None) if evaluates else None
    trainer.add_folds(data._replace(events=fold.visible) if fold else data, data.events.links)
    evaluation = EvaluationResult({})
    diagnostics: Diagnostics = ()
    if fold:
        index = fit_index(RecommenderData(data.ids, hide_future_targets(data, fold), fold.visible), settings, context)
        model = RecommendationModel(trainer.fit_recommender(index, is_final=False), used_projection)
        scorer = RecommendationScorer(model, space, index)
        trainer.add_latest_examples(index, select_relevant_events(fold, settings))
        evaluation = evaluate_suggestions(
            partial(scorer.suggest_targets, context=context), inputs, space, fold.visible.links, fold.held_out, top,
            "time" if settings.is_temporal else "random", effort, context, allows_repeats=settings.allows_repeats,
            sources=scorer.list_sources(),
            period_recalls=trainer.period_recalls if settings.is_temporal else (),
        )  # fmt: skip
        if not settings.is_temporal:
            evaluation = prepend_evaluation(evaluation, evaluate_pairs(scorer, inputs, fold, effort, rng, context))
            diagnostics += create_notes(
                "split", f"{format_count(len(fold.held_out), 'edge')} held out, then trained on too"
            )
        del index, model, scorer
    index = fit_index(data, settings, context)
    recommender = trainer.fit_recommender(index)
    candidates = format_count(recommender.count_candidates(index, top), "candidate")
    positives = format_count(trainer.count_positives(), "hidden edge")
    diagnostics += create_notes("method", f"auto: item-item models and walks retrieve {candidates} for each source")
    diagnostics += create_notes("training", f"ranked by a network, trained on {positives}")
    if settings.is_temporal:
        repeats = "may be suggested again, since pairs repeat" if settings.allows_repeats else "are not suggested again"
        diagnostics += create_notes("target", f"a source's earlier targets {repeats}")
    scorer = RecommendationScorer(RecommendationModel(recommender, used_projection), space, index)
    return RecommendationFit(scorer, evaluation, diagnostics)


def hide_future_targets(data: RecommenderData, fold: Fold) -> Nodes:
    """A target without a visible event stays a candidate only if the catalogue lists targets that have none at all."""
    is_target = data.nodes.is_target
    if mark_nodes(data.events.links.pairs, len(is_target))[is_target].all():
        is_target = is_target & mark_nodes(fold.visible.links.pairs, len(is_target))
    return data.nodes._replace(is_target=is_target)


def evaluate_pairs(
    scorer: RecommendationScorer,
    inputs: LinkInputs,
    fold: Fold,
    effort: Effort,
    rng: np.random.Generator,
    context: RunContext,
) -> EvaluationResult:
    """Score the held-out edges of `fold` against sampled negatives."""
    data = LinkDataset(inputs.graph, scorer.space)
    is_held_out = PairSet(fold.held_out.pairs, inputs.graph.directed).contains(data.edges)
    split = Split(np.flatnonzero(~is_held_out))
    test = rng.permutation(np.flatnonzero(is_held_out & find_evaluable_pairs(data.edges, data, split)))
    if len(test) < MIN_TEST_EDGES:
        return NOT_EVALUATED
    graph = scorer.space.hide_edges(inputs.graph, data.edges[is_held_out])
    score = partial(scorer.score_pairs, context=context)
    return evaluate_links(
        data, Split(split.train, test=test), graph, score, rng, context, max_count=TEST_EDGE_COUNTS[effort]
    )


def build_data(
    inputs: LinkInputs, space: CandidatePairSpace, projection: NodeFeatureProjection | None
) -> RecommenderData:
    graph = inputs.graph
    events = build_events(graph, space, inputs.rows, list(graph.edge_stores), inputs.non_edges)
    return RecommenderData(graph.ids, build_nodes(space, encode_content(projection, graph)), events)


def build_nodes(space: CandidatePairSpace, content: Float32Array) -> Nodes:
    return Nodes(space.sides == LEFT, space.sides == (RIGHT if space.is_bipartite else LEFT), content)


def encode_content(projection: NodeFeatureProjection | None, graph: Graph) -> Float32Array:
    encoded = projection.encode_nodes(graph) if projection else None
    if encoded is None:
        return np.zeros((graph.num_nodes, 0), np.float32)
    return normalize_l2(np.array(encoded.reduced, np.float32, order="C"))


def build_events(
    graph: Graph, space: CandidatePairSpace, rows: Interactions, stores: list[EdgeStore], non_edges: Pairs
) -> Events:
    """Those of `stores` that are not of the predicted type give the side information."""
    links = replace(rows, pairs=orient_pairs(rows.pairs, space))
    links = links.select_rows(space.contains(links.pairs) & (links.pairs[:, 0] != links.pairs[:, 1]))
    side_stores = [store for store in stores if space.edge_type not in (None, store.name)]
    side = Interactions.concatenate(
        [NO_EVENTS, *(Interactions.from_store(graph, store, None) for store in side_stores)]
    )
    return Events(links, side, Interactions.from_pairs(orient_pairs(non_edges, space)))
