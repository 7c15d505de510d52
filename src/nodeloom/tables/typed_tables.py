"""The tables of a typed graph, and completing their declarations: id and endpoint columns, types and options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.config.options import OptionalName, Texts
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_best_matches, find_endpoint_columns, normalize_name
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import apply_id_option, find_id_column, find_named_id_columns
from nodeloom.tables.roles import drop_absent_options, find_named_columns, resolve_column
from nodeloom.tables.table import Table

INHERITED_OPTIONS = ("directed", "missing_label")
EDGE_COLUMN_OPTIONS = ("source", "target", "weight", "relation")
MIN_TYPO_SIMILARITY = 0.75  # one wrong letter in four


@dataclass(frozen=True)
class NodeInput:
    """The table of the node type `name`."""

    name: str
    table: Table
    options: ReadOptions = field(default_factory=ReadOptions)
    matrix: FeatureMatrix | None = None  # a row for each row of `table`
    foreign_keys: Mapping[str, str] = field(default_factory=dict)  # the node type that each of these columns refers to
    lists_every_node: bool = True  # otherwise an edge may add a node, as beside a single edge table


@dataclass(frozen=True)
class EdgeInput:
    """The table of the edge type `name`. Types that are None are inferred from the column names."""

    name: str
    table: Table
    source_type: str | None = None
    target_type: str | None = None
    options: ReadOptions = field(default_factory=ReadOptions)


Input = TypeVar("Input", NodeInput, EdgeInput)


def resolve_inputs(
    origin: str, nodes: Sequence[NodeInput], edges: Sequence[EdgeInput], options: ReadOptions
) -> tuple[list[NodeInput], list[EdgeInput], ReadOptions]:
    """Return the tables with their ids, endpoints and types settled and `options` applied, and the graph's options."""
    inputs: list[NodeInput | EdgeInput] = [*nodes, *edges]
    for item in inputs:
        _check_ignored_columns(item)
    if options.bipartite is not None:
        raise InputError(f"{origin}: each node type has its own ids already. Omit `bipartite`.")
    graph_options = _collect_column_kinds(inputs, options)
    node_inputs, edge_inputs = distribute_options(origin, list(nodes), list(edges), options)
    node_inputs = [_choose_id_column(item) for item in node_inputs]
    id_names = {item.name: item.table.names[find_id_column(item.table)] for item in node_inputs}
    edge_inputs = [_choose_endpoint_columns(_infer_types(item, id_names), id_names) for item in edge_inputs]
    _check_type_names(origin, node_inputs, edge_inputs)
    return node_inputs, edge_inputs, graph_options


def _collect_column_kinds(inputs: Sequence[NodeInput | EdgeInput], options: ReadOptions) -> ReadOptions:
    """Return `options` with the tables' own `categorical` and `text` columns, each as `table.column`."""
    for kind in "categorical", "text":
        names = [f"{item.name}.{name}" for item in inputs for name in getattr(item.options, kind) or ()]
        changes: dict[str, Any] = {kind: (*(getattr(options, kind) or ()), *names) or None}
        options = replace(options, **changes)
    encoders = {item.options.text_encoder for item in inputs} - {None}
    if len(encoders) > 1 and options.text_encoder is None:
        raise InputError("The tables name different values of `text_encoder`. Use one for the whole graph.")
    return replace(options, text_encoder=options.text_encoder or next(iter(encoders), None))


def distribute_options(
    origin: str, nodes: list[NodeInput], edges: list[EdgeInput], options: ReadOptions
) -> tuple[list[NodeInput], list[EdgeInput]]:
    """Give each table the graph's options. One that names a column goes to the tables that have that column."""
    tables = {item.name: item.table for item in nodes} | {item.name: item.table for item in edges}
    options = drop_absent_options(options, tables)
    nodes = [_inherit_options(item, options) for item in nodes]
    edges = [_inherit_options(item, options) for item in edges]
    for option in ("id", "label", "label_time", "time", *EDGE_COLUMN_OPTIONS):
        if not (value := getattr(options, option)):
            continue
        names = options.label_names if option == "label" else (value,)
        is_in_nodes = option not in EDGE_COLUMN_OPTIONS and any(_find_local_names(item, names) for item in nodes)
        is_in_edges = option not in ("id", "label_time") and any(_find_local_names(item, names) for item in edges)
        if is_in_nodes:
            nodes = [_apply_column_option(item, option, names) for item in nodes]
        if is_in_edges and not (option == "label" and is_in_nodes):
            edges = [_apply_column_option(item, option, names) for item in edges]
        if not (is_in_nodes or is_in_edges or isinstance(names[0], OptionalName)):
            listings = [f"{name} has {table.format_columns()}" for name, table in tables.items()]
            raise InputError(
                f"{origin}: `{option}` {names[0]!r} names no column of a fitting table: {'; '.join(listings)}."
            )
    return nodes, edges


