"""Checks for text that would be misread as edges: a matrix, neighbor lists, a row index, counts or a second table."""

import re
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.io.header_detection import SAMPLE_ROW_COUNT, compute_numeric_fraction
from nodeloom.io.text_layout import NUMBER, SAMPLE_LINE_COUNT, Row
from nodeloom.tables import column_names
from nodeloom.tables.column_names import ID_PATTERNS, find_best_matches, find_endpoint_columns
from nodeloom.tables.table import Table, find_first_true

MAX_UNNAMED_WIDTH = 5  # two endpoints, a weight and two timestamps
MIN_COUNTED_EDGES = 3  # fewer edges match a count by coincidence
MIN_COUNTER_ROW_COUNT = 5  # fewer sources count up by coincidence
MIN_INDEX_ROW_COUNT = 20  # fewer sources are distinct by coincidence
MAX_GAP_COUNT = 20  # more blank lines than this separate groups of rows, not tables
HEADER_WORDS = ["id", "node", "node_id", "name", "source", "src", "from", "head", "subject", "node1", "source_id"]


def check_not_matrix(table: Table, options: ReadOptions) -> None:
    """Reject an adjacency matrix, whose first columns would be read as edges."""
    width = len(table.columns)
    if width < 3 or find_endpoint_columns(table.names) or options.source or table.directed is not None:
        return
    columns = [column.fill_null("").to_list() for column in table.slice_rows(0, max(width, SAMPLE_LINE_COUNT)).columns]
    hint = 'If the rows are edges, pass `source="1"` and `target="2"`.'
    is_wide = width > MAX_UNNAMED_WIDTH and not any(table.names)
    if is_wide and table.num_rows == 2 and all(map(str.isdigit, chain(*columns))):
        raise table.make_error(f"this looks like a row of sources above a row of targets. Transpose it. {hint}")
    if (
        (table.num_rows == width and _is_adjacency_matrix(columns))
        or (table.num_rows == width - 1 and _is_labeled_matrix(table.names, columns))
        or (is_wide and {*chain(*columns)} <= {"0", "1"})
    ):
        problem = "this looks like an adjacency matrix. List one edge per row, or save the matrix as .mtx or .npz."
        raise table.make_error(f"{problem} {hint}")
    entries = {cell for column in columns[1:] for cell in column[1:]}
    if not any(table.names) and min(width, table.num_rows) > 3 and entries == {"0", "1"}:
        problem = "this looks like an incidence matrix. Label its rows and columns, and pass `header=True`"
        raise table.make_error(f"{problem} and `bipartite=True`. {hint}")


def check_unnamed_columns(table: Table, options: ReadOptions) -> None:
    """Reject a table without a header whose first two columns seem not to be the endpoints."""
    if len(table.columns) < 3 or any(table.names) or table.directed is not None:
        return
    if options.source or options.target or {options.weight, options.relation} & {"2", "3"}:
        return
    sample = table.slice_rows(0, SAMPLE_ROW_COUNT)
    hint = 'If the first two columns are the endpoints, pass `source="1"` and `target="2"`.'
    if _is_adjacency_list(sample):
        problem = 'each line seems to list a node and then its neighbors. Pass `format="adjlist"`.'
        raise table.make_error(f"{problem} {hint}")
    if _has_row_index(sample) and table.columns[0].is_unique().all():
        problem = 'column 1 seems to number the rows. Pass `source="2"` and `target="3"` to skip it.'
        raise table.make_error(f"{problem} {hint}")


def _is_adjacency_list(table: Table) -> bool:
    """Detect lines with distinct first cells, then ids of one kind, in varying numbers or too many for an edge."""
    first, *others = (column.alias("") for column in table.columns)
    if not first.is_unique().all():
        return False
    cells = pl.concat(others)
    if cells.str.contains(r"^[+-]?\.?\d").any() and not cells.str.contains(r"^\d+$").all():
        return False
    if any((left.is_null() & right.is_not_null()).any() for left, right in pairwise(others)):
        return False
    is_ragged = len({column.count() for column in others if column.count()}) > 1
    shares_ids = others[0].is_in(pl.concat(others[1:]).implode()).any()
    return shares_ids and (is_ragged or len(table.columns) > MAX_UNNAMED_WIDTH)


