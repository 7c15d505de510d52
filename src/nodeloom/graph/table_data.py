"""From a table to its `NodeData`: the roles of a node table, and the columns that an `EdgeStore` keeps."""

from contextlib import suppress
from dataclasses import replace

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.attributes import NodeData
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_all_matches, find_best_matches
from nodeloom.tables.edge_roles import infer_edge_roles, infer_time_roles
from nodeloom.tables.edge_splits import holds_splits
from nodeloom.tables.ids import ENDPOINT_ROLES
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import infer_label_roles, infer_node_roles
from nodeloom.tables.roles import (
    ColumnInfo,
    ColumnRoles,
    find_ignored_columns,
    mask_columns,
    mask_ignored_edge_columns,
    resolve_column,
)
from nodeloom.tables.table import Table, create_null_column

NODE_LABEL_PATTERNS = [*column_names.LABEL_PATTERNS, *column_names.TARGET_PATTERNS]
# `links` and `relations` read these columns even if they have no role.
ANNOTATION_PATTERNS = [
    *column_names.EDGE_LABEL_PATTERNS,
    *column_names.SPLIT_PATTERNS,
    *column_names.AMBIGUOUS_SPLIT_PATTERNS,
    *(pattern for (pattern,) in column_names.MASK_PATTERNS.values()),
]


def build_node_data(table: Table, count: int, matrix: FeatureMatrix | None, options: ReadOptions) -> NodeData:
    roles = infer_node_roles(table, options)
    matches = set(find_best_matches(table.names, column_names.LABEL_TIME_PATTERNS)) & set(roles.features)
    if matches and "label_time" not in roles.indices:
        roles = roles.assign("label_time", min(matches), table)
    return NodeData(count, table, roles, matrix)


def infer_structure_roles(edges: Table, options: ReadOptions) -> tuple[Table, ColumnRoles]:
    """Return `edges` and the columns that the adjacency is built from. `options.label` must be one of `edges`.

    A table without rows keeps its columns only if they name the endpoints.
    """
    if edges.num_rows:
        return edges, _infer_unreserved_roles(edges, options)
    edges = replace(edges, columns=[column.cast(pl.String) for column in edges.columns])
    if len(edges.columns) >= 2:
        with suppress(InputError):
            return edges, _infer_unreserved_roles(edges, options)
    edges = replace(edges, columns=[pl.Series(role, dtype=pl.String) for role in ENDPOINT_ROLES])
    return edges, ColumnRoles({role: index for index, role in enumerate(ENDPOINT_ROLES)})


def _infer_unreserved_roles(edges: Table, options: ReadOptions) -> ColumnRoles:
    """A column that `label` names is no weight or relation, whatever its name."""
    labels = [resolve_column(edges, "label", name) for name in options.label_names]
    for role in (*ENDPOINT_ROLES, "weight", "relation", "time"):
        if (name := getattr(options, role)) and resolve_column(edges, role, name) in labels:
            raise edges.make_error(f"`label` and `{role}` must name different columns.")
    endpoints = column_names.find_endpoint_columns(edges.names) or ()
    for role, candidates in zip(ENDPOINT_ROLES, endpoints, strict=False):
        if getattr(options, role) is None and set(candidates) <= set(labels):
            problem = f"`label` names {edges.format_columns(candidates)}, which holds the {role} of each edge."
            raise edges.make_error(f"{problem} Name the column to predict.")
    return infer_edge_roles(mask_columns(mask_ignored_edge_columns(edges, options), labels), options)


def build_edge_data(edges: Table, structure: ColumnRoles, options: ReadOptions) -> NodeData:
    """Return the columns of `edges` outside the adjacency. Those that no job reads are freed, but keep their index."""
    requested = [resolve_column(edges, "label", name) for name in options.label_names if edges.num_rows]
    patterns = ANNOTATION_PATTERNS + (column_names.WEIGHT_PATTERNS[:2] if edges.triples else [])
    annotations = set(find_all_matches(edges.names, patterns)) - find_ignored_columns(edges.names, options.ignore)
    kept = {*structure.features, *annotations, *requested} - {*structure.indices.values()}
    kept |= {structure.indices["time"]} if "time" in structure.indices else set()
    if not kept:
        return NodeData(edges.num_rows, Table(edges.origin, []))
    columns = [
        edges.columns[i] if i in kept else create_null_column("", edges.num_rows) for i in range(len(edges.columns))
    ]
    table = replace(edges, columns=columns, interned_ids=None)
    roles = _infer_label_roles(table, options if requested else replace(options, label=None))
    features = tuple(index for index in structure.features if index not in roles.indices.values())
    roles = replace(roles, features=features)
    for role, index in infer_time_roles(table, structure.indices.get("time"), features, options).items():
        roles = roles.assign(role, index, table)
    return NodeData(edges.num_rows, table, roles)


def _infer_label_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Find the label, target and split as in a node table, and the label under a name that only edges use."""
    options = replace(options, ignore=None)
    label_indices = find_edge_label_columns(table)
    is_edge_name = label_indices and not find_all_matches([table.names[label_indices[0]]], ["y", *NODE_LABEL_PATTERNS])
    if is_edge_name and not options.label:
        options = replace(options, label=str(label_indices[0] + 1))
    roles = infer_label_roles(table, options, {})
    splits = [index for index in roles.features if "split" not in roles.indices and holds_splits(table.columns[index])]
    return roles.assign("split", splits[0], table) if splits else roles


def find_edge_label_columns(table: Table) -> list[int]:
    """Return the columns of an edge table that have the most likely name for a label."""
    return find_best_matches(table.names, column_names.EDGE_LABEL_PATTERNS)


def describe_edge_columns(
    edges: Table, structure: ColumnRoles, data: NodeData, table_name: str = "edges", prefix: str = ""
) -> tuple[tuple[ColumnInfo, ...], list[str]]:
    """Return the role of each column of `edges`, and notes on them."""
    # The role "target" of an edge table is its endpoint, so a number to predict is listed as a label.
    indices = {"numeric label" if role == "target" else role: index for role, index in data.roles.indices.items()}
    roles = replace(data.roles, indices=structure.indices | indices)
    return roles.list_columns(table_name, edges), roles.describe(edges, prefix)
