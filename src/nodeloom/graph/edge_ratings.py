"""`RatingScale`: how much each row of an edge table counts as a positive, by its rating or its sign."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.tables.column_names import find_best_matches
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.table import normalize_labels

MIN_POSITIVE_STRENGTH = 0.5  # from which a held-out row is evaluated as an edge: 3 of 5 stars, or any positive sign
OUTLIER_FACTOR = 1.5  # times the 99th percentile, above which a value is a typo or a code such as 99
MAX_SMALL_SCALE = 10  # above it, a column whose median is in the lowest fifth of its range holds counts
RATING_PATTERNS = [
    "ratings?",
    "(user|review|star)(rating|score)|ratingvalue|stars?|overall",
    "(edge|link)?(sign|polarity|sentiment)|vote|liked?|thumbs?",
]
NEGATIVE_WORD_PATTERN = r"^(-|neg(ative)?|dis(trust|like|agree)[sd]?|foe|enemy|(thumbs?[ _-]?)?down(vote)?|nay|oppose)$"
POSITIVE_WORD_PATTERN = r"^(\+|pos(itive)?|(trust|like|agree)[sd]?|friend|ally|(thumbs?[ _-]?)?up(vote)?|yea|support)$"
RELATION_COLUMN = ""  # the value of `RatingScale.column` for signs that are relation names


@dataclass(frozen=True)
class RatingScale:
    """The range of the training ratings. A model stores it, so that no later row changes an earlier row's strength."""

    column: str
    low: float
    high: float

    @classmethod
    def fit(cls, graph: Graph, store: EdgeStore) -> Self | None:
        """Return None if `store` has no ratings or signs, or if they are all equal or are counts."""
        names = [store.data.table.names[index] for index in store.data.roles.features]
        names += list_weight_columns(graph, store)
        for name in [*(names[index] for index in find_best_matches(names, RATING_PATTERNS)), RELATION_COLUMN]:
            ratings = read_ratings(graph, store, name)
            ratings = ratings[~np.isnan(ratings)]
            if len(ratings) and (scale := cls.from_ratings(name, ratings)):
                return scale
        return None

    @classmethod
    def from_ratings(cls, column: str, ratings: NDArray[np.float64]) -> Self | None:
        low = float(ratings.min())
        high = float(ratings.max())
        if low >= 0:  # the highest value then decides which rows are positives
            limit = OUTLIER_FACTOR * np.quantile(ratings, 0.99, method="higher")
            high = float(ratings[ratings <= limit].max()) if limit > OUTLIER_FACTOR * low else high
            if high > MAX_SMALL_SCALE and np.median(ratings) < high / 5:
                return None
        return cls(column, low, high) if low < high > 0 else None

    def compute_strengths(self, graph: Graph, store: EdgeStore) -> NDArray[np.float32]:
        """Return a value from 0 to 1 for each row of `store`, which is 1 for a row without a rating."""
        return self.convert_ratings(read_ratings(graph, store, self.column))

    def convert_ratings(self, ratings: NDArray[np.float64]) -> NDArray[np.float32]:
        """Ratings are scaled linearly. On a signed scale, a negative one gives 0, and a positive one at least 0.5."""
        if self.low < 0:
            strengths = np.where(ratings < 0, 0, np.where(ratings > 0, 0.5 + 0.5 * ratings / self.high, 0.25))
        else:
            low = min(self.low, self.high / 5)  # in a table of only 4 and 5 stars, 4 is not a dislike
            strengths = (ratings - low) / (self.high - low)
        return np.where(np.isnan(ratings), 1, strengths.clip(0, 1)).astype(np.float32)

    def describe(self) -> Diagnostics:
        source = "the sign of their relation"
        if self.column != RELATION_COLUMN:
            source = f"{self.column!r}, from {self.low:g} to {self.high:g}"
        return create_notes("target", f"rows count as positives by {source}")


def list_weight_columns(graph: Graph, store: EdgeStore) -> list[str]:
    tables = "edges", f"edges.{store.name}"
    return [column.name for column in graph.columns if column.table in tables and column.role == "weight"]


def read_ratings(graph: Graph, store: EdgeStore, column_name: str) -> NDArray[np.float64]:
    """Return NaN for each row without a rating, which is every row if `store` lacks the column."""
    table = store.data.table
    if column_name == RELATION_COLUMN:
        if graph.relation_names and not graph.node_stores:
            return parse_sign_words(pl.Series(graph.relation_names))[store.rows.relations]
    elif column_name in table.names:
        column = table.columns[table.names.index(column_name)]
        parsed = parse_numbers(table, column)
        return parsed.values if parsed.is_mostly_valid else parse_sign_words(column)
    elif store.weights is not None and column_name in list_weight_columns(graph, store):
        return store.weights
    return np.full(store.num_rows, np.nan)


def parse_sign_words(column: pl.Series) -> NDArray[np.float64]:
    words = normalize_labels(column).fill_null("")
    matches = [words.str.contains(pattern).to_numpy() for pattern in (NEGATIVE_WORD_PATTERN, POSITIVE_WORD_PATTERN)]
    return np.select(matches, [-1.0, 1.0], np.nan)
