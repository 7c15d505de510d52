"""Models and graph files saved by release 0.2.0 must load and give the same outputs. Migrate, never regenerate.

Release 0.2.0 fitted each model on a graph built from `inputs/` without the rows marked `is_new`, and computed the
expected outputs on all rows. To cover every stored class with small files, the ensemble members of the supervised
`auto` models and the sparse label propagation of `classify-labelpropagation-multilabel` were forced during fitting.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.sparse import load_npz

import nodeloom as nl

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "models/0.2.0"
INPUT_DIRECTORY = FIXTURE_DIRECTORY / "inputs"
MODEL_DIRECTORY = FIXTURE_DIRECTORY / "models"
GRAPH_DIRECTORY = FIXTURE_DIRECTORY / "graphs"
MODEL_NAMES = sorted(path.parent.name for path in MODEL_DIRECTORY.glob("*/model.json"))
TOLERANCE = 1e-3  # allows for the floating-point rounding of another CPU
METRIC_TOLERANCE = 0.02  # rank metrics are discontinuous in the scores

# The class tags that release 0.2.0 can write to model.json.
STORED_CLASS_TAGS = """
    AnomaliesModel Auto Blend Booster Boosters ByCentres ByEdges Calibration Categories Chances ClassifyModel
    CommunitiesModel ComplEx Consistent Contexts DeepWalk DistMult EmbedModel Encoding GAT GCN GNN GraphSAGE
    GraphsModel Judge LINE Landmarks Lens LineVectors LinksModel Lookup MatrixSteps Memory Networks Node2Vec Norm
    Origin Palette Panel Passing Preparation Process Profiler Profiles Projection Question RGCN Ranker Reading Recipe
    RelationsModel SDNE Scale Scorer SparseSpreading Spreading Steps TableSteps TrainedGNN TrainedNetwork TrainedSDNE
    Trees Units Votes WalkVectors
"""

# The options in a model's name, and the input columns that they select.
EDGE_COLUMNS = {"weighted": ["weight"], "typed": ["relation"], "edgefeatures": ["duration", "channel"]}
NODE_COLUMNS = {"table": ["age", "team", "joined"], "bag": [r"^word\d+$"]}
GRAPH_COLUMNS = {"table": ["temperature"], "split": ["split"]}
TARGET_COLUMNS = {"classes": "label", "multilabel": "label", "binary": "label", "regression": "target"}


def read_input(file_name, include_new):
    table = pl.read_csv(INPUT_DIRECTORY / file_name)
    return table if include_new else table.filter(~pl.col("is_new"))


def select_columns(columns_by_option, options):
    return [column for option, columns in columns_by_option.items() if option in options for column in columns]


def select_targets(options):
    return [pl.col(option).alias(role) for option, role in TARGET_COLUMNS.items() if option in options]


def build_collection(options, include_new):
    edges = read_input("collection-edges.csv", include_new)
    graph_columns = select_columns(GRAPH_COLUMNS, options)
    return nl.Graph.from_edges(
        edges.select("source", "target", *select_columns(EDGE_COLUMNS, options)),
        nodes=read_input("collection-nodes.csv", include_new).drop("is_new"),
        graphs=read_input("collection-graphs.csv", include_new).select(
            "graph", *graph_columns, *select_targets(options)
        ),
    )


def build_graph(model_name, include_new=True):
    """Build the input of a model named `<task>-<method>-<option>-...`."""
    task, _, *options = model_name.split("-")
    if task == "graphs":
        return build_collection(options, include_new)
    edges = read_input("edges.csv", include_new).select("source", "target", *select_columns(EDGE_COLUMNS, options))
    if "bipartite" in options:
        return nl.Graph.from_edges(edges.with_columns(target="item_" + pl.col("target")), bipartite=True)
    nodes = read_input("nodes.csv", include_new)
    nodes = nodes.select("id", *select_columns(NODE_COLUMNS, options), *select_targets(options))
    features = None
    if "dense" in options:
        features = np.load(INPUT_DIRECTORY / "dense.npy")[: len(nodes)]
    if "sparse" in options:
        features = load_npz(INPUT_DIRECTORY / "sparse.npz")[: len(nodes)]
    if "sparse70" in options:
        features = load_npz(INPUT_DIRECTORY / "sparse.npz")[: len(nodes), :70]
    column_options = {}
    if "named" in options:
        column_options = {name: name for name in ("source", "target", "weight", "relation", "id", "label")}
    if "integers" in options:
        edges = edges.with_columns(pl.col("source", "target").str.strip_prefix("n").cast(pl.Int64))
        nodes = nodes.with_columns(pl.col("id").str.strip_prefix("n").cast(pl.Int64))
    return nl.Graph.from_edges(edges, nodes=nodes, features=features, directed="directed" in options, **column_options)


def compute_outputs(model, model_name):
    """Return the prediction table, with any vectors as additional rows, and the flattened metrics."""
    task = model_name.split("-")[0]
    pairs = [(f"n{index}", f"n{(7 * index + 3) % 30}") for index in range(33)]
    options = {}
    if task == "links":
        prefix = "item_" if "bipartite" in model_name else ""
        options["pairs"] = [(source, prefix + target) for source, target in pairs]
    if task == "relations":
        options["triples"] = [(source, relation, target) for source, target in pairs for relation in "ab"]
    result = model.predict(build_graph(model_name), workers=1, device="cpu", quiet=True, **options)
    if task == "embed":
        return result.to_frame(), {}
    table = result.table.sort(result.table.columns[0], maintain_order=True)
    if result.vectors is not None:
        table = pl.concat([table, result.vectors.to_frame()], how="diagonal")
    # Bootstrap intervals depend on the resampling algorithm, which is not part of the saved format.
    return table, {path: value for path, value in flatten_json(result.metrics).items() if "/interval/" not in path}


def flatten_json(value, path=""):
    """Map the path of each scalar in nested dicts and lists to its value."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    scalars = {}
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        scalars |= flatten_json(child, f"{path}/{key}")
    return scalars


