"""A whole graph as tables, and joining tables by id, with a diagnosis of the ids that do not match."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.runtime.formatting import format_name_list, format_nonzero_count
from nodeloom.runtime.resources import require_memory
from nodeloom.tables import column_names
from nodeloom.tables.ids import (
    MAX_MANUAL_ID_COUNT,
    IndexArray,
    check_scientific_notation,
    concat_ids,
    factorize_values,
    read_id_column,
)
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.node_roles import find_id_column, find_named_id_columns, format_id_hint
from nodeloom.tables.table import EXAMPLE_COUNT, Table, cast_to_text, describe_examples, find_first_true, pad_column

MIN_JOINED_FRACTION = 0.1  # of the smaller side, so that a table of a few labeled nodes passes
MIN_OFF_BY_ONE_ID_COUNT = 5  # fewer ids may be off by one by chance
SAMPLE_ROW_COUNT = 1000


def reindex_by_node_table(
    nodes: Table, edge_origin: str, ids: pl.Series, endpoints: list[IndexArray]
) -> tuple[pl.Series, list[IndexArray], list[str]]:
    """Return `ids` and `endpoints` in the order of `nodes`, and notes on the ids that only one table has."""
    if not nodes.num_rows:
        raise nodes.make_error("there are no nodes. List one id per row, or omit `nodes`.")
    listed_ids = read_id_column(nodes, find_id_column(nodes), "id")
    ids, indices = factorize_values(concat_ids([listed_ids, ids]))
    check_unique_ids(nodes, listed_ids, indices[: nodes.num_rows], "id")
    check_scientific_notation(nodes, ids)
    new_indices = indices[nodes.num_rows :]
    in_edges = np.zeros(len(ids), np.bool_)
    in_edges[new_indices] = True
    isolated_ids, unlisted_ids = find_unmatched_ids(nodes, ids, in_edges, edge_origin, "id")
    notes = describe_examples(isolated_ids, "node", "found in no edge") if nodes.origin != edge_origin else []
    notes += describe_examples(unlisted_ids, "node", "found only in the edges")
    return ids, [new_indices[old_indices] for old_indices in endpoints], notes


def check_unique_ids(table: Table, ids: pl.Series, indices: IndexArray, role: str) -> None:
    """Raise `InputError` for a repeated id. `indices` is the result of `factorize_values(ids)`."""
    if (row := find_first_true(pl.Series(indices != np.arange(len(indices))))) is None:
        return
    hint = "List each once"
    if not find_named_id_columns(table, role):
        alternative = "set `id`" if role == "id" else f"name a column {role}"
        hint += f", or {alternative} if the {role}s are not in {table.format_column(find_id_column(table, role))}"
    elif role == "id" and column_names.find_best_matches(table.names, column_names.GRAPH_PATTERNS):
        hint += ", or add a graph column to the edge table if ids restart in each graph"
    first_location = table.format_location(int(indices[row]))
    raise table.make_error(f"the {role} {ids[row]!r} is already on {first_location}. {hint}.", row)


def merge_repeated_rows(
    table: Table, matrix: FeatureMatrix | None = None, role: str = "id"
) -> tuple[Table, FeatureMatrix | None]:
    """Drop the rows that repeat an earlier one in every column but a row index, and in their row of `matrix`."""
    if table.num_rows < 2:
        return table, matrix
    id_index = find_id_column(table, role)
    ids = table.columns[id_index]
    if ids.dtype == pl.Object or _has_distinct_hashes(ids):
        return table, matrix
    row_index_columns = set(column_names.find_all_matches(table.names, column_names.ROW_INDEX_PATTERNS))
    if not table.names[0] and all(table.names[1:2]):
        row_index_columns.add(0)
    compared = [column for i, column in enumerate(table.columns) if i == id_index or i not in row_index_columns]
    cells = {str(i): cast_to_text(column) if column.dtype == pl.Object else column for i, column in enumerate(compared)}
    rows = pl.DataFrame(cells).with_row_index("row")
    first_rows = rows.select(pl.col("row").first().over(list(cells))).to_series().to_numpy()
    is_first = first_rows == np.arange(table.num_rows)
    if is_first.all():
        return table, matrix
    if matrix is not None and matrix.values.shape[0] == table.num_rows:
        repeats = np.flatnonzero(~is_first)
        actual, expected = (matrix.values[indices] for indices in (repeats, first_rows[repeats]))
        actual, expected = (part.toarray() if hasattr(part, "toarray") else part for part in (actual, expected))
        if not np.array_equal(actual, expected, equal_nan=True):
            return table, matrix  # the repeated id is reported later
        matrix = replace(matrix, values=matrix.values[np.flatnonzero(is_first)])
    notes = describe_examples(ids.filter(~is_first), f"repeated {'node' if role == 'id' else role} row", "merged")
    columns = [column.filter(is_first) for column in table.columns]
    lines = None if table.lines is None else table.lines.filter(is_first)
    return replace(table, columns=columns, lines=lines, notes=(*table.notes, *notes)), matrix


def _has_distinct_hashes(ids: pl.Series) -> bool:
    """Sorting the hashes is faster than counting the distinct ids."""
    return bool(np.diff(np.sort(ids.hash().to_numpy())).all())


def find_unmatched_ids(
    table: Table, ids: pl.Series, in_other: NDArray[np.bool_], other_origin: str, role: str
) -> tuple[pl.Series, pl.Series]:
    """Return the ids that only `table` has, and those that only the other has. `ids` starts with those of `table`."""
    row_count = table.num_rows
    only_table = ids.filter(~in_other)
    only_other = ids.slice(row_count)
    joined_count = row_count - len(only_table)
    has_failed = joined_count < MIN_JOINED_FRACTION * min(row_count, len(ids) - len(only_table))
    if (has_failed and table.id_column_index is None) or (any(table.names) and not find_named_id_columns(table, role)):
        _check_ambiguous_id_column(table, ids.filter(in_other).cast(pl.String), other_origin, role)
    if has_failed:
        raise table.make_error(
            f"{joined_count:,} of its {row_count:,} {role}s occur in {other_origin}. It has "
            f"{only_table.head(EXAMPLE_COUNT).to_list()}, where that has {only_other.head(EXAMPLE_COUNT).to_list()}. "
            f"Spell the {role}s alike in both, in a column named {role}{' or set by `id`' if role == 'id' else ''}."
        )
    if len(only_other) == 1 and _is_off_by_one(ids.head(row_count), only_table, str(only_other[0])):
        raise table.make_error(
            f"its {role}s seem to be off by one from those in {other_origin}, as one counts from 0 and the other from "
            f"1. Number both alike, or add a row for {only_other[0]!r} if they are correct."
        )
    return only_table, only_other


def _check_ambiguous_id_column(table: Table, other_ids: pl.Series, other_origin: str, role: str) -> None:
    """A row index matches numeric ids as well as the real id column does, but gives each node the wrong row."""
    id_index = find_id_column(table, role)
    role_indices = column_names.find_all_matches(table.names, column_names.NODE_ROLE_PATTERNS)
    sample = [cast_to_text(column) for column in table.slice_rows(0, SAMPLE_ROW_COUNT).columns]
    candidates = [i for i, column in enumerate(sample) if i not in role_indices and not column.equals(sample[id_index])]
    candidates = [index for index in candidates if sample[index].drop_nulls().n_unique() == len(sample[index])]
    is_match = pl.concat([sample[index].alias("") for index in (id_index, *candidates)]).is_in(other_ids.implode())
    id_fraction, *fractions = is_match.fill_null(False).to_numpy().reshape(1 + len(candidates), -1).mean(axis=1)
    for index, fraction in zip(candidates, fractions, strict=True):
        if fraction >= max(id_fraction, 0.5):
            problem = f"matches {other_origin} at least as well as {table.format_column(id_index)} does."
            raise table.make_error(f"{table.format_column(index)} {problem} {format_id_hint(role)}")


def _is_off_by_one(listed_ids: pl.Series, only_table: pl.Series, unlisted_id: str) -> bool:
    """Return whether the table lists 0 to n - 1 where the other has n but not 0, or 1 to n where it has 0 but not n."""
    count = len(listed_ids)
    integers = listed_ids.cast(pl.Int64, strict=False)
    if count < MIN_OFF_BY_ONE_ID_COUNT or integers.has_nulls() or unlisted_id not in ("0", str(count)):
        return False
    if unlisted_id == "0":
        return (integers.min(), integers.max()) == (1, count) and str(count) in only_table.cast(pl.String)
    return (integers.min(), integers.max()) == (0, count - 1) and "0" in only_table.cast(pl.String)


def diagnose_suspicious_names(names: pl.Series, noun: str) -> Diagnostics:
    """Warn of names that were rounded, may be missing values, or are near-duplicates of other names."""
    if names.dtype != pl.String or len(names) > MAX_MANUAL_ID_COUNT:
        return ()
    rounded_names = names.filter(names.str.contains(r"^\d\.\d+E\+\d\d$"))
    messages = describe_examples(rounded_names, noun, "rounded by a spreadsheet, which may merge several")
    missing_tokens = names.filter(names.is_in(column_names.MISSING_ID_TOKENS))
    messages += describe_examples(missing_tokens, noun, "kept that may stand for a missing value")
    # Near-duplicates differ only by Unicode form, case, whitespace, an outer list separator or a trailing `.0`.
    folded = names.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s|\.0?$", "").str.strip_chars(",;|")
    is_duplicate = folded.is_duplicated()
    if (row := find_first_true(is_duplicate)) is not None:
        examples = " and ".join(map(ascii, names.filter(folded == folded[row]).head(2)))
        suffix = f"spelled nearly alike kept apart, such as {examples}"
        messages += format_nonzero_count(int(is_duplicate.sum()), noun, suffix)
    return tuple(Diagnostic("input", message, is_warning=True) for message in messages)


BYTES_PER_DECLARED_NODE = 150  # the text, hash and row of an id, at the peak of reading


class GraphTables(NamedTuple):
    edges: Table
    nodes: Table | None = None
    graphs: Table | None = None
    matrix: FeatureMatrix | None = None

    @classmethod
    def from_molecule_table(cls, table: Table) -> Self:
        return cls(Table(table.origin, []), graphs=table)

    @property
    def molecules(self) -> Table | None:
        """The graph table, if there is no other: its SMILES strings give the nodes and edges."""
        return None if self.edges.columns or self.nodes else self.graphs

    def add_diagnostics(self, *notes: str) -> Self:
        return self._replace(edges=replace(self.edges, notes=(*self.edges.notes, *notes)))


def describe_unused(kind: str, names: list[str]) -> list[str]:
    """Return a message that lists the `names` that were not read, or no message if there are none."""
    return [f"{kind} unused: {format_name_list([repr(name) for name in names])}"] if names else []


def require_node_memory(origin: str, node_count: int) -> None:
    require_memory(node_count * BYTES_PER_DECLARED_NODE, f"{origin} declares {node_count:,} nodes. Check that number.")


def join_node_table(tables: GraphTables, nodes: Table | None, matrix: FeatureMatrix | None) -> GraphTables:
    """Put the user's `nodes` first. The rows of `matrix` follow `nodes`, or without it the file's own order."""
    if nodes is not None:
        nodes, matrix = merge_repeated_rows(nodes, matrix)
    elif tables.nodes is not None and tables.nodes.spreadsheet:
        sheet, matrix = merge_repeated_rows(tables.nodes, matrix)
        tables = tables._replace(nodes=sheet)
    if matrix is not None and tables.matrix is not None:
        tables = tables.add_diagnostics(f"its own matrix of features replaced by {matrix.origin}")
    if tables.nodes is None or nodes is None or not nodes.num_rows:
        return tables._replace(nodes=nodes or tables.nodes, matrix=matrix or tables.matrix)
    joined, file_rows = _join_tables(nodes, tables.nodes, "id")
    if matrix is not None:
        matrix.check_row_count(nodes)
        matrix = replace(matrix, values=matrix.pad_rows(len(file_rows)))
    elif tables.matrix is not None:
        matrix = replace(tables.matrix, values=tables.matrix.pad_rows(tables.nodes.num_rows + 1)[file_rows])
    return tables._replace(nodes=joined, matrix=matrix)


def join_graph_table(tables: GraphTables, graphs: Table) -> GraphTables:
    graphs, _ = merge_repeated_rows(graphs, role="graph")
    if tables.graphs is not None and graphs.num_rows:
        graphs, _ = _join_tables(graphs, tables.graphs, "graph")
    return tables._replace(graphs=graphs)


def _join_tables(left: Table, right: Table, role: str) -> tuple[Table, NDArray[np.int64]]:
    """Return the full outer join, and for each of its rows the row of `right`, or `right.num_rows` if it has none."""
    left_index = find_id_column(left, role)
    right_index = find_id_column(right, role)
    left_ids = read_id_column(left, left_index, role).alias(role)
    right_ids = read_id_column(right, right_index, role).alias(role)
    ids, indices = factorize_values(concat_ids([left_ids, right_ids]).alias(role))
    check_unique_ids(left, left_ids, indices[: left.num_rows], role)
    check_unique_ids(right, right_ids, factorize_values(right_ids)[1], role)
    right_rows = np.full(len(ids), right.num_rows)
    right_rows[indices[left.num_rows :]] = np.arange(right.num_rows)
    only_left, only_right = find_unmatched_ids(left, ids, right_rows < right.num_rows, right.origin, role)

    overridden = sorted(_find_overridden_columns(right, left) - {right_index})
    columns = [ids, *(pad_column(column, len(ids)) for i, column in enumerate(left.columns) if i != left_index)]
    right_columns = [column for i, column in enumerate(right.columns) if i not in (right_index, *overridden)]
    columns += [pad_column(column, right.num_rows + 1).gather(right_rows) for column in right_columns]
    noun = "node" if role == "id" else role
    notes = [*right.notes, *left.notes, *describe_examples(only_left, noun, f"not in {right.origin}")]
    notes += describe_examples(only_right, noun, f"only in {right.origin}")
    if overridden:
        notes.append(f"{right.format_columns(overridden)} of {right.origin} replaced")
    id_column_index = None if left.id_column_index is None else 0
    return replace(left, columns=columns, notes=tuple(notes), id_column_index=id_column_index), right_rows


def _find_overridden_columns(table: Table, other: Table) -> set[int]:
    """Return the columns of `table` that have the name or the role of a column in `other`."""
    other_names = set(map(column_names.normalize_name, other.names))
    indices = {index for index, name in enumerate(table.names) if column_names.normalize_name(name) in other_names}
    target_patterns = column_names.LABEL_PATTERNS + column_names.TARGET_PATTERNS
    for patterns in target_patterns, column_names.SPLIT_PATTERNS, column_names.GRAPH_PATTERNS:
        if column_names.find_all_matches(other.names, patterns):
            indices.update(column_names.find_all_matches(table.names, patterns))
    return indices
