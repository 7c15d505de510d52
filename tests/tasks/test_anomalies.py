"""Anomaly detection on a planted partition graph, with injected anomalies of each kind."""

import json
import subprocess
import sys
from itertools import combinations

import networkx as nx
import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import roc_auc_score

import nodeloom as nl
from nodeloom.features import Preparation
from nodeloom.features.unsupervised import split_features
from nodeloom.tasks.anomaly_detection.indicators import WORK_SIZES, count_node_triangles

NODE_COUNT = 600
COMMUNITIES = np.arange(NODE_COUNT) // 100
EDGES = list(nx.planted_partition_graph(6, 100, 0.1, 0.001, seed=0).edges)
NOISE = np.random.default_rng(0).normal(size=(NODE_COUNT, 3))
CLIQUE = range(0, NODE_COUNT, 50)


def score_anomalies(edges=EDGES, method="auto", features=None, directed=None, count=NODE_COUNT, **columns):
    nodes = pl.DataFrame({"id": range(count), **columns})
    graph = nl.Graph.from_edges(list(edges), nodes=nodes, features=features, directed=directed)
    return nl.anomalies(graph, method, seed=0, workers=1, quiet=True)


def assert_top_anomaly(result, node, reason):
    assert result.table["id"][0] == node
    assert reason in result.table["reason"][0]


def replace_node_7(values, value):
    values = values.copy()
    values[7] = value
    return values


def test_anomalies_ordinary_graph_has_no_outliers():
    result = score_anomalies(size=NOISE[:, 0], age=COMMUNITIES + NOISE[:, 1])
    assert result.table.columns == ["id", "score", "reason"]
    assert result.table["score"].is_sorted(descending=True)
    assert result.table["reason"][-1] == "nothing unusual"
    assert result.summary.startswith("No outliers")


def test_anomalies_planted_clique_ranks_first():
    result = score_anomalies([*EDGES, *combinations(CLIQUE, 2)])
    assert set(result.table["id"][: len(CLIQUE)]) == set(CLIQUE)
    assert "dense group" in result.table["reason"][0]


@pytest.mark.parametrize("method", ["auto", nl.Node2Vec(dimensions=16, num_walks=10, walk_length=20)])
def test_anomalies_bridging_node_of_ordinary_degree_ranks_first(method):
    edges = [*(edge for edge in EDGES if 7 not in edge), *((7, other) for other in CLIQUE)]
    assert_top_anomaly(score_anomalies(edges, method), 7, "unrelated parts")


def test_anomalies_extreme_weight_or_direction_ranks_first():
    assert_top_anomaly(score_anomalies((*edge, 50.0 if 7 in edge else 1.0) for edge in EDGES), 7, "heavy")
    arcs = [arc for edge in EDGES for arc in (edge, edge[::-1]) if arc[1] != 7]
    assert_top_anomaly(score_anomalies(arcs, directed=True), 7, "leave")


def test_anomalies_reason_names_column_and_is_not_a_formula():
    with_missing = pl.Series(replace_node_7(NOISE[:, 0], np.nan)[::-1])
    result = score_anomalies(
        features=NOISE[:, 1:2],
        age=with_missing,
        **{"=1+1": replace_node_7(NOISE[:, 2], 40)},
        team=COMMUNITIES.astype(str),
    )
    assert_top_anomaly(result, 7, "'=1+1'")
    assert result.table["reason"].str.contains("^[a-z]").all()
    assert_top_anomaly(score_anomalies(features=replace_node_7(NOISE, [0, 40, 0])), 7, "matrix column 2")


def test_anomalies_contextual_outlier_ranks_first():
    assert_top_anomaly(
        score_anomalies(age=replace_node_7(COMMUNITIES + 0.2 * NOISE[:, 0], 5)),
        7,
        "do not fit its neighbours, above all 'age'",
    )
    assert_top_anomaly(score_anomalies(team=replace_node_7(np.array(list("abcdef"))[COMMUNITIES], "f")), 7, "'team'")


@pytest.mark.parametrize("width", [512, 200], ids=["unhashed", "hashed"])
def test_anomalies_sparse_feature_outlier_ranks_first(width, monkeypatch):
    monkeypatch.setitem(WORK_SIZES, "medium", WORK_SIZES["medium"]._replace(hashing_budget=0, min_hashed_width=width))
    topics = np.arange(300) // 50 == COMMUNITIES[:, None]
    features = (topics & (np.random.default_rng(0).random(topics.shape) < 0.4)).astype(np.float32)
    assert_top_anomaly(
        score_anomalies(features=csr_array(replace_node_7(features, features[-1])), age=NOISE[:, 0]), 7, "do not fit"
    )
    assert_top_anomaly(score_anomalies(features=csr_array(replace_node_7(features, 1))), 7, "many non-zero")


def test_split_features_applies_idf_once_to_each_sparse_column():
    rng = np.random.default_rng(0)
    vocabulary = np.array(["".join(letters) for letters in combinations("abcdefghijklmn", 4)])
    texts = [" ".join(vocabulary[rng.zipf(1.3, 12) % 400]) for _ in range(NODE_COUNT)]
    counts = csr_array(rng.random((NODE_COUNT, 200)) < np.linspace(0.01, 0.2, 200), dtype=np.float32)
    graph = nl.Graph.from_edges(EDGES, nodes=pl.DataFrame({"id": range(NODE_COUNT), "text": texts}), features=counts)
    preparation = Preparation.fit(graph)
    expected = preparation.nodes(graph).toarray()
    assert expected.shape[1] > 300
    expected[:, :200] *= np.log((2 + NODE_COUNT) / (1 + counts.sum(axis=0)))
    np.testing.assert_allclose(split_features(graph, preparation, None).sparse.toarray(), expected, rtol=1e-5)


