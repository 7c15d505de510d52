"""CUDA graphs: a function of fixed shapes is captured once, and each later call is one launch."""

import gc
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nodeloom.backends.device import upload_array
from nodeloom.backends.threads import draw_random_key

CAPTURE_VARIABLE = "NODELOOM_CUDA_GRAPHS"  # capture is opt-in, since it has not run on a real GPU
KEY_SOURCE: ContextVar[Callable[[], int | Tensor]] = ContextVar("key source", default=draw_random_key)


def draw_kernel_key() -> int | Tensor:
    """Return a kernel's random key. During capture it is a device scalar, which is redrawn before each replay."""
    return KEY_SOURCE.get()()


@contextmanager
def use_key_source(source: Callable[[], int | Tensor]) -> Iterator[None]:
    token = KEY_SOURCE.set(source)
    try:
        yield
    finally:
        KEY_SOURCE.reset(token)


class CapturedCall(NamedTuple):
    inputs: list[Tensor]  # the buffers of the array arguments, and then of the random keys
    replay: Callable[[], Tensor]


class CudaGraphCache:
    """Calls functions on `device`: eagerly the first time, which compiles kernels and fills caches, then as a graph.

    A function must not synchronize or upload after its first call, and must take its randomness from its arguments or
    from `draw_kernel_key`. Its keys are the same as in eager calls, so capture changes no result. Unless the
    environment variable `CAPTURE_VARIABLE` is 1, every call is eager.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_capture_enabled = os.environ.get(CAPTURE_VARIABLE) == "1"
        self.key_counts: dict[Hashable, int] = {}
        self.calls: dict[Hashable, CapturedCall] = {}
        self.recorder: GraphRecorder | None = None

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Return `function(*arguments)`, with arrays as device tensors. Each other argument value has its own graph."""
        if not self.is_capture_enabled:
            return function(*self.upload_arguments(arguments))
        self.recorder = self.recorder or GraphRecorder(self.device)
        signature = function, *((item.shape, item.dtype) if is_array(item) else item for item in arguments)
        if signature not in self.key_counts:
            keys: list[int] = []

            def draw_counted_key() -> int:
                keys.append(draw_random_key())
                return keys[-1]

            with use_key_source(draw_counted_key), self.recorder.use_stream():
                output = function(*self.upload_arguments(arguments))
            self.key_counts[signature] = len(keys)
            return output.clone()
        arrays = list(filter(is_array, arguments))
        arrays.append(np.array([draw_random_key() for _ in range(self.key_counts[signature])], np.int64))
        if signature not in self.calls:
            uploaded = self.upload_arguments(arguments)
            key_buffer = upload_array(arrays[-1], self.device)

            def call_with_key_buffer() -> Tensor:
                with use_key_source(iter(key_buffer.unbind()).__next__):
                    return function(*uploaded)

            inputs = [tensor for tensor, item in zip(uploaded, arguments, strict=True) if is_array(item)]
            self.calls[signature] = CapturedCall([*inputs, key_buffer], self.recorder.capture(call_with_key_buffer))
        else:
            for buffer, array in zip(self.calls[signature].inputs, arrays, strict=True):
                if array.size:
                    buffer.copy_(torch.from_numpy(array), non_blocking=True)
        return self.calls[signature].replay()

    def upload_arguments(self, arguments: tuple[Any, ...]) -> list[Any]:
        return [upload_array(item, self.device) if is_array(item) else item for item in arguments]


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


@cache
def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class GraphRecorder:
    """Captures graphs that share one memory pool. Each replay copies its output, so they may run in any order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = get_capture_stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run on the capture stream, after the current stream's earlier work and before its later work."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield
        current.wait_stream(self.stream)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels of `function` without running them. Return a function that runs them."""
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            if gc.isenabled():  # collecting another graph during capture is a CUDA error
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(self.use_stream())
            stack.enter_context(torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"))
            output = function()

        def replay() -> Tensor:
            graph.replay()
            return output.clone()

        return replay
