"""Read-only access to a SQLite database: its tables, their declared keys, and query results as columns."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.io.tables import BYTES_PER_CELL
from nodeloom.runtime.concurrency import require_polars
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.resources import require_memory
from nodeloom.tables.table import Table

SQLITE_FORMAT = "sqlite"
SIGNATURE = b"SQLite format 3\0"
WAL_FLAG_OFFSET = 18  # the header byte that is 2 in write-ahead logging mode
CHUNK_CELL_COUNT = 200_000


class ForeignKey(NamedTuple):
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


class TableDefinition(NamedTuple):
    name: str
    columns: tuple[str, ...]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[ForeignKey, ...] = ()  # in the order of their columns


def is_sqlite_file(path: Path) -> bool:
    return _read_header(path).startswith(SIGNATURE)


def _read_header(path: Path) -> bytes:
    try:
        if not path.is_file():  # reading would consume a pipe
            return b""
        with path.open("rb") as file:
            return file.read(WAL_FLAG_OFFSET + 1)
    except OSError:
        return b""


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def open_database(path: Path) -> Iterator["Database"]:
    """Yield one snapshot of the database, which is never written. An SQLite error becomes an `InputError`."""
    import sqlite3

    require_polars()
    header = _read_header(path)
    if not header.startswith(SIGNATURE):
        raise InputError(f"Cannot read {path}: it is missing, or is not a SQLite database.")
    resolved = path.resolve()
    # Without a log file no connection is open, and a read-only one would leave two files beside the database.
    is_idle = header[WAL_FLAG_OFFSET:] == b"\2" and not Path(f"{resolved}-wal").exists()
    try:
        uri = f"{resolved.as_uri()}?mode=ro&immutable={int(is_idle)}"
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("BEGIN")
            yield Database(path, connection)
    except sqlite3.Error as error:
        raise InputError(f"Cannot read the database {path}: {error}.") from error


class Database(NamedTuple):
    path: Path
    connection: Any

    def list_objects(self) -> dict[str, bool]:
        """Return the names of the tables and views, each with whether it is an ordinary table."""
        query = "SELECT name, rootpage > 0 FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY rowid"
        rows = self.connection.execute(query)
        return {name: bool(is_table) for name, is_table in rows if not name.startswith("sqlite_")}

    def read_definitions(self) -> dict[str, TableDefinition]:
        """Return the ordinary tables. Foreign keys name their parent and its columns as those are declared."""
        tables = {name: self.read_definition(name) for name, is_table in self.list_objects().items() if is_table}
        return {
            name: item._replace(foreign_keys=self._read_foreign_keys(item, tables)) for name, item in tables.items()
        }

    def read_definition(self, name: str) -> TableDefinition:
        """Return the columns and the primary key of a table or view."""
        query = "SELECT name, pk FROM pragma_table_xinfo(?) WHERE hidden != 1"
        key_positions = dict(self.connection.execute(query, [name]))
        primary_key = sorted(
            (column for column in key_positions if key_positions[column]), key=key_positions.__getitem__
        )
        return TableDefinition(name, tuple(key_positions), tuple(primary_key))

    def _read_foreign_keys(self, table: TableDefinition, tables: dict[str, TableDefinition]) -> tuple[ForeignKey, ...]:
        query = 'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq'
        keys = set()
        for _, rows in groupby(self.connection.execute(query, [table.name]), lambda row: row[0]):
            _, parent_names, columns, parent_columns = zip(*rows, strict=True)
            subject = f"{self.format_origin(table.name)}: the foreign key {format_key(columns)}"
            parent = tables.get(find_identifier(parent_names[0], tuple(tables)) or "")
            if parent is None:
                raise InputError(f"{subject} refers to the unknown table {parent_names[0]!r}. Create it.")
            declared = parent.primary_key if parent_columns[0] is None else parent_columns
            matches = tuple(filter(None, (find_identifier(name, parent.columns) for name in declared)))
            if len(matches) != len(columns):
                raise InputError(f"{subject} matches no key of the table {parent.name!r}. Correct its declaration.")
            keys.add(ForeignKey(columns, parent.name, matches))
        return tuple(sorted(keys, key=lambda key: (sorted(map(table.columns.index, key.columns)), key)))

    def format_origin(self, name: str) -> str:
        return f"{self.path}, table {name!r}"

    def count_rows(self, name: str) -> int:
        return int(self.connection.execute(f"SELECT count(*) FROM {quote_identifier(name)}").fetchone()[0])

    def fetch_columns(self, name: str, query: str) -> list[pl.Series]:
        """Return the result of a query on the table `name`. A column has the narrowest type that holds its cells."""
        cursor = self.connection.execute(query)
        names = [column[0] for column in cursor.description]
        chunks: list[list[pl.Series]] = [[] for _ in names]
        byte_count = 0
        while rows := cursor.fetchmany(max(CHUNK_CELL_COUNT // len(names), 1)):
            for parts, cells in zip(chunks, zip(*rows, strict=True), strict=True):
                parts.append(_convert_cells(cells))
                byte_count += BYTES_PER_CELL * len(rows) + int(parts[-1].estimated_size())
            require_memory(byte_count, f"{self.format_origin(name)} is too large. Use a view of some rows in a schema.")
        return [_concat_chunks(parts).alias(column) for column, parts in zip(names, chunks, strict=True)]


def find_identifier(name: str, candidates: tuple[str, ...]) -> str | None:
    """SQLite ignores the case of ASCII letters in a name."""
    return next((other for other in candidates if other.encode().lower() == name.encode().lower()), None)


def format_key(columns: tuple[str, ...]) -> str:
    return repr(columns[0] if len(columns) == 1 else columns)


def _convert_cells(cells: tuple[Any, ...]) -> pl.Series:
    """Any cell of a column may have any type. Mixed cells become text, as in a CSV export."""
    types = set(map(type, cells)) - {type(None)}
    for allowed, dtype in ({int}, pl.Int64), ({float}, pl.Float64), ({str}, pl.String), ({bytes}, pl.Binary):
        if types <= allowed:
            return pl.Series(cells, dtype=dtype)
    if types == {int, float} and all(abs(cell) <= 2**53 for cell in cells if type(cell) is int):
        return pl.Series(cells, dtype=pl.Float64)
    return pl.Series([_format_cell(cell) for cell in cells], dtype=pl.String)


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return cell.hex()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return None if cell is None else str(cell)


def _concat_chunks(parts: list[pl.Series]) -> pl.Series:
    dtypes = {part.dtype for part in parts if part.count()}
    if len(dtypes) > 1:
        return _convert_cells(tuple(cell for part in parts for cell in part.to_list()))
    dtype = next(iter(dtypes), pl.String())
    return pl.concat([pl.Series(dtype=dtype), *(part.cast(dtype) for part in parts)], rechunk=True)


def encode_binary_key(column: pl.Series) -> pl.Series:
    """A binary key, such as a UUID, becomes hexadecimal text."""
    return column.bin.encode("hex") if column.dtype == pl.Binary else column


def read_database_table(path: Path, name: str) -> Table:
    """Read the table or view `name`, for a schema, which says what its keys are."""
    with open_database(path) as database:
        names = tuple(database.list_objects())
        if (match := find_identifier(name, names)) is None:
            listed = format_name_list(list(map(repr, names)))
            raise InputError(f"{path} has no table or view {name!r}. Set the key table to one of {listed}.")
        columns = database.fetch_columns(match, f"SELECT * FROM {quote_identifier(match)}")
        return Table(database.format_origin(match), list(map(encode_binary_key, columns)), text_ids=False)
