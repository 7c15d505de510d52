"""Targets with one class, or a set of labels, for each example."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array, issparse
from scipy.special import expit, softmax

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation import metrics
from nodeloom.evaluation.calibration import compute_log_odds
from nodeloom.evaluation.ranking import ClassProbabilities
from nodeloom.evaluation.splitters import Indices
from nodeloom.evaluation.targets.base import Target
from nodeloom.evaluation.targets.output_spec import OutputSpec
from nodeloom.runtime.formatting import format_nonzero_count

THRESHOLDS = sorted(np.arange(2, 99, 2) / 100, key=lambda value: abs(value - 0.5))  # so that 0.5 wins a tie
MAX_THRESHOLD_ROWS = 10_000


def compute_label_frequencies(indicators: csr_array) -> csr_array:
    """Return one row with the frequency of each label, or 0 for a label too rare ever to be predicted."""
    frequencies = indicators.mean(axis=0)
    frequencies[frequencies < min(*THRESHOLDS, frequencies.max())] = 0
    return csr_array(frequencies[None])


def find_top_columns(estimates: Any) -> AnyArray:
    """Return `argmax(axis=1)` of non-negative estimates. For a sparse matrix, SciPy's loops over the rows in Python."""
    if not issparse(estimates):
        return np.asarray(estimates.argmax(axis=1))
    matrix = csr_array(estimates)
    counts = np.diff(matrix.indptr)
    rows = np.flatnonzero(counts)
    maxima = np.maximum.reduceat(matrix.data, matrix.indptr[rows])
    candidates = np.where(matrix.data < maxima.repeat(counts[rows]), matrix.shape[1], matrix.indices)
    columns = np.zeros(len(counts), np.intp)
    columns[rows] = np.minimum.reduceat(candidates, matrix.indptr[rows]) * (maxima > 0)
    return columns


class LabelTarget(Target):
    """`names` are the labels with a training example. They are indexed first, and only they have an output."""

    def __init__(self, label_lists: pl.Series, names: pl.Series, spec: OutputSpec | None = None) -> None:
        labels = label_lists.explode(empty_as_null=False, keep_nulls=False)
        self.names = names
        self.spec = spec or OutputSpec(names, isinstance(self, MultilabelTarget))
        self.output_count = len(names)
        distinct = labels.unique()
        self.unseen = distinct.filter(~distinct.is_in(self.names.implode())).sort()
        indices = labels.cast(pl.Enum(pl.concat([self.names, self.unseen]))).to_physical().to_numpy()
        indptr = np.r_[0, np.cumsum(label_lists.list.len().fill_null(0).to_numpy())]
        self.indicators = csr_array(
            (np.ones(len(indices), np.float32), indices.astype(np.int32), indptr.astype(np.int32)),
            shape=(len(label_lists), self.output_count + len(self.unseen)),
        )

    def get_labeled_mask(self) -> AnyArray:
        return np.asarray(np.diff(self.indicators.indptr) > 0)

    def encode_targets(self, rows: Indices) -> csr_array:
        return self.indicators[rows][:, : self.output_count]

    def get_strata(self, rows: Indices) -> AnyArray:
        """Stratify by each example's rarest label."""
        indicators = self.encode_targets(rows)
        rarity = np.argsort(np.argsort(indicators.sum(axis=0), kind="stable"))
        return np.asarray(np.minimum.reduceat(rarity[indicators.indices], indicators.indptr[:-1]))

    def compute_prior(self, train: Indices) -> csr_array:
        return compute_label_frequencies(self.encode_targets(train))

    def pair_with_labels(self, probabilities: AnyArray, rows: Indices) -> ClassProbabilities:
        """Return the `probabilities` of `rows` with their labels."""
        indicators = self.encode_targets(rows).astype(bool).toarray()
        return ClassProbabilities(indicators, probabilities, self.spec.is_multilabel, self.spec.positive_index)

    def describe_unseen(self) -> list[str]:
        return format_nonzero_count(len(self.unseen), "held-out label", "with no training example never predicted")


