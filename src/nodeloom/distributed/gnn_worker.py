"""Data-parallel GNN training with Ray Train: a worker's side, with gradients summed over Gloo."""

import pickle
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from ray import cloudpickle
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Queue
from torch import Tensor, distributed, nn

from nodeloom.backends.array_types import Int32Array
from nodeloom.backends.threads import draw_random_key
from nodeloom.config.errors import InputError
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import LossSample, Progress
from nodeloom.training.checkpoint import Stage
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.stage_file import NamedArrays
from nodeloom.training.torch_trainer import DataParallelGroup, get_state_tensors
from nodeloom.training.torch_utils import configure_torch
from nodeloom.training.trainer import TrainingHistory

PROGRESS_INTERVAL_SECONDS = 0.25
HEARTBEAT_INTERVAL_SECONDS = 5


class ProgressMessage(NamedTuple):
    epoch_count: int
    samples: Sequence[LossSample]


class ResultMessage(NamedTuple):
    history: TrainingHistory
    arrays: NamedArrays


class MessageQueue:
    """Holds messages as bytes, so that the queue's own process does not import torch to unpickle them."""

    def __init__(self) -> None:
        self.queue = Queue(actor_options={"num_cpus": 0})

    def put(self, message: ProgressMessage | ResultMessage | InputError | None) -> None:
        self.queue.put(pickle.dumps(message))

    def get(self, timeout: float) -> Any:
        return pickle.loads(self.queue.get(timeout=timeout))

    def close(self) -> None:
        self.queue.shutdown(force=True)


def run_worker(
    job_reference: "ray.ObjectRef[bytes]", queue: MessageQueue, path: Path | None, context: RunContext
) -> None:
    group = RayDataParallelGroup(queue)
    threading.Thread(target=send_heartbeats, args=(queue,), daemon=True).start()
    try:
        job = cloudpickle.loads(ray.get(job_reference))  # maps any large feature file, which this node may lack
        if path and not path.parent.is_dir():
            raise InputError(f"A worker cannot see {path.parent}. Put `checkpoint` on a shared file system.")
        with configure_torch(context):
            history = job.run(replace(context, checkpoints=WorkerCheckpointStore(path, group.rank)), group)
        if group.rank == 0:
            arrays = {name: tensor.numpy() for name, tensor in get_state_tensors(job.module).items()}
            queue.put(ResultMessage(history, arrays))
    except InputError as error:  # a retry would fail in the same way
        queue.put(error)


def send_heartbeats(queue: MessageQueue) -> None:
    """Let the driver distinguish a long step from a wait for CPUs, until the driver exits."""
    with suppress(ray.exceptions.RayError):
        while True:
            queue.put(None)
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)


@dataclass(frozen=True)
class WorkerCheckpointStore:
    """Opens the stage file that the driver chose. All workers hold the same state, so only rank 0 saves it."""

    path: Path | None
    rank: int

    def open_stage(self, identity: StageIdentity, arrays: NamedArrays, context: RunContext) -> Stage:
        return Stage(arrays, self.path, is_read_only=self.rank > 0)


class RayDataParallelGroup(DataParallelGroup):
    def __init__(self, queue: MessageQueue) -> None:
        self.queue = queue
        self.rank = get_context().get_world_rank()
        self.size = get_context().get_world_size()
        self.process_group = create_process_group(self.rank, self.size)

    def shard_loss(self, compute_loss: Callable[[Int32Array], Tensor], nodes: Int32Array) -> Callable[[], Tensor]:
        def compute_shard_loss() -> Tensor:
            shard = nodes[self.rank :: self.size].copy()
            key = draw_random_key()
            with torch.random.fork_rng(devices=[]):  # so that all workers keep drawing the same batches
                torch.default_generator.manual_seed(key + self.rank)
                return compute_loss(shard if len(shard) else nodes) * (len(shard) / len(nodes))

        return compute_shard_loss

    def sum_scalar(self, value: float) -> float:
        return float(self.all_reduce(torch.tensor([value], dtype=torch.float64)))

    def sum_gradients(self, parameters: list[nn.Parameter]) -> None:
        gradients = [torch.zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters]
        totals = torch.split(self.all_reduce(torch.cat(gradients)), [len(gradient) for gradient in gradients])
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total.view_as(parameter)

    def all_reduce(self, values: Tensor) -> Tensor:
        self.process_group.allreduce([values]).wait()
        return values

    def create_progress(self, description: str, total: int, unit: str, quiet: bool, completed: int) -> Progress:
        return Progress(description, total, unit, True) if self.rank else QueueProgress(self.queue, completed)


class QueueProgress(Progress):
    """Sends progress to the driver."""

    def __init__(self, queue: MessageQueue, done: int) -> None:
        super().__init__("", 0, "", True, done)
        self.queue = queue
        self.last_send_time = 0.0

    def advance(self, done: int, samples: Sequence[LossSample] = ()) -> None:
        self.done += done
        if samples and time.monotonic() > self.last_send_time + PROGRESS_INTERVAL_SECONDS:
            self.queue.put(ProgressMessage(self.done, samples))
            self.last_send_time = time.monotonic()


def create_process_group(rank: int, size: int) -> Any:
    """Listen only on the address that Ray uses. `init_process_group` would listen on every interface."""
    c10d: Any = distributed
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    listener = None if rank else socket.create_server((host, 0))
    store_host, port = broadcast_from_rank_zero(listener.getsockname()[:2] if listener else None)
    store = c10d.TCPStore(store_host, port, size, not rank, master_listen_fd=listener.detach() if listener else None)
    gloo = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    return gloo(store, rank, size, options)
