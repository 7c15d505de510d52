"""Decision rules for a metric. The predicted class maximizes its probability times its class weight."""

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation.metrics import compute_multiclass_metrics, score_class_counts
from nodeloom.evaluation.ranking import PROBABILITY_METRICS, ClassProbabilities

LABEL_PRIOR_STRENGTH = 30  # with this many examples of the rarest class, labels and probabilities weigh equally
MIN_CLASS_WEIGHT = 1e-12
FREQUENCY_EXPONENTS = np.linspace(0, 1, 11)
MULTILABEL_THRESHOLDS = (0.5, 0.4, 0.3, 0.2, 0.1, 0.05)


def fit_class_weights(
    metric_name: str, probabilities: AnyArray, indicators: AnyArray, weights: AnyArray, positive_index: int | None
) -> AnyArray:
    """Return the class weights under which `probabilities` score best against the one-hot `indicators`.

    The best rule for a few positives is mostly noise, so the labels are shrunk toward the probabilities, which gives
    the expected score. For more than two classes, the weights are a power of the inverse class frequencies (Menon and
    others, 2021). `weights` are those of the rows.
    """
    rarest_count = (weights @ indicators).min()
    label_weight = rarest_count / (rarest_count + LABEL_PRIOR_STRENGTH)
    soft_labels = (label_weight * indicators + (1 - label_weight) * probabilities) * weights[:, None]
    support = soft_labels.sum(axis=0)
    if positive_index is not None:
        return build_binary_weights(
            fit_binary_threshold(metric_name, probabilities[:, positive_index], soft_labels, positive_index),
            positive_index,
        )

    def compute_score(class_weights: AnyArray) -> float:
        y_pred = (probabilities * class_weights).argmax(axis=1)
        true_positives = np.bincount(y_pred, soft_labels[np.arange(len(y_pred)), y_pred], len(support))
        predicted = np.bincount(y_pred, weights, len(support))
        return float(score_class_counts(true_positives, support, predicted, None)[metric_name])

    return np.asarray(max(((support + 1) ** -exponent for exponent in FREQUENCY_EXPONENTS), key=compute_score))


def fit_binary_threshold(metric_name: str, scores: AnyArray, soft_labels: AnyArray, positive_index: int) -> float:
    """Try a threshold midway between each two distinct `scores`, and beyond both ends."""
    values, levels = np.unique(scores, return_inverse=True)
    columns = soft_labels.T[[1 - positive_index, positive_index]]
    negatives_below, positives_below = (np.r_[0, np.bincount(levels, column).cumsum()] for column in columns)
    support = np.array([negatives_below[-1:], positives_below[-1:]])
    true_positives = np.array([negatives_below, support[1] - positives_below])
    below = negatives_below + positives_below
    metric_values = score_class_counts(true_positives, support, np.array([below, below[-1] - below]), 1)[metric_name]
    thresholds = (np.r_[0, values] + np.r_[values, 1]) / 2
    return float(thresholds[metric_values.argmax()])


def build_binary_weights(threshold: float, positive_index: int) -> AnyArray:
    """Return the class weights that predict the positive class where its probability exceeds `threshold`."""
    threshold = min(max(threshold, MIN_CLASS_WEIGHT), 1 - MIN_CLASS_WEIGHT)
    return np.where(np.arange(2) == positive_index, 1 - threshold, threshold)


def score_probabilities(metric_name: str, held_out: ClassProbabilities) -> float:
    """Return one metric for comparing models, or 0.5 for a ranking metric that is undefined on `held_out`.

    Class weights come from the probabilities alone, so they cannot inflate the score.
    """
    indicators, probabilities, is_multilabel, positive_index = held_out
    weights = np.ones(len(indicators))
    if metric_name == "log_loss":
        return float(held_out.compute_log_losses().mean())
    if metric_name in PROBABILITY_METRICS:
        return held_out.build_metric()(weights).get(metric_name, 0.5)
    if is_multilabel:
        axis = 0 if metric_name == "macro_f1" else None

        def compute_f1(y_true: AnyArray, threshold: float) -> float:
            y_pred = probabilities >= threshold
            return float(np.mean(2 * (y_true * y_pred).sum(axis) / (y_true.sum(axis) + y_pred.sum(axis) + 1e-9)))

        return compute_f1(indicators, max(MULTILABEL_THRESHOLDS, key=lambda value: compute_f1(probabilities, value)))
    if metric_name != "accuracy":
        probabilities = probabilities * fit_class_weights(
            metric_name, probabilities, probabilities, weights, positive_index
        )
    y_true = np.where(indicators.any(axis=1), indicators.argmax(axis=1), indicators.shape[1])
    return compute_multiclass_metrics(y_true, probabilities.argmax(axis=1), weights, positive_index)[metric_name]


def compute_validation_error(metric_name: str, y_true: AnyArray, estimates: AnyArray) -> float:
    """Return the error for early stopping on `metric_name`. `y_true` is as `Target.get_training_values` returns it.

    A hundredth of the squared error breaks the ties of a metric that counts examples. The positive class is the rarer.
    """
    if metric_name in ("rmse", "mae"):
        return float(np.mean(np.abs(estimates[:, 0] - y_true) ** (2 if metric_name == "rmse" else 1)))
    is_multilabel = y_true.ndim == 2
    indicators = y_true if is_multilabel else y_true[:, None] == np.arange(estimates.shape[1])
    is_binary = not is_multilabel and estimates.shape[1] == 2
    positive_index = int(indicators[:, 1].mean() <= 0.5) if is_binary else None
    score = score_probabilities(metric_name, ClassProbabilities(indicators, estimates, is_multilabel, positive_index))
    return score if metric_name == "log_loss" else 1 - score + 0.01 * float(np.square(estimates - indicators).mean())
