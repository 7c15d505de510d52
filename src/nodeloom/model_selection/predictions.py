"""`Predictions`: decoded estimates, as metrics take them and as columns of a result table."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation.splitters import Indices
from nodeloom.evaluation.targets import LabelTarget, Target

MAX_CONFIDENCE = 0.9999  # so that rounding claims no certainty


@dataclass(frozen=True, eq=False)
class Predictions:
    target: Target
    y_pred: Any
    confidence: AnyArray
    probabilities: AnyArray | None = None  # [examples, classes]. Sparse estimates have them only on request.
    has_probability_columns: bool = False

    def __getitem__(self, rows: Indices) -> Self:
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return replace(self, y_pred=self.y_pred[rows], confidence=self.confidence[rows], probabilities=probabilities)

    def build_columns(self) -> dict[str, Any]:
        """Return `prediction`, `confidence`, and on request `probability_CLASS`, which are not rounded."""
        confidence = np.minimum(self.confidence, MAX_CONFIDENCE).round(4)
        columns = {"prediction": self.target.format_predictions(self.y_pred), "confidence": confidence}
        if self.has_probability_columns:
            assert isinstance(self.target, LabelTarget)
            assert self.probabilities is not None
            names = (f"probability_{name}" for name in self.target.names)
            columns |= zip(names, np.ascontiguousarray(self.probabilities.T), strict=True)
        return columns
