"""A saved model reproduces its task's predictions, and predicts on a graph with new nodes."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array

import nodeloom as nl
from nodeloom import nn
from nodeloom.cli import run
from nodeloom.estimators import link_prediction, node_features
from nodeloom.graph.fingerprint import EdgeFingerprint
from nodeloom.model_selection import ensemble
from nodeloom.tasks.node_prediction import selection

NODE_COUNT = 240
KNOWN_COUNT = 216
COMMUNITY_COUNT = 4
COMMUNITIES = np.arange(NODE_COUNT) % COMMUNITY_COUNT
RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
WALK_OPTIONS = {"dimensions": 16, "num_walks": 10, "walk_length": 20}
SHALLOW_METHODS = [
    nl.Auto(dimensions=16),
    nl.DeepWalk(**WALK_OPTIONS),
    nl.Node2Vec(**WALK_OPTIONS, p=0.5, q=2),
    nl.LINE(dimensions=15),
    nl.LINE(dimensions=16, order="first"),
    nl.LINE(dimensions=16, order="second"),
]
NEURAL_METHODS = [nl.SDNE(dimensions=16, hidden=32), nl.GraphSAGE(dimensions=16, epochs=30, featureless="learned")]


@pytest.fixture(autouse=True)
def reduce_work(monkeypatch):
    monkeypatch.setattr(node_features, "MAX_WALKS_PER_NODE", 10)
    budget = link_prediction.BUDGETS["medium"]._replace(max_fold_count=3, max_rounds=30)
    monkeypatch.setitem(link_prediction.BUDGETS, "medium", budget)


def create_graph(
    count=KNOWN_COUNT, features=False, typed=False, shuffled=False, prefix="n", labeled_count=120, **options
):
    """The first `count` nodes of one graph, in which nine edges in ten stay in a community."""
    rng = np.random.default_rng(0)
    sources = np.repeat(np.arange(NODE_COUNT), 6)
    inside = rng.integers(NODE_COUNT // COMMUNITY_COUNT, size=len(sources)) * COMMUNITY_COUNT + COMMUNITIES[sources]
    targets = np.where(rng.random(len(sources)) < 0.9, inside, rng.integers(NODE_COUNT, size=len(sources)))
    names = np.char.add(prefix, np.arange(NODE_COUNT).astype(str))
    edges = pl.DataFrame({"source": names[sources], "target": names[targets]})
    if typed:
        edges = edges.with_columns(relation=np.array(list("abcd"))[COMMUNITIES[targets]])
    nodes = pl.DataFrame(
        {
            "id": names,
            "label": [
                f"g{community}" if index < labeled_count else None for index, community in enumerate(COMMUNITIES)
            ],
        }
    )
    if features:
        nodes = nodes.with_columns(
            *(
                pl.Series(f"f{community}", (community == COMMUNITIES) + rng.normal(0, 0.35, NODE_COUNT))
                for community in range(COMMUNITY_COUNT)
            ),
            color=rng.choice(["red", "blue"], NODE_COUNT),
        )
    edges = edges.filter((sources < count) & (targets < count))
    nodes = nodes[:count]
    if shuffled:
        edges = edges.reverse()
        nodes = nodes.reverse()
    return nl.Graph.from_edges(edges, nodes=nodes, **options)


def select_all_candidates(monkeypatch):
    monkeypatch.setattr(ensemble, "fit_ensemble_weights", lambda estimates, *_: (1 / len(estimates),) * len(estimates))


def save_and_load(model, tmp_path):
    model.save(tmp_path / "model")
    return nl.load(tmp_path / "model")


def select_new_rows(table, column):
    return table.sort(pl.col("id").str.slice(1).cast(int))[column].to_numpy()[KNOWN_COUNT:]


def compute_new_node_accuracy(table):
    return np.mean(select_new_rows(table, "prediction") == np.char.add("g", COMMUNITIES[KNOWN_COUNT:].astype(str)))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("method", SHALLOW_METHODS + NEURAL_METHODS, ids=lambda method: method.name)
def test_predict_embed_places_new_nodes_near_their_community(method, directed, tmp_path):
    vectors = nl.embed(create_graph(directed=directed), method, **RUN_OPTIONS)
    model = save_and_load(vectors.model, tmp_path)
    assert model.predict(create_graph(directed=directed), **RUN_OPTIONS).vectors.tobytes() == vectors.vectors.tobytes()
    grown = model.predict(create_graph(NODE_COUNT, shuffled=True, directed=directed), **RUN_OPTIONS)
    if method in SHALLOW_METHODS:
        assert grown[vectors.ids].tobytes() == vectors.vectors.tobytes()
    table = grown[[f"n{node}" for node in range(NODE_COUNT)]]
    table = table - table[:KNOWN_COUNT].mean(axis=0)
    centers = np.array(
        [
            table[:KNOWN_COUNT][COMMUNITIES[:KNOWN_COUNT] == community].mean(axis=0)
            for community in range(COMMUNITY_COUNT)
        ]
    )
    assert np.mean((table[KNOWN_COUNT:] @ centers.T).argmax(axis=1) == COMMUNITIES[KNOWN_COUNT:]) > 0.85


@pytest.mark.parametrize(
    "method", [nl.Node2Vec(**WALK_OPTIONS), nl.DeepWalk(**WALK_OPTIONS)], ids=lambda method: method.name
)
def test_predict_embed_without_neighbor_initialization_fits_new_nodes(method, monkeypatch):
    """Without the initialization from its neighbors, only the method's loss can place a new node."""
    vectors = nl.embed(create_graph(), method, **RUN_OPTIONS)
    monkeypatch.setattr(
        "nodeloom.embeddings.embedder.EmbeddingTable.embed_new_nodes",
        lambda *_: np.zeros((NODE_COUNT - KNOWN_COUNT, 16)),
    )
    grown = vectors.model.predict(create_graph(NODE_COUNT), **RUN_OPTIONS)
    nearest = [int(grown.similar(f"n{node}", 1)[0][0][1:]) for node in range(KNOWN_COUNT, NODE_COUNT)]
    assert np.mean(COMMUNITIES[nearest] == COMMUNITIES[KNOWN_COUNT:]) > 0.85


