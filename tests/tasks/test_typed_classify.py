"""`classify` on graphs with node types, on edge rows, and with label times."""

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.estimators.node_stacking import fit_stacked_ensemble
from nodeloom.evaluation.targets import TargetSpec
from nodeloom.features.snapshots import group_by_snapshot
from nodeloom.runtime.context import RunContext
from nodeloom.tasks.node_prediction import selection

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
NODE2VEC = nl.Node2Vec(dimensions=16, num_walks=10, walk_length=20)
ID = pl.col("id")
TIME = pl.col("time")
CUSTOMER_COUNT = 240
TEST_TIME = 90


def build_papers(paper_count=180, **columns):
    """Return papers whose class is that of most of their authors, and the classes. Ids collide across the types."""
    rng = np.random.default_rng(0)
    classes = np.arange(200) % 3
    papers = np.repeat(np.arange(200), 4)
    authors = 3 * rng.integers(15, size=800) + np.where(
        rng.random(800) < 0.9, classes[papers], (classes[papers] + 1) % 3
    )
    table = pl.DataFrame({"id": range(200), "label": np.array(list("abc"))[classes]})
    is_labeled = ID.lt(170 if columns else 80)
    nodes = {
        "author": list(range(45)),
        "paper": table.with_columns(pl.when(is_labeled).then("label"), **columns)[:paper_count],
    }
    edges = pl.DataFrame({"source": papers, "target": authors}).filter(pl.col("source") < paper_count)
    return nl.Graph.from_tables(nodes, {("paper", "by", "author"): edges}), table["label"]


@pytest.mark.parametrize("method", ["auto", NODE2VEC, nl.GCN(epochs=30), nl.RGCN(epochs=30)], ids=str)
def test_classify_typed_graph_predicts_the_labeled_type_and_a_grown_graph(method, tmp_path):
    graph, labels = build_papers()
    result = nl.classify(graph, method, **RUN_OPTIONS)
    assert result.table.select("type", "id").rows() == [("paper", index) for index in range(180)]
    assert (result.table["prediction"] == labels[:180])[80:].mean() > 0.85
    result.model.save(tmp_path)
    assert nl.predict(tmp_path, graph, workers=1, quiet=True).table.equals(result.table)
    grown = nl.predict(tmp_path, build_papers(200)[0], workers=1, quiet=True).table
    assert (grown["prediction"] == labels)[180:].mean() >= 0.75


def test_auto_typed_graph_with_many_labels_uses_sparse_candidates(monkeypatch):
    monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", 0)
    graph, labels = build_papers()
    assert (nl.classify(graph, **RUN_OPTIONS).table["prediction"] == labels[:180]).mean() > 0.85


def test_classify_node_type_chooses_among_labeled_types():
    users = {"id": range(6), "label": list("xyxyxy"), "age": [1, 9, 2, 8, 3, 7]}
    items = {"id": range(4), "label": list("ppqq"), "price": [1, 2, 8, 9]}
    graph = nl.Graph.from_tables({"user": users, "item": items}, {("user", "bought", "item"): [(0, 1), (1, 2)]})
    with pytest.raises(nl.InputError, match="`node_type`"):
        nl.classify(graph, **RUN_OPTIONS)
    result = nl.classify(graph, node_type="item", **RUN_OPTIONS)
    assert result.model.predict(graph, quiet=True).table["type"].to_list() == ["item"] * 4


def build_shop_tables(seed=0, order_count=2400):
    """Return customers and orders. The label says whether the amount spent before `label_time` is above the median."""
    rng = np.random.default_rng(seed)
    times = np.where(np.arange(CUSTOMER_COUNT) < 180, rng.integers(50, 80, CUSTOMER_COUNT), TEST_TIME)
    customers = pl.DataFrame({"id": range(CUSTOMER_COUNT), "label_time": times, "age": rng.normal(size=len(times))})
    orders = pl.DataFrame({"id": range(order_count), "buyer": rng.integers(CUSTOMER_COUNT, size=order_count)})
    orders = orders.with_columns(
        product=rng.integers(30, size=order_count),
        time=rng.integers(130, size=order_count),
        amount=rng.exponential(size=order_count),
        channel=pl.Series(rng.choice(["web", "shop"], order_count)),
    )
    past = orders.filter(TIME.lt(times[orders["buyer"]]))
    spent = np.bincount(past["buyer"], past["amount"], CUSTOMER_COUNT)
    return customers.with_columns(label=pl.Series(np.where(spent > np.median(spent), "high", "low"))), orders


