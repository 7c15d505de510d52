"""The node feature groups, and the NumPy networks and regressions against torch and scikit-learn."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression

import nodeloom as nl
from nodeloom.backends.device import CPU
from nodeloom.estimators import grand, mlp, node_networks
from nodeloom.estimators.label_propagation import LabelPropagationEstimator
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_features import NodeFeatureState
from nodeloom.estimators.node_linear import fit_logistic_regression
from nodeloom.estimators.torch_mlp import BlockMLP, build_batch
from nodeloom.evaluation.splitters import Split
from nodeloom.evaluation.targets import MulticlassTarget, TargetSpec
from nodeloom.graph.adjacency import build_adjacency, normalize_rows, normalize_symmetric, to_dense
from nodeloom.runtime.context import RunContext
from nodeloom.training.array_trainer import AdamSchedule, train_arrays
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.losses import get_loss_function
from nodeloom.training.torch_utils import load_weights

CONTEXT = RunContext(seed=0, workers=1, quiet=True)


def build_dataset(graph, classes):
    target = MulticlassTarget(pl.Series(classes).cast(pl.String).str.split("|"), pl.Series([*"01234567"]))
    return NodeDataset(graph, target, NodeFeatureState.fit(graph, CONTEXT), CONTEXT)


def test_compute_label_features_excludes_own_label(planted):
    graph, communities = planted
    transition = normalize_rows(build_adjacency(graph))
    train = np.arange(0, 800, 2)
    before, after = (
        build_dataset(graph, classes).get_seed_labels(train).compute_label_features(graph, [[transition] * 2])
        for classes in (communities, np.r_[7, communities[1:]])
    )
    assert np.abs(after[0] - before[0]).max() <= 1 / len(train)  # the change in the mean label
    assert np.abs(after - before).max() > 0.02


def test_get_seed_labels_folds_of_equal_size_do_not_share_labels(planted):
    graph, communities = planted
    data = build_dataset(graph, communities)
    for train in np.arange(400), np.arange(400, 800):
        assert data.get_seed_labels(train).ids.equals(graph.ids.gather(train))
        assert data.get_seed_labels(train) is data.get_seed_labels(train.copy())
        outputs = LabelPropagationEstimator().fit(data, Split(train), CONTEXT).outputs
        assert set(outputs.argmax(axis=1)) == set(communities[train])


@pytest.mark.parametrize(("unique_count", "expected_width"), [(3, 5 + 3 * 40), (200, 5)])
def test_node_feature_state_very_wide_features_drops_unshared_columns(unique_count, expected_width):
    """Each node has one of five shared columns, and `unique_count` columns of its own."""
    columns = np.c_[np.arange(40) % 5, 100 + np.arange(40 * unique_count).reshape(40, unique_count)]
    features = csr_array((np.ones(columns.size), columns.ravel(), np.arange(41) * (unique_count + 1)), (40, 20_000))
    graph = nl.Graph.from_edges([(node, node + 1) for node in range(39)], features=features)
    assert NodeFeatureState.fit(graph, CONTEXT).encode_attributes(graph)[0].shape[1] == expected_width


@pytest.fixture
def masks(monkeypatch):
    """The dropout masks of a network's own calls, in order."""
    recorded = []
    apply_dropout = node_networks.apply_dropout

    def record_mask(x, rate, key, *arguments, **keywords):
        recorded.append(torch.tensor(apply_dropout(np.ones_like(x), rate, key)))
        return apply_dropout(x, rate, key, *arguments, **keywords)

    for module in node_networks, grand, mlp:
        monkeypatch.setattr(module, "apply_dropout", record_mask)
    return recorded


@pytest.mark.parametrize("labels", [list("abc") * 10, ["a|b", "b", "c|a"] * 10, np.arange(30) / 7])
def test_mlp_network_gradients_match_autograd(labels, masks):
    rng = np.random.default_rng(0)
    graph = nl.Graph.from_edges([(0, 1)], nodes={"id": list(range(30)), "label": labels})
    target = TargetSpec.fit(graph.node_data)[0].build_target(graph.node_data)
    words = np.where(rng.random((30, 12)) < 0.4, rng.normal(size=(30, 12)), 0).astype(np.float32)
    blocks = [5 + rng.standard_normal((30, 4), np.float32), csr_array(words)]
    network = mlp.MLPNetwork.draw(blocks, mlp.HIDDEN_WIDTH, rng.normal(size=target.output_count), rng)
    batch = network.read_batch(blocks, slice(None))
    inputs = [node_networks.InputDropout(x, rate) for x, rate in zip(batch, (0, 0.3), strict=True)]
    y_true = to_dense(target.encode_targets(np.arange(30))).astype(np.float32)
    loss, gradients = network.compute_loss_and_gradients(inputs, y_true, target, rng)

    weights = [torch.tensor(network.weights[name], requires_grad=True) for name in network.parameter_names]
    dense_weight, sparse_weight, hidden_bias, output_weight, bias = weights
    x = torch.tensor(words)
    x = x * torch.zeros_like(x).masked_scatter(x != 0, masks[0])
    hidden = (torch.tensor(batch[0]) @ dense_weight + x @ sparse_weight + hidden_bias).relu() * masks[1]
    outputs = hidden @ output_weight + bias + torch.tensor(network.weights["start"])
    values = target.get_training_values()
    expected_loss = get_loss_function(values)(outputs, torch.tensor(values))
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
    for actual, expected in zip(gradients, torch.autograd.grad(expected_loss, weights), strict=True):
        assert actual == pytest.approx(expected.numpy(), abs=1e-4)
    module = load_weights(BlockMLP(blocks, network.weights["start"]), network.weights, CPU)
    expected_outputs = module(build_batch(blocks, slice(None), CPU)).numpy()
    assert network.compute_outputs(batch) == pytest.approx(expected_outputs, abs=1e-4)


