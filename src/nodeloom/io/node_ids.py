"""Reading a list of node ids: one per line, or a table with a header."""

from collections.abc import Callable
from pathlib import Path

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.io.files import list_data_files, open_input
from nodeloom.io.header_detection import TableSpec
from nodeloom.io.tables import detect_table_format, read_table
from nodeloom.io.text_layout import Row
from nodeloom.tables.column_names import ID_PATTERNS, find_best_matches
from nodeloom.tables.ids import read_id_column
from nodeloom.tables.node_roles import find_id_column


def read_node_ids(path: Path, id_names: list[str], is_known: Callable[[str], bool], encoding: str) -> pl.DataFrame:
    """Return the column `id`, and any `type`. `id_names` are the names that the id column has in the graph's tables.

    A first line is a header only if it has such a name, so that a misspelled first id is not dropped.
    """

    def find_id_columns(row: Row) -> list[int]:
        names = [name.casefold() for name in row]
        matches = [names.index(name.casefold()) for name in id_names if name.casefold() in names]
        return matches or find_best_matches(row, [*ID_PATTERNS, "source"])

    spec = TableSpec(
        "ids", lambda row: bool(find_id_columns(row)), lambda table: spec.is_header(table.get_row_cells(0))
    )
    if lines := _read_plain_list(path, spec, is_known, encoding):
        return pl.DataFrame({"id": lines})
    table = read_table(path, ReadOptions(encoding=encoding), spec)
    if not table.num_rows:
        raise table.make_error("there are no ids. List one per line.")
    if not any(table.names) and len(table.columns) > 1:
        raise table.make_error(f"{table.get_row_cells(0)} is neither an id nor a header with the column id.", 0)
    matches = find_id_columns(table.names)
    ids = read_id_column(table, matches[0] if matches else find_id_column(table), "id").alias("id")
    return pl.DataFrame([ids, *[column for column in table.columns if column.name == "type"][:1]])


def _read_plain_list(path: Path, spec: TableSpec, is_known: Callable[[str], bool], encoding: str) -> list[str]:
    """Return the lines of a text file that starts with an id, which may contain spaces or commas."""
    if not path.is_file() or len(files := list_data_files(path)) != 1:  # a pipe can be read only once
        return []
    with open_input(files[0]) as stream:
        text = stream.read_text(encoding) if detect_table_format(files[0], stream, spec) == "text" else ""
    lines = [stripped for line in text.split("\n") if (stripped := line.strip())]
    has_quotes = any(line.startswith('"') and not is_known(line) for line in lines)
    return lines if lines and is_known(lines[0]) and not has_quotes else []
