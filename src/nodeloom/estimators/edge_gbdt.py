"""Gradient-boosted trees on the features of edge rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from nodeloom.backends.array_types import AnyArray, Float32Array
from nodeloom.estimators.edge_dataset import EdgeDataset, is_binary_target
from nodeloom.estimators.gbdt import MAX_OUTPUT_COUNT, MAX_ROUNDS, Forest, TabularDataset, fit_gbdt, import_lightgbm
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import LabelTarget, MulticlassTarget, MultilabelTarget, Target
from nodeloom.features.correlation import select_correlated_features
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.thread_limits import limit_threads_after_fork

MAX_TRAINING_CELLS = {"low": 2_000_000, "medium": 10_000_000, "high": 24_000_000}  # rows × features × trees per round
LEARNING_RATES = {"low": (0.25, 0.3), "medium": (0.12, 0.15), "high": (0.07, 0.09)}  # with random thresholds, without
FEATURE_FRACTIONS = {"low": 0.3, "medium": 0.35, "high": 0.6}
MAX_EARLY_STOPPING_ROWS = 30_000
MAX_WORD_COUNT = 64
MAX_RANDOMIZED_ROWS = 30_000  # up to which thresholds are random, which overfits less but needs more rounds
BAGGED_ROUND_FACTOR = 1.25  # an average of randomized models overfits later than the one that was validated
UNVALIDATED_ROUNDS = 50
MIN_ROWS_PER_THREAD = 10_000
MISSING_VALUE = -1e6  # below every feature, so that one split separates it


def build_tree_features(features: Float32Array, words: csr_array, word_columns: AnyArray) -> Float32Array:
    features = np.where(np.isnan(features), np.float32(MISSING_VALUE), features)
    return np.hstack([features, words[:, word_columns].toarray()]) if len(word_columns) else features


@dataclass(frozen=True, eq=False)
class EdgeGBDTPredictor:
    model_strings: tuple[str, ...]  # one model, or one for each label of a multilabel target
    word_columns: AnyArray

    @cached_property
    def forests(self) -> list[Forest]:
        return list(map(Forest.from_model_string, self.model_strings))

    def predict(self, data: EdgeDataset, context: RunContext) -> AnyArray:
        return data.predict_rows([self], context)

    def compute_scores(self, features: Float32Array, words: csr_array) -> AnyArray:
        features = build_tree_features(features, words, self.word_columns)
        return np.hstack([forest.predict(features) for forest in self.forests])

    def compute_contributions(self, features: Float32Array, words: csr_array) -> AnyArray:
        """Return the Shapley values (Lundberg and others, 2020)."""
        count = features.shape[1]
        features = build_tree_features(features, words, self.word_columns)
        boosters = (import_lightgbm().Booster(model_str=model_string) for model_string in self.model_strings)
        values = np.hstack([booster.predict(features, pred_contrib=True) for booster in boosters])
        values = values.reshape(-1, features.shape[1] + 1).T[:-1]
        contributions = np.zeros((count + words.shape[1], values.shape[1]))
        contributions[np.r_[:count, count + self.word_columns]] = values
        return contributions


@dataclass(frozen=True)
class EdgeGBDTEstimator:
    stops_early: ClassVar[bool] = True
    rounds: tuple[int, ...] = ()  # of each model. By default, early stopping chooses.
    is_randomized: bool | None = None

    @classmethod
    def list_candidates(cls, data: EdgeDataset) -> dict[str, Self]:
        if data.target.output_count > MAX_OUTPUT_COUNT:
            return {}
        import_lightgbm()  # before the threads that fit the folds start
        return {"boosted trees": cls()}

    def fit(self, data: EdgeDataset, split: Split, context: RunContext) -> FitResult[EdgeGBDTPredictor]:
        target = data.target
        tree_count = 1 if is_binary_target(target) else target.output_count
        cells_per_row = len(data.names) * tree_count * data.target_count
        train = data.sample_rows(split.train, MAX_TRAINING_CELLS[data.effort] // cells_per_row)
        validation = data.sample_rows(split.validation, MAX_EARLY_STOPPING_ROWS)
        rows = train[0]
        word_columns = np.zeros(0, np.int64)
        if data.words.names:
            word_columns = select_correlated_features(
                abs(data.gather_words(rows)), target.encode_targets(rows), MAX_WORD_COUNT
            )
        tables, validation_tables = (build_tables(data, *sample, word_columns) for sample in (train, validation))
        is_randomized = len(rows) <= MAX_RANDOMIZED_ROWS if self.is_randomized is None else self.is_randomized
        parameters = select_objective(target) | {
            "learning_rate": LEARNING_RATES[data.effort][not is_randomized],
            "extra_trees": is_randomized,
            "num_leaves": min(max(math.isqrt(len(rows)) // 4, 4), 32),
            "min_data_in_leaf": min(max(len(rows) // 50, 2), 20),
            "lambda_l2": min(max(len(rows) / 100, 1), 10),
            "feature_fraction": FEATURE_FRACTIONS[data.effort],
            "num_threads": min(limit_threads_after_fork(context).thread_count, len(rows) // MIN_ROWS_PER_THREAD + 1),
        }
        rounds = self.rounds or (MAX_ROUNDS if len(split.validation) else UNVALIDATED_ROUNDS,) * len(tables)
        rng = context.create_rng()
        metric = target.explicit_metric
        fits = [
            fit_gbdt(parameters, add_absent_classes(table, target), held_out, count, rng, context, metric)
            for table, held_out, count in zip(tables, validation_tables, rounds, strict=True)
        ]
        predictor = EdgeGBDTPredictor(tuple(model_string for model_string, _ in fits), word_columns)
        factor = BAGGED_ROUND_FACTOR if is_randomized else 1
        tuned = replace(self, rounds=tuple(round(factor * count) for _, count in fits), is_randomized=is_randomized)
        return FitResult(predictor, tuned_estimator=tuned)


def select_objective(target: Target) -> dict[str, Any]:
    if isinstance(target, MulticlassTarget) and target.output_count > 2:
        return {"objective": "multiclass", "num_class": target.output_count}
    return {"objective": "binary" if isinstance(target, LabelTarget) else "regression"}


def build_tables(data: EdgeDataset, rows: Indices, offsets: AnyArray, word_columns: AnyArray) -> list[TabularDataset]:
    """Return the table of each model. `rows` and `offsets` are from `EdgeDataset.sample_rows`."""
    features = build_tree_features(data.gather_features(rows), data.gather_words(rows), word_columns)
    y_true = data.target.get_training_values()[rows]
    if isinstance(data.target, MultilabelTarget):
        return [TabularDataset(features, column.astype(np.float32)) for column in y_true.T]
    if not offsets.any():
        return [TabularDataset(features, y_true)]
    return [TabularDataset(features, y_true, np.tile(offsets, (len(rows), 1) if len(offsets) > 1 else len(rows)))]


def add_absent_classes(table: TabularDataset, target: Target) -> TabularDataset:
    """Add a row without features for each class that `table` lacks, whose logit would otherwise start near -35."""
    if not isinstance(target, LabelTarget):
        return table
    class_count = target.output_count if isinstance(target, MulticlassTarget) else 2
    absent = np.setdiff1d(np.arange(class_count), table.y_true).astype(table.y_true.dtype)
    if not len(absent):
        return table
    features = np.pad(table.features, ((0, len(absent)), (0, 0)), constant_values=MISSING_VALUE)
    offsets = table.init_score
    if offsets is not None:
        offsets = np.concatenate([offsets, offsets[:1].repeat(len(absent), axis=0)])
    return TabularDataset(features, np.r_[table.y_true, absent], offsets)
