"""Ids and embedding matrices in memory, and row blocks, which bound memory use and keep Ctrl-C responsive."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

Vectors = NDArray[np.float32]


def to_id_series(ids: pl.Series | Iterable[object]) -> pl.Series:
    """Return an Int64 series if every id is an integer that fits, and otherwise a String series."""
    if isinstance(ids, pl.Series) and ids.dtype in (pl.String, pl.Int64):
        return ids
    values = list(ids)
    if all(isinstance(id, int | np.integer) and -(2**63) <= int(id) < 2**63 for id in values):
        return pl.Series(values, dtype=pl.Int64)
    return pl.Series([None if id is None else str(id) for id in values], dtype=pl.String)


def to_key_series(ids: pl.Series) -> pl.Series:
    """Return `type:id` for structs of a type and an id, and other `ids` unchanged."""
    if ids.dtype != pl.Struct:
        return ids
    types, own_ids = (column.cast(pl.String) for column in ids.struct.unnest())
    return (types + ":" + own_ids).alias("id")


def iter_row_blocks(row_count: int, width: int, cells: int = 1 << 21) -> Iterator[slice]:
    """Yield consecutive row slices of about `cells` elements each."""
    step = max(1, cells // max(1, width))
    return (slice(start, start + step) for start in range(0, row_count, step))


def get_vector_column_names(dimensions: int) -> list[str]:
    return ["id", *(f"dim_{index}" for index in range(dimensions))]


def build_vector_frame(ids: pl.Series, vectors: Vectors) -> pl.DataFrame:
    """`ids` may be structs of a type and an id, which become two columns."""
    columns = np.empty(vectors.shape[::-1], np.float32)
    for rows in iter_row_blocks(len(vectors), len(columns), cells=1 << 13):  # cache-sized tiles transpose faster
        columns[:, rows] = vectors[rows].T
    frame = pl.DataFrame(dict(zip(get_vector_column_names(len(columns)), [ids, *columns], strict=True)))
    return frame.unnest("id") if ids.dtype == pl.Struct else frame


def iter_vector_frames(ids: pl.Series, vectors: Vectors) -> Iterator[pl.DataFrame]:
    return (build_vector_frame(ids[rows], vectors[rows]) for rows in iter_row_blocks(*vectors.shape))
