"""A bound model answers as `predict` does, before and after `add_edges` and from several threads."""

import gc
import pickle
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from fastapi.testclient import TestClient
from polars.testing import assert_frame_equal

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.runtime.concurrency import hold_compute_lock
from nodeloom.tasks.serving.node_table import MIN_ROW_QUERY_LIMIT

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
NODE_COUNT = 60
RING_EDGES = [(f"n{node}", f"n{(node + step) % NODE_COUNT}") for node in range(NODE_COUNT) for step in (1, 2)]
NEW_EDGES = [("n0", "n3"), ("new", "n1"), ("newer", "new"), ("n2", "isolated")]
GCN = nl.GCN(epochs=3, hidden=8, dimensions=4)
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples"
TIMEOUT_SECONDS = 60


def create_graph(edges=RING_EDGES, **options):
    rng = np.random.default_rng(0)
    nodes = pl.DataFrame({"id": [*(f"n{node}" for node in range(NODE_COUNT)), "isolated"]}).with_columns(
        label=pl.Series([f"c{node // 20}" for node in range(NODE_COUNT)] + [None]),
        size=rng.normal(size=NODE_COUNT + 1),
        age=rng.normal(size=NODE_COUNT + 1),
    )
    return nl.Graph.from_edges(edges, nodes=nodes, **options)


def predict_table(model, graph, **options):
    result = model.predict(graph, **RUN_OPTIONS, **options)
    return result.to_frame() if model.task == "embed" else result.table


def assert_equals_predict(predictor, model, graph, **options):
    """Single queries come first, since one stale node in a batch would recompute all of it."""
    expected = predict_table(model, graph, **options)
    for row in np.random.default_rng(0).permutation(len(expected))[:12].tolist():
        assert_frame_equal(predictor.predict_nodes(expected[row]), expected[row], abs_tol=1e-5)
    assert_frame_equal(predictor.predict_nodes(expected), expected, abs_tol=1e-5)


@pytest.fixture(scope="module")
def embedding_model():
    return nl.embed(create_graph(), nl.DeepWalk(dimensions=4, num_walks=2, walk_length=8), **RUN_OPTIONS).model


@pytest.fixture(scope="module")
def gnn_model():
    return nl.classify(create_graph(), nl.GCN(epochs=3, hidden=8), **RUN_OPTIONS).model


@pytest.fixture(scope="module")
def community_model():
    return nl.communities(create_graph(), effort="low", **RUN_OPTIONS).model


@pytest.fixture(params=["embedding_model", "gnn_model", "community_model"])
def model(request):
    return request.getfixturevalue(request.param)


def test_add_edges_new_and_old_predictors_equal_predict(model):
    first = model.bind(create_graph(), workers=1)
    predictor = first
    for count in (1, 3, 4):
        predictor = predictor.add_edges(NEW_EDGES[predictor.graph.num_edges - len(RING_EDGES) : count])
        assert_equals_predict(predictor, model, create_graph(RING_EDGES + NEW_EDGES[:count]))
    assert_equals_predict(first, model, create_graph())
    with pytest.raises(nl.UnknownNodeError, match="No node has the id 'new'"):
        first.predict_nodes(["n0", "new"])


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("task", [nl.classify, nl.embed])
def test_add_edges_gnn_keeps_only_rows_outside_receptive_field(task, directed):
    method = GCN if task is nl.embed else nl.GCN(epochs=3, hidden=8)
    model = task(create_graph(directed=directed), method, **RUN_OPTIONS).model
    first = model.bind(create_graph(directed=directed), workers=1)
    expected = predict_table(model, create_graph([*RING_EDGES, ("n10", "n30")], directed=directed))
    cached_count = 0
    predictor = first.add_edges([("n10", "n30")])
    for row in range(len(expected)):
        if predictor._state.earlier.rows[row] >= 0:
            assert_frame_equal(predictor.predict_nodes(expected[row]), expected[row], abs_tol=1e-6)
            cached_count += 1
    assert cached_count >= NODE_COUNT - 2 * (2 * 2 * method.layers + 1)
    assert not predictor._state.table.is_computed


