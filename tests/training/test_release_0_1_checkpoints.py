"""Version 1 checkpoints saved by release 0.1.0 must resume. Migrate, never regenerate.

Those in models/checkpoints were interrupted two thirds of the way through. Those in models/0.1.0/checkpoints are
complete, and have the stages whose order or shapes have changed since. `<job>.npy` holds that release's output.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from scipy.sparse import csr_array

import nodeloom as nl
from nodeloom.training import checkpoint_migration, torch_trainer

pytestmark = pytest.mark.usefixtures("use_released_calibration")
INTERRUPTED_DIRECTORY = Path(__file__).parents[1] / "models/checkpoints"
COMPLETE_DIRECTORY = Path(__file__).parents[1] / "models/0.1.0/checkpoints"
WALK_OPTIONS = {"dimensions": 16, "num_walks": 10, "walk_length": 20}
GNN_OPTIONS = {"dimensions": 8, "hidden": 8, "epochs": 6, "featureless": "structural"}
INTERRUPTED_JOBS = {  # the task, the method, the node count and the worker count
    "deepwalk": (nl.embed, nl.DeepWalk(**WALK_OPTIONS), 520, 2),
    "node2vec": (nl.embed, nl.Node2Vec(**WALK_OPTIONS, q=2), 520, 2),
    "line": (nl.embed, nl.LINE(dimensions=32, epochs=40), 60, 1),
    "sdne": (nl.embed, nl.SDNE(dimensions=8, hidden=8, epochs=9), 60, 1),
    "gat": (nl.embed, nl.GAT(**GNN_OPTIONS), 60, 1),
    "sage": (nl.embed, nl.GraphSAGE(**GNN_OPTIONS, batch_size=100, fanout=3), 60, 1),
    "complex": (nl.relations, nl.ComplEx(dimensions=8, epochs=6), 60, 1),
    "rgcn": (nl.relations, nl.RGCN(dimensions=8, hidden=4, epochs=6), 60, 1),
}
SMALL = {"hidden": 2, "epochs": 4}
COMPLETE_JOBS = {  # the task, the method and the arguments of `build_graph`
    "input-order": (nl.embed, nl.GCN(dimensions=4, **SMALL), {}),
    "input-order-refit": (nl.classify, nl.GCN(**SMALL), {"node_columns": ["id", "label"]}),
    "unused-columns": (nl.embed, nl.GraphSAGE(dimensions=4, **SMALL), {"has_features": True}),
    "inactive-rows": (nl.embed, nl.RGCN(dimensions=4, **SMALL), {"relations": "abcd"}),
    "columns-and-rows": (nl.embed, nl.RGCN(dimensions=4, **SMALL), {"has_features": True, "relations": "abcd"}),
    "extra-fold": (nl.links, nl.LINE(dimensions=4, epochs=2), {"node_count": 120}),
}


def build_graph(node_count=40, relations="", node_columns=("id",), has_features=False):
    """Build a chain of communities of 20 nodes. The features use one column in 20."""
    edges = [(u, u // 20 * 20 + (u + step) % 20) for u in range(node_count) for step in (1, 3, 8)]
    edges += [(u, u + 20) for u in range(0, node_count - 20, 10)]
    table = pl.DataFrame(edges, ["source", "target"], orient="row")
    if relations:
        table = table.with_columns(relation=pl.Series([relations[(u + v) % len(relations)] for u, v in edges]))
    if not node_columns:
        return nl.Graph.from_edges(table)
    indices = np.arange(node_count)
    nodes = pl.DataFrame({"id": indices, "label": [f"c{index // 20}" for index in indices]}).select(node_columns)
    features = (
        csr_array((np.ones(node_count), (indices, 7 * (indices // 4) + 3)), (node_count, 200)) if has_features else None
    )
    return nl.Graph.from_edges(table, nodes=nodes, features=features)


def list_old_files(directory):
    return sorted(path.name for path in directory.glob("stage-[0-9]*"))


@pytest.mark.parametrize("name", INTERRUPTED_JOBS)
def test_resume_interrupted_named_method_reads_every_array_and_matches_old_result(name, tmp_path, monkeypatch):
    directory = shutil.copytree(INTERRUPTED_DIRECTORY / name, tmp_path / name)
    saved = {path.name: load_file(path) for path in directory.glob("stage-*")}
    resumed = {}

    def read_stage_file(path, arrays, *options, read=checkpoint_migration.read_stage_file):
        progress = read(path, arrays, *options)
        resumed[path.name] = {key: array.copy() for key, array in arrays.items()}
        return progress

    monkeypatch.setattr(checkpoint_migration, "read_stage_file", read_stage_file)
    task, method, node_count, workers = INTERRUPTED_JOBS[name]
    graph = build_graph(node_count, "ab" if task is nl.relations else "", node_columns=())
    result = task(graph, method, seed=3, workers=workers, quiet=True, checkpoint=directory)
    np.testing.assert_equal(resumed, saved)
    assert not list_old_files(directory)
    actual = np.asarray(result if task is nl.embed else result.vectors)
    expected = np.load(INTERRUPTED_DIRECTORY / f"{name}.npy").astype(np.float32)
    # The remaining steps use today's learning rates and stopping rules, so the results are only close.
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", COMPLETE_JOBS)
def test_resume_complete_named_method_trains_nothing_and_returns_old_result(name, tmp_path, monkeypatch):
    monkeypatch.delattr(torch_trainer.Adam, "step")
    directory = shutil.copytree(COMPLETE_DIRECTORY / name, tmp_path / name)
    task, method, options = COMPLETE_JOBS[name]
    for _ in range(2):  # the second run reads the converted files
        result = task(build_graph(**options), method, seed=3, workers=1, quiet=True, checkpoint=directory)
        if task is nl.links:
            actual = result.model.list_embedders()[0].table
        else:
            actual = np.asarray(result) if task is nl.embed else result.table["confidence"].to_numpy()
        np.testing.assert_allclose(actual, np.load(COMPLETE_DIRECTORY / f"{name}.npy"), atol=1e-3)
        assert not any("checkpoint" in warning for warning in result.warnings)
    assert list_old_files(directory) == (["stage-5.safetensors", "stage-6.safetensors"] if task is nl.links else [])
    manifest = json.loads((directory / "checkpoint.json").read_text())
    assert (manifest["version"], manifest["migrated_from"]) == (3, 1)


def test_resume_changed_auto_stage_restarts_with_notice_and_keeps_file(tmp_path):
    directory = shutil.copytree(INTERRUPTED_DIRECTORY / "auto", tmp_path / "auto")
    content = (directory / "stage-1.safetensors").read_bytes()
    graph = build_graph(60, node_columns=())
    actual, expected = (
        nl.embed(graph, nl.Auto(dimensions=16, effort="high"), seed=3, workers=1, quiet=True, checkpoint=checkpoint)
        for checkpoint in (directory, None)
    )
    assert actual.vectors.tobytes() == expected.vectors.tobytes()
    (warning,) = actual.warnings
    assert "skip-gram stage is now trained differently" in warning
    assert (directory / "stage-1.safetensors").read_bytes() == content
