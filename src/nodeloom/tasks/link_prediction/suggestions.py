"""The suggestions of `top`: listing them, and choosing the candidates of a pair scorer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.backends.numba.retrieval import find_similar_rows
from nodeloom.config import Effort
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.features.retrieval import sort_targets
from nodeloom.graph import Graph
from nodeloom.graph.growth import GraphUpdate, insert_arcs
from nodeloom.graph.pairs import Pairs, add_edges, to_unweighted_simple_graph
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.lazy import Lazy
from nodeloom.runtime.progress import Progress
from nodeloom.sampling.candidates import Suggestions, select_best_targets, suggest_in_chunks
from nodeloom.sampling.negatives import CandidateGenerator, flatten_candidates
from nodeloom.sampling.pair_space import CandidatePairSpace

PairScorer = Callable[[Pairs], AnyArray]
Suggester = Callable[[Int32Array, int], Suggestions]  # of distinct sources and `top`

PROGRESS_SOURCE_COUNT = 10_000
# Candidates for all sources together, which cover every pair of a small graph; per source; and per suggestion.
CANDIDATE_BUDGETS: dict[Effort, tuple[int, int, int]] = {
    "low": (200_000, 20, 2),
    "medium": (1_000_000, 30, 3),
    "high": (2_000_000, 100, 5),
}
CONTENT_PAIR_BUDGET = 100_000_000  # comparisons of node features, for all sources together
MAX_SIMILAR_COUNT = 30


def list_suggestions(
    suggest: Suggester, sources: Int32Array, top: int, context: RunContext | None
) -> tuple[Pairs, AnyArray]:
    """Return up to `top` pairs for each of `sources` in turn, best first, and their scores."""
    if len(sources) <= PROGRESS_SOURCE_COUNT:
        targets, scores = suggest(sources, top)
    else:
        chunks = []
        with Progress("suggesting", len(sources), "nodes", context is None or context.quiet) as progress:
            for chunk in np.array_split(sources, len(sources) // PROGRESS_SOURCE_COUNT + 1):
                chunks.append(suggest(chunk, top))
                progress.advance(len(chunk))
        targets, scores = map(np.concatenate, zip(*chunks, strict=True))
    return flatten_candidates(sources, targets), scores[targets != PADDING_INDEX]


def score_candidates(sources: Int32Array, targets: Int32Array, score: PairScorer) -> AnyArray:
    """Return scores in the shape of `targets`, with NaN at its padding."""
    scores = np.full(targets.shape, np.nan)
    scores[targets != PADDING_INDEX] = score(flatten_candidates(sources, targets))
    return scores


@dataclass(frozen=True, eq=False)
class PairSuggester:
    """Lists candidates for a pair scorer: the nearest nodes, those with similar features, then those of high degree."""

    neighbor_graph: Graph  # simple and undirected
    known_graph: Graph  # the pairs that are never suggested
    space: CandidatePairSpace
    effort: Effort
    projection: NodeFeatureProjection | None
    allows_repeats: bool
    generator: Lazy[CandidateGenerator]
    content: Lazy[tuple[Float32Array, Int32Array] | None]  # unit-norm features, and the nodes that are searched by them

    @classmethod
    def from_graph(
        cls,
        graph: Graph,
        space: CandidatePairSpace,
        non_edges: Pairs,
        effort: Effort,
        projection: NodeFeatureProjection | None,
        allows_repeats: bool = False,
    ) -> Self:
        graph = replace(graph, edge_stores=(), directed_arcs=None, repeated_rows=None, listed_rows=None, weights=None)
        neighbor_graph = to_unweighted_simple_graph(graph).undirected()
        known_graph = neighbor_graph
        if graph.directed or len(graph.relation_names) > 1 or len(non_edges) or allows_repeats:
            linked = space.select_edge_type(graph)
            if allows_repeats:
                linked = replace(linked, indptr=np.zeros_like(graph.indptr), indices=graph.indices[:0])
            known_graph = add_edges(linked, non_edges)
        return cls.create(neighbor_graph, known_graph, space, effort, projection, allows_repeats)

    @classmethod
    def create(
        cls,
        neighbor_graph: Graph,
        known_graph: Graph,
        space: CandidatePairSpace,
        effort: Effort,
        projection: NodeFeatureProjection | None,
        allows_repeats: bool,
    ) -> Self:
        generator = Lazy(partial(CandidateGenerator, neighbor_graph, known_graph, space, is_simple=True))
        content = Lazy(partial(prepare_content, projection, neighbor_graph, space))
        return cls(neighbor_graph, known_graph, space, effort, projection, allows_repeats, generator, content)

    def add_edges(self, update: GraphUpdate, space: CandidatePairSpace, non_edges: Pairs) -> Self:
        """`update` has only training rows, `non_edges` are the new ones, and `space` is that of `update.graph`."""
        edges = np.column_stack([update.rows.sources, update.rows.targets])
        is_link = space.edge_type in (None, update.rows.name) and not self.allows_repeats

        def insert_pairs(graph: Graph, pairs: Pairs) -> Graph:
            pairs = pairs[pairs[:, 0] != pairs[:, 1]]
            pairs = pairs if graph.directed else np.concatenate([pairs, pairs[:, ::-1]])
            return insert_arcs(update.grow_graph(graph, np.zeros(update.rows.num_rows, np.bool_)), *pairs.T)

        neighbor_graph = insert_pairs(self.neighbor_graph, edges)
        known_graph = neighbor_graph
        if self.known_graph is not self.neighbor_graph or len(non_edges):
            known_graph = insert_pairs(self.known_graph, np.concatenate([edges, non_edges]) if is_link else non_edges)
        return self.create(neighbor_graph, known_graph, space, self.effort, self.projection, self.allows_repeats)

    def suggest_targets(
        self, score: PairScorer, sources: Int32Array, top: int, context: RunContext | None
    ) -> Suggestions:
        node_count = self.neighbor_graph.num_nodes
        total_count, min_count, factor = CANDIDATE_BUDGETS[self.effort]
        count = min(max(total_count // node_count, min_count, factor * top), node_count)
        targets = self.generator.get().find_candidates(sources, count, context)
        is_isolated = self.neighbor_graph.indptr[sources] == self.neighbor_graph.indptr[sources + 1]
        if is_isolated.any() and self.content.get() is None:  # `score` was not trained on such sources
            candidates = targets[is_isolated]
            popular = select_best_targets(candidates, self.neighbor_graph.degrees()[candidates], top).targets
            targets[is_isolated] = PADDING_INDEX
            targets[is_isolated, : popular.shape[1]] = popular
        if count < node_count and (content := self.content.get()) is not None:
            similar = suggest_in_chunks(partial(self.find_similar_targets, content, count), sources, count, context)
            targets = np.sort(np.column_stack([targets, similar.targets]), axis=1)
            targets[:, 1:][targets[:, 1:] == targets[:, :-1]] = PADDING_INDEX
        return select_best_targets(targets, score_candidates(sources, targets, score), top)

    def find_similar_targets(
        self, content: tuple[Float32Array, Int32Array], count: int, sources: Int32Array
    ) -> Suggestions:
        shape = len(sources), min(count // 3, MAX_SIMILAR_COUNT)
        similar = Suggestions(np.empty(shape, np.int32), np.empty(shape, np.float32))
        known = self.known_graph.indptr, self.known_graph.indices
        marks = np.zeros(self.known_graph.num_nodes, np.int32)
        find_similar_rows(*content, known, (self.space.sides, self.space.target_sides), sources, marks, *similar)
        return similar


def prepare_content(
    projection: NodeFeatureProjection | None, graph: Graph, space: CandidatePairSpace
) -> tuple[Float32Array, Int32Array] | None:
    """In a large graph, only the nodes of lowest degree are searched, since paths reach the others."""
    if projection is None or (encoded := projection.encode_nodes(graph)) is None:
        return None
    pool = sort_targets(np.isin(space.sides, space.target_sides), -graph.degrees())
    vectors = normalize_l2(np.array(encoded.reduced - encoded.reduced.mean(axis=0), np.float32, order="C"))
    return vectors, np.sort(pool[: CONTENT_PAIR_BUDGET // graph.num_nodes + 1])
