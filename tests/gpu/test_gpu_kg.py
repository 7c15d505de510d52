"""The knowledge graph backend on CUDA, against that of the CPU."""

import numpy as np
import polars as pl
import pytest
import torch

import nodeloom as nl
from nodeloom.estimators.kg.cuda_loss import CudaSoftmaxLoss
from nodeloom.estimators.kg.loss import SampledSoftmaxLoss
from nodeloom.estimators.kg.predictor import create_optimizer
from nodeloom.runtime.context import RunContext

RUN_OPTIONS = {"seed": 1, "workers": 1, "quiet": True, "device": "cuda"}


def create_problem(decoder_type, negative_count):
    """Queries have many answers, so they are repeated, and the relations have different self-loop penalties."""
    rng = np.random.default_rng(0)
    triples = np.unique(rng.integers([12, 3, 12], size=(250, 3), dtype=np.int32), axis=0)
    method = decoder_type(dimensions=6, negatives=negative_count, relation_loss=2)
    return SampledSoftmaxLoss(triples, 12, np.array([0, 3, 1], np.float32), method), rng.normal(size=(15, 6))


def build_graph():
    edges = pl.DataFrame(
        np.random.default_rng(0).integers([30, 3, 30], size=(300, 3)), ["source", "relation", "target"]
    )
    return nl.Graph.from_edges(edges)


@pytest.mark.parametrize("negative_count", [9, 1000])
@pytest.mark.parametrize("decoder_type", [nl.ComplEx, nl.DistMult])
def test_compute_gradients_on_gpu_matches_cpu(decoder_type, negative_count, gpu):
    loss, table = create_problem(decoder_type, negative_count)
    batches = [batch.get_shard(0, 2) for batch in loss.build_queries(weight=0.7)]
    rows, gradients, loss_sum = loss.compute_gradients(table, batches, np.random.default_rng(1), RunContext(workers=1))
    expected = np.zeros_like(table)
    expected[rows] = gradients
    gpu_table = torch.from_numpy(table).to(gpu)
    actual = CudaSoftmaxLoss(loss, gpu).compute_dense_gradients(gpu_table, batches, np.random.default_rng(1))
    np.testing.assert_allclose(actual[0].cpu(), expected, atol=1e-8)
    np.testing.assert_allclose(actual[1].cpu(), loss_sum, atol=1e-8)


@pytest.mark.parametrize(("trainable_rows", "column_count"), [(slice(None), 3), (np.array([1, 5]), 1)])
def test_adagrad_epochs_on_gpu_match_cpu(trainable_rows, column_count, gpu):
    loss, table = create_problem(nl.ComplEx, 9)
    results = []
    for device in "cpu", "cuda":
        optimizer = create_optimizer(table.copy(), loss, trainable_rows, RunContext(seed=0, device=device))
        queries = loss.build_queries()[:column_count]
        losses = [float(step()) for epoch in (1, 2) for step in optimizer.generate_steps(queries, 3, epoch)]
        results.append(np.r_[losses, optimizer.average.ravel()])
    np.testing.assert_allclose(*results, atol=1e-6)


def test_adagrad_epoch_on_gpu_synchronizes_only_to_download_the_average(fake_cuda, cuda_graphs):
    loss, table = create_problem(nl.ComplEx, 9)
    optimizer = create_optimizer(table.astype(np.float32), loss, slice(None), RunContext(seed=0, device="cuda"))
    for run_step in optimizer.generate_steps(loss.build_queries(), 5, 1):
        run_step()
    assert fake_cuda["waits"] == 1
    assert fake_cuda["replays"] >= 3


def test_relations_with_blank_queries_on_gpu_matches_cpu(gpu):
    graph = build_graph()
    model = nl.relations(graph, nl.ComplEx(dimensions=6, epochs=1), **RUN_OPTIONS | {"device": "cpu"}).model
    queries = [(1, None, 1), (1, None, 2), (None, 0, 3), (4, 1, None)]
    on_cpu, on_gpu = (model.predict(graph, triples=queries, top=2, device=name, quiet=True) for name in ("cpu", "cuda"))
    assert on_gpu.table.equals(on_cpu.table)


def test_relations_on_gpu_with_seed_is_deterministic(gpu):
    method = nl.ComplEx(dimensions=6, epochs=2, negatives=20)
    first, second = (nl.relations(build_graph(), method, **RUN_OPTIONS) for _ in range(2))
    assert first.vectors.vectors.tobytes() == second.vectors.vectors.tobytes()


def test_relations_out_of_gpu_memory_raises_input_error(gpu, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CudaSoftmaxLoss, "compute_gradients", raise_out_of_memory)
    with pytest.raises(nl.InputError, match=r"The GPU is out of memory\. Decrease `dimensions`"):
        nl.relations(build_graph(), nl.ComplEx(dimensions=6, epochs=2), **RUN_OPTIONS)
