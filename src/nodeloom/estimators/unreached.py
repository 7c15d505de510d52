"""Confidence for the nodes that no training label reaches, such as those of a component without labels.

Validation nodes lie among training nodes, where every model also exploits the labels nearby, so their accuracy says
nothing about other nodes. There, a prediction is only as probable as the features alone make it.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, diags_array, issparse
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray
from nodeloom.estimators.node_baseline import FeatureBaseline
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.evaluation.calibration import ConfidenceCalibrator, compute_log_odds
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import REGRESSION_TOLERANCE, MultilabelTarget, RegressionTarget, Target
from nodeloom.features import Preparation
from nodeloom.graph import Graph
from nodeloom.runtime.thread_limits import limit_blas_in_prediction

MIN_REACH = 3  # in hops
MAX_REACH = 10
MAX_STRUCTURAL_LABEL_COUNT = 256  # structure alone does not separate more labels, so their frequencies are the baseline


def compute_hop_distances(graph: Graph, seeds: Indices, max_hops: int) -> AnyArray:
    """Return each node's undirected distance from `seeds` along edges of positive weight, or else `max_hops + 1`."""
    distances = np.full(graph.num_nodes, max_hops + 1, np.int8)
    distances[seeds] = 0
    for hop in range(max_hops):
        if not (distances == hop).any() or distances.max() <= max_hops:
            break
        for arcs, sources in graph.iter_arc_chunks():
            targets = graph.indices[arcs]
            for start, end in [(sources, targets), (targets, sources)][: 1 + graph.directed]:
                is_active = distances[start] == hop
                nodes = end[is_active if graph.weights is None else is_active & (graph.weights[arcs] > 0)]
                distances[nodes] = np.minimum(distances[nodes], hop + 1)
    return distances


def get_example_distances(data: NodeDataset, seeds: Indices) -> AnyArray:
    """Return `compute_hop_distances` up to `MAX_REACH` between examples."""
    key = seeds.tobytes()
    if key not in data.distance_cache:
        data.distance_cache[key] = compute_hop_distances(data.graph, data.rows.start + seeds, MAX_REACH)[data.rows]
    return data.distance_cache[key]


def find_unreached_nodes(data: NodeDataset, seeds: Indices, reach: int) -> AnyArray:
    """Return whether each example is more than `reach` hops from all of `seeds`."""
    return get_example_distances(data, seeds) > reach


def fit_reach(data: NodeDataset, split: Split) -> int | None:
    """Return how far validation nodes lie from training nodes, or None if their accuracy holds at any distance.

    It does where they are later ones, and where most are in components of their own, like a customer and their orders.
    """
    if data.cutoffs is not None:
        return None
    if not len(split.validation):
        return MAX_REACH
    distances = get_example_distances(data, split.train)[split.validation]
    if not data.is_plain and np.mean(distances > MAX_REACH) > 0.5:
        return None
    return int(distances[distances <= MAX_REACH].max(initial=MIN_REACH))


def replace_rows(estimates: Any, replacements: Any, is_replaced: AnyArray) -> Any:
    """Return dense or sparse `estimates` with the rows `is_replaced` taken from `replacements`."""
    if not issparse(estimates):
        return np.where(is_replaced[:, None], replacements, estimates)
    weights = is_replaced.astype(np.float32)
    return csr_array(diags_array(1 - weights) @ estimates + diags_array(weights) @ replacements)


@dataclass(frozen=True, eq=False)
class UnreachedCalibrator:
    """The defaults serve a model that was saved without one."""

    reach: int = MAX_REACH  # the largest distance from a training node at which the usual calibration holds
    seed_indices: AnyArray | None = None  # of the training nodes among the model's `training_ids`, if not all
    baseline: FeatureBaseline | None = None
    calibrator: ConfidenceCalibrator | None = None  # of the validation nodes that are unreached themselves

    @classmethod
    def fit(
        cls, data: NodeDataset, preparation: Preparation, prior: Any, split: Split, y_pred: Any, confidence: AnyArray
    ) -> Self | None:
        """`y_pred` and `confidence` are those of the validation nodes, from the training nodes alone."""
        rows = split.validation
        if (reach := fit_reach(data, split)) is None:
            return None
        seed_indices = None if split.refit else np.union1d(split.train, rows).searchsorted(split.train)
        baseline = None
        if preparation.has_node_features or data.target.output_count <= MAX_STRUCTURAL_LABEL_COUNT:
            with threadpool_limits(1, "blas"):
                baseline = FeatureBaseline.fit(data, preparation, split.train, data.context.create_rng())
        fitted = cls(reach, seed_indices, baseline)
        if not len(far := np.flatnonzero(find_unreached_nodes(data, split.train, reach)[rows])):
            return fitted
        features = fitted.compute_features(data, preparation, prior, rows[far], y_pred[far], confidence[far])
        correctness = data.target.compute_correctness(y_pred[far], rows[far])
        return replace(fitted, calibrator=ConfidenceCalibrator.fit(features, correctness))

    def predict_confidence(
        self, data: NodeDataset, preparation: Preparation, prior: Any, rows: Indices, y_pred: Any, confidence: AnyArray
    ) -> AnyArray:
        """Return the confidence of `y_pred` for the unreached nodes `rows`, given their usual `confidence`."""
        features = self.compute_features(data, preparation, prior, rows, y_pred, confidence)
        return (self.calibrator or ConfidenceCalibrator(np.eye(3)[0])).predict_confidence(features)

    def compute_features(
        self, data: NodeDataset, preparation: Preparation, prior: Any, rows: Indices, y_pred: Any, confidence: AnyArray
    ) -> AnyArray:
        """Return the log odds of the probability that features alone give each of `y_pred`, and of `confidence`."""
        target = data.target
        if baseline := self.baseline:
            probabilities = np.empty(len(rows))
            with limit_blas_in_prediction(data.context):
                for chunk, estimates in baseline.iter_estimates(data, preparation, rows):
                    arguments = y_pred[chunk], estimates, baseline.residual_std
                    probabilities[chunk] = compute_expected_correctness(target, *arguments)
        elif preparation.has_node_features:
            probabilities = confidence
        else:
            probabilities = compute_expected_correctness(target, y_pred, prior[np.zeros(len(rows), int)], 1)
        if not preparation.has_node_features:  # the structure of other components may be unlike any in training
            probabilities = np.minimum(probabilities, confidence)
        return compute_log_odds(np.c_[probabilities, confidence])


def compute_expected_correctness(target: Target, y_pred: Any, estimates: Any, residual_std: float) -> AnyArray:
    """Return the mean of `target.compute_correctness` for each of `y_pred`, if the truth follows `estimates`."""
    if isinstance(target, RegressionTarget):
        errors = (y_pred - target.decode_predictions(estimates, None)[0]) / target.standard_deviation
        high, low = (ndtr((errors + sign * REGRESSION_TOLERANCE) / residual_std) for sign in (1, -1))
        return np.asarray(high - low)
    if isinstance(target, MultilabelTarget):
        return np.asarray(csr_array(y_pred[:, : target.output_count]).multiply(estimates).sum(1) / y_pred.sum(1))
    return np.asarray(estimates[np.arange(len(y_pred)), y_pred])
