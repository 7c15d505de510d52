"""Scoring later events against random and hard negatives, each from the events before it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nodeloom.backends.array_types import AnyArray, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba.pair_scores import PADDING_INDEX
from nodeloom.backends.numba.timeline import INCOMING, LOW_BITS, OUTGOING
from nodeloom.estimators.link_forecast import ForecastScorer
from nodeloom.estimators.link_timeline import TimelineFeatureTable, orient_pairs
from nodeloom.evaluation.evaluators import NEGATIVES_NAMES, LinkScores, evaluate_link_scores
from nodeloom.evaluation.metrics import count_higher_negatives
from nodeloom.evaluation.results import EvaluationResult
from nodeloom.graph.interactions import Interactions
from nodeloom.graph.pairs import Mask, Pairs, PairSet
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.runtime.formatting import format_count
from nodeloom.tasks.link_prediction.evaluation import (
    MAX_TEST_EDGES,
    MIN_TEST_EDGES,
    NEGATIVES_PER_EDGE,
    NOT_EVALUATED,
    describe_unevaluated,
    find_representatives,
    label_held_out,
    match_by_distance,
)
from nodeloom.tasks.link_prediction.held_out import HeldOutRows
from nodeloom.tasks.link_prediction.inputs import LinkInputs

PARTNER_COUNT = 25  # of the hard negatives, at most, where pairs repeat


@dataclass(frozen=True, eq=False)
class ForecastTest:
    """Held-out `rows`, each at its own time, or without times in the period after the last event of `table`."""

    table: TimelineFeatureTable
    rows: Interactions
    later_pairs: Pairs  # those of all held-out rows
    has_repeats: bool
    held_out: HeldOutRows | None = None  # if they are the user's
    last_time: float = -np.inf  # of the training rows

    @cached_property
    def positives(self) -> Interactions:
        """The rows whose endpoints both have an earlier event, since a first event reveals that its node exists."""
        space = self.table.space
        rows = replace(self.rows, pairs=orient_pairs(self.rows.pairs, space))
        if rows.times is None:
            rows = Interactions.from_pairs(orient_pairs(PairSet(rows.pairs, space.directed).pairs, space))
        else:
            rows = rows.select_rows(~np.isnan(rows.times))
        is_active = (self.count_events(rows.pairs, self.find_cutoffs(rows)[:, None]) > 0).all(axis=1)
        return rows.select_rows(is_active & space.contains(rows.pairs) & (rows.pairs[:, 0] != rows.pairs[:, 1]))

    @property
    def is_measurable(self) -> bool:
        return len(self.positives) >= MIN_TEST_EDGES

    def describe(self) -> Diagnostics:
        assert self.held_out is not None
        times = self.rows.times
        count = len(PairSet(self.rows.pairs, self.table.space.directed) if times is None else self.rows)
        diagnostics = describe_unevaluated(self.held_out, count, len(self.positives))
        if times is not None and (early_count := int(np.sum(times < self.last_time))):
            edges = format_count(early_count, f"{self.held_out.name} edge")
            warning = f"{edges} earlier than the last training edge, so the metrics are not those of a forecast"
            diagnostics += (Diagnostic("split", warning, is_warning=True),)
        return diagnostics

    def evaluate_given(self, scorer: ForecastScorer, context: RunContext) -> EvaluationResult:
        assert self.held_out is not None
        result = self.evaluate(scorer, MAX_TEST_EDGES, context, self.held_out.non_edges)
        return label_held_out(result, self.held_out) if result.metrics["edges"] else result

    def find_cutoffs(self, rows: Interactions) -> Int64Array:
        return self.table.timeline.find_cutoffs(np.full(len(rows), np.nan) if rows.times is None else rows.times)

    def count_events(self, nodes: AnyArray, cutoffs: AnyArray) -> Int64Array:
        """Return the number of events of each of `nodes` before `cutoffs`, which broadcast to its shape."""
        cutoffs = np.broadcast_to(cutoffs, nodes.shape).ravel()
        spans = (self.table.timeline.find_events(nodes.ravel(), channel, cutoffs) for channel in (OUTGOING, INCOMING))
        return np.asarray(sum(stops - starts for starts, stops in spans)).reshape(nodes.shape)

    def list_likely_targets(self, sources: Int32Array, cutoffs: Int64Array, rng: np.random.Generator) -> Int32Array:
        """Return each source's latest targets, if pairs repeat, and then those of the latest events, each once."""
        timeline = self.table.timeline
        steps = np.arange(1, NEGATIVES_PER_EDGE + 1)
        numbers = (cutoffs[:, None] - steps).clip(0)
        targets = np.where(timeline.events.is_context[numbers], PADDING_INDEX, timeline.events.targets[numbers])
        if self.has_repeats:
            starts, stops = timeline.find_events(sources, OUTGOING, cutoffs)
            positions = stops[:, None] - steps[::-1]
            is_partner = (positions >= starts[:, None]) & (steps[::-1] <= PARTNER_COUNT)
            targets = np.where(is_partner, timeline.by_time[positions.clip(0)] & LOW_BITS, targets)
        targets = np.sort(targets, axis=1)
        targets[np.diff(targets, axis=1, prepend=PADDING_INDEX) == 0] = PADDING_INDEX
        return rng.permuted(targets, axis=1).astype(np.int32)

    def find_valid_negatives(self, pairs: AnyArray, rows: Interactions) -> Mask:
        """`pairs` is `[rows, negatives, 2]`. A negative has two active endpoints, and no event at the row's time."""
        timeline = self.table.timeline
        space = self.table.space
        flat = pairs.reshape(-1, 2).clip(0)
        cutoffs = self.find_cutoffs(rows).repeat(pairs.shape[1])
        is_valid = (pairs >= 0).all(axis=2).ravel() & (flat[:, 0] != flat[:, 1]) & space.contains(flat)
        is_valid &= (self.count_events(flat, cutoffs[:, None]) > 0).all(axis=1)
        if rows.times is None:
            is_valid &= ~PairSet(self.later_pairs, space.directed).contains(flat)
            stops = cutoffs
        else:
            stops = timeline.events.times.searchsorted(rows.times, "right").repeat(pairs.shape[1])
        earlier_counts = timeline.count_pair_events(flat, cutoffs) if self.has_repeats else 0
        return np.asarray(is_valid & (timeline.count_pair_events(flat, stops) == earlier_counts)).reshape(len(rows), -1)

    def evaluate(
        self, scorer: ForecastScorer, max_count: int, context: RunContext, given_non_edges: Pairs | None = None
    ) -> EvaluationResult:
        rng = context.create_rng()
        space = self.table.space
        rows = self.positives.select_rows(rng.permutation(len(self.positives))[:max_count])
        if len(rows) < MIN_TEST_EDGES:
            return NOT_EVALUATED
        if self.table.is_symmetric:
            rows = replace(rows, pairs=rng.permuted(rows.pairs, axis=1))
        cutoffs = self.find_cutoffs(rows)
        sources, targets = rows.pairs.T
        shape = len(rows), NEGATIVES_PER_EDGE
        own_sources = np.broadcast_to(sources[:, None], shape)
        likely_targets = self.list_likely_targets(sources, cutoffs, rng)
        hard_targets, likelier_targets = match_by_distance(sources, targets, likely_targets, space, rng)
        random_sources = own_sources if rows.times is not None else rng.choice(self.table.list_sources(), shape)
        negatives = {
            "random": np.stack([random_sources, space.sample_targets(random_sources, rng)], axis=2),
            "hard": np.stack([own_sources, hard_targets], axis=2),
            "likelier": np.stack([own_sources, likelier_targets], axis=2),
        }
        if given_non_edges is not None and len(given_non_edges):
            negatives["given"] = orient_pairs(given_non_edges, space)[rng.integers(len(given_non_edges), size=shape)]
        masks = {kind: self.find_valid_negatives(pairs, rows) for kind, pairs in negatives.items()}
        if not masks["hard"].any() or masks["random"].any(axis=1).sum() < MIN_TEST_EDGES:
            return NOT_EVALUATED
        scorer = replace(scorer, table=self.table)

        def compute_model_scores(pairs: Pairs, indices: AnyArray) -> Float64Array:
            return scorer.score_pairs(pairs, None if rows.times is None else rows.times[indices], context)

        def compute_baseline_scores(pairs: Pairs, indices: AnyArray) -> Float64Array:
            return np.asarray(self.count_events(pairs, cutoffs[indices, None]).prod(axis=1), np.float64)

        results: list[dict[str, LinkScores]] = []
        for score in compute_model_scores, compute_baseline_scores:
            positive_scores = score(rows.pairs, np.arange(len(rows)))
            tables = {kind: np.full(shape, np.nan) for kind in negatives}
            for kind, mask in masks.items():
                tables[kind][mask] = score(negatives[kind][mask], mask.nonzero()[0])
            likelier_counts = count_higher_negatives(positive_scores, tables.pop("likelier"))
            results.append({})
            for kind, table in tables.items():
                if (kept := masks[kind].any(axis=1)).any():
                    offsets = likelier_counts[kept] if kind == "hard" else 0
                    groups = find_representatives(rows.pairs[kept])
                    results[-1][kind] = LinkScores(positive_scores[kept], table[kept], groups, offsets)
        distinct_count = len(PairSet(negatives["random"][masks["random"]], space.directed))
        return self.describe_result(evaluate_link_scores(results[0], results[1], distinct_count, rng, context))

    def describe_result(self, result: EvaluationResult) -> EvaluationResult:
        names = {"hard": "equally recent targets of its source or of others"}
        if self.rows.times is None:
            remark = "The held-out pairs are scored without their times, from the events before all of them."
        else:
            remark = "Each held-out event is scored from all earlier events, the held-out ones included."
            names["random"] = "random targets for its source"
        tables = list(result.tables)
        for kind, name in names.items():
            tables = [table._replace(caption=table.caption.replace(NEGATIVES_NAMES[kind], name)) for table in tables]
        return replace(result, tables=tuple(tables), remarks=(remark, *result.remarks))


def build_given_test(inputs: LinkInputs, table: TimelineFeatureTable) -> ForecastTest | None:
    """Return None if no edge is held out. Held-out rows with times become the history of later ones."""
    if (held_out := inputs.held_out) is None:
        return None
    rows = held_out.rows
    last_time = table.timeline.last_time
    if rows.times is None or np.isnan(rows.times).all():
        rows = replace(rows, times=None)
    else:
        table = table.add_interactions(held_out.all_rows)
    return ForecastTest(table, rows, held_out.all_rows.pairs, inputs.has_repeats, held_out, last_time)
