"""Updating an older `.nodeloom` file: its JSON index when it is opened, and its edge tables on first use."""

from dataclasses import replace
from typing import Any

import numpy as np

from nodeloom.graph import EdgeStore, Graph
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.stores import UNTYPED_EDGE_STORE_NAME
from nodeloom.graph.table_data import build_edge_data
from nodeloom.tables.roles import ColumnRoles
from nodeloom.tables.table import Table

FIRST_VERSION_WITH_STORES = 3


def migrate_index(index: dict[str, Any], version: int) -> None:
    """Update `index` in place. Older edge tables become pairs of a table and its rows, for `convert_edge_tables`."""
    if version < 2:  # version 1 stores the diagnostics as one line of text
        messages = index.pop("account").split("; ")
        index["diagnostics"] = [{"Diagnostic": {"topic": "input", "message": message}} for message in messages]
    if version < FIRST_VERSION_WITH_STORES:
        tables = [index.pop(name, None) for name in ("edge_data", "edge_annotations")]
        index["edge_stores"] = [
            table and [table["EdgeData"]["features"], table["EdgeData"]["rows"]] for table in tables
        ]
        index |= {"node_stores": [], "labeled_type": None, "repeated_rows": None, "listed_rows": None}
        index.setdefault("directed_arcs", None)


def convert_edge_tables(
    graph: Graph, features: tuple[Table, PackedArcs] | None, annotations: tuple[Table, PackedArcs] | None
) -> tuple[EdgeStore, ...]:
    """Join the feature columns and the label and split columns, which older versions store apart, as one store."""
    if (stored := annotations or features) is None:
        return ()
    table, rows = stored
    columns = features[0].columns if features else []
    structure = ColumnRoles({}, tuple(range(len(columns))))
    names = {column.name for column in columns}
    table = replace(table, columns=[*columns, *(column for column in table.columns if column.name not in names)])
    if rows.weights is None and graph.weights is not None:  # only the sum of repeated rows is stored
        arcs = graph.find_arcs(rows)
        rows = replace(rows, weights=graph.weights[arcs] / np.bincount(arcs)[arcs])
    data = build_edge_data(table, structure, replace(graph.read_options, label=None))
    return (EdgeStore(UNTYPED_EDGE_STORE_NAME, None, None, rows, data),)
