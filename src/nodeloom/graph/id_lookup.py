"""Matching the node ids of a graph with those that a model was trained on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import Int32Array
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.runtime.formatting import format_nonzero_count

UNKNOWN_INDEX = -1


@dataclass(frozen=True, eq=False)
class IdIndex:
    """An immutable map from the text of an id to its index, for many small lookups."""

    initial: dict[str, int]  # shared by all extensions
    added: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_ids(cls, ids: pl.Series) -> Self:
        return cls(dict(zip(ids.cast(pl.String).to_list(), count())))

    def get_index(self, id: str) -> int:
        """Return the index of `id`, or `UNKNOWN_INDEX`."""
        index = self.initial.get(id)
        return self.added.get(id, UNKNOWN_INDEX) if index is None else index

    def append_ids(self, ids: Iterable[str]) -> Self:
        """Return an index in which the new, distinct `ids` come last."""
        added = self.added | dict(zip(ids, count(len(self.initial) + len(self.added))))
        # Each call copies `added`, and a merge copies everything. This bound balances the two.
        return (
            type(self)(self.initial | added) if len(added) > len(self.initial) // 8 else type(self)(self.initial, added)
        )


def lookup_indices(known_ids: pl.Series, ids: pl.Series) -> Int32Array:
    """Return the index of each of `ids` in `known_ids`, compared as text, or `UNKNOWN_INDEX`."""
    indices = np.arange(len(known_ids), dtype=np.int32)
    if known_ids.equals(ids):
        return indices
    if 0 < len(known_ids) < len(ids) and known_ids.equals(
        ids.head(len(known_ids))
    ):  # a grown graph needs no hash table
        added_ids = ids.slice(len(known_ids)).cast(pl.String)
        if not known_ids.cast(pl.String).is_in(added_ids.implode()).any():
            return np.pad(indices, (0, len(added_ids)), constant_values=UNKNOWN_INDEX)
    matches = ids.cast(pl.String).replace_strict(known_ids.cast(pl.String), indices, default=UNKNOWN_INDEX)
    return matches.to_numpy().astype(np.int32)


def lookup_training_indices(known_ids: pl.Series, graph: Graph) -> Int32Array:
    """Return `lookup_indices` for a transductive model, which cannot predict on a graph with no known node."""
    indices = lookup_indices(known_ids, graph.ids)
    if (indices == UNKNOWN_INDEX).all():
        raise InputError(
            f"The model knows none of this graph's nodes: it has ids such as {known_ids.head(3).to_list()}, and the "
            f"graph {graph.ids.head(3).to_list()}. Pass the training graph, with the new edges added. For other "
            'graphs, train a GNN on node features or with `featureless="structural"`.'
        )
    return indices


@dataclass(frozen=True, eq=False)
class TrainingIndices:
    """`lookup_training_indices` for a graph that grows."""

    indices: Int32Array
    absent: dict[str, int]  # the known nodes that the graph lacked at first, and may gain

    @classmethod
    def from_graph(cls, known_ids: pl.Series, graph: Graph) -> Self:
        indices = lookup_training_indices(known_ids, graph)
        is_absent = np.ones(len(known_ids), np.bool_)
        is_absent[indices[indices != UNKNOWN_INDEX]] = False
        absent_ids = known_ids.filter(is_absent).cast(pl.String).to_list()
        return cls(indices, dict(zip(absent_ids, np.flatnonzero(is_absent).tolist(), strict=True)))

    def add_nodes(self, graph: Graph, new_nodes: Int32Array) -> Self:
        """Return the indices of `graph`, which has the earlier nodes in their order and the sorted `new_nodes`."""
        added = np.array([self.absent.get(str(id), UNKNOWN_INDEX) for id in graph.ids[new_nodes]], np.int32)
        return type(self)(np.insert(self.indices, new_nodes - np.arange(len(new_nodes)), added), self.absent)


def describe_new_nodes(known_ids: pl.Series | None, graph: Graph) -> list[str]:
    """Count the new nodes, and the absent known ones, which may mean that the old edges were left out."""
    if known_ids is None:
        return []
    shared_count = int(np.sum(lookup_indices(known_ids, graph.ids) != UNKNOWN_INDEX))
    absent_count = len(known_ids) - shared_count if shared_count else 0
    absent = format_nonzero_count(absent_count, "known node", "absent, whose edges are not used")
    return format_nonzero_count(graph.num_nodes - shared_count, "new node") + absent
