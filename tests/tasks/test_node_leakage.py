"""`classify` on copied nodes, outcome columns, nodes that no label reaches, and very many labels."""

from dataclasses import replace

import networkx as nx
import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.estimators import node_baseline, sparse_mlp
from nodeloom.estimators.unreached import UnreachedCalibrator, compute_hop_distances
from nodeloom.evaluation.targets import MultilabelTarget
from nodeloom.tables import matrix
from nodeloom.tasks.node_prediction import selection

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
NODE2VEC = nl.Node2Vec(dimensions=16, num_walks=5, walk_length=20)
SAGE = nl.GraphSAGE(epochs=40)
METHODS = pytest.mark.parametrize("method", ["auto", NODE2VEC, SAGE], ids=["auto", "node2vec", "sage"])
PLANTED_EDGES = np.array(nx.planted_partition_graph(3, 40, 0.2, 0.01, seed=0).edges)
PLANTED_NODES = pl.DataFrame({"id": range(120), "label": np.repeat(list("abc"), 40)})
ID = pl.col("id")


def classify_planted(method, **columns):
    graph = nl.Graph.from_edges(PLANTED_EDGES, nodes=PLANTED_NODES.with_columns(**columns))
    return nl.classify(graph, method, **RUN_OPTIONS)


def build_random_graph(seed, copy_count, shares_edges=True, **columns):
    """Return 100 nodes with random labels and features, each `copy_count` times, with repeated and shuffled rows."""
    rng = np.random.default_rng(seed)
    edges = rng.integers(100, size=(1 if shares_edges else copy_count, 300, 2))
    edges = (edges + 100 * np.arange(copy_count)[:, None, None]).reshape(-1, 2)
    edges = rng.permutation(np.r_[edges, edges[::2], edges[::3, ::-1]])
    ids = rng.permutation(100 * copy_count)
    nodes = pl.DataFrame({"id": ids, "label": (rng.permutation(100) % 2).astype(str)[ids % 100]})
    return nl.Graph.from_edges(
        edges, nodes=nodes.with_columns(**columns), features=rng.normal(size=(100, 30))[ids % 100]
    )


@pytest.mark.parametrize(
    ("method", "copy_count", "shares_edges"),
    [("auto", 1, True), ("auto", 3, True), (NODE2VEC, 3, False), (SAGE, 1, True), (SAGE, 3, True)],
)
def test_classify_random_labels_estimate_is_at_chance(method, copy_count, shares_edges):
    graphs = (build_random_graph(seed, copy_count, shares_edges) for seed in range(3))
    results = [nl.classify(graph, method, **RUN_OPTIONS).metrics for graph in graphs]
    assert np.mean([metrics["accuracy"] for metrics in results]) < 0.7  # of 60 nodes, which also selected the model
    assert not any(metrics["signal"] for metrics in results)


def test_classify_given_split_stays_whole_and_reports_overlap():
    graph = build_random_graph(0, 2, split=pl.when(ID < 150).then(pl.lit("train")).otherwise(pl.lit("test")))
    result = nl.classify(graph, SAGE, **RUN_OPTIONS)
    assert (result.metrics["held_out"], result.metrics["nodes"]) == ("test", 50)
    assert ["of 50 test nodes, 50 duplicate" in warning for warning in result.warnings] == [True]


