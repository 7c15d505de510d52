"""A model of an untyped `user_id,item_id` table on a grown table whose ids collide."""

import numpy as np
import polars as pl
import pytest

import nodeloom as nl

OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
TRAINING_OPTIONS = {"effort": "low", **OPTIONS}


def build_tables():
    """Return the training rows, the grown rows, and those with other ids for the new user 100 and the new item 3."""
    rng = np.random.default_rng(0)
    users, items = np.nonzero(rng.random((30, 12)) < 0.4)
    old = pl.DataFrame({"user_id": users, "item_id": items + 100})
    grown, renamed = (
        pl.concat([old, pl.DataFrame({"user_id": [user, 5, 6], "item_id": [101, item, item]})])
        for user, item in [(100, 3), (50, 150)]
    )
    return old, grown, renamed


def test_edge_model_treats_a_colliding_id_as_a_new_node(tmp_path):
    old, grown, renamed = build_tables()
    graph = nl.Graph.from_edges(old.with_columns(label=pl.col("item_id") % 2))
    nl.classify_edges(graph, **TRAINING_OPTIONS).model.save(tmp_path / "model")
    model = nl.load(tmp_path / "model")
    for row_count in len(grown), 3:  # the last rows alone have no collision among themselves
        actual, expected = (
            model.predict(nl.Graph.from_edges(table.tail(row_count)), **OPTIONS).table for table in (grown, renamed)
        )
        assert actual.select("source", "target").rows() == grown.tail(row_count).rows()
        np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-3)


def test_node_model_names_a_colliding_node_by_its_kind():
    old, grown, _ = build_tables()
    nodes = pl.DataFrame({"user_id": range(30), "age": range(30), "label": ["young"] * 15 + ["old"] * 15})
    model = nl.classify(nl.Graph.from_edges(old, nodes=nodes), **TRAINING_OPTIONS).model
    predictions = dict(
        model.predict(nl.Graph.from_edges(grown, nodes=nodes), **OPTIONS).table.rows_by_key("id").items()
    )
    assert predictions.keys() == {*map(str, [*range(30), *range(100, 112)]), "user:100", "item:3"}
    assert predictions["3"][0][0] == "young"


@pytest.mark.parametrize("directed", [None, True])
def test_link_model_scores_a_pair_with_a_colliding_id(directed):
    old, grown, renamed = build_tables()
    model = nl.links(nl.Graph.from_edges(old, directed=directed), **TRAINING_OPTIONS).model
    actual, expected = (
        model.predict(nl.Graph.from_edges(table, directed=directed), pairs=pairs, **OPTIONS).table
        for table, pairs in [(grown, [(100, 100), (3, 3)]), (renamed, [(50, 100), (3, 150)])]
    )
    assert actual.select("source", "target").rows() == [("user:100", "100"), ("3", "item:3")]
    np.testing.assert_allclose(actual["score"], expected["score"], atol=0.05)
