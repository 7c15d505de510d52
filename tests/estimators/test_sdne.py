"""SDNE against the paper's dense equation, and on graphs with known communities."""

from dataclasses import replace
from itertools import combinations

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.neighbors import NearestCentroid

import nodeloom as nl
from nodeloom.config import SDNE
from nodeloom.config.errors import InputError
from nodeloom.estimators.sdne import Autoencoder, SDNEObjective, build_symmetric_adjacency
from nodeloom.nn import Sparse
from nodeloom.runtime.context import RunContext
from nodeloom.training.torch_utils import configure_torch

EDGES = [(0, 1, 1.0), (1, 2, 3.0), (2, 0, 0.5), (2, 3, 2.0), (3, 3, 1.5), (4, 1, 1.0)]
SMALL_METHOD = SDNE(dimensions=8, hidden=16, epochs=10)


def embed(graph, method=SMALL_METHOD, seed=0):
    return nl.embed(graph, method, seed=seed, workers=1, quiet=True)


def embed_edges(edges, **options):
    return np.asarray(embed(nl.Graph.from_edges(edges, nodes=range(6), **options)))


@pytest.fixture(params=[1, 2, 4])
def objective(request):
    """Six nodes, one of them isolated, and random weights in double precision."""
    torch.manual_seed(0)
    model = Autoencoder(6, 5, 3, request.param).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return SDNEObjective(
        build_symmetric_adjacency(nl.Graph.from_edges(EDGES, nodes=range(6))), model, SDNE(alpha=0.7, beta=4)
    )


def compute_batch_loss(objective, nodes):
    return objective.compute_loss(
        *(part.with_values(part.values.double()) for part in objective.build_batch(np.array(nodes)))
    )


def test_compute_loss_on_full_batch_matches_dense_equation_and_gradient(objective):
    model = objective.model
    s = torch.zeros(5, 6, dtype=torch.float64)
    for u, v, weight in EDGES:
        s[u, v] = s[v, u] = weight
    s /= s[s > 0].mean()
    y = (s / s.norm(dim=1, keepdim=True) @ model.entry.weight + model.entry_bias).tanh()
    for layer in filter(None, [*model.middle, model.narrow]):
        y = (y @ layer.weight.T + layer.bias).tanh()
    assert y.shape == (5, 3)
    decoded = y
    for layer in filter(None, [model.decoder_layer, *model.decoder_middle]):
        decoded = (decoded @ layer.weight.T + layer.bias).tanh()
    reconstruction = decoded @ model.decoder_weight.T + model.decoder_bias
    second_order = ((reconstruction - s) * torch.where(s > 0, 4, 1)).square().sum()
    first_order = (s[:, :5] * (y[:, None] - y).square().sum(2)).sum()
    expected = (second_order + 0.7 * first_order) / 5
    actual = compute_batch_loss(objective, range(5))

    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_compute_loss_on_mini_batches_is_unbiased(objective, size):
    mean = np.mean([compute_batch_loss(objective, nodes).item() for nodes in combinations(range(5), size)])
    assert mean == pytest.approx(compute_batch_loss(objective, range(5)).item())


@pytest.mark.parametrize(("batch_size", "layers"), [(None, 2), (200, 2), (None, 1), (None, 4)])
def test_embed_on_planted_graph_recovers_communities(planted, batch_size, layers, tmp_path):
    graph, labels = planted
    embedding = embed(graph, SDNE(dimensions=16, hidden=32, batch_size=batch_size, layers=layers))
    vectors = np.asarray(embedding)
    embedding.model.save(tmp_path / "model")
    np.testing.assert_allclose(nl.load(tmp_path / "model").predict(graph, quiet=True), vectors, atol=1e-6)
    assert NearestCentroid().fit(vectors[::2], labels[::2]).score(vectors[1::2], labels[1::2]) > 0.95


def test_encoder_on_unseen_node_predicts_community_of_neighbors(planted):
    graph, labels = planted
    matrix = build_symmetric_adjacency(graph)
    context = RunContext(seed=0, workers=1, quiet=True)
    with configure_torch(context):
        model = Autoencoder(800, 32, 16)
        SDNEObjective(matrix, model, SDNE()).fit(context)
    new_rows = sp.csr_array((labels == np.arange(8)[:, None]) & (np.arange(800) % 10 == 0))
    known, new = (model(Sparse.of(rows)).detach().numpy() for rows in (matrix, new_rows))
    assert NearestCentroid().fit(known, labels).predict(new).tolist() == list(range(8))


def test_embed_on_karate_club_recovers_factions():
    club = nx.karate_club_graph()
    embedding = embed(nl.Graph.from_edges(list(club.edges), nodes=range(34)), SDNE())
    is_with_founder = np.asarray(embedding) @ (embedding["0"] - embedding["33"]) > 0
    assert (is_with_founder == [side == "Mr. Hi" for _, side in club.nodes(data="club")]).sum() >= 32


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("edges", [[(0, 1)], [(0, 1), (1, 2)], [(0, 1), (1, 2), (2, 0)], [(0, 0), (1, 1)]])
def test_embed_on_three_nodes_gives_zeros_only_to_isolated(edges, batch_size):
    graph = nl.Graph.from_edges(edges, nodes=range(3))
    vectors = np.asarray(embed(graph, SDNE(batch_size=batch_size, epochs=100)))
    assert (vectors.shape, vectors.dtype) == ((3, 128), np.float32)
    assert np.isfinite(vectors).all()
    assert (vectors.any(1) == (graph.degrees() > 0)).all()


@pytest.mark.parametrize("batch_size", [None, 300])
def test_embed_with_same_seed_repeats(planted, batch_size):
    method = SDNE(epochs=3, batch_size=batch_size)
    first, repeated, other = (nl.embed(planted[0], method, seed=seed, workers=2, quiet=True) for seed in (1, 1, 2))
    assert np.asarray(first).tobytes() == np.asarray(repeated).tobytes() != np.asarray(other).tobytes()


def test_embed_with_scaled_weights_is_unchanged():
    expected = embed_edges(EDGES)
    assert not np.allclose(expected, embed_edges(EDGES, unweighted=True), atol=1e-3)
    assert np.array_equal(expected, embed_edges([(u, v, weight * 2.0**100) for u, v, weight in EDGES]))
    assert np.array_equal(expected, embed_edges([*EDGES, (0, 5, 0.0)]))


def test_embed_with_tiny_edge_weight_gives_nonzero_vector():
    vectors = embed_edges([*EDGES, (0, 5, 1e-60)])
    assert np.isfinite(vectors).all()
    assert vectors[5].any()


def test_embed_on_directed_graph_drops_direction_and_reports_it():
    embedding = embed(nl.Graph.from_edges(EDGES, nodes=range(6), directed=True))
    assert np.array_equal(np.asarray(embedding), embed_edges(EDGES))
    assert "taken as undirected" in embedding.account
    assert "1 of 6 nodes had no edge" in embedding.account


@pytest.mark.parametrize("change", [{"alpha": 50}, {"beta": 2}, {"weight_decay": 1}, {"learning_rate": 0.05}])
def test_embed_with_changed_option_changes_vectors(change):
    changed = embed(nl.Graph.from_edges(EDGES, nodes=range(6)), replace(SMALL_METHOD, **change))
    assert not np.allclose(np.asarray(changed), embed_edges(EDGES), atol=1e-3)


def test_embed_beyond_memory_raises_input_error(monkeypatch, planted):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10**6}))
    with pytest.raises(InputError, match="Decrease `hidden`"):
        embed(planted[0], SDNE())
