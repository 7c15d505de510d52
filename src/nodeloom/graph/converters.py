"""Conversion of a graph to data frames, on which the other exporters build, and from and to NetworkX."""

import math
from collections import Counter
from dataclasses import replace
from numbers import Integral
from typing import Any

import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.stores import EdgeStore
from nodeloom.graph.structure import CSRGraph
from nodeloom.runtime.resources import require_memory
from nodeloom.tables.graph_tables import GraphTables, describe_unused
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.records import GraphRecords, Record
from nodeloom.tables.table import Table, cast_to_text, pad_column

EDGE_KEY_COLUMNS = ["source", "target", "relation"]
NETWORKX_ORIGIN = "NetworkX graph"


def build_edge_frame(graph: CSRGraph, with_features: bool, edge_type: str | None = None) -> pl.DataFrame:
    if edge_type is not None:
        return build_row_frame(graph, graph.get_edge_store(edge_type), with_features)
    if graph.node_stores and graph.edge_stores:
        frames = [_add_edge_types(build_row_frame(graph, store, with_features), store) for store in graph.edge_stores]
        return _concat_frames(frames)
    mask = graph.compute_edge_mask()
    columns = {"source": graph.ids.gather(graph.sources()[mask]), "target": graph.ids.gather(graph.indices[mask])}
    if graph.weights is not None:
        columns["weight"] = pl.Series(graph.weights[mask])
    if graph.relations is not None:
        columns["relation"] = pl.Series(graph.relation_names).gather(graph.relations[mask])
    features = [column.filter(mask) for column in build_arc_feature_columns(graph)] if with_features else []
    for role, values in _build_arc_role_columns(graph).items():
        if role not in [column.name for column in features] and (with_features or role == "split"):
            columns[role] = values.filter(mask)
    return _append_feature_columns(pl.DataFrame(columns), features)


def _build_arc_role_columns(graph: CSRGraph) -> dict[str, pl.Series]:
    """Return each arc's label and split. Merged rows give their first label, and train if any of them trains."""
    store = next(iter(graph.edge_stores), None)
    columns = {} if store is None else {"label": store.data.label, "split": store.data.split}
    present = {role: column for role, column in columns.items() if column is not None}
    if store is None or not present:
        return {}
    rows = _build_key_frame(graph, store.sources, store.targets, store.rows.relations).with_columns(**present)
    is_train = (pl.col("split").fill_null("train") == "train").any()
    split = pl.when(is_train & (pl.len() > 1)).then(pl.lit("train")).otherwise(pl.col("split").min()).alias("split")
    reductions = {"label": pl.col("label").drop_nulls().first(), "split": split}
    rows = rows.group_by(EDGE_KEY_COLUMNS).agg(reductions[role] for role in present)
    arcs = _build_key_frame(graph, graph.sources(), graph.indices, graph.relations)
    joined = arcs.join(rows, on=EDGE_KEY_COLUMNS, how="left", maintain_order="left")
    return {role: joined[role] for role in present}


def build_row_frame(graph: CSRGraph, store: EdgeStore, with_features: bool) -> pl.DataFrame:
    """Return the rows of one edge type, with the ids that they were given."""
    frame = pl.DataFrame(gather_endpoint_ids(graph, store, store.sources, store.targets))
    if graph.weights is not None and store.weights is not None:
        frame = frame.with_columns(weight=store.weights)
    if store.data.split is not None:
        frame = frame.with_columns(split=store.data.split)
    if not with_features:
        return frame
    columns = [] if store.data.label is None else [store.data.label]
    if store.data.label is None and store.data.target is not None:
        columns.append(store.data.target.alias("y"))
    roles = replace(store.data.roles, features=store.data.roles.features + _list_time_indices(store.data))
    return _append_feature_columns(frame, columns + infer_column_types(roles.build_feature_table(store.data.table)))


def _list_time_indices(data: NodeData) -> tuple[int, ...]:
    return tuple(index for role, index in data.roles.indices.items() if role in ("time", "time of day"))


def gather_endpoint_ids(graph: CSRGraph, store: EdgeStore, sources: Any, targets: Any) -> dict[str, pl.Series]:
    """Return the columns `source` and `target`: the ids of the graph's indices within the types that `store` joins."""
    source_store, target_store = (graph.get_node_store(str(name)) for name in (store.source_type, store.target_type))
    return {
        "source": source_store.ids.gather(sources - source_store.start),
        "target": target_store.ids.gather(targets - target_store.start),
    }


def _add_edge_types(rows: pl.DataFrame, store: EdgeStore) -> pl.DataFrame:
    names = {"source_type": store.source_type, "target_type": store.target_type, "relation": store.name}
    frame = rows.select("source", "target").with_columns(**{key: pl.lit(name) for key, name in names.items()})
    frame = frame.select("source_type", "source", "relation", "target_type", "target")
    return _append_feature_columns(frame, rows.get_columns()[2:])


