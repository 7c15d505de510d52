"""`Target`: what every kind of prediction target implements."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation import metrics
from nodeloom.evaluation.splitters import Indices
from nodeloom.evaluation.targets.output_spec import OutputSpec


class Target(ABC):
    """`y_true` covers every example. Everything else is derived from the training rows."""

    y_true: Any
    output_count: int  # per example
    baseline_name: ClassVar[str]
    metric: metrics.Metric
    spec: OutputSpec

    @property
    def explicit_metric(self) -> str | None:
        """The `metric` option. Without it, training and selection minimize a proper scoring rule."""
        return self.spec.metric

    @abstractmethod
    def get_training_values(self) -> AnyArray:
        """Return what a loss function takes: class indices, a boolean matrix, or standardized values."""

    @abstractmethod
    def get_labeled_mask(self) -> AnyArray:
        """Return whether each example has a label."""

    @abstractmethod
    def encode_targets(self, rows: Indices) -> Any:
        """Return the estimates of a perfect predictor."""

    @abstractmethod
    def get_strata(self, rows: Indices) -> AnyArray:
        """Return the stratum of each of `rows`, for stratified splits."""

    @abstractmethod
    def outputs_to_estimates(self, outputs: AnyArray) -> AnyArray: ...

    @abstractmethod
    def estimates_to_outputs(self, estimates: AnyArray) -> AnyArray: ...

    @abstractmethod
    def decode_predictions(self, estimates: Any, threshold: float | None) -> tuple[Any, AnyArray]:
        """Return the predictions and their calibration features."""

    @abstractmethod
    def compute_correctness(self, y_pred: Any, rows: Indices) -> AnyArray:
        """Return how correct each prediction is, from 0 to 1."""

    @abstractmethod
    def format_predictions(self, y_pred: Any) -> pl.Series: ...

    @abstractmethod
    def describe(self, threshold: float | None) -> str: ...

    def fit_threshold(self, estimates: Any, rows: Indices) -> float | None:
        """Return the best decision threshold on `rows`, if this target needs one."""
        return None

    def filter_learnable(self, rows: Indices) -> Indices:
        """Return those of `rows` whose label the loss function can represent."""
        return rows

    def compute_prior(self, train: Indices) -> Any:
        """Return the baseline's estimates, as a single row."""
        return self.encode_targets(train).mean(axis=0)[None]
