"""Holding out edges, and scoring them against random and hard negatives."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nodeloom.backends.array_types import Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.config import Effort
from nodeloom.estimators.link_prediction import EDGE_FOLD_COUNT, LinkDataset
from nodeloom.evaluation.evaluators import LinkScores, evaluate_link_scores
from nodeloom.evaluation.metrics import count_higher_negatives
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.evaluation.splitters import GroupedSplitter, Split
from nodeloom.graph import Graph
from nodeloom.graph.interactions import Interactions, find_latest_rows
from nodeloom.graph.pairs import Pairs, PairSet, add_edges, build_edge_set, mark_nodes
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count, format_nonzero_count
from nodeloom.sampling.negatives import CandidateGenerator, flatten_candidates
from nodeloom.sampling.pair_space import CandidatePairSpace
from nodeloom.tasks.link_prediction.degree_matching import compute_endpoint_weights, resample_pairs, resample_targets
from nodeloom.tasks.link_prediction.held_out import HeldOutRows
from nodeloom.tasks.link_prediction.inputs import LinkInputs
from nodeloom.tasks.link_prediction.suggestions import PairScorer, score_candidates

NEGATIVES_PER_EDGE = 50  # of each kind
MIN_TEST_EDGES = 5
MAX_TEST_EDGES = 4000
TEST_EDGE_COUNTS: dict[Effort, int] = {"low": 500, "medium": 2000, "high": MAX_TEST_EDGES}  # of an automatic split
NOT_EVALUATED = EvaluationResult(
    {"edges": 0}, remarks=("Too few non-edges, or edges whose endpoints have another edge. Nothing is measured.",)
)


def split_edges(data: LinkDataset, rng: np.random.Generator, rows: Interactions | None = None) -> Split:
    """Hold out a tenth of the adjacent pairs, with their arcs in both directions. `test` has the evaluable ones.

    If `rows` have times, those are the pairs whose first row is latest.
    """
    indices = np.arange(len(data.edges))
    if rows is not None and rows.times is not None and rows.is_temporal:
        pair_set = PairSet(rows.pairs, directed=False)
        first_times = np.full(len(pair_set), np.nan)
        np.fmin.at(first_times, pair_set.find_indices(rows.pairs), rows.times)
        is_late = find_latest_rows(first_times[pair_set.find_indices(data.edges)], 1 / EDGE_FOLD_COUNT)
        split = Split(indices[~is_late], test=rng.permutation(indices[is_late]))
    else:
        groups = PairSet(data.edges, directed=False).find_indices(data.edges) if data.graph.directed else indices
        split = GroupedSplitter(groups, EDGE_FOLD_COUNT).split(indices, rng)
    return Split(split.train, test=split.test[find_evaluable_pairs(data.edges[split.test], data, split)])


class GivenSplit(NamedTuple):
    """The user's held-out edges, for a model without times. They do not select the model."""

    train_graph: Graph
    held_out: HeldOutRows
    data: LinkDataset  # the edges of all subsets
    split: Split
    reverse_count: int  # evaluated edges whose reverse is trained on
    diagnostics: Diagnostics

    @property
    def is_measurable(self) -> bool:
        return len(self.split.test) >= MIN_TEST_EDGES

    def evaluate(self, score: PairScorer, context: RunContext) -> EvaluationResult:
        rng = context.create_rng()
        result = evaluate_links(self.data, self.split, self.train_graph, score, rng, context, self.held_out.non_edges)
        return label_held_out(result, self.held_out, self.reverse_count)


def label_held_out(result: EvaluationResult, held_out: HeldOutRows, reverse_count: int = 0) -> EvaluationResult:
    fields = {"held_out": held_out.name, "overlap": held_out.overlap_count + reverse_count}
    return replace(result, metrics=result.metrics | fields)


def build_given_split(inputs: LinkInputs, space: CandidatePairSpace, context: RunContext) -> GivenSplit | None:
    """Return None if no edge is held out."""
    if (held_out := inputs.held_out) is None:
        return None
    graph = space.select_edge_type(inputs.graph)
    data = LinkDataset(add_edges(graph, held_out.all_rows.pairs), space)
    train = np.flatnonzero(build_edge_set(graph).contains(data.edges))
    new = np.flatnonzero(PairSet(held_out.rows.pairs, graph.directed).contains(data.edges))
    test = context.create_rng().permutation(new[find_evaluable_pairs(data.edges[new], data, Split(train))])
    diagnostics = describe_unevaluated(held_out, len(new), len(test))
    if reverse_count := int(PairSet(data.edges[train], directed=False).contains(data.edges[test]).sum()):
        reverses = format_count(reverse_count, f"{held_out.name} edge")
        warning = f"the reverse of {reverses} is trained on, an overlap that may make the metrics optimistic"
        diagnostics += (Diagnostic("split", warning, is_warning=True),)
    return GivenSplit(inputs.graph, held_out, data, Split(train, test=test), reverse_count, diagnostics)


def describe_unevaluated(held_out: HeldOutRows, count: int, evaluable_count: int) -> Diagnostics:
    noun = f"{held_out.name} edge"
    notes = format_nonzero_count(
        count - evaluable_count, noun, "not evaluated, for an endpoint without a training edge"
    )
    return create_notes(
        "split", *notes, *([f"too few {noun}s to measure on"] if evaluable_count < MIN_TEST_EDGES else [])
    )


