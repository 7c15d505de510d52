"""The "embedding" family: unsupervised node embeddings. Only SDNE and the GNNs import torch.

Beside `fit`, each estimator has `update`, which continues from a saved embedder on a changed graph.
"""

from dataclasses import dataclass, replace

import numpy as np

from nodeloom.backends.array_types import Float32Array
from nodeloom.config import GNN, LINE, Auto, FastRP, Method, ProNE, SkipGram
from nodeloom.config.errors import InputError
from nodeloom.embeddings import auto
from nodeloom.embeddings.changes import GraphChanges
from nodeloom.embeddings.embedder import Embedder, EmbeddingTable
from nodeloom.embeddings.executor import LOCAL_STRATEGY, TrainingStrategy
from nodeloom.embeddings.fastrp import fit_fastrp
from nodeloom.embeddings.line import fit_line
from nodeloom.embeddings.out_of_sample import LINETable, SkipGramTable
from nodeloom.embeddings.skipgram import fit_skipgram
from nodeloom.embeddings.spectral import fit_spectral_embeddings, set_degree_column
from nodeloom.embeddings.table_update import update_table
from nodeloom.embeddings.warm_start import update_line, update_skipgram
from nodeloom.estimators.registry import get_estimator_class, list_estimators
from nodeloom.evaluation.splitters import Split
from nodeloom.graph import Graph
from nodeloom.graph.structure import format_weight_hint
from nodeloom.model_selection.protocols import FitResult
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostics, create_notes
from nodeloom.sampling.metapaths import select_walk_graph


def fit_embeddings(
    graph: Graph, method: Method, context: RunContext, warm_start: tuple[Embedder, GraphChanges] | None = None
) -> FitResult[Embedder]:
    """Fit or update the estimator registered under `method.name`. The `outputs` have shape (num_nodes, dimensions)."""
    if not graph.num_edges or (graph.weights is not None and not graph.weights.any()):
        raise InputError(f"The graph has no edges of positive weight to learn from.{format_weight_hint(graph)}")
    if method.name not in list_estimators("embedding"):
        raise InputError(f'`method="{method.name}"` scores triples. Use it with relations.')
    estimator = get_estimator_class("embedding", method.name)(method)
    fitted: FitResult[Embedder] = (
        estimator.update(graph, *warm_start, context) if warm_start else estimator.fit(graph, Split(), context)
    )
    diagnostics = create_notes("method", method.describe()) + fitted.diagnostics
    if graph.relations is not None and not isinstance(method, GNN) and not getattr(method, "metapath", None):
        diagnostics += create_notes("method", "relation types are ignored")
    return replace(fitted, diagnostics=diagnostics + describe_zero_embeddings(fitted.outputs, method))


def describe_zero_embeddings(vectors: Float32Array, method: Method) -> Diagnostics:
    zero_count = 0 if isinstance(method, GNN) else len(vectors) - np.count_nonzero(vectors.any(axis=1))
    message = f"{zero_count:,} of {len(vectors):,} nodes had no edge to learn from and got zeros"
    return create_notes("output", message) if zero_count else ()


def describe_unused_resources(context: RunContext) -> list[str]:
    """Return notes for a method that takes a few sparse products on the CPU."""
    notes = ["the embedding is computed on the CPU, whatever the `device`"] if context.uses_gpu else []
    if context.checkpoints:
        notes.append("the embedding has no training stage for `checkpoint` to save, so a resumed run computes it again")
    return notes


def select_strategy(context: RunContext) -> tuple[RunContext, TrainingStrategy]:
    """Return the context to train with, and the strategy for its cluster or for this machine."""
    if context.cluster is None:
        return context, LOCAL_STRATEGY
    from nodeloom.distributed.embedding_strategy import RayStrategy  # Ray is an optional dependency

    return replace(context, workers=context.cluster.thread_count), RayStrategy(context.cluster.worker_count)


@dataclass(frozen=True)
class SkipGramEstimator:
    """DeepWalk and node2vec."""

    method: SkipGram

    def fit(self, data: Graph, split: Split, context: RunContext) -> FitResult[EmbeddingTable]:
        embedder = fit_skipgram(select_walk_graph(data, self.method), self.method, *select_strategy(context))
        return FitResult(embedder, embedder.table)

    def update(
        self, data: Graph, saved: SkipGramTable, changes: GraphChanges, context: RunContext
    ) -> FitResult[EmbeddingTable]:
        embedder = update_skipgram(select_walk_graph(data, self.method), saved, changes, *select_strategy(context))
        return FitResult(embedder, embedder.table)


@dataclass(frozen=True)
class LINEEstimator:
    method: LINE

    def fit(self, data: Graph, split: Split, context: RunContext) -> FitResult[EmbeddingTable]:
        return self.create_result(data, fit_line(data, self.method, *select_strategy(context)))

    def update(
        self, data: Graph, saved: LINETable, changes: GraphChanges, context: RunContext
    ) -> FitResult[EmbeddingTable]:
        return self.create_result(data, update_line(data, saved, changes, *select_strategy(context)))

    def create_result(self, data: Graph, embedder: LINETable) -> FitResult[EmbeddingTable]:
        notes = ["first order takes each edge as undirected"] if data.directed and self.method.order != "second" else []
        return FitResult(embedder, embedder.table, diagnostics=create_notes("method", *notes))


@dataclass(frozen=True)
class PropagationEstimator:
    """`auto`, ProNE and FastRP, whose model is only a table of vectors that are smooth over the undirected graph."""

    method: Auto | ProNE | FastRP

    def fit(self, data: Graph, split: Split, context: RunContext) -> FitResult[EmbeddingTable]:
        method = self.method
        notes = describe_unused_resources(context)
        if isinstance(method, ProNE):
            from nodeloom.embeddings.prone import fit_prone  # SciPy's special functions are slow to import

            vectors = fit_prone(data, method, context)
        elif isinstance(method, FastRP):
            vectors = fit_fastrp(data, method, context)
        elif method.effort == "high":
            vectors = auto.fit_walk_ensemble(data, method.dimensions, context)
            walk_count = auto.NEGATIVE_SAMPLING_WALKS + auto.HIERARCHICAL_SOFTMAX_WALKS
            notes = [f"skip-gram on {walk_count} walks of length {auto.WALK_LENGTH} per node, smoothed and whitened"]
        else:
            graph = data.undirected().simple()
            vectors = fit_spectral_embeddings(graph, method.dimensions, context, method.effort)
            set_degree_column(vectors, graph, context)
            notes.insert(0, "random vectors, alternately smoothed and whitened")
        return create_table_result(data, vectors, notes)

    def update(
        self, data: Graph, saved: EmbeddingTable, changes: GraphChanges, context: RunContext
    ) -> FitResult[EmbeddingTable]:
        has_degree_column = isinstance(self.method, Auto) and self.method.effort != "high"
        vectors = update_table(data, saved.table, changes, context, has_degree_column=has_degree_column)
        notes = ["the saved vectors, smoothed over this graph and aligned", *describe_unused_resources(context)]
        return create_table_result(data, vectors, notes)


def create_table_result(graph: Graph, vectors: Float32Array, notes: list[str]) -> FitResult[EmbeddingTable]:
    direction_notes = ["each edge is taken as undirected"] if graph.directed else []
    diagnostics = create_notes("method", *notes, *direction_notes)
    return FitResult(EmbeddingTable(graph.ids, vectors), vectors, diagnostics=diagnostics)
