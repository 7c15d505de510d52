"""The components of link prediction, against reference implementations."""

import lightgbm
import networkx as nx
import numpy as np
import pytest
from scipy.sparse import csr_array, random_array
from sklearn.metrics import average_precision_score, roc_auc_score

import nodeloom as nl
from nodeloom.estimators.gbdt import Forest
from nodeloom.evaluation.metrics import build_link_metric
from nodeloom.features.pair_similarity import build_dot_product_feature
from nodeloom.features.pair_topology import PathFinder
from nodeloom.features.pca import compute_principal_components
from nodeloom.graph.pairs import PairSet
from nodeloom.runtime.context import RunContext
from nodeloom.sampling.negatives import CandidateGenerator, flatten_candidates
from nodeloom.tasks.link_prediction.queries import build_pair_space


def test_build_link_metric_with_eleven_tied_candidates_ranks_sixth():
    scores = build_link_metric(np.zeros(1), np.r_[np.zeros(10), np.nan][None])(np.ones(1))
    assert scores == {"auc": 0.5, "average_precision": 0.5, "mrr": 1 / 6, "hits@1": 0, "hits@10": 1}


def test_build_link_metric_with_ties_matches_scikit_learn():
    positives, negatives = np.random.default_rng(0).integers(9, size=(2, 50)) + np.array([[2.0], [0]])
    y_true = np.arange(100) < 50
    scores = np.r_[positives, negatives]
    auc = build_link_metric(positives, np.tile(negatives, (50, 1)))(np.ones(50))["auc"]
    assert auc == pytest.approx(roc_auc_score(y_true, scores))
    precision = build_link_metric(positives, negatives[:, None])(np.ones(50))["average_precision"]
    assert precision == pytest.approx(average_precision_score(y_true, scores))


def test_compute_path_scores_on_karate_club_matches_networkx():
    club = nx.Graph(list(nx.karate_club_graph().edges))
    pairs = list(nx.non_edges(club))
    adjacency = nx.to_numpy_array(club, range(34))
    paths = PathFinder.from_graph(nl.Graph.from_edges(list(club.edges), nodes=range(34)))
    scores = paths.compute_scores(np.array(pairs, np.int32))
    for column, reference in (0, nx.resource_allocation_index), (2, nx.adamic_adar_index):
        assert scores[:, column] == pytest.approx([score for *_, score in reference(club, pairs)], rel=1e-5)
    for column, hop_count in (1, 2), (5, 3):
        assert scores[:, column].tolist() == [np.linalg.matrix_power(adjacency, hop_count)[pair] for pair in pairs]


def test_compute_scores_through_truncated_hubs_is_equal_alone_and_in_a_batch():
    """A hub's paths are counted from its targets if it has few pairs, and from itself if it has many."""
    rng = np.random.default_rng(0)
    edges = np.r_[rng.integers([0, 4], [4, 2000], (8000, 2)), rng.integers([4, 1000], [1000, 2000], (3000, 2))]
    paths = PathFinder.from_graph(nl.Graph.from_edges(np.r_[edges, [[0, 1], [0, 2]]], nodes=range(2000)))
    assert paths.degrees[:4].min() > 1000
    pairs = np.c_[np.zeros(2000), np.arange(2000)].astype(np.int32)
    alone = np.concatenate([paths.compute_scores(pair[None]) for pair in pairs[::20]])
    assert np.array_equal(alone, paths.compute_scores(pairs)[::20])
    assert alone.any(axis=0).all()


def test_build_dot_product_feature_sparse_or_dense_matches_matrix_product():
    left, right = (random_array((30, 40), density=0.1 * seed, format="csr", random_state=seed) for seed in (1, 2))
    pairs = np.argwhere(np.ones((30, 30))).astype(np.int32, order="C")
    expected = (left @ right.T).toarray().ravel()
    assert build_dot_product_feature(left, right)(pairs) == pytest.approx(expected, rel=1e-5)
    assert build_dot_product_feature(left.toarray(), right.toarray())(pairs) == pytest.approx(expected, rel=1e-5)


def test_find_candidates_on_large_star_avoids_quadratic_work():
    graph = nl.Graph.from_edges(np.c_[np.zeros(50_000, int), 1 + np.arange(50_000)])
    nodes = np.arange(graph.num_nodes, dtype=np.int32)
    with RunContext(workers=1).own_threads() as context:
        targets = CandidateGenerator(graph, graph, build_pair_space(graph)).find_candidates(nodes, 3, context)
    pairs = flatten_candidates(nodes, targets)
    assert len(PairSet(pairs, directed=True)) == 3 * 50_000
    assert (PathFinder.from_graph(graph).compute_features(pairs)[:, 2] == 1).all()


@pytest.mark.parametrize(("leaf_count", "round_count", "class_count"), [(2, 3, 1), (32, 20, 1), (64, 4, 3), (5, 0, 1)])
def test_forest_predict_at_and_between_thresholds_matches_lightgbm(leaf_count, round_count, class_count):
    """With `round_count=0`, the target is constant and the tree has one leaf."""
    features = np.random.default_rng(0).normal(size=(1001, 6)).astype(np.float32)
    y_true = (features**2).sum(axis=1) > 6 if round_count else np.ones(len(features))
    parameters = {"num_leaves": leaf_count, "min_data_in_leaf": 2, "verbosity": -1, "num_threads": 1}
    if class_count > 1:
        parameters |= {"objective": "multiclass", "num_class": class_count}
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, y_true), max(round_count, 1))
    forest = Forest.from_model_string(booster.model_to_string())
    for thresholds in forest.thresholds, np.nextafter(forest.thresholds, np.float32(np.inf)):
        nonzero = thresholds.reshape(-1, 1)[np.abs(thresholds.ravel()) > 1e-30]
        features = np.r_[features, np.repeat(nonzero, 6, axis=1)]
    expected = booster.predict(features, raw_score=True, num_threads=1).reshape(len(features), -1)
    np.testing.assert_allclose(forest.predict(features), expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(300, 100), (100, 300), (20, 500)])
def test_compute_principal_components_on_low_rank_matrix_matches_singular_values(shape):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(shape[0], 15)) @ rng.normal(size=(15, shape[1])) + rng.normal(0, 0.1, shape)
    matrix[:, ::7] = 0
    components = compute_principal_components(csr_array(matrix.astype(np.float32)), RunContext(seed=0, workers=1))
    assert components.shape == (shape[1], 64)
    assert np.linalg.norm(matrix @ components, axis=0)[:15] == pytest.approx(np.linalg.svdvals(matrix)[:15], rel=1e-3)
