"""Node pairs and triples to score or complete, from a file or from Python. Their order and duplicates are kept."""

from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError, UnknownNodeError
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.graph.id_spaces import qualify_ids
from nodeloom.graph.stores import NodeStore
from nodeloom.io.header_detection import TableSpec, build_edge_table_spec, has_edge_header
from nodeloom.io.tables import read_table
from nodeloom.tables.column_names import RELATION_PATTERNS, find_best_matches, find_endpoint_columns
from nodeloom.tables.edge_roles import infer_edge_roles
from nodeloom.tables.ids import BIPARTITE_PREFIXES, ENDPOINT_ROLES, read_id_column
from nodeloom.tables.objects import build_edge_table
from nodeloom.tables.table import Table, cast_to_text, find_first_true

BIPARTITE_PATTERN = f"^({'|'.join(BIPARTITE_PREFIXES)})"
TRIPLE_COLUMNS = ("source", "relation", "target")


class PairTable(NamedTuple):
    pairs: NDArray[np.int32]  # node indices of shape (rows, 2)
    table: Table  # all columns
    endpoint_indices: tuple[int, ...]  # of the source and target columns


def read_pairs(pairs: Any, graph: Graph, edge_type: str | None = None) -> NDArray[np.int32]:
    return read_pair_table(pairs, graph, edge_type).pairs


def read_pair_table(
    pairs: Any, graph: Graph, edge_type: str | None, name: str = "pairs", allows_unknown: bool = False
) -> PairTable:
    """The columns may be named as in the graph's edge table. An unknown id is an error, or else `UNKNOWN_INDEX`.

    In a typed graph, the ids are those of the two node types that `edge_type` joins.
    """
    table, options = _read_query_table(pairs, graph, name, ENDPOINT_ROLES, edge_type)
    column_indices = tuple(map(_find_columns(table, options, ENDPOINT_ROLES).__getitem__, ENDPOINT_ROLES))
    columns = [read_id_column(table, index, role) for index, role in zip(column_indices, ENDPOINT_ROLES, strict=True)]
    if edge_type is not None:
        store = graph.get_edge_store(edge_type)
        types = (graph.get_node_store(str(name)) for name in (store.source_type, store.target_type))
        indices = list(map(partial(_lookup_typed_indices, table, allows_unknown), columns, types))
        return PairTable(np.column_stack(indices), table, column_indices)
    columns = [qualify_ids(graph, column, side) for side, column in enumerate(columns)]
    ids = graph.ids.cast(pl.String)
    if ids.str.contains(BIPARTITE_PATTERN).all():  # the pairs may omit the prefixes, as the edge table did
        columns = [column.cast(pl.String) for column in columns]
        columns = [
            column.zip_with(column.str.contains(BIPARTITE_PATTERN), prefix + column)
            for prefix, column in zip(BIPARTITE_PREFIXES, columns, strict=True)
        ]
    indices = [_lookup_node_indices(table, allows_unknown, column, ids) for column in columns]
    return PairTable(np.column_stack(indices), table, column_indices)


def read_triples(triples: Any, graph: Graph) -> Table:
    """Return text columns `source`, `relation` and `target`, null for a blank or `?`. Ids are not resolved."""
    table, options = _read_query_table(triples, graph, "triples", TRIPLE_COLUMNS)
    names = table.names
    is_named = options.relation or find_best_matches(names, RELATION_PATTERNS) or find_endpoint_columns(names)
    if not is_named and len(names) >= len(TRIPLE_COLUMNS):
        options = replace(options, relation=str(_find_relation_column(table, graph) + 1))
    indices = _find_columns(replace(table, triples=True), options, TRIPLE_COLUMNS)
    return replace(table, columns=[_parse_cells(table.columns[indices[role]]).alias(role) for role in TRIPLE_COLUMNS])


def _read_query_table(
    queries: Any, graph: Graph, name: str, roles: tuple[str, ...], edge_type: str | None = None
) -> tuple[Table, ReadOptions]:
    """Return the table, and options that select its columns if they are named as in the graph's edge table."""
    # The graph's other read options describe only its edge table, and extra columns are ignored.
    default_options = ReadOptions(unweighted=True)
    names: dict[str, Any] = _get_column_names(graph, edge_type, roles)
    named_options = replace(default_options, **names)
    if isinstance(queries, str | PathLike):
        has_header = partial(_has_query_header, graph=graph, roles=roles, options=named_options)
        spec = TableSpec(name, build_edge_table_spec(default_options).is_header, has_header)
        table = read_table(Path(queries), graph.read_options, spec)
    else:
        table = build_edge_table(queries, name)
    if not table.num_rows:
        noun = "test rows" if name == "test" else name
        raise table.make_error(f"there are no {noun}. Each row needs a {', a '.join(roles[:-1])} and a {roles[-1]}.")
    return table, named_options if set(names.values()) <= set(table.names) else default_options


