"""A run that is interrupted anywhere and run again ends with the bytes of an uninterrupted one."""

import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

import nodeloom as nl
from nodeloom.runtime.context import RunContext
from nodeloom.tables.matrix import FeatureMatrix
from nodeloom.tables.table import Table
from nodeloom.training import checkpoint, stage_file
from nodeloom.training.checkpoint import CheckpointStore
from nodeloom.training.hashing import StageIdentity, hash_content

RUN_OPTIONS = {"seed": 3, "workers": 2, "quiet": True}
WALK_OPTIONS = {"dimensions": 16, "num_walks": 3, "walk_length": 10}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def graph(planted):
    labels = [str(label) if index % 4 == 0 else None for index, label in enumerate(planted[1])]
    return nl.Graph.from_edges(planted[0].to_edges(), nodes=pl.DataFrame({"id": range(800), "label": labels}))


@pytest.fixture
def saves(monkeypatch):
    """Save at every opportunity, and raise `Killed` after the saves whose numbers are in `kill_after`."""
    saves = SimpleNamespace(count=0, kill_after=())

    def write_stage_file(*arguments):
        stage_file.write_stage_file(*arguments)
        saves.count += 1
        if saves.count in saves.kill_after:
            raise Killed

    monkeypatch.setattr(checkpoint, "write_stage_file", write_stage_file)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(checkpoint.Stage, "is_save_due", lambda self, last=False: self.path is not None)
    monkeypatch.setattr("nodeloom.estimators.link_prediction.MAX_WALKS_PER_NODE", 3)
    monkeypatch.setattr("nodeloom.estimators.link_prediction.MAX_FOLD_NODE_COUNT", 1)
    return saves


def run_relations(graph, method, **options):
    triples = graph.to_edges().with_columns(relation=(pl.col("target") % 2).cast(str))
    return nl.relations(nl.Graph.from_edges(triples), method, **options)


def serialize(output):
    return output.vectors.tobytes() if isinstance(output, nl.Embedding) else output.table.write_csv()


@pytest.mark.parametrize(
    ("task", "method"),
    [
        (nl.embed, nl.DeepWalk(**WALK_OPTIONS)),
        (nl.embed, nl.Node2Vec(**WALK_OPTIONS, epochs=2, q=2)),
        (nl.embed, nl.LINE(dimensions=16, epochs=8)),
        (nl.embed, nl.SDNE(dimensions=8, hidden=8, epochs=12, batch_size=300)),
        (nl.embed, nl.GraphSAGE(dimensions=8, epochs=4, batch_size=200, featureless="structural")),
        (nl.classify, nl.GAT(epochs=12)),
        (nl.classify, nl.GraphSAGE(epochs=5, fanout=3, batch_size=40, update="gru", featureless="structural")),
        (nl.classify, nl.Auto()),
        (nl.links, nl.Auto(dimensions=16, effort="high")),
        (run_relations, nl.ComplEx(dimensions=8, epochs=5, negatives=50)),
        (run_relations, nl.RGCN(dimensions=8, hidden=4, epochs=3, batch_size=2000)),
        (nl.communities, nl.Node2Vec(**WALK_OPTIONS)),
        (nl.anomalies, nl.Node2Vec(**WALK_OPTIONS)),
    ],
    ids=lambda value: getattr(value, "name", None) or value.__name__,
)
def test_task_resumed_after_kills_is_identical_and_repeats_no_training(task, method, graph, saves, tmp_path):
    expected = serialize(task(graph, method, checkpoint=tmp_path / "complete", **RUN_OPTIONS))
    save_count = saves.count
    assert save_count >= 4
    saves.count = 0
    saves.kill_after = sorted({save_count // 3 + 1, 2 * save_count // 3 + 1, save_count})
    for _ in saves.kill_after:
        with pytest.raises(Killed):
            task(graph, method, checkpoint=tmp_path / "interrupted", **RUN_OPTIONS)
    assert serialize(task(graph, method, checkpoint=tmp_path / "interrupted", **RUN_OPTIONS)) == expected
    assert saves.count == save_count
    if not isinstance(method, nl.Auto):
        assert serialize(task(graph, method, **RUN_OPTIONS)) == expected


def test_embed_without_seed_resumes_with_drawn_seed(graph, saves, tmp_path):
    method = nl.Node2Vec(**WALK_OPTIONS)
    saves.kill_after = [5]
    with pytest.raises(Killed):
        nl.embed(graph, method, checkpoint=tmp_path, quiet=True)
    resumed = nl.embed(graph, method, checkpoint=tmp_path, quiet=True)
    seed = json.loads((tmp_path / "checkpoint.json").read_text())["seed"]
    assert serialize(resumed) == serialize(nl.embed(graph, method, seed=seed, quiet=True))


def test_embed_with_unaligned_dimensions_saves_no_padding(graph, saves, tmp_path):
    nl.embed(graph, nl.Node2Vec(**WALK_OPTIONS | {"dimensions": 5}), checkpoint=tmp_path, **RUN_OPTIONS)
    (path,) = tmp_path.glob("stage-skip-gram-*.safetensors")
    assert [array.shape for array in load_file(path).values()] == [(800, 5)] * 2


@pytest.mark.parametrize("alignments", [(32, 64), (64, 32)])
@pytest.mark.parametrize(
    "method",
    [nl.DeepWalk(**WALK_OPTIONS | {"dimensions": 200}), nl.LINE(dimensions=200, order="second", epochs=2)],
    ids=["deepwalk", "line"],
)
def test_embed_resumes_under_another_simd_width(method, alignments, graph, saves, tmp_path, monkeypatch):
    """Every processor's kernels accept both alignments, which pad 200 columns to 224 and 256."""
    monkeypatch.setattr("nodeloom.embeddings.tables.WIDTH_ALIGNMENT", alignments[0])
    expected = nl.embed(graph, method, **RUN_OPTIONS)
    saves.kill_after = [10]
    with pytest.raises(Killed):
        nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)
    monkeypatch.setattr("nodeloom.embeddings.tables.WIDTH_ALIGNMENT", alignments[1])
    assert serialize(nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)) == serialize(expected)


