"""Headers, count rows and other rows that resemble edges, and the `id` option."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import nodeloom as nl

KARATE_EDGES = np.array(nx.karate_club_graph().edges)
SHUFFLED_EDGES = np.random.default_rng(0).permutation(KARATE_EDGES)
TABLE = "source,target\na,b\nb,c\n"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_texts(edges, nodes=None, **options):
    Path("edges.csv").write_text(edges)
    Path("nodes.csv").write_text(nodes or "")
    return nl.read("edges.csv", nodes and "nodes.csv", **options)


def format_rows(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(KARATE_EDGES + 1),
        pd.DataFrame(KARATE_EDGES + 1000),
        pd.DataFrame(SHUFFLED_EDGES),
        pd.DataFrame(KARATE_EDGES[1:]).assign(w=1.0).set_axis(range(3), axis=1),
        pd.DataFrame(np.c_[KARATE_EDGES, np.arange(78) % 3 + 1]),
    ],
)
def test_read_pandas_header_above_numeric_ids_requires_header_option(frame):
    with pytest.raises(nl.InputError, match=r"line 1.*Pass `header=True` if pandas"):
        read_texts(frame.to_csv(index=False))
    assert read_texts(frame.to_csv(index=False), header=True).num_edges == len(frame)


@pytest.mark.parametrize(
    "graph", [nx.karate_club_graph(), nx.path_graph(9), nx.cycle_graph(9), nx.star_graph(9), nx.Graph([(0, 1), (2, 3)])]
)
def test_read_zero_based_edge_list_keeps_first_edge(graph):
    for rows in graph.edges, [(*edge, 2) for edge in graph.edges]:
        assert read_texts(format_rows(rows, " ")).num_edges == len(graph.edges)
        assert read_texts(format_rows(rows, "\t")).num_edges == len(graph.edges)
        assert read_texts(format_rows(rows), header=False).num_edges == len(graph.edges)
        with pytest.raises(nl.InputError, match="Pass `header=True` if pandas"):
            read_texts(format_rows(rows))


def test_read_first_row_0_1_that_recurs_needs_no_header_option():
    assert read_texts(pd.DataFrame(KARATE_EDGES).to_csv(index=False)).num_edges == 78
    assert read_texts(format_rows(nx.karate_club_graph().to_directed().edges)).num_edges == 78


def test_read_pandas_header_with_tabs_requires_header_option():
    with pytest.raises(nl.InputError, match="Pass `header=True` if pandas"):
        read_texts(pd.DataFrame(KARATE_EDGES + 1).to_csv(index=False, sep="\t"))


@pytest.mark.parametrize(
    "rows", [[(0, 2), (0, 3), (1, 2), (2, 3)], [(0, 17), (0, 45), (1, 9), (2, 0)], [(1, 2), (1, 3)]]
)
def test_read_sorted_edge_list_with_tabs_keeps_first_edge(rows):
    text = format_rows([(0, 1), *rows], "\t")
    assert read_texts(text).num_edges == len(rows) + 1
    assert read_texts(text, header=True).num_edges == len(rows)


def test_read_networkx_edge_list_starting_at_leaf_keeps_first_edge():
    assert read_texts("0 1\n1 2\n1 10\n2 3\n").num_edges == 4


def test_read_sorted_sparse_sources_keeps_first_edge():
    assert read_texts("0\t1\n0\t500\n17\t22\n90\t4\n100\t3\n").num_edges == 5


def test_read_punctuation_only_targets_are_single_ids():
    assert read_texts('source,target\nsaid,he\nsaid,","\nwent,;\nwent,she\n').num_edges == 4


@pytest.mark.parametrize(
    "targets",
    [
        ["0;", "0,"],
        [";0", ",0"],
        ["|0|", "0;;"],
        ["0 ;", "; 0"],
        ["'0',", "[0];"],
        ["0;", "1;"],
        ["0;0", "1|1"],
        ["0'1;", "1'0;"],
    ],
)
def test_read_single_target_with_stray_separator_is_one_id(targets):
    edges = [("0", "1"), *(("0", target) for target in targets)]
    graph = read_texts("source,target\n" + format_rows((source, f'"{target}"') for source, target in edges))
    assert graph.ids.to_list() == ["0", "1", *targets]
    assert graph.to_edges().rows() == edges


def test_read_id_with_stray_separator_warns_of_near_duplicate():
    warnings = [note.message for note in read_texts('source,target\n0,0;\n0,"0,"\n').diagnostics if note.is_warning]
    assert any("3 ids spelled nearly alike" in message for message in warnings)


@pytest.mark.parametrize(("single", "several"), [("0;", "0;1"), ("0;", "0;1;"), ("O'Neil;", "O'Neil;1")])
def test_read_target_list_after_single_target_raises_at_list(single, several):
    with pytest.raises(nl.InputError, match=f"line 5: .{several}. looks like several targets"):
        read_texts(f"source,target\n0,1\n0,O'Neil\n1,{single}\n1,{several}\n0,1|0\n")


def test_read_json_lines_with_nested_links_is_table():
    Path("edges.jsonl").write_text(
        format_rows([f'{{"source": 1, "target": {to}, "links": [{{"a": 1}}]}}'] for to in (2, 3))
    )
    assert nl.read("edges.jsonl").num_edges == 2


def test_read_pandas_header_with_index_keeps_first_edge():
    assert read_texts(pd.DataFrame(KARATE_EDGES).to_csv()).num_edges == 78


@pytest.mark.parametrize("first", [0, 1])
def test_read_pandas_header_above_nodes_requires_node_header_option(first):
    with pytest.raises(nl.InputError, match="`node_header=True`"):
        read_texts(
            format_rows(KARATE_EDGES + first),
            pd.DataFrame({0: np.arange(34) + first, 1: 5}).to_csv(index=False),
            header=False,
        )


@pytest.mark.parametrize(
    ("counts", "rows"),
    [
        ("34 78", KARATE_EDGES),
        ("78 34", KARATE_EDGES + 1),
        ("34 78", np.r_[KARATE_EDGES, KARATE_EDGES[:, ::-1]]),
        ("34 34 78", np.c_[KARATE_EDGES + 1, np.ones(78, int)]),
        ("34 78", np.char.add("n", KARATE_EDGES.astype(str))),
    ],
)
def test_read_leading_count_row_is_skipped(counts, rows):
    graph = read_texts(f"{counts}\n{format_rows(rows, ' ')}")
    assert (graph.num_nodes, graph.num_edges) == (34, 78)
    assert "the counts on line 1 skipped" in graph.account


@pytest.mark.parametrize("text", ["5 4\n1 2\n1 3\n3 4\n3 5\n", "40 78\n" + format_rows(KARATE_EDGES, " ")])
def test_read_ambiguous_count_row_requires_header_option(text):
    with pytest.raises(nl.InputError, match=r"line 1.*may count the nodes and the edges"):
        read_texts(text)
    assert read_texts(text, header=False).num_edges == text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "0,1,0\n1,0,1\n0,1,0\n",
        "0 2.5 0\n0 0 3\n1 0 0\n",
        "1,1,0\n1,1,1\n0,1,1\n",
        "1,0.2,0.7\n0.2,1,0.5\n0.7,0.5,1\n",
        "a,b,c\n0,1,0\n1,0,1\n0,1,0\n",
        ",a,b,c\na,0,1,0\nb,1,0,1\nc,0,1,0\n",
        ",0,1,2\n0,0,1,0\n1,1,0,1\n2,0,1,0\n",
        "name,a,b,c\na,0,1,0\nb,1,0,1\nc,0,1,0\n",
        ",a,b\na,0,1\nb,1,0\n",
    ],
)
def test_read_small_adjacency_matrix_raises(text):
    with pytest.raises(nl.InputError, match="adjacency matrix"):
        read_texts(text)


def test_read_three_weighted_edges_are_not_matrix():
    assert read_texts("1,2,3\n2,3,1\n3,1,2\n").num_edges == 3


@pytest.mark.parametrize(
    "text",
    [
        TABLE + "\nid,label\na,x\n",
        TABLE + "Id,Label\na,x\n",
        TABLE + "from,to\nc,d\n",
        TABLE + ",\nperson,department\na,x\n",
        TABLE + "\nwho,age\na,31\nb,40\n",
        TABLE + "\nNodes\nid,label\na,x\n",
        TABLE + "\nid,label,age\na,x,3\n",
        "1,2\n2,3\n\nwho,what\n1,x\n",
        "source,target,since\na,b,1\n\nid,label\na,x\n",
    ],
)
def test_read_second_table_below_edges_raises(text):
    with pytest.raises(nl.InputError, match=r"line \d.*(second table|looks like a header)"):
        read_texts(text)


def test_read_second_table_below_nodes_raises():
    with pytest.raises(nl.InputError, match=r"nodes.csv, line 5.*second table"):
        read_texts(TABLE, "id,label\na,x\nb,y\n\nfrom,to\nd,e\n")


def test_read_blank_lines_and_header_words_among_edges_are_accepted():
    assert read_texts(TABLE + "\nd,e\n\nfrom,to\nto,be\n").num_edges == 5


@pytest.mark.parametrize(
    ("nodes", "column"), [("id,mail,label\n1,c,x\n2,b,y\n3,a,z\n", "Mail"), ("0.5,c\n7,b\n9,a\n", "2")]
)
def test_read_id_option_selects_id_column(nodes, column):
    graph = read_texts(TABLE, nodes, id=column)
    assert graph.ids.to_list() == list("cba")
    assert graph.node_data.features.names == ([] if column == "Mail" else ["column 1"])
    nx.write_graphml(nx.path_graph("abc"), "g.graphml")
    nl.read("edges.csv").save("g.nodeloom")
    for edges in "g.graphml", "g.nodeloom":
        assert nl.read(edges, "nodes.csv", id=column).ids.to_list() == list("cba")
        with pytest.raises(nl.InputError, match="`id"):
            nl.read(edges, id=column)


def test_from_edges_id_option_selects_id_column():
    nodes = pd.DataFrame({"id": [0, 1], "user": [1, 0]})
    assert nl.Graph.from_edges([(0, 1)], nodes=nodes, id="user").ids.to_list() == [1, 0]
    with pytest.raises(nl.InputError, match="'mail' names no column"):
        nl.Graph.from_edges([(0, 1)], nodes=nodes, id="mail")


@pytest.mark.parametrize(
    ("name", "option"), [("g.nodeloom", "bipartite"), ("g.nodeloom", "header"), ("g.gml", "header")]
)
def test_read_inapplicable_false_option_is_quoted_with_value(name, option):
    read_texts(TABLE).save("g.nodeloom")
    nx.write_gml(nx.path_graph(2), "g.gml")
    with pytest.raises(nl.InputError, match=f"`{option}=False` has no effect"):
        nl.read(name, **{option: False})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target\n1,2.0\n2,3.0\n3,1.0\n", "'target' has '2.0' where the other endpoint has '2'"),
        ("source,target\n1,2\n2,3\n3,NA\n", "line 4: 'NA' stands for a missing endpoint"),
        (TABLE + "c,\\N\n", "line 4.*missing endpoint"),
        ("source,target\na,b; c\nb,c|d\nc,d\nd,a\n", "line 2: 'b; c' looks like several targets"),
        ("source,target\na,\"['b', 'c']\"\nb,\"['a', 'c']\"\nc,a\n", "several targets"),
        ("0,0,1,2,3,3\n1,2,2,3,4,5\n", "Transpose it"),
        ("1,0,1,0,0,1\n0,1,0,0,1,0\n1,1,0,0,0,0\n", "adjacency matrix"),
        (TABLE + "\nExported on 3 May, 2024\n", "line 5.*a note"),
        ('"source,target"\n"a,b"\n', "one cell, such as 'source,target'"),
    ],
)
def test_read_export_with_invalid_endpoints_raises(text, message):
    with pytest.raises(nl.InputError, match=message):
        read_texts(text)


def test_read_ids_resembling_invalid_endpoints_are_kept():
    assert "1 id kept that may stand for a missing value, such as 'NA'" in read_texts(TABLE + "NA,a\n").account
    assert read_texts('source,target\nAnn,"Lee, Ann"\nLee,"Day, Bo"\n').num_nodes == 4
    assert read_texts("source,target\na,a|b\nb,b|c\nc,b|c\n", target="2").num_nodes == 5


def test_read_currency_percent_and_party_header_are_parsed():
    assert read_texts('Buyer,Seller,weight\na,b,"$1,200.50"\nb,c,$3\n').to_edges()["weight"].to_list() == [1200.5, 3]
    assert read_texts("source,target,weight\na,b,50%\n").to_edges()["weight"].to_list() == [0.5]
    assert read_texts("parent,child\na,b\n").num_nodes == 2


def test_read_suspicious_labels_appear_in_account():
    account = read_texts(TABLE, "id,label\na,Yes\nb,yes\nc,None\n").account
    assert "1 label kept that may stand for a missing value, such as 'None'; 2 labels spelled nearly alike" in account


def test_read_node_header_of_unknown_words_above_categories_needs_no_option(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\np0,p1\n")
    rows = "".join(f"p{index},{'ab'[index % 2]}\n" for index in range(30))
    (tmp_path / "papers.csv").write_text(f"doi,topic\n{rows}")
    assert nl.read(tmp_path / "edges.csv", tmp_path / "papers.csv").num_nodes == 30
