"""`Graph.from_tables`: the stores of a typed graph, its adjacency, and errors in its tables."""

from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.training.hashing import hash_content

USERS = pl.DataFrame({"user_id": [3, 1, 2], "name": ["c", "a", "b"], "age": [30, 10, 20]})
MOVIES = pl.DataFrame({"id": [1, 2], "label": ["drama", None], "split": ["train", "test"], "studio": ["x", None]})
RATINGS = pl.DataFrame(
    {"movie_id": [1, 2, 1, 1], "user_id": [1, 1, 2, 1], "weight": [100, 300, 200, 200], "time": [4, 3, 2, 1]}
)
FOLLOWS = pl.DataFrame({"source": [1, 3], "target": [2, 1]})


def build_graph(**options):
    nodes = {"user": USERS, "movie": {"table": MOVIES, "features": np.eye(2), "foreign_keys": {"studio": "studio"}}}
    edges = {("user", "rated", "movie"): RATINGS, ("user", "follows", "user"): FOLLOWS}
    return nl.Graph.from_tables(nodes | {"studio": ["x", "y"]}, edges, **options)


def list_arcs(graph):
    names = [graph.relation_names[relation] for relation in graph.relations]
    return set(zip(graph.ids.gather(graph.sources()), names, graph.ids.gather(graph.indices), strict=True))


LISTED_ARCS = {
    ("user:1", "rated", "movie:1"),
    ("user:1", "rated", "movie:2"),
    ("user:2", "rated", "movie:1"),
    ("user:1", "follows", "user:2"),
    ("user:3", "follows", "user:1"),
    ("movie:1", "movie.studio", "studio:x"),
}


def test_from_tables_with_colliding_ids_keeps_types_apart():
    graph = build_graph()
    assert graph.ids.to_list() == ["user:3", "user:1", "user:2", "movie:1", "movie:2", "studio:x", "studio:y"]
    assert graph.get_node_store("user").ids.to_list() == [3, 1, 2]
    assert graph.build_id_frame([4, 0]).rows() == [("movie", "2"), ("user", "3")]
    assert [store.data.features.names for store in graph.node_stores] == [["name", "age"], [], []]
    assert list_arcs(graph) == LISTED_ARCS | {arc[::-1] for arc in LISTED_ARCS}
    assert list_arcs(graph.orient_edges()) == LISTED_ARCS


def test_from_tables_keeps_rows_in_input_order():
    store = build_graph().get_edge_store("rated")
    assert (store.sources.tolist(), store.targets.tolist()) == ([1, 1, 2, 1], [3, 4, 3, 3])
    assert (store.weights.tolist(), store.times.tolist()) == ([100, 300, 200, 200], [4, 3, 2, 1])


def test_from_tables_scales_each_edge_type_to_mean_weight_one():
    graph = build_graph()
    assert np.bincount(graph.relations, graph.weights) == pytest.approx(np.bincount(graph.relations))
    assert graph.to_scipy()[1, 3] / graph.to_scipy()[2, 3] == pytest.approx(1.5)


def test_from_tables_directed_keeps_both_arcs_between_two_types():
    expected = LISTED_ARCS | {arc[::-1] for arc in LISTED_ARCS if arc[1] != "follows"}
    graph = build_graph(directed=True)
    assert list_arcs(graph) == expected
    assert list_arcs(graph.undirected()) == list_arcs(build_graph())


def test_node_data_holds_only_labels_of_the_labeled_type():
    data = build_graph().node_data
    assert data.label.to_list() == [None, None, None, "drama", None, None, None]
    assert data.split.to_list() == [None, None, None, "train", "test", None, None]
    assert (data.features.columns, data.matrix) == ([], None)


