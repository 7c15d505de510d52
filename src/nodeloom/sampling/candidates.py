"""Candidate targets of sources as padded rows, and the best of them as suggestions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nodeloom.backends.array_types import AnyArray, Int32Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.runtime.context import RunContext, split_range

CHUNK_PAIR_COUNT = 20_000  # whose features fit in the CPU cache


class Suggestions(NamedTuple):
    """A row per source, best first. `PADDING_INDEX` ends the row of a source that has too few candidates."""

    targets: Int32Array
    scores: AnyArray


def select_best_targets(targets: Int32Array, scores: AnyArray, top: int) -> Suggestions:
    """Return the `top` best of each row. Tied targets keep their order."""
    order = np.argsort(np.where(targets == PADDING_INDEX, np.inf, -scores), axis=1, kind="stable")[:, :top]
    return Suggestions(np.take_along_axis(targets, order, 1), np.take_along_axis(scores, order, 1))


def suggest_in_chunks(
    suggest: Callable[[Int32Array], Suggestions], sources: Int32Array, candidate_count: int, context: RunContext | None
) -> Suggestions:
    """Apply `suggest` to chunks of `sources`, on the threads of `context` if there is one and they are several."""
    chunk_count = min(len(sources) * candidate_count // CHUNK_PAIR_COUNT + 1, len(sources))
    if chunk_count <= 1:
        return suggest(sources)
    apply = map if context is None else context.map
    chunks = apply(suggest, [sources[rows] for rows in split_range(len(sources), chunk_count)])
    return Suggestions(*map(np.concatenate, zip(*chunks, strict=True)))
