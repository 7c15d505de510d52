"""From tables to validated, indexed arcs, and for a collection to the graph that each node belongs to."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.stores import UNTYPED_EDGE_STORE_NAME, EdgeStore
from nodeloom.graph.table_data import build_edge_data, build_node_data, describe_edge_columns, infer_structure_roles
from nodeloom.runtime.concurrency import require_polars
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count
from nodeloom.tables.column_names import GRAPH_PATTERNS, find_best_matches, find_database_endpoints
from nodeloom.tables.graph_tables import (
    GraphTables,
    check_unique_ids,
    diagnose_suspicious_names,
    find_unmatched_ids,
    reindex_by_node_table,
)
from nodeloom.tables.ids import (
    ENDPOINT_ROLES,
    IndexArray,
    check_endpoints,
    factorize_endpoints,
    factorize_values,
    read_id_column,
)
from nodeloom.tables.limits import check_graph_size
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import find_id_column, infer_node_roles
from nodeloom.tables.numbers import parse_weights
from nodeloom.tables.roles import ColumnRoles, check_column_options, drop_absent_options, find_named_columns
from nodeloom.tables.table import Table, cast_to_text, describe_examples, find_first_true
from nodeloom.tables.two_types import check_one_id_space, find_declared_types, find_shared_id, split_into_types
from nodeloom.tables.typed_tables import EdgeInput, NodeInput


def disambiguate_ids(edges: Table, roles: ColumnRoles, nodes: Table | None) -> tuple[Table, Table | None]:
    """Return `edges` and `nodes`, with ids of the form `graph:id` if an id occurs in several graphs."""
    if "graph" not in roles.indices or (nodes is not None and not nodes.num_rows):
        return edges, nodes
    endpoint_columns = {role: roles.indices[role] for role in ENDPOINT_ROLES}
    if nodes is not None and (graph_columns := find_best_matches(nodes.names, GRAPH_PATTERNS)):
        id_columns = {"id": find_id_column(nodes)}
        if _find_id_in_several_graphs(nodes, id_columns, graph_columns[0]) is None:
            return edges, nodes
        nodes = _prefix_ids(nodes, id_columns, graph_columns[0])
    elif (shared_id := _find_id_in_several_graphs(edges, endpoint_columns, roles.indices["graph"])) is None:
        return edges, nodes
    elif nodes is not None:
        problem = f"the id {shared_id!r} occurs in several graphs of {edges.origin}."
        raise nodes.make_error(f"{problem} Add a graph column that says which is meant, or rename that of the edges.")
    edges = _prefix_ids(edges, endpoint_columns, roles.indices["graph"])
    return replace(edges, notes=(*edges.notes, "ids recur in several graphs, so each became graph:id")), nodes


def _find_id_in_several_graphs(table: Table, id_columns: dict[str, int], graph_column: int) -> object:
    graph_ids = cast_to_text(table.columns[graph_column])
    columns = [read_id_column(table, index, role).cast(str) for role, index in id_columns.items()]
    memberships = pl.concat([pl.DataFrame({"id": column, "graph": graph_ids}) for column in columns])
    ids = memberships.drop_nulls().unique()["id"]
    return ids.filter(ids.is_duplicated()).min()


def _prefix_ids(table: Table, id_columns: dict[str, int], graph_column: int) -> Table:
    table = table.slice_rows(0)
    prefixes = _read_graph_ids(table, graph_column) + ":"
    columns = list(table.columns)
    for role, index in id_columns.items():
        columns[index] = (prefixes + read_id_column(table, index, role).cast(str)).alias(columns[index].name)
    return replace(table, columns=columns)


def _read_graph_ids(table: Table, index: int) -> pl.Series:
    return cast_to_text(read_id_column(table, index, "graph")).alias("graph")


def assign_membership(
    data: NodeData, ids: pl.Series, edges: Table, index: int, endpoints: list[IndexArray]
) -> NodeData:
    """Fill the nodes' missing graph ids from column `index` of `edges`, which must not contradict the others."""
    edge_graphs = _read_graph_ids(edges, index)
    first_rows = np.full(len(ids), len(edge_graphs))  # past the end for an isolated node
    for nodes in endpoints:
        np.minimum.at(first_rows, nodes, np.arange(len(nodes)))
    graph_ids = edge_graphs.extend_constant(None, 1).gather(first_rows)
    graph_ids = graph_ids if data.graph is None else data.graph.fill_null(graph_ids)
    for nodes in endpoints:
        if (row := find_first_true(graph_ids.gather(nodes) != edge_graphs)) is not None:
            node = int(nodes[row])
            problem = f"this edge is in graph {edge_graphs[row]!r}, but its node {ids[node]!r} is in"
            raise edges.make_error(f"{problem} {graph_ids[node]!r}. Make the graph columns agree.", row)
    return replace(data, graph_ids=graph_ids, has_integer_graph_ids=edges.columns[index].dtype.is_integer())


