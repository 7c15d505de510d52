"""Missing labels, and whether the predicted column holds classes or numbers."""

import json
from pathlib import Path

import networkx as nx
import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.config.errors import InputError
from nodeloom.evaluation.targets import TargetSpec

NODE_COUNT = 60
GROUPS = np.arange(NODE_COUNT) // 20
METHOD = nl.Node2Vec(num_walks=2, dimensions=8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges = nx.planted_partition_graph(3, 20, 0.4, 0.01, seed=0).edges
    Path("edges.csv").write_text("source,target\n" + "".join(f"{u},{v}\n" for u, v in edges))


def read_labels(cells, name="label", **options):
    """Read a node table in which `cells` repeat cyclically, exactly as they are written."""
    rows = (f"{node},{cells[node % len(cells)]}\n" for node in range(NODE_COUNT))
    Path("nodes.csv").write_text(f"id,{name}\n" + "".join(rows))
    return nl.read("edges.csv", "nodes.csv", **options)


def fit_classes(graph):
    labels = TargetSpec.fit(graph.node_data)[0].labels
    return None if labels is None else labels.to_list()


@pytest.mark.parametrize("marker", ["?", "N/A", "n/a", "#N/A", "\\N", "NULL", "null", "nan", "NaN", "<NA>"])
def test_fit_default_marker_is_no_class(marker):
    graph = read_labels(["a", "b", marker, marker])
    assert fit_classes(graph) == ["a", "b"]
    assert f"missing labels: {marker!r}" in graph.account


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("0 1 NA NA", {}, "0 1"),
        ("TRUE FALSE NA NA", {}, "FALSE TRUE"),
        ("0|1 2 NA NA", {}, "0 1 2"),
        ('"a" "b" NA NA', {}, "a b"),
        ('"EU" "NA" "NA" NA', {}, "EU NA"),
        ("EU EU NA", {}, "EU NA"),
        ("EU NA NA ", {}, "EU NA"),
        ("mild None None", {}, "None mild"),
        ("-1 1", {}, "-1 1"),
        ("-2 -1 0 1", {}, "-1 -2 0 1"),
        ("0.0 1.0 -1.0", {"missing_label": -1}, "0.0 1.0"),
        ("a b x y ?", {"missing_label": ["x", "y"]}, "a b"),
        ("-1 0 1", {"missing_label": ""}, "-1 0 1"),
        ('"a" NA ?', {"missing_label": ""}, "? NA a"),
        ("a N/A ?", {"missing_label": ["", "?"]}, "N/A a"),
    ],
)
def test_fit_labels_give_expected_classes(cells, options, expected):
    assert fit_classes(read_labels(cells.split(" "), **options)) == expected.split()


@pytest.mark.parametrize(
    ("name", "cells", "value"),
    [
        *[(name, cells, "-1") for name in ("label", "target") for cells in ("-1 0 1", "-1 -1 1 2 3", "-1 a b")],
        ("label", "-100 0 1", "-100"),
        ("label", "a b NA NA", "NA"),
        ("target", "-999 -999 0.5 1.5", "-999"),
    ],
)
def test_fit_ambiguous_label_asks_for_missing_label(name, cells, value):
    with pytest.raises(nl.InputError, match=f'`missing_label="{value}"`'):
        fit_classes(read_labels(cells.split(), name))
    data = read_labels(cells.split(), name, missing_label=value).node_data
    expected = [node for node in range(NODE_COUNT) if cells.split()[node % len(cells.split())] != value]
    assert TargetSpec.fit(data)[1].train.tolist() == expected


@pytest.mark.parametrize(
    ("name", "cells", "options", "class_count"),
    [
        ("target", range(10), {}, 10),
        ("target", ["0.0", "1.0", "1", ""], {}, 2),
        ("target", [-1, 1], {}, 2),
        ("target", [0, 1, "NA"], {}, 2),
        ("target", range(11), {}, None),
        ("target", range(1, 6), {}, None),
        ("target", range(1, 6), {"classification": True}, 5),
        ("target", [-1, 0, 1], {"regression": True}, None),
        ("label", range(40), {}, 40),
        ("label", range(60), {"label": "label"}, 60),
        ("label", range(60), {"regression": True}, None),
        ("label", [cell for node in range(30) for cell in (node / 7, "NA")], {}, None),
        ("age", range(1, 20), {"label": "age"}, 19),
        ("age", range(40), {"label": "age", "regression": True}, None),
        ("age", range(40), {"label": "age", "classification": True}, 40),
        ("energy", [1e40 * node for node in range(40)], {"label": "energy"}, None),
    ],
)
def test_fit_integer_column_gets_expected_type(name, cells, options, class_count):
    classes = fit_classes(read_labels(cells, name, **options))
    assert (classes and len(classes)) == class_count


def test_fit_many_integers_under_another_name_asks_for_the_type():
    with pytest.raises(nl.InputError, match=r"40 distinct integers.*`classification=True` or `regression=True`"):
        fit_classes(read_labels(range(40), "age", label="age"))


def test_read_contradictory_or_unused_label_option_raises_input_error():
    with pytest.raises(nl.InputError, match="contradict"):
        read_labels([0, 1], regression=True, classification=True)
    with pytest.raises(nl.InputError, match=r"`missing_label`.*`nodes`"):
        nl.read("edges.csv", missing_label=-1)


@pytest.mark.parametrize("scale", [1e40, 1e250])
def test_classify_large_targets_are_regressed(scale):
    result = nl.classify(read_labels(scale * (GROUPS + 1.5), "target"), METHOD, seed=0, quiet=True)
    assert 0 < result.metrics["rmse"] < result.metrics["baseline"]["rmse"] < scale
    assert result.table["prediction"].is_between(0, 5 * scale).all()


