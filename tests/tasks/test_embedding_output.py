"""`Embedding` and `similar`."""

import numpy as np
import polars as pl
import pytest

from nodeloom.config.errors import InputError, UnknownNodeError
from nodeloom.tasks.embedding import Embedding, similar


@pytest.fixture
def compass():
    return Embedding(["east", "north", "zero", "west", "northeast"], [[2, 0], [0, 3], [0, 0], [-1, 0], [1, 1]])


def create_random_embedding(count, dimensions):
    return Embedding(range(count), np.random.default_rng(0).standard_normal((count, dimensions)))


def test_embedding_as_mapping_and_array_returns_vectors(compass):
    assert list(compass) == compass.ids == ["east", "north", "zero", "west", "northeast"]
    assert (len(compass), compass.dimensions) == (5, 2)
    assert "west" in compass
    assert "south" not in compass
    assert compass["north"].tolist() == [0, 3]
    assert compass[["west", "east"]].tolist() == [[-1, 0], [2, 0]]
    assert compass[[]].shape == (0, 2)
    assert compass.to_frame().row(1, named=True) == {"id": "north", "dim_0": 0, "dim_1": 3}
    assert repr(compass) == "<Embedding of 5 nodes in 2 dimensions>"


def test_embedding_from_float32_copies_only_on_request():
    vectors = np.ones((2, 3), np.float32)
    embedding = Embedding(pl.Series(["a", "b"]), vectors)
    assert np.asarray(embedding) is vectors
    assert not np.shares_memory(np.array(embedding), vectors)
    assert np.asarray(embedding, np.float64).dtype == np.float64


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (np.array([7, 3], np.uint8), [7, 3]),
        (pl.Series([7, 3], dtype=pl.Int32), [7, 3]),
        (np.array(["a", "b"]), ["a", "b"]),
        ([1, "b"], ["1", "b"]),
        ([2**70, 1], [str(2**70), "1"]),
    ],
)
def test_embedding_with_any_id_type_stores_integers_or_text(ids, expected):
    assert Embedding(ids, np.eye(2)).ids == expected


def test_getitem_with_integer_or_text_matches_by_text_not_position():
    embedding = Embedding([7, 3], np.eye(2))
    assert embedding[7].tolist() == embedding["7"].tolist() == embedding[np.int32(7)].tolist() == [1, 0]
    assert 0 not in embedding
    assert "007" not in embedding


@pytest.mark.parametrize(
    "look_up",
    [
        lambda embedding: embedding["south"],
        lambda embedding: embedding[["east", "south"]],
        lambda embedding: embedding.similar("south"),
    ],
)
def test_lookup_with_unknown_id_raises_naming_it(compass, look_up):
    with pytest.raises(UnknownNodeError, match="'south'"):
        look_up(compass)


@pytest.mark.parametrize(
    ("ids", "vectors", "message"),
    [
        (["a", "a"], [[1], [2]], "'a' has more than one"),
        (["a", None], [[1], [2]], "Vector 2 has no id"),
        (["a", "b"], [[1], [np.nan]], "'b'"),
        (["a", "b"], [[1]], "shape"),
        (["a", "b"], [1, 2], "shape"),
        ([], [], "no vectors"),
    ],
)
def test_embedding_with_malformed_input_raises(ids, vectors, message):
    with pytest.raises(InputError, match=message):
        Embedding(ids, vectors)


def test_similar_on_random_vectors_equals_dense_computation():
    embedding = create_random_embedding(300, 20)
    unit_vectors = embedding.vectors / np.linalg.norm(embedding.vectors.astype(float), axis=1, keepdims=True)
    cosines = unit_vectors @ unit_vectors.T - 9 * np.eye(300)
    table = similar(embedding, embedding.ids, top=5)
    assert table.columns == ["id", "neighbour", "similarity"]
    assert table["id"].to_list() == np.arange(300).repeat(5).tolist()
    assert table["neighbour"].to_list() == np.argsort(-cosines)[:, :5].ravel().tolist()
    np.testing.assert_allclose(table["similarity"], -np.sort(-cosines)[:, :5].ravel(), atol=1e-6)


def test_similar_with_many_queries_equals_single_query():
    embedding = create_random_embedding(50_000, 4)  # enough for 400 queries to take several blocks
    assert similar(embedding, range(400)).drop("id").rows()[-10:] == embedding.similar(399)


def test_similar_with_ties_returns_row_order():
    embedding = Embedding(range(101), np.tile(create_random_embedding(1, 37).vectors, (101, 1)))
    assert [id for id, _ in embedding.similar(2, top=4)] == [0, 1, 3, 4]


def test_similar_with_zero_vector_excludes_it(compass):
    assert compass.similar("east", top=99) == [("northeast", pytest.approx(0.5**0.5)), ("north", 0), ("west", -1)]
    assert compass.similar("zero") == []
    assert similar(compass, ["zero", "east"], top=1)["id"].to_list() == ["east"]
    with pytest.raises(InputError, match=r"'zero'.*all zeros"):
        similar(compass, "zero")


def test_similar_with_single_node_returns_nothing():
    assert Embedding(["a"], [[1]]).similar("a") == []


def test_similar_with_extreme_norms_ignores_scale():
    embedding = Embedding("abc", [[3e38, 3e38], [1e-44, 1e-44], [1, 0]])
    assert embedding.similar("a") == [("b", pytest.approx(1)), ("c", pytest.approx(0.5**0.5))]


@pytest.mark.parametrize("top", [0, -1, 2.5])
def test_similar_with_invalid_top_raises(compass, top):
    with pytest.raises(InputError, match="top"):
        compass.similar("east", top)


def test_similar_with_text_id_matches_integer_id_of_file(tmp_path):
    Embedding([10, 20, 30], [[1, 0], [0, 1], [2, 0]]).save(tmp_path / "v.parquet")
    assert similar(tmp_path / "v.parquet", "10", top=1).rows() == [(10, 30, 1)]


def test_similar_query_vector_matches_brute_force():
    embedding = create_random_embedding(50, 4)
    query = np.random.default_rng(1).standard_normal(4)
    cosines = embedding.vectors @ query / np.linalg.norm(embedding.vectors, axis=1) / np.linalg.norm(query)
    for form in query, query.tolist(), query[None] * 1e200:
        ids, similarities = zip(*embedding.similar(form, top=99), strict=True)
        assert list(ids) == np.argsort(-cosines).tolist()
        assert similarities == pytest.approx(cosines[list(ids)], abs=1e-6)


def test_nearest_query_vectors_are_named_by_row_or_id(compass):
    queries = np.array([[0, 0], [0, 1.0]])
    assert compass.similar([1, 0], top=1) == [("east", 1)]
    assert similar(compass, queries, top=1).rows() == [(1, "north", 1)]
    assert compass.nearest(Embedding(["none", "up"], queries), top=1).rows() == [("up", "north", 1)]


@pytest.mark.parametrize(
    ("query", "message"), [([1, 2, 3], "shape"), ([1, np.nan], "NaN"), (["east"], "one id"), (np.eye(2), "one id")]
)
def test_similar_invalid_query_vector_raises(compass, query, message):
    with pytest.raises(InputError, match=message):
        compass.similar(query)
