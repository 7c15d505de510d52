"""`OutputSpec`: the meaning of a model's outputs, and the metrics and options that suit them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.config.options import METRIC_NAMES, format_argument
from nodeloom.evaluation.ranking import PROBABILITY_METRICS
from nodeloom.runtime.resources import require_memory

MAX_BALANCED_FREQUENCY = 0.85  # of the most frequent class. Above it, accuracy says little about the other classes.
METRIC_ALIASES = {"ap": "average_precision", "pr_auc": "average_precision", "roc_auc": "auc", "logloss": "log_loss"}


@dataclass(frozen=True, eq=False)
class OutputSpec:
    """The meaning of a model's outputs. Test labels never affect it."""

    labels: pl.Series | None = None  # None for regression
    is_multilabel: bool = False
    mean: float = 0.0
    standard_deviation: float = 1.0
    metric: str | None = None  # the `metric` option, as `resolve_metric` returns it
    is_imbalanced: bool = False  # one class holds more than `MAX_BALANCED_FREQUENCY` of the training labels
    is_first_class_positive: bool = False

    @property
    def positive_index(self) -> int | None:
        """The class of a binary target that F1, precision, recall and the ranking metrics are about."""
        is_binary = self.labels is not None and len(self.labels) == 2 and not self.is_multilabel
        return int(not self.is_first_class_positive) if is_binary else None

    @property
    def main_metric(self) -> str:
        return self.metric or self.decision_metric

    @property
    def decision_metric(self) -> str:
        """The metric that the threshold or the class weights optimize."""
        if self.metric is not None and self.metric not in PROBABILITY_METRICS:
            return self.metric
        if self.labels is None:
            return "rmse"
        return self.f1_name if self.is_multilabel or self.is_imbalanced else "accuracy"

    @property
    def f1_name(self) -> str:
        if self.is_multilabel:
            return "micro_f1"
        return "macro_f1" if self.positive_index is None else "f1"

    def list_metrics(self) -> tuple[str, ...]:
        """Return the values of `metric` that suit this target."""
        if self.labels is None:
            return "rmse", "mae"
        decisions = ("micro_f1",) if self.is_multilabel else ("accuracy", "balanced_accuracy")
        return *decisions, "f1", "macro_f1", "average_precision", "auc", "log_loss"

    def list_reported_metrics(self) -> tuple[str, ...]:
        """Return the metrics of an evaluation, the main one first."""
        names: tuple[str, ...] = "average_precision", "auc", "precision_at_k"
        if self.labels is None:
            names = "rmse", "mae"
        elif self.is_multilabel:
            names = "micro_f1", "macro_f1", *names
        elif self.positive_index is None:
            names = "accuracy", "macro_f1", *names
        elif self.is_imbalanced:
            names = "f1", "precision", "recall", *names, "accuracy", "macro_f1"
        else:
            names = "accuracy", "macro_f1", "f1", "precision", "recall", *names
        return tuple(dict.fromkeys([self.main_metric, *names]))

    def resolve_metric(self, metric: str | None) -> str | None:
        """Return the name under which `metric` is reported, or raise `InputError` if it does not suit this target."""
        if metric is None:
            return None
        if (name := parse_metric_name(metric)) not in self.list_metrics():
            kind = "numbers" if self.labels is None else "sets of labels" if self.is_multilabel else "classes"
            problem = f"{format_argument('metric', metric)} does not apply, since the target holds {kind}."
            raise InputError(f"{problem} Use one of {', '.join(self.list_metrics())}.")
        return self.f1_name if name == "f1" else name

    def check_probabilities(self, probabilities: bool, count: int) -> None:
        """Raise `InputError` if the option `probabilities` cannot be followed for `count` examples."""
        if not isinstance(probabilities, bool | np.bool_):
            raise InputError(f"`probabilities` must be true or false, not {probabilities!r}.")
        if probabilities and self.labels is None:
            raise InputError(
                "`probabilities=True` needs classes, but the target holds numbers. Omit it, or train with "
                "`classification=True`."
            )
        if probabilities and self.labels is not None:
            require_memory(40 * count * len(self.labels), f"For {len(self.labels):,} classes, omit `probabilities`.")


def parse_metric_name(metric: object) -> str:
    """Return the one of `METRIC_NAMES` that `metric` spells."""
    name = str(metric).casefold().replace("-", "_")
    name = METRIC_ALIASES.get(name, name)
    if name not in METRIC_NAMES:
        raise InputError(f"`metric` must be one of {', '.join(METRIC_NAMES)}, not {metric!r}.")
    return name
