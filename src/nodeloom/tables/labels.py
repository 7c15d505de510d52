"""Parsing the column to predict: which values are missing, and whether integers are classes or quantities."""

import numpy as np
import polars as pl

from nodeloom.config.options import Texts, format_argument
from nodeloom.runtime.formatting import format_count
from nodeloom.tables.column_names import TARGET_PATTERNS, find_best_matches
from nodeloom.tables.numbers import (
    FLOAT64_MAX,
    MAX_CLASS_CODES,
    MISSING_VALUE_PATTERN,
    ParsedColumn,
    nullify_missing,
    parse_numbers,
)
from nodeloom.tables.table import Table, cast_to_text, find_first_true

MISSING_LABEL_PATTERN = r"^(\?|(?i:#?n/a|null)|\\N|nan|NaN|NAN|<NA>)$"
UNNAMED_LABEL_PATTERN = r"^((?i:true|false)|[\d| ]+)$"  # booleans and lists of codes, among which `NA` is no name
SENTINEL_PATTERN = r"^-(1|9+|100)(\.0+)?$"  # numbers that conventionally mean "unknown"
MEASUREMENT_PATTERN = r"^[<>≤≥~≈=]{0,2}\s*[-+−]?(\d*[.,]\d+([eE][-+]?\d+)?(\s*[^\d\s.,|][^|]{0,11})?|\d+ \D{1,5})$"
MAX_CODE_COUNT = 10  # a column of exactly the integers 0 to k - 1 holds classes for k up to this
MAX_AMBIGUOUS_INTEGER_COUNT = 100  # up to this many distinct integers may be classes or quantities
MAX_TARGET = 1e300  # leaves headroom for sums of errors


def parse_labels(column: pl.Series, missing_labels: Texts) -> pl.Series:
    """Return the classes as text, with null for a missing label."""
    labels = cast_to_text(column)
    if is_named_target(column) or _has_both_integer_forms(labels):
        labels = strip_zero_fractions(labels)
    return _nullify_values(labels, find_missing_labels(labels, missing_labels))


def strip_zero_fractions(labels: pl.Series) -> pl.Series:
    """Write 1.0 as 1, since pandas writes the former in an integer column with blanks."""
    return labels.str.replace(r"^(-?\d+)\.0+$", "$1")


def parse_targets(table: Table, column: pl.Series, missing_labels: Texts) -> ParsedColumn:
    """Parse regression targets in the range of float64, with NaN for a missing one."""
    if any(missing_labels):
        column = parse_labels(column, missing_labels)
    parsed = parse_numbers(table, column, FLOAT64_MAX)
    if (row := find_first_true(pl.Series(np.abs(parsed.values) > MAX_TARGET))) is not None:
        problem = f"{column.name!r} is {parsed.values[row]:g}, beyond the limit of {MAX_TARGET:g} for a target."
        return parsed._replace(error=table.make_error(f"{problem} Scale it down, or pass it as `missing_label`.", row))
    return parsed


def find_missing_labels(column: pl.Series, missing_labels: Texts) -> pl.Series:
    """Return the distinct values of `column` that mean "unknown": `missing_labels`, and the default markers.

    An empty string among `missing_labels` disables the default markers.
    """
    names = cast_to_text(column if column.dtype == pl.Object else column.unique()).drop_nulls().sort()
    is_missing = _match_values(names, missing_labels)
    if "" not in missing_labels:
        is_missing |= names.str.contains(MISSING_LABEL_PATTERN)
        is_marker = names.str.contains(MISSING_VALUE_PATTERN)
        others = names.filter(~is_missing & ~is_marker)
        if not others.cast(pl.Float64, strict=False).has_nulls():
            is_missing |= is_marker
        elif others.str.contains(UNNAMED_LABEL_PATTERN).all():
            is_missing |= names == "NA"
    return names.filter(is_missing)


def match_ambiguous_labels(labels: pl.Series, column: pl.Series) -> pl.Series:
    """Return the mask of the `labels`, parsed from `column`, that may be either a class or missing."""
    if (is_sentinel := match_sentinel(labels)).any():
        return is_sentinel
    is_na = labels.eq_missing("NA")
    return is_na & (_is_most_frequent(labels, is_na) and not cast_to_text(column).has_nulls())


