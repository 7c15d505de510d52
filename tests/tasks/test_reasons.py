import json

import numpy as np
import polars as pl
import pytest

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.graph.subgraph import induce_subgraph
from nodeloom.tasks.explanation import ablation

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
COUNT = 150
IDS = np.arange(COUNT)
FILLER_WORDS = [first + second for first in "abcdefgh" for second in "klmnopqrst"]
SMALL_GCN = nl.GNN(layers=1, epochs=60, learning_rate=0.05, dropout=0, update="basic")


@pytest.fixture(scope="module", autouse=True)
def reduce_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nodeloom.evaluation.evaluators.BOOTSTRAP_SAMPLE_COUNT", 10)
        patch.setattr("nodeloom.evaluation.evaluators.PERMUTATION_COUNT", 10)
        yield


def get_reason(table, kind):
    """Return the row of `kind` with the largest effect."""
    return table.filter(kind=kind).row(0, named=True)


def build_planted_tables():
    """A node is risky if it has the word `wire` or the neighbor `mule`. Nodes 0 and 1 have one cause each."""
    rng = np.random.default_rng(0)
    has_word, has_neighbor = rng.random((2, COUNT)) < 0.3
    has_word[:2] = True, False
    has_neighbor[:2] = False, True
    memos = [" ".join([*rng.choice(FILLER_WORDS, 3), *(["wire"] if flag else [])]) for flag in has_word]
    labels = [None, None, *np.where(has_word | has_neighbor, "risky", "safe")[2:].tolist()]
    nodes = pl.DataFrame({"id": IDS.astype(str), "label": labels, "age": rng.normal(size=COUNT), "memo": memos})
    partners = np.where(has_neighbor, "mule", "bank").tolist() + rng.choice(["shop", "cafe"], COUNT).tolist()
    others = pl.DataFrame({"id": ["mule", "bank", "shop", "cafe"], "age": [9.0, -1, 0, 0]})
    return pl.concat([nodes, others], how="diagonal"), pl.DataFrame({"source": [*nodes["id"]] * 2, "target": partners})


@pytest.fixture(scope="module")
def planted_model():
    nodes, edges = build_planted_tables()
    return nl.classify(nl.Graph.from_edges(edges, nodes=nodes), **RUN_OPTIONS).model


@pytest.mark.parametrize(("node", "cause"), [("0", ("word", "wire")), ("1", ("neighbor", "mule"))])
def test_explain_auto_names_planted_cause_with_actual_change(planted_model, node, cause):
    nodes, edges = build_planted_tables()
    is_node = pl.col("id") == node

    def predict_risk(nodes, edges):
        result = planted_model.predict(nl.Graph.from_edges(edges, nodes=nodes), probabilities=True, quiet=True)
        return result.table.filter(is_node)["probability_risky"].item()

    result = nl.explain(planted_model, nl.Graph.from_edges(edges, nodes=nodes), node, **RUN_OPTIONS)
    assert result.metrics["prediction"] == "risky"
    assert result.metrics["probability"] == pytest.approx(predict_risk(nodes, edges), abs=1e-3)
    strongest = result.table.filter(pl.col("name") != "memo").row(0)
    assert strongest[:2] == cause
    assert strongest[3] > 0.2
    assert repr(cause[1]) in result.summary.partition("Lowered")[0]
    for kind, name, _, effect in result.table.filter(pl.int_range(pl.len()).over("kind") < 2).iter_rows():
        if kind == "neighbor":
            risk = predict_risk(nodes, edges.remove(source=node, target=name))
        else:
            column = "memo" if kind == "word" else name
            cells = [pl.col("memo").str.replace_all(name, "") if kind == "word" else None]
            if name == "age":
                cells = np.quantile(nodes["age"], [0.125, 0.375, 0.625, 0.875], method="inverted_cdf")
            tables = (nodes.with_columns(pl.when(is_node).then(cell).otherwise(column).alias(column)) for cell in cells)
            risk = np.mean([predict_risk(table, edges) for table in tables])
        assert effect == pytest.approx(result.metrics["probability"] - risk, abs=1e-3)


