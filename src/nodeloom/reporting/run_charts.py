"""Charts of a task's result and of its training, from the events in the run's log."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.reporting import charts
from nodeloom.reporting.charts import BLUE, MUTED, ORANGE, Chart, build_axis, build_line, build_prediction_charts
from nodeloom.reporting.embedding_plot_data import PALETTE
from nodeloom.reporting.report_context import ReportContext
from nodeloom.runtime import events
from nodeloom.tasks.result import Result

if TYPE_CHECKING:
    from nodeloom.evaluation.targets import TargetSpec

MAX_BARS = 60
MAX_CURVES = 10


def iter_result_charts(report: ReportContext, result: Result) -> Iterator[Chart]:
    yield from map(build_recall_chart, report.log.get_events(events.HeldOutRecalls)[-1:])
    if report.task == "communities":
        yield build_size_chart(result.table["community"].to_numpy())
    if report.task == "anomalies":
        yield build_score_histogram(result.table["score"].to_numpy(), result.metrics["threshold"])
        for y_true, ranks in report.log.get_events(events.HeldOutPredictions)[-1:]:
            scores = events.HeldOutScores("by score", ranks[y_true], ranks[~y_true])
            yield build_precision_recall_chart([scores], "Of the labeled anomalies, by descending score.")
    elif report.log.get_events(events.HeldOutPredictions):
        for name, model in report.get_target_models().items():
            yield from iter_target_charts(report, name, model.predictor.target_spec)
    elif score_events := report.log.get_events(events.HeldOutScores):
        yield build_precision_recall_chart(score_events, "Held-out edges against as many negatives of each kind.")
    rank_events = {item.negatives_name: item for item in report.log.get_events(events.HeldOutRanks) if len(item.ranks)}
    if rank_events:
        ranked_fraction = 1 - result.metrics.get("unseen", 0) / result.metrics.get("triples", 1)
        baseline_name = "degrees" if report.task == "links" else "frequency"
        yield build_hits_chart(list(rank_events.values()), baseline_name, ranked_fraction)


def iter_target_charts(report: ReportContext, name: str, spec: "TargetSpec") -> Iterator[Chart]:
    """Each of several targets has a `name`, and gets only its first chart."""
    log = replace(report.log, events=[item for item in report.log.events if name in ("", item[0])])
    for held_out in log.get_events(events.HeldOutPredictions)[-1:]:
        target_charts = build_prediction_charts(held_out, spec.labels, report.example_noun)
        if score_events := log.get_events(events.HeldOutScores):
            curves = build_class_curves(score_events, held_out, spec.positive_index, report.example_noun)
            target_charts.insert(0 if spec.positive_index is not None else len(target_charts), curves)
        if name:
            yield target_charts[0]._replace(title=f"{name}: {target_charts[0].title.lower()}")
        else:
            yield from target_charts


def build_class_curves(
    score_events: list[events.HeldOutScores], held_out: events.HeldOutPredictions, positive_index: int | None, noun: str
) -> Chart:
    caption = f"Held-out {noun}s by descending probability of a class, for the {len(score_events)} rarest."
    if positive_index is None:
        return build_precision_recall_chart(score_events, caption, has_baseline=False)
    caption = f"Held-out {noun}s by descending probability of the positive class. Hover for the precision at any K."
    chart = build_precision_recall_chart(score_events, caption)
    is_positive, is_predicted = (classes == positive_index for classes in held_out)
    if predicted_count := is_predicted.sum():
        true_count = is_positive[is_predicted].sum()
        recall = [true_count / is_positive.sum()]
        precision = [true_count / predicted_count]
        style: dict[str, Any] = {"name": "predictions", "showlegend": True, "marker": {"color": ORANGE, "size": 11}}
        chart.traces.append(charts.build_scatter(recall, precision, "recall %{x:.3f}, precision %{y:.3f}", **style))
    return chart


def build_size_chart(partition: AnyArray) -> Chart:
    sizes = np.bincount(partition)
    if len(sizes) <= MAX_BARS:
        ids = np.arange(len(sizes))
        marker = {"color": np.take(PALETTE, ids, mode="wrap").tolist()}
        trace = charts.build_bars(ids, sizes, "community %{x}: %{y:,} nodes", width=0.7, marker=marker)
        x_axis = build_axis("community", dtick=1 + len(sizes) // 20, showgrid=False)
        layout = {"xaxis": x_axis, "yaxis": build_axis("nodes"), "height": 200}
    else:
        sizes = np.sort(sizes[sizes > 0])[::-1]
        ranks = np.unique(np.geomspace(1, len(sizes), 300).round().astype(int))
        trace = build_line(ranks, sizes[ranks - 1], "nodes", BLUE, showlegend=False)
        layout = {"xaxis": build_axis("rank by size", type="log"), "yaxis": build_axis("nodes", type="log")}
    return Chart("Community sizes", "Nodes in each.", [trace], layout)


def build_score_histogram(scores: AnyArray, threshold: float) -> Chart:
    counts, edges = np.histogram(scores, 50, (min(scores.min(), 0), max(scores.max(), 1.05 * threshold)))
    trace = charts.build_bars((edges[1:] + edges[:-1]) / 2, counts, "%{y:,} nodes near %{x:.2f}")
    y_axis = build_axis("nodes", type="log", range=[-0.2, np.log10(counts.max()) + 0.1], dtick=1)
    layout = {"xaxis": build_axis("score"), "yaxis": y_axis, "shapes": [charts.build_vertical_line(threshold)]}
    return Chart("Scores", "The dotted line is the outlier threshold.", [trace], layout)


def compute_precision_recall(positives: AnyArray, negatives: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the precision and the recall at each distinct positive score, from the highest."""
    thresholds = np.unique(positives)[::-1]
    true, false = (len(scores) - np.searchsorted(np.sort(scores), thresholds) for scores in (positives, negatives))
    return true / (true + false), true / len(positives)


