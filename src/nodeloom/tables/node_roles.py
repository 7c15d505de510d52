"""Inferring the id, label, target, split and graph columns of a node table, and parsing the split."""

import re
from dataclasses import replace
from typing import cast

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.options import OptionalName
from nodeloom.tables import column_names
from nodeloom.tables.column_names import LABEL_PATTERNS, TARGET_PATTERNS, find_all_matches, find_best_matches
from nodeloom.tables.labels import (
    SENTINEL_PATTERN,
    has_class_codes,
    has_few_integers,
    is_named_target,
    parse_labels,
    parse_targets,
    resembles_measurements,
)
from nodeloom.tables.numbers import nullify_missing, parse_numbers
from nodeloom.tables.roles import ColumnRoles, mask_ignored_columns, resolve_column
from nodeloom.tables.table import Table, cast_to_text, find_first_true

TARGET_ROLE_PATTERN = re.compile(r"(label|target)( \d+)?")  # several targets are numbered from the second on


def apply_id_option(nodes: Table, options: ReadOptions) -> Table:
    if options.id is None or not nodes.columns:
        return nodes
    return replace(nodes, id_column_index=resolve_column(nodes, "id", options.id))


def find_named_id_columns(table: Table, role: str) -> list[int]:
    """Return the column that the `id` option names, or else those whose names fit `role` ("id" or "graph")."""
    if table.id_column_index is not None:
        return [table.id_column_index]
    graph_patterns = column_names.GRAPH_PATTERNS if role == "graph" else []
    return find_best_matches(table.names, graph_patterns + column_names.ID_PATTERNS)


def find_id_column(table: Table, role: str = "id") -> int:
    """Return the named id column, or else the first non-empty column that has no other role."""
    if matches := find_named_id_columns(table, role):
        if len(matches) > 1:
            raise table.make_error(f"{table.format_columns(matches)} could each be the {role}. {format_id_hint(role)}")
        return matches[0]
    role_indices = find_all_matches(table.names, column_names.NODE_ROLE_PATTERNS)
    for index, column in enumerate(table.columns):
        if column.count() and (index not in role_indices or _is_name_column(table, column)):
            return index
    raise table.make_error(f"none of {table.format_columns()} names the rows. Add a column named {role}.")


def format_id_hint(role: str) -> str:
    return f"Give the name {role} to the column of {role}s and to no other{', or set `id`' if role == 'id' else ''}."


def infer_node_roles(table: Table, options: ReadOptions, id_role: str = "id") -> ColumnRoles:
    """Assign each role a column. Only the options and the id column can raise an error: the cells are parsed lazily."""
    roles = {id_role: find_id_column(table, id_role)}
    if id_role == "graph" and options.smiles is not None:
        roles["smiles"] = resolve_column(table, "smiles", options.smiles)
    if (name := options.label_time) is not None and _is_required_or_present(table, name):
        index = resolve_column(table, "label_time", name)
        if index in roles.values():
            raise table.make_error(f"`label_time` {name!r} names the column of ids. Name a column of times.")
        roles["label_time"] = index
    return infer_label_roles(table, options, roles, {"graph": column_names.GRAPH_PATTERNS})


