"""Directories of parts, zip archives and Zstandard."""

import gzip
import zipfile
from pathlib import Path

import polars as pl
import pytest

import nodeloom as nl
from nodeloom.io import tables
from nodeloom.io.output import check_writable

EDGES = [("a", "b"), ("b", "c"), ("c", "d")]
TABLE = "source,target\na,b\nb,c\nc,d\n"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_directory(contents):
    for name, content in contents.items():
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return "data"


def write_archive(contents):
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return "data.zip"


def write_zstandard(lines, name):
    pl.DataFrame({"line": lines}).write_csv(name, include_header=False, quote_style="never", compression="zstd")
    return Path(name)


with_each_container = pytest.mark.parametrize("write_container", [write_directory, write_archive])


@with_each_container
@pytest.mark.parametrize(
    "contents",
    [
        {"edges.csv": TABLE, "README.txt": "Made up", "__MACOSX/._edges.csv": "\0"},
        {"export/edges.adjlist": "a b\nb c\nc d\n"},
        {"part-2.csv": "source,target\na,b\nb,c", "part-10.csv": "target,source\nd,c\n", "_SUCCESS": ""},
        {"0.csv": "", "1.csv": "source,target\n", "2.csv": "a,b\n", "3.csv": "b,c\nc,d\n"},
        {"part-0": "a,b\nb,c\n", "part-1": "c,d\n", ".part-0.crc": "\0"},
        {"0.gz": gzip.compress(b"u,v\na,b\nb,c\n"), "1.gz": "u,v\nc,d\n"},
        {"9.csv": "a,b\nb,c\n", "9a.csv.gz": gzip.compress(b"c,d\n")},
        {"xaa": "source,target\na,b\n", "xab": "b,c\nc,d\n"},
        {"part-aa.csv": "source,target\na,b\n", "part-ab.csv": "b,c\nc,d\n"},
        {f"20240101_120000_00012_abcde_{'a' * 32}": "a,b\nb,c\n", f"20240102_120000_00013_xk3fz_{'b' * 32}": "c,d\n"},
        {"0.json": '{"from": "a", "to": "b"}\n{"from": "b", "to": "c"}', "1.json": '{"to": "d", "from": "c"}'},
    ],
)
def test_read_container_returns_edges_in_order(write_container, contents):
    graph = nl.read(write_container(contents))
    assert (graph.to_edges().rows(), graph.ids.to_list()) == (EDGES, list("abcd"))


@with_each_container
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"_SUCCESS": ""}, "no data file"),
        ({"0.csv": "", "1.csv": ""}, "no edges"),
        ({"train.csv": TABLE, "test.csv": TABLE}, r"not numbered parts.*such as data.*test\.csv"),
        ({"0.csv": TABLE, "1.csv": "source,target,weight\na,b,1\n"}, r"1\.csv.*the same columns"),
        ({"0.csv": TABLE, "1.csv": "source,target\na,c\nb,\n"}, r"1\.csv, line 3.*blank"),
        ({"0.csv": TABLE, "_delta_log/0.json": "{}"}, "Delta"),
    ],
)
def test_read_invalid_container_raises_with_cause(write_container, contents, message):
    with pytest.raises(nl.InputError, match=message):
        nl.read(write_container(contents))


@with_each_container
def test_read_paths_into_container_select_tables(write_container):
    contents = {"edges.csv": TABLE, "nodes/label=x/0.csv": "id\nd\nc\n", "nodes/label=y%2Fz/0.csv": "id\nb\n"}
    root = write_container(contents)
    nl.read(f"{root}/edges.csv", f"{root}/nodes").save("graph.nodeloom")
    assert nl.read("graph.nodeloom").to_nodes().rows() == [("d", "x"), ("c", "x"), ("b", "y/z"), ("a", None)]
    with pytest.raises(nl.InputError, match=r"other\.csv: no such file"):
        nl.read(f"{root}/other.csv")


@pytest.mark.parametrize("block_row_count", [1, 1000])
def test_read_parquet_parts_with_different_integer_types_share_ids(monkeypatch, block_row_count):
    monkeypatch.setattr(tables, "BLOCK_ROW_COUNT", block_row_count)
    Path("data").mkdir()
    for index, dtype in enumerate([pl.Int32, pl.Int64]):
        frame = pl.DataFrame({"src": range(100, 105), "dst": 200 + index}).cast(dtype)
        frame.write_parquet(f"data/part-{index}-{'ab'[index] * 32}.snappy.parquet")
    graph = nl.read("data")
    assert (graph.num_nodes, graph.num_edges) == (7, 10)


def test_read_archived_dataset_that_needs_sibling_files_raises():
    write_archive({"X/X_A.txt": "1, 2\n", "X/X_graph_indicator.txt": "1\n1\n"})
    for path in "data.zip", "data.zip/X/X_A.txt":
        with pytest.raises(nl.InputError, match="Unpack the archive"):
            nl.read(path)


def test_read_zstandard_returns_edges():
    assert nl.read(write_zstandard(TABLE.split(), "edges.csv.zst")).to_edges().rows() == EDGES
    assert nl.read(write_zstandard(["a b c", "d a"], "edges.adjlist.zst")).num_edges == 3


def test_read_zstandard_after_skippable_frame_returns_edges():
    path = write_zstandard(TABLE.split(), "edges.csv.zst")
    path.write_bytes(b"\x50\x2a\x4d\x18\x04\0\0\0size" + path.read_bytes())
    assert nl.read(path).to_edges().rows() == EDGES


@pytest.mark.parametrize("name", ["part-1.csv", "scores.csv"])
def test_output_inside_input_directory_is_rejected(name):
    write_directory({"part-0.csv": TABLE, "part-1.csv": TABLE})
    with pytest.raises(nl.InputError, match="read as a part of the input"):
        check_writable(f"data/{name}", ["data"])
    check_writable(name, ["data"])


@pytest.mark.parametrize("options", [{}, {"separator": "::"}])
def test_read_double_colon_node_table_with_other_separators_in_cells(options):
    Path("edges.dat").write_text("1::10\n10::20\n")
    Path("nodes.dat").write_text("id::title::genres\n" * bool(options) + "1::A::x|y\n10::B::x|z\n20::C::y|z\n")
    graph = nl.read("edges.dat", "nodes.dat", **options)
    assert graph.to_nodes().rows() == [("1", "A", "x|y"), ("10", "B", "x|z"), ("20", "C", "y|z")]


def test_read_pajek_partition_as_nodes_gives_labels():
    Path("graph.net").write_text('*Vertices 3\n1 "c"\n2 "b"\n3 "a"\n*Edges\n1 2\n2 3\n')
    Path("groups.clu").write_text("*Vertices 3\n2\n9999998\n7\n")
    assert nl.read("graph.net", "groups.clu").to_nodes().rows() == [("c", "2"), ("b", None), ("a", "7")]
    Path("groups.clu").write_text("*Vertices 2\n2\n1\n")
    with pytest.raises(nl.InputError, match="2 values, but the network has 3 nodes"):
        nl.read("graph.net", "groups.clu")


def test_read_truncated_container_raises():
    lines = [f"{index},{index * 7919 % 100_003}" for index in range(1, 50_000)]
    for path in write_zstandard(lines, "edges.zst"), Path(write_archive({"edges.csv": "\n".join(lines)})):
        assert nl.read(path).num_edges > 49_000
        path.write_bytes(path.read_bytes()[:-1000])
        with pytest.raises(nl.InputError, match="damaged"):
            nl.read(path)
