"""`EdgeRows`: the rows of an edge table as arrays, with the indices that edge features share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.event_index import EventIndex, EventRanges

Columns: TypeAlias = Iterator[tuple[str, AnyArray]]  # features by readable name, with one value per row
Scope: TypeAlias = Literal[
    "the source's outgoing edges",
    "the target's incoming edges",
    "the source's incoming edges",
    "the target's outgoing edges",
    "the pair's edges",
    "the reverse pair's edges",
]
SOURCE_OUTGOING: Scope = "the source's outgoing edges"
TARGET_INCOMING: Scope = "the target's incoming edges"
SOURCE_INCOMING: Scope = "the source's incoming edges"
TARGET_OUTGOING: Scope = "the target's outgoing edges"
PAIR: Scope = "the pair's edges"
REVERSE_PAIR: Scope = "the reverse pair's edges"
FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True, eq=False)
class EdgeRows:
    """A *scope* relates each row to others, such as the rows with the same source."""

    sources: AnyArray
    targets: AnyArray
    times: AnyArray | None  # infinite for a blank cell
    node_count: int
    is_bipartite: bool  # no node is both a source and a target, so the opposite scopes are empty

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def scopes(self) -> tuple[Scope, ...]:
        scopes = SOURCE_OUTGOING, TARGET_INCOMING, PAIR
        return scopes if self.is_bipartite else (*scopes, SOURCE_INCOMING, TARGET_OUTGOING, REVERSE_PAIR)

    def pack_pairs(self, sources: AnyArray, targets: AnyArray) -> AnyArray:
        return np.asarray(sources.astype(np.int64) * self.node_count + targets)

    @cached_property
    def pair_indices(self) -> AnyArray:
        """Twice the index of each row's unordered pair, plus 1 if its source is the greater node."""
        keys = self.pack_pairs(np.minimum(self.sources, self.targets), np.maximum(self.sources, self.targets))
        return np.asarray(2 * np.unique(keys, return_inverse=True)[1] + (self.sources > self.targets), np.uint32)

    def get_keys(self, scope: Scope) -> tuple[AnyArray, AnyArray]:
        """Return `(member_keys, query_keys)`: row j is in row i's scope if `member_keys[j] == query_keys[i]`."""
        if scope in (PAIR, REVERSE_PAIR):
            return self.pair_indices, self.pair_indices if scope == PAIR else self.pair_indices ^ 1
        members = self.sources if scope in (SOURCE_OUTGOING, TARGET_OUTGOING) else self.targets
        return members, self.sources if scope in (SOURCE_OUTGOING, SOURCE_INCOMING) else self.targets

    def iter_scope_ranges(
        self, cutoffs: AnyArray | None, mask: AnyArray | None = None
    ) -> Iterator[tuple[Scope, EventIndex, EventRanges]]:
        """Yield each scope's rows before `cutoffs`, among those of `mask`. One index is held in memory at a time."""
        members = slice(None) if mask is None else mask
        for scopes in (PAIR, REVERSE_PAIR), (TARGET_INCOMING, SOURCE_INCOMING), (SOURCE_OUTGOING, TARGET_OUTGOING):
            index = EventIndex(
                self.get_keys(scopes[0])[0][members], None if cutoffs is None else self.get_times()[members]
            )
            for scope in filter(self.scopes.__contains__, scopes):
                yield scope, index, index.find_ranges(self.get_keys(scope)[1], cutoffs)

    def get_times(self) -> AnyArray:
        assert self.times is not None
        return self.times

    def compute_ages(self, earlier_times: AnyArray, earlier_rows: AnyArray) -> AnyArray:
        """Return log(1 + the time since each of `earlier_rows`), which index `earlier_times`, or NaN where it is -1."""
        return np.asarray(np.log1p(self.get_times() - np.append(earlier_times, np.nan)[earlier_rows]))


def compress_columns(columns: Iterable[tuple[str, AnyArray]], count: int) -> dict[str, AnyArray]:
    """Return the first `count` values of each column in half precision, with NaN for a value that is not finite."""
    return {name: compress_values(values[:count]) for name, values in columns}


def compress_values(values: AnyArray) -> AnyArray:
    values = np.asarray(values, np.float32)
    return np.where(np.isfinite(values), values.clip(-FLOAT16_MAX, FLOAT16_MAX), np.nan).astype(np.float16)
