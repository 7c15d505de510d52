"""The reasons for a node's or an edge row's prediction, as a `Result`."""

from typing import TYPE_CHECKING, Any

import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.graph import Graph
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.runtime.formatting import format_number
from nodeloom.tasks.explanation.ablation import measure_reasons
from nodeloom.tasks.node_prediction.model import ClassifyModel
from nodeloom.tasks.result import Result

if TYPE_CHECKING:
    from nodeloom.tasks.edge_prediction.model import EdgeModel

REASON_SCHEMA = {"kind": pl.String, "name": pl.String, "detail": pl.String, "effect": pl.Float64}
MAX_LISTED_REASONS = 5  # in each direction, in the summary
MIN_LISTED_FRACTION = 0.02  # of the largest effect
# For a reason with a `detail`, and for one without.
REASON_FORMATS = {
    "feature": ("{name} = {detail}", "{name}"),
    "word": ("{name!r} in {detail}", "{name!r}"),
    "neighbor": ("neighbor {name!r}, labeled {detail}", "neighbor {name!r}"),
    "edge feature": ("{name} of its {detail} edges", "{name} of its edges"),
    "edge": ("{name} ({detail})", "{name}"),
}


def explain_node(model: ClassifyModel, graph: Graph, node: int, context: RunContext) -> Result:
    store = graph.labeled_store
    if store is not None and not store.start <= node < store.stop:
        raise InputError(f"The model predicts for the type {store.name!r}, and `node` {graph.ids[node]!r} has another.")
    ablation = measure_reasons(model, graph, node, context)
    rows = [(item.kind, item.name, item.detail, effect) for item, effect in ablation.effects.items()]
    table = pl.DataFrame(rows, REASON_SCHEMA, orient="row")
    table = table.sort(pl.col("effect").abs(), descending=True, maintain_order=True)
    metrics: dict[str, Any] = {"node": graph.ids[node]}
    if ablation.label is None:
        metrics["prediction"] = ablation.output
        heading = f"{graph.ids[node]!r} is predicted to be {format_number(ablation.output)}."
        output_name = "the prediction"
    else:
        metrics |= {"prediction": ablation.label, "probability": ablation.output}
        heading = f"{graph.ids[node]!r} is predicted to be {ablation.label!r}, with probability {ablation.output:.3f}."
        output_name = f"the probability of {ablation.label!r}"
    notes = create_notes("method", f"each effect is {output_name}, minus what it is without that input")
    evaluation = EvaluationResult(metrics | {"reasons": table.to_dicts()}, findings=(heading, *format_reasons(table)))
    return Result(table, evaluation, model.describe() + notes + ablation.diagnostics)


def explain_edge_row(model: "EdgeModel", graph: Graph, row: int, context: RunContext) -> Result:
    """`row` counts from 1."""
    output_name, contributions = model.explain_row(graph, row - 1, context)
    table = contributions.select(
        kind=pl.lit("edge"),
        name="feature",
        detail=pl.format("percentile {}", pl.col("percentile").round().cast(pl.Int64)),
        effect=pl.col("contribution").cast(pl.Float64),
    )
    findings = f"Contributions to {output_name}, for row {row:,}:", *format_reasons(table)
    evaluation = EvaluationResult({"row": row, "reasons": table.to_dicts()}, findings=findings)
    notes = create_notes("method", f"each effect is an additive contribution to {output_name}")
    return Result(table, evaluation, model.describe() + notes)


def merge_target_reasons(results: dict[str, Result]) -> Result:
    """Combine the results of several targets, by name."""
    tables = (result.table.select(pl.lit(name).alias("target"), pl.all()) for name, result in results.items())
    findings = [line for name, each in results.items() for line in (f"Target {name!r}:", *each.evaluation.findings)]
    metrics = {"targets": {name: result.metrics for name, result in results.items()}}
    diagnostics = dict.fromkeys(item for result in results.values() for item in result.diagnostics)
    return Result(pl.concat(tables), EvaluationResult(metrics, findings=tuple(findings)), tuple(diagnostics))


def prepend_reasons(reasons: Result, influence: Result) -> Result:
    """Keep the table of `influence`, which is that of one member, and summarize the whole ensemble's `reasons` too."""
    findings = reasons.evaluation.findings + influence.evaluation.findings
    evaluation = EvaluationResult(reasons.metrics | influence.metrics, findings=findings)
    return Result(influence.table, evaluation, tuple(dict.fromkeys(reasons.diagnostics + influence.diagnostics)))


def format_reasons(table: pl.DataFrame) -> list[str]:
    if table.is_empty():
        return ["No single input changes it."]
    effect = pl.col("effect")
    table = table.filter(effect.abs() >= MIN_LISTED_FRACTION * effect.abs().max())
    lines = []
    for heading, rows in {"Raised by:": table.filter(effect > 0), "Lowered by:": table.filter(effect < 0)}.items():
        lines += [heading] if len(rows) else []
        for reason in rows.head(MAX_LISTED_REASONS).iter_rows(named=True):
            text = REASON_FORMATS[reason["kind"]][reason["detail"] is None].format(**reason)
            lines.append(f"  {reason['effect']:+9.3g}  {' '.join(text.split())}")
    return lines
