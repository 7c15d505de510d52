"""Prediction targets: multiclass, multilabel and regression.

A predictor returns *outputs* (logits, or standardized values). They map to *estimates* (probabilities, or the same
values), which an ensemble averages and which decode to *predictions*. With very many labels, estimates are sparse.
"""

from nodeloom.evaluation.targets.base import Target
from nodeloom.evaluation.targets.classification import (
    LabelTarget,
    MulticlassTarget,
    MultilabelTarget,
    compute_label_frequencies,
)
from nodeloom.evaluation.targets.output_spec import parse_metric_name
from nodeloom.evaluation.targets.regression import REGRESSION_TOLERANCE, RegressionTarget
from nodeloom.evaluation.targets.spec import TargetSpec

__all__ = [
    "REGRESSION_TOLERANCE",
    "LabelTarget",
    "MulticlassTarget",
    "MultilabelTarget",
    "RegressionTarget",
    "Target",
    "TargetSpec",
    "compute_label_frequencies",
    "parse_metric_name",
]