def test_predict_embed_extends_repeatedly_for_any_worker_count(tmp_path):
    first = nl.embed(create_graph(100), nl.Node2Vec(**WALK_OPTIONS), **RUN_OPTIONS)
    second = first.model.predict(create_graph(200), **RUN_OPTIONS)
    assert first.model.predict(create_graph(200), workers=3, quiet=True).vectors.tobytes() == second.vectors.tobytes()
    third = save_and_load(second.model, tmp_path).predict(create_graph(NODE_COUNT), **RUN_OPTIONS)
    assert third[second.ids].tobytes() == second.vectors.tobytes()
    assert third.vectors.any(axis=1).all()
    assert "40 new nodes" in third.account


@pytest.mark.parametrize("method", [*SHALLOW_METHODS[:4], NEURAL_METHODS[0]], ids=lambda method: method.name)
def test_predict_embed_distant_new_nodes_get_vectors_and_disconnected_ones_zeros(method):
    model = nl.embed(create_graph(), method, **RUN_OPTIONS).model
    edges = [*create_graph().to_edges().rows(), ("n0", "a"), ("a", "b"), ("b", "c"), ("x", "y")]
    grown = model.predict(nl.Graph.from_edges(edges), **RUN_OPTIONS)
    assert grown[["a", "b", "c"]].any(axis=1).all()
    assert not grown[["x", "y"]].any()
    assert "got zeros" in grown.account
    with pytest.raises(nl.InputError, match="knows none of this graph's nodes"):
        model.predict(create_graph(prefix="m"), **RUN_OPTIONS)


