"""Probabilities, ranking metrics, decision rules and temporal splits, against scikit-learn and simulations."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from scipy.special import expit, softmax
from sklearn import metrics as reference

import nodeloom as nl
from nodeloom.evaluation import evaluators
from nodeloom.evaluation.decision import compute_validation_error, fit_binary_threshold
from nodeloom.evaluation.ranking import build_ranking_metric
from nodeloom.evaluation.splitters import TemporalSplitter, sample_strata
from nodeloom.evaluation.targets import Target, TargetSpec
from nodeloom.graph.attributes import NodeData
from nodeloom.model_selection.calibrated import CalibratedPredictor
from nodeloom.runtime.context import RunContext
from nodeloom.tables.roles import ColumnRoles
from nodeloom.tables.table import Table


@dataclass
class Examples:
    target: Target
    calibration_feature: np.ndarray
    noun = "node"
    groups = None


def build_data(labels, role="label"):
    return NodeData(len(labels), Table("nodes", [pl.Series(role, labels)]), ColumnRoles({role: 0}))


def fit_predictor(labels, estimates, validation_count, metric=None):
    """The first `validation_count` rows are held out."""
    data = build_data(list(map(str, labels)))
    spec, split = TargetSpec.fit(data, metric=metric)
    examples = Examples(spec.build_target(data), np.zeros(len(labels)))
    rows = np.arange(validation_count)
    return *CalibratedPredictor.fit(None, spec, examples, split.train, rows, estimates[rows]), examples


def evaluate_rows(predictor, examples, rows, predictions):
    return predictor.evaluate(examples, "test", rows, predictions, np.random.default_rng(0), RunContext())


def simulate_classes(count, biases, seed=0):
    """Return labels, their true probabilities, and estimates that are overconfident and biased."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(count, len(biases))) * 1.3 + biases
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return labels, softmax(logits, axis=1), softmax(2 * logits - biases, axis=1).astype(np.float32)


@pytest.fixture(autouse=True)
def _use_few_resamples(monkeypatch):
    monkeypatch.setattr(evaluators, "PERMUTATION_COUNT", 50)


@pytest.mark.parametrize("seed", range(3))
def test_build_ranking_metric_ties_and_weights_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.random((3, 80)) < 0.3
    scores = (rng.random((3, 80)) + y_true / 3).round(1)
    weights = rng.exponential(size=80)
    actual = build_ranking_metric(y_true, scores)(weights)
    assert actual["auc"] == pytest.approx(reference.roc_auc_score(y_true.T, scores.T, sample_weight=weights))
    expected = reference.average_precision_score(y_true.T, scores.T, sample_weight=weights)
    assert actual["average_precision"] == pytest.approx(expected)


def test_build_ranking_metric_precision_at_k_splits_a_tie():
    metric = build_ranking_metric(np.array([[1, 0, 1, 0, 0, 1]], bool), np.array([[9, 8, 5, 5, 5, 1]]))
    assert metric(np.ones(6))["precision_at_k"] == pytest.approx((1 + 1 / 3) / 3)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("f1", reference.f1_score),
        ("balanced_accuracy", reference.balanced_accuracy_score),
        ("accuracy", reference.accuracy_score),
    ],
)
def test_fit_binary_threshold_matches_exhaustive_search(name, function):
    labels, probabilities, _ = simulate_classes(200, [0, -2])
    scores = probabilities[:, 1].round(1)
    threshold = fit_binary_threshold(name, scores, np.eye(2)[labels], 1)
    expected = max(function(labels, scores >= value) for value in np.unique(scores))
    assert function(labels, scores > threshold) == pytest.approx(expected)


@pytest.mark.parametrize("biases", [[0, -4.5], [-4.5, 0], [0, 0], [0, 0.5, -1], [0, -4, -4]])
def test_build_predictions_probabilities_are_calibrated_and_consistent(biases):
    labels, expected, estimates = simulate_classes(6000, biases)
    predictor, _, examples = fit_predictor(labels, estimates, 4000)
    table = pl.DataFrame(predictor.build_predictions(estimates, examples, True).build_columns())
    probabilities = table.select(f"probability_{index}" for index in range(len(biases))).to_numpy()
    y_pred = table["prediction"].cast(int).to_numpy()
    assert np.abs(probabilities - expected).mean() < 0.015
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert table["confidence"].to_numpy() == pytest.approx(probabilities[np.arange(6000), y_pred], abs=1.1e-4)
    assert (min(biases) < -2) == (y_pred != probabilities.argmax(axis=1)).any()
    if len(biases) == 2:
        auc = reference.roc_auc_score(labels, expected[:, 1])
        assert reference.roc_auc_score(labels, probabilities[:, 1]) == pytest.approx(auc, abs=1e-6)


