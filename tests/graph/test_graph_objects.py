"""Conversions to and from other libraries' graphs."""

import subprocess
import sys
import warnings

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from graph_strategies import graphs, matrices, sum_edge_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array, csr_array

import nodeloom as nl

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch_geometric.data import Batch, Data, HeteroData

property_settings = settings(max_examples=25)
any_ids = graphs(st.integers(-9, 2**40)) | graphs(st.text("ab07 é", min_size=1, max_size=3))
SYMMETRIC_EDGE_INDEX = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


def assert_graphs_equal(actual, expected):
    assert actual.directed == expected.directed
    assert actual.to_edges(features=True).rows() == expected.to_edges(features=True).rows()
    assert actual.to_nodes().equals(expected.to_nodes())


@property_settings
@given(any_ids)
def test_from_networkx_any_graph_round_trips(nx_graph):
    restored = nl.Graph.from_networkx(nx_graph).to_networkx()
    assert restored.is_directed() == nx_graph.is_directed()
    assert sum_edge_weights(restored) == sum_edge_weights(nx_graph)
    assert list(restored.nodes(data=True)) == [
        (node, {"label": data["class"], "age": data["age"]}) for node, data in nx_graph.nodes(data=True)
    ]


@property_settings
@given(any_ids)
def test_converters_frames_scipy_and_pyg_round_trip(nx_graph):
    graph = nl.Graph.from_networkx(nx_graph)
    edges = graph.to_edges()
    nodes = graph.to_nodes()
    directed = graph.directed
    assert_graphs_equal(nl.Graph.from_edges(edges, nodes=nodes, directed=directed), graph)
    edges, nodes = (pd.DataFrame(table.to_dict(as_series=False)) for table in (edges, nodes))
    assert_graphs_equal(nl.Graph.from_edges(edges, nodes=nodes.set_index("id"), directed=directed), graph)
    assert (graph.to_scipy() != nx.to_scipy_sparse_array(nx_graph)).nnz == 0
    assert sum_edge_weights(nl.Graph.from_scipy(graph.to_scipy(), nodes=nodes, directed=directed)) == sum_edge_weights(
        graph
    )
    restored = nl.Graph.from_pyg(graph.to_pyg(), directed=directed)
    assert sum_edge_weights(restored) == sum_edge_weights(graph)
    assert restored.to_nodes().equals(graph.to_nodes().drop("age"))
    assert restored.node_data.matrix.ravel().tolist() == nodes["age"].tolist()


@property_settings
@given(matrices().filter(lambda dense: len(set(dense.shape)) == 1))
def test_from_scipy_square_matrix_round_trips_with_integer_ids(dense):
    graph = nl.Graph.from_scipy(csr_array(dense))
    assert graph.ids.to_list() == list(range(len(dense)))
    np.testing.assert_array_equal(graph.to_scipy().toarray(), dense)


def test_from_scipy_stored_zero_is_dropped_without_mutating_input():
    matrix = coo_array((np.int8([100, 100, 0]), ([0, 0, 1], [1, 1, 2])), (3, 3))
    graph = nl.Graph.from_scipy(matrix)
    assert graph.to_edges().rows() == [(0, 1, 200)]
    assert "1 stored zero" in graph.account
    assert matrix.data.tolist() == [100, 100, 0]
    assert matrix.dtype == np.int8


def test_from_networkx_other_keys_become_text_ids():
    assert nl.Graph.from_networkx(nx.grid_2d_graph(1, 2)).to_edges().rows() == [("(0, 0)", "(0, 1)")]
    with pytest.raises(nl.InputError, match="several nodes are written '1'"):
        nl.Graph.from_networkx(nx.Graph([(1, "1")]))


def test_from_networkx_mixed_attribute_types_round_trip():
    nx_graph = nx.MultiGraph()
    nx_graph.add_node("a", x=np.array([1.0, 2.0]), label=["p", "q"], id=9, seen=torch.tensor(3))
    nx_graph.add_edge("a", "b", relation="likes", since=2000, weight=2)
    nx_graph.add_edge("a", "b", relation="likes", since=2010)
    nx_graph.add_edge("b", "a", relation="knows", source="survey")
    graph = nl.Graph.from_networkx(nx_graph)
    assert not graph.directed
    assert graph.to_nodes().rows() == [("a", "p|q", 3), ("b", None, None)]
    assert list(graph.to_networkx().edges(data=True)) == [
        ("a", "b", {"weight": 3, "relation": "likes", "since": 2005}),
        ("a", "b", {"weight": 1, "relation": "knows", "source attribute": "survey"}),
    ]
    np.testing.assert_array_equal(graph.to_networkx().nodes["a"]["x"], [1, 2])


