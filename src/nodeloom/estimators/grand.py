"""GRAND (Feng and others, 2020): semi-supervised node classification for few labels and homophilous graphs.

Features are averaged over several hops with half of the nodes dropped, and a consistency loss asks for the same
confident prediction under every draw. Unlike in the paper, the first weights are applied before the propagation.
The gradient is written out, so that it needs no torch.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, diags_array, issparse
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.backends.numba.activation import activate_backward
from nodeloom.estimators.node_dataset import MAX_FULL_BATCH_COST, CandidatePlan, NodeDataset
from nodeloom.estimators.node_features import FeatureGroup, NodePredictor
from nodeloom.estimators.node_networks import (
    MIN_RELATIVE_LOGIT,
    InputDropout,
    apply_dropout,
    build_validator,
    draw_glorot_weights,
    fit_standardization,
    identify_stage,
)
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import MulticlassTarget
from nodeloom.graph.adjacency import multiply_sparse_dense, normalize_symmetric
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.thread_limits import limit_blas_in_prediction
from nodeloom.training.array_trainer import AdamSchedule, Weights, train_arrays

HIDDEN_WIDTH = 32
CONSISTENCY_WEIGHT = 2.0
WARM_UP_PROGRESS = 1.0  # the sum of the learning rates until the consistency loss has its full weight
REFIT_LEARNING_RATE = 0.01
MIN_REFIT_EPOCHS = 3
REFIT_EPOCH_DIVISOR = 3
MAX_MEDIUM_COST = 80_000  # of `NodeDataset.pass_cost`
STEPS_PER_EPOCH = 10
WEIGHT_DECAY = 0.25  # divided by the number of training nodes
DENSE_ROW_NORM = 4.0  # large, since centered values mostly cancel during propagation
HIDDEN_DROPOUT = 0.5
NODE_DROPOUT = 0.5
SPARSE_INPUT_DROPOUT = 0.6
DENSE_INPUT_DROPOUT = 0.2
VIEW_COUNT = 2
DENSE_LABEL_FRACTION = 0.2  # of the nodes, from which one short run is as accurate as two long ones
MAX_TWO_RUN_COST = 60_000  # of `NodeDataset.pass_cost`
PARAMETER_NAMES = "entry.linear.weight", "hidden.bias", "out.weight", "bias"


class GRANDNetwork:
    """outputs = ReLU(mean of Aᵏ X W₁ over k ≤ hops + b₁) W₂ + b₂, for a symmetric `transition` matrix A."""

    def __init__(self, inputs: Float32Array | csr_array, transition: csr_array, hops: int, weights: Weights) -> None:
        self.inputs = inputs
        self.transition = transition
        self.hops = hops
        parameters = (weights[name] for name in PARAMETER_NAMES)
        self.input_weight, self.hidden_bias, self.output_weight, self.output_bias = parameters

    @cached_property
    def input_dropouts(self) -> list[InputDropout]:
        rate = SPARSE_INPUT_DROPOUT if issparse(self.inputs) else DENSE_INPUT_DROPOUT
        return [InputDropout(self.inputs, rate) for _ in range(VIEW_COUNT)]

    def compute_outputs(self) -> Float32Array:
        hidden = self.propagate(multiply_sparse_dense(self.inputs, self.input_weight)) / (self.hops + 1)
        return np.asarray(np.maximum(hidden + self.hidden_bias, 0) @ self.output_weight + self.output_bias)

    def propagate(self, values: Float32Array) -> Float32Array:
        """Return the sum of Aᵏ `values` over k ≤ hops. The rows of `values` are nodes, or each node's views."""
        total = initial = values.reshape(self.transition.shape[0], -1)
        buffers = np.empty((2, *initial.shape), np.float32)
        for hop in range(self.hops):
            total = multiply_sparse_dense(self.transition, total, buffers[hop % 2])
            total += initial
        return total.reshape(values.shape)

    def compute_loss_and_gradients(
        self, rows: Indices, y_true: AnyArray, consistency_weight: float, rng: np.random.Generator
    ) -> tuple[float, list[Float32Array]]:
        """Return the loss under one draw of each dropout, and its gradients in the order of `PARAMETER_NAMES`."""
        node_count = self.inputs.shape[0]
        *view_keys, node_key, hidden_key = rng.integers(2**62, size=VIEW_COUNT + 2).tolist()
        views, transposed_views = zip(*map(InputDropout.draw_view, self.input_dropouts, view_keys), strict=True)
        node_scales = np.full((node_count * VIEW_COUNT, 1), 1 / (self.hops + 1), np.float32)
        node_scales = apply_dropout(node_scales, NODE_DROPOUT, node_key)
        buffer = np.stack([multiply_sparse_dense(view, self.input_weight) for view in views], axis=1)
        view_shape = buffer.shape
        buffer = buffer.reshape(node_count * VIEW_COUNT, -1)
        buffer *= node_scales
        hidden = apply_dropout(self.propagate(buffer), HIDDEN_DROPOUT, hidden_key, self.hidden_bias, negative_slope=0.0)
        hidden_by_view = hidden.reshape(view_shape).transpose(1, 2, 0)
        output_weight = np.ascontiguousarray(self.output_weight.T)
        logits = output_weight @ hidden_by_view
        logits += self.output_bias[:, None]
        loss, logit_gradient = compute_consistency_loss(logits, rows, y_true, consistency_weight)

        # `buffer` is reused for the gradient of `hidden`.
        np.matmul(logit_gradient.mT, output_weight, out=buffer.reshape(view_shape).swapaxes(0, 1))
        preactivation_gradient = np.empty_like(buffer)
        activate_backward(hidden, buffer, 0.0, HIDDEN_DROPOUT, hidden_key, preactivation_gradient, 0, len(buffer))
        gradient = self.propagate(preactivation_gradient)
        gradient *= node_scales
        return loss, [
            np.add(*(multiply_sparse_dense(x, gradient[view::VIEW_COUNT]) for view, x in enumerate(transposed_views))),
            np.ones(len(buffer), np.float32) @ preactivation_gradient,
            (hidden_by_view @ logit_gradient.mT).sum(axis=0),
            logit_gradient.sum(axis=(0, 2)),
        ]


