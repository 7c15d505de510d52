"""Applying read options and additional tables to a graph that was loaded from a `.nodeloom` file."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.config.options import OptionalName, Texts
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.assembly import build_typed_node_data, choose_labeled_type, describe_typed_nodes
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.edge_list import (
    build_graph_data,
    build_index_node_table,
    describe_node_table,
    select_edge_options,
    validate_membership,
)
from nodeloom.graph.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.graph.table_data import build_edge_data, build_node_data, describe_edge_columns
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.tables.edge_roles import EDGE_ROLES
from nodeloom.tables.graph_tables import (
    GraphTables,
    join_graph_table,
    join_node_table,
    merge_repeated_rows,
    reindex_by_node_table,
)
from nodeloom.tables.ids import IndexArray
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.roles import (
    ColumnInfo,
    ColumnRoles,
    check_column_options,
    find_ignored_columns,
    find_named_columns,
    match_column_infos,
    resolve_column,
)
from nodeloom.tables.table import Table
from nodeloom.tables.typed_tables import EdgeInput, NodeInput, distribute_options


def check_saved_graph_options(
    graph: Graph, origin: str, options: ReadOptions, triples: bool, tables: tuple[Path | None, ...]
) -> None:
    """Reject options that would change how the edges were read. A saved model repeats the original ones, which pass.

    `tables` holds the paths of the node table and the graph table.
    """
    edge_columns = [column for column in graph.columns if column.table.startswith("edges")]
    allowed = {(column.role, column.name.casefold()) for column in edge_columns}
    allowed |= {(column.role, str(position)) for position, column in enumerate(edge_columns, 1)}
    is_ineffective = {
        "directed": options.directed and not graph.directed and graph.directed_arcs is None and not graph.node_stores,
        "bipartite": options.bipartite != graph.read_options.bipartite,
        **{role: (role, str(getattr(options, role)).casefold()) not in allowed for role in EDGE_ROLES},
        **dict.fromkeys(["id", "node_header"], not tables[0]),
        **dict.fromkeys(["header", "sheet"], True),
        **dict.fromkeys(["separator", "encoding"], not any(tables)),
    }
    for name, value in vars(options).items():
        if is_ineffective.get(name) and not isinstance(value, OptionalName) and value != getattr(ReadOptions(), name):
            option = f"{name}={value}" if isinstance(value, bool) else name
            hint = "Omit it, or convert the graph again with it."
            raise InputError(f"{origin}: `{option}` has no effect, as this file's edges are already read. {hint}")
    if triples and not graph.relation_names:
        raise InputError(f"{origin}: it has no relations. Convert it again with `source`, `relation` and `target`.")


def apply_read_options(graph: Graph, options: ReadOptions) -> Graph:
    """Drop the weights or the direction, or change the roles of columns, without reading the edges again."""
    if options.directed is not None and not graph.directed and graph.directed_arcs is not None:
        graph = graph.restore_direction() if options.directed else replace(graph, directed_arcs=None)
    if options.unweighted and graph.weights is not None:
        diagnostics = graph.diagnostics + create_notes("input", "weights now ignored")
        read_options = replace(graph.read_options, weight=None, unweighted=True)
        stores = tuple(replace(store, rows=replace(store.rows, weights=None)) for store in graph.edge_stores)
        graph = replace(graph, weights=None, edge_stores=stores, read_options=read_options, diagnostics=diagnostics)
    if options.directed is False and graph.directed:
        diagnostics = graph.diagnostics + create_notes("input", "direction now ignored")
        read_options = replace(graph.read_options, directed=False)
        graph = replace(graph.undirected(), read_options=read_options, diagnostics=diagnostics)
    merged = _merge_column_options(graph.read_options, options, graph.read_options.label)
    if merged != graph.read_options and not graph.node_stores:
        graph = attach_tables(graph, graph.node_data.table.origin, None, None, None, options)
    check_column_options(graph.columns, options)
    return graph


def attach_tables(
    graph: Graph,
    origin: str,
    nodes: Table | None,
    matrix: FeatureMatrix | None,
    graphs: Table | None,
    options: ReadOptions,
) -> Graph:
    """Join `nodes`, `matrix` and `graphs` to the saved tables, as if they had been read with the edges."""
    saved = graph.node_data
    if nodes is not None:
        nodes, matrix = merge_repeated_rows(nodes, matrix)
    edges = Table(origin, [])
    saved_graphs = graph.graph_data.table if graph.graph_data else None
    tables = GraphTables(edges, saved.table if saved.table.columns else None, saved_graphs)
    tables = join_node_table(tables if graphs is None else join_graph_table(tables, graphs), nodes, None)
    node_table = tables.nodes or (build_index_node_table(matrix, graph.ids) if matrix else None)
    labeled = tables.graphs or node_table
    stored_edges = graph.edge_stores[0].data.table if graph.edge_stores else edges
    label = options.label or _keep_label_if_present(graph.read_options, labeled)
    label = label or _keep_label_if_present(graph.read_options, stored_edges)
    read_options = _merge_column_options(graph.read_options, options, label)
    _check_stored_edge_columns(graph, origin, stored_edges, replace(options, label=None) if labeled else options)
    edge_options, label_options = select_edge_options(stored_edges, labeled, read_options)
    if graph.edge_stores:
        store, columns = _update_edge_columns(graph.edge_stores[0], graph.columns, "edges", edge_options)
        graph = replace(graph, edge_stores=(store,), columns=columns)
    columns = tuple(column for column in graph.columns if column.table == "edges")
    added: Diagnostics = ()
    if node_table is not None:
        if matrix is not None:
            matrix.check_row_count(nodes or node_table)
            added = create_notes("input", matrix.describe() + (", replacing its own" if saved.feature_matrix else ""))
        node_options = read_options.drop_label_options() if tables.graphs else label_options
        graph, notes = _replace_node_table(graph, origin, node_table, matrix, node_options)
        columns += graph.node_data.roles.list_columns("nodes", node_table)
        if nodes or options.label or graph.node_data.roles != saved.roles:
            added = describe_node_table(graph.node_data, origin) + create_notes("input", *notes) + added
    if tables.graphs is not None:
        graph_ids = validate_membership(graph.node_data, graph.ids, edges, [graph.sources(), graph.indices])
        graph_data, notes = build_graph_data(tables.graphs, graph_ids, label_options)
        graph = replace(graph, graph_data=graph_data)
        columns += graph_data.roles.list_columns("graphs", tables.graphs)
        added += create_notes("input", *notes)
    if added:
        added = (replace(added[0], message=f"added: {added[0].message}"), *added[1:])
    return replace(graph, columns=columns, diagnostics=graph.diagnostics + added, read_options=read_options)


def _merge_column_options(saved: ReadOptions, options: ReadOptions, label: Texts | str | None) -> ReadOptions:
    """Add `options` to those that the graph was saved with. The saved target type describes only the saved label."""
    keeps_type = label == saved.label and not (options.regression or options.classification)
    target_type = saved if keeps_type else options
    return replace(
        saved,
        label=label,
        missing_label=options.missing_label or saved.missing_label,
        regression=target_type.regression,
        classification=target_type.classification,
        time=saved.time if options.time is None else options.time,
        label_time=options.label_time or saved.label_time,
        categorical=_merge_column_kinds(saved.categorical, options.categorical, options.text),
        text=_merge_column_kinds(saved.text, options.text, options.categorical),
        text_encoder=options.text_encoder,
        ignore=tuple(dict.fromkeys([*(saved.ignore or ()), *(options.ignore or ())])) or None,
    )


def _merge_column_kinds(saved: Texts | None, added: Texts | None, other_kind: Texts | None) -> Texts | None:
    kept = [name for name in saved or () if name not in (other_kind or ())]
    return tuple(dict.fromkeys([*kept, *(added or ())])) or None


def _check_stored_edge_columns(graph: Graph, origin: str, edges: Table, options: ReadOptions) -> None:
    requests = [("label", name) for name in options.label_names] + [("time", options.time)]
    for option, name in requests:
        if name and not find_named_columns(edges, name):
            is_edge_column = any(column.table == "edges" for column in match_column_infos(graph.columns, name))
            hint = "Convert the graph again with it." if is_edge_column else "Pass its table as `nodes`."
            raise InputError(f"{origin}: `{option}` {name!r} names no column that this file stores. {hint}")


def _update_edge_columns(
    store: EdgeStore, columns: tuple[ColumnInfo, ...], table_name: str, options: ReadOptions
) -> tuple[EdgeStore, tuple[ColumnInfo, ...]]:
    """Infer the roles of the stored edge columns again. `options.label` must be None or one of those."""
    table = store.data.table
    indices = {"time": resolve_column(table, "time", options.time)} if options.time else {}
    excluded = {*indices.values(), *find_ignored_columns(table.names, options.ignore)}
    excluded |= {resolve_column(table, "label", name) for name in options.label_names}
    structure = ColumnRoles(indices, tuple(index for index in store.attribute_indices if index not in excluded))
    data = replace(build_edge_data(table, structure, options), count=store.num_rows)
    infos, _ = describe_edge_columns(table, structure, data, table_name)
    stored = [info for info, column in zip(infos, table.columns, strict=True) if column.dtype != pl.Null]
    return replace(store, data=data), _update_roles(columns, stored)


def _update_roles(columns: tuple[ColumnInfo, ...], changed: Iterable[ColumnInfo]) -> tuple[ColumnInfo, ...]:
    by_name = {(info.table, info.name): info for info in changed}
    return tuple(by_name.get((info.table, info.name), info) for info in columns)


def update_typed_graph(graph: Graph, origin: str, options: ReadOptions) -> Graph:
    """Apply the direction and the column options to each table of a saved typed graph."""
    if options.directed and not graph.directed:
        stores = [replace(store, directed=store.source_type == store.target_type) for store in graph.edge_stores]
        graph = replace(graph, directed=any(store.directed for store in stores)).replace_edge_stores(stores)
    saved = graph.read_options
    merged = _merge_column_options(saved, options, options.label or saved.label)
    if merged == saved:
        return graph
    keys = [store for store in graph.edge_stores if store.foreign_key]
    node_inputs = [
        NodeInput(
            store.name,
            store.data.table,
            store.options,
            store.data.feature_matrix,
            {str(key.foreign_key): str(key.target_type) for key in keys if key.source_type == store.name},
        )
        for store in graph.node_stores
        if store.data.table.columns
    ]
    edge_inputs = [
        EdgeInput(store.name, store.data.table, options=store.options)
        for store in graph.edge_stores
        if store.data.table.columns and not store.foreign_key
    ]
    column_options = replace(options, source=None, target=None, weight=None, relation=None)
    node_inputs, edge_inputs = distribute_options(origin, node_inputs, edge_inputs, column_options)
    columns = graph.columns
    node_stores = {store.name: store for store in graph.node_stores}
    for nodes in node_inputs:
        data = build_typed_node_data(nodes, len(node_stores[nodes.name].ids))
        node_stores[nodes.name] = replace(node_stores[nodes.name], data=data, options=nodes.options)
        columns = _update_roles(columns, describe_typed_nodes(nodes, data)[0])
    edge_stores = {store.name: store for store in graph.edge_stores}
    for edges in edge_inputs:
        store = replace(edge_stores[edges.name], options=edges.options)
        edge_stores[edges.name], columns = _update_edge_columns(store, columns, f"edges.{edges.name}", edges.options)
    graph = replace(
        graph,
        node_stores=tuple(node_stores.values()),
        edge_stores=tuple(edge_stores.values()),
        node_data=NodeData(graph.num_nodes),
        labeled_type=None,
        columns=columns,
        read_options=merged,
    )
    labeled_type = choose_labeled_type(graph.node_stores, merged)
    return graph if labeled_type is None else graph.select_node_type(labeled_type)


def _keep_label_if_present(saved: ReadOptions, table: Table | None) -> Texts | str | None:
    """The label columns that the graph was saved with stay the labels while `table` has them."""
    names = set(map(str.casefold, table.names if table else []))
    return saved.label if all(name.casefold() in names for name in saved.label_names) else None


def _replace_node_table(
    graph: Graph, origin: str, table: Table, matrix: FeatureMatrix | None, options: ReadOptions
) -> tuple[Graph, list[str]]:
    """Return `graph` in the node order of `table`, and notes on the join."""
    saved = graph.node_data
    ids = graph.ids
    new_indices = np.arange(graph.num_nodes, dtype=np.int32)
    notes: list[str] = []
    if table is not saved.table:
        ids, (new_indices,), notes = reindex_by_node_table(table, origin, ids, [new_indices])
    old_indices = np.full(len(ids), graph.num_nodes, np.int32)  # past the end for a new node
    old_indices[new_indices] = np.arange(graph.num_nodes)
    if matrix is None and saved.feature_matrix is not None:
        matrix = saved.feature_matrix
        if table is not saved.table:
            rows = np.arange(saved.count) if matrix.row_indices is None else matrix.row_indices
            missing_row = matrix.values.shape[0]
            rows = np.minimum(np.append(rows, missing_row), missing_row)
            matrix = replace(matrix, row_indices=rows.astype(np.int32)[old_indices])
    data = replace(build_node_data(table, len(ids), matrix, options), has_integer_graph_ids=saved.has_integer_graph_ids)
    if saved.graph_ids is not None:
        graph_ids = saved.graph_ids.extend_constant(None, 1).gather(old_indices)
        data = replace(data, graph_ids=graph_ids if data.graph is None else data.graph.fill_null(graph_ids))
    return _renumber_nodes(replace(graph, ids=ids, node_data=data), new_indices), notes


def _renumber_nodes(graph: Graph, new_indices: IndexArray) -> Graph:
    """Map the arcs of `graph`, whose `ids` are already in the new order, through `new_indices`."""
    if (new_indices == np.arange(len(new_indices))).all():  # the arcs stay memory-mapped
        return replace(graph, indptr=np.pad(graph.indptr, (0, graph.num_nodes - len(new_indices)), "edge"))
    sources = np.repeat(new_indices, np.diff(graph.indptr))
    arcs = PackedArcs.pack(sources, new_indices[graph.indices], graph.relations, graph.weights)
    del sources
    arcs = arcs.merge_duplicates()
    stores = tuple(replace(store, rows=store.rows.renumber_nodes(new_indices)) for store in graph.edge_stores)
    repeats, listed = (rows and rows.renumber_nodes(new_indices) for rows in (graph.repeated_rows, graph.listed_rows))
    graph = replace(graph, edge_stores=stores, repeated_rows=repeats, listed_rows=listed)
    if graph.directed_arcs is not None:
        graph = replace(graph, directed_arcs=graph.directed_arcs.renumber_nodes(new_indices).merge_duplicates())
    return graph.replace_arcs(arcs)
