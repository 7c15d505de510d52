"""Tasks under the caller's NumPy and torch settings, in forked processes, and with other platforms' behavior."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import nodeloom as nl
from nodeloom.estimators import gbdt
from nodeloom.runtime.context import RunContext
from nodeloom.training.torch_utils import configure_torch

EXAMPLES = Path(__file__).parents[2] / "examples"
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}

FORK_PROGRAM = """
import os, signal, sys, torch

def train_gnn():
    import nodeloom as nl
    from nodeloom.runtime import thread_limits

    thread_limits.MIN_MULTITHREAD_WORKLOAD = 0
    graph = nl.Graph.from_edges([(node, (node + 1) % 2000) for node in range(2000)])
    return lambda: nl.embed(graph, nl.GCN(epochs=1, featureless="structural"), workers=2, quiet=True)

torch.set_num_threads(2)
torch.ones(10**6).exp()
if sys.argv[1] != "import after fork":
    job = train_gnn()
if sys.argv[1] == "train before fork":
    job()
if not os.fork():
    signal.alarm(120)
    if sys.argv[1] != "train before fork":
        torch.set_num_threads(1)
    (train_gnn() if sys.argv[1] == "import after fork" else job)()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@contextmanager
def use_setting(set_value, value, original):
    set_value(value)
    try:
        yield
    finally:
        set_value(original)


CALLER_SETTINGS = {
    "float64": partial(use_setting, torch.set_default_dtype, torch.float64, torch.float32),
    "float16": partial(use_setting, torch.set_default_dtype, torch.float16, torch.float32),
    "device": partial(use_setting, torch.set_default_device, "meta", None),
    "device context": partial(torch.device, "meta"),
    "autocast": partial(torch.autocast, "cpu"),
    "precision": partial(use_setting, partial(setattr, torch.backends.mkldnn.matmul, "fp32_precision"), "bf16", "none"),
    "errors": partial(np.errstate, all="raise"),
}


def get_settings():
    precision = torch.backends.mkldnn.matmul.fp32_precision
    device = torch.get_default_device()
    return torch.get_default_dtype(), device, torch.is_autocast_enabled("cpu"), precision, np.geterr()


def run_tasks():
    graph = nl.read(EXAMPLES / "friends.csv", EXAMPLES / "members.csv")
    classified = nl.classify(graph, nl.GAT(epochs=3), **RUN_OPTIONS)
    results = [
        classified,
        classified.model.predict(graph, **RUN_OPTIONS),
        nl.explain(classified.model, graph, graph.ids[0], **RUN_OPTIONS),
        nl.anomalies(graph, nl.GCN(epochs=3), **RUN_OPTIONS),
    ]
    embeddings = [nl.embed(graph, method, **RUN_OPTIONS) for method in (nl.SDNE(epochs=2), nl.Node2Vec(num_walks=1))]
    return [result.table.rows() for result in results], [embedding.vectors.tobytes() for embedding in embeddings]


@pytest.fixture(scope="module")
def expected_outputs():
    return run_tasks()


@pytest.mark.parametrize("name", CALLER_SETTINGS)
def test_tasks_ignore_and_restore_caller_settings(name, expected_outputs):
    with CALLER_SETTINGS[name]():
        expected_settings = get_settings()
        assert run_tasks() == expected_outputs
        assert get_settings() == expected_settings
        with pytest.raises(nl.InputError):
            nl.classify(nl.Graph.from_edges([(0, 1)]), "gcn", **RUN_OPTIONS)
        assert get_settings() == expected_settings


def test_similar_ignores_callers_error_state():
    vectors = nl.Embedding(["a", "b"], np.array([[1, 1e-30], [1, 2e-30]], np.float32))
    with np.errstate(all="raise"):
        assert vectors.similar("a") == [("b", 1.0)]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("order", ["import before fork", "import after fork", "train before fork"])
def test_gnn_in_child_forked_after_openmp_use_finishes(order):
    subprocess.run([sys.executable, "-c", FORK_PROGRAM, order], check=True)


@pytest.mark.parametrize("text", ["can't allocate memory", "not enough memory"])
def test_configure_torch_translates_out_of_memory_text_of_each_platform(text):
    with pytest.raises(nl.InputError, match="Out of memory"), configure_torch(RunContext()):
        raise RuntimeError(f"DefaultCPUAllocator: {text}: you tried to allocate 4000000000000 bytes.")


def test_fit_gbdt_on_macos_imports_torch_first_and_uses_one_thread(monkeypatch):
    def record_import(name, import_module=gbdt.import_module):
        imported_names.append(name)
        return import_module(name)

    imported_names = []
    monkeypatch.setattr(gbdt, "IS_MACOS", True)
    monkeypatch.setattr(gbdt, "import_module", record_import)
    rng = np.random.default_rng(0)
    data = gbdt.TabularDataset(rng.random((50, 2)), rng.random(50))
    model_string, _ = gbdt.fit_gbdt({"num_threads": 2}, data, data, 2, rng, RunContext(quiet=True))
    assert imported_names == ["torch", "lightgbm"]
    assert "[num_threads: 1]" in model_string


def test_import_lightgbm_on_macos_without_openmp_names_the_package(monkeypatch):
    def fail_to_load(name):
        if name == "lightgbm":
            raise OSError("Library not loaded: @rpath/libomp.dylib")

    monkeypatch.setattr(gbdt, "IS_MACOS", True)
    monkeypatch.setattr(gbdt, "import_module", fail_to_load)
    with pytest.raises(nl.InputError, match="brew install libomp"):
        gbdt.import_lightgbm()
