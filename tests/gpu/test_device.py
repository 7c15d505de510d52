from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from nodeloom import InputError
from nodeloom.backends import device
from nodeloom.backends.device import CPU, launch_kernel, resolve_device, translate_out_of_memory


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(device, "which", lambda name: name)
    monkeypatch.setattr(device, "PYTHON_HEADER", Path(__file__))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return_values = {"is_available": True, "device_count": 2, "current_device": 1, "get_device_capability": (9, 0)}
    for name, return_value in (return_values | {"get_device_name": "Tesla T4"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, return_value=return_value: return_value)


def test_resolve_device_maps_names_and_rejects_missing_index(two_gpus):
    assert [str(resolve_device(name)) for name in ("cpu", "cuda", "cuda:0")] == ["cpu", "cuda:1", "cuda:0"]
    for name in "cuda:2", "cuda:256":
        with pytest.raises(InputError, match="the last GPU here is cuda:1"):
            resolve_device(name)


@pytest.mark.parametrize(
    ("owner", "name", "return_value", "message"),
    [
        (torch.backends.cuda, "is_built", False, "built without CUDA"),
        (torch.cuda, "is_available", False, "finds no GPU"),
        (torch.cuda, "get_device_capability", (7, 5), "Tesla T4 is too old"),
        (device, "find_spec", None, "pip install triton"),
        (device, "which", None, "needs a C compiler"),
    ],
)
def test_resolve_device_unusable_gpu_raises_only_when_requested(
    two_gpus, monkeypatch, owner, name, return_value, message
):
    monkeypatch.setattr(owner, name, lambda *_: return_value)
    assert resolve_device(None) == CPU
    with pytest.raises(InputError, match=f'{message}.*`device="cpu"`'):
        resolve_device("cuda")


def test_resolve_device_without_python_headers_raises(two_gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(device, "PYTHON_HEADER", tmp_path / "Python.h")
    with pytest.raises(InputError, match="Install python3-dev"):
        resolve_device("cuda")


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")],
)
def test_translate_out_of_memory_adds_hint_to_memory_errors_only(error):
    with (
        pytest.raises(InputError, match=r"GPU is out of memory\. Lower `hidden`"),
        translate_out_of_memory("Lower `hidden`."),
    ):
        raise error
    with pytest.raises(RuntimeError, match="another fault"), translate_out_of_memory("Lower `hidden`."):
        raise RuntimeError("another fault")


@triton.jit
def sum_kernel(values, out, count, SPAN: tl.constexpr):
    offsets = tl.arange(0, SPAN)
    tl.store(out, tl.sum(tl.load(values + offsets, offsets < count, 0), 0))


def test_launch_kernel_compiles_and_interprets_in_one_process(compiled):
    out = torch.zeros(1)
    launch_kernel(sum_kernel, (0,), torch.ones(5), out, 5, SPAN=8)
    assert not compiled
    for span in 8, 16:
        launch_kernel(sum_kernel, (1,), torch.ones(span), out, span - 1, SPAN=span)
        assert out.item() == span - 1
    assert ".target sm_90" in compiled["sum_kernel"].asm["ptx"]
