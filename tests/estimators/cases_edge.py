"""Contract-test cases of the "edge" estimators."""

import numpy as np

import nodeloom as nl
from nodeloom.estimators.registry import get_estimator_class
from nodeloom.evaluation.targets import TargetSpec
from nodeloom.model_selection.shared import SharedFeatures
from nodeloom.tasks.edge_prediction.task import prepare_training


def create_case(name, context):
    rng = np.random.default_rng(0)
    sources, targets = rng.integers(20, size=(2, 150))
    amounts = rng.random(150)
    edges = {"source": sources, "target": targets, "time": np.arange(150), "fee": amounts, "label": amounts > 0.5}
    graph = nl.Graph.from_edges(edges)
    (store,) = graph.edge_stores
    spec, split = TargetSpec.fit(store.data, "edge")
    target = spec.build_target(store.data)
    builder, split, _ = prepare_training(graph, store, target, split, nl.Auto(), rng, context, SharedFeatures())
    is_labeled = builder.history.is_labeled
    return get_estimator_class("edge", name)(), builder.build_dataset(target, is_labeled, is_labeled), split
