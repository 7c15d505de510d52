"""The option `ids` of `predict`: the nodes to return rows for."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from nodeloom.backends.array_types import Int32Array
from nodeloom.config.errors import InputError, UnknownNodeError
from nodeloom.graph import Graph
from nodeloom.io.node_ids import read_node_ids
from nodeloom.tasks.serving.node_lookup import NodeLookup


def read_selected_nodes(ids: Any, graph: Graph, node_type: str | None, side: int | None) -> Int32Array:
    """Return the distinct nodes that `ids` lists, in its order. Text is a path."""
    lookup = NodeLookup.from_graph(graph)

    def is_known(id: str) -> bool:
        try:
            lookup.get_indices([id], node_type, side)
        except UnknownNodeError:
            return False
        return True

    if isinstance(ids, str | PathLike):
        if not Path(ids).exists() and is_known(str(ids)):
            raise InputError(f"`ids` takes a file or a list, and {str(ids)!r} is a single id. Put it in one.")
        tables = ("nodes", f"nodes.{node_type}")
        names = [item.name for item in graph.columns if item.role == "id" and item.table in tables]
        names += [item.name for item in graph.columns if item.role == "source" and side == 0]
        ids = read_node_ids(
            Path(ids), [name for name in names if not name.isdigit()], is_known, graph.read_options.encoding
        )
    nodes = lookup.get_indices(lookup.list_ids(ids, "ids"), node_type, side)
    if not len(nodes):
        raise InputError("`ids` is empty. List at least one node, or omit it.")
    return np.array(list(dict.fromkeys(nodes.tolist())), np.int32)
