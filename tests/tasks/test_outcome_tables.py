"""Labels that reach validation rows through a table next to the labeled one do not inflate the score."""

import numpy as np
import polars as pl
import pytest

import nodeloom as nl

OPTIONS = {"seed": 0, "workers": 1, "quiet": True, "effort": "low"}


@pytest.fixture(autouse=True)
def reduce_resamples(monkeypatch):
    monkeypatch.setattr("nodeloom.evaluation.evaluators.BOOTSTRAP_SAMPLE_COUNT", 10)
    monkeypatch.setattr("nodeloom.evaluation.evaluators.PERMUTATION_COUNT", 100)


USER_COUNT = 120
LABELED_COUNT = 90


def build_graph(location):
    """The labels are random. The outcome repeats them at `location`, for the labeled users only."""
    rng = np.random.default_rng(0)
    labels = pl.Series([*rng.integers(2, size=LABELED_COUNT).tolist(), *[None] * (USER_COUNT - LABELED_COUNT)])
    users = pl.DataFrame({"id": np.arange(USER_COUNT), "label": labels})
    buyers = np.tile(np.arange(USER_COUNT), 3)
    refunds = labels.gather(buyers) * rng.uniform(1, 2, len(buyers))
    purchases = pl.DataFrame({"source": buyers, "target": rng.integers(20, size=len(buyers))})
    if location == "untyped edge column":
        return nl.Graph.from_edges(purchases.with_columns(target=buyers, fee=1.5, refund=refunds), nodes=users)
    nodes = {"user": users}
    edges = {("user", "buys", "item"): purchases}
    if location == "edge column":
        edges["user", "buys", "item"] = purchases.with_columns(refund=refunds)
    elif location == "node column":
        nodes["order"] = pl.DataFrame({"id": np.arange(len(buyers)), "refund": refunds})
        edges["user", "places", "order"] = purchases.with_columns(target=np.arange(len(buyers)))
    else:
        edges["user", "refund", "item"] = purchases.filter(refunds > 0)
    return nl.Graph.from_tables(nodes=nodes, edges=edges)


@pytest.mark.parametrize("location", ["edge column", "untyped edge column", "node column", "edge type"])
def test_classify_ignores_an_outcome_in_an_adjacent_table(location, tmp_path):
    graph = build_graph(location)
    result = nl.classify(graph, **OPTIONS)
    assert any("left out" in line and "'refund'" in line for line in result.account.splitlines())
    assert result.metrics["accuracy"] < 0.85
    assert result.table["confidence"][LABELED_COUNT:].mean() < 0.8
    result.model.save(tmp_path / "model")
    assert nl.predict(tmp_path / "model", graph, workers=1, quiet=True).table.equals(result.table)


def build_orders():
    """Each user's orders share a random label, which is blank for the last quarter of the users."""
    rng = np.random.default_rng(0)
    labels = pl.Series([*rng.integers(2, size=LABELED_COUNT).tolist(), *[None] * (USER_COUNT - LABELED_COUNT)])
    buyers = np.tile(np.arange(USER_COUNT), 4)
    return pl.DataFrame({"source": buyers, "target": rng.integers(50, size=len(buyers)), "label": labels[buyers]})


def test_classify_holds_out_whole_parents_if_those_to_predict_are_new():
    orders = build_orders().with_row_index("id")
    edges = {
        ("order", "by", "user"): orders.select(source="id", target="source"),
        ("order", "of", "item"): orders.select(source="id", target="target"),
    }
    result = nl.classify(nl.Graph.from_tables(nodes={"order": orders.select("id", "label")}, edges=edges), **OPTIONS)
    assert "held out together" in result.account
    assert result.metrics["auc"] < 0.8


@pytest.mark.parametrize("location", ["node column", "edge type"])
def test_classify_edges_ignores_an_outcome_in_an_adjacent_table(location):
    orders = build_orders()
    nodes = {}
    edges = {("user", "buys", "item"): orders}
    if location == "node column":
        nodes["user"] = orders[:USER_COUNT].select(id="source", refund="label")
    else:
        edges["user", "refund", "item"] = orders.filter(label=1).drop("label")
    graph = nl.Graph.from_tables(nodes=nodes, edges=edges)
    result = nl.classify_edges(graph, **OPTIONS)
    assert result.metrics["auc"] < 0.8
    assert result.model.predict(graph, workers=1, quiet=True).table.equals(result.table)