def test_anomalies_ordinary_values_in_unusual_combination_rank_first():
    height = replace_node_7(NOISE[:, 0], 1)
    weight = replace_node_7(NOISE[:, 0] + 0.1 * NOISE[:, 1], -1)
    noise = np.random.default_rng(1).normal(size=(NODE_COUNT, 8))
    assert_top_anomaly(score_anomalies(features=noise, height=height, weight=weight), 7, "unusual combination")


def test_anomalies_connected_group_with_shared_deviation_ranks_high():
    features = np.random.default_rng(1).normal(size=(NODE_COUNT, 30))
    group = [7, *nx.Graph(EDGES)[7]]
    features[group] = 0.3 * features[group] + np.sign(features[7])  # no member is far from the mean
    result = score_anomalies(features=features)
    assert_top_anomaly(result, 7, "shares unusual features")
    assert roc_auc_score(result.table["id"].is_in(group), result.table["score"]) > 0.85


def test_anomalies_each_effort_finds_outlier_and_is_saved(tmp_path):
    graph = nl.Graph.from_edges(EDGES, nodes=range(NODE_COUNT), features=replace_node_7(NOISE, [0, 40, 0]))
    top_scores = set()
    for effort in "low", "medium", "high":
        result = nl.anomalies(graph, effort=effort, seed=0, workers=1, quiet=True)
        result.model.save(tmp_path / effort)
        assert result.table["id"][0] == 7
        assert nl.load(tmp_path / effort).predict(graph, quiet=True).table.equals(result.table)
        top_scores.add(tuple(result.table["score"][:20]))
    assert len(top_scores) == 3


def test_anomalies_labels_affect_only_auc():
    edges = [*EDGES, *combinations(CLIQUE, 2)]
    y_true = np.arange(NODE_COUNT) % 25 == 0
    result = score_anomalies(edges, label=pl.Series(y_true.astype(int)).scatter(NODE_COUNT - 1, None))
    assert result.table.equals(score_anomalies(edges).table)
    metrics = result.metrics["labels"]
    assert metrics["auc"] == pytest.approx(roc_auc_score(y_true[:-1], result.table.sort("id")["score"][:-1]))
    assert 0.5 < metrics["interval"]["auc"][0] < metrics["auc"] < metrics["interval"]["auc"][1] < 1
    assert metrics["signal"]


@pytest.mark.parametrize("label_values", [("0.0", "1.0", None), ("0", "1", "NA")], ids=["pandas", "R"])
def test_anomalies_missing_labels_are_excluded(label_values):
    metrics = score_anomalies(label=pl.Series([label_values[node % 3] for node in range(NODE_COUNT)])).metrics["labels"]
    assert (metrics["nodes"], metrics["anomalies"]) == (400, 200)


def test_anomalies_uninformative_labels_are_reported():
    assert "No signal found" in score_anomalies(label=NOISE[:, 0] > 1).summary
    assert "no AUC" in score_anomalies(label=COMMUNITIES).account


@pytest.mark.parametrize(
    ("edges", "count"),
    [([(0, 0)], 1), ([(0, 1)], 2), ([(0, 1, 0.0)], 3), ([(0, 1), (2, 3)], 6), (nx.cycle_graph(50).edges, 50)],
)
@pytest.mark.parametrize("directed", [False, True])
def test_anomalies_tiny_or_regular_graph_has_finite_scores(edges, count, directed):
    result = score_anomalies(edges, directed=directed, count=count, features=NOISE[:count])
    assert result.table["score"].is_finite().sum() == count
    assert not result.metrics["standing_out"]


def test_anomalies_extreme_weight_ratio_has_finite_scores():
    assert score_anomalies([(0, 1, 1e200), (1, 2, 1e-200)], count=3).table["score"].is_finite().all()


def test_anomalies_large_hub_is_the_only_outlier():
    result = score_anomalies(((0, leaf) for leaf in range(1, 50_001)), count=50_001)
    assert_top_anomaly(result, 0, "many neighbours")
    assert result.metrics["reasons"] == {"unusually many neighbours": 1}


def test_count_node_triangles_matches_networkx():
    graph = nx.powerlaw_cluster_graph(200, 4, 0.5, seed=0)
    assert count_node_triangles(nx.to_scipy_sparse_array(graph)).tolist() == list(nx.triangles(graph).values())


@pytest.mark.parametrize("dimensions", [8, 128])
def test_anomalies_auto_with_dimensions_raises_input_error(dimensions):
    with pytest.raises(nl.InputError, match="no effect"):
        score_anomalies(method=nl.Auto(dimensions=dimensions))


def test_anomalies_command_does_not_import_torch(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\n" + "".join(f"{a},{b}\n" for a, b in EDGES))
    script = "import sys; from nodeloom.cli import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "anomalies", "edges.csv", "--json", "-o", "out.csv"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(process.stdout)["metrics"]["nodes"] == len(pl.read_csv(tmp_path / "out.csv")) == NODE_COUNT
