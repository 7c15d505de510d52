"""SDNE (Wang, Cui and Zhu, 2016): an autoencoder of adjacency rows, trained without any dense n × n matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from nodeloom.backends.array_types import Float32Array, Int64Array
from nodeloom.backends.device import upload_array
from nodeloom.backends.pattern import sum_by_group, take_rows
from nodeloom.config import SDNE
from nodeloom.embeddings.changes import GraphChanges
from nodeloom.embeddings.embedder import Embedder, impute_from_neighbors
from nodeloom.embeddings.table_update import update_table
from nodeloom.evaluation.splitters import Split
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX, lookup_training_indices
from nodeloom.model_selection.protocols import FitResult
from nodeloom.nn import Linear, Sparse, edge_dot
from nodeloom.nn.block import replace_zeros_with_one
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import create_notes
from nodeloom.runtime.resources import require_memory
from nodeloom.runtime.thread_limits import limit_threads_by_workload
from nodeloom.training import torch_utils
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.torch_trainer import train_module
from nodeloom.training.torch_utils import Weights, configure_torch, to_device
from nodeloom.training.trainer import TrainingHistory

DEFAULT_LEARNING_RATE = 0.005
WEIGHT_DECAY_PRIOR = 50.0  # the default weight decay times the number of nodes
MAX_WEIGHT_DECAY = 0.02  # which applies to small graphs
DEFAULT_BATCH_SIZE = 4096
MAX_BATCH_COUNT = 8  # a step updates every weight, so a growing count would make an epoch quadratic
MIN_IMPROVEMENT = 0.02  # the loss keeps falling slowly long after the embeddings have converged
EARLY_STOPPING_STEPS = 16
EARLY_STOPPING_EPOCHS = 3
MIN_RELATIVE_WEIGHT = 1e-12  # so that its square does not underflow in float32
BYTES_PER_HIDDEN_UNIT = 24
BYTES_PER_ARC = 80


class RowEncoder(nn.Module):
    """nodes → hidden → … → dimensions, with tanh after each layer. The attribute names are stored `state_dict` keys."""

    centre: Tensor

    def __init__(self, node_count: int, hidden: int, dimensions: int, layers: int = 2) -> None:
        super().__init__()
        outer_width = hidden if layers > 1 else dimensions
        self.entry = Linear(node_count, outer_width)
        self.entry_bias = nn.Parameter(torch.zeros(outer_width))
        self.middle = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(layers - 2))
        self.narrow = nn.Linear(hidden, dimensions) if layers > 1 else None
        self.inner_layers: list[Any] = [*self.middle, self.narrow] if self.narrow else []
        self.register_buffer("centre", torch.zeros(dimensions))

    def forward(self, rows: Sparse) -> Tensor:
        """Embed any node by its edge weights to the training nodes. An empty row gives zeros."""
        return (self.encode(rows) - self.centre) * upload_array(rows.pattern.row_lengths > 0, rows.device)[:, None]

    def encode(self, rows: Sparse) -> Tensor:
        """Rows are L2-normalized, since a hub would otherwise saturate every unit."""
        norms = replace_zeros_with_one(sum_by_group(rows.values.square(), rows.pattern.rows, len(rows)).sqrt())
        hidden = torch.addcmul(self.entry_bias, self.entry(rows), 1 / norms[:, None]).tanh_()
        return apply_tanh_layers(self.inner_layers, hidden)


class Autoencoder(RowEncoder):
    """Adds the decoder, which mirrors the encoder and has a linear output."""

    def __init__(self, node_count: int, hidden: int, dimensions: int, layers: int = 2) -> None:
        super().__init__(node_count, hidden, dimensions, layers)
        self.decoder_layer = nn.Linear(dimensions, hidden) if self.narrow else None
        self.decoder_middle = nn.ModuleList(nn.Linear(hidden, hidden) for _ in self.middle)
        self.decoder_layers: list[Any] = [self.decoder_layer, *self.decoder_middle] if self.narrow else []
        self.decoder_weight = nn.Parameter(torch.zeros(node_count, len(self.entry_bias)))
        self.decoder_bias = nn.Parameter(torch.zeros(node_count))
        with torch.no_grad():  # the inner layers start as each other's inverse, which replaces the paper's pretraining
            for layer, inverse in zip(self.inner_layers, reversed(self.decoder_layers), strict=True):
                inverse.weight.copy_(nn.init.orthogonal_(layer.weight).T)
                layer.bias.zero_()
                inverse.bias.zero_()

    def compute_second_order_loss(self, rows: Sparse, codes: Tensor, beta: float) -> Tensor:
        """Return Σ (b (x̂ − x))², where b is `beta` on an edge and 1 elsewhere, as Σ x̂² plus a correction per edge."""
        hidden = apply_tanh_layers(self.decoder_layers, codes)
        weight = self.decoder_weight
        bias = self.decoder_bias
        squared_norm: Tensor = (
            (GramMatrix.apply(hidden) * GramMatrix.apply(weight)).sum()  # type: ignore[no-untyped-call]
            + 2 * hidden.sum(0) @ (bias @ weight)
            + len(rows) * bias.square().sum()
        )
        edge_outputs = edge_dot(rows.pattern, hidden, weight)[:, 0] + take_rows(bias, rows.pattern.picks)
        return squared_norm + (beta**2 * (edge_outputs - rows.values).square() - edge_outputs.square()).sum()


def apply_tanh_layers(layers: list[nn.Linear], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x).tanh_()
    return x


class GramMatrix(torch.autograd.Function):
    """xᵀx, whose gradient takes one matrix product where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.T @ x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x: Tensor = ctx.saved_tensors[0]
        return x @ (gradient + gradient.T)


