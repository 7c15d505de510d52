"""Isolating a run from the settings that its caller made in NumPy and torch, and from BLAS's own thread count."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from nodeloom.runtime.resources import count_visible_cores, read_cpu_quota

IEEE_PRECISIONS = ("none", "ieee")


def use_default_error_state() -> np.errstate:
    """Return a context manager or decorator that sets NumPy's defaults, which new threads start with."""
    return np.errstate(divide="warn", over="warn", under="ignore", invalid="warn")


def has_default_torch_precision() -> bool:
    """Return whether `use_default_torch_state` would change no process-wide setting."""
    if not sys.modules.get("torch"):
        return True
    import torch

    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return torch.get_default_dtype() == torch.float32 and matmul.fp32_precision in IEEE_PRECISIONS


@contextmanager
def use_default_torch_state() -> Iterator[None]:
    """Compute in float32 on the CPU, without autocast. The dtype is process-wide, so hold the compute lock."""
    with ExitStack() as stack:
        if sys.modules.get("torch"):  # otherwise the caller has set nothing
            import torch

            if torch.get_default_dtype() != torch.float32:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":  # a device context slows every torch call
                stack.enter_context(torch.device("cpu"))
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            if matmul.fp32_precision not in IEEE_PRECISIONS:  # from `torch.set_float32_matmul_precision`
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "ieee"
        yield


@contextmanager
def limit_blas_to_cpu_quota() -> Iterator[None]:
    """BLAS starts a thread for each visible core, whatever the quota of its container."""
    with ExitStack() as stack:
        if 0 < (quota := read_cpu_quota()) < count_visible_cores():
            from threadpoolctl import ThreadpoolController

            for library in ThreadpoolController().select(user_api="blas").lib_controllers:
                stack.callback(library.set_num_threads, library.num_threads)
                library.set_num_threads(min(library.num_threads, quota))
        yield
