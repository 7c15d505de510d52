"""`links` with `top`: what is suggested, and whether the printed recall is that of later events."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nodeloom as nl

USER_COUNT = 300
GENRE_COUNT = 6
ITEM_COUNT = 120
PAIR_COLUMNS = ["source", "target"]
OPTIONS = {"seed": 0, "workers": 1, "quiet": True, "effort": "low"}


def generate_events(count=3600, taste=0.8, successor_rate=0.0, repeat_rate=0.0, seed=0):
    """A user favors the items of the genre `index % GENRE_COUNT`, of which the first are the most popular."""
    rng = np.random.default_rng(seed)
    histories = [[] for _ in range(USER_COUNT)]
    rows = []
    for time, user in enumerate(rng.integers(USER_COUNT, size=count)):
        history = histories[user]
        item = int(ITEM_COUNT // GENRE_COUNT * rng.random() ** (2 if taste else 1)) * GENRE_COUNT
        item += user % GENRE_COUNT if rng.random() < taste else rng.integers(GENRE_COUNT)
        if history and rng.random() < successor_rate:
            item = (7 * history[-1] + 1) % ITEM_COUNT
        if history and rng.random() < repeat_rate:
            item = history[0]
        elif item in history:
            continue
        history.append(item)
        rows.append((user, item, time))
    return pl.DataFrame(rows, [*PAIR_COLUMNS, "time"], orient="row")


def build_graph(events, nodes=None, **other_edges):
    edges = {("user", "bought", "item"): events}
    edges |= {("user", name, "user"): table for name, table in other_edges.items()}
    return nl.Graph.from_tables(nodes=nodes, edges=edges)


def recommend(graph, top=5, **options):
    return nl.links(graph, top=top, edge_type="bought", **OPTIONS | options)


def compute_recall(table, events):
    hits = events.unique(PAIR_COLUMNS).join(table, on=PAIR_COLUMNS, how="left")
    return hits.group_by("source").agg(pl.col("score").is_not_null().mean())["score"].mean()


def compute_genre_match(table):
    return ((table["source"] - table["target"]) % GENRE_COUNT == 0).mean()


@pytest.fixture(scope="module")
def events():
    return generate_events(successor_rate=0.4)


@pytest.fixture(scope="module")
def result(events):
    return recommend(build_graph(events.filter(pl.col("time") < 3200)))


def test_top_suggests_unseen_targets_to_each_source_best_first(events, result):
    assert result.table["source"].value_counts()["count"].to_list() == [5] * USER_COUNT
    assert result.table.join(events.filter(pl.col("time") < 3200), on=PAIR_COLUMNS).is_empty()
    assert (result.table.select(pl.col("score").diff().over("source").max()).item()) <= 0
    assert result.table["score"].is_between(0, 1, "none").all()


def test_headline_interval_contains_recall_of_later_events(events, result):
    metrics = result.metrics["top"]
    low, high = metrics["interval"]["recall@5"]
    assert low < compute_recall(result.table, events.filter(pl.col("time") >= 3200)) < high < low + 0.25
    assert low > 2 * metrics["baseline"]["recall@5"]
    assert metrics["split"] == "time"
    assert result.summary.startswith("Top 5 of all candidates")
    assert {"random", "hard"} <= result.metrics.keys()


def test_top_with_times_suggests_successor_of_last_target(events, result):
    earlier = events.filter(pl.col("time") < 3200)
    successors = earlier.group_by("source").agg(target=(7 * pl.col("target").last() + 1) % ITEM_COUNT)
    assert compute_recall(result.table, successors.join(earlier, on=PAIR_COLUMNS, how="anti")) > 0.9


def test_headline_of_given_test_rows_equals_recall_of_the_table(events, result):
    later = events.filter(pl.col("time") >= 3200)
    later = pl.concat([later, pl.DataFrame({"source": [0, 0], "target": [999, 999], "time": [4000, 4001]})])
    earlier = events.filter(pl.col("time") < 3200)
    measured = result.model.predict(build_graph(earlier), top=5, test=later, quiet=True)
    assert_frame_equal(measured.table, result.table)
    assert measured.metrics["top"]["recall@5"] == pytest.approx(compute_recall(result.table, later))
    counts = earlier["target"].value_counts()
    popular = pl.DataFrame({"source": range(USER_COUNT)}).join(counts, how="cross").rename({"count": "score"})
    popular = popular.join(earlier, on=PAIR_COLUMNS, how="anti").sort("score", descending=True)
    expected = compute_recall(popular.group_by("source").head(5), later)
    assert measured.metrics["top"]["baseline"]["recall@5"] == pytest.approx(expected, abs=0.02)  # ties differ


@pytest.mark.parametrize("columns", [PAIR_COLUMNS, [*PAIR_COLUMNS, "time"]])
def test_headline_on_random_events_is_at_chance(columns):
    events = generate_events(taste=0).select(columns)
    reverse = events.select(source="target", target="source")  # which would reveal each held-out edge
    graph = nl.Graph.from_tables(edges={("user", "bought", "item"): events, ("item", "bought_by", "user"): reverse})
    result = recommend(graph)
    low, high = result.metrics["top"]["interval"]["recall@5"]
    assert low < 5 / (ITEM_COUNT - 10) < high
    assert result.metrics["random"]["auc"] < 0.6
    assert "a copy of the predicted edges: 'bought_by'" in result.account
    predictor = result.model.bind(graph).add_edges([(1, 0)], edge_type="bought_by")
    assert_frame_equal(predictor.recommend_targets([0], top=5), result.table.filter(source=0))


def test_top_where_pairs_repeat_suggests_them_again():
    events = generate_events(repeat_rate=0.5)
    result = recommend(build_graph(events), top=1)
    assert compute_recall(result.table, events.group_by("source").first()) > 0.9
    assert result.metrics["top"]["recall@1"] > 0.4


@pytest.mark.parametrize("options", [{"top": 5}, {"top": None, "pairs": [(0, 0)]}])
def test_top_for_new_user_is_most_popular_targets(options):
    events = generate_events().select(PAIR_COLUMNS)
    graph = build_graph(events, {"user": list(range(USER_COUNT + 1))})
    table = recommend(graph, **options).model.bind(graph).recommend_targets([USER_COUNT], top=5)
    counts = dict(events["target"].value_counts().iter_rows())
    suggested = table.filter(source=USER_COUNT)["target"]
    assert sorted(counts[target] for target in suggested) == sorted(counts.values())[-5:]


def test_top_uses_columns_of_new_items_and_new_users():
    items = pl.DataFrame({"id": range(ITEM_COUNT + GENRE_COUNT)})
    users = pl.DataFrame({"id": range(USER_COUNT + 12)})
    genre = pl.format("g{}", pl.col("id") % GENRE_COUNT)
    nodes = {"user": users.with_columns(taste=genre), "item": items.with_columns(genre=genre)}
    table = recommend(build_graph(generate_events().select(PAIR_COLUMNS), nodes), top=15, effort="medium").table
    new_items = table.filter(pl.col("target") >= ITEM_COUNT)
    assert len(new_items) > USER_COUNT / 2
    assert compute_genre_match(new_items) > 0.95
    assert compute_genre_match(table.filter(pl.col("source") >= USER_COUNT).group_by("source").head(5)) > 0.8


@pytest.mark.parametrize("lists_users", [False, True])
def test_top_on_single_table_gives_sides_to_nodes_without_edges(lists_users):
    events = generate_events(600).select(user_id=pl.format("u{}", "source"), item_id=pl.format("i{}", "target"))
    ids = [f"i{item}" for item in range(ITEM_COUNT + 1)] + (
        ["u999", *events["user_id"].unique()] if lists_users else []
    )
    graph = nl.Graph.from_edges(events, nodes=ids)
    result = nl.links(graph, top=ITEM_COUNT + 1, **OPTIONS)
    assert f"i{ITEM_COUNT}" in result.table["target"]
    assert set(result.table["source"]) == set(events["user_id"]) | ({"u999"} if lists_users else set())
    assert_frame_equal(result.model.predict(graph, top=ITEM_COUNT + 1, quiet=True).table, result.table)


def test_top_for_new_user_follows_friends():
    users = np.arange(USER_COUNT + 12).repeat(3)
    friends = (users + GENRE_COUNT * np.random.default_rng(0).integers(1, 40, len(users))) % USER_COUNT
    graph = build_graph(generate_events().select(PAIR_COLUMNS), knows={"source": users, "target": friends})
    assert compute_genre_match(recommend(graph, effort="medium").table.filter(pl.col("source") >= USER_COUNT)) > 0.8


@pytest.mark.parametrize("columns", [PAIR_COLUMNS, [*PAIR_COLUMNS, "time"]])
def test_top_avoids_targets_that_are_rated_low(columns):
    events = generate_events().select(*columns, rating=pl.when(pl.col("target") < GENRE_COUNT).then(1).otherwise(5))
    table = recommend(build_graph(events)).table
    assert (table["target"] < GENRE_COUNT).mean() < 0.01
    assert table.join(events, on=PAIR_COLUMNS).is_empty()


@pytest.mark.parametrize("options", [{"top": 2}, {"pairs": [("u0", "i0")]}])
def test_source_with_only_low_ratings_gets_popular_targets(options):
    events = generate_events(600).select(
        user_id=pl.format("u{}", "source"), item_id=pl.format("i{}", "target"), rating=5 - 4 * (pl.col("source") < 5)
    )
    graph = nl.Graph.from_edges(events, nodes=["u0", "i0"])
    model = nl.links(graph, **options | OPTIONS).model
    popular = events["item_id"].value_counts(sort=True)["item_id"][:10]
    row = events.head(1).with_columns(user_id=pl.lit("u999"), item_id=pl.lit(popular[0]), rating=1)
    table = model.bind(graph).add_edges(row).recommend_targets(["u999"], top=2)
    expected = model.predict(nl.Graph.from_edges(pl.concat([events, row]), nodes=["u0", "i0"]), top=2, quiet=True).table
    assert set(expected["source"]) == {"u999", *events["user_id"]}
    assert_frame_equal(table, expected.filter(source="u999"))
    assert popular[0] not in table["target"]
    assert "pairs" in options or set(table["target"]) < set(popular)


def test_top_beyond_catalogue_keeps_its_metric_key_without_early_positives():
    events = generate_events(500).with_columns(rating=pl.when(pl.col("time") > 420).then(5).otherwise(1))
    assert "recall@1000000000" in recommend(build_graph(events), top=10**9).metrics["top"]


def test_saved_recommender_without_times_gives_pairs_their_top_scores(tmp_path):
    graph = build_graph(generate_events().select(PAIR_COLUMNS))
    result = recommend(graph)
    result.model.save(tmp_path / "model")
    model = nl.load(tmp_path / "model")
    assert_frame_equal(model.predict(graph, top=5, quiet=True).table, result.table)
    assert_frame_equal(model.predict(graph, pairs=result.table.select(PAIR_COLUMNS), quiet=True).table, result.table)
    assert result.metrics["random"]["auc"] > 0.8


def test_recommender_on_unrelated_graph_refits_item_models(result):
    events = generate_events(seed=1).with_columns(pl.col("target") + 1200)
    assert compute_genre_match(result.model.predict(build_graph(events), top=3, quiet=True).table) > 0.6


def test_recommend_targets_after_add_edges_equals_predict(events, result):
    new_nodes = pl.DataFrame({"source": [900, 900, 3], "target": [5, 800, 800], "time": [10, 3700, 3700]})
    added = pl.concat([events.filter(pl.col("time") >= 3200), new_nodes])
    earlier = events.filter(pl.col("time") < 3200)
    predictor = result.model.bind(build_graph(earlier)).add_edges(added)
    expected = result.model.predict(build_graph(pl.concat([earlier, added])), top=5, quiet=True).table
    actual = predictor.recommend_targets(expected["source"].unique(maintain_order=True), top=5)
    assert_frame_equal(actual, expected)
    assert_frame_equal(predictor.recommend_targets([900], top=5), expected.filter(source=900))


def test_top_on_one_type_with_times_suggests_replies():
    rng = np.random.default_rng(0)
    pairs = rng.integers(400, size=(1500, 2))
    times = np.r_[np.arange(1500), np.arange(1500) + 150]
    events = pl.DataFrame(np.c_[np.r_[pairs, pairs[:, ::-1]], times], [*PAIR_COLUMNS, "time"], orient="row")
    graph = nl.Graph.from_edges(events.filter(pl.col("time") < 1500), directed=True)
    assert compute_recall(nl.links(graph, top=3, **OPTIONS).table, events.filter(pl.col("time") >= 1500)) > 0.9


def test_top_on_one_type_finds_distant_nodes_by_their_features():
    rng = np.random.default_rng(0)
    groups = np.arange(1000) // 5
    features = rng.normal(size=(200, 16))[groups] + rng.normal(0, 0.05, (1000, 16))
    edges = [(node, node + step) for node in range(0, 900, 5) for step in (1, 2, 3, 4)]
    result = nl.links(nl.Graph.from_edges(edges, nodes=range(1000), features=features), top=2, **OPTIONS)
    isolated = result.table.filter(pl.col("source") >= 900)
    assert (isolated["source"] // 5 == isolated["target"] // 5).mean() > 0.9


@pytest.mark.parametrize("times", [None, [1, 2, 3]])
def test_top_on_three_events_suggests_the_only_unseen_target(times):
    events = {"source": [0, 0, 1], "target": [0, 1, 0]} | ({"time": times} if times else {})
    result = recommend(build_graph(events))
    assert result.table.select(PAIR_COLUMNS).rows() == [(1, 1)]
    assert "top" not in result.metrics
