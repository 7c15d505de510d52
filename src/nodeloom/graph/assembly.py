"""Assembling the stores of a typed graph from a table per node type and per edge type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.edge_list import describe_node_table, get_declared_direction
from nodeloom.graph.stores import EdgeStore, NodeStore
from nodeloom.graph.table_data import build_edge_data, build_node_data, describe_edge_columns, infer_structure_roles
from nodeloom.runtime.concurrency import require_polars
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_count
from nodeloom.tables import column_names
from nodeloom.tables.edge_roles import infer_time_roles
from nodeloom.tables.graph_tables import check_unique_ids, diagnose_suspicious_names, merge_repeated_rows
from nodeloom.tables.ids import (
    ENDPOINT_ROLES,
    IndexArray,
    check_missing_endpoints,
    concat_ids,
    factorize_column,
    factorize_values,
    read_id_column,
)
from nodeloom.tables.limits import check_graph_size
from nodeloom.tables.node_roles import find_id_column
from nodeloom.tables.numbers import parse_weights
from nodeloom.tables.roles import ColumnInfo, ColumnRoles, check_column_options, mask_columns, resolve_column
from nodeloom.tables.table import Table, cast_to_text, create_null_column, find_first_true
from nodeloom.tables.typed_tables import EdgeInput, NodeInput, resolve_inputs


@dataclass
class PendingEdges:
    """An edge table whose endpoints are indices within their types, since not every type's size is known yet."""

    name: str
    types: tuple[str, str]
    endpoints: list[IndexArray]
    data: NodeData
    weights: Any = None
    directed: bool = False
    foreign_key: str | None = None
    options: ReadOptions = field(default_factory=ReadOptions)


@dataclass
class StoreAssembler:
    ids: dict[str, pl.Series] = field(default_factory=dict)  # by node type
    nodes: dict[str, NodeInput] = field(default_factory=dict)  # of the types that have a table
    node_data: dict[str, NodeData] = field(default_factory=dict)
    edges: list[PendingEdges] = field(default_factory=list)
    columns: tuple[ColumnInfo, ...] = ()
    diagnostics: Diagnostics = ()

    def add_nodes(self, nodes: NodeInput) -> None:
        table, matrix = merge_repeated_rows(nodes.table, nodes.matrix)
        id_index = find_id_column(table)
        ids = read_id_column(table, id_index, "id").alias("id")
        if len(ids):
            check_unique_ids(table, ids, factorize_values(ids)[1], "id")
        nodes = replace(nodes, table=table, matrix=matrix)
        data = build_typed_node_data(nodes, len(ids))
        self.ids[nodes.name] = ids
        self.nodes[nodes.name] = nodes
        self.node_data[nodes.name] = data
        columns, diagnostics = describe_typed_nodes(nodes, data)
        self.columns += columns
        self.diagnostics += diagnostics + diagnose_suspicious_names(ids, f"{nodes.name} id")
        if matrix is not None:
            matrix.check_row_count(table)
            self.diagnostics += create_notes("input", matrix.describe())

    def add_edges(self, edges: EdgeInput) -> None:
        assert edges.source_type is not None
        assert edges.target_type is not None
        types = edges.source_type, edges.target_type
        options = edges.options
        check_graph_size(edges.table.origin, edge_count=edges.table.num_rows)
        table, structure = infer_structure_roles(edges.table, options)
        if table.interned_ids and set(table.interned_ids.endpoint_columns) != _get_endpoint_columns(structure):
            table = table.slice_rows(0)  # the reader guessed other endpoints
        structure, relation_index = _take_relation_column(table, structure, options)
        endpoints = [
            self._index_endpoints(table, structure.indices[role], role, node_type)
            for role, node_type in zip(ENDPOINT_ROLES, types, strict=True)
        ]
        data = build_edge_data(table, structure, options)
        columns, notes = describe_edge_columns(table, structure, data, f"edges.{edges.name}", f"{table.origin} ")
        weights = None
        if "weight" in structure.indices and table.num_rows:
            weights, weight_notes = parse_weights(table, structure.indices["weight"])
            notes += weight_notes
        self.columns += columns
        self.diagnostics += create_notes("input", *notes, *table.notes)
        # Between two types the direction follows from the types, so arcs each way lose nothing.
        directed = types[0] == types[1] and bool(get_declared_direction(table, structure.indices, options))
        pending = PendingEdges(edges.name, types, endpoints, data, weights, directed, options=options)
        self.edges += [pending] if relation_index is None else _split_by_relation(pending, table, relation_index)

    def add_foreign_key(self, nodes: NodeInput, column_name: str, target_type: str) -> None:
        """Add an edge from each row that has the key. It happened at the time of that row."""
        data = self.node_data[nodes.name]
        index = resolve_column(data.table, "foreign_keys", column_name)
        keys = _normalize_keys(data.table.columns[index], self.ids.get(target_type))
        time_index = resolve_column(data.table, "time", nodes.options.time) if nodes.options.time else None
        time_roles = infer_time_roles(data.table, time_index, data.roles.features, nodes.options)
        columns = [
            column if position in time_roles.values() else create_null_column("", data.count)
            for position, column in enumerate(data.table.columns)
        ]
        has_key = keys.is_not_null()
        table = replace(data.table.number_rows(), columns=[*columns, keys]).filter_rows(has_key)
        targets = self._index_endpoints(table, len(columns), "foreign key", target_type)
        endpoints = [has_key.arg_true().to_numpy().astype(np.int32), targets]
        edge_data = NodeData(table.num_rows, replace(table, columns=table.columns[:-1]), ColumnRoles(time_roles))
        directed = target_type == nodes.name and bool(nodes.options.directed)
        name = f"{nodes.name}.{column_name}"
        self.edges.append(
            PendingEdges(name, (nodes.name, target_type), endpoints, edge_data, None, directed, keys.name)
        )

    def _index_endpoints(self, table: Table, index: int, role: str, node_type: str) -> IndexArray:
        """Return the index of each id of a column within `node_type`. A type without a table gains the new ids."""
        if not table.num_rows:
            self.ids.setdefault(node_type, pl.Series("id", dtype=pl.Int64))
            return np.zeros(0, np.int32)
        column_ids, codes = factorize_column(table, index, role)
        known_ids = self.ids.get(node_type, column_ids.clear())
        all_ids, indices = factorize_values(concat_ids([known_ids, column_ids]))
        indices = indices[len(known_ids) :]
        if node_type not in self.nodes or not self.nodes[node_type].lists_every_node:
            check_missing_endpoints(table, column_ids.cast(pl.String), [codes, codes])
            self.ids[node_type] = all_ids
        elif len(all_ids) > len(known_ids):
            is_dangling = indices[codes] >= len(known_ids)
            row = int(is_dangling.argmax())
            subject = f"the {role} {column_ids[int(codes[row])]!r} ({table.format_column(index)})"
            problem = f"{subject} is not an id of the type {node_type!r} in {self.node_data[node_type].table.origin}"
            extent = f"{format_count(int(is_dangling.sum()), 'row')} of {table.num_rows:,}"
            raise table.make_error(f"{problem} ({extent}). Add it there, or remove the row.", row)
        return indices[codes]

    def build_node_stores(self) -> tuple[NodeStore, ...]:
        stores: list[NodeStore] = []
        for name, ids in self.ids.items():
            data = replace(self.node_data.get(name, NodeData(0, Table(f"the type {name!r}", []))), count=len(ids))
            options = self.nodes[name].options if name in self.nodes else ReadOptions()
            stores.append(NodeStore(name, stores[-1].stop if stores else 0, ids, data, options))
        return tuple(stores)

    def iter_edge_stores(self, starts: dict[str, int]) -> Iterator[EdgeStore]:
        for relation, edges in enumerate(self.edges):
            sources, targets = (nodes + starts[name] for nodes, name in zip(edges.endpoints, edges.types, strict=True))
            rows = PackedArcs.pack(sources, targets, np.full(len(sources), relation, np.int32), edges.weights)
            yield EdgeStore(
                edges.name, *edges.types, rows, edges.data, edges.directed, True, edges.foreign_key, edges.options
            )