def test_select_node_type_with_two_labeled_types_requires_a_name():
    nodes = {"a": {"id": [1], "label": ["p"]}, "b": {"id": [1, 2], "label": ["q", "r"], "split": ["train", "x"]}}
    graph = nl.Graph.from_tables(nodes, {("a", "b"): [(1, 2)]})
    with pytest.raises(nl.InputError, match="'a', 'b' each have labels"):
        graph.select_node_type()
    with pytest.raises(nl.InputError, match="'c' is an unknown type"):
        graph.select_node_type("c")
    assert graph.select_node_type("b").node_data.label.to_list() == [None, "q", "r"]
    with pytest.raises(nl.InputError, match=r"nodes\['b'\], row 2: the split"):
        _ = graph.select_node_type("b").node_data.split


def test_label_option_prefers_a_node_table_and_else_takes_an_edge_weight():
    assert build_graph(label="age", regression=True).labeled_store.name == "user"
    graph = build_graph(label="weight", regression=True)
    assert graph.weights is None
    assert graph.get_edge_store("rated").data.target.to_list() == [100, 300, 200, 200]


def test_from_tables_infers_types_and_endpoints_from_column_names():
    movies = pd.DataFrame({"year": [1, 2]}, index=pd.Index([1, 2], name="movie_id"))
    graph = nl.Graph.from_tables({"users": USERS, "movies": {"table": movies, "id": "movie_id"}}, {"rated": RATINGS})
    assert ("movies:2", "rated", "users:1") in list_arcs(graph.orient_edges())


def test_from_tables_with_relation_column_makes_an_edge_type_of_each_value():
    edges = {"source": [1, 2, 3], "target": [1, 1, 1], "relation": ["a", "b", "a"], "amount": [7, 8, 9]}
    graph = nl.Graph.from_tables(edges={"uses": {"table": edges, "source_type": "drug", "target_type": "gene"}})
    assert graph.relation_names == ("uses.a", "uses.b")
    assert graph.edge_stores[0].data.features.columns[0].to_list() == [7, 9]


def test_foreign_key_edges_have_the_time_of_their_row():
    orders = {"customer": ["1.0", None, "2.0", "NULL"], "date": ["1970-01-02", "1970-01-03", "1970-01-04", None]}
    graph = nl.Graph.from_tables({"user": USERS, "order": {"table": orders, "foreign_keys": {"customer": "user"}}})
    (store,) = graph.edge_stores
    assert list_arcs(graph.orient_edges()) == {("order:1", store.name, "user:1"), ("order:3", store.name, "user:2")}
    assert store.times.tolist() == [86400, 3 * 86400]


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ({"user": USERS}, {("user", "movie"): [(1, 1), (9, 1)]}, r"'movie'\)\], row 2: the source 9 .* type 'user'"),
        ({"user": USERS}, {("users", "movie"): [(1, 1)]}, "unknown node type 'users', which resembles 'user'"),
        ({"user": USERS}, {("usr", "movie"): [(1, 1)]}, "unknown node type 'usr'"),
        ({"user": {"table": USERS, "foreign_keys": {"age": "group"}}}, {}, "unknown node type 'group'"),
        ({"a": {"table": {"id": [1, 2], "b": [None, 5]}, "foreign_keys": {"b": "a"}}}, {}, "row 2: the foreign key 5"),
        ({"a": {"id": [1, 1], "x": [1, 2]}}, {}, "row 2: the id 1 is already on row 1"),
        ({"a:b": [1]}, {}, "without a colon"),
        ({"a": [1], "b": [1]}, {"e": FOLLOWS}, "Give both `source_type` and `target_type`"),
        ({"a": {"table": USERS, "idd": "x"}}, {}, "has no option 'idd'"),
        (None, None, "no nodes and no edges"),
        (USERS, None, "`nodes` must be a dict"),
    ],
)
def test_from_tables_invalid_input_raises(nodes, edges, message):
    with pytest.raises(nl.InputError, match=message):
        nl.Graph.from_tables(nodes, edges)


