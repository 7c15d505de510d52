"""Gradient-boosted trees on node features, for a multiclass or regression target."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse

from nodeloom.backends.array_types import AnyArray
from nodeloom.estimators.gbdt import MAX_ROUNDS, MIN_ROUNDS, Forest, TabularDataset, fit_gbdt
from nodeloom.estimators.node_dataset import CandidatePlan, NodeDataset
from nodeloom.estimators.node_features import FeatureGroup, NodePredictor
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.evaluation.targets import MulticlassTarget
from nodeloom.io.blocks import iter_row_blocks
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.thread_limits import limit_threads_by_workload

TREE_EVALUATION_BUDGET = 200_000_000  # nodes × trees. A large graph gets fewer trees and a higher learning rate.


@dataclass(frozen=True, eq=False)
class NodeGBDTPredictor(NodePredictor):
    model_string: str

    @cached_property
    def forest(self) -> Forest:
        return Forest.from_model_string(self.model_string)

    def predict(self, data: NodeDataset, context: RunContext) -> AnyArray:
        return predict_in_chunks(self.forest, data.get_blocks(self.feature_groups, self.seed_labels))


@dataclass(frozen=True)
class NodeGBDTEstimator:
    # Each column costs time, and a single word or a weak principal component adds little.
    feature_groups: tuple[FeatureGroup, ...] = ("reduced_attributes", "neighborhood")
    rounds: int | None = None

    @classmethod
    def list_candidates(cls, data: NodeDataset, plan: CandidatePlan) -> dict[str, Self]:
        if not data.suits_trees or not plan.affords_trees:
            return {}
        # Where neighbors share their classes, trees add to the networks only by the columns of a table.
        has_columns = not data.is_plain or data.aggregates or not all(map(issparse, data.attributes))
        if plan.is_homophilous and not has_columns and not plan.is_exhaustive:
            return {}
        groups: tuple[FeatureGroup, ...] = ("reduced_attributes", *data.graph_groups)
        if plan.is_transductive:
            groups += ("leading_embeddings", "labels") if data.state.embedder else ("labels",)
        return {"boosted trees": cls((*groups, "labels") if data.state.metapaths else groups)}

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[NodeGBDTPredictor]:
        seed_labels = data.get_seed_labels(split.train)
        blocks = data.get_blocks(self.feature_groups, seed_labels)
        output_count = data.target.output_count
        train_count = len(split.train)
        max_rounds = int(np.clip(TREE_EVALUATION_BUDGET // (data.example_count * output_count), MIN_ROUNDS, MAX_ROUNDS))
        leaf_count = min(max(math.isqrt(train_count) // 4, 4), 63)
        workload = train_count * sum(block.shape[1] for block in blocks) // leaf_count
        objective: dict[str, Any] = {"objective": "regression"}
        if isinstance(data.target, MulticlassTarget):
            objective = {"objective": "multiclass", "num_class": output_count}
        parameters = objective | {
            "learning_rate": 0.1 * (MAX_ROUNDS / max_rounds) ** 0.5,
            "num_leaves": leaf_count,
            "min_data_in_leaf": min(max(train_count // 50, 2), 20),
            "lambda_l2": 3,
            "feature_fraction": 0.7,
            "num_threads": limit_threads_by_workload(context, workload).thread_count,
        }
        y_true = data.target.get_training_values()
        train, validation = (
            TabularDataset(gather_rows(blocks, rows), y_true[rows]) for rows in (split.train, split.validation)
        )
        rng = context.create_rng()
        max_rounds = self.rounds or max_rounds
        metric = data.target.explicit_metric
        model_string, rounds = fit_gbdt(parameters, train, validation, max_rounds, rng, context, metric)
        del train, validation
        predictor = NodeGBDTPredictor(self.feature_groups, model_string, seed_labels=seed_labels)
        return FitResult(predictor, predictor.predict(data, context), tuned_estimator=replace(self, rounds=rounds))


def gather_rows(blocks: list[Any], rows: Indices | slice) -> AnyArray:
    return np.hstack([block[rows] for block in blocks], dtype=np.float32)


def predict_in_chunks(forest: Forest, blocks: list[Any]) -> AnyArray:
    chunks = iter_row_blocks(len(blocks[0]), sum(block.shape[1] for block in blocks))
    return np.concatenate([forest.predict(gather_rows(blocks, rows)) for rows in chunks])
