"""Typed graphs from and to PyG's `HeteroData`, and to frames and NetworkX."""

import warnings

import numpy as np
import polars as pl
import pytest
import torch

import nodeloom as nl

with warnings.catch_warnings(action="ignore"):
    from torch_geometric.data import HeteroData
    from torch_geometric.transforms import ToUndirected


def create_hetero_data():
    data = HeteroData()
    data["user"].update({"x": torch.arange(6.0).reshape(3, 2), "y": torch.tensor([0, -1, 2])})
    data["user"].train_mask = torch.tensor([True, False, False])
    data["user"].test_mask = torch.tensor([False, False, True])
    data["movie"].num_nodes = 4
    data["user", "rated", "movie"].update(
        {
            "edge_index": torch.tensor([[0, 0, 2, 0], [1, 2, 0, 1]]),
            "edge_attr": torch.tensor([[1.0], [2.0], [3.0], [4.0]]),
            "edge_label": torch.tensor([0.5, 4.5, 3.0, 1.0]),
            "time": torch.tensor([10, 30, 20, 40]),
        }
    )
    data["user", "follows", "user"].edge_index = torch.tensor([[0, 2], [1, 1]])
    return data


@pytest.mark.parametrize("transform", [None, ToUndirected(), ToUndirected(merge=False)])
def test_from_pyg_with_hetero_data_keeps_rows_and_drops_reverse_types(transform):
    data = transform(create_hetero_data()) if transform else create_hetero_data()
    graph = nl.Graph.from_pyg(data)
    assert graph.relation_names == ("rated", "follows")
    assert graph.directed == (transform is None)
    assert graph.to_nodes("user").rows() == [(0, 0, "train"), (1, None, None), (2, 2, "test")]
    assert len(graph.to_nodes("movie")) == 4
    rated = graph.get_edge_store("rated")
    assert graph.to_edges(edge_type="rated").rows() == [(0, 1), (0, 2), (2, 0), (0, 1)]
    assert rated.times.tolist() == [10, 30, 20, 40]
    assert rated.data.target.to_list() == [0.5, 4.5, 3.0, 1.0]
    assert sorted(map(sorted, graph.to_edges(edge_type="follows").rows())) == [[0, 1], [1, 2]]


def test_to_pyg_with_types_round_trips_and_adds_reverse_types():
    expected = create_hetero_data()
    data = nl.Graph.from_pyg(expected).to_pyg()
    assert data.validate()
    assert set(data.edge_types) == {*expected.edge_types, ("movie", "rev_rated", "user")}
    for key in [*expected.node_types, *expected.edge_types]:
        for name, values in expected[key].items():
            np.testing.assert_array_equal(data[key][name], values)
    assert data["rev_rated"].edge_index.equal(data["rated"].edge_index.flip(0))
    assert "edge_label" not in data["rev_rated"]


def test_from_pyg_with_mirrored_types_of_one_name_keeps_one():
    data = HeteroData()
    for other in "actor", "director":
        data["movie", "to", other].edge_index = torch.tensor([[0, 1], [2, 0]])
        data[other, "to", "movie"].edge_index = torch.tensor([[0, 2], [1, 0]])
    graph = nl.Graph.from_pyg(data)
    assert graph.relation_names == ("movie_to_actor", "movie_to_director")
    assert (graph.num_nodes, graph.num_edges) == (8, 4)


def test_from_pyg_with_index_beyond_its_type_names_the_edge_type():
    data = create_hetero_data()
    data["rated"].edge_index[1, 0] = 4
    with pytest.raises(nl.InputError, match=r"'rated', 'movie'.* from 0 to 2 and from 0 to 3"):
        nl.Graph.from_pyg(data)


def build_shop():
    nodes = {"user": {"id": ["ann", "bo"], "label": ["a", "b"], "type": ["new", "old"]}, "item": {"id": [1, 2]}}
    rows = {"source": ["ann", "ann"], "target": [2, 2], "amount": [1.5, 2.5], "date": ["2024-01-01", "2024-01-02"]}
    return nl.Graph.from_tables(nodes, {("user", "bought", "item"): rows, ("item", "like", "item"): [(1, 2)]})


def test_to_pyg_with_text_ids_and_classes_round_trips():
    graph = nl.Graph.from_pyg(build_shop().to_pyg())
    assert graph.to_nodes().equals(build_shop().to_nodes())
    assert graph.to_edges().equals(build_shop().to_edges())
    assert graph.get_edge_store("bought").times.tolist() == build_shop().get_edge_store("bought").times.tolist()


def test_converters_with_types_keep_each_row_and_its_types():
    graph = build_shop()
    assert graph.to_nodes().columns == ["type", "id", "label", "type attribute"]
    assert graph.to_edges(features=True).rows() == [
        ("user", "ann", "bought", "item", 2, 1.5, "2024-01-01"),
        ("user", "ann", "bought", "item", 2, 2.5, "2024-01-02"),
        ("item", "1", "like", "item", 2, None, None),
    ]
    converted = graph.to_networkx()
    assert converted.nodes["user:ann"] == {"type": "user", "label": "a", "type attribute": "new"}
    assert [edge["amount"] for edge in converted["user:ann"]["item:2"].values()] == [1.5, 2.5]


def test_to_edges_with_split_keeps_held_out_rows_held_out():
    rows = [("a", "b", "train"), ("b", "c", "test"), ("b", "a", "test"), ("a", "c", None)]
    graph = nl.Graph.from_edges(pl.DataFrame(rows, ["source", "target", "split"], orient="row"))
    assert graph.to_edges().rows() == [("a", "b", "train"), ("a", "c", None), ("b", "c", "test")]
