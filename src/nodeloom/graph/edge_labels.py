"""Finding the rows of an edge table that a label marks as non-edges, or leaves unknown."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from nodeloom.config.options import format_argument
from nodeloom.graph.pairs import Mask
from nodeloom.graph.stores import EdgeStore
from nodeloom.graph.table_data import find_edge_label_columns
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.column_names import find_all_matches
from nodeloom.tables.labels import MISSING_LABEL_PATTERN
from nodeloom.tables.numbers import nullify_missing
from nodeloom.tables.table import Table, normalize_labels

EXPLICIT_NON_EDGE_PATTERN = r"^(neg(ative)?|fake|decoy|(non?|not)[ _-]?(edge|link|interact|connect)\w*)$"
NON_EDGE_PATTERN = rf"^(0|-1|f(alse)?|n(o|one)?|absent)$|{EXPLICIT_NON_EDGE_PATTERN}"
EDGE_PATTERN = r"^(\+?1|t(rue)?|y(es)?|pos(itive)?)$"
# Names under which a binary column plausibly says whether a row is an edge.
INDICATOR_PATTERNS = [
    "(is|has|are)?(edge|link(ed)?|connect(ed|ion)|interact(s|ion|ing)?|positive|true|real|exist(s|ence)?|match)",
    "(is|are)duplicates?|(true|gold|binary|pair)label",
]
MAX_LISTED_LABELS = 5


class RowLabels(NamedTuple):
    is_non_edge: Mask
    is_unknown: Mask


def read_row_labels(
    store: EdgeStore, relation_names: tuple[str, ...], non_edge_label: str | None, require_label: bool
) -> RowLabels | None:
    """Return the rows with `non_edge_label`, which may be `column=value`, and those whose label is missing.

    Raises:
        InputError: If `non_edge_label` is None and a column looks like such a label, or if no row has it and
            `require_label` is set.
    """
    if non_edge_label == "":
        return None
    table = store.data.table
    columns = list(_iter_label_columns(store, relation_names))
    if non_edge_label is None:
        for name, labels in columns:
            _check_non_edge_values(table, name, labels)
        for _, labels in columns[:1] if find_edge_label_columns(table) else []:
            values = _list_known_values(labels)
            if len(values) and values.str.contains(EDGE_PATTERN).all():  # 1 or blank
                return RowLabels(np.zeros(len(labels), np.bool_), _find_unknown_rows(labels))
        return None
    name, _, value = non_edge_label.rpartition("=")
    if name in table.names and name:
        columns = [(repr(name), normalize_labels(table.columns[table.names.index(name)]))]
    value = normalize_labels(pl.Series([value if name in table.names else non_edge_label]))[0]
    matches = [labels for _, labels in columns if value in labels] or _search_other_columns(table, value, require_label)
    if matches:
        is_only_value = len(_list_known_values(matches[0])) == 1  # then the edges are the blank rows
        is_non_edge = matches[0].eq_missing(value).to_numpy()
        return RowLabels(is_non_edge, _find_unknown_rows(matches[0]) & ~is_non_edge & (not is_only_value))
    has_values = bool(columns) and len(_list_known_values(columns[0][1])) > 0
    if require_label and not columns:
        raise table.make_error("`non_edge_label` needs an edge column named label. Rename that column, or omit it.")
    if require_label:
        problem = f"{_describe_values(*columns[0])}, and never {non_edge_label!r}."
        raise table.make_error(f"{problem} Set `non_edge_label` to one of its values.")
    return RowLabels(np.zeros(store.num_rows, np.bool_), _find_unknown_rows(columns[0][1])) if has_values else None


def _iter_label_columns(store: EdgeStore, relation_names: tuple[str, ...]) -> Iterator[tuple[str, pl.Series]]:
    """Yield the name and values of each column that may say whether a row is an edge, the most likely first."""
    table = store.data.table
    indices = find_edge_label_columns(table)[:1] + find_all_matches(table.names, INDICATOR_PATTERNS)
    if table.triples and len(table.columns) == 4 and not any(table.names):  # as benchmarks of triple classification
        indices.append(3)
    for index in dict.fromkeys(indices):
        yield repr(table.names[index]) if table.names[index] else str(index + 1), normalize_labels(table.columns[index])
    if not relation_names:
        return
    names = normalize_labels(pl.Series(relation_names, dtype=pl.String))
    if names.str.contains(EXPLICIT_NON_EDGE_PATTERN).any():
        yield "of relations", names.gather(store.rows.relations)


def _check_non_edge_values(table: Table, name: str, labels: pl.Series) -> None:
    values = _list_known_values(labels)
    negative_values = values.filter(values.str.contains(NON_EDGE_PATTERN))
    if len(values) != len(negative_values) + 1:
        negative_values = values.filter(values.str.contains(EXPLICIT_NON_EDGE_PATTERN) & (len(values) > 1))
    if len(negative_values):
        value = negative_values[-1]
        raise table.make_error(
            f"{_describe_values(name, labels)}. Use {format_argument('non_edge_label', value)} if the rows labeled "
            f'{value} are known non-edges, or `non_edge_label=""` if every row is an edge.'
        )


def _search_other_columns(table: Table, value: str, require_label: bool) -> list[pl.Series]:
    """Return the only column that holds `value`. A number or a boolean may be in any feature, so it needs a name."""
    columns = {column.name: normalize_labels(column) for column in table.columns if column.dtype != pl.Null}
    names = [name for name, labels in columns.items() if value in labels]
    is_word = value[:1].isalpha() and value not in ("true", "false", "yes", "no")
    if len(names) == 1 and is_word:
        return [columns[names[0]]]
    if names and names[0] and require_label:
        option = format_argument("non_edge_label", f"{names[0]}={value}")
        raise table.make_error(f"no label column holds {value!r}. Name its column, as in {option}.")
    return []


def _list_known_values(labels: pl.Series) -> pl.Series:
    return nullify_missing(labels.unique()).drop_nulls().sort()


def _find_unknown_rows(labels: pl.Series) -> Mask:
    return np.asarray(labels.str.contains(f"{MISSING_LABEL_PATTERN}|^(<?na>?|unknown)$").fill_null(True).to_numpy())


def _describe_values(name: str, labels: pl.Series) -> str:
    examples = format_name_list(list(map(repr, labels.drop_nulls().unique().sort().head(MAX_LISTED_LABELS))))
    return f"the edge column {name} has values such as {examples}"
