"""Finding the split of an edge table by its values, since files name that column in many ways."""

import polars as pl

from nodeloom.tables import column_names
from nodeloom.tables.column_names import SPLIT_VALUE_PATTERNS, find_all_matches, find_best_matches
from nodeloom.tables.node_roles import normalize_split_names, parse_split
from nodeloom.tables.numbers import nullify_missing
from nodeloom.tables.roles import ColumnRoles
from nodeloom.tables.table import Table, normalize_labels

NEGATIVE_SUBSET_PATTERN = r"(?i)neg(ative)?s?([ _-]?edges?)?$"  # as in `test_neg`
BINARY_VALUES = ["0", "1", "true", "false"]
SAMPLE_ROW_COUNT = 100


def holds_splits(column: pl.Series) -> bool:
    """Return whether every value names a subset, and some rows are `train` or blank, unlike in `dev` and `test`."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return False
    if normalize_split_names(nullify_missing(column.head(SAMPLE_ROW_COUNT)).drop_nulls()).has_nulls():
        return False
    values = nullify_missing(column.unique())
    subsets = normalize_split_names(values.drop_nulls())
    return len(subsets) > 0 and not subsets.has_nulls() and ("train" in subsets or values.has_nulls())


def read_row_splits(table: Table) -> tuple[pl.Series, pl.Series] | None:
    """Return "train", "val", "test" or null for each row and the mask of those marked as negatives, or None."""
    named = find_all_matches(table.names, column_names.SPLIT_PATTERNS)
    for index in [*named, *(index for index in range(len(table.columns)) if index not in named)]:
        if index not in named and not holds_splits(table.columns[index]):
            continue
        text = nullify_missing(table.columns[index])
        values = text.drop_nulls().unique()
        if normalize_split_names(values).count():
            splits = parse_split(table, ColumnRoles({"split": index}))
            assert splits is not None
            return splits, text.is_in(values.filter(values.str.contains(NEGATIVE_SUBSET_PATTERN)).implode())
        if len(values) > 1 and normalize_labels(values).is_in([*BINARY_VALUES, "2", "3"]).all():
            problem = f"the split ({table.format_column(index)}) holds codes, and it is unclear which are held out."
            raise table.make_error(f"{problem} Write train, val or test, or leave the column out with `ignore`.")
    splits = _read_split_masks(table)
    return None if splits is None else (splits, pl.repeat(False, len(splits), eager=True))


def _read_split_masks(table: Table) -> pl.Series | None:
    """Read columns such as `test_mask`, and binary ones that are simply named `test`."""
    masks: dict[str, int] = {}
    for name, pattern in SPLIT_VALUE_PATTERNS.items():
        role = f"{name} mask"
        indices = find_best_matches(table.names, column_names.MASK_PATTERNS[role])
        indices += [index for index in find_all_matches(table.names, [pattern]) if _is_binary(table.columns[index])]
        masks |= {role: indices[0]} if indices else {}
    splits = parse_split(table, ColumnRoles(masks))
    return splits.fill_null("test") if splits is not None and list(masks) == ["train mask"] else splits


def _is_binary(column: pl.Series) -> bool:
    values = normalize_labels(column).drop_nulls().unique()
    return len(values) == 2 and values.is_in(BINARY_VALUES).all()
