"""The edge type and the pairs that `links` predicts, and its output table."""

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray, Int64Array
from nodeloom.config.errors import InputError
from nodeloom.embeddings.embedder import impute_from_neighbors
from nodeloom.graph import Graph
from nodeloom.graph.converters import gather_endpoint_ids
from nodeloom.graph.pairs import Pairs, get_arcs, to_unweighted_simple_graph
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.resources import require_memory
from nodeloom.sampling.pair_space import LEFT, RIGHT, UNKNOWN, CandidatePairSpace, assign_unlinked_nodes, infer_sides
from nodeloom.tasks.top_k import parse_top

BYTES_PER_SUGGESTION = 80


def choose_edge_type(graph: Graph, name: str | None) -> str | None:
    """Return the edge type to predict, or None without types. An edge table takes precedence over foreign keys."""
    if name is not None or not graph.edge_stores or not graph.node_stores:
        return name if name is None else graph.get_edge_store(name).name
    stores = [store for store in graph.edge_stores if not store.foreign_key] or graph.edge_stores
    if len(stores) > 1:
        listed = format_name_list(list(map(repr, graph.relation_names)))
        raise InputError(f"The graph has the edge types {listed}. Choose the one to predict with `edge_type`.")
    return stores[0].name


def validate_top(graph: Graph, top: object, pairs: object) -> int:
    """Return the number of suggestions for each node, which applies only without `pairs`."""
    if top is not None and pairs is not None:
        raise InputError("`pairs` scores the pairs that you give, and `top` suggests its own. Pass one of them.")
    count = min(parse_top(top), graph.num_nodes)
    if pairs is None:
        require_memory(BYTES_PER_SUGGESTION * graph.num_nodes * count, f"Decrease `top` (currently {count}).")
    return count


def build_pair_frame(graph: Graph, edge_type: str | None, pairs: Pairs, scores: AnyArray) -> pl.DataFrame:
    if edge_type is None:
        columns = {"source": graph.ids.gather(pairs[:, 0]), "target": graph.ids.gather(pairs[:, 1])}
    else:
        columns = gather_endpoint_ids(graph, graph.get_edge_store(edge_type), pairs[:, 0], pairs[:, 1])
    return pl.DataFrame(columns).with_columns(score=scores)


def build_pair_space(graph: Graph, edge_type: str | None = None, has_repeats: bool = False) -> CandidatePairSpace:
    typed_space = None if edge_type is None else CandidatePairSpace.from_edge_type(graph, edge_type)
    if not to_unweighted_simple_graph(typed_space.select_edge_type(graph) if typed_space else graph).num_edges:
        raise InputError("The graph has no edge between two different nodes to learn from. Check the edge table.")
    sides = None if typed_space else infer_sides(graph)
    sides = None if sides is None else assign_unlinked_nodes(graph, sides)
    space = typed_space or CandidatePairSpace.from_sides(graph, sides)
    if not has_repeats and len(space.get_edges(graph)) == space.size:
        pairs = "pair across the two sides" if space.is_bipartite else "pair"
        raise InputError(
            f"Every {pairs} is an edge already, so there is none to find. "
            "If the table also lists pairs that are not linked, give those rows a weight of 0."
        )
    return space


def extend_sides(graph: Graph, known_sides: Int64Array) -> Int64Array:
    """Put each node of unknown side opposite its neighbors. If none reaches a known node, `infer_sides` decides."""
    graph = to_unweighted_simple_graph(graph)
    signs = np.select([known_sides == LEFT, known_sides == RIGHT], [1, -1]).astype(np.float32)[:, None]
    signs = impute_from_neighbors(graph, signs, known_sides == UNKNOWN, factor=-1)[:, 0]
    sides = np.select([signs > 0, signs < 0], [LEFT, RIGHT], UNKNOWN)
    inferred = infer_sides(graph)
    # A two-coloring may have the sides swapped.
    if inferred is not None and (sides == inferred)[(sides != UNKNOWN) & (inferred != UNKNOWN)].all():
        sides = np.where(sides == UNKNOWN, inferred, sides)
    if (sides == UNKNOWN).all():
        raise InputError("The model was trained on a bipartite graph, and this one has no two sides. Retrain it.")
    conflicts = np.flatnonzero(signs[graph.sources()] * signs[graph.indices] > 0)
    if len(conflicts):
        edge = graph.ids.gather(get_arcs(graph)[conflicts[0]]).to_list()
        raise InputError(
            f"The model was trained on a bipartite graph, and the edge {edge} lies within one side. Retrain it."
        )
    return sides
