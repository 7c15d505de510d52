"""Text embeddings from a sentence-transformers model, which is opened without running any code of its own.

Only the `text_encoder` option starts a download. The name in a saved model, which may be someone else's, is looked up
on this machine alone.
"""

import json
import os
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.features.scaling import Float32Array
from nodeloom.features.text_cache import TextCache
from nodeloom.runtime.context import ACTIVE_CONTEXT, RunContext
from nodeloom.runtime.thread_limits import limit_threads_after_fork

# Weights in other formats are pickles or duplicates, and are never downloaded.
DOWNLOADED_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.model"]
SKIPPED_PATTERNS = ["onnx/*", "openvino/*"]
# `modules.json` names classes to import. Some of the library's others read pickles or name further classes.
WEIGHTED_MODULES = ("Transformer", "Dense", "StaticEmbedding")
WEIGHTLESS_MODULES = ("Pooling", "Normalize")
PROBE_TEXT = "Graphs have nodes and edges."
MIN_PROBE_SIMILARITY = 0.999
BATCH_SIZE = 32


class SentenceModel:
    def __init__(self, directory: Path) -> None:
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        had_progress_bar = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            options = {"trust_remote_code": False, "local_files_only": True, "model_kwargs": {"use_safetensors": True}}
            self.model = SentenceTransformer(os.fspath(directory), device="cpu", **options).float()
        finally:
            if had_progress_bar:
                logging.enable_progress_bar()  # type: ignore[no-untyped-call]
        self.cache = TextCache()
        self.lock = threading.Lock()  # its tokenizer is not thread-safe
        self.probe = self._encode_distinct(pl.Series([PROBE_TEXT]))[0]

    def embed_texts(self, texts: pl.Series) -> Float32Array:
        """Return a row of unit norm for each of `texts`."""
        if not len(texts):
            return np.zeros((0, len(self.probe)), np.float32)
        return np.asarray(self.cache.encode_rows(texts, self._encode_distinct))

    def _encode_distinct(self, texts: pl.Series) -> Float32Array:
        """Run on the device and the threads of the active run. The cached model then returns to the CPU."""
        import torch

        from nodeloom.backends.device import resolve_device

        context = ACTIVE_CONTEXT.get() or RunContext(workers=torch.get_num_threads())
        options = {"batch_size": BATCH_SIZE, "normalize_embeddings": True, "show_progress_bar": False}
        with self.lock, ExitStack() as stack:
            stack.callback(self.model.to, "cpu")
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(limit_threads_after_fork(context).thread_count)
            device = str(resolve_device(context.device))
            return np.asarray(self.model.encode(texts.to_list(), device=device, **options), np.float32)


@dataclass(frozen=True, eq=False)
class SentenceVectorizer:
    """Centers the embeddings, and scales them to a mean variance of 1, like the columns of a dense matrix."""

    location: str  # a name on the Hugging Face Hub, or an absolute path
    probe: Float32Array  # the embedding of `PROBE_TEXT`, which identifies the weights
    mean: Float32Array
    scale: float

    @classmethod
    def fit(cls, texts: pl.Series, model_name: str) -> Self:
        location = resolve_location(model_name)
        model = open_model(location, may_download=True)
        embeddings = model.embed_texts(texts)
        return cls(location, model.probe, embeddings.mean(axis=0), float(embeddings.var(axis=0).mean() + 1e-8) ** -0.5)

    @property
    def width(self) -> int:
        return len(self.mean)

    def transform(self, texts: pl.Series, model_name: str | None) -> Float32Array:
        """`model_name` says where the model of training is now, and allows its download."""
        location = self.location if model_name is None else resolve_location(model_name)
        model = open_model(location, may_download=model_name is not None)
        if model.probe.shape != self.probe.shape or not model.probe @ self.probe >= MIN_PROBE_SIMILARITY:
            raise InputError(
                f"The text encoder {location!r} gives other embeddings than {self.location!r} did in training. "
                "Set `text_encoder` to a copy of that one, or train again."
            )
        is_present = (texts != "").to_numpy()
        vectors = np.zeros((len(texts), self.width), np.float32)
        vectors[is_present] = (model.embed_texts(texts.filter(is_present)) - self.mean) * self.scale
        return vectors


def resolve_location(model_name: str) -> str:
    path = Path(model_name).expanduser()
    return os.fspath(path.resolve()) if path.is_dir() else model_name


def open_model(location: str, may_download: bool) -> SentenceModel:
    if find_spec("sentence_transformers") is None:
        raise InputError(
            f"The text encoder {location!r} needs sentence-transformers. Run: pip install sentence-transformers"
        )
    directory = find_model_directory(location, may_download)
    try:
        return _load_model(directory, tuple(path.stat().st_mtime_ns for path in list_weight_files(directory)))
    except Exception as error:  # the libraries raise many types for a damaged or unsupported model
        raise InputError(f"Cannot open the text encoder {location!r}: {_format_error(error)}") from error


@lru_cache(maxsize=1)
def _load_model(directory: Path, modification_times: tuple[int, ...]) -> SentenceModel:
    return SentenceModel(directory)


def find_model_directory(location: str, may_download: bool) -> Path:
    is_network_path = location.replace("\\", "/").startswith("//")
    if Path(location).is_absolute() and (may_download or not is_network_path) and Path(location).is_dir():
        return Path(location)
    from huggingface_hub import snapshot_download

    # One connection is enough, since the weights are nearly all of the download.
    options: dict[str, Any] = {
        "allow_patterns": DOWNLOADED_PATTERNS,
        "ignore_patterns": SKIPPED_PATTERNS,
        "max_workers": 1,
    }
    for local_files_only in [True, False] if may_download else [True]:
        try:
            directory = Path(snapshot_download(location, local_files_only=local_files_only, **options))
            if not local_files_only or any(directory.rglob("*.safetensors")):  # else a download was interrupted
                return directory
        except Exception as error:  # those of the HTTP client have no common base with the Hub's
            if not local_files_only:
                problem = f"`text_encoder` {location!r} is no directory, and cannot be downloaded"
                raise InputError(f"{problem}: {_format_error(error)}") from error
    raise InputError(
        f"The model was trained with the text encoder {location!r}, which is not on this machine. A saved model never "
        "starts a download: set `text_encoder` to that name to allow it, or to a directory with a copy."
    )


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files of the model, or raise `ValueError` if opening it could run code or read a pickle."""
    index = directory / "modules.json"
    modules = json.loads(index.read_bytes()) if index.exists() else [{"type": "sentence_transformers.Transformer"}]
    weight_files = []
    for module in modules:
        class_name = module["type"].rpartition(".")[2]
        is_builtin = module["type"].startswith("sentence_transformers.")
        if not is_builtin or class_name not in WEIGHTED_MODULES + WEIGHTLESS_MODULES:
            raise ValueError(f"its module {module['type']!r} is not supported, since no custom code is run.")
        if class_name in WEIGHTED_MODULES:
            files = sorted((directory / module.get("path", "")).glob("model*.safetensors"))
            if not files:
                raise ValueError("it has no model.safetensors. Weights in other formats are not read.")
            weight_files += files
    return weight_files


def _format_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
