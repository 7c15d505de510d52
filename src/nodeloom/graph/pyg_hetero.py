"""Conversion of a typed graph from and to PyTorch Geometric's `HeteroData`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph import converters, pyg
from nodeloom.graph.pyg import Attributes
from nodeloom.graph.stores import EdgeStore, NodeStore
from nodeloom.graph.structure import CSRGraph
from nodeloom.tables.dates import holds_dates, parse_times
from nodeloom.tables.graph_tables import describe_unused, require_node_memory
from nodeloom.tables.limits import check_graph_size
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.objects import build_series
from nodeloom.tables.table import Table
from nodeloom.tables.typed_tables import EdgeInput, NodeInput

EdgeKey = tuple[str, str, str]  # source type, relation, target type

REVERSE_PREFIX = "rev_"  # as `ToUndirected` names a reverse edge type


def is_hetero_data(data: Any) -> bool:
    return hasattr(data, "to_homogeneous")


def read_hetero_data(data: Any, options: ReadOptions) -> tuple[list[NodeInput], list[EdgeInput]]:
    """An edge type that only reverses another is dropped, since an edge between two types is walked both ways."""
    edges = {key: _convert_store(data[key]) for key in data.edge_types}
    node_types = dict.fromkeys([*data.node_types, *(name for key in edges for name in (key[0], key[2]))])
    counts = {name: _count_nodes(data, name, edges) for name in node_types}
    check_graph_size(pyg.ORIGIN, node_count=sum(counts.values()))
    require_node_memory(pyg.ORIGIN, sum(counts.values()))
    for key, attributes in edges.items():
        if "edge_index" not in attributes:
            raise InputError(f"{_format_origin(key)}: it has no edge_index. Add one, or delete this edge type.")
        shape = counts[key[0]], counts[key[2]]
        attributes["edge_index"] = pyg.validate_edge_index(_format_origin(key), attributes["edge_index"], shape)
    nodes = {
        name: _read_nodes(name, _convert_store(data[name]) if name in data.node_types else {}, count, options)
        for name, count in counts.items()
    }
    reverses = _find_reverse_types(edges)
    kept = [key for key in edges if key not in reverses.values()]
    name_counts = Counter(key[1] for key in kept)
    inputs = []
    for key in kept:
        ids = [nodes[name].table.columns[0] for name in (key[0], key[2])]
        table = _read_edges(key, edges[key], ids, reverses.get(key), options)
        inputs.append(EdgeInput(key[1] if name_counts[key[1]] == 1 else "_".join(key), table, key[0], key[2]))
    return list(nodes.values()), inputs


def _format_origin(key: object) -> str:
    return f"{pyg.ORIGIN}[{key!r}]"


def _convert_store(store: Any) -> Attributes:
    return {name: pyg.convert_attribute(value) for name, value in store.to_dict().items()}


def _count_nodes(data: Any, name: str, edges: dict[EdgeKey, Attributes]) -> int:
    """A type without attributes has the nodes up to the highest index of its edges."""
    if name in data.node_types and len(data[name]) and (count := data[name].num_nodes) is not None:
        return int(count)
    indices = [
        attributes["edge_index"][row]
        for key, attributes in edges.items()
        for row in (0, 1)
        if key[2 * row] == name and np.shape(attributes.get("edge_index", ()))[:1] == (2,)
    ]
    return max((int(np.max(values, initial=-1)) + 1 for values in indices), default=0)


def _read_nodes(name: str, attributes: Attributes, count: int, options: ReadOptions) -> NodeInput:
    origin = _format_origin(name)
    ids = pyg.pop_attribute(attributes, "ids", count, origin) if "ids" in attributes else np.arange(count)
    columns = [build_series(ids).alias("id")]
    matrix = FeatureMatrix.from_array(f"{origin}.x", attributes.pop("x")) if "x" in attributes else None
    notes: list[str] = []
    for key in pyg.LABEL_NAMES:
        if key in attributes:
            values = pyg.pop_attribute(attributes, key, count, origin)
            columns.append(pyg.build_label_column(key, values, attributes, options.regression, notes))
    columns += _pop_time_columns(attributes, {"time": "time", "label_time": "label_time"}, count, origin)
    columns += pyg.pop_list_columns(attributes, "", count)
    notes += describe_unused(f"{origin}: attributes", [key for key in attributes if key != "num_nodes"])
    return NodeInput(name, Table(origin, columns, notes=tuple(notes), text_ids=False), matrix=matrix)


def _pop_time_columns(attributes: Attributes, names: dict[str, str], count: int, origin: str) -> list[pl.Series]:
    """`names` has the attribute of each column."""
    present = {column: name for column, name in names.items() if name in attributes}
    return [
        build_series(np.ravel(pyg.pop_attribute(attributes, name, count, origin))).alias(column)
        for column, name in present.items()
    ]


def _find_reverse_types(edges: dict[EdgeKey, Attributes]) -> dict[EdgeKey, EdgeKey]:
    """Return the type with the same edges reversed, by edge type. Without the prefix, it must have nothing more."""

    def sort_pairs(edge_index: Any) -> Any:
        return np.sort(edge_index[0].astype(np.int64) << 32 | edge_index[1])

    def is_reverse(key: EdgeKey, other: EdgeKey) -> bool:
        is_plain = key[0] != key[2] and list(edges[other]) == ["edge_index"]
        if (key[0], key[2]) != (other[2], other[0]) or not (is_plain or other[1] == REVERSE_PREFIX + key[1]):
            return False
        return np.array_equal(sort_pairs(edges[key]["edge_index"]), sort_pairs(edges[other]["edge_index"][::-1]))

    reverses: dict[EdgeKey, EdgeKey] = {}
    keys = sorted(edges, key=lambda key: key[1].startswith(REVERSE_PREFIX))
    for key in keys:
        if key not in reverses.values():
            others = (other for other in keys if other not in (key, *reverses, *reverses.values()))
            if match := next((other for other in others if is_reverse(key, other)), None):
                reverses[key] = match
    return reverses


def _read_edges(
    key: EdgeKey, attributes: Attributes, ids: list[pl.Series], reverse: EdgeKey | None, options: ReadOptions
) -> Table:
    origin = _format_origin(key)
    edge_index = attributes.pop("edge_index")
    count = edge_index.shape[1]
    columns = [ids[0].gather(edge_index[0]).alias("source"), ids[1].gather(edge_index[1]).alias("target")]
    columns += pyg.pop_edge_columns(attributes, count, origin)
    columns += _pop_time_columns(attributes, {"time": "time" if "time" in attributes else "edge_time"}, count, origin)
    notes = [f"{reverse!r} only reverses {key!r}"] if reverse else []
    # With `edge_label_index`, the labels are those of other pairs.
    label_name = "edge_label" if "edge_label" in attributes and "edge_label_index" not in attributes else "y"
    for name in (label_name, *pyg.LABEL_NAMES[1:]):
        if name in attributes and count:
            values = pyg.pop_attribute(attributes, name, count, origin)
            column = pyg.build_label_column(
                "y" if name == label_name else name, values, attributes, options.regression, notes
            )
            columns.append(column.alias("y") if column.name == "target" else column)
    columns += pyg.pop_list_columns(attributes, "edge_", count)
    notes += describe_unused(f"{origin}: attributes", list(attributes))
    directed = key[0] == key[2] and reverse is None
    table = Table(origin, columns, notes=tuple(notes), text_ids=False, directed=directed)
    if directed and not options.directed and pyg.is_symmetric(edge_index, columns):  # each edge is listed both ways
        return replace(table.filter_rows(pl.Series(edge_index[0] <= edge_index[1])), directed=False)
    return table


def to_hetero_data(graph: CSRGraph) -> Any:
    """Each row is an edge. An undirected edge type also gets its reverse, as from `ToUndirected(merge=False)`."""
    from torch_geometric.data import HeteroData

    data = HeteroData()
    for nodes in graph.node_stores:
        data[nodes.name].update(pyg.convert_to_tensors(_export_nodes(nodes)) | {"num_nodes": len(nodes.ids)})
    for store in graph.edge_stores:
        types = str(store.source_type), str(store.target_type)
        starts = [[graph.get_node_store(name).start] for name in types]
        edge_index = np.stack([store.sources, store.targets]).astype(np.int64) - starts
        inputs = _export_edge_inputs(store, graph.weights is not None)
        targets, classes = pyg.export_targets(store.data)
        targets = {"edge_label" if name == "y" else name: values for name, values in targets.items()}
        forward = pyg.convert_to_tensors({"edge_index": edge_index} | inputs | targets)
        data[types[0], store.name, types[1]].update(forward | classes)
        if not (graph.directed and store.directed):
            reverse = pyg.convert_to_tensors({"edge_index": edge_index[::-1].copy()} | inputs)
            data[types[1], REVERSE_PREFIX + store.name, types[0]].update(reverse)
    return data


def _export_nodes(nodes: NodeStore) -> Attributes:
    data = nodes.data
    attributes, classes = pyg.export_targets(data)
    blocks = [] if data.matrix is None else [converters.copy_to_dense(data.matrix)]
    columns = converters.infer_column_types(data.features)
    for column in columns:
        if column.name == "time" and (column.dtype.is_numeric() or holds_dates(column)):
            attributes["time"] = _export_times(parse_times(data.features, column))
    columns = [column for column in columns if column.name != "time" or "time" not in attributes]
    attributes |= pyg.export_features("x", "", columns, blocks) | classes
    if data.label_time is not None:
        attributes["label_time"] = _export_times(data.label_time)
    if not nodes.ids.equals(pl.int_range(len(nodes.ids), eager=True), check_dtypes=True):
        attributes["ids"] = nodes.ids
    return attributes


def _export_edge_inputs(store: EdgeStore, with_weights: bool) -> Attributes:
    attributes = pyg.export_features("edge_attr", "edge_", converters.infer_column_types(store.data.features), [])
    if with_weights and store.weights is not None:
        attributes["edge_weight"] = store.weights.astype(np.float32)
    if store.times is not None:
        attributes["time"] = _export_times(store.times)
    return attributes


def _export_times(times: Any) -> Any:
    """PyG's temporal samplers take integers."""
    return times.astype(np.int64 if np.isfinite(times).all() and not (times % 1).any() else np.float64)
