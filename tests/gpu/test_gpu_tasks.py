"""Every task with `device="cuda"`. Except for sampled trees, results differ from the CPU's only by rounding."""

import numpy as np
import polars as pl
import pytest
import torch
from fake_cuda import DEVICE, use_cpu_operators
from polars.testing import assert_frame_equal
from scipy.sparse import random_array

import nodeloom as nl
from nodeloom.estimators.torch_mlp import TorchMLPEstimator
from nodeloom.nn import operators
from nodeloom.tables import matrix
from nodeloom.training import checkpoint, node_loader, torch_trainer
from nodeloom.training.torch_trainer import GNN_MATMUL_PRECISION

RUN_OPTIONS = {"seed": 1, "workers": 1, "quiet": True}
SMALL = {"hidden": 8, "epochs": 2}
NODE_COUNT = 60


def build_tables(count=NODE_COUNT):
    rng = np.random.default_rng(0)
    communities = np.arange(count) % 3
    sources = np.repeat(np.arange(count), 3)
    targets = (sources + 3 * rng.integers(1, 6, len(sources)) + (rng.random(len(sources)) < 0.1)) % count
    edges = pl.DataFrame({"source": sources, "target": targets}).unique(maintain_order=True)
    labels = [None if index % 4 == 0 else "abc"[community] for index, community in enumerate(communities)]
    features = {f"x{index}": communities * index + rng.normal(size=count) for index in range(3)}
    return edges, pl.DataFrame({"id": range(count), "label": labels, **features})


EDGES, NODE_TABLE = build_tables()
TYPED_EDGES = EDGES.with_columns(relation=(pl.col("target") % 2).cast(str))
GRAPH = nl.Graph.from_edges(EDGES.with_columns(weight=1.0 + pl.col("source") % 3), nodes=NODE_TABLE)
SPARSE_FEATURE_GRAPH = nl.Graph.from_edges(
    EDGES, nodes=NODE_TABLE.select("id", "label"), features=random_array((NODE_COUNT, 200), density=0.03, rng=0)
)
SPLIT_GRAPH = nl.Graph.from_edges(
    EDGES, nodes=NODE_TABLE.with_columns(split=pl.Series(["train", "train", "val", "val", "test"] * 12))
)
FEATURELESS_GRAPH = nl.Graph.from_edges(TYPED_EDGES, nodes=NODE_TABLE.select("id", "label"))
TRIPLES = nl.Graph.from_edges(TYPED_EDGES)
TRIPLES_WITH_FEATURES = nl.Graph.from_edges(TYPED_EDGES, nodes=NODE_TABLE.drop("label"))


