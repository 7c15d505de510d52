"""A released model binds to its training graph, and after `add_edges` it answers as `predict` on the whole graph."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
import threadpoolctl
import torch
from polars.testing import assert_frame_equal
from test_release_0_2_models import MODEL_DIRECTORY, MODEL_NAMES, build_graph, read_input

import nodeloom as nl
from nodeloom.runtime.concurrency import hold_compute_lock

TIMEOUT_SECONDS = 60
NODE_MODEL_NAMES = [name for name in MODEL_NAMES if name.startswith(("classify", "embed", "communities", "anomalies"))]


def run_beside_task(query):
    """Return `query()`, which must neither wait for a running task nor change the process-wide state of that task."""
    with ThreadPoolExecutor(1) as pool, hold_compute_lock(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(threadpoolctl._ThreadpoolLimiter, "_set_threadpool_limits")
        rng_state = torch.get_rng_state()
        output = pool.submit(query).result(TIMEOUT_SECONDS)
        assert torch.equal(torch.get_rng_state(), rng_state)
    return output


@pytest.mark.parametrize("model_name", NODE_MODEL_NAMES)
def test_predict_nodes_released_model_after_add_edges_equals_predict(model_name):
    model = nl.load(MODEL_DIRECTORY / model_name)
    graph = build_graph(model_name)
    predictor = model.bind(build_graph(model_name, include_new=False), workers=1)
    known_count = predictor.graph.num_nodes
    edges = read_input("edges.csv", include_new=True).filter("is_new")
    if "integers" in model_name:
        edges = edges.with_columns(pl.col("source", "target").str.strip_prefix("n").cast(pl.Int64))
    nodes = pl.DataFrame(graph.node_data.table.columns)[known_count:]
    features = None if graph.node_data.matrix is None else graph.node_data.matrix[known_count:]
    predictor = predictor.add_edges(edges[:2], nodes=nodes, features=features).add_edges(edges[2:])
    result = model.predict(graph, workers=1, quiet=True)
    expected = result.to_frame() if model.task == "embed" else result.table
    expected = expected.reverse()  # the first queries, of the new nodes, are answered without the whole table
    actual = run_beside_task(lambda: pl.concat([predictor.predict_nodes(id) for id in expected["id"]]))
    assert_frame_equal(actual, expected, abs_tol=1e-5)


@pytest.mark.parametrize("model_name", [name for name in MODEL_NAMES if name.startswith("links")])
def test_link_queries_released_model_after_add_edges_equal_predict(model_name):
    model = nl.load(MODEL_DIRECTORY / model_name)
    old_graph = build_graph(model_name, include_new=False)
    graph = build_graph(model_name)
    edges = read_input("edges.csv", include_new=True).filter("is_new").select("source", "target")
    new_nodes = {}
    if "bipartite" in model_name:
        edges = edges.with_columns(target="item_" + pl.col("target"))
    else:
        new_nodes = {
            "nodes": graph.ids[old_graph.num_nodes :],
            "features": graph.node_data.matrix[old_graph.num_nodes :],
        }
    predictor = model.bind(old_graph, workers=1).add_edges(edges, **new_nodes)
    expected = model.predict(graph, top=2, workers=1, quiet=True).table
    actual = run_beside_task(lambda: predictor.recommend_targets(expected["source"], top=2))
    assert_frame_equal(actual, expected, abs_tol=1e-5)
    pairs = expected.drop("score")
    assert_frame_equal(predictor.score_pairs(pairs), model.predict(graph, pairs=pairs, quiet=True).table, abs_tol=1e-5)
