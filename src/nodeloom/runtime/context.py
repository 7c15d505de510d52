"""`RunContext`: the device, threads, random streams, checkpoint store and event log of one run."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import IntEnum
from hashlib import blake2b
from typing import Any, Self, TypeVar

import numpy as np

from nodeloom.runtime.events import RunLog
from nodeloom.runtime.resources import count_cores

Value = TypeVar("Value")


class RandomStream(IntEnum):
    """The independent uses of one seed. The values are part of every seeded result."""

    STARTS, WALKS, TABLES, TRAINING, PARTS, PAIRS = range(6)


@dataclass(frozen=True, eq=False, kw_only=True)
class RunContext:
    """The state of one run, passed explicitly. `dataclasses.replace` derives a context that shares its log and pools.

    The first four fields are those of `RunOptions`, which validates them.
    """

    seed: int | None = None
    workers: int | None = None
    device: str | None = None
    quiet: bool = False
    gpu_memory: int | None = None  # bytes that size the batches, if a checkpoint overrides those of the device
    checkpoints: Any = None  # the `CheckpointStore`, if the run has a checkpoint directory
    is_concurrent: bool = False  # it runs without the compute lock, so it changes no process-wide setting
    cluster: Any = None  # the Ray cluster, if the run trains on one
    log: RunLog | None = None
    section: str = ""  # the heading of the events that are logged, such as a candidate's name
    unseeded_entropy: int = field(default_factory=lambda: secrets.randbits(128))
    thread_pools: dict[int, ThreadPoolExecutor] = field(default_factory=dict)

    @property
    def thread_count(self) -> int:
        return self.workers or count_cores()

    @property
    def is_seeded(self) -> bool:
        return self.seed is not None

    @property
    def uses_gpu(self) -> bool:
        return self.device not in (None, "cpu")

    @property
    def gpu_device(self) -> str | None:
        return self.device if self.uses_gpu else None

    @property
    def pool(self) -> ThreadPoolExecutor:
        """Plain threads, since Numba's threading layer conflicts with torch's OpenMP and with `fork`."""
        if (thread_count := self.thread_count) not in self.thread_pools:
            self.thread_pools[thread_count] = ThreadPoolExecutor(thread_count, "nodeloom")
        return self.thread_pools[thread_count]

    def map(self, function: Callable[..., Value], *iterables: Iterable[Any]) -> list[Value]:
        """Apply `function` on the pool. The calling thread only waits, so it handles Ctrl-C even during compilation."""
        return list(self.pool.map(function, *iterables))

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set `ACTIVE_CONTEXT` in this thread."""
        token = ACTIVE_CONTEXT.set(self)
        try:
            yield
        finally:
            ACTIVE_CONTEXT.reset(token)

    @contextmanager
    def own_threads(self) -> Iterator[Self]:
        """Yield a copy with thread pools of its own, and shut them down on exit."""
        context = replace(self, thread_pools={})
        try:
            yield context
        finally:
            for pool in context.thread_pools.values():
                pool.shutdown(wait=False, cancel_futures=True)

    def derive_key(self, *stream: int) -> np.uint64:
        """Return a key for the kernels' counter-based generator, which depends only on the seed and `stream`."""
        entropy = self.unseeded_entropy if self.seed is None else self.seed
        digest = blake2b(str([entropy, *map(int, stream)]).encode(), digest_size=8).digest()
        return np.uint64(int.from_bytes(digest))

    def create_rng(self, *stream: int) -> np.random.Generator:
        """Return a new generator for `stream`, or without one for the seed itself."""
        return np.random.default_rng(self.derive_key(*stream) if stream else self.seed)

    def with_section(self, section: str) -> Self:
        return replace(self, section=section)

    def log_event(self, event: object) -> None:
        if self.log is not None:
            self.log.events.append((self.section, event))

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the options and the random streams only."""
        return vars(self) | {"checkpoints": None, "cluster": None, "log": None, "thread_pools": {}}


# Only for a sentence encoder, which needs the device and the threads below column encoders that take no context.
ACTIVE_CONTEXT: ContextVar[RunContext | None] = ContextVar("active context", default=None)


def split_range(length: int, slice_count: int) -> list[slice]:
    """Split `range(length)` into `slice_count` slices of nearly equal length."""
    return [slice(length * index // slice_count, length * (index + 1) // slice_count) for index in range(slice_count)]
