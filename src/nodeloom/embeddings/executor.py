"""Executing a training plan: the chunk loop, one machine's threads, and the strategy that holds the tables."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from nodeloom.backends.array_types import Float32Array, Int32Array
from nodeloom.backends.numba.intrinsics import allocate_aligned_zeros
from nodeloom.backends.numba.sgd_queue import EmbeddingTables, TileQueue, allocate_tile_queue
from nodeloom.config.errors import InputError
from nodeloom.embeddings.job_graph import JobGraph
from nodeloom.embeddings.plan import BACKENDS, TrainingPlan
from nodeloom.embeddings.schedule import Block
from nodeloom.embeddings.tables import get_padded_width
from nodeloom.runtime.context import RandomStream, split_range
from nodeloom.runtime.events import TrainingCurve
from nodeloom.runtime.progress import LossSample, Progress
from nodeloom.runtime.resources import require_memory
from nodeloom.training.checkpoint import Stage
from nodeloom.training.stage_file import NamedArrays

SamplesByBlock = dict[tuple[int, int], Int32Array]
ChunkResult = tuple[int, list[LossSample]]  # the chunk's size, and samples of its loss


class ChunkExecutor:
    """Trains one machine's part of each chunk on that machine's threads."""

    def __init__(self, plan: TrainingPlan, machine_index: int = 0) -> None:
        self.plan = plan
        self.machine_index = machine_index
        lane_count = plan.schedule.lane_count
        self.lanes = range(lane_count)[split_range(lane_count, plan.schedule.machine_count)[machine_index]]
        thread_count = plan.schedule.max_running_threads or plan.schedule.thread_count
        self.queues = [allocate_tile_queue(plan.max_tile_rows) for _ in range(thread_count)]
        self.job_graphs = [JobGraph(phase[machine_index]) for phase in plan.schedule.phases]

    def draw_samples(self, offset: int) -> SamplesByBlock:
        """Begin a chunk, and return its samples by (destination lane, source lane)."""
        self.offset = offset
        self.chunk_size = self.plan.begin_chunk(offset)
        lanes = zip(self.lanes, self.plan.context.map(self.plan.draw_samples, self.lanes), strict=True)
        return {(destination, lane): samples for lane, drawn in lanes for destination, samples in drawn.items()}

    def group_by_block(self, drawn: SamplesByBlock) -> SamplesByBlock:
        sources = range(self.plan.schedule.lane_count)
        received = [[drawn[lane, source] for source in sources if (lane, source) in drawn] for lane in self.lanes]
        lanes = zip(self.lanes, self.plan.context.map(self.plan.group_by_partition, self.lanes, received), strict=True)
        return {(lane, partition): samples for lane, groups in lanes for partition, samples in enumerate(groups)}

    def train_phase(self, tables: EmbeddingTables, samples: SamplesByBlock, phase: int) -> list[LossSample]:
        plan = self.plan
        rate = plan.get_learning_rate(self.offset, self.chunk_size)

        def train_blocks(queue: TileQueue, blocks: list[Block]) -> list[LossSample]:
            losses = []
            for lane, partition in blocks:
                block = (lane % plan.schedule.partition_count, partition)
                key = plan.context.derive_key(RandomStream.TRAINING, self.offset, lane, *block)
                losses.append(plan.train_block(tables, queue, samples.pop((lane, partition)), block, rate, key))
            return losses

        job_losses = self.job_graphs[phase].run_jobs(train_blocks, self.queues, plan.context)
        return [loss for losses in job_losses for loss in losses]

    def train_chunk(self, tables: EmbeddingTables, offset: int) -> ChunkResult:
        """Train a whole chunk, on a schedule for one machine."""
        losses = self.train_phase(tables, self.group_by_block(self.draw_samples(offset)), 0)
        return self.chunk_size, losses


class TrainingStrategy(ABC):
    """Where the tables are stored and trained."""

    machine_count = 1
    is_distributed = False

    @abstractmethod
    def allocate_table(self, row_count: int, width: int) -> Float32Array: ...

    @abstractmethod
    def train_tables(self, plan: TrainingPlan) -> EmbeddingTables: ...

    def remove_padding(self, table: Float32Array, dimensions: int) -> Float32Array:
        if table.shape[1] == dimensions:
            return table
        unpadded = self.allocate_table(len(table), dimensions)
        unpadded[:] = table[:, :dimensions]
        return unpadded


class LocalStrategy(TrainingStrategy):
    """Keeps the tables in this machine's memory, and trains them on the context's device."""

    def allocate_table(self, row_count: int, width: int) -> Float32Array:
        return allocate_aligned_zeros(row_count, width)

    def train_tables(self, plan: TrainingPlan) -> EmbeddingTables:
        hint = f"Decrease `dimensions` (currently {plan.dimensions}), or use `ray`."
        require_memory(2 * 4 * len(plan.row_frequencies[0]) * get_padded_width(plan.dimensions), hint)
        tables = plan.create_initial_tables(self.allocate_table)
        BACKENDS.get_backend(plan.context.device).train_tables(plan, tables)
        return tables


LOCAL_STRATEGY = LocalStrategy()


def get_trainable_arrays(tables: EmbeddingTables, dimensions: int | None = None) -> NamedArrays:
    """Return views of the first `dimensions` columns of each distinct table. A checkpoint holds no padding."""
    arrays = {"inputs": tables.inputs[:, :dimensions]}
    return arrays if tables.outputs is tables.inputs else arrays | {"outputs": tables.outputs[:, :dimensions]}


def run_chunk_loop(plan: TrainingPlan, stage: Stage, step: Callable[[int], ChunkResult], save_end: bool = True) -> None:
    """Call `step` with the offset of each chunk, from the stage's last save to the end of the plan."""
    offset = stage.resume().get("done", 0)
    with Progress(plan.name, plan.sample_count, plan.unit, plan.context.quiet, offset) as progress:
        while offset < plan.sample_count:
            stage.save_if_due(done=offset)
            chunk_size, losses = step(offset)
            progress.advance(chunk_size, losses)
            offset += chunk_size
    if curve := progress.losses:
        plan.context.log_event(TrainingCurve(plan.name, plan.unit, list(curve), list(curve.values())))
    check_divergence(progress.loss_sum, progress.pair_count, plan.terms_per_pair, plan.initial_learning_rate)
    if save_end:
        stage.save_if_due(last=True, done=offset)


def check_divergence(loss_sum: float, pair_count: float, terms_per_pair: int, learning_rate: float) -> None:
    """Raise `InputError` if the mean loss is NaN or exceeds three times its untrained value, log(2) per term."""
    max_mean_loss = 3 * math.log(2) * terms_per_pair
    if math.isnan(loss_sum) or loss_sum > max_mean_loss * pair_count:
        raise InputError(
            f"Training diverged: mean loss per pair is {loss_sum / pair_count:.3g}, expected at most "
            f"{max_mean_loss:.3g}. Decrease `learning_rate` (currently {learning_rate:g})."
        )
