"""Finding an outcome column that holds one default value, such as a refund of 0, until the label is known."""

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.column_types import parse_feature_numbers
from nodeloom.graph.attributes import NodeData
from nodeloom.tables.labels import strip_zero_fractions
from nodeloom.tables.numbers import nullify_missing

PLACEHOLDER_PATTERN = r"(?i)^(0|-1|-?9{3,}|false|no?|pending|open|tbd|(1970-01-01|1900-01-01|9999-12-31|0000-00-00).*)$"
PROBE_ROW_COUNT = 64  # most columns are decided by their first rows, which saves parsing the rest
MIN_QUERIED_COUNT = 10
MAX_TRAINING_ROWS = 200_000
BIN_COUNT = 16
MAX_SORTED_RUN_COUNT = 2  # one for the `train` rows and one for the `val` rows
# Each rule is a minimum fraction of the label's variance that the column explains, and a maximum probability that
# all rows to predict have the value by chance. Any other value may just describe a batch, such as one country.
PLACEHOLDER_RULES = (0.5, 1e-3), (0.05, 1e-4)
OTHER_VALUE_RULES = ((0.8, 1e-6),)
MIN_COPY_VARIANCE = 0.9  # from which a column is a copy of the classes
MAX_UNLABELED_PROBABILITY = 1e-6  # of a placeholder, in a table without labels


def is_constant_outcome(data: NodeData, column: pl.Series, rows: AnyArray, groups: AnyArray | None = None) -> bool:
    """Return whether `column` has one value on `rows`, the examples to predict, but predicts the training labels.

    Rows with equal `groups`, such as the nodes of one graph, are one observation.
    """
    if len(rows) < MIN_QUERIED_COUNT or read_cells(column, rows[:PROBE_ROW_COUNT]).drop_nulls().n_unique() > 1:
        return False
    values = read_cells(column, rows).drop_nulls().unique()
    training_rows = select_training_rows(data, rows, MAX_TRAINING_ROWS)
    count = len(rows) if groups is None else len(np.unique(groups[rows]))
    if len(values) != 1 or not len(training_rows) or count < MIN_QUERIED_COUNT:
        return False
    cells = read_cells(column, training_rows)
    is_default = (cells == values[0]).fill_null(True).to_numpy()
    probability = compute_default_fraction(is_default, None if groups is None else groups[training_rows]) ** count
    is_placeholder = values.str.contains(PLACEHOLDER_PATTERN).item()
    labels = data.target if data.label is None else data.label
    if labels is None:
        if not is_placeholder or probability >= MAX_UNLABELED_PROBABILITY:
            return False
        max_probability = MAX_UNLABELED_PROBABILITY
    else:
        rules = [rule for rule in (PLACEHOLDER_RULES if is_placeholder else OTHER_VALUE_RULES) if probability < rule[1]]
        if not rules:
            return False
        bins = assign_bins(data, column.gather(training_rows), is_default)
        variance = compute_explained_variance(bins, labels.gather(training_rows))
        if not (limits := [limit for min_variance, limit in rules if variance >= min_variance]):
            return False
        if variance >= MIN_COPY_VARIANCE and not labels.dtype.is_float():  # it has runs wherever the classes do
            return True
        max_probability = max(limits)
    return all(
        estimate_run_probability(cells.gather(order), is_default[order], len(rows)) < max_probability
        for order in list_row_orders(data, training_rows)
    )


def compute_default_fraction(is_default: AnyArray, groups: AnyArray | None) -> float:
    """Return the fraction of the `groups` whose rows all have the default value."""
    if groups is None:
        return float(is_default.mean())
    return 1 - len(np.unique(groups[~is_default])) / len(np.unique(groups))


def list_row_orders(data: NodeData, rows: AnyArray) -> list[AnyArray]:
    """Return the permutations of the training `rows` in which a column may be constant for a period or a batch.

    The table's own order counts only where the labels show that it is not sorted by outcome.
    """
    orders = [np.argsort(times[rows], kind="stable") for times in (data.time, data.label_time) if times is not None]
    labels = data.target if data.label is None else data.label
    if labels is not None:
        orders.append(np.arange(len(rows)))
        orders = [order for order in orders if not is_sorted_by_label(labels.gather(rows[order]))]
    return orders


def is_sorted_by_label(labels: pl.Series) -> bool:
    """Each split may be sorted by itself, so a few runs of each class, or of ascending or descending numbers, count."""
    if not labels.dtype.is_float():
        return len(labels.rle()) <= MAX_SORTED_RUN_COUNT * labels.n_unique()
    steps = labels.diff()
    return min((steps > 0).sum(), (steps < 0).sum()) < MAX_SORTED_RUN_COUNT


def estimate_run_probability(cells: pl.Series, is_default: AnyArray, length: int) -> float:
    """Return the probability that a run of the default value reaches `length`, if `cells` are a Markov chain.

    A value that they lack, such as a later month, is taken to repeat as often as the others do.
    """
    is_repeated = cells.eq_missing(cells.shift()).to_numpy()[1:]
    if is_default[:-1].any():
        is_repeated = is_default[1:][is_default[:-1]]
    return float(is_repeated.sum() / (len(is_repeated) + 1)) ** length


def read_cells(column: pl.Series, rows: AnyArray) -> pl.Series:
    return strip_zero_fractions(nullify_missing(column.gather(rows)))


def select_training_rows(data: NodeData, rows: AnyArray, max_count: int) -> AnyArray:
    """Return up to `max_count` of the labeled rows outside `rows` and the test set, or without labels any others."""
    labels = data.target if data.label is None else data.label
    is_training = np.arange(data.count) < data.num_listed if labels is None else labels.is_not_null().to_numpy().copy()
    if labels is not None and data.split is not None:
        is_training &= data.split.ne_missing("test").to_numpy()
    is_training[rows] = False
    training_rows = np.flatnonzero(is_training)
    return training_rows[:: 1 + len(training_rows) // max_count]


def assign_bins(data: NodeData, cells: pl.Series, is_default: AnyArray) -> AnyArray:
    """Return 0 for the default value, and for the others a quantile or one of the most frequent categories."""
    parsed = parse_feature_numbers(data.table, cells)
    if parsed.is_mostly_valid:
        ranks = pl.Series(np.where(is_default, np.nan, parsed.values), nan_to_null=True).rank("min")
        codes = ranks.fill_null(0).to_numpy().astype(np.int64) * BIN_COUNT // (ranks.count() + 1)
    else:
        categories = nullify_missing(cells).rank("dense").fill_null(0).to_numpy()
        codes = np.argsort(np.argsort(-np.bincount(categories), kind="stable"))[categories].clip(max=BIN_COUNT)
    return np.where(is_default, 0, codes + 1)


def compute_explained_variance(bins: AnyArray, labels: pl.Series) -> float:
    """Return the adjusted R² of the bins' means, for numbers or for the indicators of classes."""
    table = pl.DataFrame({"bin": bins, "label": labels})
    label = pl.col("label")
    if labels.dtype.is_float():
        table = table.with_columns(label / float(np.abs(labels.to_numpy()).max() or 1))  # squares must not overflow
        square_sum = label.var(ddof=0) * pl.len()
    else:
        square_sum = pl.len() - (label.unique_counts().cast(pl.Float64) ** 2).sum() / pl.len()
    total = table.select(square_sum).item()
    residuals = table.group_by("bin").agg(error=square_sum)["error"]
    if not total or len(residuals) == len(table):
        return 0.0
    return float(1 - residuals.sum() / total * (len(table) - 1) / (len(table) - len(residuals)))
