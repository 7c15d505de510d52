"""Plotly traces, and the charts of held-out predictions. charts.js adds the common style.

Figures are plain dicts, which avoids Plotly's slow import and validation.
"""

import re
from collections.abc import Iterable
from html import escape
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.reporting.embedding_plot_data import PALETTE, JSONObject
from nodeloom.runtime.events import HeldOutPredictions
from nodeloom.runtime.formatting import truncate_middle

BLUE, ORANGE = PALETTE[:2]
MUTED = "#8a919c"
MAX_LINE_POINTS = 300
UNIT_RANGE = [-0.03, 1.03]
MAX_CLASSES = 24
MAX_ANNOTATED_CLASSES = 14
MAX_MARKERS = 2000


class Chart(NamedTuple):
    title: str
    caption: str
    traces: list[JSONObject]
    layout: JSONObject


def escape_labels(names: Iterable[object], max_length: int = 24) -> list[str]:
    """Plotly interprets some tags and entities in any text, so all user text must be escaped here."""
    return [escape(truncate_middle(str(name), max_length), quote=False) for name in names]


def round_values(values: ArrayLike) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in np.asarray(values, float)]


def build_axis(title: str, **style: Any) -> JSONObject:
    return {"title": {"text": title}, **style}


def build_precision_recall_axes() -> JSONObject:
    return {"xaxis": build_axis("recall", range=UNIT_RANGE), "yaxis": build_axis("precision", range=UNIT_RANGE)}


def select_line_points(count: int) -> AnyArray:
    return np.linspace(0, count - 1, min(count, MAX_LINE_POINTS)).round().astype(int)


def build_line(x: Any, y: Any, name: str, color: str, dash: str = "solid", **style: Any) -> JSONObject:
    indices = select_line_points(len(x))
    points = {"x": round_values(np.asarray(x)[indices]), "y": round_values(np.asarray(y)[indices])}
    mode = "lines" if len(x) > 16 or dash != "solid" else "lines+markers"
    return {**points, "name": name, "mode": mode, "line": {"color": color, "dash": dash}, **style}


def build_scatter(x: ArrayLike, y: ArrayLike, hover: str, size: int = 8, **style: Any) -> JSONObject:
    style = {"mode": "markers", "marker": {"color": BLUE, "size": size, "opacity": 0.65}, "showlegend": False} | style
    return {"x": round_values(x), "y": round_values(y), "hovertemplate": f"{hover}<extra></extra>", **style}


def build_bars(x: ArrayLike, y: ArrayLike, hover: str, **style: Any) -> JSONObject:
    style = {"type": "bar", "marker": {"color": BLUE}, "showlegend": False} | style
    return {"x": round_values(x), "y": round_values(y), "hovertemplate": f"{hover}<extra></extra>", **style}


def build_vertical_line(x: float) -> JSONObject:
    stroke = {"color": MUTED, "dash": "dot", "width": 1.5}
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": stroke}


def build_prediction_charts(held_out: HeldOutPredictions, labels: pl.Series | None, noun: str) -> list[Chart]:
    y_true, y_pred = held_out
    if labels is None:
        return [build_regression_chart(y_true, y_pred, noun)]
    if issparse(y_true):
        return [build_label_chart(y_true, y_pred, labels, noun)]
    y_true = np.minimum(y_true, len(labels))  # one class for all that no training example had
    shape = len(y_true), len(labels) + 1
    true, predicted = (csr_array((np.ones(len(y)), y, np.arange(len(y) + 1)), shape) for y in (y_true, y_pred))
    confusion = build_confusion_chart(y_true, y_pred, [*labels, "(not trained on)"], noun)
    return [confusion, build_label_chart(true, predicted, labels, noun)]


def compute_confusion_matrix(y_true: AnyArray, y_pred: AnyArray, names: list[str]) -> tuple[AnyArray, list[str]]:
    """Return counts by true and predicted class, with the names in natural order. The rarest share the last index."""
    frequencies = np.bincount(np.r_[y_true, y_pred], minlength=len(names))
    shown = np.argsort(-frequencies, kind="stable")[: min(np.count_nonzero(frequencies), MAX_CLASSES)].tolist()
    shown.sort(key=lambda i: (i == len(names) - 1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), names[i])))
    shown_names = [names[index] for index in shown]
    if rare_count := np.count_nonzero(frequencies) - len(shown):
        shown_names.append(f"({rare_count:,} rarer)")
    indices = np.full(len(names), len(shown))
    indices[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown_names),) * 2, int)
    np.add.at(counts, (indices[y_true], indices[y_pred]), 1)
    return counts, shown_names


