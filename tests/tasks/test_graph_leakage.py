"""`graphs` on copies of one graph, on columns that hold an outcome, and on graphs without edges."""

from dataclasses import replace

import networkx as nx
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nodeloom as nl
from nodeloom.estimators.graph_gnn import estimator
from nodeloom.evaluation.splitters import KFoldSplitter, expand_to_groups, select_representatives
from nodeloom.features.duplicates import group_graphs, group_nodes, hash_graphs
from nodeloom.features.graph_inputs import GraphCollection, GraphInputEncoder
from nodeloom.tasks.graph_prediction import selection

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
SMALL_GNN = nl.GNN(hidden=8, dimensions=4, epochs=2)
ROW = pl.int_range(pl.len())


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(estimator, "MAX_EPOCHS", 3)


def build_tables(count=30, copy_count=1, seed=0, is_regular=False):
    """Return randomly labeled graphs. Each copy has its nodes renumbered and edges reversed, and rows are shuffled."""
    rng = np.random.default_rng(seed)
    rows = {"edges": [], "nodes": [], "graphs": []}
    for index, label in enumerate(rng.permutation(count) % 2):
        graph_seed = 1000 * seed + index
        graph = nx.random_regular_graph(3, 20, graph_seed) if is_regular else nx.gnm_random_graph(8, 11, graph_seed)
        elements = rng.choice(list("C" if is_regular else "CNO"), len(graph))
        for name in (f"{index}_{copy}" for copy in range(copy_count)):
            ids = [f"{name}_{number}" for number in rng.permutation(len(graph))]
            rows["graphs"].append({"graph": name, "label": "ab"[label]})
            rows["nodes"] += [{"id": ids[node], "graph": name, "element": str(elements[node])} for node in graph]
            rows["edges"] += [{"source": ids[u], "target": ids[v]} for u, v in map(rng.permutation, graph.edges)]
    return {name: pl.DataFrame(table).sample(fraction=1, shuffle=True, seed=seed) for name, table in rows.items()}


def build_collection(tables, **changes):
    return nl.Graph.from_edges(**tables | changes)


def compute_groups(graph):
    collection = GraphCollection.from_graph(graph)
    inputs = GraphInputEncoder.fit(collection).transform(collection, quiet=True)
    return group_graphs(hash_graphs(inputs), np.arange(len(inputs)))


@pytest.mark.parametrize("variant", ["plain", "regular", "directed", "sparse features", "graph features"])
def test_group_graphs_renumbered_copies_share_a_group(variant):
    tables = build_tables(20, 3, is_regular=variant == "regular")
    changes = {"directed": variant == "directed"}
    if variant == "sparse features":
        changes["features"] = np.eye(70)[tables["nodes"]["element"].rank("dense").to_numpy()]
    if variant == "graph features":
        changes["graphs"] = tables["graphs"].with_columns(batch=np.random.default_rng(0).normal(size=60))
    groups = compute_groups(build_collection(tables, **changes))
    originals = tables["graphs"]["graph"].str.split("_").list.first()
    assert len(set(groups)) == len(set(zip(groups, originals, strict=True))) == 20


@pytest.mark.parametrize("column", ["number", "name", "coordinate", "batch"])
def test_group_graphs_copies_that_differ_in_one_column_share_a_group(column):
    tables = build_tables(20, 3)
    numbers = pl.int_range(pl.len()).shuffle(seed=0).rank("ordinal").over("graph")
    nodes = tables["nodes"].sample(fraction=1, shuffle=True, seed=0)
    values = {
        "number": numbers,
        "name": "atom " + numbers.cast(pl.String),
        "coordinate": pl.Series(np.random.default_rng(0).normal(size=len(nodes))),
        "batch": pl.col("graph").hash() % 5,
    }
    groups = compute_groups(build_collection(tables, nodes=nodes.with_columns(extra=values[column])))
    originals = tables["graphs"]["graph"].str.split("_").list.first()
    assert len(set(groups)) == len(set(zip(groups, originals, strict=True))) == 20


