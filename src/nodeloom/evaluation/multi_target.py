"""Merging the evaluations of several targets, with the mean of their metrics."""

from collections.abc import Sequence
from statistics import fmean

from nodeloom.evaluation.results import EvaluationResult, MetricTable, MetricValue

SUMMARY_METRICS = ("average_precision", "auc", "rmse", "mae")  # listed for each target, after its main metric


def merge_evaluations(names: Sequence[str], results: Sequence[EvaluationResult]) -> EvaluationResult:
    """The `metrics` hold each target's own under "targets", and their means under "mean"."""
    named_results = dict(zip(names, results, strict=True))
    tables = []
    for name, result in named_results.items():
        for caption, baseline_name, (main, *others) in result.tables:
            values = main, *(value for value in others if value.name in SUMMARY_METRICS)
            tables.append(MetricTable(f"{name}: {caption[0].lower()}{caption[1:]}", baseline_name, values))
    mean_tables = average_tables([result.tables[0] for result in results if result.tables])
    metrics = {
        "targets": {name: result.metrics for name, result in named_results.items()},
        "mean": {value.name: value.value for _, table in mean_tables for value in table.values},
    }
    return EvaluationResult(
        metrics,
        (*tables, *(table for count, table in mean_tables if count > 1)),
        tuple(f"{name}: {remark}" for name, result in named_results.items() for remark in result.remarks),
        tuple(f"{name}: {finding}" for name, result in named_results.items() for finding in result.findings),
    )


def average_tables(tables: Sequence[MetricTable]) -> list[tuple[int, MetricTable]]:
    """Average each metric over the targets that have it, in one table for each such set, with its size."""
    values_by_name: dict[str, dict[int, MetricValue]] = {}
    for position, table in enumerate(tables):
        for value in table.values:
            values_by_name.setdefault(value.name, {})[position] = value
    means_by_targets: dict[tuple[int, ...], list[MetricValue]] = {}
    for name, values in values_by_name.items():
        mean = fmean(value.value for value in values.values())
        baseline = fmean(value.baseline for value in values.values())
        means_by_targets.setdefault(tuple(values), []).append(MetricValue(name, mean, baseline))
    return [
        (len(positions), MetricTable(f"Mean of {len(positions):,} targets", "constant predictions", tuple(means)))
        for positions, means in means_by_targets.items()
    ]