def assert_expected_outputs(model, model_name):
    table, metrics = compute_outputs(model, model_name)
    expected_table = pl.read_csv(MODEL_DIRECTORY / model_name / "expected.csv", schema_overrides=table.schema)
    expected_metrics = json.loads((MODEL_DIRECTORY / model_name / "expected-metrics.json").read_text())
    assert_frame_equal(table, expected_table, abs_tol=TOLERANCE, rel_tol=TOLERANCE)
    assert {key: metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics, abs=METRIC_TOLERANCE)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_predict_released_model_on_extended_graph_matches_expected(model_name):
    assert_expected_outputs(nl.load(MODEL_DIRECTORY / model_name), model_name)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_save_released_model_preserves_predictions(model_name, tmp_path):
    nl.load(MODEL_DIRECTORY / model_name).save(tmp_path / "model")
    assert_expected_outputs(nl.load(tmp_path / "model"), model_name)


def test_fixtures_all_models_contain_every_stored_class():
    keys = set()
    for model_name in MODEL_NAMES:
        for path in flatten_json(json.loads((MODEL_DIRECTORY / model_name / "model.json").read_text())):
            keys.update(path.split("/"))
    assert set(STORED_CLASS_TAGS.split()) <= keys


@pytest.mark.parametrize("graph_name", ["attributed", "collection"])
def test_read_released_graph_file_returns_expected_tables(graph_name):
    graph = nl.read(GRAPH_DIRECTORY / f"{graph_name}.nodeloom")
    tables = {"edges": graph.to_edges(features=True), "nodes": graph.to_nodes(), "graphs": graph.to_graphs()}
    for table_name, table in tables.items():
        expected_path = GRAPH_DIRECTORY / f"{graph_name}-{table_name}.parquet"
        assert (table is not None) == expected_path.exists()
        if table is not None:
            assert_frame_equal(table, pl.read_parquet(expected_path))
    expected_info = json.loads((GRAPH_DIRECTORY / f"{graph_name}-info.json").read_text())
    actual_info = {key: value for key, value in nl.info(graph).items() if key in expected_info}
    assert flatten_json(actual_info) == pytest.approx(flatten_json(expected_info))


@pytest.mark.parametrize(
    ("graph_name", "model_name"),
    [
        ("attributed", "classify-gat-classes-table-dense-weighted-typed-edgefeatures-directed-named"),
        ("collection", "graphs-rgcn-multilabel-table-weighted-typed-edgefeatures"),
    ],
)
def test_predict_released_graph_file_matches_graph_from_tables(graph_name, model_name):
    model = nl.load(MODEL_DIRECTORY / model_name)
    actual = model.predict(nl.read(GRAPH_DIRECTORY / f"{graph_name}.nodeloom"), workers=1, device="cpu", quiet=True)
    expected = model.predict(build_graph(model_name), workers=1, device="cpu", quiet=True)
    assert_frame_equal(actual.table, expected.table)


@pytest.mark.parametrize("model_name", ["classify-auto-classes", "graphs-auto-classes-table-split"])
def test_predict_released_model_probabilities_agree_with_its_predictions(model_name):
    table = nl.predict(MODEL_DIRECTORY / model_name, build_graph(model_name), probabilities=True, quiet=True).table
    expected = pl.read_csv(MODEL_DIRECTORY / model_name / "expected.csv", infer_schema=False)
    assert table.sort(table.columns[0])["prediction"].to_list() == expected["prediction"][: len(table)].to_list()
    for row in table.iter_rows(named=True):
        probabilities = [value for name, value in row.items() if name.startswith("probability_")]
        assert sum(probabilities) == pytest.approx(1)
        assert row[f"probability_{row['prediction']}"] == max(probabilities)
        assert row["confidence"] == pytest.approx(max(probabilities), abs=1e-4)
