"""Inserting a few rows into a long array."""

from itertools import pairwise

import numpy as np

from nodeloom.backends.array_types import AnyArray

MIN_ROWS_PER_INSERTION = 500  # from which copying slices is faster than the mask that `np.insert` builds


def insert_rows(values: AnyArray, positions: AnyArray, added: AnyArray) -> AnyArray:
    """Return `np.insert(values, positions, added, axis=0)` for ascending `positions`."""
    if len(positions) * MIN_ROWS_PER_INSERTION > len(values):
        return np.insert(values, positions, added, axis=0)
    merged = np.empty((len(values) + len(added), *values.shape[1:]), values.dtype)
    merged[positions + np.arange(len(positions))] = added
    for shift, (start, stop) in enumerate(pairwise([0, *positions.tolist(), len(values)])):
        merged[start + shift : stop + shift] = values[start:stop]
    return merged
