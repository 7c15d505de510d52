"""`anomalies` uses the amounts and the repeats of the edge table's rows."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.tasks.anomaly_detection.amounts import select_amount_columns

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}


def create_payments():
    """Node 7 pays 1,000 times the usual amounts, and node 13 pays node 14 another 300 times."""
    rng = np.random.default_rng(0)
    sources, targets = np.r_[rng.integers(300, size=(3000, 2)), [(13, 14)] * 300].T
    amounts = rng.lognormal(3, 0.5, len(sources)) * np.where(sources == 7, 1000, 1)
    return pl.DataFrame({"source": sources, "target": targets, "amount": amounts})


@pytest.mark.parametrize("directed", [False, True])
def test_anomalies_with_large_amounts_and_repeats_ranks_them_first(directed, tmp_path):
    graph = nl.Graph.from_edges(create_payments(), directed=directed)
    result = nl.anomalies(graph, **RUN_OPTIONS)
    reasons = dict(result.table.head(3).select("id", "reason").rows())
    assert "high 'amount'" in reasons[7]
    assert reasons[13] == reasons[14] == "unusually many repeated edges"
    result.model.save(tmp_path / "model")
    assert nl.load(tmp_path / "model").predict(graph, quiet=True).table.equals(result.table)


def test_predict_with_model_without_row_indicators_keeps_its_scores():
    graph = nl.Graph.from_edges(create_payments())
    result = nl.anomalies(replace(graph, edge_stores=()), **RUN_OPTIONS)
    assert result.model.predict(graph, quiet=True).table.equals(result.table)


def test_predict_without_the_amount_column_raises():
    model = nl.anomalies(nl.Graph.from_edges(create_payments()), **RUN_OPTIONS).model
    with pytest.raises(nl.InputError, match="edge column 'amount'"):
        model.predict(nl.Graph.from_edges(create_payments().drop("amount")))


def test_select_amount_columns_omits_codes_ids_times_and_text():
    index = pl.int_range(pl.len())
    columns = {
        "channel": index % 4,
        "order_id": 7 * index,
        "timestamp": 60 * index,
        "number": index,
        "memo": pl.lit("x"),
    }
    graph = nl.Graph.from_edges(create_payments().with_columns(**columns))
    assert select_amount_columns(graph, graph.edge_stores[0])[0] == ("amount",)


def test_select_amount_columns_keeps_tiers_currencies_and_columns_with_an_invalid_cell():
    index = pl.int_range(pl.len())
    amounts = pl.col("amount").round(2).cast(pl.String)
    columns = {
        "lifetime_value": pl.col("amount"),
        "validated": pl.when(index == 5).then(pl.lit("pending")).otherwise(amounts),
        "fee": amounts + " EUR",
        "tier": 10 ** (index % 4),
    }
    graph = nl.Graph.from_edges(create_payments().with_columns(**columns))
    names, notes = select_amount_columns(graph, graph.edge_stores[0])
    assert names == ("amount", *columns)
    assert [note.message for note in notes] == ["1 cell of 'validated' without a number skipped"]


def test_anomalies_with_only_endpoints_finds_repeated_rows():
    table = nl.anomalies(nl.Graph.from_edges(create_payments().drop("amount")), **RUN_OPTIONS).table
    assert set(table.head(2).select("id", "reason").rows()) == {(n, "unusually many repeated edges") for n in (13, 14)}


def test_anomalies_with_times_finds_bursts_and_single_extremes_but_no_random_outlier():
    rng = np.random.default_rng(0)
    columns = {"time": rng.uniform(0, 1000, 3000), "amount": rng.lognormal(3, 0.5, 3000)}
    edges = pl.DataFrame({"source": np.arange(3000) % 200, "target": rng.integers(200, size=3000), **columns})
    assert nl.anomalies(nl.Graph.from_edges(edges, directed=True), **RUN_OPTIONS).metrics["standing_out"] == 0
    edges = edges.with_columns(
        time=pl.when(source=3).then(500 + pl.col("time") / 1000).otherwise("time"),
        amount=pl.when(pl.int_range(pl.len()) == 9).then(1e5).otherwise("amount"),
    )
    result = nl.anomalies(nl.Graph.from_edges(edges, directed=True), **RUN_OPTIONS)
    reasons = dict(result.table.head(3).select("id", "reason").rows())
    assert reasons[3] == "its outgoing rows fall in an unusually short period"
    assert reasons[9] == "unusually high 'amount' on one of its outgoing edges"
    with pytest.raises(nl.InputError, match="edges with times"):
        result.model.predict(nl.Graph.from_edges(edges.drop("time"), directed=True))


def test_anomalies_with_types_compares_each_node_with_its_own_type(tmp_path):
    rng = np.random.default_rng(0)
    orders = pl.DataFrame(
        {"id": range(3000), "user": rng.integers(300, size=3000), "shop": rng.integers(12, size=3000)}
    )
    orders = orders.with_columns(amount=rng.lognormal(3, 0.5, 3000) * np.where(orders["user"] == 7, 1000, 1))
    nodes = {
        "user": {"id": range(300)},
        "shop": {"id": range(12)},
        "order": {"table": orders, "foreign_keys": {"user": "user", "shop": "shop"}},
    }
    graph = nl.Graph.from_tables(nodes)
    result = nl.anomalies(graph, **RUN_OPTIONS)
    assert result.table.columns == ["type", "id", "score", "reason"]
    assert result.table.filter(type="shop")["score"].max() < result.metrics["threshold"]  # although they are hubs
    users = nl.anomalies(graph, node_type="user", **RUN_OPTIONS).table
    assert users.row(0)[:2] == ("user", 7)
    assert users.equals(result.table.filter(type="user"))
    result.model.save(tmp_path / "model")
    assert nl.load(tmp_path / "model").predict(graph, node_type="user", quiet=True).table.equals(users)
