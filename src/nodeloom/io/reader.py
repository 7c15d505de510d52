"""`read`: from files to a `Graph`."""

from dataclasses import fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.edge_list import EdgeList, TwoTypeTables
from nodeloom.graph.molecules import build_molecule_edge_list
from nodeloom.graph.updates import apply_read_options, attach_tables, check_saved_graph_options, update_typed_graph
from nodeloom.io.edge_layouts import convert_edge_layout
from nodeloom.io.files import STANDARD_INPUT, InputStream, find_archive, list_data_files, open_input
from nodeloom.io.formats import registry
from nodeloom.io.formats.pajek import is_pajek_column, read_pajek_column
from nodeloom.io.header_detection import TableSpec, build_edge_table_spec, build_graph_table_spec, build_node_table_spec
from nodeloom.io.matrices import read_matrix
from nodeloom.io.mmap_safetensors import NATIVE_FORMAT, is_native_file
from nodeloom.io.parts import check_self_contained
from nodeloom.io.tables import add_unused_sheet_note, detect_table_format, parse_table, read_parts, read_table
from nodeloom.io.typed_reader import TYPED_FORMATS, find_typed_format, read_typed_graph
from nodeloom.tables.graph_tables import GraphTables, join_graph_table, join_node_table
from nodeloom.tables.ids import ENDPOINT_ROLES
from nodeloom.tables.node_roles import apply_id_option
from nodeloom.tables.roles import drop_absent_options
from nodeloom.tables.smiles import is_molecule_table
from nodeloom.tables.table import Table


class InputPaths(NamedTuple):
    edges: Path
    nodes: Path | None
    features: Path | None
    graphs: Path | None


def read(
    edges: str | PathLike[str],
    nodes: str | PathLike[str] | None = None,
    features: str | PathLike[str] | None = None,
    graphs: str | PathLike[str] | None = None,
    *,
    triples: bool = False,
    labeled_nodes: bool = False,
    **options: Any,
) -> Graph:
    """Read a graph from files. One of the paths may be `-`, for standard input.

    Args:
        edges: An edge table in text, Parquet, JSON Lines or Excel, a graph format such as GraphML, or a `.nodeloom`
            file from `convert` or `Graph.save`, which opens in constant time. A table may be a directory of
            numbered parts, and a file may be in a zip archive. A TOML schema or a SQLite database gives a typed graph.
            A table with a `smiles` column, or a `.smi` file, is a collection of molecules.
        nodes: A table of node ids, with any labels and features. It sets the node order and may add isolated nodes.
        features: A `.npy` or `.npz` matrix of shape (rows of `nodes`, feature count).
        graphs: A table with one row for each graph of a collection.
        triples: Read each row as the head, relation and tail of a knowledge graph triple.
        labeled_nodes: In a database, read the table with the labels as a node type even if it joins two others, as
            the command `classify` does.
        **options: The input options, such as `directed=True` or `source="payer"`.

    Returns:
        The graph. Its `account` describes how the files were read.

    Raises:
        InputError: A file is unreadable, malformed or ambiguous, or an option is invalid.
    """
    read_options = _parse_options(options)
    other_paths = (None if path is None else _to_path(path) for path in (nodes, features, graphs))
    paths = InputPaths(_to_path(edges), *other_paths)
    if paths.count(STANDARD_INPUT) > 1:
        raise InputError("Only one table can come from standard input. Give a path for the others.")
    if find_typed_format(paths.edges, read_options):
        for name in (name for name in InputPaths._fields[1:] if getattr(paths, name)):
            raise InputError(f"{paths.edges} holds several tables, so `{name}` does not apply. List it in a schema.")
        return read_typed_graph(paths.edges, read_options, labeled_nodes)
    if read_options.format == NATIVE_FORMAT or (read_options.format is None and is_native_file(paths.edges)):
        return _read_saved_graph(paths, read_options, triples)
    return Graph.from_edge_list(_read_edge_list(paths, read_options, triples))


def _parse_options(keywords: dict[str, Any]) -> ReadOptions:
    names = [field.name for field in fields(ReadOptions)]
    if unknown := [name for name in keywords if name not in names]:
        raise InputError(f"read has no option {unknown[0]!r}. Its options are {', '.join(names)}.")
    options = ReadOptions(**keywords)
    formats = [*registry.FORMATS, NATIVE_FORMAT, *TYPED_FORMATS]
    if options.format not in (None, *formats):
        raise InputError(f"`format` must be one of {', '.join(formats)}, not {options.format!r}.")
    return options


def _to_path(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"read takes paths, not {type(path).__name__}. For data in memory, use Graph.from_edges.")
    return Path(path)


def _read_edge_list(paths: InputPaths, options: ReadOptions, triples: bool) -> EdgeList | TwoTypeTables:
    tables = _read_edge_file(paths, options, triples)
    if tables.molecules is not None:
        if triples or any(paths[1:]):
            problem = "a table of molecules holds its own labels and features, and no triples."
            raise tables.molecules.make_error(f"{problem} Pass it alone to `graphs`.")
        return build_molecule_edge_list(tables.molecules, options)
    if options.smiles is not None:
        raise tables.edges.make_error("`smiles` needs a table of molecules, but this is a graph format.")
    if paths.nodes in (None, paths.edges) and tables.nodes and tables.nodes.spreadsheet:
        tables = tables._replace(nodes=apply_id_option(tables.nodes, options))
    elif paths.nodes is None and (unused := options.format_explicit_options(["node_header", "id"])):
        raise InputError(f"{unused[0]} describes the node table. Pass that table as `nodes`.")
    matrix = None if paths.features is None else read_matrix(paths.features)
    nodes = None
    if paths.nodes is not None and not (paths.nodes == paths.edges and tables.nodes):
        if is_pajek_column(paths.nodes):
            nodes = read_pajek_column(paths.nodes, options, tables.nodes)
        else:
            nodes = _read_node_table(paths.nodes, options, tables.edges)
    tables = join_node_table(tables, nodes, matrix)
    if paths.graphs is not None and not (paths.graphs == paths.edges and tables.graphs):
        graphs = read_table(paths.graphs, options, build_graph_table_spec(options, tables.edges))
        tables = join_graph_table(tables, graphs)
    return EdgeList.from_tables(tables._replace(edges=replace(tables.edges, triples=triples)), options)