def match_sentinel(labels: pl.Series) -> pl.Series:
    """Return the mask of a number such as -1, if no other label is negative and the labels are not just -1 and 1."""
    names = labels.drop_nulls().unique()
    is_sentinel = names.str.contains(SENTINEL_PATTERN)
    numbers = names.cast(pl.Float64, strict=False)
    is_sign_pair = not numbers.has_nulls() and numbers.abs().n_unique() == 1
    is_only_negative = numbers.filter(numbers < 0).n_unique() == 1
    return labels.is_in(names.filter(is_sentinel & (is_only_negative and not is_sign_pair)).implode()).fill_null(False)


def is_named_target(column: pl.Series) -> bool:
    return bool(find_best_matches([column.name], TARGET_PATTERNS))


def has_class_codes(labels: pl.Series) -> bool:
    """Return whether `labels` are -1 and 1, or the integers 0 to k - 1 and perhaps a sentinel."""
    names = nullify_missing(labels.unique()).drop_nulls()
    if not 2 <= len(names) <= MAX_CODE_COUNT + 1:
        return False
    codes = set(names.filter(~match_sentinel(names)).cast(pl.Float64, strict=False))
    return codes == {-1, 1} or (0 < len(codes) <= MAX_CODE_COUNT and codes == set(range(len(codes))))


def has_few_integers(parsed: ParsedColumn) -> bool:
    return not parsed.is_fractional and len(np.unique(parsed.valid_values)) <= MAX_AMBIGUOUS_INTEGER_COUNT


def resembles_measurements(labels: pl.Series) -> bool:
    """Return whether `labels` are many distinct decimal numbers with a bound or a unit, such as `<0.5` or `3.2 mg`."""
    names = labels.drop_nulls().unique()
    is_varied = len(names) > min(MAX_CLASS_CODES, max(MAX_CODE_COUNT, labels.count() / 2))
    return is_varied and 2 * names.str.contains(MEASUREMENT_PATTERN).sum() > len(names)


def check_ambiguous_labels(table: Table, column: pl.Series, labels: pl.Series, is_ambiguous: pl.Series) -> None:
    """Raise `InputError` if the mask `is_ambiguous` selects any of `labels`, which are parsed from `column`."""
    if (row := find_first_true(is_ambiguous)) is not None:
        rows = format_count(int(is_ambiguous.sum()), "row")
        problem = f"{column.name or 'the label'!r} is {labels[row]!r} in {rows}, which may mean unknown."
        option = format_argument("missing_label", labels[row])
        raise table.make_error(f'{problem} Pass {option} if it does, or `missing_label=""` to predict it too.', row)


def check_inferred_regression(table: Table, column: pl.Series, missing_labels: Texts) -> None:
    """Raise `InputError` if `column`, which no option declares a regression target, may hold classes or a sentinel."""
    parsed = parse_targets(table, column, missing_labels)
    if not missing_labels and (parsed.values < 0).any() and np.ptp(parsed.values[parsed.values < 0]) == 0:
        labels = parse_labels(column, missing_labels)
        is_sentinel = match_sentinel(labels)
        check_ambiguous_labels(table, column, labels, is_sentinel & _is_most_frequent(labels, is_sentinel))
    if has_few_integers(parsed) and (not is_named_target(column) or has_class_codes(pl.Series(parsed.valid_values))):
        integers = format_count(len(np.unique(parsed.valid_values)), "distinct integer")
        problem = f"{column.name or 'the label'!r} holds {integers}, which may be classes or quantities."
        raise table.make_error(f"{problem} Pass `classification=True` or `regression=True`.")


def _has_both_integer_forms(labels: pl.Series) -> bool:
    """Return whether some integer occurs both with and without a zero fraction."""
    names = labels.unique()
    return strip_zero_fractions(names).n_unique() < len(names)


def _match_values(names: pl.Series, values: Texts) -> pl.Series:
    """Compare numbers by value, so that -1 matches -1.0."""
    texts = pl.Series(values, dtype=pl.String).str.strip_chars()
    numbers = texts.cast(pl.Float64, strict=False).drop_nulls()
    is_equal_number = names.cast(pl.Float64, strict=False).is_in(numbers.implode()).fill_null(False)
    return names.is_in(texts.implode()) | is_equal_number


def _nullify_values(labels: pl.Series, values: pl.Series) -> pl.Series:
    return labels.set(labels.is_in(values.implode()).fill_null(False), None) if len(values) else labels


def _is_most_frequent(labels: pl.Series, mask: pl.Series) -> bool:
    """Return whether `mask` selects more of `labels` than any other value has."""
    return mask.any() and bool((labels.filter(~mask).drop_nulls().unique_counts() < mask.sum()).all())
