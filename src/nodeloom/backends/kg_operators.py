"""The primitives over which the scoring and ranking of a knowledge graph's candidates are written once."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int64Array
from nodeloom.backends.dispatch import Dispatcher

DeviceArray = Any  # a NumPy array on the CPU, a tensor on a GPU. Both support indexing and arithmetic.
DotsFunction = Callable[[AnyArray, AnyArray, AnyArray | None], DeviceArray]  # `queries @ table[rows].T`


class KGBackend(Protocol):
    """Scores `[queries, candidates]` stay on the device. Indices and results are NumPy arrays."""

    def translate_errors(self) -> AbstractContextManager[None]: ...
    def to_device(self, array: AnyArray, like: DeviceArray) -> DeviceArray: ...

    def bind_dots(self, device: str | None) -> DotsFunction:
        """Return a function that runs on `device`, which may keep its copy of `table` while `table` is alive."""

    def expand_rows(self, rows: AnyArray, indices: Int64Array, device: str | None) -> DeviceArray:
        """Return `rows[indices]` on `device`."""

    mask_known_answers: Callable[[DeviceArray, AnyArray, AnyArray, AnyArray, int], None]  # as in `numba/triples.py`

    def compute_ranks(self, scores: DeviceArray, true_scores: DeviceArray) -> Float64Array:
        """Return each true score's rank in its row. Ties share their mean rank."""

    def find_top_scores(self, scores: DeviceArray, count: int) -> tuple[Int64Array, Float32Array]:
        """Return the columns and the values of each row's `count` highest scores, in any order."""


KG_BACKENDS = Dispatcher[KGBackend](cpu="nodeloom.backends.cpu_kg_operators", cuda="nodeloom.backends.gpu_kg_operators")


def get_kg_backend(scores: DeviceArray) -> KGBackend:
    return KG_BACKENDS.get_backend("cpu" if isinstance(scores, np.ndarray) else "cuda")


def expand_spans(spans: Int64Array) -> Int64Array:
    """Return the concatenated ranges of `[count, 2]` starts and stops."""
    lengths = spans[:, 1] - spans[:, 0]
    return np.asarray(np.repeat(spans[:, 1] - lengths.cumsum(), lengths) + np.arange(lengths.sum()))