def _read_saved_graph(paths: InputPaths, options: ReadOptions, triples: bool) -> Graph:
    from nodeloom.io.native import read_native  # imports SciPy

    node_path, feature_path, graph_path = (None if path == paths.edges else path for path in paths[1:])
    graph = read_native(paths.edges)
    origin = str(paths.edges)
    check_saved_graph_options(graph, origin, options, triples, (node_path, graph_path))
    if not (graph.node_stores or node_path or graph_path):
        labeled = (graph.graph_data or graph.node_data).table if options.label else Table(origin, [])
        stored = {store.name: store.data.table for store in graph.edge_stores} if options.label or options.time else {}
        options = drop_absent_options(options, {"nodes": labeled, **stored})
    if graph.node_stores:
        if node_path or feature_path or graph_path:
            raise InputError(f"{origin}: it has several node types. Convert its tables again, together with this one.")
        graph = update_typed_graph(graph, origin, options)
    elif node_path or feature_path or graph_path or options.label not in (None, graph.read_options.label):
        ids = Table(origin, [graph.ids.cast(str).alias(role) for role in ENDPOINT_ROLES])  # for header detection
        nodes = _read_node_table(node_path, options, ids) if node_path else None
        graphs = read_table(graph_path, options, build_graph_table_spec(options, ids)) if graph_path else None
        matrix = read_matrix(feature_path) if feature_path else None
        graph = attach_tables(graph, origin, nodes, matrix, graphs, options)
    return apply_read_options(graph, options)


def _read_node_table(path: Path, options: ReadOptions, edges: Table) -> Table:
    return apply_id_option(read_table(path, options, build_node_table_spec(options, edges)), options)


def _read_edge_file(paths: InputPaths, options: ReadOptions, triples: bool) -> GraphTables:
    name: str | None = options.format or registry.find_graph_format(paths.edges)
    is_table = name is None or name in registry.TABLE_FORMATS
    is_archived = find_archive(paths.edges) is not None
    if is_archived:
        check_self_contained(paths.edges)
    if (is_table or is_archived) and (files := list_data_files(paths.edges)) != [paths.edges]:
        if len(files) == 1:
            renamed = (files[0] if path == paths.edges else path for path in paths)
            return _read_edge_file(InputPaths._make(renamed), options, triples)
        spec = build_edge_table_spec(options, triples)
        edges = read_parts(paths.edges, files, spec, partial(_read_edge_part, options=options))
        if _holds_molecules(edges, paths, options, triples):
            return GraphTables.from_molecule_table(edges)
        is_text = all(column.dtype == pl.String for column in edges.slice_rows(0, 1).columns)
        return convert_edge_layout(edges, options, triples, is_text)
    if is_table:
        with open_input(paths.edges) as stream:
            name = name or registry.detect_format(paths.edges, stream)
            if name in registry.TABLE_FORMATS:
                return _parse_edge_file(stream, name, paths, options, triples)
        if not (is_archived or paths.edges.is_file()):  # a pipe cannot be reopened
            raise InputError(f'{stream.origin}: the content looks like the format {name}. Pass `format="{name}"`.')
    assert name is not None
    return registry.read_graph_file(name, paths.edges, options)


def _holds_molecules(table: Table, paths: InputPaths, options: ReadOptions, triples: bool) -> bool:
    """Beside another table, only `smiles` makes it a table of molecules."""
    is_alone = not (triples or any(paths[1:]))
    return options.smiles is not None or (is_alone and is_molecule_table(table, options))


def _read_edge_part(path: Path, spec: TableSpec, options: ReadOptions) -> Table:
    if options.format not in (None, *registry.TABLE_FORMATS):
        raise InputError(f"{path}: only tables may have several parts. Give the path of one {options.format} file.")
    with open_input(path) as stream:
        name = options.format or detect_table_format(path, stream, spec)
        return add_unused_sheet_note(*parse_table(stream, name, options, spec))


def _parse_edge_file(
    stream: InputStream, name: str, paths: InputPaths, options: ReadOptions, triples: bool
) -> GraphTables:
    """Return the edge table, and a workbook's node and graph sheets unless other files replace them."""
    edges, workbook = parse_table(stream, name, options, build_edge_table_spec(options, triples))
    if _holds_molecules(edges, paths, options, triples):
        return GraphTables.from_molecule_table(add_unused_sheet_note(edges, workbook))
    tables = convert_edge_layout(edges, options, triples, is_text=name in ("text", "xlsx"))
    edges = tables.edges
    specs = {build_node_table_spec(options, edges): paths.nodes, build_graph_table_spec(options, edges): paths.graphs}
    nodes, graphs = (
        workbook.read_table(spec) if workbook and path in (None, paths.edges) and workbook.find_sheets(spec) else None
        for spec, path in specs.items()
    )
    return GraphTables(add_unused_sheet_note(edges, workbook), nodes or tables.nodes, graphs)
