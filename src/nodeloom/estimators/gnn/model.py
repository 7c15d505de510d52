"""A trained GNN, and the influence of each node on one node's output (Xu and others, 2018)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from nodeloom.backends.array_types import Float32Array, Int32Array, Int64Array
from nodeloom.config import GNN
from nodeloom.config.errors import InputError
from nodeloom.embeddings.embedder import Embedder
from nodeloom.estimators.gnn.inputs import GNNInputs, GNNInputTransform, configure_torch_for_gnn
from nodeloom.graph import Graph, unit_norm
from nodeloom.nn import Block
from nodeloom.nn.activation import normalize_l2
from nodeloom.nn.jacobian import Jacobian
from nodeloom.nn.sparse import select_rows
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.training.node_loader import NodeLoader
from nodeloom.training.torch_utils import PrivateGeneratorMode, Weights, configure_torch, load_weights


class Influence(NamedTuple):
    """An entry for each node of the receptive field, nearest first."""

    nodes: Int32Array
    hops: Int64Array
    scores: Float32Array  # they sum to 1, unless the Jacobian is zero
    walk_probabilities: Float32Array


@dataclass(frozen=True, eq=False)
class TrainedGNN(Embedder):
    method: GNN
    transform: GNNInputTransform
    width: int
    weights: Weights

    @property
    def known_ids(self) -> pl.Series | None:
        return self.transform.training_ids

    def get_receptive_hop_count(self, graph: Graph) -> int | None:
        """PageRank and the mean weight depend on every edge, and an inverse relation passes against the arcs."""
        has_inverses = graph.directed and self.method.aggregate == "relational"
        is_global = self.transform.structural_relations is not None or graph.weights is not None or has_inverses
        return None if is_global else self.method.layers

    def create_loader(self, graph: Graph, context: RunContext, device: torch.device) -> NodeLoader:
        """Return the trained encoder on `graph`. Call it inside `configure_torch_for_gnn`."""
        inputs = GNNInputs.from_graph(graph, self.transform, self.method, context)
        with PrivateGeneratorMode():
            loader = inputs.create_loader(self.method, self.width, device, context.quiet)
        load_weights(loader.encoder, self.weights, device)
        return loader

    def compute_outputs(self, graph: Graph, context: RunContext) -> Float32Array:
        with configure_torch_for_gnn(graph, self.method, context) as device:
            return self.create_loader(graph, context, device).infer()

    def embed_nodes(self, graph: Graph, context: RunContext) -> Float32Array:
        return unit_norm.normalize_l2(self.compute_outputs(graph, context))

    def bind_outputs(self, graph: Graph, context: RunContext) -> Callable[[Int32Array], Float32Array | None]:
        """Prepare the inputs once, and return `NodeLoader.infer_nodes` on them."""
        with configure_torch_for_gnn(graph, self.method, context) as device:
            loader = self.create_loader(graph, context, device)

        def compute_rows(nodes: Int32Array) -> Float32Array | None:
            with configure_torch(replace(context, workers=1)):
                return loader.infer_nodes(nodes)

        return compute_rows

    def bind_rows(self, graph: Graph, context: RunContext) -> Callable[[Int32Array], Float32Array | None]:
        compute_rows = self.bind_outputs(graph, context)
        return lambda nodes: None if (outputs := compute_rows(nodes)) is None else unit_norm.normalize_l2(outputs)

    def compute_influence(self, graph: Graph, node: int, is_normalized: bool, context: RunContext) -> Influence:
        """Differentiate the node's row of `embed_nodes` if `is_normalized`, and otherwise of `compute_outputs`."""
        with configure_torch_for_gnn(graph, self.method, context) as device:
            loader = self.create_loader(graph, context, device)
            blocks, nodes = loader.sampler.blocks(np.array([node], np.int32), [None] * self.method.layers, 0)
            is_one_hot = self.transform.one_hot_ids is not None
            jacobian = Jacobian(loader.encoder, select_rows(loader.x, nodes), blocks, is_one_hot)
            output = jacobian.output
            if is_normalized and len(output) > 1:  # a single value would keep only its sign, whose gradient is zero
                output = normalize_l2(output[None])[0]
            norms = torch.zeros(len(nodes), dtype=torch.float64)
            with Progress("explaining", len(output), "outputs", context.quiet) as progress:
                for value in output:
                    norms += jacobian.compute_influence(value).cpu()
                    progress.advance(1)
            total = norms.sum()
            if not total.isfinite():
                raise InputError('The network\'s gradients overflow. Train it with `norm="layer"` or fewer `layers`.')
            node_counts_by_hop = [1, *(block.pattern.width for block in reversed(blocks))]
            hops = np.searchsorted(node_counts_by_hop, np.arange(len(nodes)), "right")
            return Influence(nodes, hops, (norms / (total or 1)).float().numpy(), compute_walk_probabilities(blocks))


def compute_walk_probabilities(blocks: list[Block]) -> Float32Array:
    """Return where a weighted random walk from the target ends, with self-loops and one reversed step per block."""
    probabilities = torch.ones(1, 1, device=blocks[0].device)
    for block in reversed(blocks):
        probabilities = block.with_self_loops.mean_matrix.transposed @ probabilities
    return probabilities[:, 0].numpy(force=True)
