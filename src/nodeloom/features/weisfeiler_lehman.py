"""Weisfeiler-Lehman subtree features (Shervashidze and others, 2011): counts of the small neighborhoods in a graph.

A color is a hash in plain integer arithmetic, so it is the same in every process, release and collection.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from nodeloom.backends.array_types import Float32Array, Int32Array, Int64Array
from nodeloom.features.graph_inputs import GraphInputs

Colors = NDArray[np.uint64]

ITERATION_COUNT = 3
MAX_DISCRETE_VALUES = 16  # a column with more distinct values in a sample is continuous, and gives no color
SAMPLE_ROW_COUNT = 50_000
MAX_COLORS = 1024  # per level
HASHED_ITERATION_COUNT = 4
HASH_BIN_COUNT = 2**17


def hash_splitmix64(values: Colors) -> Colors:
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def hash_rows(matrix: Float32Array) -> Colors:
    colors = np.zeros(len(matrix), np.uint64)
    for column in matrix.T:
        colors = hash_splitmix64(colors + np.rint(column * 1024).astype(np.int64).view(np.uint64))
    return colors


def hash_segments(colors: Colors, indptr: Int64Array) -> Colors:
    """Return an order-independent hash of each segment."""
    return np.diff(np.insert(hash_splitmix64(colors).cumsum(), 0, 0)[indptr])


def refine_colors(inputs: GraphInputs, colors: Colors, arc_colors: Colors) -> Colors:
    """One iteration: hash each node's color with those of its neighbors and of the arcs to them."""
    refined = hash_splitmix64(colors) + hash_segments(colors[inputs.sources] + arc_colors, inputs.indptr)
    if inputs.directed:
        np.add.at(refined, inputs.sources, hash_splitmix64(~(colors[inputs.targets] + arc_colors)))
    return hash_splitmix64(refined)


def compute_arc_colors(inputs: GraphInputs, features: Float32Array) -> Colors:
    colors = hash_splitmix64(hash_rows(features))  # one more hash than a node, or the two could swap types undetected
    return colors if inputs.relations is None else hash_splitmix64(colors + inputs.relations.astype(np.uint64))


@dataclass(frozen=True, eq=False)
class WLVocabulary:
    """The feature columns that give the initial colors, and the most frequent colors of each level."""

    node_columns: Int64Array
    edge_columns: Int64Array
    frequent_colors: tuple[Int64Array, ...] = ()

    @classmethod
    def select_columns(cls, inputs: GraphInputs) -> Self:
        """Return a vocabulary without frequent colors."""
        return cls(find_discrete_columns(inputs.node_features), find_discrete_columns(inputs.edge_features))

    @classmethod
    def fit(cls, inputs: GraphInputs) -> Self:
        vocabulary = cls.select_columns(inputs)
        levels = vocabulary.iter_occurrences(inputs)
        return replace(vocabulary, frequent_colors=tuple(select_frequent_colors(*level) for level in levels))

    def iter_occurrences(
        self, inputs: GraphInputs, iteration_count: int = ITERATION_COUNT
    ) -> Iterator[tuple[Int32Array, Int64Array]]:
        """Yield graph indices and colors by level: of nodes and sparse entries, of edges, and of each iteration."""
        sparse = inputs.sparse_features
        entry_counts = np.diff(sparse.indptr)
        colors = hash_rows(inputs.node_features[:, self.node_columns])
        graph_indices = np.r_[inputs.graph_indices, inputs.graph_indices.repeat(entry_counts)]
        yield graph_indices, np.r_[colors.view(np.int64), sparse.indices + 1]
        # A few sparse entries are categories. Many are a text, which would give each node a unique color.
        colors += np.where(entry_counts <= 2, hash_segments(sparse.indices.astype(np.uint64), sparse.indptr), 0)
        arc_colors = compute_arc_colors(inputs, inputs.edge_features[:, self.edge_columns])
        yield compute_edge_occurrences(inputs, colors, arc_colors)
        for _ in range(iteration_count):
            colors = refine_colors(inputs, colors, arc_colors)
            yield inputs.graph_indices, colors.view(np.int64)

    def count_colors(self, inputs: GraphInputs) -> tuple[csr_array, ...]:
        """Return counts `[graphs, frequent colors + 1]` for each level. The last column counts all other colors."""
        matrices = []
        for frequent, (graph_indices, colors) in zip(self.frequent_colors, self.iter_occurrences(inputs), strict=True):
            columns = frequent.searchsorted(colors)
            columns[np.r_[frequent, 0][columns] != colors] = len(frequent)
            entries = np.ones(len(colors), np.float32), (graph_indices, columns.astype(np.int32))
            matrices.append(csr_array(entries, (len(inputs), len(frequent) + 1)))
        return tuple(matrices)

    def hash_all_colors(self, inputs: GraphInputs) -> csr_array:
        """Return unit rows `[graphs, HASH_BIN_COUNT]` with an entry for the first, second, ... occurrence of a color.

        Up to collisions, their products are the normalized optimal assignment kernel of the iterations.
        """
        matrix = csr_array((len(inputs), HASH_BIN_COUNT), dtype=np.float32)
        for graph_indices, colors in islice(self.iter_occurrences(inputs, HASHED_ITERATION_COUNT), 2, None):
            keys = np.sort((graph_indices.astype(np.int64) << 32) | (colors & (2**32 - 1)))
            positions = np.arange(len(keys))
            ranks = positions - np.maximum.accumulate(positions * (np.diff(keys, prepend=-1) != 0))
            bins = hash_splitmix64((keys << 32 | ranks).view(np.uint64)) % np.uint64(HASH_BIN_COUNT)
            matrix += csr_array((np.ones(len(keys), np.float32), (graph_indices, bins.astype(np.int32))), matrix.shape)
        norms = np.sqrt(matrix.power(2).sum(axis=1))
        matrix.data /= norms.repeat(np.diff(matrix.indptr))
        return matrix


def compute_edge_occurrences(inputs: GraphInputs, colors: Colors, arc_colors: Colors) -> tuple[Int32Array, Int64Array]:
    """Color each edge with its endpoints. A directed edge also counts without its direction, which may be arbitrary."""
    sources = colors[inputs.sources]
    targets = colors[inputs.targets]
    graph_indices = inputs.graph_indices[inputs.sources]
    undirected = hash_splitmix64(hash_splitmix64(sources) + hash_splitmix64(targets) + hash_splitmix64(arc_colors))
    if inputs.directed:
        directed = hash_splitmix64(hash_splitmix64(sources + arc_colors) + targets)
        return np.tile(graph_indices, 2), np.concatenate([undirected, directed]).view(np.int64)
    is_canonical = inputs.sources <= inputs.targets
    return graph_indices[is_canonical], undirected[is_canonical].view(np.int64)


def find_discrete_columns(matrix: Float32Array) -> Int64Array:
    sample = matrix[:: 1 + len(matrix) // SAMPLE_ROW_COUNT]
    return np.flatnonzero([len(np.unique(column)) <= MAX_DISCRETE_VALUES for column in sample.T])


def select_frequent_colors(graph_indices: Int32Array, colors: Int64Array) -> Int64Array:
    """Return, sorted, the colors that occur in the most graphs, and in at least two."""
    if not len(colors):
        return colors
    distinct, codes = np.unique(colors, return_inverse=True)
    graph_counts = np.diff(csr_array((np.ones(len(colors), np.bool_), (codes, graph_indices))).indptr)
    top = np.argsort(-graph_counts, kind="stable")[:MAX_COLORS]
    return np.sort(distinct[top[graph_counts[top] > 1]])
