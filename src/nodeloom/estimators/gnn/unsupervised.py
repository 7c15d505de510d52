"""Node embeddings from a GNN, trained by negative sampling on the co-occurrences in short random walks.

The loss is GraphSAGE's: −log σ(s(u, v)) − k E log σ(−s(u, n)), where v follows u on a walk. The score s is a scaled
cosine minus log k. With plain dot products the loss falls fastest by shrinking every embedding, and training collapses.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor
from torch.nn.functional import softplus

from nodeloom.backends.array_types import Int32Array
from nodeloom.backends.device import upload_array
from nodeloom.backends.numba.sampling import AliasTable, build_alias_table
from nodeloom.backends.numba.walks import WALK_END, generate_first_order_walks
from nodeloom.backends.pattern import lengths_to_indptr, take_rows
from nodeloom.backends.threads import draw_random_key
from nodeloom.config import GNN
from nodeloom.embeddings.changes import GraphChanges
from nodeloom.estimators.gnn.inputs import GNNInputs, configure_torch_for_gnn
from nodeloom.estimators.gnn.model import TrainedGNN
from nodeloom.estimators.gnn.oversmoothing import are_outputs_distinct, infer_with_smoothness
from nodeloom.estimators.gnn.selection import FittedEncoder, GNNCandidate, GNNObjective, select_inputs
from nodeloom.estimators.gnn.warm_start import resume_from_weights, update_transform
from nodeloom.evaluation.splitters import Split
from nodeloom.graph import Graph, unit_norm
from nodeloom.model_selection.protocols import FitResult
from nodeloom.nn import Pattern, edge_dot
from nodeloom.nn.activation import normalize_l2
from nodeloom.runtime.context import RunContext
from nodeloom.training.node_loader import NodeBatch, NodeLoader
from nodeloom.training.torch_trainer import DataParallelGroup, TrainingJob
from nodeloom.training.trainer import EarlyStopping

CONTEXT_COUNT = 4  # the nodes of a walk after its start
NEGATIVE_WEIGHT = 5  # k, the weight of the negative term for each context node
NEGATIVE_SAMPLE_COUNT = 16  # drawn for each walk, to estimate that term
COSINE_SCALE = 5
MAX_VALIDATION_NODES = 10_000
MIN_IMPROVEMENT = 0.02  # the loss keeps falling slowly long after the embeddings have converged
VALIDATION_INTERVAL_STEPS = 5  # a validation costs half a step, and seldom shows such an improvement


@dataclass(frozen=True)
class UnsupervisedGNNEstimator:
    method: GNN

    def fit(self, data: Graph, split: Split, context: RunContext) -> FitResult[TrainedGNN]:
        """The outputs have unit norm. Validation uses walks of its own, so `split` selects no nodes."""
        with configure_torch_for_gnn(data, self.method, context) as device:
            objective = GNNObjective(self.method.dimensions, create_walk_job, device)
            return self.infer_embeddings(select_inputs(data, self.method, objective, split, context), context)

    def update(
        self, data: Graph, saved: TrainedGNN, changes: GraphChanges, context: RunContext
    ) -> FitResult[TrainedGNN]:
        def create_job(candidate: GNNCandidate, loader: NodeLoader, split: Split) -> TrainingJob:
            steps_per_epoch = len(loader.split_nodes(np.arange(data.num_nodes, dtype=np.int32), shuffled=False))
            job = create_walk_job(candidate, loader, split)
            return resume_from_weights(job, saved, steps_per_epoch, changes.work_fraction)

        with configure_torch_for_gnn(data, self.method, context) as device:
            transform = update_transform(saved.transform, data, changes, context)
            candidate = GNNCandidate(GNNInputs.from_graph(data, transform, self.method, context), self.method)
            fitted = candidate.fit(GNNObjective(saved.width, create_job, device), Split(), context)
            return self.infer_embeddings(fitted, context)

    def infer_embeddings(self, best: FitResult[FittedEncoder], context: RunContext) -> FitResult[TrainedGNN]:
        model, loader = best.predictor
        is_informative = partial(are_outputs_distinct, loader.block.pattern)
        outputs, warnings = infer_with_smoothness(loader, self.method, is_informative, context)
        return FitResult(model, unit_norm.normalize_l2(outputs), best.validation_error, best.diagnostics + warnings)


def create_walk_job(candidate: GNNCandidate, loader: NodeLoader, split: Split) -> TrainingJob:
    """Every training step draws new walks. The validation walks are fixed."""
    graph = candidate.inputs.graph.simple()
    alias_table = build_alias_table(graph.indptr, graph.indices, graph.weights)
    start_nodes = np.flatnonzero(np.diff(graph.indptr)).astype(np.int32)
    get_full_batch = loader.create_batch_sampler(np.arange(graph.num_nodes, dtype=np.int32))
    validation_nodes = np.random.default_rng(draw_random_key()).permutation(start_nodes)[:MAX_VALIDATION_NODES]
    compute_loss = partial(compute_batch_loss, loader, get_full_batch, alias_table)

    def create_steps(group: DataParallelGroup, batches: list[Int32Array], key: int) -> Iterator[Callable[[], Tensor]]:
        return (group.shard_loss(partial(compute_loss, key + index), starts) for index, starts in enumerate(batches))

    def validate(group: DataParallelGroup) -> float:
        losses = [
            step().item() for step in create_steps(group, loader.split_nodes(validation_nodes, shuffled=False), 0)
        ]
        return group.sum_scalar(float(np.mean(losses))) // MIN_IMPROVEMENT * MIN_IMPROVEMENT

    return TrainingJob(
        loader.encoder,
        lambda group: create_steps(group, loader.split_nodes(start_nodes), draw_random_key()),
        validate,
        candidate.method,
        candidate.create_identity(split),
        candidate.method.name,
        EarlyStopping(validation_interval_steps=VALIDATION_INTERVAL_STEPS, baseline_error=candidate.baseline_error),
    )


def compute_batch_loss(
    loader: NodeLoader, get_full_batch: Callable[[], NodeBatch], alias_table: AliasTable, key: int, starts: Int32Array
) -> Tensor:
    """Not a closure, since cloudpickle would send a closure's Numba kernel to Ray workers by value."""
    rng = np.random.default_rng([key, starts[0]])
    walks = np.repeat(starts[:, None], 1 + CONTEXT_COUNT, 1)
    generate_first_order_walks(alias_table, rng.integers(2**64, dtype=np.uint64), 0, walks, 1 + CONTEXT_COUNT)
    if loader.is_full_batch:
        batch = get_full_batch()
    else:
        is_visited = walks != WALK_END
        nodes, walks[is_visited] = np.unique(walks[is_visited], return_inverse=True)
        batch = loader.sample_batch(nodes, int(rng.integers(2**62)))
    return compute_walk_loss(loader.encoder(batch.x, batch.blocks), walks, rng)


