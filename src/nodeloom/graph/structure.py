"""`CSRGraph`: the fields of a graph and what is derived from them. `Graph` adds the constructors and converters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nodeloom.config import ReadOptions
from nodeloom.config.errors import InputError
from nodeloom.graph.arcs import CHUNK_SIZE, PackedArcs, argsort_stable
from nodeloom.graph.attributes import NodeData
from nodeloom.graph.stores import UNTYPED_EDGE_STORE_NAME, EdgeStore, NodeStore
from nodeloom.runtime.diagnostics import Diagnostics, create_notes, format_account
from nodeloom.runtime.formatting import format_count, format_name_list, format_nonzero_count
from nodeloom.tables.ids import concat_ids
from nodeloom.tables.roles import ColumnInfo
from nodeloom.tables.table import Table

Store = TypeVar("Store", NodeStore, EdgeStore)


@dataclass(frozen=True, eq=False, repr=False)
class CSRGraph:
    ids: pl.Series
    indptr: NDArray[np.int64]
    indices: NDArray[np.int32]
    weights: NDArray[np.float64] | None = None
    directed: bool = False
    relations: NDArray[np.int32] | None = None  # indices into `relation_names`
    relation_names: tuple[str, ...] = ()
    diagnostics: Diagnostics = ()  # how the input was read; the first gives its origin and size
    columns: tuple[ColumnInfo, ...] = ()
    node_data: NodeData = field(default_factory=NodeData)
    edge_stores: tuple[EdgeStore, ...] = ()  # one per relation if typed, else one if there are further columns
    graph_data: NodeData | None = None  # one row per graph of a collection
    read_options: ReadOptions = field(default_factory=ReadOptions)
    directed_arcs: PackedArcs | None = None  # as listed, if there is one relation and nothing declares a direction
    merges_by_pair: bool = False  # `undirected` sums only unequal reciprocal weights, as models of 0.2.0 expect
    node_stores: tuple[NodeStore, ...] = ()  # empty unless the graph is typed
    labeled_type: str | None = None  # the node type whose labels `node_data` holds
    repeated_rows: PackedArcs | None = None  # without `edge_stores`: each row that repeats an earlier one
    listed_rows: PackedArcs | None = None  # without `edge_stores`, if the table is small: its rows in input order

    @property
    def account(self) -> str:
        """How the input was read: `diagnostics` as one line."""
        return format_account(self.diagnostics)

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return len(self.ids)

    @property
    def num_edges(self) -> int:
        """The number of edges. An undirected edge counts once."""
        if self.directed:
            return int(np.count_nonzero(self.compute_edge_mask())) if self.node_stores else len(self.indices)
        return (len(self.indices) + self.num_self_loops) // 2

    @cached_property
    def num_self_loops(self) -> int:
        """The number of edges that join a node to itself."""
        return sum(int(np.count_nonzero(sources == self.indices[arcs])) for arcs, sources in self.iter_arc_chunks())

    @property
    def num_isolated(self) -> int:
        """The number of nodes without any edge, not even a self-loop."""
        return int(np.count_nonzero(self.degrees() == 0))

    def sources(self) -> NDArray[np.int32]:
        """Return the source node of each arc, with the shape of `indices`."""
        return np.repeat(np.arange(self.num_nodes, dtype=np.int32), np.diff(self.indptr))

    def degrees(self) -> NDArray[np.int64]:
        """Return each node's number of outgoing arcs, plus incoming arcs if directed. Shape `(num_nodes,)`."""
        degrees = np.diff(self.indptr)
        if self.directed:
            targets = self.indices[self._compute_directed_mask()] if self.node_stores else self.indices
            np.add.at(degrees, targets, 1)  # `bincount` would first copy the indices to 64 bits
        return degrees

    def iter_arc_chunks(self) -> Iterator[tuple[slice, NDArray[np.int32]]]:
        """Yield slices of arcs that fit in the CPU cache, each with its `sources`."""
        node_bounds = np.unique([0, *self.indptr.searchsorted(range(0, len(self.indices), CHUNK_SIZE)), self.num_nodes])
        for start, stop in pairwise(node_bounds):
            offsets = self.indptr[start : stop + 1]
            yield slice(offsets[0], offsets[-1]), np.repeat(np.arange(start, stop, dtype=np.int32), np.diff(offsets))

    def compute_relative_weights(self) -> NDArray[np.float64]:
        """Return each arc's weight divided by the mean positive weight, which removes the unit."""
        return np.ones(len(self.indices)) if self.weights is None else scale_to_unit_mean(self.weights)

    def compute_edge_mask(self) -> NDArray[np.bool_]:
        """Return a mask that selects one arc of each edge."""
        return (self.sources() <= self.indices) | self._compute_directed_mask()

    def _compute_directed_mask(self) -> NDArray[np.bool_]:
        """Return whether each arc is a directed edge. A directed typed graph may have undirected edge types too."""
        if self.directed and self.node_stores and self.relations is not None:
            undirected_names = [store.name for store in self.edge_stores if not store.directed]
            return np.isin(self.relation_names, undirected_names, invert=True)[self.relations]
        return np.full(len(self.indices), self.directed)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is immutable, and scikit-learn copies an estimator's parameters for each fit

    def simple(self) -> Self:
        """Return the graph that random walks use: relations summed, zero weights dropped, and no weights if uniform."""
        graph = self
        if graph.relations is not None or (graph.weights is not None and not graph.weights.all()):
            weights = np.ones(len(graph.indices)) if graph.weights is None else graph.weights
            mask = weights > 0
            arcs = PackedArcs.pack(graph.sources()[mask], graph.indices[mask], None, weights[mask]).merge_duplicates()
            graph = replace(
                graph, relations=None, relation_names=(), edge_stores=(), repeated_rows=None, listed_rows=None
            )
            graph = graph.replace_arcs(arcs)
        if graph.weights is not None and (graph.weights == graph.weights[:1]).all():
            graph = replace(graph, weights=None)
        return graph

    def undirected(self) -> Self:
        """Return the undirected graph. Reciprocal arcs are summed, unless every such pair has equal weights."""
        if not self.directed:
            return self
        arcs, _, _ = self.pack_arcs().symmetrize(
            self.merges_by_pair or bool(self.node_stores)
        )  # tables stay independent
        return replace(self, directed=False).replace_arcs(arcs)

    def restore_direction(self) -> Self:
        """Return an undirected graph as directed if it is typed or has `directed_arcs`, and otherwise this graph."""
        if self.node_stores and not self.directed:
            return self.orient_edges()
        arcs = self.directed_arcs
        if arcs is None:
            return self
        arcs = replace(arcs, weights=None) if self.weights is None else arcs
        graph = replace(self, directed=True, directed_arcs=None).replace_arcs(arcs)
        note = f"the single relation taken from source to target: {graph.format_summary()}"
        return replace(graph, diagnostics=self.diagnostics + create_notes("input", note))

    def orient_edges(self) -> Self:
        """Return the directed graph of those arcs that a row of `edge_stores` lists, without their inverses."""
        is_listed = np.zeros(len(self.indices) + 1, np.bool_)  # the last entry takes the rows without an arc
        is_listed[self.find_arcs(PackedArcs.concatenate([store.rows for store in self.edge_stores]))] = True
        stores = tuple(replace(store, directed=True) for store in self.edge_stores)
        return replace(self, directed=True, edge_stores=stores).replace_arcs(self.pack_arcs().filter(is_listed[:-1]))

    def pack_arcs(self) -> PackedArcs:
        return PackedArcs.pack(self.sources(), self.indices, self.relations, self.weights)

    def find_arcs(self, rows: PackedArcs) -> NDArray[np.intp]:
        """Return the index of the arc with the endpoints and relation of each of `rows`, or -1 if there is none."""
        relations = None if self.relations is None else np.concatenate([self.relations, rows.relations])
        endpoints = np.concatenate([self.sources(), rows.sources]), np.concatenate([self.indices, rows.targets])
        arc_keys, row_keys = np.split(PackedArcs.pack(*endpoints, relations, None).keys, [len(self.indices)])
        order = argsort_stable(row_keys)  # a search in sorted order stays in the CPU cache
        indices = np.empty(len(rows), np.intp)
        indices[order] = arc_keys.searchsorted(row_keys[order])
        return np.where(np.append(arc_keys, -1)[indices] == row_keys, indices, -1)

    def iter_edge_stores(self) -> Iterator[EdgeStore]:
        """Yield `edge_stores`, or else a store derived from the adjacency, with a row for each edge and each repeat."""
        if self.edge_stores:
            yield from self.edge_stores
            return
        arcs = self.pack_arcs()
        repeats = self.repeated_rows
        if repeats is not None:
            repeats = repeats.filter(self.find_arcs(repeats) >= 0)
            if not self.directed:
                sources, targets = np.sort([repeats.sources, repeats.targets], axis=0)
                repeats = PackedArcs.pack(sources, targets, repeats.relations, repeats.weights)
            if arcs.weights is None or repeats.weights is None:
                repeats = replace(repeats, weights=None)
            else:  # what remains of an arc's weight is that of its first row
                repeat_sums = np.bincount(self.find_arcs(repeats), repeats.weights, len(arcs))
                arcs = replace(arcs, weights=np.maximum(arcs.weights - repeat_sums, 0))
        rows = arcs if self.directed else arcs.filter(self.compute_edge_mask())
        rows = rows if repeats is None else PackedArcs.concatenate([rows, repeats])
        yield EdgeStore(
            UNTYPED_EDGE_STORE_NAME,
            None,
            None,
            rows,
            NodeData(len(rows), Table("the edges", [])),
            has_direction=self.directed,
        )

    def replace_edge_stores(self, stores: Sequence[EdgeStore]) -> Self:
        """Return the graph whose adjacency is derived from `stores`. It has no weights if this one has none."""
        parts = []
        for store in stores:
            arcs = (replace(store.rows, weights=None) if self.weights is None else store.rows).merge_duplicates()
            if not self.directed or (self.node_stores and not store.directed):
                arcs, _, _ = arcs.symmetrize(self.merges_by_pair)
            if len(stores) > 1 and arcs.weights is not None:  # tables differ in unit
                arcs = replace(arcs, weights=scale_to_unit_mean(arcs.weights))
            parts.append(arcs)
        arcs = parts[0] if len(parts) == 1 else PackedArcs.concatenate(parts).merge_duplicates()
        graph = replace(self, edge_stores=tuple(stores), directed_arcs=None, repeated_rows=None, listed_rows=None)
        return graph.replace_arcs(arcs)

    def select_edge_rows(self, masks: Mapping[str, NDArray[np.bool_]]) -> Self:
        """Return the graph of only some rows, with all its nodes. `masks` is by store name; other stores stay whole."""
        stores = self.iter_edge_stores()
        return self.replace_edge_stores(
            [item.filter_rows(masks[item.name]) if item.name in masks else item for item in stores]
        )

    def get_node_store(self, name: str) -> NodeStore:
        """Return the store of the node type `name`, or raise `InputError`."""
        return _get_named_store(self.node_stores, name, "node_type")

    def get_edge_store(self, name: str) -> EdgeStore:
        """Return the store of the edge type `name`, or raise `InputError`."""
        return _get_named_store(self.edge_stores if self.node_stores else (), name, "edge_type")

    def get_table_options(self, name: str) -> ReadOptions:
        """Return `read_options` for the node or edge type `name`: a declared `name.column` becomes `column`."""
        options = self.read_options
        categorical, text = (
            tuple(column.removeprefix(f"{name}.") for column in columns or ()) or None
            for columns in (options.categorical, options.text)
        )
        return replace(options, categorical=categorical, text=text)

    @property
    def labeled_store(self) -> NodeStore | None:
        """The store of the node type whose labels `node_data` holds, or None."""
        return None if self.labeled_type is None else self.get_node_store(self.labeled_type)

    def select_node_type(self, name: str | None = None) -> Self:
        """Return the graph whose `node_data` holds the labels of the node type `name`.

        Raises:
            InputError: If there is no such type, or if `name` is None, no type is selected and several have labels.
        """
        if name is None and self.labeled_type is None:
            names = [store.name for store in self.node_stores if store.is_labeled]
            if len(names) > 1:
                listed = format_name_list(list(map(repr, names)))
                raise InputError(f"The node types {listed} each have labels. Choose one with `node_type`.")
            name = next(iter(names), None)
        if name is None:
            return self
        return replace(self, labeled_type=name, node_data=self.get_node_store(name).build_label_data(self.num_nodes))

    def build_id_frame(self, indices: Any = None) -> pl.DataFrame:
        """Return the columns that identify the nodes `indices`, by default all: `id`, or `type` and `id` if typed."""
        if not self.node_stores:
            frame = self.ids.to_frame("id")
        else:
            names = pl.Series("type", [store.name for store in self.node_stores])
            ids = concat_ids([store.ids for store in self.node_stores])
            types = self.compute_node_types()
            frame = pl.DataFrame([names.gather(types), ids])
            if indices is not None and len(selected := np.unique(types[np.asarray(indices, np.int64)])) == 1:
                dtype = self.node_stores[selected[0]].ids.dtype  # integers stay so beside a type with text ids
                frame = frame.with_columns(ids.cast(dtype, strict=False))
        return frame if indices is None else frame[np.asarray(indices, np.int64)]

    def compute_node_types(self) -> NDArray[np.int32]:
        """Return the index in `node_stores` of each node's type, which is 0 in a graph without types."""
        counts = [len(store.ids) for store in self.node_stores] or [self.num_nodes]
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)

    def adapt_to_model(self, options: ReadOptions, merges_by_pair: bool) -> Self:
        """Take the direction and weights that the input left open from `options`, those of a model's training graph."""
        graph = self.restore_direction() if options.directed else self
        if not len(graph.indices):
            return replace(graph, directed=bool(options.directed), weights=np.zeros(0))
        return replace(graph, merges_by_pair=True) if merges_by_pair and graph.directed else graph

    def replace_arcs(self, arcs: PackedArcs) -> Self:
        indptr = arcs.compute_indptr(self.num_nodes)
        relations = None if self.relations is None else arcs.relations
        return replace(self, indptr=indptr, indices=arcs.targets, weights=arcs.weights, relations=relations)

    def format_summary(self) -> str:
        sizes = [format_count(self.num_nodes, "node"), format_count(self.num_edges, "edge")]
        kinds = ["directed" if self.directed else "undirected", "unweighted" if self.weights is None else "weighted"]
        types = format_nonzero_count(len(self.node_stores), "node type")
        types += format_nonzero_count(len(self.relation_names), "edge type" if types else "relation")
        return ", ".join(sizes + kinds + types)


