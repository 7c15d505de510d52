"""Reading a typed graph: from the files that a TOML schema lists, or from a SQLite database."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.io.edge_layouts import convert_edge_layout
from nodeloom.io.files import list_data_files, open_input
from nodeloom.io.formats.registry import TABLE_FORMATS
from nodeloom.io.header_detection import TableSpec, build_edge_table_spec, build_node_table_spec
from nodeloom.io.matrices import read_matrix
from nodeloom.io.schema import SCHEMA_FORMAT, TableEntry, is_schema_file, parse_schema
from nodeloom.io.sqlite import SQLITE_FORMAT, is_sqlite_file, read_database_table
from nodeloom.io.sqlite_graph import read_database
from nodeloom.io.tables import add_unused_sheet_note, detect_table_format, parse_table, read_parts
from nodeloom.io.text_layout import Row
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.tables.column_names import KEY_NAME_PATTERN, normalize_name
from nodeloom.tables.table import Table
from nodeloom.tables.typed_objects import FILE_OPTIONS
from nodeloom.tables.typed_tables import EdgeInput, NodeInput

TYPED_FORMATS = (SCHEMA_FORMAT, SQLITE_FORMAT)


def find_typed_format(path: Path, options: ReadOptions) -> str | None:
    """Return the format of `path` if it is a schema or a database."""
    if options.format is not None:
        return options.format if options.format in TYPED_FORMATS else None
    if is_schema_file(path):
        return SCHEMA_FORMAT
    return SQLITE_FORMAT if is_sqlite_file(path) else None


def read_typed_graph(path: Path, options: ReadOptions, labeled_nodes: bool = False) -> Graph:
    is_schema = find_typed_format(path, options) == SCHEMA_FORMAT
    options = replace(options, format=None)
    if is_schema:
        return _read_schema(path, options)
    if unused := options.format_explicit_options(FILE_OPTIONS):
        raise InputError(f"{path}: {unused[0]} has no effect on the format {SQLITE_FORMAT}. Omit it.")
    nodes, edges, notes = read_database(path, options, labeled_nodes)
    graph = Graph.assemble(str(path), nodes, edges, options)
    return replace(graph, diagnostics=graph.diagnostics + create_notes("input", *notes))


def _read_schema(path: Path, options: ReadOptions) -> Graph:
    schema = parse_schema(path)
    options = _merge_options(schema.options, options)
    edges = [_read_edge_input(entry, options) for entry in schema.edges]
    nodes = [_read_node_input(entry, options, edges) for entry in schema.nodes if entry.file or entry.features]
    return Graph.assemble(str(path), nodes, edges, options)


def _merge_options(defaults: ReadOptions, options: ReadOptions) -> ReadOptions:
    """The caller's `options` replace those of the schema, and add to its lists of columns."""
    changes = {name: value for name, value in vars(options).items() if value != getattr(ReadOptions, name)}
    for name in changes.keys() & {"ignore", "categorical", "text"}:
        changes[name] = (*(getattr(defaults, name) or ()), *changes[name])
    if options.regression or options.classification:
        changes |= {"regression": options.regression, "classification": options.classification}
    return replace(defaults, **changes)


def _get_file_options(entry: TableEntry, graph_options: ReadOptions) -> ReadOptions:
    """Return the table's options, with those of the graph that header detection and parsing need as defaults."""
    names = [*FILE_OPTIONS, "source", "target", "id", "label", "missing_label"]
    unset = [name for name in names if getattr(entry.options, name) == getattr(ReadOptions, name)]
    return replace(entry.options, **{name: getattr(graph_options, name) for name in unset})


