"""Dividing the rows of an edge table into training edges, held-out edges and known non-edges."""

from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from nodeloom.config.errors import InputError
from nodeloom.config.options import format_argument
from nodeloom.graph import Graph
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.edge_labels import read_row_labels
from nodeloom.graph.interactions import get_link_store
from nodeloom.graph.pairs import Mask
from nodeloom.graph.stores import EdgeStore
from nodeloom.graph.triples import Triples
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.runtime.formatting import format_nonzero_count
from nodeloom.tables import column_names
from nodeloom.tables.column_names import find_all_matches, find_best_matches
from nodeloom.tables.edge_splits import read_row_splits
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.roles import find_ignored_columns
from nodeloom.tables.table import Table

NO_TRIPLES: Triples = np.empty((0, 3), np.int32)


class RowRoles(NamedTuple):
    """Masks over the rows of one edge table."""

    has_label: Mask  # marked as a non-edge by its label or split
    is_non_edge: Mask  # those, and the rows of weight 0
    is_unknown: Mask
    is_validation: Mask
    is_test: Mask

    @property
    def is_edge(self) -> Mask:
        return ~self.is_non_edge & ~self.is_unknown

    @property
    def is_held_out(self) -> Mask:
        return self.is_validation | self.is_test

    @property
    def is_train(self) -> Mask:
        return self.is_edge & ~self.is_held_out


class EdgeSubsets(NamedTuple):
    """The rows outside `train_graph` are triples of its indices, with repeats. Without relations, the relation is 0."""

    train_graph: Graph  # has every node
    validation: Triples = NO_TRIPLES
    test: Triples = NO_TRIPLES
    non_edges: Triples = NO_TRIPLES  # known by their label, and not held out
    test_non_edges: Triples = NO_TRIPLES
    diagnostics: Diagnostics = ()
    roles: RowRoles | None = None  # None if every row is a training edge


def parse_non_edge_label(value: object) -> str | None:
    if value is not None and not isinstance(value, str | Real):
        raise InputError(f"`non_edge_label` must be text or a number, not {value!r}.")
    return None if value is None else str(value)


def split_edge_rows(
    graph: Graph, non_edge_label: str | None, require_label: bool = True, edge_type: str | None = None
) -> EdgeSubsets:
    """Divide the rows by their split, label and weight. With a `non_edge_label` of "", no row is a non-edge.

    In a typed graph, only the rows of `edge_type` are divided, by default those of the first edge type.

    Raises:
        InputError: If `non_edge_label` is None and the labels look binary, if no row has it and `require_label` is
            set, or if no row is a training edge.
    """
    if require_label and not graph.node_stores:
        check_annotations_stored(graph, non_edge_label)
    has_zero_weights = graph.weights is not None and not graph.weights.all()
    if not (graph.edge_stores or graph.relation_names or has_zero_weights or (non_edge_label and require_label)):
        return EdgeSubsets(graph)
    store = get_link_store(graph, edge_type)
    table = store.data.table
    rows = store.rows
    roles = assign_row_roles(graph, store, non_edge_label, require_label)
    has_label, is_non_edge, is_unknown, is_validation, is_test = roles
    is_edge = roles.is_edge
    is_train = roles.is_train
    if is_train.all():
        return EdgeSubsets(graph)
    if not is_train.any():
        raise table.make_error("every row is a non-edge or a val or test row. Add edges whose split is train.")
    suffix = f"with the label {non_edge_label!r}" if non_edge_label else "by the split column"
    notes = format_nonzero_count(int(has_label.sum()), "known non-edge", suffix)
    notes += format_nonzero_count(int(np.sum(is_non_edge & ~has_label)), "non-edge", "of weight 0")
    notes += format_nonzero_count(int(is_unknown.sum()), "row", "with a missing label, neither trained on nor measured")
    diagnostics = create_notes("target", *notes)
    for subset, mask in ("validation", is_validation), ("test", is_test):
        diagnostics += create_notes("split", *format_nonzero_count(int(mask.sum()), f"{subset} row", "not trained on"))
    triples = np.column_stack([rows.sources, rows.relations, rows.targets])
    train_graph = graph.select_edge_rows({store.name: is_train})
    return EdgeSubsets(
        train_graph if graph.edge_stores else replace(train_graph, edge_stores=()),
        triples[is_validation & is_edge],
        triples[is_test & is_edge],
        triples[~roles.is_held_out & has_label],
        triples[is_test & is_non_edge],
        diagnostics,
        roles,
    )


def assign_row_roles(graph: Graph, store: EdgeStore, non_edge_label: str | None, require_label: bool) -> RowRoles:
    """`store` is a table of `graph`, or further rows with such columns."""
    table = store.data.table
    rows = store.rows if graph.weights is not None else replace(store.rows, weights=None)
    no_rows = np.zeros(len(rows), np.bool_)
    relation_names = () if graph.node_stores else graph.relation_names
    has_label, is_unknown = read_row_labels(store, relation_names, non_edge_label, require_label) or (no_rows, no_rows)
    is_validation = no_rows
    is_test = no_rows
    if (split_columns := read_row_splits(table)) is not None:
        splits, is_negative = split_columns
        is_validation = splits.eq_missing("val").to_numpy()
        is_test = splits.eq_missing("test").to_numpy()
        has_label = has_label | (is_negative.fill_null(False).to_numpy() & (non_edge_label != ""))
    is_non_edge = has_label | (find_zero_weight_rows(table, rows) & (non_edge_label != ""))
    return RowRoles(has_label, is_non_edge, is_unknown & ~is_non_edge, is_validation, is_test)


def check_annotations_stored(graph: Graph, non_edge_label: str | None) -> None:
    """Raise `InputError` if the edges had a split or label column that is not stored, as in a version 1 file."""
    names = [column.name for column in graph.columns if (column.table, column.role) == ("edges", None)]
    stored_names = [name for store in graph.edge_stores for name in store.data.table.names]
    ignored = find_ignored_columns(names, graph.read_options.ignore)
    names = [name for index, name in enumerate(names) if index not in ignored and name not in stored_names]
    # Gephi's `Label` is a caption.
    is_gephi = "Label" in names and any(column.role == "direction" for column in graph.columns)
    patterns = column_names.SPLIT_PATTERNS + ([] if non_edge_label == "" or is_gephi else column_names.LABEL_PATTERNS)
    if indices := find_all_matches(names, patterns):
        name = names[indices[0]]
        raise InputError(
            f"This graph was saved without its edge column {name!r}, which may mark rows as held out or as non-edges. "
            f"Convert the original table again, or pass {format_argument('ignore', name)} to train on every row."
        )


def find_zero_weight_rows(table: Table, rows: PackedArcs) -> Mask:
    """A table of triples is read without weights, so its weight column is still in `table`."""
    if rows.weights is not None:
        return np.asarray(rows.weights == 0)
    if not table.triples:
        return np.zeros(len(rows), bool)
    for index in find_best_matches(table.names, column_names.WEIGHT_PATTERNS):
        return np.asarray(parse_numbers(table, table.columns[index]).values == 0)
    return np.zeros(len(rows), bool)
