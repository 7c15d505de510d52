"""Recall@K and NDCG@K of each source's suggestions among all candidates, beside those of popularity."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation.evaluators import bootstrap_metric
from nodeloom.evaluation.metrics import WeightedMetric
from nodeloom.evaluation.results import EvaluationResult, MetricTable, MetricValue
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.events import HeldOutRecalls
from nodeloom.runtime.formatting import format_count

NORMAL_QUANTILE = 1.96
OWN_SPLITS = ("time", "random")  # those that the task makes, not the user
SPLIT_DESCRIPTIONS = {"time": "latest", "random": "held-out", "test": "test", "validation": "validation"}


def build_top_k_metric(hits: AnyArray, relevant_counts: AnyArray, top: int) -> WeightedMetric:
    """`hits[i, j]` is whether suggestion `j` of source `i` is one of its `relevant_counts[i]` held-out targets."""
    discounts = 1 / np.log2(np.arange(max(hits.shape[1], relevant_counts.max())) + 2)
    recalls = hits.sum(axis=1) / relevant_counts
    gains = (
        hits @ discounts[: hits.shape[1]] / discounts.cumsum()[relevant_counts.clip(max=min(top, len(discounts))) - 1]
    )
    return lambda weights: {
        f"recall@{top}": float(recalls @ weights / weights.sum()),
        f"ndcg@{top}": min(float(gains @ weights / weights.sum()), 1.0),
    }


def evaluate_hits(
    hits: AnyArray,
    popular_hits: AnyArray,
    relevant_counts: AnyArray,
    top: int,
    split: str,
    period_recalls: Sequence[float],
    rng: np.random.Generator,
    context: RunContext,
) -> EvaluationResult:
    """Return the means over the sources under the key "top". `split` is a key of `SPLIT_DESCRIPTIONS`.

    Unless the user chose the held-out edges, the intervals predict the metrics on as many further edges.
    `period_recalls` are those of one fixed ranking in successive periods, and tell how much the metrics drift.
    """
    source_count = len(relevant_counts)
    curves = ((each.cumsum(axis=1) / relevant_counts[:, None]).mean(axis=0) for each in (hits, popular_hits))
    context.log_event(HeldOutRecalls(*curves))
    baseline = build_top_k_metric(popular_hits, relevant_counts, top)(np.ones(source_count))
    values = bootstrap_metric(build_top_k_metric(hits, relevant_counts, top), baseline, source_count, rng)
    if split in OWN_SPLITS:
        values = tuple(widen_interval(value, estimate_drift(period_recalls)) for value in values)
    edge_count = int(relevant_counts.sum())
    edges = format_count(edge_count, f"{SPLIT_DESCRIPTIONS[split]} edge")
    caption = f"Top {top} of all candidates, on {edges} of {format_count(source_count, 'source')}"
    table = MetricTable(caption, "by popularity", values)
    fields = {"k": top, "split": split, "sources": source_count, "edges": edge_count}
    return EvaluationResult({"top": table.to_json() | fields}, (table,))


def estimate_drift(period_recalls: Sequence[float]) -> float:
    """Return the root mean square of the changes between successive periods, relative to the mean."""
    if len(period_recalls) < 2 or not any(period_recalls):
        return 0.0
    return float(np.sqrt(np.mean(np.diff(period_recalls) ** 2)) / np.mean(period_recalls))


def widen_interval(metric: MetricValue, drift: float) -> MetricValue:
    """Two samples differ by √2 standard errors, or by the observed `drift` if that is more."""
    assert metric.interval is not None
    margins = np.maximum(
        np.sqrt(2) * np.abs(np.subtract(metric.interval, metric.value)), NORMAL_QUANTILE * drift * metric.value
    )
    return metric._replace(
        interval=(max(metric.value - float(margins[0]), 0.0), min(metric.value + float(margins[1]), 1.0))
    )


def prepend_evaluation(headline: EvaluationResult, evaluation: EvaluationResult) -> EvaluationResult:
    """Return `evaluation` with the metrics, tables and remarks of `headline` first."""
    return replace(
        evaluation,
        metrics=headline.metrics | evaluation.metrics,
        tables=headline.tables + evaluation.tables,
        remarks=headline.remarks + evaluation.remarks,
    )