@dataclass(frozen=True, eq=False)
class GRANDPredictor(NodePredictor):
    hops: int
    weights: Weights

    def predict(self, data: NodeDataset, context: RunContext) -> AnyArray:
        with limit_blas_in_prediction(context):
            return self.build_network(data).compute_outputs()

    def build_network(self, data: NodeDataset) -> GRANDNetwork:
        inputs = select_inputs(data, self.feature_groups)
        if not issparse(inputs):
            inputs = (inputs - self.weights["entry.mean"]) * self.weights["entry.scale"]
            inputs = np.ascontiguousarray(inputs, np.float32)
        graph = data.graph.undirected().simple()
        adjacency = csr_array((graph.compute_relative_weights(), graph.indices, graph.indptr), (graph.num_nodes,) * 2)
        self_loops = diags_array(np.where(adjacency.diagonal() == 0, 1.0, 0.0))
        return GRANDNetwork(inputs, normalize_symmetric(adjacency + self_loops), self.hops, self.weights)


@dataclass(frozen=True)
class GRANDEstimator:
    """For a multiclass target. It runs on one CPU thread, since its steps are too short for more, or for a GPU."""

    hops: int = 5
    epochs: int = 60
    early_stopping_rounds: int = 15
    learning_rate: float = 0.01
    initial_weights: Weights | None = field(default=None, compare=False)  # of the fit that a refit continues

    @classmethod
    def list_candidates(cls, data: NodeDataset, plan: CandidatePlan) -> dict[str, Self]:
        if not data.is_plain or not plan.is_transductive or not isinstance(data.target, MulticlassTarget):
            return {}
        has_dense_labels = len(plan.split.train) >= DENSE_LABEL_FRACTION * data.graph.num_nodes
        if not plan.is_exhaustive:
            is_tried = plan.effort == "medium" and plan.is_homophilous and data.attributes and not has_dense_labels
            is_tried = is_tried and data.pass_cost <= MAX_MEDIUM_COST
            estimators = [cls(epochs=12, early_stopping_rounds=4, learning_rate=0.03)] if is_tried else []
        elif data.pass_cost > MAX_FULL_BATCH_COST:
            estimators = []
        elif has_dense_labels:
            estimators = [cls(epochs=30, early_stopping_rounds=7)]
        else:
            estimators = [cls(hops=3), cls(hops=8)] if data.pass_cost <= MAX_TWO_RUN_COST else [cls()]
        return {f"GRAND with {estimator.hops} hops": estimator for estimator in estimators}

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[GRANDPredictor]:
        groups: tuple[FeatureGroup, ...] = ("attributes",) if data.attributes else ("embeddings",)
        if self.initial_weights:
            weights = {name: array.copy() for name, array in self.initial_weights.items()}
        else:
            weights = draw_initial_weights(select_inputs(data, groups), data.target.output_count, context.create_rng())
        predictor = GRANDPredictor(groups, self.hops, weights)
        network = predictor.build_network(data)
        y_train = data.target.get_training_values()[split.train]

        def compute_gradients(step: int, rng: np.random.Generator) -> tuple[float, list[Float32Array]]:
            progress = 1 if self.initial_weights else min((step + 1) * self.learning_rate / WARM_UP_PROGRESS, 1)
            return network.compute_loss_and_gradients(split.train, y_train, CONSISTENCY_WEIGHT * progress, rng)

        weight_decay = WEIGHT_DECAY / len(split.train)
        history = train_arrays(
            {name: weights[name] for name in PARAMETER_NAMES},
            compute_gradients,
            build_validator(lambda: network.compute_outputs()[split.validation], data.target, split.validation),
            AdamSchedule(self.epochs, STEPS_PER_EPOCH, self.early_stopping_rounds, self.learning_rate, weight_decay),
            identify_stage("node-grand", groups, data, split, hops=self.hops),
            context,
            f"GRAND, {self.hops} hops",
        )
        epochs = max(history.best_epoch // REFIT_EPOCH_DIVISOR, MIN_REFIT_EPOCHS)
        tuned = replace(self, epochs=epochs, learning_rate=REFIT_LEARNING_RATE, initial_weights=weights)
        with threadpool_limits(1, "blas"):
            return FitResult(predictor, network.compute_outputs(), tuned_estimator=tuned)


def draw_initial_weights(inputs: AnyArray | csr_array, class_count: int, rng: np.random.Generator) -> Weights:
    weights = {
        "entry.linear.weight": draw_glorot_weights(inputs.shape[1], HIDDEN_WIDTH, rng),
        "hidden.bias": np.zeros(HIDDEN_WIDTH, np.float32),
        "out.weight": draw_glorot_weights(HIDDEN_WIDTH, class_count, rng),
        "bias": np.zeros(class_count, np.float32),
    }
    if not isinstance(inputs, csr_array):
        weights["entry.mean"], weights["entry.scale"] = fit_standardization(inputs, DENSE_ROW_NORM)
    return weights


def select_inputs(data: NodeDataset, groups: tuple[FeatureGroup, ...]) -> AnyArray | csr_array:
    inputs = data.attribute_matrix if "attributes" in groups else data.embeddings[0]
    return csr_array(inputs, dtype=np.float32) if issparse(inputs) else np.asarray(inputs)


def compute_consistency_loss(
    logits: Float32Array, rows: Indices, y_true: AnyArray, consistency_weight: float
) -> tuple[float, Float32Array]:
    """Return the loss and its gradient. `logits` is `[views, classes, nodes]`, for fast sums, and is overwritten.

    The loss is the cross-entropy on `rows`, plus each view's squared distance from the detached, sharpened mean.
    """
    logits -= logits.max(axis=1, keepdims=True)
    probabilities = np.exp(np.maximum(logits, MIN_RELATIVE_LOGIT, out=logits), out=logits)
    probabilities *= 1 / probabilities.sum(axis=1, keepdims=True)
    sharpened = np.square(probabilities.sum(axis=0))
    sharpened *= 1 / sharpened.sum(axis=0)
    gradient = probabilities - sharpened
    distance_weight = consistency_weight / probabilities[:, 0].size
    loss = distance_weight * np.vdot(gradient, gradient) - np.log(probabilities[:, y_true, rows]).mean()
    label_weights = np.zeros(probabilities.shape[2], np.float32)
    label_weights[rows] = 1 / (len(probabilities) * len(rows))
    gradient *= 2 * distance_weight
    gradient += label_weights - np.einsum("vcn,vcn->vn", gradient, probabilities)[:, None]
    gradient *= probabilities
    gradient[:, y_true, rows] -= label_weights[rows]
    return float(loss), gradient