def build_collection(has_labels):
    chains = pl.DataFrame({"source": range(NODE_COUNT), "target": range(1, NODE_COUNT + 1)}).filter(
        pl.col("target") % 3 > 0
    )
    nodes = NODE_TABLE.drop("label").with_columns(graph=pl.col("id") // 3)
    labels = pl.DataFrame({"graph": range(NODE_COUNT // 3), "label": ["a", "b"] * (NODE_COUNT // 6)})
    return nl.Graph.from_edges(chains, nodes=nodes, graphs=labels if has_labels else None)


@pytest.fixture
def gpu(gpu, monkeypatch):
    # Adam would amplify the rounding errors of TF32 beyond these tolerances.
    monkeypatch.setattr(torch_trainer, "GNN_MATMUL_PRECISION", "ieee")
    with use_cpu_operators() if gpu == DEVICE else torch.enable_grad():
        yield gpu


@pytest.fixture
def devices(monkeypatch):
    """The devices on which Adam has taken a step."""
    seen = set()
    step = torch_trainer.Adam.step
    monkeypatch.setattr(
        torch_trainer.Adam, "step", lambda self: seen.update(p.device for p in self.states) or step(self)
    )
    return seen


def assert_outputs_close(on_gpu, on_cpu):
    if isinstance(on_gpu, nl.Embedding):
        np.testing.assert_allclose(on_gpu.vectors, on_cpu.vectors, atol=5e-3)
    else:
        assert_frame_equal(on_gpu.table, on_cpu.table, abs_tol=5e-3, rel_tol=5e-3)


CASES = {
    "embed gcn": (nl.embed, GRAPH, nl.GCN(dimensions=4, **SMALL)),
    "embed sampled": (nl.embed, SPARSE_FEATURE_GRAPH, nl.GraphSAGE(dimensions=4, fanout=2, batch_size=40, **SMALL)),
    "embed sdne": (nl.embed, GRAPH, nl.SDNE(dimensions=4, batch_size=30, **SMALL)),
    "classify gat": (nl.classify, GRAPH, nl.GAT(heads=2, **SMALL)),
    "classify sampled": (nl.classify, SPARSE_FEATURE_GRAPH, nl.GCN(fanout=2, batch_size=30, **SMALL)),
    "classify trees": (nl.classify, GRAPH, nl.GCN(batch_size=15, dropout=0, **SMALL)),
    "classify anchored": (nl.classify, SPARSE_FEATURE_GRAPH, nl.GNN(aggregate="max-pool", update="gru", **SMALL)),
    "classify lstm": (nl.classify, GRAPH, nl.GNN(aggregate="lstm", jump="lstm", layers=1, **SMALL)),
    "classify rgcn": (nl.classify, FEATURELESS_GRAPH, nl.RGCN(bases=2, **SMALL)),
    "links": (nl.links, GRAPH, nl.GraphSAGE(dimensions=4, **SMALL)),
    "communities": (nl.communities, GRAPH, nl.GCN(dimensions=4, **SMALL)),
    "anomalies": (nl.anomalies, GRAPH, nl.GCN(dimensions=4, **SMALL)),
    "embed rgcn": (nl.embed, FEATURELESS_GRAPH, nl.RGCN(dimensions=4, featureless="learned", **SMALL)),
    "relations rgcn": (nl.relations, TRIPLES_WITH_FEATURES, nl.RGCN(dimensions=4, batch_size=100, **SMALL)),
    "relations complex": (nl.relations, TRIPLES, nl.ComplEx(dimensions=6, epochs=2, negatives=20)),
    "relations distmult": (nl.relations, TRIPLES, nl.DistMult(dimensions=5, epochs=2, batch_size=60)),
    "graphs": (lambda *a, **k: nl.graphs(*a, folds=2, **k), build_collection(True), nl.GNN(readout="set2set", **SMALL)),
    "graphs unlabeled": (nl.graphs, build_collection(False), nl.GCN(dimensions=4, **SMALL)),
}


@pytest.mark.parametrize("name", CASES)
def test_task_on_gpu_matches_cpu_in_training_and_prediction(name, gpu, devices, tmp_path):
    task, graph, method = CASES[name]
    on_gpu = task(graph, method, device="cuda", **RUN_OPTIONS)
    assert devices == (set() if isinstance(method, nl.ComplEx | nl.DistMult) else {gpu})
    on_cpu = task(graph, method, device="cpu", **RUN_OPTIONS)
    assert_outputs_close(on_gpu, on_cpu)
    for trained, other in (on_gpu, "cpu"), (on_cpu, "cuda"):
        trained.model.save(tmp_path / other)
        assert_outputs_close(
            nl.predict(tmp_path / other, graph, device=other, **RUN_OPTIONS), on_cpu.model.predict(graph, **RUN_OPTIONS)
        )


@pytest.mark.parametrize("graph", [GRAPH, SPARSE_FEATURE_GRAPH], ids=["dense", "sparse"])
def test_classify_torch_mlp_on_gpu_matches_cpu(graph, gpu, devices, monkeypatch):
    candidates = {"MLP": TorchMLPEstimator(("attributes",), epochs=2)}
    monkeypatch.setattr("nodeloom.tasks.node_prediction.candidates.prepare_candidates", lambda *_: candidates)
    on_gpu = nl.classify(graph, device="cuda", **RUN_OPTIONS)
    assert devices == {gpu}
    assert_outputs_close(on_gpu, nl.classify(graph, **RUN_OPTIONS))


@pytest.mark.parametrize("name", ["embed gcn", "classify anchored", "classify lstm", "classify rgcn"])
def test_explain_on_gpu_matches_cpu(name, gpu):
    task, graph, method = CASES[name]
    model = task(graph, method, **RUN_OPTIONS).model
    on_gpu, on_cpu = (
        nl.explain(model, graph, 5, walk=True, device=device, **RUN_OPTIONS) for device in ("cuda", "cpu")
    )
    assert_frame_equal(*(result.table.sort(result.table.columns[0]) for result in (on_gpu, on_cpu)), abs_tol=1e-4)


@pytest.mark.parametrize("method", [nl.GCN(**SMALL), nl.GAT(heads=2, **SMALL)], ids=["gcn", "gat"])
def test_classify_with_mapped_features_and_chunked_inference_matches_cpu(method, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(matrix, "LARGE_MATRIX_SIZE", 100)
    monkeypatch.setattr(node_loader, "FULL_BATCH_BYTES", 0)
    monkeypatch.setattr(node_loader, "FULL_BATCH_GPU_FRACTION", 0)
    monkeypatch.setattr(node_loader, "CHUNK_ENTRY_COUNT", 200)
    np.save(tmp_path / "x.npy", NODE_TABLE.drop("id", "label").to_numpy(order="c"))
    graph = nl.Graph.from_edges(
        EDGES, nodes=NODE_TABLE.select("id", "label"), features=np.load(tmp_path / "x.npy", "r")
    )
    assert graph.node_data.feature_matrix.is_large
    assert_outputs_close(*(nl.classify(graph, method, device=device, **RUN_OPTIONS) for device in ("cuda", "cpu")))


@pytest.mark.parametrize("name", ["relations rgcn", "relations complex"])
def test_predict_with_new_entities_matches_cpu(name, gpu, monkeypatch):
    monkeypatch.setattr("nodeloom.estimators.kg.predictor.NEW_ENTITY_EPOCHS", 1)
    task, graph, method = CASES[name]
    edges, nodes = build_tables(NODE_COUNT + 6)
    typed = edges.with_columns(relation=(pl.col("target") % 2).cast(str))
    grown_graph = nl.Graph.from_edges(typed, nodes=nodes.drop("label") if graph is TRIPLES_WITH_FEATURES else None)
    model = task(graph, method, **RUN_OPTIONS).model
    assert_outputs_close(
        *(model.predict(grown_graph, device=device, **RUN_OPTIONS).vectors for device in ("cuda", "cpu"))
    )


@pytest.mark.parametrize("name", ["classify sampled", "classify trees", "relations complex", "graphs unlabeled"])
def test_task_resumed_on_gpu_is_identical(name, gpu, monkeypatch, tmp_path):
    def write_and_stop(*arguments, write=checkpoint.write_stage_file):
        write(*arguments)
        raise KeyboardInterrupt

    task, graph, method = CASES[name]
    monkeypatch.setattr(checkpoint.Stage, "is_save_due", lambda self, last=False: self.path is not None)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write_stage_file", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            task(graph, method, device="cuda", checkpoint=tmp_path, **RUN_OPTIONS)
    resumed = task(graph, method, device="cuda", checkpoint=tmp_path, **RUN_OPTIONS)
    assert resumed.table.equals(task(graph, method, device="cuda", **RUN_OPTIONS).table)


@pytest.mark.parametrize(
    ("method", "step_precision"),
    [(nl.GraphSAGE(dimensions=8, **SMALL), "tf32"), (nl.SDNE(dimensions=4, **SMALL), "ieee")],
)
def test_embed_on_gpu_uses_tf32_only_in_gnn_steps(method, step_precision, gpu, monkeypatch):
    def get_precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.rnn.fp32_precision

    def record_precision(*arguments, launch=operators.apply_operator):
        seen.add((torch.is_grad_enabled() and arguments[1].requires_grad, *get_precisions()))
        return launch(*arguments)

    monkeypatch.setattr(torch_trainer, "GNN_MATMUL_PRECISION", GNN_MATMUL_PRECISION)
    seen = set()
    before = get_precisions()
    expected = nl.embed(GRAPH, method, device="cpu", **RUN_OPTIONS)
    monkeypatch.setattr(operators, "apply_operator", record_precision)
    actual = nl.embed(GRAPH, method, device="cuda", **RUN_OPTIONS)
    assert {tuple(flags) for is_training, *flags in seen if is_training} == {(step_precision, step_precision)}
    assert (False, "ieee", "ieee") in seen
    assert get_precisions() == before
    assert torch.backends.cudnn.allow_tf32  # the legacy flag, which raises unless all precision settings agree
    assert np.linalg.norm(actual.vectors - expected.vectors) < 0.1 * np.linalg.norm(expected.vectors)


def test_classify_out_of_gpu_memory_raises_input_error(gpu, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.autograd, "backward", raise_out_of_memory)
    with pytest.raises(nl.InputError, match=r"The GPU is out of memory\. Decrease `hidden`"):
        nl.classify(GRAPH, nl.GAT(heads=2, **SMALL), device="cuda", **RUN_OPTIONS)


def test_classify_full_batch_epoch_replays_two_graphs_and_synchronizes_twice(fake_cuda, cuda_graphs):
    counts = []
    for epochs in 2, 3:
        fake_cuda.clear()
        with use_cpu_operators():
            nl.classify(SPLIT_GRAPH, nl.GAT(hidden=4, heads=2, epochs=epochs), device="cuda", **RUN_OPTIONS)
        counts.append(fake_cuda.copy())
    assert counts[1] - counts[0] == {"replays": 2, "waits": 2, "uploads": 1}  # of the dropout keys