class MulticlassTarget(LabelTarget):
    baseline_name = "the most frequent class"

    def __init__(self, label_lists: pl.Series, names: pl.Series, spec: OutputSpec | None = None) -> None:
        super().__init__(label_lists, names, spec)
        self.metric = partial(metrics.compute_multiclass_metrics, positive_index=self.spec.positive_index)
        count = self.indicators.shape[1]  # the class of a test row with several labels, which never matches
        self.y_true = np.where(self.indicators.sum(axis=1) > 1, count, self.indicators @ np.arange(count)).astype(
            np.int64
        )

    def get_training_values(self) -> AnyArray:
        return np.where(self.y_true < self.output_count, self.y_true, 0)

    def filter_learnable(self, rows: Indices) -> Indices:
        return np.compress(self.y_true[rows] < self.output_count, rows)

    def outputs_to_estimates(self, outputs: AnyArray) -> AnyArray:
        return np.asarray(softmax(outputs, axis=1))

    def estimates_to_outputs(self, estimates: AnyArray) -> AnyArray:
        return np.log(np.maximum(estimates, 1e-9))

    def decode_predictions(self, estimates: Any, threshold: float | None) -> tuple[AnyArray, AnyArray]:
        classes = find_top_columns(estimates)
        probabilities = estimates[np.arange(len(classes)), classes] if len(classes) else np.empty(0)
        return classes, compute_log_odds(probabilities)

    def compute_correctness(self, y_pred: AnyArray, rows: Indices) -> AnyArray:
        return np.asarray(y_pred == self.y_true[rows], float)

    def format_predictions(self, y_pred: AnyArray) -> pl.Series:
        return self.names.gather(y_pred)

    def describe(self, threshold: float | None) -> str:
        return ", ".join([f"one of {self.output_count:,} classes", *self.describe_unseen()])


class MultilabelTarget(LabelTarget):
    baseline_name = "the most frequent labels"
    metric = staticmethod(metrics.compute_multilabel_metrics)

    def __init__(self, label_lists: pl.Series, names: pl.Series, spec: OutputSpec | None = None) -> None:
        super().__init__(label_lists, names, spec)
        self.y_true = self.indicators

    def get_training_values(self) -> AnyArray:
        return np.asarray(self.indicators[:, : self.output_count].astype(bool).toarray())

    def outputs_to_estimates(self, outputs: AnyArray) -> AnyArray:
        return np.asarray(expit(outputs))

    def estimates_to_outputs(self, estimates: AnyArray) -> AnyArray:
        return compute_log_odds(estimates)

    def fit_threshold(self, estimates: Any, rows: Indices) -> float:
        if not len(rows):
            return 0.5
        if len(rows) > MAX_THRESHOLD_ROWS:
            sample = np.linspace(0, len(rows) - 1, MAX_THRESHOLD_ROWS).astype(np.intp)
            return self.fit_threshold(estimates[sample], rows[sample])
        top_labels = self.select_top_labels(estimates)
        y_true = self.y_true[rows]

        def compute_f1(threshold: float) -> float:
            y_pred = self.apply_threshold(estimates, threshold, top_labels)
            return self.metric(y_true, y_pred, np.ones(len(rows)))[self.spec.decision_metric]

        return float(max(THRESHOLDS, key=compute_f1))

    def decode_predictions(self, estimates: Any, threshold: float | None) -> tuple[csr_array, AnyArray]:
        y_pred = self.apply_threshold(estimates, threshold, self.select_top_labels(estimates))
        mean_probabilities = y_pred[:, : self.output_count].multiply(estimates).sum(axis=1) / y_pred.sum(axis=1)
        return y_pred, compute_log_odds(mean_probabilities)

    def select_top_labels(self, estimates: Any) -> csr_array:
        """Return each row's most probable label. It is always predicted, since a labeled example has at least one."""
        count = estimates.shape[0]
        return csr_array((np.ones(count, bool), find_top_columns(estimates), np.arange(count + 1)), estimates.shape)

    def apply_threshold(self, estimates: Any, threshold: float | None, top_labels: csr_array) -> csr_array:
        y_pred = (csr_array(estimates >= threshold) + top_labels).astype(np.float32)
        y_pred.resize(y_pred.shape[0], self.y_true.shape[1])
        return y_pred

    def compute_correctness(self, y_pred: csr_array, rows: Indices) -> AnyArray:
        return np.asarray(y_pred.multiply(self.y_true[rows]).sum(axis=1) / y_pred.sum(axis=1), float)

    def format_predictions(self, y_pred: csr_array) -> pl.Series:
        rows, labels = y_pred.sorted_indices().nonzero()
        pairs = pl.DataFrame({"row": rows, "label": self.names.gather(labels)})
        return pairs.group_by("row", maintain_order=True).agg(pl.col("label").str.join("|"))["label"]

    def describe(self, threshold: float | None) -> str:
        return ", ".join(
            [f"any of {self.output_count:,} labels that score {threshold} or more", *self.describe_unseen()]
        )
