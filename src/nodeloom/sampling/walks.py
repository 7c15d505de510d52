"""Random walks (DeepWalk's first-order and node2vec's second-order), generated on demand in bounded chunks."""

from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np

from nodeloom.backends.array_types import Float64Array, Int32Array, Int64Array
from nodeloom.backends.dispatch import Dispatcher
from nodeloom.backends.numba.node2vec import WalkBias, generate_second_order_walks
from nodeloom.backends.numba.sampling import build_alias_table
from nodeloom.backends.numba.walks import count_visits, generate_first_order_walks
from nodeloom.config import Node2Vec, SkipGram
from nodeloom.graph import Graph
from nodeloom.runtime.context import RandomStream, RunContext, split_range
from nodeloom.sampling.metapaths import build_state_graph

STEPS_PER_THREAD = 2**20  # per chunk: few enough to stay in cache, enough to amortize a thread

WalkKeys = tuple[np.uint64, np.uint64]  # the random keys of the first-order and second-order steps


def compute_weighted_degrees(indptr: Int64Array, weights: Float64Array | None) -> Float64Array:
    degrees = np.diff(indptr).astype(np.float64)
    if weights is not None:
        degrees[degrees > 0] = np.add.reduceat(weights, indptr[:-1][degrees > 0])
    return degrees


def build_walk_bias(graph: Graph, p: float, q: float) -> WalkBias:
    if graph.weights is None:
        return WalkBias(1 / p, 1 / q, not graph.directed, np.zeros(0), np.zeros(0))
    degrees = np.diff(graph.indptr)
    row_maxima = np.repeat(np.maximum.reduceat(graph.weights, graph.indptr[:-1][degrees > 0]), degrees[degrees > 0])
    weights = np.divide(graph.weights, row_maxima, out=row_maxima)
    return WalkBias(1 / p, 1 / q, False, weights, compute_weighted_degrees(graph.indptr, weights))


class WalkCorpus:
    """`num_walks` passes over the nodes of a simple graph, each in a new random order. Only the seed affects them.

    With a metapath, `graph` is from `select_walk_graph`, and the passes are over the nodes of the path's types.
    """

    def __init__(self, graph: Graph, method: SkipGram) -> None:
        self.node_count = graph.num_nodes
        self.state_nodes: Int32Array | None = None  # maps the walks of `alias_table` to nodes
        self.start_nodes: Int64Array | None = None
        if method.metapath is not None:
            graph, self.state_nodes, self.start_nodes = build_state_graph(graph, method.metapath)
        self.pass_length = self.node_count if self.start_nodes is None else len(self.start_nodes)
        self.walk_length = method.walk_length
        self.walks_per_node = method.num_walks
        self.alias_table = build_alias_table(graph.indptr, graph.indices, graph.weights)
        self.bias = None
        if isinstance(method, Node2Vec) and (method.p, method.q) != (1, 1):
            self.bias = build_walk_bias(graph, method.p, method.q)

    def __len__(self) -> int:
        return self.pass_length * self.walks_per_node

    def get_chunk_size(self, context: RunContext) -> int:
        return context.thread_count * STEPS_PER_THREAD // self.walk_length

    def iterate_start_nodes(self, context: RunContext, chunk_size: int, start: int, stop: int) -> Iterator[Int64Array]:
        """Yield the start nodes of the walks in `range(start, stop)`, `chunk_size` at a time."""
        rng = context.create_rng(RandomStream.STARTS)
        pending = np.zeros(0, np.int64)
        for _ in range(-(-start // self.pass_length)):
            pending = rng.permutation(self.pass_length)[start % self.pass_length or self.pass_length :]
        for offset in range(start, stop, chunk_size):
            count = min(chunk_size, stop - offset)
            if passes := [rng.permutation(self.pass_length) for _ in range(len(pending), count, self.pass_length)]:
                pending = np.concatenate([pending, *passes])
            yield pending[:count] if self.start_nodes is None else self.start_nodes[pending[:count]]
            pending = pending[count:]

    def get_random_keys(self, context: RunContext) -> WalkKeys:
        return context.derive_key(RandomStream.WALKS, 1), context.derive_key(RandomStream.WALKS, 2)

    def fill_walks(self, start_nodes: Int64Array, walks: Int32Array, offset: int, keys: WalkKeys, rows: slice) -> None:
        """Fill `walks[rows]` on the CPU. `offset` is the index of `walks[0]` in the corpus."""
        walks[rows, 0] = start_nodes[rows]
        first_order_length = 2 if self.bias else self.walk_length
        generate_first_order_walks(self.alias_table, keys[0], offset + rows.start, walks[rows], first_order_length)
        if self.bias:
            generate_second_order_walks(self.alias_table, self.bias, keys[1], offset + rows.start, walks[rows])
        if self.state_nodes is not None:
            self.state_nodes.take(walks[rows], out=walks[rows], mode="wrap")

    def count_visits(self, backend: "WalkBackend", context: RunContext) -> Int64Array:
        """Count each node's occurrences, at least 1, in the first pass or the first 2**20 steps."""
        counts = np.zeros(self.node_count, np.int64)
        walk_count = min(len(self), max(self.pass_length, 2**20 // self.walk_length))
        for walks in backend.iterate_walks(self, context, walk_count):
            count_visits(walks, counts)
        return np.maximum(counts, 1)


class WalkBackend(Protocol):
    """The part of `EmbeddingBackend` that `walks` needs. It is dispatched alone, so as not to import training."""

    def iterate_walks(
        self, corpus: WalkCorpus, context: RunContext, count: int, out: Int32Array | None = None
    ) -> Iterator[Int32Array]:
        """Yield the first `count` walks in chunks, which are views of `out` if it is given."""


WALK_BACKENDS = Dispatcher[WalkBackend](cpu="nodeloom.sampling.walks", cuda="nodeloom.sampling.cuda_walks")


def iterate_walks(
    corpus: WalkCorpus, context: RunContext, count: int, out: Int32Array | None = None
) -> Iterator[Int32Array]:
    size = corpus.get_chunk_size(context)
    for index, nodes in enumerate(corpus.iterate_start_nodes(context, size, 0, count)):
        offset = index * size
        walks = np.empty((len(nodes), corpus.walk_length), np.int32) if out is None else out[offset : offset + size]
        fill_rows = partial(corpus.fill_walks, nodes, walks, offset, corpus.get_random_keys(context))
        context.map(fill_rows, split_range(len(walks), context.thread_count))
        yield walks
