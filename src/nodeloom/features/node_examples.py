"""The examples of a node task: all nodes of a graph without types, and otherwise those of the labeled type."""

from dataclasses import replace

import numpy as np

from nodeloom.features.event_times import get_type_store
from nodeloom.graph import Graph, NodeData


def get_example_data(graph: Graph) -> NodeData:
    return get_type_store(graph, graph.labeled_type).data


def get_example_slice(graph: Graph) -> slice:
    store = get_type_store(graph, graph.labeled_type)
    return slice(store.start, store.stop)


def select_examples(graph: Graph) -> Graph:
    """Return `graph` if it has no types, and otherwise the labeled type's table as a graph without edges."""
    if (store := graph.labeled_store) is None:
        return graph
    return Graph(
        ids=graph.ids[store.start : store.stop],
        indptr=np.zeros(len(store.ids) + 1, np.int64),
        indices=np.zeros(0, np.int32),
        node_data=store.data,
        read_options=graph.get_table_options(store.name),
    )


def replace_example_data(graph: Graph, data: NodeData) -> Graph:
    if graph.labeled_type is None:
        return replace(graph, node_data=data)
    stores = (replace(store, data=data) if store.name == graph.labeled_type else store for store in graph.node_stores)
    return replace(graph, node_stores=tuple(stores)).select_node_type(graph.labeled_type)