def build_confusion_chart(y_true: AnyArray, y_pred: AnyArray, names: list[str], noun: str) -> Chart:
    counts, names = compute_confusion_matrix(y_true, y_pred, names)
    labels = escape_labels(names, 60)
    trace = {
        "type": "heatmap",
        "z": (counts / counts.sum(axis=1, keepdims=True).clip(1)).round(3).tolist(),
        "text": [[f"{count:,}" if count else "" for count in row] for row in counts.tolist()],
        "texttemplate": "%{text}" if len(names) <= MAX_ANNOTATED_CLASSES else "",
        "customdata": [
            [f"true: {true}<br>predicted: {label}<br>{count:,}" for label, count in zip(labels, row, strict=True)]
            for true, row in zip(labels, counts.tolist(), strict=True)
        ],
        "hovertemplate": "%{customdata} (%{z:.0%} of the row)<extra></extra>",
    }
    style = {"colorscale": [[0, "#f4f6fb"], [1, BLUE]], "zmin": 0, "zmax": 1, "showscale": False, "xgap": 1, "ygap": 1}
    ticks = {"tickvals": list(range(len(names))), "ticktext": escape_labels(names, 18), "showgrid": False}
    axes = {"xaxis": build_axis("predicted", **ticks), "yaxis": build_axis("true", autorange="reversed", **ticks)}
    caption = f"Held-out {noun}s. Darker is a larger fraction of the row."
    if len(names) > MAX_CLASSES:
        caption += " The last cell includes errors among the rarer classes."
    return Chart("Confusion matrix", caption, [trace | style], axes | {"height": 300 + 9 * len(names)})


def build_label_chart(y_true: csr_array, y_pred: csr_array, labels: pl.Series, noun: str) -> Chart:
    """Plot each label's precision and recall: as bars for a few labels, and as a scatter plot for many."""
    support, predicted, correct = (y.sum(axis=0)[: len(labels)] for y in (y_true, y_pred, y_true.multiply(y_pred)))
    shown = np.argsort(-support, kind="stable")[: min(np.count_nonzero(support), MAX_MARKERS)]
    names = escape_labels(labels.gather(shown))
    recall = correct[shown] / support[shown]
    precision = correct[shown] / predicted[shown].clip(1)
    if len(shown) <= MAX_CLASSES:
        rows = list(range(len(names)))
        style = {"orientation": "h", "showlegend": True}
        traces = [
            build_bars(values, rows, f"{name} %{{x:.3f}}", name=name, marker={"color": color}, **style)
            for name, values, color in (("precision", precision, BLUE), ("recall", recall, ORANGE))
        ]
        ticks = build_axis("", tickvals=rows, ticktext=names, autorange="reversed", showgrid=False, ticklabelstandoff=6)
        layout = {"xaxis": build_axis("", range=[0, 1.02]), "yaxis": ticks, "height": 300 + 9 * len(names)}
        return Chart("Precision and recall", "Of each held-out label, the most frequent first.", traces, layout)
    hover = "%{text}<br>recall %{x:.3f}, precision %{y:.3f}<br>%{customdata:,} held out"
    trace = build_scatter(recall, precision, hover, text=names, customdata=support[shown].tolist())
    max_size = 26 if len(shown) <= 100 else 14
    trace["marker"]["size"] = (4 + max_size * np.sqrt(support[shown] / support.max().clip(1))).round(1).tolist()
    subject = f"each of the {MAX_MARKERS:,} most frequent labels" if len(shown) == MAX_MARKERS else "each label"
    caption = f"A circle for {subject}, sized by its held-out {noun}s. Hover for its name."
    return Chart("Precision and recall", caption, [trace | {"cliponaxis": False}], build_precision_recall_axes())


def build_regression_chart(y_true: AnyArray, y_pred: AnyArray, noun: str) -> Chart:
    shown = np.random.default_rng(0).permutation(len(y_true))[:MAX_MARKERS]
    bounds = [y_true.min(), y_true.max()]
    points = build_scatter(y_true[shown], y_pred[shown], "true %{x}, predicted %{y}", 6)
    caption = f"A sample of {MAX_MARKERS:,} held-out {noun}s." if len(y_true) > MAX_MARKERS else f"Held-out {noun}s."
    axes = {"xaxis": build_axis("true"), "yaxis": build_axis("predicted")}
    return Chart("Predicted against true", caption, [points, build_line(bounds, bounds, "exact", MUTED, "dot")], axes)
