"""Recognizing a table of molecules, and finding its SMILES and id columns. Nothing here needs RDKit."""

from dataclasses import replace

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.options import OptionalName
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_all_matches, find_best_matches
from nodeloom.tables.numbers import nullify_missing
from nodeloom.tables.roles import find_ignored_columns, resolve_column
from nodeloom.tables.table import Table, cast_to_text

# In each list, an earlier pattern takes precedence.
SMILES_PATTERNS = [
    "smiles?",
    "(canonical|canon|can)smiles|smiles(canonical|string)",
    "(isomeric|iso)smiles",
    ".*smiles",
    "smi|mol|molecule|structure|compound|drug",
]
MOLECULE_ID_PATTERNS = [
    *column_names.GRAPH_PATTERNS,
    "id",
    "(mol|molecule|compound|cmpd|drug|ligand)?(chembl|zinc|pubchem)?(id|cid)|molregno",
    "(mol|molecule|compound|cmpd|drug|ligand|iupac)?name|iupac|title",
    "num|number|cas(no|number|rn)?|(standard)?inchi(key)?",
]
ATOM_PATTERN = r"\[[^\]]+\]|Br|Cl|[BCNOPSFIbcnops*]"
SMILES_SYNTAX_PATTERN = rf"^({ATOM_PATTERN})({ATOM_PATTERN}|[-=#$:/\\().%\d<>])*( \|.*)?$"
ASSAY_CODE_PATTERN = r"(?i)^(-?[01]|true|false|yes|no|(in)?active)$"  # `assay1,assay2` are no endpoints
SAMPLE_ROW_COUNT = 1000
MIN_SMILES_FRACTION = 0.25  # of the cells of a column that is named `smiles`; under any other name, three times that
MAX_ENDPOINT_DISTINCT_FRACTION = 0.8  # the endpoints of an edge table repeat
EDGE_OPTIONS = ("source", "target", "weight", "relation", "bipartite", "directed")


def is_smiles_header(names: list[str], options: ReadOptions) -> bool:
    if options.smiles is not None and options.smiles.casefold() in map(str.casefold, names):
        return True
    # A line that was split at the wrong separator is one cell, which may end in `smiles` too.
    patterns = SMILES_PATTERNS[:-1] if len(names) > 1 else SMILES_PATTERNS[:-2]
    return bool(find_best_matches([name for name in names if not set(name) & set(",;|\t")], patterns))


def has_smiles_header(row: list[str], below: list[pl.Series], options: ReadOptions) -> bool:
    """Return whether `row` names a column of SMILES strings in `below`. The word alone may be the id of a node."""
    if options.smiles is not None and is_smiles_header(row, options):
        return True
    table = Table("", [column.alias(name) for name, column in zip(row, below, strict=True)])
    return find_smiles_column(table, ReadOptions()) is not None


def has_smiles_syntax(column: pl.Series, min_fraction: float = MIN_SMILES_FRACTION) -> bool:
    cells = cast_to_text(column.head(SAMPLE_ROW_COUNT)).drop_nulls()
    return len(cells) > 0 and cells.str.contains(SMILES_SYNTAX_PATTERN).sum() >= min_fraction * len(cells)


def find_smiles_column(table: Table, options: ReadOptions) -> int | None:
    """Return the column that `smiles` names, or else the first whose name and cells say that it holds SMILES."""
    if options.smiles is not None:
        is_absent = options.smiles.casefold() not in map(str.casefold, table.names)
        if not (is_absent and isinstance(options.smiles, OptionalName)):
            return resolve_column(table, "smiles", options.smiles)
    ignored = find_ignored_columns(table.names, options.ignore)
    sample = table.slice_rows(0, SAMPLE_ROW_COUNT).columns
    for pattern in SMILES_PATTERNS:
        fraction = MIN_SMILES_FRACTION * (3 if pattern == SMILES_PATTERNS[-1] else 1)
        for index in find_best_matches(table.names, [pattern]):
            if index not in ignored and has_smiles_syntax(sample[index], fraction):
                return index
    named = [index for index in find_best_matches(table.names, SMILES_PATTERNS[:1]) if index not in ignored]
    return next((index for index in named if not sample[index].count()), None)  # so that the error names its blanks


