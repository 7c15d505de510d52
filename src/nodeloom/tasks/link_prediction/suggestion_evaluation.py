"""Recall@K and NDCG@K of any ranker's suggestions on held-out rows."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nodeloom.backends.array_types import AnyArray, Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.config import Effort
from nodeloom.estimators.link_prediction import LinkDataset
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.top_k import OWN_SPLITS, evaluate_hits
from nodeloom.features.event_lists import EventLists, symmetrize_events
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.features.retrieval import find_first_targets, sort_targets
from nodeloom.graph import Graph
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import PairSet, mark_nodes
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.sampling.pair_space import EMPTY, CandidatePairSpace
from nodeloom.tasks.link_prediction.inputs import LinkInputs
from nodeloom.tasks.link_prediction.suggestions import PairScorer, PairSuggester, Suggester

MIN_SAMPLED_SOURCES = 500
MIN_EVALUATED_EDGES = 5
MAX_EVALUATED_SOURCES: dict[Effort, int] = {"low": 2000, "medium": 5000, "high": 20_000}


def evaluate_suggestions(
    suggest: Suggester,
    inputs: LinkInputs,
    space: CandidatePairSpace,
    train: Interactions,
    held_out: Interactions,
    top: int,
    split: str,
    effort: Effort,
    context: RunContext,
    *,
    allows_repeats: bool = False,
    sources: Int32Array | None = None,
    missed_sources: Int32Array | None = None,
    period_recalls: Sequence[float] = (),
) -> EvaluationResult:
    """Return Recall@`top` and NDCG@`top` of `suggest`, which knows only the rows `train`, on `held_out`.

    Args:
        inputs: Its nodes and non-edges apply, not its rows.
        split: "time" or "random" if the task held the rows out, and otherwise "test" or "validation".
        sources: The nodes to evaluate, by default all that get suggestions.
        missed_sources: The source of each further held-out edge whose target `graph` lacks, which counts as a miss.
        period_recalls: As in `evaluate_hits`.
    """
    graph = inputs.graph
    non_edges = inputs.non_edges
    node_count = graph.num_nodes
    is_own_split = split in OWN_SPLITS
    if not graph.directed:
        train = symmetrize_events(train)
        non_edges = np.concatenate([non_edges, non_edges[:, ::-1]])
        held_out = symmetrize_events(held_out)
    is_source = mark_nodes(space.list_sources(graph) if sources is None else sources, node_count)
    has_history = mark_nodes(train.pairs, node_count)
    is_linked = has_history | mark_nodes(held_out.pairs, node_count)
    # A node that only a held-out edge adds to the graph would not be there to get suggestions, or to be one.
    has_non_edge = mark_nodes(non_edges[:, 0], node_count)
    is_present = has_history | has_non_edge | (not is_own_split) | (is_source & ~is_linked & ~has_non_edge).any()
    pairs = held_out.pairs[held_out.is_positive & (held_out.pairs[:, 0] != held_out.pairs[:, 1])]
    pairs = pairs[(is_source & is_present)[pairs[:, 0]] & (space.target_sides[pairs[:, 0]] != EMPTY)]
    relevant = PairSet(pairs if allows_repeats else pairs[~PairSet(train.pairs, True).contains(pairs)], directed=True)
    counts = np.bincount(relevant.pairs[:, 0], minlength=node_count)
    if missed_sources is not None:
        counts += np.bincount(missed_sources, minlength=node_count) * is_source
    if counts.sum() < MIN_EVALUATED_EDGES * (1 if graph.directed or space.is_bipartite else 2):
        return EvaluationResult({})
    width = min(top, node_count)
    rng = context.create_rng(RandomStream.PAIRS, width)
    max_count = min(MAX_EVALUATED_SOURCES[effort], max(node_count // 3, MIN_SAMPLED_SOURCES)) if is_own_split else None
    evaluated = np.sort(rng.permutation(np.flatnonzero(counts))[:max_count]).astype(np.int32)

    excluded = non_edges if allows_repeats else np.concatenate([non_edges, train.pairs])
    history = EventLists.from_interactions(Interactions.from_pairs(excluded), node_count)
    popularities = np.bincount(train.pairs[train.is_positive, 1], minlength=node_count)
    popular = np.empty((len(evaluated), width), np.int32)
    for side in np.unique(space.target_sides[evaluated]):
        rows = space.target_sides[evaluated] == side
        targets = sort_targets((space.sides == side) & has_history, popularities)
        popular[rows] = find_first_targets(evaluated[rows], targets, [(history.indptr, history.nodes)], width)

    def find_hits(targets: Int32Array) -> AnyArray:
        pairs = np.column_stack([evaluated.repeat(targets.shape[1]), targets.ravel()])
        return np.asarray(relevant.contains(pairs).reshape(targets.shape) & (targets != PADDING_INDEX))

    targets = suggest(evaluated, width).targets
    hits = find_hits(targets)
    if is_own_split and is_linked[np.isin(space.sides, space.target_sides[evaluated])].all():
        hits &= has_history[targets]
    return evaluate_hits(hits, find_hits(popular), counts[evaluated], top, split, period_recalls, rng, context)


def evaluate_pair_suggestions(
    score: PairScorer,
    train_graph: Graph,
    data: LinkDataset,
    split: Split,
    inputs: LinkInputs,
    projection: NodeFeatureProjection | None,
    top: int,
    effort: Effort,
    context: RunContext,
) -> EvaluationResult:
    """Evaluate the suggestions of a pair scorer that knows only the edges `split.train` of `data`."""
    suggester = PairSuggester.from_graph(train_graph, data.space, inputs.non_edges, effort, projection)
    train = Interactions.from_pairs(data.edges[split.train])
    held_out = Interactions.from_pairs(np.delete(data.edges, split.train, axis=0))
    suggest = partial(suggester.suggest_targets, score, context=context)
    kind = "time" if inputs.is_temporal else "random"
    return evaluate_suggestions(suggest, inputs, data.space, train, held_out, top, kind, effort, context)
