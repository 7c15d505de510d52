"""Labels, splits and features are aligned with the nodes."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.io.reader import read
from nodeloom.tasks.info import info

PATH_EDGES = [("a", "b"), ("b", "c")]
MATRIX = np.array([[1.0, 0], [0, 2], [3, 4]])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.csv").write_text("source,target\na,b\nb,c\n")
    (tmp_path / "nodes.csv").write_text("id\nc\na\nb\n")


@pytest.fixture
def read_with_nodes(tmp_path):
    def read_graph(text, **options):
        (tmp_path / "nodes.csv").write_text(text, "utf-8")
        return read("edges.csv", "nodes.csv", **options)

    return read_graph


def list_roles(graph, table="nodes"):
    return [column.role for column in graph.columns if column.table == table]


def test_node_data_no_attributes_is_empty():
    graph = Graph.from_edges(PATH_EDGES)
    data = graph.node_data
    assert (data.label, data.target, data.split, data.graph, data.matrix, *graph.edge_stores) == (None,) * 5
    assert data.features.columns == []


def test_node_data_unlisted_nodes_have_missing_values(read_with_nodes):
    graph = read_with_nodes(
        "Node ID;Class;TARGET;Split;graph_id;age\nc;NA;1,5;Train;g;3\nz;;n/a;;g;4\nb;x|y;2;dev;h;5\n"
    )
    data = graph.node_data
    assert graph.ids.to_list() == ["c", "z", "b", "a"]
    assert data.label.to_list() == ["NA", None, "x|y", None]
    assert data.target.to_list() == [1.5, None, 2, None]
    assert data.split.to_list() == ["train", None, "val", None]
    assert data.graph.to_list() == ["g", "g", "h", None]
    assert [column.to_list() for column in data.features.columns] == [["3", "4", "5", None]]
    assert "label = 'Class', target = 'TARGET', split = 'Split', graph = 'graph_id'; features: 'age'" in graph.account


@settings(max_examples=25)
@given(st.permutations(range(6)), st.integers(1, 6), st.sampled_from([np.array, sparse.coo_matrix]))
def test_node_data_permuted_rows_join_by_id(order, listed_count, matrix_type):
    ids = order[:listed_count]
    nodes = pl.DataFrame({"label": [f"c{node}" for node in ids], "id": ids, "size": [10 * node for node in ids]})
    graph = Graph.from_edges([(3, 1), (5, 0), (4, 2)], nodes=nodes, features=matrix_type([[node + 1] for node in ids]))
    data = graph.node_data
    matrix = np.nan_to_num(data.matrix) if matrix_type is np.array else data.matrix.toarray()
    actual = zip(data.label, data.features.columns[0], matrix[:, 0], strict=True)
    assert list(actual) == [(f"c{node}", 10 * node, node + 1) if node in ids else (None, None, 0) for node in graph.ids]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Id,Label,class\na,Al,x\nb,Bo,x\nc,Cy,y\n", {}, ["id", None, "label"]),
        ("id,label,class\na,x,x\nb,y,x\nc,z,y\n", {}, ["id", "label", None]),
        ("id,label,target,team\na,x,1,p\n", {"label": "TEAM"}, ["id", None, None, "label"]),
        ("id,label,price\na,x,1.5\n", {"label": "price"}, ["id", None, "target"]),
        ("id,label,target\na,x,1\n", {"label": "target"}, ["id", None, "target"]),
        ("a,1,5\nb,2,6\n", {"label": "2"}, ["id", "label", "feature"]),
        ("who,team\na,x\n", {"label": "team"}, ["id", "label"]),
        ("id,x,y\na,1,2\n", {}, ["id", "feature", "feature"]),
        ("id,x1,y\na,1,2\n", {}, ["id", "feature", "label"]),
        ("id,set,stage\na,train,IV\n", {}, ["id", "split", "feature"]),
        ("id,stage,is_dev\na,test,1\n", {}, ["id", "feature", "feature"]),
        (",Unnamed: 0,id,age,\n0,0,a,3,\n", {}, [None, None, "id", "feature", None]),
    ],
)
def test_infer_node_roles_by_header_assigns_expected_roles(read_with_nodes, text, options, expected):
    assert list_roles(read_with_nodes(text, **options)) == expected


@pytest.mark.parametrize(
    ("name", "values", "label", "role"),
    [
        ("age", np.arange(200) % 70, "age", "target"),
        ("floor", np.arange(200) % 30, "floor", "label"),
        ("label", np.arange(200) % 70, None, "label"),
        ("label", np.arange(200) / 7, None, "target"),
        ("label", np.arange(200), None, None),
        ("label", ["x", "y"] + [None] * 198, None, "label"),
        ("label", [f"{node // 20}|{node % 20}" for node in range(200)], None, "label"),
    ],
)
def test_infer_node_roles_by_values_distinguishes_label_from_target(name, values, label, role):
    nodes = pl.DataFrame({"id": range(200), name: values})
    assert list_roles(Graph.from_edges([(0, 1)], nodes=nodes, label=label)) == ["id", role]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["source", "target", None, "label", "weight", "graph", "time"]),
        ({"unweighted": True}, ["source", "target", None, "label", None, "graph", "time"]),
    ],
)
def test_infer_edge_roles_role_names_are_not_features(options, expected):
    edges = pl.DataFrame([[1] * 7], ["Source", "Target", "Id", "Label", "Weight", "graph", "time"], orient="row")
    assert list_roles(Graph.from_edges(edges, **options), "edges") == expected
    assert Graph.from_edges([(1, 2, 1999)], unweighted=True).edge_stores == ()


def test_split_mask_columns_give_split_names(read_with_nodes):
    data = read_with_nodes("id,train_mask,val_mask,is_test\na,True,0,no\nb,False,0,yes\nc,False,0,no\n").node_data
    assert (data.split.to_list(), data.features.columns) == (["train", "test", None], [])


@pytest.mark.parametrize(
    ("text", "member", "message"),
    [
        ("id,split\na,train\n\nb,tset\n", "split", "line 4.*'tset'.*train, val or test"),
        ("id,target\na,1\nb,high\n", "target", "line 3.*'high'"),
        ('id,target\na,"1,234"\n', "target", "line 2.*1234 or 1.234"),
        ("id,train_mask,test_mask\na,1,1\n", "split", "line 2.*more than one"),
    ],
)
def test_node_data_invalid_cell_raises_only_on_access(read_with_nodes, text, member, message):
    graph = read_with_nodes(text)
    assert info(graph)["nodes"] == 3
    with pytest.raises(InputError, match=f"nodes.csv, {message}"):
        getattr(graph.node_data, member)


@pytest.mark.parametrize(
    ("nodes", "label", "message"),
    [(None, "team", "`nodes`"), ("nodes.csv", "team", "names no column"), ("nodes.csv", "id", "column of ids")],
)
def test_read_invalid_label_option_raises_input_error(nodes, label, message):
    with pytest.raises(InputError, match=message):
        read("edges.csv", nodes, label=label)


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame, lambda data: pd.DataFrame(data).set_index("id")])
@pytest.mark.parametrize(
    ("labels", "expected"), [([1.0, np.nan], ["1", None]), ([["x", "y"], []], ["x|y", None]), (["", "x"], [None, "x"])]
)
def test_label_from_frame_is_text(frame, labels, expected):
    graph = Graph.from_edges(PATH_EDGES, nodes=frame({"id": ["b", "a"], "label": labels}))
    assert graph.node_data.label.to_list() == [*expected, None]


def save_to_bytes(save, *args, **arrays):
    file = io.BytesIO()
    save(file, *args, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        save_to_bytes(np.save, MATRIX),
        save_to_bytes(np.save, np.asfortranarray(MATRIX, ">i2")),
        save_to_bytes(np.savez_compressed, x=MATRIX.astype(np.float16)),
        save_to_bytes(sparse.save_npz, sparse.csr_matrix(MATRIX)),
        save_to_bytes(sparse.save_npz, sparse.coo_array(MATRIX.astype(np.uint8))),
    ],
    ids=range(5),
)
def test_read_matrix_file_gives_feature_matrix(tmp_path, content):
    (tmp_path / "x.npz").write_bytes(content)
    graph = read("edges.csv", "nodes.csv", "x.npz")
    assert np.array_equal(sparse.csr_array(graph.node_data.matrix).toarray(), MATRIX)
    assert "2 feature columns in x.npz" in graph.account
    assert info(graph)["features"] == {"matrix_columns": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (save_to_bytes(np.save, MATRIX[:2, :1]), "2 rows, but nodes.csv lists 3"),
        (save_to_bytes(np.save, MATRIX.T), "Transpose"),
        (save_to_bytes(np.save, np.zeros((3, 2, 2))), "shape"),
        (save_to_bytes(np.save, np.array(["a", "b", "c"])), "must hold numbers"),
        (save_to_bytes(np.save, np.array([{}, {}, {}])), "more than plain numbers"),
        (save_to_bytes(np.save, np.where(MATRIX == 3, -np.inf, MATRIX)), "row 3: column 1 is infinite"),
        (save_to_bytes(sparse.save_npz, sparse.csr_array(np.where(MATRIX == 2, np.inf, MATRIX))), "row 2: column 2"),
        (save_to_bytes(np.savez, x=MATRIX, y=MATRIX), r"one array, not \['x', 'y'\]"),
        (save_to_bytes(np.savez, format="csr", shape=[3, 2], data=[1], indices=[9], indptr=[0, 1, 1, 1]), "damaged"),
        (save_to_bytes(np.save, MATRIX)[:-5], "damaged"),
        (save_to_bytes(np.savez, MATRIX)[:-30], "damaged"),
        (b"id,age\na,1\n", "(--nodes|`nodes`) table"),
    ],
    ids=range(12),
)
def test_read_invalid_matrix_file_raises_input_error(tmp_path, content, message):
    (tmp_path / "x.npz").write_bytes(content)
    with pytest.raises(InputError, match=f"x.npz.*{message}"):
        read("edges.csv", "nodes.csv", "x.npz")


def test_from_edges_features_without_nodes_require_row_index_ids():
    graph = Graph.from_edges([(2, 0)], features=MATRIX)
    assert graph.ids.to_list() == [0, 1, 2]
    assert np.array_equal(graph.node_data.matrix, MATRIX)
    for edges in (PATH_EDGES, [(1, 2), (2, 3)], [("0", "1")]):
        with pytest.raises(InputError, match="`nodes`"):
            Graph.from_edges(edges, features=MATRIX)