def build_typed_node_frame(graph: CSRGraph, node_type: str | None) -> pl.DataFrame:
    """Return the nodes of `node_type`, or by default all nodes after a column `type`."""
    if node_type is not None:
        store = graph.get_node_store(node_type)
        return build_node_frame(store.data, store.ids)
    frames = []
    for store in graph.node_stores:
        ids, *columns = build_node_frame(store.data, store.ids)
        types = pl.repeat(store.name, len(ids), eager=True).alias("type")
        frames.append(_append_feature_columns(pl.DataFrame([types, ids]), columns))
    return _concat_frames(frames)


def _concat_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """A column is null in the frames that lack it, and text if its types differ and are not all numeric."""
    dtypes: dict[str, set[Any]] = {}
    for column in (column for frame in frames for column in frame):
        dtypes.setdefault(column.name, set()).add(column.dtype)
    mixed = [name for name, types in dtypes.items() if len(types) > 1 and not all(each.is_numeric() for each in types)]
    frames = [frame.with_columns(cast_to_text(frame[name]) for name in mixed if name in frame) for frame in frames]
    return pl.concat(frames, how="diagonal_relaxed")


def build_arc_feature_columns(graph: CSRGraph) -> list[pl.Series]:
    """Return one value per arc. Merged rows give the mean of a numeric feature, and the first value of any other."""
    if not graph.edge_stores or not graph.edge_stores[0].attribute_indices:
        return []
    row_arcs = graph.edge_stores[0].rows
    columns = {str(index): column for index, column in enumerate(infer_column_types(graph.edge_stores[0].attributes))}
    rows = _build_key_frame(graph, row_arcs.sources, row_arcs.targets, row_arcs.relations).with_columns(**columns)
    if rows.n_unique(EDGE_KEY_COLUMNS) < len(rows):
        rows = rows.group_by(EDGE_KEY_COLUMNS).agg(
            pl.col(key).mean() if is_numeric_feature(column) else pl.col(key).drop_nulls().first()
            for key, column in columns.items()
        )
    arcs = _build_key_frame(graph, graph.sources(), graph.indices, graph.relations)
    joined = arcs.join(rows, on=EDGE_KEY_COLUMNS, how="left", maintain_order="left")
    return [joined[key].alias(column.name) for key, column in columns.items()]


def build_node_frame(data: NodeData, ids: pl.Series | None) -> pl.DataFrame:
    """Return one row per node, or if `ids` is None one row per graph of a collection."""
    columns = [] if ids is None else [ids.alias("id")]
    for role in ("graph", "label", "target", "split"):
        if (column := getattr(data, role)) is not None:
            index = data.roles.indices.get(role)
            was_integer = role != "target" and index is not None and data.table.columns[index].dtype.is_integer()
            converted = column.cast(pl.Int64, strict=False) if was_integer else column
            columns.append((converted if converted.count() == column.count() else column).alias(role))
    if (label_times := data.get_column("label_time")) is not None:
        columns += infer_column_types(replace(data.table, columns=[pad_column(label_times, data.count)]))
    return _append_feature_columns(pl.DataFrame(columns), infer_column_types(data.features))


def infer_column_types(table: Table) -> list[pl.Series]:
    """Convert text columns of numbers to numeric types, unless leading zeros show that they are codes."""
    columns = []
    for column in table.columns:
        if column.dtype == pl.Object:
            column = cast_to_text(column)
        elif column.dtype == pl.Enum and column.cast(pl.String).str.contains(r"^(0|-?[1-9][0-9]{0,17})$").all():
            column = column.cast(pl.String).cast(pl.Int64)
        elif column.dtype == pl.String and not column.str.contains(r"^0\d").any():
            if (integers := column.cast(pl.Int64, strict=False)).count() == column.count():
                column = integers
            elif not (parsed := parse_numbers(table, column)).error:
                column = pl.Series(column.name, parsed.values, nan_to_null=True)
        columns.append(column)
    return columns


def copy_to_dense(matrix: Any) -> Any:
    byte_count = math.prod(matrix.shape) * matrix.dtype.itemsize
    require_memory(byte_count, "The features would be dense. Take them from graph.node_data.matrix instead.")
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix.copy()


def is_numeric_feature(column: pl.Series) -> bool:
    return (column.dtype.is_numeric() or column.dtype == pl.Boolean) and not column.name.lower().endswith("_id")


def _build_key_frame(graph: CSRGraph, sources: object, targets: object, relations: object) -> pl.DataFrame:
    keys = pl.DataFrame({"source": sources, "target": targets, "relation": 0 if graph.relations is None else relations})
    if graph.directed:
        return keys
    return keys.with_columns(source=pl.min_horizontal("source", "target"), target=pl.max_horizontal("source", "target"))


