"""Training and weighting the candidates of `classify_edges`, so that no row is predicted by a model trained on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import AnyArray
from nodeloom.estimators.edge_dataset import BaggedPredictor, EdgeDataset
from nodeloom.estimators.registry import get_estimator_class, list_estimators
from nodeloom.evaluation.splitters import (
    NO_INDICES,
    Indices,
    Split,
    StratifiedSplitter,
    expand_to_groups,
    select_representatives,
)
from nodeloom.evaluation.targets import Target
from nodeloom.features.edge_visibility import CrossFitting, LabelDelay, select_by_size
from nodeloom.model_selection.ensemble import Ensemble, describe_selection, fit_ensemble
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.runtime.diagnostics import Diagnostics
from nodeloom.runtime.progress import Progress
from nodeloom.tasks.edge_prediction.effort import EffortPlan
from nodeloom.tasks.edge_prediction.featurizer import EdgeFeatureBuilder

MIN_EVALUATED_GROUPS = 5
MIN_CALIBRATION_COUNT = 10  # of the validation rows
SCALE_PRIOR_STRENGTH = 20  # in training rows
MIN_THINNED_COUNTS = 50_000, 2500  # of the validation rows, and of those outside the largest stratum


class TrainedEnsemble(NamedTuple):
    ensemble: Ensemble[BaggedPredictor]
    data: EdgeDataset  # with every training and validation label visible
    validation: Indices
    estimates: AnyArray  # of the `validation` rows, on whose labels they do not depend
    diagnostics: Diagnostics


def train_with_folds(
    builder: EdgeFeatureBuilder,
    target: Target,
    split: Split,
    is_trained: AnyArray,
    plan: EffortPlan,
    context: RunContext,
) -> TrainedEnsemble:
    """Nested cross-validation: a fold's labels reach neither the targets nor the features that its predictor trains on.

    Leaving out the targets alone is not enough. If rows i and j are in each other's features, training on row j
    teaches the product of their labels, from which the features of row i give its label back.
    """
    visibility = builder.featurizer.visibility
    assert isinstance(visibility, CrossFitting)
    # The average of the folds' predictors has seen most rows even if each sees a part. A rare word needs them all.
    row_count = plan.row_use_count * len(split.train) / visibility.fold_count
    row_count = np.clip(len(split.train) if builder.words.names else row_count, *plan.fold_row_range)
    datasets = builder.build_fold_datasets(target, split.train, int(row_count), plan.effort)
    candidates = {}
    for name, estimator in list_candidates(datasets[0]).items():
        splits = [build_fold_split(data, estimator.stops_early, context) for data in datasets]
        candidates[name] = fit_members(estimator, datasets, splits, context.with_section(name))
    del datasets
    data = builder.build_dataset(target, is_trained, is_trained, plan.effort)
    rows = split.validation
    if not len(rows):
        folds = visibility.assign_folds(builder.rows, builder.groups)
        rows = visibility.select_evaluable_rows(folds, builder.groups, split.train, None)
        rows = thin_validation_rows(rows, target, builder.groups)
    outputs = {name: candidate.predict(data, context, rows) for name, candidate in candidates.items()}
    selected, estimates, notes = select_candidates(outputs, target, split.train, rows, context)
    if len(split.validation):
        del data  # so that two sets of label features never share the memory
        data = builder.build_dataset(target, builder.history.is_labeled, is_trained, plan.effort)
    return TrainedEnsemble(replace_members(selected, candidates), data, rows, estimates, notes)


def train_with_times(
    builder: EdgeFeatureBuilder,
    target: Target,
    split: Split,
    is_trained: AnyArray,
    plan: EffortPlan,
    context: RunContext,
) -> TrainedEnsemble:
    """Validate each candidate once, and refit the selected ones in bags. No two rows are in each other's features."""
    rows = split.validation
    visibility = builder.featurizer.visibility
    assert isinstance(visibility, LabelDelay)
    has_cold_keys = visibility.cross_fitting is not None  # whose validation rows may precede training rows
    is_visible = builder.history.is_labeled
    is_visible[rows] = not has_cold_keys
    data = builder.build_dataset(target, is_visible, is_trained, plan.effort)
    if (cross_fitting := visibility.cross_fitting) is not None and split.refit:
        folds = cross_fitting.assign_folds(builder.rows, builder.groups)
        rows = cross_fitting.select_evaluable_rows(folds, builder.groups, rows, 0)
        targets = builder.rows.targets
        train = split.train[~np.isin(targets[split.train], targets[rows[folds.target_folds[rows] >= 0]])]
        split = replace(split, train=train) if len(train) else split
    learnable_split = replace(split, validation=target.filter_learnable(rows))
    with threadpool_limits(1, "blas"):
        results = {
            name: estimator.fit(data, learnable_split, context.with_section(name))
            for name, estimator in list_candidates(data).items()
        }
    outputs = {name: data.predict_rows([result.predictor], context, rows) for name, result in results.items()}
    selected, estimates, notes = select_candidates(outputs, target, split.train, rows, context)
    if has_cold_keys and len(rows):
        del data
        data = builder.build_dataset(target, builder.history.is_labeled, is_trained, plan.effort)
    train = target.filter_learnable(np.flatnonzero(is_trained))
    bag_count = int(select_by_size(plan.bag_counts, len(train)))
    splits = [Split(train[data.bags[train] % bag_count != bag]) for bag in range(bag_count)]
    candidates = {
        name: fit_members(results[name].tuned_estimator, [data] * bag_count, splits, context.with_section(name))
        for name in selected.members
    }
    return TrainedEnsemble(replace_members(selected, candidates), data, rows, estimates, notes)