def infer_label_roles(
    table: Table, options: ReadOptions, roles: dict[str, int], other_patterns: dict[str, list[str]] | None = None
) -> ColumnRoles:
    """Add the labels, the split and the roles of `other_patterns` to the `roles` of a node, edge or graph table."""
    requested = _resolve_label_columns(table, options, roles)
    table = mask_ignored_columns(table, options.ignore, [*roles.values(), *requested])
    names = table.names
    y_patterns = [] if find_best_matches(names, ["x"]) else ["y"]  # beside x, y is a coordinate
    target_indices = _rank_matches(names, [*LABEL_PATTERNS, *TARGET_PATTERNS, *y_patterns])
    split_indices = _rank_matches(names, column_names.SPLIT_PATTERNS)
    for index in find_all_matches(names, column_names.AMBIGUOUS_SPLIT_PATTERNS):
        splits, is_unknown = _parse_split_names(table.columns[index])
        if "train" in splits and not is_unknown.any():
            split_indices.append(index)
    mask_patterns = column_names.MASK_PATTERNS.items()
    masks = [(role, index) for role, patterns in mask_patterns for index in find_best_matches(names, patterns)]

    named = [index for index in target_indices if index not in roles.values()]
    candidates = _assign_target_roles(table, requested[:1], named, options)
    for number, index in enumerate(requested[1:], 2):
        candidates += [(f"{role} {number}", index) for role, _ in _assign_target_roles(table, [index], [], options)]
    candidates += [("split", index) for index in split_indices] or masks
    for role, patterns in (other_patterns or {}).items():
        candidates += [(role, index) for index in find_best_matches(names, patterns)]
    roles = dict(roles)
    for role, index in candidates:
        if index not in roles.values():
            roles.setdefault(role, index)
    inferred = ColumnRoles.from_table(table, roles, [*target_indices, *split_indices, *(index for _, index in masks)])
    return replace(inferred, missing_labels=options.missing_label or (), is_regression_explicit=options.regression)


def list_target_columns(roles: ColumnRoles) -> list[int]:
    """Return the column of each target, in the order of the `label` option."""
    first = [roles.indices[role] for role in ("label", "target") if role in roles.indices][:1]
    return first + [
        index for role, index in roles.indices.items() if " " in role and TARGET_ROLE_PATTERN.fullmatch(role)
    ]


def select_label_role(roles: ColumnRoles, position: int) -> ColumnRoles:
    """Return `roles` with only the target at `position` (from 0) of the `label` option. The others stay unused."""
    number = f" {position + 1}" if position else ""
    selected = {role: roles.indices[role + number] for role in ("label", "target") if role + number in roles.indices}
    others = {role: index for role, index in roles.indices.items() if not TARGET_ROLE_PATTERN.fullmatch(role)}
    return replace(roles, indices=others | selected)


def _is_required_or_present(table: Table, name: str) -> bool:
    return not isinstance(name, OptionalName) or name.casefold() in map(str.casefold, table.names)


def _resolve_label_columns(table: Table, options: ReadOptions, roles: dict[str, int]) -> list[int]:
    indices: list[int] = []
    for name in options.label_names:
        index = resolve_column(table, "label", name)
        if index in indices:
            raise table.make_error(f"`label` names {table.format_column(index)} twice. Name each column once.")
        for role in (role for role, other in roles.items() if other == index):
            column = "column of ids" if role in ("id", "graph") else f"{role} column"
            raise table.make_error(f"`label` {name!r} names the {column}. Name the column to predict.")
        indices.append(index)
    return indices


def parse_split(table: Table, roles: ColumnRoles) -> pl.Series | None:
    """Return "train", "val", "test" or null for each row, from a split column or from PyG's boolean masks."""
    if (index := roles.indices.get("split")) is not None:
        splits, is_unknown = _parse_split_names(table.columns[index])
        if (row := find_first_true(is_unknown)) is not None:
            problem = f"the split ({table.format_column(index)}) is {table.columns[index][row]!r}."
            raise table.make_error(f"{problem} Write train, val or test, or leave it blank.", row)
        return splits
    indices = {role: roles.indices[role] for role in column_names.MASK_PATTERNS if role in roles.indices}
    if not indices:
        return None
    masks = {
        role.removesuffix(" mask"): pl.Series(parse_numbers(table, table.columns[index]).get_values() > 0)
        for role, index in indices.items()
    }
    if (row := find_first_true(pl.DataFrame(masks).sum_horizontal() > 1)) is not None:
        raise table.make_error(f"more than one of {table.format_columns([*indices.values()])} is true. Keep one.", row)
    return _convert_masks_to_names(masks)


