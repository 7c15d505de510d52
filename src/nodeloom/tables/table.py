"""`Table`: columns with their origin and line numbers, so that an error can name the row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.runtime.concurrency import require_polars
from nodeloom.runtime.formatting import format_name_list, format_nonzero_count

EXAMPLE_COUNT = 3


class InternedIds(NamedTuple):
    """The distinct ids of a large edge table, whose endpoint columns hold indices into `ids`."""

    ids: pl.Series  # in order of first appearance
    endpoint_columns: tuple[int, int]


@dataclass(frozen=True)
class Table:
    origin: str  # the path or the parameter name, for messages
    columns: list[pl.Series]  # not a data frame, since names may be blank or repeated
    lines: pl.Series | None = None  # the line number of each row, in a text file
    notes: tuple[str, ...] = ()  # messages for the graph's diagnostics, such as the rows that were skipped
    directed: bool | None = None  # as the file declares
    bipartite: bool = False  # sources and targets are separate id spaces
    text_ids: bool = True  # false for Python objects, whose integer ids stay integers
    multiline: bool = False  # some quoted cell spans several lines
    decimal_comma: bool = False  # 1,234 means 1.234
    space_delimited: bool = False  # usual in files written by NetworkX, and rare in those written by pandas
    triples: bool = False  # each row has a relation, and no weight unless an option names the column
    spreadsheet: bool = False  # cells may have been converted to dates or rounded
    interned_ids: InternedIds | None = None  # if set, read endpoints with `get_column`, `slice_rows` or `match_cells`
    id_column_index: int | None = None  # set if the `id` option names the column
    tab_delimited: bool = False  # usual in files without a header, unlike commas
    # For a table of several files, whose `lines` count on: each file's line offset, and a prefix such as "a.csv, line"
    parts: tuple[tuple[int, str], ...] = ()

    @property
    def num_rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def get_column(self, index: int) -> pl.Series:
        column = self.columns[index]
        if self.interned_ids is None or index not in self.interned_ids.endpoint_columns:
            return column
        return self.interned_ids.ids.gather(column).alias(column.name)

    def slice_rows(self, start: int, count: int | None = None) -> Self:
        """Return a range of rows, with interned ids resolved."""
        sliced = replace(self, columns=[column.slice(start, count) for column in self.columns])
        columns = [sliced.get_column(index) for index in range(len(self.columns))]
        lines = None if self.lines is None else self.lines.slice(start, count)
        return replace(self, columns=columns, lines=lines, interned_ids=None)

    def filter_rows(self, mask: pl.Series) -> Self:
        """Return the rows where `mask` is true, with interned ids resolved."""
        columns = [self.get_column(index).filter(mask) for index in range(len(self.columns))]
        lines = None if self.lines is None else self.lines.filter(mask)
        return replace(self, columns=columns, lines=lines, interned_ids=None)

    def gather_rows(self, rows: Any) -> Self:
        """Return the rows at the indices `rows`, with interned ids resolved."""
        columns = [self.get_column(index).gather(rows) for index in range(len(self.columns))]
        lines = None if self.lines is None or not columns else self.lines.gather(rows)
        return replace(self, columns=columns, lines=lines, interned_ids=None)

    def number_rows(self) -> Self:
        """Return the table with `lines`, so that errors in a subset of its rows name the original row."""
        if self.lines is not None:
            return self
        return replace(self, lines=pl.int_range(1, self.num_rows + 1, dtype=pl.UInt32, eager=True), parts=((0, "row"),))

    def get_row_cells(self, row: int) -> list[str]:
        """Return one row of a text table, with "" for a blank cell."""
        return [column[0] or "" for column in self.slice_rows(row, 1).columns]

    def concat_rows(self, others: Sequence[Self]) -> Self:
        """Append the rows of `others`, which must have the same columns."""
        tables = [self, *others]
        columns = [pl.concat([table.columns[i] for table in tables]).alias(name) for i, name in enumerate(self.names)]
        lines = [table.lines for table in tables if table.lines is not None]
        return replace(self, columns=columns, lines=pl.concat(lines) if lines else None)

    def match_cells(self, index: int, cells: Sequence[str]) -> pl.Series:
        """Return the mask of the rows whose text in column `index` is one of `cells`."""
        values = list(cells)
        if self.interned_ids is not None and index in self.interned_ids.endpoint_columns:
            values = self.interned_ids.ids.is_in(values).arg_true().to_list()
        return self.columns[index].is_in(values).fill_null(False)

    def contains_cell(self, cell: str) -> bool:
        interned = self.interned_ids.endpoint_columns if self.interned_ids else ()
        text_indices = (i for i, column in enumerate(self.columns) if column.dtype == pl.String or i in interned)
        return any(self.match_cells(index, [cell]).any() for index in text_indices)

    def format_column(self, index: int) -> str:
        name = self.columns[index].name
        return repr(name) if name else f"column {index + 1}"

    def format_columns(self, indices: Sequence[int] | None = None) -> str:
        """List the columns at `indices`, or by default all columns."""
        indices = range(len(self.columns)) if indices is None else indices
        return format_name_list([self.format_column(index) for index in indices])

    def format_location(self, row: int) -> str:
        if self.lines is None or row >= len(self.lines):
            return f"row {row + 1}"
        line = self.lines[row]
        offset, prefix = max((part for part in self.parts if part[0] < line), default=(0, "line"))
        return f"{prefix} {line - offset}"

    def make_error(self, message: str, row: int | None = None) -> InputError:
        return InputError(f"{self.origin}{'' if row is None else ', ' + self.format_location(row)}: {message}")


def find_first_true(mask: pl.Series) -> int | None:
    return mask.arg_true()[0] if mask.any() else None


def describe_examples(names: pl.Series, noun: str, suffix: str) -> list[str]:
    """Return a message with the count of `names` and the first few, or no message if there are none."""
    examples = ", ".join(map(repr, names.head(EXAMPLE_COUNT)))
    return format_nonzero_count(len(names), noun, f"{suffix}, such as {examples}")


def create_null_column(name: str, row_count: int) -> pl.Series:
    """Return a blank column that takes no memory."""
    return pl.Series(name, dtype=pl.Null).clear(row_count)


def pad_column(column: pl.Series, row_count: int) -> pl.Series:
    """Extend `column` to `row_count` rows with nulls."""
    if len(column) == row_count:
        return column
    column = cast_to_text(column) if column.dtype == pl.Object else column
    return column.extend_constant(None, row_count - len(column))


def cast_to_text(column: pl.Series) -> pl.Series:
    """Return `column` as a text file would hold it: 1.0 is `1`, a list is `a|b`, and a blank or NaN is null."""
    require_polars()  # labels and features are parsed lazily, and always through this function
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        column = pl.Series(column.name, map(_format_cell, column.to_list()), pl.String)
    return column.cast(pl.String).str.strip_chars().replace("", None)


def normalize_labels(column: pl.Series) -> pl.Series:
    """Return lower-case text in which 0.0 is 0, as pandas writes integers that way beside a missing value."""
    return cast_to_text(column).str.to_lowercase().str.replace(r"^(-?\d+)\.0*$", "$1")


def _format_cell(value: Any) -> str:
    if isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1:
        return "|".join(map(str, value))
    return "" if value is None else str(value)
