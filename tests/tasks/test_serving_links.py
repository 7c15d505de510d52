"""A bound model of `links` answers as `predict` does on the grown graph."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import nodeloom as nl

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
OLD_ROW_COUNT = 400
COLUMNS_BY_KIND = {
    "plain": {"source": "source", "target": "target"},
    "timed": {"source": "source", "target": "target", "time": "time"},
    "typed": {"source": "user_id", "target": "item_id"},
    "rated": {"source": "user_id", "target": "item_id", "rating": "rating", "time": "timestamp"},
}


def generate_rows(kind):
    """Edges mostly within four groups. The rows from `OLD_ROW_COUNT` on also have new nodes."""
    rng = np.random.default_rng(0)
    bounds = np.repeat([15, 17], [OLD_ROW_COUNT, 40])
    groups = rng.integers(4, size=len(bounds))
    rows = pl.DataFrame({role: 4 * rng.integers(bounds) + groups for role in ("source", "target")})
    rows = rows.with_columns(rating=rng.integers(1, 6, len(bounds)), time=np.arange(len(bounds)))
    return rows.select(pl.col(role).alias(name) for role, name in COLUMNS_BY_KIND[kind].items())


@pytest.fixture(scope="module", params=COLUMNS_BY_KIND)
def trained(request):
    rows = generate_rows(request.param)
    graph = nl.Graph.from_edges(rows[:OLD_ROW_COUNT])
    model = nl.links(graph, top=3, effort="low", **RUN_OPTIONS).model
    return model, rows, model.bind(graph, workers=1)


def test_link_queries_after_add_edges_equal_predict(trained):
    model, rows, predictor = trained
    predictor = predictor.add_edges(rows[OLD_ROW_COUNT : OLD_ROW_COUNT + 15].rows())
    predictor = predictor.add_edges(rows[OLD_ROW_COUNT + 15 :])
    graph = nl.Graph.from_edges(rows)
    expected = model.predict(graph, top=3, **RUN_OPTIONS).table
    sources = expected["source"].unique(maintain_order=True)
    with ThreadPoolExecutor(3) as pool:
        frames = list(pool.map(lambda source: predictor.recommend_targets([source], top=3), sources))
    assert_frame_equal(pl.concat(frames), expected, abs_tol=1e-5)
    selected = model.predict(graph, ids=sources[[5, 2]], top=3, **RUN_OPTIONS).table
    assert_frame_equal(selected, pl.concat([frames[5], frames[2]]), abs_tol=1e-5)

    pairs = rows.drop("rating", strict=False).with_columns(pl.nth(1).reverse())[-30:]
    for query in pairs, pairs[:, :2]:
        expected = model.predict(graph, pairs=query, **RUN_OPTIONS).table
        assert_frame_equal(predictor.score_pairs(query), expected, abs_tol=1e-5)
        assert_frame_equal(predictor.score_pairs(query.rows()[:1]), expected[:1], abs_tol=1e-5)


def test_add_edges_link_model_keeps_no_reference_to_intermediate_graph(trained):
    _, rows, predictor = trained
    predictor = predictor.add_edges(rows[-20:-10])
    reference = weakref.ref(predictor.graph.indices)
    predictor = predictor.add_edges(rows[-10:])
    gc.collect()
    assert reference() is None


def test_link_queries_invalid_input_names_cause(trained):
    model, rows, predictor = trained
    assert predictor.score_pairs([]).columns == predictor.recommend_targets([]).columns == ["source", "target", "score"]
    with pytest.raises(nl.UnknownNodeError, match="has the id '999'"):
        predictor.score_pairs([(rows[0, 0], 999)])
    with pytest.raises(nl.InputError, match="`top` must be"):
        predictor.recommend_targets([rows[0, 0]], top=0)
    with pytest.raises(nl.InputError, match="Use `score_pairs`"):
        predictor.predict_nodes([rows[0, 0]])
    with pytest.raises(nl.InputError, match="Pass one of them"):
        model.predict(predictor.graph, pairs=rows[:1], ids=[rows[0, 0]])
