"""`embed(warm_start=...)`: updating a saved model on a changed graph, in the same coordinates."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import normalize

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.embeddings.changes import GraphChanges, compute_edge_sketch

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
RELEASE_DIRECTORY = Path(__file__).parents[1] / "models/0.2.0"
NODE_COUNT = 160
GROUP_COUNT = 4
WALKS = {"dimensions": 16, "num_walks": 16, "walk_length": 20, "window_size": 4}
METHODS = {
    "auto": nl.Auto(dimensions=16),
    "auto-refit": nl.Auto(dimensions=64),  # too few nodes per dimension to align by
    "prone": nl.ProNE(dimensions=16),
    "fastrp": nl.FastRP(dimensions=16),
    "deepwalk": nl.DeepWalk(**WALKS),
    "node2vec": nl.Node2Vec(**WALKS, q=2),
    "line": nl.LINE(dimensions=16, epochs=100),
    "sdne": nl.SDNE(dimensions=8, hidden=16, epochs=30),
    "gcn": nl.GCN(dimensions=16, hidden=16, epochs=16, featureless="learned"),
}
REWIRED_NODE = 0  # it moves from group 0 to group 1
REMOVED_NODE = 2
NEW_NODE = NODE_COUNT + 3  # in group 3


def draw_edges(seed, edge_count, node_count=NODE_COUNT):
    """Node i is in group i % GROUP_COUNT, and nine edges in ten stay within a group."""
    rng = np.random.default_rng(seed)
    sources, targets = rng.integers(node_count, size=(2, edge_count))
    is_inside = rng.random(edge_count) < 0.9
    return np.c_[sources, np.where(is_inside, targets - targets % GROUP_COUNT + sources % GROUP_COUNT, targets)]


OLD_EDGES = draw_edges(0, 1000)
ADDED_EDGES = [
    (node, node % GROUP_COUNT + offset + GROUP_COUNT * index)
    for node, offset in ((REWIRED_NODE, 1), (NEW_NODE, 0))
    for index in range(5, 13)
]
NEW_EDGES = np.r_[ADDED_EDGES, OLD_EDGES[~np.isin(OLD_EDGES, [REWIRED_NODE, REMOVED_NODE]).any(axis=1)]]


def embed(edges, method="auto", directed=False, **options):
    return nl.embed(nl.Graph.from_edges(edges, directed=directed), method, **RUN_OPTIONS | options)


@cache
def fit_old_graph(name):
    return embed(OLD_EDGES, METHODS[name])


def compute_cosines(first, second, nodes):
    return (normalize(first[list(nodes)]) * normalize(second[list(nodes)])).sum(axis=1)


def predict_groups(old, new, nodes):
    """Return the group of the nearest centroid of the `old` vectors."""
    centroids = [normalize(old[range(group, NODE_COUNT, GROUP_COUNT)]).mean(axis=0) for group in range(GROUP_COUNT)]
    return (new[list(nodes)] @ normalize(centroids).T).argmax(axis=1)


@pytest.mark.parametrize("name", METHODS)
def test_warm_start_moves_changed_nodes_within_old_coordinates(name, tmp_path):
    old = fit_old_graph(name)
    old.model.save(tmp_path / "old")
    new = embed(NEW_EDGES, warm_start=tmp_path / "old")
    untouched = set(range(NODE_COUNT)) - set(np.ravel(ADDED_EDGES)) - {REMOVED_NODE}
    assert compute_cosines(old, new, untouched).mean() > 0.95
    assert predict_groups(old, new, [REWIRED_NODE, NEW_NODE]).tolist() == [1, 3]
    assert REMOVED_NODE not in new.model.known_ids
    assert new.model.metadata.method.describe() == METHODS[name].describe()
    new.model.save(tmp_path / "new")
    predicted = nl.predict(tmp_path / "new", nl.Graph.from_edges(NEW_EDGES), workers=1, quiet=True)
    np.testing.assert_allclose(predicted.vectors, new.vectors, atol=1e-5)


@pytest.mark.parametrize("name", ["auto", "auto-refit", "node2vec", "line"])
def test_warm_start_on_reordered_edges_keeps_vectors(name):
    old = fit_old_graph(name)
    new = embed(OLD_EDGES[::-1].astype(str), warm_start=old.model)
    np.testing.assert_allclose(new[list(map(str, old.ids))], old.vectors, atol=1e-5)
    assert "changed edges" not in new.account


@pytest.mark.parametrize("name", ["auto", "node2vec"])
def test_warm_start_in_chain_that_replaces_every_edge_tracks_new_groups(name):
    """The groups become blocks of consecutive nodes, which are independent of the first ones."""
    nodes = draw_edges(1, len(OLD_EDGES))
    final_edges = nodes % GROUP_COUNT * (NODE_COUNT // GROUP_COUNT) + nodes // GROUP_COUNT
    result = fit_old_graph(name)
    for count in range(50, len(OLD_EDGES) + 1, 50):
        result = embed(np.r_[final_edges[:count], OLD_EDGES[count:]], warm_start=result.model, seed=count)
    vectors = normalize(result[range(NODE_COUNT)])
    groups = np.arange(NODE_COUNT) * GROUP_COUNT // NODE_COUNT
    nearest = (vectors @ vectors.T - 2 * np.eye(NODE_COUNT)).argmax(axis=1)
    assert np.mean(groups[nearest] == groups) > 0.95


@pytest.mark.parametrize("name", ["auto", "deepwalk", "node2vec", "line"])
def test_warm_start_embeds_new_component_and_zeroes_isolated_node(name):
    clique = [(a, b) for a in range(1000, 1006) for b in range(1000, a)]
    graph = nl.Graph.from_edges(np.r_[NEW_EDGES, clique], nodes=[*range(NODE_COUNT), NEW_NODE, *range(1000, 1006)])
    new = nl.embed(graph, warm_start=fit_old_graph(name).model, **RUN_OPTIONS)
    assert not new[REMOVED_NODE].any()
    assert all(node >= 1000 for node, _ in new.similar(1000, 5))


def test_warm_start_after_predict_updates_appended_nodes():
    old = fit_old_graph("auto")
    extended = old.model.predict(nl.Graph.from_edges(np.r_[OLD_EDGES, [(NEW_NODE, 4)]]), quiet=True)
    new = embed(NEW_EDGES, warm_start=extended.model)
    assert [predict_groups(old, result, [NEW_NODE])[0] for result in (extended, new)] == [0, 3]


def test_warm_start_with_one_hot_inputs_learns_rows_of_new_nodes():
    def build_graph(edges):
        return nl.Graph.from_edges(
            {"source": edges[:, 0], "target": edges[:, 1], "relation": np.where(edges[:, 0] % 2, "a", "b")}
        )

    old = nl.embed(build_graph(OLD_EDGES), nl.RGCN(dimensions=8, epochs=8, featureless="learned"), **RUN_OPTIONS)
    new = nl.embed(build_graph(NEW_EDGES), warm_start=old.model, **RUN_OPTIONS)
    assert str(NEW_NODE) in new.model.known_ids
    assert compute_cosines(old, new, range(60, NODE_COUNT)).mean() > 0.95


def test_warm_start_with_metapath_leaves_other_types_at_zero():
    def build_graph(edges):
        tables = {("user", "buys", "item"): edges, ("user", "lives", "city"): [(0, 0), (1, 0)]}
        return nl.Graph.from_tables(edges=tables)

    old = nl.embed(build_graph(OLD_EDGES), nl.Node2Vec(**WALKS, metapath="user,item,user"), **RUN_OPTIONS)
    new = nl.embed(build_graph(np.r_[OLD_EDGES, ADDED_EDGES]), warm_start=old.model, **RUN_OPTIONS)
    assert not new["city:0"].any()
    assert int(new.similar(f"user:{NEW_NODE}", 1)[0][0].partition(":")[2]) % GROUP_COUNT == 3


@pytest.mark.parametrize("name", ["auto-plain", "line-weighted", "node2vec-weighted-directed", "sdne-plain"])
def test_warm_start_from_released_model_keeps_coordinates(name):
    edges = pl.read_csv(RELEASE_DIRECTORY / "inputs/edges.csv").select("source", "target", "weight")
    graph = nl.Graph.from_edges(edges, directed="directed" in name)
    model = nl.load(RELEASE_DIRECTORY / f"models/embed-{name}")
    predicted = model.predict(graph, workers=1, quiet=True)
    updated = nl.embed(graph, warm_start=model, **RUN_OPTIONS)
    assert (
        0.8
        < compute_cosines(predicted, updated, model.known_ids.filter(model.known_ids.is_in(graph.ids.implode()))).mean()
        < 0.9999
    )


def test_warm_start_from_released_auto_keeps_its_effort_and_warns_of_unused_weights():
    edges = pl.read_csv(RELEASE_DIRECTORY / "inputs/edges.csv").select("source", "target", "weight")
    graph = nl.Graph.from_edges(edges, directed=True)
    updated = nl.embed(graph, warm_start=RELEASE_DIRECTORY / "models/embed-auto-plain", **RUN_OPTIONS)
    assert updated.model.metadata.method.effort == "high"  # whose last column is no degree
    assert [name for name in ("weights", "direction") for line in updated.warnings if name in line] == [
        "weights",
        "direction",
    ]


def test_warm_start_with_checkpoint_of_another_model_does_not_resume_it(tmp_path, monkeypatch):
    monkeypatch.setattr("nodeloom.training.checkpoint.MAX_SAVE_TIME_FRACTION", np.inf)
    embed(NEW_EDGES, METHODS["node2vec"], checkpoint=tmp_path)
    model = fit_old_graph("node2vec").model
    first, resumed = (embed(NEW_EDGES, warm_start=model, checkpoint=tmp_path) for _ in range(2))
    assert first.vectors.tobytes() == resumed.vectors.tobytes() == embed(NEW_EDGES, warm_start=model).vectors.tobytes()


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([(0, 1, 10), (1, 2, 20), (2, 3, 30), (3, 0, 10)], []),
        ([(0, 1, 1), (1, 2, 2), (2, 3, 4), (3, 0, 1)], [2, 3]),
        ([(0, 1, 1), (2, 1, 2), (2, 3, 3), (3, 0, 1)], [1, 2]),
        ([(0, 1, 1), (1, 2, 2), (2, 3, 3)], [0, 3]),
        ([(4, 0, 1), (0, 1, 1), (1, 2, 2), (2, 3, 3), (3, 0, 1)], [0, 4]),
    ],
    ids=["unit", "weight", "direction", "removed", "added"],
)
def test_graph_changes_find_exactly_the_touched_nodes(edges, expected):
    old = nl.Graph.from_edges([(0, 1, 1), (1, 2, 2), (2, 3, 3), (3, 0, 1)], directed=True)
    new = nl.Graph.from_edges(edges, directed=True)
    changes = GraphChanges.from_graph(new, old.ids, compute_edge_sketch(old)[0])
    assert sorted(new.ids.filter(changes.amounts > 0)) == expected


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        (NEW_EDGES, {"method": "line"}, 'model of `method="auto"`, not of line'),
        (NEW_EDGES, {"method": nl.Auto()}, "keeps the model's `dimensions=16`"),
        (NEW_EDGES, {"effort": "high"}, "Omit `effort`"),
        (NEW_EDGES, {"warm_start": RELEASE_DIRECTORY / "models/anomalies-line-plain"}, "this one is of anomalies"),
        (OLD_EDGES + 1000, {}, "knows none"),
        (draw_edges(1, 300), {}, "include the old edges"),
    ],
)
def test_warm_start_with_other_method_task_or_graph_raises(edges, options, message):
    with pytest.raises(nl.InputError, match=message):
        embed(edges, **{"warm_start": fit_old_graph("auto").model} | options)


def test_warm_start_command_takes_method_and_reading_options_from_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    embed(OLD_EDGES, METHODS["line"], directed=True).model.save("model")
    pl.DataFrame(NEW_EDGES, schema=["source", "target"], orient="row").write_csv("edges.csv")
    command = [
        "embed",
        "edges.csv",
        "--warm-start",
        "model",
        "--save",
        "model",
        "--json",
        "--quiet",
        "-o",
        "vectors.npz",
    ]
    assert run([*command, "--dimensions", "16"]) == 0
    assert json.loads(capsys.readouterr().out)["method"] == "line"
    assert nl.load("model").metadata.read_options.directed
    assert str(NEW_NODE) in nl.load("model").known_ids
    assert run([*command, "--dimensions", "8"]) != 0
    assert "--warm-start keeps the model's --dimensions 16" in capsys.readouterr().err
