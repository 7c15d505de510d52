"""Header detection: whether the first row of an edge, node or graph table names the columns or is data."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.io.text_layout import NUMBER, SAMPLE_LINE_COUNT, HeaderTest, Row
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_best_matches
from nodeloom.tables.edge_roles import infer_edge_roles
from nodeloom.tables.numbers import MISSING_VALUE_PATTERN
from nodeloom.tables.smiles import has_smiles_header, is_smiles_header
from nodeloom.tables.table import Table

MIN_ROWS_PER_CATEGORY = 10
SAMPLE_ROW_COUNT = 10_000
TRIPLE_INITIALS = ["h", "r", "t"], ["s", "p", "o"]
EDGE_ATTRIBUTE_PATTERNS = [
    *column_names.RELATION_PATTERNS,
    *column_names.NODE_ROLE_PATTERNS,
    *column_names.TIME_PATTERNS,
]
LIKELY_HEADERS = ["u", "v"], ["i", "j"], ["e1", "r", "e2"], ["h", "t", "r"]


@dataclass(frozen=True, eq=False)
class TableSpec:
    """What differs between edge, node, graph and query tables while they are read."""

    name: str  # also that of its sheet in a workbook
    is_header: HeaderTest  # judges a row without context
    has_header: Callable[[Table], bool]  # raises `InputError` if the table is ambiguous
    find_endpoints: Callable[[Table], tuple[int, int] | None] = lambda _: None  # the columns to intern
    edges: Table | None = None  # the edge table that a node or graph table describes
    requires_header: bool = False  # an option says that there is a header, which may then be in a comment


def build_edge_table_spec(options: ReadOptions, triples: bool = False) -> TableSpec:
    def is_header(row: Row) -> bool:
        if options.header is False or all(map(NUMBER.fullmatch, row)):  # spares the name patterns on data rows
            return False
        has_edge_id = len(row) > 2 and find_best_matches(row[:1], column_names.EDGE_ID_PATTERNS)
        if is_smiles_header(row, options):
            return True
        return _has_endpoint_names(row, options) or bool(_find_node_stems(row) or has_edge_id)

    def find_endpoints(table: Table) -> tuple[int, int] | None:
        try:
            roles = infer_edge_roles(replace(table, triples=triples), options)
        except InputError:  # the complete table may resolve the roles
            return None
        return roles.indices["source"], roles.indices["target"]

    has_header = partial(has_edge_header, options=options)
    return TableSpec("edges", is_header, has_header, find_endpoints, requires_header=bool(options.header))


def build_node_table_spec(options: ReadOptions, edges: Table) -> TableSpec:
    def is_header(row: Row) -> bool:
        return options.node_header is not False and _has_node_column_names(row, options)

    has_header = partial(_has_node_header, edges=edges, options=options)
    return TableSpec("nodes", is_header, has_header, edges=edges, requires_header=bool(options.node_header))


def build_graph_table_spec(options: ReadOptions, edges: Table) -> TableSpec:
    def has_header(table: Table) -> bool:
        row, below = _split_first_row(table)
        if _is_attribute_header(row, below, options):
            return True
        raise table.make_error(f"{row[:4]} names no known column. Add a header such as graph,label or graph,target.", 0)

    return TableSpec("graphs", partial(_has_node_column_names, options=options), has_header, edges=edges)


def has_edge_header(table: Table, options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    row, below = _split_first_row(table)
    if _has_endpoint_names(row, options) or _is_pandas_header(row, below) or _is_mixed_pandas_header(row, below):
        return True
    if has_smiles_header(row, below, options):
        return True
    if _is_integer_range(row) and not table.space_delimited and _may_be_pandas_header(table, options):
        hint = "Pass `header=True` if pandas has numbered the columns, or `header=False`."
        raise table.make_error(f"cannot tell whether {','.join(row[:4])} is a header or an edge. {hint}", 0)
    if len(row) > 3 and not row[0] and all(row[1:]) and options.source is None:  # the column labels of a matrix
        return True
    if len(row) < 2 or all(map(NUMBER.fullmatch, row[:2])) or _has_recurring_endpoint(row[:3], table):
        return False
    if row[0].startswith(("(", "[")) and not row[0].endswith((")", "]")) and row[-1].endswith((")", "]")):
        raise table.make_error("the brackets around this row would become part of its ids. Remove them in each row.", 0)
    if [cell.lower() for cell in row] in LIKELY_HEADERS or len(
        find_best_matches(row[:2], column_names.PARTY_PATTERNS[:1])
    ) == 2:
        return True
    if all(map(column_names.TYPE_SUFFIX.search, row)) or column_names.find_user_item_columns(row):
        return True
    if all(map(column_names.KEY_NAME_PATTERN.search, row[:2])):  # such as user_id, friend_id
        return True
    role_matches = find_best_matches(row[2:], column_names.WEIGHT_PATTERNS + column_names.RELATION_PATTERNS)
    resembles_header = _has_word_above_numbers(row, below) or bool(role_matches)
    if resembles_header != any(map(NUMBER.fullmatch, row)):
        return resembles_header
    stems = _find_node_stems(row)  # node1,node2 is an edge if node3,node4 follows
    if stems and not any(column.str.to_lowercase().str.starts_with(stems[0]).any() for column in below[:2]):
        return True
    hint = "Pass `header=True` or `header=False`."
    raise table.make_error(f"cannot tell whether {row[:4]} is a header or an edge. {hint}", 0)


def promote_header(table: Table) -> Table:
    """Use the first row, without a comment marker, as the column names."""
    first, *others = table.get_row_cells(0)
    names = [" ".join(name.split()) for name in (first.lstrip("#%"), *others)]
    if names == list(map(str, range(len(names)))):  # pandas writes this for unnamed columns
        names = [""] * len(names)
    columns = [column.slice(1).alias(name) for column, name in zip(table.columns, names, strict=True)]
    return replace(table, columns=columns, lines=None if table.lines is None else table.lines.slice(1))


def compute_numeric_fraction(column: pl.Series) -> float:
    cells = column.head(SAMPLE_LINE_COUNT).drop_nulls()
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells) / len(cells) if len(cells) else 0.5


def _has_node_header(table: Table, edges: Table, options: ReadOptions) -> bool:
    if options.node_header is not None:
        return options.node_header
    row, below = _split_first_row(table)
    if find_best_matches(row, column_names.ID_PATTERNS[:2]) or _has_requested_name(row, [options.id]):
        return True
    id_cell = next((cell for position, cell in enumerate(row, 1) if options.id == str(position)), row[0])
    if edges.contains_cell(id_cell) and not (_is_integer_range(row) and table.match_cells(0, ["0"]).sum() > 1):
        return False
    if _is_attribute_header(row, below, options):
        return True
    if any(map(NUMBER.fullmatch, row)) and not _is_integer_range(row):
        return False
    has_category_name = not _is_integer_range(row) and any(map(_is_outside_categories, row[1:], below[1:]))
    if has_category_name and edges.contains_cell(below[0][0] or ""):
        return True
    hint = "Pass `node_header=True` or `node_header=False`, or start with a header that names id."
    raise table.make_error(f"cannot tell whether {row[:4]} is a header or a node. {hint}", 0)


def _is_outside_categories(cell: str, column: pl.Series) -> bool:
    """Return whether `cell` is none of the values below it, although those are few and every one of them repeats."""
    counts = column.drop_nulls().unique_counts()
    is_categorical = len(counts) > 0 and counts.sum() >= MIN_ROWS_PER_CATEGORY * len(counts) and (counts > 1).all()
    return is_categorical and bool(cell) and not (column == cell).any()


def _is_attribute_header(row: Row, below: list[pl.Series], options: ReadOptions) -> bool:
    has_names = _has_node_column_names(row, options) or not row[0]
    return has_names or _has_word_above_numbers(row, below) or _is_pandas_header(row, below)


def _split_first_row(table: Table) -> tuple[Row, list[pl.Series]]:
    """Return the first row, and a sample of each column below it."""
    return table.get_row_cells(0), table.slice_rows(1, SAMPLE_ROW_COUNT - 1).columns


def _has_endpoint_names(row: Row, options: ReadOptions) -> bool:
    if column_names.find_endpoint_columns(row) is not None or [cell.lower() for cell in row] in TRIPLE_INITIALS:
        return True
    return _has_requested_name(row, [options.source, options.target, options.weight, options.relation, options.time])


def _has_node_column_names(row: Row, options: ReadOptions) -> bool:
    patterns = column_names.ID_PATTERNS + column_names.NODE_ROLE_PATTERNS
    return bool(find_best_matches(row, patterns)) or _has_requested_name(row, [*options.label_names, options.id])


def _has_requested_name(row: Row, requested: list[str | None]) -> bool:
    cells = {cell.casefold().lstrip("#%") for cell in (*row, *map(column_names.strip_type_suffix, row))}
    return any(name.casefold() in cells for name in requested if name and not name.isdigit())


def _find_node_stems(row: Row) -> list[str]:
    """Return the stems of name pairs such as gene_a, gene_b that are nouns for nodes."""
    stems = column_names.find_column_pairs(row)
    return [stem for stem in stems if find_best_matches([stem], column_names.NODE_NOUN_PATTERNS)]


def _has_recurring_endpoint(row: Row, table: Table) -> bool:
    """Return whether an endpoint of `row` occurs in a later row that is not a copy of it."""
    ids = row[:2] + [cell for cell in row[2:] if not NUMBER.fullmatch(cell)]  # the third may be a triple's tail
    matches = [
        table.match_cells(index, [cell]) if cell else table.columns[index].is_null() for index, cell in enumerate(row)
    ]
    is_different = ~pl.select(pl.all_horizontal(matches)).to_series()
    return any((table.match_cells(index, ids) & is_different).any() for index in range(len(row)))


def _has_word_above_numbers(row: Row, below: list[pl.Series]) -> bool:
    pairs = zip(row, below, strict=True)
    return any(cell and not NUMBER.fullmatch(cell) and compute_numeric_fraction(column) == 1 for cell, column in pairs)


def _is_pandas_header(row: Row, below: list[pl.Series]) -> bool:
    """Detect the header 0,1 that pandas writes for unnamed columns. It is unambiguous only above non-numeric ids."""
    return row == list(map(str, range(len(row)))) and not any(map(compute_numeric_fraction, below[:2]))


def _is_mixed_pandas_header(row: Row, below: list[pl.Series]) -> bool:
    """Detect pandas' column names 0 and 1 after its index, or before a column that was added by name."""
    if row[:1] == [""] or find_best_matches(row[:1], [r"unnamed\d+"]):
        return row[1:3] == ["0", "1"]
    is_word = all(re.match(r"[^\W\d]", cell) and not re.match(MISSING_VALUE_PATTERN, cell) for cell in row[2:])
    has_names = find_best_matches(row[2:], EDGE_ATTRIBUTE_PATTERNS) or _has_word_above_numbers(row, below)
    return row[:2] == ["0", "1"] and is_word and bool(has_names)


