"""`classify` on planted-partition graphs, where every node's label is known."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error, root_mean_squared_error
from sklearn.preprocessing import MultiLabelBinarizer

import nodeloom as nl
from nodeloom.tasks.node_prediction import candidates, selection

NODE_COUNT = 600
COMMUNITIES = np.arange(NODE_COUNT) * 3 // NODE_COUNT  # sorted, so that an unshuffled split would miss a class
LABELS = np.array(["a", "b", "c"])[COMMUNITIES]
NOISE = np.random.default_rng(1).normal(size=(NODE_COUNT, 4))
IS_LABELED = np.arange(NODE_COUNT) % 2 == 0
SPLIT = np.array(["train", "val", "train", "test"])[np.arange(NODE_COUNT) % 4]
NODE2VEC = nl.Node2Vec(dimensions=16, num_walks=10, walk_length=20)
GCN = nl.GCN(epochs=40, hidden=16)


def build_planted_edges(shift=0, planted_fraction=0.8, degree=4, communities=COMMUNITIES):
    """A `planted_fraction` of the edges lead `shift` communities further, and the others to random nodes."""
    rng = np.random.default_rng(0)
    node_count = len(communities)
    sources = np.repeat(np.arange(node_count), degree)
    planted_targets = (communities[sources] + shift) % 3 * (node_count // 3) + rng.integers(
        node_count // 3, size=len(sources)
    )
    targets = np.where(
        rng.random(len(sources)) < planted_fraction, planted_targets, rng.integers(node_count, size=len(sources))
    )
    return {"source": sources, "target": targets}


def mask_labels(values, mask=IS_LABELED):
    return pl.Series(values).scatter(np.flatnonzero(~mask), None)


@pytest.fixture
def classify(tmp_path):
    def run_classify(method=NODE2VEC, edges=None, train_on_val=False, **columns):
        node_count = len(next(iter(columns.values())))
        pl.DataFrame(edges or build_planted_edges()).write_csv(tmp_path / "edges.csv")
        pl.DataFrame({"id": range(node_count), **columns}).write_csv(tmp_path / "nodes.csv")
        graph = nl.read(tmp_path / "edges.csv", tmp_path / "nodes.csv")
        return nl.classify(graph, method, train_on_val=train_on_val, seed=0, workers=1, quiet=True)

    return run_classify


def get_method_name(method):
    return getattr(method, "name", method)


def get_predictions(result):
    return result.table["prediction"].to_numpy()


def compute_accuracy(result, y_true=LABELS):
    return accuracy_score(y_true[~IS_LABELED], get_predictions(result)[~IS_LABELED])


def build_label_sets():
    return np.where(COMMUNITIES == 0, "a", np.where(COMMUNITIES == 1, "a|b", "b|c|d"))


@pytest.mark.parametrize(
    "method",
    [
        NODE2VEC,
        nl.DeepWalk(dimensions=16, num_walks=5, walk_length=20),
        nl.LINE(dimensions=16),
        nl.SDNE(dimensions=16, epochs=30),
        GCN,
    ],
    ids=get_method_name,
)
def test_classify_each_method_recovers_planted_classes(classify, method):
    result = classify(method, label=mask_labels(LABELS), feature=COMMUNITIES + 2 * NOISE[:, 0])
    assert result.table.columns == ["id", "prediction", "confidence"]
    assert result.table["id"].to_list() == [str(node) for node in range(NODE_COUNT)]
    assert compute_accuracy(result) > 0.75
    assert (result.metrics["held_out"], result.metrics["nodes"], result.metrics["signal"]) == ("validation", 60, True)
    assert "may be optimistic" in result.summary


def test_classify_embedding_method_uses_node_features(classify):
    result = classify(
        edges=build_planted_edges(planted_fraction=0),
        label=mask_labels(LABELS),
        description=np.char.add("like ", LABELS),
    )
    assert compute_accuracy(result) > 0.95


def test_classify_multiclass_metrics_match_scikit_learn(classify):
    result = classify(edges=build_planted_edges(planted_fraction=0.4), label=LABELS, split=SPLIT)
    is_test = SPLIT == "test"
    pair = LABELS[is_test], get_predictions(result)[is_test]
    assert result.metrics["held_out"] == "test"
    assert result.metrics["accuracy"] == pytest.approx(accuracy_score(*pair))
    assert result.metrics["macro_f1"] == pytest.approx(f1_score(*pair, average="macro"))
    assert result.metrics["baseline"]["accuracy"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("method", [NODE2VEC, GCN, "auto", "sparse"], ids=get_method_name)
def test_classify_multilabel_metrics_match_scikit_learn(classify, method, monkeypatch):
    if method == "sparse":
        monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", 0)
    result = classify("auto" if method == "sparse" else method, label=build_label_sets(), split=SPLIT)
    encode = MultiLabelBinarizer(classes=list("abcd")).fit_transform
    pair = [
        encode([cell.split("|") for cell in cells[SPLIT == "test"]])
        for cells in (build_label_sets(), get_predictions(result))
    ]
    assert result.metrics["micro_f1"] == pytest.approx(f1_score(*pair, average="micro"))
    assert result.metrics["macro_f1"] == pytest.approx(f1_score(*pair, average="macro"))
    assert result.metrics["micro_f1"] > 0.85 > result.metrics["baseline"]["micro_f1"]


def test_classify_too_many_classes_uses_sparse_label_propagation(classify, monkeypatch):
    monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", 0)
    result = classify("auto", label=mask_labels(LABELS))
    assert compute_accuracy(result) > 0.9
    assert "too many" in result.account


@pytest.mark.parametrize("method", [NODE2VEC, nl.GraphSAGE(epochs=60, hidden=32), "auto"], ids=get_method_name)
def test_classify_regression_metrics_match_scikit_learn(classify, method):
    y_true = 1e6 + 100 * (COMMUNITIES + NOISE[:, 0] + 0.4 * NOISE[:, 1])
    result = classify(method, target=y_true, split=SPLIT, feature=NOISE[:, 0])
    is_test = SPLIT == "test"
    pair = y_true[is_test], get_predictions(result)[is_test]
    assert result.metrics["rmse"] == pytest.approx(root_mean_squared_error(*pair))
    assert result.metrics["mae"] == pytest.approx(mean_absolute_error(*pair))
    assert result.metrics["rmse"] < 0.75 * result.metrics["baseline"]["rmse"]
    is_close = np.abs(pair[0] - pair[1]) <= y_true[SPLIT == "train"].std() / 2
    assert result.table["confidence"].to_numpy()[is_test].mean() == pytest.approx(is_close.mean(), abs=0.12)


@pytest.mark.parametrize(
    ("method", "column", "values", "other_label", "split"),
    [
        ("auto", "label", LABELS, "A|new", SPLIT),
        (GCN, "label", LABELS, "A", np.where(SPLIT == "val", "train", SPLIT)),
        (NODE2VEC, "label", build_label_sets(), "c", SPLIT),
        (NODE2VEC, "target", COMMUNITIES + NOISE[:, 0], 1e9, SPLIT),
    ],
    ids=["auto", "drawn validation", "multilabel", "regression"],
)
def test_classify_changed_test_labels_keep_predictions(classify, method, column, values, other_label, split):
    first = classify(method, **{column: values}, split=split)
    second = classify(method, **{column: np.where(split == "test", other_label, values)}, split=split)
    assert first.table.equals(second.table)
    assert first.metrics != second.metrics


@pytest.mark.parametrize("method", [NODE2VEC, GCN], ids=get_method_name)
def test_classify_class_without_training_example_is_never_predicted(classify, method):
    result = classify(method, label=LABELS, split=np.where((LABELS == "a") & (SPLIT == "train"), "val", SPLIT))
    assert set(get_predictions(result)) == {"b", "c"}
    assert result.metrics["accuracy"] <= 2 / 3
    assert "no training example" in result.account


@pytest.mark.parametrize(
    ("options", "is_memorized"), [({}, True), ({"split": SPLIT}, False), ({"split": SPLIT, "train_on_val": True}, True)]
)
def test_auto_refits_on_drawn_validation_nodes_and_on_val_rows_by_request(classify, options, is_memorized, monkeypatch):
    """Random labels can only be memorized, which label propagation does."""
    labels = np.random.default_rng(2).choice(["x", "y"], NODE_COUNT)
    monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", 0)
    result = classify("auto", label=labels, **options)
    assert ((get_predictions(result) == labels)[SPLIT == "val"].mean() > 0.99) == is_memorized
    assert ("refitted on both" in result.account) == is_memorized


def test_auto_val_metrics_come_from_the_model_before_its_refit(classify):
    columns = {"label": np.random.default_rng(2).permutation(LABELS), "split": np.where(SPLIT == "val", "val", "train")}
    refitted = classify("auto", train_on_val=True, **columns)
    assert refitted.metrics == classify("auto", **columns).metrics
    assert (refitted.metrics["held_out"], refitted.metrics["signal"]) == ("validation", False)
    assert "drawn" not in refitted.account


def test_classify_named_method_refits_on_val_rows_by_request(classify):
    first, second = (classify(label=LABELS, split=SPLIT, train_on_val=value) for value in (False, True))
    assert ["refitted on both" in result.account for result in (first, second)] == [False, True]
    assert not first.table.equals(second.table)


def test_auto_each_effort_is_accurate_and_tries_more_than_the_one_below(classify, monkeypatch):
    monkeypatch.setattr("nodeloom.estimators.node_features.MAX_WALKS_PER_NODE", 4)  # only to save time
    monkeypatch.setattr("nodeloom.estimators.grand.STEPS_PER_EPOCH", 2)
    columns = {"label": mask_labels(LABELS), "feature": COMMUNITIES + 2 * NOISE[:, 0]}
    results = [classify(nl.Auto(effort=effort), **columns) for effort in ("low", "medium", "high")]
    assert min(map(compute_accuracy, results)) > 0.9
    low, medium, high = (result.account.count("held-out") for result in results)
    assert low < medium < high


def test_auto_small_graph_imports_no_torch_or_scikit_learn():
    program = (
        "import sys, nodeloom as nl; "
        "nl.classify(nl.read('examples/friends.csv', 'examples/members.csv'), quiet=True); "
        "sys.exit(' '.join({'torch', 'sklearn', 'lightgbm'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_classify_unseen_labels_match_confidence(classify):
    communities = np.arange(9000) // 3000
    split = np.array(["train", "val", "test"])[np.arange(9000) % 3]
    labels = communities.astype(str)
    is_labeled = split != "test"
    result = classify(
        edges=build_planted_edges(planted_fraction=0.5, communities=communities),
        label=mask_labels(labels, is_labeled),
        split=split,
    )
    is_correct = (get_predictions(result) == labels)[~is_labeled]
    confidence = result.table["confidence"].to_numpy()[~is_labeled]
    thirds = np.array_split(np.argsort(confidence), 3)
    assert [confidence[third].mean() for third in thirds] == pytest.approx(
        [is_correct[t].mean() for t in thirds], abs=0.05
    )
    assert is_correct[thirds[2]].mean() > is_correct[thirds[0]].mean() + 0.15


def test_classify_random_labels_report_no_signal(classify):
    result = classify("auto", label=np.random.default_rng(3).permutation(LABELS), feature=NOISE[:, 0])
    assert not result.metrics["signal"]
    assert "No signal" in result.summary


def test_auto_heterophilous_graph_is_accurate(classify):
    result = classify("auto", build_planted_edges(shift=1, planted_fraction=1, degree=3), label=mask_labels(LABELS))
    assert compute_accuracy(result) > 0.9
    assert all(phrase in result.account for phrase in ("% ", "label propagation: held-out accuracy 0."))


def test_auto_random_edges_learns_from_features(classify):
    y_true = np.where((NOISE[:, 0] > 0) == (NOISE[:, 1] > 0), "same", "other")
    result = classify(
        "auto",
        build_planted_edges(planted_fraction=0),
        label=mask_labels(y_true),
        **{f"x{n}": NOISE[:, n] for n in range(4)},
    )
    assert compute_accuracy(result, y_true) > 0.85


def test_auto_typed_edges_is_accurate_and_tries_rgcn_at_high_effort(classify, monkeypatch):
    within_class = build_planted_edges(planted_fraction=1, degree=2)
    to_next_class = build_planted_edges(shift=1, planted_fraction=1, degree=2)
    edges = {endpoint: np.r_[within_class[endpoint], to_next_class[endpoint]] for endpoint in within_class} | {
        "relation": np.repeat(["p", "q"], 2 * NODE_COUNT)
    }
    assert compute_accuracy(classify("auto", edges, label=mask_labels(LABELS))) > 0.9
    monkeypatch.setattr(candidates, "list_estimators", lambda _: ["gnn"])  # only to save time
    path = {"source": [0, 1, 2], "target": [1, 2, 3], "relation": list("pqp")}
    assert "rgcn" in classify(nl.Auto(effort="high"), path, label=list("xxxxxyyyyy")).account


def test_auto_test_nodes_in_other_component_is_inductive(classify):
    edges = {
        endpoint: np.r_[nodes, nodes + NODE_COUNT]
        for endpoint, nodes in build_planted_edges(planted_fraction=0.9).items()
    }
    features = np.tile(COMMUNITIES, 2) + np.r_[NOISE[:, 0], NOISE[:, 1]]
    result = classify(
        "auto", edges, label=np.tile(LABELS, 2), split=np.repeat(["train", "test"], NODE_COUNT), feature=features
    )
    assert result.metrics["accuracy"] > 0.8  # 0.59 at best from a node's own feature


@pytest.mark.parametrize("method", ["auto", GCN, NODE2VEC], ids=get_method_name)
def test_classify_one_example_per_class_skips_evaluation(classify, method):
    triangles = {"source": [0, 1, 2, 3, 4, 5], "target": [1, 2, 0, 4, 5, 3]}
    result = classify(method, triangles, label=["x", None, None, "y", None, None, None])
    result.metrics.pop("smoothness", None)  # of a GNN, which needs no labels
    assert result.metrics == {"held_out": None, "nodes": 0}
    assert "not calibrated" in result.summary
    assert result.table["confidence"].is_between(0, 1).all()
    if method == "auto":
        assert "".join(get_predictions(result)[:6]) == "xxxyyy"


@pytest.mark.parametrize("columns", [{"label": list("xxxyyy")}, {"label": ["x|z", *"xxyyy"]}, {"target": range(6)}])
def test_auto_tiny_graph_reports_no_signal(classify, columns):
    result = classify("auto", {"source": [0, 1, 3, 4], "target": [1, 2, 4, 5]}, **columns)
    assert not result.metrics.get("signal")
    assert result.table["confidence"].is_between(0, 1).all()


def test_auto_zero_weights_learns_from_features(classify):
    edges = build_planted_edges() | {"weight": np.zeros(4 * NODE_COUNT)}
    assert (
        compute_accuracy(classify("auto", edges, label=mask_labels(LABELS), feature=COMMUNITIES + 0.1 * NOISE[:, 0]))
        > 0.95
    )


@pytest.mark.parametrize(
    ("method", "columns", "phrase"),
    [
        ("auto", {"label": ["x", "x", None]}, "another class"),
        ("auto", {"target": [1.5, 1.5, None]}, "another value"),
        ("auto", {"label": [None, None, None]}, "blank"),
        ("auto", {"age": [1, 2, 4]}, "`label`"),
        ("auto", {"label": list("xyx"), "split": ["val", "test", "test"]}, "split to train"),
        ("auto", {"label": list("xyx")}, "`unweighted=True`"),
        ("gcn", {"label": list("xyx")}, "`unweighted=True`"),
        ("line", {"label": list("xyx")}, "`unweighted=True`"),
        (nl.GCN(dimensions=8), {"label": list("xyx")}, "`hidden`"),
    ],
)
def test_classify_invalid_input_raises(classify, method, columns, phrase):
    with pytest.raises(nl.InputError, match=phrase):
        classify(method, {"source": [0, 1], "target": [1, 2], "weight": [0, 0]}, **columns)


def test_auto_many_unlabeled_components_stays_transductive(classify):
    edges = build_planted_edges()
    pairs = np.arange(NODE_COUNT, 3 * NODE_COUNT).reshape(2, -1)
    edges = {
        endpoint: np.concatenate([edges[endpoint], extra_nodes])
        for endpoint, extra_nodes in zip(edges, pairs, strict=True)
    }
    result = classify("auto", edges, label=mask_labels(LABELS).extend_constant(None, 2 * NODE_COUNT))
    assert accuracy_score(LABELS[~IS_LABELED], get_predictions(result)[:NODE_COUNT][~IS_LABELED]) > 0.9


@pytest.mark.parametrize(
    ("column", "values", "description"),
    [
        ("label", mask_labels(COMMUNITIES + NOISE[:, 0] / 9), "a number"),
        ("label", np.where(IS_LABELED, COMMUNITIES.astype(str), "NA"), "one of 3 classes"),
        ("label", np.where(IS_LABELED, LABELS, np.where(np.arange(NODE_COUNT) % 4 == 1, "NA", "")), "one of 4 classes"),
        ("target", mask_labels(LABELS), "one of 3 classes"),
    ],
    ids=["fractions with blanks", "NA among numbers", "NA among names", "names under target"],
)
def test_classify_cell_values_decide_target_type(classify, column, values, description):
    assert f"predicts {description}" in classify(**{column: values}).account


def test_auto_huge_weights_is_accurate(classify):
    edges = build_planted_edges() | {"weight": np.random.default_rng(0).uniform(1e200, 2e200, 4 * NODE_COUNT)}
    assert compute_accuracy(classify("auto", edges, label=mask_labels(LABELS))) > 0.9


def test_classify_blank_split_cell_is_reported_as_unused(classify):
    result = classify("auto", {"source": [0, 1], "target": [1, 2]}, label=list("xyx"), split=["train", "train", None])
    assert "1 labeled node with a blank split unused" in result.account


@pytest.mark.parametrize("task", [nl.classify, nl.embed, nl.communities])
def test_task_without_edges_does_not_suggest_unweighted(task):
    graph = nl.Graph.from_edges([], nodes={"id": list("abc"), "label": list("xyx")})
    with pytest.raises(nl.InputError, match=r"edges? of positive weight[^`]*$"):
        task(graph, quiet=True)