def test_from_networkx_undirected_as_directed_has_both_arcs():
    assert nl.Graph.from_networkx(nx.Graph([(0, 1)]), directed=True).to_edges().rows() == [(0, 1), (1, 0)]


@pytest.mark.parametrize("y", [[0, -1, 2], [0.5, 1.0, 7.0], [[1.0, 1], [0, 1], [0, 0]]])
def test_from_pyg_data_round_trips(y):
    masks = {f"{part}_mask": torch.arange(3) == index for index, part in enumerate(["train", "val", "test"])}
    data = Data(
        torch.eye(3), SYMMETRIC_EDGE_INDEX, torch.tensor([[1.0, 2]] * 2 + [[3, 4]] * 2), torch.tensor(y), **masks
    )
    data.edge_weight = torch.tensor([2.0, 2, 3, 3])
    data.edge_type = torch.tensor([1, 1, 0, 0])
    graph = nl.Graph.from_pyg(data)
    assert not graph.directed
    assert graph.node_data.split.to_list() == ["train", "val", "test"]
    restored = graph.to_pyg()
    for name, value in data:
        assert torch.equal(restored[name], value), name


def test_from_pyg_regression_keeps_minus_one():
    data = Data(torch.eye(3), SYMMETRIC_EDGE_INDEX, y=torch.tensor([-1.0, 0, 1]))
    assert nl.Graph.from_pyg(data, regression=True).node_data.target.to_list() == [-1, 0, 1]


def test_from_pyg_graph_level_label_gives_no_node_labels():
    graph = nl.Graph.from_pyg(Data(torch.eye(3), SYMMETRIC_EDGE_INDEX, y=torch.tensor([1])))
    assert graph.node_data.label is None
    assert "unused: 'y'" in graph.account


def test_to_pyg_reserved_column_name_gets_suffix():
    data = nl.Graph.from_edges([(0, 1)], nodes=pl.DataFrame({"id": [0, 1], "batch": ["a", "b"]})).to_pyg()
    assert (data.batch, data.batch_attribute) == (None, ["a", "b"])


def test_from_pyg_asymmetric_edges_are_directed():
    assert nl.Graph.from_pyg(Data(edge_index=SYMMETRIC_EDGE_INDEX[:, :3], num_nodes=4)).directed


@pytest.mark.parametrize(
    ("values", "directed"), [([1.0, -1, 2, -2], True), ([1.0, 1, 2, 3], True), ([0.0, -0.0, np.nan, np.nan], False)]
)
def test_from_pyg_edge_attr_of_each_direction_survives(values, directed):
    edge_attr = torch.tensor(values)[:, None]
    graph = nl.Graph.from_pyg(Data(edge_index=SYMMETRIC_EDGE_INDEX, edge_attr=edge_attr, num_nodes=3))
    assert graph.directed == directed
    np.testing.assert_array_equal(graph.to_pyg().edge_attr, edge_attr)


@pytest.mark.parametrize(
    ("y", "node_type", "expected"),
    [
        ([1, 2, -1], None, ["1", "2", None]),
        ([1.0, 0.0, -1.0], None, ["1", "0", None]),
        ([1, 1, -1], None, ["1", "1", "-1"]),
        ([1, 1, -1], [0, 0, 1], ["1", "1", None]),
        ([1, -1, -1], [0, 0, 1], ["1", "-1", None]),
        ([[1, 1], [0, 1], [-1, -1]], [0, 0, 1], ["0|1", "1", None]),
    ],
)
def test_from_pyg_label_of_minus_one_is_missing_unless_a_sign(y, node_type, expected):
    node_type = node_type and torch.tensor(node_type)
    data = Data(edge_index=SYMMETRIC_EDGE_INDEX, y=torch.tensor(y), node_type=node_type, num_nodes=3)
    assert nl.Graph.from_pyg(data).node_data.label.to_list() == expected