def _is_integer_range(row: Row) -> bool:
    return len(row) > 1 and row == list(map(str, range(len(row))))


def _may_be_pandas_header(table: Table, options: ReadOptions) -> bool:
    """Return whether a first row 0,1 or 0,1,2 may be a header, and the graph depends on it."""
    if table.num_rows == 1:
        return False
    if not _continues_zero_based_edges(table):
        return True
    if table.tab_delimited:  # SNAP's layout, whereas pandas writes commas by default
        return False
    edge_count = int((table.match_cells(0, ["0"]) & table.match_cells(1, ["1"])).sum())
    if not options.directed:
        edge_count += int((table.match_cells(0, ["1"]) & table.match_cells(1, ["0"])).sum())
    return len(table.columns) > 2 or edge_count == 1


def _continues_zero_based_edges(table: Table) -> bool:
    """Return whether the rows after 0,1 or 0,1,2 continue it as the edge list of a graph numbered from 0 would."""
    below = table.slice_rows(1, SAMPLE_LINE_COUNT).columns
    pairs = list(zip(*below[:2], strict=True))
    ids = [cell for pair in pairs for cell in pair]
    # Each row introduces at most two new ids, whereas shuffled rows start anywhere.
    has_low_ids = all({*pair} & {*map(str, range(2 * index + 3))} for index, pair in enumerate(pairs[:8]))
    if not (has_low_ids or (ids[0] in ("0", "1") and below[0].cast(pl.Int64, strict=False).is_sorted())):
        return False
    if len(below) > 2 and (ids[:2] == ["0", "1"] or below[2].str.contains(r"[.\p{L}]").all()):
        return False
    ids_by_appearance = list(dict.fromkeys(["0", "1", *ids]))
    return _is_integer_range(ids_by_appearance) or sum(table.match_cells(end, ["0"]).sum() for end in range(2)) > 1
