"""Fitted encoders for a table and for a feature matrix. Each yields blocks of columns to concatenate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl
from scipy.sparse import csc_array, csr_array, hstack, issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.config.errors import InputError
from nodeloom.features import scaling
from nodeloom.features.column_types import MIN_SPARSE_WIDTH, PARSERS, ColumnTypes, split_tokens
from nodeloom.features.scaling import ColumnScaler, Float32Array, Float64Array
from nodeloom.features.text import TextEncoder
from nodeloom.graph import NodeData
from nodeloom.graph.adjacency import to_dense
from nodeloom.runtime.formatting import format_count, format_name_list
from nodeloom.tables.matrix import LARGE_MATRIX_SIZE
from nodeloom.tables.numbers import FLOAT32_MAX, FLOAT64_MAX
from nodeloom.tables.roles import split_comma_cells
from nodeloom.tables.table import Table

FeatureBlock: TypeAlias = Float32Array | csr_array

MIN_SAMPLE_ROW_COUNT = 1000  # for fitting the scalers of a very wide matrix
FEATURE_NAME_FORMATS = {
    "number": "{column}",
    "missing": "{column} is missing",
    "category": "{column} = {value}",
    "rare": "{column} is a rare value",
    "word": "{value!r} in {column}",
    "component": "{value} of {column}",
}


class Feature(NamedTuple):
    """The meaning of one encoded column. `str` gives its readable name."""

    column: str
    kind: Literal["number", "missing", "category", "rare", "word", "component"] = "number"
    value: str | None = None  # the category, word or component
    is_sparse: bool = False  # it is one of many columns that are mostly zero

    def __str__(self) -> str:
        return FEATURE_NAME_FORMATS[self.kind].format(column=self.column, value=self.value)


@dataclass(frozen=True)
class OneHotEncoder:
    name: str
    values: tuple[str, ...]
    has_other_column: bool  # for rare and unseen values, which are otherwise encoded as all zeros
    has_missing_indicator: bool

    @classmethod
    def fit(cls, column: pl.Series, max_categories: int) -> Self:
        tokens = split_tokens(column)["token"]
        counts = tokens.drop_nulls().value_counts().sort("count", "token", descending=[True, False])
        frequent = counts.filter(pl.col("count") > 1).head(max_categories)["token"].sort()
        return cls(column.name, tuple(frequent), len(frequent) < len(counts), tokens.has_nulls())

    @property
    def width(self) -> int:
        return len(self.values) + self.has_other_column + self.has_missing_indicator

    def list_features(self) -> list[Feature]:
        features = [Feature(self.name, "category", value) for value in self.values]
        features += [Feature(self.name, "rare")] if self.has_other_column else []
        return features + ([Feature(self.name, "missing")] if self.has_missing_indicator else [])

    def transform(self, column: pl.Series) -> csr_array:
        code = pl.col("token").cast(pl.Enum(self.values), strict=False).to_physical().cast(pl.Int32)
        if self.has_other_column:
            code = code.fill_null(len(self.values))
        missing_code = self.width - 1 if self.has_missing_indicator else None
        code = pl.when(pl.col("token").is_not_null()).then(code).otherwise(missing_code)
        rows, codes = split_tokens(column).select("row", code=code).drop_nulls()
        ones = csr_array((np.ones(len(rows), np.bool_), (rows.to_numpy(), codes.to_numpy())), (len(column), self.width))
        return ones.astype(np.float32)


@dataclass(frozen=True)
class TableEncoder:
    sparse_columns: tuple[str, ...] = ()
    numeric_columns: tuple[tuple[str, str], ...] = ()  # (name, key of `PARSERS`)
    scalers: tuple[ColumnScaler, ...] = ()
    one_hot_encoders: tuple[OneHotEncoder, ...] = ()
    text_encoders: tuple[TextEncoder, ...] = ()
    max_magnitude: float = FLOAT32_MAX  # a larger number is a missing value

    @classmethod
    def fit(cls, types: ColumnTypes, max_categories: int, model_name: str | None = None, dense: bool = True) -> Self:
        """`model_name` and `dense` are those of `TextEncoder.fit`."""
        text_encoders = (TextEncoder.fit(column, model_name, dense) for column in types.text)
        return cls(
            tuple(types.sparse),
            tuple((name, parser) for name, (parser, _) in types.numeric.items()),
            scaling.fit_scalers(values for _, values in types.numeric.values()),
            tuple(OneHotEncoder.fit(column, max_categories) for column in types.categorical),
            tuple(encoder for encoder in text_encoders if encoder.width),
            FLOAT64_MAX,
        )

    @property
    def names(self) -> list[str]:
        numeric_names = [name for name, _ in self.numeric_columns]
        category_names = [encoder.name for encoder in self.one_hot_encoders]
        return [*self.sparse_columns, *numeric_names, *category_names, *(each.name for each in self.text_encoders)]

    def list_block_layouts(self) -> list[tuple[int, bool]]:
        """Return the width of each of `encode_blocks`, and whether it is sparse."""
        layouts = [(len(self.sparse_columns), True), (scaling.count_scaled_columns(self.scalers), False)]
        layouts = [(width, is_sparse) for width, is_sparse in layouts if width]
        layouts += [(encoder.width, True) for encoder in self.one_hot_encoders]
        return layouts + [(encoder.width, encoder.is_sparse) for encoder in self.text_encoders]

    def list_block_features(self) -> list[list[Feature]]:
        """Return the features of each of `encode_blocks`."""
        numeric = _list_scaled_features([name for name, _ in self.numeric_columns], self.scalers)
        blocks = [
            block for block in ([Feature(name, is_sparse=True) for name in self.sparse_columns], numeric) if block
        ]
        blocks += [encoder.list_features() for encoder in self.one_hot_encoders]
        for text in self.text_encoders:
            kind: Literal["word", "component"] = "word" if text.is_sparse else "component"
            blocks.append([Feature(text.name, kind, value, text.is_sparse) for value in text.list_values()])
        return blocks

    def encode_blocks(self, table: Table, model_name: str | None = None) -> Iterator[FeatureBlock]:
        """`model_name` is that of `TextEncoder.transform`."""
        columns = find_columns(table, self.names)
        if self.sparse_columns:
            values = (self._parse_column(table, columns[name], "number") for name in self.sparse_columns)
            yield scaling.normalize_rows_l2(_stack_sparse_columns(values))
        if self.numeric_columns:
            values = (self._parse_column(table, columns[name], parser) for name, parser in self.numeric_columns)
            yield scaling.scale_columns(self.scalers, values)
        for encoder in self.one_hot_encoders:
            yield encoder.transform(columns[encoder.name])
        for text_encoder in self.text_encoders:
            yield text_encoder.transform(columns[text_encoder.name], model_name)

    def _parse_column(self, table: Table, column: pl.Series, parser: str) -> Float64Array:
        values = PARSERS[parser](table, column).get_values()
        return np.where(np.abs(values) <= self.max_magnitude, values, np.nan)


@dataclass(frozen=True)
class MatrixEncoder:
    width: int = 0  # 0 if there is no matrix
    scalers: tuple[ColumnScaler, ...] = ()  # empty for a sparse matrix
    blank_columns: tuple[int, ...] = ()  # without a value in training, so that nothing was learned about them

    @classmethod
    def fit(cls, data: NodeData, rows: AnyArray | None = None) -> Self:
        features = data.feature_matrix
        if features is None:
            return cls()
        if features.is_large:
            size = min(scaling.SCALER_SAMPLE_SIZE, max(MIN_SAMPLE_ROW_COUNT, LARGE_MATRIX_SIZE // features.width))
            matrix = features.gather_rows(np.random.default_rng(0).choice(data.count if rows is None else rows, size))
        else:
            matrix = data.matrix if rows is None else data.matrix[np.unique(rows)]
        is_sparse = features.width >= MIN_SPARSE_WIDTH and (issparse(matrix) or scaling.is_mostly_zero([matrix]))
        blank_columns = [] if issparse(matrix) else np.flatnonzero(np.isnan(np.fmax.reduce(matrix))).tolist()
        scalers = () if is_sparse else scaling.fit_scalers(_iter_columns(matrix))
        return cls(features.width, scalers, tuple(blank_columns))

    @property
    def is_sparse(self) -> bool:
        return self.width > 0 and not self.scalers

    def describe_used(self) -> list[str]:
        layout = "sparse" if self.is_sparse else "dense"
        return [f"a {layout} matrix of {format_count(self.width, 'column')}"] if self.width else []

    def list_features(self) -> list[Feature]:
        names = [f"matrix column {number}" for number in range(1, self.width + 1)]
        if self.is_sparse:
            return [Feature(name, is_sparse=True) for name in names]
        return _list_scaled_features(names, self.scalers)

    def encode_blocks(self, matrix: Any) -> Iterator[FeatureBlock]:
        if not self.width:
            return
        if matrix is None or matrix.shape[1] != self.width:
            raise InputError(
                f"The model takes a feature matrix of {format_count(self.width, 'column')}, but this graph has "
                f"{'none' if matrix is None else f'one of {matrix.shape[1]:,}'}. Pass the same columns as `features`."
            )
        if self.blank_columns:
            matrix = np.where(np.isin(np.arange(self.width), self.blank_columns), np.nan, to_dense(matrix))
        yield scaling.normalize_rows_l2(matrix) if self.is_sparse else scaling.scale_matrix(self.scalers, matrix)


def concat_dense(blocks: list[Any], row_count: int) -> Float32Array:
    if len(blocks) == 1 and not issparse(blocks[0]):
        return np.ascontiguousarray(blocks[0], np.float32)
    out = np.empty((row_count, sum(block.shape[1] for block in blocks)), np.float32)
    start = 0
    for block in blocks:
        out[:, start : start + block.shape[1]] = block.toarray() if issparse(block) else block
        start += block.shape[1]
    return out


def concat_sparse(blocks: list[Any], row_count: int) -> csr_array:
    if not blocks:
        return csr_array((row_count, 0), dtype=np.float32)
    return csr_array(hstack([csr_array(block) for block in blocks], format="csr"))


def _list_scaled_features(names: list[str], scalers: tuple[ColumnScaler, ...]) -> list[Feature]:
    features = []
    for name, scaler in zip(names, scalers, strict=True):
        features += [Feature(name), Feature(name, "missing")] if scaler.has_missing_indicator else [Feature(name)]
    return features


def find_columns(table: Table, names: list[str]) -> dict[str, pl.Series]:
    """Look up `names` exactly, or else in any letter case."""
    columns = {column.name.casefold(): column for column in table.columns}
    columns |= {column.name: column for column in table.columns}
    for name in [name for name in names if name not in columns and name.casefold() not in columns]:
        if name not in columns:
            columns |= {column.name.casefold(): column for column in _convert_comma_cells(columns, name.casefold())}
    if missing := [repr(name) for name in names if name not in columns and name.casefold() not in columns]:
        raise table.make_error(f"the model takes features that are not here: {format_name_list(missing)}. Add them.")
    return {name: columns[name if name in columns else name.casefold()] for name in names}


def _convert_comma_cells(columns: dict[str, pl.Series], name: str) -> list[pl.Series]:
    """Split or rejoin cells such as `100,200,255` to obtain `name`, if the training table was read the other way."""
    if name.endswith("_0") and (stem := name.removesuffix("_0")) in columns:
        return split_comma_cells(columns[stem])
    components = list(takewhile(lambda column: column is not None, (columns.get(f"{name}_{i}") for i in count())))
    return [pl.select(pl.concat_str(components, separator=",")).to_series().alias(name)] if components[1:] else []


def _iter_columns(matrix: Any) -> Iterator[Float64Array]:
    for start in range(0, matrix.shape[1], 16):  # one cache line of each row at a time
        chunk = matrix[:, start : start + 16]
        yield from np.ascontiguousarray((chunk.toarray() if issparse(chunk) else chunk.copy()).T, np.float64)


def _stack_sparse_columns(columns: Iterable[Float64Array]) -> csc_array:
    rows = []
    data = []
    height = 0
    for values in columns:
        rows.append(np.flatnonzero(values))
        data.append(values[rows[-1]])
        height = len(values)
    indptr = np.cumsum([0, *map(len, rows)])
    return csc_array((np.concatenate(data), np.concatenate(rows), indptr), (height, len(rows)))