def validate_membership(data: NodeData, ids: pl.Series, edges: Table, endpoints: list[IndexArray]) -> pl.Series:
    """Return the graph id of each node. Raise `InputError` if one is missing or an edge joins two graphs."""
    if data.graph is None:
        raise edges.make_error("no column says which graph a node is in. Add a graph column to the edge or node table.")
    if (node := find_first_true(data.graph.is_null())) is not None:
        raise data.table.make_error(f"the node {ids[node]!r} is in no graph. List it, and fill in its graph column.")
    _, graph_indices = factorize_values(data.graph)
    if (row := find_first_true(pl.Series(graph_indices[endpoints[0]] != graph_indices[endpoints[1]]))) is not None:
        names = " and ".join(repr(data.graph[int(nodes[row])]) for nodes in endpoints)
        raise edges.make_error(f"this edge joins the graphs {names}. Remove it, or correct its nodes' graphs.", row)
    return data.graph


def build_graph_data(table: Table, node_graph_ids: pl.Series, options: ReadOptions) -> tuple[NodeData, list[str]]:
    """Return one row per graph, and notes. Graphs that `table` does not list come last, as missing values."""
    if not table.num_rows:
        raise table.make_error("there are no graphs. List one per row, or omit `graphs`.")
    listed_ids = _read_graph_ids(table, find_id_column(table, "graph"))
    used_ids = node_graph_ids.unique(maintain_order=True)
    ids, indices = factorize_values(pl.concat([listed_ids, used_ids]))
    check_unique_ids(table, listed_ids, indices[: len(listed_ids)], "graph")
    is_used = ids.is_in(used_ids.implode()).to_numpy()
    empty_ids, unlisted_ids = find_unmatched_ids(table, ids, is_used, "the nodes' graph column", "graph")
    roles = infer_node_roles(table, options, "graph")
    notes = [*roles.describe(table, f"{table.origin} {format_count(len(ids), 'graph')}, "), *table.notes]
    notes += describe_examples(empty_ids, "graph", "with no nodes")
    notes += describe_examples(unlisted_ids, "graph", "missing from the graph table")
    return NodeData(len(ids), table, roles, graph_ids=ids), notes


class TwoTypeTables(NamedTuple):
    """The arguments of `Graph.assemble`."""

    origin: str
    nodes: list[NodeInput]
    edges: list[EdgeInput]
    options: ReadOptions


@dataclass(frozen=True)
class EdgeList:
    """One arc per row of the edge table. It keeps no reference to that table, which can be freed before merging."""

    origin: str
    arcs: PackedArcs
    diagnostics: Diagnostics
    graph_fields: dict[str, Any]  # those that do not depend on merging
    has_optional_direction: bool = False  # see `Graph.directed_arcs`

    @classmethod
    def from_tables(cls, tables: GraphTables, options: ReadOptions) -> "Self | TwoTypeTables":
        """Return the arcs, or the tables of a typed graph if ids collide between two declared kinds of node."""
        require_polars()
        edges, nodes, graphs, matrix = tables
        if not edges.num_rows and not (nodes and nodes.num_rows) and (matrix is None or edges.text_ids):
            raise edges.make_error("there are no edges. Give each row a source and a target, or list `nodes`.")
        check_graph_size(edges.origin, node_count=nodes.num_rows if nodes else 0, edge_count=edges.num_rows)
        keeps_rows = bool(options.label) and not (nodes or graphs)  # even if a model's label column is absent
        options = drop_absent_options(options, {"edges": edges, "nodes": graphs or nodes or edges})
        edge_options, label_options = select_edge_options(edges, graphs or nodes, options)
        edges, roles = infer_structure_roles(edges, edge_options)
        endpoint_columns = roles.indices["source"], roles.indices["target"]
        if edges.interned_ids is not None and edges.interned_ids.endpoint_columns != endpoint_columns:
            return cls.from_tables(tables._replace(edges=edges.slice_rows(0)), options)  # the reader guessed others
        edges, nodes = disambiguate_ids(edges, roles, nodes)
        edges = edges if options.bipartite is None else replace(edges, bipartite=options.bipartite)
        edge_data = build_edge_data(edges, roles, edge_options)
        columns, notes = describe_edge_columns(edges, roles, edge_data)
        diagnostics = create_notes("input", *notes, *edges.notes)
        if edges.bipartite:
            diagnostics += create_notes("input", "two id spaces, marked left: and right:")
        ids = pl.Series("id", dtype=pl.Int64)
        endpoints = [np.zeros(0, np.int32)] * 2
        joins_two_kinds = False
        if edges.num_rows:
            ids, endpoints = factorize_endpoints(edges, endpoint_columns)
            if options.bipartite is None and not edges.bipartite:
                typed = None if "graph" in roles.indices else split_into_types(tables, endpoint_columns)
                if typed is not None and find_shared_id(ids, endpoints) is not None:
                    return TwoTypeTables(edges.origin, *typed, options)
                check_one_id_space(edges, endpoint_columns, ids, endpoints, options)
                joins_two_kinds = bool(find_declared_types(edges, endpoint_columns))
            check_endpoints(edges, endpoint_columns, ids, endpoints, options)

        weights = None
        if "weight" in roles.indices and edges.num_rows:
            weights, notes = parse_weights(edges, roles.indices["weight"])
            diagnostics += create_notes("input", *notes)

        relations = None
        relation_names = pl.Series(dtype=pl.String)
        if "relation" in roles.indices and edges.num_rows:
            index = roles.indices["relation"]
            relation_names, relations = factorize_values(read_id_column(edges, index, "relation").cast(pl.String))

        if nodes is None and matrix is not None:
            nodes = build_index_node_table(matrix, ids)
        node_data = NodeData(len(ids))
        if nodes is not None:
            ids, endpoints, notes = reindex_by_node_table(nodes, edges.origin, ids, endpoints)
            node_options = label_options if graphs is None else options.drop_label_options()
            node_data = build_node_data(nodes, len(ids), matrix, node_options)
            columns += node_data.roles.list_columns("nodes", nodes)
            if matrix is not None:
                matrix.check_row_count(nodes)
                notes.append(matrix.describe())
            diagnostics += describe_node_table(node_data, edges.origin) + create_notes("input", *notes)
        check_graph_size(edges.origin, node_count=len(ids))
        diagnostics += diagnose_suspicious_names(ids, "id") + diagnose_suspicious_names(relation_names, "relation")

        graph_data = None
        if "graph" in roles.indices:
            node_data = assign_membership(node_data, ids, edges, roles.indices["graph"], endpoints)
        if graphs is not None:
            graph_ids = validate_membership(node_data, ids, edges, endpoints)
            graph_data, notes = build_graph_data(graphs, graph_ids, label_options)
            columns += graph_data.roles.list_columns("graphs", graphs)
            diagnostics += create_notes("input", *notes)

        check_column_options(columns, options)
        arcs = PackedArcs.pack(endpoints[0], endpoints[1], relations, weights)
        store = EdgeStore(UNTYPED_EDGE_STORE_NAME, None, None, arcs, edge_data, joins_two_kinds=joins_two_kinds)
        stores = (store,) if edge_data.table.columns or keeps_rows or joins_two_kinds else ()
        directed = get_declared_direction(edges, roles.indices, options)
        graph_fields = {
            "ids": ids,
            "directed": edges.triples or len(relation_names) > 1 if directed is None else directed,
            "relation_names": tuple(relation_names),
            "columns": columns,
            "node_data": node_data,
            "edge_stores": stores,
            "graph_data": graph_data,
            "read_options": options,
        }
        has_optional_direction = directed is None and len(relation_names) == 1 and not edges.triples
        return cls(edges.origin, arcs, diagnostics, graph_fields, has_optional_direction)


