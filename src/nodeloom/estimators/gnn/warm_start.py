"""Fine-tuning a trained unsupervised GNN on a changed graph."""

import math
from dataclasses import replace

import polars as pl
import torch

from nodeloom.config.errors import InputError
from nodeloom.embeddings.changes import GraphChanges
from nodeloom.embeddings.embedder import EmbeddingTable
from nodeloom.embeddings.table_update import update_table
from nodeloom.estimators.gnn.inputs import GNNInputTransform
from nodeloom.estimators.gnn.model import TrainedGNN
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX
from nodeloom.runtime.context import RunContext
from nodeloom.training.torch_trainer import DEFAULT_LEARNING_RATE, TrainingJob, get_state_tensors

TRAINING_STEPS = 160  # of a typical whole run
LEARNING_RATE_FACTOR = 0.1  # the loss is invariant to rotation, so only short steps keep the coordinates


def update_transform(
    transform: GNNInputTransform, graph: Graph, changes: GraphChanges, context: RunContext
) -> GNNInputTransform:
    """Return `transform` with inputs for the new nodes, if it has inputs by id."""
    if transform.walk_embeddings:
        table = update_table(graph, transform.walk_embeddings.table, changes, context, is_network_input=True)
        return replace(transform, walk_embeddings=EmbeddingTable(graph.ids, table))
    new_ids = graph.ids.filter(changes.rows == UNKNOWN_INDEX)
    if transform.one_hot_ids is None or new_ids.is_empty():
        return transform
    return replace(transform, one_hot_ids=pl.concat([transform.one_hot_ids.cast(pl.String), new_ids.cast(pl.String)]))


def resume_from_weights(job: TrainingJob, saved: TrainedGNN, steps_per_epoch: int, work_fraction: float) -> TrainingJob:
    """Return a short `job` without validation, whose module has the saved weights and new rows for new nodes."""
    tensors = get_state_tensors(job.module)
    if not saved.weights.keys() <= tensors.keys() or any(
        tensors[name].ndim != array.ndim for name, array in saved.weights.items()
    ):
        raise InputError("The graph has outgrown the input layer of this model. Train again without `warm_start`.")
    for name, array in saved.weights.items():
        tensors[name][tuple(map(slice, array.shape))] = torch.tensor(array)
    method = saved.method
    epochs = math.ceil(work_fraction * min(method.epochs, TRAINING_STEPS / steps_per_epoch))
    learning_rate = LEARNING_RATE_FACTOR * (method.learning_rate or DEFAULT_LEARNING_RATE)
    identity = replace(job.identity, inputs=(job.identity.inputs, list(saved.weights.values())))
    return replace(
        job, validate=None, method=replace(job.method, epochs=epochs, learning_rate=learning_rate), identity=identity
    )
