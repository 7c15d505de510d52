"""A bound model of `links` gives the scores of `predict`, also after `add_edges` and from several threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.evaluation import evaluators

NODE_COUNT = 100
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
CASES = {
    "plain": ([], {}),
    "directed weighted": (["weight"], {"directed": True}),
    "ratings": (["rating"], {}),
    "bipartite": ([], {"bipartite": True}),
    "times": (["time"], {}),
    "directed times and ratings": (["time", "rating"], {"directed": True}),
    "typed": (["user_id"], {}),
    "typed times": (["user_id", "time"], {}),
}


def create_rows(columns, count, node_count, seed):
    """The times of later batches overlap those of earlier ones, and the last batches may have self-loops."""
    rng = np.random.default_rng(seed)
    sources = rng.integers(node_count, size=count)
    rows = pl.DataFrame(
        {"source": sources, "target": (sources + rng.integers(0 if seed > 1 else 1, 15, count)) % node_count}
    )
    values = {
        "weight": rng.random(count) + 0.1,
        "rating": rng.integers(1, 6, count),
        "time": rng.integers(900, size=count) + 300 * seed,
    }
    rows = rows.with_columns(**{name: values[name] for name in columns if name in values})
    return rows.rename({"source": "user_id", "target": "item_id"}) if "user_id" in columns else rows


@pytest.mark.parametrize("case", CASES)
def test_score_pairs_after_add_edges_equals_predict_on_all_rows(case, monkeypatch):
    monkeypatch.setattr(evaluators, "BOOTSTRAP_SAMPLE_COUNT", 2)
    columns, options = CASES[case]
    rows = create_rows(columns, 600, NODE_COUNT, 0)
    graph = nl.Graph.from_edges(rows, **options)
    model = nl.links(graph, pairs=rows[:1], effort="low", **RUN_OPTIONS).model
    first = predictor = model.bind(graph)
    for seed in range(4):
        if seed:
            added = create_rows(columns, 20, NODE_COUNT + 20 * seed, seed)
            rows = pl.concat([rows, added])
            predictor = predictor.add_edges(added)
        pairs = pl.concat([rows[-40:], rows[-300:].with_columns(pl.nth(1).shuffle(0))]).drop(
            "weight", "rating", strict=False
        )
        if "time" in columns:
            pairs = pairs.with_columns(time=pl.when(pl.int_range(pl.len()) % 2 == 0).then(pl.col("time")))
        expected = model.predict(nl.Graph.from_edges(rows, **options), pairs=pairs, **RUN_OPTIONS).table
        table = predictor.score_pairs(pairs)
        assert table.drop("score").equals(expected.drop("score"))
        assert table["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), rel=1e-5)
        if not seed:
            first_pairs = pairs
            first_table = table
    assert first.score_pairs(first_pairs).equals(first_table)
    fresh = predictor.add_edges(added[:1])
    with ThreadPoolExecutor(4) as pool:
        single_rows = list(pool.map(lambda index: fresh.score_pairs(pairs[index]), range(40, 70)))
    assert pl.concat(single_rows).equals(predictor.add_edges(added[:1]).score_pairs(pairs[40:70]))