@pytest.mark.parametrize("collate", [list, Batch.from_data_list])
def test_from_pyg_batch_gives_collection(collate):
    data_list = [
        Data(torch.rand(count, 2), SYMMETRIC_EDGE_INDEX[:, : 2 * count - 2], y=torch.tensor([count]))
        for count in (3, 1, 2)
    ]
    graph = nl.Graph.from_pyg(collate(data_list))
    assert graph.to_graphs().rows() == [(0, 3), (1, 1), (2, 2)]
    assert graph.to_nodes()["graph"].to_list() == [0, 0, 0, 1, 2, 2]
    for restored, part in zip(graph.to_pyg().to_data_list(), data_list, strict=True):
        assert all(torch.equal(restored[name], value) for name, value in part)


def test_to_pyg_named_collection_round_trips():
    nodes = pl.DataFrame({"id": list("abcd"), "graph": list("GHGH"), "atom": list("CNOC")})
    edges = pl.DataFrame({"source": ["a", "b"], "target": ["c", "d"], "bond": ["single", "double"]})
    graph = nl.Graph.from_edges(edges, nodes=nodes, graphs=pl.DataFrame({"graph": ["G", "H"], "label": ["no", "yes"]}))
    restored = nl.Graph.from_pyg(graph.to_pyg())
    assert restored.to_nodes().sort("id").equals(nodes)
    assert restored.to_edges(features=True).equals(edges)
    assert restored.to_graphs().equals(graph.to_graphs())


@pytest.mark.parametrize(
    ("convert", "value", "message"),
    [
        (nl.Graph.from_pyg, [HeteroData()], "to_homogeneous"),
        (nl.Graph.from_pyg, Data(x=torch.eye(2), edge_index=SYMMETRIC_EDGE_INDEX), "from 0 to 1"),
        (nl.Graph.from_pyg, Data(torch.eye(3), SYMMETRIC_EDGE_INDEX, y=torch.ones(2)), "y has 2 rows"),
        (nl.Graph.from_pyg, nx.path_graph(3), "takes Data"),
        (nl.Graph.from_networkx, [(1, 2)], "takes a NetworkX graph"),
        (nl.Graph.from_scipy, "edges.npz", "matrix of numbers"),
    ],
)
def test_converters_wrong_object_raise_input_error(convert, value, message):
    with pytest.raises(nl.InputError, match=message):
        convert(value)


@pytest.mark.parametrize(
    ("value", "type_name", "call"),
    [
        (nx.path_graph(3), "networkx.Graph", "nl.Graph.from_networkx(graph)"),
        (pl.DataFrame({"source": [0], "target": [1]}), "polars.DataFrame", "nl.Graph.from_edges(edges)"),
        ("edges.csv", "str", "nl.read('edges.csv')"),
        ([(0, 1)], "list", "nl.Graph.from_edges(edges)"),
        (np.eye(4), "numpy.ndarray", "nl.Graph.from_scipy(matrix)"),
        (SYMMETRIC_EDGE_INDEX.numpy(), "numpy.ndarray", "nl.Graph.from_edges(edges.T)"),
        (Data(edge_index=SYMMETRIC_EDGE_INDEX), "torch_geometric.Data", "nl.Graph.from_pyg(data)"),
        (HeteroData(), "torch_geometric.HeteroData", "nl.Graph.from_pyg(data)"),
        (None, "NoneType", "nl.read(path)"),
    ],
)
def test_embed_other_type_raises_with_type_and_constructor(value, type_name, call):
    with pytest.raises(nl.InputError) as caught:
        nl.embed(value)
    assert f"not {type_name}. Make one with {call}" in str(caught.value)


def test_embed_integer_ids_stay_integers():
    graph = nl.Graph.from_networkx(nx.karate_club_graph())
    assert nl.embed(graph, nl.DeepWalk(dimensions=8), seed=0, workers=1, quiet=True).ids == list(range(34))


def test_from_edges_plain_tuples_import_no_optional_library():
    code = """import sys, nodeloom as nl
nl.Graph.from_edges([(1, 2)]).to_nodes(), nl.read
assert not {"networkx", "scipy", "torch", "pandas", "sklearn", "xlsxwriter"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
