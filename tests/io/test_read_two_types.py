"""A single edge table between two kinds of node."""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import nodeloom as nl

ROWS = "1,2,4,10\n2,1,3,11\n3,1,5,12\n"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_texts(edges, nodes=None, **options):
    Path("edges.txt").write_text(edges)
    Path("nodes.txt").write_text(nodes or "")
    return nl.read("edges.txt", nodes and "nodes.txt", **options)


def format_rows(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def sample_pairs(source_count, target_count, seed=0):
    keys = np.random.default_rng(seed).choice(source_count * target_count, 400, replace=False)
    return np.column_stack([keys // target_count + 1, keys % target_count + 1])


@pytest.mark.parametrize(
    ("header", "types"),
    [
        ("user_id,item_id,rating,timestamp", ["user", "item"]),
        ("userId,movieId,mood,page_count", ["user", "movie"]),
        ("user_id:token,item_id:token,rating:float,timestamp:float", ["user", "item"]),
        (":START_ID(Baker),:END_ID(Loaf),count,time", ["Baker", "Loaf"]),
    ],
)
def test_read_declared_kinds_with_colliding_ids_gives_two_types(header, types):
    graph = read_texts(f"{header}\n{ROWS}")
    assert graph.build_id_frame().rows() == [*((types[0], i) for i in "123"), *((types[1], i) for i in "21")]
    assert graph.num_edges == 3
    assert read_texts(f"{header}\n{ROWS}", bipartite=True).ids[:2].to_list() == ["left:1", "right:2"]
    assert read_texts(f"{header}\n{ROWS}", bipartite=False).ids.to_list() == ["1", "2", "3"]


@pytest.mark.parametrize("text", ["user_id,item_id\nann,2\nbob,1\n", "user_id,friend_id\nann,2\n2,bob\nbob,1\n"])
def test_read_without_two_colliding_kinds_keeps_ids(text):
    assert read_texts(text).build_id_frame().rows() == [("ann",), ("2",), ("bob",), ("1",)]


def test_read_node_table_named_after_one_type_describes_that_type():
    edges = f"user_id,item_id,rating,timestamp\n{ROWS}"
    graph = read_texts(edges, "user_id,name,label\n2,b,y\n1,a,x\n")
    labels = dict(zip(graph.ids, graph.node_data.label, strict=True))
    assert labels == {"user:2": "y", "user:1": "x", "user:3": None, "item:2": None, "item:1": None}
    with pytest.raises(nl.InputError, match=r"is an id in both.*`bipartite=True`"):
        read_texts(edges, "id,label\n1,x\n2,y\n")


@pytest.mark.parametrize("sizes", [(30, 80), (80, 30), (40, 40)])
def test_read_headerless_ratings_with_colliding_ids_requires_bipartite_option(sizes):
    text = format_rows(np.c_[sample_pairs(*sizes), np.resize([5, 4, 3, 4, 1], 400)])
    with pytest.raises(nl.InputError, match=r"look like user, item and rating.*`bipartite=True`"):
        read_texts(text)
    assert read_texts(text, bipartite=True).num_edges == 400


def test_read_headerless_weighted_graph_needs_no_bipartite_option():
    karate = nx.karate_club_graph()
    pairs = sample_pairs(40, 40)
    for rows, node_count in [
        (np.array(list(karate.edges(data="weight"))) + [1, 1, 0], 34),  # noqa: RUF005
        (np.c_[pairs, np.arange(len(pairs)) % 5 + 1], 40),
    ]:
        assert read_texts(format_rows(rows)).num_nodes == node_count


def test_read_unknown_kinds_with_separate_numberings_requires_bipartite_option():
    rows = format_rows(sample_pairs(80, 10))
    with pytest.raises(nl.InputError, match=r"numbered separately.*`bipartite=True`"):
        read_texts(f"student_id\tteacher_id\n{rows}")
    assert read_texts(f"employee_id\tmanager_id\n{rows}").num_nodes == read_texts(rows).num_nodes


@pytest.mark.parametrize("header", ["order_id,product_id,n,t", "gene_id,disease_id,n,t", "user,item,event_type,time"])
def test_read_known_kinds_with_colliding_ids_gives_two_types(header):
    assert [len(store.ids) for store in read_texts(f"{header}\n{ROWS}").node_stores] == [3, 2]


def test_read_synonymous_kinds_keeps_one_id_space():
    assert read_texts("paper_id,article_id\n1,2\n2,3\n").ids.to_list() == ["1", "2", "3"]


def test_links_on_two_kinds_without_colliding_ids_suggests_only_for_sources():
    read_texts("user_id,item_id\nu1,a\nu1,b\nu2,b\nu2,c\nu3,c\n").save("graph.nodeloom")
    graph = nl.read("graph.nodeloom")
    assert graph.build_id_frame().columns == ["id"]
    result = nl.links(graph, top=5, seed=0, quiet=True)
    for table in result.table, result.model.predict(graph, top=5).table:
        assert sorted(table.select("source", "target").rows()) == [("u1", "c"), ("u2", "a"), ("u3", "a"), ("u3", "b")]


def test_read_node_table_named_after_a_type_describes_it():
    Path("ratings.csv").write_text(f"user_id,movie_id,rating,time\n{ROWS}")
    Path("movies.csv").write_text("id,label\n1,drama\n2,comedy\n")
    assert nl.read("ratings.csv", "movies.csv").labeled_type == "movie"


def test_predict_with_typed_model_on_rows_without_colliding_ids_keeps_types():
    model = nl.embed(read_texts("user_id,item_id,weight\n1,1,2\n1,2,1\n2,3,1\n"), "deepwalk", seed=0, quiet=True).model
    expected = model.predict(nl.read("edges.txt"))
    actual = model.predict(read_texts("user_id,item_id,weight\n1,2,1\n"))
    np.testing.assert_array_equal(actual["item:2"], expected["item:2"])
