"""Negative sampling: random and hard negative pairs for link prediction, and negatives for a sampled softmax."""

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX, find_nearest_nodes
from nodeloom.graph import Graph
from nodeloom.graph.pairs import Pairs, PairSet, to_unweighted_simple_graph
from nodeloom.runtime.context import RunContext, split_range
from nodeloom.sampling.pair_space import CandidatePairSpace

CHUNK_SOURCE_COUNT = 10_000
RANDOM_NEGATIVES_PER_EDGE = 4
HARD_NEGATIVES_PER_EDGE = 2


class CandidateGenerator:
    """Lists a node's nearest nodes in the undirected `graph`, except its neighbors in `known_graph`.

    They are the candidates for new edges, and the hardest negatives.
    """

    def __init__(self, graph: Graph, known_graph: Graph, space: CandidatePairSpace, is_simple: bool = False) -> None:
        """`is_simple` says that `graph` is undirected already, without repeated arcs or self-loops."""
        self.graph = graph if is_simple else to_unweighted_simple_graph(graph).undirected()
        self.known_graph = known_graph
        self.space = space
        self.nodes_by_degree = space.group_nodes_by_side(self.graph.degrees())

    def find_candidates(self, sources: Int32Array, count: int, context: RunContext | None) -> Int32Array:
        """Return `[sources, count]` targets, with `PADDING_INDEX` only where no other node is left."""
        sources = np.ascontiguousarray(sources)
        targets = np.empty((len(sources), count), np.int32)
        pattern = self.graph.indptr, self.graph.indices
        known_pattern = self.known_graph.indptr, self.known_graph.indices
        sides = self.space.sides, self.space.target_sides, self.nodes_by_degree

        def fill_rows(rows: slice) -> None:
            scores = np.zeros(self.graph.num_nodes + 1, np.float32)
            visited = np.empty(self.graph.num_nodes, np.int32)
            find_nearest_nodes(pattern, known_pattern, *sides, sources[rows], scores, visited, targets[rows])

        if context is None:
            fill_rows(slice(None))
        else:
            context.map(fill_rows, split_range(len(sources), context.thread_count + len(sources) // CHUNK_SOURCE_COUNT))
        return targets


def flatten_candidates(sources: Int32Array, targets: Int32Array) -> Pairs:
    is_candidate = targets != PADDING_INDEX
    return np.column_stack([sources.repeat(is_candidate.sum(axis=1)), targets[is_candidate]])


def add_negative_pairs(
    positives: Pairs, edges: PairSet, hard_pairs: PairSet, space: CandidatePairSpace, rng: np.random.Generator
) -> tuple[Pairs, AnyArray]:
    """Return the positives followed by negatives, and the rate at which each pair would be sampled as a negative.

    Random negatives alone are too easy to teach the order of the best candidates, so `hard_pairs` are oversampled.
    """
    random_pairs, random_rate = space.sample_pairs(RANDOM_NEGATIVES_PER_EDGE * len(positives), rng)
    hard_rate = min(1, HARD_NEGATIVES_PER_EDGE * len(positives) / len(hard_pairs))
    sampled = np.concatenate([random_pairs, hard_pairs.pairs[rng.random(len(hard_pairs)) < hard_rate]])
    pairs = np.concatenate([positives, sampled[~edges.contains(sampled)]])
    return pairs, random_rate + hard_rate * hard_pairs.contains(pairs)


class NegativeSampler:
    """Samples `count` of `rows` with replacement, each in proportion to the square root of its frequency."""

    def __init__(self, rows: Int32Array, count: int) -> None:
        self.rows, frequencies = np.unique(rows, return_counts=True)
        self.count = count
        probabilities = np.sqrt(frequencies) / np.sqrt(frequencies).sum()
        self.cumulative_probabilities = probabilities.cumsum()[:-1]
        self.log_weights = -np.log(1 - (1 - probabilities) ** count).astype(np.float32)

    def sample(self, rng: np.random.Generator) -> tuple[Int32Array, Float32Array]:
        """Return distinct rows, and the log importance weights that make a sum over them unbiased."""
        if len(self.rows) <= self.count:
            return self.rows, np.zeros(len(self.rows), np.float32)
        indices = np.unique(self.cumulative_probabilities.searchsorted(rng.random(self.count)))
        return self.rows[indices], self.log_weights[indices]