def test_explain_screening_of_wide_matrix_finds_both_signs(monkeypatch):
    features = np.random.default_rng(0).normal(size=(2 * COUNT, 52))
    features[0, [7, 40]] = 2, 3
    nodes = pl.DataFrame({"id": range(2 * COUNT), "target": 10 * features[:, 7] - 5 * features[:, 40]})
    graph = nl.Graph.from_edges([(1, 2)], nodes=nodes, features=features)
    model = nl.classify(graph, SMALL_GCN, **RUN_OPTIONS).model
    monkeypatch.setattr(ablation, "MAX_MEASURED_NODES", 50)
    result = nl.explain(model, graph, 0, reasons=True, **RUN_OPTIONS)
    assert result.table["name"].head(2).to_list() == ["matrix column 8", "matrix column 41"]
    assert result.table["effect"].head(2).to_list() == pytest.approx([20, -15], rel=0.2)
    assert "screening kept 8 of 52 inputs; the effects are approximate" in result.account
    assert nl.explain(model, graph, 0, **RUN_OPTIONS).table.columns == ["id", "hops", "influence"]


def build_typed_graph(user_ids=IDS):
    """A user is risky if the amount of its one payment is large."""
    rng = np.random.default_rng(0)
    amounts = np.r_[900.0, rng.choice([10.0, 900.0], COUNT - 1)]
    users = pl.DataFrame({"id": IDS, "label": np.where(amounts > 100, "risky", "safe"), "age": rng.normal(size=COUNT)})
    payments = pl.DataFrame({"source": IDS, "target": IDS % 3, "size": amounts})
    nodes = {"shop": {"id": range(3), "area": [1.5, 2.5, 4]}, "user": users.filter(pl.col("id").is_in(user_ids))}
    edges = {("user", "paid", "shop"): payments.filter(pl.col("source").is_in(user_ids))}
    return nl.Graph.from_tables(nodes=nodes, edges=edges)


def test_explain_typed_graph_names_edge_column():
    graph = build_typed_graph()
    model = nl.classify(graph, effort="low", **RUN_OPTIONS).model
    result = nl.explain(model, graph, 0, **RUN_OPTIONS)
    assert (result.metrics["node"], result.metrics["prediction"]) == ("user:0", "risky")
    reason = get_reason(result.table, "edge feature")
    assert (reason["name"], reason["detail"], reason["effect"] > 0.1) == ("size", "paid", True)
    with pytest.raises(nl.InputError, match="predicts for the type 'user'"):
        nl.explain(model, graph, "shop:0", **RUN_OPTIONS)
    for arguments in {"row": 1}, {"node": 0, "reasons": True, "walk": True}, {}:
        with pytest.raises(nl.InputError, match=r"`row`|`reasons`|`node`"):
            nl.explain(model, graph, **arguments)


def test_induce_subgraph_equals_graph_of_filtered_tables():
    user_ids = IDS[5::7]
    actual = induce_subgraph(build_typed_graph(), np.r_[0:3, 3 + user_ids])
    expected = build_typed_graph(user_ids)
    assert actual.ids.equals(expected.ids)
    assert actual.node_data.label.equals(expected.node_data.label)
    assert (actual.to_scipy() != expected.to_scipy()).nnz == 0
    preparation = nl.features.Preparation.fit(expected)
    np.testing.assert_array_equal(preparation.nodes(actual), preparation.nodes(expected))
    np.testing.assert_array_equal(preparation.edges(actual), preparation.edges(expected))


