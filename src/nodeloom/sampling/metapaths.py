"""Walks that follow a metapath, as plain walks on a derived graph whose nodes are pairs of a step and a node."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nodeloom.backends.array_types import Int32Array, Int64Array
from nodeloom.backends.numba.walks import WALK_END
from nodeloom.config import Node2Vec, SkipGram
from nodeloom.config.errors import InputError
from nodeloom.graph import Graph
from nodeloom.graph.arcs import PackedArcs
from nodeloom.graph.stores import NodeStore
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.resources import require_memory

BYTES_PER_ARC = 40


class MetapathStep(NamedTuple):
    source: NodeStore
    target: NodeStore
    edge_type: str | None  # None allows every edge type that joins the two


class StateGraph(NamedTuple):
    """A node's first state has the node's own index. The states of later steps from its type follow all of those."""

    graph: Graph
    state_nodes: Int32Array | None  # the node of each state, then `WALK_END`. None if no type has two steps.
    start_nodes: Int64Array


def parse_metapath(graph: Graph, metapath: str) -> list[MetapathStep]:
    """Parse node types that are separated by commas, with an optional edge type between any two."""
    if not graph.node_stores:
        raise InputError("`metapath` lists node types, and this graph has none. List its tables in a schema.")
    stores = {store.name: store for store in graph.node_stores}
    names = [name.strip() for name in metapath.split(",")]
    positions = [position for position, name in enumerate(names) if name in stores]
    for position, name in enumerate(names):
        is_between_types = position - 1 in positions and position + 1 in positions
        if name not in stores and not is_between_types:
            listed = format_name_list(list(map(repr, stores)))
            raise InputError(f"`metapath` has {name!r} where a node type belongs. The node types are {listed}.")
    if len(names) < 2 or names[0] != names[-1]:
        closed = ",".join(names + (names[-2::-1] or names))
        raise InputError(
            f'A walk repeats `metapath`, so it must end with its first type, as `metapath="{closed}"` does.'
        )
    return [
        MetapathStep(stores[names[start]], stores[names[stop]], names[start + 1] if stop - start > 1 else None)
        for start, stop in pairwise(positions)
    ]


def select_walk_graph(graph: Graph, method: SkipGram) -> Graph:
    """Return the simple graph that `method` walks on. With a metapath, it is directed and has only the path's arcs."""
    if method.metapath is None:
        return graph.simple()
    steps = parse_metapath(graph, method.metapath)
    has_repeated_type = len({step.source.name for step in steps}) < len(steps)
    if has_repeated_type and isinstance(method, Node2Vec) and (method.p, method.q) != (1, 1):
        raise InputError("`p` and `q` need a `metapath` that passes each node type once. Omit them, or shorten it.")
    if len(set(steps)) > len({(step.source, step.target) for step in steps}):
        raise InputError("`metapath` must name the same edge type wherever it takes a step between the same two types.")
    is_walked = np.zeros(len(graph.indices), np.bool_)
    for step in set(steps):
        arcs = slice(graph.indptr[step.source.start], graph.indptr[step.source.stop])
        relations = _find_relations(graph, step)
        assert graph.relations is not None
        is_walked[arcs] |= np.isin(graph.relations[arcs], relations)
    selected = graph.pack_arcs().filter(is_walked)
    return replace(graph, directed=True).replace_arcs(selected).simple()


def _find_relations(graph: Graph, step: MetapathStep) -> list[int]:
    types = {step.source.name, step.target.name}
    names = [store.name for store in graph.edge_stores if {store.source_type, store.target_type} == types]
    if not names or step.edge_type not in (None, *names):
        subject = "no edge type" if step.edge_type is None else f"no edge type {step.edge_type!r}"
        joined = (f"{store.name!r} ({store.source_type} to {store.target_type})" for store in graph.edge_stores)
        raise InputError(
            f"`metapath` goes from {step.source.name!r} to {step.target.name!r}, but {subject} joins them. "
            f"The edge types are {', '.join(joined)}."
        )
    return [graph.relation_names.index(name) for name in names if step.edge_type in (None, name)]


def build_state_graph(graph: Graph, metapath: str) -> StateGraph:
    """`graph` is from `select_walk_graph`. A node's walks start at the first step from its type."""
    steps = parse_metapath(graph, metapath)
    state_nodes = [np.arange(graph.num_nodes, dtype=np.int32)]
    offsets = []  # from the nodes to the states of each step
    state_count = graph.num_nodes
    start_nodes = {}
    for step in steps:
        nodes = np.arange(step.source.start, step.source.stop)
        is_first = step.source.name not in start_nodes
        start_nodes[step.source.name] = nodes
        offsets.append(0 if is_first else state_count - step.source.start)
        if not is_first:
            state_nodes.append(nodes.astype(np.int32))
            state_count += len(nodes)
    starts = np.concatenate(list(start_nodes.values()))
    if len(state_nodes) == 1:
        return StateGraph(graph, None, starts)
    rows = [slice(graph.indptr[step.source.start], graph.indptr[step.source.stop]) for step in steps]
    require_memory(BYTES_PER_ARC * sum(arcs.stop - arcs.start for arcs in rows), "Shorten `metapath`.")
    sources = graph.sources()
    parts = []
    for step, arcs, offset, next_offset in zip(steps, rows, offsets, offsets[1:] + offsets[:1], strict=True):
        targets = graph.indices[arcs]
        mask = (targets >= step.target.start) & (targets < step.target.stop)
        weights = None if graph.weights is None else graph.weights[arcs][mask]
        parts.append(PackedArcs.pack(sources[arcs][mask] + offset, targets[mask] + next_offset, None, weights))
    nodes_by_state = np.concatenate([*state_nodes, np.array([WALK_END], np.int32)])
    derived = replace(graph, ids=graph.ids.gather(nodes_by_state[:-1]), node_stores=(), labeled_type=None)
    return StateGraph(derived.replace_arcs(PackedArcs.concatenate(parts).merge_duplicates()), nodes_by_state, starts)
