"""Features of edge rows against brute force and dense equations."""

import numpy as np
import pytest

from nodeloom.features import edge_neighbors
from nodeloom.features.edge_labels import PRIOR_STRENGTH, iter_running_columns
from nodeloom.features.edge_rows import EdgeRows
from nodeloom.features.edge_structure import iter_activity_columns, iter_category_columns
from nodeloom.features.edge_triads import Triads
from nodeloom.features.edge_visibility import LabelDelay
from nodeloom.features.factorization import fit_factorization, invert_matrices

ROW_COUNT = 120


def create_rows(has_times):
    rng = np.random.default_rng(0)
    sources, targets = rng.integers(14, size=(2, ROW_COUNT), dtype=np.int32)
    times = rng.integers(30, size=ROW_COUNT).astype(float) if has_times else None
    is_earlier = times[:, None] > times if has_times else np.ones((ROW_COUNT, ROW_COUNT), bool)
    return EdgeRows(sources, targets, times, 14, False), is_earlier


@pytest.mark.parametrize("has_times", [False, True])
def test_activity_columns_match_brute_force(has_times):
    rows, is_earlier = create_rows(has_times)
    amounts = np.random.default_rng(1).normal(size=ROW_COUNT)
    codes = np.arange(ROW_COUNT) % 3
    columns = dict(iter_activity_columns(rows, {"amount": amounts}, None)) | dict(
        iter_category_columns(rows, {"kind": codes})
    )
    is_reverse = is_earlier & (rows.sources[:, None] == rows.targets) & (rows.targets[:, None] == rows.sources)
    is_reverse &= rows.sources != rows.targets
    np.testing.assert_allclose(np.expm1(columns["number of the reverse pair's edges"]), is_reverse.sum(axis=1), 1e-6)
    is_other = is_earlier & (rows.sources[:, None] == rows.sources) & ~np.eye(ROW_COUNT, dtype=bool)
    counts = is_other.sum(axis=1)
    expected = amounts - is_other @ amounts / np.where(counts, counts, np.nan)
    np.testing.assert_allclose(columns["amount relative to the mean of the source's outgoing edges"], expected)
    expected = ((is_other & (codes[:, None] == codes)).sum(axis=1) + 1) / (counts + 1)
    np.testing.assert_allclose(columns["fraction of the source's outgoing edges with the same kind"], expected)


@pytest.mark.parametrize("has_times", [False, True])
def test_triads_match_brute_force(has_times):
    rows, is_earlier = create_rows(has_times)
    columns = dict(Triads.from_rows(rows, 64).iter_columns(rows))
    expected = []
    for source, target, mask in zip(rows.sources, rows.targets, is_earlier, strict=True):
        arcs = np.zeros((14, 14), bool)
        arcs[rows.sources[mask], rows.targets[mask]] = True
        is_third = ~np.isin(np.arange(14), [source, target])
        edges = arcs | arcs.T
        one_way = arcs & ~arcs.T
        expected.append(
            [(edges[source] & edges[target] & is_third).sum(), (one_way[source] & one_way[:, target] & is_third).sum()]
        )
    actual = [columns["number of common neighbors"], columns["number of two-step paths from source to target"]]
    np.testing.assert_allclose(np.expm1(actual).T, expected, 1e-5)


def test_running_columns_use_visible_labels_before_the_cutoff():
    rows, _ = create_rows(True)
    labels = np.random.default_rng(1).normal(size=ROW_COUNT)
    is_visible = np.arange(ROW_COUNT) % 4 > 0
    cutoffs = rows.times - 3
    columns = dict(iter_running_columns(rows, {"mean label": labels}, is_visible, cutoffs))
    mask = (cutoffs[:, None] > rows.times) & is_visible & (rows.targets[:, None] == rows.targets)
    expected = mask @ labels / (mask.sum(axis=1) + PRIOR_STRENGTH)
    np.testing.assert_allclose(columns["mean label among the target's incoming edges"], expected)


def test_label_delay_lags_span_the_unlabeled_period():
    times = np.arange(100.0).repeat(2)
    rows = np.arange(200)
    assert set(LabelDelay.fit(times, rows[:160], rows[160:], 160, 2.0, 0).lags) <= set(range(20))
    assert LabelDelay.fit(times, rows[:160], rows[160:], 160, 2.0, 0).lags.mean() == pytest.approx(9.5, abs=0.5)
    assert not LabelDelay.fit(times, rows[::2], rows[1::2], 100, 2.0, 0).lags.any()


def test_invert_matrices_matches_lapack():
    factors = np.random.default_rng(0).normal(size=(10, 5, 8))
    matrices = factors @ factors.transpose(0, 2, 1)
    np.testing.assert_allclose(invert_matrices(matrices.T.copy()).T, np.linalg.inv(matrices))


def test_fit_factorization_recovers_a_low_rank_matrix_and_a_cold_node():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 100, 2))
    matrix = (left @ right.T + left[:, :1]) / 2
    sources, targets = np.nonzero(rng.random((99, 100)) < 0.3)
    values = matrix[sources, targets] + rng.normal(0, 0.2, len(sources))
    sides = 5 * left.astype(np.float32), np.zeros((100, 0), np.float32)
    source, target = (posterior.means for posterior in fit_factorization(sources, targets, values, sides, 4, 8))
    errors = source[:, :1] + target[:, 0] + source[:, 1:] @ target[:, 1:].T - matrix
    assert np.sqrt(np.mean(errors[:99] ** 2)) < 0.12
    assert np.sqrt(np.mean(errors[99] ** 2)) < 0.15  # from its side information alone


def test_fit_factorization_finds_weak_factors_in_few_iterations():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 1000, 3))
    sources, targets = rng.integers([[1000], [200]], size=(2, 16_000))
    signal = 0.3 * (left[sources] * right[targets]).sum(axis=1)
    sides = (np.zeros((1000, 0), np.float32),) * 2
    source, target = fit_factorization(sources, targets, signal + rng.normal(0, 0.7, len(signal)), sides, 6, 4)
    products = (source.means[sources, 1:] * target.means[targets, 1:]).sum(axis=1)
    assert np.mean((products - signal) ** 2) < 0.5 * signal.var()


def test_average_over_neighbors_matches_dense_equation():
    rng = np.random.default_rng(0)
    mask = rng.random((12, 9)) < 0.7
    matrix = rng.normal(0, 0.5, mask.shape)
    owners, partners = np.nonzero(mask)
    queries = np.array(np.nonzero(~mask))
    actual = edge_neighbors.average_over_neighbors(owners, partners, matrix[mask], matrix[mask], queries, 12)[0]
    shared = mask[:, None] & mask
    squares = (shared * (matrix[:, None] - matrix) ** 2).sum(axis=2)
    prior_count = edge_neighbors.PRIOR_PARTNER_COUNT
    distances = (squares + edge_neighbors.PRIOR_DISTANCE * prior_count) / (shared.sum(axis=2) + prior_count)
    weights = np.exp(-edge_neighbors.SHARPNESS * distances)
    prior_weight = np.exp(-edge_neighbors.SHARPNESS * edge_neighbors.PRIOR_DISTANCE)
    expected = weights @ (mask * matrix) / (weights @ mask + prior_weight)
    np.testing.assert_allclose(actual, expected[~mask], atol=1e-5)
