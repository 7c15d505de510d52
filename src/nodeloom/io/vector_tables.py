"""Embeddings as tables: `id`, or `type` and `id`, then one column per dimension."""

import json
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from nodeloom.config.errors import InputError
from nodeloom.io import blocks, table_writers
from nodeloom.io.blocks import Vectors, build_vector_frame, get_vector_column_names, iter_vector_frames
from nodeloom.io.cells import split_cells
from nodeloom.io.delimited import TOTAL, TOTAL_TOLERANCE
from nodeloom.io.files import POLARS_READ_ERRORS
from nodeloom.io.header_detection import promote_header
from nodeloom.io.output import SEPARATORS
from nodeloom.io.text_layout import detect_layout
from nodeloom.tables.column_names import GRAPH_PATTERNS, ID_PATTERNS, NODE_ROLE_PATTERNS, find_best_matches

TYPE_COLUMN = "type"


def write_text(file: BinaryIO, ids: pl.Series, vectors: Vectors, separator: str) -> None:
    header = build_vector_frame(ids[:0], vectors[:0]).columns
    table_writers.write_delimited(file, header, iter_vector_frames(ids, vectors), separator)


def write_parquet(file: BinaryIO, ids: pl.Series, vectors: Vectors) -> None:
    schema = build_vector_frame(ids[:0], vectors[:0]).schema
    table = register_io_source(lambda *_: iter_vector_frames(ids, vectors), schema=schema)
    table_writers.write_parquet(file, table, compression="uncompressed", statistics=False, row_group_size=1 << 14)


def write_json_lines(file: BinaryIO, ids: pl.Series, vectors: Vectors) -> None:
    table_writers.write_json_lines(file, iter_vector_frames(ids, vectors))


def write_excel(file: BinaryIO, ids: pl.Series, vectors: Vectors) -> None:
    table_writers.write_sheet(file, build_vector_frame(ids, vectors))


def read_json_lines(path: Path) -> tuple[pl.Series, Vectors]:
    """Parse float32 values directly from their text, since going through float64 could round twice."""
    try:
        with path.open(encoding="utf-8") as file:
            first_row = dict(json.loads(file.readline()))
        schema = {name: pl.Int64 if name == "id" and type(first_row[name]) is int else pl.String for name in first_row}
        columns = pl.read_ndjson(path.read_bytes(), schema=schema).get_columns()
    except (*POLARS_READ_ERRORS, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"It is damaged, or not one JSON object per line ({str(error).splitlines()[0]}).") from error
    return _parse_columns(columns)


def read_excel(path: Path) -> tuple[pl.Series, Vectors]:
    import fastexcel

    from nodeloom.io.excel_reader import WORKBOOK_READ_ERRORS, check_workbook_size

    data = path.read_bytes()
    try:
        check_workbook_size(str(path), data)
        sheet = fastexcel.read_excel(data).load_sheet(0, dtypes={"id": "string"}, schema_sample_rows=None)
    except WORKBOOK_READ_ERRORS as error:
        raise InputError("It is damaged, or not an Excel workbook.") from error
    return _drop_total_row(*_parse_columns(_drop_empty_rows(sheet.to_polars())))


def read_text(path: Path) -> tuple[pl.Series, Vectors]:
    return _drop_total_row(*_parse_columns(_read_canonical_text(path) or _read_any_text(path)))


def read_parquet(path: Path) -> tuple[pl.Series, Vectors]:
    try:
        return _parse_columns(pl.read_parquet(path, glob=False).get_columns())
    except POLARS_READ_ERRORS as error:
        raise InputError(f"It is damaged, or not a table of numbers ({str(error).splitlines()[0]}).") from error