def compute_first_order_loss(adjacency: Sparse, codes: Tensor) -> Tensor:
    """Return Σ s(u, v) ‖y(u) − y(v)‖² over the entries of a symmetric matrix, through its Laplacian L."""
    degrees = sum_by_group(adjacency.values, adjacency.pattern.rows, len(adjacency))
    with torch.no_grad():
        laplacian_product = (adjacency @ codes).addcmul_(degrees[:, None], codes, value=-1).mul_(-2).flatten()
    loss = codes.flatten() @ laplacian_product
    return 2 * loss - loss.detach()  # the gradient of 2 yᵀLy is twice that with respect to one factor


class SDNEObjective:
    """The mean loss of the nodes that have edges, in one batch or in random mini-batches."""

    def __init__(self, adjacency: csr_array, model: Autoencoder, method: SDNE) -> None:
        self.adjacency = adjacency
        self.model = model
        self.method = method
        self.nodes = np.flatnonzero(np.diff(adjacency.indptr))
        batch_size = method.batch_size or max(DEFAULT_BATCH_SIZE, math.ceil(len(self.nodes) / MAX_BATCH_COUNT))
        max_steps = max(1, len(self.nodes) // 2)  # a batch needs two nodes to hold an edge
        self.steps_per_epoch = min(math.ceil(len(self.nodes) / batch_size), max_steps)
        self.full_batch = self.build_batch(self.nodes) if self.steps_per_epoch == 1 else None
        self.epoch_loss = math.inf

    def describe(self) -> str:
        return "full batch" if self.full_batch else f"mini-batches of {len(self.nodes) // self.steps_per_epoch:,} nodes"

    def build_batch(self, nodes: Int64Array) -> tuple[Sparse, Sparse]:
        """Return the adjacency rows of `nodes`, and their induced subgraph."""
        rows = self.adjacency[nodes]
        device = self.model.centre.device
        return to_device(Sparse.of(rows), device), to_device(Sparse.of(rows[:, nodes]), device)

    def compute_loss(self, rows: Sparse, subgraph: Sparse) -> Tensor:
        """The edges within a batch are scaled up, so that its loss is an unbiased estimate of the whole graph's."""
        codes = self.model.encode(rows)
        scale = (len(self.nodes) - 1) / max(1, len(rows) - 1)
        second_order = self.model.compute_second_order_loss(rows, codes, self.method.beta)
        return (second_order + self.method.alpha * scale * compute_first_order_loss(subgraph, codes)) / len(rows)

    def generate_losses(self) -> Iterator[Tensor]:
        self.epoch_loss = 0.0
        for nodes in np.array_split(self.nodes[torch.randperm(len(self.nodes)).numpy()], self.steps_per_epoch):
            loss = self.compute_loss(*self.full_batch or self.build_batch(nodes))
            yield loss
            self.epoch_loss += loss.item()

    def get_quantized_log_loss(self) -> float:
        """Return the error for early stopping: the last epoch's log loss, in units of `MIN_IMPROVEMENT`."""
        return math.log(max(self.epoch_loss, 1e-9)) // MIN_IMPROVEMENT

    def fit(self, context: RunContext) -> TrainingHistory:
        method = self.method
        adjacency = self.adjacency
        degrees = np.diff(adjacency.indptr)
        # Each output starts at its optimal constant, which the layers would otherwise spend their first steps on.
        constants = adjacency.sum(0) / (degrees + (len(self.nodes) - degrees) / method.beta**2)
        self.model.decoder_bias.data.copy_(torch.from_numpy(constants))
        if method.weight_decay is None:
            method = replace(method, weight_decay=min(WEIGHT_DECAY_PRIOR / len(self.nodes), MAX_WEIGHT_DECAY))
        rounds = method.patience or max(EARLY_STOPPING_EPOCHS, EARLY_STOPPING_STEPS // self.steps_per_epoch)
        method = replace(method, learning_rate=method.learning_rate or DEFAULT_LEARNING_RATE, patience=rounds)
        identity = StageIdentity("sdne", inputs=(adjacency,))
        validate = self.get_quantized_log_loss
        return train_module(self.model, self.generate_losses, validate, method, identity, context)


@dataclass(frozen=True, eq=False)
class TrainedSDNE(Embedder):
    """The encoder. It embeds a node by its edges to `ids`, and imputes a node without any from its neighbors."""

    ids: pl.Series
    method: SDNE
    weights: Weights

    @property
    def known_ids(self) -> pl.Series:
        return self.ids

    def embed_nodes(self, graph: Graph, context: RunContext) -> Float32Array:
        indices = lookup_training_indices(self.ids, graph)
        is_known = indices != UNKNOWN_INDEX
        edges = build_symmetric_adjacency(graph)[:, is_known]
        rows = csr_array((edges.data, indices[is_known][edges.indices], edges.indptr), (len(indices), len(self.ids)))
        with configure_torch(limit_threads_by_workload(context, rows.nnz * self.method.hidden)) as device:
            with torch_utils.PrivateGeneratorMode():
                encoder = RowEncoder(len(self.ids), self.method.hidden, self.method.dimensions, self.method.layers)
            embeddings = torch_utils.load_weights(encoder, self.weights, device)(to_device(Sparse.of(rows), device))
            return impute_from_neighbors(graph, embeddings.numpy(force=True), np.diff(rows.indptr) == 0)


@dataclass(frozen=True)
class SDNEEstimator:
    method: SDNE

    def fit(self, data: Graph, split: Split, context: RunContext) -> FitResult[TrainedSDNE]:
        """Early stopping uses the training loss, so `split` is ignored."""
        method = self.method
        width = method.hidden if method.layers > 1 else method.dimensions
        inner_count = max(1, method.layers - 1)
        weight_count = 2 * width * (data.num_nodes + method.dimensions) + (2 * inner_count - 1) * width**2
        unit_count = data.num_nodes * (inner_count * width + method.dimensions)
        arc_count = len(data.indices) * (1 + data.directed)
        byte_count = torch_utils.BYTES_PER_WEIGHT * weight_count + BYTES_PER_HIDDEN_UNIT * unit_count
        require_memory(byte_count + BYTES_PER_ARC * arc_count, "Decrease `hidden` or `dimensions`.")
        adjacency = build_symmetric_adjacency(data)
        workload = weight_count + unit_count + arc_count * width
        with configure_torch(limit_threads_by_workload(context, workload)) as device:
            model = to_device(Autoencoder(data.num_nodes, method.hidden, method.dimensions, method.layers), device)
            objective = SDNEObjective(adjacency, model, method)
            history = objective.fit(context)
            with torch.no_grad():
                model.centre = model.encode(to_device(Sparse.of(adjacency[objective.nodes]), device)).mean(0)
        weights = {name: array for name, array in torch_utils.export_weights(model).items() if "decoder" not in name}
        trained = TrainedSDNE(data.ids, method, weights)
        diagnostics = create_notes("training", objective.describe(), history.describe())
        if data.directed:
            diagnostics += create_notes("method", "each edge is taken as undirected")
        return FitResult(trained, trained.embed_nodes(data, context), diagnostics=diagnostics)

    def update(
        self, data: Graph, saved: TrainedSDNE, changes: GraphChanges, context: RunContext
    ) -> FitResult[TrainedSDNE]:
        """A model has no decoder to train with. Its first layer is a vector per node, which is updated as a table."""
        entry_weight = update_table(data, saved.weights["entry.weight"], changes, context, is_network_input=True)
        updated = TrainedSDNE(data.ids, self.method, saved.weights | {"entry.weight": entry_weight})
        diagnostics = create_notes("method", "the encoder's first layer, smoothed over this graph and aligned")
        return FitResult(updated, updated.embed_nodes(data, context), diagnostics=diagnostics)


def build_symmetric_adjacency(graph: Graph) -> csr_array:
    """Return a symmetric matrix whose entries have a mean of 1, so that the unit of the weights does not matter."""
    simple = graph.undirected().simple()
    values = np.maximum(simple.compute_relative_weights(), MIN_RELATIVE_WEIGHT).astype(np.float32)
    return csr_array((values, simple.indices, simple.indptr), (graph.num_nodes, graph.num_nodes))