def test_classify_category_shared_with_nodes_to_predict_is_not_grouped():
    town = pl.format("town {}", ID // 10)
    result = classify_planted(SAGE, label=pl.when(ID % 3 > 0).then("label"), town=town)
    assert "duplicate" not in result.account


@METHODS
def test_classify_column_blank_on_every_row_to_predict_is_no_feature(method):
    label = pl.when(ID % 2 > 0).then("label")
    verdict = pl.when(ID % 2 > 0).then(pl.col("label") + "!").otherwise(pl.lit("?"))
    actual = classify_planted(method, label=label, code=pl.when(ID % 4 == 1).then(ID // 40), verdict=verdict)
    assert actual.table.equals(classify_planted(method, label=label).table)
    assert "blank for every node to predict: 'code', 'verdict'" in actual.account


@pytest.mark.parametrize(("listed_step", "is_used"), [(2, False), (40, True)])
def test_classify_nodes_absent_from_the_table_count_unless_they_are_few(listed_step, is_used):
    nodes = PLANTED_NODES.filter(ID % listed_step > 0).with_columns(size=ID % 7)
    account = nl.classify(nl.Graph.from_edges(PLANTED_EDGES, nodes=nodes), SAGE, **RUN_OPTIONS).account
    assert ("1 number column ('size')" in account) == is_used


def test_classify_column_blank_on_every_test_row_is_no_feature():
    split = pl.when(ID % 2 > 0).then(pl.lit("train")).otherwise(pl.lit("test"))
    assert "to predict: 'code'" in classify_planted(SAGE, split=split, code=pl.when(ID % 2 > 0).then(ID // 40)).account


@METHODS
def test_predict_full_column_that_is_now_blank_raises(method, tmp_path):
    columns = {"partial": pl.when(ID % 2 > 0).then(ID % 7), "assay": ID % 11, "color": pl.format("c{}", ID % 4)}
    classify_planted(method, **columns).model.save(tmp_path)
    nodes = PLANTED_NODES.with_columns(**columns)
    nl.predict(tmp_path, nl.Graph.from_edges(PLANTED_EDGES, nodes=nodes.with_columns(partial=None)), quiet=True)
    for name in "assay", "color":
        graph = nl.Graph.from_edges(PLANTED_EDGES, nodes=nodes.with_columns(**{name: None}))
        with pytest.raises(nl.InputError, match=f"every row is blank in '{name}'"):
            nl.predict(tmp_path, graph, quiet=True)


@pytest.mark.parametrize("is_regression", [False, True])
def test_classify_column_that_predicts_the_label_is_kept_and_named(is_regression):
    noise = pl.Series(np.random.default_rng(0).normal(size=120))
    columns = {"score": ID // 40 + noise / 20, "verdict": pl.col("label") + "!", "weak": ID // 40 + noise}
    result = classify_planted(SAGE, **columns, **{"label": ID // 40 + 0.5} if is_regression else {})
    assert ["each of 'score', 'verdict' alone" in warning for warning in result.warnings] == [True]
    assert "2 number columns ('score', 'weak')" in result.account


def build_components(component_count=40, target_type="class", feature=None):
    """Return components of 10 nodes with one random class each, and the classes. The first 20 have labels."""
    rng = np.random.default_rng(0)
    ids = np.arange(10 * component_count)
    classes = (rng.permutation(40) % 3)[ids // 10]
    noise = rng.normal(size=(400, 32))[ids]
    graphs = (nx.connected_watts_strogatz_graph(10, 4, 0.3, seed=index) for index in range(component_count))
    edges = np.concatenate([np.array(graph.edges) + 10 * index for index, graph in enumerate(graphs)])
    labels = {"class": list("abc"), "labels": ["a|x", "b|y", "c|z"], "number": [0.5, 10.5, 20.5]}[target_type]
    nodes = pl.DataFrame({"id": ids, "label": np.array(labels)[classes]})
    nodes = nodes.with_columns(pl.when(ID < 200, ID % 10 < 8).then("label"))
    features = {None: None, "noise": noise, "signal": classes + noise[:, 0] / 10}[feature]
    return nl.Graph.from_edges(edges, nodes=nodes, features=features), np.array(labels)[classes]


@pytest.mark.parametrize(
    ("method", "target_type", "feature"),
    [
        *((method, "class", None) for method in ("auto", NODE2VEC, SAGE)),
        (nl.GCN(epochs=40), "class", "noise"),
        (NODE2VEC, "labels", None),
        (NODE2VEC, "number", None),
    ],
)
def test_classify_unreached_nodes_get_confidence_near_chance(method, target_type, feature, tmp_path):
    graph, _ = build_components(40, target_type, feature)
    result = nl.classify(graph, method, **RUN_OPTIONS)
    confidence = result.table["confidence"]
    assert confidence[200:].mean() < 0.45 < 0.6 < confidence[:200].mean()
    assert "200 nodes with no training label" in result.account
    assert result.model.predict(graph, workers=1, quiet=True).table.equals(result.table)
    nl.classify(build_components(20, target_type, feature)[0], method, **RUN_OPTIONS).model.save(tmp_path)
    assert nl.predict(tmp_path, graph, quiet=True).table["confidence"][200:].mean() < 0.45


@METHODS
def test_classify_unreached_nodes_with_informative_features_stay_calibrated(method):
    graph, labels = build_components(feature="signal")
    table = nl.classify(graph, method, **RUN_OPTIONS).table[200:]
    assert table["confidence"].mean() == pytest.approx(
        np.mean(table["prediction"].to_numpy() == labels[200:]), abs=0.15
    )


@pytest.mark.parametrize("max_dense_entries", [0, selection.MAX_DENSE_ENTRIES])
def test_auto_unreached_nodes_are_predicted_from_their_features(max_dense_entries, monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", max_dense_entries)
    graph, labels = build_components(feature="signal")
    result = nl.classify(graph, **RUN_OPTIONS)
    assert (result.table["prediction"].to_numpy() == labels)[200:].mean() > 0.9
    result.model.save(tmp_path)
    assert nl.predict(tmp_path, graph, workers=1, quiet=True).table.equals(result.table)


def test_classify_unreached_nodes_with_batched_matrix_and_low_rank_baseline_stay_near_chance(monkeypatch):
    monkeypatch.setattr(node_baseline, "MAX_RANK", 2)
    monkeypatch.setattr(matrix, "LARGE_MATRIX_SIZE", 1)
    monkeypatch.setattr(matrix.FeatureMatrix, "pad_rows", None)  # which would load it whole
    result = nl.classify(build_components(feature="noise")[0], nl.GCN(epochs=40), **RUN_OPTIONS)
    assert result.table["confidence"][200:].mean() < 0.45


def test_classify_nodes_far_from_labels_in_one_component_get_confidence_near_chance():
    tail = np.c_[119:219, 120:220]
    graph = nl.Graph.from_edges(np.r_[PLANTED_EDGES, tail], nodes=PLANTED_NODES)
    assert nl.classify(graph, NODE2VEC, **RUN_OPTIONS).table["confidence"][130:].mean() < 0.45


def test_predict_model_without_a_feature_baseline_uses_the_class_prior():
    model = nl.classify(build_components(20)[0], NODE2VEC, **RUN_OPTIONS).model
    model = replace(model, unreached_calibrator=UnreachedCalibrator())
    assert model.predict(build_components()[0], quiet=True).table["confidence"][200:].max() < 0.55


def test_compute_hop_distances_ignores_direction_and_zero_weights():
    graph = nl.Graph.from_edges([(0, 1, 1), (2, 1, 2), (2, 3, 1), (3, 4, 1), (0, 5, 0)], directed=True)
    assert compute_hop_distances(graph, np.array([0]), 3).tolist() == [0, 1, 2, 3, 4, 4]


def build_many_classes(node_count, class_count, is_multilabel=False):
    rng = np.random.default_rng(0)
    classes = rng.integers(class_count, size=node_count)
    labels = pl.Series([f"c{index}|d{index}" if is_multilabel else f"c{index}" for index in classes])
    nodes = pl.DataFrame({"id": range(node_count), "label": labels}).with_columns(pl.when(ID % 2 > 0).then("label"))
    features = rng.normal(size=(class_count, 16))[classes] + rng.normal(0, 0.2, (node_count, 16))
    return nl.Graph.from_edges(
        rng.integers(node_count, size=(2 * node_count, 2)), nodes=nodes, features=features
    ), labels


@pytest.mark.parametrize("variant", ["multiclass", "multilabel", "large matrix"])
def test_auto_many_labels_uses_features(variant, monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(sparse_mlp, "MAX_BATCH_ENTRIES", 2**14)
    monkeypatch.setattr(MultilabelTarget, "get_training_values", None)  # a dense matrix of all nodes
    if variant == "large matrix":
        monkeypatch.setattr(matrix, "LARGE_MATRIX_SIZE", 1)
        monkeypatch.setattr(matrix.FeatureMatrix, "pad_rows", None)  # which would load it whole
    graph, labels = build_many_classes(1000, 25, variant == "multilabel")
    result = nl.classify(graph, **RUN_OPTIONS)
    assert (result.table["prediction"] == labels)[::2].mean() > 0.9
    result.model.save(tmp_path)
    assert nl.predict(tmp_path, graph, workers=1, quiet=True).table.equals(result.table)
