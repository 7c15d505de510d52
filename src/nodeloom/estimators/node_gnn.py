"""A supervised GNN as a "node" estimator. It prepares its own features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from nodeloom.backends.array_types import AnyArray
from nodeloom.config import GNN, RGCN
from nodeloom.config.errors import InputError
from nodeloom.estimators.gnn.inputs import has_typed_inverses
from nodeloom.estimators.gnn.model import TrainedGNN
from nodeloom.estimators.gnn.supervised import LabeledGraph, SupervisedGNNEstimator
from nodeloom.estimators.node_dataset import NodeDataset
from nodeloom.estimators.node_dataset_types import TemporalDataset
from nodeloom.estimators.node_features import NodeFeatureState, NodePredictor
from nodeloom.evaluation.splitters import Indices, Split
from nodeloom.features import Preparation
from nodeloom.features.snapshots import group_by_snapshot, merge_snapshots, select_past_edges
from nodeloom.graph import Graph
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.runtime.formatting import format_count

MAX_TRAINING_SNAPSHOTS = 8
MAX_PREDICTION_SNAPSHOTS = 16
MAX_SNAPSHOT_ROWS = 4_000_000  # in all training snapshots together


@dataclass(frozen=True, eq=False)
class NodeGNNPredictor(NodePredictor):
    gnn: TrainedGNN

    def predict(self, data: NodeDataset, context: RunContext) -> AnyArray:
        return self.gnn.compute_outputs(data.graph, context)[data.rows]

    def bind_rows(self, data: NodeDataset, context: RunContext) -> Callable[[Indices], AnyArray | None]:
        """Return a function that computes distinct rows of `predict`, or None if that would take too much memory."""
        compute_rows = self.gnn.bind_outputs(data.graph, context)
        return lambda rows: compute_rows(data.rows.start + rows)

    def get_known_ids(self, state: NodeFeatureState) -> pl.Series | None:
        return self.gnn.known_ids


@dataclass(frozen=True, eq=False)
class SnapshotGNNPredictor(NodePredictor):
    """Predicts each example on a snapshot of the graph at or before its label time."""

    network: TrainedGNN  # takes the output of `preparation` as a feature matrix
    preparation: Preparation

    def predict(self, data: NodeDataset, context: RunContext) -> AnyArray:
        assert isinstance(data, TemporalDataset)
        features = self.preparation.nodes(data.graph)
        outputs = np.empty((data.example_count, self.network.width), np.float32)
        examples = np.arange(data.example_count)
        for snapshot, rows in iter_snapshots(data, examples, self.network.method, MAX_PREDICTION_SNAPSHOTS):
            graph, nodes = merge_snapshots([(snapshot, data.rows.start + rows)], features)
            outputs[rows] = self.network.compute_outputs(graph, context)[nodes]
        return outputs


@dataclass(frozen=True)
class NodeGNNEstimator:
    method: GNN = field(default_factory=RGCN)

    def fit(self, data: NodeDataset, split: Split, context: RunContext) -> FitResult[NodePredictor]:
        if isinstance(data, TemporalDataset):
            return self.fit_snapshots(data, split, context)
        nodes = np.arange(data.rows.start, data.rows.stop)
        result = fit_network(data.graph, nodes, data, split, self.method, context)

        def wrap_result(fitted: FitResult[TrainedGNN]) -> FitResult[NodePredictor]:
            return FitResult(NodeGNNPredictor((), fitted.predictor), fitted.outputs[data.rows])

        refit = wrap_result(result.refit) if result.refit else None
        return replace(wrap_result(result), diagnostics=result.diagnostics, refit=refit)

    def fit_snapshots(self, data: TemporalDataset, split: Split, context: RunContext) -> FitResult[NodePredictor]:
        """Train on the disjoint union of snapshots, in each of which its own examples are labeled."""
        if self.method.featureless == "learned":
            raise InputError('With `label_time`, a node has no single learned input. Use `featureless="structural"`.')
        past = select_past_edges(data.graph_rows, data.get_horizon(split.train))
        is_visible = past.degrees() > 0
        is_visible[data.rows.start + split.train] = True
        preparation = Preparation.fit(data.graph, np.flatnonzero(is_visible), edges=False)
        features = preparation.nodes(data.graph)
        method = replace(self.method, featureless="structural") if features is None else self.method
        max_count = int(np.clip(MAX_SNAPSHOT_ROWS // (1 + len(past.indices)), 1, MAX_TRAINING_SNAPSHOTS))
        snapshots = list(iter_snapshots(data, np.r_[split.train, split.validation], method, max_count))
        graph, positions = merge_snapshots([(each, data.rows.start + rows) for each, rows in snapshots], features)
        nodes = np.full(data.example_count, -1)
        nodes[np.concatenate([rows for _, rows in snapshots])] = positions
        result = fit_network(graph, nodes, data, split, method, context)

        def wrap_result(fitted: FitResult[TrainedGNN]) -> FitResult[NodePredictor]:
            predictor = SnapshotGNNPredictor((), fitted.predictor, preparation)
            return FitResult(predictor, predictor.predict(data, context))

        note = f"trained on {format_count(len(snapshots), 'snapshot')} of the graph, each at or before its nodes' times"
        diagnostics = tuple(each for each in result.diagnostics if each.topic != "features" or each.is_warning)
        diagnostics += preparation.diagnostics + create_notes("method", note)
        return replace(
            wrap_result(result), diagnostics=diagnostics, refit=wrap_result(result.refit) if result.refit else None
        )


def fit_network(
    graph: Graph, nodes: AnyArray, data: NodeDataset, split: Split, method: GNN, context: RunContext
) -> FitResult[TrainedGNN]:
    """`nodes` holds the index in `graph` of each example of `data`, or -1."""
    values = data.target.get_training_values()
    targets = np.zeros((graph.num_nodes, *values.shape[1:]), values.dtype)
    targets[nodes[nodes >= 0]] = values[nodes >= 0]
    split = replace(split, train=nodes[split.train], validation=nodes[split.validation])
    return SupervisedGNNEstimator(method).fit(LabeledGraph(graph, targets, data.target.explicit_metric), split, context)


def iter_snapshots(
    data: TemporalDataset, rows: Indices, method: GNN, max_count: int
) -> Iterator[tuple[Graph, Indices]]:
    """Yield snapshots, each with those of the examples `rows` that it serves."""
    for time, members in group_by_snapshot(data.cutoffs[rows], max_count):
        snapshot = select_past_edges(data.graph_rows, time)
        # A union of snapshots has no types, from which a relational layer would derive the inverse edges.
        yield snapshot.orient_edges() if has_typed_inverses(snapshot, method) else snapshot, rows[members]
