"""LINE: first-order and second-order proximity, by edge sampling and negative sampling."""

import math
from functools import partial

import numpy as np

from nodeloom.backends.array_types import Float32Array, Int32Array
from nodeloom.backends.numba.line import train_edges
from nodeloom.backends.numba.partition import assign_partitions, build_node_partition, split_by_partition
from nodeloom.backends.numba.sampling import build_alias_table, draw_items
from nodeloom.backends.numba.sgd_queue import EmbeddingTables, TileQueue
from nodeloom.backends.numba.sgd_tile import TILE_INPUTS
from nodeloom.backends.numba.walks import generate_first_order_walks
from nodeloom.config import LINE
from nodeloom.embeddings.executor import TrainingStrategy
from nodeloom.embeddings.out_of_sample import ContextTable, LINETable
from nodeloom.embeddings.plan import BACKENDS, MIN_CHUNKS, NOISE_EXPONENT, InitialTables, TrainingPlan
from nodeloom.embeddings.schedule import Block, BlockSchedule
from nodeloom.embeddings.tables import split_into_row_blocks
from nodeloom.graph import Graph
from nodeloom.graph.unit_norm import normalize_l2
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.progress import LossSample
from nodeloom.sampling.walks import compute_weighted_degrees
from nodeloom.training.hashing import StageIdentity

MIN_SAMPLES_PER_NODE = 16  # per epoch, however sparse the graph
REPARTITION_SAMPLES_PER_NODE = 32  # a block's negatives come from its own partition, so nodes are repartitioned often
DISTRIBUTED_INTERVAL_FACTOR = 3  # on a cluster, repartitioning moves rows of both tables between machines