def assemble_graph_fields(
    origin: str, nodes: Sequence[NodeInput], edges: Sequence[EdgeInput], options: ReadOptions
) -> dict[str, Any]:
    """Return the fields of a typed graph, except its adjacency and `node_data`."""
    require_polars()
    nodes, edges, options = resolve_inputs(origin, nodes, edges, options)
    assembler = StoreAssembler()
    for node_input in nodes:
        assembler.add_nodes(node_input)
    for edge_input in edges:
        assembler.add_edges(edge_input)
    for node_input in nodes:
        for column_name, target_type in node_input.foreign_keys.items():
            assembler.add_foreign_key(node_input, column_name, target_type)
    node_stores = assembler.build_node_stores()
    if not node_stores or not node_stores[-1].stop:
        raise InputError(f"{origin}: there are no nodes and no edges. List tables that have rows.")
    check_graph_size(origin, node_count=node_stores[-1].stop)
    check_column_options(assembler.columns, options)
    edge_stores = tuple(assembler.iter_edge_stores({store.name: store.start for store in node_stores}))
    names = pl.Series([store.name for store in edge_stores], dtype=pl.String)
    if (index := find_first_true(names.is_duplicated())) is not None:
        raise InputError(f"{origin}: two edge types are named {names[index]!r}. Rename one of them.")
    return {
        "ids": pl.concat([store.build_keys() for store in node_stores], rechunk=True),
        "directed": any(store.directed for store in edge_stores),
        "relation_names": tuple(names),
        "diagnostics": _describe_stores(node_stores, edge_stores) + assembler.diagnostics,
        "columns": assembler.columns,
        "read_options": options,
        "node_stores": node_stores,
        "edge_stores": edge_stores,
        "labeled_type": choose_labeled_type(node_stores, options),
    }