@pytest.mark.parametrize(
    ("method", "graph_options"),
    [
        ("auto", {}),
        ("auto", {"features": True, "typed": True}),
        (nl.Node2Vec(**WALK_OPTIONS), {"features": True}),
        (nl.GCN(epochs=60), {}),
        (nl.GAT(epochs=60), {"features": True}),
        (nl.GraphSAGE(epochs=30, aggregate="lstm", fanout=3), {"features": True}),
        (nl.RGCN(epochs=40, featureless="learned"), {"typed": True}),
    ],
)
def test_predict_classify_every_candidate_matches_training_and_generalizes(
    method, graph_options, tmp_path, monkeypatch
):
    select_all_candidates(monkeypatch)
    result = nl.classify(create_graph(**graph_options), method, **RUN_OPTIONS)
    model = save_and_load(result.model, tmp_path)
    assert_frame_equal(
        model.predict(create_graph(**graph_options), **RUN_OPTIONS).table, result.table, check_exact=True
    )
    grown = model.predict(
        create_graph(NODE_COUNT, shuffled=True, labeled_count=NODE_COUNT, **graph_options), **RUN_OPTIONS
    )
    assert compute_new_node_accuracy(grown.table) > 0.85
    assert grown.metrics["nodes"] == NODE_COUNT - 120  # those whose labels it has not seen
    unlabeled = model.predict(create_graph(NODE_COUNT, shuffled=True, labeled_count=0, **graph_options), **RUN_OPTIONS)
    assert_frame_equal(unlabeled.table, grown.table)
    if graph_options.get("features") and not isinstance(method, nl.Node2Vec):
        assert (
            compute_new_node_accuracy(
                model.predict(create_graph(NODE_COUNT, prefix="m", **graph_options), **RUN_OPTIONS).table
            )
            > 0.8
        )


