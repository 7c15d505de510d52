"""From the arguments of `add_edges` to the steps by which the graph grows."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.appended_rows import append_node_data, build_added_data, extend_node_data
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.growth import GraphUpdate, append_nodes
from nodeloom.graph.id_lookup import UNKNOWN_INDEX
from nodeloom.graph.id_spaces import mask_endpoints
from nodeloom.graph.stores import TYPE_SEPARATOR, UNTYPED_EDGE_STORE_NAME, EdgeStore
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import find_id_column
from nodeloom.tables.numbers import parse_weights
from nodeloom.tables.objects import build_node_table, is_column_dict, read_column_dict
from nodeloom.tables.roles import find_named_columns
from nodeloom.tables.table import Table, cast_to_text
from nodeloom.tasks.serving.cell_validation import NumericColumns, check_added_cells
from nodeloom.tasks.serving.edge_input import EdgeInput, check_time_kind, get_row_weights, read_edges
from nodeloom.tasks.serving.node_lookup import NodeLookup, build_id_series, format_id

NO_ROWS = PackedArcs(np.zeros(0, np.int64), None, 0, 0)
EMPTY_STORE = EdgeStore(UNTYPED_EDGE_STORE_NAME, None, None, NO_ROWS, NodeData())  # for a graph that keeps no rows


def choose_edge_store(graph: Graph, edge_type: str | None) -> EdgeStore:
    """Return the edge table to add to. An edge table takes precedence over foreign keys."""
    if edge_type is not None:
        return graph.get_edge_store(edge_type)
    stores = [store for store in graph.edge_stores if not store.foreign_key] or graph.edge_stores
    if len(stores) > 1:
        listed = format_name_list([repr(store.name) for store in graph.edge_stores])
        raise InputError(f"The graph has the edge types {listed}. Say which of them `edges` have with `edge_type`.")
    return stores[0] if stores else EMPTY_STORE


@dataclass
class GraphGrower:
    """The working state of one call of `add_edges`. Each of `updates` follows from the one before it."""

    graph: Graph  # may have nodes that are not yet in `updates`, and then has no valid arcs
    lookup: NodeLookup
    previous: Graph
    numeric_columns: NumericColumns
    updates: list[GraphUpdate] = field(default_factory=list)

    def add_node_table(self, nodes: Any, node_type: str | None, features: Any) -> None:
        """Add new nodes with their columns, and an edge for each foreign key among those."""
        if node_type is not None or self.graph.node_stores:
            node_type = self._choose_node_type(node_type)
        store = None if node_type is None else self.graph.get_node_store(node_type)
        data = store.data if store else self.graph.node_data
        table = read_column_dict(nodes, "nodes") if is_column_dict(nodes) else build_node_table(nodes)
        known_id_column = data.get_column("id")
        matches = find_named_columns(table, known_id_column.name) if known_id_column is not None else []
        id_index = matches[0] if matches else find_id_column(table)
        ids = [
            self.lookup.normalize_id(id, node_type, None)
            for id in self.lookup.list_ids(table.columns[id_index], "nodes")
        ]
        self._check_new_ids(table, ids, node_type)
        columns = match_columns(table, data, {id_index})
        known_ids = store.ids if store else self.graph.ids
        columns |= (
            {data.roles.indices["id"]: build_id_series(ids, known_ids.dtype)} if known_id_column is not None else {}
        )
        matrix = None if features is None else FeatureMatrix.from_array("features", features)
        added = replace(build_added_data(data, columns, len(ids), "nodes"), feature_matrix=matrix)
        check_added_cells(data, added, self.numeric_columns)
        self._append_nodes(node_type, ids, append_node_data(data, known_ids, added))
        for edge_store in self.graph.edge_stores:
            if edge_store.foreign_key and edge_store.source_type == node_type:
                self._add_foreign_keys(edge_store, ids, added.table)

    def add_edge_rows(self, edges: Any, store: EdgeStore) -> None:
        rows = read_edges(edges, self.graph, store)
        self._add_rows(self._qualify_colliding_ids(rows) if self.lookup.kinds else rows, store)

    def _choose_node_type(self, node_type: str | None) -> str:
        if node_type is None and len(self.graph.node_stores) > 1:
            listed = format_name_list([repr(store.name) for store in self.graph.node_stores])
            raise InputError(f"The graph has the node types {listed}. Say which of them `nodes` have with `node_type`.")
        return self.graph.node_stores[0].name if node_type is None else node_type

    def _check_new_ids(self, table: Table, ids: list[str], node_type: str | None) -> None:
        seen = set()
        for row, id in enumerate(ids):
            if id in seen:
                raise table.make_error(f"the id {id!r} is listed twice. Keep one row.", row)
            if self.lookup.get_index(id, node_type) != UNKNOWN_INDEX:
                hint = "List only new nodes. To change the columns of a node, bind the changed graph."
                raise table.make_error(f"the node {id!r} is in the graph already. {hint}", row)
            seen.add(id)

    def _append_nodes(self, node_type: str | None, ids: list[str], data: NodeData | None = None) -> None:
        store = None if node_type is None else self.graph.get_node_store(node_type)
        data = data or extend_node_data(store.data if store else self.graph.node_data, len(ids))
        self.graph = append_nodes(self.graph, node_type, build_id_series(ids, (store or self.graph).ids.dtype), data)
        self.lookup = self.lookup.append_ids(self.graph, node_type, ids)

    def _add_foreign_keys(self, store: EdgeStore, ids: list[str], table: Table) -> None:
        keys = cast_to_text(table.columns[find_named_columns(table, str(store.foreign_key))[0]])
        sources = [id for id, key in zip(ids, keys, strict=True) if key is not None]
        targets = [format_id(key, "nodes") for key in keys.drop_nulls()]
        rows = table.filter_rows(keys.is_not_null())
        roles = {role: index for role, index in store.data.roles.indices.items() if rows.columns[index].count()}
        self._add_rows(EdgeInput(sources, targets, rows, roles), store)

    def _add_rows(self, edges: EdgeInput, store: EdgeStore) -> None:
        types = store.source_type, store.target_type
        new_ids: dict[str | None, dict[str, None]] = {name: {} for name in types}  # by first appearance, as in `read`
        for pair in zip(edges.sources, edges.targets, strict=True):
            for side, (id, name) in enumerate(zip(pair, types, strict=True)):
                if self.lookup.get_index(id, name, side) == UNKNOWN_INDEX:
                    new_ids[name][self.lookup.normalize_id(id, name, side)] = None
        for name, ids in new_ids.items():
            if ids:
                self._append_nodes(name, list(ids))
        sources = self.lookup.get_indices(edges.sources, store.source_type, 0)
        targets = self.lookup.get_indices(edges.targets, store.target_type, 1)
        rows = PackedArcs.pack(sources, targets, self._read_relations(edges, store), self._read_weights(edges, store))
        has_direction = store.has_direction if self.graph.edge_stores else self.graph.directed
        added = replace(store, rows=rows, data=read_edge_data(edges, store.data), has_direction=has_direction)
        check_added_cells(store.data, added.data, self.numeric_columns)
        self.updates.append(GraphUpdate.from_rows(self.previous, self.graph, added))
        self.graph = self.updates[-1].graph
        self.previous = self.graph

    def _read_weights(self, edges: EdgeInput, store: EdgeStore) -> Any:
        """An edge without a weight gets the median, since 1 could be the worst rating."""
        if (known := get_row_weights(self.graph, store)) is None:
            return None
        if not edges.sources:
            return np.zeros(0)
        if "weight" in edges.roles:
            try:
                return parse_weights(edges.table, edges.roles["weight"])[0]
            except InputError as error:  # its last hint names options of `read`
                raise InputError(str(error).partition(", or use `unweighted")[0].removesuffix(".") + ".") from None
        return np.full(len(edges.sources), np.median(known[known > 0]) if known.any() else 1.0)

    def _read_relations(self, edges: EdgeInput, store: EdgeStore) -> Any:
        names = self.graph.relation_names
        if self.graph.relations is None:
            return None
        if self.graph.node_stores:
            return np.full(len(edges.sources), names.index(store.name), np.int32)
        if "relation" not in edges.roles:
            if len(names) > 1 and edges.sources:
                raise InputError("The graph has several relations, and `edges` has none. Add each edge's relation.")
            return np.zeros(len(edges.sources), np.int32)
        indices = {name: index for index, name in enumerate(names)}
        values = cast_to_text(edges.table.columns[edges.roles["relation"]]).to_list()
        for row, value in enumerate(values):
            if value not in indices:
                listed = format_name_list(list(map(repr, names)))
                raise edges.table.make_error(f"the relation {value!r} is not one of the graph's, {listed}.", row)
        return np.array([indices[value] for value in values], np.int32)

    def _qualify_colliding_ids(self, edges: EdgeInput) -> EdgeInput:
        """As in `IdSpaces`, a new user whose id is that of an item becomes `user:id`, and the reverse."""
        is_source, is_target = mask_endpoints(self.graph)

        def qualify_id(id: str, side: int, taken_ids: Container[str]) -> str:
            node = self.lookup.get_index(id, None, side)
            is_taken = id in taken_ids if node == UNKNOWN_INDEX else (is_target, is_source)[side][node]
            return self.lookup.kinds[side] + TYPE_SEPARATOR + id if is_taken else id

        sources = [qualify_id(id, 0, ()) for id in edges.sources]
        source_set = set(sources)
        return edges._replace(sources=sources, targets=[qualify_id(id, 1, source_set) for id in edges.targets])


def match_columns(table: Table, data: NodeData, skipped: set[int]) -> dict[int, pl.Series]:
    """Return the columns of `table` by their index in `data`. Others are ignored, unless they may be misnamed."""
    columns: dict[int, pl.Series] = {}
    unmatched = []
    for index, column in enumerate(table.columns):
        if index in skipped:
            continue
        if column.name and (matches := find_named_columns(data.table, column.name)):
            columns[matches[0]] = column
        elif not column.name and data.table.names[index : index + 1] == [""]:
            columns[index] = column
        else:
            unmatched.append(index)
    if unmatched and (missing := [index for index in data.roles.features if index not in columns]):
        problem = (
            f"it has {table.format_columns(unmatched)}, and lacks the graph's {data.table.format_columns(missing)}."
        )
        raise table.make_error(f"{problem} Rename or remove those columns.")
    return columns


def read_edge_data(edges: EdgeInput, data: NodeData) -> NodeData:
    """Return the other columns of `edges` in the layout of `data`. An edge without a time gets the latest one."""
    row_count = len(edges.sources)
    columns = match_columns(edges.table, data, set(edges.roles.values()))
    time_roles = {role: index for role, index in data.roles.indices.items() if role in ("time", "time of day")}
    if "time" in edges.roles:
        check_time_kind(edges.table, edges.table.columns[edges.roles["time"]], data)
        columns |= {
            time_roles[role]: edges.table.columns[edges.roles[role]] for role in time_roles.keys() & edges.roles
        }
    elif data.time is not None and data.count:
        latest = np.full(row_count, np.nan_to_num(data.time, nan=-np.inf).argmax())
        columns |= {index: data.table.columns[index].gather(latest) for index in time_roles.values()}
    added = build_added_data(data, columns, row_count, edges.table.origin)
    if "time of day" in time_roles and time_roles["time of day"] not in columns:  # the new times are complete
        indices = {role: index for role, index in data.roles.indices.items() if role != "time of day"}
        added = replace(added, roles=replace(data.roles, indices=indices))
    return added