def select_edge_options(edges: Table, labeled: Table | None, options: ReadOptions) -> tuple[ReadOptions, ReadOptions]:
    """Return the options of `edges` and of `labeled`, the node or graph table, which has first claim on `label`."""
    names = options.label_names
    is_edge_column = bool(names and find_named_columns(edges, names[0]))
    if labeled is None and names and not is_edge_column:
        hint = f"Name one of {edges.format_columns()}, or pass the table that has it as `nodes`."
        raise edges.make_error(f"`label` {names[0]!r} names no column. {hint}")
    if labeled is None or (is_edge_column and not find_named_columns(labeled, names[0])):
        return options, replace(options, label=None)
    return replace(options, label=None), options


def describe_node_table(data: NodeData, edge_origin: str) -> Diagnostics:
    nodes = data.table
    prefix = "node " if nodes.origin == edge_origin else f"{nodes.origin} "
    diagnostics = create_notes("input", *data.roles.describe(nodes, prefix), *nodes.notes)
    index = data.roles.indices.get("label")
    if index is not None and nodes.columns[index].dtype == pl.String and data.label is not None:
        diagnostics += diagnose_suspicious_names(data.label.drop_nulls().unique(maintain_order=True), "label")
    return diagnostics


def build_index_node_table(matrix: FeatureMatrix, ids: pl.Series) -> Table:
    """Without a node table, the ids must be Python integers that index the rows of `matrix`."""
    row_count = matrix.values.shape[0]
    check_graph_size(matrix.origin, node_count=row_count)
    if ids.dtype != pl.Int64 or not ids.is_between(0, row_count - 1).all():
        raise InputError(f"{matrix.origin}: cannot tell which row is which node. List their ids in order in `nodes`.")
    return Table("nodes", [pl.Series("id", range(row_count))], text_ids=False)


def get_declared_direction(edges: Table, roles: dict[str, int], options: ReadOptions) -> bool | None:
    """Return whether `options` or the file say that the edges are directed, or None if neither does."""
    if options.directed is not None:
        return options.directed
    if "direction" in roles and edges.columns[roles["direction"]].count():
        is_directed = edges.columns[roles["direction"]].cast(pl.String).str.to_lowercase() == "directed"
        if is_directed.any() != is_directed.all():
            raise edges.make_error("some edges are directed and some are not. Use `directed=True` or `directed=False`.")
        return is_directed.all()
    if "relation" in roles and find_database_endpoints(edges.names):  # a property graph has only directed edges
        return True
    return edges.directed