def test_evaluate_rare_class_default_finds_it_and_matches_scikit_learn():
    labels, _, estimates = simulate_classes(4000, [0, -4.5])
    predictor, _, examples = fit_predictor(labels, estimates, 1000)
    rows = np.arange(1000, 4000)
    predictions = predictor.build_predictions(estimates, examples)[rows]
    result = evaluate_rows(predictor, examples, rows, predictions)
    y_true = labels[rows]
    expected = {
        "f1": reference.f1_score(y_true, predictions.y_pred),
        "precision": reference.precision_score(y_true, predictions.y_pred),
        "recall": reference.recall_score(y_true, predictions.y_pred),
        "average_precision": reference.average_precision_score(y_true, estimates[rows, 1]),
        "accuracy": reference.accuracy_score(y_true, predictions.y_pred),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert result.metrics["f1"] > reference.f1_score(y_true, predictions.probabilities[:, 1] > 0.5) + 0.1
    assert (result.metrics["metric"], result.metrics["positive_class"], result.metrics["signal"]) == ("f1", "1", True)
    assert result.metrics["baseline"]["average_precision"] == pytest.approx(y_true.mean())
    assert result.metrics["baseline"]["auc"] == pytest.approx(0.5)


def test_evaluate_thinned_bootstrap_keeps_the_intervals(monkeypatch):
    labels, _, estimates = simulate_classes(6000, [0, -4.5])
    predictor, held_out, examples = fit_predictor(labels, estimates, 6000)
    expected = evaluate_rows(predictor, examples, np.arange(6000), held_out).metrics["interval"]
    monkeypatch.setattr(evaluators, "BOOTSTRAP_ROW_LIMITS", (600, 600))
    for name, interval in evaluate_rows(predictor, examples, np.arange(6000), held_out).metrics["interval"].items():
        assert interval == pytest.approx(expected[name], abs=0.25 * np.ptp(expected[name])), name


def test_fit_random_labels_held_out_score_is_at_chance():
    scores = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(np.arange(150) < 30).astype(int)
        _, held_out, _ = fit_predictor(labels, softmax(rng.normal(size=(150, 2)), axis=1), 150, "balanced_accuracy")
        scores.append(reference.balanced_accuracy_score(labels, held_out.y_pred))
    assert np.mean(scores) < 0.52  # the best threshold for the same rows scores 0.57


def test_fit_balanced_accuracy_weights_several_classes():
    labels, expected, estimates = simulate_classes(4000, [0, -2, -3])
    predictor, _, examples = fit_predictor(labels, estimates, 2000, "balanced-accuracy")
    best = reference.balanced_accuracy_score(labels, (expected / expected.mean(axis=0)).argmax(axis=1))
    y_pred = predictor.build_predictions(estimates, examples).y_pred
    assert reference.balanced_accuracy_score(labels, y_pred) > best - 0.01


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_build_predictions_multilabel_probabilities_are_calibrated(convert):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(1500, 3)) * 1.5 + 1.5
    indicators = rng.random(logits.shape) < expit(logits)
    labels = ["|".join(np.compress(row, [*"abc"])) or "a" for row in indicators]
    estimates = convert(expit(2 * logits - 2))
    predictor, held_out, examples = fit_predictor(labels, estimates, 1500, "auc")
    predictions = predictor.build_predictions(estimates, examples, True)
    assert np.abs(predictions.probabilities - expit(logits)).mean() < 0.03
    expected = reference.roc_auc_score(examples.target.get_training_values(), logits)
    assert evaluate_rows(predictor, examples, np.arange(1500), held_out).metrics["auc"] == pytest.approx(expected)


@pytest.mark.parametrize("metric", [None, "macro_f1", "log_loss"])
def test_build_predictions_sparse_estimates_give_consistent_probabilities(metric):
    labels, _, estimates = simulate_classes(600, [0, 0, -1, -2])
    estimates = csr_array(estimates * (estimates > 0.05))
    predictor, _, examples = fit_predictor(labels, estimates, 600, metric)
    predictions = predictor.build_predictions(estimates, examples, True)
    assert predictions.y_pred.tolist() == predictor.build_predictions(estimates, examples).y_pred.tolist()
    assert predictions.probabilities.sum(axis=1) == pytest.approx(1)
    assert predictions.confidence.mean() == pytest.approx(np.mean(predictions.y_pred == labels), abs=0.06)


