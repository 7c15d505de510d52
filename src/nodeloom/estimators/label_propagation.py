"""Label propagation (Zhou, Bousquet, Lal, Weston and Schölkopf, 2004), with dense or sparse label matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, diags_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.estimators.node_dataset import CandidatePlan, NodeDataset
from nodeloom.estimators.node_dataset_types import TypedDataset
from nodeloom.estimators.node_features import NodeFeatureState, NodePredictor
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import compute_label_frequencies
from nodeloom.features.label_features import SeedLabels
from nodeloom.graph.adjacency import invert_or_zero, multiply_sparse_dense, normalize_symmetric
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext

HOP_COUNT = 10
DECAY = 0.8
METAPATH_STEP_COUNT = 20
METAPATH_DECAY = 0.95
PRIOR_WEIGHT = 1e-4  # of the mean label, which is the estimate for a node that no seed reaches
SPARSE_HOP_COUNT = 3
SPARSE_DECAY = 0.3
MIN_LABEL_FRACTION = 0.03
SMOOTHING_WEIGHT = 0.3  # added to the denominator, so that several agreeing neighbors score higher than one


@dataclass(frozen=True, eq=False)
class LabelPropagationPredictor(NodePredictor):
    def predict(self, data: NodeDataset, context: RunContext) -> AnyArray:
        seed_labels = self.seed_labels or data.state.seed_labels
        assert seed_labels
        total = labels = seed_labels.build_seed_matrix(data.examples)
        if isinstance(data, TypedDataset):
            # Dividing by the root of the degree keeps a hub from outweighing the other seeds.
            total = labels = labels / np.sqrt(1 + data.transitions.degrees)[:, None]
            for _ in range(METAPATH_STEP_COUNT):
                labels = METAPATH_DECAY * data.transitions.propagate(labels)
                total = total + labels
        else:
            transition = normalize_symmetric(data.adjacency)
            for _ in range(HOP_COUNT):
                labels = DECAY * multiply_sparse_dense(transition, labels)
                total = total + labels
        total = total + PRIOR_WEIGHT * np.append(seed_labels.y_true.mean(axis=0), 1).astype(np.float32)
        return data.target.estimates_to_outputs(total[:, :-1] / total[:, -1:])


@dataclass(frozen=True, eq=False)
class SparseLabelPropagationPredictor:
    """Predicts sparse estimates, not logits. Each hop drops the labels below `MIN_LABEL_FRACTION` at a node."""

    seed_labels: SeedLabels

    def get_known_ids(self, state: NodeFeatureState) -> pl.Series:
        return self.seed_labels.ids

    def predict(self, data: NodeDataset, context: RunContext) -> csr_array:
        seed_indices = lookup_indices(self.seed_labels.ids, data.graph.ids)
        transitions = [normalize_symmetric(data.adjacency)] * SPARSE_HOP_COUNT
        return self.propagate_labels(seed_indices, transitions)[data.rows]

    def bind_rows(self, data: NodeDataset, context: RunContext) -> Callable[[Indices], csr_array]:
        """Return a function that computes distinct rows of `predict` from the nodes within `SPARSE_HOP_COUNT` hops."""
        seed_indices = lookup_indices(self.seed_labels.ids, data.graph.ids)
        transition = normalize_symmetric(data.adjacency)

        def predict_rows(rows: Indices) -> csr_array:
            nodes = data.rows.start + rows
            transitions = []
            for _ in range(SPARSE_HOP_COUNT):
                block = transition[nodes]
                nodes = np.concatenate([nodes, np.setdiff1d(block.indices, nodes)])
                transitions.append(block[:, nodes])
            return self.propagate_labels(seed_indices[nodes], transitions[::-1])

        return predict_rows

    def propagate_labels(self, seed_indices: AnyArray, transitions: list[csr_array]) -> csr_array:
        """Return the estimates of the last transition's rows. Each one's rows are the first nodes of its columns.

        `seed_indices` indexes `seed_labels` for each column of the first transition.
        """
        y_true = self.seed_labels.y_true
        row_count = transitions[-1].shape[0]
        nodes = np.flatnonzero(seed_indices != UNKNOWN_INDEX)
        shape = len(seed_indices), y_true.shape[0]
        selection = csr_array((np.ones(len(nodes), np.float32), (nodes, seed_indices[nodes])), shape)
        labels = csr_array(selection @ y_true)
        weight = selection.sum(axis=1)
        total = labels[:row_count] + PRIOR_WEIGHT * compute_label_frequencies(y_true)[np.zeros(row_count, int)]
        total_weight = weight[:row_count] + SMOOTHING_WEIGHT
        for transition in transitions:
            labels = SPARSE_DECAY * (transition @ labels)
            weight = SPARSE_DECAY * (transition @ weight)
            labels.data[labels.data < MIN_LABEL_FRACTION * np.repeat(weight, np.diff(labels.indptr))] = 0
            labels.eliminate_zeros()
            total = total + (labels if labels.shape[0] == row_count else labels[:row_count])
            total_weight = total_weight + weight[:row_count]
        return csr_array(diags_array(invert_or_zero(total_weight)) @ total)


@dataclass(frozen=True)
class LabelPropagationEstimator:
    sparse: bool = False  # for more labels than a dense `[nodes, labels]` matrix can hold

    @classmethod
    def list_candidates(cls, data: NodeDataset, plan: CandidatePlan) -> dict[str, Self]:
        is_tried = plan.is_transductive if data.is_plain else data.state.path_embedder  # which implies a small graph
        return {"label propagation": cls()} if is_tried else {}

    def fit(
        self, data: NodeDataset, split: Split, context: RunContext
    ) -> FitResult[LabelPropagationPredictor | SparseLabelPropagationPredictor]:
        seed_labels = data.get_seed_labels(split.train)
        dense_predictor = LabelPropagationPredictor(("labels",), seed_labels=seed_labels)
        predictor = SparseLabelPropagationPredictor(seed_labels) if self.sparse else dense_predictor
        return FitResult(predictor, predictor.predict(data, context))
