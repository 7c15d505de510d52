"""`plot`: an embedding plot of a vector file, as an HTML page or a PNG image."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from nodeloom.config import ReadOptions, RunOptions
from nodeloom.config.errors import InputError
from nodeloom.io.blocks import to_key_series
from nodeloom.io.header_detection import build_node_table_spec
from nodeloom.io.output import AnyPath, check_writable, get_output_format
from nodeloom.io.tables import read_table
from nodeloom.reporting import PAGE_FORMATS
from nodeloom.reporting.embedding_plot_data import PlotInput, align_columns, build_plot_data
from nodeloom.reporting.page import write_plot_page
from nodeloom.tables import column_names
from nodeloom.tables.graph_tables import check_unique_ids, merge_repeated_rows
from nodeloom.tables.ids import factorize_values, read_id_column
from nodeloom.tables.node_roles import apply_id_option, find_id_column
from nodeloom.tables.numbers import parse_numbers
from nodeloom.tables.objects import build_node_table
from nodeloom.tables.roles import resolve_column
from nodeloom.tables.table import EXAMPLE_COUNT, Table, cast_to_text
from nodeloom.tasks.embedding import Embedding
from nodeloom.tasks.result import Result

MAX_COLORINGS = 8
CLASS_PATTERNS = [*column_names.LABEL_PATTERNS, "community|cluster|group"]
PREFERRED_PATTERNS = [*CLASS_PATTERNS, "prediction", *column_names.TARGET_PATTERNS, "score"]


def plot(
    vectors: Embedding | AnyPath,
    path: AnyPath | None,
    *,
    nodes: Any = None,
    label: str | None = None,
    id: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> None:
    """Plot embeddings in two dimensions by t-SNE, so that similar vectors lie close together.

    Args:
        vectors: An embedding, or the path of a vector file.
        path: An interactive page (`.html`) or an image (`.png`) to write. `None` prints the page.
        nodes: The table to color by, with a row per id: a path, a data frame or a task's result.
        label: The column of `nodes` to color by first. By default, the label, the community or the prediction.
        id: The id column of `nodes`.
        workers, quiet: As in `embed`.

    Raises:
        InputError: If `path` cannot be written, or `nodes` lacks a named column or shares no id with `vectors`.
    """
    options = RunOptions(workers=workers, quiet=quiet)
    suffix = get_output_format(path, (*PAGE_FORMATS, ".png"))
    check_writable(path, [value for value in (vectors, nodes) if isinstance(value, str | PathLike)])
    read_options = ReadOptions(label=label, id=id)
    if nodes is None and (unused := read_options.format_explicit_options(["label", "id"])):
        raise InputError(f"{unused[0]} names a column of the node table. Pass that table as `nodes`.")
    if not isinstance(vectors, Embedding | str | PathLike):
        raise InputError(f"Expected an Embedding or its file, not a {type(vectors).__name__}. A result has .report().")
    embedding = vectors if isinstance(vectors, Embedding) else Embedding.load(vectors)
    if nodes is not None:
        columns = read_color_columns(nodes, pl.Series(embedding.ids).cast(pl.String), read_options)
    else:
        columns = list(embedding.log.graph_summary.attributes) if embedding.log else []
    plot_data = build_plot_data(PlotInput.from_embedding(embedding, columns), options.workers, options.quiet)
    if suffix == ".png":
        from nodeloom.reporting.image import write_image  # imports Matplotlib

        write_image(plot_data, path)
    else:
        write_plot_page(plot_data, repr(embedding).strip("<>") if embedding is vectors else str(vectors), path)


def read_color_columns(nodes: Any, ids: pl.Series, read_options: ReadOptions) -> list[pl.Series]:
    """Return columns of `nodes` in the order of `ids`, the preferred one first."""
    if isinstance(nodes, str | PathLike):
        table = read_table(Path(nodes), ReadOptions(), build_node_table_spec(read_options, Table("the vectors", [ids])))
    else:
        table = build_node_table(nodes.table if isinstance(nodes, Result) else nodes)
    if len(table.columns) < 2 or not table.num_rows:
        raise table.make_error("there is nothing to color by. Give it rows of an id and a label.")
    names = table.names
    label = next(iter(read_options.label_names), None)
    table = apply_id_option(table, read_options)
    has_node_ids = read_options.id or column_names.find_best_matches(names, column_names.ID_PATTERNS[:3])
    graph_columns = [] if has_node_ids else column_names.find_best_matches(names, column_names.GRAPH_PATTERNS)
    id_index = graph_columns[0] if graph_columns else find_id_column(table)
    if names[:2] == ["type", "id"] and id_index == 1:  # a task's output on a typed graph
        keys = to_key_series(pl.DataFrame(table.columns[:2]).to_struct())
        if keys.is_in(ids.implode()).any():
            table = replace(table, columns=[table.columns[0], keys, *table.columns[2:]])
    table, _ = merge_repeated_rows(replace(table, id_column_index=id_index))
    table_ids = read_id_column(table, id_index, "id").cast(pl.String)
    check_unique_ids(table, table_ids, factorize_values(table_ids)[1], "id")
    if not table_ids.is_in(ids.implode()).any():
        raise table.make_error(
            f"none of its ids has a vector. It has {table_ids.head(EXAMPLE_COUNT).to_list()}, where the vectors have "
            f"{ids.head(EXAMPLE_COUNT).to_list()}. Use the same ids in both, in a column named id."
        )
    requested = [] if label is None else [resolve_column(table, "label", label)]
    if id_index in requested:
        raise table.make_error(f"`label={label!r}` names the column of ids. Name a column to color by.")
    preferred = [index for pattern in PREFERRED_PATTERNS for index in column_names.find_best_matches(names, [pattern])]
    others = sorted(set(range(len(names))) - set(column_names.find_all_matches(names, column_names.ROW_INDEX_PATTERNS)))
    order = [index for index in dict.fromkeys([*requested, *preferred, *others]) if index != id_index][:MAX_COLORINGS]
    return align_columns(ids, table_ids, [parse_color_column(table, index) for index in order])


def parse_color_column(table: Table, index: int) -> pl.Series:
    """Return quantities as floats, and all else as strings."""
    column = table.columns[index]
    name = column.name or table.format_column(index)
    numbers = parse_numbers(table, column)
    if numbers.is_fractional or (numbers.is_continuous and not column_names.find_all_matches([name], CLASS_PATTERNS)):
        return pl.Series(name, numbers.values)
    return cast_to_text(column).alias(name)
