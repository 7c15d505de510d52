"""`info`: statistics of a graph, and how it was read."""

from typing import Any

import numpy as np

from nodeloom.graph import Graph, check_graph


def info(graph: Graph) -> dict[str, Any]:
    """Summarize a graph.

    Args:
        graph: The graph.

    Returns:
        A JSON-serializable dict of counts, column roles, weakly connected components, degree statistics and `account`.

    Raises:
        InputError: If `graph` is not a `Graph`.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    check_graph(graph)
    adjacency = csr_array((np.ones(len(graph.indices)), graph.indices, graph.indptr), shape=(graph.num_nodes,) * 2)
    component_count, components = connected_components(adjacency, directed=False)
    degrees = graph.degrees()
    edge_mask = graph.compute_edge_mask()
    relation_counts = (
        []
        if graph.relations is None
        else np.bincount(graph.relations[edge_mask], minlength=len(graph.relation_names)).tolist()
    )
    graph_ids = (graph.graph_data or graph.node_data).graph
    return {
        "nodes": graph.num_nodes,
        "edges": graph.num_edges,
        "directed": graph.directed,
        "weighted": graph.weights is not None,
        "total_weight": float(graph.num_edges if graph.weights is None else graph.weights[edge_mask].sum()),
        "self_loops": graph.num_self_loops,
        "isolated": graph.num_isolated,
        **({} if graph_ids is None else {"graphs": graph_ids.drop_nulls().n_unique()}),
        **_count_types(graph),
        "columns": [column._asdict() for column in graph.columns],
        "features": _count_features(graph),
        "relations": dict(zip(graph.relation_names, relation_counts, strict=True)),
        "components": {"count": int(component_count), "largest": int(np.bincount(components).max())},
        "degree": {
            "min": int(degrees.min()),
            "median": float(np.median(degrees)),
            "mean": float(degrees.mean()),
            "max": int(degrees.max()),
        },
        "account": graph.account,
    }


def _count_types(graph: Graph) -> dict[str, Any]:
    if not graph.node_stores:
        return {}
    return {
        "node_types": {store.name: len(store.ids) for store in graph.node_stores},
        "edge_types": {
            store.name: {"source_type": store.source_type, "target_type": store.target_type, "rows": store.num_rows}
            for store in graph.edge_stores
        },
    }


def _count_features(graph: Graph) -> dict[str, int]:
    node_data = [store.data for store in graph.node_stores] or [graph.node_data]
    counts = {
        "node_columns": sum(len(data.roles.features) for data in node_data),
        "matrix_columns": sum(data.feature_matrix.width for data in node_data if data.feature_matrix),
        "edge_columns": sum(len(store.data.features.columns) for store in graph.edge_stores),
        "graph_columns": 0 if graph.graph_data is None else len(graph.graph_data.roles.features),
    }
    return {key: count for key, count in counts.items() if count}