def fit_line(
    graph: Graph,
    method: LINE,
    context: RunContext,
    strategy: TrainingStrategy,
    initial: dict[str, InitialTables] | None = None,
) -> LINETable:
    """Train one order, or both in half the dimensions each. First order treats a directed graph as undirected."""

    def fit_order(order: str, dimensions: int) -> tuple[Float32Array, ContextTable]:
        plan = LINEPlan(graph, method, order, dimensions, context, strategy, initial[order] if initial else None)
        tables = strategy.train_tables(plan)
        inputs = strategy.remove_padding(tables.inputs, dimensions)
        outputs = inputs if plan.is_first_order else strategy.remove_padding(tables.outputs, dimensions)
        return inputs, ContextTable(outputs, plan.in_degrees)

    if method.order != "both":
        vectors, contexts = fit_order(method.order, method.dimensions)
        return LINETable(graph.ids, vectors, method, (contexts,))
    vectors = strategy.allocate_table(graph.num_nodes, method.dimensions)
    contexts_by_order = []
    norms = []
    for order, half in zip(("first", "second"), np.hsplit(vectors, [method.dimensions // 2]), strict=True):
        table, contexts = fit_order(order, half.shape[1])
        context.map(partial(copy_normalized, table, half), split_into_row_blocks(table))
        contexts_by_order.append(contexts)
        norms.append(float(np.linalg.norm(table) / np.sqrt(np.einsum("ij,ij->i", half, half).sum())))
    return LINETable(graph.ids, vectors, method, tuple(contexts_by_order), tuple(norms))


def copy_normalized(table: Float32Array, out: Float32Array, rows: slice) -> None:
    out[rows] = normalize_l2(table[rows].copy())


class LINEPlan(TrainingPlan):
    unit = "edges"

    def __init__(
        self,
        graph: Graph,
        method: LINE,
        order: str,
        dimensions: int,
        context: RunContext,
        strategy: TrainingStrategy,
        initial: InitialTables | None = None,
    ) -> None:
        edge_arrays = (graph.indptr, graph.indices, graph.weights)
        inputs = (*edge_arrays, initial) if initial else edge_arrays
        self.identity = StageIdentity(f"line-{order}-order", method.get_effective_options(), inputs)
        self.initial = initial
        self.name = f"{order} order"
        self.is_first_order = order == "first"
        self.context = context
        self.dimensions = dimensions
        self.negative_count = method.negatives
        self.max_tile_rows = TILE_INPUTS + method.negatives
        self.terms_per_pair = 1 + method.negatives

        graph = (graph.undirected() if self.is_first_order else graph).simple()
        self.alias_table = build_alias_table(graph.indptr, graph.indices, graph.weights)
        degrees = importance = compute_weighted_degrees(graph.indptr, graph.weights)
        if method.importance == "pagerank":
            from nodeloom.features.structure import compute_pagerank  # the features package is slow to import

            importance = compute_pagerank(graph) * (degrees > 0) * degrees.sum()
        self.in_degrees = np.bincount(graph.indices, graph.weights, graph.num_nodes)
        self.row_frequencies = (importance, None if self.is_first_order else self.in_degrees)
        connected_count = int(np.count_nonzero(degrees + self.in_degrees))
        self.sample_count = method.epochs * max(len(graph.indices), MIN_SAMPLES_PER_NODE * connected_count)
        default_rate = self.compute_default_learning_rate("line", self.sample_count / np.count_nonzero(degrees))
        self.initial_learning_rate = method.learning_rate or default_rate
        if initial:
            self.sample_count = math.ceil(initial.work_fraction * self.sample_count)

        work = self.estimate_work(1 + method.negatives / TILE_INPUTS)
        interval = REPARTITION_SAMPLES_PER_NODE * graph.num_nodes
        total_work = min(self.sample_count, MIN_CHUNKS * interval) * work  # no chunk is longer than the interval
        max_threads = BACKENDS.get_backend(context.device).get_max_threads(graph.num_nodes)
        self.schedule = BlockSchedule.from_workload(
            context, max_threads, total_work, strategy.machine_count, shared_table=self.is_first_order
        )
        chunk_size = self.choose_chunk_size(work, interval if strategy.is_distributed else 0)
        if self.schedule.partition_count == 1:
            interval = self.sample_count
        self.chunk_size = min(chunk_size, interval)
        if strategy.is_distributed:
            interval = max(interval, min(DISTRIBUTED_INTERVAL_FACTOR * interval, self.sample_count // MIN_CHUNKS))
        self.repartition_interval = -(-interval // self.chunk_size) * self.chunk_size
        self.repartition_index = -1

    def begin_chunk(self, offset: int) -> int:
        partition_count = self.schedule.partition_count
        lane_count = self.schedule.lane_count
        if self.repartition_index != offset // self.repartition_interval:
            self.repartition_index = offset // self.repartition_interval
            rng = self.context.create_rng(RandomStream.PARTS, self.is_first_order, self.repartition_index)
            partition_ids = assign_partitions(rng.permutation(len(self.in_degrees)), partition_count)
            build_partition = partial(build_node_partition, partition_ids, partition_count)
            weights = (self.row_frequencies[0], self.in_degrees**NOISE_EXPONENT)
            self.source_partition, self.noise_partition = self.context.map(build_partition, weights)
        fractions = self.source_partition.weight_fractions if partition_count > 1 else [1 / lane_count] * lane_count
        self.offset = offset
        size = min(self.chunk_size, self.sample_count - offset)
        rng = self.context.create_rng(RandomStream.STARTS, self.is_first_order, offset)
        self.lane_sample_counts = rng.multinomial(size, fractions)
        return size

    def group_by_partition(self, lane: int, received: list[Int32Array]) -> list[Int32Array]:
        """Draw a source by importance, then one of its edges by weight. With degrees, that samples edges by weight."""
        sources = np.empty(self.lane_sample_counts[lane], np.int32)
        source_key = self.context.derive_key(RandomStream.STARTS, self.is_first_order, self.offset, lane)
        draw_items(self.source_partition.alias_table, lane % self.schedule.partition_count, source_key, sources)
        edges = np.empty((len(sources), 2), np.int32)
        edges[:, 0] = sources
        target_key = self.context.derive_key(RandomStream.WALKS, self.is_first_order, self.offset, lane)
        generate_first_order_walks(self.alias_table, target_key, 0, edges, 2)
        return split_by_partition(edges, 1, self.noise_partition)

    def train_block(
        self, tables: EmbeddingTables, queue: TileQueue, samples: Int32Array, block: Block, rate: float, key: np.uint64
    ) -> LossSample:
        return train_edges(tables, queue, samples, self.negative_count, self.noise_partition, block[1], rate, key)
