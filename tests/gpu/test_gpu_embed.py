"""DeepWalk, node2vec, LINE and auto with `device="cuda"`, through the public functions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from walk_reference import create_graph, create_random_adjacency

import nodeloom as nl
from nodeloom.backends.device import upload_array
from nodeloom.backends.numba.intrinsics import allocate_aligned_zeros
from nodeloom.backends.numba.walks import filter_known_nodes
from nodeloom.embeddings import auto, cpu_backend, cuda_backend, cuda_tables, initialization, out_of_sample
from nodeloom.embeddings.tables import create_random_tables
from nodeloom.runtime.context import RunContext
from nodeloom.sampling import cuda_walks
from nodeloom.training import checkpoint

RUN_OPTIONS = {"seed": 0, "quiet": True, "device": "cuda"}
CLIQUES = [(a, b) for a in range(8) for b in range(a) if a // 4 == b // 4]
WALK_OPTIONS = {"dimensions": 8, "num_walks": 4, "walk_length": 6, "window_size": 2, "learning_rate": 0.3}
METHODS = [nl.DeepWalk(**WALK_OPTIONS), nl.Node2Vec(**WALK_OPTIONS, q=2), nl.LINE(dimensions=8, epochs=3)]


@pytest.fixture(autouse=True)
def limit_launches(gpu, monkeypatch):
    """Use few launches, which are slow in the interpreter."""
    monkeypatch.setattr(cuda_backend, "MIN_CHUNKS", 3)
    monkeypatch.setattr(out_of_sample, "ROUND_COUNT", 2)
    monkeypatch.setattr(initialization, "MAX_SMOOTHING_ROUNDS", 1)
    monkeypatch.setattr(out_of_sample, "PAIRS_PER_NEW_NODE", 30)
    monkeypatch.setattr(auto, "NEGATIVE_SAMPLING_WALKS", 2)
    monkeypatch.setattr(auto, "HIERARCHICAL_SOFTMAX_WALKS", 2)
    monkeypatch.setattr(auto, "WALK_LENGTH", 6)
    if gpu.type != "cuda":
        monkeypatch.setattr(cuda_walks, "WALKS_PER_PROGRAM", 2**10)
        monkeypatch.setattr("nodeloom.sampling.walks.generate_first_order_walks", None)
        monkeypatch.setattr(cpu_backend, "ChunkExecutor", None)


def compute_cosines(vectors):
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit_vectors @ unit_vectors.T


def assert_cliques_separated(vectors):
    similarities = compute_cosines(vectors - vectors.mean(0))
    is_same_clique = np.equal.outer(*[np.arange(8) // 4] * 2)
    assert similarities[is_same_clique & ~np.eye(8, dtype=bool)].mean() > similarities[~is_same_clique].mean() + 1


@pytest.mark.parametrize("method", [*METHODS, nl.Auto(dimensions=4, effort="high")], ids=lambda method: method.name)
def test_embed_on_cuda_separates_cliques_and_embeds_new_node(method):
    embedding = nl.embed(nl.Graph.from_edges(CLIQUES, nodes=range(9)), method, **RUN_OPTIONS)
    assert_cliques_separated(embedding.vectors[:8])
    assert not embedding.vectors[8].any()

    extended = embedding.model.predict(
        nl.Graph.from_edges([*CLIQUES, (9, 0), (9, 1)], nodes=range(10)), **RUN_OPTIONS
    ).vectors
    assert np.array_equal(extended[:9], embedding.vectors)
    assert compute_cosines(np.delete(extended, 8, 0))[8, :8].argmax() < 4


def test_embed_on_cuda_with_rate_that_diverges_on_cpu_still_learns(monkeypatch):
    graph = nl.Graph.from_edges(CLIQUES)
    method = replace(METHODS[1], learning_rate=1, negatives=10)
    assert_cliques_separated(nl.embed(graph, method, **RUN_OPTIONS).vectors)
    monkeypatch.undo()
    with pytest.raises(nl.InputError, match="diverged"):
        nl.embed(graph, method, **RUN_OPTIONS | {"device": "cpu"})


@pytest.mark.parametrize(
    "method", [nl.Node2Vec(**WALK_OPTIONS | {"num_walks": 2}, epochs=2), METHODS[2]], ids=["walks", "line"]
)
def test_embed_on_cuda_resumed_with_other_workers_gives_same_bytes(method, tmp_path, monkeypatch):
    def save_and_interrupt(*arguments, write_stage_file=checkpoint.write_stage_file):
        write_stage_file(*arguments)
        raise InterruptedError

    graph = nl.Graph.from_edges(CLIQUES)
    interruption_count = 0
    expected = nl.embed(graph, method, workers=1, **RUN_OPTIONS).vectors
    monkeypatch.setattr(checkpoint, "write_stage_file", save_and_interrupt)
    monkeypatch.setattr(checkpoint.Stage, "is_save_due", lambda self, last=False: True)
    while True:
        try:
            actual = nl.embed(graph, method, workers=3, checkpoint=tmp_path, **RUN_OPTIONS).vectors
            break
        except InterruptedError:
            interruption_count += 1
            assert interruption_count < 20
    assert interruption_count >= 4
    assert actual.tobytes() == expected.tobytes()


def test_embed_on_cuda_with_single_node_tree_gives_zeros():
    assert not nl.embed(nl.Graph.from_edges([(0, 0)]), METHODS[0], **RUN_OPTIONS).vectors.any()


def test_embed_on_cuda_out_of_memory_names_dimensions(monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cuda_tables.CudaTables, "__init__", raise_out_of_memory)
    with pytest.raises(nl.InputError, match="`dimensions`"):
        nl.embed(nl.Graph.from_edges(CLIQUES), METHODS[2], **RUN_OPTIONS)


def test_filter_known_nodes_on_cuda_equals_cpu(gpu):
    rng = np.random.default_rng(0)
    expected = np.empty((50, 4), np.int32)
    walks = rng.integers(12, size=(50, 7), dtype=np.int32)
    rows = rng.permutation(12).astype(np.int32)
    walks[np.arange(7) >= rng.integers(1, 9, (50, 1))] = -1
    filter_known_nodes(walks, rows, 8, expected)
    on_gpu = (upload_array(array, gpu) for array in (walks, rows))
    assert np.array_equal(cuda_backend.filter_known_nodes(*on_gpu, 8, 4).cpu(), expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_initialize_by_smoothing_on_cuda_equals_cpu(weighted):
    """Gram matrices are compared, since the signs of the axes may differ."""
    adjacency = create_random_adjacency(0, 40, 0.05, weighted, True)
    gram_matrices = []
    adjacency[9] = adjacency[:, 9] = 0
    for device in "cpu", "cuda":
        with RunContext(**RUN_OPTIONS | {"device": device}).own_threads() as context:
            tables = create_random_tables(context, allocate_aligned_zeros, 5, np.ones(40), np.ones(40))
            initialization.initialize_by_smoothing(tables, create_graph(adjacency, True).simple(), 1, 5, context)
        gram_matrices.append([table @ table.T for table in tables[:2]])
    np.testing.assert_allclose(*gram_matrices, atol=1e-3)
