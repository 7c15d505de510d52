"""Rejecting an added cell that the model cannot parse. Otherwise every query of the grown graph would fail."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass

import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.features.column_types import PARSERS
from nodeloom.features.encoders import TableEncoder
from nodeloom.graph.appended_rows import concat_columns
from nodeloom.graph.attributes import NodeData

NumericColumns = frozenset[tuple[str, str]]  # each a case-folded name, and a key of `PARSERS`


def iter_numeric_columns(value: object) -> Iterator[tuple[str, str]]:
    """Yield the columns that any encoder within `value`, a model or one of its fields, parses as numbers or dates."""
    if isinstance(value, TableEncoder):
        yield from ((name.casefold(), "number") for name in value.sparse_columns)
        yield from ((name.casefold(), parser) for name, parser in value.numeric_columns)
    elif is_dataclass(value):
        yield from iter_numeric_columns(tuple(getattr(value, spec.name) for spec in fields(value)))
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_numeric_columns(item)


def check_added_cells(data: NodeData, added: NodeData, numeric_columns: NumericColumns) -> None:
    """Raise `InputError` if the rows `added` would make a valid feature column of `data` invalid."""

    def is_valid(column: pl.Series, parser: str) -> bool:
        with suppress(InputError):
            PARSERS[parser](data.table, column).get_values()
            return True
        return False

    for index in data.roles.features:
        old = data.table.columns[index]
        new = added.table.columns[index]
        for parser in PARSERS:
            if (old.name.casefold(), parser) not in numeric_columns or not new.count():
                continue
            if parser == "number" and new.dtype.is_numeric():
                continue
            try:
                PARSERS[parser](added.table, new).get_values()
            except InputError:
                # Another table may have a column of this name, and the old cells may settle an ambiguous format.
                if is_valid(old, parser) and not is_valid(concat_columns(old, new), parser):
                    raise
