"""Random initial embedding tables, and the learning rate scale of each row."""

from collections.abc import Callable

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.backends.numba.sgd_queue import EmbeddingTables
from nodeloom.backends.numba.sgd_tile import TILE_INPUTS, WIDTH_ALIGNMENT
from nodeloom.runtime.context import RandomStream, RunContext, split_range

INITIAL_NORM = 0.2  # of a random output row
INITIAL_SHARED_NORM = 0.03  # where the outputs are also the embeddings, since some initial noise remains in them
MAX_LEARNING_RATE_SCALE = 3

TableAllocator = Callable[[int, int], Float32Array]  # zeros of shape (row_count, width)


def get_padded_width(dimensions: int, alignment: int | None = None) -> int:
    """Round up to a multiple of `alignment`, by default the one that this processor's kernels need."""
    return dimensions + -dimensions % (alignment or WIDTH_ALIGNMENT)


def split_into_row_blocks(table: Float32Array) -> list[slice]:
    """Return row ranges that fit in cache, independent of the thread count."""
    return split_range(len(table), min(len(table), 1 + table.size // 2**18))


def fill_uniform(table: Float32Array, dimensions: int, norm: float, context: RunContext) -> None:
    """Fill the first `dimensions` columns with random rows of about `norm`, and the others with zeros."""

    def fill_block(index: int, rows: slice) -> None:
        block = context.create_rng(RandomStream.TABLES, index).random(dtype=np.float32, out=table[rows])
        block -= 0.5
        block *= norm * (12 / dimensions) ** 0.5
        block[:, dimensions:] = 0

    blocks = split_into_row_blocks(table)
    context.map(fill_block, range(len(blocks)), blocks)


def create_random_tables(
    context: RunContext, allocate: TableAllocator, dimensions: int, input_uses: AnyArray, output_uses: AnyArray | None
) -> EmbeddingTables:
    """Return zero inputs and random outputs, so that no initial noise remains in the embeddings.

    The `uses` are the frequencies with which rows are trained. Without `output_uses`, one table serves as both.
    Columns beyond `dimensions` are zero, and training keeps them so.
    """
    outputs = allocate(len(input_uses), get_padded_width(dimensions))
    fill_uniform(outputs, dimensions, INITIAL_SHARED_NORM if output_uses is None else INITIAL_NORM, context)
    if output_uses is None:
        outputs[input_uses == 0] = 0
    inputs = outputs if output_uses is None else allocate(*outputs.shape)
    return EmbeddingTables(inputs, outputs, *compute_table_scales(input_uses, output_uses))


def compute_table_scales(input_uses: AnyArray, output_uses: AnyArray | None) -> tuple[Float32Array, Float32Array]:
    input_scales = compute_learning_rate_scales(input_uses, input_uses)
    return input_scales, input_scales if output_uses is None else compute_learning_rate_scales(output_uses, input_uses)


def compute_learning_rate_scales(uses: AnyArray, input_uses: AnyArray) -> Float32Array:
    """Scale by the inverse square root of frequency, as Adagrad would: hubs stay stable and rare nodes still learn.

    A very frequent row occurs several times in a tile and sums those steps, so its scale is reduced further.
    """
    fractions = uses / input_uses.sum()
    relative_uses = np.maximum(fractions * np.count_nonzero(input_uses), MAX_LEARNING_RATE_SCALE**-2)
    return np.asarray(relative_uses**-0.5 / (1 + 2 * TILE_INPUTS * fractions), np.float32)
