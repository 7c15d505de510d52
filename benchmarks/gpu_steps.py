"""The timings of `gpu.py`: sparse products, and training steps of nodeloom and of PyG in each of its forms."""

import gc
import time
import traceback
import warnings
from functools import partial
from statistics import median
from types import SimpleNamespace

import nodeloom_gnn
import pyg_gnn
import torch

from nodeloom import nn
from nodeloom.runtime.context import RunContext
from nodeloom.training.torch_utils import configure_torch, use_matmul_precision

MODELS = {"gat": "GAT", "gcn": "GCN", "sage": "GraphSAGE", "rgcn": "R-GCN"}
GOALS = {"gat": "3×, a third of the memory"}
WARM_UP_CALLS = 3
ROUNDS = 5
ROUND_SECONDS = 0.2  # calls; timed rounds; in a round
MAX_COMPILE_SECONDS = 150  # after which torch.compile starts on no further model

warnings.filterwarnings("ignore", "Sparse (CS[RC] tensor support|invariant checks)")


class Timer:
    def __init__(self, device, tiny):
        self.device = device
        self.tiny = tiny
        self.compile_seconds = 0.0

    def read_clock(self):
        if not self.tiny:
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_mean(self, function, count):
        start = self.read_clock()
        for _ in range(count):
            function()
        return (self.read_clock() - start) / count

    def time_median(self, function):
        """Return the median over rounds, after a warm-up. Within a round launches are asynchronous, as in training."""
        if self.tiny:
            return self.time_mean(function, 1)
        self.time_mean(function, WARM_UP_CALLS)
        count = max(1, int(ROUND_SECONDS / self.time_mean(function, 1)))
        return median(self.time_mean(function, count) for _ in range(ROUNDS))

    def measure(self, create_function):
        """Return the seconds per call, and the peak bytes of the second call, including what the function retains.

        That call captures a CUDA graph, whose later replays allocate nothing.
        """
        gc.collect()
        before = 0 if self.tiny else torch.cuda.memory_allocated()
        function = create_function()
        if self.tiny:
            return self.time_median(function), float("nan")
        function()
        torch.cuda.reset_peak_memory_stats()
        function()
        peak_bytes = torch.cuda.max_memory_allocated() - before
        return self.time_median(function), peak_bytes


def compare_sums(graph, width, timer):
    ordered = graph.edges[:, graph.edges[0].argsort()]  # torch wants each row's columns sorted
    edges = torch.tensor(ordered).to(timer.device)
    x = torch.randn(graph.size, width).to(timer.device)
    our_matrix = nn.as_block(edges, graph.size).mean_matrix
    indptr, indices = (
        torch.tensor(part).int().to(timer.device) for part in (our_matrix.pattern.indptr, our_matrix.pattern.picks)
    )
    torch_matrix = torch.sparse_csr_tensor(indptr, indices, our_matrix.values, our_matrix.shape)
    torch.testing.assert_close(our_matrix @ x, torch_matrix @ x, rtol=1e-4, atol=1e-4)
    torch_seconds, our_seconds = (
        timer.time_median(lambda matrix=matrix: matrix @ x) for matrix in (torch_matrix, our_matrix)
    )
    return (
        f"{1000 * torch_seconds:.3g} ms",
        f"{1000 * our_seconds:.3g} ms",
        f"{torch_seconds / our_seconds:.2f}×",
        "torch" if torch_seconds < our_seconds else "nodeloom",
    )


def compare_steps(graph, widths, timer, has_goals, precision):
    """A row for each model. Every node has a random label, and a step includes dropout and Adam."""
    for model in MODELS if has_goals else ["rgcn"] if graph.relations is not None else list(MODELS)[:3]:
        is_relational = model == "rgcn"
        is_fb15k237 = graph.name == "fb15k237"
        job = {"model": model, "heads": 4, "fanout": None, "sparse": False, "decay": 0.0}
        job |= {"widths": [100] * 3, "bases": 30} if is_fb15k237 else {"widths": widths, "bases": None}
        problem = create_problem(graph, job["widths"], is_relational, timer.device)
        peer_result = {}
        forms = ["edges", "sorted"] if is_relational else ["edges", "sorted", "csr"]
        if has_goals and not (is_relational or timer.tiny):
            forms.append("compiled")
        for form in forms:
            peer_result[form] = measure_pyg(problem, SimpleNamespace(**job, form=form), timer, precision)
        with (
            configure_torch(RunContext(seed=0, device=str(timer.device))),
            use_matmul_precision(precision, timer.device),
        ):
            our_result = timer.measure(partial(create_step_function, nodeloom_gnn, problem, SimpleNamespace(**job)))
        successes = [measurements for measurements in peer_result.values() if not isinstance(measurements, str)]
        ratios = ["", ""]
        if successes:
            seconds, peak = map(min, zip(*successes, strict=True))
            ratios = f"{seconds / our_result[0]:.1f}×", f"{our_result[1] / peak:.2f}"
        peer_cell = "; ".join(f"{form}: {format_result(measurements)}" for form, measurements in peer_result.items())
        workload = f"{MODELS[model]}, {' → '.join(map(str, job['widths']))}"
        yield workload, peer_cell, format_result(our_result), *ratios, GOALS.get(model, "2×") if has_goals else ""


def create_problem(graph, widths, is_relational, device):
    torch.manual_seed(0)
    tensors = {"edges": torch.tensor(graph.edges).long(), "x": torch.randn(graph.size, widths[0])}
    tensors |= {"y": torch.randint(widths[-1], [graph.size]), "train": torch.arange(graph.size)}
    tensors |= {"relations": torch.tensor(graph.relations).long()} if is_relational else {}
    device_tensors = {"relations": None} | {name: tensor.to(device) for name, tensor in tensors.items()}
    return SimpleNamespace(
        **device_tensors, size=graph.size, num_relations=int(graph.relations.max()) + 1 if is_relational else 1
    )


def create_step_function(tool, problem, job):
    """The edges are copied, so that what `tool` derives from them counts as its memory and is freed afterwards."""
    return tool.prepare(SimpleNamespace(**vars(problem) | {"edges": problem.edges.clone()}), job)()[0]


def measure_pyg(problem, job, timer, precision):
    """Return PyG's measurements, or a message that says why there are none."""
    if job.form == "compiled" and timer.compile_seconds > MAX_COMPILE_SECONDS:
        return "no time left to compile"
    start = time.perf_counter()
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"  # torch.compile fails under the newer switch
    try:
        return timer.measure(partial(create_step_function, pyg_gnn, problem, job))
    except Exception as error:  # one form's failure must not stop the others
        traceback.print_exc()
        return f"failed ({type(error).__name__})"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        if job.form == "compiled":
            torch.compiler.reset()
            timer.compile_seconds += time.perf_counter() - start


def format_result(measurements):
    return (
        measurements
        if isinstance(measurements, str)
        else f"{1000 * measurements[0]:.3g} ms, {measurements[1] / 1e6:,.0f} MB"
    )
