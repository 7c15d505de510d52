"""`RowEncoder`: the columns of a node or edge table in the form in which they are aggregated."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.sparse import csc_array

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import ReadOptions
from nodeloom.features.column_types import PARSERS
from nodeloom.features.encoders import MatrixEncoder, TableEncoder, concat_dense, concat_sparse, find_columns
from nodeloom.features.graph_features import subsample_rows
from nodeloom.features.pca import compute_idf_components, compute_principal_components
from nodeloom.features.table_preparation import TablePreparation
from nodeloom.graph import NodeData
from nodeloom.graph.adjacency import to_dense
from nodeloom.runtime.context import RunContext

MAX_FITTED_ROWS = 200_000
MAX_SHARE_COUNT = 24  # a column with more categories joins the wide features
MAX_COMPONENT_COUNT = 64
MIN_COMPONENT_COUNT = 8
MAX_COMPONENT_ENTRIES = 100_000_000  # rows × components

ColumnKind = Literal["number", "signed", "share", "component"]  # a signed number is negative in some training rows


class RowColumn(NamedTuple):
    name: str
    kind: ColumnKind
    values: AnyArray  # NaN is a missing value


@dataclass(frozen=True, eq=False)
class RowEncoder:
    """Numbers stay in their unit, so that they can be added. Wide features are reduced to principal components."""

    narrow_encoder: TableEncoder
    signed_columns: tuple[str, ...]
    wide_encoder: TableEncoder
    matrix_encoder: MatrixEncoder
    principal_axes: AnyArray | None
    notes: tuple[str, ...]  # the columns in use, by type

    @classmethod
    def fit(cls, data: NodeData, options: ReadOptions, rows: AnyArray, keeps_dates: bool) -> Self:
        """Fit on `rows` alone. With cutoffs `keeps_dates` is false, since a date in an old row may be a later one."""
        component_count = int(np.clip(MAX_COMPONENT_ENTRIES // len(rows), MIN_COMPONENT_COUNT, MAX_COMPONENT_COUNT))
        rows = subsample_rows(rows, MAX_FITTED_ROWS, np.random.default_rng(0))
        table = data.features
        preparation = TablePreparation.fit(table, options, rows, listed_count=data.num_listed)
        encoder = preparation.encoder
        numbers = tuple(column for column in encoder.numeric_columns if keeps_dates or column[1] != "date")
        shares = tuple(each for each in encoder.one_hot_encoders if each.width <= MAX_SHARE_COUNT)
        narrow = TableEncoder(numeric_columns=numbers, one_hot_encoders=shares)
        others = tuple(each for each in encoder.one_hot_encoders if each not in shares)
        wide = replace(encoder, numeric_columns=(), scalers=(), one_hot_encoders=others)
        matrix_encoder = MatrixEncoder.fit(data, rows)
        notes = tuple(note for note in preparation.used_notes if keeps_dates or "date column" not in note)
        fitted = cls(narrow, (), wide, matrix_encoder, None, (*matrix_encoder.describe_used(), *notes))
        signed = tuple(name for name, _, values in fitted.iter_numbers(data) if (values[rows] < 0).any())
        features = fitted.encode_wide_features(data, options)
        if features is None or features.shape[1] <= component_count:
            return replace(fitted, signed_columns=signed)
        is_counts = matrix_encoder.is_sparse and not wide.text_encoders  # text has its weights already
        compute_axes = compute_idf_components if is_counts else compute_principal_components
        axes = compute_axes(features[rows], RunContext(seed=0, workers=1), component_count)
        return replace(fitted, signed_columns=signed, principal_axes=axes)

    def iter_numbers(self, data: NodeData) -> Iterator[RowColumn]:
        columns = find_columns(data.features, self.narrow_encoder.names)
        for name, parser in self.narrow_encoder.numeric_columns:
            kind: ColumnKind = "signed" if name in self.signed_columns else "number"
            yield RowColumn(name, kind, PARSERS[parser](data.features, columns[name]).get_values())

    def encode_wide_features(self, data: NodeData, options: ReadOptions) -> Any:
        blocks = list(self.matrix_encoder.encode_blocks(data.matrix if self.matrix_encoder.width else None))
        blocks += self.wide_encoder.encode_blocks(data.features, options.text_encoder)
        is_dense = all(isinstance(block, np.ndarray) for block in blocks)
        return (concat_dense if is_dense else concat_sparse)(blocks, data.count) if blocks else None

    def encode_columns(self, data: NodeData, options: ReadOptions) -> list[RowColumn]:
        columns = list(self.iter_numbers(data))
        cells = find_columns(data.features, self.narrow_encoder.names)
        for encoder in self.narrow_encoder.one_hot_encoders:
            indicators = csc_array(encoder.transform(cells[encoder.name]), dtype=np.bool_).toarray(order="F")
            pairs = zip(encoder.list_features(), indicators.T, strict=True)
            columns += [RowColumn(str(feature), "share", values) for feature, values in pairs]
        if (features := self.encode_wide_features(data, options)) is not None:
            subject = ", ".join(self.wide_encoder.names + ["the feature matrix"] * bool(self.matrix_encoder.width))
            components = to_dense(features if self.principal_axes is None else features @ self.principal_axes)
            for index, values in enumerate(np.asfortranarray(components, np.float32).T):
                columns.append(RowColumn(f"component {index + 1} of {subject}", "component", values))
        return columns
