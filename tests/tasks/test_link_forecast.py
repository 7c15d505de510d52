"""`links` on events with times, on ratings and signs, and with the user's own test rows."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.estimators.link_timeline import TimelineFeatureTable
from nodeloom.evaluation import evaluators
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.graph.edge_ratings import RatingScale
from nodeloom.graph.interactions import Interactions, find_latest_rows, get_link_store
from nodeloom.runtime.context import RunContext
from nodeloom.sampling.pair_space import CandidatePairSpace

NODE_COUNT = 120
GROUP_SIZE = 12
EVENT_COUNT = 1500
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}


def create_events(reply_rate=0.5, group_size=GROUP_SIZE, seed=0):
    """Return messages within groups, some of which answer one of the last three. Times have ties."""
    rng = np.random.default_rng(seed)
    pairs = []
    while len(pairs) < EVENT_COUNT:
        source = int(rng.integers(NODE_COUNT))
        pair = source, source // group_size * group_size + int(rng.integers(group_size))
        if len(pairs) >= 3 and rng.random() < reply_rate:
            pair = pairs[-int(rng.integers(1, 4))][::-1]
        if pair[0] != pair[1]:
            pairs.append(pair)
    times = np.cumsum(rng.integers(0, 9, EVENT_COUNT))
    return pl.DataFrame(pairs, ["source", "target"], orient="row").with_columns(time=times)


def build_graph(events, directed=True):
    return nl.Graph.from_edges(events, nodes=range(NODE_COUNT), directed=directed)


def run_links(graph, **options):
    return nl.links(graph, **RUN_OPTIONS | {"effort": "low"} | options)


def predict_scores(model, graph, pairs):
    return model.predict(graph, pairs=pairs, **RUN_OPTIONS).table["score"].to_numpy()


EVENTS = create_events()
PAST = EVENTS.filter(pl.col("time") < EVENTS["time"][1200])
FUTURE = EVENTS[len(PAST) :]


@pytest.fixture(scope="module", autouse=True)
def few_bootstrap_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluators, "BOOTSTRAP_SAMPLE_COUNT", 50)
        yield


@pytest.fixture(scope="module")
def result():
    return run_links(build_graph(PAST), pairs=FUTURE)


def test_links_with_times_measures_on_the_latest_events(result):
    assert result.metrics["random"]["auc"] > 0.93 > 0.7 > result.metrics["random"]["baseline"]["auc"]
    assert result.metrics["hard"]["mrr"] < result.metrics["random"]["mrr"]
    assert abs(result.metrics["edges"] - len(PAST) / 10) < 5
    assert "50 random targets for its source" in result.summary
    assert result.table.select("source", "target").equals(FUTURE.select("source", "target"))


def test_predict_with_later_events_uses_them_without_retraining(result, tmp_path):
    result.model.save(tmp_path / "model")
    rng = np.random.default_rng(0)
    negatives = FUTURE.with_columns(
        target=pl.col("source") // GROUP_SIZE * GROUP_SIZE + rng.integers(GROUP_SIZE, size=len(FUTURE))
    )
    pairs = pl.concat([FUTURE, negatives])
    y_true = np.arange(len(pairs)) < len(FUTURE)
    model = nl.load(tmp_path / "model")
    stale, fresh = (roc_auc_score(y_true, predict_scores(model, build_graph(rows), pairs)) for rows in (PAST, EVENTS))
    assert fresh > stale + 0.1
    assert np.array_equal(predict_scores(model, build_graph(PAST), FUTURE), result.table["score"])


@pytest.mark.parametrize("directed", [False, True])
def test_predict_with_other_events_from_a_pairs_time_on_gives_the_same_score(directed, result):
    model = result.model if directed else run_links(build_graph(PAST, False), pairs=FUTURE).model
    time = FUTURE["time"][100]
    pairs = pl.concat([EVENTS.filter(pl.col("time") <= time), FUTURE.with_columns(time=time).cast(EVENTS.schema)])
    earlier = EVENTS.filter(pl.col("time") < time)
    other = create_events(seed=1).with_columns(pl.col("time") // 1000 + time)
    expected = predict_scores(model, build_graph(earlier, directed), pairs)
    for rows in EVENTS, pl.concat([other, earlier]):
        assert np.array_equal(predict_scores(model, build_graph(rows, directed), pairs), expected)
    reverse_scores = predict_scores(
        model, build_graph(earlier, directed), pairs.rename({"source": "target", "target": "source"})
    )
    assert np.array_equal(reverse_scores, expected) != directed


@pytest.mark.parametrize("pairs", [[(0, 1)], [(0, 1, 5)]], ids=["period", "event"])
def test_links_on_random_events_is_at_chance(pairs):
    metrics = run_links(build_graph(create_events(0, NODE_COUNT)), pairs=pairs).metrics
    assert not metrics["signal"]
    for kind in "random", "hard":
        assert abs(metrics[kind]["auc"] - 0.5) < 0.08


@pytest.mark.parametrize("has_repeats", [False, True])
def test_links_with_times_scores_existing_edges_by_whether_pairs_repeat(has_repeats):
    events = create_events(0.8 * has_repeats, 30)
    events = events if has_repeats else events.unique(["source", "target"], keep="first", maintain_order=True)
    pairs = [(source, target) for source in range(30) for target in range(30) if source != target]
    is_edge = np.array([pair in set(events.select("source", "target").rows()) for pair in pairs])
    time = events["time"][-1] + 1
    result = run_links(build_graph(events), pairs=[*pairs, (0, 0)])
    scores = result.table["score"].to_numpy()
    assert scores[-1] == 0 < scores[:-1].min() < scores.max() < 1
    timed_scores = predict_scores(result.model, build_graph(events), [(*pair, time) for pair in pairs])
    for values in scores[:-1], timed_scores:
        assert (values[is_edge].mean() > 0.5 * values[~is_edge].mean()) == has_repeats


def test_predict_without_times_or_with_dates_raises(result):
    with pytest.raises(nl.InputError, match="trained on edges with times"):
        result.model.predict(build_graph(EVENTS.drop("time")), pairs=[(0, 1)])
    with pytest.raises(nl.InputError, match="times are numbers"):
        result.model.predict(build_graph(EVENTS), pairs=[(0, 1, "2024-01-01")])


def test_links_with_named_method_warns_that_times_of_pairs_are_ignored():
    result = run_links(build_graph(PAST), method=nl.LINE(dimensions=8, epochs=1), effort=None, pairs=[(0, 1, 5)])
    assert "times of `pairs` are ignored" in result.warnings[0]


def test_links_with_test_events_leaves_out_copies_and_trains_on_none(result):
    unknown = pl.DataFrame({"source": [999], "target": [0], "time": [10**6]})
    test = pl.concat([PAST[-20:], FUTURE, unknown])
    given = run_links(build_graph(PAST), pairs=FUTURE, test=test)
    assert (given.metrics["held_out"], given.metrics["edges"]) == ("test", len(FUTURE))
    assert given.metrics["overlap"] == len(PAST[-20:].unique(["source", "target"]))
    assert "1 test edge with an id that the graph lacks" in given.account
    assert given.model.predict(build_graph(PAST), pairs=FUTURE, test=test, **RUN_OPTIONS).metrics == given.metrics
    other = run_links(build_graph(PAST), pairs=FUTURE, test=FUTURE.with_columns(pl.col("target").reverse()))
    assert other.table.equals(given.table)
    assert other.metrics["random"]["auc"] < 0.6 < 0.93 < given.metrics["random"]["auc"]
    earlier = PAST[:900]
    assert result.model.predict(build_graph(earlier), pairs=FUTURE, test=PAST[900:]).metrics == {"edges": 0}


def test_predict_with_test_rows_without_times_detects_copies_of_training(result):
    for test, has_copies in (FUTURE, False), (pl.concat([PAST, FUTURE[:50]]), True):
        measured = result.model.predict(build_graph(PAST), pairs=[(0, 1)], test=test.drop("time"), **RUN_OPTIONS)
        assert any("overlap" in warning for warning in measured.warnings) == has_copies


@pytest.mark.parametrize(
    ("columns", "expected"),
    [({"as_of": ["2024-01-01"]}, "'as_of' of `pairs` is ignored"), ({"time": [10**7]}, "Check their unit")],
)
def test_predict_with_unusable_times_warns(columns, expected, result):
    pairs = {"source": [0], "target": [1]} | columns
    assert expected in result.model.predict(build_graph(PAST), pairs=pairs).warnings[0]


def test_predict_with_headerless_pairs_tells_ratings_from_times(result, tmp_path):
    graph = build_graph(PAST.with_columns(pl.col("time") + 1000))
    for value, pair in (4, (0, 1)), (3000, (0, 1, 3000)):
        (tmp_path / "pairs.csv").write_text(f"0,1,{value}\n")
        actual = predict_scores(result.model, graph, tmp_path / "pairs.csv")
        assert actual == predict_scores(result.model, graph, [pair])


def test_links_command_with_test_file_measures_on_its_positives(tmp_path, capsys):
    edges = create_events(0, 20).filter(pl.col("source") < pl.col("target")).drop("time").unique(maintain_order=True)
    edges[60:].write_csv(tmp_path / "train.csv")
    non_edges = pl.DataFrame({"source": range(20), "target": range(50, 70), "label": 0})
    pl.concat([edges[:70].with_columns(label=1), non_edges]).write_csv(tmp_path / "test.csv")
    command = [
        "links",
        str(tmp_path / "train.csv"),
        "--effort",
        "low",
        "--top",
        "1",
        "--test",
        str(tmp_path / "test.csv"),
    ]
    assert run(command) == 2
    assert "--non-edge-label" in capsys.readouterr().err
    pl.concat([edges[60:].with_columns(label=1), non_edges[:1]]).write_csv(tmp_path / "train.csv")
    assert run([*command, "--non-edge-label", "0", "-o", str(tmp_path / "out.csv")]) == 0
    output = "".join(capsys.readouterr())
    assert "On 60 held-out edges, each against up to 50 non-edges of the test rows" in output
    assert "10 test edges left out of the metrics for overlap" in output


@pytest.mark.parametrize("has_times", [False, True])
def test_links_with_ratings_prefers_liked_groups(has_times):
    """Everyone rates items of two groups equally often, and likes only those of the first."""
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.choice(80 * 40, 1600, replace=False), 40)
    is_liked = items % 2 == users % 2
    rows = pl.DataFrame(
        {"user_id": users, "item_id": items, "rating": np.where(is_liked, 4, 1) + rng.integers(2, size=1600)}
    )
    rows = rows.with_columns(timestamp=pl.int_range(1600)) if has_times else rows
    result = run_links(nl.Graph.from_edges(rows[:1400]), pairs=rows[1400:, :2])
    assert roc_auc_score(is_liked[1400:], result.table["score"]) > 0.9
    assert "'rating', from 1 to 5" in result.account


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("rating", [1, 3, 5, None], [0, 0.5, 1, 1]),
        ("stars", [4, 5, 4, 5], [0.75, 1, 0.75, 1]),
        ("rating", [-10, -1, 2, 10], [0, 0, 0.6, 1]),
        ("sign", ["+", "-", "+", "-"], [1, 0, 1, 0]),
        ("relation", ["trust", "distrust", "knows", "trust"], [1, 0, 1, 1]),
        ("amount", [1, 3, 5, 7], [1, 1, 1, 1]),
    ],
)
def test_compute_strengths_follows_ratings_and_signs(column, values, expected):
    graph = nl.Graph.from_edges(pl.DataFrame({"source": [0, 1, 2, 3], "target": [1, 2, 3, 4], column: values}))
    store = get_link_store(graph, None)
    assert Interactions.from_store(graph, store, RatingScale.fit(graph, store)).strengths == pytest.approx(expected)


def test_rating_scale_ignores_outliers_and_rejects_counts():
    assert RatingScale.from_ratings("rating", np.r_[np.arange(200.0) % 5 + 1, 99]) == RatingScale("rating", 1, 5)
    assert RatingScale.from_ratings("liked", np.r_[np.zeros(200), 1]) == RatingScale("liked", 0, 1)
    assert RatingScale.from_ratings("rating", np.arange(101.0)) == RatingScale("rating", 0, 100)
    assert RatingScale.from_ratings("stars", 1000 // np.arange(1.0, 200)) is None


def test_add_future_nodes_repeats_the_latest_new_nodes_without_their_events():
    events = pl.DataFrame({"source": [0] * 10, "target": [1, 2, 3] * 2 + [1, 2, 4, 5], "time": range(10)})
    for node_count, expected_count in (6, 8), (7, 8), (9, 9):  # a listed node without events is one of them
        graph = nl.Graph.from_edges(events, nodes=range(node_count))
        projection = NodeFeatureProjection.fit(graph, RunContext(workers=1))
        table = TimelineFeatureTable.from_graph(graph, CandidatePairSpace.from_sides(graph, None), None, projection)
        extended = table.add_future_nodes(0.3)
        assert len(extended.list_sources()) == extended.timeline.node_count == expected_count
        assert np.array_equal(extended.timeline.by_time, table.timeline.by_time)


def test_find_latest_rows_keeps_ties_together_and_skips_blanks():
    assert find_latest_rows(np.array([1, 2, 2, 3, 3, np.nan]), 0.1).tolist() == [0, 0, 0, 1, 1, 0]
    assert not find_latest_rows(np.ones(4), 0.5).any()
