"""The JSON data of an embedding plot: the sampled points, their coordinates and their colors."""

import colorsys
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl
from jinja2.utils import htmlsafe_json_dumps
from threadpoolctl import threadpool_limits

from nodeloom.io.blocks import Vectors
from nodeloom.reporting.tsne import Indices, compute_layout
from nodeloom.runtime.concurrency import hold_compute_lock
from nodeloom.runtime.formatting import format_cell, format_count
from nodeloom.tasks.embedding import Embedding

JSONObject = dict[str, Any]

MAX_POINTS = 50_000
MAX_POINT_BYTES = 5_000_000  # for the ids and colorings of the plotted points
MAX_OMITTED_ID_BYTES = 3_500_000
SHARED_COLOR_COLUMNS = ("prediction", "label")  # in which a class has the same color
GRAY = "#d3d6db"
COLOR_SCALE = ["#d9d36a", "#5ec962", "#21918c", "#3b528b", "#440154"]  # from low to high
PALETTE = ["#3b6fd4", "#f08c1e", "#2ca05a", "#dc3d43", "#8e5bc8", "#17b3c4", "#e56fb5", "#8c5a3c", "#b5b820", "#22336b"]
PALETTE += [  # hues spaced by the golden angle, in three shades
    "#" + bytes(round(255 * channel) for channel in colorsys.hls_to_rgb(index * 0.382 % 1, lightness, 0.55)).hex()
    for index, lightness in enumerate([0.68, 0.33, 0.52] * 10)
]


@dataclass(frozen=True)
class PlotInput:
    ids: pl.Series  # as strings
    vectors: Vectors
    vector_description: str
    color_columns: list[pl.Series]
    noun: str = "node"
    required_rows: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # included in any sample

    @classmethod
    def from_embedding(cls, embedding: Embedding, color_columns: list[pl.Series]) -> Self:
        return cls(pl.Series(embedding.ids).cast(pl.String), embedding.vectors, "the vectors", color_columns)


def build_plot_data(source: PlotInput, workers: int | None = None, quiet: bool = True) -> JSONObject:
    """The points are in random order, so that no color covers the others and any prefix is a uniform sample."""
    is_nonzero = np.asarray(source.vectors.any(axis=1))
    order = np.random.default_rng(0).permutation(len(source.ids))
    order = np.r_[source.required_rows, order[~np.isin(order, source.required_rows)]]
    order = order[is_nonzero[order]]
    rows = order[:MAX_POINTS]
    while True:
        colorings = build_colorings([column.gather(rows) for column in source.color_columns])
        attributes = {"ids": source.ids.gather(rows).to_list(), "colorings": colorings}
        byte_count = len(encode_json(attributes))
        if byte_count <= MAX_POINT_BYTES:
            break
        rows = rows[: int(0.95 * len(rows) * MAX_POINT_BYTES / byte_count)]
    with hold_compute_lock(), threadpool_limits(workers, "blas"):
        points = compute_layout(source.vectors[rows], quiet).astype(complex)
    if len(points):
        points -= complex(points.real.min(), points.imag.min())
        points *= 99_999 / (max(points.real.max(), points.imag.max()) or 1)
    unsampled_ids = source.ids.gather(np.sort(order[len(rows) :]))
    omitted = {"unsampled": unsampled_ids.to_list(), "zero": source.ids.filter(~is_nonzero).to_list()}
    return attributes | {
        "x": points.real.round().astype(int).tolist(),
        "y": points.imag.round().astype(int).tolist(),
        "omitted": omitted if len(encode_json(omitted)) <= MAX_OMITTED_ID_BYTES else None,
        "noun": source.noun,
        "caption": format_caption(source, len(rows), len(order)),
        "colors": {"palette": PALETTE, "scale": COLOR_SCALE, "gray": GRAY},
    }


