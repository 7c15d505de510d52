"""Version 2 checkpoints saved by release 0.2.0 must resume. Migrate, never regenerate.

Release 0.2.0 ran each job, saving at every opportunity, until it was interrupted in its last stage; `<job>.npz` holds
its outputs for an uninterrupted run and for a run resumed after `perturb_stage`, which a seeded restart from scratch
cannot reproduce. Large stage files were quantized, given a new checksum and compressed as `.xz`, so the comparison
with the uninterrupted run omits them and trains those stages again.
"""

import json
import lzma
import shutil
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars import selectors
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nodeloom as nl

pytestmark = pytest.mark.usefixtures("use_released_calibration")
INPUT_DIRECTORY = Path(__file__).parents[1] / "models/0.2.0/inputs"
CHECKPOINT_DIRECTORY = Path(__file__).parents[1] / "models/0.2.0/checkpoints"
MAX_COMPARED_ROWS = 40
TOLERANCE = 0.01  # the relative error that the floating-point rounding of another CPU may cause


def read_input(file_name):
    return pl.read_csv(INPUT_DIRECTORY / file_name)


def build_plain_graph():
    return nl.Graph.from_edges(read_input("edges.csv").select("source", "target"))


def build_large_graph():
    """Build a chain of 26 communities of 20 nodes, which is large enough for two worker threads."""
    edges = [(node, node // 20 * 20 + (node + step) % 20) for node in range(520) for step in (1, 3, 8)]
    edges += [(node, node + 20) for node in range(0, 500, 10)]
    return nl.Graph.from_edges(edges)


def build_labeled_graph(*columns, target="regression", features_file=None):
    role = "target" if target == "regression" else "label"
    return nl.Graph.from_edges(
        read_input("edges.csv").select("source", "target", "weight"),
        nodes=read_input("nodes.csv").select("id", pl.col(target).alias(role), *columns),
        features=np.load(INPUT_DIRECTORY / features_file) if features_file else None,
    )


def read_attributed_graph():
    return nl.read(INPUT_DIRECTORY.parent / "graphs/attributed.nodeloom")


def build_triples():
    """Return training triples and 60 validation triples, enough for `auto` to compare hyperparameters."""
    triples = [
        (f"e{node}", f"r{step % 3}", f"e{node // 10 * 10 + (node + step) % 10}")
        for node in range(40)
        for step in (1, 2, 3, 4, 5, 7, 9)
    ]
    order = np.arange(len(triples)) * 37 % len(triples)
    return [triples[index] for index in order[60:]], [triples[index] for index in order[:60]]


def build_knowledge_graph():
    table = pl.DataFrame(build_triples()[0], ["source", "relation", "target"], orient="row")
    return nl.Graph.from_edges(table, directed=True)


def build_collection(*columns):
    return nl.Graph.from_edges(
        read_input("collection-edges.csv").select("source", "target"),
        nodes=read_input("collection-nodes.csv").drop("is_new"),
        graphs=read_input("collection-graphs.csv").select("graph", pl.col("regression").alias("target"), *columns),
    )


WALK_OPTIONS = {"dimensions": 16, "num_walks": 10, "walk_length": 20}
GNN_OPTIONS = {"hidden": 8, "epochs": 6}
PAIRS = [(f"n{index}", f"n{(7 * index + 3) % 30}") for index in range(30)]

# The graph builder, the method and further options of each job, which is named `<task>-<method>[-<variant>]`.
JOBS = {
    "embed-deepwalk": (build_plain_graph, nl.DeepWalk(**WALK_OPTIONS), {}),
    "embed-node2vec": (build_plain_graph, nl.Node2Vec(**WALK_OPTIONS, p=0.5, q=2), {}),
    "embed-node2vec-two-workers": (build_large_graph, nl.Node2Vec(**WALK_OPTIONS, q=2), {"workers": 2}),
    "embed-node2vec-padded": (build_plain_graph, nl.Node2Vec(dimensions=21, num_walks=10, walk_length=20), {}),
    "embed-line": (build_plain_graph, nl.LINE(dimensions=16, epochs=40), {}),
    "embed-sdne": (build_plain_graph, nl.SDNE(dimensions=8, hidden=8, epochs=9), {}),
    "embed-sage-minibatch": (
        build_plain_graph,
        nl.GraphSAGE(**GNN_OPTIONS, dimensions=8, featureless="structural", batch_size=30, fanout=3),
        {},
    ),
    "embed-gat": (read_attributed_graph, nl.GAT(**GNN_OPTIONS, dimensions=8, heads=2), {}),
    "embed-auto": (build_plain_graph, nl.Auto(dimensions=16), {}),
    "classify-gcn-featureless": (build_labeled_graph, nl.GCN(hidden=4, epochs=9), {}),
    "classify-node2vec": (
        partial(build_labeled_graph, "split", features_file="dense.npy"),
        nl.Node2Vec(**WALK_OPTIONS),
        {},
    ),
    "links-node2vec": (build_plain_graph, nl.Node2Vec(**WALK_OPTIONS), {"pairs": PAIRS}),
    "relations-complex": (build_knowledge_graph, nl.ComplEx(dimensions=8, epochs=6), {}),
    "relations-rgcn": (build_knowledge_graph, nl.RGCN(dimensions=8, hidden=4, epochs=6), {}),
    "relations-auto": (build_knowledge_graph, nl.Auto(dimensions=8), {"valid": build_triples()[1]}),
    "graphs-gcn": (build_collection, nl.GCN(**GNN_OPTIONS, dimensions=4), {"folds": 2}),
    "graphs-auto": (partial(build_collection, "split"), nl.Auto(dimensions=4), {}),
}
STAGES = sorted(
    (name, path.name.split(".")[0]) for name in JOBS for path in (CHECKPOINT_DIRECTORY / name).glob("stage-*")
)


def run_job(job_name, checkpoint_directory):
    """Run the job and return its output as a numeric array."""
    task = job_name.split("-")[0]
    build_graph, method, options = JOBS[job_name]
    options = {"seed": 3, "workers": 1, "device": "cpu", "quiet": True} | options
    result = getattr(nl, task)(build_graph(), method, checkpoint=checkpoint_directory, **options)
    if task in ("embed", "relations"):
        vectors = np.asarray(result if task == "embed" else result.vectors)
        vectors = vectors[:: -(-len(vectors) // MAX_COMPARED_ROWS)]
        # Principal axes are sensitive to rounding, whereas inner products are invariant under rotation.
        return vectors @ vectors.T if job_name == "embed-auto" else vectors
    if task == "links":
        scores = result.table["score"].to_numpy()
        log_scores = np.log(scores[scores < 1])  # existing edges score exactly 1
        return log_scores - log_scores.mean()
    # Predicted classes are omitted, since rounding can change them at a tie.
    return result.table.select(selectors.float()).to_numpy()


def perturb_stage(path):
    """Scale the float32 entries of a stage file by periodic factors, and update the checksum (see docs/saved.md)."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = {name: array.copy() for name, array in load_file(path).items()}
    checksum = zlib.crc32(metadata["facts"].encode())
    for name in sorted(arrays):
        array = arrays[name]
        if array.dtype == np.float32 and array.size > 1:  # excludes step counters and random generator states
            factors = np.resize([-1.5, 0.5, 1.5, -0.5, 1.0, -1.0, 2.0], array.shape)
            array *= factors if array.min() < 0 else np.abs(factors)  # second moments must remain non-negative
        checksum = zlib.crc32(array.tobytes(), checksum)
    save_file(arrays, path, metadata | {"checksum": f"{checksum:08x}"})


def copy_checkpoint(job_name, output_directory, include_quantized=True):
    checkpoint_directory = shutil.copytree(CHECKPOINT_DIRECTORY / job_name, output_directory / job_name)
    for path in sorted(checkpoint_directory.glob("*.xz")):
        if include_quantized:
            path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    return checkpoint_directory


def load_expected(job_name, key):
    with np.load(CHECKPOINT_DIRECTORY / f"{job_name}.npz") as file:
        return file[key]


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("job_name", JOBS)
def test_resume_interrupted_checkpoint_matches_uninterrupted_run(job_name, tmp_path):
    actual = run_job(job_name, copy_checkpoint(job_name, tmp_path, include_quantized=False))
    assert compute_relative_error(actual, load_expected(job_name, "uninterrupted")) < TOLERANCE


@pytest.mark.parametrize("job_name", JOBS)
def test_resume_perturbed_checkpoint_continues_from_saved_arrays(job_name, tmp_path):
    checkpoint_directory = copy_checkpoint(job_name, tmp_path)
    for path in sorted(checkpoint_directory.glob("stage-*.safetensors")):
        perturb_stage(path)
    actual = run_job(job_name, checkpoint_directory)
    assert compute_relative_error(actual, load_expected(job_name, "perturbed")) < TOLERANCE


def test_resume_classify_auto_reuses_its_walks_and_retrains_its_networks(tmp_path):
    directory = copy_checkpoint("classify-auto", tmp_path)
    graph = build_labeled_graph("age", "split", target="classes")
    result = nl.classify(graph, checkpoint=directory, seed=3, workers=1, device="cpu", quiet=True)
    assert sorted(path.stem for path in directory.glob("stage-[0-9]*")) == [f"stage-{index}" for index in range(2, 6)]
    assert any("node-mlp stage is now trained differently" in warning for warning in result.warnings)


@pytest.mark.parametrize(("job_name", "stage_name"), STAGES)
def test_resume_corrupt_stage_raises_input_error(job_name, stage_name, tmp_path):
    """Every stage must be read, including those of model selection, whose arrays may not affect the output."""
    checkpoint_directory = copy_checkpoint(job_name, tmp_path)
    path = checkpoint_directory / f"{stage_name}.safetensors"
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(nl.InputError, match=path.name):
        run_job(job_name, checkpoint_directory)


@pytest.mark.parametrize("job_name", JOBS)
def test_fixtures_version_2_checkpoint_distinguishes_resume_from_restart(job_name):
    index = json.loads((CHECKPOINT_DIRECTORY / job_name / "checkpoint.json").read_text())
    assert index["version"] == 2
    restart_error = compute_relative_error(
        load_expected(job_name, "uninterrupted"), load_expected(job_name, "perturbed")
    )
    assert restart_error > 2 * TOLERANCE
