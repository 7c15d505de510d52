"""`PairFeatureTable`: the features of any pair of a graph without times, which follow the graph as it grows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array, Int64Array
from nodeloom.features.node_projection import EncodedNodes
from nodeloom.features.node_rows import STALE_ROW, NodeRows, list_neighbors, mark_stale
from nodeloom.features.pair_similarity import (
    PairFeatureFunction,
    average_neighbor_vectors,
    compare_embeddings,
    list_neighbor_graphs,
    to_unit_norm,
)
from nodeloom.features.pair_topology import (
    PathFinder,
    build_direction_features,
    build_structure_features,
    label_components,
    merge_components,
)
from nodeloom.graph import Graph
from nodeloom.graph.growth import GraphUpdate
from nodeloom.graph.pairs import Pairs, filter_edges
from nodeloom.runtime.context import RunContext, split_range
from nodeloom.runtime.lazy import Lazy

CHUNK_PAIR_COUNT = 250_000
MIN_THREADED_PAIR_COUNT = 2000


class GraphVersion(NamedTuple):
    """What the features of one version of a graph are computed from."""

    graph: Graph
    sides: Int32Array
    get_vectors: Callable[[Int32Array], Float32Array]  # the embeddings of the given nodes
    list_changed_vectors: Callable[[], AnyArray]  # the nodes whose embeddings may differ from the first version's
    encode_nodes: Callable[[], EncodedNodes | None]


class PairFeatures(NamedTuple):
    functions: list[PairFeatureFunction]  # the first column must be a usable link score by itself, within [-1, 1]
    node_ranks: Int64Array  # orders the endpoints of an undirected pair, so that its reverse gets the same row
    tables: list[Float32Array]  # the per-node tables of the first version, in order of creation


@dataclass(frozen=True, eq=False)
class PairFeatureTable:
    """Paths are found per query. Per-node tables are computed once, and patched around the nodes that gain edges."""

    graph: Graph
    components: Int32Array | None  # None if only the embeddings are compared
    base_rows: Int32Array  # each node's index in the first version, or STALE_ROW if it has gained an edge since
    base_tables: list[Float32Array]
    has_self_loops: bool  # tracked, since a search for them reads every arc
    features: Lazy[PairFeatures]

    @classmethod
    def from_graph(
        cls, graph: Graph, sides: Int32Array, vectors: Float32Array, nodes: EncodedNodes | None, uses_topology: bool
    ) -> Self:
        version = GraphVersion(graph, sides, vectors.__getitem__, lambda: np.empty(0, np.int32), lambda: nodes)
        components = label_components(graph) if uses_topology else None
        has_loops = graph.num_self_loops > 0
        features = Lazy(partial(build_pair_features, version, components, None, [], has_loops))
        base_rows = np.arange(graph.num_nodes, dtype=np.int32)
        return cls(graph, components, base_rows, features.get().tables, has_loops, features)

    def add_edges(self, update: GraphUpdate, version: GraphVersion) -> Self:
        components = None if self.components is None else merge_components(self.components, update)
        base_rows = update.grow_array(self.base_rows)
        base_rows[update.touched_nodes] = STALE_ROW
        if update.graph.weights is not None and len(update.graph.edge_stores) > 1:
            base_rows[:] = STALE_ROW  # each table's weights are scaled to a mean of 1 again
        has_loops = self.has_self_loops or bool((update.rows.sources == update.rows.targets).any())
        features = Lazy(partial(build_pair_features, version, components, base_rows, self.base_tables, has_loops))
        return type(self)(update.graph, components, base_rows, self.base_tables, has_loops, features)

    def compute_rows(self, pairs: Pairs) -> Float32Array:
        functions, node_ranks, _ = self.features.get()
        if not self.graph.directed:
            ranks = node_ranks[pairs]
            pairs = np.where(ranks[:, :1] > ranks[:, 1:], pairs[:, ::-1], pairs)
        pairs = np.ascontiguousarray(pairs, np.int32)
        return np.column_stack([function(pairs).astype(np.float32, copy=False) for function in functions])


def build_pair_features(
    version: GraphVersion,
    components: Int32Array | None,
    base_rows: Int32Array | None,
    tables: list[Float32Array],
    has_self_loops: bool,
) -> PairFeatures:
    """Compute the per-node tables if `base_rows` is None, and otherwise reuse `tables` where they still hold."""
    graph = version.graph
    all_nodes = np.arange(graph.num_nodes, dtype=np.int32)
    created: list[Float32Array] = []

    def create_rows(compute: Callable[[Int32Array], Float32Array], *stale_nodes: AnyArray) -> NodeRows:
        created.append(compute(all_nodes) if base_rows is None else tables[len(created)])
        return NodeRows(created[-1], mark_stale(base_rows, *stale_nodes), compute)

    changed = version.list_changed_vectors()
    loopless = filter_edges(graph, graph.sources() != graph.indices) if has_self_loops else graph
    neighbor_graphs = list_neighbor_graphs(loopless)
    vectors = create_rows(lambda nodes: to_unit_norm(version.get_vectors(nodes)), changed)
    near_changed = [list_neighbors(neighbor_graph, changed) for neighbor_graph in neighbor_graphs]
    means = [create_rows(partial(average_neighbor_vectors, each, vectors), *near_changed) for each in neighbor_graphs]
    functions: list[PairFeatureFunction] = [partial(compare_embeddings, vectors, means[0], means[-1])]
    if components is None:
        norms = create_rows(lambda nodes: np.linalg.norm(version.get_vectors(nodes), axis=1, keepdims=True), changed)
        functions.append(lambda pairs: norms.gather_rows(pairs.ravel()).reshape(-1, 2))
    else:
        paths = PathFinder.from_graph(loopless if graph.weights is not None or graph.directed else neighbor_graphs[0])
        touched = changed[:0] if base_rows is None else np.flatnonzero(base_rows == STALE_ROW)
        descriptions = create_rows(paths.describe_nodes, list_neighbors(paths.graph, touched))
        functions[:0] = paths.compute_features, build_structure_features(graph, descriptions.gather_rows, components)
        functions += build_direction_features(loopless) if graph.directed else []
    if (encoded := version.encode_nodes()) is not None:
        functions += encoded.build_pair_features(graph)
    # By side, then by descending degree, then by index.
    node_ranks = (version.sides.astype(np.int64) << 29) - graph.degrees() << 31 | all_nodes
    return PairFeatures(functions, node_ranks, created)


def map_chunks(function: Callable[[slice], AnyArray], count: int, context: RunContext | None) -> AnyArray:
    """Concatenate `function` over slices of `range(count)`: on the threads of `context`, unless there are few."""
    chunk_count = 1 + count // CHUNK_PAIR_COUNT
    if context is None or count < MIN_THREADED_PAIR_COUNT:
        return np.concatenate([function(rows) for rows in split_range(count, chunk_count)])
    return np.concatenate(context.map(function, split_range(count, chunk_count + -chunk_count % context.thread_count)))
