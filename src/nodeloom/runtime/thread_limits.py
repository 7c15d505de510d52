"""How many threads BLAS, torch and LightGBM may use. This module imports none of them."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache

from threadpoolctl import ThreadpoolController

from nodeloom.runtime.concurrency import is_forked_process
from nodeloom.runtime.context import RunContext

MIN_MULTITHREAD_WORKLOAD = 2_000_000  # values processed in one step
MULTITHREADED_PROCESS_IDS: set[int] = set()  # this process and its ancestors, if they ran a task on OpenMP's threads


@cache
def get_blas_controller() -> ThreadpoolController:
    """Finding the libraries takes milliseconds. Callers use only NumPy's, which is loaded before the first call."""
    return ThreadpoolController().select(user_api="blas")


def limit_blas_in_prediction(context: RunContext) -> AbstractContextManager[object]:
    """Use one BLAS thread, unless `context.is_concurrent`: the count is process-wide, and affects only rounding."""
    return nullcontext() if context.is_concurrent else get_blas_controller().limit(limits=1)


def limit_threads_by_workload(context: RunContext, value_count: int) -> RunContext:
    """Use one thread for short steps: more gain little, and on a busy machine their barriers cost 100 times more."""
    return limit_threads_after_fork(context) if value_count >= MIN_MULTITHREAD_WORKLOAD else replace(context, workers=1)


def limit_threads_after_fork(context: RunContext) -> RunContext:
    """A fork loses OpenMP's threads, and a parallel region of torch or LightGBM then waits for them forever.

    So a forked process never exceeds torch's thread count, and uses one thread if a task in its parent used more.
    """
    if context.thread_count > 1 and is_forked_process():
        if MULTITHREADED_PROCESS_IDS - {os.getpid()}:
            context = replace(context, workers=1)
        elif torch := sys.modules.get("torch"):
            context = replace(context, workers=min(context.thread_count, torch.get_num_threads()))
    if context.thread_count > 1:
        MULTITHREADED_PROCESS_IDS.add(os.getpid())
    return context
