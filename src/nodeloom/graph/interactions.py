"""`Interactions`: the rows of the edge table that `links` predicts, with their times and strengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nodeloom.graph import Graph
from nodeloom.graph.edge_ratings import MIN_POSITIVE_STRENGTH, RatingScale
from nodeloom.graph.pairs import Mask, Pairs, PairSet
from nodeloom.graph.stores import EdgeStore

MIN_REPEAT_FRACTION = 0.01  # of the rows. Fewer are taken as duplicates or as revised ratings.


@dataclass(frozen=True, eq=False)
class Interactions:
    """Rows in input order and in their listed direction, with repeats and self-loops."""

    pairs: Pairs
    times: NDArray[np.float64] | None  # NaN for a blank cell
    strengths: NDArray[np.float32]  # how much each row counts as a positive, from 0 to 1

    @classmethod
    def from_store(cls, graph: Graph, store: EdgeStore, scale: RatingScale | None) -> Self:
        strengths = np.ones(store.num_rows, np.float32) if scale is None else scale.compute_strengths(graph, store)
        return cls(np.column_stack([store.sources, store.targets]), store.times, strengths)

    @classmethod
    def from_pairs(cls, pairs: Pairs, times: NDArray[np.float64] | None = None) -> Self:
        return cls(pairs, times, np.ones(len(pairs), np.float32))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """A part without times gets NaN if another has them."""
        times = None
        if any(part.times is not None for part in parts):
            times = np.concatenate([np.full(len(part), np.nan) if part.times is None else part.times for part in parts])
        pairs = np.concatenate([part.pairs for part in parts])
        return cls(pairs, times, np.concatenate([part.strengths for part in parts]))

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def is_positive(self) -> Mask:
        return self.strengths >= MIN_POSITIVE_STRENGTH

    @property
    def is_temporal(self) -> bool:
        """Whether some row is later than another."""
        return self.times is not None and bool((self.times > np.fmin.reduce(self.times, initial=np.inf)).any())

    def select_rows(self, rows: Any) -> Self:
        """`rows` is a mask, a slice or indices."""
        return type(self)(self.pairs[rows], None if self.times is None else self.times[rows], self.strengths[rows])

    def has_repeats(self, directed: bool) -> bool:
        """Return whether pairs recur at later times. Rows with the same pair and time count once."""
        if self.times is None:
            return False
        pair_set = PairSet(self.pairs, directed)
        if len(pair_set) == len(self):
            return False
        indices = pair_set.find_indices(self.pairs)
        first_times = np.full(len(pair_set), np.inf)
        np.fmin.at(first_times, indices, self.times)
        return bool(np.mean(self.times > first_times[indices]) >= MIN_REPEAT_FRACTION)


def get_link_store(graph: Graph, edge_type: str | None) -> EdgeStore:
    """Return the store of `edge_type`, or for None the only store of a graph without types."""
    return next(graph.iter_edge_stores()) if edge_type is None else graph.get_edge_store(edge_type)


def find_latest_rows(times: NDArray[np.float64], fraction: float) -> Mask:
    """Return about the latest `fraction` of the rows. Equal times stay together, and the earliest are never chosen."""
    distinct_times, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    if len(distinct_times) < 2:
        return np.zeros(len(times), np.bool_)
    later_counts = counts.sum() - counts.cumsum()[:-1]
    return np.asarray(times > distinct_times[np.abs(later_counts - fraction * counts.sum()).argmin()])