def test_explain_command_edge_row_names_planted_column(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    sizes = np.r_[3, rng.normal(size=COUNT - 1)]
    columns = {"source": rng.integers(20, size=COUNT), "target": rng.integers(20, size=COUNT), "delay": sizes}
    pl.DataFrame(columns | {"label": [None, *np.where(sizes > 0, "late", "early")[1:].tolist()]}).write_csv("e.csv")
    options = ["--seed=0", "--workers=1", "--effort=low", "--quiet"]
    assert run(["classify-edges", "e.csv", *options, "-o", "out.csv", "--save=model"]) == 0
    capsys.readouterr()
    assert run(["explain", "model", "e.csv", "--row", "1", "-o", "reasons.csv", "--json"]) == 0
    strongest = json.loads(capsys.readouterr().out)["metrics"]["reasons"][0]
    assert ("delay" in strongest["name"], strongest["effect"] > 0) == (True, True)
    for arguments, message in ("--node 1", "--row"), ("--row 0", "from 1"), ("--row 151", "no such row"):
        assert run(f"explain model e.csv {arguments}".split()) == 2
        assert message in capsys.readouterr().err


def test_explain_several_node_targets_names_the_cause_of_each():
    features = np.random.default_rng(0).normal(size=(COUNT, 2))
    features[0] = 2
    nodes = pl.DataFrame({"id": IDS, "age": features[:, 0], "income": features[:, 1]})
    nodes = nodes.with_columns(
        tier=pl.when(pl.col("id") % 5 > 0).then(pl.when(pl.col("age") > 0).then(pl.lit("a")).otherwise(pl.lit("b"))),
        spending=pl.when(pl.col("id") % 7 > 0).then(3 * pl.col("income")),
    )
    graph = nl.Graph.from_edges([(1, 2)], nodes=nodes, label=["tier", "spending"])
    table = nl.explain(nl.classify(graph, effort="low", **RUN_OPTIONS).model, graph, 0, **RUN_OPTIONS).table
    strongest = table.unique("target", keep="first", maintain_order=True)
    assert strongest.select("target", "name").rows() == [("tier", "age"), ("spending", "income")]
    assert (strongest["effect"] > 0.1).all()
    assert not table["name"].is_in(["tier", "spending"]).any()


def test_explain_several_edge_targets_names_the_cause_of_each():
    rng = np.random.default_rng(0)
    fees, delays = np.c_[[2, 2], rng.normal(size=(2, COUNT - 1))]
    rows = pl.DataFrame({"source": IDS % 13, "target": IDS % 17, "fee": fees, "delay": delays})
    graph = nl.Graph.from_edges(rows.with_columns(late=delays > 0, cost=3 * fees), label=["late", "cost"])
    table = nl.explain(nl.classify_edges(graph, effort="low", **RUN_OPTIONS).model, graph, row=1, **RUN_OPTIONS).table
    strongest = table.unique("target", keep="first", maintain_order=True)
    assert [(target, name.split()[0]) for target, _, name, *_ in strongest.rows()] == [
        ("late", "delay"),
        ("cost", "fee"),
    ]
    assert (strongest["effect"] > 0).all()


def test_explain_with_label_times_uses_only_earlier_rows():
    rng = np.random.default_rng(0)
    amounts = np.r_[90, rng.uniform(0, 100, COUNT - 1)]
    nodes = pl.DataFrame({"id": IDS, "label": np.where(amounts > 50, "high", "low"), "label_time": 1000 + IDS})
    edges = pl.DataFrame({"source": IDS, "target": 1000 + IDS % 3, "time": IDS, "fee": amounts})
    later = pl.DataFrame({"source": [0, 0], "target": [1001, 7], "time": [1000, 5000], "fee": [1.0, 2.0]})
    graph = nl.Graph.from_edges(edges, nodes=nodes)
    model = nl.classify(graph, effort="low", **RUN_OPTIONS).model
    expected = nl.explain(model, graph, 0, **RUN_OPTIONS)
    actual = nl.explain(model, nl.Graph.from_edges(pl.concat([edges, later]), nodes=nodes), 0, **RUN_OPTIONS)
    assert expected.metrics["prediction"] == "high"
    assert "fee" in expected.table.filter(pl.col("effect") > 0.1)["name"]
    assert actual.table.drop("effect").equals(expected.table.drop("effect"))
    np.testing.assert_allclose(actual.table["effect"], expected.table["effect"], atol=1e-6)