def scale_to_unit_mean(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `weights` divided by the mean of the positive ones."""
    if not weights.any():
        return np.zeros(len(weights))
    scaled: NDArray[np.float64] = weights / weights.max()  # first, so that the sum cannot overflow
    scaled *= np.count_nonzero(scaled) / float(scaled.sum())
    return scaled


def _get_named_store(stores: Sequence[Store], name: str, option: str) -> Store:
    for store in stores:
        if store.name == name:
            return store
    names = format_name_list([repr(store.name) for store in stores])
    hint = f"The types are {names}." if names else "This graph has no types, so omit it."
    raise InputError(f"`{option}` {name!r} is an unknown type. {hint}")


def map_relation_indices(model_names: tuple[str, ...], graph_names: tuple[str, ...]) -> NDArray[np.int32]:
    """Return the index in `model_names` of each of `graph_names`."""
    if not graph_names:
        raise InputError("The model was trained with relations, and these edges have none. Add a relation column.")
    indices = {name: index for index, name in enumerate(model_names)}
    if unknown := format_name_list([repr(name) for name in graph_names if name not in indices]):
        raise InputError(f"The model was not trained on the relations {unknown}. Remove them, or retrain it.")
    return np.array([indices[name] for name in graph_names], np.int32)


def format_weight_hint(graph: CSRGraph) -> str:
    """Return the suffix of an error about missing edges, which is empty unless ignoring the weights would add some."""
    return " To ignore weights, use `unweighted=True`." if graph.weights is not None and not graph.weights.all() else ""
