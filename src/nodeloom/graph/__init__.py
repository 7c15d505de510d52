"""`Graph`, its construction from tables, its converters, and helpers for adjacency matrices."""

from nodeloom.graph.attributes import NodeData
from nodeloom.graph.graph import Graph, check_graph
from nodeloom.graph.stores import EdgeStore, NodeStore

__all__ = ["EdgeStore", "Graph", "NodeData", "NodeStore", "check_graph"]