def _append_feature_columns(frame: pl.DataFrame, features: list[pl.Series]) -> pl.DataFrame:
    """A feature may have the name of a role that an option assigned to another column."""
    return frame.with_columns(
        column.alias(f"{column.name} attribute") if column.name in frame.columns else column for column in features
    )


def read_networkx(graph: Any, options: ReadOptions) -> GraphTables:
    if not hasattr(graph, "is_multigraph"):
        raise InputError(f"from_networkx takes a NetworkX graph, not {type(graph).__name__}. See Graph.from_edges.")
    keys = list(graph)
    records = GraphRecords(NETWORKX_ORIGIN, graph.is_directed() or bool(options.directed))
    records.nodes = [attributes for _, attributes in graph.nodes(data=True)]
    visited: set[Any] = set()  # an undirected edge is in the rows of both its endpoints
    for node, row in graph.adjacency():
        targets = [target for target in row if target not in visited]
        if graph.is_multigraph():
            records.edges += [edge for target in targets for edge in row[target].values()]
            targets = [target for target in targets for _ in row[target]]
        else:
            records.edges += [row[target] for target in targets]
        records.sources += [node] * len(targets)
        records.targets += targets
        if not records.directed:
            visited.add(node)
    ids = _convert_node_keys(keys)
    get_id = dict(zip(keys, ids, strict=True)).__getitem__  # in NetworkX, the endpoint 1.0 is the node 1
    notes = [] if ids is keys else ["each node's id is str(node)"]
    sources, targets = (list(map(get_id, endpoints)) for endpoints in (records.sources, records.targets))
    tables = replace(records, ids=ids, sources=sources, targets=targets).to_tables(options)
    return tables.add_diagnostics(*notes, *describe_unused("graph attributes", list(graph.graph)))


def _convert_node_keys(keys: list[Any]) -> list[Any]:
    """Return `keys` itself if they are all text or all integers, and otherwise their text."""
    types = set(map(type, keys))
    if bool not in types and any(all(issubclass(key_type, base) for key_type in types) for base in (str, Integral)):
        return keys
    ids = list(map(str, keys))
    if duplicates := [name for name, count in Counter(ids).items() if count > 1]:
        problem = f"several nodes are written {duplicates[0]!r}."
        raise InputError(f"{NETWORKX_ORIGIN}: {problem} Rename them with nx.relabel_nodes.")
    return ids


def to_networkx(graph: CSRGraph) -> Any:
    import networkx as nx

    if graph.relations is None:
        result = nx.DiGraph() if graph.directed else nx.Graph()
    else:
        result = nx.MultiDiGraph() if graph.directed else nx.MultiGraph()
    if not graph.node_stores:
        _add_networkx_nodes(result, graph.ids, build_node_frame(graph.node_data, graph.ids), graph.node_data)
        _add_networkx_edges(result, build_edge_frame(graph, with_features=True))
    for nodes in graph.node_stores:
        ids, *columns = build_node_frame(nodes.data, nodes.ids)
        frame = _append_feature_columns(ids.to_frame().with_columns(type=pl.lit(nodes.name)), columns)
        _add_networkx_nodes(result, nodes.build_keys(), frame, nodes.data)
    for store in graph.edge_stores if graph.node_stores else ():
        keys = pl.DataFrame({"source": graph.ids.gather(store.sources), "target": graph.ids.gather(store.targets)})
        columns = build_row_frame(graph, store, with_features=True).get_columns()[2:]
        _add_networkx_edges(result, _append_feature_columns(keys.with_columns(relation=pl.lit(store.name)), columns))
    return result


def _add_networkx_nodes(result: Any, keys: pl.Series, nodes: pl.DataFrame, data: NodeData) -> None:
    records = _frame_to_records(nodes, ["id"])
    if data.matrix is not None:
        name = "features" if "x" in nodes.columns else "x"
        for record, row in zip(records, copy_to_dense(data.matrix), strict=True):
            record[name] = row
    result.add_nodes_from(zip(keys.to_list(), records, strict=True))


def _add_networkx_edges(result: Any, edges: pl.DataFrame) -> None:
    records = _frame_to_records(edges, ["source", "target"])
    result.add_edges_from(zip(edges["source"].to_list(), edges["target"].to_list(), records, strict=True))


def _frame_to_records(frame: pl.DataFrame, key_columns: list[str]) -> list[Record]:
    """Return one dict per row, without `key_columns` and null values."""
    records: list[Record] = [{} for _ in range(len(frame))]
    for column in frame.drop(key_columns):
        name = column.name
        for record, value in zip(records, column.to_list(), strict=True):
            if value is not None:
                record[name] = value
    return records
