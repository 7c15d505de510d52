from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["*"]  # Triton is Linux-only


@pytest.fixture
def interpreter():
    """Kernels run on CPU tensors, in Triton's interpreter."""
    from triton_emulation import interpret, redirect_launches

    with redirect_launches(interpret):
        yield


@pytest.fixture
def compiled():
    """As `interpreter`, and each launch is also compiled for sm_90. Yields the binaries by kernel name."""
    from triton_emulation import compile_for_h100, interpret, redirect_launches

    binaries = {}

    def launch(kernel, *rest):
        binaries[kernel.__name__] = compile_for_h100(kernel, *rest)
        interpret(kernel, *rest)

    with redirect_launches(launch):
        yield binaries


@pytest.fixture
def fake_cuda():
    """`device="cuda"` is a strict fake, with interpreted kernels. Yields its event counts."""
    from fake_cuda import use_fake_cuda
    from triton_emulation import interpret

    with use_fake_cuda(interpret) as events:
        yield events


@pytest.fixture
def cuda_graphs(monkeypatch):
    from nodeloom.backends.cuda_graphs import CAPTURE_VARIABLE

    monkeypatch.setenv(CAPTURE_VARIABLE, "1")


@pytest.fixture
def real_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["fake_cuda", "real_cuda"])
def gpu(request):
    """The device for a test that runs on the fake device, and on a real GPU if there is one."""
    from nodeloom.backends.device import resolve_device

    request.getfixturevalue(request.param)
    return resolve_device("cuda")
