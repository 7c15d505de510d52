"""From held-out predictions, link scores or triple ranks to an `EvaluationResult`, with a baseline and a verdict."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.evaluation import metrics
from nodeloom.evaluation.metrics import Metric, Scores, WeightedMetric
from nodeloom.evaluation.ranking import ClassProbabilities
from nodeloom.evaluation.results import ERROR_METRICS, EvaluationResult, MetricTable, MetricValue
from nodeloom.evaluation.splitters import sample_strata
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.events import HeldOutPredictions, HeldOutRanks, HeldOutScores
from nodeloom.runtime.formatting import format_count

BOOTSTRAP_SAMPLE_COUNT = 400
MAX_BOOTSTRAP_CELLS = 40_000  # examples × ranked classes
BOOTSTRAP_ROW_LIMITS = 1000, 10_000
PERMUTATION_COUNT = 1000
MAX_PERMUTED_EXAMPLES = 10_000
MAX_DENSE_LABEL_CELLS = 50_000_000
MAX_EXCEEDANCES = 10  # of 1,000 permutations. Validation examples, which selected the model, are allowed none.
Z_THRESHOLD = 2.5
LINK_Z_THRESHOLD = 3.5  # one random graph in 4,000 passes
NEGATIVES_NAMES = {
    "random": "random non-edges",
    "hard": "equally near non-neighbors of one endpoint",
    "given": "non-edges of the test rows",
}


class LinkScores(NamedTuple):
    positives: AnyArray  # [edges]
    negatives: AnyArray  # [edges, negatives], padded with NaN
    representatives: (
        AnyArray  # [edges]: the first row with the same two nodes, since both directions are one observation
    )
    rank_offsets: AnyArray | int = 0  # further negatives above each edge, which count in its rank but not in the AUC

    def compute_ranks(self) -> AnyArray:
        return np.asarray(1 + metrics.count_higher_negatives(self.positives, self.negatives) + self.rank_offsets)

    def build_metric(self) -> WeightedMetric:
        metric = metrics.build_link_metric(self.positives, self.negatives, self.rank_offsets)
        return lambda weights: metric(weights[self.representatives])


def evaluate_predictions(
    metric: metrics.Metric,
    y_true: Any,
    y_pred: Any,
    y_baseline: Any,
    rng: np.random.Generator,
    context: RunContext,
    *,
    subset: str,
    noun: str,
    baseline_name: str,
    groups: AnyArray | None = None,
    probabilities: ClassProbabilities | None = None,
    metric_names: Sequence[str] = (),
) -> EvaluationResult:
    """Evaluate on the examples of `subset`, such as "test". `noun` names an example, such as "node".

    Examples with equal `groups`, numbered from 0 without gaps, are one observation in the interval and the test.
    `metric_names` select and order the scores of `metric` and of `probabilities`. By default all are reported.
    """

    def build_metric(y_pred: Any, probabilities: ClassProbabilities | None, rows: Any) -> WeightedMetric:
        parts: list[WeightedMetric] = [partial(metric, y_true[rows], y_pred[rows])]
        if is_multilabel:
            parts = [metrics.build_multilabel_metric(y_true[rows], y_pred[rows])]
        if probabilities is not None:
            parts.append(probabilities.select_rows(rows).build_metric())
        return lambda weights: {name: score for part in parts for name, score in part(weights).items()}

    count = y_true.shape[0]
    is_multilabel = metric is metrics.compute_multilabel_metrics
    context.log_event(HeldOutPredictions(y_true, y_pred))
    scores = build_metric(y_pred, probabilities, slice(None))(np.ones(count))
    scores = {name: scores[name] for name in metric_names or scores if name in scores}
    baseline = build_metric(y_baseline, probabilities and probabilities.build_baseline(), slice(None))(np.ones(count))

    # Large strata are thinned. An example that represents m others has the sum of m exponential weights.
    rows = np.arange(count) if groups is None else np.unique(groups, return_index=True)[1]
    is_multiclass = y_true.ndim == 1 and y_true.dtype.kind != "f"
    classes = y_true[rows].astype(np.intp) if is_multiclass else np.zeros(len(rows), np.intp)
    strata = 2 * classes + (y_true[rows] == y_pred[rows]) if is_multiclass else classes
    width = 1 if probabilities is None else len(probabilities.list_ranked_classes()) or 1
    sample, multiplicities = sample_strata(strata, int(np.clip(MAX_BOOTSTRAP_CELLS // width, *BOOTSTRAP_ROW_LIMITS)))
    if groups is None:
        sampled_rows = sample
        members = np.arange(len(sample))
    else:
        members = np.full(len(rows), -1)
        members[sample] = np.arange(len(sample))
        sampled_rows = np.flatnonzero(members[groups] >= 0)
        members = members[groups[sampled_rows]]
    sampled_metric = build_metric(y_pred, probabilities, sampled_rows)
    samples = [sampled_metric(rng.standard_gamma(multiplicities)[members]) for _ in range(BOOTSTRAP_SAMPLE_COUNT)]
    counts = dict.fromkeys(scores, len(rows))
    if probabilities is not None and probabilities.positive_index is not None:
        rare_count = max(np.bincount(classes, minlength=2)[:2].min(), 1)
        counts |= dict.fromkeys(scores.keys() - {"accuracy", "macro_f1"}, rare_count)
    values = tuple(estimate_interval(name, scores, baseline, samples, counts[name], rng) for name in scores)
    table = MetricTable(f"On {describe_subset(count, subset, noun)}", baseline_name, values)

    rows = rows[sample_strata(classes, MAX_PERMUTED_EXAMPLES)[0]]
    if is_multiclass and probabilities is not None and values[0].name != "accuracy":
        # A few predictions of a rare class say less than the ranks do.
        ranks = pl.DataFrame(probabilities.probabilities[rows], orient="row").select(pl.all().rank()).to_numpy()
        ranks = np.c_[ranks, np.zeros(len(rows))]
        arguments: tuple[Metric, Any, Any] = compute_mean_rank, np.minimum(y_true[rows], ranks.shape[1] - 1), ranks
    elif is_multilabel and len(rows) * y_true.shape[1] <= MAX_DENSE_LABEL_CELLS:
        indicators = y_true[rows].astype(bool).toarray()
        arguments = partial(count_true_positives, indicators), np.arange(len(rows)), y_pred[rows].nonzero()
    else:
        arguments = metric, y_true[rows], y_pred[rows]
    has_signal = count_permutation_exceedances(*arguments, rng) < (1 if subset == "validation" else MAX_EXCEEDANCES)
    failure = f"on these {noun}s, the predictions are not significantly better than permuted ones"
    fields = {"held_out": subset, f"{noun}s": count, **table.to_json(), "signal": has_signal}
    return EvaluationResult(fields, (table,), describe_signal(table, has_signal, values[0].beats_baseline, failure))


def count_true_positives(indicators: AnyArray, order: AnyArray, predicted: Any, weights: AnyArray) -> Scores:
    """Match the (row, label) pairs `predicted` with `indicators[order]`. Micro-F1 is proportional to the count."""
    rows, labels = predicted
    return {"true_positives": float(np.count_nonzero(indicators[order[rows], labels]))}


def compute_mean_rank(y_true: AnyArray, ranks: AnyArray, weights: AnyArray) -> Scores:
    """Return the mean rank of each example in the column of its class. For two classes it is linear in the AUC."""
    return {"mean_rank": ranks[np.arange(len(y_true)), y_true] @ weights / len(y_true)}


def evaluate_link_scores(
    scores: dict[str, LinkScores],
    baseline_scores: dict[str, LinkScores],
    distinct_negative_count: int,
    rng: np.random.Generator,
    context: RunContext,
) -> EvaluationResult:
    """Evaluate against each kind of negatives. `distinct_negative_count` counts the random ones."""
    edge_count, negative_count = scores["random"].negatives.shape
    tables = {}
    for kind, (positives, negatives, _, _) in scores.items():
        name = NEGATIVES_NAMES[kind]
        baseline = baseline_scores[kind].build_metric()(np.ones(len(positives)))
        values = bootstrap_metric(scores[kind].build_metric(), baseline, len(positives), rng)
        caption = f"On {format_count(edge_count, 'held-out edge')}, each against up to {negative_count} {name}"
        tables[kind] = MetricTable(caption, "by degrees alone", values)
        ranks = (source[kind].compute_ranks() for source in (scores, baseline_scores))
        context.log_event(HeldOutScores(name, positives, metrics.get_first_negatives(negatives)))
        context.log_event(HeldOutRanks(name, *ranks))
    fields = {kind: table.to_json() for kind, table in tables.items()}
    # The interval treats the negatives as fixed, but a dense graph has few distinct ones.
    has_signal = bool(fields["random"]["interval"]["auc"][0] - 2 / np.sqrt(12 * distinct_negative_count) > 0.5)
    # Without signal, the fraction of negatives that an edge outscores is uniform, with variance 1/12.
    group_sizes = np.bincount(scores["random"].representatives)
    standard_error = np.sqrt(group_sizes @ group_sizes / 12) / edge_count
    has_signal &= bool(fields["random"]["auc"] > 0.5 + LINK_Z_THRESHOLD * standard_error)
    failure = "held-out edges do not score significantly higher than random pairs"
    remarks = describe_signal(tables["random"], has_signal, tables["random"].values[0].beats_baseline, failure)
    return EvaluationResult(
        {"edges": edge_count, "rivals": negative_count, **fields, "signal": has_signal}, tuple(tables.values()), remarks
    )


def evaluate_triple_ranks(
    ranks: AnyArray,
    baseline_ranks: AnyArray,
    negative_counts: AnyArray,
    groups: AnyArray,
    count: int,
    subset: str,
    context: RunContext,
) -> EvaluationResult:
    """Evaluate filtered ranks `[ranked, 2]` of both endpoints. The rest of the `count` triples count as misses.

    The ranked triples of one of `groups`, which are numbered from 0, are one observation in intervals and tests.
    """
    context.log_event(HeldOutRanks("other entities", ranks.ravel(), baseline_ranks.ravel()))
    unseen_count = count - len(ranks)
    ranked_sizes = np.bincount(groups)
    group_sizes = np.r_[ranked_sizes, np.ones(unseen_count)]

    def compute_gains(ranks: AnyArray) -> dict[str, AnyArray]:
        gains = metrics.compute_rank_gains(ranks, (1, 3, 10))
        return {name: np.bincount(groups, values.mean(axis=1), len(group_sizes)) for name, values in gains.items()}

    def compute_scores(weights: AnyArray) -> metrics.Scores:
        return {name: values @ weights / (group_sizes @ weights) for name, values in gains.items()}

    gains = compute_gains(ranks)
    baseline_gains = compute_gains(baseline_ranks)
    baseline = {name: values.sum() / count for name, values in baseline_gains.items()}
    caption = f"Filtered ranks of both endpoints of {describe_subset(count, subset, 'triple')}"
    values = bootstrap_metric(compute_scores, baseline, len(group_sizes), np.random.default_rng(0))
    table = MetricTable(caption, "by frequency alone", values)
    # A uniform relative rank has variance 1/12, which a few triples could not estimate reliably.
    margins = ((negative_counts / 2 + 1 - ranks) / np.maximum(negative_counts, 1)).mean(axis=1)
    has_signal = bool(margins.sum() > Z_THRESHOLD * (ranked_sizes @ ranked_sizes / 12) ** 0.5)
    beats_baseline = is_significantly_positive(gains["mrr"] - baseline_gains["mrr"], Z_THRESHOLD)
    failure = "these triples do not rank significantly higher than random ones"
    remarks = describe_signal(table, has_signal, beats_baseline, failure)
    if unseen_count:
        unseen = format_count(unseen_count, "triple")
        remarks = (f"Counted as misses: {unseen} with an entity or relation not trained on.", *remarks)
    fields = {"held_out": subset, "triples": count, "unseen": unseen_count, **table.to_json()}
    return EvaluationResult(fields | {"signal": has_signal, "beats_baseline": beats_baseline}, (table,), remarks)


def describe_subset(count: int, subset: str, noun: str) -> str:
    caveat = ", which also selected the model, so the scores may be optimistic" if subset == "validation" else ""
    return format_count(count, f"{subset} {noun}") + caveat


def describe_signal(table: MetricTable, has_signal: bool, beats_baseline: bool, failure: str) -> tuple[str, ...]:
    if not has_signal:
        return (f"No signal found: {failure}.",)
    if beats_baseline:
        return ()
    return (f"There is a signal, but the {table.values[0].name} is not significantly better than the baseline's.",)


def bootstrap_metric(
    metric: WeightedMetric, baseline: Scores, example_count: int, rng: np.random.Generator
) -> tuple[MetricValue, ...]:
    """Return the values of `metric` under equal weights, with 95% intervals from the Bayesian bootstrap."""
    samples = [metric(rng.exponential(size=example_count)) for _ in range(BOOTSTRAP_SAMPLE_COUNT)]
    scores = metric(np.ones(example_count))
    return tuple(estimate_interval(name, scores, baseline, samples, example_count, rng) for name in scores)


def estimate_interval(
    name: str, scores: Scores, baseline: Scores, samples: list[Scores], example_count: int, rng: np.random.Generator
) -> MetricValue:
    """Return the score `name` with the 95% interval of its bootstrap `samples`. It rests on `example_count` labels."""
    score = scores[name]
    values = np.array([sample.get(name, score) for sample in samples])
    values += score - values.mean()  # resampling lowers a mean over rare labels
    if name not in ERROR_METRICS:  # the Jeffreys prior, so that 5 correct of 5 is not certainty
        observed, correct, wrong = rng.gamma([example_count, 0.5, 0.5], size=(len(values), 3)).T
        values = (values * observed + correct) / (observed + correct + wrong)
    low, high = np.quantile(values.clip(0, None if name in ERROR_METRICS else 1), [0.025, 0.975])
    return MetricValue(name, float(score), float(baseline[name]), (float(min(low, score)), float(max(high, score))))


def count_permutation_exceedances(metric: Metric, y_true: Any, y_pred: Any, rng: np.random.Generator) -> int:
    """Count the permutations of `y_true`, out of `PERMUTATION_COUNT`, on which `y_pred` scores at least as well."""
    weights = np.ones(y_true.shape[0])
    name, score = next(iter(metric(y_true, y_pred, weights).items()))
    permuted = (y_true[rng.permutation(len(weights))] for _ in range(PERMUTATION_COUNT))
    scores = np.array([metric(labels, y_pred, weights)[name] for labels in permuted])
    return int(np.sum((score - scores if name in ERROR_METRICS else scores - score) >= -1e-9 * score))


def is_significantly_positive(differences: AnyArray, z_threshold: float) -> bool:
    """Return whether the mean is more than `z_threshold` standard errors above zero."""
    return bool(differences.mean() > z_threshold * differences.std() / len(differences) ** 0.5)
