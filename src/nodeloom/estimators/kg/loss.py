"""The sampled softmax loss of knowledge graph embeddings, and its analytic gradient on the CPU.

Each triple is a query three times, with one column blank. Its answer competes with all others, which a weighted
sample of negatives estimates. Embeddings pay the N3 penalty (Lacroix, Usunier and Obozinski, 2018), and relations are
predicted too (Chen and others, 2021).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int32Array, Int64Array
from nodeloom.backends.kg_operators import expand_spans
from nodeloom.backends.numba import triples as kernels
from nodeloom.config import ComplEx, Decoder
from nodeloom.estimators.kg.scorer import TripleScorer, compute_query_vectors
from nodeloom.graph.triples import ENTITY_COLUMNS, RELATION, TARGET, TripleIndex, Triples, get_other_columns
from nodeloom.runtime.context import RunContext
from nodeloom.sampling.negatives import NegativeSampler

ANSWERS_PER_QUERY = 4
MAX_QUERY_REPEATS = 256
MULTIPLY_ADDS_PER_THREAD = 2**26  # in one matrix product


@dataclass(frozen=True)
class QueryBatch:
    """Queries with the same blank column. Triples with the same query share its products with the negatives."""

    index: TripleIndex
    spans: Int64Array  # of each query's answers in `index`
    known_spans: Int64Array  # of all its true answers, which are never negatives, in the loss's index
    weight: float

    @classmethod
    def from_index(cls, index: TripleIndex, known_index: TripleIndex, weight: float) -> Self:
        """A query with many answers is repeated with a few of them each, so that it is not one huge step."""
        starts, stops = index.find_spans(index.triples).T
        sizes = np.maximum(ANSWERS_PER_QUERY, (stops - starts) // MAX_QUERY_REPEATS)
        firsts = np.flatnonzero((np.arange(len(starts)) - starts) % sizes == 0)
        spans = np.column_stack([firsts, np.minimum(firsts + sizes[firsts], stops[firsts])])
        return cls(index, spans, known_index.find_spans(index.triples[firsts]), weight)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: slice | Int64Array) -> Self:
        return replace(self, spans=self.spans[rows], known_spans=self.known_spans[rows])

    def get_shard(self, index: int, count: int) -> Self:
        return self[len(self) * index // count : len(self) * (index + 1) // count]


class Negatives(NamedTuple):
    offset: int  # of the first among a step's rows
    vectors: Float32Array
    log_weights: Float32Array


class SampledSoftmaxLoss:
    """The loss over one table, which has the entities' rows first and then the relations'."""

    def __init__(self, triples: Triples, entity_count: int, self_loop_penalties: Float32Array, method: Decoder) -> None:
        self.entity_count = entity_count
        self.self_loop_penalties = self_loop_penalties
        self.method = method
        self.is_complex = isinstance(method, ComplEx)
        self.indexes = self.build_indexes(triples)
        rows = self.indexes[0].triples
        self.entity_sampler = NegativeSampler(rows[:, ENTITY_COLUMNS], method.negatives)
        self.relation_sampler = NegativeSampler(rows[:, RELATION], method.negatives)
        self.positions = np.full(entity_count + len(self_loop_penalties), -1, np.int32)  # among a step's rows, or -1

    def build_indexes(self, triples: Triples) -> list[TripleIndex]:
        rows = triples + np.array([0, self.entity_count, 0], np.int32)
        return [TripleIndex.from_triples(rows, column) for column in range(3)]

    def build_queries(self, triples: Triples | None = None, weight: float = 1) -> list[QueryBatch]:
        """Return the queries of some of the loss's triples, by default of all."""
        indexes = self.indexes if triples is None else self.build_indexes(triples)
        weights = weight, weight * self.method.relation_loss, weight
        columns = zip(indexes, self.indexes, weights, strict=True)
        return [QueryBatch.from_index(index, known_index, weight) for index, known_index, weight in columns if weight]

    def create_scorer(self, table: Float32Array) -> TripleScorer:
        entities, relations = np.split(table, [self.entity_count])
        return TripleScorer(entities, relations, self.is_complex, self.self_loop_penalties)

    def compute_gradients(
        self, table: Float32Array, batches: list[QueryBatch], rng: np.random.Generator, context: RunContext
    ) -> tuple[Int32Array, Float32Array, float]:
        """Return the distinct rows that a step uses, their gradients, and the summed loss without the N3 penalty."""
        samples = [self.entity_sampler.sample(rng), self.relation_sampler.sample(rng)]
        negatives = [
            Negatives(offset, table[rows], log_weights)
            for offset, (rows, log_weights) in zip((0, len(samples[0][0])), samples, strict=True)
        ]
        negative_rows = np.concatenate([rows for rows, _ in samples])
        positive_rows = [batch.index.triples[expand_spans(batch.spans)].ravel() for batch in batches]
        rows = np.concatenate([negative_rows, np.setdiff1d(np.concatenate(positive_rows), negative_rows)])
        self.positions[rows] = np.arange(len(rows))
        occurrences = np.zeros(len(rows))
        for batch, batch_rows in zip(batches, positive_rows, strict=True):
            if batch.index.column != RELATION:
                occurrences += batch.weight * np.bincount(self.positions[batch_rows], minlength=len(rows))

        def compute_shard(shard_index: int) -> tuple[Float32Array, float]:
            gradients = np.zeros((len(rows), table.shape[1]), table.dtype)
            shards = filter(len, (batch.get_shard(shard_index, shard_count) for batch in batches))
            return gradients, sum(self.add_gradients(table, shard, negatives, gradients) for shard in shards)

        workload = sum(map(len, batches)) * len(negatives[0].vectors) * table.shape[1]
        shard_count = min(context.thread_count, 1 + workload // MULTIPLY_ADDS_PER_THREAD)
        results = context.map(compute_shard, range(shard_count)) if shard_count > 1 else [compute_shard(0)]
        self.positions[rows] = -1
        gradients = results[0][0]
        for shard_gradients, _ in results[1:]:
            gradients += shard_gradients
        kernels.add_n3_gradient(gradients, table, rows, self.method.weight_decay * occurrences, self.is_complex)
        return rows, gradients, sum(loss for _, loss in results)

    def add_gradients(
        self, table: Float32Array, batch: QueryBatch, samples: list[Negatives], gradients: Float32Array
    ) -> float:
        """Add the batch's gradient to `gradients`, in three matrix products, and return its loss."""
        column = batch.index.column
        negatives = samples[1 if column == RELATION else 0]
        queries = batch.index.triples[batch.spans[:, 0]]
        embeddings = {other: table[queries[:, other]] for other in get_other_columns(column)}
        vectors = compute_query_vectors(embeddings, column, self.is_complex)
        scores = vectors @ negatives.vectors.T
        scores += negatives.log_weights
        if column != RELATION:
            anchors = self.positions[queries[:, TARGET - column]]
            self_loops = np.flatnonzero(anchors < len(negatives.vectors))
            penalties = self.self_loop_penalties[queries[self_loops, RELATION] - self.entity_count]
            scores[self_loops, anchors[self_loops]] -= penalties
        known_answers = self.indexes[column].answers
        kernels.mask_known_answers(scores, known_answers, batch.known_spans, self.positions, negatives.offset)
        answers = batch.index.answers, batch.spans, np.diff(batch.known_spans).ravel(), self.positions
        query_gradients = np.zeros_like(vectors)
        # This replaces `scores` by their gradients.
        loss = kernels.compute_softmax_loss(
            scores, scores.max(axis=1), vectors, table, *answers, batch.weight, query_gradients, gradients
        )
        query_gradients += scores @ negatives.vectors
        negative_gradients = gradients[negatives.offset : negatives.offset + len(negatives.vectors)]
        negative_gradients += scores.T @ vectors
        for other in get_other_columns(column):
            values = compute_query_vectors({**embeddings, column: query_gradients}, other, self.is_complex)
            kernels.scatter_add_rows(gradients, self.positions[queries[:, other]], values)
        return loss
