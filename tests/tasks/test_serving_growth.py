"""A graph that `add_edges` has grown equals the graph that is read from all rows at once."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array

import nodeloom as nl
from nodeloom.graph.id_spaces import IdSpaces
from nodeloom.graph.subgraph import induce_subgraph
from nodeloom.tasks.serving.node_lookup import NodeLookup
from nodeloom.tasks.serving.predictor import BoundPredictor


class RecordingState:
    def __init__(self):
        self.updates = []

    def add_edges(self, update):
        self.updates.append(update)
        return self


def bind_graph(graph, state=None):
    return BoundPredictor(graph, "embed", state or RecordingState(), NodeLookup.from_graph(graph), None)


def assert_graphs_equal(actual, expected):
    assert actual.ids.to_list() == expected.ids.to_list()
    for name in ("indptr", "indices", "relations"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    assert (actual.weights is None) == (expected.weights is None)
    np.testing.assert_allclose(actual.compute_relative_weights(), expected.compute_relative_weights())
    for store, expected_store in zip(actual.edge_stores, expected.edge_stores, strict=True):
        for name in ("sources", "targets", "weights", "times"):
            np.testing.assert_array_equal(getattr(store, name), getattr(expected_store, name))
        assert store.data.features.columns == [] or pl.DataFrame(store.data.features.columns).equals(
            pl.DataFrame(expected_store.data.features.columns)
        )


def generate_rows(rng, row_count, node_count, columns):
    values = {
        "source": rng.integers(node_count, size=row_count),
        "target": rng.integers(node_count, size=row_count),
        "relation": np.resize(["a", "b", "c"], row_count),
        "weight": rng.integers(1, 4, row_count).astype(float),
        "time": rng.random(row_count),
        "channel": rng.choice(["app", "web"], row_count),
    }
    return pl.DataFrame({name: values[name] for name in ("source", "target", *columns)})


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("columns", [(), ("weight",), ("time",), ("relation", "weight", "time"), ("channel",)])
def test_add_edges_random_batches_equal_reading_all_rows(directed, columns):
    rng = np.random.default_rng(0)
    batches = [generate_rows(rng, count, bound, columns) for count, bound in [(30, 7), (9, 12), (1, 40), (25, 40)]]
    first = bind_graph(nl.Graph.from_edges(batches[0], directed=directed))
    predictor = first
    for count, batch in enumerate(batches[1:], 2):
        predictor = predictor.add_edges(batch if count % 2 else batch.rows())
        expected = nl.Graph.from_edges(pl.concat(batches[:count]), directed=directed)
        assert_graphs_equal(predictor.graph, expected)
        assert next(predictor.graph.iter_edge_stores()).num_rows == next(expected.iter_edge_stores()).num_rows
    assert_graphs_equal(first.graph, nl.Graph.from_edges(batches[0], directed=directed))


def test_add_edges_repeated_edge_of_subgraph_restores_no_removed_edge():
    graph = nl.Graph.from_edges([("a", "b", 1), ("b", "c", 2), ("c", "d", 3)])
    grown = bind_graph(induce_subgraph(graph, np.array([1, 2]))).add_edges([("b", "c", 5)]).graph
    assert grown.to_edges().rows() == [("b", "c", 7)]


@pytest.mark.parametrize("columns", [(), ("weight", "time")])
def test_add_edges_typed_graph_shifts_later_types(columns):
    def read_tables(rated, follows):
        edges = {("user", "rated", "item"): rated, ("user", "follows", "user"): {"table": follows, "directed": True}}
        return nl.Graph.from_tables(edges=edges)

    rng = np.random.default_rng(1)
    rated = generate_rows(rng, 60, 6, columns)
    follows = generate_rows(rng, 9, 6, ())
    added = generate_rows(rng, 15, 11, columns)
    state = RecordingState()
    graph = read_tables(rated, follows)
    predictor = bind_graph(graph, state).add_edges(added, edge_type="rated").add_edges([(0, 77)], edge_type="follows")
    expected = read_tables(pl.concat([rated, added]), pl.concat([follows, pl.DataFrame({"source": 0, "target": 77})]))
    assert_graphs_equal(predictor.graph, expected)
    update = state.updates[0]
    moved_ids = update.grow_array(graph.ids.to_numpy(), None)
    assert [id for id in update.graph.ids if id not in graph.ids] == update.graph.ids[update.new_nodes].to_list()
    assert [id if id in graph.ids else None for id in update.graph.ids] == list(moved_ids)
    assert_graphs_equal(update.grow_graph(graph), update.graph)


@pytest.mark.parametrize("to_matrix", [np.array, csr_array])
def test_add_edges_new_nodes_join_columns_and_features(to_matrix):
    nodes = pl.DataFrame({"id": ["a", "b"], "age": [1, 2], "city": ["x", "y"]})
    graph = nl.Graph.from_edges([("a", "b"), ("b", "c")], nodes=nodes, features=to_matrix(np.eye(2)))
    predictor = bind_graph(graph).add_edges([("d", "a")])
    predictor = predictor.add_edges([("e", "f")], nodes={"age": [2.5], "id": ["e"]}, features=[[3.0, 4.0]])
    assert predictor.graph.to_nodes().to_dict(as_series=False) == {
        "id": list("abcdef"),
        "age": [1, 2, None, None, 2.5, None],
        "city": ["x", "y", None, None, None, None],
    }
    matrix = csr_array(np.nan_to_num(predictor.graph.node_data.matrix)).toarray()
    assert matrix.tolist() == [[1, 0], [0, 1], [0, 0], [0, 0], [3, 4], [0, 0]]


def test_add_edges_foreign_key_of_new_node_becomes_edge():
    def read_tables(products):
        nodes = {"product": {"table": products, "foreign_keys": {"brand_id": "brand"}}, "brand": [5, 6]}
        return nl.Graph.from_tables(nodes=nodes)

    products = pl.DataFrame({"id": [1, 2, 3, 4], "brand_id": [5, 6, None, 5], "time": [1.0, 2.0, 3.0, 4.0]})
    predictor = bind_graph(read_tables(products[:2])).add_edges([], nodes=products[2:], node_type="product")
    assert_graphs_equal(predictor.graph, read_tables(products))


def test_add_edges_other_date_formats_and_omitted_columns(tmp_path):
    path = tmp_path / "edges.csv"
    path.write_text("from,to,weight,date\na,b,2,30/01/2024\nb,c,4,31/01/2024\nc,d,9,29/01/2024\n")
    predictor = bind_graph(nl.read(path)).add_edges([("a", "c")])
    predictor = predictor.add_edges([("a", "d", 1, datetime(2024, 2, 1, 12))])
    predictor = predictor.add_edges(pl.DataFrame({"to": "a", "from": "e", "weight": 3, "timestamp": "2024-02-03"}))
    store = predictor.graph.edge_stores[0]
    assert ((store.times - store.times[0]) / 86400).tolist() == [0, 1, -1, 1, 2.5, 4]
    assert store.weights.tolist() == [2, 4, 9, 4, 1, 3]
    assert predictor.graph.ids[store.sources].to_list() == list("abcaae")


def test_add_edges_third_value_that_is_date_is_time():
    graph = nl.Graph.from_edges(pl.DataFrame({"source": "a", "target": "b", "weight": 2, "time": datetime(2024, 1, 1)}))
    store = bind_graph(graph).add_edges([("b", "c", "2024-01-02")]).graph.edge_stores[0]
    assert (np.diff(store.times).tolist(), store.weights.tolist()) == ([24 * 3600], [2, 2])


def test_add_edges_rating_is_read_by_position_or_name():
    graph = nl.Graph.from_edges(pl.DataFrame({"user_id": [1], "item_id": [1], "rating": [2], "timestamp": [5]}))
    predictor = bind_graph(graph).add_edges([(2, 1, 4.5, 7)]).add_edges({"source": [1], "target": [2], "rating": [1]})
    assert predictor.graph.to_edges(True, graph.edge_stores[0].name).rows() == [
        (1, 1, 2, 5),
        (2, 1, 4.5, 7),
        (1, 2, 1, 7),
    ]
    with pytest.raises(nl.InputError, match="has 'stars', and lacks the graph's 'rating'"):
        predictor.add_edges({"user_id": [1], "item_id": [2], "stars": [1]})


def test_add_edges_colliding_user_and_item_ids_stay_distinct():
    rows = pl.DataFrame({"user_id": [1, 2, 1, 7, 2], "item_id": [2, 2, 1, 7, 1]})
    graph = nl.Graph.from_edges(rows[:1])
    predictor = bind_graph(graph).add_edges(rows[1:4]).add_edges(rows[4:])
    expected = IdSpaces.from_graph(graph).conform_graph(nl.Graph.from_edges(rows))
    assert sorted(predictor.graph.ids) == sorted(expected.ids) == ["1", "2", "7", "item:1", "item:7", "user:2"]
    assert set(map(frozenset, predictor.graph.to_edges().rows())) == set(map(frozenset, expected.to_edges().rows()))


def test_add_edges_ids_keep_their_text_and_side():
    predictor = bind_graph(nl.Graph.from_edges([(1, 2)])).add_edges([("2", 3.0), ("4", np.int32(1))])
    assert predictor.graph.ids.to_list() == [1, 2, 3, 4]
    assert predictor.add_edges([("007", 7)]).graph.ids.to_list() == ["1", "2", "3", "4", "007", "7"]
    predictor = bind_graph(nl.Graph.from_edges([(1, 1)], bipartite=True)).add_edges([(2, 1), ("left:1", 2)])
    assert predictor.graph.ids.to_list() == ["left:1", "right:1", "left:2", "right:2"]


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([("a", "b", 1)], {}, r"row 1: .* \(source, target, weight, time\) tuples"),
        (("a", "b"), {}, "row 1: found 'a'"),
        ("edges.csv", {}, "`edges` is a str"),
        ([("\ud800", "b")], {}, "not valid Unicode"),
        ([("a", None)], {}, "None, which is no id"),
        ([("a", "b", -1, 3)], {}, r"non-negative.* Correct it\.$"),
        ({"user_id": ["a"], "item_id": ["b"], "wieght": [9], "time": [2]}, {}, "has 'wieght', and lacks .* 'weight'"),
        ([("a", "b", 1, "2024-01-01")], {}, "times are numbers"),
        ([("a", "b", 1, "soon")], {}, "soon"),
        ([], {"nodes": ["a"]}, "'a' is in the graph already"),
        ([], {"nodes": ["y", "y"]}, "listed twice"),
        ([], {"nodes": ["y"], "features": [[1.0]]}, "requires none"),
        ([], {"features": [[1.0]]}, "List those in `nodes`"),
        ([], {"edge_type": "rated"}, "has no types"),
    ],
)
def test_add_edges_invalid_input_names_cause(edges, options, message):
    graph = nl.Graph.from_edges(pl.DataFrame({"user_id": ["a"], "item_id": ["b"], "weight": [2], "time": [1]}))
    with pytest.raises(nl.InputError, match=message):
        bind_graph(graph).add_edges(edges, **options)
