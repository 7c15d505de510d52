"""Gradient-boosted trees on graph statistics and selected Weisfeiler-Lehman counts, averaged over the folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nodeloom.backends.array_types import AnyArray, Int64Array
from nodeloom.estimators.gaussian_process import MAX_TRAINING_RATIO, compute_max_example_count
from nodeloom.estimators.gbdt import MAX_OUTPUT_COUNT, MAX_ROUNDS, MIN_ROUNDS, Forest, TabularDataset, fit_gbdt
from nodeloom.estimators.graph_dataset import GraphDataset, get_held_out_rows
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import MulticlassTarget, MultilabelTarget, Target
from nodeloom.features.correlation import select_correlated_features
from nodeloom.features.graph_features import GraphFeatures
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.runtime.thread_limits import limit_threads_by_workload

MIN_COLORS = 256
MAX_COLORS = 1024
MAX_COLOR_CELLS = 30_000_000  # training graphs × colors
CHUNK_ROW_COUNT = 2**14
# Graphs × trees per fold. More graphs get fewer trees and a higher learning rate.
TREE_EVALUATION_BUDGETS = {"low": 1_000_000, "medium": 4_000_000, "high": 12_000_000}
MIN_TRAINING_GRAPHS = 200  # below which trees add too little to the Gaussian process for the effort "medium"
MAX_PARALLEL_FOLD_GRAPHS = 100_000  # beyond which one fold at a time uses all threads, in less memory
MAX_FOREST_LABELS = 5000  # of all targets


@dataclass(frozen=True, eq=False)
class GraphBooster:
    color_columns: Int64Array
    model_strings: tuple[str, ...]  # one per label of a multilabel target

    @classmethod
    def fit(
        cls,
        data: GraphDataset,
        fold: Split,
        rng: np.random.Generator,
        context: RunContext,
        round_counts: Sequence[int] = (),
    ) -> tuple[Self, list[int]]:
        """Also return the rounds of each model. `round_counts`, from an earlier fit, replace early stopping."""
        features = data.features
        assert features is not None
        target = data.target
        count = len(fold.train)
        color_count = min(count // 2, MAX_COLORS // math.isqrt(data.shared.target_count), MAX_COLOR_CELLS // count)
        colors = select_colors(data, fold.train, max(color_count, MIN_COLORS))
        x_train = build_feature_matrix(features[fold.train], colors)
        x_validation = build_feature_matrix(features[fold.validation], colors)
        objective, y_columns = select_objective(target)
        budget = TREE_EVALUATION_BUDGETS[data.effort] // data.shared.target_count
        affordable_rounds = budget // (count * len(y_columns) * objective.get("num_class", 1))
        rounds = max(min(MAX_ROUNDS, 2 * count, affordable_rounds), MIN_ROUNDS)
        leaf_count = min(max(math.isqrt(count) // 2, 4), 63)
        parameters = objective | {
            "learning_rate": 0.06 * (MAX_ROUNDS / rounds) ** 0.5,
            "num_leaves": leaf_count,
            "min_data_in_leaf": min(max(math.isqrt(count) // 5, 1), 20),
            "min_data_in_bin": 1,
            "lambda_l2": 3,
            "feature_fraction": 0.3,
            "num_threads": limit_threads_by_workload(context, x_train.size // leaf_count).thread_count,
        }
        datasets = [
            (TabularDataset(x_train, y[fold.train]), TabularDataset(x_validation, y[fold.validation]))
            for y in y_columns
        ]
        fits = [
            fit_gbdt(parameters, *pair, max_rounds, rng, context, target.explicit_metric)
            for pair, max_rounds in zip(datasets, round_counts or [rounds] * len(datasets), strict=True)
        ]
        return cls(colors, tuple(text for text, _ in fits)), [round_count for _, round_count in fits]

    def compute_outputs(self, features: GraphFeatures, output_count: int) -> AnyArray:
        forests = list(map(Forest.from_model_string, self.model_strings))
        chunks = [np.empty((0, output_count))]
        for chunk in features.iter_chunks(CHUNK_ROW_COUNT):
            matrix = build_feature_matrix(chunk, self.color_columns)
            scores = np.hstack([forest.predict(matrix) for forest in forests])
            chunks.append(scores * [-0.5, 0.5] if scores.shape[1] < output_count else scores)  # binary to two logits
        return np.concatenate(chunks)


@dataclass(frozen=True, eq=False)
class GraphGBDTPredictor:
    members: tuple[GraphBooster, ...]

    def predict(self, data: GraphDataset, context: RunContext) -> AnyArray:
        assert data.features is not None
        outputs = (member.compute_outputs(data.features, data.target.output_count) for member in self.members)
        return np.asarray(sum(outputs) / len(self.members))


@dataclass(frozen=True)
class GraphGBDTEstimator:
    @classmethod
    def list_candidates(cls, data: GraphDataset, split: Split) -> dict[str, Self]:
        applies = len(get_held_out_rows(split)) and data.target.output_count <= MAX_OUTPUT_COUNT
        applies = applies and (data.effort == "high" or needs_boosting(data, split))
        return {"boosted trees": cls()} if applies else {}

    def fit(self, data: GraphDataset, split: Split, context: RunContext) -> FitResult[GraphGBDTPredictor]:
        assert data.features is not None
        features = data.features
        folds = data.list_folds(split)
        rng = context.create_rng()
        quiet_context = replace(context, quiet=True)

        def fit_fold(fold: Split, fold_rng: np.random.Generator) -> tuple[GraphBooster, list[int], AnyArray]:
            """Only the first fold logs its training curve, so that the log does not depend on the threads."""
            fold_context = replace(quiet_context, log=context.log if fold is folds[0] else None)
            fold_context = replace(fold_context, workers=1) if is_parallel else fold_context
            member, round_counts = GraphBooster.fit(data, fold, fold_rng, fold_context)
            return member, round_counts, member.compute_outputs(features[fold.test], data.target.output_count)

        is_parallel = len(folds) > 1 and len(split.train) <= MAX_PARALLEL_FOLD_GRAPHS
        rngs = rng.spawn(len(folds)) if split.folds else [rng]
        fits = []
        with Progress("boosted trees", len(folds), "folds", context.quiet) as progress:
            for fit in (context.pool.map if is_parallel else map)(fit_fold, folds, rngs):
                fits.append(fit)
                progress.advance(1)
        members, round_counts, fold_outputs = map(list, zip(*fits, strict=True))
        if len(rows := data.get_final_rows(split)) > len(split.train):
            members = [GraphBooster.fit(data, Split(rows), rng, quiet_context, round_counts[0])[0]]
        return FitResult(GraphGBDTPredictor(tuple(members)), data.scatter_fold_outputs(split, fold_outputs))


def uses_forest(data: GraphDataset, split: Split) -> bool:
    """Return whether `auto` tries extra trees, which beat boosted ones on a few thousand molecules."""
    min_count = 0 if data.effort == "high" else MIN_TRAINING_GRAPHS
    is_small = min_count <= len(split.train) <= MAX_FOREST_LABELS / data.shared.target_count
    return data.is_molecular and data.is_binary and is_small and data.effort != "low"


def needs_boosting(data: GraphDataset, split: Split) -> bool:
    """Return whether boosted trees pay for their time below the effort "high"."""
    count = len(split.train)
    max_count = compute_max_example_count(data)
    has_attributes = data.inputs.graph_features.shape[1] > 0
    if data.effort == "low":
        return count > (max_count if has_attributes else MAX_TRAINING_RATIO * max_count)
    if count > max_count:  # the Gaussian process sees only a sample
        return True
    if count < MIN_TRAINING_GRAPHS or uses_forest(data, split):
        return False
    return has_attributes or not data.is_molecular


def select_colors(data: GraphDataset, rows: Indices, count: int) -> Int64Array:
    assert data.features is not None
    counts = data.features[rows].stack_color_counts()
    return select_correlated_features(counts, data.target.encode_targets(rows), count)


def select_objective(target: Target) -> tuple[dict[str, Any], list[AnyArray]]:
    """Return LightGBM's objective parameters, and the labels of each model to train."""
    y_true = target.get_training_values().astype(np.float32)
    if isinstance(target, MultilabelTarget):
        return {"objective": "binary"}, list(y_true.T)
    if isinstance(target, MulticlassTarget) and target.output_count > 2:
        return {"objective": "multiclass", "num_class": target.output_count}, [y_true]
    return {"objective": "binary" if isinstance(target, MulticlassTarget) else "regression"}, [y_true]


def build_feature_matrix(features: GraphFeatures, color_columns: Int64Array) -> AnyArray:
    return np.hstack([features.statistics, features.stack_color_counts()[:, color_columns].toarray()])
