"""The training labels of a graph as seeds for label propagation, and as out-of-fold features of nearby nodes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import invert_or_zero, multiply_sparse_dense, to_dense
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices

FOLD_COUNT = 8


@dataclass(frozen=True, eq=False)
class SeedLabels:
    """The training labels by node id, so that they also apply to a grown graph."""

    ids: pl.Series
    y_true: Any  # [seeds, outputs], dense or sparse
    folds: AnyArray
    times: AnyArray | None = None  # the label times

    @classmethod
    def from_labels(cls, ids: pl.Series, y_true: Any, rng: np.random.Generator) -> Self:
        return cls(ids, y_true, (rng.permutation(len(ids)) % FOLD_COUNT).astype(np.uint8))

    def locate_seeds(self, graph: Graph) -> tuple[AnyArray, AnyArray]:
        """Return the nodes of `graph` that are seeds, and their indices in `ids`."""
        indices = lookup_indices(self.ids, graph.ids)
        return np.flatnonzero(indices != UNKNOWN_INDEX), indices[indices != UNKNOWN_INDEX]

    def build_seed_matrix(self, graph: Graph) -> AnyArray:
        """Return `[nodes, outputs + 1]`: a seed's label followed by a 1, and zeros for every other node."""
        nodes, indices = self.locate_seeds(graph)
        matrix = np.zeros((graph.num_nodes, self.y_true.shape[1] + 1), np.float32)
        matrix[nodes] = np.c_[to_dense(self.y_true[indices]), np.ones(len(nodes))]
        return matrix

    def compute_label_features(self, graph: Graph, paths: list[list[csr_array]]) -> AnyArray:
        """Return, for each path of transition matrices, the centered mean label at its end and the seeds' weight.

        A seed receives only the labels of other folds. Its own would return to it after two hops, and a model would
        learn to rely on a signal that no unlabeled node has.
        """
        nodes, indices = self.locate_seeds(graph)
        seeds = self.build_seed_matrix(graph)
        seeds[nodes, :-1] -= self.y_true.mean(axis=0)
        columns = []
        for path in paths:
            received = propagate_along_path(path, seeds) * (1 - 1 / FOLD_COUNT)
            for fold in range(FOLD_COUNT):
                fold_nodes = nodes[self.folds[indices] == fold]
                other_seeds = seeds.copy()
                other_seeds[fold_nodes] = 0
                received[fold_nodes] = propagate_along_path(path, other_seeds, fold_nodes)
            weight = received[:, -1:]
            # The added constant shrinks a mean over few seeds toward zero.
            columns += [received[:, :-1] * invert_or_zero(weight + 0.2 * weight.mean()), weight]
        return np.hstack(columns) if columns else seeds[:, :0]


def propagate_along_path(path: list[csr_array], values: AnyArray, rows: AnyArray | None = None) -> AnyArray:
    for transition in path[:-1]:
        values = multiply_sparse_dense(transition, values)
    return multiply_sparse_dense(path[-1] if rows is None else path[-1][rows], values)