def _parse_split_names(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the split of each row, and the mask of the rows whose value is not recognized."""
    text = nullify_missing(column)
    values = text.drop_nulls().unique()
    splits = text.replace_strict(values, normalize_split_names(values), default=None, return_dtype=pl.String)
    splits = splits.alias("split")
    return splits, splits.is_null() & ~text.str.contains(r"(?i)^(unlabell?ed|unused|unassigned)$").fill_null(True)


def normalize_split_names(values: pl.Series) -> pl.Series:
    """Return "train", "val", "test" or null for each of `values`, which may be names such as `holdout`."""
    patterns = column_names.SPLIT_CELL_PATTERNS
    return _convert_masks_to_names({name: values.str.contains(pattern) for name, pattern in patterns.items()})


def _convert_masks_to_names(masks: dict[str, pl.Series]) -> pl.Series:
    return pl.DataFrame(masks).select(split=pl.coalesce(pl.when(name).then(pl.lit(name)) for name in masks))["split"]


def _rank_matches(names: list[str], patterns: list[str]) -> list[int]:
    return [index for pattern in patterns for index in find_best_matches(names, [pattern])]


def _assign_target_roles(
    table: Table, requested: list[int], named: list[int], options: ReadOptions
) -> list[tuple[str, int]]:
    """Return the role and index of each column that may be predicted: the `requested` one, or else the `named` ones."""
    indices = requested or [index for index in named if not _is_display_name(table, table.columns[index])]
    if options.regression:
        targets = [index for index in indices if is_named_target(table.columns[index])]
        return [("target", index) for index in targets or indices or named]
    if options.classification:
        return [("label", index) for index in indices or named]
    candidates: list[tuple[str, int]] = []
    for index in indices:
        has_label = any(role == "label" for role, _ in candidates)
        labels = parse_labels(table.columns[index], options.missing_label or ())
        is_codes = not has_label and is_named_target(labels) and has_class_codes(labels)
        is_codes |= table.columns[index].dtype == pl.Enum
        candidates.append(("label" if is_codes else _infer_target_role(table, labels), index))
    return candidates


def _infer_target_role(table: Table, labels: pl.Series) -> str:
    """Return "label" for a column of classes, and "target" for one of values to regress."""
    if is_named_target(labels):  # also a usual name for a column of class names
        return "label" if _is_words(labels.filter(~labels.str.contains(SENTINEL_PATTERN))) else "target"
    is_named_label = find_best_matches([labels.name], LABEL_PATTERNS)
    if is_named_label and not _is_mostly_unique(labels.drop_nulls()):
        return "label"
    parsed = parse_targets(table, labels, ())
    if is_named_label and not parsed.is_fractional and (has_few_integers(parsed) or not _is_mostly_unique(labels)):
        return "label"
    return "target" if parsed.is_continuous or resembles_measurements(labels) else "label"


def _is_words(column: pl.Series) -> bool:
    words = nullify_missing(column).drop_nulls()
    return len(words) > 0 and words.str.contains(r"^\p{L}").all()


def _is_name_column(table: Table, column: pl.Series) -> bool:
    return _is_display_name(table, column) or (_is_words(column) and _is_mostly_unique(column))


def _is_display_name(table: Table, column: pl.Series) -> bool:
    """Gephi's `Label` is the text drawn beside a node, not a class."""
    is_named_label = bool(find_best_matches([column.name], LABEL_PATTERNS))
    if not is_named_label or not _is_mostly_unique(column):
        return False
    parsed = parse_targets(table, column, ())
    has_repeats = column.drop_nulls().is_duplicated().any()
    is_codes = not parsed.error and has_few_integers(parsed) and has_repeats and column.name != "Label"
    return not parsed.is_fractional and not is_codes


def _is_mostly_unique(column: pl.Series) -> bool:
    """Return whether nearly every row has a distinct value, in a column too long for that to happen by chance."""
    is_gephi_label = column.name == "Label"
    if len(column) < (3 if is_gephi_label else 10):
        return False
    if column.dtype == pl.String and not is_gephi_label and cast(int, column.approx_n_unique()) < column.count() / 2:
        return False  # avoids the exact count
    text = cast_to_text(column).drop_nulls()
    row_count = len(text) if is_gephi_label and len(text) >= 10 else len(column)  # Gephi may label only some nodes
    return text.n_unique() > 0.8 * row_count and 10 * text.str.contains("|", literal=True).sum() < row_count