@pytest.mark.parametrize("target_type", ["regression", "multilabel", "many labels", "sparse features"])
def test_predict_classify_every_target_type_matches_training(target_type, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_DENSE_ENTRIES", 0 if target_type == "many labels" else 10**9)
    y_true = (
        COMMUNITIES * 1.5
        if target_type == "regression"
        else [f"{community}|{'xy'[community % 2]}" for community in COMMUNITIES]
    )
    sparse_features = csr_array(np.random.default_rng(0).random((NODE_COUNT, 200)) < 0.05).astype(np.float32)

    def graph(count):
        nodes = pl.DataFrame({"id": create_graph(count).ids, "answer": y_true[:count], "label": "other"})
        features = sparse_features[:count] if target_type == "sparse features" else None
        label = "answer" if count == KNOWN_COUNT else None
        return nl.Graph.from_edges(create_graph(count).to_edges(), nodes=nodes, features=features, label=label)

    result = nl.classify(graph(KNOWN_COUNT), effort="low", **RUN_OPTIONS)
    model = save_and_load(result.model, tmp_path)
    assert_frame_equal(model.predict(graph(KNOWN_COUNT), **RUN_OPTIONS).table, result.table, check_exact=True)
    metrics = model.predict(graph(NODE_COUNT), **RUN_OPTIONS).metrics
    assert metrics["nodes"] == NODE_COUNT - KNOWN_COUNT
    assert metrics["rmse"] < 0.8 if target_type == "regression" else metrics["micro_f1"] > 0.85


@pytest.mark.parametrize(
    ("method", "graph_options"),
    [("auto", {}), ("auto", {"features": True, "directed": True}), (nl.Node2Vec(**WALK_OPTIONS), {})],
)
def test_predict_links_matches_training_and_generalizes(method, graph_options, tmp_path):
    result = nl.links(create_graph(**graph_options), method, top=2, **RUN_OPTIONS)
    model = save_and_load(result.model, tmp_path)
    assert_frame_equal(
        model.predict(create_graph(**graph_options), top=2, **RUN_OPTIONS).table, result.table, check_exact=True
    )
    grown = create_graph(NODE_COUNT, **graph_options)
    table = model.predict(grown, top=2, **RUN_OPTIONS).table[2 * KNOWN_COUNT :]
    sources, targets = (table[end].str.slice(1).cast(int).to_numpy() for end in ("source", "target"))
    assert np.mean(COMMUNITIES[sources] == COMMUNITIES[targets]) > 0.85
    assert_frame_equal(model.predict(grown, pairs=table.drop("score"), **RUN_OPTIONS).table, table)


def test_predict_links_bipartite_graph_keeps_its_sides(tmp_path):
    edges = [(f"user{source}", f"item{target}") for source, target in create_graph().to_edges().rows()]
    model = save_and_load(nl.links(nl.Graph.from_edges(edges), effort="low", **RUN_OPTIONS).model, tmp_path)
    grown = [("itemnew", "usern1"), ("usernew", "itemnew"), *edges]
    table = model.predict(nl.Graph.from_edges(grown), top=3, **RUN_OPTIONS).table
    assert (table["source"].str.head(4) != table["target"].str.head(4)).all()
    assert {"itemnew", "usernew"} <= set(table["source"])
    with pytest.raises(nl.InputError, match="within one side"):
        model.predict(nl.Graph.from_edges([("usern1", "usern2"), *edges]), **RUN_OPTIONS)


@pytest.mark.parametrize("k", [None, COMMUNITY_COUNT])
@pytest.mark.parametrize("method", ["auto", nl.Node2Vec(**WALK_OPTIONS)])
def test_predict_communities_keeps_known_nodes_and_assigns_new_ones(method, k, tmp_path):
    result = nl.communities(create_graph(), method, k=k, **RUN_OPTIONS)
    model = save_and_load(result.model, tmp_path)
    assert_frame_equal(model.predict(create_graph(), **RUN_OPTIONS).table, result.table)
    clique = [(f"x{one}", f"x{other}") for one in range(12) for other in range(one)]
    grown = nl.Graph.from_edges([*create_graph(NODE_COUNT).to_edges().reverse().rows(), *clique, ("x0", "n0")])
    communities = dict(model.predict(grown, **RUN_OPTIONS).table.rows())
    assert all(communities[node] == community for node, community in result.table.rows())
    assert (
        np.mean(
            [communities[f"n{node}"] == communities[f"n{COMMUNITIES[node]}"] for node in range(KNOWN_COUNT, NODE_COUNT)]
        )
        > 0.85
    )
    (original,) = {communities[f"x{node}"] for node in range(12)}
    assert original == (COMMUNITY_COUNT if method == "auto" and k is None else communities["n0"])


@pytest.mark.parametrize("method", ["auto", nl.Node2Vec(**WALK_OPTIONS)])
def test_predict_anomalies_matches_training_and_finds_new_outlier(method, tmp_path):
    result = nl.anomalies(create_graph(features=True), method, workers=1, quiet=True)
    model = save_and_load(result.model, tmp_path)
    assert_frame_equal(model.predict(create_graph(features=True), **RUN_OPTIONS).table, result.table, check_exact=True)
    grown = create_graph(NODE_COUNT, features=True)
    nodes = pl.DataFrame(grown.node_data.table.columns)
    nodes[NODE_COUNT - 1, "f0"] = 30.0
    top = model.predict(nl.Graph.from_edges(grown.to_edges(), nodes=nodes), **RUN_OPTIONS).table.row(0)
    assert (top[0], "'f0'" in top[2]) == (f"n{NODE_COUNT - 1}", True)


def create_graph_with_permuted_ids(**graph_options):
    """The same communities and features, where each id names another node."""
    graph = create_graph(labeled_count=KNOWN_COUNT, **graph_options)
    names = dict(zip(graph.ids, graph.ids.shuffle(seed=0), strict=True))
    edges = graph.to_edges().with_columns(pl.col("source", "target").replace(names))
    return nl.Graph.from_edges(edges, nodes=graph.to_nodes().with_columns(pl.col("id").replace(names)))


@pytest.mark.parametrize(
    ("task", "method"),
    [
        (nl.embed, nl.DeepWalk(**WALK_OPTIONS)),
        (nl.classify, nl.Node2Vec(**WALK_OPTIONS)),
        (nl.links, nl.Auto(dimensions=16, effort="low")),
        (nl.communities, nl.Auto()),
        (nl.anomalies, nl.LINE(dimensions=16, epochs=2)),
    ],
)
def test_predict_transductive_model_rejects_unrelated_graph_with_same_ids(task, method, tmp_path):
    model = save_and_load(task(create_graph(), method, **RUN_OPTIONS).model, tmp_path)
    with pytest.raises(nl.InputError, match="hardly any of the edges"):
        model.predict(create_graph_with_permuted_ids(), **RUN_OPTIONS)
    assert model.predict(create_graph(100, shuffled=True), **RUN_OPTIONS).account.startswith(
        "a saved"
    )  # a part of its own graph


@pytest.mark.parametrize("count", [300, 3000, 20_000])
def test_edge_fingerprint_distinguishes_numbered_graphs_of_any_size(count):
    def graph(count, seed):
        return nl.Graph.from_edges(np.random.default_rng(seed).integers(count, size=(5 * count, 2)))

    original = graph(3000, 0)
    fingerprint = EdgeFingerprint.from_graph(original)
    edges = original.to_edges()
    assert fingerprint.conflicts_with(graph(count, 1), original.ids)
    assert not fingerprint.conflicts_with(
        nl.Graph.from_edges(edges.filter(pl.max_horizontal(pl.all()) < count)), original.ids
    )
    assert not fingerprint.conflicts_with(nl.Graph.from_edges(edges.sample(fraction=0.5, seed=0)), original.ids)


def test_predict_inductive_model_accepts_unrelated_graph_with_same_ids(monkeypatch):
    select_all_candidates(monkeypatch)
    graph = create_graph(features=True)
    other = create_graph_with_permuted_ids(features=True)
    result = nl.classify(graph, **RUN_OPTIONS).model.predict(other, **RUN_OPTIONS)
    assert (result.metrics["nodes"], result.metrics["accuracy"] > 0.85) == (KNOWN_COUNT, True)
    assert "another graph" in result.account
    communities = nl.communities(
        graph, nl.GCN(epochs=20, dimensions=16), k=COMMUNITY_COUNT, **RUN_OPTIONS
    ).model.predict(other, **RUN_OPTIONS)
    assert communities.metrics["agreement"]["ami"] > 0.8


def test_predict_classify_subgraph_without_training_labels_is_accurate(monkeypatch):
    select_all_candidates(monkeypatch)
    model = nl.classify(create_graph(labeled_count=60), **RUN_OPTIONS).model
    graph = create_graph()
    edges = graph.to_edges().filter(pl.all_horizontal(pl.all().is_in(graph.ids[60:].implode())))
    table = model.predict(nl.Graph.from_edges(edges), **RUN_OPTIONS).table
    assert (
        np.mean(
            table["prediction"].str.slice(1).cast(int).to_numpy() == COMMUNITIES[table["id"].str.slice(1).cast(int)]
        )
        > 0.8
    )


def create_graph_with_isolated_nodes():
    return nl.Graph.from_edges(create_graph().to_edges(), nodes=create_graph(NODE_COUNT).ids)


@pytest.mark.parametrize("method", SHALLOW_METHODS, ids=lambda method: method.name)
def test_predict_embed_previously_isolated_node_is_fitted(method):
    vectors = nl.embed(create_graph_with_isolated_nodes(), method, **RUN_OPTIONS)
    assert not vectors.vectors[KNOWN_COUNT:].any()
    grown = vectors.model.predict(create_graph(NODE_COUNT), **RUN_OPTIONS)
    assert grown.vectors[:KNOWN_COUNT].tobytes() == vectors.vectors[:KNOWN_COUNT].tobytes()
    nearest = [int(grown.similar(f"n{node}", 1)[0][0][1:]) for node in range(KNOWN_COUNT, NODE_COUNT)]
    assert np.mean(COMMUNITIES[nearest] == COMMUNITIES[KNOWN_COUNT:]) > 0.85


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("method", [SHALLOW_METHODS[1], SHALLOW_METHODS[5]], ids=lambda method: method.name)
def test_predict_embed_unvisited_node_keeps_its_vector(method, directed):
    edges = [*((*edge, 1.0) for edge in create_graph().to_edges().rows()), ("n0", "faint", 1e-9), ("n0", "cut", 0.0)]
    graph = nl.Graph.from_edges(edges, directed=directed)
    vectors = nl.embed(graph, method, **RUN_OPTIONS)
    assert vectors.model.predict(graph, **RUN_OPTIONS).vectors.tobytes() == vectors.vectors.tobytes()


@pytest.mark.parametrize("k", [None, COMMUNITY_COUNT])
@pytest.mark.parametrize("method", ["auto", nl.Node2Vec(**WALK_OPTIONS)])
def test_predict_communities_previously_isolated_node_joins_a_community(method, k):
    result = nl.communities(create_graph_with_isolated_nodes(), method, k=k, **RUN_OPTIONS)
    assert_frame_equal(result.model.predict(create_graph_with_isolated_nodes(), **RUN_OPTIONS).table, result.table)
    communities = result.model.predict(create_graph(NODE_COUNT), **RUN_OPTIONS).table["community"].to_numpy()
    assert np.array_equal(communities[:KNOWN_COUNT], result.table["community"][:KNOWN_COUNT])
    assert np.mean(communities[KNOWN_COUNT:] == communities[COMMUNITIES[KNOWN_COUNT:]]) > 0.85


def test_predict_communities_on_new_edges_only_reports_absent_nodes():
    result = nl.communities(create_graph(), **RUN_OPTIONS)
    edges = create_graph(NODE_COUNT).to_edges()
    edges = edges.filter(~pl.all_horizontal(pl.all().is_in(result.table["id"].implode())))
    later = result.model.predict(nl.Graph.from_edges(edges), **RUN_OPTIONS)
    communities = dict(result.table.rows()) | dict(later.table.rows())
    assert (
        np.mean(
            [communities[f"n{node}"] == communities[f"n{COMMUNITIES[node]}"] for node in range(KNOWN_COUNT, NODE_COUNT)]
        )
        > 0.85
    )
    assert f"{NODE_COUNT - len(later.table)} known nodes absent" in later.account


@pytest.mark.parametrize("directed", [False, True])
def test_predict_links_infers_sides_of_disconnected_new_nodes(directed):
    def create_bipartite_edges(prefix):
        return [(f"user{source}", f"item{target}") for source, target in create_graph(prefix=prefix).to_edges().rows()]

    method = nl.GCN(epochs=2, dimensions=8, featureless="structural")
    model = nl.links(
        nl.Graph.from_edges(create_bipartite_edges("n"), directed=directed), method, top=1, **RUN_OPTIONS
    ).model
    for edges in create_bipartite_edges("m"), create_bipartite_edges("n") + create_bipartite_edges("m"):
        table = model.predict(nl.Graph.from_edges(edges, directed=directed), top=1, **RUN_OPTIONS).table
        assert {source for source, _ in edges} <= set(table["source"])
        assert (table["source"].str.head(4) != table["target"].str.head(4)).all()
    with pytest.raises(nl.InputError, match="has no two sides"):
        model.predict(create_graph(directed=directed), **RUN_OPTIONS)


def test_predict_other_graph_type_converts_or_raises():
    plain, typed = (nl.embed(create_graph(typed=typed), nl.RGCN(epochs=2), **RUN_OPTIONS) for typed in (False, True))
    edges = create_graph().to_edges()
    other = nl.Graph.from_edges(edges.with_columns(weight=np.arange(len(edges))), nodes=plain.ids, directed=True)
    assert np.array_equal(plain.model.predict(other, **RUN_OPTIONS).vectors, plain.vectors)
    for graph, message in [
        (create_graph(), "directed=True"),
        (create_graph(directed=True), "Add a relation column"),
        (nl.Graph.from_edges(edges.with_columns(relation=pl.lit("e"))), "not trained on the relations 'e'"),
    ]:
        with pytest.raises(nl.InputError, match=message):
            typed.model.predict(graph, **RUN_OPTIONS)
    with pytest.raises(nl.InputError, match="Add a weight column"):
        nl.embed(other, nl.LINE(epochs=1), **RUN_OPTIONS).model.predict(create_graph(directed=True))
    with pytest.raises(nl.InputError, match="takes no `top`"):
        plain.model.predict(create_graph(), top=3)


def test_save_custom_update_class_raises(tmp_path):
    class CustomUpdate(nn.Update):
        def forward(self, state, message):
            return message

    model = nl.embed(create_graph(features=True), nl.GNN(update=CustomUpdate, epochs=1), **RUN_OPTIONS).model
    with pytest.raises(nl.InputError, match="your own CustomUpdate cannot be saved"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_cli_save_and_predict_match_and_reject_invalid_options(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, count in ("old.csv", KNOWN_COUNT), ("new.csv", NODE_COUNT):
        create_graph(count).to_edges().select(payee="target", amount=pl.lit(1), payer="source").write_csv(name)
    column_flags = ["--source", "payer", "--target", "payee", "--directed"]
    assert (
        run(["embed", "old.csv", *column_flags, "--method", "line", "--epochs", "2", "-o", "a.csv", "--save", "m"]) == 0
    )
    assert run(["predict", "m", "old.csv", "-o", "b.csv"]) == 0
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    assert run(["predict", "m", "new.csv", "-o", "b.csv", "--save", "m", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["nodes"] == len(nl.load("m").embedder.ids) == NODE_COUNT
    for arguments, message in [
        (["predict", "m", "new.csv", "--pairs", "old.csv"], "takes no --pairs"),
        (["predict", "m", "new.csv", "--vectors", "v.csv"], "takes no --vectors"),
        (["predict", "old.csv", "new.csv"], "is not a saved model"),
        (["embed", "absent.csv", "--save", "."], "is not a model"),
        (["embed", "absent.csv", "--save", "old.csv"], "it is a file"),
        (["embed", "absent.csv", "--save", "x.csv", "-o", "x.csv"], "both name"),
        (["embed", "absent.csv", "--save", "out", "--checkpoint", "out/kept"], "one inside the other"),
        (["embed", "old.csv", *column_flags, "--method", "complex"], "Use it with relations"),
        (["embed", "old.csv", *column_flags, "--method", "gcn", "--readout", "max"], "applies to the graphs task"),
    ]:
        assert run(arguments) == 2
        assert message in capsys.readouterr().err


def test_cli_predict_reuses_saved_id_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"source": range(30), "target": [(node + 1) % 30 for node in range(30)]}).write_csv("edges.csv")
    nodes = {"id": range(30), "member": range(29, -1, -1), "size": [100 if row == 4 else row % 3 for row in range(30)]}
    pl.DataFrame(nodes).write_csv("nodes.csv")
    tables = ["edges.csv", "--nodes", "nodes.csv", "--quiet"]
    assert run(["anomalies", *tables, "--id", "member", "--seed", "0", "--save", "model", "-o", "a.csv"]) == 0
    assert run(["predict", "model", *tables, "-o", "b.csv"]) == 0
    assert pl.read_csv("a.csv")["id"][0] == pl.read_csv("b.csv")["id"][0] == 25
