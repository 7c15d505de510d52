"""Finding the edge table to predict, and its rows' times and ids."""

from dataclasses import replace

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.features.edge_columns import EncodedColumns
from nodeloom.features.edge_history import EdgeHistory
from nodeloom.features.edge_visibility import hash_columns
from nodeloom.features.event_times import get_type_store
from nodeloom.features.outcome_tables import pack_unordered_pairs
from nodeloom.graph import Graph
from nodeloom.graph.stores import EdgeStore
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.dates import holds_dates

EPOCH_SECONDS_RANGE = 3e8, 4e9  # the years 1979 to 2096


def select_labeled_store(graph: Graph, edge_type: str | None) -> EdgeStore:
    """Return the store of `edge_type`, or else the only one with a label column."""
    stores = list(graph.edge_stores) if edge_type is None else [graph.get_edge_store(edge_type)]
    labeled = [store for store in stores if store.data.has_target_column]
    if len(labeled) > 1:
        names = format_name_list([repr(store.name) for store in labeled])
        raise InputError(f"The edge types {names} each have labels. Choose one with `edge_type`.")
    if not labeled:
        subject = "The edges have" if edge_type is None else f"The edge type {edge_type!r} has"
        raise InputError(f"{subject} no label column, so there is nothing to predict. Name the column with `label`.")
    return labeled[0]


def read_row_times(store: EdgeStore) -> AnyArray | None:
    """Return the time of each row, or None without a time column. A blank cell is later than every time."""
    return None if store.times is None else np.where(np.isnan(store.times), np.inf, store.times)


def infer_seconds_per_unit(store: EdgeStore, times: AnyArray) -> float | None:
    """Return the factor from `times` to epoch seconds, or None if they do not seem to be dates."""
    column = store.data.get_column("time")
    if column is not None and holds_dates(column):
        return 1.0
    low, high = EPOCH_SECONDS_RANGE
    return next((factor for factor in (1.0, 1e-3, 1e-6, 1e-9) if low < np.median(times) * factor < high), None)


def list_related_types(graph: Graph, store: EdgeStore) -> list[str]:
    """Return the names of `store` and of any store with the same pairs, whose columns may repeat its labels."""

    def sort_pairs(item: EdgeStore) -> AnyArray:
        return np.sort(pack_unordered_pairs(item))

    others = [other for other in graph.edge_stores if other is not store and other.num_rows == store.num_rows]
    return [store.name, *(other.name for other in others if np.array_equal(sort_pairs(other), sort_pairs(store)))]


def replace_store(graph: Graph, store: EdgeStore) -> Graph:
    """Return `graph` with `store`, which has the same rows as the one of its name."""
    return replace(graph, edge_stores=tuple(store if item.name == store.name else item for item in graph.edge_stores))


def build_endpoint_columns(graph: Graph, store: EdgeStore) -> dict[str, pl.Series]:
    """Return `source` and `target`, with the ids as the user gave them."""
    columns = {}
    for name, node_type, nodes in (
        ("source", store.source_type, store.sources),
        ("target", store.target_type, store.targets),
    ):
        node_store = get_type_store(graph, node_type)
        columns[name] = node_store.ids.gather(nodes - node_store.start)
    return columns


def build_history(
    store: EdgeStore, codes: AnyArray, times: AnyArray | None, encoded: EncodedColumns, labels: AnyArray
) -> EdgeHistory:
    """Return the rows of `store`. `codes` holds the model's index of each node of the graph."""
    contents = encoded.contents if times is None else hash_columns(encoded.contents, (times + 0.0).view(np.uint64))
    endpoints = codes[store.sources], codes[store.targets]
    return EdgeHistory(*endpoints, times, contents, encoded.amounts, encoded.categories, labels)
