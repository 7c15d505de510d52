import time
from collections import defaultdict

import pytest

from nodeloom.embeddings.job_graph import JobGraph
from nodeloom.embeddings.schedule import BlockSchedule
from nodeloom.runtime.context import RunContext


@pytest.mark.parametrize("workers", [1, 6])
@pytest.mark.parametrize("shared_table", [False, True])
def test_run_jobs_gives_each_partition_its_blocks_in_schedule_order(shared_table, workers):
    def record_job(blocks_by_partition, job):
        time.sleep(0.001 * (sum(job[0]) % 3))
        for block in job:
            for table, partition in enumerate(block):
                blocks_by_partition[table * (not shared_table), partition].append(block)
        return job

    rounds = BlockSchedule.create_conflict_free(1, 6, shared_table).phases[0][0]
    expected = defaultdict(list)
    jobs = [record_job(expected, job) for jobs in rounds for job in jobs]
    actual = defaultdict(list)
    with RunContext(workers=workers).own_threads() as context:
        assert JobGraph(rounds).run_jobs(record_job, [actual] * 6, context) == jobs
    assert actual == expected


def test_run_jobs_raises_the_exception_of_a_job():
    graph = JobGraph(BlockSchedule.create_conflict_free(1, 4, False).phases[0][0])
    with RunContext(workers=4).own_threads() as context, pytest.raises(ZeroDivisionError):
        graph.run_jobs(lambda _, job: 1 / (job != [(2, 3)]), range(4), context)


@pytest.mark.parametrize(("workers", "work", "expected"), [(2, 1e6, 2), (16, 4e10, 6), (16, 4e11, 16)])
def test_from_workload_runs_fewer_threads_for_short_blocks(workers, work, expected):
    schedule = BlockSchedule.from_workload(RunContext(seed=0, workers=workers), 1000, work)
    assert (schedule.partition_count, schedule.max_running_threads) == (workers, expected)
