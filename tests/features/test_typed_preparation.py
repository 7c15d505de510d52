import json

import numpy as np
import pytest
from scipy.sparse import issparse

from nodeloom.config.errors import InputError
from nodeloom.estimators.registry import MODEL_SCHEMA
from nodeloom.features import Preparation
from nodeloom.graph import Graph
from nodeloom.graph.adjacency import to_dense
from nodeloom.io.codec import DataclassCodec

USERS = {"id": ["a", "b", "c", "d"], "age": [20, 30, 45, 70], "zip": [10, 10, 99, 99]}
ITEMS = {"id": ["a", "x", "y"], "age": [1, 9, 2], "title": ["red wool hat", "blue wool coat", "red rain coat"]}
BOUGHT = {"source": ["a", "a", "b"], "target": ["x", "x", "y"], "price": [1.0, 3.0, 8.0]}
FOLLOWS = {"source": ["a", "c"], "target": ["b", "d"], "price": [5.0, 500.0]}
EDGES = {("user", "bought", "item"): BOUGHT, ("user", "follows", "user"): FOLLOWS}


def encode_by_name(preparation, graph):
    columns = to_dense(preparation.nodes(graph)).T
    return dict(zip(map(str, preparation.list_node_features()), columns, strict=True))


def test_nodes_typed_graph_equals_each_table_encoded_alone():
    graph = Graph.from_tables(nodes={"user": USERS, "item": ITEMS}, edges=EDGES, categorical="user.zip")
    actual = encode_by_name(Preparation.fit(graph), graph)
    for store, table, options in zip(graph.node_stores, (USERS, ITEMS), ({"categorical": "zip"}, {}), strict=True):
        alone = Graph.from_edges([("a", "a")], nodes=table, **options)
        expected = encode_by_name(Preparation.fit(alone), alone)
        expected = {
            name.replace(" in ", f" in {store.name}.") if " in " in name else f"{store.name}.{name}": values
            for name, values in expected.items()
        }
        for name, values in (expected | {f"type = {store.name}": np.ones(len(store.ids))}).items():
            np.testing.assert_array_equal(actual.pop(name), np.pad(values, (store.start, 7 - store.stop)))
        assert {"user": "user.zip = 99", "item": "'wool' in item.title"}[store.name] in expected
    assert not actual


def test_encode_node_parts_wide_rare_type_is_sparse_in_any_type_order():
    users = {"id": range(300), "age": np.arange(300) % 7}
    items = {"table": {"id": range(3)}, "features": np.random.default_rng(0).normal(size=(3, 200))}
    edges = {("user", "bought", "item"): {"source": [0], "target": [1]}}
    graph = Graph.from_tables(nodes={"user": users, "item": items}, edges=edges)
    codec = DataclassCodec(MODEL_SCHEMA)
    preparation = codec.decode(json.loads(json.dumps(codec.encode(Preparation.fit(graph)))))
    dense, sparse = preparation.encode_node_parts(graph)
    assert (dense.shape, issparse(sparse), sparse.nnz) == ((303, 3), True, 600)
    np.testing.assert_array_equal(sparse[300:].toarray(), preparation.encode_node_type(graph, "item")[0])
    reordered = Graph.from_tables(nodes={"item": items, "user": users}, edges=edges)
    expected = np.roll(preparation.nodes(graph).toarray(), 3, axis=0)
    np.testing.assert_array_equal(preparation.nodes(reordered).toarray(), expected)
    with pytest.raises(InputError, match="node types"):
        preparation.nodes(Graph.from_edges([(0, 1)]))


@pytest.mark.parametrize("directed", [False, True])
def test_edges_typed_graph_has_columns_for_each_type(directed):
    graph = Graph.from_tables(nodes={"user": USERS, "item": ITEMS}, edges=EDGES, directed=directed)
    arcs = zip(graph.ids.gather(graph.sources()), graph.ids.gather(graph.indices), strict=True)
    actual = dict(zip(arcs, Preparation.fit(graph).edges(graph), strict=True))
    mean_price = (2 - 4) / np.std(BOUGHT["price"])
    np.testing.assert_allclose([actual["user:a", "item:x"], actual["item:x", "user:a"]], [[mean_price, 0]] * 2, 1e-6)
    np.testing.assert_allclose(actual["user:c", "user:d"], [0, 1], 1e-6)


def test_fit_on_rows_is_independent_of_other_rows():
    def fit_preparation(last_age, last_price):
        users = {"table": USERS | {"age": [20, 30, 45, last_age]}, "features": np.array([[1.0], [2], [5], [last_age]])}
        edges = EDGES | {("user", "bought", "item"): BOUGHT | {"price": [1.0, 3.0, last_price]}}
        graph = Graph.from_tables(nodes={"user": users, "item": ITEMS | {"title": list("xxy")}}, edges=edges)
        return Preparation.fit(graph, np.arange(3), edge_rows={"bought": np.arange(2)}), Preparation.fit(graph)

    first = fit_preparation(70, 8.0)
    second = fit_preparation(-500, 1e6)
    assert first[0] == second[0]
    assert first[1] != second[1]
