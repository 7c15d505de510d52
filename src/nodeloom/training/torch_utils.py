"""Torch's seed, threads and device for one run, and the conversion of module weights to and from NumPy.

Modules are initialized on the CPU and then moved, so that a seed gives the same weights on every device.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.backends.buffer_pool import FREE_BUFFERS
from nodeloom.backends.device import CPU, resolve_device, translate_out_of_memory, upload_array
from nodeloom.config.errors import InputError
from nodeloom.nn import Block
from nodeloom.nn.sparse import Features, LazyFeatures
from nodeloom.runtime.concurrency import hold_compute_lock
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.global_state import has_default_torch_precision, use_default_torch_state
from nodeloom.runtime.thread_limits import limit_threads_after_fork

Movable = TypeVar("Movable", bound=nn.Module | Features | LazyFeatures | Block)
Module = TypeVar("Module", bound=nn.Module)
Precision = Literal["ieee", "tf32"]
Weights = dict[str, Float32Array]

BYTES_PER_WEIGHT = 24  # with its gradient, Adam's two moments, its best value and a copy
GPU_MEMORY_HINT = 'Decrease `hidden` or `layers`, set a small `batch_size`, or use `device="cpu"`.'
# On Linux and macOS, on Windows, and from the C++ runtime of each.
CPU_OUT_OF_MEMORY_MESSAGES = "can't allocate memory", "not enough memory", "std::bad_alloc", "bad allocation"
RANDOM_INITIALIZER_NAMES = {"uniform_", "normal_", "kaiming_uniform_", "rand", "randn", "randint"}


class PrivateGeneratorMode(TorchFunctionMode):
    """In this thread, modules are initialized without the global generator, from which a seeded task may be drawing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = {"generator": torch.Generator()} if func.__name__ in RANDOM_INITIALIZER_NAMES else {}
        return func(*args, **(kwargs or {}) | generator)


@contextmanager
def configure_torch(context: RunContext) -> Iterator[torch.device]:
    """Seed torch's CPU generator, set its thread count and yield the device. The caller's state is restored on exit.

    A concurrent `context` only infers, and creates its modules in `PrivateGeneratorMode`. It takes no lock, since
    OpenMP keeps a thread count for each calling thread.
    """
    with ExitStack() as stack:
        if context.is_concurrent and has_default_torch_precision():
            stack.enter_context(use_default_torch_state())
        else:
            stack.enter_context(hold_compute_lock())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            seed = np.random.SeedSequence(context.seed).generate_state(1, np.uint64)[0]
            torch.default_generator.manual_seed(int(seed))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(translate_out_of_memory(GPU_MEMORY_HINT))
        device = resolve_device(context.device)
        stack.callback(FREE_BUFFERS.clear)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(use_matmul_precision("ieee", device))  # cuDNN's own default is TF32
        torch.set_num_threads(limit_threads_after_fork(context).thread_count)
        try:
            yield device
        except RuntimeError as error:  # torch raises no MemoryError
            if not any(text in str(error) for text in CPU_OUT_OF_MEMORY_MESSAGES):
                raise
            raise InputError("Out of memory. Decrease `hidden` or `batch_size`, or use a larger machine.") from error


@contextmanager
def use_matmul_precision(precision: Precision, device: torch.device) -> Iterator[None]:
    """Set how a GPU multiplies float32 matrices. TF32 keeps 11 bits of each factor."""
    libraries: list[Any] = [] if device == CPU else [torch.backends.cuda.matmul, torch.backends.cudnn.rnn]
    with ExitStack() as stack:
        for library in libraries:
            stack.callback(setattr, library, "fp32_precision", library.fp32_precision)
            library.fp32_precision = precision
        yield


def to_device(value: Movable, device: torch.device) -> Movable:
    return value if device == CPU else value.to(device)  # type: ignore[return-value]


def to_tensor(array: AnyArray, device: torch.device) -> Tensor:
    return upload_array(array, device)


def export_weights(module: nn.Module) -> Weights:
    return {name: tensor.numpy(force=True) for name, tensor in module.state_dict().items()}


def load_weights(module: Module, weights: Weights, device: torch.device) -> Module:
    """Return `module` with `weights`, ready for inference on `device`."""
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return to_device(module.eval().requires_grad_(False), device)
