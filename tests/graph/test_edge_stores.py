"""The rows of an edge table: their times, labels and splits, also in `.nodeloom` files of every version."""

from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.config.options import OptionalName
from nodeloom.graph.edge_subsets import split_edge_rows

MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
# The table that the files `edge-rows-VERSION.nodeloom` were converted from.
EVENTS = """source,target,weight,time,amount,split
a,b,2,10,5,train
b,c,3,20,6,train
a,b,2,30,7,train
c,d,1,40,8,test
"""
NOON = datetime(2024, 1, 31, 12, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text(text, **options):
    Path("edges.csv").write_text(text)
    return nl.read("edges.csv", **options)


def build_store(**columns):
    options = columns.pop("options", {})
    return nl.Graph.from_edges({"source": [1, 1], "target": [2, 2], **columns}, **options).edge_stores[0]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1700000000.5", 1700000000.5),
        ("-3", -3),
        ("2024-01-31", NOON - 12 * 3600),
        ("2024-01-31 12:00:00", NOON),
        ("2024-01-31T12:00:00.250Z", NOON + 0.25),
        ("2024-01-31T17:30:00+05:30", NOON),
        ("2024-01-31 04:00-0800", NOON),
        ("31/01/2024 1:00 pm +01", NOON),
        ("Jan 31, 2024 12:00", NOON),
        (date(2024, 1, 31), NOON - 12 * 3600),
        (datetime(2024, 1, 31, 12), NOON),
    ],
)
def test_times_are_numbers_or_epoch_seconds(cell, expected):
    store = build_store(Timestamp=pl.Series([cell, None]))
    np.testing.assert_array_equal(store.times, [expected, np.nan])
    assert store.data.features.names == []


def test_times_of_zoned_column_and_of_separate_clock_column_agree():
    zoned = pl.Series([datetime(2024, 1, 31, 13)] * 2).dt.replace_time_zone("Europe/Berlin")
    assert build_store(created_at=zoned).times.tolist() == [NOON] * 2
    assert build_store(time=["12:00", "12:01"], date=["2024-01-31"] * 2).times.tolist() == [NOON, NOON + 60]


def test_time_option_chooses_or_disables_the_column():
    store = build_store(time=[1, 2], step=[3, 4], options={"time": "step"})
    assert (store.times.tolist(), store.data.features.names) == ([3, 4], ["time"])
    assert build_store(time=[1, 2], options={"time": ""}).times is None


def test_invalid_time_raises_only_on_use():
    graph = read_text("source,target,date\na,b,2024-01-01\nb,c,2024-01-02\nc,a,soon\n")
    assert nl.info(graph)["edges"] == 3
    with pytest.raises(nl.InputError, match=r"edges\.csv, line 4: 'date' is 'soon'"):
        _ = graph.edge_stores[0].filter_rows(np.array([False, True, True])).times


def test_label_time_is_on_the_scale_of_edge_times():
    nodes = {"id": [1], "label": ["x"], "seen": ["2024-01-31T12:00:00Z"]}
    data = nl.Graph.from_edges([(1, 2)], nodes=nodes, label_time="seen").node_data
    np.testing.assert_array_equal(data.label_time, [NOON, np.nan])
    assert data.features.names == []


def test_label_option_takes_an_edge_column_that_would_be_the_weight():
    graph = read_text("payer,payee,score\na,b,1\na,b,-1\nb,c,\nc,a,9\n", label="score", missing_label=9)
    assert graph.weights is None
    assert graph.edge_stores[0].data.label.to_list() == ["1", "-1", None, None]


def test_absent_optional_label_and_time_keep_rows_in_input_order():
    options = {"label": OptionalName("rating"), "regression": True, "time": OptionalName("step")}
    graph = read_text("source,target\nb,a\na,b\nb,a\n", **options)
    assert graph.edge_stores[0].sources.tolist() == [0, 1, 0]
    nl.read("edges.csv").save("graph.nodeloom")
    assert nl.read("graph.nodeloom", **options).listed_rows.sources.tolist() == [0, 1, 0]