@pytest.mark.parametrize(
    "method",
    [
        nl.GCN(epochs=2, hidden=8, layers=3),
        nl.GAT(epochs=2, hidden=8),
        nl.RGCN(epochs=2, hidden=8),
        nl.GNN(epochs=2, hidden=8, aggregate="janossy", update="gru", jump="lstm"),
    ],
    ids=lambda method: method.name,
)
def test_predict_nodes_stale_gnn_rows_equal_predict_without_whole_table(method):
    edges = [(*edge, 1.0 + index % 3) for index, edge in enumerate(RING_EDGES + NEW_EDGES)]
    graph = create_graph(edges[: len(RING_EDGES)], directed=True)
    model = nl.classify(graph, method, **RUN_OPTIONS).model
    predictor = model.bind(graph, probabilities=True, workers=1).add_edges(edges[len(RING_EDGES) :])
    ids = ["n3", "new", "n40", "n3"]
    expected = predict_table(model, create_graph(edges, directed=True), ids=ids, probabilities=True)[[0, 1, 2, 0]]
    rng_state = torch.get_rng_state()
    assert_frame_equal(predictor.predict_nodes(ids), expected, abs_tol=1e-5)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not predictor._state.table.is_computed
    for _ in range(MIN_ROW_QUERY_LIMIT):
        assert_frame_equal(predictor.predict_nodes("new"), expected[1], abs_tol=1e-5)
    assert predictor._state.table.is_computed


def test_predict_nodes_torch_default_dtype_float64_equals_predict(gnn_model):
    expected = predict_table(gnn_model, create_graph(RING_EDGES + NEW_EDGES), ids=["new"])
    predictor = gnn_model.bind(create_graph(), workers=1)
    torch.set_default_dtype(torch.float64)
    try:
        assert_frame_equal(predictor.add_edges(NEW_EDGES).predict_nodes("new"), expected, abs_tol=1e-5)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_queries_and_add_edges_do_not_wait_for_compute_lock(model):
    predictor = model.bind(create_graph(), workers=1)
    ids = ["n1", "new"]
    with ThreadPoolExecutor(1) as pool, hold_compute_lock():
        future = pool.submit(lambda: predictor.add_edges(NEW_EDGES).predict_nodes(ids))
        assert future.result(TIMEOUT_SECONDS)["id"].to_list() == ids


def test_predict_nodes_concurrent_with_add_edges_equals_predict(model):
    predictor = model.bind(create_graph(), workers=1).add_edges(NEW_EDGES)
    expected = predict_table(model, predictor.graph).reverse()

    def query_and_grow(id):
        predictor.add_edges([(id, "other")])
        return predictor.predict_nodes(id)

    with ThreadPoolExecutor(4) as pool:
        assert_frame_equal(pl.concat(pool.map(query_and_grow, expected["id"])), expected, abs_tol=1e-5)


def test_add_edges_keeps_no_reference_to_intermediate_graph(model):
    predictor = model.bind(create_graph(), workers=1).add_edges(NEW_EDGES[:2])
    reference = weakref.ref(predictor.graph.indices)
    predictor = predictor.add_edges(NEW_EDGES[2:])
    gc.collect()
    assert reference() is None


def test_add_edges_known_node_absent_at_bind_gets_its_trained_vector(embedding_model):
    graph = nl.Graph.from_edges([edge for edge in RING_EDGES if "n5" not in edge])
    predictor = embedding_model.bind(graph).add_edges([("n5", "n40")])
    assert_frame_equal(predictor.predict_nodes("n5"), predict_table(embedding_model, create_graph(), ids=["n5"]))


def test_bind_several_targets_with_probabilities_equals_predict():
    graph = create_graph(label=["label", "age"])
    model = nl.classify(graph, nl.GCN(epochs=2, hidden=4), **RUN_OPTIONS).model
    predictor = model.bind(graph, probabilities=True, workers=1).add_edges(NEW_EDGES)
    assert {"probability_c0_label", "prediction_age"} < set(predictor.predict_nodes("new").columns)
    grown = create_graph(RING_EDGES + NEW_EDGES, label=["label", "age"])
    assert_equals_predict(predictor, model, grown, probabilities=True)


@pytest.mark.parametrize("task", [nl.classify, nl.embed, nl.communities, nl.anomalies])
def test_add_edges_typed_graph_equals_predict(task):
    graph = nl.read(EXAMPLE_DIRECTORY / "shop.toml")
    model = task(graph, effort="low", **RUN_OPTIONS).model
    edges = pl.DataFrame({"customer_id": [9001, 1], "product_id": [3, 9002], "amount": [5.0, 7.5]})
    predictor = model.bind(graph, workers=1).add_edges(edges, nodes={"id": [9001], "age": [33]}, node_type="customer")
    assert_equals_predict(predictor, model, predictor.graph)
    assert predictor.predict_nodes([9001, "customer:1"])["id"].to_list() == ["9001", "1"]
    with pytest.raises(nl.InputError, match="type 'customer'" if task is nl.classify else "as in 'customer:1'"):
        predictor.predict_nodes([1, 9002])


