import json
import os
from dataclasses import replace

import huggingface_hub
import numpy as np
import polars as pl
import pytest
import torch

from nodeloom.config.errors import InputError
from nodeloom.estimators.registry import MODEL_SCHEMA
from nodeloom.features import Preparation, sentence_models
from nodeloom.features.sentence_models import SentenceVectorizer, open_model
from nodeloom.graph import Graph
from nodeloom.io.codec import DataclassCodec
from nodeloom.runtime.context import RunContext

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "a cat sleeps on the sofa",
    "kittens nap upon couches",
    "interest rates rose again",
    "loans became costlier",
]


def build_graph(texts, **options):
    return Graph.from_edges([(0, 1)], nodes=pl.DataFrame({"id": range(len(texts)), "text": texts}), **options)


@pytest.fixture
def library_model():
    try:
        return open_model(MODEL_NAME, may_download=True).model
    except InputError as error:
        if os.environ.get("CI") or "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))


def test_text_encoder_equals_library_and_encodes_each_text_once(library_model, monkeypatch):
    graph = build_graph([*SENTENCES, SENTENCES[0], None], text_encoder=MODEL_NAME)
    embeddings = library_model.encode([*SENTENCES, SENTENCES[0]])
    encoded_texts = []
    encode = library_model.encode
    monkeypatch.setattr(
        library_model, "encode", lambda texts, **options: encoded_texts.extend(texts) or encode(texts, **options)
    )
    codec = DataclassCodec(MODEL_SCHEMA)
    preparation = codec.decode(json.loads(json.dumps(codec.encode(Preparation.fit(graph)))))
    actual = preparation.nodes(build_graph([*SENTENCES, SENTENCES[0], None]))
    expected = (embeddings - embeddings.mean(axis=0)) / embeddings.var(axis=0).mean() ** 0.5
    np.testing.assert_allclose(actual, np.r_[expected, np.zeros((1, 384))], atol=1e-3)
    assert (actual[:4] @ actual[:4].T).argsort()[:, -2].tolist() == [1, 0, 3, 2]  # paraphrases without a shared word
    assert encoded_texts == SENTENCES

    vectorizer = preparation.list_text_encoders()[0].vectorizer
    moved = replace(vectorizer, location="moved/elsewhere")
    directory = sentence_models.find_model_directory(MODEL_NAME, may_download=False)
    np.testing.assert_allclose(moved.transform(pl.Series(SENTENCES), str(directory)), actual[:4], atol=1e-3)
    with pytest.raises(InputError, match="other embeddings"):
        replace(vectorizer, probe=-vectorizer.probe).transform(pl.Series(SENTENCES), None)


@pytest.mark.parametrize("model_name", [None, "someone/model"])
def test_transform_downloads_only_if_the_user_names_the_model(model_name, monkeypatch):
    download_requests = []

    def record_request(location, local_files_only, **_):
        download_requests.extend([] if local_files_only else [location])
        raise FileNotFoundError("not found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", record_request)
    vectorizer = SentenceVectorizer("someone/model", np.ones(1), np.ones(1), 1.0)
    with pytest.raises(InputError, match="cannot be downloaded" if model_name else "never starts a download"):
        vectorizer.transform(pl.Series(SENTENCES), model_name)
    assert download_requests == ([model_name] if model_name else [])


@pytest.mark.parametrize(
    ("module_type", "message"),
    [("custom_module.Transformer", "no custom code"), ("sentence_transformers.models.Transformer", "no model.safet")],
)
def test_fit_directory_with_custom_module_or_no_safetensors_raises(module_type, message, tmp_path):
    (tmp_path / "modules.json").write_text(json.dumps([{"type": module_type, "path": ""}]))
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match=message):
        Preparation.fit(build_graph(SENTENCES, text_encoder=str(tmp_path)))


def test_fit_without_the_extra_names_it(monkeypatch):
    monkeypatch.setattr(sentence_models, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install sentence-transformers"):
        Preparation.fit(build_graph(SENTENCES, text_encoder=MODEL_NAME))


def test_nodes_tfidf_model_with_text_encoder_raises():
    texts = ["the red hat", "a red coat", "one blue coat"]
    with pytest.raises(InputError, match="by TF-IDF"):
        Preparation.fit(build_graph(texts)).nodes(build_graph(texts, text_encoder=MODEL_NAME))


def test_text_encoder_follows_device_and_workers_of_the_run(library_model, monkeypatch):
    calls = []

    def record_call(texts, device, **_):
        calls.append((device, torch.get_num_threads()))
        return np.ones((len(texts), 384))

    monkeypatch.setattr(library_model, "encode", record_call)
    monkeypatch.setattr("nodeloom.backends.device.resolve_device", torch.device)
    thread_count = torch.get_num_threads()
    with RunContext(device="cuda:1", workers=3).activate():
        open_model(MODEL_NAME, may_download=False).embed_texts(pl.Series(["a text that no other test encodes"]))
    assert calls == [("cuda:1", 3)]
    assert torch.get_num_threads() == thread_count
