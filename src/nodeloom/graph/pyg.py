"""Conversion from and to PyTorch Geometric's `Data` and `Batch`. torch is imported only on use."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.graph import converters
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.structure import CSRGraph
from nodeloom.runtime.formatting import format_nonzero_count
from nodeloom.tables.arrays import build_target_columns
from nodeloom.tables.column_names import SPLIT_VALUE_PATTERNS
from nodeloom.tables.graph_tables import GraphTables, describe_unused, require_node_memory
from nodeloom.tables.limits import check_graph_size
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.objects import build_series
from nodeloom.tables.records import split_matrix_columns
from nodeloom.tables.table import Table, cast_to_text

ORIGIN = "PyG data"
RESERVED_NAMES = {
    *("x", "y", "pos", "face", "time", "batch", "ptr", "num_nodes", "ids", "graph_ids", "classes", "relation_names"),
    *("edge_index", "edge_attr", "edge_weight", "edge_type"),
}
OTHER_EDGE_NAMES = ("adj", "adj_t", "face", "edge_attr")  # without `edge_index`, these show that there are edges
LABEL_NAMES = ("y", "train_mask", "val_mask", "test_mask")
Attributes = dict[str, Any]  # arrays, and series for values that a tensor cannot hold


def read_pyg(data: Any, regression: bool = False) -> GraphTables:
    data = _to_single_data(data)
    node_count = data.num_nodes
    check_graph_size(ORIGIN, node_count=node_count, edge_count=max(getattr(data.edge_index, "shape", ()), default=0))
    attributes = {name: convert_attribute(value) for name, value in data.to_dict().items()}
    require_node_memory(ORIGIN, node_count)
    edge_index = validate_edge_index(ORIGIN, attributes.pop("edge_index", np.zeros(0)), (node_count, node_count))
    ids = pop_attribute(attributes, "ids", node_count) if "ids" in attributes else np.arange(node_count)
    nodes = [build_series(ids).alias("id")]
    edges = [nodes[0].gather(edge_index[0]).alias("source"), nodes[0].gather(edge_index[1]).alias("target")]
    edges += pop_edge_columns(attributes, edge_index.shape[1])
    matrix = FeatureMatrix.from_array("x", attributes.pop("x")) if "x" in attributes else None
    graphs = []
    if hasattr(data, "num_graphs"):
        graphs.append(build_series(attributes.pop("graph_ids", range(data.num_graphs))).alias("graph"))
        nodes.append(graphs[0].gather(attributes.pop("batch")))
    notes: list[str] = []
    for name in LABEL_NAMES:
        if name in attributes and (graphs or len(attributes[name]) > 1):  # a single graph's label cannot be learned
            columns = graphs if graphs and len(attributes[name]) == len(graphs[0]) else nodes
            values = pop_attribute(attributes, name, len(columns[0]))
            node_types = attributes.get("node_type") if columns is nodes else None
            columns.append(build_label_column(name, values, attributes, regression, notes, node_types))
    edges += pop_list_columns(attributes, "edge_", edge_index.shape[1])
    nodes += pop_list_columns(attributes, "", node_count)
    notes += describe_unused("attributes", [name for name in attributes if name not in ("num_nodes", "ptr")])
    edge_table = Table(ORIGIN, edges, notes=tuple(notes), directed=not is_symmetric(edge_index, edges), text_ids=False)
    graph_table = Table(ORIGIN, graphs, text_ids=False) if graphs else None
    return GraphTables(edge_table, Table(ORIGIN, nodes, text_ids=False), graph_table, matrix)


def validate_edge_index(origin: str, edge_index: Any, node_counts: tuple[int, int]) -> Any:
    """`node_counts` are those of the sources and of the targets."""
    edge_index = np.zeros((2, 0), np.int64) if 0 in np.shape(edge_index) else np.asarray(edge_index)
    is_well_formed = edge_index.ndim == 2 and len(edge_index) == 2 and edge_index.dtype.kind in "iu"
    if not is_well_formed or ((edge_index < 0) | (edge_index >= np.array(node_counts)[:, None])).any():
        limits = " and ".join(dict.fromkeys(f"from 0 to {count - 1:,}" for count in node_counts))
        raise InputError(f"{origin}: edge_index must have two rows of integers {limits}.")
    return edge_index


def build_label_column(
    name: str, values: Any, attributes: Attributes, regression: bool, notes: list[str], node_types: Any = None
) -> pl.Series:
    """Convert one of `LABEL_NAMES`. The names of the classes are removed from `attributes`."""
    if name == "y" and regression and np.size(values) == len(values):  # -1 is a value like any other
        return pl.Series("target", np.ravel(values))
    if name == "y":
        return _build_target_column(np.asarray(values), attributes.pop("classes", None), node_types, notes)
    if values.ndim > 1:
        notes.append(f"the first of {values.shape[1]} splits in {name}")
    return pl.Series(name, values.reshape(len(values), -1)[:, 0])


def pop_list_columns(attributes: Attributes, prefix: str, row_count: int) -> list[pl.Series]:
    """Text attributes are lists, not tensors."""
    names = [name for name, value in attributes.items() if isinstance(value, list) and len(value) == row_count]
    names = [name for name in names if name.startswith(prefix)]
    return [build_series(attributes.pop(name)).alias(name.removeprefix(prefix)) for name in names]


def _to_single_data(data: Any) -> Any:
    if hasattr(data, "to_homogeneous"):
        raise InputError("A collection has one node type. Pass each graph's to_homogeneous(), or one HeteroData.")
    if not hasattr(data, "to_dict") and (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        graphs = list(data)
        if graphs and all(hasattr(graph, "num_nodes") and hasattr(graph, "to_dict") for graph in graphs):
            from torch_geometric.data import Batch

            return _to_single_data(graphs[0] if len(graphs) == 1 else Batch.from_data_list(graphs))
    is_data = hasattr(data, "to_dict") and hasattr(data, "edge_index")
    if not is_data or (
        data.edge_index is None and (not data.num_nodes or any(key in data for key in OTHER_EDGE_NAMES))
    ):
        raise InputError(f"from_pyg takes Data with an edge_index, or a batch or list of them, not {data!r:.60}.")
    return data


def convert_attribute(value: Any) -> Any:
    """Copy a tensor to an array or a sparse matrix, and flatten the nested lists of a batch."""
    if isinstance(value, list) and value and all(isinstance(item, list) for item in value):
        return list(chain.from_iterable(value))
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    if "sparse" not in str(tensor.layout):
        return np.atleast_1d(tensor.numpy()).copy()
    from scipy.sparse import coo_array

    entries = tensor.to_sparse_coo().coalesce()
    return coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), tuple(entries.shape))


def pop_attribute(attributes: dict[str, Any], name: str, row_count: int, origin: str = ORIGIN) -> Any:
    values = attributes.pop(name)
    if len(values) != row_count:
        raise InputError(f"{origin}: {name} has {len(values):,} rows, expected {row_count:,}. Correct or delete it.")
    return values


def pop_edge_columns(attributes: dict[str, Any], edge_count: int, origin: str = ORIGIN) -> list[pl.Series]:
    columns = []
    weight_name = "edge_weight" if "edge_weight" in attributes else "weight"
    if weight_name in attributes:
        columns.append(pl.Series("weight", np.ravel(pop_attribute(attributes, weight_name, edge_count, origin))))
    if "edge_type" in attributes:
        relations = pl.Series("relation", pop_attribute(attributes, "edge_type", edge_count, origin))
        names = attributes.pop("relation_names", None)
        columns.append(relations if names is None else pl.Series("relation", names).gather(relations))
    if "edge_attr" in attributes and edge_count:
        features = np.reshape(pop_attribute(attributes, "edge_attr", edge_count, origin), (edge_count, -1))
        columns += split_matrix_columns("edge_attr", features)
    return columns


def _build_target_column(y: Any, classes: list[Any] | None, node_types: Any, notes: list[str]) -> pl.Series:
    """Floats other than -1, 0 and 1 are regression targets. -1 is a missing label, unless the classes are -1 and 1."""
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "if":  # a row of only -1 or NaN is missing
        y = np.where(((y == -1) | np.isnan(y)).all(axis=1, keepdims=True), 0, y)
    (column,) = build_target_columns(f"{ORIGIN}: y", y)
    if column.dtype.is_float() and not column.drop_nans().is_in([-1.0, 0.0, 1.0]).all():
        return column.alias("target")
    if column.dtype.is_numeric() and (is_missing := y.ravel() == -1).any():
        if classes is None:
            is_missing &= ~_mark_sign_classes(y.ravel(), node_types)
        notes += format_nonzero_count(int(is_missing.sum()), "label", "of -1 taken as missing")
        column = column.set(pl.Series(is_missing), None)
    if classes is None:
        return column
    names = pl.element().replace_strict({str(code): str(name) for code, name in enumerate(classes)})
    return cast_to_text(column).str.split("|").list.eval(names).list.join("|")


def _mark_sign_classes(y: Any, node_types: Any) -> Any:
    """Mark the rows where -1 and 1 are the two classes. `to_homogeneous` fills a node type without `y` with -1."""
    if not np.isin(y[~np.isnan(y)], (-1, 1)).all():
        return np.False_
    node_types = node_types if isinstance(node_types, np.ndarray) and node_types.shape == y.shape else np.zeros(len(y))
    return np.isin(node_types, node_types[y == 1])


def is_symmetric(edge_index: Any, columns: list[pl.Series]) -> bool:
    """PyG has no direction flag: an undirected graph lists each edge both ways, with the same attributes."""
    by_name = {column.name: column for column in columns}
    relations = by_name["relation"].rank("dense").to_numpy() if "relation" in by_name else None
    weights = by_name["weight"].to_numpy() if "weight" in by_name else None
    forward = PackedArcs.pack(edge_index[0], edge_index[1], relations, weights).merge_duplicates()
    reverse = PackedArcs.pack(edge_index[1], edge_index[0], relations, weights).merge_duplicates()
    if not np.array_equal(forward.keys, reverse.keys) or not np.all(forward.weights == reverse.weights):
        return False
    features = [column for column in columns[2:] if column.name not in ("weight", "relation")]
    if not features:
        return True
    features = [cast_to_text(column) if column.dtype == pl.Object else column for column in features]
    frame = pl.DataFrame({str(index): column for index, column in enumerate(features)})
    hashes = (frame.hash_rows().to_numpy() >> 24).astype(np.float64)  # 40 bits, so that their sums are exact
    forward = PackedArcs.pack(edge_index[0], edge_index[1], relations, hashes).merge_duplicates()
    reverse = PackedArcs.pack(edge_index[1], edge_index[0], relations, hashes).merge_duplicates()
    return bool(np.all(forward.weights == reverse.weights))


def to_pyg(graph: CSRGraph) -> Any:
    """`y` and the masks are those of the graphs of a collection if they have them, and otherwise of the nodes."""
    from torch_geometric.data import Batch

    graph_attributes, graph_classes = export_targets(graph.graph_data or NodeData())
    node_attributes, node_classes = export_targets(graph.node_data)
    metadata = graph_classes if "y" in graph_attributes else node_classes
    node_attributes = {name: value for name, value in node_attributes.items() if name not in graph_attributes}
    blocks = [] if graph.node_data.matrix is None else [converters.copy_to_dense(graph.node_data.matrix)]
    node_attributes |= export_features("x", "", converters.infer_column_types(graph.node_data.features), blocks)
    if not graph.ids.equals(pl.int_range(graph.num_nodes, eager=True), check_dtypes=True):
        node_attributes["ids"] = graph.ids
    edge_attributes = export_features("edge_attr", "edge_", converters.build_arc_feature_columns(graph), [])
    if graph.weights is not None:
        edge_attributes["edge_weight"] = graph.weights.astype(np.float32)
    if graph.relations is not None:
        codes, relation_names = _encode_names(pl.Series(graph.relation_names), "relation_names")
        edge_attributes["edge_type"] = codes[graph.relations]
        metadata |= relation_names
    edge_index = np.stack([graph.sources(), graph.indices]).astype(np.int64)
    if graph.graph_data is None:
        return _build_data(edge_index, graph.num_nodes, node_attributes | edge_attributes).update(metadata)

    graph_ids = graph.graph_data.graph
    assert graph_ids is not None
    assert graph.node_data.graph is not None
    membership = graph.node_data.graph.replace_strict(graph_ids, pl.int_range(len(graph_ids), eager=True)).to_numpy()
    arc_groups = _group_indices(membership[edge_index[0]], len(graph_ids))
    local_indices = np.empty(graph.num_nodes, np.int64)
    data_list = []
    for index, nodes in enumerate(_group_indices(membership, len(graph_ids))):
        local_indices[nodes] = np.arange(len(nodes))
        selections = (node_attributes, nodes), (edge_attributes, arc_groups[index]), (graph_attributes, [index])
        attributes = {name: values[rows] for group, rows in selections for name, values in group.items()}
        data_list.append(_build_data(local_indices[edge_index[:, arc_groups[index]]], len(nodes), attributes))
    metadata["graph_ids"] = converters.build_node_frame(graph.graph_data, None)["graph"].to_list()
    return Batch.from_data_list(data_list).update(metadata)


def _group_indices(groups: Any, group_count: int) -> list[Any]:
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups, minlength=group_count).cumsum()[:-1])


def _build_data(edge_index: Any, node_count: int, attributes: Attributes) -> Any:
    from torch_geometric.data import Data

    return Data.from_dict(convert_to_tensors({"edge_index": edge_index, "num_nodes": node_count, **attributes}))


def convert_to_tensors(attributes: Attributes) -> Attributes:
    """Arrays become tensors, and series lists."""
    import torch

    tensors = {name: torch.from_numpy(values) for name, values in attributes.items() if isinstance(values, np.ndarray)}
    lists = {name: values.to_list() for name, values in attributes.items() if isinstance(values, pl.Series)}
    return attributes | tensors | lists


def export_features(matrix_name: str, prefix: str, columns: list[pl.Series], blocks: list[Any]) -> Attributes:
    """Stack `blocks` and the numeric columns, with NaN for missing values. Any other column keeps its name."""
    attributes: Attributes = {}
    for column in columns:
        name = prefix + column.name
        if converters.is_numeric_feature(column):
            blocks.append(column.cast(pl.Float32).to_numpy()[:, None])
        else:
            attributes[f"{name}_attribute" if name in RESERVED_NAMES else name] = column
    return attributes | ({matrix_name: np.hstack(blocks, dtype=np.float32)} if blocks else {})


def export_targets(data: NodeData) -> tuple[Attributes, Attributes]:
    """Return `y` and the masks, and separately any class names."""
    masks: Attributes = {}
    if data.split is not None:
        masks = {f"{name}_mask": data.split.eq_missing(name).to_numpy(writable=True) for name in SPLIT_VALUE_PATTERNS}
    if data.label is None:
        return masks | ({} if data.target is None else {"y": data.target.to_numpy().astype(np.float32)}), {}
    labels = pl.DataFrame({"name": data.label.str.split("|")}).with_row_index().explode("name").drop_nulls()
    rows = labels["index"].to_numpy()
    codes, classes = _encode_names(labels["name"].str.strip_chars(), "classes")
    if len(rows) > data.label.count():
        y = np.zeros((data.count, codes.max() + 1), np.float32)
        y[rows, codes] = 1
    else:
        y = np.full(data.count, -1)
        y[rows] = codes
    return masks | {"y": y}, classes


def _encode_names(names: pl.Series, key: str) -> tuple[Any, Attributes]:
    """Return a code for each name, and under `key` the name of each code. Small integers are their own codes."""
    if names.str.contains(r"^(0|[1-9][0-9]{0,3})$").all():
        return names.cast(pl.Int64).to_numpy(), {}
    vocabulary = names.unique().sort()
    return vocabulary.search_sorted(names).cast(pl.Int64).to_numpy(), {key: vocabulary.to_list()}
