"""GNNs with Ray Train, on a real cluster of two nodes."""

import pickle
import time
from queue import SimpleQueue

import numpy as np
import polars as pl
import psutil
import pytest

import nodeloom as nl
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.events import TrainingCurve
from nodeloom.tables import matrix

pytest.importorskip("ray")
import ray

from nodeloom.distributed import connection, gnn, gnn_worker

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")  # Ray Train uses old parts of Ray
RUN_OPTIONS = {"seed": 0, "quiet": True}


@pytest.fixture(scope="module")
def graph(planted):
    """With 101 training nodes, so that the workers' shards differ in size."""
    edges = planted[0].to_edges()
    labels = planted[1]
    split = np.where(np.arange(800) % 8 == 0, "train", np.where(np.arange(800) % 8 == 1, "val", "test"))
    split[2] = "train"
    features = np.eye(8)[labels] + np.random.default_rng(0).normal(size=(800, 8))
    nodes = pl.DataFrame({"id": range(800), "label": labels.astype(str), "split": split})
    return nl.Graph.from_edges(edges, nodes=nodes, features=features)


def test_classify_on_cluster_with_killed_worker_matches_single_machine(graph, ray_address, tmp_path, monkeypatch):
    """Without dropout or neighbor sampling, training is deterministic."""
    method = nl.GraphSAGE(dropout=0, fanout=999, hidden=8, epochs=300, patience=300, learning_rate=0.002)
    epochs = []
    kill_indices = []
    get = gnn.MessageQueue.get

    def get_and_kill_worker(queue, timeout):
        message = get(queue, timeout=timeout)
        if isinstance(message, gnn.ProgressMessage):
            epochs.append(message.epoch_count)
        if not kill_indices and any(tmp_path.glob("stage-*.safetensors")):
            descendants = psutil.Process().children(recursive=True)
            next(process for process in descendants if "RayTrainWorker" in "".join(process.cmdline())).kill()
            kill_indices.append(len(epochs))
        return message

    monkeypatch.setattr(gnn.MessageQueue, "get", get_and_kill_worker)
    distributed = nl.classify(graph, method, ray=ray_address, checkpoint=tmp_path, **RUN_OPTIONS)
    local = nl.classify(graph, method, **RUN_OPTIONS)
    assert min(epochs[kill_indices[0] :]) > 0  # it resumed from the checkpoint
    (actual,) = distributed.log.get_events(TrainingCurve)
    (expected,) = local.log.get_events(TrainingCurve)
    assert actual.losses == pytest.approx(expected.losses, rel=0.02)
    assert actual.errors[:20] == pytest.approx(expected.errors[:20], rel=1e-4)
    assert (distributed.table["prediction"] == local.table["prediction"]).mean() > 0.99
    assert distributed.model.predict(graph, **RUN_OPTIONS).table.equals(distributed.table)


def test_embed_on_cluster_recovers_communities(graph, planted, ray_address):
    vectors = nl.embed(graph, nl.GraphSAGE(dimensions=16, epochs=15, batch_size=399), ray=ray_address, **RUN_OPTIONS)
    nearest = vectors.nearest(range(800), top=1)["neighbour"].to_numpy()
    assert np.mean(planted[1][nearest] == planted[1]) > 0.7
    assert "with 15,10 neighbors" in vectors.account


def test_worker_with_missing_feature_file_reports_it_to_the_driver(graph, tmp_path, monkeypatch):
    """In this process, since starting Ray Train takes half a minute."""
    monkeypatch.setattr(matrix, "LARGE_MATRIX_SIZE", 1000)
    np.save(path := tmp_path / "features.npy", graph.node_data.matrix)
    mapped = nl.Graph.from_edges(graph.to_edges(), nodes=graph.to_nodes(), features=np.load(path, mmap_mode="r"))
    job = pickle.dumps(mapped.node_data.feature_matrix)
    path.unlink()
    monkeypatch.setattr(ray, "get", lambda reference: reference)
    monkeypatch.setattr(gnn_worker, "RayDataParallelGroup", lambda queue: None)
    monkeypatch.setattr(gnn_worker, "send_heartbeats", lambda queue: None)
    queue = SimpleQueue()
    gnn_worker.run_worker(job, queue, None, RunContext())
    with pytest.raises(nl.InputError, match=r"^Cannot read the features in .*features\.npy"):
        gnn.wait_for_result(iter([queue.get_nowait()]), None)


def wait_for_free_cpus(count):
    deadline = time.monotonic() + 90
    while ray.available_resources().get("CPU", 0) != count:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_classify_on_cluster_after_interrupt_frees_cpus(graph, ray_address, monkeypatch):
    def interrupt(messages, _):
        next(messages)
        assert not ray.available_resources().get("CPU")
        raise KeyboardInterrupt

    monkeypatch.setattr(gnn, "wait_for_result", interrupt)
    with connection.connect_to_cluster(ray_address, None):
        with pytest.raises(KeyboardInterrupt):
            nl.classify(graph, nl.GraphSAGE(epochs=10**5, patience=10**5), ray=ray_address, **RUN_OPTIONS)
        wait_for_free_cpus(2)


@pytest.mark.parametrize("method", ["sage", "node2vec"])
def test_embed_on_full_cluster_times_out(graph, ray_address, method, monkeypatch, capsys):
    monkeypatch.setattr(connection, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 2.5)
    with connection.connect_to_cluster(ray_address, None):
        ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
        with pytest.raises(nl.InputError, match="2 workers of 1 CPUs"):
            nl.embed(graph, method, ray=ray_address, seed=0)
    assert capsys.readouterr().err.count("Waiting for the cluster") == 1