def _read_canonical_text(path: Path) -> list[pl.Series] | None:
    """Stream a file in the layout of `write_text`, with its ids unchanged. Return None for any other layout."""
    separator = SEPARATORS[path.suffix.lower()]
    try:
        table = pl.scan_csv(path, separator=separator, infer_schema=False, glob=False)
        names = table.collect_schema().names()
        names = names[1:] if names[0] == TYPE_COLUMN else names
        if names != get_vector_column_names(len(names) - 1):
            return None
        frame = table.with_columns(pl.exclude(TYPE_COLUMN, "id").cast(pl.Float32)).collect()
    except POLARS_READ_ERRORS:
        return None
    padded_ids = frame["id"].filter(frame["id"] != frame["id"].str.strip_chars())
    if len(padded_ids) and table_writers.quote_fields(padded_ids, separator)[0].encode() not in path.read_bytes():
        return None  # spaces belong to an id only inside quotes
    return _drop_empty_rows(frame)


def _read_any_text(path: Path) -> list[pl.Series]:
    layout = detect_layout(
        path.read_text("utf-8-sig") + "\n", None, lambda row: bool(find_best_matches(row, ID_PATTERNS))
    )
    if not layout.body:
        raise InputError("There are no vectors.")
    return promote_header(split_cells(str(path), layout)).columns


def _drop_empty_rows(frame: pl.DataFrame) -> list[pl.Series]:
    return frame.filter(pl.any_horizontal(pl.all().is_not_null())).get_columns() if frame.width else []


def _drop_total_row(ids: pl.Series, vectors: Vectors) -> tuple[pl.Series, Vectors]:
    """Drop a last row of column sums, which a spreadsheet may have added."""
    if (
        len(ids) > 2
        and TOTAL.fullmatch(str(ids[-1] if ids.dtype != pl.Struct else ids[-1][TYPE_COLUMN]))
        and np.allclose(vectors[-1], vectors[:-1].sum(0), TOTAL_TOLERANCE)
    ):
        return ids[:-1], vectors[:-1]
    return ids, vectors


def _parse_columns(columns: list[pl.Series]) -> tuple[pl.Series, Vectors]:
    id_index, dimension_indices = _find_columns([column.name for column in columns])
    frame = pl.DataFrame({str(index): _cast_to_float32(columns[index]) for index in dimension_indices})
    vectors = np.empty(frame.shape, np.float32)
    for rows in blocks.iter_row_blocks(*vectors.shape):
        vectors[rows] = frame[rows].to_numpy()
    ids = blocks.to_id_series(columns[id_index])
    if id_index == 1 and columns[0].name == TYPE_COLUMN and 0 not in dimension_indices:
        ids = pl.DataFrame([columns[0].cast(pl.String), ids.alias("id")]).to_struct("id")
    return ids, vectors


def _find_columns(names: list[str]) -> tuple[int, list[int]]:
    """Return the index of the id column, and those of `dim_0`, `dim_1`, ... or else of all other named columns."""
    id_indices = find_best_matches(names, ID_PATTERNS)
    dimensions = sorted(find_best_matches(names, [r"dim\d+"]), key=lambda index: int(re.sub(r"\D", "", names[index])))
    if dimensions:
        id_indices = id_indices or find_best_matches(names, GRAPH_PATTERNS)  # embeddings of whole graphs
    elif not find_best_matches(names, NODE_ROLE_PATTERNS):
        excluded = id_indices + find_best_matches(names, [r"(unnamed\d+)?"])
        dimensions = [index for index in range(len(names)) if index not in excluded]
    if len(id_indices) != 1 or not dimensions:
        raise InputError(f"It needs a header of 'id' and a column per dimension, but starts with {names[:4]}.")
    return id_indices[0], dimensions


def _cast_to_float32(column: pl.Series) -> pl.Series:
    """Non-numeric cells become null, which `check_vectors` reports with the id of their row."""
    if column.dtype == pl.String and not column.str.contains(".", literal=True).any():
        column = column.str.replace(",", ".", literal=True)
    return column.cast(pl.Float32, strict=False)
