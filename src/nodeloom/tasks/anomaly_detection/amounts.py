"""The columns of an edge type's rows that hold quantities, such as payments."""

import re

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.features.column_types import ID_COLUMN_PATTERN
from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_nonzero_count
from nodeloom.tables.column_names import find_all_matches
from nodeloom.tables.numbers import ParsedColumn, parse_numbers
from nodeloom.tables.roles import find_ignored_columns
from nodeloom.tables.table import Table

TIME_PATTERNS = [r"\w*(time|timestamp|date)|t|ts|year|month|week|day|hour|step|(creat|updat)ed(at)?"]
TIME_WORDS = {"time", "timestamp", "date", "datetime"}
AMOUNT_PATTERNS = [r"\w*(amount|amt|price|cost|total|quantity|qty|value|bytes)\w*"]
CURRENCY_CODE_PATTERN = r"^[A-Z]{3} | ?[A-Z]{3}$"
MIN_TIER_RATIO = 100  # of the largest to the smallest of a few integers, above which they are no class codes
SAMPLE_ROW_COUNT = 1000


def get_row_table(graph: Graph, store: EdgeStore) -> Table:
    """The columns of a foreign key's rows are those of the node table that holds it."""
    return graph.get_node_store(str(store.source_type)).data.features if store.foreign_key else store.attributes


def select_amount_columns(graph: Graph, store: EdgeStore) -> tuple[tuple[str, ...], Diagnostics]:
    """Return the columns that hold quantities, which excludes labels, class codes, ids, times and row counters."""
    table = get_row_table(graph, store) if store.foreign_key else store.data.features
    excluded = set(find_all_matches(table.names, TIME_PATTERNS))
    excluded |= find_ignored_columns(table.names, graph.get_table_options(store.name).categorical)
    names = []
    notes = []
    for index, column in enumerate(table.columns):
        words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", column.name)}
        if index in excluded or words & TIME_WORDS or not column.name or ID_COLUMN_PATTERN.search(column.name):
            continue
        if not parse_amounts(table, column.drop_nulls().head(SAMPLE_ROW_COUNT)).is_mostly_valid:  # text parses slowly
            continue
        parsed = parse_amounts(table, column)
        if (parsed.invalid_count or not parsed.error) and is_quantity(column.name, parsed):
            names.append(column.name)
            notes += format_nonzero_count(parsed.invalid_count, "cell", f"of {column.name!r} without a number skipped")
    return tuple(names), create_notes("features", *notes)


def is_quantity(name: str, parsed: ParsedColumn) -> bool:
    magnitudes = np.abs(parsed.valid_values)
    magnitudes = magnitudes[magnitudes > 0]
    if not parsed.is_mostly_valid or not len(magnitudes) or (np.diff(parsed.values) == 1).all():
        return False
    is_named = bool(find_all_matches([name], AMOUNT_PATTERNS))
    return is_named or parsed.is_continuous or bool(magnitudes.max() > MIN_TIER_RATIO * magnitudes.min())


def parse_amounts(table: Table, column: pl.Series) -> ParsedColumn:
    """A currency code, as in `12.50 EUR`, is dropped if the column has only one."""
    has_code = column.dtype == pl.String and re.search(CURRENCY_CODE_PATTERN, str(column.first(ignore_nulls=True)))
    if has_code and column.str.extract(CURRENCY_CODE_PATTERN, 0).drop_nulls().n_unique() == 1:
        column = column.str.replace(CURRENCY_CODE_PATTERN, "")
    return parse_numbers(table, column)


def read_magnitudes(graph: Graph, store: EdgeStore, name: str) -> AnyArray:
    """Return the absolute value of the column `name` in each row of `store`, or NaN."""
    table = get_row_table(graph, store)
    if name not in table.names:
        raise InputError(f"The model was trained with the edge column {name!r}, which these edges lack. Add it.")
    parsed = parse_amounts(table, table.columns[table.names.index(name)])
    values = np.abs(parsed.values if parsed.invalid_count and parsed.is_mostly_valid else parsed.get_values())
    return values[store.sources - graph.get_node_store(str(store.source_type)).start] if store.foreign_key else values
