"""`PackedArcs`: arcs packed into one integer each, and multithreaded sorting of those in little temporary memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, pairwise, starmap
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nodeloom.config.errors import InputError
from nodeloom.runtime.resources import count_cores

Item = TypeVar("Item")
Output = TypeVar("Output")
IntegerArray = NDArray[np.integer[Any]]
WeightArray = NDArray[np.float64]

CHUNK_SIZE = 1 << 15  # a chunk fits in the CPU cache, and needs no full-size temporary array
MIN_ELEMENTS_PER_THREAD = 1 << 20


@dataclass(frozen=True)
class PackedArcs:
    """NumPy sorts integer keys far faster than rows."""

    keys: NDArray[np.int64]  # the bits of source, target and relation, from most to least significant
    weights: WeightArray | None
    node_bits: int
    relation_bits: int

    @classmethod
    def pack(
        cls, sources: IntegerArray, targets: IntegerArray, relations: IntegerArray | None, weights: WeightArray | None
    ) -> Self:
        node_bits = int(max(sources.max(initial=0), targets.max(initial=0))).bit_length()
        relation_bits = 0 if relations is None else int(relations.max(initial=0)).bit_length()
        if 2 * node_bits + relation_bits > 63:
            raise InputError("There are too many relations for this many nodes. Check the `relation` column.")
        keys = sources.astype(np.int64)
        keys <<= node_bits
        keys |= targets
        if relations is not None:
            keys <<= relation_bits
            keys |= relations
        return cls(keys, weights, node_bits, relation_bits)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Append arcs of any bit widths. If only some parts have weights, the others get weights of 1."""
        empty = np.zeros(0, np.int32)
        sources, targets, relations = (
            np.concatenate([empty, *(getattr(part, name) for part in parts)])
            for name in ("sources", "targets", "relations")
        )
        weights = None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate([np.ones(len(part)) if part.weights is None else part.weights for part in parts])
        return cls.pack(sources, targets, relations, weights)

    def filter(self, mask: NDArray[np.bool_]) -> Self:
        return replace(self, keys=self.keys[mask], weights=None if self.weights is None else self.weights[mask])

    def renumber_nodes(self, new_indices: IntegerArray) -> Self:
        relations = self.relations if self.relation_bits else None
        return self.pack(new_indices[self.sources], new_indices[self.targets], relations, self.weights)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def sources(self) -> NDArray[np.int32]:
        return self._extract_field(self.node_bits + self.relation_bits, self.node_bits)

    @property
    def targets(self) -> NDArray[np.int32]:
        return self._extract_field(self.relation_bits, self.node_bits)

    @property
    def relations(self) -> NDArray[np.int32]:
        return self._extract_field(0, self.relation_bits)

    def _extract_field(self, shift: int, bit_count: int) -> NDArray[np.int32]:
        field = np.right_shift(self.keys, shift, out=np.empty(len(self), np.int32), casting="unsafe")
        field &= (1 << bit_count) - 1
        return field

    def compute_indptr(self, node_count: int) -> NDArray[np.int64]:
        """Return the CSR row offsets of sorted arcs."""
        row_keys = np.arange(min(node_count, 1 << self.node_bits)) << (self.node_bits + self.relation_bits)
        offsets = np.searchsorted(self.keys, row_keys)
        return np.pad(offsets, (0, node_count + 1 - len(offsets)), constant_values=len(self))

    def merge_duplicates(self) -> Self:
        """Return the arcs sorted, with duplicates merged and their weights summed."""
        if self.weights is None:
            return replace(self, keys=sort_unique(self.keys.copy()))
        return self.split_duplicates()[0]

    def split_duplicates(self, overwrite: bool = False) -> tuple[Self, Self]:
        """Return `merge_duplicates`, and each row that repeats an earlier one. `overwrite` saves a copy of `keys`."""
        if self.weights is None:
            keys = self.keys if overwrite else self.keys.copy()
            _sort_in_place(keys)
            is_first = mark_run_starts(keys)
            repeats = replace(self, keys=keys[~is_first])
            return replace(self, keys=compact_in_place(keys, is_first)), repeats
        order = argsort_stable(self.keys)  # summing in row order is deterministic
        weights = gather_values(self.weights, order)
        keys = gather_values(self.keys, order, out=order)
        is_first = mark_run_starts(keys)
        duplicates = np.flatnonzero(~is_first)
        repeats = replace(self, keys=keys[duplicates], weights=weights[duplicates])
        weights = compact_in_place(weights, is_first)
        duplicates -= np.arange(1, len(duplicates) + 1)  # now the index of the merged arc
        np.add.at(weights, duplicates, repeats.weights)  # type: ignore[arg-type]
        return replace(self, keys=compact_in_place(keys, is_first), weights=weights), repeats

    def symmetrize(self, by_pair: bool = False) -> tuple[Self, int, int]:
        """Add the reverse of each merged arc. Also count the reciprocal pairs of equal and of unequal weight.

        If all reciprocal pairs have equal weights, each keeps its weight once. Otherwise every pair is summed, or with
        `by_pair` only the unequal ones.
        """
        keys = np.empty(2 * len(self), np.int64)
        reverse_keys = keys[len(self) :]
        loop_count = self._write_reversed_keys(reverse_keys)  # a self-loop is its own reverse, and counts once
        if self.weights is None:
            keys[: len(self)] = self.keys
            symmetric = replace(self, keys=sort_unique(keys))
            return symmetric, (len(keys) - len(symmetric) - loop_count) // 2, 0
        # The sorted reverse arcs occupy the second half of the output, which the merge fills no faster than it reads.
        weights = np.empty(len(keys))
        order = argsort_stable(reverse_keys)
        forward_weights = self.weights
        reverse_weights = gather_values(forward_weights, order, out=weights[len(self) :])
        reverse_keys[:] = gather_values(reverse_keys, order, out=order)
        del order

        def merge_chunk(chunk: tuple[slice, ...]) -> tuple[NDArray[np.int64], WeightArray, IntegerArray]:
            forward, reverse = chunk
            chunk_keys = np.r_[self.keys[forward], reverse_keys[reverse]]
            return _merge_sorted_runs(chunk_keys, np.r_[forward_weights[forward], reverse_weights[reverse]])

        pivots = np.union1d(self.keys[CHUNK_SIZE::CHUNK_SIZE], reverse_keys[CHUNK_SIZE::CHUNK_SIZE])
        runs = self.keys, reverse_keys
        slices = (starmap(slice, pairwise([0, *run.searchsorted(pivots), len(self)])) for run in runs)
        length = 0
        equal_count = 0
        equal_masks = []  # the offset of each chunk, and one bit for each of its arcs
        for new_keys, new_weights, equal_indices in map_in_threads(merge_chunk, zip(*slices, strict=True), len(keys)):
            keys[length : length + len(new_keys)] = new_keys
            weights[length : length + len(new_keys)] = new_weights
            if len(equal_indices):
                is_equal = np.zeros(len(new_keys), np.bool_)
                is_equal[equal_indices] = True
                equal_masks.append((length, np.packbits(is_equal)))
            length += len(new_keys)
            equal_count += len(equal_indices)
        unequal_count = (len(keys) - length - equal_count) // 2
        if unequal_count and not by_pair:
            for offset, bits in equal_masks:
                indices = offset + np.flatnonzero(np.unpackbits(bits))
                equal_arcs = replace(self, keys=keys[indices])
                weights[indices[equal_arcs.sources != equal_arcs.targets]] *= 2
        symmetric = replace(self, keys=keys[:length], weights=weights[:length])
        return symmetric, (equal_count - loop_count) // 2, unequal_count

    def _write_reversed_keys(self, out: NDArray[np.int64]) -> int:
        """Write the key of each arc's reverse to `out`, and return the number of self-loops."""
        loop_count = len(self)
        for chunk in split_into_chunks(len(self)):
            endpoints = self.keys[chunk] >> self.relation_bits
            swap = (endpoints ^ (endpoints >> self.node_bits)) & ((1 << self.node_bits) - 1)
            loop_count -= int(np.count_nonzero(swap))
            np.bitwise_xor(self.keys[chunk], (swap << self.node_bits | swap) << self.relation_bits, out=out[chunk])
        return loop_count


