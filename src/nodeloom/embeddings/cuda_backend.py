"""The `EmbeddingBackend` of CUDA: Triton kernels, in mini-batches whose size suits the graph."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import normalize

from nodeloom.backends.array_types import Float64Array
from nodeloom.backends.device import resolve_device, translate_out_of_memory, upload_array
from nodeloom.backends.numba.sgd_queue import EmbeddingTables
from nodeloom.backends.numba.walks import WALK_END
from nodeloom.backends.triton.segment_reduce import Segments, segment_sum
from nodeloom.embeddings.cuda_tables import CudaTables, LossKernel, build_line_loss, build_skipgram_loss
from nodeloom.embeddings.executor import ChunkResult, get_trainable_arrays, run_chunk_loop
from nodeloom.embeddings.initialization import HOPS_PER_ROUND, SELF_LOOP_WEIGHT, WHITENING_STRENGTH
from nodeloom.embeddings.line import LINEPlan
from nodeloom.embeddings.plan import MIN_CHUNKS, OutOfSamplePlan, TrainingPlan
from nodeloom.embeddings.skipgram import SkipGramPlan
from nodeloom.embeddings.whitening import compute_whitening_matrix, select_whitening_sample
from nodeloom.graph import Graph
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.runtime.concurrency import hold_compute_lock
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.sampling.cuda_walks import MAX_STEPS_PER_LAUNCH, CudaWalkSampler, upload_alias_table
from nodeloom.sampling.cuda_walks import iterate_walks as iterate_walks
from nodeloom.training.checkpoint import open_stage

OUT_OF_MEMORY_HINT = 'Decrease `dimensions`, or use `device="cpu"`.'
CHUNK_SIZE_MULTIPLIER = 128  # relative to one CPU thread's chunk. Ctrl-C waits for the GPU to finish a chunk.
SATURATING_BATCH_SIZE = 2**15  # in positions, beyond which a GPU gets no faster
MAX_NODES_PER_POSITION = 16  # at any learning rate, since each batch ends with a scan of every row
# A batch's stride is the learning rate times the pairs that a typical node has in it. Short strides are closest to
# plain SGD, and long ones take fewer launches. LINE's terms are noisier, and train badly with long ones.
SHORT_STRIDE = 1 / 16
LONG_STRIDE = 1 / 4


def get_max_threads(node_count: int) -> int:
    return 1


def smooth_tables(
    tables: EmbeddingTables, width: int, graph: Graph, degrees: Float64Array, rounds: int, context: RunContext
) -> None:
    device = resolve_device(context.device)
    transitions = (1 if graph.weights is None else graph.weights) / degrees.repeat(np.diff(graph.indptr))
    # One BLAS thread, as in `whiten_embeddings`.
    with translate_out_of_memory(OUT_OF_MEMORY_HINT), hold_compute_lock(), threadpool_limits(1, "blas"):
        segments = Segments.from_indptr(graph.indptr, np.arange(graph.num_nodes), device)
        indices = upload_array(graph.indices, device)
        sample = upload_array(select_whitening_sample(degrees), device)
        has_edges = upload_array(degrees > 0, device)
        vectors, weights, fractions = (
            upload_array(np.ascontiguousarray(array, np.float32), device)
            for array in (tables.outputs[:, :width], transitions[:, None], degrees / degrees.sum())
        )
        for _ in range(rounds):
            for _ in range(HOPS_PER_ROUND):
                vectors = normalize(
                    segment_sum(segments, vectors, torch.empty_like(vectors), indices, weights)
                    + SELF_LOOP_WEIGHT * vectors
                )
            vectors = normalize((vectors - fractions @ vectors) * has_edges[:, None])
            scatter = (vectors[sample].T @ vectors[sample]).cpu().numpy()
            vectors = normalize(vectors @ upload_array(compute_whitening_matrix(scatter, WHITENING_STRENGTH), device))
        torch.from_numpy(tables.inputs[:, :width]).copy_(vectors)


def train_new_nodes(plan: OutOfSamplePlan, context: RunContext, progress: Progress) -> None:
    device = resolve_device(context.device)
    known_count = len(plan.tables.outputs)
    walk_length = plan.corpora[0].walk_length
    with translate_out_of_memory('The model does not fit on it. Use `device="cpu"`.'):
        samplers = [
            CudaWalkSampler(corpus.alias_table, walk_length, corpus.bias, device, corpus.state_nodes)
            for corpus in plan.corpora
        ]
        sampling = (plan.negative_count, plan.noise_partition.alias_table, plan.tree)
        loss = build_skipgram_loss(plan.kept_length, plan.window_size, *sampling, known_count, device)
        tables = CudaTables(plan.tables, device)
        row_indices = upload_array(plan.row_indices, device)
        tables.copy_to_device()
        for block in iter_row_blocks(len(plan.new_nodes), plan.walks_per_round * walk_length, MAX_STEPS_PER_LAUNCH):
            for corpus_index, nodes, walk_keys, rate, key in plan.iterate_rounds(block, context):
                walks = samplers[corpus_index].sample_from_nodes(nodes, 0, walk_keys)
                walks = filter_known_nodes(walks, row_indices, known_count, plan.kept_length)
                batch_count = math.ceil(rate * plan.pairs_per_round / SHORT_STRIDE)
                tables.train_chunk(loss, walks, key, batch_count, (rate, rate))
            progress.advance(len(plan.new_nodes[block]))
        tables.copy_to_host()


def filter_known_nodes(walks: Tensor, row_indices: Tensor, known_count: int, length: int) -> Tensor:
    """The equivalent of the Numba kernel of this name. Dropped nodes are scattered to an extra column."""
    rows = row_indices[walks]
    is_kept = (walks != WALK_END) & (rows < known_count)
    is_kept[:, 0] = True
    columns = torch.where(is_kept, is_kept.cumsum(1) - 1, length).clamp_(max=length)
    return walks.new_full((len(walks), length + 1), WALK_END).scatter_(1, columns, rows)[:, :length].contiguous()


def train_tables(plan: TrainingPlan, tables: EmbeddingTables) -> None:
    assert isinstance(plan, SkipGramPlan | LINEPlan)
    with translate_out_of_memory(OUT_OF_MEMORY_HINT):
        executor = CudaChunkExecutor(plan, tables, resolve_device(plan.context.device))
        arrays = get_trainable_arrays(tables, plan.dimensions)
        stage = open_stage(plan.identity, arrays, plan.context, fetch=executor.copy_to_host)
        run_chunk_loop(plan, stage, executor.train_chunk)
        executor.copy_to_host()


class CudaChunkExecutor:
    def __init__(self, plan: SkipGramPlan | LINEPlan, tables: EmbeddingTables, device: torch.device) -> None:
        self.plan = plan
        self.device = device
        self.tables = CudaTables(tables, device)
        self.loss = build_loss(plan, device)
        positions = self.loss.positions_per_sample
        # Wide tables get shorter chunks, since each slice computes the scores of all slices.
        max_size = CHUNK_SIZE_MULTIPLIER * plan.chunk_size // self.tables.slice_count
        self.chunk_size = max(1, min(plan.sample_count // MIN_CHUNKS, max_size, MAX_STEPS_PER_LAUNCH // positions))
        self.samples_per_batch = choose_batch_size(plan, self.loss.pairs_per_position) / positions
        self.chunks: Iterator[Tensor] | None = None

    def train_chunk(self, offset: int) -> ChunkResult:
        if self.chunks is None:  # the host tables are resumed only just before the first chunk
            self.tables.copy_to_device()
            self.chunks = self.iterate_chunks(offset)
        chunk = next(self.chunks)
        rates = (self.plan.get_learning_rate(offset), self.plan.get_learning_rate(offset + len(chunk)))
        key = self.plan.context.derive_key(RandomStream.TRAINING, offset)
        batch_count = math.ceil(len(chunk) / self.samples_per_batch)
        return len(chunk), [self.tables.train_chunk(self.loss, chunk, key, batch_count, rates)]

    def copy_to_host(self) -> None:
        if self.chunks is not None:  # otherwise the device tables are uninitialized
            self.tables.copy_to_host()

    def iterate_chunks(self, start: int) -> Iterator[Tensor]:
        plan = self.plan
        if isinstance(plan, SkipGramPlan):
            corpus = plan.corpus
            sampler = CudaWalkSampler(
                corpus.alias_table, corpus.walk_length, corpus.bias, self.device, corpus.state_nodes
            )
            yield from sampler.iterate_chunks(corpus, plan.context, self.chunk_size, start % len(corpus), len(corpus))
            while True:  # later epochs
                yield from sampler.iterate_chunks(corpus, plan.context, self.chunk_size, 0, len(corpus))
        sampler = CudaWalkSampler(plan.alias_table, 2, None, self.device)
        sources = upload_alias_table(plan.source_partition.alias_table, self.device)
        walk_key = plan.context.derive_key(RandomStream.WALKS, plan.is_first_order)
        source_key = plan.context.derive_key(RandomStream.STARTS, plan.is_first_order)
        for offset in range(start, plan.sample_count, self.chunk_size):
            count = min(self.chunk_size, plan.sample_count - offset)
            yield sampler.sample_from_distribution(sources, offset, count, (walk_key, source_key))


def choose_batch_size(plan: TrainingPlan, pairs_per_position: int) -> float:
    """Return the positions per batch, which depend only on the job and not on the GPU."""
    node_count = np.count_nonzero(plan.row_frequencies[0])
    strides = np.array([SHORT_STRIDE, SHORT_STRIDE if isinstance(plan, LINEPlan) else LONG_STRIDE])
    bounds = strides * node_count / (plan.initial_learning_rate * pairs_per_position)
    return float(max(np.clip(SATURATING_BATCH_SIZE, *bounds), node_count / MAX_NODES_PER_POSITION))


def build_loss(plan: SkipGramPlan | LINEPlan, device: torch.device) -> LossKernel:
    if isinstance(plan, LINEPlan):
        plan.begin_chunk(0)  # builds its alias tables
        return build_line_loss(plan.negative_count, plan.noise_partition.alias_table, device)
    sampling = (plan.negative_count, plan.noise_partition.alias_table, plan.tree)
    return build_skipgram_loss(plan.corpus.walk_length, plan.window_size, *sampling, plan.corpus.node_count, device)
