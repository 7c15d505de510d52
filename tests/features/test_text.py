import json
import uuid

import numpy as np
import polars as pl
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.estimators.registry import MODEL_SCHEMA
from nodeloom.features import text, text_cache
from nodeloom.features.table_preparation import TablePreparation
from nodeloom.features.words import extract_terms, list_words, remove_words
from nodeloom.io.codec import DataclassCodec
from nodeloom.tables.table import Table

OPTIONS = ReadOptions()
ROW_COUNT = 120
SYLLABLES = [consonant + vowel for consonant in "bdgklmnprs" for vowel in "aeiou"]
WORDS = [first + second for first in SYLLABLES[:20] for second in SYLLABLES[20:25]]


def build_table(**columns):
    return Table("the table", pl.DataFrame(columns).get_columns())


def draw_phrases(length, words=WORDS, separator=" ", count=ROW_COUNT, seed=0):
    return [separator.join(row) for row in np.random.default_rng(seed).choice(list(words), (count, length))]


def encode_table(preparation, table):
    dense, sparse = preparation.encode(table, OPTIONS)
    return np.hstack([dense, sparse.toarray()])


def test_encode_text_in_chunks_equals_scikit_learn(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 2000)
    training = [phrase.title() + "!" for phrase in draw_phrases(12)]
    unseen = [*draw_phrases(30, seed=1, count=5), "unknown words", "", training[3]]
    reference = TfidfVectorizer(min_df=2, sublinear_tf=True).fit(training)
    preparation = TablePreparation.fit(build_table(body=training), OPTIONS)
    expected_names = [f"{word!r} in body" for word in reference.get_feature_names_out()]
    assert list(map(str, preparation.list_features())) == expected_names
    for texts in training, unseen:
        actual = encode_table(preparation, build_table(body=texts))
        np.testing.assert_allclose(actual, reference.transform(texts).toarray(), atol=1e-6)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Größe, ＣＡＦÉ-3D 👍", "größe café 3d 👍"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("图神经。GNN网", "图 神 经 图神 神经 gnn 网"),
        ("データ", "デ ー タ デー ータ"),
        ("ที่ดี", "ที่ ดี ที่ดี"),
        (" ... ", ""),
    ],
)
def test_extract_terms_any_script_gives_words_or_character_pairs(cell, expected):
    assert sorted(extract_terms(pl.Series([cell]))["term"]) == sorted(expected.split())


@pytest.mark.parametrize(
    ("name", "cells", "is_text"),
    [
        ("notes", draw_phrases(20), True),
        ("item", draw_phrases(2), True),
        ("title", [phrase.title() for phrase in draw_phrases(2)], True),
        ("name", draw_phrases(6), True),
        ("内容", draw_phrases(12, map(chr, range(0x4E00, 0x4E40)), ""), True),
        ("owner", [phrase.title() for phrase in draw_phrases(2)], False),
        ("full_name", draw_phrases(2), False),
        ("客户", draw_phrases(3, map(chr, range(0x4E00, 0x4E40)), ""), False),
        ("contact", [f"{phrase}@example.org" for phrase in draw_phrases(2, separator=".")], False),
        ("link", [f"https://example.org/{phrase}" for phrase in draw_phrases(4, separator="/")], False),
        ("key", [str(uuid.UUID(int=7**40 * row % 2**128)) for row in range(ROW_COUNT)], False),
        ("caption", [f"account {row}" for row in range(ROW_COUNT)], False),
        ("remark", [f"this is row number {row}" for row in range(ROW_COUNT)], False),
        ("order_id", draw_phrases(5), False),
    ],
)
def test_fit_unique_strings_uses_text_and_drops_identifiers(name, cells, is_text):
    preparation = TablePreparation.fit(build_table(**{name: cells}), OPTIONS)
    assert preparation.has_features == is_text
    assert ("text column" if is_text else "left out") in preparation.describe("node")[0].message


@pytest.mark.parametrize(("distinct_count", "expected"), [(10, "category"), (40, "word")])
def test_fit_repeated_sentences_are_text_if_many(distinct_count, expected):
    table = build_table(memo=draw_phrases(5, count=distinct_count) * 5)
    assert TablePreparation.fit(table, OPTIONS).list_features()[0].kind == expected


