"""Small cases of the "graph" family, for the estimator contract test."""

import numpy as np
import polars as pl

import nodeloom as nl
from nodeloom.estimators.graph_dataset import GraphDataset
from nodeloom.estimators.registry import get_estimator_class
from nodeloom.evaluation.splitters import KFoldSplitter
from nodeloom.evaluation.targets import TargetSpec
from nodeloom.features.graph_features import GraphFeaturizer
from nodeloom.features.graph_inputs import GraphCollection, GraphInputEncoder

HYPERPARAMETERS = {"gnn": {"method": nl.GNN(hidden=8, dimensions=4, epochs=2)}}


def create_case(name, context):
    """24 paths of three nodes, labeled by the sign of the sum of a node feature."""
    masses = np.random.default_rng(0).standard_normal((24, 3))
    paths = np.arange(masses.size).reshape(masses.shape)
    nodes = pl.DataFrame({"id": paths.ravel(), "graph": paths.ravel() // 3, "mass": masses.ravel()})
    nodes = nodes.with_columns(
        sign=pl.Series(np.where(masses.ravel() > 0, "plus", "minus"))
    )  # for the estimators of colors
    labels = pl.DataFrame({"graph": range(24), "label": np.where(masses.sum(axis=1) > 0, "heavy", "light")})
    graph = nl.Graph.from_edges(np.r_[paths[:, :2], paths[:, 1:]], nodes=nodes, graphs=labels)
    collection = GraphCollection.from_graph(graph)
    inputs = GraphInputEncoder.fit(collection).transform(collection, quiet=True)
    target = TargetSpec.fit(collection.data, "graph")[0].build_target(collection.data)
    data = GraphDataset(inputs, target, GraphFeaturizer.fit_transform(inputs)[1])
    rows = np.arange(24)
    split = KFoldSplitter(target.get_strata(rows), 2).split(rows, np.random.default_rng(0))
    return get_estimator_class("graph", name)(**HYPERPARAMETERS.get(name, {})), data, split
