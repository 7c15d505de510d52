"""Data-parallel GNN training with Ray Train: the driver's side.

Every worker runs the same `Trainer` on the same mini-batches and computes its shard of each. All therefore take the
same steps, and the run equals one on a single machine with other random draws.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
import torch
from ray import cloudpickle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty

from nodeloom.backends.threads import draw_random_key
from nodeloom.config.errors import InputError
from nodeloom.distributed.connection import SchedulingTimeout
from nodeloom.distributed.gnn_worker import MessageQueue, ProgressMessage, ResultMessage, run_worker
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.training.checkpoint import open_stage
from nodeloom.training.torch_trainer import TrainingJob, get_state_tensors
from nodeloom.training.trainer import TrainingHistory

MAX_FAILURES = 3
# The first hangs on a cluster without a dashboard. The second starts a process for Ray Data, which is not used.
OMITTED_CALLBACKS = ("PlacementGroupCleanerCallback", "DatasetsCallback")
RAY_TRAIN_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}


class NonBlockingRayTrainer(DataParallelTrainer):
    """Its `fit` only starts the run, so that the caller waits and handles Ctrl-C."""

    def _create_default_callbacks(self) -> list[Any]:
        return [item for item in super()._create_default_callbacks() if type(item).__name__ not in OMITTED_CALLBACKS]

    def _initialize_and_run_controller(self, **settings: Any) -> Any:
        node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor: Any = ray.remote(num_cpus=0, label_selector=node, runtime_env={"env_vars": get_env_vars_to_propagate()})
        self.controller = actor(TrainController).remote(**settings)
        self.run_reference = self.controller.run.remote()
        return SimpleNamespace(error=None)

    def raise_if_failed(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for the run to end."""
        if ray.wait([self.run_reference], timeout=timeout)[0]:
            try:
                error = ray.get([self.run_reference, self.controller.get_result.remote()])[1].error
            except ray.exceptions.RayError as ray_error:
                error = ray_error
            if error:
                raise InputError(f"Training on the Ray cluster failed: {error}")


def train_on_cluster(job: TrainingJob, context: RunContext) -> TrainingHistory:
    """A failed worker is replaced, and all restart from the checkpoint, or without one from the first epoch."""
    worker_count, thread_count = context.cluster
    # Sent as bytes, since Ray's shared arrays are read-only, and before a migration overwrites the initial weights.
    # The identity's inputs are only hashed here.
    worker_job = replace(job, identity=replace(job.identity, inputs=()))
    job_reference = ray.put(cloudpickle.dumps(worker_job))  # type: ignore[no-untyped-call]
    path = open_stage(job.resolve_identity(), job.create_state().arrays, context).path if context.checkpoints else None
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, {**RAY_TRAIN_ENVIRONMENT, **os.environ}))
        queue = stack.enter_context(closing(MessageQueue()))
        worker_context = RunContext(seed=draw_random_key(), workers=thread_count)
        # The path is absolute, since workers change directory.
        run = partial(run_worker, job_reference, queue, path and path.resolve(), worker_context)
        log_directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        progress = stack.enter_context(Progress(job.description, job.method.epochs, "epochs", context.quiet))
        trainer = NonBlockingRayTrainer(
            lambda: run(),
            scaling_config=ScalingConfig(num_workers=worker_count, resources_per_worker={"CPU": thread_count}),
            run_config=RunConfig(storage_path=log_directory, failure_config=FailureConfig(max_failures=MAX_FAILURES)),
        )
        trainer.fit()
        stack.callback(trainer.controller.abort.remote)  # frees the CPUs after an error or Ctrl-C
        timeout = SchedulingTimeout(worker_count, thread_count, context.quiet)
        history, arrays = wait_for_result(receive_messages(queue, trainer, timeout), progress)
        trainer.raise_if_failed(timeout=None)
    for name, tensor in get_state_tensors(job.module.eval()).items():
        tensor.copy_(torch.tensor(arrays[name]))
    context.log_event(history.create_curve(job.description))
    return history


def receive_messages(queue: MessageQueue, trainer: NonBlockingRayTrainer, timeout: SchedulingTimeout) -> Iterator[Any]:
    """Yield the workers' messages, except for their heartbeats."""
    while True:
        try:
            message = queue.get(timeout=1)
        except Empty:
            trainer.raise_if_failed(timeout=0)
            timeout.check()
            continue
        timeout.reset()
        if message is not None:
            yield message


def wait_for_result(
    messages: Iterator[ProgressMessage | ResultMessage | InputError], progress: Progress
) -> ResultMessage:
    while isinstance(message := next(messages), ProgressMessage):
        progress.advance(0, message.samples)
        progress.advance(max(0, message.epoch_count - progress.done))
    if isinstance(message, InputError):
        raise message
    progress.advance(len(message.history.losses) - progress.done)
    progress.finish()
    return message