def test_embed_without_workers_resumes_on_machine_with_other_core_count(graph, saves, tmp_path, monkeypatch):
    method = nl.Node2Vec(**WALK_OPTIONS)
    saves.kill_after = [5]
    monkeypatch.setattr("nodeloom.runtime.context.count_cores", lambda: 2)
    with pytest.raises(Killed):
        nl.embed(graph, method, seed=3, checkpoint=tmp_path, quiet=True)
    monkeypatch.setattr("nodeloom.runtime.context.count_cores", lambda: 1)
    resumed = nl.embed(graph, method, seed=3, checkpoint=tmp_path, quiet=True)
    assert serialize(resumed) == serialize(nl.embed(graph, method, **RUN_OPTIONS))


def test_open_stage_in_another_order_finds_files_by_identity(tmp_path):
    def list_paths(identities):
        store = CheckpointStore(tmp_path)
        return [store.open_stage(identity, {}, RunContext()).path for identity in identities]

    first = StageIdentity("mlp", {"epochs": 3}, (np.arange(4),))
    identities = [first, replace(first, name="grand"), replace(first, settings={"epochs": 4})]
    identities += [replace(first, inputs=(np.arange(1, 5),)), replace(first, features=("pca",))]
    assert list_paths(identities) == list_paths(identities[::-1])[::-1]
    assert len(set(list_paths([*identities, first]))) == 6


def test_read_stage_file_in_chunks_fills_strided_view(tmp_path, monkeypatch):
    monkeypatch.setattr(stage_file, "CHUNK_ELEMENT_COUNT", 10)
    table = np.arange(88, dtype=np.float32).reshape(11, 8)
    stage_file.write_stage_file(tmp_path / "stage", {"table": table[:, :3]}, {"done": 1})
    restored = np.zeros_like(table)
    assert stage_file.read_stage_file(tmp_path / "stage", {"table": restored[:, :3]}) == {"done": 1}
    np.testing.assert_array_equal(restored, table * (np.arange(8) < 3))


def test_task_with_other_job_or_damaged_checkpoint_raises_input_error(graph, saves, tmp_path):
    method = nl.Node2Vec(**WALK_OPTIONS)
    edges = graph.to_edges()
    nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    relabeled = pl.DataFrame({"id": range(800), "label": "x"})
    for task, other_graph, other_method, options, message in [
        (nl.embed, graph, nl.Node2Vec(**WALK_OPTIONS, p=2), {}, "`p` was 1.0, and is now 2.0"),
        (nl.embed, graph, method, {"seed": 4}, "`seed` was 3"),
        (nl.embed, graph, method, {"workers": 1}, "`workers` was 2"),
        (nl.anomalies, graph, method, {}, "a run of embed"),
        (nl.embed, nl.Graph.from_edges(edges[1:], nodes=range(800)), method, {}, "other data"),
        (nl.embed, nl.Graph.from_edges(edges, nodes=relabeled), method, {}, "other data"),
    ]:
        with pytest.raises(nl.InputError, match=message):
            task(other_graph, other_method, checkpoint=tmp_path, **RUN_OPTIONS | options)
    assert contents == {path: path.read_bytes() for path in tmp_path.iterdir()}

    (path,) = tmp_path.glob("stage-*")
    for damaged in contents[path][:-9], contents[path][:-9] + b"123456789":
        path.write_bytes(damaged)
        with pytest.raises(nl.InputError, match=f"{path.name} is damaged"):
            nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(nl.InputError, match=r"holds thesis\.txt"):
        nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)