def _merge_sorted_runs(
    keys: NDArray[np.int64], weights: WeightArray
) -> tuple[NDArray[np.int64], WeightArray, IntegerArray]:
    """Merge two sorted runs. A shared key sums unequal weights and keeps equal ones once; also index the latter."""
    order = np.argsort(keys, kind="stable")  # which only has to merge the runs
    keys = keys.take(order, mode="clip")
    weights = weights.take(order, mode="clip")
    is_first = mark_run_starts(keys)
    duplicates = np.flatnonzero(~is_first)
    if not len(duplicates):
        return keys, weights, duplicates
    low, high = np.sort([weights[duplicates - 1], weights[duplicates]], axis=0)
    is_equal = low >= high * (1 - 1e-12)  # sums of the same weights in another order differ by rounding
    weights[duplicates - 1] = high + np.where(is_equal, 0, low)
    duplicates -= np.arange(1, len(duplicates) + 1)  # now the index of the merged arc
    return compact_in_place(keys, is_first), compact_in_place(weights, is_first), duplicates[is_equal]


def split_into_chunks(count: int, size: int = CHUNK_SIZE) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def map_in_threads(function: Callable[[Item], Output], items: Iterable[Item], element_count: int) -> Iterator[Output]:
    """Like `map`, on as many threads as `element_count` elements justify."""
    thread_count = _choose_thread_count(element_count)
    if thread_count == 1:
        yield from map(function, items)
        return
    remaining = iter(items)
    with ThreadPoolExecutor(thread_count) as pool:
        while batch := list(islice(remaining, 16 * thread_count)):  # bounds the number of pending results
            yield from pool.map(function, batch)


