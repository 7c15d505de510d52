"""A table that is stored as several files, as Spark, Dask and data warehouses write it."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.io.delimited import NO_HEADER_NOTE
from nodeloom.io.files import list_data_files
from nodeloom.io.header_detection import TableSpec, promote_header
from nodeloom.runtime.formatting import format_count, format_name_list
from nodeloom.tables.table import Table

PART_NUMBER = re.compile(
    r"^\d{8}_\d{6}_\d{5}_\w{5}"  # the query id of Athena and Trino
    r"|[0-9a-f-]{32,}|(?<![a-z])\d[0-9a-f]*(?![a-z])|\d+"  # a UUID, or a hexadecimal or decimal number
    r"|(?:^x|(?<=part[-_.]))[a-z]{2}(?![a-z])"  # the suffix that `split` counts with
    r"|\.(?:gz|bz2|xz|zstd?)$"  # only some parts may be compressed
)
PARTITION_DIRECTORY = re.compile(r"([^=]+)=(.*)")
NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
GRAPH_INDEX_FILE_NAME = re.compile(r"num-node-list\..*|.*_graph_indicator\.txt")  # of OGB and TU datasets


def check_part_names(root: Path, files: list[Path]) -> None:
    """Raise `InputError` unless the paths of `files` differ only by numbers and by partition directories."""
    components = (file.relative_to(root).parts for file in files)
    templates = {
        tuple(PART_NUMBER.sub("", name) for name in names if not PARTITION_DIRECTORY.fullmatch(name))
        for names in components
    }
    if len(templates) > 1:
        names = format_name_list([str(file.relative_to(root)) for file in files])
        problem = f"it holds {names}, which are not numbered parts of one table."
        raise InputError(f"{root}: {problem} Give the path of one, such as {files[0]}, or number them.")


def check_self_contained(path: Path) -> None:
    """Raise `InputError` if the archive member `path` depends on the files beside it."""
    files = list_data_files(path)
    if files == [path]:
        files = list_data_files(path.parent)
    if any(GRAPH_INDEX_FILE_NAME.fullmatch(file.name) for file in files):
        raise InputError(f"{path}: a dataset in the format ogb or tu is read from a directory. Unpack the archive.")


def build_continuation_spec(spec: TableSpec, first: Table) -> TableSpec:
    """Return the spec of the parts after `first`, each of which may repeat its header or omit it."""

    def has_header(table: Table) -> bool:
        if NO_HEADER_NOTE in first.notes:
            return False
        return promote_header(table).names == first.names or spec.is_header(table.get_row_cells(0))

    return replace(spec, has_header=has_header)


def concat_parts(root: Path, tables: dict[Path, Table]) -> Table:
    """Concatenate `tables`, with a column for each key of a partition directory such as `split=train`."""
    if not tables:
        return Table(str(root), [])
    first = next(iter(tables.values()))
    partitions = {file: _parse_partition(file.relative_to(root)) for file in tables}
    keys = dict.fromkeys(key for partition in partitions.values() for key in partition if key not in first.names)
    frames = []
    parts = []
    offset = 0
    for file, table in tables.items():
        values = [pl.repeat(partitions[file].get(key), table.num_rows, dtype=pl.String, eager=True) for key in keys]
        lines = pl.int_range(1, table.num_rows + 1, eager=True) if table.lines is None else table.lines
        columns = [lines.cast(pl.UInt32) + offset, *_align_columns(table, first), *values]
        frames.append(pl.DataFrame({str(index): column for index, column in enumerate(columns)}))
        if table.num_rows:
            parts.append((offset, f"{file.relative_to(root)}, {'row' if table.lines is None else 'line'}"))
            offset += lines[-1]
    try:
        lines, *columns = pl.concat(frames, how="vertical_relaxed").get_columns()
    except pl.exceptions.PolarsError:
        raise InputError(f"{root}: a column has incompatible types in two parts. Write them with one schema.") from None
    later_notes = (note for table in tables.values() for note in table.notes if note != NO_HEADER_NOTE)
    return replace(
        first,
        origin=str(root),
        columns=[column.alias(name) for column, name in zip(columns, [*first.names, *keys], strict=True)],
        lines=lines,
        notes=tuple(dict.fromkeys([format_count(len(tables), "part"), *first.notes, *later_notes])),
        multiline=any(table.multiline for table in tables.values()),
        parts=tuple(parts),
    )


def _parse_partition(relative_path: Path) -> dict[str, str | None]:
    matches = filter(None, map(PARTITION_DIRECTORY.fullmatch, relative_path.parent.parts))
    return {unquote(match[1]): None if match[2] == NULL_PARTITION_VALUE else unquote(match[2]) for match in matches}


def _align_columns(table: Table, first: Table) -> list[pl.Series]:
    """Return the columns of `table` in the order of those of `first`."""
    if table.names == first.names or (not any(table.names) and len(table.names) == len(first.names)):
        return table.columns
    if sorted(table.names) != sorted(set(first.names)) or len(table.names) != len(first.names):
        problem = f"it has {table.format_columns()}, but {first.origin} has {first.format_columns()}."
        raise table.make_error(f"{problem} Give every part the same columns.")
    return [table.columns[table.names.index(name)] for name in first.names]