def test_list_features_mixed_columns_name_their_values():
    columns = {
        "age": [1, None, 3, 8],
        "team": ["a", "a", "b", None],
        "memo": ["to the bank", "my own bank", "x y", "z"],
    }
    preparation = TablePreparation.fit(build_table(**columns), OPTIONS)
    encoded = dict(
        zip(map(str, preparation.list_features()), encode_table(preparation, build_table(**columns)).T, strict=True)
    )
    assert encoded.pop("age").argmax() == 3
    assert {name: values.tolist() for name, values in encoded.items()} == {
        "age is missing": [0, 1, 0, 0],
        "team = a": [1, 1, 0, 0],
        "team is a rare value": [0, 0, 1, 0],
        "team is missing": [0, 0, 0, 1],
        "'bank' in memo": [1, 1, 0, 0],
    }


@pytest.mark.parametrize("dense", [False, True])
def test_fit_on_rows_ignores_other_rows_and_survives_storage(dense):
    past = {"amount": np.arange(ROW_COUNT) ** 2.0, "team": draw_phrases(1, "abc"), "memo": draw_phrases(8)}
    future = {"amount": np.full(50, 1e9), "team": ["new"] * 50, "memo": draw_phrases(8, SYLLABLES, count=50)}
    table = build_table(**{name: [*future[name], *past[name]] for name in past})
    codec = DataclassCodec(MODEL_SCHEMA)
    fitted = TablePreparation.fit(table, OPTIONS, 50 + np.arange(ROW_COUNT), dense=dense)
    restored = codec.decode(json.loads(json.dumps(codec.encode(fitted))))
    expected = encode_table(TablePreparation.fit(build_table(**past), OPTIONS, dense=dense), table)
    np.testing.assert_array_equal(encode_table(restored, table), expected)
    assert len(restored.list_features()) == expected.shape[1] == 4 + (text.DENSE_WIDTH if dense else len(WORDS))
    assert restored.encode(table, OPTIONS)[1].shape[1] == (0 if dense else len(WORDS))


def test_fit_on_rows_invalid_cell_names_original_row():
    with pytest.raises(InputError, match="row 7: 'amount' is 'five'"):
        TablePreparation.fit(build_table(amount=["0", "0", "1.5", "2", "3", "4", "five"]), OPTIONS, np.arange(2, 7))


@pytest.mark.parametrize("unit", [1e39, 1e300, 3e306])
def test_encode_numbers_beyond_float32_equal_small_ones(unit):
    values = np.array([-3.0, -1, 0.5, 2, 3])
    small, large = (build_table(size=values * scale) for scale in (1, unit))
    actual, expected = (encode_table(TablePreparation.fit(table, OPTIONS), table) for table in (large, small))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_encode_rows_encodes_each_distinct_text_once(monkeypatch):
    encoded = []

    def encode_lengths(texts):
        encoded.extend(texts)
        return texts.str.len_chars().to_numpy()[:, None]

    cache = text_cache.TextCache()
    monkeypatch.setattr(text_cache, "MAX_RETAINED_TEXTS", 2)
    for texts in ["a", "bb", "a"], ["ccc", "bb"], ["a"], ["dddd", "ccc", "dddd"]:
        assert cache.encode_rows(pl.Series(texts), encode_lengths)[:, 0].tolist() == list(map(len, texts))
    assert encoded == ["a", "bb", "ccc", "dddd"]
    assert cache.entries[0].to_list() == ["ccc", "dddd"]


def test_encode_short_text_shares_stems_between_inflections():
    table = build_table(title=["neural networks", "networking basics", "plant biology", "cell biologists"])
    preparation = TablePreparation.fit(table, OPTIONS)
    assert [feature.value for feature in preparation.list_features()] == ["biolo*", "netwo*"]
    assert encode_table(preparation, table).tolist() == [[0, 1], [0, 1], [1, 0], [1, 0]]


def test_remove_words_keeps_other_words_and_their_case():
    cell = "Cat, cats & the CAT: 图神经"
    assert sorted(list_words(cell)) == sorted(["cat", "cats", "the", "图神", "神经"])
    assert remove_words(cell, ["cat", "神经"]).split() == [",", "cats", "&", "the", ":", "图"]
