"""The validation score holds for rows to predict whose pair, endpoint or parent has no label."""

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.evaluation.splitters import LatestGroupSplitter

OPTIONS = {"seed": 0, "workers": 1, "quiet": True, "effort": "low"}


@pytest.fixture(autouse=True)
def reduce_resamples(monkeypatch):
    monkeypatch.setattr("nodeloom.evaluation.evaluators.BOOTSTRAP_SAMPLE_COUNT", 10)
    monkeypatch.setattr("nodeloom.evaluation.evaluators.PERMUTATION_COUNT", 10)


def test_classify_edges_holds_out_whole_pairs_if_those_to_predict_are_new():
    rng = np.random.default_rng(3)
    pair_count = 600
    pairs = pl.DataFrame(
        {
            "source": rng.integers(100, size=pair_count),
            "target": rng.integers(100, size=pair_count),
            "label": [*rng.integers(2, size=420).tolist(), *[None] * 180],
        }
    )
    rows = pl.concat([pairs, pairs]).with_columns(amount=rng.normal(size=2 * pair_count))
    result = nl.classify_edges(nl.Graph.from_edges(rows), **OPTIONS)
    assert "keep the repeated rows of a pair together" in result.account
    assert result.metrics["auc"] < 0.62


def build_orders():
    """A user's orders share a random label. Only the blank period, which is last, has the last 50 users."""
    rng = np.random.default_rng(0)
    users = np.r_[rng.integers(150, size=900), rng.integers(150, 200, size=300)]
    labels = pl.Series([*rng.integers(2, size=150).tolist(), *[None] * 50])
    items = rng.integers(30, size=len(users))
    return pl.DataFrame({"user": users, "item": items, "label": labels[users]}).with_row_index("time")


def assert_chance_level(result, max_confidence=0.7):
    assert result.metrics["auc"] < 0.75
    assert result.table["confidence"][900:].mean() < max_confidence


@pytest.mark.parametrize(("source", "target"), [("user", "item"), ("item", "user")])
def test_classify_edges_with_times_holds_out_endpoints_if_those_to_predict_are_new(source, target, tmp_path):
    rows = build_orders().rename({source: "source", target: "target"})
    graph = nl.Graph.from_tables(edges={(source, "order", target): rows})
    result = nl.classify_edges(graph, **OPTIONS)
    assert_chance_level(result)
    result.model.save(tmp_path / "model")
    assert nl.predict(tmp_path / "model", graph, workers=1, quiet=True).table.equals(result.table)


def test_classify_edges_with_times_hides_all_labels_if_both_endpoints_are_new():
    rows = build_orders().with_columns(pl.col("item") + 30 * pl.col("label").is_null())
    rows = rows.rename({"user": "source", "item": "target"})
    item_labels = pl.Series(np.random.default_rng(1).integers(2, size=60))[rows["target"]]
    rows = rows.with_columns(pl.col("label") * item_labels)
    result = nl.classify_edges(nl.Graph.from_tables(edges={("user", "order", "item"): rows}), **OPTIONS)
    assert_chance_level(result, max_confidence=0.8)  # three labels in four are 0


def test_classify_edges_without_times_hides_all_labels_if_both_endpoints_are_new():
    rows = build_orders().select(source="user", target=pl.col("item") + 1000 + 30 * pl.col("label").is_null())
    labels = pl.Series(np.random.default_rng(1).integers(2, size=1060))[rows["target"]]
    rows = rows.with_columns(label=labels.scatter(range(900, 1200), None))
    result = nl.classify_edges(nl.Graph.from_edges(rows), **OPTIONS)
    assert "of the targets see none of their labels" in result.account
    assert_chance_level(result)


@pytest.mark.parametrize("key", ["source", "pair"])
def test_classify_edges_with_times_estimates_the_accuracy_if_half_of_the_keys_are_new(key):
    """A key's rows share a random label, so a known key is always right and a new one half of the time."""
    rng = np.random.default_rng(0)
    keys = np.r_[rng.integers(250, size=2000), rng.integers(500, size=600)]
    labels = rng.integers(2, size=500)[keys]
    sources, targets = (
        (keys, rng.integers(20, size=2600)) if key == "source" else rng.integers(60, size=(2, 500))[:, keys]
    )
    rows = pl.DataFrame({"source": sources, "target": targets + 1000, "time": range(2600), "label": labels})
    graph = nl.Graph.from_edges(rows.with_columns(pl.when(pl.col("time") < 2000).then("label")))
    result = nl.classify_edges(graph, **OPTIONS)
    accuracy = np.mean(result.table["prediction"].cast(int).to_numpy()[2000:] == labels[2000:])
    assert accuracy > 0.65
    assert result.metrics["accuracy"] == pytest.approx(accuracy, abs=0.1)
    assert result.table["confidence"][2000:].mean() == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("has_times", [False, True])
def test_classify_edges_with_few_labeled_sources_has_low_confidence(has_times):
    rng = np.random.default_rng(0)
    users = np.r_[rng.integers(16, size=480), rng.integers(16, 40, size=200)]
    labels = pl.Series(rng.integers(2, size=40))[users].scatter(range(480, 680), None)
    rows = pl.DataFrame({"source": users, "target": rng.integers(100, 130, 680), "label": labels})
    rows = rows.with_columns(trait=rng.normal(size=40)[users] + rng.normal(0, 0.1, 680))
    graph = nl.Graph.from_edges(rows.with_row_index("time") if has_times else rows)
    assert nl.classify_edges(graph, **OPTIONS).table["confidence"][480:].mean() < 0.65


def test_classify_with_times_holds_out_parents_if_those_to_predict_are_new():
    orders = build_orders()
    edges = {("order", "has", name): orders.select(source="time", target=name) for name in ("user", "item")}
    nodes = {"order": orders.select("label", id="time", label_time="time")}
    assert_chance_level(nl.classify(nl.Graph.from_tables(nodes=nodes, edges=edges), **OPTIONS))


@pytest.mark.parametrize("time_count", [1, 1000])
def test_latest_group_splitter_keeps_groups_on_one_side(time_count):
    rng = np.random.default_rng(0)
    times, strata, groups = rng.integers([time_count, 2, 50], size=(300, 3)).T
    split = LatestGroupSplitter(times.astype(float), strata, groups).split(np.arange(300) + 7, rng)
    assert sorted([*split.train, *split.validation]) == list(range(7, 307))
    assert len(split.validation) >= 30
    assert set(groups[split.train - 7]).isdisjoint(groups[split.validation - 7])