@pytest.mark.parametrize("is_fractional", [False, True])
def test_group_nodes_copies_that_differ_in_one_column_share_a_group(is_fractional):
    rng = np.random.default_rng(0)
    originals = np.arange(120) // 4
    replicates = rng.normal(size=120) if is_fractional else np.arange(120) % 4
    nodes = pl.DataFrame(rng.normal(size=(30, 5))[originals]).with_columns(id=np.arange(120), replicate=replicates)
    graph = nl.Graph.from_edges(np.arange(120).reshape(-1, 2), nodes=nodes)
    groups = group_nodes(graph, np.arange(120), np.arange(0))
    assert len(set(groups)) == len(set(zip(groups, originals, strict=True))) == 30


def test_group_graphs_one_structure_is_divided_by_graph_features():
    tables = build_tables(1, 24)
    assert len(set(compute_groups(build_collection(tables, graphs=tables["graphs"].with_columns(heat=ROW % 12))))) == 12


@settings(max_examples=30)
@given(st.integers(5, 400), st.integers(0, 2**32))
def test_expand_to_groups_never_divides_a_group(group_count, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.r_[np.arange(group_count), rng.integers(group_count, size=300)])
    indices = np.arange(len(groups))
    rows = select_representatives(indices, groups)
    for fold in expand_to_groups(KFoldSplitter(groups[rows] % 2, 5).split(rows, rng), indices, groups).folds:
        subsets = fold.train, fold.validation, fold.test
        assert sorted(np.concatenate(subsets)) == indices.tolist()
        assert sum(len(set(groups[subset])) for subset in subsets) == group_count


def test_graphs_nested_selection_holds_out_whole_groups(monkeypatch):
    graph = build_collection(build_tables(15, 3))
    groups = compute_groups(graph)
    group_sizes = []

    def record_rows(outputs, target, rows, context, select_ensemble=selection.select_ensemble):
        group_sizes.extend(np.unique_counts(groups[rows]).counts)
        return select_ensemble(outputs, target, rows, context)

    monkeypatch.setattr(selection, "select_ensemble", record_rows)
    nl.graphs(graph, SMALL_GNN, folds=2, **RUN_OPTIONS)
    assert set(group_sizes) == {3}


@pytest.mark.parametrize("copy_count", [1, 6])
def test_graphs_random_labels_estimate_is_at_chance(copy_count):
    results = []
    for seed in range(3):
        tables = build_tables(40, copy_count, seed)
        edges = tables["edges"]
        repeated = pl.concat([edges, edges[::2], edges[::3].select(source="target", target="source")])
        results.append(nl.graphs(build_collection(tables, edges=repeated), folds=2, **RUN_OPTIONS).metrics)
    assert np.mean([metrics["accuracy"] for metrics in results]) < 0.62
    assert not any(metrics["signal"] for metrics in results)
    assert all(np.ptp(metrics["interval"]["accuracy"]) > 0.22 for metrics in results)  # that of 40 graphs


def test_graphs_given_split_stays_whole_and_reports_overlap():
    tables = build_tables(12, 3)
    split = pl.col("graph").str.tail(1).replace({"0": "train", "1": "val", "2": "test"})
    result = nl.graphs(build_collection(tables, graphs=tables["graphs"].with_columns(split=split)), **RUN_OPTIONS)
    assert (result.metrics["held_out"], result.metrics["graphs"]) == ("test", 12)
    assert "of 12 val graphs, 12 duplicate" in result.warnings[0]
    assert "of 12 test graphs, 12 duplicate" in result.warnings[1]
    renamed = {name: table.with_columns(pl.col("^graph$") + "x") for name, table in tables.items() if name != "edges"}
    repeated = result.model.predict(build_collection(tables, **renamed), quiet=True)
    assert ["of 36 test graphs, 36 duplicate" in warning for warning in repeated.warnings] == [True]


