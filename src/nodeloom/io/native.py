"""The `.nodeloom` file: a whole graph in its in-memory layout.

Opening reads only the index. Each field is memory-mapped and validated on first use, before any kernel can read it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.io.codec import DataclassCodec, StoredClass
from nodeloom.io.files import POLARS_READ_ERRORS
from nodeloom.io.matrices import validate_sparse_indices
from nodeloom.io.mmap_safetensors import NATIVE_EXTENSION, MappedTensorFile, write_tensor_file
from nodeloom.io.native_migration import FIRST_VERSION_WITH_STORES, convert_edge_tables, migrate_index
from nodeloom.io.output import AnyPath, atomic_write, get_output_format
from nodeloom.runtime.diagnostics import Diagnostic
from nodeloom.tables.roles import ColumnInfo
from nodeloom.tables.table import Table, cast_to_text

VERSION = 3

# These tags and keys are the format. A structural change needs a new version and a step in `native_migration`.
SCHEMA = {
    "Reading": StoredClass("config.options:ReadOptions"),
    "Diagnostic": StoredClass("runtime.diagnostics:Diagnostic"),
    "NodeData": StoredClass(
        "graph.attributes:NodeData",
        feature_matrix="given_matrix",
        graph_ids="given_graph",
        has_integer_graph_ids="integer_graphs",
    ),
    "NodeStore": StoredClass("graph.stores:NodeStore"),
    "EdgeStore": StoredClass("graph.stores:EdgeStore"),
    "Table": StoredClass(
        "tables.table:Table", space_delimited="spaced", interned_ids="numbering", id_column_index="key"
    ),
    "Roles": StoredClass("tables.roles:ColumnRoles", indices="at"),
    "Matrix": StoredClass("tables.matrix:FeatureMatrix", row_indices="places"),
    "Arcs": StoredClass("graph.arcs:PackedArcs"),
}
GRAPH_KEYS = {"read_options": "reading"}  # the stored key of each renamed field of `Graph`
DECODE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, *POLARS_READ_ERRORS)


class GraphCodec(DataclassCodec):
    """Adds lists, and columns of any dtype, each stored as the bytes of an Arrow IPC file."""

    def encode(self, value: Any, path: str = "graph") -> Any:
        match value:
            case list():
                return {"list": self.encode(tuple(value), path)}
            case pl.Series():
                column = cast_to_text(value) if value.dtype == pl.Object else value
                buffer = BytesIO()
                column.to_frame("column").write_ipc(buffer)
                return {"column": self.encode((value.name, np.frombuffer(buffer.getbuffer(), np.uint8)), path)}
            case Table():  # only endpoint columns are interned, and those are not stored
                return super().encode(replace(value, interned_ids=None), path)
        return super().encode(value, path)

    def decode(self, node: Any) -> Any:
        match node:
            case {"list": items}:
                return list(self.decode(items))
            case {"column": [name, data]}:
                return pl.read_ipc(self.decode(data).tobytes()).to_series().alias(name)
            case {"sparse": _}:
                return validate_sparse_indices(super().decode(node))
            case {"Matrix": _}:
                matrix = super().decode(node)
                is_small = isinstance(matrix.values, np.ndarray) and not matrix.is_large
                return replace(matrix, values=np.array(matrix.values)) if is_small else matrix
        return super().decode(node)


def write_native(graph: Graph, path: AnyPath) -> None:
    get_output_format(path, [NATIVE_EXTENSION])
    codec = GraphCodec(SCHEMA)
    names = [field.name for field in fields(Graph)]
    index = {GRAPH_KEYS.get(name, name): codec.encode(getattr(graph, name), name) for name in names}
    with atomic_write(path) as file:
        write_tensor_file(file, VERSION, index, codec.arrays)


def read_native(path: Path) -> Graph:
    if not path.exists():
        raise InputError(f"{path}: no such file. Give the path of a readable file.")
    if not path.is_file():
        raise InputError(f"{path}: a .nodeloom file is memory-mapped, so it cannot be a pipe or a directory.")
    with _translate_read_errors(path):
        file = MappedTensorFile(path, VERSION)
        migrate_index(file.index, file.version)
        return MappedGraph.from_file(file)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except DECODE_ERRORS:
        raise InputError(f"{path}: the file is truncated or damaged. Copy it or convert the graph again.") from None


def _define_lazy_field(name: str, is_valid: Callable[[Any, Graph], bool]) -> Any:
    def load_field(graph: "MappedGraph") -> Any:
        with _translate_read_errors(graph.file.path):
            value = graph.decode_field(name)
            if not is_valid(value, graph):
                raise ValueError(name)
        return value

    return cached_property(load_field)


def _is_bounded_array(values: Any, dtype: type, length: int, limit: float) -> bool:
    """Return whether `values` has this dtype and length, and lies in [0, `limit`)."""
    if values.dtype != dtype or values.shape != (length,):
        return False
    return bool(length == 0 or 0 <= values.min() <= values.max() < limit)


def _is_valid_indptr(indptr: Any, graph: Graph) -> bool:
    return _is_bounded_array(np.diff(indptr), np.int64, graph.num_nodes, np.inf) and indptr[0] == 0


def _is_valid_indices(indices: Any, graph: Graph) -> bool:
    return _is_bounded_array(indices, np.int32, graph.indptr[-1], graph.num_nodes)


def _is_valid_weights(weights: Any, graph: Graph) -> bool:
    return weights is None or _is_bounded_array(weights, np.float64, graph.indptr[-1], np.inf)


def _is_valid_relations(relations: Any, graph: Graph) -> bool:
    return relations is None or _is_bounded_array(relations, np.int32, graph.indptr[-1], len(graph.relation_names))


def _is_valid_rows(rows: Any, graph: Graph) -> bool:
    if rows is None:
        return True
    count = len(rows)
    limits = {"sources": graph.num_nodes, "targets": graph.num_nodes, "relations": max(1, len(graph.relation_names))}
    has_valid_weights = rows.weights is None or _is_bounded_array(rows.weights, np.float64, count, np.inf)
    key_limit = 1 << (2 * rows.node_bits + rows.relation_bits)
    if not has_valid_weights or not _is_bounded_array(rows.keys, np.int64, count, key_limit):
        return False
    return all(_is_bounded_array(getattr(rows, name), np.int32, count, limit) for name, limit in limits.items())


def _is_valid_edge_stores(stores: Any, graph: Graph) -> bool:
    return all(
        _is_valid_rows(store.rows, graph)
        and store.data.count == store.num_rows
        and all(len(column) == store.num_rows for column in store.data.table.columns)
        for store in stores
    )


def _is_valid_node_stores(stores: Any, graph: Graph) -> bool:
    bounds = [0, *(store.stop for store in stores)]
    is_contiguous = [store.start for store in stores] == bounds[:-1] and (not stores or bounds[-1] == graph.num_nodes)
    return is_contiguous and all(store.data.count == len(store.ids) >= store.data.num_listed for store in stores)


def _is_valid_directed_arcs(arcs: Any, graph: Graph) -> bool:
    if arcs is None:
        return True
    is_sorted = arcs.relation_bits == 0 and (np.diff(arcs.keys) > 0).all()
    if not is_sorted or not _is_bounded_array(arcs.keys, np.int64, len(arcs), graph.num_nodes << arcs.node_bits):
        return False
    has_valid_weights = arcs.weights is None or _is_bounded_array(arcs.weights, np.float64, len(arcs), np.inf)
    return has_valid_weights and _is_bounded_array(arcs.targets, np.int32, len(arcs), graph.num_nodes)


class MappedGraph(Graph):
    """A graph backed by its file. `dataclasses.replace` loads every field, and its result needs no file."""

    file: MappedTensorFile

    ids = _define_lazy_field("ids", lambda ids, _: ids.dtype in (pl.String, pl.Int64) and not ids.has_nulls())
    indptr = _define_lazy_field("indptr", _is_valid_indptr)
    indices = _define_lazy_field("indices", _is_valid_indices)
    weights = _define_lazy_field("weights", _is_valid_weights)
    relations = _define_lazy_field("relations", _is_valid_relations)
    node_data = _define_lazy_field("node_data", lambda data, graph: data.count == graph.num_nodes)
    directed_arcs = _define_lazy_field("directed_arcs", _is_valid_directed_arcs)
    repeated_rows = _define_lazy_field("repeated_rows", _is_valid_rows)
    listed_rows = _define_lazy_field("listed_rows", _is_valid_rows)
    node_stores = _define_lazy_field("node_stores", _is_valid_node_stores)
    edge_stores = _define_lazy_field("edge_stores", _is_valid_edge_stores)
    graph_data = _define_lazy_field("graph_data", lambda data, _: data is None or data.count >= data.num_listed)

    @classmethod
    def from_file(cls, file: MappedTensorFile) -> "MappedGraph":
        graph = cls.__new__(cls)
        vars(graph).update(file=file)
        summary, *details = graph.decode_field("diagnostics") or [Diagnostic("input", "memory")]
        vars(graph).update(
            {name: graph.decode_field(name) for name in ("directed", "relation_names", "labeled_type")},
            # Only the user who opens the file may name a model to download.
            read_options=replace(graph.decode_field("read_options"), text_encoder=None),
            columns=tuple(ColumnInfo(*column) for column in graph.decode_field("columns")),
            diagnostics=(replace(summary, message=f"{file.path}, saved from {summary.message}"), *details),
        )
        return graph

    def decode_field(self, name: str) -> Any:
        value = GraphCodec(SCHEMA, self.file).decode(self.file.index[GRAPH_KEYS.get(name, name)])  # type: ignore[arg-type]
        is_older = name == "edge_stores" and self.file.version < FIRST_VERSION_WITH_STORES
        return convert_edge_tables(self, *value) if is_older else value

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, tuple(getattr(self, field.name) for field in fields(Graph))