@pytest.mark.parametrize("seed", range(5))
def test_select_edge_rows_equals_graph_of_those_rows(seed):
    rng = np.random.default_rng(seed)
    tables = [pl.DataFrame(rng.integers(1, 6, (30, 3)), ["source", "target", "weight"]) for _ in range(2)]
    mask = rng.random(30) < 0.5
    nodes = {"a": range(1, 6), "b": range(1, 6)}
    graphs = [
        nl.Graph.from_tables(nodes, {("a", "b"): first, ("b", "b"): tables[1]}, directed=seed % 2 == 0)
        for first in (tables[0], tables[0].filter(mask))
    ]
    assert graphs[0].select_edge_rows({"a_b": mask}).to_edges().equals(graphs[1].to_edges())


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_iter_edge_stores_of_plain_edge_list_restores_every_row(directed, weighted):
    rows = np.random.default_rng(0).integers(1, 6, (40, 3))
    rows[:, :2] = rows[:, :2] if directed else np.sort(rows[:, :2])
    rows = rows if weighted else rows[:, :2]
    graph = nl.Graph.from_edges(rows, nodes=range(1, 6), directed=directed)
    (store,) = graph.iter_edge_stores()
    actual = np.column_stack([store.sources + 1, store.targets + 1, *([store.weights] if weighted else [])])
    assert graph.edge_stores == ()
    assert Counter(map(tuple, actual.tolist())) == Counter(map(tuple, rows.tolist()))


def test_save_and_read_keeps_stores(tmp_path):
    graph = build_graph()
    graph.save(tmp_path / "typed.nodeloom")
    saved = nl.read(tmp_path / "typed.nodeloom")
    assert hash_content(saved) == hash_content(graph) != hash_content(build_graph(ignore="age"))
    assert saved.node_data.label.equals(graph.node_data.label)
    assert saved.get_edge_store("rated").times.tolist() == [4, 3, 2, 1]


def test_info_of_directed_typed_graph_counts_each_edge_once():
    record = nl.info(build_graph(directed=True))
    assert record["edges"] == len(LISTED_ARCS)
    assert record["relations"] == Counter(name for _, name, _ in LISTED_ARCS)
    assert record["degree"] == nl.info(build_graph())["degree"]


def test_build_id_frame_of_one_type_keeps_integer_ids():
    assert build_graph().build_id_frame([3, 4]).rows() == [("movie", 1), ("movie", 2)]


def test_from_tables_prefers_keys_to_columns_named_like_endpoints():
    views = pl.DataFrame({"start": [1], "end": [2], "user_id": [3], "movie_id": [1]})
    graph = nl.Graph.from_tables(edges={("user", "viewed", "movie"): views})
    assert graph.to_edges(edge_type="viewed", features=True).to_dicts() == [
        {"source": 3, "target": 1, "start": 1, "end": 2}
    ]


@pytest.mark.parametrize("name", ["class_id", "target", "split"])
def test_from_tables_foreign_key_named_like_a_role_is_only_a_key(name):
    pupils = pl.DataFrame({"id": [1, 2], name: [7, 7], "age": [8, 9]})
    graph = nl.Graph.from_tables({"pupil": {"table": pupils, "foreign_keys": {name: "room"}}, "room": [7]})
    assert graph.num_edges == 2
    assert graph.to_nodes(node_type="pupil").columns == ["id", "age"]


@pytest.mark.parametrize("keys", [[("user", "rated", "film")], [("user", "saw", "movie"), ("usr", "rated", "movie")]])
def test_from_tables_misnamed_type_raises(keys):
    with pytest.raises(nl.InputError, match=r"'rated' name the unknown node type '(film|usr)'.*'(movie|user)'"):
        nl.Graph.from_tables({"user": USERS, "movie": MOVIES}, {key: [(1, 1)] for key in keys})


def test_relations_beside_edge_type_without_rows_keeps_types():
    edges = {("user", "rated", "movie"): RATINGS, ("user", "follows", "user"): []}
    graph = nl.Graph.from_tables({"user": USERS, "movie": MOVIES}, edges)
    table = nl.relations(graph, nl.DistMult(epochs=1), triples=[(2, "rated", None)], seed=0, quiet=True).table
    assert table.select("source", "relation", "target").rows() == [(2, "rated", 2)]