def list_candidates(data: EdgeDataset) -> dict[str, Any]:
    classes = (get_estimator_class("edge", name) for name in list_estimators("edge"))
    return {title: estimator for each in classes for title, estimator in each.list_candidates(data).items()}


def build_fold_split(data: EdgeDataset, stops_early: bool, context: RunContext) -> Split:
    """Early stopping takes a part of the sample, since the fold's own labels must not choose the rounds."""
    assert data.sample is not None
    rows = data.sample.rows
    if not stops_early or not len(rows):
        return Split(rows)
    distinct = select_representatives(rows, data.groups)
    drawn = StratifiedSplitter(data.target.get_strata(distinct)).split(distinct, context.create_rng())
    return expand_to_groups(drawn, rows, data.groups)


def fit_members(
    estimator: Any, datasets: Sequence[EdgeDataset], splits: Sequence[Split], context: RunContext
) -> BaggedPredictor:
    """Fit a member on each of `splits`, in parallel. Each has its own seed, and the first logs its training curve."""

    def fit_member(index: int) -> Any:
        seed = int(context.derive_key(RandomStream.TRAINING, index))
        workers = max(context.thread_count // len(splits), 1)
        member_context = replace(context, seed=seed, workers=workers, quiet=True, log=None if index else context.log)
        split = splits[index]
        return estimator.fit(datasets[index], split, member_context).predictor if len(split.train) else None

    members = []
    with Progress(context.section, len(splits), "fits", context.quiet) as progress, threadpool_limits(1, "blas"):
        for member in context.pool.map(fit_member, range(len(splits))):
            members.append(member)
            progress.advance(1)
    return BaggedPredictor(tuple(members))


def thin_validation_rows(rows: Indices, target: Target, groups: AnyArray) -> Indices:
    """Return the `rows` that select, calibrate and evaluate: all, or of many a sample, or of very few groups none."""
    if pl.Series(groups[rows]).n_unique() < MIN_EVALUATED_GROUPS:
        return NO_INDICES
    min_count, min_rare_count = MIN_THINNED_COUNTS
    rare_count = len(rows) - np.bincount(target.get_strata(rows)).max()
    fraction = max(min_count / len(rows), min_rare_count / max(rare_count, 1))
    sample = rows[groups[rows] / 2.0**64 < fraction]
    return sample if len(sample) >= min_count / 2 else rows  # a few large groups may all be missed


def select_candidates(
    outputs: dict[str, AnyArray], target: Target, train: Indices, rows: Indices, context: RunContext
) -> tuple[Ensemble[str], AnyArray, Diagnostics]:
    """Return the weighted candidates, their estimates for the validation `rows`, and notes on the comparison."""
    learnable = target.filter_learnable(rows)
    weighted = fit_ensemble(outputs, target, learnable, context)
    if len(learnable) < MIN_CALIBRATION_COUNT:  # nothing corrects a model that overfits its few labels
        factor = len(train) / (len(train) + SCALE_PRIOR_STRENGTH)
        weighted = replace(weighted, scales=tuple(factor * scale for scale in weighted.scales))
    scales = zip(weighted.members, weighted.scales, strict=True)
    estimates = {name: target.outputs_to_estimates(scale * outputs[name][learnable]) for name, scale in scales}
    selected = weighted.prune_members()
    notes = describe_selection(selected, estimates, target, learnable, context)
    return selected, selected.combine_outputs(lambda name: outputs[name][rows], target), notes


def replace_members(selected: Ensemble[str], candidates: dict[str, BaggedPredictor]) -> Ensemble[BaggedPredictor]:
    # A NumPy weight would promote the outputs to another precision than the float of a loaded model does.
    weights = tuple(map(float, selected.weights))
    return Ensemble(tuple(candidates[name] for name in selected.members), selected.scales, weights)
