"""`EventIndex`: reductions over the rows of a key that are strictly earlier than a cutoff time."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nodeloom.backends.array_types import AnyArray


class EventRanges(NamedTuple):
    """For each query, its rows are `EventIndex.order[start:stop]`, oldest first."""

    starts: AnyArray
    stops: AnyArray

    @property
    def counts(self) -> AnyArray:
        return np.asarray(self.stops - self.starts)

    def keep_latest(self, count: int) -> "EventRanges":
        return EventRanges(np.maximum(self.starts, self.stops - count), self.stops)


class EventIndex:
    """Sorts rows by key, then time, then position. Time is O((rows + queries) log rows), and memory is linear.

    A result is computed from its own rows alone, so no other row changes it even by rounding.

    Args:
        keys: A non-negative integer for each row, such as a node index or a packed pair.
        times: The time of each row, or None if every query sees every row. NaN is later than any cutoff.
    """

    def __init__(self, keys: AnyArray, times: AnyArray | None = None) -> None:
        row_count = len(keys)
        self.stride = row_count + 1
        self.distinct_keys = None
        if int(keys.max(initial=0)) >= 2**62 // self.stride:
            self.distinct_keys, keys = np.unique(keys, return_inverse=True)
        time_order = None if times is None else np.argsort(times, kind="stable")
        self.sorted_times = None if times is None else times[time_order]
        self.codes = (keys if time_order is None else keys[time_order]).astype(np.int64) * self.stride
        self.codes += np.arange(row_count)
        self.codes.sort()
        ranks = self.codes % self.stride
        self.order = (ranks if time_order is None else time_order[ranks]).astype(get_index_type(row_count))

    def find_ranges(self, keys: AnyArray, cutoffs: AnyArray | None = None) -> EventRanges:
        """Return the rows of each of `keys` before its cutoff. A cutoff of NaN, or no `cutoffs`, selects them all."""
        if self.distinct_keys is not None:
            positions = self.distinct_keys.searchsorted(keys).clip(max=len(self.distinct_keys) - 1)
            keys = np.where(self.distinct_keys[positions] == keys, positions, -1)
        codes = np.minimum(keys.astype(np.int64), 2**62 // self.stride) * self.stride
        if cutoffs is None or self.sorted_times is None:
            codes += self.stride - 1
        else:
            codes += np.where(np.isnan(cutoffs), self.stride - 1, search_sorted(self.sorted_times, cutoffs))
        order = np.argsort(codes)  # searches in ascending order stay in the CPU cache
        codes = codes[order]
        starts, stops = np.empty((2, len(codes)), self.order.dtype)
        starts[order] = self.codes.searchsorted(codes - codes % self.stride)
        stops[order] = self.codes.searchsorted(codes)
        return EventRanges(starts, stops)

    def scan_values(self, ufunc: np.ufunc, values: AnyArray) -> AnyArray:
        """Return the running `ufunc` of each key's `values`, which are in row order, to be read at `locate_ends`."""
        padded_rows, _, buckets = self._layout
        scan = np.append(values, 0).astype(np.float64, copy=False).take(padded_rows)
        for bucket, width in buckets:
            matrix = scan[bucket].reshape(-1, width)
            ufunc.accumulate(matrix, axis=1, out=matrix)
        return scan

    def locate_ends(self, ranges: EventRanges) -> AnyArray:
        """Return the position in a scan of each range's last row, or -1, a spare position, for an empty range."""
        return np.asarray(self._layout[1][np.where(ranges.stops > ranges.starts, ranges.stops - 1, -1)])

    def reduce_values(self, ufunc: np.ufunc, values: AnyArray, ranges: EventRanges, empty: float = np.nan) -> AnyArray:
        """Reduce `values` over each of the `ranges` of `find_ranges`, such as with `np.fmax`, which skips NaN."""
        scan = self.scan_values(ufunc, values)
        scan[-1] = empty
        return scan[self.locate_ends(ranges)]

    def sum_values(self, values: AnyArray, ranges: EventRanges) -> AnyArray:
        """Return the sum of `values` over any `ranges`, also those that skip a key's oldest rows."""
        if not len(ranges.starts):
            return np.zeros(0)
        scan = self.scan_values(np.add, values)
        sums = scan[self.locate_ends(ranges)]
        is_inner = np.append(~self._is_first, False)[ranges.starts] & (ranges.stops > ranges.starts)
        sums[is_inner] -= scan[self._layout[1][ranges.starts[is_inner] - 1]]
        return sums

    def get_last_rows(self, ranges: EventRanges, offset: int = 0) -> AnyArray:
        """Return the latest row of each range, or the one `offset` before it, or -1 if there is none."""
        positions = ranges.stops - 1 - offset
        return np.append(self.order, -1)[np.where(positions >= ranges.starts, positions, -1)]

    def expand_ranges(self, ranges: EventRanges) -> tuple[AnyArray, AnyArray]:
        """Return the query and the row of every member of `ranges`, sorted by query."""
        counts = ranges.counts
        queries = np.repeat(np.arange(len(counts), dtype=get_index_type(len(counts))), counts)
        return queries, self.order[np.arange(len(queries)) + (ranges.stops - counts.cumsum())[queries]]

    def mark_first_occurrences(self, values: AnyArray) -> AnyArray:
        """Return whether each row is its key's earliest with that non-negative integer value. Sums count them."""
        groups = np.cumsum(self._is_first, dtype=np.int64)
        pairs = EventIndex(groups * (int(values.max(initial=0)) + 1) + values[self.order])
        is_first = np.zeros(len(values), bool)
        is_first[self.order[pairs.order[pairs._is_first]]] = True
        return is_first

    @cached_property
    def _is_first(self) -> AnyArray:
        return np.asarray(np.diff(self.codes // self.stride, prepend=-1) != 0)

    @cached_property
    def _layout(self) -> tuple[AnyArray, AnyArray, list[tuple[slice, int]]]:
        """Pad each key's rows to a width of 2ⁿ or 3·2ⁿ, so that keys of equal width form a matrix for NumPy to scan.

        Return the row at each padded position, the padded position of each of `order`, and each matrix.
        """
        row_count = len(self.order)
        starts = np.flatnonzero(self._is_first)
        counts = np.diff(starts, append=row_count)
        widths = np.sort(np.outer([2, 3], 2 ** np.arange(40)), axis=None) // 2
        levels = widths.searchsorted(counts).astype(np.uint8)
        by_level = np.argsort(levels, kind="stable")
        offsets = np.empty_like(starts)
        offsets[by_level] = widths[levels[by_level]].cumsum() - widths[levels[by_level]]
        sizes = np.bincount(levels, minlength=len(widths)) * widths
        index_type = get_index_type(int(sizes.sum()))
        positions = np.append(np.arange(row_count) + np.repeat(offsets - starts, counts), -1).astype(index_type)
        padded_rows = np.full(sizes.sum() + 1, row_count, index_type)
        padded_rows[positions[:-1]] = self.order
        bounds = zip(sizes.cumsum().tolist(), sizes.tolist(), widths.tolist(), strict=True)
        buckets = [(slice(stop - size, stop), width) for stop, size, width in bounds if size and width > 1]
        return padded_rows, positions, buckets


def get_index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 - 1 else np.int64


def search_sorted(sorted_values: AnyArray, queries: AnyArray) -> AnyArray:
    """Return `sorted_values.searchsorted(queries)`, several times faster for many queries in random order."""
    order = np.argsort(queries)
    positions = np.empty(len(queries), np.int64)
    positions[order] = sorted_values.searchsorted(queries[order])
    return positions
