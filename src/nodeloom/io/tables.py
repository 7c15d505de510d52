"""Reading a table in any format: delimited text, Parquet, JSON Lines or a workbook."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.io.delimited import MIN_INTERNING_BLOCK_COUNT, read_delimited
from nodeloom.io.files import POLARS_READ_ERRORS, InputStream, list_data_files, open_input
from nodeloom.io.formats.lines import split_lines
from nodeloom.io.formats.registry import TABLE_FORMATS, check_format_options, detect_format
from nodeloom.io.header_detection import TableSpec
from nodeloom.io.ntriples import is_ntriples, read_ntriples
from nodeloom.io.parts import build_continuation_spec, check_part_names, concat_parts
from nodeloom.io.unquoted_labels import blank_unquoted_na
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.resources import require_memory
from nodeloom.tables.table import Table

if TYPE_CHECKING:
    from nodeloom.io.excel_reader import Workbook


BYTES_PER_CELL = 24  # as text, plus its part of an edge
SAMPLE_ROW_COUNT = 100
BLOCK_ROW_COUNT = 100_000


def read_table(path: Path, options: ReadOptions, spec: TableSpec) -> Table:
    """Read a table other than the edge table. Of the file options, only the encoding and an unusual separator apply."""
    return read_parts(path, list_data_files(path), spec, partial(_read_secondary_file, options=options))


def read_parts(root: Path, files: list[Path], spec: TableSpec, read_file: Callable[[Path, TableSpec], Table]) -> Table:
    """Read the `files` of the directory or archive `root` as one table."""
    if len(files) == 1:
        return read_file(files[0], spec)
    check_part_names(root, files)
    part_spec = replace(spec, find_endpoints=lambda _: None)  # the ids of all parts are interned together
    tables: dict[Path, Table] = {}
    required_bytes = 0
    for file in files:
        table = read_file(file, part_spec)
        if table.columns:  # Spark writes empty files for empty partitions
            part_spec = part_spec if tables else build_continuation_spec(part_spec, table)
            tables[file] = table
        required_bytes += sum(BYTES_PER_CELL * len(column) + int(column.estimated_size()) for column in table.columns)
        require_memory(required_bytes, f"{root} holds {len(files):,} parts. Use a subset of them.")
    return _intern_large_table(concat_parts(root, tables), spec)


def detect_table_format(path: Path, stream: InputStream, spec: TableSpec) -> str:
    name = detect_format(path, stream)
    if name not in TABLE_FORMATS:
        raise InputError(f"{path}: this is a graph in the format {name}. Give the {spec.name} as a table.")
    return name


def _read_secondary_file(path: Path, spec: TableSpec, options: ReadOptions) -> Table:
    with open_input(path) as stream:
        name = detect_table_format(path, stream, spec)
        first_line = stream.head.split(b"\n", 1)[0].decode("latin-1")
        separator = options.separator
        # Beside a usual separator, a single character may be in the line by chance.
        is_incidental = len(separator or "") == 1 and re.search("[,;|\t]", first_line)
        if name != "text" or not separator or separator not in first_line or is_incidental:
            separator = None
        options = ReadOptions(
            encoding=options.encoding, separator=separator, label=options.label, missing_label=options.missing_label
        )
        return add_unused_sheet_note(*parse_table(stream, name, options, spec))


def parse_table(
    stream: InputStream, name: str, options: ReadOptions, spec: TableSpec
) -> tuple[Table, "Workbook | None"]:
    """Return the table in the format `name`, and the workbook if it is in one."""
    check_format_options(stream.origin, name, options)
    if name == "text":
        blocks = stream.iter_text_blocks(options.encoding)
        if spec.edges is not None:
            blocks = blank_unquoted_na(blocks, options, spec.is_header)
        elif options.separator is None and is_ntriples(stream.head):
            return _intern_large_table(read_ntriples(stream.origin, blocks, stream.check_memory), spec), None
        return read_delimited(stream.origin, blocks, options.separator, spec, stream.check_memory), None
    if name == "xlsx":
        from nodeloom.io.excel_reader import Workbook

        workbook = Workbook(stream)
        return workbook.read_table(spec, options.sheet), workbook
    table = _read_parquet(stream) if name == "parquet" else _read_json(stream, options.encoding)
    return _intern_large_table(table, spec), None


def add_unused_sheet_note(table: Table, workbook: "Workbook | None") -> Table:
    if workbook is None or not workbook.unused_sheets:
        return table
    names = format_name_list(list(map(repr, workbook.unused_sheets)))
    return replace(table, notes=(*table.notes, f"other sheets: {names}"))


def _intern_large_table(table: Table, spec: TableSpec) -> Table:
    """Intern the endpoints of a large edge table, if they are text or sparse integers."""
    is_large = table.num_rows > MIN_INTERNING_BLOCK_COUNT * BLOCK_ROW_COUNT
    endpoints = spec.find_endpoints(table.slice_rows(0, BLOCK_ROW_COUNT)) if is_large else None
    columns = [table.columns[index] for index in endpoints or ()]
    if endpoints is None or not all(column.dtype == pl.String or column.dtype.is_integer() for column in columns):
        return table
    if all(column.dtype.is_integer() and column.is_between(0, table.num_rows).all() for column in columns):
        return table  # dense integers index an array, which is faster than hashing
    from nodeloom.io.id_interning import IdInterner  # imports Numba

    interner = IdInterner(endpoints)
    starts = range(0, table.num_rows, BLOCK_ROW_COUNT)
    return interner.intern_blocks(interner.encode_table(table.slice_rows(start, BLOCK_ROW_COUNT)) for start in starts)


def _read_parquet(stream: InputStream) -> Table:
    try:
        frame = pl.scan_parquet(BytesIO(stream.read_bytes()))
        row_count = frame.select(pl.len()).collect().item()
        sample = frame.head(SAMPLE_ROW_COUNT).collect()
        row_bytes = BYTES_PER_CELL * sample.width + int(sample.estimated_size()) // max(sample.height, 1)
        hint = f"{stream.origin} holds {row_count:,} rows. Check that it is the right file."
        require_memory(row_count * row_bytes, hint)
        return Table(stream.origin, frame.collect().get_columns())
    except (*POLARS_READ_ERRORS, OSError):
        problem = 'this is not Parquet, or it is truncated or damaged. Copy it again, or pass `format="text"`.'
        raise InputError(f"{stream.origin}: {problem}") from None


def _read_json(stream: InputStream, encoding: str) -> Table:
    """Read one object per line, or one array of objects."""
    text = stream.read_text(encoding)
    if not text.strip():
        return Table(stream.origin, [])
    if "NaN" in text:  # Python writes it for a missing value, although it is not valid JSON
        text = re.sub(r'("(?:[^"\\]++|\\.)*")|NaN', lambda match: match[1] or "null", text)
    is_array = text.lstrip().startswith("[")
    lines = split_lines(text).str.strip_chars()
    line_numbers = None if is_array else (lines != "").arg_true() + 1
    try:
        frame = (pl.read_json if is_array else pl.read_ndjson)(BytesIO(text.encode()), infer_schema_length=None)
    except (*POLARS_READ_ERRORS, OSError):
        candidates: Iterable[int] = [] if line_numbers is None else line_numbers
        location = next((f", line {number}" for number in candidates if not _is_json_object(lines[number - 1])), "")
        raise InputError(
            f"{stream.origin}{location}: this is not a table in JSON. "
            "Write one object per line, with the same type under each key, or save the table as CSV."
        ) from None
    return Table(stream.origin, frame.get_columns(), line_numbers)


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line, parse_constant=int), dict)  # `int` rejects Infinity, as Polars does
    except (ValueError, RecursionError):
        return False
