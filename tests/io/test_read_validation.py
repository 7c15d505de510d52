"""Inputs that could be misread as a different graph. Each is read correctly or rejected."""

import bz2
import lzma
import re
import tempfile
import zipfile
from decimal import Decimal

import networkx as nx
import pandas as pd
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.config.errors import InputError
from nodeloom.io.output import check_writable, write_table
from nodeloom.io.queries import read_pairs, read_triples

PATH_EDGES = [("a", "b"), ("b", "c")]
NUMERIC_EDGES = [("1", "2"), ("2", "3")]
PATH_TABLE = "source,target\n1,2\n2,3\n3,4\n4,5\n"


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("| source | target |\n|:--|---:|\n| a | b |\n| b | c |\n", PATH_EDGES),
        ("source  target\n------  ------\na       b\nb       c\n", PATH_EDGES),
        (" source | target \n--------+--------\n a | b\n b | c\n(2 rows)\n", PATH_EDGES),
        ("+---+---+\n| source | target |\n+---+---+\n| a | b |\n| b | c |\n+---+---+\n2 rows in set\n", PATH_EDGES),
        ("source,target\na,--\n--,--\n", [("a", "--"), ("--", "--")]),
        ('"from" "to"\n"1" "a" "b"\n"2" "b" "c"\n', PATH_EDGES),
        ('"V1"\t"V2"\n"7"\t1\t2\n"9"\t2\t3\n', NUMERIC_EDGES),
        (",0,1\n0,1,2\n1,2,3\n", NUMERIC_EDGES),
        ("0,1,2\na,b,0.5\n", [("a", "b", 0.5)]),
        ("u,v\na,b\nb,c\n", PATH_EDGES),
        ("u,v\nv,w\n", [("u", "v"), ("v", "w")]),
        ("1,2\n#8,9\n# 8,9\n2,3\n", NUMERIC_EDGES),
        ("source,target\na,b\n# added by Ann, in May\nb,c\n", PATH_EDGES),
        ("1,2 # checked\n2,3\n", NUMERIC_EDGES),
        ("1 2  # checked twice\n2 3\n", NUMERIC_EDGES),
        ("source,target\n1,Flat 2 # B\n", [("1", "Flat 2 # B")]),
        ("a;b;{}\nb;c;{'weight': 2}\n", [("a", "b", 1), ("b", "c", 2)]),
    ],
)
def test_read_rules_comments_and_row_names_are_skipped(write_file, text, edges):
    assert nl.read(write_file(text)).to_edges().rows() == edges


def test_read_rules_comments_and_rounded_ids_appear_in_account(write_file):
    account = nl.read(write_file("source,target\n--,--\n1,2 # why\n1.23457E+11,2\n(2 rows)\n")).account
    assert re.search(r"1 comment after a row.*rule on line 2.*footer on line 5.*rounded.*1\.23457E\+11", account)


def test_read_direction_in_any_leading_comment_is_used(write_file):
    assert nl.read(write_file("# Nodes: 2\n# Directed graph\n1 2\n")).directed


