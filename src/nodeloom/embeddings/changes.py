"""`GraphChanges`: how a graph differs from the one that a model was trained on, whose edges the model does not hold."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int32Array
from nodeloom.backends.numba.edge_sketch import SKETCH_WIDTH, sum_neighbor_vectors
from nodeloom.embeddings.smoothing import UNIFORM_WEIGHTS, ArcMatrix
from nodeloom.embeddings.tables import split_into_row_blocks
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_training_indices

NODE_INDEX_LABELS = np.zeros(0, np.int32)
MIN_SQUARED_DIFFERENCE = 1e-12  # above the rounding error of a float32 sketch
MIN_WORK_FRACTION = 1 / 8
ASSUMED_MEAN_CHANGE = 0.1  # for a model without a sketch
RESET_CHANGE = 0.75  # above this, a node's old vector is a worse start than its neighbors' vectors
LARGE_MEAN_CHANGE = 0.3
CHANGE_GAIN = 3  # from a change to the weight of the updated vector
MEAN_CHANGE_GAIN = 10
DISAGREEMENT_GAIN = 2


def compute_edge_sketch(graph: Graph, labels: Int32Array = NODE_INDEX_LABELS) -> tuple[Float32Array, Float64Array]:
    """Return a random projection of each node's edge weights, scaled to a sum of 1, and the sum of their squares."""
    weights = UNIFORM_WEIGHTS if graph.weights is None else graph.weights
    sums = np.zeros((graph.num_nodes, SKETCH_WIDTH + 2))
    unit = float(weights.max(initial=0)) or 1.0
    sum_neighbor_vectors(graph.indptr, graph.indices, weights, unit, graph.directed, labels, sums)
    totals = np.where(sums[:, -2] > 0, sums[:, -2], 1)
    return (sums[:, :SKETCH_WIDTH] / totals[:, None]).astype(np.float32), sums[:, -1] / totals / totals


@dataclass(frozen=True, eq=False)
class GraphChanges:
    rows: Int32Array  # each node's index among the model's nodes, or `UNKNOWN_INDEX`
    amounts: Float64Array  # about the fraction of each node's edges that changed. A new node has 1.
    is_measured: bool  # if not, `amounts` shows only the new nodes

    @classmethod
    def from_graph(cls, graph: Graph, known_ids: pl.Series | None, sketch: Float32Array | None) -> Self:
        """`sketch` has a row for the first of `known_ids`, since `predict` appends nodes. Those count as changed."""
        if known_ids is None:
            return cls(np.full(graph.num_nodes, UNKNOWN_INDEX, np.int32), np.zeros(graph.num_nodes), False)
        rows = lookup_training_indices(known_ids, graph)
        is_new = rows == UNKNOWN_INDEX
        if sketch is None:
            return cls(rows, (is_new & (graph.degrees() > 0)).astype(np.float64), False)
        labels = np.where(is_new, len(known_ids) + np.cumsum(is_new), rows).astype(np.int32)
        current, squared_norms = compute_edge_sketch(graph, labels)
        has_sketch = ~is_new & (rows < len(sketch))
        current[has_sketch] -= sketch[rows[has_sketch]]
        differences = np.einsum("ij,ij->i", current, current).astype(np.float64)
        amounts = np.where(has_sketch, differences / np.maximum(squared_norms, differences + 1e-300), 1)
        return cls(rows, np.where(differences > MIN_SQUARED_DIFFERENCE, amounts, 0), True)

    @property
    def mean_amount(self) -> float:
        return max(float(self.amounts.mean()), 0 if self.is_measured else ASSUMED_MEAN_CHANGE)

    @property
    def is_large(self) -> bool:
        return self.mean_amount > LARGE_MEAN_CHANGE

    @property
    def work_fraction(self) -> float:
        """The fraction of a whole training run that an update takes."""
        return max(MIN_WORK_FRACTION, self.mean_amount)

    def select_rows(self, table: Float32Array) -> Float32Array:
        """Return the rows of a model's `table` in the graph's order, with zeros for the nodes that it lacks."""
        selected = table.take(self.rows, axis=0, mode="clip")
        selected[(self.rows == UNKNOWN_INDEX) | (self.rows >= len(table))] = 0
        return selected

    def find_reset_nodes(self, old: Float32Array) -> AnyArray:
        """Return a mask of the nodes that start from their neighbors' vectors. `old` is from `select_rows`."""
        is_zero = np.einsum("ij,ij->i", old, old) == 0
        return np.asarray(is_zero if self.is_large else is_zero | (self.amounts > RESET_CHANGE))

    def blend_tables(
        self, old: Float32Array, updated: Float32Array, transitions: ArcMatrix, damping: float = 1
    ) -> None:
        """Move `updated` back towards `old` in place, where little has changed at or near a node.

        An update has noise of its own, which would otherwise move every vector. Without a sketch, a node counts as
        changed to the extent that its two vectors disagree. `transitions` are those of the undirected graph.
        """
        nearby_amounts = transitions.multiply_table(self.amounts.astype(np.float32)[:, None])[:, 0]
        weights = CHANGE_GAIN * np.sqrt(self.amounts) + nearby_amounts + MEAN_CHANGE_GAIN * self.mean_amount

        def blend_block(rows: slice) -> None:
            old_norms, new_norms = (np.sqrt(np.einsum("ij,ij->i", x[rows], x[rows])) for x in (old, updated))
            if not self.is_measured:
                cosines = np.einsum("ij,ij->i", old[rows], updated[rows]) / (old_norms * new_norms + 1e-30)
                weights[rows] += DISAGREEMENT_GAIN * (1 - cosines)
            new_weights = np.where(old_norms * new_norms > 0, np.minimum(damping * weights[rows], 1), 1).astype(
                np.float32
            )
            block = updated[rows]
            block *= new_weights[:, None]
            block += old[rows] * (1 - new_weights[:, None])
            # A mean of two directions is shorter than either, so a chain of updates would shrink the rows.
            norms = np.sqrt(np.einsum("ij,ij->i", block, block))
            block *= ((new_weights * new_norms + (1 - new_weights) * old_norms) / np.where(norms, norms, 1))[:, None]

        transitions.context.map(blend_block, split_into_row_blocks(updated))
