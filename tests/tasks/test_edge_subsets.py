"""`links` and `relations` train on neither non-edges nor held-out rows, and measure on the test rows."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.estimators import link_prediction
from nodeloom.graph.edge_subsets import split_edge_rows

NODE_COUNT = 120
GROUP_SIZE = 15
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
COMPLEX = nl.ComplEx(dimensions=16, epochs=10)
GROUP_PAIRS = [(a, b) for a, b in combinations(range(NODE_COUNT), 2) if a // GROUP_SIZE == b // GROUP_SIZE]
GROUP_PAIRS = [GROUP_PAIRS[index] for index in np.random.default_rng(0).permutation(len(GROUP_PAIRS))]
TRAIN = GROUP_PAIRS[:400]
VALIDATION = GROUP_PAIRS[400:430]
TEST = GROUP_PAIRS[430:490]
DISTANT_PAIRS = [(node, node + 60) for node in range(60)]


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    budget = link_prediction.BUDGETS["medium"]._replace(max_fold_count=2, max_rounds=30)
    monkeypatch.setitem(link_prediction.BUDGETS, "medium", budget)


def build_rows(pairs, **columns):
    frame = pl.DataFrame(pairs, ["source", "target"], orient="row")
    return frame.with_columns(**{name: pl.lit(value) for name, value in columns.items()})


def build_graph(*frames, **options):
    return nl.Graph.from_edges(pl.concat(frames), nodes=range(NODE_COUNT), **options)


def build_knowledge_graph(*frames):
    relation = pl.format("r{}", pl.col("source") % 2)
    return build_graph(*(frame.with_columns(relation=relation) for frame in frames))


def get_pairs(table):
    return {frozenset(pair) for pair in table.select("source", "target").rows()}


@pytest.mark.parametrize(
    ("column", "edge_value", "other_value", "non_edge_label"),
    [
        ("label", 1, 0, "0"),
        ("Label", "1.0", "0.0", "0"),
        ("y", 1, -1, "-1"),
        ("is_edge", True, False, "False"),
        ("class", "binds", "decoy", "decoy"),
        ("weight", 2.5, 0.0, None),
        ("split", "train", "test", None),
        ("split", "", "Validation", None),
        ("set", "training", "dev", None),
        ("test_mask", False, True, None),
        ("train_mask", 1, 0, None),
        ("type", "train", "test", None),
        ("mode", "train", "holdout", None),
        ("set", "", "test", None),
        ("test", 0, 1, None),
        ("train", True, False, None),
        ("split", "train_pos", "train_neg", None),
        ("edge_type", "positive", "negative", "negative"),
        ("interaction", 1, 0, "0"),
        ("assay", "", "decoy", "decoy"),
        ("color", 1, 0, "color=0"),
        ("label", "1", "?", None),
    ],
)
def test_split_edge_rows_with_marked_rows_keeps_only_training_edges(column, edge_value, other_value, non_edge_label):
    graph = build_graph(build_rows(TRAIN, **{column: edge_value}), build_rows(TEST, **{column: other_value}))
    assert get_pairs(split_edge_rows(graph, non_edge_label).train_graph.to_edges()) == set(map(frozenset, TRAIN))


@pytest.mark.parametrize(
    ("column", "values", "non_edge_label"),
    [
        ("label", ["friend", "colleague"], None),
        ("label", [0, 1, 2], None),
        ("label", [0, 1], ""),
        ("weight", [0, 1], ""),
        ("split", ["50/50", "60/40"], None),
        ("phase", ["design", "test"], None),
        ("environment", ["dev", "test"], None),
        ("is_mobile", [0, 1], None),
        ("sign", [1, -1], None),
    ],
)
def test_split_edge_rows_with_other_values_keeps_every_row(column, values, non_edge_label):
    graph = build_graph(*(build_rows(TRAIN[index::3], **{column: value}) for index, value in enumerate(values)))
    assert split_edge_rows(graph, non_edge_label).train_graph is graph


@pytest.mark.parametrize(
    ("column", "values", "non_edge_label", "message"),
    [
        ("label", (1, 0), None, 'Use `non_edge_label="0"`'),
        ("label", (1, -1), None, 'Use `non_edge_label="-1"`'),
        ("exists", ("yes", "no"), None, 'Use `non_edge_label="no"`'),
        ("label", (1, 0), "2", "never '2'"),
        ("color", (1, 0), "0", 'as in `non_edge_label="color=0"`'),
        ("color", (1, 2), "0", "needs an edge column named label"),
        ("connected", (1, 0), None, 'Use `non_edge_label="0"`'),
        ("type", ("pos", "neg"), None, 'Use `non_edge_label="neg"`'),
        ("split", (0, 2), None, "holds codes"),
        ("split", ("val", "test"), None, "every row is a non-edge or a val or test row"),
        ("split", ("train", "tset"), None, "row 401: the split"),
    ],
)
def test_links_with_ambiguous_or_invalid_rows_raises(column, values, non_edge_label, message):
    graph = build_graph(build_rows(TRAIN, **{column: values[0]}), build_rows(TEST, **{column: values[1]}))
    with pytest.raises(nl.InputError, match=message):
        nl.links(graph, non_edge_label=non_edge_label)


def test_split_edge_rows_with_missing_labels_neither_trains_on_nor_measures_them():
    labels = ["1", "0", None, "1", "0", "?"]
    rows = {"source": range(6), "target": range(1, 7), "label": labels, "split": ["train"] * 3 + ["test"] * 3}
    subsets = split_edge_rows(nl.Graph.from_edges(rows), "0")
    assert subsets.train_graph.to_edges().rows() == [(0, 1, "train")]
    assert [part[:, 0].tolist() for part in (subsets.non_edges, subsets.test, subsets.test_non_edges)] == [
        [1],
        [3],
        [4],
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a\tr\tb\t1\nb\tr\tc\t1\nc\tr\ta\t-1\n", "-1"),
        ("head,relation,tail,label\na,r,b,x\nb,r,c,y\nc,r,a,no_link\n", "no_link"),
    ],
)
def test_split_edge_rows_with_labeled_triples_requires_non_edge_label(tmp_path, text, value):
    (tmp_path / "triples.txt").write_text(text)
    graph = nl.read(tmp_path / "triples.txt", triples=True)
    with pytest.raises(nl.InputError, match=f'Use `non_edge_label="{value}"`'):
        split_edge_rows(graph, None)
    assert split_edge_rows(graph, value).train_graph.num_edges == 2


def test_split_edge_rows_with_held_out_repeat_omits_its_weight_and_features():
    rows = {"source": [0, 1], "target": [1, 0], "weight": [2, 5], "size": [1.0, 9.0], "split": ["train", "test"]}
    graph = split_edge_rows(nl.Graph.from_edges(rows), None).train_graph
    assert graph.to_edges(features=True).rows() == [(0, 1, 2, "train", 1)]


def test_split_edge_rows_on_saved_graph_with_reordered_nodes_keeps_the_split(tmp_path):
    rows = pl.concat([build_rows(TRAIN, split="train"), build_rows(TEST, split="test")])
    nl.Graph.from_edges(rows).save(tmp_path / "graph.nodeloom")
    pl.DataFrame({"id": range(NODE_COUNT)[::-1]}).write_csv(tmp_path / "nodes.csv")
    graph = nl.read(tmp_path / "graph.nodeloom", nodes=tmp_path / "nodes.csv")
    edges = split_edge_rows(graph, None).train_graph.to_edges().drop("split").cast(pl.Int64)
    assert get_pairs(edges) == set(map(frozenset, TRAIN))


def test_links_with_split_measures_on_test_rows_without_training_on_them(tmp_path):
    def build_split_graph(test_pairs):
        subsets = {"train": TRAIN, "val": VALIDATION, "test": test_pairs}
        return build_graph(*(build_rows(pairs, split=name) for name, pairs in subsets.items()))

    result = nl.links(build_split_graph(TEST), pairs=TEST, **RUN_OPTIONS)
    unrelated = nl.links(build_split_graph(DISTANT_PAIRS), pairs=TEST, **RUN_OPTIONS)
    assert result.table.equals(unrelated.table)
    assert result.table["score"].max() < 1
    assert (result.metrics["held_out"], result.metrics["edges"], result.metrics["overlap"]) == ("test", len(TEST), 0)
    assert result.metrics["random"]["auc"] > 0.9 > 0.65 > unrelated.metrics["random"]["auc"]
    result.model.save(tmp_path / "model")
    prediction = nl.load(tmp_path / "model").predict(build_split_graph(TEST), pairs=TEST, **RUN_OPTIONS)
    assert prediction.table.equals(result.table)
    assert prediction.metrics == result.metrics


@pytest.mark.parametrize("added_edges", [[], GROUP_PAIRS[500:]], ids=["same graph", "grown graph"])
def test_predict_links_with_test_rows_known_from_training_measures_nothing(added_edges):
    model = nl.links(build_graph(build_rows(TRAIN + TEST)), top=1, **RUN_OPTIONS).model
    graph = build_graph(build_rows(TRAIN + added_edges, split="train"), build_rows(TEST, split="test"))
    assert model.predict(graph, top=1, quiet=True).metrics == {"edges": 0}


@pytest.mark.parametrize(("directed", "expected_count"), [(False, len(TEST)), (True, len(TEST) + 20)])
def test_links_with_reversed_training_edges_in_test_reports_overlap(directed, expected_count):
    test_rows = build_rows(TEST + [pair[::-1] for pair in TRAIN[:20]], split="test")
    graph = build_graph(build_rows(TRAIN, split="train"), test_rows, directed=directed)
    result = nl.links(graph, top=1, **RUN_OPTIONS)
    assert (result.metrics["edges"], result.metrics["overlap"]) == (expected_count, 20)
    assert "overlap" in result.warnings[0]


def test_links_with_known_non_edges_never_suggests_them_and_ranks_test_non_edges():
    graph = build_graph(
        build_rows(TRAIN, split="train", label=1),
        build_rows(VALIDATION, split="train", label=0),
        build_rows(TEST, split="test", label=1),
        build_rows(DISTANT_PAIRS, split="test", label=0),
    )
    result = nl.links(graph, non_edge_label=0, **RUN_OPTIONS)
    assert not get_pairs(result.table) & set(map(frozenset, VALIDATION))
    assert result.metrics["edges"] == len(TEST)
    assert result.metrics["given"]["auc"] > 0.9
    known, held_out = result.model.predict(graph, pairs=[VALIDATION[0], DISTANT_PAIRS[0]], quiet=True).table["score"]
    assert known == 0 < held_out < 0.5


def test_links_with_label_for_every_pair_suggests_nothing():
    rows = build_rows(list(combinations(range(NODE_COUNT), 2)))
    rows = rows.with_columns(label=pl.col("source") // GROUP_SIZE == pl.col("target") // GROUP_SIZE)
    assert nl.links(build_graph(rows), non_edge_label=False, **RUN_OPTIONS).table.is_empty()


def test_relations_with_split_equals_run_with_valid_and_test():
    subsets = {"train": TRAIN, "val": sorted(VALIDATION), "test": sorted(TEST)}
    graph = build_knowledge_graph(*(build_rows(pairs, split=name) for name, pairs in subsets.items()))
    valid, test = ([(a, f"r{a % 2}", b) for a, b in subsets[name]] for name in ("val", "test"))
    expected = nl.relations(build_knowledge_graph(build_rows(TRAIN)), COMPLEX, valid=valid, test=test, **RUN_OPTIONS)
    result = nl.relations(graph, COMPLEX, **RUN_OPTIONS)
    for actual in result, result.model.predict(graph, quiet=True):
        assert actual.table.equals(expected.table)
        assert actual.metrics["triples"] == len(TEST)
        assert actual.metrics["mrr"] == pytest.approx(expected.metrics["mrr"])


def test_relations_with_relation_only_in_test_rows_counts_misses():
    graph = build_graph(
        build_rows(DISTANT_PAIRS, relation="new", split="test"),
        build_rows(TRAIN, relation="old", split="train"),
        build_rows(TEST, relation="old", split="test"),
    )
    result = nl.relations(graph, COMPLEX, top=1, **RUN_OPTIONS)
    assert result.metrics["unseen"] == len(DISTANT_PAIRS)
    assert set(result.table["relation"]) == {"old"}
    assert result.model.predict(graph, top=1, quiet=True).metrics == result.metrics


def test_predict_relations_with_test_rows_known_from_training_measures_nothing():
    model = nl.relations(build_knowledge_graph(build_rows(TRAIN + TEST)), COMPLEX, top=1, **RUN_OPTIONS).model
    graph = build_knowledge_graph(build_rows(TRAIN, split="train"), build_rows(TEST, split="test"))
    assert model.predict(graph, top=1, quiet=True).metrics == {"triples": 0}


@pytest.mark.parametrize(("column", "flags"), [("label", "--non-edge-label 0"), ("weight", "")])
def test_relations_command_with_non_edges_omits_them_in_training_and_predict(column, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [build_rows(pairs, relation="r", **{column: value}) for pairs, value in ((TRAIN, 1), (TEST, 0))]
    pl.concat(rows).write_csv("triples.csv")
    assert run(f"relations triples.csv --method complex --epochs 5 --save model -o before.csv {flags}".split()) == 0
    assert run(["predict", "model", "triples.csv", "-o", "after.csv"]) == 0
    assert len(nl.load("model").known_triples) == len(TRAIN)
    assert Path("before.csv").read_text() == Path("after.csv").read_text()
    is_suggested = bool(set(TEST) & set(pl.read_csv("after.csv").select("source", "target").rows()))
    assert is_suggested == (column == "weight")


def test_links_command_with_binary_labels_asks_for_the_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pl.concat([build_rows(TRAIN, label=1), build_rows(DISTANT_PAIRS, label=0)]).write_csv("edges.csv")
    assert run(["links", "edges.csv"]) == 2
    assert "--non-edge-label 0" in capsys.readouterr().err
    assert run(["links", "edges.csv", "--non-edge-label", "0", "-o", "links.csv", "--json"]) == 0
    assert "60 known non-edges" in json.loads(capsys.readouterr().out)["account"]
