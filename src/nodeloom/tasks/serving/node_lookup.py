"""`NodeLookup`: from the ids in a query to node indices, in time that does not depend on the size of the graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import polars as pl

from nodeloom.backends.array_types import Int32Array
from nodeloom.config.errors import InputError, UnknownNodeError
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, IdIndex
from nodeloom.graph.id_spaces import find_declared_kinds
from nodeloom.graph.stores import TYPE_SEPARATOR
from nodeloom.runtime.formatting import format_name_list
from nodeloom.tables.ids import BIPARTITE_PREFIXES
from nodeloom.tables.objects import build_node_table, build_series, is_column_dict, is_frame, read_column_dict


def format_id(id: object, parameter: str) -> str:
    """Return the text by which an id is matched, so that `7`, `7.0` and `"7"` name one node."""
    if isinstance(id, str) and id:
        return id
    if not isinstance(id, bool) and (isinstance(id, Integral) or (isinstance(id, Real) and id % 1 == 0)):
        return str(int(id))  # type: ignore[call-overload]
    raise InputError(f"`{parameter}` holds {id!r}, which is no id. An id is non-empty text or an integer.")


def convert_array(values: Any) -> Any:
    """Return a torch tensor or a 0-dimensional array as Python values, and anything else unchanged."""
    return values.tolist() if hasattr(values, "detach") or getattr(values, "ndim", None) == 0 else values


@dataclass(frozen=True, eq=False)
class NodeLookup:
    indices: dict[str | None, IdIndex]  # within each node type, which is None in a graph without types
    starts: dict[str | None, int]
    has_side_prefixes: bool  # every id starts with `left:` or `right:`
    kinds: Sequence[str] = ()  # of sources and targets without types. An id that both have is `kind:id` for one.

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        if graph.node_stores:
            indices: dict[str | None, IdIndex] = {item.name: IdIndex.from_ids(item.ids) for item in graph.node_stores}
            return cls(indices, {store.name: store.start for store in graph.node_stores}, False)
        index = IdIndex.from_ids(graph.ids)
        return cls(
            {None: index},
            {None: 0},
            all(id.startswith(BIPARTITE_PREFIXES) for id in index.initial),
            find_declared_kinds(graph),
        )

    def append_ids(self, graph: Graph, node_type: str | None, ids: list[str]) -> Self:
        """Return the lookup of `graph`, in which `ids` are the last nodes of `node_type`."""
        starts: dict[str | None, int] = {store.name: store.start for store in graph.node_stores} or {None: 0}
        return replace(self, indices=self.indices | {node_type: self.indices[node_type].append_ids(ids)}, starts=starts)

    def list_ids(self, ids: Any, parameter: str) -> list[str]:
        """Return the text of one id, of a sequence of ids, or of the columns `id` and any `type` of a frame."""
        ids = convert_array(ids)
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            return [format_id(ids, parameter)]
        if not is_frame(ids) and not is_column_dict(ids):
            return [format_id(id, parameter) for id in ids]
        table = read_column_dict(ids, parameter) if isinstance(ids, dict) else build_node_table(ids, parameter)
        columns = {column.name: column for column in table.columns}
        if "id" not in columns and len(columns) != 1:
            raise InputError(f"`{parameter}` has several columns, and none is named id. Pass the column of ids.")
        texts = self.list_ids(columns["id"] if "id" in columns else next(iter(columns.values())), parameter)
        if None in self.indices or not columns.keys() >= {"type", "id"}:
            return texts
        return [f"{name}{TYPE_SEPARATOR}{text}" for name, text in zip(columns["type"], texts, strict=True)]

    def normalize_id(self, id: str, node_type: str | None, side: int | None) -> str:
        """Return `id` as the graph has it: without the prefix `type:`, or with that of `side`, 0 for a source."""
        if node_type is not None:
            is_known = self.indices[node_type].get_index(id) != UNKNOWN_INDEX
            return id if is_known else id.removeprefix(node_type + TYPE_SEPARATOR)
        if self.has_side_prefixes and side is not None and not id.startswith(BIPARTITE_PREFIXES):
            return BIPARTITE_PREFIXES[side] + id
        if self.kinds and side is not None:
            key = self.kinds[side] + TYPE_SEPARATOR + id
            return id if self.indices[None].get_index(key) == UNKNOWN_INDEX else key
        return id

    def get_index(self, id: str, node_type: str | None, side: int | None = None) -> int:
        """Return the index of a node of `node_type`, or `UNKNOWN_INDEX`."""
        index = self.indices[node_type].get_index(self.normalize_id(id, node_type, side))
        return index if index == UNKNOWN_INDEX else self.starts[node_type] + index

    def get_indices(self, ids: list[str], node_type: str | None, side: int | None = None) -> Int32Array:
        """Return the index of each id, or raise `UnknownNodeError`. Without `node_type`, an id may have any type."""
        if node_type in self.indices:
            indices = [self.get_index(id, node_type, side) for id in ids]
        else:
            indices = [self._get_index_of_any_type(id) for id in ids]
        if UNKNOWN_INDEX in indices:
            subject = "No node" if node_type is None else f"No node of the type {node_type!r}"
            id = ids[indices.index(UNKNOWN_INDEX)]
            raise UnknownNodeError(f"{subject} has the id {id!r}. Spell it as the graph does, or add the node first.")
        return np.array(indices, np.int32)

    def _get_index_of_any_type(self, id: str) -> int:
        """`id` is a key `type:id`, or else an id that only one type has."""
        name, _, rest = id.partition(TYPE_SEPARATOR)
        if name in self.indices and (index := self.indices[name].get_index(rest)) != UNKNOWN_INDEX:
            return self.starts[name] + index
        matches = {name: index for name in self.indices if (index := self.get_index(id, name)) != UNKNOWN_INDEX}
        if len(matches) > 1:
            types = format_name_list(list(map(repr, matches)))
            key = f"{next(iter(matches))}{TYPE_SEPARATOR}{id}"
            raise InputError(f"The id {id!r} occurs in the node types {types}. Give it with its type, as in {key!r}.")
        return next(iter(matches.values()), UNKNOWN_INDEX)


def build_id_series(ids: list[str], dtype: pl.DataType) -> pl.Series:
    """Return new ids as integers if the graph's are, and if that keeps their text."""
    texts = build_series(ids).alias("id")
    if dtype == pl.String:
        return texts
    integers = texts.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).eq_missing(texts).all() else texts
