"""Ignored columns, repeated rows, and cells that hold vectors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.features import Preparation
from nodeloom.features.encoders import OneHotEncoder, TableEncoder

EDGES = "source,target,weight,type,cost\na,b,1,x,5\nb,c,2,y,6\n"
NODES = "id,graph,target,split,Leak,size\na,g,1.5,bad,1,3\nb,g,2.5,bad,2,4\nc,g,3.5,bad,3,5\n"
GRAPHS = "graph,label,assay\ng,x,1\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_texts(edges=EDGES, nodes=None, graphs=None, **options):
    texts = {name: text for name, text in {"edges": edges, "nodes": nodes, "graphs": graphs}.items() if text}
    for name, text in texts.items():
        Path(f"{name}.txt").write_text(text)
    return nl.read(**{name: f"{name}.txt" for name in texts}, **options)


def list_unused(graph):
    return [column.name for column in graph.columns if column.role is None]


def test_read_ignore_leaves_out_features_and_roles_in_every_table():
    graph = read_texts(EDGES, NODES, GRAPHS, ignore=["weight", "type", "cost", "target", "split", "leak", "assay"])
    assert list_unused(graph) == ["weight", "type", "cost", "target", "split", "Leak", "assay"]
    assert (graph.weights, graph.relations, graph.node_data.split, graph.edge_stores) == (None, None, None, ())
    assert (graph.node_data.features.names, graph.graph_data.features.names) == (["size"], [])


def test_read_ignore_takes_the_position_of_an_unnamed_column():
    assert read_texts("1 2 5\n2 3 6\n", ignore=3).weights is None


@pytest.mark.parametrize(
    ("name", "message"), [("lek", "no column.*'Leak'"), ("source", "source column"), ("id", "id col")]
)
def test_read_ignore_without_effect_raises_input_error(name, message):
    with pytest.raises(nl.InputError, match=message):
        read_texts(EDGES, NODES, ignore=name)


def test_read_saved_graph_takes_ignore():
    read_texts(EDGES, NODES, GRAPHS, ignore="split").save("graph.nodeloom")
    graph = nl.read("graph.nodeloom", ignore=["cost", "Leak", "assay"])
    assert (list_unused(graph), graph.edge_stores[0].attributes.columns) == (["cost", "split", "Leak", "assay"], [])
    with pytest.raises(nl.InputError, match="weight column"):
        nl.read("graph.nodeloom", ignore="weight")


def test_predict_remembers_ignore_and_does_not_require_the_column(capsys):
    read_texts(EDGES, NODES)
    line = "communities edges.txt --nodes nodes.txt --ignore type --ignore Leak --save model -o out.csv"
    assert run(line.split()) == 0
    capsys.readouterr()
    assert run(["predict", "model", "edges.txt", "-o", "out.csv"]) == 0
    assert "unused: 'type'" in capsys.readouterr().err


@pytest.mark.parametrize("nodes", ["id,kind\na,x\nb,\nb,\nc,y\na,x\n", ",id,kind\n0,a,x\n1,b,\n2,b,\n3,c,y\n4,a,x\n"])
def test_read_identical_node_rows_are_one_node(nodes):
    graph = read_texts(EDGES, nodes)
    assert graph.to_nodes().rows() == [("a", "x"), ("b", None), ("c", "y")]
    assert "2 repeated node rows merged" in graph.account


def test_read_identical_graph_rows_are_one_graph():
    assert read_texts(EDGES, NODES, GRAPHS + "g,x,1\n").graph_data.count == 1


def test_read_conflicting_node_rows_raise_input_error():
    with pytest.raises(nl.InputError, match=r"line 4.*'a' is already on line 2"):
        read_texts(EDGES, "id,kind\na,x\na,x\na,y\n")


@pytest.mark.parametrize("matrix_type", [np.array, sparse.csr_array])
def test_from_edges_repeated_rows_keep_the_matrix_aligned(matrix_type):
    def build_graph(values):
        nodes = pl.DataFrame({"id": list("abac"), "tags": [["x"], [], ["x"], None]})
        return nl.Graph.from_edges([("a", "b"), ("b", "c")], nodes=nodes, features=matrix_type(np.c_[values]))

    for values in [1, 2, 1, 3], [1, 2, 3]:
        assert build_graph(values).node_data.matrix.sum(axis=1).tolist() == [1, 2, 3]
    with pytest.raises(nl.InputError, match="already on"):
        build_graph([1, 2, 9, 3])


def read_cells(cells):
    return read_texts(EDGES, "id\tv\n" + "".join(f"{node}\t{cell}\n" for node, cell in zip("abc", cells, strict=True)))


@pytest.mark.parametrize(
    ("cells", "first_row"),
    [
        (["0,1,0", "1,0,0", ""], (0, 1, 0)),
        (["0.5,-1e-2", "1.5,2.0", "NA"], (0.5, -0.01)),
        (["1, 2", "3, 4", "5, 6"], (1, 2)),
        (["1,5", "2,25", "3,0"], (1.5,)),
        (["1,234,567", "2,345,678", "3,000,000"], (1234567,)),
        (["1,2,3", "4,5", "6"], ("1,2,3",)),
    ],
)
def test_read_comma_cells_are_vectors_unless_numbers_or_ragged(cells, first_row):
    assert read_cells(cells).to_nodes().drop("id").row(0) == first_row


def test_preparation_splits_cells_that_resemble_thousands_as_in_training():
    preparation = Preparation.fit(read_cells(["100,200,255", "0,0,7", "9,1,3"]))
    expected = preparation.nodes(read_cells(["100,200,255", "0,0,7", "9,1,3"]))[0]
    assert (preparation.nodes(read_cells(["100,200,255"] * 3)) == expected).all()


def test_preparation_of_release_0_2_still_encodes_comma_cells_as_categories():
    graph = read_cells(["1,0,0", "0,1,0", "1,0,0"])
    encoder = TableEncoder(one_hot_encoders=(OneHotEncoder("v", ("0,1,0", "1,0,0"), False, False),))
    assert replace(Preparation.fit(graph), node_encoder=encoder).nodes(graph).tolist() == [[0, 1], [1, 0], [0, 1]]


def test_read_saved_graph_ignores_an_edge_label():
    read_texts("source,target,label\na,b,1\nb,c,0\n").save("graph.nodeloom")
    assert nl.read("graph.nodeloom").edge_stores[0].data.label is not None
    assert nl.read("graph.nodeloom", ignore="label").edge_stores[0].data.label is None


def test_read_saved_graph_with_integer_ids_joins_a_node_file():
    nl.Graph.from_edges([(0, 1), (1, 2)], nodes=range(3)).save("graph.nodeloom")
    Path("nodes.csv").write_text("id,label\n2,x\n0,y\n")
    assert nl.read("graph.nodeloom", "nodes.csv").to_nodes().rows() == [("2", "x"), ("0", "y"), ("1", None)]