def build_precision_recall_chart(
    score_events: list[events.HeldOutScores], caption: str, has_baseline: bool = True
) -> Chart:
    traces = []
    for (name, positives, negatives), color in zip(score_events, PALETTE, strict=False):
        precision, recall = compute_precision_recall(positives, negatives)
        counts = np.r_[0, recall * len(positives) / precision].round()
        style = {"mode": "lines", "hovertemplate": "top %{customdata:,}: recall %{x:.3f}, precision %{y:.3f}"}
        (label,) = charts.escape_labels([name], 50)
        traces.append(build_line(np.r_[0, recall], np.r_[precision[0], precision], label, color, "solid", **style))
        traces[-1]["customdata"] = counts[charts.select_line_points(len(counts))].tolist()
        traces[-1]["line"]["shape"] = "vh"
    if has_baseline:
        frequency = len(positives) / (len(positives) + len(negatives))
        traces.append(build_line([0, 1], [frequency] * 2, "random", MUTED, "dot"))
    return Chart("Precision-recall curve", caption, traces, charts.build_precision_recall_axes())


def build_recall_chart(event: events.HeldOutRecalls) -> Chart:
    cutoffs = np.arange(len(event.recalls)) + 1
    traces = [
        build_line(cutoffs, event.recalls, "suggestions", BLUE),
        build_line(cutoffs, event.baseline_recalls, "by popularity", MUTED, "dot"),
    ]
    layout = {
        "xaxis": build_axis("k", dtick=1 + len(cutoffs) // 12),
        "yaxis": build_axis("recall@k", rangemode="tozero"),
    }
    caption = "The fraction of a source's held-out edges among its first k suggestions, out of all candidates."
    return Chart("Recall of the suggestions", caption, traces, layout)


def build_hits_chart(rank_events: list[events.HeldOutRanks], baseline_name: str, ranked_fraction: float) -> Chart:
    """Only `ranked_fraction` of the queries have a rank. The others count as misses, as they do in the metrics."""
    traces = []
    for (negatives_name, ranks, baseline_ranks), color in zip(rank_events, PALETTE, strict=False):
        cutoffs = np.unique(np.geomspace(1, max(ranks.max(), baseline_ranks.max()) + 1, 200).round())
        for values, dash in (ranks, "solid"), (baseline_ranks, "dot"):
            hits = ranked_fraction * np.searchsorted(np.sort(values), cutoffs, "right") / len(values)
            name = f"among {negatives_name}" if dash == "solid" else f"by {baseline_name} alone"
            traces.append(build_line(cutoffs, hits, name, color, dash, mode="lines", showlegend=dash == "solid"))
    x_axis = build_axis("k", type="log", dtick="D2" if cutoffs[-1] < 1000 else 1)
    layout = {"xaxis": x_axis, "yaxis": build_axis("hits@k", range=charts.UNIT_RANGE)}
    return Chart("Ranks", f"The fraction of positives in the top k. Dotted: by {baseline_name} alone.", traces, layout)


def iter_training_charts(log: events.RunLog) -> Iterator[Chart]:
    curves: dict[tuple[str, str], list[events.TrainingCurve]] = {}
    for section, event in log.events:
        if isinstance(event, events.TrainingCurve) and event.steps:
            title = "skip-gram" if event.unit == "walks" else section or event.stage
            curves.setdefault((title, event.unit), []).append(event)
    for (title, unit), group in curves.items():
        yield build_loss_chart(title, unit, group[:MAX_CURVES])
    trials = [trial for trial in log.get_events(events.ResolutionTrial) if np.isfinite(trial.description_length_gain)]
    if trials:
        yield build_resolution_chart(trials)
    if smoothness := log.get_smoothness():
        yield build_smoothness_chart(smoothness)


def build_loss_chart(title: str, unit: str, curves: list[events.TrainingCurve]) -> Chart:
    """The validation error may be another metric than the loss, so it has its own axis."""
    style: dict[str, Any] = {"showlegend": False, "opacity": 1 if len(curves) == 1 else 0.6}
    losses = [build_line(curve.steps, curve.losses, "loss", BLUE, **style) for curve in curves if curve.losses]
    errors = [build_line(curve.steps, curve.errors, "error", ORANGE, **style) for curve in curves if curve.errors]
    error_axis = build_axis("validation error", color=ORANGE)
    best_steps = [charts.build_vertical_line(curve.best_step) for curve in curves if curve.best_step]
    ticks = {"dtick": 1} if max(curve.steps[-1] for curve in curves) < 8 else {}
    y_axis = build_axis("training loss", color=BLUE) if losses else error_axis
    layout = {"xaxis": build_axis(unit, **ticks), "yaxis": y_axis, "shapes": best_steps}
    if losses and errors:
        layout["yaxis2"] = error_axis | {"overlaying": "y", "side": "right", "showgrid": False, "tickmode": "auto"}
        errors = [trace | {"yaxis": "y2"} for trace in errors]
    caption = "One line per fit. " if len(curves) > 1 else ""
    if best_steps:
        caption += "Dotted: the restored state."
    return Chart(f"Training: {title}", caption, losses + errors, layout)


def build_resolution_chart(trials: list[events.ResolutionTrial]) -> Chart:
    resolutions, gains, counts = zip(*trials, strict=True)
    hover = "resolution %{x:.3g}: %{customdata:,} communities"
    trace = charts.build_scatter(resolutions, gains, hover, customdata=counts)
    layout = {"xaxis": build_axis("resolution", type="log", dtick="D2"), "yaxis": build_axis("nats saved")}
    return Chart("Resolution search", "Each partition's gain in description length. Higher is better.", [trace], layout)


def build_smoothness_chart(smoothness: events.LayerSmoothness) -> Chart:
    layers = np.arange(len(smoothness.energy)) + 1
    energy = build_line(layers, smoothness.energy, "Dirichlet energy", BLUE)
    distance = build_line(layers, smoothness.distance, "mean distance", ORANGE)
    layout = {"xaxis": build_axis("layer", dtick=1 + len(layers) // 12), "yaxis": build_axis("", rangemode="tozero")}
    caption = "The node states have collapsed." if smoothness.collapsed else "At 0, all node states are identical."
    return Chart("Over-smoothing by GNN layer", caption, [energy, distance], layout)
