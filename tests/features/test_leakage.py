import numpy as np
import polars as pl
import pytest

from nodeloom.features import Preparation
from nodeloom.features.leakage import drop_blank_columns
from nodeloom.features.outcome_tables import drop_adjacent_blank_columns
from nodeloom.graph import Graph

ROWS = np.arange(100)
CLASSES = ROWS % 3
NOISE = np.random.default_rng(0).normal(size=100)


def build_graph(features=None, missing_label=None, **columns):
    nodes = pl.DataFrame({"id": ROWS, **columns}, nan_to_null=True)
    return Graph.from_edges([(0, 1)], nodes=nodes, features=features, missing_label=missing_label)


def hide_rows(values, count, marker=np.nan):
    return np.where(count > ROWS, marker, values)


def list_kept_columns(graph, count):
    return drop_blank_columns(graph.node_data, ROWS[:count], "node")[0].features.names


@pytest.mark.parametrize(("classes", "marker"), [(CLASSES, -1), (np.array(list("abc"))[CLASSES], "pending")])
def test_drop_blank_columns_missing_label_marker_counts_as_blank(classes, marker):
    labels = hide_rows(classes, 40, marker)
    graph = build_graph(label=labels, outcome=labels, sign=np.sign(NOISE), missing_label=str(marker))
    assert list_kept_columns(graph, 40) == ["sign"]


@pytest.mark.parametrize(("count", "expected"), [(1, ["a", "b"]), (30, [])])
def test_drop_blank_columns_rows_without_any_feature_count_unless_few(count, expected):
    graph = build_graph(label=hide_rows(CLASSES, count), a=hide_rows(NOISE, count), b=hide_rows(NOISE**2, count))
    assert list_kept_columns(graph, count) == expected


def test_drop_blank_columns_one_row_drops_outcome_and_keeps_often_blank_column():
    labels = hide_rows(CLASSES, 1)
    graph = build_graph(label=labels, outcome=labels, size=NOISE, optional=np.where(ROWS % 2, NOISE, np.nan))
    assert list_kept_columns(graph, 1) == ["size", "optional"]


def test_drop_blank_columns_matrix_outcome_never_affects_the_encoding():
    labels = hide_rows(CLASSES, 40)
    graph = build_graph(np.c_[NOISE, labels], label=labels)
    data, notes = drop_blank_columns(graph.node_data, ROWS[:40], "node")
    assert notes[0].message.endswith("to predict: matrix column 2")
    preparation = Preparation.fit(build_graph(data.matrix))
    np.testing.assert_array_equal(preparation.nodes(graph), preparation.nodes(build_graph(np.c_[NOISE, -NOISE])))
    assert drop_blank_columns(build_graph(labels, label=labels).node_data, ROWS[:40], "node")[0].matrix is None


@pytest.mark.parametrize(
    ("values", "default", "is_kept"),
    [
        (CLASSES * (3 + NOISE), 0, False),
        (CLASSES * (3 + NOISE), -1, False),
        (np.array(["paid", "refunded", "disputed"])[CLASSES], "under review", False),
        (np.where(NOISE > 0, CLASSES, 0), 0, False),  # it reveals only half of the labels
        (np.where(NOISE > 0, "DE", "FR"), "DE", True),  # one batch, which says nothing about the label
        (NOISE, 0, True),
    ],
)
def test_drop_blank_columns_constant_on_the_rows_to_predict_is_dropped_if_predictive(values, default, is_kept):
    graph = build_graph(label=hide_rows(CLASSES, 40), outcome=hide_rows(values, 40, default), size=NOISE)
    assert list_kept_columns(graph, 40) == (["outcome", "size"] if is_kept else ["size"])


def test_drop_blank_columns_constant_outcome_of_a_numeric_target_is_dropped_unless_by_chance():
    graph = build_graph(target=hide_rows(NOISE, 40), outcome=hide_rows(2 * NOISE, 40, 0))
    assert list_kept_columns(graph, 40) == []
    is_positive = ROWS > 95
    graph = build_graph(label=hide_rows(is_positive, 10), flag=is_positive)
    assert list_kept_columns(graph, 10) == ["flag"]


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("column", ["is_weekend", "month"])
def test_drop_blank_columns_constant_for_a_period_is_kept(column, has_times):
    days = np.arange(1500) // 50
    values = (days % 7 >= 5) * 1 if column == "is_weekend" else days // 4
    is_queried = days >= 28
    sales = values + np.random.default_rng(0).normal(0, 0.1, len(days))
    columns = {"id": np.arange(len(days)), "target": np.where(is_queried, np.nan, sales), column: values}
    nodes = pl.DataFrame(columns, nan_to_null=True)
    if has_times:
        nodes = nodes.with_columns(label_time=days).sample(fraction=1, shuffle=True, seed=0)
    data = Graph.from_edges([(0, 1)], nodes=nodes).node_data
    assert drop_blank_columns(data, np.flatnonzero(data.target.is_null()), "node")[0].features.names == [column]


@pytest.mark.parametrize("is_revealed", [ROWS >= 0, ROWS < 90])
def test_drop_blank_columns_constant_outcome_in_a_table_sorted_by_label_is_dropped(is_revealed):
    classes = (ROWS >= 70) * 1
    graph = build_graph(label=hide_rows(classes, 40), outcome=classes * is_revealed * (3 + NOISE))
    assert list_kept_columns(graph, 40) == []


@pytest.mark.parametrize(("queried_count", "expected"), [(1, ["flag"]), (40, [])])
def test_drop_adjacent_blank_columns_counts_the_rows_of_one_node_once(queried_count, expected):
    sources = ROWS.repeat(30)
    flags = (sources >= queried_count) * (np.arange(len(sources)) % 2)
    edges = pl.DataFrame({"source": sources, "target": 100 + np.arange(len(sources)) % 30, "flag": flags})
    nodes = pl.DataFrame({"id": ROWS, "label": hide_rows(CLASSES, queried_count)}, nan_to_null=True)
    graph, _ = drop_adjacent_blank_columns(Graph.from_edges(edges, nodes=nodes), ROWS[:queried_count])
    assert graph.edge_stores[0].data.features.names == expected