@pytest.mark.parametrize("table_name", ["graphs", "nodes", "edges"])
def test_graphs_column_blank_for_every_graph_to_predict_is_no_feature(table_name):
    tables = build_tables()
    tables["graphs"] = tables["graphs"].with_columns(pl.when(pl.col("graph") < "3").then("label"))
    is_labeled = pl.col("source" if table_name == "edges" else "graph") < "3"
    table = tables[table_name].with_columns(assay=pl.when(is_labeled).then(ROW % 2))
    expected, actual = (
        nl.graphs(build_collection(tables, **changes), SMALL_GNN, folds=2, **RUN_OPTIONS)
        for changes in ({}, {table_name: table})
    )
    assert actual.table.equals(expected.table)
    assert "blank for every graph to predict: 'assay'" in actual.account


@pytest.mark.parametrize("table_name", ["graphs", "nodes", "edges"])
def test_predict_full_column_that_is_now_blank_raises(table_name):
    tables = build_tables(12)
    table = tables[table_name].with_columns(partial=pl.when(ROW % 2 > 0).then(ROW % 3), assay=ROW % 5)
    model = nl.graphs(build_collection(tables, **{table_name: table}), SMALL_GNN, folds=2, **RUN_OPTIONS).model
    model.predict(build_collection(tables, **{table_name: table.with_columns(partial=None)}), quiet=True)
    for blank in None, "NA":
        with pytest.raises(nl.InputError, match="every row is blank in 'assay'"):
            model.predict(build_collection(tables, **{table_name: table.with_columns(assay=pl.lit(blank))}), quiet=True)


@pytest.mark.parametrize("table_name", ["graphs", "nodes"])
def test_graphs_column_that_predicts_the_label_is_kept_and_named(table_name):
    tables = build_tables()
    verdicts = tables["graphs"].select("graph", verdict=pl.col("label") + "!")
    table = tables[table_name].join(verdicts, on="graph", maintain_order="left")
    result = nl.graphs(build_collection(tables, **{table_name: table}), folds=2, **RUN_OPTIONS)
    assert result.metrics["accuracy"] > 0.9
    assert ["from 'verdict' alone" in warning for warning in result.warnings] == [True]


EDGELESS_METHODS = [
    "auto",
    *(nl.GNN(aggregate=name, hidden=8, epochs=2) for name in ("sum", "max-pool", "lstm", "janossy", "attention")),
    *(method_class(hidden=8, epochs=2) for method_class in (nl.GCN, nl.GraphSAGE, nl.GAT, nl.RGCN)),
]


def build_edgeless_collection(nodes, graphs=None):
    graph = nl.Graph.from_edges([(nodes["id"][0], nodes["id"][0])], nodes=nodes, graphs=graphs)
    return replace(graph, indptr=np.zeros_like(graph.indptr), indices=graph.indices[:0])


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("method", EDGELESS_METHODS, ids=lambda method: getattr(method, "aggregate", method))
def test_graphs_collection_without_edges_trains(method, has_labels):
    tables = build_tables()
    counts = tables["nodes"].group_by("graph").agg(target=(pl.col("element") == "N").sum() + 0.5).sort("graph")
    graph = build_edgeless_collection(tables["nodes"], counts if has_labels else None)
    result = nl.graphs(graph, method, folds=2 if has_labels else None, **RUN_OPTIONS)
    assert np.isfinite(result.vectors).all()
    assert result.model.predict(graph, quiet=True).table.equals(result.table)
    if has_labels and method == "auto":
        assert result.metrics["rmse"] < result.metrics["baseline"]["rmse"] / 2


@pytest.mark.parametrize("method", EDGELESS_METHODS, ids=lambda method: getattr(method, "aggregate", method))
def test_predict_graph_without_edges_matches_its_prediction_among_others(method):
    tables = build_tables(12)
    edges = tables["edges"].filter(~pl.col("source").str.starts_with("0_"))
    edges = edges.with_columns(weight=1 + ROW % 3, relation=pl.format("r{}", ROW % 2), length=ROW % 7 / 3)
    result = nl.graphs(build_collection(tables, edges=edges), method, folds=2, **RUN_OPTIONS)
    graph = build_edgeless_collection(tables["nodes"].filter(graph="0_0"))
    (actual,) = result.model.predict(graph, quiet=True).table.rows()
    assert actual == pytest.approx(result.table.filter(graph="0_0").row(0), abs=2e-4)
