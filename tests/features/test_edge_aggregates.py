"""`EdgeAggregator` against brute force."""

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.features.edge_aggregates import EdgeAggregator

TIME = pl.col("time")


def aggregate(graph, node_type, cutoffs, max_hops):
    aggregator = EdgeAggregator.fit(graph, node_type, None if cutoffs is None else 80, max_hops=max_hops)
    start = graph.get_node_store(node_type).start if node_type else 0
    return dict(zip(aggregator.names, aggregator.transform(graph, start + np.arange(20), cutoffs).T, strict=True))


def assert_matches(columns, node, expected):
    actual = [columns[name][node] for name in expected]
    np.testing.assert_allclose(actual, np.array(list(expected.values()), float), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("has_cutoffs", [False, True])
def test_aggregates_of_an_edge_table_match_brute_force(has_cutoffs):
    rng = np.random.default_rng(0)
    edges = pl.DataFrame({"source": rng.integers(20, size=200), "target": rng.integers(18, size=200)}).with_columns(
        time=rng.integers(100, size=200),
        amount=pl.Series(np.where(rng.random(200) < 0.1, np.nan, rng.normal(size=200)), nan_to_null=True),
        channel=pl.Series(rng.choice(["web", "shop"], 200)),
    )
    cutoffs = rng.integers(100, size=20).astype(float) if has_cutoffs else None
    columns = aggregate(nl.Graph.from_edges(edges, nodes=list(range(20)), directed=True), None, cutoffs, 2)
    for node in range(20):
        past = edges.filter(TIME.lt(cutoffs[node])) if has_cutoffs else edges
        now = cutoffs[node] if has_cutoffs else edges["time"].max()
        rows = past.filter(target=node)
        partner_counts = pl.Series([len(past.filter(source=source)) for source in rows["source"]], dtype=pl.Int64)
        reciprocated = rows["source"].is_in(past.filter(source=node)["target"].implode())
        span = np.ptp(edges.filter(TIME.lt(80 if has_cutoffs else 100))["time"].to_numpy())
        decays = np.exp((rows["time"].to_numpy() - now) * 8 / span)
        expected = {
            "count (incoming edges)": len(rows),
            "distinct partners (incoming edges)": rows["source"].n_unique(),
            "sum of amount (incoming edges)": rows["amount"].sum(),
            "mean amount (incoming edges)": rows["amount"].mean(),
            "min amount (outgoing edges)": past.filter(source=node)["amount"].min(),
            "share of channel = web (incoming edges)": (rows["channel"] == "web").mean(),
            "time since the last row (incoming edges)": (float(now) - rows["time"]).min(),
            "share of reciprocated rows (incoming edges)": reciprocated.sum() / (len(rows) + 1),
            "log count of rows, decayed over 1/8 of the history (incoming edges)": np.log(decays.sum() + 0.03),
            "max of count (incoming edges > outgoing edges)": partner_counts.max(),
        }
        assert_matches(columns, node, expected)


def test_aggregates_along_foreign_keys_see_only_earlier_orders_and_their_items():
    rng = np.random.default_rng(0)
    orders = pl.DataFrame({"id": range(100), "buyer": rng.integers(20, size=100), "time": rng.integers(100, size=100)})
    items = pl.DataFrame({"id": range(300), "order": rng.integers(100, size=300), "sku": rng.integers(8, size=300)})
    products = pl.DataFrame({"id": range(8), "price": rng.random(8)})
    nodes = {
        "customer": {
            "table": {"id": range(20), "favorite": np.arange(20) % 8},
            "foreign_keys": {"favorite": "product"},
        },
        "order": {"table": orders, "foreign_keys": {"buyer": "customer"}},
        "item": {"table": items, "foreign_keys": {"order": "order", "sku": "product"}},
        "product": products,
    }
    cutoffs = rng.integers(100, size=20).astype(float)
    columns = aggregate(nl.Graph.from_tables(nodes), "customer", cutoffs, 3)
    joined = items.join(orders, left_on="order", right_on="id").join(products, left_on="sku", right_on="id")
    path = "order via order.buyer > item via item.order > product via item.sku"
    for node in range(20):
        past = joined.filter(TIME.lt(cutoffs[node]))
        expected = {
            "count (order via order.buyer)": len(orders.filter(TIME.lt(cutoffs[node]), buyer=node)),
            f"sum of product.price ({path})": past.filter(buyer=node)["price"].sum(),
            f"distinct partners ({path})": past.filter(buyer=node)["sku"].n_unique(),
            "count (product via customer.favorite > item via item.sku)": len(past.filter(sku=node % 8)),
        }
        assert_matches(columns, node, expected)


def test_transform_without_the_time_column_raises():
    edges = pl.DataFrame({"source": [0, 1, 1], "target": [1, 2, 2], "time": [1, 2, 3]})
    aggregator = EdgeAggregator.fit(nl.Graph.from_edges(edges))
    with pytest.raises(nl.InputError, match="no times"):
        aggregator.transform(nl.Graph.from_edges(edges.drop("time")), np.arange(3))
