"""An MLP for more labels than a dense `[nodes, labels]` matrix can hold. It keeps each node's most probable ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import NeuralMethod
from nodeloom.estimators import mlp
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_features import FeatureGroup, NodePredictor
from nodeloom.estimators.node_networks import identify_stage
from nodeloom.estimators.torch_mlp import BlockMLP, build_batch
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import MulticlassTarget, Target
from nodeloom.features.graph_features import subsample_rows
from nodeloom.graph.adjacency import to_dense
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.training import torch_utils
from nodeloom.training.losses import get_loss_function, get_validation_metric
from nodeloom.training.torch_trainer import train_module
from nodeloom.training.torch_utils import configure_torch, to_device, to_tensor

MAX_BATCH_ENTRIES = 2**22  # rows × labels in any dense matrix
MIN_BATCH_SIZE = 32
MAX_SAMPLE_SIZE = 2000  # of the nodes that give the input scales, and of those that stop training
MAX_STEPS_PER_EPOCH = 128
MIN_VALIDATION_ERROR = 0.02  # below which training stops, since on easy labels the error approaches 0 indefinitely
TOP_LABEL_COUNT = 32
MIN_PROBABILITY = 0.005  # of a kept label, other than the most probable


@dataclass(frozen=True, eq=False)
class SparseMLPPredictor(NodePredictor):
    """Predicts sparse estimates, not logits."""

    weights: torch_utils.Weights

    def predict(self, data: NodeDataset, context: RunContext) -> csr_array:
        nodes = np.arange(data.example_count)
        target = data.target
        chunks = []
        with configure_torch(context) as device:
            with torch_utils.PrivateGeneratorMode():
                network = BlockMLP(data.read_rows(self.feature_groups, nodes[:1]), np.zeros(target.output_count))
            network = torch_utils.load_weights(network, self.weights, device)
            for rows in iter_row_blocks(len(nodes), max(target.output_count, mlp.HIDDEN_WIDTH), MAX_BATCH_ENTRIES):
                logits = network(build_batch(data.read_rows(self.feature_groups, nodes[rows]), slice(None), device))
                chunks.append(keep_top_labels(logits.softmax(1) if is_multiclass(target) else logits.sigmoid()))
        return csr_array(vstack(chunks, format="csr"))


@dataclass(frozen=True)
class SparseMLPEstimator:
    """Each step reads a random batch, so memory does not grow with nodes × labels."""

    feature_groups: tuple[FeatureGroup, ...] = ("attributes",)
    epochs: int = 30

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[SparseMLPPredictor]:
        target = data.target
        groups = self.feature_groups
        count = len(split.train)
        max_row_count = max(MAX_BATCH_ENTRIES // target.output_count, MIN_BATCH_SIZE)
        batch_size = min(mlp.BATCH_SIZE, max_row_count)
        step_count = int(np.clip(math.ceil(count / batch_size), mlp.MIN_STEPS_PER_EPOCH, MAX_STEPS_PER_EPOCH))
        method = NeuralMethod(epochs=self.epochs, patience=3, learning_rate=0.01, weight_decay=mlp.WEIGHT_DECAY / count)
        rng = context.create_rng()
        sample, validation = (subsample_rows(rows, MAX_SAMPLE_SIZE, rng) for rows in (split.train, split.validation))
        y_example = get_labels(target, sample[:1])
        prior_outputs = target.estimates_to_outputs(target.encode_targets(split.train).mean(axis=0))
        with configure_torch(context) as device:
            network = to_device(BlockMLP(data.read_rows(groups, sample), prior_outputs), device)

            def compute_outputs(rows: Indices) -> tuple[Tensor, Tensor]:
                outputs = network(build_batch(data.read_rows(groups, rows), slice(None), device))
                return outputs, to_tensor(get_labels(target, rows), device)

            def generate_losses() -> Iterator[Tensor]:
                for indices in torch.randint(count, (step_count, batch_size)).numpy():
                    yield get_loss_function(y_example)(*compute_outputs(split.train[indices]))

            def validate() -> float:
                metric = get_validation_metric(y_example)
                batches = (validation[rows] for rows in iter_row_blocks(len(validation), 1, max_row_count))
                error_sum = sum(len(rows) * float(metric(*compute_outputs(rows))) for rows in batches)
                return max(error_sum / len(validation), MIN_VALIDATION_ERROR)

            identity = identify_stage("sparse-mlp", groups, data, split)
            validator = validate if len(validation) else None
            history = train_module(network, generate_losses, validator, method, identity, context, "MLP")
        predictor = SparseMLPPredictor(groups, torch_utils.export_weights(network))
        tuned = replace(self, epochs=history.best_epoch)
        return FitResult(predictor, predictor.predict(data, context), tuned_estimator=tuned)


def is_multiclass(target: Target) -> bool:
    return isinstance(target, MulticlassTarget)


def get_labels(target: Target, rows: Indices) -> AnyArray:
    """Return `rows` of `target.get_training_values()`, which for label sets would be a dense matrix of all nodes."""
    return np.asarray(target.y_true[rows]) if is_multiclass(target) else to_dense(target.encode_targets(rows)) > 0


def keep_top_labels(probabilities: Tensor) -> csr_array:
    row_count, label_count = probabilities.shape
    values, labels = (top.numpy(force=True) for top in probabilities.topk(min(TOP_LABEL_COUNT, label_count)))
    rows, ranks = np.nonzero((values >= MIN_PROBABILITY) | (np.arange(values.shape[1]) == 0))
    coordinates = rows.astype(np.int32), labels[rows, ranks].astype(np.int32)
    return csr_array((values[rows, ranks], coordinates), (row_count, label_count))
