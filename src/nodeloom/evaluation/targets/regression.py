"""The target with one number for each example."""

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation import metrics
from nodeloom.evaluation.splitters import Indices
from nodeloom.evaluation.targets.base import Target
from nodeloom.evaluation.targets.output_spec import OutputSpec

REGRESSION_TOLERANCE = 0.5  # standard deviations within which a predicted value counts as correct


class RegressionTarget(Target):
    baseline_name = "the mean"
    metric = staticmethod(metrics.compute_regression_metrics)
    output_count = 1

    def __init__(
        self, values: pl.Series, mean: float, standard_deviation: float, spec: OutputSpec | None = None
    ) -> None:
        self.spec = spec or OutputSpec(mean=mean, standard_deviation=standard_deviation)
        self.y_true = values.to_numpy()
        self.mean = mean
        self.standard_deviation = standard_deviation

    def get_training_values(self) -> AnyArray:
        return np.asarray(np.nan_to_num((self.y_true - self.mean) / self.standard_deviation), np.float32)

    def get_labeled_mask(self) -> AnyArray:
        return np.asarray(~np.isnan(self.y_true))

    def encode_targets(self, rows: Indices) -> AnyArray:
        return self.get_training_values()[rows, None]

    def get_strata(self, rows: Indices) -> AnyArray:
        return np.argsort(np.argsort(self.y_true[rows], kind="stable")) // 10

    def outputs_to_estimates(self, outputs: AnyArray) -> AnyArray:
        return outputs

    def estimates_to_outputs(self, estimates: AnyArray) -> AnyArray:
        return estimates

    def decode_predictions(self, estimates: AnyArray, threshold: float | None) -> tuple[AnyArray, AnyArray]:
        values = estimates[:, 0].astype(float)
        return self.mean + self.standard_deviation * values, np.c_[np.zeros(len(values)), values, np.abs(values)]

    def compute_correctness(self, y_pred: AnyArray, rows: Indices) -> AnyArray:
        return np.asarray(np.abs(y_pred - self.y_true[rows]) <= REGRESSION_TOLERANCE * self.standard_deviation, float)

    def format_predictions(self, y_pred: AnyArray) -> pl.Series:
        return pl.Series(y_pred)

    def describe(self, threshold: float | None) -> str:
        tolerance = REGRESSION_TOLERANCE * self.standard_deviation
        return f"a number, whose confidence is its probability of being within {tolerance:.3g}"
