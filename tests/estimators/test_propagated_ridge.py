import networkx as nx
import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge

import nodeloom as nl
from nodeloom.estimators import propagated_ridge as ridge
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_features import NodeFeatureState
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.targets import TargetSpec
from nodeloom.runtime.context import RunContext

NODE_COUNT = 80


@pytest.mark.parametrize("topic_count", [0, 4])
def test_fit_equals_ridge_regression_on_explicit_features(topic_count):
    rng = np.random.default_rng(0)
    network = nx.gnm_random_graph(NODE_COUNT, 100, seed=0)
    words = [first + second for first in "abcdefghij" for second in "klmnopqrst"]
    texts = [" ".join(rng.choice(words, 8)) if node % 3 else None for node in range(NODE_COUNT)]
    nodes = pl.DataFrame({"id": range(NODE_COUNT), "text": texts, "target": rng.normal(size=NODE_COUNT)})
    graph = nl.Graph.from_edges(np.array(network.edges), nodes=nodes)
    context = RunContext(seed=0, workers=1, quiet=True)
    target = TargetSpec.fit(graph.node_data)[0].build_target(graph.node_data)
    data = NodeDataset(graph, target, NodeFeatureState.fit(graph, context), context)
    train = np.arange(50)
    result = ridge.PropagatedRidgeEstimator(topic_count).fit(data, Split(train, train[:0], train[:0]), context)

    transition = np.eye(NODE_COUNT) * (np.array(network.degree)[:, 1] > 0) - nx.normalized_laplacian_matrix(network)
    smoothing = transition + transition @ transition
    np.fill_diagonal(smoothing, ridge.OWN_WEIGHT)
    own = data.attributes[0].toarray()
    propagated = ridge.PropagatedFeatures(data, 1.0, topic_count)
    neighborhood = propagated.inverse_norms * (smoothing @ own)
    norms = np.linalg.norm(neighborhood, axis=1)
    assert norms[(smoothing @ own).any(axis=1)] == pytest.approx(1, abs=0.25)
    features = np.c_[own, neighborhood, propagated.dense_features]
    y_true = target.encode_targets(train)[:, 0]
    reference = Ridge(ridge.PENALTY, fit_intercept=False).fit(features[train], y_true - y_true.mean())
    np.testing.assert_allclose(result.outputs[:, 0], reference.predict(features) + y_true.mean(), atol=5e-3)