def _get_column_names(graph: Graph, edge_type: str | None, roles: tuple[str, ...]) -> dict[str, str]:
    """Return the column of each of `roles` in the table that `edge_type` comes from."""
    store = None if edge_type is None else graph.get_edge_store(edge_type)
    if store is not None and store.foreign_key:
        ids = graph.get_node_store(str(store.source_type)).data.get_column("id")
        return {"source": "id" if ids is None else ids.name, "target": store.foreign_key}
    tables = ["edges"] if edge_type is None else [f"edges.{edge_type}", f"edges.{edge_type.partition('.')[0]}"]
    return {item.role: item.name for item in graph.columns if item.table in tables and item.role and item.role in roles}


def _find_columns(table: Table, options: ReadOptions, roles: tuple[str, ...]) -> dict[str, int]:
    try:
        return infer_edge_roles(table, options).indices
    except InputError:  # its message suggests an option that applies only to the edge table
        problem = f"cannot infer the roles of {table.format_columns(range(len(table.columns)))}."
        raise table.make_error(f"{problem} Give it the columns {','.join(roles)}, under a header.") from None


def _has_query_header(table: Table, graph: Graph, roles: tuple[str, ...], options: ReadOptions) -> bool:
    """Use the graph's ids to decide. An ambiguous row counts as a query, so that none is dropped."""
    row = table.get_row_cells(0)[: len(roles)]
    id_columns = [graph.ids, *(store.ids for store in graph.node_stores)]
    if any(ids.cast(pl.String).is_in(row).any() for ids in id_columns):
        return sorted(row) == sorted(roles)
    try:
        return has_edge_header(table, options)
    except InputError:
        return False


def _lookup_node_indices(table: Table, allows_unknown: bool, column: pl.Series, ids: pl.Series) -> NDArray[np.int32]:
    indices = column.cast(pl.String).replace_strict(ids, np.arange(len(ids)), default=None, return_dtype=pl.Int32)
    if not allows_unknown and (row := find_first_true(indices.is_null())) is not None:
        problem = f"no node has the id {column[row]!r}. Spell it as the graph does, or list it in `nodes`."
        if row == 0 and not any(table.names) and table.lines is not None:
            problem += " If this row is a header, name the columns source and target."
        raise UnknownNodeError(str(table.make_error(problem, row)))
    return indices.fill_null(UNKNOWN_INDEX).to_numpy()


def _lookup_typed_indices(table: Table, allows_unknown: bool, column: pl.Series, store: NodeStore) -> NDArray[np.int32]:
    """An id may also be given as the key `type:id`."""
    ids = column.cast(pl.String)
    indices = lookup_indices(store.ids, ids)
    if (is_unknown := indices == UNKNOWN_INDEX).any():
        indices[is_unknown] = lookup_indices(store.build_keys(), ids.filter(is_unknown))
    if not allows_unknown and (row := find_first_true(pl.Series(indices == UNKNOWN_INDEX))) is not None:
        problem = f"no node of the type {store.name!r} has the id {column[row]!r}. Spell it as the graph does."
        raise UnknownNodeError(str(table.make_error(problem, row)))
    return np.where(indices == UNKNOWN_INDEX, indices, indices + np.int32(store.start))


def _find_relation_column(table: Table, graph: Graph) -> int:
    """Return the column with most relation names. Ties go to that of the graph's headerless table, then the middle."""
    match_counts = [_parse_cells(column).is_in(graph.relation_names).sum() for column in table.columns[:3]]
    graph_indices = [index for index in range(3) if ("edges", str(index + 1), "relation") in graph.columns]
    return max([*graph_indices, 1, 2, 0], key=match_counts.__getitem__)


def _parse_cells(column: pl.Series) -> pl.Series:
    return (column if column.dtype == pl.String else cast_to_text(column)).replace(["", "?"], None)