def build_shop(customers, orders, layout="foreign keys"):
    customers = customers.with_columns(split=pl.when(ID < 180).then(pl.lit("train")).otherwise(pl.lit("test")))
    if layout == "foreign keys":
        order_table = {"table": orders, "foreign_keys": {"buyer": "customer", "product": "product"}}
        products = {"id": range(30), "price": np.arange(30) % 7}
        return nl.Graph.from_tables({"order": order_table, "customer": customers, "product": products})
    edges = orders.select("time", "amount", "channel", source="buyer", target="product")
    return nl.Graph.from_edges(edges, nodes=customers, directed=True)


def change_future(orders, cutoffs):
    """Replace the orders at or after their buyer's cutoff with more orders, other values and a new category."""
    others = build_shop_tables(1, 4000)[1].with_columns(ID + 10_000, amount=1e6, channel=pl.lit("phone"))
    kept = orders.filter(TIME.lt(cutoffs[orders["buyer"]]))
    return pl.concat([others.filter(TIME.ge(cutoffs[others["buyer"]])), kept])


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("auto", "foreign keys"),
        ("auto", "edges"),
        (nl.GraphSAGE(epochs=5), "edges"),
        (nl.RGCN(epochs=5), "foreign keys"),
    ],
    ids=str,
)
def test_classify_events_from_the_label_time_on_change_no_prediction(method, layout):
    customers, orders = build_shop_tables()
    changed = change_future(orders, np.full(CUSTOMER_COUNT, TEST_TIME))
    expected, actual = (
        nl.classify(build_shop(customers, rows, layout), method, probabilities=True, **RUN_OPTIONS)
        for rows in (orders, changed)
    )
    assert actual.table.equals(expected.table)
    assert "later ones" in actual.account
    assert method != "auto" or actual.metrics["accuracy"] > 0.85


@pytest.mark.parametrize("layout", ["foreign keys", "edges"])
def test_predict_features_depend_only_on_the_past_of_each_node(layout, tmp_path):
    customers, orders = build_shop_tables()
    nl.classify(build_shop(customers, orders, layout), **RUN_OPTIONS).model.save(tmp_path)
    model = nl.load(tmp_path)

    def compute_features(rows):
        data, estimates = model.estimate(build_shop(customers, rows, layout), RunContext(seed=0, workers=1, quiet=True))
        labels = data.get_seed_labels(np.arange(180))
        return np.hstack([*data.get_blocks(("aggregates", "labels"), labels), estimates])

    expected = compute_features(orders)
    for time in 55, 70:
        actual = compute_features(change_future(orders, np.full(CUSTOMER_COUNT, time)))
        is_unchanged = (actual == expected).all(axis=1)
        np.testing.assert_array_equal(is_unchanged, (customers["label_time"] <= time).to_numpy())


def test_auto_label_that_only_later_orders_reveal_is_at_chance():
    customers, orders = build_shop_tables()
    labels = np.random.default_rng(2).choice(["stays", "leaves"], CUSTOMER_COUNT)
    buyers = orders["buyer"].to_numpy()
    orders = orders.filter(TIME.lt(TEST_TIME) | pl.Series(labels[buyers] == "stays"))
    customers = customers.with_columns(label=labels, label_time=TEST_TIME)
    assert not nl.classify(build_shop(customers, orders), **RUN_OPTIONS).metrics["signal"]
    assert nl.classify(build_shop(customers.drop("label_time"), orders), **RUN_OPTIONS).metrics["accuracy"] > 0.85