def _check_ignored_columns(item: NodeInput | EdgeInput) -> None:
    for name in item.options.ignore or ():
        if not isinstance(name, OptionalName):
            resolve_column(item.table, "ignore", name)


def _inherit_options(item: Input, options: ReadOptions) -> Input:
    own = item.options
    changes = {name: getattr(options, name) for name in INHERITED_OPTIONS if getattr(own, name) is None}
    for name in "ignore", "categorical", "text":
        changes[name] = _merge_column_names(item, getattr(own, name), getattr(options, name))
    if options.regression or options.classification:
        changes |= {"regression": options.regression, "classification": options.classification}
    if options.unweighted:
        changes |= {"unweighted": True, "weight": None}
    if options.time == "":
        changes["time"] = ""
    return replace(item, options=replace(own, **changes))


def _merge_column_names(item: NodeInput | EdgeInput, own: Texts | None, inherited: Texts | None) -> Texts | None:
    return (*(own or ()), *(_strip_table_name(item, name) for name in inherited or ())) or None


def _strip_table_name(item: NodeInput | EdgeInput, name: str) -> str:
    return name if name in item.table.names else name.removeprefix(f"{item.name}.")


def _find_local_names(item: NodeInput | EdgeInput, names: Sequence[str]) -> list[str]:
    """Return `names`, each a column or `table.column`, as columns of `item`, or nothing unless it has them all."""
    local_names = [_strip_table_name(item, name) for name in names]
    return local_names if all(find_named_columns(item.table, name) for name in local_names) else []


def _apply_column_option(item: Input, option: str, names: Sequence[str]) -> Input:
    if not (local_names := _find_local_names(item, names)):
        return item
    changes: dict[str, Any] = {option: local_names[0] if len(local_names) == 1 else tuple(local_names)}
    return replace(item, options=replace(item.options, **changes))


def get_singular_names(node_type: str) -> set[str]:
    name = normalize_name(node_type)
    return {name, name.removesuffix("s"), name.removesuffix("es"), re.sub("ies$", "y", name)} - {""}


def _choose_id_column(nodes: NodeInput) -> NodeInput:
    """`user_id` is the id of the type `user`, even beside `name`. A table with only foreign keys gets row numbers."""
    table = apply_id_option(nodes.table, nodes.options)
    if not table.columns:
        table = replace(table, columns=[pl.Series("id", dtype=pl.String)])
    if table.id_column_index is not None or find_best_matches(table.names, column_names.ID_PATTERNS[:1]):
        return replace(nodes, table=table)
    stems = "|".join(map(re.escape, get_singular_names(nodes.name)))
    if matches := find_best_matches(table.names, [f"({stems})(id|key|no|number)"]):
        return replace(nodes, table=replace(table, id_column_index=matches[0]))
    keys = [resolve_column(table, "foreign_keys", name) for name in nodes.foreign_keys]
    if not find_named_id_columns(table, "id") and find_id_column(table) in keys:
        row_numbers = pl.int_range(1, table.num_rows + 1, eager=True).alias("id")
        notes = (*table.notes, f"{table.origin} has no id column, so its rows are numbered from 1")
        table = replace(table, columns=[*table.columns, row_numbers], notes=notes)
    return replace(nodes, table=table)


def find_type_columns(table: Table, node_type: str, id_name: str | None) -> list[int]:
    """Return the columns named after `node_type`, as `user_id` is, or like the id column of its table."""
    stems = "|".join(map(re.escape, get_singular_names(node_type)))
    patterns = [f"({stems})(id|key|no|number)", f"({stems})s?"]
    if id_name and not find_best_matches([id_name], column_names.ID_PATTERNS):
        patterns.insert(0, re.escape(normalize_name(id_name)))
    return find_best_matches(table.names, patterns)


