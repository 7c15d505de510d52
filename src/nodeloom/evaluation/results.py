"""`EvaluationResult`: metric values as data, from which summaries and reports are rendered."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nodeloom.runtime.formatting import format_number

ERROR_METRICS = ("rmse", "mae", "log_loss")  # lower is better; every other metric is at most 1, and higher is better


class MetricValue(NamedTuple):
    name: str
    value: float
    baseline: float
    interval: tuple[float, float] | None = None  # 95%

    @property
    def is_error(self) -> bool:
        return self.name in ERROR_METRICS

    @property
    def beats_baseline(self) -> bool:
        low, high = self.interval or (self.value, self.value)
        return self.baseline > high if self.is_error else self.baseline < low

    def format_value(self, value: float) -> str:
        return format_number(value) if self.is_error else f"{value:z.3f}"


class MetricTable(NamedTuple):
    """The metrics on one set of examples. The first is the main one."""

    caption: str  # such as "On 100 test nodes"
    baseline_name: str
    values: tuple[MetricValue, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            **{metric.name: metric.value for metric in self.values},
            "interval": {metric.name: list(metric.interval or ()) for metric in self.values},
            "baseline": {metric.name: metric.baseline for metric in self.values},
        }

    def format_lines(self) -> list[str]:
        name_width = max(len(metric.name) for metric in self.values)
        lines = [f"{self.caption}:"]
        for metric in self.values:
            value, baseline = map(metric.format_value, (metric.value, metric.baseline))
            bounds = list(map(metric.format_value, metric.interval or ()))
            interval = f" (95%: {bounds[0]} to {bounds[1]})" if bounds else ""
            lines.append(f"  {metric.name:{name_width}} {value}{interval}; {self.baseline_name}: {baseline}")
        return lines


@dataclass(frozen=True)
class EvaluationResult:
    """What a task measured. A summary shows the `findings`, the `tables` and the `remarks`, in that order."""

    metrics: dict[str, Any]  # as `--json` prints them
    tables: tuple[MetricTable, ...] = ()
    remarks: tuple[str, ...] = ()  # sentences that qualify the tables, or say why there are none
    findings: tuple[str, ...] = ()  # lines about the output itself, such as the number of communities

    def format_lines(self) -> list[str]:
        return [*self.findings, *(line for table in self.tables for line in table.format_lines()), *self.remarks]
