"""Training one GNN for each candidate kind of input, and selecting among them by validation error."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from nodeloom.backends.array_types import Int32Array
from nodeloom.config import GNN
from nodeloom.estimators.gnn.inputs import GNNInputs, generate_input_transforms
from nodeloom.estimators.gnn.model import TrainedGNN
from nodeloom.evaluation.splitters import Split
from nodeloom.graph import Graph
from nodeloom.model_selection.protocols import FitResult
from nodeloom.model_selection.selector import ModelSelector
from nodeloom.nn import Sparse
from nodeloom.nn.aggregate import Relational
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.node_loader import NodeLoader
from nodeloom.training.torch_trainer import TrainingJob
from nodeloom.training.torch_utils import export_weights, to_tensor


class GNNObjective(NamedTuple):
    """What every candidate is trained for."""

    output_width: int
    create_job: Callable[["GNNCandidate", NodeLoader, Split], TrainingJob]
    device: torch.device


class FittedEncoder(NamedTuple):
    model: TrainedGNN
    loader: NodeLoader


@dataclass(frozen=True)
class GNNCandidate:
    """The estimator for one kind of input. Its `fit` must run inside `configure_torch_for_gnn`."""

    inputs: GNNInputs
    method: GNN
    baseline_error: float = math.inf  # the lowest of the earlier candidates

    def create_identity(self, split: Split) -> StageIdentity:
        graph = self.inputs.graph
        transform = self.inputs.transform
        inputs = graph.indptr, graph.indices, graph.weights, split.train, split.validation
        return StageIdentity("node-gnn", {}, inputs, transform.feature_kinds, transform.columns)

    def fit(self, data: GNNObjective, split: Split, context: RunContext) -> FitResult[FittedEncoder]:
        loader = self.inputs.create_loader(
            self.method, data.output_width, data.device, context.quiet, context.gpu_memory
        )
        job = data.create_job(self, loader, split)
        with restrict_to_active_rows(loader, self.method, job.method.weight_decay) as active_rows:
            job = replace(job, identity=replace(job.identity, active_rows=active_rows))
            if context.cluster:
                from nodeloom.distributed.gnn import train_on_cluster  # Ray is an optional dependency

                history = train_on_cluster(job, context)
            else:
                history = job.run(context)
        model = TrainedGNN(self.method, self.inputs.transform, data.output_width, export_weights(loader.encoder))
        return FitResult(
            FittedEncoder(model, loader),
            validation_error=history.best_error,
            diagnostics=self.inputs.describe(self.method)
            + create_notes("training", loader.describe(), history.describe()),
            tuned_estimator=GNNCandidate(self.inputs, replace(self.method, epochs=history.best_epoch)),
        )


def select_inputs(
    graph: Graph, method: GNN, objective: GNNObjective, split: Split, context: RunContext, is_validated: bool = True
) -> FitResult[FittedEncoder]:
    """Return the candidate with the lowest validation error. Structural inputs win a tie, since they are inductive."""
    selector = ModelSelector[GNNObjective, FittedEncoder](objective, split, context)
    for transform in generate_input_transforms(graph, method, context, is_validated):
        candidate = GNNCandidate(GNNInputs.from_graph(graph, transform, method, context), method, selector.best_error)
        selector.evaluate(" and ".join(transform.feature_kinds), candidate, context.section)
    inductive = selector.results.get("structural")
    if inductive and inductive.validation_error == selector.best_error:
        return inductive
    return selector.results[selector.select_best()]


@contextmanager
def restrict_to_active_rows(loader: NodeLoader, method: GNN, weight_decay: float | None) -> Iterator[Int32Array | None]:
    """Train only the rows of a relational first layer that receive a gradient, and yield their indices.

    With sparse inputs it has a row for each relation and column, and most such pairs never occur. Without weight decay
    their rows never change, so omitting them changes no result. It saves a third of an R-GCN run on AIFB.
    """
    layer = loader.encoder.layer_list[0]
    aggregator = layer.aggregate
    applies = loader.is_full_batch and not (loader.encoder.entry or weight_decay or method.bases)
    if not applies or type(aggregator) is not Relational or not isinstance(loader.x, Sparse):
        yield None
        return
    block = loader.block.with_self_loops if layer.adds_self_loops else loader.block
    pattern = aggregator.get_adjacency(block).transposed.build_stacked_pattern(loader.x.pattern)[0]
    aggregator.active_rows = np.unique(pattern.picks)
    full_weight = aggregator.weight
    rows = full_weight.detach().flatten(0, 1)
    indices = to_tensor(aggregator.active_rows, loader.device).long()
    aggregator.weight = nn.Parameter(rows.index_select(0, indices)[None])
    yield aggregator.active_rows
    rows.index_copy_(0, indices, aggregator.weight.detach()[0])
    aggregator.active_rows = None
    aggregator.weight = full_weight
