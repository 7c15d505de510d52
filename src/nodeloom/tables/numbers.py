"""Parsing numeric columns and edge weights, with units, thousands separators and either decimal mark."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config.errors import InputError
from nodeloom.runtime.formatting import format_nonzero_count
from nodeloom.tables.table import Table, cast_to_text, find_first_true

MISSING_VALUE_PATTERN = r"(?i)^(#?n[/.]?a\.?|<na>|na[nt]|null|none|nil|missing|unknown|\\N|#[a-z/0]+[!?]|[-–—.?]+)$"
DOT_GROUPED_PATTERN = r"^[+-]?(0|[1-9]\d{0,2}(\.\d{3})?)$"
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT64_MAX = float(np.finfo(np.float64).max)
MAX_CLASS_CODES = 50  # a column with more distinct integers is continuous
MAX_TOTAL_WEIGHT = 1e300  # leaves headroom for merging and symmetrizing
# Years, dates such as 20240131, and Unix times from 1973 on in any unit.
TIMESTAMP_RANGES = [(1900, 2100), (19000101, 21001231), (1e8, 1e19)]


class ParsedColumn(NamedTuple):
    """A column parsed as far as possible. `error` is deferred until `get_values` is called."""

    values: NDArray[np.float64]  # NaN for a missing or invalid cell
    invalid_count: int = 0
    error: InputError | None = None

    @property
    def valid_values(self) -> NDArray[np.float64]:
        return self.values[~np.isnan(self.values)]

    @property
    def is_mostly_valid(self) -> bool:
        return not self.invalid_count or len(self.valid_values) >= 4 * self.invalid_count

    @property
    def is_fractional(self) -> bool:
        """Whether some value is not an integer, or is too large for a count or a code."""
        values = self.valid_values
        return self.is_mostly_valid and bool((values % 1).any() or (np.abs(values) > FLOAT32_MAX).any())

    @property
    def is_continuous(self) -> bool:
        """Whether the values are quantities rather than class codes."""
        max_code_count = min(MAX_CLASS_CODES, max(10, len(self.valid_values) / 2))
        return self.is_fractional or (self.is_mostly_valid and len(np.unique(self.valid_values)) > max_code_count)

    def get_values(self) -> NDArray[np.float64]:
        if self.error:
            raise self.error
        return self.values


def parse_numbers(table: Table, column: pl.Series, limit: float = FLOAT32_MAX) -> ParsedColumn:
    """Parse numbers, booleans, currency amounts and percentages. A magnitude above `limit` is a missing value."""
    if not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.String)):
        column = cast_to_text(column)
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return ParsedColumn(_to_finite_array(numbers, limit), error=_detect_ambiguous_points(table, column))
    text = nullify_missing(column)
    booleans = text.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=None)
    if booleans.count() == text.count() > 0:
        return ParsedColumn(_to_finite_array(booleans, limit))
    stripped = _strip_units(text)
    numbers = stripped.cast(pl.Float64, strict=False)
    error = _detect_ambiguous_points(table, stripped)
    if numbers.count() < text.count():
        numbers, _, error = _parse_with_separators(table, stripped)
    numbers = _scale_percentages(numbers, text)
    return build_parsed_column(table, text, numbers, "numbers, all with the same decimal mark", error, limit)


def parse_weights(table: Table, index: int) -> tuple[NDArray[np.float64], list[str]]:
    """Return the finite, non-negative weights in column `index`, and notes on how they were parsed."""
    column = table.columns[index]
    subject = f"the weight ({table.format_column(index)})"
    notes = []
    if column.dtype.is_nested() or column.dtype.is_temporal() or column.dtype in (pl.Object, pl.Binary):
        raise table.make_error(f"{subject} must hold numbers. Convert it, or use `unweighted=True`.")
    if not column.dtype.is_numeric() and column.dtype != pl.Boolean:
        column = column.cast(pl.String)
    if error := _detect_ambiguous_points(table, column):
        raise error
    weights = _cast_to_float(column)
    if column.dtype == pl.String and weights.has_nulls():
        stripped = _strip_units(column)
        weights, has_decimal_comma, error = _parse_with_separators(table, stripped)
        if error := error or _detect_ambiguous_points(table, stripped):
            raise error
        weights = _scale_percentages(weights, column)
        notes.append(f"weights read with {'decimal commas' if has_decimal_comma else 'units or thousands separators'}")
    if (row := find_first_true(~(weights.is_finite() & (weights >= 0)).fill_null(False))) is not None:
        cell = "blank" if column[row] is None else repr(column[row])
        sign_hint = f', or `relation="{index + 1}"` to keep signs as edge types' if (weights[row] or 0) < 0 else ""
        problem = f"{subject} is {cell}, but weights must be finite and non-negative, all with the same decimal mark."
        raise table.make_error(f"{problem} Correct it, or use `unweighted=True` to ignore the weights{sign_hint}.", row)
    if weights.sum() > MAX_TOTAL_WEIGHT:
        raise table.make_error("the weights are too large to sum. Scale them down, or use `unweighted=True`.")
    return weights.to_numpy(), notes + format_nonzero_count(int((weights == 0).sum()), "row", "of weight zero")


def is_timestamp_column(column: pl.Series) -> bool:
    if len(column) > 1 and not is_timestamp_column(column.head(1)):  # spares parsing a column of weights twice
        return False
    numbers = _cast_to_float(column).to_numpy()
    return any(np.all((low <= numbers) & (numbers <= high)) for low, high in TIMESTAMP_RANGES)


def nullify_missing(column: pl.Series) -> pl.Series:
    """Return `column` as text, with null for every spelling of a missing value."""
    text = cast_to_text(column)
    return text.set(text.str.contains(MISSING_VALUE_PATTERN).fill_null(False), None)


def build_parsed_column(
    table: Table,
    text: pl.Series,
    numbers: pl.Series,
    expected: str,
    error: InputError | None,
    limit: float = FLOAT32_MAX,
) -> ParsedColumn:
    """A cell of `text` that is null in `numbers` is invalid, and its error takes precedence over `error`."""
    is_invalid = text.is_not_null() & numbers.is_null()
    if (row := find_first_true(is_invalid)) is not None:
        problem = f"{text.name!r} is {text[row]!r}, but the column must hold {expected}."
        error = table.make_error(f"{problem} Correct the cell or leave it blank, or rename or remove the column.", row)
    return ParsedColumn(_to_finite_array(numbers, limit), int(is_invalid.sum()), error)


def _strip_units(text: pl.Series) -> pl.Series:
    """Remove currency and percent signs, and rewrite −5, (5) and 5- as -5."""
    text = text.str.replace_all(r"\s*[\p{Sc}%]\s*", "")
    return text.str.replace(r"^[−–]|^\((.*)\)$|^([\d.,' ]*\d)-$", "-${1}${2}")


def _scale_percentages(numbers: pl.Series, text: pl.Series) -> pl.Series:
    return numbers.zip_with(~text.str.ends_with("%").fill_null(False), numbers / 100)


def _parse_with_separators(table: Table, text: pl.Series) -> tuple[pl.Series, bool, InputError | None]:
    """Parse with the decimal mark that fits more cells. Also return whether it is a comma, and any ambiguity error."""
    with_point = _parse_with_convention(text, decimal=".", thousands=",")
    with_comma = _parse_with_convention(text, decimal=",", thousands=".")
    is_tie = with_comma.count() == with_point.count()
    if with_comma.count() > with_point.count() or (is_tie and table.decimal_comma):
        return with_comma, True, None
    if is_tie and (row := find_first_true(with_point != with_comma)) is not None:
        problem = f"the number {text[row]!r} may be {with_point[row]:g} or {with_comma[row]:g}."
        hint = "Write its column with a decimal point and no thousands separator."
        return with_point, False, table.make_error(f"{problem} {hint}", row)
    return with_point, False, None


def _detect_ambiguous_points(table: Table, text: pl.Series) -> InputError | None:
    """In a file with decimal commas, the points in a column such as 12, 1.000, 2.500 probably mark thousands."""
    if not table.decimal_comma or text.dtype != pl.String or not text.str.contains(DOT_GROUPED_PATTERN).all():
        return None
    has_point = text.str.contains(".", literal=True)
    if has_point.all() or (row := find_first_true(has_point)) is None:
        return None
    hint = "Write its column with no thousands separator, and any decimals after a comma."
    return table.make_error(f"the point in {text[row]!r} may mark thousands or decimals. {hint}", row)


def _parse_with_convention(text: pl.Series, decimal: str, thousands: str) -> pl.Series:
    separator = rf"[{thousands}\s'\u2019]"
    is_valid = text.str.contains(rf"^[+-]?(\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+)([{decimal}]\d*)?([eE][+-]?\d+)?$")
    normalized = text.str.replace_all(separator, "").str.replace(",", ".", literal=True)
    return normalized.cast(pl.Float64, strict=False).set(~is_valid.fill_null(False), None)


def _cast_to_float(column: pl.Series) -> pl.Series:
    """Only the chunks of a large file are parsed in parallel, since Polars' thread pool hangs after a fork."""
    if column.dtype != pl.String or column.n_chunks() == 1:
        return column.cast(pl.Float64, strict=False)
    return column.to_frame("weight").lazy().cast(pl.Float64, strict=False).collect(engine="streaming").to_series()


def _to_finite_array(numbers: pl.Series, limit: float) -> NDArray[np.float64]:
    values = numbers.to_numpy()
    return np.where(np.abs(values) <= limit, values, np.nan)
