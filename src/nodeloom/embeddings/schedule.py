"""The block schedule of parallel SGD: which thread of which machine trains which rows, and when.

A block is a pair of an input partition and an output partition. Concurrent blocks share no row, so the result does
not depend on thread timing. One partition on many threads is the usual lock-free (Hogwild) training.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from nodeloom.runtime.context import RunContext

Block = tuple[int, int]
Round = list[list[Block]]  # for each thread, blocks that share no row with those of the other threads
Phase = list[list[Round]]  # for each machine, the rounds that it trains before partitions move between machines

LOW_OVERHEAD_THREAD_COUNT = 4  # up to which partitioning adds almost no work
# Threads start their blocks sequentially, so more threads need longer blocks: a job needs this much work, in rows
# times their width, per cube of its thread count.
WORK_PER_CUBED_THREAD = 2**22
# Short blocks leave threads contending for the GIL, so each running thread needs this much work per squared thread of
# the schedule: about 0.2 ms in each block.
WORK_PER_RUNNING_THREAD = 24 * 2**20
MAX_THREADS = 128  # of a conflict-free schedule, since a partition id is one byte


@dataclass(frozen=True)
class BlockSchedule:
    machine_count: int
    thread_count: int  # per machine
    partition_count: int
    phases: list[Phase]  # in one order for every chunk. Alternating would move fewer rows, but blur a hub's neighbors.
    max_running_threads: int | None = None  # per machine. Unlike `thread_count`, it changes no result.

    @classmethod
    def from_workload(
        cls,
        context: RunContext,
        max_threads: int,
        work: float,
        machine_count: int = 1,
        shared_table: bool = False,
        hot_rows: bool = False,
    ) -> Self:
        """`hot_rows` are written at every step, as the root of a Huffman tree is. Sharing them stalls threads."""
        machine_count = min(machine_count, max_threads, MAX_THREADS)
        thread_count = min(context.thread_count, max_threads // machine_count)
        if machine_count == 1 and not (context.is_seeded or (hot_rows and thread_count <= LOW_OVERHEAD_THREAD_COUNT)):
            return cls(1, thread_count, 1, [[[[[(thread, 0)] for thread in range(thread_count)]]]])
        useful_threads = min(MAX_THREADS, max(LOW_OVERHEAD_THREAD_COUNT, int(math.cbrt(work / WORK_PER_CUBED_THREAD))))
        thread_count = max(1, min(thread_count, useful_threads // machine_count))
        running_threads = int(work / (WORK_PER_RUNNING_THREAD * (machine_count * thread_count) ** 2))
        schedule = cls.create_conflict_free(machine_count, thread_count, shared_table)
        return replace(schedule, max_running_threads=min(thread_count, max(LOW_OVERHEAD_THREAD_COUNT, running_threads)))

    @classmethod
    def create_conflict_free(cls, machine_count: int, thread_count: int, shared_table: bool) -> Self:
        if shared_table and machine_count * thread_count > 1:
            phases = build_shared_table_phases(machine_count, thread_count)
            return cls(machine_count, thread_count, 2 * machine_count * thread_count, phases)
        machines = range(machine_count)
        phases = [
            [build_cyclic_rounds(machine, (machine + shift) % machine_count, thread_count) for machine in machines]
            for shift in machines
        ]
        return cls(machine_count, thread_count, machine_count * thread_count, phases)

    @property
    def lane_count(self) -> int:
        """A lane is a block's first index: an input partition, or a thread where all threads share one partition."""
        return max(self.partition_count, self.thread_count)

    def map_blocks_to_machines(self, phase: int) -> dict[Block, int]:
        machines = enumerate(self.phases[phase])
        return {block: machine for machine, rounds in machines for jobs in rounds for job in jobs for block in job}


def build_cyclic_rounds(input_group: int, output_group: int, size: int) -> list[Round]:
    """Pair two groups of `size` partitions: each thread keeps an input partition, and the output partitions rotate."""
    return [
        [[(input_group * size + thread, output_group * size + (thread + shift) % size)] for thread in range(size)]
        for shift in range(size)
    ]


def build_shared_table_phases(machine_count: int, thread_count: int) -> list[Phase]:
    """With one table, a thread needs both partitions of a block exclusively, so twice as many are paired up.

    Groups of partitions are paired likewise on the machines. The first phase also pairs partitions within a group.
    """

    def pair_within(*groups: int) -> list[Round]:
        members = [group * thread_count + thread for group in groups for thread in range(thread_count)]
        diagonal = [[(a, a), (b, b)] for a, b in zip(members[:thread_count], members[thread_count:], strict=True)]
        rounds = build_round_robin(thread_count)
        return [diagonal, *([get_symmetric_blocks(members[a], members[b]) for a, b in pairs] for pairs in rounds)]

    def pair_between(first_group: int, second_group: int) -> list[Round]:
        rounds = build_cyclic_rounds(first_group, second_group, thread_count)
        return [[get_symmetric_blocks(*block) for (block,) in jobs] for jobs in rounds]

    first, *rest = build_round_robin(machine_count)
    return [[pair_within(*pair) for pair in first], *([pair_between(*pair) for pair in pairs] for pairs in rest)]


def get_symmetric_blocks(a: int, b: int) -> list[Block]:
    return [(a, b), (b, a)]


def build_round_robin(pair_count: int) -> list[list[Block]]:
    """Return rounds of `pair_count` disjoint pairs, in which each of twice as many items meets every other once."""
    last = 2 * pair_count - 1
    return [
        [(index, last), *(((index + gap) % last, (index - gap) % last) for gap in range(1, pair_count))]
        for index in range(last)
    ]