def test_auto_labeled_orders_see_their_buyer_and_earlier_labels_only():
    customers, orders = build_shop_tables(order_count=1200)
    orders = orders.rename({"time": "label_time"}).drop("product")
    is_risky = np.random.default_rng(0).random(CUSTOMER_COUNT) < 0.5
    for labels, is_learnable in (is_risky[orders["buyer"]], True), (is_risky[np.arange(1200) // 5], False):
        order_table = {"table": orders.with_columns(label=labels), "foreign_keys": {"buyer": "customer"}}
        metrics = nl.classify(
            nl.Graph.from_tables({"order": order_table, "customer": customers.select("id")}), **RUN_OPTIONS
        ).metrics
        assert metrics["accuracy"] > 0.85 if is_learnable else not metrics["signal"]


def test_classify_embedding_method_sees_only_edges_before_the_earliest_label_time():
    customers, orders = build_shop_tables()
    expected, actual = (
        nl.classify(build_shop(customers, rows, "edges"), NODE2VEC, **RUN_OPTIONS).table
        for rows in (orders, change_future(orders, np.full(CUSTOMER_COUNT, 50)))
    )
    assert actual.equals(expected)
    with pytest.raises(nl.InputError, match="before the earliest `label_time`"):
        nl.classify(build_shop(customers, orders.filter(TIME >= 50)), NODE2VEC, **RUN_OPTIONS)


def test_predict_label_times_with_a_model_trained_without_them_raises():
    customers, orders = build_shop_tables()
    model = nl.classify(build_shop(customers.drop("label_time"), orders), nl.GCN(epochs=1), **RUN_OPTIONS).model
    with pytest.raises(nl.InputError, match="trained without `label_time`"):
        model.predict(build_shop(customers, orders), quiet=True)


def test_group_by_snapshot_never_gives_a_later_time():
    cutoffs = np.r_[np.random.default_rng(0).random(100), np.nan]
    groups = list(group_by_snapshot(cutoffs, 4))
    assert [len(rows) for _, rows in groups] == [24, 25, 25, 26, 1]
    assert all(time == cutoffs[rows].min() for time, rows in groups[:-1])


def test_classify_several_targets_on_a_typed_graph():
    customers, orders = build_shop_tables()
    customers = customers.with_columns(score=pl.when(ID % 3 > 0).then(pl.col("age") * 2.5)).drop("label_time")
    nodes = {"customer": customers, "order": {"table": orders, "foreign_keys": {"buyer": "customer"}}}
    graph = nl.Graph.from_tables(nodes, label=["label", "score"])
    result = nl.classify(graph, **RUN_OPTIONS)
    assert result.table.columns[:4] == ["type", "id", "prediction_label", "confidence_label"]
    assert result.model.predict(graph, workers=1, quiet=True).table.equals(result.table)


def test_classify_label_times_in_another_unit_warns():
    customers, orders = build_shop_tables()
    graph = build_shop(customers.with_columns(pl.col("label_time") * 1000), orders, "edges")
    warnings = nl.classify(graph, nl.GCN(epochs=1), **RUN_OPTIONS).warnings
    assert any("same unit" in warning for warning in warnings)


def test_stacking_corrects_confused_classes_and_is_at_chance_on_random_labels():
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=300)
    data = nl.Graph.from_edges([], nodes={"id": range(300), "label": np.array(list("abc"))[classes]}).node_data
    target = TargetSpec.fit(data)[0].build_target(data)
    noise = {f"noise {index}": rng.normal(size=(300, 3)) for index in range(8)}
    for outputs, expected in (noise, 1 / 3), ({"shifted": np.eye(3)[(classes + 1) % 3], **noise}, 1):
        _, estimates = fit_stacked_ensemble(outputs, target, np.arange(300), rng)
        assert np.mean(estimates.argmax(axis=1) == classes) == pytest.approx(expected, abs=0.08)


def test_auto_typed_graph_with_many_validation_nodes_saves_its_stacked_ensemble(tmp_path):
    graph, labels = build_papers(split=pl.when(ID < 15).then(pl.lit("train")).when(ID < 170).then(pl.lit("val")))
    result = nl.classify(graph, **RUN_OPTIONS)
    assert "stacked" in result.account
    assert (result.table["prediction"] == labels[:180])[170:].mean() >= 0.8
    result.model.save(tmp_path)
    assert nl.predict(tmp_path, graph, workers=1, quiet=True).table.equals(result.table)


def test_auto_typed_graph_pools_val_rows_that_outnumber_train_rows():
    graph, _ = build_papers(split=pl.when(ID < 15).then(pl.lit("train")).when(ID < 170).then(pl.lit("val")))
    result = nl.classify(graph, train_on_val=True, **RUN_OPTIONS)
    assert "both count as training" in result.account
    assert result.metrics["nodes"] == 170 // 5


def test_auto_rare_class_is_ranked_by_edge_rows_without_early_stopping(tmp_path):
    customers, orders = build_shop_tables()
    largest = orders.group_by("buyer").agg(pl.col("amount").max()).top_k(20, by="amount")["buyer"]
    customers = customers.drop("label_time").with_columns(label=ID.is_in(largest.implode()).cast(pl.Int8))
    graph = build_shop(customers, orders, "edges")
    result = nl.classify(graph, probabilities=True, **RUN_OPTIONS)
    assert result.metrics["average_precision"] > 0.8
    assert "extra trees" in result.account
    assert "boosted trees" not in result.account
    result.model.save(tmp_path)
    probabilities = nl.predict(tmp_path, graph, probabilities=True, quiet=True).table["probability_1"]
    np.testing.assert_allclose(probabilities, result.table["probability_1"], atol=1e-5)


def test_auto_typed_graph_with_identical_aggregates_learns_from_labels_along_metapaths():
    nodes = {"user": {"id": range(40), "label": [*"xy" * 15, *[None] * 10]}}
    graph = nl.Graph.from_tables(nodes, {("user", "joined", "team"): [(user, user % 2) for user in range(40)]})
    assert "".join(nl.classify(graph, **RUN_OPTIONS).table["prediction"]) == "xy" * 20