def test_add_edges_cell_that_model_cannot_parse_raises_at_once(gnn_model):
    predictor = gnn_model.bind(create_graph(), workers=1)
    with pytest.raises(nl.InputError, match="nodes, row 2: 'age' is 'old'"):
        predictor.add_edges([], nodes={"id": ["a", "b"], "age": ["1.5", "old"]})
    assert len(predictor.add_edges([], nodes={"id": ["a", "b"], "age": ["1.5", "NA"]}).predict_nodes("a")) == 1


def test_queries_accept_tensors_and_column_dicts_but_no_pickling():
    graph = nl.Graph.from_edges([(1, 2), (2, 3)])
    predictor = nl.communities(graph, effort="low", **RUN_OPTIONS).model.bind(graph).add_edges(torch.tensor([[3, 4]]))
    for ids in torch.tensor([4]), np.array(4), {"id": [4]}:
        assert predictor.predict_nodes(ids)["id"].to_list() == [4]
    with pytest.raises(TypeError, match="`bind` in each process"):
        pickle.dumps(predictor)


def test_bound_predictor_unsupported_query_names_alternative(community_model):
    predictor = community_model.bind(create_graph())
    assert predictor.predict_nodes([]).columns == ["id", "community"]
    with pytest.raises(nl.InputError, match=r"no `score_pairs`\. Use `predict_nodes`"):
        predictor.score_pairs([("n0", "n1")])
    with pytest.raises(nl.InputError, match="no `recommend_targets`"):
        predictor.recommend_targets(["n0"])
    with pytest.raises(nl.InputError, match="takes no `probabilities`"):
        community_model.bind(create_graph(), probabilities=True)
    model = nl.load(Path(__file__).parents[1] / "models/0.2.0/models/relations-complex-typed-directed")
    with pytest.raises(nl.InputError, match="relations cannot be bound"):
        model.bind(create_graph())


def test_predict_ids_returns_those_rows_in_order(model):
    table = predict_table(model, create_graph())
    assert_frame_equal(predict_table(model, create_graph(), ids=["n7", "n2", "n7"]), table[[7, 2]])
    with pytest.raises(nl.UnknownNodeError, match="'n99'"):
        model.predict(create_graph(), ids=["n99"])
    with pytest.raises(nl.InputError, match="is a single id"):
        model.predict(create_graph(), ids="n7")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("New York\n#tag\na, b\n", ["New York", "#tag", "a, b"]),
        ("\ufeffid\r\nNew York\r\n007\r\n", ["New York", "007"]),
        ('note,id,type\nx,"a, b",y\nx,007,y\n', ["a, b", "007"]),
        ('"007"\n"New York"\n', ["007", "New York"]),
        ("7\n007\n", "No node has the id '7'"),
        ("Old York\nNew York\n", "neither an id nor a header"),
        ("id\n", "there are no ids"),
    ],
)
def test_predict_ids_file_keeps_every_id(text, expected, tmp_path, capsys):
    graph = nl.Graph.from_edges([("New York", "#tag"), ("#tag", "a, b"), ("a, b", "007")])
    graph.save(tmp_path / "graph.nodeloom")
    nl.communities(graph, effort="low", **RUN_OPTIONS).model.save(tmp_path / "model")
    (tmp_path / "ids.txt").write_bytes(text.encode())
    paths = [str(tmp_path / name) for name in ("model", "graph.nodeloom", "ids.txt", "out.parquet")]
    status = run(["predict", paths[0], paths[1], "--ids", paths[2], "-o", paths[3]])
    if isinstance(expected, str):
        assert (status, expected in capsys.readouterr().err) == (2, True)
    else:
        assert pl.read_parquet(paths[3])["id"].to_list() == expected


def test_example_app_answers_nodes_and_maps_errors_to_statuses(community_model, tmp_path, monkeypatch):
    community_model.save(tmp_path / "model")
    create_graph().save(tmp_path / "graph.nodeloom")
    monkeypatch.setenv("MODEL", str(tmp_path / "model"))
    monkeypatch.setenv("EDGES", str(tmp_path / "graph.nodeloom"))
    client = TestClient(runpy.run_path(str(EXAMPLE_DIRECTORY / "serve.py"))["create_app"]())
    assert client.get("/nodes/new").status_code == 404
    assert client.get("/score?source=n0&target=n1").status_code == 422
    assert client.post("/edges", json=NEW_EDGES).json() == {"nodes": NODE_COUNT + 3}
    expected = predict_table(community_model, create_graph(RING_EDGES + NEW_EDGES), ids=["new"])
    assert [client.get("/nodes/new").json()] == expected.to_dicts()