def test_embed_with_invalid_option_leaves_directory_empty(graph, tmp_path):
    with pytest.raises(nl.InputError, match="`readout`"):
        nl.embed(graph, nl.GCN(readout="max"), checkpoint=tmp_path, **RUN_OPTIONS)
    assert not list(tmp_path.iterdir())


def test_save_if_due_with_slow_saves_keeps_to_time_fraction(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0.0, save_seconds=0.0)

    def write_stage_file(*_):
        clock.seconds += 0.5
        clock.save_seconds += 0.5

    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr(checkpoint, "write_stage_file", write_stage_file)
    stage = checkpoint.Stage({"table": np.zeros(4)}, tmp_path / "stage")
    for done in range(10_000):
        clock.seconds += 0.1
        stage.save_if_due(done=done)
    assert 0.03 < clock.save_seconds / clock.seconds < 0.05


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
def test_embed_after_sigkill_during_save_resumes_identically(graph, tmp_path):
    graph.to_edges().write_csv(tmp_path / "edges.csv")
    script = (
        "import nodeloom as nl, nodeloom.training.checkpoint as c;"
        "c.MIN_SAVE_INTERVAL_SECONDS = 0; c.MAX_SAVE_TIME_FRACTION = 100;"  # so that most kills interrupt a save
        "nl.embed(nl.read('edges.csv'), 'node2vec', seed=3, workers=2, checkpoint='checkpoint').save('vectors.npz')"
    )

    def list_save_times():
        return [path.stat().st_mtime_ns for path in tmp_path.glob("checkpoint/stage-*.safetensors")]

    for _ in range(2):
        save_times = list_save_times()
        with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and list_save_times() == save_times:
                time.sleep(0.002)
            time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    expected = nl.embed(nl.read(tmp_path / "edges.csv"), "node2vec", **RUN_OPTIONS)
    assert serialize(nl.Embedding.load(tmp_path / "vectors.npz")) == serialize(expected)
    assert sorted(path.suffix for path in (tmp_path / "checkpoint").iterdir()) == [".json", ".safetensors"]


def test_relations_with_explicit_default_value_is_another_job(tmp_path):
    edges = nl.Graph.from_edges([(0, 1), (1, 2), (2, 0)]).to_edges()
    graph = nl.Graph.from_edges(edges.with_columns(relation=pl.lit("r")))
    nl.relations(graph, nl.Auto(), checkpoint=tmp_path, **RUN_OPTIONS)
    with pytest.raises(nl.InputError, match=r'list of explicit options was \[\], and is now \["dimensions"\]'):
        nl.relations(graph, nl.Auto(dimensions=128), checkpoint=tmp_path, **RUN_OPTIONS)


def test_hash_content_of_same_cells_with_other_meaning_differs():
    values = np.eye(2)
    table = Table("nodes", [pl.Series("size", ["1,234"])])
    reordered = FeatureMatrix("x", values, np.array([1, 0], np.int32))
    assert hash_content(FeatureMatrix("x", values)) != hash_content(reordered)
    assert hash_content(table) != hash_content(replace(table, decimal_comma=True))


def test_hash_content_of_column_major_matrix_makes_no_full_copy():
    values = np.arange(2**24, dtype=np.uint8).reshape(2**10, -1).T  # as pandas returns it
    tracemalloc.start()
    actual = hash_content(values)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < values.nbytes / 2
    assert actual == hash_content(values.tobytes())


def test_embed_with_leftover_temporary_files_removes_them(graph, saves, tmp_path):
    method = nl.Node2Vec(**WALK_OPTIONS)
    temporary_path = tmp_path / ".tmpAb12Cd"  # as the safetensors library named those of older versions
    temporary_path.touch()
    with pytest.raises(nl.InputError, match="lost its"):
        nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)
    temporary_path.unlink()  # it must still exist, since the directory was not a checkpoint
    nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)
    expected = sorted(tmp_path.iterdir())
    for name in temporary_path.name, "stage-1.tmp", "stage-skip-gram-0123.tmp", ".nodeloom-0123456789ab.tmp":
        (tmp_path / name).touch()
    nl.embed(graph, method, checkpoint=tmp_path, **RUN_OPTIONS)
    assert sorted(tmp_path.iterdir()) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="has no named pipes")
def test_relations_with_validation_pipe_raises_input_error(graph, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for valid in "-", tmp_path / "pipe":
        with pytest.raises(nl.InputError, match="`valid` must be a file"):
            run_relations(graph, "complex", valid=valid, checkpoint=tmp_path / "checkpoint", **RUN_OPTIONS)
