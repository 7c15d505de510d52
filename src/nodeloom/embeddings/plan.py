"""Training plans, which say what SGD trains but not where, and the `EmbeddingBackend` protocol that executes them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.backends.dispatch import Dispatcher
from nodeloom.backends.numba.huffman import HuffmanTree
from nodeloom.backends.numba.partition import NodePartition
from nodeloom.backends.numba.sgd_queue import EmbeddingTables, TileQueue
from nodeloom.embeddings.schedule import LOW_OVERHEAD_THREAD_COUNT, Block, BlockSchedule
from nodeloom.embeddings.tables import TableAllocator, create_random_tables, get_padded_width
from nodeloom.graph import Graph
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.progress import LossSample, Progress
from nodeloom.sampling.walks import WalkBackend, WalkCorpus, WalkKeys
from nodeloom.training.hashing import StageIdentity

NOISE_EXPONENT = 0.75  # negative sampling draws by frequency to this power, as in word2vec
# (scale, exponent, maximum) of the default rate, scale / pairs_per_node ** exponent. The best SGD step size falls with
# the square root of the step count. LINE's falls faster, since it repeats the same edges and overfits.
LEARNING_RATE_RULES = {"negative": (2.4, 0.5, 0.05), "hierarchical": (4.5, 0.5, 0.1), "line": (8.0, 0.72, 0.3)}
REFERENCE_NEGATIVE_COUNT = 5  # more negatives make longer steps, and so lower the maximum rate
MIN_CHUNKS = 24  # the learning rate decays once per chunk
WORK_PER_THREAD_CHUNK = 2**27  # in output rows times their width: about 0.1 seconds
MAX_CHUNK_MULTIPLIER = 8  # which keeps the pairs of one thread to some tens of megabytes


def decay_learning_rate(initial_rate: float, offset: int, chunk_size: int, total: int) -> float:
    """Return the rate at the middle of a chunk, under linear decay to zero."""
    return initial_rate * (1 - (offset + chunk_size / 2) / total)


@dataclass(frozen=True, eq=False)
class InitialTables:
    """The rows from which an update continues. A row of zeros keeps its random initialization."""

    inputs: Float32Array
    outputs: Float32Array | None
    work_fraction: float  # of the samples of a whole run


class TrainingPlan(ABC):
    """Samples (walks or edges) in chunks. Each chunk is drawn, grouped into the schedule's blocks, and trained.

    A chunk depends only on the seed and its offset, so a copy of the plan can train any part of it on any machine.
    """

    context: RunContext
    identity: StageIdentity
    schedule: BlockSchedule
    name: str  # the label of the progress bar
    unit: str
    sample_count: int
    chunk_size: int
    initial_learning_rate: float
    negative_count: int
    terms_per_pair: int
    max_tile_rows: int
    dimensions: int
    row_frequencies: tuple[AnyArray, AnyArray | None]  # of input and output rows. None: one table serves as both.
    noise_partition: NodePartition  # of the current chunk
    initial: InitialTables | None

    def __getstate__(self) -> dict[str, object]:
        """Ray workers have the alias table, and need no other part of the graph."""
        return {name: value for name, value in vars(self).items() if name not in ("graph", "identity", "initial")}

    def compute_default_learning_rate(self, loss: str, pairs_per_node: float) -> float:
        scale, exponent, max_rate = LEARNING_RATE_RULES[loss]
        max_rate *= math.sqrt(REFERENCE_NEGATIVE_COUNT / max(self.negative_count, REFERENCE_NEGATIVE_COUNT))
        return min(scale * math.pow(pairs_per_node, -exponent), max_rate)

    def estimate_work(self, output_row_count: float, alignment: int | None = None) -> float:
        return output_row_count * max(get_padded_width(self.dimensions, alignment), 64)

    def choose_chunk_size(self, work_per_sample: float, min_size: int) -> int:
        """Many partitions need larger chunks to amortize each block. So does a cluster, which sets `min_size`."""
        thread_count = self.schedule.machine_count * self.schedule.thread_count
        multiplier = min(thread_count, MAX_CHUNK_MULTIPLIER) if thread_count > LOW_OVERHEAD_THREAD_COUNT else 1
        size = int(thread_count * multiplier * WORK_PER_THREAD_CHUNK / work_per_sample)
        return max(thread_count, min(self.sample_count // MIN_CHUNKS, max(size, min_size)))

    def get_learning_rate(self, offset: int, chunk_size: int = 0) -> float:
        return decay_learning_rate(self.initial_learning_rate, offset, chunk_size, self.sample_count)

    def create_initial_tables(self, allocate: TableAllocator) -> EmbeddingTables:
        tables = create_random_tables(self.context, allocate, self.dimensions, *self.row_frequencies)
        if self.initial:
            for table, rows in (tables.inputs, self.initial.inputs), (tables.outputs, self.initial.outputs):
                if rows is not None:
                    np.copyto(table[:, : self.dimensions], rows, where=rows.any(axis=1, keepdims=True))
        return tables

    @abstractmethod
    def begin_chunk(self, offset: int) -> int:
        """Prepare the chunk at sample `offset` and return its size. Chunks are consecutive, from any first one."""

    def draw_samples(self, lane: int) -> dict[int, Int32Array]:
        """Return a lane's part of the chunk, by destination lane. Empty if each lane draws its own samples later."""
        return {}

    @abstractmethod
    def group_by_partition(self, lane: int, received: list[Int32Array]) -> list[Int32Array]:
        """Return the samples that `lane` trains against each output partition."""

    @abstractmethod
    def train_block(
        self, tables: EmbeddingTables, queue: TileQueue, samples: Int32Array, block: Block, rate: float, key: np.uint64
    ) -> LossSample: ...


