"""The printed estimates of `links`, `relations`, `communities` and `anomalies` are at chance on random data."""

import networkx as nx
import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.estimators import link_prediction
from nodeloom.evaluation import evaluators
from nodeloom.graph.pairs import remove_edges
from nodeloom.runtime.context import RunContext
from nodeloom.tasks.link_prediction.evaluation import evaluate_links, split_edges
from nodeloom.tasks.link_prediction.queries import build_pair_space

NODE_COUNT = 400
ROW_VARIANTS = ["plain", "duplicated", "reversed", "reordered"]


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    budget = link_prediction.BUDGETS["medium"]._replace(max_fold_count=2, max_rounds=30)
    monkeypatch.setitem(link_prediction.BUDGETS, "medium", budget)


def create_rng(variant):
    return np.random.default_rng(ROW_VARIANTS.index(variant))


def vary_rows(edges, variant):
    reversed_edges = edges.with_columns(source="target", target="source")
    return {
        "plain": edges,
        "duplicated": pl.concat([edges, edges, edges[::2]]),
        "reversed": pl.concat([edges, reversed_edges]),
        "reordered": edges.sort("target", "source"),
    }[variant]


def build_edge_frame(pairs):
    return pl.DataFrame(np.array(pairs), ["source", "target"], orient="row")


def create_random_edges(rng):
    return build_edge_frame(rng.integers(NODE_COUNT, size=(6 * NODE_COUNT, 2)))


def create_regular_edges(degree=6, seed=0):
    """The directions are shuffled, since NetworkX lists the earlier node first, which can be learned."""
    edges = list(nx.random_regular_graph(degree, NODE_COUNT, seed=seed).edges)
    return build_edge_frame(np.random.default_rng(seed).permuted(edges, axis=1))


def create_fixed_out_degree_edges(target_offset):
    targets = np.random.default_rng(0).integers(NODE_COUNT, size=5 * NODE_COUNT)
    return build_edge_frame(np.c_[np.arange(NODE_COUNT).repeat(5), target_offset + targets])


def run_task(task, graph, *arguments, seed=0, **options):
    return task(graph, *arguments, seed=seed, workers=1, quiet=True, **options).metrics


def check_links_at_chance(graph, seed=0):
    metrics = run_task(nl.links, graph, seed=seed, pairs=[(0, 1)])
    assert not metrics["signal"]
    for kind in "random", "hard":
        assert metrics[kind]["auc"] == pytest.approx(0.5, abs=4 / np.sqrt(12 * metrics["edges"]))


@pytest.mark.parametrize("sign", [1, -1], ids=["near first", "distant first"])
def test_evaluate_links_on_random_graphs_is_unbiased_over_seeds(sign, monkeypatch):
    monkeypatch.setattr(evaluators, "BOOTSTRAP_SAMPLE_COUNT", 20)
    results = []
    for seed in range(12):
        rng = np.random.default_rng([seed, sign + 1])
        graph = nl.Graph.from_edges(create_random_edges(rng))
        data = link_prediction.LinkDataset(graph, build_pair_space(graph))
        split = split_edges(data, rng)
        train_graph = remove_edges(graph, np.delete(data.edges, split.train, axis=0))
        adjacency = train_graph.to_scipy()
        paths = sign * (adjacency @ adjacency + adjacency @ adjacency @ adjacency / 20).toarray()
        with RunContext(seed=seed, workers=1).own_threads() as context:
            evaluation = evaluate_links(data, split, train_graph, lambda pairs, x=paths: x[*pairs.T], rng, context)
        results.append(evaluation.metrics)
    assert not any(metrics["signal"] for metrics in results)
    for kind in "random", "hard":
        assert np.mean([metrics[kind]["auc"] for metrics in results]) == pytest.approx(0.5, abs=0.02)
    assert np.mean([metrics["hard"]["hits@10"] for metrics in results]) < 0.25


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("variant", ROW_VARIANTS)
def test_links_on_random_edges_is_at_chance(variant, directed):
    edges = vary_rows(create_random_edges(create_rng(variant)), variant)
    check_links_at_chance(nl.Graph.from_edges(edges, directed=directed))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("variant", ROW_VARIANTS)
def test_links_on_random_regular_graph_is_at_chance(variant, directed):
    edges = vary_rows(create_regular_edges(seed=ROW_VARIANTS.index(variant)), variant)
    check_links_at_chance(nl.Graph.from_edges(edges, directed=directed), seed=ROW_VARIANTS.index(variant))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("target_offset", [0, NODE_COUNT], ids=["one side", "bipartite"])
def test_links_with_fixed_out_degree_is_at_chance(target_offset, directed):
    check_links_at_chance(nl.Graph.from_edges(create_fixed_out_degree_edges(target_offset), directed=directed))


def test_links_on_regular_graph_with_structure_reports_signal():
    lattice = nx.watts_strogatz_graph(NODE_COUNT, 8, 0)
    metrics = run_task(nl.links, nl.Graph.from_networkx(lattice), top=1)
    assert metrics["signal"]
    assert metrics["random"]["auc"] > 0.97


def test_links_with_popular_nodes_keeps_their_signal():
    pairs = (NODE_COUNT * np.random.default_rng(0).random((6 * NODE_COUNT, 2)) ** 3).astype(int)
    metrics = run_task(nl.links, nl.Graph.from_edges(pairs), top=1)
    assert metrics["signal"]
    assert metrics["random"]["baseline"]["auc"] > 0.7


@pytest.mark.parametrize("variant", ROW_VARIANTS)
def test_relations_on_random_triples_is_at_chance(variant):
    rng = create_rng(variant)
    edges = create_random_edges(rng).filter(pl.col("source") != pl.col("target"))
    edges = vary_rows(edges.with_columns(relation=rng.integers(3, size=len(edges))), variant)
    metrics = run_task(nl.relations, nl.Graph.from_edges(edges), nl.ComplEx(dimensions=16, epochs=10), top=1)
    assert not metrics["signal"]
    assert metrics["mrr"] < 2.5 * np.log(NODE_COUNT) / NODE_COUNT


def build_randomly_labeled_graph(variant):
    rng = create_rng(variant)
    labels = rng.integers(2, size=NODE_COUNT)
    nodes = pl.DataFrame({"id": range(NODE_COUNT), "label": labels, "size": rng.normal(size=NODE_COUNT)})
    nodes = nodes.sort("label") if variant == "reordered" else nodes
    return nl.Graph.from_edges(vary_rows(create_random_edges(rng), variant), nodes=nodes)


@pytest.mark.parametrize("variant", ROW_VARIANTS)
def test_communities_on_random_edges_and_labels_is_at_chance(variant):
    metrics = run_task(nl.communities, build_randomly_labeled_graph(variant))
    assert not metrics["signal"]
    assert metrics["agreement"]["ami"] == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("variant", ROW_VARIANTS)
def test_anomalies_on_random_edges_and_labels_is_at_chance(variant):
    metrics = run_task(nl.anomalies, build_randomly_labeled_graph(variant))
    assert not metrics["labels"]["signal"]
    assert metrics["labels"]["auc"] == pytest.approx(0.5, abs=0.08)
