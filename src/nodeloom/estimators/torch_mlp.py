"""The MLP of `mlp.py` in torch, which can train on a GPU. A named embedding method classifies with it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array, issparse
from torch import Tensor, nn

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import NeuralMethod
from nodeloom.estimators.mlp import (
    BATCH_SIZE,
    DENSE_ROW_NORM,
    DROPOUT,
    GROUP_LASSO,
    HIDDEN_WIDTH,
    MAX_STEPS_PER_EPOCH,
    MIN_STEPS_PER_EPOCH,
    WEIGHT_DECAY,
    MLPPredictor,
    select_input_dropout,
)
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_features import FeatureBlocks, FeatureGroup
from nodeloom.estimators.node_networks import fit_standardization, identify_stage
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import Target
from nodeloom.graph.adjacency import to_dense
from nodeloom.model_selection.protocols import FitResult
from nodeloom.nn import Activation, Linear, Sparse, dropout
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.thread_limits import limit_threads_by_workload
from nodeloom.training import torch_utils
from nodeloom.training.losses import get_loss_function, get_validation_metric
from nodeloom.training.torch_trainer import train_module
from nodeloom.training.torch_utils import configure_torch, to_device, to_tensor


class BlockInputLayer(nn.Module):
    """The first layer for one block. A dense block is centered and scaled, so that none dominates."""

    mean: Tensor
    scale: Tensor

    def __init__(self, block: AnyArray | csr_array) -> None:
        super().__init__()
        self.linear = Linear(block.shape[1], HIDDEN_WIDTH)
        self.dropout_rate = select_input_dropout(block)
        if not issparse(block):
            mean, scale = fit_standardization(to_dense(block), DENSE_ROW_NORM)
            self.register_buffer("mean", torch.tensor(mean))
            self.register_buffer("scale", torch.tensor(scale))

    def forward(self, x: Tensor | Sparse) -> Tensor:
        x = x if isinstance(x, Sparse) else (x - self.mean) * self.scale
        out: Tensor = self.linear(dropout(x, self.dropout_rate, self.training))
        return out


class BlockMLP(nn.Module):
    """One hidden layer. `prior_outputs` are added to its outputs, since the bias of a rare label converges slowly."""

    def __init__(self, blocks: FeatureBlocks, prior_outputs: AnyArray) -> None:
        super().__init__()
        self.entries = nn.ModuleList(BlockInputLayer(block) for block in blocks)
        self.hidden = Activation(HIDDEN_WIDTH, "relu", DROPOUT)
        self.out = Linear(HIDDEN_WIDTH, len(prior_outputs))
        self.register_buffer("start", torch.tensor(prior_outputs, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(len(prior_outputs)))

    def forward(self, batch: list[Tensor | Sparse]) -> Tensor:
        total = sum(layer(x) for layer, x in zip(self.entries, batch, strict=True))
        out: Tensor = self.out(self.hidden(total)) + self.bias + self.start
        return out


@dataclass(frozen=True)
class TorchMLPEstimator:
    feature_groups: tuple[FeatureGroup, ...] = ("embeddings", "attributes")
    epochs: int = 100

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[MLPPredictor]:
        seed_labels = data.get_seed_labels(split.train)
        blocks = data.get_blocks(self.feature_groups, seed_labels)
        target = data.target
        y_true = target.get_training_values()
        loss_function = get_loss_function(y_true)
        count = len(split.train)
        method = NeuralMethod(epochs=self.epochs, patience=8, learning_rate=0.01, weight_decay=WEIGHT_DECAY / count)
        batch_count = min(math.ceil(count / BATCH_SIZE), MAX_STEPS_PER_EPOCH)
        batch_rows = np.array_split(context.create_rng().permutation(split.train), batch_count)
        workload = len(batch_rows[0]) * (HIDDEN_WIDTH + target.output_count)
        with configure_torch(limit_threads_by_workload(context, workload)) as device:
            batches = [(build_batch(blocks, rows, device), to_tensor(y_true[rows], device)) for rows in batch_rows]
            validation_batch = build_batch(blocks, split.validation, device)
            prior_outputs = target.estimates_to_outputs(target.encode_targets(split.train).mean(axis=0))
            fitted = data.get_preprocessing_rows(split.train)
            network = to_device(
                BlockMLP(blocks if fitted is None else [x[fitted] for x in blocks], prior_outputs), device
            )

            def generate_losses() -> Iterator[Tensor]:
                for batch, y_batch in batches * math.ceil(MIN_STEPS_PER_EPOCH / batch_count):
                    norm_sum = sum(weight.norm() for weight in network.entries.parameters())
                    yield loss_function(network(batch), y_batch) + GROUP_LASSO / count**0.5 * norm_sum

            validate = build_validator(lambda: network(validation_batch), target, split.validation, device)
            identity = identify_stage("mlp", self.feature_groups, data, split)
            history = train_module(network, generate_losses, validate, method, identity, context, "MLP")
        predictor = MLPPredictor(self.feature_groups, torch_utils.export_weights(network), seed_labels=seed_labels)
        tuned = replace(self, epochs=history.best_epoch)
        return FitResult(predictor, predictor.predict(data, context), tuned_estimator=tuned)


def build_batch(blocks: FeatureBlocks, rows: Indices | slice, device: torch.device) -> list[Tensor | Sparse]:
    batch = (Sparse.of(x[rows]) if issparse(x) else torch.tensor(x[rows], dtype=torch.float32) for x in blocks)
    return [to_device(x, device) for x in batch]


def build_validator(
    compute_outputs: Callable[[], Tensor], target: Target, rows: Indices, device: torch.device
) -> Callable[[], float] | None:
    """Return a function that scores `compute_outputs()` against the labels of `rows`, or None without rows."""
    y_true = target.get_training_values()
    metric = get_validation_metric(y_true, target.explicit_metric)
    y_validation = to_tensor(y_true[rows], device)
    return (lambda: float(metric(compute_outputs(), y_validation))) if len(rows) else None
