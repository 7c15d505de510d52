"""Out-of-sample embedding: new nodes are fitted with the method's own loss, while all trained rows are frozen.

A new node is initialized from its neighbors, and learns to predict the known nodes on short walks from it. No loss
term involves two new nodes.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array, Int32Array
from nodeloom.backends.numba.huffman import NO_TREE, build_huffman_tree
from nodeloom.backends.numba.intrinsics import allocate_aligned_zeros
from nodeloom.backends.numba.partition import build_node_partition
from nodeloom.backends.numba.sgd_queue import EmbeddingTables
from nodeloom.config import LINE, DeepWalk, SkipGram
from nodeloom.embeddings.embedder import EmbeddingTable
from nodeloom.embeddings.plan import BACKENDS, NOISE_EXPONENT, OutOfSamplePlan, decay_learning_rate
from nodeloom.embeddings.tables import get_padded_width
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.sampling.metapaths import select_walk_graph
from nodeloom.sampling.walks import WalkCorpus

PAIRS_PER_NEW_NODE = 3000
ROUND_COUNT = 10  # the learning rate decays once per round
LEARNING_RATE = 0.008  # a higher one overfits a new node's few edges
EXTRA_WALK_STEPS = 3  # to make up for the new nodes that are filtered out of a walk


@dataclass(frozen=True, eq=False)
class ContextTable:
    """The output (context) rows that the embeddings were trained to predict, and the frequency of each node."""

    outputs: Float32Array
    counts: AnyArray
    tree_count: int = 1  # of hierarchical softmax

    def has_trained_row(self, rows: Int32Array) -> AnyArray:
        return np.asarray(np.append(self.counts, 0)[np.minimum(rows, len(self.counts))] > 0)

    def fit_new_nodes(
        self, initial: Float32Array, graphs: list[Graph], rows: Int32Array, method: SkipGram, context: RunContext
    ) -> Float32Array:
        """Train the `initial` vectors of the nodes whose row is `UNKNOWN_INDEX`, on walks over `graphs` in turn."""
        known_count = len(self.counts)
        dimensions = self.outputs.shape[1]
        new_nodes = np.flatnonzero(rows == UNKNOWN_INDEX)
        # Nodes that an earlier prediction added have no trained output row, so they are filtered out of walks too.
        rows = np.where(self.has_trained_row(rows), rows, known_count).astype(np.int32)
        rows[new_nodes] = known_count + np.arange(len(new_nodes))
        is_new = np.arange(known_count + len(new_nodes)) >= known_count
        noise = build_node_partition(np.zeros(known_count, np.uint8), 1, self.counts**NOISE_EXPONENT)
        inputs = allocate_aligned_zeros(len(is_new), get_padded_width(dimensions))
        inputs[known_count:, :dimensions] = initial
        outputs = allocate_aligned_zeros(known_count, get_padded_width(dimensions))
        outputs[:, :dimensions] = self.outputs
        window = min(method.window_size, method.walk_length - 1)
        short_walks = replace(method, walk_length=window + 1 + EXTRA_WALK_STEPS + window // 2)
        is_hierarchical = method.loss == "hierarchical"
        plan = OutOfSamplePlan(
            tables=EmbeddingTables(inputs, outputs, is_new.astype(np.float32), np.zeros(known_count, np.float32)),
            corpora=[WalkCorpus(graph, short_walks) for graph in graphs],
            row_indices=rows,
            new_nodes=new_nodes,
            walks_per_round=-(-2 * PAIRS_PER_NEW_NODE // (ROUND_COUNT * (window + 1))),
            pairs_per_round=PAIRS_PER_NEW_NODE / ROUND_COUNT,
            learning_rates=[decay_learning_rate(LEARNING_RATE, index, 1, ROUND_COUNT) for index in range(ROUND_COUNT)],
            kept_length=window + 1,
            window_size=method.window_size,
            negative_count=0 if is_hierarchical else method.negatives,
            noise_partition=noise._replace(partition_ids=is_new.astype(np.uint8)),
            tree=build_huffman_tree(self.counts, self.tree_count)[0] if is_hierarchical else NO_TREE,
        )
        with Progress("fitting new nodes", len(new_nodes), "nodes", context.quiet) as progress:
            BACKENDS.get_backend(context.device).train_new_nodes(plan, context, progress)
        return inputs[known_count:, :dimensions]


@dataclass(frozen=True, eq=False)
class SkipGramTable(EmbeddingTable):
    method: SkipGram
    contexts: ContextTable

    def embed_missing_nodes(self, graph: Graph, rows: Int32Array, context: RunContext) -> tuple[AnyArray, Float32Array]:
        graph = select_walk_graph(graph, self.method) if self.method.metapath else graph
        return super().embed_missing_nodes(graph, rows, context)

    def embed_new_nodes(self, graph: Graph, rows: Int32Array, context: RunContext) -> Float32Array:
        graph = graph.simple()
        graphs = [graph, reverse_edges(graph)] if graph.directed else [graph]  # a window includes predecessors
        initial = super().embed_new_nodes(graph, rows, context)
        return self.contexts.fit_new_nodes(initial, graphs, rows, self.method, context)

    def find_untrained_nodes(self, graph: Graph, rows: Int32Array) -> AnyArray:
        return np.asarray(super().find_untrained_nodes(graph, rows) & has_outgoing_edges(graph))


@dataclass(frozen=True, eq=False)
class LINETable(EmbeddingTable):
    method: LINE
    contexts_by_order: tuple[ContextTable, ...]
    typical_norms: tuple[float, ...] = (1.0,)  # of each order's vectors, before they were normalized

    def embed_new_nodes(self, graph: Graph, rows: Int32Array, context: RunContext) -> Float32Array:
        edge_loss = DeepWalk(window_size=1, loss="negative", negatives=self.method.negatives)
        orders = ("first", "second") if self.method.order == "both" else (self.method.order,)
        means = super().embed_new_nodes(graph, rows, context)
        halves = np.hsplit(means, [self.method.dimensions // 2]) if len(orders) == 2 else [means]
        for index, order in enumerate(orders):
            graphs = [(graph.undirected() if order == "first" else graph).simple()]
            initial = halves[index] * self.typical_norms[index]
            halves[index] = self.contexts_by_order[index].fit_new_nodes(initial, graphs, rows, edge_loss, context)
        return halves[0] if len(halves) == 1 else np.hstack([normalize_l2(half) for half in halves])

    def find_untrained_nodes(self, graph: Graph, rows: Int32Array) -> AnyArray:
        # A node of the training graph can have a zero vector too, if its edges are too light to have been sampled.
        is_untrained = super().find_untrained_nodes(graph, rows) & ~self.contexts_by_order[0].has_trained_row(rows)
        return np.asarray(is_untrained & has_outgoing_edges(graph) if self.method.order == "second" else is_untrained)


def has_outgoing_edges(graph: Graph) -> AnyArray:
    return np.diff(graph.simple().indptr) > 0


def reverse_edges(graph: Graph) -> Graph:
    csc = csr_array((graph.compute_relative_weights(), graph.indices, graph.indptr), (graph.num_nodes,) * 2).tocsc()
    weights = None if graph.weights is None else csc.data
    return replace(graph, indptr=csc.indptr.astype(np.int64), indices=csc.indices.astype(np.int32), weights=weights)
