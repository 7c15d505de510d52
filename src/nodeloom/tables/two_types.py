"""A single edge table between two kinds of node, such as users and items: detecting it, or asking where unclear."""

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_best_matches, get_id_space, normalize_name
from nodeloom.tables.graph_tables import GraphTables
from nodeloom.tables.ids import IndexArray
from nodeloom.tables.node_roles import find_named_id_columns
from nodeloom.tables.numbers import is_timestamp_column
from nodeloom.tables.table import Table, cast_to_text
from nodeloom.tables.typed_tables import EdgeInput, NodeInput, find_type_columns, get_singular_names

ID_SUFFIX = re.compile(r"(?<=...)(id|no|nr|idx)$")
RATING_PATTERN = r"^(\d|10)(\.[05]0*)?$"
SAMPLE_ROW_COUNT = 1000
MIN_RATING_ROW_COUNT = 6
MIN_EXCESS_ROW_COUNT = 10  # rows above the other column's largest id, which one id space would not leave by chance
MIN_RANGE_RATIO = 1.25
MIN_DENSE_FRACTION = 0.9
MAX_LOWEST_RATING_FRACTION = 0.45  # weights that count something are mostly 1, whereas few ratings are the lowest
MIN_HIGH_RATING_FRACTION = 0.57
MIN_DESCENDING_FRACTION = 0.002  # an undirected edge list often has the lower id first throughout


def find_shared_id(ids: pl.Series, endpoints: list[IndexArray]) -> object:
    """Return the first id that is both a source and a target, or None."""
    is_source = np.zeros(len(ids), np.bool_)
    is_source[endpoints[0]] = True
    is_shared = is_source[endpoints[1]]
    return ids[int(endpoints[1][is_shared.argmax()])] if is_shared.any() else None


def find_declared_types(table: Table, column_indices: tuple[int, int]) -> list[str]:
    """Return the two types if the header declares two id spaces or names two known kinds of entity, else nothing."""
    names = [table.names[index] for index in column_indices]
    spaces = [get_id_space(name) for name in names]
    if spaces[0] != spaces[1]:
        return [space or "node" for space in spaces]
    return [ID_SUFFIX.sub("", normalize_name(name)) for name in names] if column_names.are_distinct_kinds(names) else []


def split_into_types(
    tables: GraphTables, column_indices: tuple[int, int]
) -> tuple[list[NodeInput], list[EdgeInput]] | None:
    """Return `tables` as those of two node types, or None unless the headers say what the types and the nodes are."""
    types = find_declared_types(tables.edges, column_indices)
    if not types or tables.graphs or tables.edges.triples or (tables.matrix and not tables.nodes):
        return None
    nodes = []
    if tables.nodes is not None:
        matches = [(index, name) for name in types for index in _find_id_columns(tables.nodes, name)]
        if not matches:  # `users.csv` describes the type `user`, whatever its id column is named
            stem = normalize_name(PurePath(tables.nodes.origin).name.partition(".")[0])
            indices = find_named_id_columns(tables.nodes, "id")
            matches = [(index, name) for name in types if name in get_singular_names(stem) for index in indices]
        if len(matches) != 1:
            return None
        ((index, name),) = matches
        table = replace(tables.nodes, id_column_index=index)
        nodes.append(NodeInput(name, table, matrix=tables.matrix, lists_every_node=False))
    endpoint_options = ReadOptions(source=str(column_indices[0] + 1), target=str(column_indices[1] + 1))
    return nodes, [EdgeInput("_".join(types), tables.edges, types[0], types[1], endpoint_options)]


def _find_id_columns(nodes: Table, node_type: str) -> list[int]:
    """Return the id column of `nodes` if its name says that it holds ids of `node_type`."""
    declared = [index for index, name in enumerate(nodes.names) if get_id_space(name) == node_type]
    matches = declared or find_type_columns(nodes, node_type, None)
    has_id = nodes.id_column_index is not None or find_best_matches(nodes.names, column_names.ID_PATTERNS[:2])
    return [index for index in matches if not has_id or index in find_named_id_columns(nodes, "id")]


def check_one_id_space(
    table: Table, column_indices: tuple[int, int], ids: pl.Series, endpoints: list[IndexArray], options: ReadOptions
) -> None:
    """Raise `InputError` if user 1 and item 1 may be about to become one node."""
    cause = _explain_two_id_spaces(table, column_indices, ids, endpoints, options)
    if cause is not None and (shared_id := find_shared_id(ids, endpoints)) is not None:
        problem = f"{shared_id!r} is an id in both {table.format_columns(column_indices)}, {cause}."
        hint = "Use `bipartite=True` if each column has its own ids, or `bipartite=False` if that is one node."
        raise table.make_error(f"{problem} {hint}")


