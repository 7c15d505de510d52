"""`--device` is checked by every entry point, before anything is read or trained."""

import json

import pytest
import torch

import nodeloom as nl
from nodeloom.cli import run

TASKS = ["walks", "embed", "classify", "links", "relations", "graphs", "communities", "anomalies"]
MISSING_DEVICE = "cuda:99"
RING = [(node, (node + 1) % 9) for node in range(9)]


@pytest.fixture(scope="module")
def graph():
    return nl.Graph.from_edges(RING)


@pytest.mark.parametrize("task", TASKS)
def test_task_with_missing_device_raises_input_error(task, graph, capsys):
    with pytest.raises(nl.InputError, match=f'Cannot use `device="{MISSING_DEVICE}"`'):
        getattr(nl, task)(graph, device=MISSING_DEVICE)
    assert run([task, "absent.csv", "--device", MISSING_DEVICE]) == 2
    assert f"Cannot use --device {MISSING_DEVICE}" in capsys.readouterr().err


def test_predict_with_missing_device_raises_input_error(graph):
    model = nl.embed(graph, nl.GCN(epochs=1, featureless="structural"), quiet=True).model
    with pytest.raises(nl.InputError, match="Cannot use `device"):
        model.predict(graph, device=MISSING_DEVICE)
    with pytest.raises(nl.InputError, match="Cannot use `device"):
        nl.influence(model, graph, 0, device=MISSING_DEVICE)


@pytest.mark.parametrize("name", ["gpu", "mps", "cuda:", "cuda:-1", "cuda:01", "", 0])
def test_embed_with_unknown_device_name_raises_input_error(name, graph):
    with pytest.raises(nl.InputError, match="`device` must be"):
        nl.embed(graph, device=name)


def test_embed_with_ray_and_gpu_raises_input_error(graph):
    with pytest.raises(nl.InputError, match="`ray` trains on CPUs"):
        nl.embed(graph, "node2vec", device="cuda", ray="local")


def test_checkpoint_with_any_cpu_name_is_same_job(graph, tmp_path):
    options = {"seed": 0, "quiet": True, "checkpoint": tmp_path / "checkpoint"}
    embeddings = [nl.embed(graph, "line", device=device, **options) for device in (None, "cpu", torch.device("cpu"))]
    assert len({vectors.vectors.tobytes() for vectors in embeddings}) == 1
    embeddings[-1].report(tmp_path / "page.html")

    manifest_path = tmp_path / "checkpoint/checkpoint.json"
    job = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps(job | {"settings": job["settings"] | {"device": "cuda"}}))
    with pytest.raises(nl.InputError, match='`device` was "cuda", and is now "cpu"'):
        nl.embed(graph, "line", device="cpu", **options)
