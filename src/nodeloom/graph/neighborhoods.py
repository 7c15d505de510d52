"""Reading the arcs of some nodes, in time that depends on their degrees and not on the number of edges."""

import numpy as np
from numpy.typing import NDArray

from nodeloom.graph.arcs import IntegerArray
from nodeloom.graph.graph import Graph


def list_outgoing_arcs(graph: Graph, nodes: IntegerArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices of the arcs that leave each of `nodes` in turn, and the CSR offsets of those lists."""
    starts = graph.indptr[nodes]
    counts = graph.indptr[nodes + 1] - starts
    offsets = np.concatenate([[0], counts.cumsum()])
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts), offsets


def mark_nodes_within(graph: Graph, nodes: IntegerArray, hop_count: int) -> NDArray[np.bool_]:
    """Return a mask of the nodes that at most `hop_count` arcs lead to from `nodes`."""
    is_reached = np.zeros(graph.num_nodes, np.bool_)
    is_reached[nodes] = True
    for _ in range(hop_count):
        was_reached = is_reached.copy()
        is_reached[graph.indices[list_outgoing_arcs(graph, nodes)[0]]] = True
        nodes = np.flatnonzero(is_reached & ~was_reached)
    return is_reached
