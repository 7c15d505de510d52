"""Induced subgraphs and edge removal that keep the node and edge stores consistent with the adjacency."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.graph import Graph
from nodeloom.tables.matrix import FeatureMatrix

Nodes = NDArray[np.intp]
LEADING_NODE_COUNT = 2  # of each type in a neighborhood, so that a column with values does not look blank


def filter_rows_and_arcs(graph: Graph, compute_mask: Callable[[PackedArcs], NDArray[np.bool_]]) -> Graph:
    """Return the graph with only the edge rows and arcs that `compute_mask` selects. It must ignore direction."""
    stores = tuple(store.filter_rows(compute_mask(store.rows)) for store in graph.edge_stores)
    repeats = graph.repeated_rows
    repeats = None if repeats is None else repeats.filter(compute_mask(repeats))
    arcs = graph.pack_arcs()
    graph = replace(graph, edge_stores=stores, repeated_rows=repeats, directed_arcs=None)
    return graph.replace_arcs(arcs.filter(compute_mask(arcs)))


def induce_subgraph(graph: Graph, nodes: Nodes) -> Graph:
    """Return the graph of the sorted `nodes`, in which node `i` is `nodes[i]`."""
    if len(nodes) == graph.num_nodes:
        return graph
    new_indices = np.full(graph.num_nodes, -1, np.int32)
    new_indices[nodes] = np.arange(len(nodes))
    graph = filter_rows_and_arcs(
        graph, lambda arcs: (new_indices[arcs.sources] >= 0) & (new_indices[arcs.targets] >= 0)
    )
    node_stores = []
    for store in graph.node_stores:
        start, stop = nodes.searchsorted([store.start, store.stop]).tolist()
        rows = nodes[start:stop] - store.start
        node_stores.append(replace(store, start=start, ids=store.ids.gather(rows), data=_gather_data(store.data, rows)))
    subgraph = replace(
        graph,
        ids=graph.ids.gather(nodes),
        node_data=_gather_data(graph.node_data, nodes),
        node_stores=tuple(node_stores),
        edge_stores=tuple(replace(store, rows=store.rows.renumber_nodes(new_indices)) for store in graph.edge_stores),
        repeated_rows=None if graph.repeated_rows is None else graph.repeated_rows.renumber_nodes(new_indices),
    )
    return subgraph.replace_arcs(graph.pack_arcs().renumber_nodes(new_indices))


def _gather_data(data: NodeData, rows: Nodes) -> NodeData:
    matrix = data.feature_matrix
    if matrix is not None:
        values = matrix.gather_rows(rows) if isinstance(matrix.values, np.ndarray) else data.matrix[rows]
        matrix = FeatureMatrix(matrix.origin, values)
    table = data.table.number_rows().gather_rows(rows[rows < data.num_listed])
    return NodeData(len(rows), table, data.roles, matrix)


def rank_nearby_nodes(graph: Graph, node: int, hop_count: int) -> Nodes:
    """Order all nodes by their hops from `node`, and then by the probability that a random walk arrives there.

    Direction and weights are ignored. The nodes that any subgraph needs directly follow `node`: the first of each type,
    and the endpoints of each table's latest row, from which ages are counted.
    """
    sources = graph.sources()
    inverse_degrees = 1 / np.maximum(graph.degrees(), 1)
    scores = np.zeros(graph.num_nodes)
    scores[node] = hop_count + 2
    probabilities = (scores > 0).astype(float)
    for hop in range(hop_count):
        flow = probabilities * inverse_degrees
        probabilities = np.bincount(graph.indices, flow[sources], graph.num_nodes).astype(float)
        if graph.directed:
            probabilities += np.bincount(sources, flow[graph.indices], graph.num_nodes)
        is_new = (scores == 0) & (probabilities > 0)
        scores[is_new] = hop_count - hop + probabilities[is_new] / 2
    starts = [store.start for store in graph.node_stores] or [0]
    required = [min(start + offset, graph.num_nodes - 1) for start in starts for offset in range(LEADING_NODE_COUNT)]
    for store in graph.edge_stores:
        if store.num_rows and (times := store.times) is not None:
            latest = np.nan_to_num(times, nan=-np.inf).argmax()
            required += [store.sources[latest], store.targets[latest]]
    scores[required] = np.maximum(scores[required], hop_count + 1)
    return np.argsort(-scores, kind="stable")
