"""The splits, intervals, calibration and thresholds of `classify` and `graphs`, against known values."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from scipy.special import expit
from scipy.stats import beta

from nodeloom.evaluation import evaluators, metrics
from nodeloom.evaluation.calibration import ConfidenceCalibrator
from nodeloom.evaluation.evaluators import evaluate_predictions
from nodeloom.evaluation.metrics import compute_multiclass_metrics
from nodeloom.evaluation.splitters import GivenSplitter, KFoldSplitter, StratifiedSplitter
from nodeloom.evaluation.targets import MultilabelTarget
from nodeloom.runtime.context import RunContext


def evaluate_classes(y_true, y_pred):
    names = {"subset": "test", "noun": "node", "baseline_name": "always zero"}
    rng = np.random.default_rng(0)
    y_baseline = np.zeros_like(y_true)
    return evaluate_predictions(compute_multiclass_metrics, y_true, y_pred, y_baseline, rng, RunContext(), **names)


@pytest.mark.parametrize("seed", range(10))
def test_stratified_splitter_shuffles_and_keeps_rare_classes(seed):
    strata = np.repeat([0, 1, 2, 3, 4], [100, 1, 50, 2, 1])
    split = StratifiedSplitter(strata).split(np.arange(154), np.random.default_rng(seed))
    assert sorted([*split.train, *split.validation]) == list(range(154))
    assert np.bincount(strata[split.validation])[[0, 2]].tolist() == [20, 10]
    assert set(strata[split.train]) == set(strata)
    assert len(set(np.diff(split.validation[:20]))) > 3
    assert split.refit


def test_given_splitter_blank_cells_train_only_without_train_rows():
    assert GivenSplitter(pl.Series([None, "test", None])).split(np.arange(3)).train.tolist() == [0, 2]
    split = GivenSplitter(pl.Series(["train", "val", None])).split(np.arange(3))
    assert (split.train.tolist(), split.validation.tolist(), split.refit, split.unused_count) == ([0], [1], False, 1)


def test_k_fold_splitter_sorted_classes_gives_shuffled_stratified_folds():
    splitter = KFoldSplitter(np.repeat([0, 1], [200, 50]), 5)
    first, second = (splitter.split(np.arange(250), np.random.default_rng(seed)).folds for seed in (0, 1))
    assert sorted(np.concatenate([fold.test for fold in first])) == list(range(250))
    assert not np.array_equal(first[0].test, second[0].test)
    for fold in first:
        assert [(rows >= 200).mean() for rows in (fold.test, fold.validation)] == [0.2, 0.2]
        assert sorted([*fold.train, *fold.validation, *fold.test]) == list(range(250))


@pytest.mark.parametrize(("correct_count", "count"), [(80, 100), (10, 10)])
def test_evaluate_predictions_accuracy_has_jeffreys_interval(correct_count, count):
    y_true = np.arange(count) % 2
    y_pred = np.where(np.arange(count) < correct_count, y_true, 1 - y_true)
    expected = beta(correct_count + 0.5, count - correct_count + 0.5).interval(0.95)
    interval = evaluate_classes(y_true, y_pred).metrics["interval"]["accuracy"]
    assert interval == pytest.approx(expected, abs=0.4 / count + 0.01)


def test_evaluate_predictions_imbalanced_classes_distinguishes_signal_from_accuracy():
    y_true = (np.arange(1000) < 30).astype(int)
    assert not evaluate_classes(y_true, np.zeros_like(y_true)).metrics["signal"]
    assert "There is a signal, but" in evaluate_classes(y_true, (np.arange(1000) < 60).astype(int)).remarks[0]


def test_confidence_calibrator_overconfident_model_is_corrected():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(3, 3, (5000, 1))
    probabilities = expit(log_odds[:, 0] / 3 - 0.5)
    calibrator = ConfidenceCalibrator.fit(log_odds, (rng.random(5000) < probabilities).astype(float))
    assert calibrator.predict_confidence(log_odds) == pytest.approx(probabilities, abs=0.03)


def test_decode_predictions_fitted_threshold_gives_every_node_a_label():
    labels = pl.Series(["a|b", "b", "a|b|c", "c"])
    target = MultilabelTarget(labels.str.split("|"), pl.Series([*"abc"]))
    estimates = np.array([[0.3, 0.25, 0.1], [0.1, 0.3, 0.15], [0.3, 0.3, 0.21], [0.01, 0.02, 0.03]])
    y_pred, _ = target.decode_predictions(estimates, target.fit_threshold(estimates, np.arange(4)))
    assert target.format_predictions(y_pred).to_list() == labels.to_list()


def test_count_true_positives_gives_the_exceedances_of_micro_f1():
    indicators, predicted = np.random.default_rng(0).random((2, 30, 4)) < 0.4
    y_pred = csr_array(predicted.astype(np.float32))
    cases = [
        (metrics.compute_multilabel_metrics, csr_array(indicators.astype(np.float32)), y_pred),
        (partial(evaluators.count_true_positives, indicators), np.arange(30), y_pred.nonzero()),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluators, "PERMUTATION_COUNT", 50)
        expected, actual = (evaluators.count_permutation_exceedances(*case, np.random.default_rng(1)) for case in cases)
    assert 0 < actual == expected < 50