@dataclass(frozen=True, eq=False)
class OutOfSamplePlan:
    """Rounds that each walk from the new nodes, keep the known nodes of each walk, and train on those."""

    tables: EmbeddingTables  # known rows have a learning rate scale of zero, which freezes them
    corpora: list[WalkCorpus]  # the rounds alternate between them
    row_indices: Int32Array  # each node's row in the tables
    new_nodes: Int64Array
    walks_per_round: int  # per new node
    pairs_per_round: float  # per new node
    learning_rates: list[float]  # by round
    kept_length: int  # of a filtered walk
    window_size: int
    negative_count: int
    noise_partition: NodePartition
    tree: HuffmanTree

    def iterate_rounds(
        self, block: slice, context: RunContext
    ) -> Iterator[tuple[int, Int64Array, WalkKeys, float, np.uint64]]:
        """Yield the corpus index, start nodes, walk keys, learning rate and noise key for `new_nodes[block]`."""
        start_nodes = np.tile(self.new_nodes[block], self.walks_per_round)
        for index, rate in enumerate(self.learning_rates):
            keys = [context.derive_key(RandomStream.WALKS, block.start, index, stream) for stream in range(3)]
            yield index % len(self.corpora), start_nodes, (keys[0], keys[1]), rate, keys[2]


class EmbeddingBackend(WalkBackend, Protocol):
    """The operations that depend on the device. All arrays are in host memory."""

    def get_max_threads(self, node_count: int) -> int:
        """Return the most threads, over all machines, that a block schedule should use."""

    def smooth_tables(
        self, tables: EmbeddingTables, width: int, graph: Graph, degrees: Float64Array, rounds: int, context: RunContext
    ) -> None:
        """Write the smoothed first `width` columns of the outputs to the inputs. Those outputs may be overwritten."""

    def train_tables(self, plan: TrainingPlan, tables: EmbeddingTables) -> None:
        """Run SGD in place, resuming from the context's checkpoint."""

    def train_new_nodes(self, plan: OutOfSamplePlan, context: RunContext, progress: Progress) -> None:
        """Train the new nodes' rows of `plan.tables` in place."""


BACKENDS = Dispatcher[EmbeddingBackend](cpu="nodeloom.embeddings.cpu_backend", cuda="nodeloom.embeddings.cuda_backend")