def _choose_thread_count(element_count: int) -> int:
    return max(1, min(count_cores(), element_count // MIN_ELEMENTS_PER_THREAD, 8))


def _for_each_chunk(function: Callable[[slice], object], count: int) -> None:
    list(map_in_threads(function, split_into_chunks(count, 8 * CHUNK_SIZE), count))


def _sort_in_place(keys: NDArray[Any]) -> None:
    """Partition `keys` by value, then sort each partition on its own thread."""
    thread_count = _choose_thread_count(len(keys))
    bounds = [len(keys) * thread // thread_count for thread in range(thread_count + 1)]
    for start, stop in pairwise(bounds[:-1]):
        keys[start:].partition(stop - start)
    list(map_in_threads(np.ndarray.sort, (keys[start:stop] for start, stop in pairwise(bounds)), len(keys)))


def sort_unique(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return `np.unique(keys)`, overwriting `keys`."""
    _sort_in_place(keys)
    return compact_in_place(keys, mark_run_starts(keys))


def compact_in_place(values: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Return `values[mask]`, overwriting `values`."""
    length = 0
    for chunk in split_into_chunks(len(values)):
        selected = values[chunk] if mask[chunk].all() else values[chunk][mask[chunk]]
        values[length : length + len(selected)] = selected
        length += len(selected)
    return values[:length]


def argsort_stable(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """A radix sort, several times faster than NumPy's: each pass sorts the bits that fit in a word beside the index."""
    order = _argsort_radix_pass(keys, 0)
    bits_per_pass = 64 - len(keys).bit_length()
    for shift in range(bits_per_pass, int(keys.max(initial=1)).bit_length(), bits_per_pass):
        order = gather_values(order, _argsort_radix_pass(gather_values(keys, order), shift))
    return order


def _argsort_radix_pass(keys: NDArray[np.int64], shift: int) -> NDArray[np.int64]:
    index_bits = len(keys).bit_length()
    packed = np.empty(len(keys), np.int64)

    def pack_chunk(chunk: slice) -> None:
        np.bitwise_or(keys[chunk] >> shift << index_bits, np.arange(chunk.start, chunk.stop), out=packed[chunk])

    _for_each_chunk(pack_chunk, len(keys))
    _sort_in_place(packed.view(np.uint64))
    packed &= (1 << index_bits) - 1
    return packed


def gather_values(values: NDArray[Any], order: NDArray[np.int64], out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Return `values[order]`. `out` may alias `order`, since each chunk is read before it is written."""
    result = np.empty(len(order), values.dtype) if out is None else out
    _for_each_chunk(lambda chunk: np.copyto(result[chunk], values.take(order[chunk], mode="clip")), len(order))
    return result


def mark_run_starts(keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    is_start = np.ones(len(keys), np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=is_start[1:])
    return is_start
