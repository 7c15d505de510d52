"""Metrics of class probabilities: average precision, AUC, precision at K and log loss."""

from typing import NamedTuple

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation.metrics import Scores, WeightedMetric

PROBABILITY_METRICS = ("average_precision", "auc", "precision_at_k", "log_loss")
MIN_LOSS_PROBABILITY = 1e-9  # bounds the loss of a label that has no training example


class ClassProbabilities(NamedTuple):
    """The probabilities `[examples, classes]` of held-out examples, and their boolean `indicators`."""

    indicators: AnyArray
    probabilities: AnyArray
    is_multilabel: bool
    positive_index: int | None = None  # of a binary target, whose other class is not ranked

    def select_rows(self, rows: AnyArray | slice) -> "ClassProbabilities":
        return self._replace(indicators=self.indicators[rows], probabilities=self.probabilities[rows])

    def build_baseline(self) -> "ClassProbabilities":
        """Return the best constant probabilities, which are the frequencies of the classes."""
        return self._replace(probabilities=np.broadcast_to(self.indicators.mean(axis=0), self.indicators.shape))

    def list_ranked_classes(self) -> AnyArray:
        """Return the classes that have both positive and negative examples. Ranking is undefined for the others."""
        counts = self.indicators.sum(axis=0)
        classes = np.flatnonzero((counts > 0) & (counts < len(self.indicators)))
        return classes if self.positive_index is None else classes[classes == self.positive_index]

    def compute_log_losses(self) -> AnyArray:
        """Return the loss of each example. For a multilabel target it is the mean over the labels."""
        if self.is_multilabel:
            likelihoods = np.where(self.indicators, self.probabilities, 1 - self.probabilities)
        else:
            likelihoods = (self.probabilities * self.indicators).sum(axis=1, keepdims=True)
        return np.asarray(-np.log(np.maximum(likelihoods, MIN_LOSS_PROBABILITY)).mean(axis=1))

    def build_metric(self) -> WeightedMetric:
        classes = self.list_ranked_classes()
        losses = self.compute_log_losses()
        ranking_metric = build_ranking_metric(self.indicators.T[classes], self.probabilities.T[classes])
        return lambda weights: ranking_metric(weights) | {"log_loss": losses @ weights / weights.sum()}


def build_ranking_metric(y_true: AnyArray, scores: AnyArray) -> WeightedMetric:
    """Return the metrics of boolean `y_true` and `scores`, both `[classes, examples]`, as means over the classes.

    K is the class's number of positives. Tied scores count as in scikit-learn, and for precision at K in proportion.
    The scores are sorted once, so a call of the metric takes linear time.
    """
    class_count, count = y_true.shape
    if not class_count:
        return lambda _: {}
    order = np.argsort(-scores, axis=1)
    scores = np.take_along_axis(scores, order, axis=1)
    tie_starts = np.flatnonzero(np.c_[np.ones(class_count, bool), scores[:, 1:] != scores[:, :-1]])
    # From here on, the sorted examples of all classes form one sequence.
    positives = np.flatnonzero(np.take_along_axis(y_true, order, axis=1))
    order = order.ravel()
    classes = positives // count
    next_ties = tie_starts.searchsorted(positives, "right")
    # For each positive: the start of its class, and the start and the end of its tie.
    bounds = np.array([classes * count, tie_starts[next_ties - 1], np.r_[tie_starts, len(order)][next_ties]])
    positive_bounds = positives.searchsorted(bounds)

    def compute_scores(weights: AnyArray) -> Scores:
        sorted_weights = weights[order]
        positive_weights = sorted_weights[positives]
        above, through = sum_between(sorted_weights, bounds)
        true_above, true_through = sum_between(positive_weights, positive_bounds)
        positive_totals = np.bincount(classes, positive_weights)[classes]
        false_above = (above - true_above + through - true_through) / 2
        gains = {
            "average_precision": true_through / through,
            "auc": 1 - false_above / (weights.sum() - positive_totals),
            "precision_at_k": ((positive_totals - above) / np.maximum(through - above, 1e-12)).clip(0, 1),
        }
        shares = positive_weights / positive_totals / class_count
        return {name: min(float(shares @ values), 1.0) for name, values in gains.items()}

    return compute_scores


def sum_between(values: AnyArray, bounds: AnyArray) -> AnyArray:
    """Return the sums of `values` from the indices `bounds[0]` up to those in each later row of `bounds`."""
    totals = np.concatenate([[0], values.cumsum()])[bounds]
    return np.asarray(totals[1:] - totals[0])