def _infer_types(edges: EdgeInput, id_names: dict[str, str]) -> EdgeInput:
    if edges.source_type is not None and edges.target_type is not None:
        return edges
    matches = [(i, name) for name in id_names for i in find_type_columns(edges.table, name, id_names[name])]
    types = [name for _, name in sorted(matches)]
    if len(id_names) == 1 and (len(types) != 1 or find_endpoint_columns(edges.table.names)):
        types = [*id_names] * 2
    has_options = edges.source_type or edges.target_type or edges.options.source or edges.options.target
    if len(types) != 2 or has_options:
        problem = f"cannot tell which node types the edges {edges.name!r} join."
        raise edges.table.make_error(f"{problem} Give both `source_type` and `target_type`.")
    return replace(edges, source_type=types[0], target_type=types[1])


def _choose_endpoint_columns(edges: EdgeInput, id_names: dict[str, str]) -> EdgeInput:
    """Find the endpoints by the names of their types, so that their order and further columns do not matter."""
    table = edges.table
    if not any(table.names):
        return edges
    types = {"source": str(edges.source_type), "target": str(edges.target_type)}
    indices = {role: resolve_column(table, role, name) for role in types if (name := getattr(edges.options, role))}
    is_same_type = edges.source_type == edges.target_type
    for role, node_type in types.items():
        matches = [i for i in find_type_columns(table, node_type, id_names.get(node_type)) if i not in indices.values()]
        if role not in indices and len(matches) == 1 and not is_same_type:
            indices[role] = matches[0]
    if len(indices) < len(types) and find_endpoint_columns(table.names):  # beside both keys, `start,end` are features
        return edges
    excluded = [*indices.values(), *find_best_matches(table.names, column_names.EDGE_ID_PATTERNS)]
    keys = [
        index
        for index, name in enumerate(table.names)
        if column_names.KEY_NAME_PATTERN.search(name) and index not in excluded
    ]
    missing_roles = [role for role in types if role not in indices]
    if len(keys) == len(missing_roles):
        indices.update(zip(missing_roles, keys, strict=True))
    changes: dict[str, Any] = {role: str(index + 1) for role, index in indices.items()}
    return replace(edges, options=replace(edges.options, **changes))


def _check_type_names(origin: str, nodes: Sequence[NodeInput], edges: Sequence[EdgeInput]) -> None:
    """An edge table may name a type without a table, but no misspelling, and none while a table is unconnected."""
    from difflib import get_close_matches

    declared = [item.name for item in nodes]
    uses = [(item, name) for item in edges for name in (item.source_type, item.target_type)]
    known = list(dict.fromkeys([*declared, *(name for _, name in uses)]))
    for name in known:
        if not isinstance(name, str) or not name or ":" in name:
            raise InputError(f"{origin}: the name of a node type must be text without a colon, not {name!r}.")
    joined = {name for _, name in uses}
    joined |= {name for item in nodes if item.foreign_keys for name in (item.name, *item.foreign_keys.values())}
    unjoined = [name for name in declared if name not in joined]
    for item, name in uses:
        if name in declared:
            continue
        matches = [other for other in declared if get_singular_names(other) & get_singular_names(str(name))]
        if not find_type_columns(item.table, str(name), None):
            similar = get_close_matches(str(name), declared, cutoff=MIN_TYPO_SIMILARITY)
            matches += [other for other in similar if abs(len(other) - len(str(name))) <= 1]
        problem = f"{origin}: the edges {item.name!r} name the unknown node type {name!r}"
        if matches := matches or get_close_matches(str(name), unjoined):
            raise InputError(f"{problem}, which resembles {matches[0]!r}. Spell both alike, or give {name!r} a table.")
        if unjoined:
            raise InputError(f"{problem}, and no edges name {unjoined[0]!r}. Name that type, or give {name!r} a table.")
    for node_input in nodes:
        for column, name in node_input.foreign_keys.items():
            if name not in known:
                problem = f"the foreign key {column!r} of {node_input.name!r} names the unknown node type {name!r}."
                raise InputError(f"{origin}: {problem} The types are {format_name_list(list(map(repr, known)))}.")
