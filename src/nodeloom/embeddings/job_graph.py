"""Running the rounds of a block schedule without barriers: a job waits only for the jobs that last used its rows."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Lock
from typing import TypeVar

from nodeloom.embeddings.schedule import Block, Round
from nodeloom.runtime.context import RunContext

Scratch = TypeVar("Scratch")
Output = TypeVar("Output")


class JobGraph:
    """The jobs of `rounds`, in order. Every row sees its blocks in that order, so thread timing changes no result."""

    def __init__(self, rounds: list[Round]) -> None:
        self.jobs: list[list[Block]] = []
        self.successors: list[list[int]] = []
        self.dependency_counts: list[int] = []
        last_users: dict[tuple[int, int], int] = {}  # by table and partition
        for jobs in rounds:
            earlier_users = last_users.copy()
            for job in jobs:
                partitions = [partition for block in job for partition in enumerate(block)]
                dependencies = {earlier_users[partition] for partition in partitions if partition in earlier_users}
                for dependency in dependencies:
                    self.successors[dependency].append(len(self.jobs))
                last_users |= dict.fromkeys(partitions, len(self.jobs))
                self.jobs.append(job)
                self.successors.append([])
                self.dependency_counts.append(len(dependencies))

    def run_jobs(
        self, run_job: Callable[[Scratch, list[Block]], Output], scratches: Sequence[Scratch], context: RunContext
    ) -> list[Output]:
        """Return the outputs in job order. One thread runs for each of `scratches`, and none waits for a busy pool."""
        counts = self.dependency_counts.copy()
        outputs: dict[int, Output] = {}
        lock = Lock()
        ready: SimpleQueue[int | None] = SimpleQueue()  # None stops a thread
        for index, count in enumerate(counts):
            if not count:
                ready.put(index)

        def finish_job(index: int, output: Output) -> int | None:
            """Return this thread's next job. It prefers one with the same input rows, which are in its cache."""
            with lock:
                outputs[index] = output
                for successor in self.successors[index]:
                    counts[successor] -= 1
                unblocked = [successor for successor in self.successors[index] if not counts[successor]]
                if len(outputs) == len(self.jobs):
                    return None
            unblocked.sort(key=lambda successor: self.jobs[successor][0][0] != self.jobs[index][0][0])
            for successor in unblocked[1:]:
                ready.put(successor)
            return unblocked[0] if unblocked else ready.get()

        def run_thread(scratch: Scratch) -> None:
            try:
                index = ready.get()
                while index is not None:
                    index = finish_job(index, run_job(scratch, self.jobs[index]))
            finally:
                ready.put(None)  # stops the next thread, also after an exception

        context.map(run_thread, scratches)
        return [outputs[index] for index in range(len(self.jobs))]
