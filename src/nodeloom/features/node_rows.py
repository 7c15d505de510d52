"""Tables with a row per node that follow a growing graph: only the rows that an update affects are computed again."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array
from nodeloom.graph import Graph
from nodeloom.graph.neighborhoods import list_outgoing_arcs

STALE_ROW = -1
MIN_DEDUPLICATED_COUNT = 1000


@dataclass(frozen=True, eq=False)
class NodeRows:
    """`base` is shared with earlier versions of the graph. Threads that compute one stale row store equal values."""

    base: Float32Array
    base_rows: Int32Array | None  # each node's row in `base`, or STALE_ROW. None if every node has its own index.
    compute: Callable[[Int32Array], Float32Array]
    patches: dict[int, Float32Array] = field(default_factory=dict)

    def gather_rows(self, nodes: Int32Array) -> Float32Array:
        if self.base_rows is None:
            return self.base[nodes]
        base_rows = self.base_rows[nodes]
        rows = self.base[base_rows]
        if (is_stale := base_rows == STALE_ROW).any():
            stale_nodes = nodes[is_stale].tolist()
            if missing := [node for node in set(stale_nodes) if node not in self.patches]:
                self.patches.update(zip(missing, self.compute(np.array(missing, np.int32)), strict=True))
            rows[is_stale] = [self.patches[node] for node in stale_nodes]
        return rows

    def locate_rows(self, nodes: Int32Array) -> tuple[Float32Array, Int32Array]:
        """Return a table, and the row in it of each of `nodes`."""
        if self.base_rows is None:
            return self.base, nodes
        if len(nodes) < MIN_DEDUPLICATED_COUNT:
            return self.gather_rows(nodes), np.arange(len(nodes), dtype=np.int32)
        distinct_nodes, rows = np.unique(nodes, return_inverse=True)
        return self.gather_rows(distinct_nodes), rows.astype(np.int32)


def mark_stale(base_rows: Int32Array | None, *node_lists: AnyArray) -> Int32Array | None:
    if base_rows is not None:
        base_rows = base_rows.copy()
        base_rows[np.concatenate(node_lists)] = STALE_ROW
    return base_rows


def list_neighbors(graph: Graph, nodes: AnyArray) -> Int32Array:
    return graph.indices[list_outgoing_arcs(graph, nodes)[0]]