def _read_edge_input(entry: TableEntry, graph_options: ReadOptions) -> EdgeInput:
    options = _get_file_options(entry, graph_options)
    spec = build_edge_table_spec(options)
    if options.header is None:
        spec = _recognize_header(spec, [entry.source_type, entry.target_type])
    table = _read_entry_table(entry, options, spec)
    is_text = all(column.dtype == pl.String for column in table.slice_rows(0, 1).columns)
    table = convert_edge_layout(table, options, False, is_text and entry.table is None).edges
    return EdgeInput(entry.name, table, entry.source_type, entry.target_type, entry.options)


def _read_node_input(entry: TableEntry, graph_options: ReadOptions, edges: list[EdgeInput]) -> NodeInput:
    matrix = None if entry.features is None else read_matrix(entry.features)
    if entry.file is None:
        assert matrix is not None
        row_numbers = pl.int_range(matrix.values.shape[0], eager=True).alias("id")
        return NodeInput(entry.name, Table(matrix.origin, [row_numbers]), entry.options, matrix)
    options = _get_file_options(entry, graph_options)
    if entry.options.header is not None:
        options = replace(options, node_header=entry.options.header)
    joined = (item.table for item in edges if entry.name in (item.source_type, item.target_type))
    spec = build_node_table_spec(options, next(joined, Table("the edges", [])))
    if options.node_header is None:
        spec = _recognize_header(spec, [entry.name, *entry.foreign_keys])
    table = _read_entry_table(entry, options, spec)
    return NodeInput(entry.name, table, entry.options, matrix, entry.foreign_keys)


def _recognize_header(spec: TableSpec, names: Iterable[str | None]) -> TableSpec:
    """A first row is also a header if it has one of `names`, or a name such as `order_id`."""
    stems = {normalize_name(name).removesuffix("s") for name in names if name} - {""}

    def has_known_name(row: Row) -> bool:
        return any(normalize_name(cell).removesuffix("s") in stems or KEY_NAME_PATTERN.search(cell) for cell in row)

    def has_header(table: Table, fallback: Callable[[Table], bool] = spec.has_header) -> bool:
        row = table.get_row_cells(0)
        is_repeated = any(table.match_cells(index, [cell]).sum() > 1 for index, cell in enumerate(row) if cell)
        return (has_known_name(row) and not is_repeated) or fallback(table)

    is_header = spec.is_header
    return replace(spec, is_header=lambda row: is_header(row) or _has_key_names(row, stems), has_header=has_header)


def _has_key_names(row: Row, stems: set[str]) -> bool:
    """Return whether a cell is a stem followed by `id`, which no data row has."""
    return any(normalize_name(cell) in (f"{stem}id", f"{stem}sid") for cell in row for stem in stems)


def _read_entry_table(entry: TableEntry, options: ReadOptions, spec: TableSpec) -> Table:
    assert entry.file is not None
    if entry.table is not None or options.format == SQLITE_FORMAT or is_sqlite_file(entry.file):
        return read_database_table(entry.file, entry.table or entry.name)
    if options.format not in (None, *TABLE_FORMATS):
        formats = ", ".join([*TABLE_FORMATS, SQLITE_FORMAT])
        raise InputError(f"{entry.file}: the format of a table must be one of {formats}, not {options.format!r}.")
    read_file = partial(_read_file, entry=entry, options=options)
    table = read_parts(entry.file, list_data_files(entry.file), spec, read_file)
    if not table.columns:
        raise table.make_error("the file is empty. Copy it again, or give it a header if the table has no rows.")
    return table


def _read_file(path: Path, spec: TableSpec, entry: TableEntry, options: ReadOptions) -> Table:
    with open_input(path) as stream:
        name = options.format or detect_table_format(path, stream, spec)
        # An option of the whole graph applies to the formats that have it. One of this table must apply.
        unused = {"header", "separator", "sheet"}.difference(TABLE_FORMATS[name].options)
        own_values: dict[str, Any] = {option: getattr(entry.options, option) for option in unused}
        table, workbook = parse_table(stream, name, replace(options, **own_values), spec)
        return table if options.sheet else add_unused_sheet_note(table, workbook)