def is_molecule_table(table: Table, options: ReadOptions) -> bool:
    """Return whether each row of `table` is a molecule, rather than an edge that has a SMILES string."""
    if any(getattr(options, name) for name in EDGE_OPTIONS) or find_smiles_column(table, options) is None:
        return False
    names = table.names
    if column_names.find_endpoint_columns(names) or column_names.find_user_item_columns(names[:2]):
        return False
    return len(names) < 2 or not _starts_with_endpoints(table.slice_rows(0, SAMPLE_ROW_COUNT))


def _starts_with_endpoints(table: Table) -> bool:
    """Detect `drug1,drug2`, `smiles,protein`, or two columns of any name that hold the same text ids."""
    names = table.names[:2]
    first, second = (nullify_missing(column).drop_nulls() for column in table.columns[:2])
    if column_names.find_column_pairs(names) or "".join(names).lower() in ("uv", "ij"):
        is_assay = second.str.contains(ASSAY_CODE_PATTERN).all() or second.str.contains(r"^-?\d*\.\d+$").any()
        return not is_assay
    distinct_count = second.n_unique()
    is_repeated = max(first.n_unique(), distinct_count) <= MAX_ENDPOINT_DISTINCT_FRACTION * table.num_rows
    if is_repeated and find_best_matches(names, [*column_names.ITEM_PATTERNS, "target(id|name)"]):
        return True
    if has_smiles_syntax(first) or has_smiles_syntax(second):
        return False
    has_names = second.cast(pl.Float64, strict=False).has_nulls() and not find_all_matches(names, MOLECULE_ID_PATTERNS)
    return has_names and 2 * second.unique().is_in(first.implode()).sum() > max(distinct_count, 3)


def assign_molecule_ids(table: Table, options: ReadOptions) -> Table:
    """Set the id column: the one that `id` names, or else an identifier without blanks or repeats, or row numbers."""
    if options.id is not None and not isinstance(options.id, OptionalName):
        return replace(table, id_column_index=resolve_column(table, "id", options.id))
    candidates = [index for index, name in enumerate(table.names) if name == options.id]
    candidates += list_identifier_columns(table, options)
    for index in [*candidates, *([] if table.names[0] else [0])]:  # pandas writes its index without a name
        column = table.columns[index]
        ids = cast_to_text(column)
        is_unique = not ids.has_nulls() and ids.n_unique() == len(ids)
        is_valid = not ids.is_in(column_names.INVALID_ID_TOKENS).any()
        if is_unique and is_valid and (column.dtype == pl.String or column.dtype.is_integer()):
            return replace(table, id_column_index=index)
    reason = f"{table.format_column(candidates[0])} has blank or repeated values" if candidates else "no id column"
    table = _restore_blank_rows(table)
    row_numbers = pl.int_range(table.num_rows, eager=True).alias("graph")
    notes = (*table.notes, f"{reason}, so the rows are numbered from 0")
    return replace(table, columns=[*table.columns, row_numbers], notes=notes, id_column_index=len(table.columns))


def _restore_blank_rows(table: Table) -> Table:
    """Insert the blank rows that the text reader skipped, since without ids only the order matches the output."""
    if table.lines is None or table.multiline or table.parts or any("among the rows" in note for note in table.notes):
        return table
    lines = pl.int_range(table.lines[0], table.lines[-1] + 1, eager=True)
    is_double_spaced = table.num_rows > 2 and len(lines) >= 2 * table.num_rows - 1
    if is_double_spaced or len(lines) == table.num_rows:
        return table
    rows = lines.replace_strict(table.lines, pl.int_range(table.num_rows, eager=True), default=None)
    return replace(table, columns=[column.gather(rows) for column in table.columns], lines=lines)


def list_identifier_columns(table: Table, options: ReadOptions) -> list[int]:
    """Return the columns that are named like an identifier of a molecule, unless an option gives them another use."""
    used_names = (*options.label_names, *(options.categorical or ()), *(options.text or ()), options.smiles or "")
    used = find_ignored_columns(table.names, tuple(filter(None, used_names)))
    ranked = (index for pattern in MOLECULE_ID_PATTERNS for index in find_best_matches(table.names, [pattern]))
    return [index for index in dict.fromkeys(ranked) if index not in used]