def test_communities_ambiguous_label_is_not_evaluated():
    cells = [group if node % 2 else -1 for node, group in enumerate(GROUPS)]
    for options, count in ({}, 30), ({"missing_label": ""}, 60):
        assert nl.communities(read_labels(cells, **options), seed=0, quiet=True).metrics["agreement"]["nodes"] == count


@pytest.mark.parametrize(
    ("name", "options", "metric"),
    [("target", {}, "accuracy"), ("target", {"regression": True}, "rmse"), ("label", {"regression": True}, "rmse")],
)
def test_predict_saved_model_remembers_label_options(name, options, metric):
    graph = read_labels(np.where(np.arange(NODE_COUNT) % 2, GROUPS, 7), name, missing_label=7, **options)
    nl.classify(graph, METHOD, seed=0, quiet=True).model.save("model")
    metrics = nl.predict("model", read_labels(np.where(GROUPS == 1, 7, GROUPS), name), quiet=True).metrics
    assert metrics["nodes"] == 20
    assert metric in metrics


def test_build_target_regression_model_reads_codes_as_numbers():
    """As a model of release 0.2.0 that regressed them does."""
    assert TargetSpec().build_target(read_labels([0, 1, 2], "target").node_data).y_true[:3].tolist() == [0, 1, 2]


def test_build_target_marker_that_is_no_class_is_missing():
    target = TargetSpec(pl.Series(["0", "1"])).build_target(read_labels([0, -1, 5]).node_data)
    assert target.get_labeled_mask()[:3].tolist() == [True, False, True]


def test_read_saved_graph_keeps_and_takes_label_options():
    read_labels([0, 1, 7], "target", missing_label=7).save("graph.nodeloom")
    assert fit_classes(nl.read("graph.nodeloom")) == ["0", "1"]
    assert nl.read("graph.nodeloom", regression=True).node_data.target[:3].to_list() == [0, 1, None]


def test_run_missing_label_flag_and_toml_key_apply(capsys):
    read_labels([group if node % 2 else -1 for node, group in enumerate(GROUPS)])
    Path("options.toml").write_text("missing-label = -1\nclassification = true\n")
    command = "classify edges.csv --nodes nodes.csv --method node2vec --num-walks 2 --json -o out.csv"
    assert run(command.split()) == 2
    assert "Pass --missing-label -1 if it does, or --missing-label ''" in capsys.readouterr().err
    for options in "--missing-label -1 --missing-label x", "--config options.toml":
        assert run(f"{command} {options}".split()) == 0
        assert "one of 3 classes" in json.loads(capsys.readouterr().out)["account"]


def test_fit_nearly_unique_integer_labels_are_classes():
    assert len(fit_classes(read_labels(list(map(str, range(50)))))) == 50


def test_fit_unique_labels_raises_with_the_column_name():
    with pytest.raises(nl.InputError, match="'label' is ignored, or differs in nearly every row"):
        fit_classes(read_labels([f"name{index}" for index in range(NODE_COUNT)]))


def test_fit_integer_with_and_without_fraction_is_one_class():
    assert fit_classes(read_labels(["0", "1", "1.0", "2.0"])) == ["0", "1", "2"]
    assert fit_classes(read_labels(["0.0", "1.0"])) == ["0.0", "1.0"]


@pytest.mark.parametrize(("trained", "new"), [(["0", "1"], ["0.0", "1.0"]), (["0.0", "1.0"], ["0", "1"])])
def test_build_target_integer_in_another_form_is_the_trained_class(trained, new):
    spec, _ = TargetSpec.fit(read_labels(trained).node_data)
    assert spec.build_target(read_labels(new).node_data).y_true.tolist() == [0, 1] * 30


def test_read_several_labels_keeps_each_out_of_the_features():
    nodes = {"id": [1, 2, 3], "a": ["x", "y", "x"], "b": [0.5, 1.5, 2.25], "c": [1, 2, 3], "when": [5, 6, 7]}
    data = nl.Graph.from_edges([(1, 2)], nodes=nodes, label=["b", "a"], label_time="when").node_data
    assert data.roles.indices == {"id": 0, "target": 2, "label 2": 1, "label_time": 4}
    assert data.features.names == ["c"]
    with pytest.raises(nl.InputError, match="names 'a' twice"):
        nl.Graph.from_edges([(1, 2)], nodes=nodes, label=["a", "A"])


def test_target_with_trailing_minus_signs_holds_negative_numbers():
    values = np.random.default_rng(0).normal(size=40).round(2)
    nodes = pl.DataFrame(
        {"id": range(40), "energy": [f"{abs(value)}-" if value < 0 else str(value) for value in values]}
    )
    data = nl.Graph.from_edges([(0, 1)], nodes=nodes, label="energy").node_data
    np.testing.assert_array_equal(TargetSpec.fit(data)[0].build_target(data).y_true, values)


@pytest.mark.parametrize("template", ["<{}", "{} mg/L", "{} ± 0.1", "{}+"])
def test_target_of_annotated_numbers_raises_unless_declared_as_classes(template):
    nodes = pl.DataFrame({"id": range(40), "dose": [template.format(index + 0.5) for index in range(40)]})
    with pytest.raises(InputError, match="must hold numbers"):
        TargetSpec.fit(nl.Graph.from_edges([(0, 1)], nodes=nodes, label="dose").node_data)
    data = nl.Graph.from_edges([(0, 1)], nodes=nodes, label="dose", classification=True).node_data
    assert len(TargetSpec.fit(data)[0].labels) == 40
