"""Encoders for text columns: TF-IDF, or a sentence-transformers model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, vstack
from threadpoolctl import threadpool_limits

from nodeloom.config.errors import InputError
from nodeloom.features.scaling import Float32Array, normalize_rows_l2
from nodeloom.features.sentence_models import SentenceVectorizer
from nodeloom.features.text_cache import TextCache
from nodeloom.features.words import count_mean_words, extract_terms
from nodeloom.graph.adjacency import to_dense
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.tables.table import cast_to_text

MAX_VOCABULARY_SIZE = 20_000
MIN_DOCUMENT_COUNT = 2
MAX_FITTED_TEXTS = 200_000
MAX_SVD_TEXTS = 20_000
STEM_LENGTH = 5
MAX_STEMMED_WORDS = 30  # on average. Longer texts share enough whole words.
DENSE_WIDTH = 32
CHUNK_BYTES = 2**23  # of text. Its terms take about ten times as much memory.
TOPIC_TERM_COUNT = 3  # in the name of an SVD component


@dataclass(frozen=True, eq=False)
class TfidfVectorizer:
    """Weights a term by (1 + log count) × idf, and scales each row to unit L2 norm, as scikit-learn does."""

    vocabulary: pl.Series
    idf: Float32Array
    stem_length: int = 0  # see `extract_terms`

    @classmethod
    def fit(cls, texts: pl.Series) -> Self:
        """Keep the most frequent terms among those that occur in several of `texts`, but not in all."""
        texts = sample_texts(texts, MAX_FITTED_TEXTS)
        stem_length = STEM_LENGTH if count_mean_words(texts) <= MAX_STEMMED_WORDS else 0
        chunk_terms = (extract_terms(chunk, stem_length).unique() for chunk in split_chunks(texts))
        chunk_counts = [terms.group_by("term").len() for terms in chunk_terms]
        counts = pl.concat(chunk_counts).group_by("term").sum()
        counts = counts.filter(pl.col("len") >= MIN_DOCUMENT_COUNT, pl.col("len") < len(texts))
        counts = counts.sort("len", "term", descending=[True, False]).head(MAX_VOCABULARY_SIZE).sort("term")
        idf = 1 + np.log((1 + len(texts)) / (1 + counts["len"].to_numpy()))
        return cls(counts["term"], idf.astype(np.float32), stem_length)

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    @cached_property
    def cache(self) -> TextCache:
        return TextCache()

    def transform(self, texts: pl.Series) -> csr_array:
        return self.cache.encode_rows(texts, self._encode_distinct)

    def _encode_distinct(self, texts: pl.Series) -> csr_array:
        chunks = []
        for chunk in split_chunks(texts):
            rows, terms = extract_terms(chunk, self.stem_length)
            columns = lookup_indices(self.vocabulary, terms)
            is_known = columns != UNKNOWN_INDEX
            coordinates = rows.to_numpy().astype(np.int32)[is_known], columns[is_known]
            counts = csr_array((np.ones(is_known.sum(), np.float32), coordinates), (len(chunk), self.width))
            counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
            chunks.append(normalize_rows_l2(counts))
        return csr_array(vstack(chunks, format="csr"))


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """Encodes one column. A blank cell, like a text without a known term, is a row of zeros."""

    name: str
    vectorizer: TfidfVectorizer | SentenceVectorizer
    components: Float32Array | None = None  # of a truncated SVD, if the output must be dense and narrow

    @classmethod
    def fit(cls, column: pl.Series, model_name: str | None, dense: bool) -> Self:
        """Use the sentence-transformers model `model_name`, or else TF-IDF. `dense` allows `DENSE_WIDTH` columns."""
        texts = cast_to_text(column).drop_nulls()
        vectorizer = TfidfVectorizer.fit(texts) if model_name is None else SentenceVectorizer.fit(texts, model_name)
        encoder = cls(column.name, vectorizer)
        if not dense or encoder.width <= DENSE_WIDTH:
            return encoder
        from sklearn.utils.extmath import randomized_svd

        sample = encoder.transform(sample_texts(texts, MAX_SVD_TEXTS), model_name)
        with threadpool_limits(1, "blas"):
            _, singular_values, axes = randomized_svd(sample, DENSE_WIDTH, n_iter=4, random_state=0)
        scale = (sample.shape[0] * len(axes) / max(np.square(singular_values).sum(), 1e-12)) ** 0.5  # mean square of 1
        return replace(encoder, components=np.ascontiguousarray(scale * axes.T, np.float32))

    @property
    def width(self) -> int:
        return self.vectorizer.width if self.components is None else self.components.shape[1]

    @property
    def is_sparse(self) -> bool:
        return self.components is None and isinstance(self.vectorizer, TfidfVectorizer)

    def transform(self, column: pl.Series, model_name: str | None) -> Any:
        """`model_name` is the `text_encoder` option of the table, if the user gave one."""
        texts = cast_to_text(column).fill_null("")
        if isinstance(self.vectorizer, TfidfVectorizer):
            if model_name is not None:
                raise InputError(f"The model encodes {self.name!r} by TF-IDF. Omit `text_encoder`, or train again.")
            vectors: Any = self.vectorizer.transform(texts)
        else:
            vectors = self.vectorizer.transform(texts, model_name)
        return vectors if self.components is None else to_dense(vectors @ self.components)

    def list_values(self) -> list[str]:
        """Return the term of each output column, or the name of its component."""
        if not isinstance(self.vectorizer, TfidfVectorizer):
            return [f"component {number}" for number in range(1, self.width + 1)]
        vocabulary = self.vectorizer.vocabulary
        if self.components is None:
            return vocabulary.to_list()
        top_terms = (vocabulary.gather(np.argsort(-np.abs(axis))[:TOPIC_TERM_COUNT]) for axis in self.components.T)
        return [f"component {number} ({', '.join(terms)})" for number, terms in enumerate(top_terms, 1)]


def sample_texts(texts: pl.Series, count: int) -> pl.Series:
    return texts if len(texts) <= count else texts.gather(np.random.default_rng(0).choice(len(texts), count, False))


def split_chunks(texts: pl.Series) -> list[pl.Series]:
    """Return at least one slice of `texts`, each of about `CHUNK_BYTES`."""
    ends = np.cumsum(texts.str.len_bytes().to_numpy(), dtype=np.int64)
    starts = [0, *(np.flatnonzero(np.diff(ends // CHUNK_BYTES)) + 1).tolist()]
    return [texts[start:stop] for start, stop in zip(starts, [*starts[1:], len(texts)], strict=True)]
