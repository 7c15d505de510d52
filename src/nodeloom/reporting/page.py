"""A report as one HTML file that holds its scripts, its style and its data."""

from dataclasses import replace
from importlib.resources import files
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from nodeloom import __version__
from nodeloom.evaluation.results import ERROR_METRICS, EvaluationResult, MetricValue
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_indices
from nodeloom.io.blocks import Vectors, to_key_series
from nodeloom.io.output import AnyPath, atomic_write, check_writable, get_output_format
from nodeloom.reporting import PAGE_FORMATS
from nodeloom.reporting.embedding_plot_data import JSONObject, PlotInput, align_columns, build_plot_data, encode_json
from nodeloom.reporting.report_context import ReportContext
from nodeloom.reporting.run_charts import iter_result_charts, iter_training_charts
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import format_warnings, group_notes
from nodeloom.runtime.events import CandidateScores
from nodeloom.runtime.formatting import format_cell, format_count
from nodeloom.tasks.embedding import Embedding
from nodeloom.tasks.output import TaskOutput
from nodeloom.tasks.result import Result

MAX_LISTED_COLUMNS = 30
MAX_TRAINING_CHARTS = 18
TOP_ROW_COUNT = 10
MAX_COLORED_TARGETS = 8
REQUIRED_ANOMALY_COUNT = 500  # the highest scores, which the plot's sample always includes
COLOR_COLUMNS = ("prediction", "confidence", "community", "score", "reason")
EMPTY_PLOT = {"ids": [], "caption": "The plot needs the graph, which a pickled or copied result does not keep."}


def write_report(output: TaskOutput, path: AnyPath) -> None:
    get_output_format(path, PAGE_FORMATS)
    check_writable(path)
    if isinstance(output, Embedding) and output.log is None:  # loaded from a file, so there is only a plot to show
        write_plot_page(build_plot_data(PlotInput.from_embedding(output, [])), repr(output).strip("<>"), path)
        return
    report = ReportContext.from_output(output)
    graph = report.log.graph_summary
    source = build_plot_input(report)
    subtitle = f"{graph.summary}; {report.log.seconds:,.1f} s"
    if isinstance(report.output, Result) and report.task == "graphs":
        subtitle = f"{format_count(len(report.output.table), 'graph')} with {subtitle}"
    write_page(
        "report.html",
        path,
        title=f"predict ({report.task})" if report.is_prediction else report.task,
        subtitle=subtitle,
        plot=build_plot_data(source, report.options.workers, report.options.quiet) if source else EMPTY_PLOT,
        report=report,
        warnings=list(dict.fromkeys(format_warnings(graph.diagnostics + output.diagnostics))),
        selections=[item for item in report.log.events if isinstance(item[1], CandidateScores)],
        error_metrics=(*ERROR_METRICS, "mean log rank"),
        training_charts=list(islice(iter_training_charts(report.log), MAX_TRAINING_CHARTS)),
        columns=sorted(graph.columns, key=lambda column: column.role in ("feature", None))[:MAX_LISTED_COLUMNS],
        **build_result_section(report),
    )


def write_plot_page(plot: JSONObject, subtitle: str, path: AnyPath | None) -> None:
    write_page("page.html", path, title="plot", subtitle=subtitle, plot=plot)


def write_page(template: str, path: AnyPath | None, **variables: Any) -> None:
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"json": encode_json, "cell": format_cell, "by_topic": group_notes, "percent": scale_to_bar}
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    page = templates.get_template(template).render(plotly=plotly, version=__version__, **variables)
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))  # a file name need not be valid Unicode


def scale_to_bar(value: float, metric: MetricValue) -> float:
    """Return the position of `value` on the bar of `metric`, in percent."""
    maximum = 1.1 * max(metric.baseline, *metric.interval or [metric.value]) if metric.is_error else 1
    return round(100 * max(value, 0) / (maximum or 1), 1)


def build_result_section(report: ReportContext) -> dict[str, Any]:
    output = report.output
    if isinstance(output, Embedding):
        finding = f"{format_count(len(output), 'vector')} of {format_count(output.dimensions, 'dimension')}."
        return {"evaluation": EvaluationResult({}, findings=(finding,)), "result_charts": [], "top_rows": []}
    top_rows = []
    if "score" in output.table.columns:
        top = output.table.sort("score", descending=True, maintain_order=True, nulls_last=True).head(2 * TOP_ROW_COUNT)
        if report.task == "links" and not report.log.graph_summary.directed:  # a pair is listed for both endpoints
            top = top.filter(pl.concat_list("source", "target").list.sort().is_first_distinct())
        top_rows = top.head(TOP_ROW_COUNT).to_dicts()
    result_charts = list(iter_result_charts(report, output))
    return {"evaluation": output.evaluation, "result_charts": result_charts, "top_rows": top_rows}


def build_plot_input(report: ReportContext) -> PlotInput | None:
    """Return None if the vectors would have to be computed from a graph that the log no longer holds."""
    output = report.output
    embedding = output if isinstance(output, Embedding) else output.vectors
    if embedding is not None:
        source = replace(PlotInput.from_embedding(embedding, []), vector_description="the learned vectors")
    elif report.log.graph is not None:
        source = PlotInput(report.log.graph.ids.cast(pl.String), *embed_for_plot(report, report.log.graph), [])
    else:
        return None
    columns = []
    if isinstance(output, Result) and output.table.columns[0] in ("id", "type", "graph"):
        table = output.table
        names = [name for name in COLOR_COLUMNS if name in table.columns]
        names = names or [name for name in table.columns if name.startswith("prediction_")][:MAX_COLORED_TARGETS]
        keys = to_key_series(table.select("type", "id").to_struct()) if table.columns[0] == "type" else table[:, 0]
        columns = align_columns(source.ids, keys, [table[name] for name in names])
    if report.task == "anomalies":
        source = replace(source, required_rows=np.argsort(-columns[0].to_numpy())[:REQUIRED_ANOMALY_COUNT])
    if (graph := report.log.graph) is not None and graph.node_stores and embedding is None:
        columns.append(graph.build_id_frame()["type"])
    return replace(source, color_columns=[*columns, *report.log.graph_summary.attributes], noun=report.noun)


def embed_for_plot(report: ReportContext, graph: Graph) -> tuple[Vectors, str]:
    """Return node vectors and their description: the model's own, or else diffusion embeddings."""
    from nodeloom.graph.adjacency import build_adjacency  # these import Numba, which `plot` does not need
    from nodeloom.tasks.anomaly_detection.indicators import compute_diffusion_embeddings

    graph = report.model.metadata.conform_graph(graph)
    context = RunContext(seed=report.options.seed or 0, workers=report.options.workers, quiet=report.options.quiet)
    for embedder in report.model.list_embedders():
        if embedder.known_ids is None or (lookup_indices(embedder.known_ids, graph.ids) != UNKNOWN_INDEX).any():
            with context.own_threads() as context:
                vectors = embedder.predict(graph, context)
            return vectors, "the network's outputs" if report.is_classifier_gnn(embedder) else "the learned vectors"
    adjacency = build_adjacency(graph.undirected())
    vectors = compute_diffusion_embeddings(adjacency, np.random.default_rng(0))
    vectors[np.diff(adjacency.indptr) == 0] = 0
    return vectors, "the graph's structure, as this model has no vectors"
