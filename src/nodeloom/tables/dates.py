"""Parsing dates, and the times of events, to epoch seconds."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.tables.numbers import FLOAT64_MAX, ParsedColumn, build_parsed_column, nullify_missing, parse_numbers
from nodeloom.tables.table import Table, cast_to_text, find_first_true

TIME_OF_DAY_PATTERN = (
    r"(?i)[T, ]+(?<h>\d\d?):(?<m>\d\d)(?::(?<s>\d\d(?:\.\d+)?))? ?(?<half>[ap]m)?(?: ?(?:Z|UTC|[+-][\d:]+))?$"
)
SHORT_YEAR_PREFIX = r"^(\d\d?[/-]\w+[/-]|\d\d\.\d\d\.)"  # the text before a two-digit year
DATE_FORMATS = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"]
DAY_FIRST = "%d %m %Y"
MONTH_FIRST = "%m %d %Y"
ISO_FORMATS = ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%d %H:%M:%S%.f%#z"]
UTC_OFFSET_PATTERN = r"(?i):\d\d(?:\.\d+)? ?(?:[ap]m)? ?(?<sign>[+-])(?<h>\d\d?):?(?<m>\d\d)?$"
DATE_PATTERN = r"\d[-/ ]\w+[-/, ]+\d|\d\.\d\d?\.\d|^\p{L}+ \d"
CLOCK_PATTERN = r"(?i)^\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m)?$"
WEEKDAY_PATTERN = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)\p{L}*,? +"
TRAILING_YEAR_PATTERN = r"^(\p{L}+ +\d\d?) (\d\d:[\d:]+(?: [+-]\d{4}| UTC)?) (\d{4})$"
MONTH_PATTERN = r"^[12]\d{3}-(0[1-9]|1[0-2])$"
NUMBER_PATTERN = r"^[+-]?[\d.,]+([eE][+-]?\d+)?$"
SAMPLE_ROW_COUNT = 100


def parse_times(table: Table, column: pl.Series, clock: pl.Series | None = None) -> NDArray[np.float64]:
    """Return numbers as given, dates as epoch seconds, and NaN for a blank cell. A date without a zone is in UTC.

    `clock` is a separate column with the time of day of each date.

    Raises:
        InputError: If a cell is neither blank nor of the column's kind, or the order of day and month is ambiguous.
    """
    if clock is not None:
        column = (cast_to_text(column) + (" " + cast_to_text(clock)).fill_null("")).alias(column.name)
    if column.dtype == pl.Duration:
        return parse_dates(table, column).get_values()
    if not holds_dates(column):
        return parse_numbers(table, column, FLOAT64_MAX).get_values()
    if column.dtype in (pl.Date, pl.Datetime):
        return _to_epoch_seconds(column)
    text = cast_to_text(column)
    for date_format in ISO_FORMATS:  # several times faster than the general parser
        if text.drop_nulls().head(1).str.to_datetime(date_format, time_unit="us", strict=False).count():
            dates = text.str.to_datetime(date_format, time_unit="us", strict=False, cache=False)
            if dates.count() == text.count():
                return _to_epoch_seconds(dates)
    text = _normalize_dates(text)
    return parse_dates(table, text).get_values() - _parse_utc_offsets(text)


def holds_dates(column: pl.Series) -> bool:
    """Return whether a time column holds dates and not numbers, judging by its first values."""
    if column.dtype.is_numeric() or column.dtype in (pl.Date, pl.Datetime):
        return not column.dtype.is_numeric()
    sample = _normalize_dates(nullify_missing(column.drop_nulls().head(SAMPLE_ROW_COUNT)).drop_nulls())
    return bool(sample.str.contains(DATE_PATTERN).sum() > sample.cast(pl.Float64, strict=False).count())


def holds_times(column: pl.Series) -> bool:
    """Return whether most of the first values are numbers or dates, rather than words such as `morning` or `2h`."""
    if column.dtype == pl.Duration or column.dtype.is_numeric() or holds_dates(column):
        return True
    sample = nullify_missing(cast_to_text(column.drop_nulls().head(SAMPLE_ROW_COUNT))).drop_nulls()
    return 2 * sample.str.contains(NUMBER_PATTERN).sum() >= len(sample)


def _normalize_dates(text: pl.Series) -> pl.Series:
    """Rewrite the dates of mail headers, `ctime` and Twitter, and a month such as 2024-01, for `parse_dates`."""
    text = text.str.replace(WEEKDAY_PATTERN, "").str.replace(r" \(\p{L}+\)$", "")
    return text.str.replace(TRAILING_YEAR_PATTERN, "$1 $3 $2").str.replace(MONTH_PATTERN, "$0-01")


def holds_clock_times(column: pl.Series) -> bool:
    """Return whether `column` holds times of day, such as 14:30, without a date."""
    if column.dtype != pl.String:
        return column.dtype == pl.Time
    sample = column.drop_nulls().head(SAMPLE_ROW_COUNT)
    return len(sample) > 0 and sample.str.contains(CLOCK_PATTERN).all()


def _to_epoch_seconds(dates: pl.Series) -> NDArray[np.float64]:
    return np.asarray(dates.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6)


def _parse_utc_offsets(text: pl.Series) -> NDArray[np.float64]:
    hours, minutes = (pl.col(name).cast(pl.Float64).fill_null(0) for name in "hm")
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    groups = text.str.extract_groups(UTC_OFFSET_PATTERN).struct.unnest()
    return groups.select(sign * (3600 * hours + 60 * minutes)).to_series().to_numpy()


def parse_dates(table: Table, column: pl.Series) -> ParsedColumn:
    """Parse dates to epoch seconds, with the order of day and month that fits more cells."""
    if column.dtype in (pl.Date, pl.Datetime, pl.Duration):
        milliseconds = column.dt.total_milliseconds() if column.dtype == pl.Duration else column.dt.epoch("ms")
        return parse_numbers(table, milliseconds / 1000)
    text = nullify_missing(column)
    dates = text.str.replace(TIME_OF_DAY_PATTERN, "")
    distinct = dates.unique()
    day_first = dates.replace_strict(distinct, _parse_epoch_seconds(distinct, DAY_FIRST))
    month_first = dates.replace_strict(distinct, _parse_epoch_seconds(distinct, MONTH_FIRST))
    error = None
    if day_first.count() == month_first.count() and (row := find_first_true(day_first != month_first)) is not None:
        problem = f"in {text.name!r}, {text[row]!r} may have the day or the month first."
        error = table.make_error(f"{problem} Write dates as year-month-day, such as 2024-01-31.", row)
    seconds = max(day_first, month_first, key=pl.Series.count) + _parse_time_of_day(text)
    return build_parsed_column(table, text, seconds, "dates of one format", error)


def _parse_epoch_seconds(dates: pl.Series, numeric_format: str) -> pl.Series:
    text = pl.first().str.replace(SHORT_YEAR_PREFIX + r"([7-9]\d)$", "${1}19$2")
    text = text.str.replace(SHORT_YEAR_PREFIX + r"(\d\d)$", "${1}20$2")
    spaced = pl.when(text.str.contains(r"\d{4}")).then(text.str.replace_all(r"[-/., ]+", " "))
    is_dotted = text.str.contains(r"^\d+\.")  # a date with dots always has the day first
    date = pl.when(is_dotted).then(_parse_date(spaced, DAY_FIRST)).otherwise(_parse_date(spaced, numeric_format))
    date = pl.coalesce(date, *(_parse_date(spaced, date_format) for date_format in DATE_FORMATS))
    return dates.to_frame().select(date.dt.epoch("s").cast(pl.Float64)).to_series()


def _parse_date(text: pl.Expr, date_format: str) -> pl.Expr:
    date = text.str.to_date(date_format, strict=False)
    return pl.when(date.dt.year() >= 1000).then(date)


def _parse_time_of_day(text: pl.Series) -> pl.Series:
    hours, minutes, seconds = (pl.col(name).cast(pl.Float64, strict=False).fill_null(0) for name in "hms")
    meridiem = pl.col("half").str.to_lowercase()
    hours = pl.when(meridiem.is_null()).then(hours).otherwise(hours % 12 + 12 * (meridiem == "pm"))
    groups = text.str.extract_groups(TIME_OF_DAY_PATTERN).struct.unnest()
    return groups.select(3600 * hours + 60 * minutes + seconds).to_series()