def build_typed_node_data(nodes: NodeInput, count: int) -> NodeData:
    """Return the data of a node type, in which a foreign key has no other role."""
    table = nodes.table
    keys = {resolve_column(table, "foreign_keys", name) for name in nodes.foreign_keys}
    if predicted := keys.intersection(resolve_column(table, "label", name) for name in nodes.options.label_names):
        problem = f"{table.format_columns(sorted(predicted))} is a foreign key, whose edges would give the label away."
        raise table.make_error(f"{problem} Predict those edges with `links`, or do not declare it as a key.")
    id_index = find_id_column(table)
    masked = mask_columns(replace(table, id_column_index=id_index), keys - {id_index})  # `class_id` is then no label
    roles = build_node_data(masked, count, nodes.matrix, nodes.options).roles
    indices = {role: index for role, index in roles.indices.items() if role != "graph"}
    return NodeData(count, table, replace(roles, indices=indices), nodes.matrix)


def describe_typed_nodes(nodes: NodeInput, data: NodeData) -> tuple[tuple[ColumnInfo, ...], Diagnostics]:
    """Return the role of each column of a node type's table, and notes on them."""
    keys = {resolve_column(data.table, "foreign_keys", name): target for name, target in nodes.foreign_keys.items()}
    key_indices = {f"key {number} to {keys[index]}": index for number, index in enumerate(keys, 1)}
    roles = replace(data.roles, indices=key_indices | data.roles.indices)
    columns = roles.list_columns(f"nodes.{nodes.name}", data.table)
    columns = tuple(item._replace(role="foreign key") if str(item.role) in key_indices else item for item in columns)
    return columns, describe_node_table(replace(data, roles=roles), "")


def choose_labeled_type(stores: Sequence[NodeStore], options: ReadOptions) -> str | None:
    """Return the only type that has the graph's `label` column, else its own `label` option, else any labels."""
    labeled = [store for store in stores if store.is_labeled]
    explicit = [store for store in labeled if store.options.label]
    names = options.label_names
    requested = [
        store for store in explicit if names and names[0].removeprefix(f"{store.name}.") in store.options.label_names
    ]
    candidates = requested or explicit or labeled
    return candidates[0].name if len(candidates) == 1 else None


def _describe_stores(node_stores: Sequence[NodeStore], edge_stores: Sequence[EdgeStore]) -> Diagnostics:
    node_types = [f"{store.name} ({len(store.ids):,})" for store in node_stores]
    edge_types = [
        f"{store.name} ({store.source_type} to {store.target_type}, {format_count(store.num_rows, 'row')})"
        for store in edge_stores
    ]
    notes = [f"node types: {', '.join(node_types)}"]
    if edge_types:
        notes.append(f"edge types: {', '.join(edge_types)}")
    if len(edge_stores) > 1 and any(store.weights is not None for store in edge_stores):
        notes.append("the weights of each edge type scaled to a mean of 1")
    return create_notes("input", *notes)


def _get_endpoint_columns(structure: ColumnRoles) -> set[int]:
    return {structure.indices[role] for role in ENDPOINT_ROLES}


def _take_relation_column(table: Table, structure: ColumnRoles, options: ReadOptions) -> tuple[ColumnRoles, int | None]:
    """Return the column that divides the table into edge types. An inferred one may be a category feature instead.

    That is so if it is merely named `type`, or if the rows have labels, which are predicted for one edge type.
    """
    index = structure.indices.get("relation")
    demoted = ["graph"]
    if index is not None and options.relation is None:
        is_labeled = options.label or column_names.find_all_matches(table.names, column_names.LABEL_PATTERNS)
        if is_labeled or table.names[index].casefold() == "type":
            demoted.append("relation")
    indices = {role: position for role, position in structure.indices.items() if role not in demoted}
    features = {*structure.features, *([index] if index is not None and "relation" in demoted else [])}
    return replace(structure, indices=indices, features=tuple(sorted(features))), indices.get("relation")


def _split_by_relation(edges: PendingEdges, table: Table, index: int) -> list[PendingEdges]:
    if not table.num_rows:
        return []
    names, relations = factorize_column(table, index, "relation")
    order = np.argsort(relations, kind="stable")
    parts = []
    numbered = edges.data.table.number_rows()
    for name, rows in zip(names, np.split(order, np.bincount(relations).cumsum()[:-1]), strict=True):
        data = replace(edges.data, count=len(rows), table=numbered.gather_rows(rows))
        endpoints = [nodes[rows] for nodes in edges.endpoints]
        weights = None if edges.weights is None else edges.weights[rows]
        parts.append(replace(edges, name=f"{edges.name}.{name}", endpoints=endpoints, data=data, weights=weights))
    return parts


def _normalize_keys(column: pl.Series, target_ids: pl.Series | None) -> pl.Series:
    """Return a foreign key with null where it is absent. Beside blanks, pandas writes 7 as 7.0 and SQL tools NULL."""
    if column.dtype.is_numeric():
        return column.fill_nan(None) if column.dtype.is_float() else column
    keys = cast_to_text(column)
    is_id = keys.is_in((keys.clear() if target_ids is None else target_ids.cast(pl.String)).implode())
    keys = keys.set((keys.is_in(column_names.MISSING_ID_TOKENS) & ~is_id).fill_null(False), None)
    return keys.str.strip_suffix(".0") if not is_id.any() and keys.str.contains(r"^\d+\.0$").all() else keys
