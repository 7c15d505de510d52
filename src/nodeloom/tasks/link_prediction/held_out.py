"""The user's own held-out rows: reading `test`, and finding the rows that overlap training."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from nodeloom.backends.array_types import Int32Array
from nodeloom.config import ReadOptions
from nodeloom.graph import Graph
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.edge_ratings import RatingScale, list_weight_columns
from nodeloom.graph.edge_subsets import assign_row_roles
from nodeloom.graph.id_lookup import UNKNOWN_INDEX
from nodeloom.graph.interactions import Interactions, find_latest_rows, get_link_store
from nodeloom.graph.pairs import Mask, Pairs, PairSet
from nodeloom.graph.table_data import build_edge_data
from nodeloom.io.queries import PairTable, read_pair_table
from nodeloom.tables.ids import ENDPOINT_ROLES
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.roles import ColumnRoles
from nodeloom.tasks.link_prediction.pair_times import read_pair_times

TEST_FRACTION = 0.1  # of the events: the latest, which are held out unless the user holds out rows
MIN_NEW_PAIR_RATIO = 1 / 3  # of test rows to the latest training rows, below which test rows are taken as copies


@dataclass(frozen=True, eq=False)
class HeldOutRows:
    """The user's own held-out edges: those of `test`, else the test rows of the table, else its validation rows."""

    name: str  # "test" or "validation"
    rows: Interactions  # to evaluate: positives between known nodes that do not overlap training
    all_rows: Interactions  # of any subset and strength, less the overlap. None of them is sampled as a negative.
    non_edges: Pairs
    overlap_count: int = 0
    unknown_count: int = 0  # positives with an id that the graph lacks
    missed_sources: Int32Array | None = None  # the known endpoint of each distinct pair of those


def find_overlap(rows: Interactions, train: Interactions, directed: bool) -> Mask:
    """A row overlaps if training has its pair. If `train` has times, it must have the pair at the same time."""
    pair_set = PairSet(train.pairs, directed)
    is_overlap = pair_set.contains(rows.pairs)
    if train.times is None:
        return is_overlap
    if rows.times is None:  # a later repeat cannot be told from a copy, but a table of copies has too few new pairs
        is_latest = find_latest_rows(train.times, TEST_FRACTION)
        is_new = ~PairSet(train.pairs[~is_latest], directed).contains(train.pairs[is_latest])
        expected_count = len(rows) * is_new.mean()
        return np.asarray(is_overlap & (np.sum(~is_overlap) + 1 < MIN_NEW_PAIR_RATIO * expected_count))
    times = np.concatenate([train.times, rows.times[is_overlap]])
    pair_indices = pair_set.find_indices(np.concatenate([train.pairs, rows.pairs[is_overlap]]))
    keys = pair_indices * len(times) + np.unique_inverse(times).inverse_indices
    is_overlap[is_overlap] = np.isin(keys[len(train) :], keys[: len(train)])
    return is_overlap


def read_test_rows(
    test: Any, graph: Graph, edge_type: str | None, non_edge_label: str | None, scale: RatingScale | None
) -> HeldOutRows:
    """Read `test` like the edge table: its labels, weights and ratings say which rows are positives."""
    query = read_pair_table(test, graph, edge_type, "test", allows_unknown=True)
    table = query.table
    store = get_link_store(graph, edge_type)
    is_known = (query.pairs != UNKNOWN_INDEX).all(axis=1)
    others = tuple(index for index in range(len(table.columns)) if index not in query.endpoint_indices)
    weight_indices = [i for name in list_weight_columns(graph, store) for i in others if table.names[i] == name]
    weights = parse_numbers(table, table.columns[weight_indices[0]]).values if weight_indices else None
    structure = ColumnRoles(dict(zip(ENDPOINT_ROLES, query.endpoint_indices, strict=True)), others)
    sources, targets = query.pairs.clip(0).T
    test_store = replace(
        store,
        rows=PackedArcs.pack(sources, targets, read_relations(query, graph), weights),
        data=build_edge_data(table, structure, ReadOptions(time="")),
    )
    if not find_relation_columns(query, graph):
        graph = replace(graph, relation_names=())
    roles = assign_row_roles(graph, test_store, non_edge_label, require_label=False)
    rows = replace(Interactions.from_store(graph, test_store, scale), times=read_pair_times(query, store))
    is_missed = roles.is_edge & rows.is_positive & ~is_known
    unknown_count = int(is_missed.sum())
    ids = pl.DataFrame({role: table.columns[index] for role, index in structure.indices.items()}).filter(is_missed)
    missed = query.pairs[is_missed][ids.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()]
    missed = missed[:, :1] if graph.directed else missed
    non_edges = rows.pairs[roles.is_non_edge & is_known]
    rows = rows.select_rows(roles.is_edge & is_known)
    return HeldOutRows(
        "test", rows, rows, non_edges, unknown_count=unknown_count, missed_sources=missed[missed != UNKNOWN_INDEX]
    )


def find_relation_columns(query: PairTable, graph: Graph) -> list[int]:
    names = [column.name for column in graph.columns if (column.table, column.role) == ("edges", "relation")]
    return [index for index, name in enumerate(query.table.names) if name in names]


def read_relations(query: PairTable, graph: Graph) -> Any:
    """Return each row's index in `graph.relation_names`, which may hold its sign, or None without such a column."""
    for index in find_relation_columns(query, graph):
        column = query.table.columns[index].cast(str)
        if not column.is_in(graph.relation_names).fill_null(False).all():
            raise query.table.make_error(f"the column {column.name!r} has a relation that the graph lacks. Remove it.")
        return column.replace_strict(graph.relation_names, range(len(graph.relation_names))).to_numpy()
    return None
