"""Adagrad on the table rows that each step uses, with a running average of the table over epochs."""

import operator
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, SupportsFloat

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int64Array
from nodeloom.backends.kg_operators import KG_BACKENDS
from nodeloom.backends.numba.triples import apply_adagrad
from nodeloom.config import Decoder
from nodeloom.estimators.kg.loss import QueryBatch, SampledSoftmaxLoss
from nodeloom.graph.triples import Triples, count_entity_degrees
from nodeloom.runtime.context import RandomStream, RunContext, split_range
from nodeloom.runtime.resources import require_memory
from nodeloom.training.trainer import Trainer, TrainingHistory, TrainingState

DEFAULT_LEARNING_RATE = 0.15
INITIAL_STD = 0.01
INITIAL_ACCUMULATOR = 1e-6
MAX_BATCH_SIZE = 1024
MIN_MULTITHREAD_UPDATE_SIZE = 2**19
TABLE_COPY_COUNT = 5  # the table, its accumulator, its average, the best average and a temporary


def initialize_table(
    triples: Triples, entity_count: int, relation_count: int, width: int, context: RunContext
) -> Float32Array:
    """An entity that is in no triple starts at zero, and stays there."""
    table = context.create_rng(RandomStream.TABLES).standard_normal((entity_count + relation_count, width), np.float32)
    table *= INITIAL_STD
    table[:entity_count][count_entity_degrees(triples, entity_count) == 0] = 0
    return table


def require_table_memory(method: Decoder, row_count: int, batch_size: int, copy_count: int = TABLE_COPY_COUNT) -> None:
    step_size = batch_size * (min(method.negatives, row_count) + 8 * method.dimensions)
    hint = f"Decrease `dimensions` (currently {method.dimensions}) or `batch_size`."
    require_memory(4 * (copy_count * row_count * method.dimensions + step_size), hint)


class SparseAdagrad:
    """Updates the `trainable_rows` of `table` in place, on the CPU."""

    def __init__(
        self, table: Float32Array, loss: SampledSoftmaxLoss, trainable_rows: slice | Int64Array, context: RunContext
    ) -> None:
        self.table = table
        self.loss = loss
        self.context = context
        self.trainable_rows = trainable_rows
        self.squares = np.full_like(table, INITIAL_ACCUMULATOR)
        self.average = table.copy()
        self.learning_rates = np.zeros(len(table))
        self.learning_rates[trainable_rows] = loss.method.learning_rate or DEFAULT_LEARNING_RATE

    def run_trainer(
        self, trainer: Trainer, state: TrainingState, queries: list[QueryBatch], validate: Callable[[], Any] | None
    ) -> TrainingHistory:
        steps = partial(self.generate_steps, queries, trainer.steps_per_epoch or 1)
        with KG_BACKENDS.get_backend(self.context.device).translate_errors():
            return trainer.fit(state, steps, operator.call, validate, self.context)

    def generate_steps(
        self, queries: list[QueryBatch], step_count: int, epoch: int
    ) -> Generator[Callable[[], SupportsFloat], None, None]:
        """Yield the steps of an epoch, each of which returns its loss per answer. Then update the average."""
        rng = self.context.create_rng(RandomStream.TRAINING, epoch)
        answers_per_step = float(sum(batch.weight * np.diff(batch.spans).sum() for batch in queries)) / step_count
        shuffled = [batch[rng.permutation(len(batch))] for batch in queries]

        def run_step(step_index: int) -> SupportsFloat:
            return self.take_step(
                [batch.get_shard(step_index, step_count) for batch in shuffled], rng, answers_per_step
            )

        yield from (partial(run_step, step_index) for step_index in range(step_count))
        self.finish_epoch(np.float32(4 / (epoch + 3)))  # late epochs weigh most

    def take_step(self, batches: list[QueryBatch], rng: np.random.Generator, answer_count: float) -> SupportsFloat:
        """Update the rows that `batches` use, and return their loss over `answer_count`."""
        rows, gradients, loss = self.loss.compute_gradients(self.table, batches, rng, self.context)

        def update_rows(chunk: slice) -> None:
            apply_adagrad(self.table, self.squares, rows[chunk], gradients[chunk], self.learning_rates)

        if len(rows) * self.table.shape[1] >= MIN_MULTITHREAD_UPDATE_SIZE:
            self.context.map(update_rows, split_range(len(rows), self.context.thread_count))
        else:
            update_rows(slice(None))
        return float(loss) / answer_count

    def finish_epoch(self, rate: np.float32) -> None:
        """Move the average toward the table by the fraction `rate`."""
        rows = self.trainable_rows
        self.average[rows] += rate * (self.table[rows] - self.average[rows])
