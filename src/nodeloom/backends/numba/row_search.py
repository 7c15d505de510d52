"""Binary search within the sorted rows of a CSR layout."""

import numpy as np

from nodeloom.backends.array_types import AnyArray, Int64Array
from nodeloom.backends.numba.jit import inline, kernel


@inline
def search_codes(codes: AnyArray, start: int, stop: int, value: int) -> int:
    """Return the first index in `start:stop` whose code is at least `value`."""
    while start < stop:
        middle = (start + stop) >> 1
        if codes[middle] < value:
            start = middle + 1
        else:
            stop = middle
    return start


@kernel
def fill_row_positions(
    offsets: Int64Array, codes: AnyArray, rows: Int64Array, values: Int64Array, out: Int64Array
) -> None:
    for index in range(len(rows)):
        out[index] = search_codes(codes, offsets[rows[index]], offsets[rows[index] + 1], values[index])


def search_rows(offsets: Int64Array, codes: AnyArray, rows: AnyArray, values: AnyArray) -> Int64Array:
    """Return the index in `codes` at which each of `values` belongs in its row."""
    indices = np.empty(len(rows), np.int64)
    fill_row_positions(offsets, codes, rows.astype(np.int64), values.astype(np.int64), indices)
    return indices
