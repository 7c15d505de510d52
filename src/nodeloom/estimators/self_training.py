"""A self-trained linear model: for a multiclass target with few labels among many examples of a graph with types.

Ridge regression on the labels gives every example a soft pseudo-label. Those are rescaled to the known class
frequencies (distribution alignment; Berthelot and others, 2020), and the regression is repeated on all examples.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray
from nodeloom.estimators.node_dataset import CandidatePlan, NodeDataset
from nodeloom.estimators.node_features import FeatureGroup
from nodeloom.estimators.node_linear import LinearPredictor
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.targets import MulticlassTarget
from nodeloom.graph.adjacency import to_dense
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext

ROUND_COUNT = 2
LABELED_PENALTY = 2.0  # times the mean squared norm of a row
PSEUDO_LABELED_PENALTY = 0.3  # times the mean eigenvalue of the Gram matrix
LOGIT_STD = 4.0
ALIGNMENT_STEP_COUNT = 20
MAX_LABELED_FRACTION = 0.5
MAX_ATTRIBUTE_WIDTH = 1024
MAX_CLASS_COUNT = 100


@dataclass(frozen=True)
class SelfTrainingEstimator:
    feature_groups: tuple[FeatureGroup, ...] = ("reduced_attributes", "neighborhood")

    @classmethod
    def list_candidates(cls, data: NodeDataset, plan: CandidatePlan) -> dict[str, Self]:
        target = data.target
        if not data.state.path_embedder or not isinstance(target, MulticlassTarget):
            return {}
        if target.output_count > MAX_CLASS_COUNT or len(plan.split.train) > MAX_LABELED_FRACTION * data.example_count:
            return {}
        candidates = {"self-training on path embeddings": cls(("path_embeddings",))}
        if data.attributes and sum(block.shape[1] for block in data.reduced_attributes) <= MAX_ATTRIBUTE_WIDTH:
            candidates["self-training on smoothed features"] = cls()
        if data.path_components:
            candidates["self-training on path features"] = cls(("path_components",))
        return candidates

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[LinearPredictor]:
        with threadpool_limits(1, "blas"):
            predictor = self.fit_predictor(data, split)
        return FitResult(predictor, predictor.predict(data, context))

    def fit_predictor(self, data: NodeDataset, split: Split) -> LinearPredictor:
        features = np.hstack(data.get_blocks(self.feature_groups, None), dtype=np.float32)
        mean = features.mean(axis=0)
        features -= mean
        y_train = to_dense(data.target.encode_targets(split.train))
        # The validation nodes add only their class frequencies, since a given training set is often balanced.
        frequencies = data.target.encode_targets(np.r_[split.train, split.validation]).mean(axis=0)
        gram = (features.T @ features).astype(np.float64)
        identity = np.eye(len(gram)) * (gram.trace() + 1e-9)
        labeled = (features[split.train] - features[split.train].mean(axis=0)).astype(np.float64)
        penalty = LABELED_PENALTY * identity / len(features)
        coefficients = np.linalg.solve(labeled.T @ labeled + penalty, labeled.T @ y_train).astype(np.float32)
        for _ in range(ROUND_COUNT):
            pseudo_labels = softmax(features @ scale_coefficients(coefficients, gram / len(features)), axis=1)
            for _ in range(ALIGNMENT_STEP_COUNT):
                pseudo_labels *= frequencies / (pseudo_labels.mean(axis=0) + 1e-12)
                pseudo_labels /= pseudo_labels.sum(axis=1, keepdims=True)
            pseudo_labels[split.train] = y_train
            penalty = PSEUDO_LABELED_PENALTY * identity / len(gram)
            coefficients = np.linalg.solve(gram + penalty, features.T @ pseudo_labels).astype(np.float32)
        coefficients = scale_coefficients(coefficients, gram / len(features))
        return LinearPredictor(self.feature_groups, coefficients, -mean @ coefficients)


def scale_coefficients(coefficients: AnyArray, covariance: AnyArray) -> AnyArray:
    """Return `coefficients` scaled so that the logits have the standard deviation `LOGIT_STD`."""
    variance = np.mean(np.sum(coefficients * (covariance @ coefficients), axis=0))
    return np.asarray(coefficients * (LOGIT_STD / max(variance, 1e-20) ** 0.5), np.float32)