def test_train_arrays_follows_the_equations_of_adam_with_both_penalties():
    rng = np.random.default_rng(0)
    weights, optimum = rng.standard_normal((2, 5, 3), np.float32)
    expected = weights.astype(float)
    schedule = AdamSchedule(4, 5, 4, learning_rate=0.05, weight_decay=0.1, group_lasso=0.3, lasso_names=("w",))
    train_arrays({"w": weights}, lambda *_: (0.0, [weights - optimum]), None, schedule, StageIdentity("w"), CONTEXT, "")
    mean = square = 0
    for step in range(1, 21):
        gradient = expected - optimum + 0.1 * expected + 0.3 * expected / np.linalg.norm(expected)
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        expected -= 0.05 * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
    assert weights == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("class_count", [2, 4])
def test_fit_logistic_regression_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    classes = rng.integers(class_count, size=300)
    features = rng.standard_normal((300, 6), np.float32) + np.eye(6, dtype=np.float32)[classes]
    names = pl.Series(range(class_count)).cast(pl.String)
    target = MulticlassTarget(names.gather(classes).str.split("|"), names)
    design = np.c_[features, np.ones(300, np.float32)]
    weights, biases = fit_logistic_regression(design, target, np.arange(300), 0.05, np.zeros((7, class_count)))
    expected = LogisticRegression(C=0.05, tol=1e-8).fit(features, classes).predict_proba(features)
    assert target.outputs_to_estimates(features @ weights[:-1] + biases) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("sparse", [False, True])
def test_grand_network_gradients_match_autograd(sparse, masks):
    rng = np.random.default_rng(0)
    inputs = np.where(rng.random((30, 12)) < 0.4, rng.normal(size=(30, 12)), 0).astype(np.float32)
    arcs = rng.random((30, 30)) < 0.1
    transition = normalize_symmetric(csr_array(arcs | arcs.T, dtype=float))
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(12, 8), 8, (8, 3), 3]]
    named_arrays = dict(zip(grand.PARAMETER_NAMES, arrays, strict=True))
    network = grand.GRANDNetwork(csr_array(inputs) if sparse else inputs, transition, 2, named_arrays)
    rows = np.array([1, 4, 9, 20])
    y_true = np.array([0, 2, 2, 1])
    loss, gradients = network.compute_loss_and_gradients(rows, y_true, 1.5, np.random.default_rng(1))

    weights = [torch.tensor(array, requires_grad=True) for array in arrays]
    input_weight, hidden_bias, output_weight, output_bias = weights
    x = torch.tensor(inputs)
    dense_transition = torch.tensor(transition.toarray())
    propagation = (torch.eye(30) + dense_transition + dense_transition @ dense_transition) / 3
    logits = []
    for view in range(2):
        input_mask = torch.zeros_like(x).masked_scatter(x != 0, masks[view]) if sparse else masks[view]
        hidden = propagation @ (masks[2][view::2] * (x * input_mask) @ input_weight) + hidden_bias
        logits.append((hidden.relu() * masks[3][view::2]) @ output_weight + output_bias)
    probabilities = torch.stack(logits).softmax(2)
    sharpened = probabilities.detach().mean(0) ** 2
    consistency_loss = (probabilities - sharpened / sharpened.sum(1, keepdim=True)).square().sum(2).mean()
    expected_loss = 1.5 * consistency_loss - probabilities[:, rows, y_true].log().mean()
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
    for actual, expected in zip(gradients, torch.autograd.grad(expected_loss, weights), strict=True):
        assert actual == pytest.approx(expected.numpy(), abs=1e-4)
    expected_outputs = (propagation @ x @ input_weight + hidden_bias).relu() @ output_weight + output_bias
    assert network.compute_outputs() == pytest.approx(expected_outputs.detach().numpy(), abs=1e-4)
