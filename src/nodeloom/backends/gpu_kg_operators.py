"""`KGBackend` on CUDA, in torch."""

from contextlib import AbstractContextManager

import numpy as np
from torch import Tensor

from nodeloom.backends.array_types import AnyArray, Float32Array, Float64Array, Int64Array
from nodeloom.backends.device import resolve_device, translate_out_of_memory, upload_array, upload_cached
from nodeloom.backends.kg_operators import DotsFunction, expand_spans
from nodeloom.backends.numba.triples import MASKED_SCORE


def translate_errors() -> AbstractContextManager[None]:
    return translate_out_of_memory('Decrease `dimensions`, `batch_size` or `negatives`, or use `device="cpu"`.')


def to_device(array: AnyArray, like: Tensor) -> Tensor:
    return upload_array(array, like.device)


def bind_dots(device: str) -> DotsFunction:
    resolved = resolve_device(device)

    def compute_dots(queries: AnyArray, table: AnyArray, rows: AnyArray | None) -> Tensor:
        candidates = upload_cached(table, resolved)
        candidates = candidates if rows is None else candidates[to_device(rows, candidates)]
        return to_device(queries, candidates) @ candidates.T

    return compute_dots


def expand_rows(rows: AnyArray, indices: Int64Array, device: str) -> Tensor:
    uploaded = upload_array(rows, resolve_device(device))
    return uploaded[to_device(indices, uploaded)]


def mask_known_answers(scores: Tensor, known: AnyArray, spans: AnyArray, positions: AnyArray, offset: int) -> None:
    rows = np.repeat(np.arange(len(spans)), np.diff(spans).ravel())
    columns = positions[known[expand_spans(spans)]] - offset
    indices = (rows * scores.shape[1] + columns)[(columns >= 0) & (columns < scores.shape[1])]
    scores.view(-1).index_fill_(0, to_device(indices, scores), MASKED_SCORE)


def compute_ranks(scores: Tensor, true_scores: Tensor) -> Float64Array:
    counts = (scores > true_scores[:, None]).sum(1) + (scores >= true_scores[:, None]).sum(1)
    return np.asarray(1 + counts.numpy(force=True) / 2)


def find_top_scores(scores: Tensor, count: int) -> tuple[Int64Array, Float32Array]:
    values, columns = scores.topk(count)
    return columns.numpy(force=True), values.numpy(force=True)
