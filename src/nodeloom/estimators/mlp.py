"""A multilayer perceptron (MLP) on blocks of node features. It reads no edges, so only labeled nodes cost time.

outputs = ReLU(Σ Xᵢ Wᵢ + b₁) W + b₂ + prior outputs, since the bias of a rare label converges slowly. Each dense block
Xᵢ is centered and scaled, so that none dominates. The weights have the names of those of `torch_mlp.BlockMLP`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.backends.numba.activation import activate_backward
from nodeloom.estimators.node_dataset import CandidatePlan, NodeDataset
from nodeloom.estimators.node_features import (
    MAX_NARROW_OUTPUT_COUNT,
    NARROW_WIDTH,
    FeatureBlocks,
    FeatureGroup,
    NodePredictor,
)
from nodeloom.estimators.node_networks import (
    InputDropout,
    apply_dropout,
    build_validator,
    compute_loss,
    draw_glorot_weights,
    fit_standardization,
    identify_stage,
)
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import Target
from nodeloom.features.graph_features import subsample_rows
from nodeloom.graph.adjacency import multiply_sparse_dense, to_dense
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.thread_limits import limit_blas_in_prediction
from nodeloom.training.array_trainer import AdamSchedule, Weights, train_arrays

HIDDEN_WIDTH = 128
DROPOUT = 0.5
INPUT_DROPOUT = 0.3
MAX_DROPOUT_FREE_WIDTH = 100  # in so narrow a block, no other column can substitute for a dropped one
BATCH_SIZE = 512
MIN_STEPS_PER_EPOCH = 4
MAX_STEPS_PER_EPOCH = 32
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.2  # divided by the number of training nodes
GROUP_LASSO = 0.5  # divided by its square root. It penalizes whole blocks, and so disables useless ones.
DENSE_ROW_NORM = 0.7
MAX_PATH_ROWS = 20_000  # with more examples, boosted trees learn more from aggregates in less time
PREDICTION_ROW_COUNT = 2048


class MLPNetwork:
    """The forward and backward passes over `weights`, which training updates in place."""

    def __init__(self, weights: Weights, block_count: int) -> None:
        self.weights = weights
        self.input_names = tuple(f"entries.{index}.linear.weight" for index in range(block_count))
        self.parameter_names = *self.input_names, "hidden.bias", "out.weight", "bias"

    @classmethod
    def draw(cls, blocks: FeatureBlocks, width: int, prior_outputs: AnyArray, rng: np.random.Generator) -> Self:
        weights = {
            "hidden.bias": np.zeros(width, np.float32),
            "out.weight": draw_glorot_weights(width, len(prior_outputs), rng),
            "bias": np.zeros(len(prior_outputs), np.float32),
            "start": prior_outputs.astype(np.float32),
        }
        for index, block in enumerate(blocks):
            prefix = f"entries.{index}"
            weights[f"{prefix}.linear.weight"] = draw_glorot_weights(block.shape[1], width, rng)
            if not isinstance(block, csr_array):
                weights[f"{prefix}.mean"], weights[f"{prefix}.scale"] = fit_standardization(block, DENSE_ROW_NORM)
        return cls(weights, len(blocks))

    def read_batch(self, blocks: FeatureBlocks, rows: Indices | slice) -> FeatureBlocks:
        batch: FeatureBlocks = []
        for index, block in enumerate(blocks):
            if isinstance(block, csr_array):
                batch.append(block[rows].astype(np.float32, copy=False))
            else:
                centered = np.subtract(block[rows], self.weights[f"entries.{index}.mean"], dtype=np.float32, order="C")
                centered *= self.weights[f"entries.{index}.scale"]
                batch.append(centered)
        return batch

    def sum_inputs(self, batch: Sequence[Any]) -> Float32Array:
        total = multiply_sparse_dense(batch[0], self.weights[self.input_names[0]])
        for x, name in zip(batch[1:], self.input_names[1:], strict=True):
            total += multiply_sparse_dense(x, self.weights[name])
        return total

    def apply_output_layer(self, hidden: Float32Array) -> Float32Array:
        return np.asarray(hidden @ self.weights["out.weight"] + (self.weights["bias"] + self.weights["start"]))

    def compute_outputs(self, batch: FeatureBlocks) -> Float32Array:
        return self.apply_output_layer(np.maximum(self.sum_inputs(batch) + self.weights["hidden.bias"], 0))

    def compute_loss_and_gradients(
        self, inputs: list[InputDropout], y_true: Float32Array, target: Target, rng: np.random.Generator
    ) -> tuple[float, list[Float32Array]]:
        """Return the loss under one draw of each dropout, and its gradients in the order of `parameter_names`."""
        *input_keys, hidden_key = rng.integers(2**62, size=len(inputs) + 1).tolist()
        views, transposed_views = zip(*map(InputDropout.draw_view, inputs, input_keys), strict=True)
        total = self.sum_inputs(views)
        hidden = apply_dropout(total, DROPOUT, hidden_key, self.weights["hidden.bias"], negative_slope=0.0)
        loss, output_gradient = compute_loss(self.apply_output_layer(hidden), y_true, target)
        hidden_gradient = output_gradient @ self.weights["out.weight"].T
        activate_backward(hidden, hidden_gradient, 0.0, DROPOUT, hidden_key, total, 0, len(total))
        ones = np.ones(len(total), np.float32)
        input_gradients = [multiply_sparse_dense(x, total) for x in transposed_views]
        return loss, [*input_gradients, ones @ total, hidden.T @ output_gradient, ones @ output_gradient]


@dataclass(frozen=True, eq=False)
class MLPPredictor(NodePredictor):
    weights: Weights

    def predict(self, data: NodeDataset, context: RunContext) -> AnyArray:
        blocks = data.get_blocks(self.feature_groups, self.seed_labels)
        network = MLPNetwork(self.weights, len(blocks))
        chunks = iter_row_blocks(data.example_count, 1, PREDICTION_ROW_COUNT)
        with limit_blas_in_prediction(context):  # the chunks are too small for more
            return np.concatenate([network.compute_outputs(network.read_batch(blocks, rows)) for rows in chunks])


@dataclass(frozen=True)
class MLPEstimator:
    """It trains on one CPU thread, since its steps are too short for more, or for a GPU."""

    feature_groups: tuple[FeatureGroup, ...] = ("attributes", "neighborhood")
    epochs: int = 100
    early_stopping_rounds: int = 8
    is_narrow: bool = False
    max_rows: int | None = None  # of the training examples, and of the validation examples

    @classmethod
    def from_plan(cls, groups: tuple[FeatureGroup, ...], plan: CandidatePlan, max_rows: int | None = None) -> Self:
        if plan.is_exhaustive:
            return cls(groups, max_rows=max_rows)
        if plan.effort == "medium":
            return cls(groups, early_stopping_rounds=5, is_narrow=True, max_rows=max_rows)
        return cls(groups, epochs=30, early_stopping_rounds=3, is_narrow=True, max_rows=max_rows or MAX_PATH_ROWS)

    @classmethod
    def list_candidates(cls, data: NodeDataset, plan: CandidatePlan) -> dict[str, Self]:
        if not data.is_plain:
            return cls.list_path_candidates(data, plan)
        candidates = {"MLP on node features": cls.from_plan(("attributes",), plan)} if data.attributes else {}
        groups: tuple[FeatureGroup, ...] = ("attributes", *data.graph_groups)
        groups += ("labels",) if plan.is_transductive else ()
        # Without homophily, embeddings are mostly noise.
        if not data.state.embedder or plan.is_exhaustive or (plan.effort == "medium" and not plan.is_homophilous):
            candidates["MLP on neighborhood features"] = cls.from_plan(groups, plan)
        if data.state.embedder:
            groups += ("embeddings", "raw_embeddings" if data.state.raw_embedder else "smoothed_embeddings")
            candidates["MLP with embeddings"] = cls.from_plan(groups, plan)
        return candidates

    @classmethod
    def list_path_candidates(cls, data: NodeDataset, plan: CandidatePlan) -> dict[str, Self]:
        """With node types or label times. Where there are boosted trees, only they read the labels along paths."""
        groups: tuple[FeatureGroup, ...] = ("attributes", *data.graph_groups)
        candidates = {}
        if data.has_path_features:
            candidates["MLP on path features"] = cls.from_plan(groups, plan, MAX_PATH_ROWS)
        if data.state.metapaths and not (data.suits_trees and plan.affords_trees):
            candidates["MLP with labels"] = cls.from_plan((*groups, "labels"), plan, MAX_PATH_ROWS)
        return candidates

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[MLPPredictor]:
        seed_labels = data.get_seed_labels(split.train)
        blocks = data.get_blocks(self.feature_groups, seed_labels)
        rng = context.create_rng()
        if self.max_rows:
            train, validation = (subsample_rows(rows, self.max_rows, rng) for rows in (split.train, split.validation))
            split = replace(split, train=train, validation=validation)
        target = data.target
        fitted = data.get_preprocessing_rows(split.train)
        width = NARROW_WIDTH if self.is_narrow and target.output_count <= MAX_NARROW_OUTPUT_COUNT else HIDDEN_WIDTH
        prior_outputs = target.estimates_to_outputs(target.encode_targets(split.train).mean(axis=0))
        network = MLPNetwork.draw(blocks if fitted is None else [x[fitted] for x in blocks], width, prior_outputs, rng)
        count = len(split.train)
        batch_count = min(math.ceil(count / BATCH_SIZE), MAX_STEPS_PER_EPOCH)
        batches = [
            (
                [InputDropout(x, select_input_dropout(x)) for x in network.read_batch(blocks, rows)],
                to_dense(target.encode_targets(rows)).astype(np.float32),
            )
            for rows in np.array_split(rng.permutation(split.train), batch_count)
        ]
        validation_batch = network.read_batch(blocks, split.validation)
        schedule = AdamSchedule(
            self.epochs,
            batch_count * math.ceil(MIN_STEPS_PER_EPOCH / batch_count),
            self.early_stopping_rounds,
            LEARNING_RATE,
            WEIGHT_DECAY / count,
            GROUP_LASSO / count**0.5,
            network.input_names,
        )
        history = train_arrays(
            {name: network.weights[name] for name in network.parameter_names},
            lambda step, rng: network.compute_loss_and_gradients(*batches[step % batch_count], target, rng),
            build_validator(lambda: network.compute_outputs(validation_batch), target, split.validation),
            schedule,
            identify_stage("node-mlp", self.feature_groups, data, split, width=width),
            context,
            "MLP",
        )
        predictor = MLPPredictor(self.feature_groups, network.weights, seed_labels=seed_labels)
        tuned = replace(self, epochs=history.best_epoch)
        return FitResult(predictor, predictor.predict(data, context), tuned_estimator=tuned)


def select_input_dropout(block: AnyArray | csr_array) -> float:
    return INPUT_DROPOUT if block.shape[1] > MAX_DROPOUT_FREE_WIDTH else 0.0
