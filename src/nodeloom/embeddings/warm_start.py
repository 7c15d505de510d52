"""Updating skip-gram and LINE: SGD continues from the saved tables for a fraction of a whole run."""

import numpy as np

from nodeloom.backends.array_types import Float32Array
from nodeloom.embeddings.changes import GraphChanges
from nodeloom.embeddings.embedder import EmbeddingTable
from nodeloom.embeddings.executor import TrainingStrategy
from nodeloom.embeddings.line import fit_line
from nodeloom.embeddings.out_of_sample import LINETable, SkipGramTable, has_outgoing_edges
from nodeloom.embeddings.plan import InitialTables
from nodeloom.embeddings.skipgram import fit_skipgram
from nodeloom.embeddings.smoothing import ArcMatrix
from nodeloom.graph import Graph
from nodeloom.graph.id_lookup import UNKNOWN_INDEX
from nodeloom.runtime.context import RunContext


def update_skipgram(
    graph: Graph, saved: SkipGramTable, changes: GraphChanges, context: RunContext, strategy: TrainingStrategy
) -> SkipGramTable:
    """`graph` is from `select_walk_graph`. Hierarchical softmax gets a new tree, whose rows are learned again."""
    old = changes.select_rows(saved.table)
    inputs = initialize_inputs(graph, saved, old, changes, context)
    outputs = None if saved.method.loss == "hierarchical" else changes.select_rows(saved.contexts.outputs)
    updated = fit_skipgram(
        graph, saved.method, context, strategy, InitialTables(inputs, outputs, changes.work_fraction)
    )
    changes.blend_tables(old, updated.table, ArcMatrix.from_transitions(graph.undirected().simple(), context))
    return updated


def update_line(
    graph: Graph, saved: LINETable, changes: GraphChanges, context: RunContext, strategy: TrainingStrategy
) -> LINETable:
    method = saved.method
    graph = graph.simple()
    old = changes.select_rows(saved.table)
    inputs = initialize_inputs(graph, saved, old, changes, context)
    orders = ("first", "second") if method.order == "both" else (method.order,)
    boundaries = [method.dimensions // 2] if method.order == "both" else []
    initial = {}
    for index, (order, half) in enumerate(zip(orders, np.hsplit(inputs, boundaries), strict=True)):
        outputs = changes.select_rows(saved.contexts_by_order[index].outputs)
        if method.order == "both":  # the embedding holds only directions, but first order's table has its norms
            norms = np.linalg.norm(outputs, axis=1, keepdims=True) * (order == "first")
            half *= np.where(norms > 0, norms, saved.typical_norms[index])
        if order == "second":
            half[~has_outgoing_edges(graph)] = 0
        initial[order] = InitialTables(half, outputs if order == "second" else None, changes.work_fraction)
    updated = fit_line(graph, method, context, strategy, initial)
    transitions = ArcMatrix.from_transitions(graph.undirected().simple(), context)
    for old_half, half in zip(np.hsplit(old, boundaries), np.hsplit(updated.table, boundaries), strict=True):
        changes.blend_tables(old_half, half, transitions)
    return updated


def initialize_inputs(
    graph: Graph, saved: EmbeddingTable, old: Float32Array, changes: GraphChanges, context: RunContext
) -> Float32Array:
    """Return `old`, with the reset nodes embedded as `predict` embeds new ones, and zeros for those without edges."""
    has_edges = graph.degrees() > 0
    is_reset = changes.find_reset_nodes(old) & has_edges
    inputs = old * has_edges[:, None]
    is_unknown = is_reset | (changes.rows == UNKNOWN_INDEX)
    if is_reset.any() and not is_unknown.all():
        rows = np.where(is_unknown, UNKNOWN_INDEX, changes.rows)
        inputs[is_unknown] = saved.embed_new_nodes(graph, rows, context)
    return np.asarray(inputs)
