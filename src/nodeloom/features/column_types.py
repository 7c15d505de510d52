"""Inferring the type of each feature column (number, date, category, text or sparse)."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.features.scaling import Float64Array, is_binary, is_mostly_zero
from nodeloom.features.words import MAX_NAME_WORDS, count_mean_words, is_free_text
from nodeloom.runtime.formatting import format_count, format_name_list
from nodeloom.tables.dates import parse_dates
from nodeloom.tables.numbers import FLOAT64_MAX, ParsedColumn, parse_numbers
from nodeloom.tables.table import Table, cast_to_text

ID_COLUMN_PATTERN = re.compile(r"(?i:[\W_]id)$|[a-z]I[dD]$")  # the numbers in `country_id` are categories
MIN_SPARSE_WIDTH = 50
MAX_SENTENCE_CATEGORIES = 32
TYPE_SAMPLE_SIZE = 1000


def parse_feature_numbers(table: Table, column: pl.Series) -> ParsedColumn:
    """Accept any finite number, since a feature is scaled before it becomes a float32."""
    return parse_numbers(table, column, FLOAT64_MAX)


PARSERS = {"number": parse_feature_numbers, "date": parse_dates}


@dataclass
class ColumnTypes:
    sparse: list[str] = field(default_factory=list)  # many columns that are mostly zero, such as a bag of words
    numeric: dict[str, tuple[str, Float64Array]] = field(default_factory=dict)  # name: (key of `PARSERS`, values)
    categorical: list[pl.Series] = field(default_factory=list)
    text: list[pl.Series] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # name: reason

    @classmethod
    def from_table(
        cls, table: Table, listed_count: int | None, options: ReadOptions | None = None, type_name: str = ""
    ) -> Self:
        """Rows after the first `listed_count` are padding, which does not stop a column from being constant."""
        types = cls()
        for column in table.columns:
            kind = options and _get_forced_kind(column.name, type_name, options)
            if not kind and (parsed := _parse_numeric(table, column)):
                types.numeric[column.name] = parsed
            elif cast_to_text(column[:listed_count]).n_unique() <= 1:
                types.dropped[column.name] = "constant"
            elif (kind := kind or _infer_kind(column)) == "categorical":
                types.categorical.append(column)
            elif kind == "text":
                types.text.append(column)
            else:
                types.dropped[column.name] = kind
        numbers = {name: values for name, (parser, values) in types.numeric.items() if parser == "number"}
        types.sparse = _select_sparse_columns(numbers)
        for name in types.sparse:
            del types.numeric[name]
        for name, (_, values) in list(types.numeric.items()):
            if reason := _get_drop_reason(values[:listed_count]):
                types.dropped[name] = reason
                del types.numeric[name]
        return types

    def drop_text_columns(self, encoded_names: Container[str]) -> None:
        """Drop the text columns that turned out to have no vocabulary."""
        self.dropped |= {each.name: "no distinctive words" for each in self.text if each.name not in encoded_names}
        self.text = [column for column in self.text if column.name in encoded_names]

    def describe_used(self, text_encoder: str | None = None) -> list[str]:
        groups = {key: [name for name, (parser, _) in self.numeric.items() if parser == key] for key in PARSERS}
        groups |= {"category": [column.name for column in self.categorical], "sparse": self.sparse}
        groups = {f"{kind} column": names for kind, names in groups.items() if names}
        notes = [f"{format_count(len(names), noun)} ({_format_names(names)})" for noun, names in groups.items()]
        if names := [column.name for column in self.text]:
            notes.append(
                f"{format_count(len(names), 'text column')} ({_format_names(names)}) by {text_encoder or 'TF-IDF'}"
            )
        return notes

    def describe_dropped(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for name, reason in self.dropped.items():
            groups.setdefault(reason, []).append(name)
        return [f"{_format_names(names)} ({reason})" for reason, names in groups.items()]


def _parse_numeric(table: Table, column: pl.Series) -> tuple[str, Float64Array] | None:
    """A word among continuous values or dates is an error. Among a few integers, it is one more category."""
    if ID_COLUMN_PATTERN.search(column.name) or column.dtype == pl.Enum:
        return None
    sample_step = len(column) // TYPE_SAMPLE_SIZE
    for parser, parse in PARSERS.items():
        if len(column) > 100 * TYPE_SAMPLE_SIZE and not parse(table, column.gather_every(sample_step)).is_mostly_valid:
            continue
        parsed = parse(table, column)
        if not parsed.invalid_count or (parsed.is_continuous if parser == "number" else parsed.is_mostly_valid):
            return parser, parsed.get_values()
    return None


def _select_sparse_columns(numbers: dict[str, Float64Array]) -> list[str]:
    sparse = {name: values for name, values in numbers.items() if is_binary(values) or is_mostly_zero([values])}
    return list(sparse) if len(sparse) >= MIN_SPARSE_WIDTH and is_mostly_zero(sparse.values()) else []


def _get_drop_reason(values: Float64Array) -> str | None:
    if np.isnan(values).all():
        return "empty"
    if (values == values[0]).all():
        return "constant"
    is_counter = len(values) >= 10 and values[0] in (0, 1) and (values[1:] == values[:-1] + 1).all()
    return "row counter" if is_counter else None


def _format_names(names: list[str]) -> str:
    return format_name_list([repr(name) for name in names], 4)


def _get_forced_kind(column_name: str, type_name: str, options: ReadOptions) -> str | None:
    """Return the option, `categorical` or `text`, that lists the column, either by itself or as `type.column`."""
    spellings = {column_name.casefold(), f"{type_name}.{column_name}".casefold()}
    forced_names = {"categorical": options.categorical or (), "text": options.text or ()}
    return next((kind for kind, names in forced_names.items() if spellings & {name.casefold() for name in names}), None)


def _infer_kind(column: pl.Series) -> str:
    """Return "categorical", "text", or the reason to drop `column`. Values that seldom repeat are no categories."""
    if column.dtype.is_nested() and column.dtype != pl.List(pl.String):
        return "neither numbers nor text"
    tokens = split_tokens(column)["token"].drop_nulls()
    distinct_count = tokens.n_unique()
    may_be_text = not ID_COLUMN_PATTERN.search(column.name) and column.dtype != pl.Enum
    if distinct_count > min(len(tokens) - 1, max(10, len(tokens) / 2)):
        return "text" if may_be_text and is_free_text(tokens.alias(column.name)) else "unique names"
    # Sentences may repeat, as the memos of payments do, and yet be many and share their words.
    has_many_values = distinct_count > min(MAX_SENTENCE_CATEGORIES, len(tokens) / 2)
    is_text = may_be_text and has_many_values and count_mean_words(tokens) > MAX_NAME_WORDS
    return "text" if is_text else "categorical"


def split_tokens(column: pl.Series) -> pl.DataFrame:
    """Return a frame of `row` and `token`, with one token for each part of a cell `a|b`."""
    frame = cast_to_text(column).to_frame("token").with_row_index("row")
    if not frame["token"].str.contains("|", literal=True).any():
        return frame
    token = pl.col("token")
    return frame.with_columns(token.str.split("|")).explode("token").with_columns(token.str.strip_chars())