def test_fit_sparse_estimates_without_held_out_rows_predicts_the_most_probable_class():
    labels, _, estimates = simulate_classes(30, [0, 0, 0])
    predictor, _, examples = fit_predictor(labels, csr_array(estimates), 0)
    assert predictor.build_predictions(csr_array(estimates), examples).y_pred.tolist() == estimates.argmax(1).tolist()


def test_replace_confidence_keeps_the_order_and_the_predictions():
    labels, _, estimates = simulate_classes(500, [0, 0])
    predictor, held_out, _ = fit_predictor(labels, estimates, 500)
    held_out = replace(held_out, y_pred=held_out.probabilities.argmax(axis=1))
    shrunk = predictor.replace_confidence(held_out, np.arange(500), np.full(500, 0.55)).probabilities
    assert shrunk.max(axis=1).mean() == pytest.approx(0.55)
    assert shrunk[:, 1].argsort().tolist() == held_out.probabilities[:, 1].argsort().tolist()
    assert shrunk.argmax(axis=1).tolist() == held_out.y_pred.tolist()


@pytest.mark.parametrize(
    ("role", "options", "message"),
    [
        ("label", {"metric": "rmse"}, "the target holds classes. Use one of accuracy"),
        ("label", {"metric": "gini"}, "`metric` must be one of"),
        ("target", {"metric": "auc"}, "the target holds numbers. Use one of rmse, mae"),
        ("target", {"probabilities": True}, "needs classes"),
    ],
)
def test_target_spec_fit_unsuitable_option_raises(role, options, message):
    with pytest.raises(nl.InputError, match=message):
        TargetSpec.fit(build_data(["0.5", "1.5", "2.7"], role), **options)


def test_compute_validation_error_follows_the_metric():
    labels, probabilities, _ = simulate_classes(300, [0, -2])
    expected = 1 - reference.roc_auc_score(labels, probabilities[:, 1])
    assert compute_validation_error("auc", labels, probabilities) == pytest.approx(expected, abs=0.002)
    expected = reference.log_loss(labels, probabilities)
    assert compute_validation_error("log_loss", labels, probabilities) == pytest.approx(expected)
    assert compute_validation_error("mae", np.array([1.0, 4.0]), np.array([[2.0], [1.0]])) == 2


def test_sample_strata_keeps_rare_strata_and_the_totals():
    strata = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [5000, 7, 900]))
    sample, weights = sample_strata(strata, 207)
    assert np.bincount(strata[np.unique(sample)]).tolist() == [100, 7, 0, 100]
    assert np.bincount(strata[sample], weights) == pytest.approx(np.bincount(strata))


@pytest.mark.parametrize("distinct_count", [2, 7, 1000])
def test_temporal_splitter_validation_is_strictly_later(distinct_count):
    rng = np.random.default_rng(0)
    times = rng.integers(distinct_count, size=500).astype(float)
    times[:3] = np.nan
    split = TemporalSplitter(times, rng.integers(2, size=500)).split(np.arange(500), rng)
    assert np.nanmax(times[split.train]) < times[split.validation].min()
    assert sorted([*split.train, *split.validation]) == list(range(500))
    assert abs(len(split.validation) - 100) <= 400 / distinct_count + 2


@pytest.mark.parametrize("rare_rows", [slice(50, 70), slice(85, 100)])
def test_temporal_splitter_rare_class_is_on_both_sides(rare_rows):
    strata = np.zeros(100, int)
    strata[rare_rows] = 1
    split = TemporalSplitter(np.arange(100.0), strata).split(np.arange(100), np.random.default_rng(0))
    assert strata[split.train].sum() >= strata[split.validation].sum() > 0


def test_temporal_splitter_equal_times_are_stratified():
    split = TemporalSplitter(np.zeros(50), np.arange(50) % 2).split(np.arange(50), np.random.default_rng(0))
    assert (len(split.validation), split.is_temporal) == (10, False)


def test_evaluate_class_that_accuracy_never_predicts_is_named():
    labels, _, estimates = simulate_classes(600, [0, 0])
    labels[:30] = 2
    predictor, held_out, examples = fit_predictor(labels, np.c_[0.95 * estimates, np.full(600, 0.05)], 600)
    (remark,) = evaluate_rows(predictor, examples, np.arange(600), held_out).remarks
    assert remark.startswith("Never predicted: '2'.")
