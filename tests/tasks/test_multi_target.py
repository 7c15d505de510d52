"""Several targets in one run of `classify`, `classify-edges` and `graphs`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.evaluation import evaluators

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
GCN = nl.GCN(epochs=5)
COUNT = 120
LABELS = ["flag", "amount"]
COLUMNS = ["prediction_flag", "confidence_flag", "probability_no_flag", "probability_yes_flag"]
COLUMNS += ["prediction_amount", "confidence_amount"]


@pytest.fixture(autouse=True)
def _use_few_resamples(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluators, "PERMUTATION_COUNT", 20)
    monkeypatch.setattr(evaluators, "BOOTSTRAP_SAMPLE_COUNT", 20)


def build_table(seed=0):
    """`amount` gives `flag` away, and each is missing in its own rows."""
    rng = np.random.default_rng(seed)
    amount = rng.normal(size=COUNT)
    table = pl.DataFrame({"x": np.sin(np.arange(COUNT)), "flag": np.where(amount > 0, "yes", "no"), "amount": amount})
    return table.with_columns(pl.when(pl.Series(rng.random(COUNT) < 0.8)).then(name).alias(name) for name in LABELS)


def build_graph(kind, table, **options):
    rows = np.arange(COUNT)
    edges = pl.DataFrame({"source": rows, "target": (rows + 1 + rows % 7) % COUNT})
    if kind == "edges":
        return nl.Graph.from_edges(edges.hstack(table), **options)
    if kind == "graphs":
        nodes = {"id": np.arange(2 * COUNT), "graph": np.r_[rows, rows]}
        graphs = table.with_columns(graph=rows)
        return nl.Graph.from_edges(np.c_[rows, rows + COUNT], nodes=nodes, graphs=graphs, **options)
    if kind == "typed":
        tables = {"user": table.with_columns(id=rows)}
        return nl.Graph.from_tables(nodes=tables, edges={("user", "bought", "item"): edges}, **options)
    return nl.Graph.from_edges(edges, nodes=table.with_columns(id=rows), **options)


def train(kind, graph, **options):
    if kind == "graphs":
        return nl.graphs(graph, GCN, folds=2, **RUN_OPTIONS, **options)
    if kind == "edges":
        return nl.classify_edges(graph, effort="low", **RUN_OPTIONS, **options)
    return nl.classify(graph, GCN, **RUN_OPTIONS, **options)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("nodes", ["id"]), ("typed", ["type", "id"]), ("edges", ["source", "target"]), ("graphs", ["graph"])],
)
def test_several_targets_match_a_single_run_and_survive_saving(kind, keys):
    table = build_table()
    graph = build_graph(kind, table, label=LABELS)
    result = train(kind, graph, probabilities=True, metric="auc")
    assert result.table.columns == keys + COLUMNS

    # The run for `amount` is that of a table without `flag`, so neither is a feature of the other.
    single = train(kind, build_graph(kind, table.drop("flag"), label="amount"))
    assert result.table["prediction_amount"].to_list() == single.table["prediction"].to_list()
    flag, amount = (result.metrics["targets"][name] for name in LABELS)
    assert (flag["metric"], amount["rmse"]) == ("auc", single.metrics["rmse"])
    assert flag["auc"] < 0.85

    if kind == "typed":
        result.report("r.html")
        assert '"name":"prediction_flag"' in Path("r.html").read_text("utf-8")
        nl.plot(nl.embed(graph, nl.LINE(epochs=1, dimensions=2), **RUN_OPTIONS), "p.html", nodes=result)
        assert '"name":"prediction_flag"' in Path("p.html").read_text("utf-8")

    result.model.save("model")
    for new_graph in graph, build_graph(kind, table):
        predicted = nl.predict("model", new_graph, probabilities=True, workers=1, quiet=True)
        assert_frame_equal(predicted.table, result.table, abs_tol=1e-4)


def test_cli_repeated_label_reports_each_target_and_the_mean(capsys):
    table = build_table().with_row_index("id").with_columns(other=pl.col("flag").shift(1))
    table.with_columns(split=pl.Series(["train", "train", "test"] * 40)).write_csv("nodes.csv")
    pl.DataFrame({"source": range(COUNT), "target": np.roll(range(COUNT), 1)}).write_csv("edges.csv")
    inputs = ["edges.csv", "--nodes", "nodes.csv", "-o", "out.csv", "--json"]
    options = "--label flag --label other --method gcn --epochs 5 --seed 0 --save model --report r.html"
    assert run(["classify", *inputs, *options.split()]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    scores = [metrics["targets"][name]["auc"] for name in ("flag", "other")]
    assert metrics["mean"]["auc"] == pytest.approx(np.mean(scores))
    assert "<h3>other: precision-recall curve</h3>" in Path("r.html").read_text("utf-8")

    pl.read_csv("nodes.csv").drop("flag").write_csv("nodes.csv")
    assert run(["predict", "model", *inputs]) == 0
    predicted = json.loads(capsys.readouterr().out)["metrics"]["targets"]
    assert (predicted["flag"]["held_out"], predicted["other"]["auc"]) == (None, pytest.approx(scores[1]))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (pl.lit(None, pl.String).alias("amount"), {}, "For the target 'amount': Every label is blank"),
        (pl.col("flag").alias("amount"), {"metric": "rmse"}, "For the target 'flag': `metric"),
    ],
)
def test_classify_invalid_target_raises_with_its_name(change, options, message):
    with pytest.raises(nl.InputError, match=message):
        train("nodes", build_graph("nodes", build_table().with_columns(change), label=LABELS), **options)
