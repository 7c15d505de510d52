"""Edge tables as databases, data frames and benchmark suites export them."""

import json
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import nodeloom as nl
from nodeloom.io import files

KARATE_EDGES = np.array(nx.karate_club_graph().edges)
NUMERIC_EDGES = [("1", "2"), ("2", "3")]
RATINGS = "1\t2\t4\t900000000\n2\t1\t3\t900000977\n3\t1\t5\t900001954\n"
STATEMENTS = """# made up
<urn:a> <urn:knows> <urn:b> .
<urn:a> <urn:name> "A \\" . <urn:c>"@en-GB .
_:n1 <urn:likes> _:n2. # a comment
<urn:b>\t<urn:age>\t"3"^^<urn:int> <urn:graph> .
<urn:b> <urn:knows> <urn:c#me> <urn:graph> .
"""
APOC_EXPORT = """"_id","_labels","id","name","_start","_end","_type","name"
"0",":Town","x","Aa",,,,
"1",":Port","y","Bb",,,,
"2",":Town","z","Cc",,,,
,,,,"0","1","ROAD","A1"
,,,,"1","0","RAIL","R1"
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_texts(edges, nodes=None, **options):
    Path("edges.txt").write_text(edges)
    Path("nodes.txt").write_text(nodes or "")
    return nl.read("edges.txt", nodes and "nodes.txt", **options)


@pytest.mark.parametrize(
    ("text", "options", "edges"),
    [
        # Typed names
        (":START_ID,weight:float,:END_ID,:TYPE\na,2.5,b,PAYS\n", {}, [("a", "b", 2.5, "PAYS")]),
        ("to:END_ID(City),from:START_ID(City),km:int\n2,1,7\n3,2,8\n", {}, NUMERIC_EDGES),
        ("~id,~from,~to,~label,weight:Double\ne1,a,b,pays,2\n", {}, [("a", "b", 2, "pays")]),
        ("head_id:token\trelation_id:token\ttail_id:token\na\tr\tb\n", {}, [("a", "b", "r")]),
        ("user_id:token\titem_id:token\trating:float\nann\tfilm\t4\n", {}, [("ann", "film")]),
        ("movieId,userId,rating,timestamp\n7,1,4,900000000\n", {}, [("1", "7")]),
        ("ex:a rdf:type xsd:string\nex:a rdf:type xsd:int\n", {"target": "2"}, [("ex:a", "rdf:type")]),
        # A header in a comment
        ("#Interaction ID\tGene Interactor A\tGene Interactor B\tScore\n91\t1\t2\t-\n57\t2\t3\t-\n", {}, NUMERIC_EDGES),
        ("#Interaction ID\tGene A\tGene B\n91\t1\t2\n57\t2\t3\n", {}, NUMERIC_EDGES),
        ("#ID(s) interactor A\tID(s) interactor B\tMethod\np:1\tp:2\tx\n", {}, [("p:1", "p:2")]),
        ("#key,left,right\n91,1,2\n57,2,3\n", {"header": True, "source": "2", "target": "3"}, NUMERIC_EDGES),
        ("# by Ann, May\nwho,whom\n1,2\n2,3\n", {"header": True}, NUMERIC_EDGES),
        ("#u\tv\tkm\n1\t2\t5\n", {}, [("1", "2", 5)]),
        # Separators of several characters
        ("1::0501::4::1300000001\n2::0502::3::1300000600\n", {}, [("1", "0501", 4), ("2", "0502", 3)]),
        ('source::target\n"a::b"::c, d\n', {"separator": "::"}, [("a::b", "c, d")]),
        ("1 -> 2\n2 -> 3\n", {"separator": "->"}, NUMERIC_EDGES),
        ("Gene::1\tGene::2\nGene::2\tGene::1\n", {}, [("Gene::1", "Gene::2")]),
        ("std::a std::b\nstd::b std::a\n", {}, [("std::a", "std::b")]),
        # Row counts and indices
        ("2\n1 2\n2 3\n", {}, NUMERIC_EDGES),
        ("4\n3\n1 2\n2 3\n3 4\n", {"header": True}, [*NUMERIC_EDGES, ("3", "4")]),
        ("2\n0 1 2\n1 2 0\n", {"relation": "3"}, [("0", "1", "2"), ("1", "2", "0")]),
        ("Unnamed: 0,left,right\n0,1,2\n1,2,3\n", {}, NUMERIC_EDGES),
        ("from,to\n99999,1e+05\n", {}, [("99999", "1e+05")]),
        # KONECT
        ("% sym positive\n2 1\n1 2\n2 1\n1 3\n", {}, [("2", "1", 3), ("1", "3", 1)]),
        ("% sym positive\n1 2 1 900000000\n2 1 1 900000001\n", {}, [("1", "2", 2)]),
        ("% asym positive\n1 2\n2 1\n1 2\n", {}, [("1", "2", 2), ("2", "1", 1)]),
        ("% sym positive\n1 2\n2 3\n", {}, NUMERIC_EDGES),
        ("% sym positive\n1 2\n2 1\n2 3\n", {"unweighted": True}, NUMERIC_EDGES),
        ("% sym unweighted\n1 2\n2 1\n2 3\n", {}, NUMERIC_EDGES),
    ],
)
def test_read_export_returns_edges(text, options, edges):
    assert read_texts(text, **options).to_edges().rows() == edges


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#Interaction ID\tleft\tright\n91\t1\t2\n57\t2\t3\n", "`source` and `target`"),
        ("buyer,seller,product\n1,2,3\n", "`source` and `target`"),
        ("2\n0 1 0\n2 3 1\n", '`relation="3"`'),
        ("3\n0 1\n2 3\n", "line 1.*not a full row"),
        ('"from","to"\n99999,1e+05\n100000,5\n', r"'1e\+05' and '100000'"),
        ("from,to\n1.2e+07,1\n1,12000000\n", r"'1.2e\+07' and '12000000'"),
        ("0 0 1 2\n1 1 3\n2 0 2 3 4\n", '`format="adjlist"`'),
        ("0\n1 1 3\n2 0 2\n", '`format="adjlist"`'),
        ("7,1,2,3\n8,2,4\n9,1,3,4\n", '`format="adjlist"`'),
        ("ann,tea,jam,ham\nbob,jam\n,\ncy,jam,tea\n", '`format="adjlist"`'),
        ("0 1 2 3 4 5\n1 2 3 4 5 6\n2 0 1 3 4 5\n", '`format="adjlist"`'),
        ("4,1,1,1\n1,1,0,0\n2,0,1,1\n3,0,1,0\n", "incidence matrix.*`header=True` and `bipartite=True`"),
        (STATEMENTS + "<urn:a> <urn:knows>\n", "line 7.*not an N-Triples statement"),
        (APOC_EXPORT + ',,,,"1",,"ROAD",\n', "line 7.*target.*blank"),
    ],
)
def test_read_ambiguous_export_raises_with_cause(text, message):
    with pytest.raises(nl.InputError, match=message):
        read_texts(text)


@pytest.mark.parametrize(
    "text", [RATINGS, RATINGS.replace("\t", "::"), "1,2,4.5,2005-09-06\n2,1,3.0,2005-09-07\n3,1,5.0,2005-09-08\n"]
)
def test_read_colliding_id_spaces_require_bipartite_option(text):
    with pytest.raises(nl.InputError, match=r"is an id in both.*`bipartite=True`"):
        read_texts(text)
    assert read_texts(text, bipartite=True).num_nodes == 5
    assert read_texts(text, bipartite=False).num_nodes == 3


@pytest.mark.parametrize("text", ["% asym posweighted\n" + RATINGS, RATINGS + "1\t2\t1\t900002000\n"])
def test_read_timed_contacts_have_one_id_space(text):
    assert read_texts(text).num_nodes == 3


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(KARATE_EDGES),
        pd.DataFrame(KARATE_EDGES, index=range(1, 79)),
        pd.DataFrame(KARATE_EDGES).sample(60, random_state=0),
        pd.DataFrame(KARATE_EDGES + np.array([100, 5000])),
        pd.DataFrame(np.char.add("n", KARATE_EDGES.astype(str))),
        pd.DataFrame(KARATE_EDGES).assign(weight=0.5),
    ],
)
def test_read_row_index_without_header_requires_source_option(frame):
    with pytest.raises(nl.InputError, match=r'number the rows. Pass `source="2"` and `target="3"`'):
        read_texts(frame.to_csv(header=False))
    assert read_texts(frame.to_csv(header=False), source="2", target="3").num_edges == len(frame)


@pytest.mark.parametrize("weights", [np.arange(40) % 3 + 1, np.arange(40) + 0.5])
@pytest.mark.parametrize("targets", [np.arange(2, 42), np.arange(40) // 2], ids=["path", "tree"])
def test_read_weighted_tree_has_no_row_index(targets, weights):
    frame = pd.DataFrame({"target": targets, "weight": weights}, index=range(1, 41))
    assert read_texts(frame.to_csv(header=False)).num_nodes == 41


def test_read_node_table_with_typed_names_or_double_colons_is_joined():
    graph = read_texts("1,2\n", "name:string,personId:ID(Person),:LABEL\nAnn,2,Admin\nBob,1,Guest\n")
    assert graph.to_nodes().select("id", "label").rows() == [("2", "Admin"), ("1", "Guest")]
    graph = read_texts("1,2\n", "2::Up, Up (1995)::Comedy|Drama\n1::It (1990)::Drama\n")
    assert graph.ids.to_list() == ["2", "1"]
    assert read_texts("source,target\nGene::1,Gene::2\n", "Gene::2\nGene::1\n").ids.to_list() == ["Gene::2", "Gene::1"]


@pytest.mark.parametrize("options", [{}, {"relation": "2"}, {"triples": True}])
def test_read_ntriples_skips_literals(options):
    graph = read_texts(STATEMENTS, **options)
    assert graph.to_edges().rows() == [
        ("<urn:a>", "<urn:b>", "<urn:knows>"),
        ("<urn:b>", "<urn:c#me>", "<urn:knows>"),
        ("_:n1", "_:n2", "<urn:likes>"),
    ]
    assert "2 statements with a literal object skipped" in graph.account


def test_read_apoc_export_returns_nodes_and_edges():
    graph = read_texts(APOC_EXPORT)
    assert graph.to_edges().rows() == [("0", "1", "ROAD"), ("1", "0", "RAIL")]
    assert graph.node_data.label.to_list() == [":Town", ":Port", ":Town"]


def test_read_apoc_json_lines_returns_nodes_and_edges():
    nodes = [{"type": "node", "id": id, "labels": ["Town"], "properties": {"size": 3}} for id in "012"]
    edge = {"type": "relationship", "id": "0", "label": "ROAD", "properties": {"weight": 2.5}}
    edge |= {"start": {"id": "0", "labels": ["Town"]}, "end": {"id": "1", "labels": ["Town"]}}
    graph = read_texts("\n".join(map(json.dumps, [*nodes, edge])))
    assert graph.to_edges().rows() == [("0", "1", 2.5, "ROAD")]
    assert (graph.node_data.label.to_list(), graph.node_data.features.names) == (["Town"] * 3, ["size"])


@pytest.mark.parametrize("header", ["source,target", ":START_ID(A),:END_ID(B),weight:float,:TYPE", "# src\tdst"])
def test_read_header_without_rows_beside_node_table_has_no_edges(header):
    graph = read_texts(header + "\n", "id,label\na,x\nb,y\n")
    assert (graph.num_nodes, graph.num_edges) == (2, 0)


def test_read_edge_with_id_and_no_endpoints_is_no_node():
    with pytest.raises(nl.InputError, match=r"line 3.*blank"):
        read_texts("id,source,target\n1,a,b\n2,,\n")


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        (",x,y,z\np,1,1,0\nq,0,1,0\n", None),
        ("person,x,y,z\np,1.0,1.0,\nq,,1.0,\n", None),
        (",x,y,z\np,True,True,False\nq,False,True,False\n", None),
        ("person,x,y,z\np,2,1,0\nq,0,7,0\n", [2, 1, 7]),
    ],
)
def test_read_incidence_matrix_requires_bipartite_option(text, weights):
    with pytest.raises(nl.InputError, match=r"incidence matrix.*`bipartite=True`"):
        read_texts(text)
    graph = read_texts(text, bipartite=True)
    edges = graph.to_edges()
    assert edges[:, :2].rows() == [("left:p", "right:x"), ("left:p", "right:y"), ("left:q", "right:y")]
    assert (edges["weight"].to_list() if "weight" in edges else None, graph.num_isolated) == (weights, 1)


def test_read_edges_with_sparse_features_are_no_incidence_matrix():
    assert read_texts("key,node1,node2,a,b,c\nx,1,2,0,0,0\ny,2,3,0,1,0\n").to_edges().rows() == NUMERIC_EDGES


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{index}::{index + 1000}\n" for index in range(600)),
        "% sym positive\n" + "".join(f"{index % 7} {index % 11}\n" for index in range(1000)),
        APOC_EXPORT + ',,,,"2","1","ROAD",\n' * 400,
        STATEMENTS * 40,
    ],
    ids=["double colon", "konect", "apoc", "ntriples"],
)
def test_read_export_in_blocks_matches_single_block(text, monkeypatch):
    expected = read_texts(text)
    monkeypatch.setattr(files, "BLOCK_BYTES", 257)
    actual = read_texts(text)
    assert (actual.account, actual.to_edges().rows()) == (expected.account, expected.to_edges().rows())


@pytest.mark.parametrize("header", ["Unnamed: 0,0,1", "0,1,weight", "0,1,label", "0,1,cost"])
def test_read_pandas_header_beside_named_column_is_no_edge(header):
    rows = "0,5,6\n1,6,7\n" if header.startswith("Unnamed") else "5,6,1\n6,7,0.5\n"
    assert read_texts(f"{header}\n{rows}").ids.to_list() == ["5", "6", "7"]


def test_read_apoc_export_with_properties_named_like_endpoints_uses_start_and_end():
    text = '"_id","_labels","source","_start","_end","_type","target"\n"0",":P","web",,,,\n"1",":P","db",,,,\n'
    graph = read_texts(f'{text},,,"1","0","K","x"\n')
    assert graph.directed
    assert graph.to_edges().rows() == [("1", "0", "K")]


def test_read_neo4j_column_marked_ignore_is_unused():
    graph = read_texts(":START_ID,weight:IGNORE,:END_ID\na,2,b\n")
    assert (graph.weights, graph.edge_stores) == (None, ())


def test_read_weighted_tree_in_node_order_is_no_row_index():
    rng = np.random.default_rng(0)
    text = "".join(f"{node} {rng.integers(node)} {rng.integers(1, 50)}\n" for node in range(1, 60))
    assert read_texts(text).num_nodes == 60