def _has_row_index(table: Table) -> bool:
    """Detect distinct integers before two columns of ids. A weighted tree has distinct sources too."""
    first, second, third = table.columns[:3]
    indices = first.cast(pl.Int64, strict=False)
    if table.num_rows < MIN_COUNTER_ROW_COUNT or indices.has_nulls() or not indices.is_unique().all():
        return False
    if not third.count() or third.str.contains(r"^[+-]?\d*[.,]\d+$").any():
        return False
    second_count = second.n_unique()
    third_count = third.n_unique()
    if not (indices.diff() == 1).all():  # the index of a filtered or shuffled frame
        shared_count = second.unique().is_in(third.implode()).sum()
        is_plausible = table.num_rows >= MIN_INDEX_ROW_COUNT and second_count < table.num_rows
        return is_plausible and 2 * shared_count > max(second_count, third_count)
    if _is_parent_list(indices, second, third):
        return False
    if second_count == table.num_rows:  # each target occurs once, as in a path, a cycle or a matching
        return third_count == table.num_rows and 2 * second.is_in(third.implode()).sum() > table.num_rows + 1
    return third_count > 1 and (2 * third_count >= second_count or 4 * second_count < table.num_rows)


def _is_parent_list(nodes: pl.Series, second: pl.Series, third: pl.Series) -> bool:
    """Detect a tree that gives each node an earlier one as its parent. Sorted edges after a row index look similar."""
    parents = second.cast(pl.Int64, strict=False)
    if parents.has_nulls() or not ((parents < nodes) & (parents >= nodes[0] - 1)).all():
        return False
    return not (parents.is_sorted() and (third.cast(pl.Int64, strict=False) > parents).all())


def _is_labeled_matrix(header: Row, columns: list[Row]) -> bool:
    """Return whether the row labels equal the column labels, and all other cells are numbers."""
    has_equal_labels = header[1:] == columns[0] != ["0", "1"]  # 0, 1 is the pandas index of two edges
    return has_equal_labels and all(NUMBER.fullmatch(cell or "0") for cell in chain(*columns[1:]))


def _is_adjacency_matrix(columns: list[Row]) -> bool:
    if not all(map(NUMBER.fullmatch, chain(*columns))):
        return _is_labeled_matrix([column[0] for column in columns], [column[1:] for column in columns])
    matrix = np.array([[float(cell.replace(",", ".")) for cell in column] for column in columns])
    diagonal = matrix.diagonal()
    is_similarity = (matrix == matrix.T).all() and (diagonal == diagonal[0]).all()
    return bool(len(matrix) > MAX_UNNAMED_WIDTH or not diagonal.any() or np.isin(matrix, (0, 1)).all() or is_similarity)


def drop_count_row(table: Table) -> Table:
    """Drop a first row such as `34 78` that counts the nodes and edges. Raise `InputError` if it may be an edge."""
    row_count = table.num_rows - 1
    if row_count < MIN_COUNTED_EDGES or len(table.columns) < 2:
        return table
    row = table.get_row_cells(0)
    counts = [int(cell) for cell in row if re.fullmatch("[1-9][0-9]{0,17}", cell)]
    edge_count = next((count for count in counts if row_count in (count, 2 * count)), None)  # may be listed both ways
    if edge_count is None or len(counts) != sum(map(bool, row)) or len(counts) not in (2, 3):
        return table
    counts.remove(edge_count)
    below = table.slice_rows(1)
    ids = pl.concat(below.columns[:2]).drop_nulls().unique()
    numbers = ids.cast(pl.Int64, strict=False)
    node_counts = {len(ids)}
    if not numbers.has_nulls():  # ids may count from 0 or from 1
        node_counts |= {numbers.sort()[-1] + offset for offset in (0, 1)}
    exceeds_ids = str(edge_count) not in ids and edge_count > max(counts)
    if exceeds_ids and node_counts.issuperset(counts):
        return replace(below, notes=(*table.notes, f"the counts on {table.format_location(0)} skipped"))
    if node_counts.issuperset(counts) or (exceeds_ids and max(counts) >= max(node_counts)):
        problem = f"{' '.join(row).strip()!r} may count the nodes and the edges below it."
        raise table.make_error(f"{problem} Put '# ' before it if so, or pass `header=False` if it is an edge.", 0)
    return table


