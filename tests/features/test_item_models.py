"""The item-item models and the event lists of the recommender, against dense equations and brute force."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from nodeloom.estimators.listwise_ranker import RankingExamples, fit_listwise_ranker, fit_max_probability
from nodeloom.evaluation.top_k import build_top_k_metric
from nodeloom.features.item_models import count_cooccurrences, fit_ease
from nodeloom.features.retrieval import compute_popularities
from nodeloom.runtime.context import RunContext


@pytest.fixture
def context():
    with RunContext(seed=0, workers=2, quiet=True).own_threads() as context:
        yield context


@pytest.mark.parametrize(("item_count", "neighbor_count"), [(300, 300), (20, 5)])
def test_fit_ease_keeps_largest_coefficients_of_ridge_regressions(context, item_count, neighbor_count):
    rng = np.random.default_rng(0)
    dense = (rng.random((80, 300)) < rng.random(300) ** 3) * rng.uniform(0.5, 1, (80, 300))
    items = np.argsort(-np.count_nonzero(dense, axis=0), kind="stable")[:item_count]
    gram = dense.T @ dense
    penalties = 0.3 * gram.diagonal() + 30 + 2 * np.count_nonzero(dense) / len(dense)
    actual = fit_ease(csr_array(dense.astype(np.float32)), item_count, neighbor_count, context).toarray()
    assert np.count_nonzero(actual, axis=1).max() <= neighbor_count
    assert not np.delete(actual, items, axis=0).any()
    for item in items[:: item_count // 10]:
        others = items[items != item]
        expected = np.linalg.solve((gram + np.diag(penalties))[np.ix_(others, others)], gram[others, item])
        is_kept = actual[others, item] != 0
        np.testing.assert_allclose(actual[others, item][is_kept], expected[is_kept], atol=1e-5)
        assert neighbor_count < item_count or is_kept[np.abs(expected) > 1e-6].all()


def test_count_cooccurrences_equals_weighted_counts_within_window(context):
    rng = np.random.default_rng(0)
    indptr = np.r_[0, rng.integers(0, 9, 30).cumsum()]
    items = rng.integers(12, size=indptr[-1])
    window = np.array([0.1, 0.3, 0, 1, 0.6], np.float32)
    counts = np.zeros((12, 12))
    for sequence in np.split(items, indptr[1:-1]):
        for first, second in np.ndindex(len(sequence), len(sequence)):
            if abs(second - first) <= 2 and sequence[first] != sequence[second]:
                counts[sequence[first], sequence[second]] += window[second - first + 2]
    scales = (np.bincount(items) + 1) ** -0.5
    expected = counts * scales * scales[:, None]
    sequences = csr_array((np.ones(len(items), np.float32), items, indptr), (30, 12))
    np.testing.assert_allclose(count_cooccurrences(sequences, window, 12, context).toarray(), expected, rtol=1e-5)
    largest = np.sort(count_cooccurrences(sequences, window, 3, context).toarray())[:, -3:]
    np.testing.assert_allclose(largest, np.sort(expected)[:, -3:], rtol=1e-5)


def test_fit_listwise_ranker_recovers_nonlinear_probabilities():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((1500, 20, 3), np.float32)
    probabilities = 0.01 * np.exp(features[..., 0].clip(-2, 2) + np.abs(features[..., 1]).clip(0, 2))
    y_true = (rng.random(probabilities.shape) < probabilities).astype(np.float32)
    empty = np.zeros(0, np.float32)
    weights = np.ones(len(features), np.float32)
    examples = RankingExamples(features, y_true, y_true >= 0, weights, empty.reshape(0, 3), empty, empty)
    ranker = fit_listwise_ranker(examples.sample_lists(1400, rng), 2, 300, rng)
    predicted = ranker.convert_logits(ranker.compute_logits(features.reshape(-1, 3)))
    assert np.corrcoef(np.log(predicted), np.log(probabilities.ravel()))[0, 1] > 0.95
    assert predicted.mean() == pytest.approx(probabilities.mean(), rel=0.1)


@pytest.mark.parametrize(("rate", "hit_count", "expected"), [(5, 70, 0.7), (5, 100, 0.99), (0.01, 1, 0.5)])
def test_fit_max_probability_equals_hit_rate_of_saturated_candidates(rate, hit_count, expected):
    y_true = (np.arange(100) < hit_count)[:, None].astype(np.float32)
    examples = RankingExamples(None, y_true, None, np.ones(100), None, None, None)
    assert fit_max_probability(np.full((100, 1), rate), examples) == pytest.approx(expected, abs=0.02)


def test_compute_popularities_fills_nearly_empty_window_from_all_time():
    sums = np.array([[9000, 1000, 1], [0, 0, 1], [100, 400, 0]], np.float32)
    popularities = compute_popularities(sums)
    assert popularities[1].argmax() == 0
    np.testing.assert_allclose(popularities[2], [0.2, 0.8, 0])
    np.testing.assert_allclose(popularities.sum(axis=1), 1, rtol=1e-6)


def test_top_k_metric_equals_scikit_learn():
    from sklearn.metrics import ndcg_score

    rng = np.random.default_rng(0)
    is_relevant = rng.random((50, 30)) < rng.random((50, 1)) / 2
    is_relevant[:, 20] = True
    scores = build_top_k_metric(is_relevant[:, :5], is_relevant.sum(axis=1), 5)(np.ones(50))
    assert scores["ndcg@5"] == pytest.approx(ndcg_score(is_relevant, np.tile(-np.arange(30), (50, 1)), k=5))
    assert scores["recall@5"] == pytest.approx(np.mean([row[:5].sum() / row.sum() for row in is_relevant]))