def compute_walk_loss(z: Tensor, walks: Int32Array, rng: np.random.Generator) -> Tensor:
    """Return the mean loss per pair. `walks` holds row indices of `z`, and negatives are drawn by visit frequency."""
    negatives = rng.choice(walks[walks != WALK_END], (len(walks), NEGATIVE_SAMPLE_COUNT))
    targets = np.hstack([walks[:, 1:], negatives])
    mask = targets != WALK_END
    is_context = np.arange(targets.shape[1]) < CONTEXT_COUNT
    context_counts = mask[:, :CONTEXT_COUNT].sum(1)
    negative_weights = context_counts[:, None] * NEGATIVE_WEIGHT / NEGATIVE_SAMPLE_COUNT
    weights = np.where(is_context, 1, negative_weights)[mask] / context_counts.sum()
    signs = np.broadcast_to(np.where(is_context, -1, 1), targets.shape)[mask]
    pattern = Pattern(lengths_to_indptr(mask.sum(1)), targets[mask], len(z))
    z = normalize_l2(z)
    scores = COSINE_SCALE * edge_dot(pattern, take_rows(z, walks[:, 0].copy()), z)[:, 0] - np.log(NEGATIVE_WEIGHT)
    return softplus(scores * upload_array(signs, z.device).to(z.dtype)) @ upload_array(weights, z.device).to(z.dtype)
