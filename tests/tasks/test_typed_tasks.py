"""The tasks on a typed graph, whose ids collide across types, and their models on a grown one."""

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.estimators import link_prediction
from nodeloom.features.node_projection import NodeFeatureProjection
from nodeloom.runtime.context import RunContext

USER_COUNT = 90
MOVIE_COUNT = 60
GROUP_COUNT = 3
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
FAST_WALKS = nl.Node2Vec(dimensions=16, num_walks=10, walk_length=20)


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    budget = link_prediction.BUDGETS["medium"]._replace(max_fold_count=3, max_rounds=30)
    monkeypatch.setitem(link_prediction.BUDGETS, "medium", budget)


def create_pairs(source_count, target_count, degree, seed, group_count=GROUP_COUNT):
    """Each edge joins two ids that are equal modulo `group_count`."""
    sources = np.arange(source_count).repeat(degree)
    offsets = np.random.default_rng(seed).integers(target_count // group_count, size=len(sources))
    targets = offsets * group_count + sources % group_count
    return pl.DataFrame({"source": sources, "target": targets}).unique(maintain_order=True)


def create_tables(user_count=USER_COUNT):
    nodes = {"user": {"id": range(user_count)}, "movie": {"id": range(MOVIE_COUNT)}}
    friends = create_pairs(USER_COUNT, USER_COUNT, 3, 1).filter(pl.col("source") != pl.col("target"))
    edges = {
        ("user", "rated", "movie"): create_pairs(user_count, MOVIE_COUNT, 8, 0),
        ("user", "follows", "user"): {"table": friends, "directed": True},
    }
    return nodes, edges


def build_grown_graph():
    """The types are in another order, and the direction of `follows` is not declared."""
    nodes, edges = create_tables(USER_COUNT + GROUP_COUNT)
    edges["user", "follows", "user"]["directed"] = None
    return nl.Graph.from_tables(dict(reversed(nodes.items())), dict(reversed(edges.items())))


@pytest.fixture(scope="module")
def graph():
    return nl.Graph.from_tables(*create_tables())


@pytest.fixture(scope="module")
def embedding(graph):
    return nl.embed(graph, FAST_WALKS, **RUN_OPTIONS)


def reload_model(result, tmp_path):
    result.model.save(tmp_path / "model")
    return nl.load(tmp_path / "model")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx", "npz", "txt"])
def test_embedding_with_types_round_trips_by_key(embedding, suffix, tmp_path):
    embedding.save(tmp_path / f"vectors.{suffix}")
    loaded = nl.Embedding.load(tmp_path / f"vectors.{suffix}")
    assert loaded.ids == embedding.ids
    np.testing.assert_allclose(loaded["movie:7"], embedding.vectors[USER_COUNT + 7], rtol=1e-6)
    assert loaded.to_frame().columns[:2] == (["id", "dim_0"] if suffix in ("npz", "txt") else ["type", "id"])


def test_embed_with_types_writes_own_ids_and_extends_to_new_nodes(embedding, tmp_path):
    assert embedding.to_frame().row(USER_COUNT)[:2] == ("movie", 0)
    with pytest.raises(nl.InputError, match="with its type, as in 'user:0'"):
        embedding.similar(7)
    grown = reload_model(embedding, tmp_path).predict(build_grown_graph(), quiet=True)
    np.testing.assert_array_equal(grown[embedding.ids], embedding.vectors)
    assert all(int(key.partition(":")[2]) % GROUP_COUNT == 1 for key, _ in grown.similar(f"user:{USER_COUNT + 1}", 3))


def test_predict_with_other_types_names_the_difference(embedding):
    nodes, edges = create_tables()
    rated, follows = edges.values()
    cases = {
        "edge type 'follows', which this graph lacks": {("user", "rated", "movie"): rated},
        "not trained on the edge type 'likes'": edges | {("user", "likes", "user"): follows},
        "not trained on the node type 'tag'": edges | {("user", "tagged", "tag"): rated},
        "now join 'user' to 'user'": {("user", "rated", "user"): rated, ("user", "follows", "user"): follows},
    }
    for message, tables in cases.items():
        with pytest.raises(nl.InputError, match=message):
            embedding.model.predict(nl.Graph.from_tables(nodes, tables))
    with pytest.raises(nl.InputError, match="this graph has none"):
        embedding.model.predict(nl.Graph.from_edges(rated))


def test_links_with_edge_type_suggests_new_targets_for_its_sources(graph, tmp_path):
    with pytest.raises(nl.InputError, match="Choose the one to predict with `edge_type`"):
        nl.links(graph)
    result = nl.links(graph, edge_type="rated", top=3, **RUN_OPTIONS)
    rated = create_tables()[1]["user", "rated", "movie"]
    table = result.table
    assert table.columns == ["source", "target", "score"]
    assert table["source"].to_list() == np.arange(USER_COUNT).repeat(3).tolist()
    assert table.join(rated, on=["source", "target"]).is_empty()
    assert ((table["source"] - table["target"]) % GROUP_COUNT == 0).mean() > 0.95
    assert result.metrics["signal"]
    model = reload_model(result, tmp_path)
    assert model.predict(graph, top=3, quiet=True).table.equals(table)
    pairs = [rated.row(0), (USER_COUNT, 1), ("user:0", "movie:1")]
    scores = model.predict(build_grown_graph(), pairs=[tuple(map(str, pair)) for pair in pairs], quiet=True).table
    assert scores.select("source", "target").rows() == [*pairs[:2], (0, 1)]
    assert scores["score"][0] == 1 > 0.05 > scores["score"][1]
    with pytest.raises(nl.InputError, match="row 1: no node of the type 'movie' has the id 70"):
        model.predict(graph, pairs=[(0, 70)])


def test_links_with_directed_edge_type_within_one_type_ignores_other_types(graph):
    table = nl.links(graph, edge_type="follows", top=USER_COUNT, **RUN_OPTIONS).table
    follows = create_tables()[1]["user", "follows", "user"]["table"]
    assert len(table) == USER_COUNT * (USER_COUNT - 1) - len(follows)
    assert table.join(follows, on=["source", "target"]).is_empty()


def test_links_with_random_edge_type_beside_structured_one_is_at_chance():
    nodes, edges = create_tables()
    edges["user", "clicked", "movie"] = create_pairs(USER_COUNT, MOVIE_COUNT, 15, 2, group_count=1)
    result = nl.links(nl.Graph.from_tables(nodes, edges), edge_type="clicked", top=MOVIE_COUNT, **RUN_OPTIONS)
    assert not result.metrics["signal"]
    assert len(result.table) == USER_COUNT * MOVIE_COUNT - len(edges["user", "clicked", "movie"])


def test_links_with_test_rows_of_edge_type_measures_on_them_without_training():
    nodes, edges = create_tables()
    rated = edges["user", "rated", "movie"]
    is_test = np.arange(len(rated)) % 9 == 0
    edges["user", "rated", "movie"] = rated.with_columns(split=np.where(is_test, "test", "train"))
    result = nl.links(nl.Graph.from_tables(nodes, edges), edge_type="rated", pairs=rated, **RUN_OPTIONS)
    assert result.metrics["edges"] == is_test.sum()
    assert ((result.table["score"] < 1) == is_test).all()


def test_relations_with_types_answers_with_own_ids_of_the_right_type(graph, tmp_path):
    result = nl.relations(graph, nl.ComplEx(dimensions=16, epochs=5), top=1000, **RUN_OPTIONS)
    edges = create_tables()[1]
    counts = dict(result.table["relation"].value_counts().rows())
    assert counts["rated"] == USER_COUNT * MOVIE_COUNT - len(edges["user", "rated", "movie"])
    assert counts["follows"] == USER_COUNT**2 - len(edges["user", "follows", "user"]["table"])
    model = reload_model(result, tmp_path)
    source, relation, target, score = result.table.row(0)
    assert model.predict(graph, triples=[(source, relation, target)]).table["score"][0] == pytest.approx(score)
    answers = model.predict(build_grown_graph(), triples=[(str(USER_COUNT), "rated", "?")], top=1000, quiet=True).table
    assert answers["target"].max() < MOVIE_COUNT
    assert model.predict(graph, triples=[("user:0", "?", "movie:1")]).table["relation"].to_list() == ["rated"]


def test_communities_with_types_starts_with_type_and_id(graph, tmp_path):
    result = nl.communities(graph, **RUN_OPTIONS)
    grown = reload_model(result, tmp_path).predict(build_grown_graph(), quiet=True)
    for table in result.table, grown.table:
        assert table.columns == ["type", "id", "community"]
        assert table.select(pl.col("id") % GROUP_COUNT, "community").n_unique() == GROUP_COUNT


def test_model_with_column_options_repeats_them_on_prediction():
    edges = create_pairs(30, 30, 4, 0).with_columns(sent=pl.int_range(pl.len()), score=pl.col("source") % 2, zip=1)
    options = {"time": "sent", "label": "score", "categorical": "zip"}
    metadata = nl.communities(nl.Graph.from_edges(edges, **options), **RUN_OPTIONS).model.metadata
    assert metadata.get_read_options({}).items() >= (options | {"label": ("score",), "categorical": ("zip",)}).items()
    (store,) = metadata.conform_graph(nl.Graph.from_edges(edges.drop("score"))).edge_stores
    np.testing.assert_array_equal(store.times, edges["sent"])


def test_node_feature_projection_with_text_applies_no_second_idf():
    words = np.random.default_rng(0).choice([f"word{index}" for index in range(200)], (USER_COUNT, 12))
    nodes, edges = create_tables()
    nodes["user"]["bio"] = [" ".join(row) for row in words]
    projection = NodeFeatureProjection.fit(nl.Graph.from_tables(nodes, edges, text="bio"), RunContext(workers=1))
    is_word = [feature.kind == "word" for feature in projection.preparation.list_node_features()]
    assert set(projection.idf[is_word]) == {1}
