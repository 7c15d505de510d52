"""`ColumnRoles`: which columns of a table have a role, which are features, and which are unused."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.config.options import LABEL_OPTIONS, OptionalName, Texts
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.column_names import (
    NON_FEATURE_PATTERNS,
    find_all_matches,
    find_endpoint_columns,
    strip_type_suffix,
)
from nodeloom.tables.labels import find_missing_labels
from nodeloom.tables.numbers import nullify_missing
from nodeloom.tables.table import Table, create_null_column

NUMBER_PATTERN = r"[+-]?(?:[\d.]+(?:[eE][+-]?\d+)?|nan)"
# A vector as pandas writes it to CSV. It needs three numbers, since two may be a range.
VECTOR_PATTERN = rf"^\[\s*{NUMBER_PATTERN}(?:[,\s]+{NUMBER_PATTERN}){{2,}}\s*\]$"
COMMA_VECTOR_PATTERN = rf"^{NUMBER_PATTERN}(?:, ?{NUMBER_PATTERN})+$"
# One number with thousands separators, as in 1,234,567.5 or 12,34,567, or with a decimal comma, as in 1.234,5.
COMMA_NUMBER_PATTERN = r"^[+-]?([1-9]\d{0,2}(,\d\d\d?)*,\d{3}(\.\d*)?|(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][+-]?\d+)?)$"
VECTOR_SAMPLE_SIZE = 100


class ColumnInfo(NamedTuple):
    table: str
    name: str  # for an unnamed column, its position from 1
    role: str | None  # "feature" for a feature, None if unused


@dataclass(frozen=True)
class ColumnRoles:
    indices: dict[str, int]  # by role
    features: tuple[int, ...] = ()
    missing_labels: Texts = ()  # the `missing_label` option
    is_regression_explicit: bool = False  # the `regression` option

    @classmethod
    def from_table(cls, table: Table, indices: dict[str, int], ignored: Iterable[int] = ()) -> Self:
        """Make the other columns features, except those named like a role, which could leak the target."""
        names = table.names
        excluded = {*indices.values(), *ignored, *find_all_matches(names, NON_FEATURE_PATTERNS)}
        excluded |= {index for index, name in enumerate(names) if name.endswith(":IGNORE")}  # in Neo4j's files
        if not names[0] and all(names[1:2]):  # the row index that pandas and R write
            excluded.add(0)
        excluded |= {index for index, column in enumerate(table.columns) if not column.name and not column.count()}
        return cls(indices, tuple(index for index in range(len(names)) if index not in excluded))

    def assign(self, role: str, index: int, table: Table) -> Self:
        """Return the roles with the column `index` as `role`, and no longer a feature."""
        if taken := [other for other, position in self.indices.items() if position == index and other != role]:
            raise table.make_error(f"{table.format_column(index)} cannot be both the {taken[0]} and the {role}.")
        features = tuple(feature for feature in self.features if feature != index)
        return replace(self, indices=self.indices | {role: index}, features=features)

    def list_columns(self, table_name: str, table: Table) -> tuple[ColumnInfo, ...]:
        roles = dict.fromkeys(self.features, "feature") | {index: role for role, index in self.indices.items()}
        return tuple(ColumnInfo(table_name, name or str(i + 1), roles.get(i)) for i, name in enumerate(table.names))

    def describe(self, table: Table, prefix: str = "") -> list[str]:
        """Return one message each for the roles (after `prefix`), any features and any unused columns."""
        by_position = sorted(self.indices.items(), key=lambda item: item[1])
        roles = [role if table.names[i] == role else f"{role} = {table.format_column(i)}" for role, i in by_position]
        unused = sorted(set(range(len(table.columns))) - {*self.indices.values(), *self.features})
        messages = [f"{prefix}columns: {', '.join(roles)}"]
        if "label" in self.indices:
            markers = find_missing_labels(table.columns[self.indices["label"]], self.missing_labels)
            messages += [f"missing labels: {format_name_list(list(map(repr, markers)))}"] if len(markers) else []
        groups = {"features": self.features, "unused": unused}
        return messages + [f"{name}: {table.format_columns(indices)}" for name, indices in groups.items() if indices]

    def build_feature_table(self, table: Table) -> Table:
        """Return the feature columns under unique names, by which a model finds them in another table."""
        name_counts = Counter[str]()
        columns = []
        for index in self.features:
            feature = table.columns[index]
            for column in expand_vector_column(feature.alias(feature.name or f"column {index + 1}")):
                name_counts[column.name] += 1
                count = name_counts[column.name]
                columns.append(column if count == 1 else column.alias(f"{column.name} ({count})"))
        return replace(table, columns=columns)


def find_named_columns(table: Table, name: str) -> list[int]:
    """Return the columns that an option names: by name in any letter case, or by position from 1."""
    return (
        [index for index, other in enumerate(table.names) if other == name]
        or [index for index, other in enumerate(table.names) if other.casefold() == name.casefold()]
        or [index for index, other in enumerate(table.names) if strip_type_suffix(other).casefold() == name.casefold()]
        or [index for index in range(len(table.columns)) if str(index + 1) == name]
    )


def resolve_column(table: Table, role: str, name: str) -> int:
    """Return the only column that the option `role` names."""
    matches = find_named_columns(table, name)
    if len(matches) != 1:
        problem = f"`{role}` {name!r} names {'several columns' if matches else 'no column'}."
        raise table.make_error(f"{problem} Give a name or a position from 1 among {table.format_columns()}.")
    return matches[0]


def drop_absent_options(options: ReadOptions, tables: Mapping[str, Table]) -> ReadOptions:
    """Drop each `OptionalName` in `label` and `time` that is neither a column nor `name.column` among `tables`."""

    def is_kept(name: str) -> bool:
        matches = (find_named_columns(table, name.removeprefix(f"{key}.")) for key, table in tables.items())
        return not isinstance(name, OptionalName) or any(matches)

    labels = tuple(filter(is_kept, options.label_names))
    if options.label and not labels:
        options = options.drop_label_options()
    return replace(options, label=labels, time=options.time if is_kept(options.time or "") else None)


def find_ignored_columns(names: Sequence[str], ignore: Texts | None) -> set[int]:
    """Return the indices of the `names` that `ignore` lists, exactly or else in any letter case."""
    names = [name or str(position) for position, name in enumerate(names, 1)]
    indices = set()
    for ignored in ignore or ():
        exact = [index for index, name in enumerate(names) if name == ignored]
        indices.update(exact or [index for index, name in enumerate(names) if name.casefold() == ignored.casefold()])
    return indices


def mask_columns(table: Table, indices: Iterable[int]) -> Table:
    """Make columns unnamed and blank, so that they get no role and the others keep their indices."""
    columns = list(table.columns)
    for index in indices:
        columns[index] = create_null_column("", table.num_rows)
    return replace(table, columns=columns)


def mask_ignored_columns(table: Table, ignore: Texts | None, required: Container[int]) -> Table:
    return mask_columns(table, [index for index in find_ignored_columns(table.names, ignore) if index not in required])


def mask_ignored_edge_columns(edges: Table, options: ReadOptions) -> Table:
    """Keep the endpoints, since a name such as `target` may be meant for the node table."""
    if not options.ignore:
        return edges
    candidates = find_endpoint_columns(edges.names) or (([], []) if any(edges.names) else ([0], [1]))
    pairs = zip(candidates, (options.source, options.target), strict=True)
    return mask_ignored_columns(edges, options.ignore, [i for indices, name in pairs if name is None for i in indices])


def check_column_options(columns: Sequence[ColumnInfo], options: ReadOptions) -> None:
    """Raise `InputError` if an option that names or describes columns has had no effect on `columns`, of all tables."""
    is_edges_only = all(item.table == "edges" for item in columns)
    has_label = any(str(item.role).endswith("label") for item in columns)
    names = ["label_time"] if has_label else list(LABEL_OPTIONS)
    if is_edges_only and (unused := options.format_explicit_options(names)):
        hint = "Pass that table as `nodes`, or name a column of the edges with `label`."
        raise InputError(f"{unused[0]} describes a column of the node table. {hint}")
    for name in options.ignore or ():
        matches = match_column_infos(columns, name)
        if isinstance(name, OptionalName) or any(column.role is None for column in matches):
            continue
        if matches:
            problem = f"`ignore` {name!r} names the {matches[0].role} column of the {matches[0].table}"
            raise InputError(f"{problem}, which the graph is built from. Omit it.")
        listed = format_name_list([repr(column.name) for column in columns if column.role in ("feature", None)])
        raise InputError(
            f"`ignore` {name!r} names no column. Name one column at a time{listed and f', among {listed}'}."
        )
    _check_column_kinds(columns, options)


def _check_column_kinds(columns: Sequence[ColumnInfo], options: ReadOptions) -> None:
    features = [column for column in columns if column.role == "feature"]
    kinds: dict[ColumnInfo, str] = {}
    for kind in "categorical", "text":
        for name in getattr(options, kind) or ():
            matches = match_column_infos(features, name)
            if not matches and not isinstance(name, OptionalName):
                listed = format_name_list([repr(column.name) for column in features]) or "none"
                raise InputError(f"`{kind}` {name!r} names no feature column. The features are: {listed}.")
            if any(kinds.setdefault(column, kind) != kind for column in matches):
                raise InputError(f"`categorical` and `text` both name {name!r}. Keep one of them.")


def match_column_infos(columns: Sequence[ColumnInfo], name: str) -> list[ColumnInfo]:
    """Return the `columns` that `name` means, as `column` or, in a typed graph, as `type.column`."""
    return [
        column
        for column in columns
        if name.casefold() in (column.name.casefold(), f"{column.table.partition('.')[2]}.{column.name}".casefold())
    ]


def split_comma_cells(column: pl.Series) -> list[pl.Series]:
    """Return one text column per component, or none unless each cell lists the same number of numbers."""
    text = nullify_missing(column)
    lists = text.str.split(",")
    widths = lists.list.len().drop_nulls().unique()
    if len(widths) != 1 or not text.str.contains(COMMA_VECTOR_PATTERN).all():
        return []
    return _unnest_lists(lists, widths[0])


def expand_vector_column(column: pl.Series) -> list[pl.Series]:
    """Return one column per component if the cells are numeric vectors of equal length, and otherwise `[column]`."""
    is_text = column.dtype == pl.String
    first = str(column.first(ignore_nulls=True)) if is_text else ""
    has_commas = "," in first or (is_text and column.head(VECTOR_SAMPLE_SIZE).str.contains(",", literal=True).any())
    if has_commas and not first.startswith("["):
        is_number = nullify_missing(column).str.contains(COMMA_NUMBER_PATTERN).all()
        return [column] if is_number else split_comma_cells(column) or [column]
    lists = column
    if first.startswith("[") and column.str.contains(VECTOR_PATTERN).all():
        lists = column.str.extract_all(NUMBER_PATTERN).cast(pl.List(pl.Float64), strict=False)
    elif isinstance(column.dtype, pl.Array):
        lists = column.arr.to_list()
    if not isinstance(lists.dtype, pl.List) or not (lists.dtype.inner.is_numeric() or lists.dtype.inner == pl.Boolean):
        return [column]
    widths = lists.list.len().drop_nulls().unique()
    if len(widths) != 1 or widths[0] < (1 if lists.dtype.inner.is_float() else 2):
        return [column]
    return _unnest_lists(lists, widths[0])


def _unnest_lists(lists: pl.Series, width: int) -> list[pl.Series]:
    vectors = lists.list.to_array(width).arr.to_struct([f"{lists.name}_{index}" for index in range(width)])
    return vectors.struct.unnest().get_columns()