@pytest.mark.parametrize(("name", "compress"), [("g.adjlist.bz2", bz2.compress), ("g.adjlist.xz", lzma.compress)])
def test_read_compressed_file_uses_inner_extension(write_file, name, compress):
    assert nl.read(write_file(compress(b"1 2 3\n4 2 3\n"), name)).num_edges == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.txt", "(1, 2)\n(2, 3)\n", "line 1.*brackets"),
        ("g.csv", "V1,V2,V3,V4\n0,1,1,0\n1,0,0,1\n1,0,0,1\n0,1,1,0\n", "adjacency matrix"),
        ("g.adj", "0 1 0\n1 0 1\n0 1 0\n", "adjacency matrix"),
        ("g.adjlist", 'a "b c"\n', "line 1.*quotes"),
        ("g.graph", "4 4\n2 3\n1 4\n1 4\n2 3\n", '`format="text"`'),
        ("g.tgf", "1 a\n2 b\n#\n1 2\n", '`format="text"`'),
        ("g.xls", b"\xd0\xcf\x11\xe0" + bytes(508), r"Save it again as \.xlsx"),
    ],
)
def test_read_other_format_resembling_edge_list_raises(write_file, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        nl.read(write_file(content, name))


@pytest.mark.parametrize(
    "text",
    [
        "label,user\n1,4\n2,3\n",
        "| user | label |\n|--|--|\n| 4 | 1 |\n| 3 | 2 |\n",
        '"age" "label"\n"4" 30 1\n"3" 40 2\n',
    ],
)
def test_read_node_table_without_id_name_uses_first_unassigned_column(write_file, text):
    nodes = nl.read(write_file(PATH_TABLE), write_file(text, "nodes.txt")).to_nodes()
    assert nodes.select("id", "label").rows()[:2] == [("4", "1"), ("3", "2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",user,label\n0,4,x\n1,3,y\n2,2,x\n3,1,y\n", "'user' matches.*the name id"),
        ('"","paper","label"\n"1",2,"x"\n"2",1,"y"\n', "'paper' matches"),
        ("id,name\nx,1\ny,2\n", "'name' matches"),
        ("label\n1\n2\n", "Add a column named id"),
        ("age,label\n1,x\n1,y\n", "line 3.*set `id` if the ids are not in 'age'"),
        ("id,label\n1,x\nid,label\n2,y\n", "line 3.*header"),
        ("id\n0\n1\n2\n3\n4\n", "off by one.*a row for '5'"),
    ],
)
def test_read_mismatched_node_table_raises(write_file, text, message):
    with pytest.raises(InputError, match=f"nodes.txt.*{message}"):
        nl.read(write_file(PATH_TABLE), write_file(text, "nodes.txt"))


def test_read_off_by_one_ids_raise(write_file):
    matrix = write_file("%%MatrixMarket matrix coordinate pattern general\n5 5 1\n1 2\n", "g.mtx")
    with pytest.raises(InputError, match="off by one"):
        nl.read(matrix, write_file("id\n0\n1\n2\n3\n4\n", "nodes.txt"))
    edges = pl.DataFrame({"source": range(5), "target": range(5, 10), "graph": range(5)})
    with pytest.raises(InputError, match="graphs seem to be off by one"):
        nl.Graph.from_edges(edges, graphs=pl.DataFrame({"graph": range(1, 6)}))
    assert nl.read(write_file(PATH_TABLE), write_file("id\n0\n1\n2\n3\n4\n5\n", "nodes.txt")).num_isolated == 1


def test_read_dots_in_semicolon_file_parse_unless_ambiguous(write_file):
    def read_targets(cells):
        rows = "".join(f"{number};{cell}\n" for number, cell in enumerate(cells.split(), 1))
        return (
            nl.read(write_file(PATH_TABLE), write_file(f"id;target\n{rows}", "nodes.txt"))
            .node_data.target.drop_nulls()
            .to_list()
        )

    assert read_targets("12 1.000 0.500") == [12, 1, 0.5]
    assert read_targets("12 1.000 2,5") == [12, 1000, 2.5]
    for cells in ("12 1.000 2.500", "12 1.000 NA"):
        with pytest.raises(InputError, match=r"line 3.*thousands or decimals"):
            read_targets(cells)


def test_from_edges_pandas_index_supplies_ids():
    grouped = pd.DataFrame({"source": [1], "target": [2], "a": [7], "b": [8]}).set_index(["source", "target"])
    assert nl.Graph.from_edges(grouped).to_edges(features=True).rows() == [(1, 2, 7, 8)]
    for first in ({}, {"size": [0.5, 1, 2]}, {"floor": [1, 1, 1]}):
        nodes = pd.DataFrame(first | {"label": [1, 0, 2]}, index=[2, 1, 0])
        actual = nl.Graph.from_edges([(0, 1), (1, 2)], nodes=nodes).to_nodes()
        assert actual.select("id", "label").rows() == [(2, 1), (1, 0), (0, 2)]


@pytest.mark.parametrize("levels", [["graph"], ["graph", "id"]])
def test_from_edges_named_index_levels_are_kept(levels):
    nodes = pd.DataFrame({"graph": [5, 5], "id": [1, 0], "label": ["x", "y"]}).set_index(levels)
    assert nl.Graph.from_edges([(0, 1)], nodes=nodes).to_nodes().rows() == [(1, 5, "x"), (0, 5, "y")]


def test_read_id_column_after_label_or_named_target_is_found(write_file):
    nodes = pd.DataFrame({"label": ["x", "y"], "user": [1, 0]})
    assert nl.Graph.from_edges([(0, 1)], nodes=nodes).to_nodes().rows() == [(1, "x"), (0, "y")]
    proteins = write_file("target,family\n" + "".join(f"{name},kinase\n" for name in "abcdefghij"), "nodes.txt")
    assert nl.read(write_file("a,b\nb,c\n"), proteins).ids.to_list() == list("abcdefghij")


def test_from_edges_unusual_objects_convert_or_raise():
    levels = pd.DataFrame([[1, 2]], columns=pd.MultiIndex.from_product([["edge"], ["target", "source"]]))
    assert nl.Graph.from_edges(levels, directed=True).to_edges().rows() == [(2, 1)]
    assert nl.Graph.from_edges([("a", "b", Decimal("1.5"))]).to_edges().rows() == [("a", "b", 1.5)]
    with pytest.raises(InputError, match="not dict"):
        nl.Graph.from_edges(PATH_EDGES, nodes={"a": "a label that would be lost"})
    with pytest.raises(InputError, match="Unicode"):
        nl.Graph.from_edges([("a\udc80", "b")])
    frame = nx.to_pandas_adjacency(nx.path_graph("abcd"))
    with pytest.raises(InputError, match="from_scipy"):
        nl.Graph.from_edges(frame)
    assert nl.Graph.from_scipy(frame, nodes=frame.index).to_edges().rows() == [*PATH_EDGES, ("c", "d")]


def test_read_queries_invalid_table_raises_with_applicable_hint(write_file):
    graph = nl.read(write_file("H,T,R\na,b,likes\nb,c,likes\n"), triples=True)
    with pytest.raises(InputError, match=r"line 1.*If this row is a header"):
        read_pairs(write_file("x,y\na,b\n", "pairs.txt"), graph)
    with pytest.raises(InputError, match="the columns source,relation,target"):
        read_triples(write_file("a,likes\n", "triples.txt"), graph)


def test_read_workbook_keeps_time_text_and_rejects_distant_cell(tmp_path):
    write_table(pl.DataFrame({"source": ["at 00:00:00"], "target": ["at"]}), tmp_path / "a.xlsx")
    assert nl.read(tmp_path / "a.xlsx").ids.to_list() == ["at 00:00:00", "at"]
    with zipfile.ZipFile(tmp_path / "a.xlsx") as original, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as modified:
        for name in original.namelist():
            modified.writestr(name, original.read(name).replace(b'r="B2"', b'r="xfd1048576"'))
    with pytest.raises(InputError, match="stray cells"):
        nl.read(tmp_path / "b.xlsx")


def test_check_writable_exceeded_quota_raises(tmp_path, monkeypatch):
    def raise_quota_error(**_):
        raise OSError(122, "Disk quota exceeded")

    check_writable(tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_quota_error)
    with pytest.raises(InputError, match=r"out\.csv: Disk quota"):
        check_writable(tmp_path / "out.csv")


def test_read_triples_empty_tab_cells_are_null_unless_padding(write_file):
    graph = nl.read(write_file("1\t6\t2\n2\t6\t3\n"), triples=True)
    for text, expected in ("1\t6\t\n", [("1", "6", None)]), ("\t6\t2\n1\t\t2\n", [(None, "6", "2"), ("1", None, "2")]):
        assert pl.DataFrame(read_triples(write_file(text, "queries.txt"), graph).columns).rows() == expected
    for padded in "1\t\t2\n2\t\t3\n", "1\t2\t\n2\t3\t\n":
        assert nl.read(write_file(padded)).to_edges().rows() == NUMERIC_EDGES


@pytest.mark.parametrize("name", ["v.csv", "v.parquet", "v.jsonl", "v.xlsx"])
def test_embedding_load_graph_column_supplies_ids(tmp_path, name):
    write_table(pl.DataFrame({"graph": ["007", "7"], "dim_0": [1.0, 2.0]}), tmp_path / name)
    assert nl.Embedding.load(tmp_path / name)["7"].tolist() == [2.0]


def test_read_overlapping_user_and_item_ids_follow_bipartite_option(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("userId,movieId\n1,2\n2,1\n3,1\n")
    assert nl.read(path, bipartite=False).num_edges == 2
    for graph in nl.read(path, bipartite=True), nl.Graph.from_edges(pl.read_csv(path), bipartite=True):
        assert graph.ids.to_list() == ["left:1", "right:2", "left:2", "right:1", "left:3"]
        assert read_pairs([("3", "2"), ("right:1", "left:1")], graph).tolist() == [[4, 1], [3, 0]]
    path.write_text("userId,movieId\nann,2\nbob,1\n")
    assert nl.read(path).num_nodes == 4


def test_read_blank_smiles_column_reports_molecules(tmp_path):
    pytest.importorskip("rdkit")
    (tmp_path / "molecules.csv").write_text("name,smiles,label\na,,1\nb,,0\n")
    with pytest.raises(nl.InputError, match="SMILES"):
        nl.read(tmp_path / "molecules.csv")
