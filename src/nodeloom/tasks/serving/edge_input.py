"""Reading the edges and pairs of a query: tuples, or columns that are named as in the graph's edge table."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.dates import holds_dates, parse_times
from nodeloom.tables.edge_roles import infer_edge_roles, infer_time_roles
from nodeloom.tables.ids import ENDPOINT_ROLES
from nodeloom.tables.objects import build_edge_table, build_series, is_column_dict, is_frame, read_column_dict
from nodeloom.tables.roles import ColumnInfo, find_named_columns
from nodeloom.tables.table import Table
from nodeloom.tasks.serving.node_lookup import convert_array, format_id

TUPLE_ROLES = ("relation", "weight", "time", "time of day", "feature")


class EdgeInput(NamedTuple):
    sources: list[str]
    targets: list[str]
    table: Table
    roles: dict[str, int]  # the columns of `table` that hold an endpoint, the relation, the weight or the time


def list_table_columns(graph: Graph, store: EdgeStore) -> list[ColumnInfo]:
    """Return the columns of the table that `store` was read from."""
    if store.foreign_key:
        ids = graph.get_node_store(str(store.source_type)).data.get_column("id")
        source = ColumnInfo(store.name, "id" if ids is None else ids.name, "source")
        return [source, ColumnInfo(store.name, store.foreign_key, "target")]
    if not graph.node_stores:
        return [column for column in graph.columns if column.table == "edges"]
    tables = f"edges.{store.name}", f"edges.{store.name.partition('.')[0]}"
    return [column for column in graph.columns if column.table in tables and column.role != "relation"]


def read_edges(edges: Any, graph: Graph, store: EdgeStore) -> EdgeInput:
    """In a tuple, the other columns of the edge table follow the endpoints."""
    columns = list_table_columns(graph, store)
    optional = [column for column in columns if column.role in TUPLE_ROLES]
    has_role = {"relation": graph.relations is not None and not graph.node_stores, "time": store.has_times}
    has_role["weight"] = get_row_weights(graph, store) is not None
    listed_roles = {column.role for column in optional}
    optional += [ColumnInfo("", role, role) for role in TUPLE_ROLES if has_role.get(role) and role not in listed_roles]
    if store.has_times and _starts_with_dated_pair(edges):
        optional = [column for column in optional if column.role == "time"]
    rows = _read_input(edges, "edges", columns, optional)
    known_names = {column.name.casefold() for column in columns}
    names = rows.table.names
    unknown = [i for i, name in enumerate(names) if i not in rows.roles.values() and name.casefold() not in known_names]
    missing = [item for item in optional if item.role not in rows.roles and item.name not in names]
    if unknown and any(item.role in ("weight", "time") for item in missing):  # whose default would hide a misspelling
        listed = format_name_list([repr(item.name) for item in missing])
        problem = f"it has {rows.table.format_columns(unknown)}, and lacks the graph's {listed}."
        raise rows.table.make_error(f"{problem} Rename or remove those columns.")
    return rows


def read_pairs(pairs: Any, graph: Graph, store: EdgeStore) -> EdgeInput:
    optional = [ColumnInfo("", "time", "time")] if store.has_times else []
    return _read_input(pairs, "pairs", list_table_columns(graph, store), optional)


def get_row_weights(graph: Graph, store: EdgeStore) -> Any:
    return store.weights if graph.edge_stores else graph.weights


def _starts_with_dated_pair(edges: Any) -> bool:
    """Return whether the first tuple is (source, target, date). Unlike a number, a date can only be the time."""
    row = edges[0] if isinstance(edges, list | tuple) and edges else None
    return isinstance(row, tuple | list) and len(row) == 3 and holds_dates(build_series([row[2]]))


def _read_input(edges: Any, parameter: str, columns: list[ColumnInfo], optional: list[ColumnInfo]) -> EdgeInput:
    roles = {str(column.role): index for index, column in enumerate(optional) if column.role != "feature"}
    if is_frame(edges) or is_column_dict(edges):
        table = build_edge_table(edges, parameter) if is_frame(edges) else read_column_dict(edges, parameter)
        roles = _find_columns(table, {str(column.role): column.name for column in columns}, list(roles))
        endpoints = [table.columns[roles[role]].to_list() for role in ENDPOINT_ROLES]
    else:
        names = [column.name for column in optional]
        values = _transpose_rows(edges, parameter, names)
        endpoints = values[:2]
        series = [build_series(column).alias(name) for name, column in zip(names, values[2:], strict=False)]
        table = Table(parameter, series, text_ids=False)
        roles = roles if series else {}
    sources, targets = ([format_id(id, parameter) for id in ids] for ids in endpoints)
    return EdgeInput(sources, targets, table, roles)


def _transpose_rows(edges: Any, parameter: str, names: list[str]) -> list[Any]:
    """A tuple has none or all of the columns `names`, since a third value could otherwise be a rating or a time."""
    labels = [f"column {name}" if name.isdigit() else name for name in names]
    forms = " or ".join(dict.fromkeys(f"({', '.join([*ENDPOINT_ROLES, *extra])})" for extra in ([], labels)))
    hint = f"Give a frame, or a list of {forms} tuples of one length."
    if isinstance(edges, str | bytes | dict | PathLike) or not isinstance(edges, Iterable):
        raise InputError(f"`{parameter}` is a {type(edges).__name__}. {hint}")
    edges = convert_array(edges)
    rows = sorted(edges, key=repr) if isinstance(edges, set | frozenset) else list(edges)
    for number, row in enumerate(rows, 1):
        is_sequence = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.ndim == 1)
        if not is_sequence or len(row) not in (2, 2 + len(names)) or len(row) != len(rows[0]):
            raise InputError(f"`{parameter}`, row {number}: found {row!r}. {hint}")
    return list(zip(*rows, strict=True)) or [(), ()]


def _find_columns(table: Table, names: dict[str, str], optional_roles: Sequence[str]) -> dict[str, int]:
    """A role goes to the column that had it in the edge table, else to one named after it, else as in `read`."""
    roles = {}
    expected_roles = *ENDPOINT_ROLES, *optional_roles
    for role in expected_roles:
        known_names = [name for name in (names.get(role), role) if name and not name.isdigit()]
        if matches := [index for name in known_names for index in find_named_columns(table, name)]:
            roles[role] = matches[0]
    if not roles.keys() >= set(ENDPOINT_ROLES) or ("weight" in optional_roles and "weight" not in roles):
        positions: dict[str, Any] = {role: str(index + 1) for role, index in roles.items()}
        try:
            inferred = infer_edge_roles(table, ReadOptions(unweighted="weight" not in optional_roles, **positions))
        except InputError:  # its message suggests an option of `read`
            expected = format_name_list([repr(names.get(role, role)) for role in expected_roles])
            raise table.make_error(f"it has the columns {table.format_columns()}. Name them {expected}.") from None
        roles = {role: index for role, index in inferred.indices.items() if role in expected_roles} | roles
    if "time" in optional_roles and "time" not in roles:
        others = [index for index in range(len(table.columns)) if index not in roles.values()]
        roles |= infer_time_roles(table, None, others, ReadOptions())
    return roles


def check_time_kind(table: Table, column: pl.Series, data: NodeData) -> None:
    """Raise `InputError` unless `column` and the times of `data` both hold dates, or both hold numbers."""
    known = data.get_column("time")
    if known is not None and known.count() and column.count() and holds_dates(known) != holds_dates(column):
        kind = "dates" if holds_dates(known) else "numbers"
        problem = f"the graph's times are {kind}, such as {known.drop_nulls()[0]}, unlike {column.drop_nulls()[0]!r}."
        raise table.make_error(f"{problem} Give {kind}.")


def read_query_times(pairs: EdgeInput, data: NodeData) -> Any:
    """Return the time of each pair on the scale of the edge rows `data`, or None if the pairs have none."""
    if "time" not in pairs.roles:
        return None
    column = pairs.table.columns[pairs.roles["time"]]
    check_time_kind(pairs.table, column, data)
    clock = pairs.table.columns[pairs.roles["time of day"]] if "time of day" in pairs.roles else None
    return parse_times(replace(pairs.table, columns=[column]), column, clock)
