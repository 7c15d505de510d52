"""`SampledSoftmaxLoss` on a GPU, with the same random numbers, in padded shapes that a CUDA graph can capture.

No operation synchronizes, and the only atomic additions are of integers, so a seed fixes every byte.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodeloom.backends.array_types import AnyArray
from nodeloom.backends.device import upload_array, upload_cached
from nodeloom.backends.kg_operators import expand_spans
from nodeloom.backends.numba.triples import MASKED_SCORE
from nodeloom.estimators.kg.loss import QueryBatch, SampledSoftmaxLoss
from nodeloom.graph.triples import RELATION, TARGET, get_other_columns
from nodeloom.sampling.negatives import NegativeSampler

FIXED_POINT_SCALE = 2.0**36  # of the int64 gradient sums, which then range to 2**27
MIN_PADDING_STEP = 32
# Columns: the two given rows, the row whose self-loop is penalized or −1, and the first key of the known answers.
QUERY_PADDING = 0, 0, -1, 0
# Columns: the sign of the first row's imaginary part, the self-loop penalty, the loss weight and the N3 weight.
QUERY_VALUE_PADDING = 1.0, 0.0, 0.0, 0.0
# Columns: the row and the query's index; then the log importance weight, the loss weight and the N3 weight.
ANSWER_PADDING = 0, 0
ANSWER_VALUE_PADDING = MASKED_SCORE, 0.0, 0.0
ARRAYS_PER_GROUP = 6


class CudaSoftmaxLoss:
    """A step has two groups of queries, which share their negatives: those for entities and those for relations."""

    def __init__(self, loss: SampledSoftmaxLoss, device: torch.device) -> None:
        self.loss = loss
        self.device = device
        self.row_count = len(loss.positions)
        self.samplers = [loss.entity_sampler, loss.relation_sampler]
        keys = [self.encode_queries(i.column, i.keys.searchsorted(i.keys)) + i.answers for i in loss.indexes]
        self.known_keys = upload_array(np.concatenate(keys), device).sort().values
        self.slots = torch.zeros(self.row_count, dtype=torch.int64, device=device)

    def encode_queries(self, column: int, first_answers: AnyArray) -> AnyArray:
        """Identify queries by the index of their first known answer. Adding an answer's row gives a triple's key."""
        return np.asarray((3 * first_answers + column) * self.row_count)

    def pack_step(self, batches: list[QueryBatch], rng: np.random.Generator) -> list[AnyArray]:
        """Return the arrays that `compute_gradients` takes, `ARRAYS_PER_GROUP` for each group."""
        arrays: list[AnyArray] = []
        for is_relation, sampler in enumerate(self.samplers):
            uniforms = rng.random(sampler.count if len(sampler.rows) > sampler.count else 0)
            uniforms.sort()
            parts = [self.pack_batch(batch) for batch in batches if (batch.index.column == RELATION) == is_relation]
            queries, query_values, counts, answer_rows, answer_values = zip(*parts, strict=True) if parts else [()] * 5
            answer_counts = pad_rows(counts, (0,))[:, 0]
            answer_queries = np.repeat(np.arange(len(answer_counts)), answer_counts)
            answers = np.column_stack([np.concatenate([np.zeros(0, np.int64), *answer_rows]), answer_queries])
            arrays += uniforms, np.concatenate([[0], answer_counts.cumsum()])
            arrays += pad_rows(queries, QUERY_PADDING), pad_rows(query_values, QUERY_VALUE_PADDING)
            arrays += pad_rows((answers,), ANSWER_PADDING), pad_rows(answer_values, ANSWER_VALUE_PADDING)
        return arrays

    def pack_batch(self, batch: QueryBatch) -> tuple[AnyArray, ...]:
        column = batch.index.column
        triples = batch.index.triples[batch.spans[:, 0]]
        counts = batch.spans[:, 1] - batch.spans[:, 0]
        queries = np.full((len(batch), len(QUERY_PADDING)), -1)
        queries[:, :2] = triples[:, get_other_columns(column)]
        queries[:, 3] = self.encode_queries(column, batch.known_spans[:, 0])
        n3_weight = 0 if column == RELATION else 3 * self.loss.method.weight_decay * batch.weight
        query_values = np.outer(counts, [0.0, 0.0, batch.weight, n3_weight])
        query_values[:, 0] = 1 if column == TARGET else -1
        if column != RELATION:
            queries[:, 2] = triples[:, TARGET - column]
            query_values[:, 1] = self.loss.self_loop_penalties[triples[:, RELATION] - self.loss.entity_count]
        answer_rows = batch.index.answers[expand_spans(batch.spans)]
        answer_values = np.full((len(answer_rows), len(ANSWER_VALUE_PADDING)), [0.0, batch.weight, n3_weight])
        answer_values[:, 0] = np.log((batch.known_spans[:, 1] - batch.known_spans[:, 0]) / counts).repeat(counts)
        return queries, query_values, counts[:, None], answer_rows, answer_values

    def compute_gradients(self, table: Tensor, *arrays: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows that a step uses, with repeats, each one's total gradient, and the loss without N3."""
        groups = arrays[:ARRAYS_PER_GROUP], arrays[ARRAYS_PER_GROUP:]
        results = [self.compute_group(table, *pair) for pair in zip(self.samplers, groups, strict=True)]
        row_parts, gradient_parts, losses = zip(*results, strict=True)
        rows = torch.cat(row_parts)
        # Each distinct row gets the index of one of its occurrences. Which one has no effect on the sums.
        self.slots[rows] = torch.arange(len(rows), device=self.device)
        slots = self.slots[rows]
        terms = torch.cat(gradient_parts).mul_(FIXED_POINT_SCALE).long()
        sums = torch.zeros_like(terms).index_add_(0, slots, terms)
        return rows, sums.to(table.dtype)[slots].div_(FIXED_POINT_SCALE), losses[0] + losses[1]

    def compute_dense_gradients(
        self, table: Tensor, batches: list[QueryBatch], rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient of the whole table, and the loss."""
        arrays = [upload_array(array, self.device) for array in self.pack_step(batches, rng)]
        rows, gradients, loss = self.compute_gradients(table, *arrays)
        return torch.zeros_like(table).index_put_((rows,), gradients), loss

    def compute_group(
        self, table: Tensor, sampler: NegativeSampler, arrays: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows of a group's terms, the terms' gradients, and their loss."""
        uniforms, offsets, queries, query_values, answers, answer_values = arrays
        first_rows, second_rows, anchors, key_bases = queries.unbind(1)
        signs, penalties, query_weights, query_n3_weights = query_values.to(table.dtype).tensor_split(4, 1)
        answer_rows, answer_queries = answers.unbind(1)
        answer_log_weights, answer_weights, answer_n3_weights = answer_values.to(table.dtype).tensor_split(3, 1)
        negative_rows, log_weights = self.draw_negatives(sampler, uniforms)
        rows = torch.cat([negative_rows, first_rows, second_rows, answer_rows])
        sizes = [len(negative_rows), len(queries), len(queries), len(answers)]
        embeddings = table[rows]
        negatives, first, second, answer_vectors = torch.split(embeddings, sizes)

        first = self.conjugate(first, signs)
        vectors = self.multiply(first, second)
        scores = torch.addmm(log_weights.to(table.dtype), vectors, negatives.T)
        scores.addcmul_(negative_rows == anchors[:, None], penalties, value=-1)
        keys = key_bases[:, None] + negative_rows
        scores.masked_fill_(self.known_keys[torch.searchsorted(self.known_keys[:-1], keys)] == keys, MASKED_SCORE)

        def reduce_answers(values: Tensor, reduction: str, initial: float) -> Tensor:
            return torch.segment_reduce(values, reduction, offsets=offsets, unsafe=True, initial=initial)

        own_vectors = vectors[answer_queries]
        answer_scores = (answer_vectors * own_vectors).sum(1, keepdim=True)
        logits = answer_scores + answer_log_weights
        maxima = torch.maximum(scores.amax(1, keepdim=True), reduce_answers(logits, "max", MASKED_SCORE))
        answer_maxima = maxima[answer_queries]
        answer_terms = (logits - answer_maxima).exp()
        totals = scores.sub_(maxima).exp_().sum(1, keepdim=True) + reduce_answers(answer_terms, "sum", 0)
        loss = ((totals.log()[answer_queries] + answer_maxima - answer_scores) * answer_weights).sum()

        factors = query_weights / totals
        score_gradients = scores.mul_(factors)
        answer_gradients = answer_terms * factors[answer_queries] - answer_weights
        vector_gradients = reduce_answers(answer_gradients * answer_vectors, "sum", 0).addmm_(
            score_gradients, negatives
        )
        parts = [
            score_gradients.T @ vectors,
            self.conjugate(self.multiply(self.conjugate(second, None), vector_gradients), signs),
            self.multiply(self.conjugate(first, None), vector_gradients),
            answer_gradients * own_vectors,
        ]
        gradients = torch.cat(parts)
        if sampler is self.loss.entity_sampler:
            n3_weights = torch.cat([query_n3_weights, query_n3_weights, answer_n3_weights])
            self.add_n3_gradient(gradients[sizes[0] :], embeddings[sizes[0] :], n3_weights)
        return rows, gradients, loss

    def draw_negatives(self, sampler: NegativeSampler, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows that sorted `uniforms` select, or without any all rows. A repeat has a weight of zero."""
        rows = upload_cached(sampler.rows, self.device)
        if not len(uniforms):
            return rows.long(), uniforms.new_zeros(len(rows))
        indices = torch.searchsorted(upload_cached(sampler.cumulative_probabilities, self.device), uniforms)
        log_weights = upload_cached(sampler.log_weights, self.device)[indices]
        log_weights[1:].masked_fill_(indices[1:] == indices[:-1], MASKED_SCORE)
        return rows[indices].long(), log_weights

    def conjugate(self, rows: Tensor, signs: Tensor | None) -> Tensor:
        """Multiply the imaginary parts by `signs`, `[rows, 1]`, or by −1 if it is None."""
        if not self.loss.is_complex:
            return rows
        out = rows.clone()
        out[:, 1::2].mul_(-1 if signs is None else signs)
        return out

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if not self.loss.is_complex:
            return left * right
        return torch.view_as_real(view_as_complex(left) * view_as_complex(right)).flatten(1)

    def add_n3_gradient(self, gradients: Tensor, embeddings: Tensor, weights: Tensor) -> None:
        shape = len(embeddings), -1, 2 if self.loss.is_complex else 1
        numbers = embeddings.view(shape)
        squares = numbers[..., 0].square()
        if self.loss.is_complex:
            squares.addcmul_(numbers[..., 1], numbers[..., 1])
        gradients.view(shape).addcmul_(numbers, squares.sqrt_().mul_(weights)[..., None])


def view_as_complex(rows: Tensor) -> Tensor:
    return torch.view_as_complex(rows.view(len(rows), -1, 2))


def pad_rows(parts: tuple[AnyArray, ...], padding: tuple[Any, ...]) -> AnyArray:
    """Concatenate `parts` and append rows of `padding`, up to one of four sizes in each doubling, so few graphs."""
    count = sum(map(len, parts))
    step = max(MIN_PADDING_STEP, 2 ** count.bit_length() // 8)
    return np.concatenate([*parts, np.full((step - count % step, len(padding)), padding)])