def _explain_two_id_spaces(
    table: Table, column_indices: tuple[int, int], ids: pl.Series, endpoints: list[IndexArray], options: ReadOptions
) -> str | None:
    if find_declared_types(table, column_indices):
        return "which name two kinds of node"
    if table.directed is not None or table.triples:
        return None
    has_direction_option = (
        options.directed is not None
    )  # as a saved model passes it, with the reading it was trained on
    if any(table.names):
        is_unclear = not has_direction_option and _names_two_kinds([table.names[index] for index in column_indices])
        return "which seem to be numbered separately" if is_unclear and _are_two_numberings(ids, endpoints) else None
    if column_indices != (0, 1) or not table.text_ids or len(table.columns) not in (3, 4) or not _has_ratings(table):
        return None
    if len(table.columns) == 4:
        times = cast_to_text(table.columns[3].head(SAMPLE_ROW_COUNT))
        is_ratings = is_timestamp_column(times) or times.str.contains(r"^\d{4}-\d\d-\d\d").all()
    else:
        is_ratings = not (has_direction_option or options.relation) and _is_unlike_weighted_edges(table, ids, endpoints)
    return "and the rows look like user, item and rating" if is_ratings else None


def _names_two_kinds(names: list[str]) -> bool:
    """Return whether `names` are keys of different things, as `student_id` and `teacher_id` are, not of two roles."""
    stems = [ID_SUFFIX.sub("", normalize_name(name)) for name in names]
    are_keys = all(normalize_name(name).endswith("id") for name in names)
    is_role = find_best_matches(stems, column_names.PARTY_PATTERNS) or column_names.find_endpoint_columns(names)
    return are_keys and not is_role and stems[0] not in stems[1] and stems[1] not in stems[0]


def _are_two_numberings(ids: pl.Series, endpoints: list[IndexArray]) -> bool:
    """Return whether each column counts from 0 or 1 with few gaps, and to a clearly different end."""
    numbers = ids.cast(pl.Int64, strict=False)
    if numbers.has_nulls():
        return False
    used = [numbers.to_numpy()[np.bincount(nodes, minlength=len(ids)) > 0] for nodes in endpoints]
    is_dense = all(values.min() in (0, 1) and len(values) >= MIN_DENSE_FRACTION * values.max() for values in used)
    return is_dense and _have_different_ranges(*(numbers.to_numpy()[nodes] for nodes in endpoints))


def _have_different_ranges(sources: IndexArray, targets: IndexArray) -> bool:
    narrow_end, wide_end = sorted([sources.max(), targets.max()])
    has_excess = _count_excess_rows(sources, targets) >= MIN_EXCESS_ROW_COUNT
    return bool(has_excess and wide_end >= MIN_RANGE_RATIO * narrow_end and _has_both_orders(sources, targets))


def _count_excess_rows(sources: IndexArray, targets: IndexArray) -> int:
    return int(np.count_nonzero(np.maximum(sources, targets) > min(sources.max(), targets.max())))


def _has_both_orders(sources: IndexArray, targets: IndexArray) -> bool:
    return bool(min(np.mean(sources > targets), np.mean(sources < targets)) >= MIN_DESCENDING_FRACTION)


def _has_ratings(table: Table) -> bool:
    """Detect the columns user, item and rating. Unlike in a log of contacts, no pair occurs twice."""
    users, items, ratings = map(cast_to_text, table.slice_rows(0, SAMPLE_ROW_COUNT).columns[:3])
    has_ratings = ratings.str.contains(RATING_PATTERN).all() and ratings.n_unique() > 1
    is_integer = users.str.contains(r"^\d+$").all() and items.str.contains(r"^\d+$").all()
    return has_ratings and is_integer and (users + " " + items).is_unique().all()


def _is_unlike_weighted_edges(table: Table, ids: pl.Series, endpoints: list[IndexArray]) -> bool:
    """Detect columns of clearly different ranges, or self-loops beside unequal ranges or mostly high ratings."""
    ratings = table.columns[2].head(SAMPLE_ROW_COUNT).cast(pl.Float64, strict=False).to_numpy()
    if table.num_rows < MIN_RATING_ROW_COUNT or np.mean(ratings <= 1) > MAX_LOWEST_RATING_FRACTION:
        return False
    numbers = ids.cast(pl.Int64, strict=False)
    if numbers.has_nulls():
        return False
    step = 1 + table.num_rows // (100 * SAMPLE_ROW_COUNT)
    sources, targets = (numbers.to_numpy()[nodes[::step]] for nodes in endpoints)
    if _have_different_ranges(sources, targets):
        return True
    has_excess = _count_excess_rows(sources, targets) >= min(MIN_EXCESS_ROW_COUNT, len(sources) / 10)
    is_mostly_high = np.mean(ratings > (1 + ratings.max()) / 2) >= MIN_HIGH_RATING_FRACTION
    if not ((has_excess or is_mostly_high) and _has_both_orders(sources, targets)):
        return False
    out_degrees, in_degrees = (np.bincount(nodes, minlength=len(ids)) for nodes in endpoints)
    return bool((endpoints[0] == endpoints[1]).any() and (out_degrees != in_degrees).any())
