"""Tables in every format, and as other programs write them."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import nodeloom as nl
from nodeloom.config.errors import InputError
from nodeloom.io.queries import read_pairs
from nodeloom.runtime import resources as machine

EDGES = [["source", "target"], ["a", "b"], ["b", "c"]]
NODES = [["id", "label"], ["c", "x"], ["lone", "NA"], ["b", "y"]]


def build_workbook(**sheets):
    data = io.BytesIO()
    options = {"strings_to_formulas": False, "default_date_format": "d-mmm", "in_memory": True}
    with xlsxwriter.Workbook(data, options) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in rows.items() if isinstance(rows, dict) else enumerate(rows):
                sheet.write_row(number, 1, row)
    return data.getvalue()


def encode_parquet(frame):
    frame.write_parquet(data := io.BytesIO())
    return data.getvalue()


WRITERS = {
    "csv": lambda frame: frame.write_csv(),
    "european": lambda frame: (
        "\ufeffA title\r\n\r\n" + frame.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    ),
    "quoted": lambda frame: frame.rename(str.upper).write_csv(separator=" ", quote_style="always"),
    "reordered": lambda frame: frame[:, ::-1].write_csv(separator="\t"),
    "gz": lambda frame: gzip.compress(frame.write_csv().encode()),
    "bz2": lambda frame: bz2.compress(frame.write_csv(separator="|").encode()),
    "xz": lambda frame: lzma.compress(frame.write_ndjson().encode()),
    "jsonl": lambda frame: "\n".join(map(json.dumps, frame.to_dicts())),
    "json": lambda frame: json.dumps(frame.to_dicts(), indent=2),
    "parquet": encode_parquet,
    "xlsx": lambda frame: build_workbook(Sheet1=[["A title"], [], frame.columns, *frame.rows()]),
}
ids = st.sampled_from(["7", "007", "7.0", "NA", "null", "true", "=1+1", "a b", "a,b;c|d", 'a"b', "#a", "é", "1e3"])
numbers = st.sampled_from([0.5, 1.234, 1234.5, 1e-12, 0.123456789012, 3e20])


@pytest.mark.parametrize("format_name", WRITERS)
@settings(max_examples=12)
@given(st.dictionaries(st.tuples(ids, ids), numbers, min_size=1, max_size=6), st.data())
def test_read_any_table_format_round_trips(write_file, format_name, weights, data):
    edges = pl.DataFrame(
        [(*endpoints, w) for endpoints, w in weights.items()], ["source", "target", "weight"], orient="row"
    )
    names = data.draw(st.permutations(sorted({"lone", *edges["source"], *edges["target"]})))
    nodes = pl.DataFrame({"id": names, "graph": "g", "target": [data.draw(numbers) for _ in names]})
    graphs = pl.DataFrame({"graph": ["g"], "label": ["007"]})
    tables = {"edges": edges, "nodes": nodes, "graphs": graphs}
    graph = nl.read(
        **{kind: write_file(WRITERS[format_name](frame), kind) for kind, frame in tables.items()}, directed=True
    )
    assert sorted(graph.to_edges().rows()) == sorted(edges.rows())
    assert graph.ids.to_list() == names
    assert graph.node_data.target.to_list() == nodes["target"].to_list()
    assert graph.graph_data.label.to_list() == ["007"]
    assert np.array(names)[read_pairs(write_file(WRITERS[format_name](edges)), graph)].tolist() == list(
        map(list, weights)
    )


def test_read_workbook_with_node_sheet_joins_it(write_file):
    path = write_file(build_workbook(Notes=[["Made in May"]], Vertices=NODES, Empty=[], Links=EDGES), "book.xlsx")
    for graph in nl.read(path), nl.read(path, path):
        assert graph.ids.to_list() == ["c", "lone", "b", "a"]
        assert graph.node_data.label.to_list() == ["x", "NA", "y", None]
        assert "other sheets: 'Notes';" in graph.account
    assert nl.read(path, write_file("id\nb\n")).ids.to_list() == ["b", "a", "c"]


def test_read_workbook_selects_sheet_by_header_or_option(write_file):
    path = write_file(build_workbook(Sheet1=NODES, Sheet2=EDGES), "book.xlsx")
    assert (
        nl.read(path).num_nodes,
        nl.read(path, nodes=write_file(build_workbook(Who=NODES), "n.xlsx")).num_nodes,
    ) == (3, 4)
    assert nl.read(path, path).num_nodes == 4
    path = write_file(build_workbook(May=EDGES, June=EDGES[:2]), "book.xlsx")
    assert nl.read(path, sheet="june").num_edges == 1
    for options in {}, {"sheet": "July"}:
        with pytest.raises(InputError, match=r"'May', 'June'.*`sheet"):
            nl.read(path, **options)


def test_read_excel_numeric_ids_join_with_text_ids(write_file):
    day = datetime.date(2024, 9, 2)
    path = write_file(
        build_workbook(Edges=[["from", "to", "when"], [1, 2.5, day], [123456789012345, "01", day]]), "book.xlsx"
    )
    graph = nl.read(path, write_file("id\n123456789012345\n1\n"))
    assert graph.ids.to_list() == ["123456789012345", "1", "2.5", "01"]
    assert graph.edge_stores[0].attributes.columns[0].to_list() == ["2024-09-02"] * 2


@pytest.mark.parametrize("corrupted_id", [datetime.date(2024, 9, 2), 1234567890123456789])
def test_read_excel_corrupted_ids_raise(write_file, corrupted_id):
    rows = [[], *EDGES, ["1234567890123456789", "a"], [corrupted_id, "a"]]
    with pytest.raises(InputError, match=r"sheet 'Edges', line 6.*Format the column as text"):
        nl.read(write_file(build_workbook(Edges=rows), "book.xlsx"))


@pytest.mark.parametrize(
    ("build_content", "name"),
    [
        (lambda: build_workbook(Edges={0: EDGES[0], 1_000_000: [None] * 16_000 + ["x"]}), "far.xlsx"),
        (lambda: build_workbook(Edges=[["a" * 30_000] * 100] * 50), "shared.xlsx"),
        (lambda: encode_parquet(pl.select(source=pl.zeros(3_000_000, pl.Int8), target=1)), "long.parquet"),
    ],
)
def test_read_small_file_exceeding_memory_raises(write_file, monkeypatch, build_content, name):
    monkeypatch.setattr(machine, "get_memory_limit", lambda: 10**8)
    with pytest.raises(InputError, match=f"needs about.*{name}"):
        nl.read(write_file(build_content(), name))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"source": 1, "target": 2}\n\n{"source": 2,\n', {}, "line 3.*JSON"),
        ('{"source": 1, "target": 2}\n\n{"source": 2, "target": NaN}\n', {}, "line 3.*blank"),
        ('{"source": 1, "target": 2}\n', {"header": True}, "`header=True` has no effect"),
        ("1,2\n", {"sheet": "a"}, "`sheet` has no effect"),
        ("1,2\n", {"node_header": True}, "`nodes`"),
        (build_workbook(Edges=EDGES), {"separator": ";"}, "`separator` has no effect"),
        (build_workbook(Edges=EDGES)[:-30], {}, "damaged"),
    ],
    ids=range(7),
)
def test_read_invalid_table_or_inapplicable_option_raises(write_file, content, options, message):
    with pytest.raises(InputError, match=message):
        nl.read(write_file(content), **options)


def test_read_standard_input_accepts_one_table(write_file):
    command = [sys.executable, "-m", "nodeloom", "info", "-", "--nodes", write_file("id\nlone\na\n"), "--json"]
    process = subprocess.run(command, input=gzip.compress(b"source;target\na;b\n"), capture_output=True, check=True)
    assert json.loads(process.stdout)["account"].startswith("standard input: 3 nodes, 1 edge")
    with pytest.raises(InputError, match="Only one"):
        nl.read("-", "-")


def test_read_total_row_is_skipped_unless_it_may_be_node(write_file):
    edges = write_file("source,target\na,b\n")
    graph = nl.read(edges, write_file("id;label;size\na;x;1,5\nb;y;2\nTotal;;3,5\n", "nodes.csv"))
    assert graph.num_nodes == 2
    assert "the totals on line 4 skipped" in graph.account
    assert (
        "in no edge, such as 'Total'" in nl.read(edges, write_file("id,size\na,1\nb,2\nTotal,9\n", "nodes.csv")).account
    )
    assert (
        nl.read(
            write_file("from,to\na,Total\n"), write_file("id,size\na,1\nb,2\nTotal,3\n", "n.csv")
        ).node_data.num_listed
        == 3
    )


def test_read_node_table_uses_separator_and_node_header(write_file):
    edges = write_file("a:b\nb:c\n")
    nodes = write_file("who:what\nb:x\n", "nodes.txt")
    assert nl.read(edges, nodes, separator=":", node_header=True).ids.to_list() == ["b", "a", "c"]
    assert nl.read(edges, nodes, separator=":", node_header=False).ids.to_list() == ["who", "b", "a", "c"]
    with pytest.raises(InputError, match="`node_header=True` or `node_header=False`"):
        nl.read(edges, nodes, separator=":")


def test_read_near_duplicate_ids_appear_in_account(write_file):
    account = nl.read(write_file("from,to\nZoë,1\nzoe\u0308,1.0\n")).account
    assert r"4 ids spelled nearly alike kept apart, such as 'Zo\xeb' and 'zoe\u0308'" in account


def test_read_node_table_joins_nodes_of_graph_file(write_file):
    nodes = "".join(f'node [ id {n} label "{"abc"[n]}" size {n} class "old" ]\n' for n in range(3))
    path = write_file(f"graph [\n{nodes}edge [ source 0 target 1 ]\n]\n", "graph.gml")
    np.save(matrix := io.BytesIO(), [[1.0], [2.0], [3.0]])
    table = write_file("id,label\nb,new\nz,new\na,\n")
    graph = nl.read(path, table, write_file(matrix.getvalue(), "x.npy"))
    assert graph.ids.to_list() == ["b", "z", "a", "c"]
    assert graph.node_data.label.to_list() == ["new", "new", None, None]
    assert graph.node_data.features.columns[0].cast(int).to_list() == [1, None, 0, 2]
    np.testing.assert_array_equal(graph.node_data.matrix.ravel(), [1, 2, 3, np.nan])
    assert f"1 node not in {path}, such as 'z'; 1 node only in {path}, such as 'c'" in graph.account
    with pytest.raises(InputError, match="0 of its 1 ids"):
        nl.read(path, write_file("id\n0\n"))


def test_read_node_table_reorders_features_of_graph_file(write_file):
    from scipy.io import savemat

    savemat(data := io.BytesIO(), {"network": 1 - np.eye(3), "Attributes": [[1.0, 0], [2, 0], [3, 0]]})
    path = write_file(data.getvalue(), "graph.mat")
    file_ids = nl.read(path).ids
    graph = nl.read(path, write_file(f"id\n{file_ids[2]}\n{file_ids[0]}\n"))
    assert graph.node_data.matrix[:, 0].tolist() == [3, 1, 2]


def get_roles(graph, table):
    return {column.name: column.role for column in graph.columns if column.table == table and column.role}


def test_read_gephi_tables_assigns_roles(write_file):
    edges = 'Source,Target,Type,Id,Label,timeset,Weight\n0,1,Directed,0,,,2.0\n1,2,Directed,1,,"<[1.0, 2.0]>",1.0\n'
    nodes = "Id,Label,timeset,modularity_class\n0,Ann,,0\n1,Bo,,0\n2,Cy,,1\n"
    graph = nl.read(write_file(edges), write_file(nodes, "nodes.csv"))
    assert graph.directed
    assert get_roles(graph, "edges") == {
        "Source": "source",
        "Target": "target",
        "Type": "direction",
        "Label": "label",
        "Weight": "weight",
    }
    assert get_roles(graph, "nodes") == {"Id": "id", "modularity_class": "feature"}
    assert not nl.read(write_file("Source,Target,Type\n0,1,\n")).directed


@pytest.mark.parametrize(
    ("header", "row", "weight", "feature"),
    [
        ("protein1 protein2 fusion combined_score", "9606.A 9606.B 0 900", 900, "fusion"),
        (
            "#node1\tnode2\tnode1_string_id\tnode2_string_id\thomology\tcombined_score",
            "A\tB\t1\t2\t0\t0.9",
            0.9,
            "homology",
        ),
        ("stringId_A\tstringId_B\tpreferredName_A\tncbiTaxonId\tscore\tnscore", "A\tB\ta\t9606\t0.9\t0", 0.9, "nscore"),
    ],
)
def test_read_string_table_uses_score_as_weight(write_file, header, row, weight, feature):
    graph = nl.read(write_file(f"{header}\n{row}\n"))
    assert graph.weights.tolist() == [weight] * 2
    assert graph.edge_stores[0].attributes.names == [feature]


def test_read_konect_timestamps_and_signs_give_expected_edges(write_file):
    graph = nl.read(write_file("% bip positive\n% 2 1 1\n1 1  1\t1246573330 \n1 1  1\t1246573331 \n"))
    assert graph.to_edges().rows() == [("left:1", "right:1", 2)]
    graph = nl.read(write_file("% sym signed\n1 2 -1 979081200\n2 3 +1 979081200\n"), relation="3")
    assert (graph.to_edges().rows(), graph.directed) == ([("1", "2", "-1"), ("2", "3", "+1")], False)
