"""`CalibratedPredictor`: turns estimates into predictions with a confidence and probabilities, and scores them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import polars as pl
from scipy.sparse import issparse, vstack
from scipy.special import betaincinv

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation.calibration import ConfidenceCalibrator, ProbabilityCalibrator
from nodeloom.evaluation.decision import build_binary_weights, fit_class_weights
from nodeloom.evaluation.evaluators import evaluate_predictions
from nodeloom.evaluation.ranking import PROBABILITY_METRICS
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.evaluation.splitters import Indices, Split, renumber_groups, sample_strata
from nodeloom.evaluation.targets import LabelTarget, MulticlassTarget, Target, TargetSpec
from nodeloom.graph.adjacency import to_dense
from nodeloom.model_selection.predictions import Predictions
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.events import HeldOutScores
from nodeloom.runtime.formatting import format_count, format_name_list, format_nonzero_count
from nodeloom.runtime.resources import require_memory

CROSS_FIT_FOLD_COUNT = 5
MAX_CALIBRATION_CELLS = 100_000  # examples × classes
MAX_RANKED_CLASSES = 100  # beyond which ranking metrics are computed only if `metric` names one
MAX_CURVE_CLASSES = 8
MIN_MISSED_CLASS_COUNT = 10
MIN_THRESHOLD_LIFT = 1.5  # over the positive class's frequency. Without a signal, F1 would flag every example.
FREQUENCY_QUANTILE = 0.975  # of the Clopper-Pearson upper bound, which the threshold is not below either
MIN_SHRINKAGE_FACTOR = 0.01  # which keeps the order of shrunk probabilities


class LabeledDataset(Protocol):
    noun: ClassVar[str]  # of one example

    @property
    def target(self) -> Target: ...

    @property
    def groups(self) -> AnyArray | None:
        """One value per example that is equal for copies, or None if all examples are distinct."""

    @property
    def calibration_feature(self) -> AnyArray:
        """One value per example that bears on the accuracy of its prediction."""


@dataclass(frozen=True, eq=False)
class CalibratedPredictor:
    base: Any  # the `Predictor` of the estimates, usually an `Ensemble`
    target_spec: TargetSpec
    threshold: float | None  # for a multilabel target
    calibrator: ConfidenceCalibrator | None  # without one, the confidence is the predicted class's probability
    prior: Any  # one row of estimates, which gives the baseline
    probability_calibrator: ProbabilityCalibrator | None = None  # without one, the estimates are the probabilities
    class_weights: AnyArray | None = None  # multiply the probabilities before the largest is chosen

    @classmethod
    def fit(
        cls, base: Any, target_spec: TargetSpec, data: LabeledDataset, train: Indices, rows: Indices, estimates: Any
    ) -> tuple[Self, Predictions]:
        """Fit the calibration and the decision rule on the `estimates` of the held-out `rows`.

        Also return predictions for `rows`. They are cross-fitted, so that no label chooses its own threshold.
        """
        target = data.target
        unfitted = cls(base, target_spec, None, None, target.compute_prior(train))
        groups = np.arange(len(rows)) if data.groups is None else renumber_groups(data.groups[rows])
        predictor = unfitted.fit_decision_rule(target, rows, estimates, groups)
        y_pred, features, probabilities = predictor.decode_with_probabilities(estimates, target)
        if isinstance(target, LabelTarget) and groups.any():
            folds = [np.flatnonzero(groups % CROSS_FIT_FOLD_COUNT == fold) for fold in range(CROSS_FIT_FOLD_COUNT)]
            y_pred, features = unfitted.decode_out_of_fold(target, rows, estimates, groups, [*filter(len, folds)])
        if not isinstance(target, MulticlassTarget) or issparse(estimates):
            design = np.c_[features, data.calibration_feature[rows]]
            calibrator = ConfidenceCalibrator.fit(design, target.compute_correctness(y_pred, rows))
            predictor = replace(predictor, calibrator=calibrator)
        confidence = predictor.compute_confidence(y_pred, features, probabilities, data.calibration_feature[rows])
        return predictor, Predictions(target, y_pred, confidence, probabilities)

    def fit_decision_rule(self, target: Target, rows: Indices, estimates: Any, groups: Indices) -> Self:
        """Return a copy with the probability calibrator, and the threshold or the class weights."""
        if not isinstance(target, LabelTarget):
            return self
        is_multilabel = self.target_spec.is_multilabel
        usable = np.arange(len(rows)) if is_multilabel else np.flatnonzero(target.y_true[rows] < target.output_count)
        strata = np.zeros(len(rows), np.intp) if is_multilabel else target.y_true[rows[usable]]
        sample, weights = sample_strata(strata, max(MAX_CALIBRATION_CELLS // target.output_count, 100))
        sampled = estimates[usable[sample]]
        indicators = target.encode_targets(rows[usable[sample]]).astype(bool).toarray()
        calibrator = ProbabilityCalibrator.fit(sampled, indicators, weights, is_multilabel)
        sampled_groups = renumber_groups(groups[usable[sample]])
        prior = to_dense(self.prior)[0]
        calibrator = calibrator.shrink_by_groups(sampled, indicators, weights, sampled_groups, prior, is_multilabel)
        predictor = replace(self, probability_calibrator=calibrator)
        if is_multilabel:
            return replace(predictor, threshold=target.fit_threshold(predictor.calibrate_dense(estimates), rows))
        spec = self.target_spec
        if spec.decision_metric == "accuracy" or not len(sample):  # for accuracy, the most probable class is best
            return predictor
        scores = to_dense(predictor.calibrate_dense(sampled))
        class_weights = fit_class_weights(spec.decision_metric, scores, indicators, weights, spec.positive_index)
        if spec.positive_index is not None and spec.metric != spec.decision_metric:
            min_threshold = MIN_THRESHOLD_LIFT * np.average(scores[:, spec.positive_index], weights=weights)
            # With few positives, the frequency itself is uncertain, and a refitted model may exceed that threshold.
            positive_count = weights @ indicators[:, spec.positive_index]
            max_frequency = betaincinv(positive_count + 1, max(weights.sum() - positive_count, 1), FREQUENCY_QUANTILE)
            threshold = min(max(class_weights[1 - spec.positive_index], min_threshold, max_frequency), 0.5)
            class_weights = build_binary_weights(threshold, spec.positive_index)
        return replace(predictor, class_weights=class_weights)

    def decode_out_of_fold(
        self, target: Target, rows: Indices, estimates: Any, groups: Indices, folds: list[Indices]
    ) -> tuple[Any, AnyArray]:
        """Decode each of `folds`, which index `rows` and `estimates`, with the rule that the others give."""

        def decode_fold(fold: Indices) -> tuple[Any, AnyArray]:
            others = np.delete(np.arange(len(rows)), fold)
            predictor = self.fit_decision_rule(target, rows[others], estimates[others], groups[others])
            return predictor.decode_with_probabilities(estimates[fold], target)[:2]

        parts, features = zip(*map(decode_fold, folds), strict=True)
        order = np.concatenate(folds).argsort()
        y_pred = vstack(parts, format="csr") if issparse(parts[0]) else np.concatenate(parts)
        return y_pred[order], np.concatenate(features)[order]

    def calibrate_dense(self, estimates: Any) -> Any:
        """Return what the decision rule applies to: the probabilities, or the estimates if those are sparse."""
        if self.probability_calibrator is None or issparse(estimates):
            return estimates
        return self.probability_calibrator.predict_probabilities(estimates, self.target_spec.is_multilabel)

    def decode_with_probabilities(
        self, estimates: Any, target: Target, is_requested: bool = False
    ) -> tuple[Any, AnyArray, AnyArray | None]:
        """Return the predictions, their calibration features, and any probabilities."""
        scores = self.calibrate_dense(estimates)
        weighted = scores if self.class_weights is None else scores * (self.class_weights / self.class_weights.max())
        y_pred, features = target.decode_predictions(weighted.tocsr() if issparse(scores) else weighted, self.threshold)
        is_needed = not issparse(estimates) or is_requested or self.target_spec.metric in PROBABILITY_METRICS
        if not isinstance(target, LabelTarget) or not is_needed:
            return y_pred, features, None
        if scores is estimates:
            require_memory(40 * estimates.shape[0] * target.output_count, "Omit `probabilities` and `metric`.")
            calibrator = self.probability_calibrator or ProbabilityCalibrator()
            scores = calibrator.predict_probabilities(estimates, self.target_spec.is_multilabel)
        return y_pred, features, scores

    def compute_confidence(
        self, y_pred: Any, features: AnyArray, probabilities: AnyArray | None, calibration_feature: AnyArray
    ) -> AnyArray:
        if self.calibrator is not None:
            return self.calibrator.predict_confidence(np.c_[features, calibration_feature])
        assert probabilities is not None
        return np.asarray(probabilities[np.arange(len(y_pred)), y_pred])

    def build_predictions(self, estimates: Any, data: LabeledDataset, probabilities: bool = False) -> Predictions:
        """Decode the `estimates` of all examples. With `probabilities`, their columns join the result table."""
        self.target_spec.check_probabilities(probabilities, estimates.shape[0])
        y_pred, features, values = self.decode_with_probabilities(estimates, data.target, probabilities)
        # The columns must agree, also where the model has a calibrator for the confidence alone.
        is_derived = probabilities and isinstance(data.target, MulticlassTarget)
        predictor = replace(self, calibrator=None) if is_derived else self
        confidence = predictor.compute_confidence(y_pred, features, values, data.calibration_feature)
        return Predictions(data.target, y_pred, confidence, values, probabilities)

    def replace_confidence(self, predictions: Predictions, rows: Indices, confidence: AnyArray) -> Predictions:
        """Return `predictions` with a new `confidence` for `rows`, to which the usual calibration does not apply.

        Their probabilities shrink toward the decision boundary until they agree with it on average. One factor for
        each predicted class keeps both the predictions and the order.
        """
        all_confidence = predictions.confidence.copy()
        all_confidence[rows] = confidence
        predictions = replace(predictions, confidence=all_confidence)
        if predictions.probabilities is None or not len(rows):
            return predictions
        probabilities = predictions.probabilities.copy()
        selected = probabilities[rows]
        y_pred = predictions.y_pred[rows]
        width = selected.shape[1]
        if self.target_spec.is_multilabel:
            boundary = np.minimum(selected, self.threshold or 0.5)
            classes = np.zeros(len(rows), np.intp)
            shares = y_pred[:, :width].toarray() / y_pred.sum(axis=1)[:, None]
        else:
            boundary = np.ones(width) if self.class_weights is None else 1 / self.class_weights
            boundary = boundary / boundary.sum()
            classes = y_pred
            shares = y_pred[:, None] == np.arange(width)
        floors = (shares * boundary).sum(axis=1)
        margins = np.bincount(classes, (shares * selected).sum(axis=1) - floors)
        factors = (np.bincount(classes, confidence - floors) / margins.clip(1e-12)).clip(MIN_SHRINKAGE_FACTOR, 1)
        probabilities[rows] = boundary + factors[classes, None] * (selected - boundary)
        return replace(predictions, probabilities=probabilities)

    def evaluate(
        self,
        data: LabeledDataset,
        subset: str,
        rows: Indices,
        predictions: Predictions,
        rng: np.random.Generator,
        context: RunContext,
    ) -> EvaluationResult:
        """Score the `predictions` for `rows` of a model that was not trained on them."""
        if not len(rows):
            reason = "Too few labels" if data.groups is None else f"Too few labels of distinct {data.noun}s"
            remark = f"{reason} to hold any out, so nothing is evaluated and the confidence is not calibrated."
            return skip_evaluation(data.noun, remark)
        target = data.target
        spec = self.target_spec
        repeats = np.zeros(len(rows), int)
        y_baseline = target.decode_predictions(self.prior, target.fit_threshold(self.prior[repeats], rows))[0][repeats]
        probabilities = None
        is_ranked = target.output_count <= MAX_RANKED_CLASSES or spec.metric in PROBABILITY_METRICS
        if isinstance(target, LabelTarget) and predictions.probabilities is not None and is_ranked:
            probabilities = target.pair_with_labels(predictions.probabilities, rows)
            classes = probabilities.list_ranked_classes()
            for index in classes[probabilities.indicators.sum(axis=0)[classes].argsort()[:MAX_CURVE_CLASSES]]:
                is_positive = probabilities.indicators[:, index]
                scores = probabilities.probabilities[:, index]
                context.log_event(HeldOutScores(target.names[int(index)], scores[is_positive], scores[~is_positive]))
        y_true = target.y_true[rows]
        result = evaluate_predictions(
            target.metric,
            y_true,
            predictions.y_pred,
            y_baseline,
            rng,
            context,
            subset=subset,
            noun=data.noun,
            baseline_name=f"always {target.baseline_name}",
            groups=None if data.groups is None else renumber_groups(data.groups[rows]),
            probabilities=probabilities,
            metric_names=spec.list_reported_metrics(),
        )
        result = replace(result, metrics=result.metrics | {"metric": result.tables[0].values[0].name})
        if isinstance(target, MulticlassTarget) and spec.main_metric == "accuracy" and result.metrics["signal"]:
            result = replace(result, remarks=result.remarks + describe_missed_classes(target, rows, predictions.y_pred))
        return self.describe_positives(result, y_true, predictions.y_pred, data.noun)

    def describe_positives(self, result: EvaluationResult, y_true: Any, y_pred: Any, noun: str) -> EvaluationResult:
        """Add the counts of a binary target's positive class to `result`."""
        index = self.target_spec.positive_index
        if index is None or self.target_spec.labels is None:
            return result
        name = self.target_spec.labels[index]
        count = int(np.sum(y_true == index))
        true_count = int(np.sum(y_true[y_pred == index] == index))
        false_positives = format_count(int(np.sum(y_pred == index)) - true_count, "false positive")
        finding = f"Found {true_count:,} of {format_count(count, f'held-out {noun}')} of class {name!r}"
        fields = {"positive_class": name, "positives": count, "threshold": self.get_binary_threshold(index)}
        return replace(result, metrics=result.metrics | fields, findings=(f"{finding}, with {false_positives}.",))

    def get_binary_threshold(self, positive_index: int) -> float:
        return 0.5 if self.class_weights is None else float(self.class_weights[1 - positive_index])

    def evaluate_unseen(
        self,
        data: LabeledDataset,
        is_unseen: AnyArray,
        subsets: pl.Series | None,
        predictions: Predictions,
        context: RunContext,
    ) -> EvaluationResult:
        """Score the labeled examples that are new to the model: those marked `test`, or else all."""
        is_labeled = data.target.get_labeled_mask()
        rows = np.flatnonzero(prefer_test_rows(is_labeled & is_unseen, subsets))
        if len(rows):
            return self.evaluate(data, "test", rows, predictions[rows], context.create_rng(), context)
        reason = "label is new to the model" if is_labeled.any() else f"{data.noun} has a label of the model's type"
        return skip_evaluation(data.noun, f"No {reason}, so nothing is evaluated.")

    def describe_training(self, data: LabeledDataset, split: Split) -> Diagnostics:
        usage = f"trained on {format_count(len(split.train), data.noun)}"
        if split.folds:
            usage += f" in {len(split.folds)} folds"
        elif len(split.validation):
            usage += f", validated on {len(split.validation):,}"
            if split.is_temporal:
                usage += " later ones"
            if split.refit:
                usage += f"{'' if split.is_temporal or split.is_given else ' drawn at random'}, then refitted on both"
        unused = format_nonzero_count(split.unused_count, f"labeled {data.noun}", "with a blank split unused")
        notes = f"predicts {data.target.describe(self.threshold)}", *self.describe_decision_rule()
        return create_notes("target", *notes) + create_notes("split", usage, *unused)

    def describe_decision_rule(self) -> list[str]:
        spec = self.target_spec
        if self.class_weights is None or spec.labels is None:
            return []
        rule = "the classes are weighted"
        if (index := spec.positive_index) is not None:
            rule = f"{spec.labels[index]!r} is predicted above a probability of {self.get_binary_threshold(index):.3g}"
        reason = "" if spec.metric else ", as one class dominates (`metric` changes that)"
        return [f"{rule}, for the best {spec.decision_metric}{reason}"]


def describe_missed_classes(target: MulticlassTarget, rows: Indices, y_pred: AnyArray) -> tuple[str, ...]:
    """Name the classes that accuracy gives up although many of `rows` have them."""
    count = target.output_count
    support, predicted = (np.bincount(classes, minlength=count)[:count] for classes in (target.y_true[rows], y_pred))
    missed = target.names.filter((support >= MIN_MISSED_CLASS_COUNT) & (predicted == 0))
    if not len(missed):
        return ()
    return (f'Never predicted: {format_name_list(list(map(repr, missed)))}. `metric="macro_f1"` favors rare classes.',)


def skip_evaluation(noun: str, remark: str) -> EvaluationResult:
    return EvaluationResult({"held_out": None, f"{noun}s": 0}, remarks=(remark,))


def prefer_test_rows(mask: AnyArray, subsets: pl.Series | None) -> AnyArray:
    """Return `mask` restricted to the rows that the split column `subsets` marks `test`, unless that leaves none."""
    test_mask = mask if subsets is None else mask & subsets.eq_missing("test").to_numpy()
    return test_mask if test_mask.any() else mask