def find_evaluable_pairs(pairs: Pairs, data: LinkDataset, split: Split) -> np.ndarray:
    """Both endpoints need a training edge, since an isolated endpoint would reveal a held-out edge."""
    has_edge = mark_nodes(data.edges[split.train], data.graph.num_nodes)
    return np.asarray(data.space.contains(pairs) & has_edge[pairs].all(axis=1))


def find_representatives(pairs: Pairs) -> np.ndarray:
    """Return for each pair the first row that has its two nodes, in either order."""
    groups = PairSet(pairs, directed=False).find_indices(pairs)
    return np.asarray(np.unique(groups, return_index=True)[1][groups])


def match_by_distance(
    sources: Int32Array, targets: Int32Array, nearest: Int32Array, space: CandidatePairSpace, rng: np.random.Generator
) -> tuple[Int32Array, Int32Array]:
    """Return candidates as near as each target, and those that are nearer, both in the shape of `nearest`.

    A target outside `nearest` is compared with other nodes outside it. Against `nearest`, a score that depends on the
    distance would have an AUC far from 0.5 on a random graph.
    """
    is_near = (nearest == targets[:, None]).any(axis=1, keepdims=True)
    distant = space.sample_targets(np.broadcast_to(sources[:, None], nearest.shape), rng)
    distant[(distant[:, :, None] == nearest[:, None]).any(axis=2)] = PADDING_INDEX
    return np.where(is_near, nearest, distant), np.where(is_near, PADDING_INDEX, nearest)


def evaluate_links(
    data: LinkDataset,
    split: Split,
    train_graph: Graph,
    score: PairScorer,
    rng: np.random.Generator,
    context: RunContext,
    given_non_edges: Pairs | None = None,
    max_count: int = MAX_TEST_EDGES,
) -> EvaluationResult:
    """`score` and the baseline know only `train_graph`. No negative is an edge of `data`, in either direction."""
    positives = data.edges[split.test[:max_count]]
    known_graph = data.space.select_edge_type(train_graph)
    degrees = known_graph.degrees().astype(float)
    source_columns = 0 if data.graph.directed else rng.integers(2, size=len(positives))
    if data.space.edge_type is not None and data.space.is_bipartite:
        source_columns = data.space.sides[positives].argmin(axis=1)
    sources = positives[np.arange(len(positives)), source_columns]
    targets = positives.sum(axis=1) - sources
    # The search knows only the training edges, so a held-out edge is found as any other pair would be.
    generator = CandidateGenerator(train_graph, known_graph.undirected(), data.space)
    nearest = rng.permuted(generator.find_candidates(sources, NEGATIVES_PER_EDGE, context), axis=1)
    matching_rng = context.create_rng(RandomStream.PAIRS)  # `rng` continues into the final fit
    hard_targets, nearer_targets = match_by_distance(sources, targets, nearest, data.space, matching_rng)
    sample_count = NEGATIVES_PER_EDGE * len(positives)
    negatives, _ = data.space.sample_pairs(sample_count, rng)
    edge_set = PairSet(data.edges, directed=False)
    for candidates in hard_targets, nearer_targets:
        is_edge = edge_set.contains(flatten_candidates(sources, candidates.clip(0))).reshape(candidates.shape)
        candidates[is_edge | (degrees[candidates] == 0) | (candidates == sources[:, None])] = PADDING_INDEX
    has_negatives = (hard_targets != PADDING_INDEX).any(axis=1)

    def select_negatives(pairs: Pairs) -> Pairs:
        return pairs.compress(~edge_set.contains(pairs) & find_evaluable_pairs(pairs, data, split), axis=0)

    negatives = select_negatives(negatives)
    if not has_negatives.any():
        return NOT_EVALUATED
    # A dense graph leaves few samples or none, so they are repeated.
    negatives = np.resize(negatives if len(negatives) else flatten_candidates(sources, hard_targets), (sample_count, 2))
    samples = {"random": negatives}
    if given_non_edges is not None and len(given_negatives := select_negatives(given_non_edges)):
        samples["given"] = rng.choice(given_negatives, sample_count)
    weights = compute_endpoint_weights(known_graph, data.edges[split.test], data.space)
    remarks: tuple[str, ...] = ()
    if (weights != 1).any():
        samples = {kind: resample_pairs(pairs, weights, matching_rng) for kind, pairs in samples.items()}
        hard_targets = resample_targets(hard_targets, weights[1], matching_rng)
        remarks = ("The negatives are matched by degree, since a low degree would reveal a held-out edge.",)

    def compute_scores(score: PairScorer) -> dict[str, LinkScores]:
        positive_scores = score(positives)
        hard_scores = score_candidates(sources, hard_targets, score)
        scores = {
            kind: LinkScores(
                positive_scores, score(pairs).reshape(-1, NEGATIVES_PER_EDGE), find_representatives(positives)
            )
            for kind, pairs in samples.items()
        }
        nearer_counts = count_higher_negatives(positive_scores, score_candidates(sources, nearer_targets, score))
        representatives = find_representatives(positives[has_negatives])
        hard = LinkScores(
            positive_scores[has_negatives], hard_scores[has_negatives], representatives, nearer_counts[has_negatives]
        )
        return scores | {"hard": hard}

    baseline_scores = compute_scores(lambda pairs: degrees[pairs].prod(axis=1))
    distinct_count = len(PairSet(samples["random"], data.graph.directed))
    result = evaluate_link_scores(compute_scores(score), baseline_scores, distinct_count, rng, context)
    return replace(result, remarks=remarks + result.remarks)