def format_caption(source: PlotInput, plotted_count: int, nonzero_count: int) -> str:
    subject = format_count(nonzero_count, source.noun)
    if plotted_count < nonzero_count:
        subject = f"A random sample of {plotted_count:,} of {subject}"
        if len(source.required_rows):
            subject += f", including the {len(source.required_rows):,} highest scores"
    sentences = []
    if nonzero_count and source.vectors.shape[1] <= 2:
        sentences.append(f"{subject}, at the coordinates of {source.vector_description}.")
    elif nonzero_count:
        sentences.append(f"{subject}, by t-SNE of {source.vector_description}.")
        sentences.append("Nearby points are similar; long distances are not meaningful.")
    if zero_count := len(source.ids) - nonzero_count:
        sentences.append(f"Left out, with no edge or a vector of zeros: {format_count(zero_count, source.noun)}.")
    return " ".join(sentences)


def build_colorings(columns: list[pl.Series]) -> list[JSONObject]:
    """A float column gets a color scale, and any other a legend. A column without values is skipped."""
    shared_keys: dict[str, int] = {}
    colorings = []
    for column in columns:
        if column.dtype.is_float() and column.fill_nan(None).count():
            colorings.append(build_numeric_coloring(column.fill_nan(None)))
        elif not column.dtype.is_float() and column.count():
            keys = shared_keys if column.name in SHARED_COLOR_COLUMNS else {}
            colorings.append(build_categorical_coloring(column, keys))
    return colorings


def build_numeric_coloring(column: pl.Series) -> JSONObject:
    """The range excludes the extremes, so that one hub does not give all other nodes the same color."""
    values = column.drop_nulls().to_numpy()
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")
    bounds = [values.min(), values.max()] if low == high else [low, high]
    numbers = [None if value is None else float(f"{value:.6g}") for value in column]
    return {"name": format_cell(column.name), "numbers": numbers, "range": list(map(float, bounds))}


def build_categorical_coloring(column: pl.Series, keys: dict[str, int]) -> JSONObject:
    """Each point's code is an index into `texts`, and each text has the palette keys of its labels.

    The first key sets the color. It is the rarest label in the legend, since a frequent one would color most points.
    """
    if column.dtype.is_integer():  # community numbers, which have the same colors in the chart of sizes
        keys = {str(number): number for number in column.drop_nulls().unique()}
    column = column.cast(pl.String)
    texts = column.drop_nulls().unique(maintain_order=True)
    labels = column.str.split("|").list.unique().explode(empty_as_null=False).drop_nulls().alias("name")
    legend = labels.value_counts().sort("count", "name", descending=[True, False]).rows()
    for name, _ in legend:
        keys.setdefault(name, len(keys))
    priority = {name: -rank if rank < len(PALETTE) else rank for rank, (name, _) in enumerate(legend)}
    text_keys = [[keys[name] for name in sorted(set(text.split("|")), key=priority.__getitem__)] for text in texts]
    notes = [f"{len(legend) - len(PALETTE):,} rarer labels reuse these colors."] if len(legend) > len(PALETTE) else []
    if max(map(len, text_keys)) > 1:
        notes.append("Of several labels, the rarest one listed sets the color.")
    return {
        "name": format_cell(column.name),
        "texts": [format_cell(text) for text in texts],
        "keys": text_keys,
        "codes": column.replace_strict(texts, np.arange(len(texts)), default=None).to_list(),
        "legend": [[format_cell(name), count, keys[name]] for name, count in legend[: len(PALETTE)]],
        "notes": " ".join(notes),
    }


def align_columns(ids: pl.Series, table_ids: pl.Series, columns: list[pl.Series]) -> list[pl.Series]:
    """Reorder `columns` from the order of `table_ids` to that of `ids`, with nulls for missing rows."""
    rows = ids.replace_strict(table_ids.cast(pl.String), np.arange(len(table_ids)), default=None)
    return [column.gather(rows) for column in columns]


def encode_json(value: Any) -> str:
    """Escape the characters that could end a script element."""
    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False)
