"""Reading the label or target column of a table."""

import polars as pl

from nodeloom.evaluation.splitters import GivenSplitter, Indices, Split
from nodeloom.graph.attributes import NodeData
from nodeloom.tables.labels import (
    SENTINEL_PATTERN,
    check_ambiguous_labels,
    is_named_target,
    parse_targets,
    strip_zero_fractions,
)
from nodeloom.tables.table import pad_column


def check_label_column(data: NodeData) -> None:
    if data.label is not None and data.unambiguous_label is not None:
        column = data.table.columns[data.roles.indices["label"]]
        check_ambiguous_labels(data.table, column, data.label, data.label.ne_missing(data.unambiguous_label))


def get_regression_values(data: NodeData) -> pl.Series:
    """For a regression model, a numeric `target` column holds quantities even if its values look like class codes."""
    if data.target is not None:
        return data.target
    if (column := data.get_column("label")) is not None and is_named_target(column):
        parsed = parse_targets(data.table, column, data.roles.missing_labels)
        if not parsed.error:
            return pad_column(pl.Series(parsed.values), data.count)
    return create_null_column(data, pl.Float64)


def match_unseen_markers(data: NodeData, names: pl.Series) -> pl.Series:
    """Return the mask of the labels such as `NA` or -1 that are missing, as the classes `names` lack them."""
    labels = create_null_column(data, pl.String) if data.label is None else data.label
    unseen = labels.unique().drop_nulls()
    unseen = unseen.filter(~unseen.is_in(names.implode()) & (not data.roles.missing_labels))
    markers = unseen.filter((unseen == "NA") | unseen.str.contains(SENTINEL_PATTERN))
    return labels.is_in(markers.implode()).fill_null(False)


def split_labeled_rows(data: NodeData, rows: Indices) -> Split:
    return GivenSplitter(None if data.split is None else data.split.gather(rows)).split(rows)


def parse_label_lists(data: NodeData, names: pl.Series | None = None) -> pl.Series:
    """Return the labels of each example. `names` are the classes, once they are known."""
    labels = create_null_column(data, pl.String) if data.label is None else data.label
    if names is not None:
        labels = labels.set(match_unseen_markers(data, names), None)
    distinct = labels.unique().drop_nulls()  # each is parsed once, since there may be millions of rows
    texts = distinct if names is None or distinct.is_empty() else match_integer_forms(distinct, names)
    label_lists = texts.str.split("|").list.eval(pl.element().str.strip_chars().replace("", None).drop_nulls())
    return label_lists.list.unique(maintain_order=True).gather(labels.cast(pl.Enum(distinct)).to_physical())


def match_integer_forms(labels: pl.Series, names: pl.Series) -> pl.Series:
    """Spell each of `labels` as the classes `names` do, where one has 1 and the other 1.0."""
    spellings = dict(zip(strip_zero_fractions(names), names, strict=True))
    respelled = strip_zero_fractions(labels).replace_strict(spellings, default=labels, return_dtype=pl.String)
    return labels.zip_with(labels.is_in(names.implode()), respelled)


def create_null_column(data: NodeData, dtype: type[pl.DataType]) -> pl.Series:
    return pl.Series(dtype=dtype).extend_constant(None, data.count)
