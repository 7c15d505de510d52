"""The amount of work that `communities` does at each effort, as a function of the graph's size, and its progress."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from nodeloom.runtime.context import RunContext, Value
from nodeloom.runtime.progress import Progress

MAX_CONSENSUS_RUN_COUNT = 12
# For `medium`, in arcs. A small graph gets more repetitions, since they are cheap and its results vary more.
SMART_MOVING_MAX_ARCS = 4_000
CONSENSUS_ARC_BUDGET = 130_000
SWEEP_ARC_BUDGET = 1_500_000
MIN_SWEEP_COUNT = 8
MAX_SWEEP_COUNT = 30
# Below this gain in description length, in nats per node, single runs are largely noise and more work pays.
WEAK_GAIN_PER_NODE = 2.0
WEAK_CONSENSUS_RUN_COUNT = 4


class WorkPlan(NamedTuple):
    selects_resolution: bool
    pass_count: int  # of smart local moving, after each Louvain run
    bisection_count: int  # steps around the best resolution
    consensus_run_count: int
    sweep_count: int  # of Gibbs sampling
    kmeans_run_count: int  # on node features, which are unused at 0
    null_arc_budget: int  # for all random graphs together
    shrinks_null_model: bool

    def adapt_to_gain(self, gain_per_node: float) -> Self:
        """Return a plan with more work if the communities are weak."""
        if gain_per_node >= WEAK_GAIN_PER_NODE or not self.selects_resolution:
            return self
        run_count = max(self.consensus_run_count, WEAK_CONSENSUS_RUN_COUNT)
        return self._replace(consensus_run_count=run_count, sweep_count=max(self.sweep_count, MAX_SWEEP_COUNT))


def plan_work(effort: str, arc_count: int) -> WorkPlan:
    if effort == "low":
        return WorkPlan(False, 0, 0, 0, 0, 0, 30_000, True)
    if effort == "high":
        return WorkPlan(True, 1, 2, MAX_CONSENSUS_RUN_COUNT, 2 * MAX_SWEEP_COUNT, 24, 1_000_000, False)
    run_count = min(CONSENSUS_ARC_BUDGET // arc_count, MAX_CONSENSUS_RUN_COUNT)
    sweep_count = min(max(SWEEP_ARC_BUDGET // arc_count, MIN_SWEEP_COUNT), MAX_SWEEP_COUNT)
    pass_count = int(arc_count <= SMART_MOVING_MAX_ARCS)
    return WorkPlan(True, pass_count, 0, run_count if run_count > 1 else 0, sweep_count, 8, 60_000, True)


def map_with_progress(
    label: str, function: Callable[[Any], Value], arguments: Sequence[Any], context: RunContext
) -> list[Value]:
    with Progress(label, len(arguments), "runs", context.quiet) as progress:

        def run_and_advance(argument: Any) -> Value:
            value = function(argument)
            progress.advance(1)
            return value

        return context.map(run_and_advance, arguments)
