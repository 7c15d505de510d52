"""Sets of node pairs, and subgraphs without some of their edges."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nodeloom.graph import Graph
from nodeloom.graph.arcs import PackedArcs

Pairs = NDArray[np.int32]  # [pairs, 2]: source and target indices
Mask = NDArray[np.bool_]


class PairSet:
    """Distinct pairs in sorted order. Unless `directed`, a pair and its reverse are one member."""

    def __init__(self, pairs: Pairs, directed: bool) -> None:
        self.directed = directed
        arcs = PackedArcs.pack(*self._get_endpoints(pairs), None, None).merge_duplicates()
        self.pairs: Pairs = np.column_stack([arcs.sources, arcs.targets])
        self._keys = np.append(self._pack_keys(self.pairs), np.iinfo(np.int64).max)  # a sentinel ends every search

    def __len__(self) -> int:
        return len(self.pairs)

    def contains(self, pairs: Pairs) -> Mask:
        keys = self._pack_keys(pairs)
        return np.asarray(self._keys[self._keys.searchsorted(keys)] == keys)

    def find_indices(self, members: Pairs) -> NDArray[np.intp]:
        return self._keys.searchsorted(self._pack_keys(members))

    def _get_endpoints(self, pairs: Pairs) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        sources, targets = pairs.T
        return (sources, targets) if self.directed else (np.minimum(sources, targets), np.maximum(sources, targets))

    def _pack_keys(self, pairs: Pairs) -> NDArray[np.int64]:
        sources, targets = self._get_endpoints(pairs)
        return sources.astype(np.int64) << 32 | targets


def get_arcs(graph: Graph) -> Pairs:
    return np.column_stack([graph.sources(), graph.indices])


def contains_arcs(graph: Graph, pairs: Pairs) -> Mask:
    """Return whether each pair is an arc of any relation, in time that does not depend on the size of `graph`."""
    from nodeloom.backends.numba.row_search import search_rows  # reading a graph must not import Numba

    positions = search_rows(graph.indptr, graph.indices, pairs[:, 0], pairs[:, 1])
    is_arc = positions < graph.indptr[pairs[:, 0] + 1]
    is_arc[is_arc] = graph.indices[positions[is_arc]] == pairs[is_arc, 1]
    return np.asarray(is_arc)


def build_edge_set(graph: Graph) -> PairSet:
    """Return the adjacent pairs of distinct nodes, whatever their weight and relation."""
    return PairSet(get_arcs(to_unweighted_simple_graph(graph)), graph.directed)


def to_unweighted_simple_graph(graph: Graph) -> Graph:
    """Return `graph` without weights, relations and self-loops."""
    return replace(filter_edges(replace(graph, weights=None), graph.sources() != graph.indices).simple(), weights=None)


def add_edges(graph: Graph, edges: Pairs) -> Graph:
    """Return the union of `graph` and `edges`, without weights and relations."""
    sources, targets = np.concatenate([get_arcs(graph), edges]).T
    union = replace(graph, directed=True, relations=None, relation_names=())
    union = union.replace_arcs(PackedArcs.pack(sources, targets, None, None).merge_duplicates())
    return union if graph.directed else union.undirected()


def remove_edges(graph: Graph, edges: Pairs) -> Graph:
    return filter_edges(graph, ~PairSet(edges, graph.directed).contains(get_arcs(graph)))


def filter_edges(graph: Graph, arc_mask: Mask) -> Graph:
    return replace(
        graph,
        indptr=np.append(0, arc_mask.cumsum())[graph.indptr],
        indices=graph.indices[arc_mask],
        weights=None if graph.weights is None else graph.weights[arc_mask],
        relations=None if graph.relations is None else graph.relations[arc_mask],
    )


def mark_nodes(nodes: NDArray[np.int32], node_count: int) -> Mask:
    """Return whether each node occurs in `nodes`, which has any shape."""
    return np.bincount(nodes.ravel(), minlength=node_count) > 0
