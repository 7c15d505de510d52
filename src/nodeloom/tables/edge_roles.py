"""Inferring the source, target, weight, relation and time columns of an edge table."""

from collections.abc import Sequence
from itertools import combinations

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_best_matches
from nodeloom.tables.dates import NUMBER_PATTERN, holds_clock_times, holds_dates, holds_times
from nodeloom.tables.edge_splits import holds_splits
from nodeloom.tables.ids import ENDPOINT_ROLES
from nodeloom.tables.numbers import is_timestamp_column, nullify_missing
from nodeloom.tables.roles import ColumnRoles, find_ignored_columns, mask_columns, resolve_column
from nodeloom.tables.table import Table, cast_to_text

EDGE_ROLES = (*ENDPOINT_ROLES, "weight", "relation")
RELATION_SAMPLE_ROW_COUNT = 100_000
TIME_SAMPLE_ROW_COUNT = 1000
GREMLIN_RELATION_NAME = "~label"


def infer_edge_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign each role a column: by `options`, else by column name, else by position."""
    if options.unweighted and options.weight is not None:
        raise table.make_error("`weight` and `unweighted=True` contradict each other. Pass one of them.")
    names = {role: getattr(options, role) for role in EDGE_ROLES} | {"time": options.time or None}
    roles = {role: resolve_column(table, role, name) for role, name in names.items() if name is not None}
    if len(set(roles.values())) < len(roles):
        raise table.make_error(f"{', '.join(f'`{role}`' for role in roles)} must name different columns.")
    for role, candidates in zip(ENDPOINT_ROLES, column_names.find_endpoint_columns(table.names) or (), strict=False):
        _assign_role(table, roles, role, candidates)
    declared = find_ignored_columns(table.names, (*(options.categorical or ()), *(options.text or ())))
    declared -= set(roles.values())
    declared = declared if len(table.columns) - len(declared) >= 2 else set()
    unmasked = table
    table = mask_columns(table, declared)  # a declared feature gets no other role
    for index in find_best_matches(table.names, ["type"]):
        if _is_direction_column(table.columns[index]):
            _assign_role(table, roles, "direction", [index])
    infers_weight = not (options.unweighted or table.triples)
    weight_indices = find_best_matches(_mask_assigned_names(table, roles), column_names.WEIGHT_PATTERNS)
    if infers_weight:
        _assign_role(table, roles, "weight", [i for i in weight_indices if not _is_all_missing(table.columns[i])])
    relation_indices = [index for index, name in enumerate(table.names) if name == GREMLIN_RELATION_NAME]
    relation_indices = relation_indices or find_best_matches(
        _mask_assigned_names(table, roles), column_names.RELATION_PATTERNS
    )
    _assign_role(table, roles, "relation", [i for i in relation_indices if not holds_splits(table.columns[i])])
    graph_indices = find_best_matches(_mask_assigned_names(table, roles), column_names.GRAPH_PATTERNS)
    _assign_role(table, roles, "graph", graph_indices[:1])
    ignored = [] if infers_weight and "weight" in roles else weight_indices
    if table.triples and "relation" not in roles:
        roles["relation"] = _find_unnamed_relation(table, roles, ignored)
    _assign_endpoints_by_position(table, roles, ignored)
    if infers_weight and "weight" not in roles and _is_third_column_weight(table, roles, options):
        roles["weight"] = 2
    if options.unweighted and not ignored and table.names[2:3] == [""] and not holds_splits(table.columns[2]):
        ignored.append(2)
    return ColumnRoles.from_table(unmasked, roles, ignored)


def infer_time_roles(table: Table, index: int | None, features: Sequence[int], options: ReadOptions) -> dict[str, int]:
    """Return the column "time", which is `index` or else one of `features`, and any "time of day" beside a date."""
    if options.time == "":
        return {}
    declared = find_ignored_columns(table.names, (*(options.categorical or ()), *(options.text or ())))
    candidates = [i for i in features if i not in declared and not _is_all_missing(table.columns[i])]
    names = [table.names[i] for i in candidates]
    named = [candidates[i] for pattern in column_names.TIME_PATTERNS for i in find_best_matches(names, [pattern])]
    clocks = [i for i in named if holds_clock_times(table.columns[i])]
    if index is None:
        index = next((i for i in named if i not in clocks and holds_times(table.columns[i])), None)
    if index is None and 3 in candidates and not any(table.names) and holds_timestamps(table.columns[3]):
        index = 3  # as in KONECT's and MovieLens' files
    if index is None:
        return {}
    first = cast_to_text(table.columns[index].drop_nulls().head(1))
    needs_clock = clocks and holds_dates(table.columns[index]) and not first.str.contains(":", literal=True).any()
    return {"time": index, "time of day": clocks[0]} if needs_clock else {"time": index}


def holds_timestamps(column: pl.Series) -> bool:
    sample = cast_to_text(column.head(TIME_SAMPLE_ROW_COUNT))
    return holds_dates(sample) or is_timestamp_column(sample)


def _assign_role(table: Table, roles: dict[str, int], role: str, candidates: list[int]) -> None:
    candidates = [index for index in candidates if index not in roles.values()]
    if candidates and role not in roles:
        if len(candidates) > 1:
            problem = f"{table.format_columns(candidates)} could each be the {role}."
            raise table.make_error(f"{problem} Set `{role}` to a position.")
        roles[role] = candidates[0]


def _find_unnamed_relation(table: Table, roles: dict[str, int], ignored: list[int]) -> int:
    """Of three candidates, choose the one that shares no value with two that share some, else the middle one."""
    missing_count = 3 - len(roles.keys() & ENDPOINT_ROLES)
    candidates = [index for index in range(len(table.columns)) if index not in (*roles.values(), *ignored)]
    candidates = [i for i in candidates if table.names[i]] if any(table.names) else candidates[:missing_count]
    if len(candidates) != missing_count or missing_count == 2:
        problem = f"triples need a relation, and none is named among {table.format_columns()}."
        raise table.make_error(f"{problem} Add it, or set `relation`.")
    if missing_count == 1:
        return candidates[0]
    sample = table.slice_rows(0, RELATION_SAMPLE_ROW_COUNT)
    values = {index: set(cast_to_text(sample.columns[index])) for index in candidates}
    overlaps = [pair for pair in combinations(candidates, 2) if not values[pair[0]].isdisjoint(values[pair[1]])]
    if len(overlaps) == 1:
        return next(index for index in candidates if index not in overlaps[0])
    _, middle, last = candidates
    if len(values[last]) < len(values[middle]):
        raise table.make_error(
            f'cannot tell which column is the relation. Use `relation="{middle + 1}"` for head, relation, tail, '
            f'or `relation="{last + 1}"` for head, tail, relation.'
        )
    return middle


def _assign_endpoints_by_position(table: Table, roles: dict[str, int], ignored: list[int]) -> None:
    missing_roles = [role for role in ENDPOINT_ROLES if role not in roles]
    if not missing_roles:
        return
    candidates = [index for index in range(len(table.columns)) if index not in (*roles.values(), *ignored)]
    node_pairs = [
        pair
        for stem, pair in column_names.find_column_pairs(_mask_assigned_names(table, roles)).items()
        if find_best_matches([stem], column_names.NODE_NOUN_PATTERNS) or pair == (0, 1)
    ]
    if not any(table.names):
        candidates = candidates[: len(missing_roles)]
    elif len(missing_roles) == 2 and {"0", "1"} <= set(table.names):  # pandas' names for unnamed columns
        candidates = [table.names.index("0"), table.names.index("1")]
    elif len(missing_roles) == 2 and node_pairs:
        candidates = list(min(node_pairs))
    elif len(candidates) != len(missing_roles):  # an unnamed column among named ones is a row index too
        row_indices = column_names.find_all_matches(table.names, column_names.ROW_INDEX_PATTERNS)
        candidates = [index for index in candidates if table.names[index] and index not in row_indices]
        if len(candidates) > len(missing_roles) == 2:
            candidates = _find_entity_pair(_mask_assigned_names(table, roles), candidates) or candidates
    if len(candidates) != len(missing_roles):
        hint = "Name them with `source` and `target`."
        if len(table.columns) < 2:
            hint = f"Each row is one cell, such as {table.columns[0][0]!r:.60}. Check `separator` and the quotes."
        raise table.make_error(f"cannot tell the two endpoints of an edge among {table.format_columns()}. {hint}")
    roles.update(zip(missing_roles, candidates, strict=True))


def _find_entity_pair(names: list[str], candidates: list[int]) -> list[int]:
    """Return the two `candidates` that name distinct kinds of entity, or nothing if another may be an endpoint."""
    attributes = column_names.find_all_matches(names, column_names.INTERACTION_ATTRIBUTE_PATTERNS)
    edge_ids = column_names.find_all_matches(names, column_names.EDGE_ID_PATTERNS)
    keys = {i for i in candidates if column_names.KEY_NAME_PATTERN.search(names[i]) and i not in edge_ids}
    pair = column_names.find_user_item_columns(names)
    if pair and set(pair) in (set(candidates).difference(attributes), keys):
        return pair
    leading = candidates[:2]
    is_only_pair = set(pair) == set(leading) if pair else keys == set(leading)
    has_party = column_names.find_all_matches(names, column_names.PARTY_PATTERNS)
    is_distinct = column_names.are_distinct_kinds([names[index] for index in leading])
    return (pair or leading) if is_only_pair and is_distinct and not has_party else []


def _is_third_column_weight(table: Table, roles: dict[str, int], options: ReadOptions) -> bool:
    """An unnamed numeric third column is the weight. Raise `InputError` if it may be something else."""
    if len(table.columns) < 3 or 2 in roles.values() or table.names[2] or not table.columns[2].count():
        return False
    if holds_splits(table.columns[2]):
        return False
    is_numeric = [_has_numbers(column) for column in table.slice_rows(0, 1000).columns[:3]]
    if not is_numeric[2] and (options.source or options.target or options.relation or any(table.names)):
        return False
    if not is_numeric[2] or (is_numeric[:2] == [True, False] and not (options.source or options.target)):
        third_hint = '`weight="3"` for weights' if is_numeric[2] else '`relation="3"` for edge types'
        hint = f'Use `relation="2"` for source, relation, target; {third_hint}; or `unweighted=True` to ignore it.'
        raise table.make_error(f"cannot tell what the third column is. {hint}", 0)
    if table.columns[2].dtype in (pl.String, pl.Int64, pl.Float64) and is_timestamp_column(table.columns[2]):
        hint = 'Use `unweighted=True` to ignore it, or `weight="3"` if it holds weights.'
        raise table.make_error(f"the third column looks like timestamps ({table.columns[2][0]}). {hint}", 0)
    return True


def _has_numbers(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return column.str.contains(NUMBER_PATTERN).any()
    return column.dtype.is_numeric()


def _is_all_missing(column: pl.Series) -> bool:
    """Return whether `column` has rows but no value, as an export leaves a field that does not apply."""
    return len(column) > 0 and not nullify_missing(column.head(1)).count() and not nullify_missing(column).count()


def _is_direction_column(column: pl.Series) -> bool:
    """Return whether `column` is Gephi's `Type` column."""
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return is_text and column.cast(pl.String).str.contains("(?i)^(un)?directed$").all()


def _mask_assigned_names(table: Table, roles: dict[str, int]) -> list[str]:
    return ["" if index in roles.values() else name for index, name in enumerate(table.names)]