def check_single_table(table: Table, edges: Table | None = None) -> None:
    """Reject concatenated files, whose inner header would be read as an edge, or as a node of `edges`."""
    if len(table.columns) < 2 or not table.num_rows:
        return
    if (row := _find_repeated_header(table)) is not None:
        raise table.make_error("this row looks like a header. Keep one header, at the top.", row)
    gap_rows = _find_rows_after_gaps(table)
    words = [change_case(word) for word in HEADER_WORDS for change_case in (str.lower, str.title, str.upper)]
    for row in sorted({*gap_rows, *table.match_cells(0, words).arg_true().head(MAX_GAP_COUNT)} - {0}):
        cells = table.get_row_cells(row)
        if _is_known_header(cells) or (row in gap_rows and (_may_be_header(table, row) or _is_footnote(table, row))):
            is_unique = sum(int(table.match_cells(index, cells[:2]).sum()) for index in range(2)) <= 2
            if is_unique and not (edges and edges.contains_cell(cells[0])):
                hint = "Keep one table in the file, or move this row up if it is data."
                raise table.make_error(f"a second table or a note seems to start at {cells[:2]}. {hint}", row)


def _find_repeated_header(table: Table) -> int | None:
    named = [index for index, name in enumerate(table.names) if name and not name.isdigit()]
    spellings = {0: ["source", "Source"], 1: ["target", "Target"]}
    if len(named) >= 2:
        first_names = [prefix + table.names[named[0]] for prefix in ("", "#", "# ", "%", "% ", "\ufeff")]
        spellings = {named[0]: first_names, named[1]: [table.names[named[1]]]}
    left, right = (table.match_cells(index, cells) for index, cells in spellings.items())
    return find_first_true(left & right)


def _find_rows_after_gaps(table: Table) -> list[int]:
    """Return the rows that follow blank lines or comments, if there are few."""
    lines = table.lines
    if lines is None or lines[-1] - lines[0] == len(lines) - 1:
        return []
    rows: list[int] = (lines.diff() > 1).arg_true().to_list()
    return rows if len(rows) <= min(MAX_GAP_COUNT, len(lines) / 2) else []


def _is_known_header(cells: Row) -> bool:
    if find_endpoint_columns(cells):
        return True
    return bool(
        find_best_matches(cells[:1], ID_PATTERNS) and find_best_matches(cells[1:], column_names.NODE_ROLE_PATTERNS)
    )


def _may_be_header(table: Table, row: int) -> bool:
    """Detect a typical column name, or words where the rows above or below have numbers."""
    cells = table.get_row_cells(row)
    if not all(cells[:2]) or any(map(NUMBER.fullmatch, cells)) or row + 1 == table.num_rows:
        return False
    above = table.slice_rows(max(0, row - SAMPLE_LINE_COUNT), min(row, SAMPLE_LINE_COUNT)).columns[:2]
    below = table.slice_rows(row + 1, SAMPLE_LINE_COUNT).columns[:2]
    patterns = ID_PATTERNS + column_names.NODE_NOUN_PATTERNS + column_names.USER_PATTERNS + column_names.ITEM_PATTERNS
    return bool(find_best_matches(cells[:1], patterns)) or 1 in map(compute_numeric_fraction, above + below)


def _is_footnote(table: Table, row: int) -> bool:
    """Detect a last row that starts with a sentence, where the ids above have at most two words."""
    space_counts = table.slice_rows(0, min(row, SAMPLE_ROW_COUNT)).columns[0].str.count_matches(" ")
    return row + 1 == table.num_rows and table.get_row_cells(row)[0].count(" ") > 2 and (space_counts < 2).all()
