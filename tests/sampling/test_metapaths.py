"""Walks along a metapath, against transition probabilities that are computed from the edge tables."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy.stats import chi2

import nodeloom as nl

SIZES = {"venue": 2, "author": 4, "tag": 2, "paper": 5}
EDGE_TYPES = {
    "wrote": ("author", "paper"),
    "reviewed": ("author", "paper"),
    "published": ("venue", "paper"),
    "cites": ("paper", "paper"),
    "tagged": ("paper", "tag"),
}
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}


def create_rows(name):
    rng = np.random.default_rng(list(EDGE_TYPES).index(name))
    source_count, target_count = (SIZES[node_type] for node_type in EDGE_TYPES[name])
    pairs = [(s, t) for s in range(source_count) for t in range(target_count) if rng.random() < 0.6]
    weights = rng.uniform(0.5, 2, len(pairs))
    return [(*pair, weight) for pair, weight in zip(pairs, weights / weights.mean(), strict=True)]


def build_graph(extra_rows=()):
    edges = {
        (source, name, target): create_rows(name) + list(extra_rows if name == "wrote" else ())
        for name, (source, target) in EDGE_TYPES.items()
    }
    nodes = {name: range(size + (name == "author") * bool(extra_rows)) for name, size in SIZES.items()}
    return nl.Graph.from_tables(nodes, edges, directed=True)


def compute_step_weights(node, target_type, edge_names):
    weights = defaultdict(float)
    for name in edge_names:
        types = EDGE_TYPES[name]
        for *ids, weight in create_rows(name):
            keys = [f"{node_type}:{index}" for node_type, index in zip(types, ids, strict=True)]
            for source, target in [keys] if types[0] == types[1] else [keys, keys[::-1]]:
                if source == node and target.startswith(target_type):
                    weights[target] += weight
    return weights


@pytest.mark.parametrize(
    ("metapath", "p", "q"),
    [
        ("author,paper,author", 1, 1),
        ("author,paper,venue,paper,author", 1, 1),
        ("author,wrote,paper,paper,wrote,author", 1, 1),
        ("author,paper,author", 0.25, 2),
        ("paper,paper", 4, 0.5),
    ],
)
def test_walks_with_metapath_follow_the_exact_transition_probabilities(metapath, p, q):
    names = metapath.split(",")
    cycle = [name for name in names if name in SIZES][:-1]
    edge_names = [name for name in EDGE_TYPES if name != "reviewed" or "wrote" not in names]
    method = nl.Node2Vec(metapath=names, num_walks=300, walk_length=9, p=p, q=q)
    walks = list(nl.walks(build_graph(), method, **RUN_OPTIONS))
    assert Counter(walk[0] for walk in walks) == {f"{name}:{i}": 300 for name in cycle for i in range(SIZES[name])}
    transitions = defaultdict(Counter)
    for walk in walks:
        offset = cycle.index(walk[0].partition(":")[0])
        for step, node in enumerate(walk[:8]):
            following = walk[step + 1] if step + 1 < len(walk) else None
            transitions[walk[step - 1] if step else None, node, cycle[(offset + step + 1) % len(cycle)]][following] += 1
    statistic = 0
    degrees_of_freedom = 0
    for (previous, node, target_type), counts in transitions.items():
        weights = compute_step_weights(node, target_type, edge_names) or {None: 1}
        adjacent = compute_step_weights(previous, target_type, edge_names) if len(cycle) == 1 else {}
        for target in weights if previous else ():
            weights[target] /= p if target == previous else 1 if target in adjacent else q
        assert counts.keys() <= weights.keys()
        expected = {target: counts.total() * weight / sum(weights.values()) for target, weight in weights.items()}
        statistic += sum((counts[target] - count) ** 2 / count for target, count in expected.items())
        degrees_of_freedom += len(expected) - 1
    assert chi2.sf(statistic, degrees_of_freedom) > 1e-3


@pytest.mark.parametrize("method", [nl.DeepWalk, nl.Node2Vec])
def test_embed_with_metapath_leaves_other_types_zero_and_extends_to_new_nodes(method, tmp_path):
    settings = method(metapath="author,paper,venue,paper,author", dimensions=8, num_walks=5)
    embedding = nl.embed(build_graph(), settings, **RUN_OPTIONS)
    embedding.model.save(tmp_path / "model")
    grown = nl.load(tmp_path / "model").predict(build_graph([(4, 0, 1.0)]), quiet=True)
    np.testing.assert_array_equal(grown[embedding.ids], embedding.vectors)
    assert [key for key in grown if not grown[key].any()] == ["tag:0", "tag:1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metapath": "author,papers"}, "has 'papers' where a node type belongs"),
        ({"metapath": "author,paper"}, 'as `metapath="author,paper,author"` does'),
        ({"metapath": "author,venue,author"}, "no edge type joins them"),
        ({"metapath": "author,cites,paper,author"}, "no edge type 'cites' joins them"),
        ({"metapath": "author,paper,venue,paper,author", "p": 2}, "passes each node type once"),
    ],
)
def test_walks_with_invalid_metapath_names_the_cause(options, message):
    with pytest.raises(nl.InputError, match=message):
        nl.walks(build_graph(), nl.Node2Vec(**options))