def test_label_option_naming_an_endpoint_raises():
    with pytest.raises(nl.InputError, match="holds the target of each edge"):
        read_text(EVENTS, label="target")


def test_saved_graph_takes_edge_column_options():
    read_text(EVENTS).save("graph.nodeloom")
    (store,) = nl.read("graph.nodeloom", label="amount", regression=True, time="").edge_stores
    assert (store.data.target.to_list(), store.times, store.data.features.names) == ([5, 6, 7, 8], None, ["time"])
    with pytest.raises(nl.InputError, match="Convert the graph again"):
        nl.read("graph.nodeloom", label="weight")


def test_saved_graph_never_restores_text_encoder():
    read_text(EVENTS, text_encoder="some/model").save("graph.nodeloom")
    assert nl.read("graph.nodeloom").read_options.text_encoder is None
    assert nl.read("graph.nodeloom", text_encoder="own").read_options.text_encoder == "own"
    with pytest.raises(nl.InputError, match="does not keep `text_encoder`"):
        nl.convert("edges.csv", "other.nodeloom", text_encoder="own")


def test_saved_typed_graph_takes_options_like_its_tables():
    users = {"id": [1, 2], "plan": ["a", "b"], "age": [3, 4], "boss": [2, None]}
    nodes = {"user": {"table": users, "foreign_keys": {"boss": "user"}}}
    edges = {("user", "item"): {"source": [1, 2], "target": [1, 1], "weight": [1, 2], "amount": [5, 6], "step": [7, 8]}}
    nl.Graph.from_tables(nodes, edges).save("graph.nodeloom")
    options = {"label": "plan", "ignore": ["age", "amount"], "time": "step", "directed": True, "unweighted": True}
    actual = nl.read("graph.nodeloom", **options)
    expected = nl.Graph.from_tables(nodes, edges, **options)
    assert actual.to_scipy().toarray().tolist() == expected.to_scipy().toarray().tolist()
    assert actual.node_data.label.to_list() == ["a", "b", None]
    assert [store.data.features.names for store in (*actual.node_stores, *actual.edge_stores)] == [[]] * 4
    assert actual.edge_stores[0].times.tolist() == [7, 8]


@pytest.mark.parametrize("version", [1, 2])
def test_older_file_has_the_rows_of_its_table(version):
    (actual,) = nl.read(MODEL_DIRECTORY / f"edge-rows-{version}.nodeloom").edge_stores
    (expected,) = read_text(EVENTS).edge_stores
    for name in "sources", "targets", "weights", "times":
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist()
    assert actual.data.features.names == ["amount"]


def test_split_edge_rows_of_older_file_never_trains_on_held_out_rows():
    assert split_edge_rows(nl.read(MODEL_DIRECTORY / "edge-rows-2.nodeloom"), None).train_graph.num_edges == 2
    path = MODEL_DIRECTORY / "edge-rows-1.nodeloom"  # version 1 did not store the split
    with pytest.raises(nl.InputError, match="saved without its edge column 'split'"):
        split_edge_rows(nl.read(path), None)
    assert split_edge_rows(nl.read(path, ignore="split"), None).train_graph.num_edges == 3


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1970-02", 31 * 86400),
        ("Fri, 2 Jan 1970 01:00:05 +0100 (CET)", 86405),
        ("Fri Jan 02 00:00:05 +0000 1970", 86405),
        ("Fri Jan  2 00:00:05 1970", 86405),
        ("morning", None),
    ],
)
def test_inferred_time_column_is_parsed_or_stays_a_feature(cell, expected):
    (store,) = nl.Graph.from_edges({"source": ["a"], "target": ["b"], "time": [cell]}).edge_stores
    assert (store.times[0] if store.has_times else None) == expected
    assert store.data.features.names == (["time"] if expected is None else [])
