"""What the NumPy networks of `classify` share: initial weights, dropout, losses and checkpoint identities."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.backends.numba.activation import activate
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_features import EMBEDDING_GROUPS, FeatureGroup
from nodeloom.evaluation.decision import compute_validation_error
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import MultilabelTarget, RegressionTarget, Target
from nodeloom.graph.adjacency import to_dense
from nodeloom.training.hashing import StageIdentity

NO_BIAS = np.empty(0, np.float32)
MIN_RELATIVE_LOGIT = -30  # products of smaller probabilities would be subnormal, which is slow


class InputDropout:
    """Draws dropout on a fixed dense or sparse matrix. A rate of 0 copies nothing."""

    def __init__(self, inputs: Float32Array | csr_array, rate: float) -> None:
        self.inputs = inputs
        self.rate = rate
        if isinstance(inputs, csr_array):  # each draw replaces only the values of these two
            self.view = inputs.copy()
            self.transposed = csr_array((np.arange(inputs.nnz), inputs.indices, inputs.indptr), inputs.shape).T.tocsr()
            self.transposed_order = self.transposed.data

    def draw_view(self, key: int) -> tuple[Float32Array | csr_array, Float32Array | csr_array]:
        """Return the inputs after dropout, and their transpose. Both are valid until the next call."""
        if not isinstance(self.inputs, csr_array):
            view = apply_dropout(self.inputs, self.rate, key) if self.rate else self.inputs
            return view, view.T
        self.view.data = apply_dropout(self.inputs.data[None], self.rate, key)[0]
        self.transposed.data = self.view.data.take(self.transposed_order)
        return self.view, self.transposed


def apply_dropout(
    x: Float32Array, rate: float, key: int, bias: Float32Array = NO_BIAS, negative_slope: float = 1.0
) -> Float32Array:
    """Return dropout(LeakyReLU(x + bias)). The default `negative_slope` makes the activation the identity."""
    out = np.empty_like(x)
    activate(x, bias, negative_slope, rate, key, out, 0, len(x))
    return out


def draw_glorot_weights(input_width: int, output_width: int, rng: np.random.Generator) -> Float32Array:
    bound = (6 / (input_width + output_width)) ** 0.5
    return np.asarray((2 * rng.random((input_width, output_width), np.float32) - 1) * bound)


def fit_standardization(block: AnyArray, row_norm: float) -> tuple[Float32Array, Float32Array]:
    """Return the mean of a dense block, and the factor that gives its centered rows the mean norm `row_norm`."""
    scale = row_norm / (float(block.var(axis=0).sum()) + 1e-4) ** 0.5
    return block.mean(axis=0).astype(np.float32), np.array(scale, np.float32)


def compute_loss(outputs: Float32Array, y_true: Float32Array, target: Target) -> tuple[float, Float32Array]:
    """Return the mean squared error or cross-entropy against the dense `encode_targets`, and its gradient."""
    count = len(outputs)
    if isinstance(target, RegressionTarget):
        errors = outputs - y_true
        return float(np.vdot(errors, errors)) / count, errors * (2 / count)
    if isinstance(target, MultilabelTarget):
        estimates = 1 / (1 + np.exp(-outputs.clip(MIN_RELATIVE_LOGIT, -MIN_RELATIVE_LOGIT)))
        likelihoods = np.abs(1 - y_true - estimates)
    else:
        estimates = np.exp(np.maximum(outputs - outputs.max(axis=1, keepdims=True), MIN_RELATIVE_LOGIT))
        estimates /= estimates.sum(axis=1, keepdims=True)
        likelihoods = np.einsum("nc,nc->n", estimates, y_true)
    return -float(np.log(likelihoods + 1e-12).sum()) / count, (estimates - y_true) / count


def build_validator(compute_outputs: Callable[[], Any], target: Target, rows: Indices) -> Callable[[], float] | None:
    """Return a function that gives the error of `compute_outputs()` on `rows`, or None without rows.

    The default error is the loss, or for classes the Brier score, which is bounded per example.
    """
    if not len(rows):
        return None
    y_true = to_dense(target.encode_targets(rows)).astype(np.float32)
    values = target.get_training_values()[rows]

    def validate() -> float:
        outputs = compute_outputs()
        if target.explicit_metric is not None and np.isfinite(outputs).all():
            estimates = target.outputs_to_estimates(outputs.astype(np.float64))
            return compute_validation_error(target.explicit_metric, values, estimates)
        if isinstance(target, MultilabelTarget):
            return compute_loss(outputs, y_true, target)[0]
        return float(np.square(target.outputs_to_estimates(outputs) - y_true).sum()) / len(rows)

    return validate


def identify_stage(
    name: str, groups: tuple[FeatureGroup, ...], data: NodeDataset, split: Split, **settings: int
) -> StageIdentity:
    """Return a checkpoint identity that also names the fitted transforms behind `groups`."""
    features: list[str] = list(groups)
    if "neighborhood" in groups and data.state.principal_axes is not None:
        features.append("pca")
    if data.state.raw_embedder and EMBEDDING_GROUPS.intersection(groups):
        features.append("walks")
    if data.state.preparation.node_encoder.text_encoders:
        features.append("text")
    return StageIdentity(name, settings=settings, inputs=(split.train, split.validation), features=tuple(features))
